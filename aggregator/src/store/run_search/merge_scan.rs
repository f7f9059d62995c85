//! Goes through a source's runs from the newest, by merging stretches of an index.

use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;

use super::condition::Sql;
use super::search::{ClassRange, RunPosition};
use super::source::{MAX_ROWS, Source};
use crate::model::Result;
use crate::store::sql::{Connection, Row, ToSql, Value};

/// The rows that a stretch fetches at once double from the first number to the second.
const FETCHES: [usize; 2] = [16, 4096];

/// The first of the columns that the caller asked for.
pub(super) const FIRST_COLUMN: usize = 3;

pub(super) struct MergeScan<'a, T> {
    db: &'a Connection,
    query: String,
    values: Vec<Value<'a>>,
    read: fn(&Row) -> Result<T>,
    cursors: Vec<IndexCursor<'a, T>>,
    /// The first position of each cursor that has rows.
    heads: BinaryHeap<(RunPosition, usize)>,
    last: Option<RunPosition>,
}

/// One stretch of one name.
struct IndexCursor<'a, T> {
    name: Value<'a>,
    class: i64,
    from_ms: i64,
    /// What is yet to be fetched comes before this position.
    before: RunPosition,
    /// 0 once it is used up.
    fetch: usize,
    rows: VecDeque<(RunPosition, Option<T>)>,
}

impl<'a, T> MergeScan<'a, T> {
    /// `columns`, each after a comma, are of the runs table `r` and are given to `read` for each match.
    /// A source without classes is walked whole.
    pub(super) fn start(
        db: &'a Connection,
        source: &'a Source,
        class_ranges: &[ClassRange],
        after: Option<RunPosition>,
        (mut sql, columns): (Sql<'a>, &str),
        read: fn(&Row) -> Result<T>,
    ) -> Result<Self> {
        let matches = sql.matches("r");
        let [name, class, from, before_ms, before_row, limit] = sql.later();
        let whole = [(0, i64::MIN..sql.search.until_ms.unwrap_or(i64::MAX))];
        let texts = |names: &'a [String]| names.iter().map(ToSql::to_sql).collect::<Vec<_>>();
        let (runs, [start, row], names, class_ranges, fetch) = match source {
            Source::Rows(rows) => {
                let runs = format!("runs r NOT INDEXED WHERE r.id IN (SELECT value FROM json_each({name}))");
                (runs, ["r.started_at", "r.id"], vec![Value::Integers(rows)], &whole[..], MAX_ROWS + 1)
            }
            Source::Executors(ids) => {
                let runs = format!("runs r INDEXED BY runs_by_executor WHERE r.executor_id = {name}");
                (runs, ["r.started_at", "r.id"], texts(ids), &whole[..], FETCHES[0])
            }
            Source::Failures => {
                let runs = format!(
                    "runs r INDEXED BY failed_runs_by_start WHERE r.failed = 1 AND r.class = {class}"
                );
                (runs, ["r.started_at", "r.id"], vec![Value::Integer(0)], class_ranges, FETCHES[0])
            }
            Source::Index { kind, names, .. } => {
                let (runs, [class_column, start, row]) = kind.index(&name);
                (
                    format!("{runs} AND {class_column} = {class}"),
                    [start, row],
                    texts(names),
                    class_ranges,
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
        let mut cursors = Vec::new();
        for name in names {
            for (class, span) in class_ranges.iter().filter(|(_, span)| !span.is_empty()) {
                let before = (span.end, i64::MIN).min(after.unwrap_or((i64::MAX, 0)));
                let (name, rows) = (name.clone(), VecDeque::new());
                cursors.push(IndexCursor { name, class: *class, from_ms: span.start, before, fetch, rows });
            }
        }
        let mut scan =
            Self { db, query, values: sql.values, read, cursors, heads: BinaryHeap::new(), last: None };
        scan.fetch(0..scan.cursors.len())?;
        (0..scan.cursors.len()).for_each(|cursor| scan.queue(cursor));
        Ok(scan)
    }

    /// The next run's position, and what was read of it if it matches.
    pub(super) fn next(&mut self) -> Result<Option<(RunPosition, Option<T>)>> {
        while let Some((position, cursor)) = self.heads.pop() {
            let next = self.cursors[cursor].rows.pop_front();
            if self.cursors[cursor].rows.is_empty() && self.cursors[cursor].fetch > 0 {
                self.fetch(cursor..cursor + 1)?;
            }
            self.queue(cursor);
            // The index of apps has a run once for each of its tasks.
            if self.last.replace(position) != Some(position) {
                return Ok(next);
            }
        }
        Ok(None)
    }

    fn queue(&mut self, cursor: usize) {
        self.heads.extend(self.cursors[cursor].rows.front().map(|(position, _)| (*position, cursor)));
    }

    fn fetch(&mut self, cursors: Range<usize>) -> Result<()> {
        // Many cursors share the memory that a few would take.
        let most = FETCHES[0].max(FETCHES[1] * FETCHES[0] / self.cursors.len().max(FETCHES[0]));
        let cursors = &mut self.cursors[cursors];
        let values = |cursor: &IndexCursor<'a, T>| {
            let numbers =
                [cursor.class, cursor.from_ms, cursor.before.0, cursor.before.1, cursor.fetch as i64];
            [&self.values[..], std::slice::from_ref(&cursor.name), &numbers.map(Value::Integer)].concat()
        };
        let each: Vec<_> = cursors.iter().map(values).collect();
        self.db.query_each(&self.query, each.iter().map(Vec::as_slice), |cursor, row| {
            let (started_ms, id, is_match): (_, _, bool) = row.try_into()?;
            cursors[cursor]
                .rows
                .push_back(((started_ms, id), is_match.then(|| (self.read)(row)).transpose()?));
            Ok(())
        })?;
        for cursor in cursors {
            cursor.before = cursor.rows.back().map_or(cursor.before, |(position, _)| *position);
            cursor.fetch = if cursor.rows.len() < cursor.fetch { 0 } else { most.min(2 * cursor.fetch) };
        }
        Ok(())
    }
}
