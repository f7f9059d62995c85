//! Events that are noted and not yet in the log.

use sidelight_proto::ingest::v1::TaskRecord;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::EventType;

use super::{append, load_runs, load_tasks};
use crate::model::{Event, HashSet, Result, Run};
use crate::store::Store;
use crate::store::runs::tasks_of;
use crate::store::sql::{Connection, List};

pub(crate) struct PendingEvent {
    pub(crate) row: i64,
    pub(crate) kind: EventType,
    pub(crate) noted_ms: i64,
    /// With the tasks that its outcome goes by. It is absent if the run has been deleted.
    pub(crate) run: Option<Run>,
    /// The task that the event is about, unless it is about the whole run.
    pub(crate) task: Option<TaskRecord>,
}

/// Notes events, each by its run's key and its task's id.
pub(in crate::store) fn note<'a>(
    db: &Connection,
    events: impl IntoIterator<Item = (u64, EventType, &'a str)>,
) -> Result<()> {
    let noted_ms = now_ms();
    let values = events.into_iter().map(|(key, kind, task_id)| (key as i64, kind as i64, task_id, noted_ms));
    db.execute_set(
        "INSERT INTO pending_events (run_key, kind, task_id, noted_ms) VALUES (?, ?, ?, ?)",
        values,
    )
    .map(drop)
}

impl Store {
    /// The first pending events after a row.
    pub(crate) async fn pending_events(&self, after: i64, limit: usize) -> Result<Vec<PendingEvent>> {
        self.read(move |db| {
            let sql = format!(
                "SELECT id, run_key, kind, task_id, noted_ms FROM pending_events WHERE id > ? ORDER BY id LIMIT {limit}"
            );
            let rows: Vec<(i64, i64, i64, String, i64)> = db.query_all(&sql, [after], |row| row.try_into())?;
            if rows.is_empty() {
                return Ok(Vec::new());
            }
            let mut runs = load_runs(db, rows.iter().map(|(_, key, ..)| *key))?;
            let tasks = tasks_of(db, &Vec::from_iter(runs.values().map(|(row, _)| *row)), 1)?;
            runs.values_mut().zip(tasks).for_each(|((_, run), tasks)| run.record.tasks = tasks);

            let named = || rows.iter().filter(|(.., task_id, _)| !task_id.is_empty());
            let wanted = named().map(|(_, key, _, task_id, _)| (runs.get(key).map_or(0, |it| it.0), &**task_id));
            let mut tasks = load_tasks(db, &wanted.collect::<Vec<_>>())?.into_iter();
            let event = |(row, key, kind, task_id, noted_ms): &(i64, i64, i64, String, i64)| PendingEvent {
                row: *row,
                kind: EventType::try_from(*kind as i32).unwrap_or_default(),
                noted_ms: *noted_ms,
                run: runs.get(key).map(|(_, run)| run.clone()),
                task: if task_id.is_empty() { None } else { tasks.next().flatten() },
            };
            Ok(rows.iter().map(event).collect())
        })
        .await
    }

    /// Replaces pending rows with their events, if they have any. A row that is gone gets none, and nor
    /// does a run whose end is in the log.
    pub(crate) async fn log_events(&self, settled: Vec<(i64, Option<Event>)>) -> Result<()> {
        self.write(move |db| {
            let rows = List(Vec::from_iter(settled.iter().map(|(row, _)| *row)));
            let sql = "DELETE FROM pending_events WHERE id IN (SELECT value FROM json_each(?)) RETURNING id";
            let taken: HashSet<i64> = db.query_all(sql, [rows], |row| row.get(0))?.into_iter().collect();
            let mut events: Vec<_> = settled
                .into_iter()
                .filter(|(row, _)| taken.contains(row))
                .filter_map(|(_, event)| event)
                .collect();

            let is_end = |event: &Event| event.kind == EventType::RunEnded;
            let keys =
                List(events.iter().filter(|it| is_end(it)).map(|it| it.run.key() as i64).collect::<Vec<_>>());
            let sql = "SELECT run_key FROM run_events INDEXED BY run_ends_by_run
                 WHERE kind = 2 AND run_key IN (SELECT value FROM json_each(?))";
            let mut ended: HashSet<i64> = db.query_all(sql, [keys], |row| row.get(0))?.into_iter().collect();
            events.retain(|event| !is_end(event) || ended.insert(event.run.key() as i64));
            append(db, &events)
        })
        .await
    }
}
