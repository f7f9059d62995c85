//! Gives each crash loop one event.

use sidelight_proto::time::now_ms;
use sidelight_proto::v1::EventType;

use super::append;
use crate::model::{Event, EventDetail, HashMap, MINUTE_MS, Result, outcome};
use crate::store::Store;
use crate::store::run_search::failures::{CRASH_LOOP_SPAN_MS, Failures};
use crate::store::runs::{self, SELECT_RUNS};
use crate::store::sql::Connection;

/// A loop that backs off has too few failures in its span between them, and is still the same loop.
const FORGOTTEN_AFTER_MS: i64 = 2 * CRASH_LOOP_SPAN_MS;

/// A framework's id, an executor id and an app.
type LoopId = (String, String, String);

fn id_of(found: &Failures) -> LoopId {
    (found.framework_id.clone(), found.executor_id.clone(), found.app.clone())
}

/// The loops that have had their event, each with about the time of its last failure.
fn announced(db: &Connection) -> Result<HashMap<LoopId, i64>> {
    let sql = "SELECT framework_id, executor_id, app, last_ms FROM announced_loops";
    Ok(db.query_all(sql, [], |row| Ok((row.try_into()?, row.get(3)?)))?.into_iter().collect())
}

impl Store {
    /// Logs an event for each of the present loops that is new, and forgets those that are long over.
    pub(crate) async fn log_crash_loops(&self, mut present: Vec<Failures>) -> Result<()> {
        let (known, over_ms) = (self.read(announced).await?, now_ms() - FORGOTTEN_AFTER_MS);
        present.retain(|found| {
            known.get(&id_of(found)).is_none_or(|last_ms| found.last_ms - last_ms > MINUTE_MS)
        });
        if present.is_empty() && known.values().all(|last_ms| *last_ms >= over_ms) {
            return Ok(());
        }
        self.write(move |db| {
            let known = announced(db)?;
            let sql = "DELETE FROM announced_loops WHERE framework_id = ? AND executor_id = ? AND app = ?";
            db.execute_each(sql, present.iter().map(id_of).filter(|id| known.contains_key(id)))?;
            db.execute("DELETE FROM announced_loops WHERE last_ms < ?", [over_ms])?;
            let rows = present.iter().map(|it| (&it.framework_id, &it.executor_id, &it.app, it.last_ms));
            db.execute_set("INSERT INTO announced_loops VALUES (?, ?, ?, ?)", rows)?;
            let mut events = Vec::new();
            for found in present.iter().filter(|found| !known.contains_key(&id_of(found))) {
                let newest =
                    runs::load_all(db, &format!("{SELECT_RUNS} WHERE r.id = ?"), [found.newest_row])?;
                let Some((_, mut run)) = newest.into_iter().next() else { continue };
                let tasks = std::mem::take(&mut run.record.tasks);
                let (outcome, task) = outcome::of_run(&run, &tasks).unzip();
                let detail = EventDetail {
                    time_ms: found.last_ms,
                    outcome,
                    crash_loop: Some(found.to_api()),
                    is_repeat: false,
                };
                let task = task.flatten().cloned();
                events.push(Event { sequence: 0, kind: EventType::CrashLoop, run, task, detail });
            }
            append(db, &events)
        })
        .await
    }
}
