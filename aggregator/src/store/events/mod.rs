//! The log of runs' events.
//!
//! The commit that changes a run notes a pending event. One aggregator moves it to the log once the run is
//! described well enough, in one transaction, so that each event is logged exactly once. A start that is described
//! well enough already goes straight to the log.

mod loops;
pub(crate) mod pending;
mod read;

use prost::Message;
use sidelight_proto::ingest::v1::TaskRecord;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::EventType;

use super::Store;
use super::columns::message;
use super::runs::{SELECT_RUNS, from_row};
use super::sql::{Connection, List};
use crate::model::{Event, EventDetail, HashMap, Result, Run};

/// One write deletes at most this many events, so that ingest never waits long.
const EXPIRED_AT_ONCE: i64 = 5000;

const INSERT_EVENT: &str = "INSERT INTO run_events (stored_ms, run_key, kind, task_id, cause, failed, detail) VALUES (?, ?, ?, ?, ?, ?, ?)";

fn append(db: &Connection, events: &[Event]) -> Result<()> {
    let stored_ms = now_ms();
    let values = events.iter().map(|Event { kind, run, task, detail, .. }| {
        let (cause, failed) = detail.outcome.as_ref().map_or((0, false), |it| (it.cause.into(), it.failed));
        let (cause, task_id): (i64, &str) = (cause, task.as_ref().map_or("", |task| &task.task_id));
        (
            stored_ms,
            run.key() as i64,
            *kind as i64,
            task_id,
            cause,
            failed && !detail.is_repeat,
            detail.encode_to_vec(),
        )
    });
    db.execute_set(INSERT_EVENT, values).map(drop)
}

/// Logs the starts of runs, each given with its newest task.
pub(super) fn log_starts<'a>(
    db: &Connection,
    runs: impl Iterator<Item = (&'a Run, Option<&'a TaskRecord>)>,
) -> Result<()> {
    let stored_ms = now_ms();
    let values = runs.map(|(run, task)| {
        let task_id = task.filter(|task| run.ends_with(task)).map_or("", |task| &task.task_id);
        let time_ms = Some(run.record.started_at_ms).filter(|ms| *ms != 0).unwrap_or(stored_ms);
        let detail = EventDetail { time_ms, ..EventDetail::default() }.encode_to_vec();
        (stored_ms, run.key() as i64, EventType::RunStarted as i64, task_id, 0_i64, false, detail)
    });
    db.execute_set(INSERT_EVENT, values).map(drop)
}

/// By key: each run's row, and the run without its tasks.
fn load_runs(db: &Connection, keys: impl Iterator<Item = i64>) -> Result<HashMap<i64, (i64, Run)>> {
    let sql = format!("{SELECT_RUNS} WHERE r.key IN (SELECT value FROM json_each(?))");
    let runs = db.query_all(&sql, [List(keys.collect())], from_row)?;
    Ok(runs.into_iter().map(|(row, run)| (run.key() as i64, (row, run))).collect())
}

/// The task for each run's row and task id, where there is one.
fn load_tasks(db: &Connection, wanted: &[(i64, &str)]) -> Result<Vec<Option<TaskRecord>>> {
    let mut tasks = vec![None; wanted.len()];
    db.query_each(
        "SELECT record FROM tasks WHERE run = ? AND task_id = ?",
        wanted.iter().copied(),
        |index, row| message(row, 0).map(|task| tasks[index] = Some(task)),
    )?;
    Ok(tasks)
}

/// The newest event that has been deleted, and the newest of all.
fn bounds(db: &Connection) -> Result<(i64, i64)> {
    let sql = "SELECT expired_id, coalesce((SELECT max(id) FROM run_events), expired_id) FROM event_log";
    db.query_row(sql, [], |row| row.try_into())
}

/// The position just before the first event that was stored at or after a time.
fn position_at(db: &Connection, time_ms: i64) -> Result<i64> {
    let sql = "SELECT id - 1 FROM run_events WHERE stored_ms >= ? ORDER BY stored_ms, id LIMIT 1";
    let (expired, newest) = bounds(db)?;
    Ok(db.query_optional(sql, [time_ms], |row| row.get(0))?.unwrap_or(newest).max(expired))
}

impl Store {
    pub(crate) async fn newest_event(&self) -> Result<i64> {
        self.read(|db| Ok(bounds(db)?.1)).await
    }

    /// The position from which to read the events that were stored at or after a time.
    pub(crate) async fn event_position_at(&self, time_ms: i64) -> Result<i64> {
        self.read(move |db| position_at(db, time_ms)).await
    }

    /// Deletes some events from before a time, or past the newest `most`. True if more remain.
    pub(crate) async fn expire_events(&self, before_ms: i64, most: i64) -> Result<bool> {
        let due = move |db: &Connection| {
            let (expired, newest) = bounds(db)?;
            Ok((expired, position_at(db, before_ms)?.max(newest - most)))
        };
        let (expired, until) = self.read(due).await?;
        let step = until.min(expired + EXPIRED_AT_ONCE);
        if step > expired {
            self.write(move |db| {
                db.execute("DELETE FROM run_events WHERE id <= ?", [step])?;
                db.execute("UPDATE event_log SET expired_id = max(expired_id, ?)", [step])
            })
            .await?;
        }
        Ok(step < until)
    }

    /// Where a webhook has come to. A new one starts at the newest event.
    pub(crate) async fn webhook_position(&self, name: String) -> Result<i64> {
        self.write(move |db| {
            db.execute(
                "INSERT INTO webhook_positions VALUES (?, ?) ON CONFLICT DO NOTHING",
                (&name, bounds(db)?.1),
            )?;
            db.query_row("SELECT event FROM webhook_positions WHERE name = ?", [&name], |row| row.get(0))
        })
        .await
    }

    pub(crate) async fn save_webhook_position(&self, name: String, event: i64) -> Result<()> {
        let sql = "UPDATE webhook_positions SET event = ? WHERE name = ?";
        self.write(move |db| db.execute(sql, (event, name)).map(drop)).await
    }
}
