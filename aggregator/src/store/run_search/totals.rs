//! Adds up a search's runs: whole buckets from their sums, and the rest one by one.

use std::collections::BTreeMap;
use std::ops::Range;

use super::condition::Sql;
use super::merge_scan::{FIRST_COLUMN, MergeScan};
use super::search::{ClassRange, RunSearch, class_ranges};
use super::source::Source;
use crate::model::Result;
use crate::store::run_outcomes;
use crate::store::run_sums::{RunFigures, SumKind, Sums, class};
use crate::store::sql::{Connection, Row, ToSql, Value};

/// Further from 1970 than any run, and far from overflowing.
const ALL_TIME: Range<i64> = -(1 << 62)..1 << 62;

#[derive(Debug, Default)]
pub(crate) struct Matches {
    pub(crate) ended: Sums,
    /// Memory has fresher figures of these.
    pub(crate) live: Vec<Match>,
    /// There were too many runs to go through, so some ended matches may be left out.
    pub(crate) is_partial: bool,
    /// The matches that were gone through one by one, by the number of their cause.
    pub(crate) causes: BTreeMap<i32, u32>,
}

#[derive(Debug)]
pub(crate) struct Match {
    is_live: bool,
    cause: i32,
    /// Its parent did not match.
    pub(crate) is_counted: bool,
    pub(crate) agent: i64,
    pub(crate) key: u64,
    pub(crate) figures: RunFigures,
}

/// Goes through at most `most_examined` runs, besides the live ones of an index.
pub(super) fn add_up(
    db: &Connection,
    search: &RunSearch,
    source: &Source,
    most_examined: usize,
) -> Result<Matches> {
    let (mut matches, mut class_ranges) = (Matches::default(), class_ranges(search));
    if let Source::Index { kind, names, has_sums } = source {
        let live: Vec<_> = class_ranges.extract_if(.., |(class, _)| *class == class::LIVE).collect();
        matches.add_each(db, search, source, &live, usize::MAX)?;
        let span = search.since_ms.unwrap_or(ALL_TIME.start)..search.until_ms.unwrap_or(ALL_TIME.end);
        let summed = whole_buckets(&span, kind.widths_ms()[0]);
        if *has_sums && search.can_use_sums() && search.live != Some(true) && !summed.is_empty() {
            matches.ended += read_sums(db, search, *kind, names, &summed)?;
            class_ranges =
                class_ranges.into_iter().flat_map(|class_range| outside(class_range, &summed)).collect();
        }
    }
    matches.add_each(db, search, source, &class_ranges, most_examined)?;
    matches.is_partial |= !search.can_use_sums() && run_outcomes::are_lacking(db)?;
    Ok(matches)
}

impl Matches {
    fn add_each(
        &mut self,
        db: &Connection,
        search: &RunSearch,
        source: &Source,
        class_ranges: &[ClassRange],
        most_examined: usize,
    ) -> Result<()> {
        let mut sql = Sql::new(search);
        let columns = format!(
            ", r.class, CASE WHEN r.parent_key IS NULL THEN NULL ELSE
                 (SELECT 1 FROM runs p INDEXED BY runs_by_key WHERE p.key = r.parent_key AND {}) END,
             r.agent, r.key, r.cause, {}",
            sql.matches("p"),
            RunFigures::COLUMNS
        );
        let (mut scan, mut examined) =
            (MergeScan::start(db, source, class_ranges, None, (sql, &columns), read_match)?, 0);
        while let Some((_, found)) = scan.next()? {
            examined += 1;
            if examined > most_examined {
                self.is_partial = true;
                break;
            }
            found.iter().for_each(|found| *self.causes.entry(found.cause).or_default() += 1);
            match found {
                Some(found) if found.is_live => self.live.push(found),
                Some(found) => self.ended += found.figures.sums(found.is_counted),
                None => {}
            }
        }
        Ok(())
    }
}

fn read_match(row: &Row) -> Result<Match> {
    Ok(Match {
        is_live: row.get::<i64>(FIRST_COLUMN)? == class::LIVE,
        is_counted: row.get::<Option<i64>>(FIRST_COLUMN + 1)?.is_none(),
        agent: row.get(FIRST_COLUMN + 2)?,
        key: row.get::<i64>(FIRST_COLUMN + 3)? as u64,
        cause: row.get(FIRST_COLUMN + 4)?,
        figures: RunFigures::read(row, FIRST_COLUMN + 5)?,
    })
}

/// The parts of a stretch that the sums over a span leave out.
fn outside((class, span): ClassRange, summed: &Range<i64>) -> Vec<ClassRange> {
    if class::SUMMED.contains(&class) {
        vec![(class, span.start..summed.start), (class, summed.end..span.end)]
    } else {
        vec![(class, span)]
    }
}

/// The part of a span that buckets of a width cover exactly.
fn whole_buckets(span: &Range<i64>, width_ms: i64) -> Range<i64> {
    let [start, end] = [span.start, span.end].map(|time_ms| time_ms.clamp(ALL_TIME.start, ALL_TIME.end));
    start + (-start).rem_euclid(width_ms)..end - end.rem_euclid(width_ms)
}

/// Covers a span of the narrowest buckets with as few as can be: runs of buckets, each with its width.
fn cover(mut span: Range<i64>, widths_ms: &[i64]) -> Vec<(i64, Range<i64>)> {
    let mut parts = Vec::new();
    for (index, &width_ms) in widths_ms.iter().enumerate() {
        let inner = widths_ms.get(index + 1).map(|wider_ms| whole_buckets(&span, *wider_ms));
        let Some(inner) = inner.filter(|inner| !inner.is_empty()) else {
            parts.push((width_ms, span));
            break;
        };
        parts.extend([(width_ms, span.start..inner.start), (width_ms, inner.end..span.end)]);
        span = inner;
    }
    parts
}

fn read_sums(
    db: &Connection,
    search: &RunSearch,
    kind: SumKind,
    names: &[String],
    span: &Range<i64>,
) -> Result<Sums> {
    let mut sql = Sql::new(search);
    let owner = sql.owner("s");
    let [name, width, from, until] = sql.later();
    let query = format!(
        "SELECT {} FROM run_sums s WHERE kind = {} AND name = {name} AND width_ms = {width}
             AND start_ms >= {from} AND start_ms < {until} AND {owner}",
        Sums::columns(),
        kind as i64
    );
    let mut each = Vec::new();
    for (width_ms, part) in cover(span.clone(), kind.widths_ms()) {
        let numbers = [width_ms, part.start, part.end].map(Value::Integer);
        each.extend(names.iter().map(|name| [&sql.values[..], &[name.to_sql()], &numbers].concat()));
    }
    let mut total = Sums::default();
    db.query_each(&query, each.iter().map(Vec::as_slice), |_, row| {
        Sums::read(row).map(|sums| total += sums)
    })?;
    Ok(total)
}
