//! Reads the log of events for a selector.

use sidelight_proto::v1::EventType;

use super::{bounds, load_runs, load_tasks};
use crate::model::{Event, EventDetail, EventFilter, Result};
use crate::store::columns::message;
use crate::store::run_search::Sql;
use crate::store::sql::{Connection, Row, Value};
use crate::store::{RunSearch, Store};

/// The stretch of the log that one read goes through at most.
const EXAMINED_AT_ONCE: i64 = 20_000;

pub(crate) struct EventPage {
    pub(crate) events: Vec<Event>,
    /// All matches up to this event are in this page or before it.
    pub(crate) position: i64,
    /// The newest event of the log.
    pub(crate) newest: i64,
    /// Events right after the position that was asked for have been deleted.
    pub(crate) follows_gap: bool,
}

impl Store {
    /// The first events after a position that pass a filter.
    pub(crate) async fn read_events(
        &self,
        filter: EventFilter,
        after: i64,
        limit: usize,
    ) -> Result<EventPage> {
        self.read(move |db| {
            let (expired, newest) = bounds(db)?;
            let from = after.max(expired);
            let until = newest.min(from.saturating_add(EXAMINED_AT_ONCE)).max(from);
            let mut events = if from < until { find(db, &filter, from, until, limit)? } else { Vec::new() };
            let position =
                events.last().filter(|_| events.len() == limit).map_or(until, |last| last.sequence);
            // The search is for runs, and a shared executor's other tasks are not meant.
            events.retain(|event| event.task.as_ref().is_none_or(|task| filter.selection.matches_task(task)));
            Ok(EventPage { events, position, newest, follows_gap: after < expired })
        })
        .await
    }
}

fn find(db: &Connection, filter: &EventFilter, from: i64, until: i64, limit: usize) -> Result<Vec<Event>> {
    let search = RunSearch { selection: filter.selection.clone(), ..RunSearch::default() };
    let mut sql = Sql::new(&search);
    let mut conditions = vec![sql.matches("r")];
    conditions.extend(Sql::one_of("e.kind", filter.kinds.iter().map(|kind| *kind as i32)));
    conditions.extend(Sql::one_of("e.cause", filter.causes.iter().map(|cause| *cause as i32)));
    conditions.extend(filter.only_failed.then(|| "e.failed = 1".to_owned()));
    let [from, until] = [from, until].map(|id| sql.bind(Value::Integer(id)));
    let query = format!(
        "SELECT e.id, e.kind, e.run_key, r.id, e.task_id, e.detail
         FROM run_events e CROSS JOIN runs r INDEXED BY runs_by_key ON r.key = e.run_key
         WHERE e.id > {from} AND e.id <= {until} AND {} ORDER BY e.id LIMIT {limit}",
        conditions.join(" AND ")
    );
    let read =
        |row: &Row| Ok((<(i64, i64, i64, i64, String)>::try_from(row)?, message::<EventDetail>(row, 5)?));
    let rows = db.query_all(&query, sql.values.as_slice(), read)?;
    if rows.is_empty() {
        return Ok(Vec::new());
    }
    let runs = load_runs(db, rows.iter().map(|((_, _, key, ..), _)| *key))?;
    let tasks =
        load_tasks(db, &Vec::from_iter(rows.iter().map(|((.., run, task_id), _)| (*run, &**task_id))))?;
    let events = rows.into_iter().zip(tasks).filter_map(|(((sequence, kind, key, ..), detail), task)| {
        let kind = EventType::try_from(kind as i32).unwrap_or_default();
        Some(Event { sequence, kind, run: runs.get(&key)?.1.clone(), task, detail })
    });
    Ok(events.collect())
}
