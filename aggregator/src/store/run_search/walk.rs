//! Goes through a source's runs from the newest, by merging stretches of an index.

use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;

use super::RunPlace;
use super::condition::Sql;
use super::source::{MAX_ROWS, Source};
use crate::store::Result;
use crate::store::sql::{Connection, Row, ToSql, Value};

/// The rows that a stretch fetches at once double from the first number to the second.
const FETCHES: [usize; 2] = [16, 4096];

/// The runs of a class that started within a span.
pub(super) type Stretch = (i64, Range<i64>);

/// The first of the columns that the caller asked for.
pub(super) const FIRST_COLUMN: usize = 3;

pub(super) struct Walk<'a, T> {
    db: &'a Connection,
    query: String,
    values: Vec<Value<'a>>,
    read: fn(&Row) -> Result<T>,
    legs: Vec<Leg<'a, T>>,
    /// The first place of each leg that has rows.
    heads: BinaryHeap<(RunPlace, usize)>,
    last: Option<RunPlace>,
}

/// One stretch of one name.
struct Leg<'a, T> {
    name: Value<'a>,
    class: i64,
    from_ms: i64,
    /// What is yet to be fetched comes before this place.
    before: RunPlace,
    /// 0 once it is used up.
    fetch: usize,
    rows: VecDeque<(RunPlace, Option<T>)>,
}

impl<'a, T> Walk<'a, T> {
    /// `columns`, each after a comma, are of the runs table `r` and are given to `read` for each match.
    /// A source without classes is walked whole.
    pub(super) fn start(
        db: &'a Connection,
        source: &'a Source,
        stretches: &[Stretch],
        after: Option<RunPlace>,
        (mut sql, columns): (Sql<'a>, &str),
        read: fn(&Row) -> Result<T>,
    ) -> Result<Self> {
        let matches = sql.matches("r");
        let [name, class, from, before_ms, before_row, limit] = sql.later();
        let whole = [(0, i64::MIN..sql.search.until_ms.unwrap_or(i64::MAX))];
        let texts = |names: &'a [String]| names.iter().map(ToSql::to_sql).collect::<Vec<_>>();
        let (runs, [start, row], names, stretches, fetch) = match source {
            Source::Rows(rows) => {
                let runs = format!("runs r NOT INDEXED WHERE r.id IN (SELECT value FROM json_each({name}))");
                (runs, ["r.started_at", "r.id"], vec![Value::Integers(rows)], &whole[..], MAX_ROWS + 1)
            }
            Source::Executors(ids) => {
                let runs = format!("runs r INDEXED BY runs_by_executor WHERE r.executor_id = {name}");
                (runs, ["r.started_at", "r.id"], texts(ids), &whole[..], FETCHES[0])
            }
            Source::Index { kind, names, .. } => {
                let (runs, [class_column, start, row]) = kind.index(&name);
                (
                    format!("{runs} AND {class_column} = {class}"),
                    [start, row],
                    texts(names),
                    stretches,
                    FETCHES[0],
                )
            }
        };
        // SQLite would plan the query anew for each value of a bare parameter in LIMIT.
        let query = format!(
            "SELECT {start}, {row}, CASE WHEN {matches} THEN 1 ELSE 0 END {columns} FROM {runs}
                 AND {start} >= {from} AND ({start}, {row}) < ({before_ms}, {before_row})
             ORDER BY {start} DESC, {row} DESC LIMIT {limit} + 0"
        );
        let mut legs = Vec::new();
        for name in names {
            for (class, span) in stretches.iter().filter(|(_, span)| !span.is_empty()) {
                let before = (span.end, i64::MIN).min(after.unwrap_or((i64::MAX, 0)));
                let (name, rows) = (name.clone(), VecDeque::new());
                legs.push(Leg { name, class: *class, from_ms: span.start, before, fetch, rows });
            }
        }
        let mut walk =
            Self { db, query, values: sql.values, read, legs, heads: BinaryHeap::new(), last: None };
        walk.fetch(0..walk.legs.len())?;
        (0..walk.legs.len()).for_each(|leg| walk.queue(leg));
        Ok(walk)
    }

    /// The next run's place, and what was read of it if it matches.
    pub(super) fn next(&mut self) -> Result<Option<(RunPlace, Option<T>)>> {
        while let Some((place, leg)) = self.heads.pop() {
            let next = self.legs[leg].rows.pop_front();
            if self.legs[leg].rows.is_empty() && self.legs[leg].fetch > 0 {
                self.fetch(leg..leg + 1)?;
            }
            self.queue(leg);
            // The index of apps has a run once for each of its tasks.
            if self.last.replace(place) != Some(place) {
                return Ok(next);
            }
        }
        Ok(None)
    }

    fn queue(&mut self, leg: usize) {
        self.heads.extend(self.legs[leg].rows.front().map(|(place, _)| (*place, leg)));
    }

    fn fetch(&mut self, legs: Range<usize>) -> Result<()> {
        // Many legs share the memory that a few would take.
        let most = FETCHES[0].max(FETCHES[1] * FETCHES[0] / self.legs.len().max(FETCHES[0]));
        let legs = &mut self.legs[legs];
        let values = |leg: &Leg<'a, T>| {
            let numbers = [leg.class, leg.from_ms, leg.before.0, leg.before.1, leg.fetch as i64];
            [&self.values[..], std::slice::from_ref(&leg.name), &numbers.map(Value::Integer)].concat()
        };
        let each: Vec<_> = legs.iter().map(values).collect();
        self.db.query_each(&self.query, each.iter().map(Vec::as_slice), |leg, row| {
            let (started_ms, id, is_match): (_, _, bool) = row.try_into()?;
            legs[leg].rows.push_back(((started_ms, id), is_match.then(|| (self.read)(row)).transpose()?));
            Ok(())
        })?;
        for leg in legs {
            leg.before = leg.rows.back().map_or(leg.before, |(place, _)| *place);
            leg.fetch = if leg.rows.len() < leg.fetch { 0 } else { most.min(2 * leg.fetch) };
        }
        Ok(())
    }
}
