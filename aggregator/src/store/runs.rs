//! Reads and writes single runs and their tasks.

use prost::Message;
use sidelight_proto::ingest::v1::{RunRecord, TaskRecord};

use super::Store;
use super::columns::message;
use super::run_sums::class;
use super::sql::{Connection, List, Params, Row};
use crate::model::lifetime_usage::LifetimeUsage;
use crate::model::{HashMap, Result, Run, TASKS_PER_RUN};

/// Live tasks that are loaded with a run.
const MAX_LIVE_TASKS: u32 = 10_000;

/// Selects what [`from_row`] reads. The run's table is `r`.
pub(super) const SELECT_RUNS: &str = "
    SELECT r.id, r.record, r.tally, a.hostname, f.name, f.principal, r.agent FROM runs r
    JOIN agents a ON a.id = r.agent LEFT JOIN frameworks f ON f.framework_id = r.framework_id";

impl Store {
    /// The runs that are stored under these keys.
    pub(crate) async fn runs_by_key(&self, keys: Vec<u64>) -> Result<Vec<Run>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        self.read(move |db| load_each(db, keys)).await
    }

    /// The ids of the frameworks that registered with one of these principals.
    pub(crate) async fn frameworks_of(&self, principals: Vec<String>) -> Result<Vec<String>> {
        if principals.is_empty() {
            return Ok(principals);
        }
        let sql = "SELECT framework_id FROM frameworks WHERE principal IN (SELECT value FROM json_each(?))";
        self.read(move |db| db.query_all(sql, [List(principals)], |row| row.get(0))).await
    }

    /// Those of the values that are not the id of a stored framework.
    pub(crate) async fn unknown_framework_ids(&self, values: Vec<String>) -> Result<Vec<String>> {
        if values.is_empty() {
            return Ok(values);
        }
        self.read(move |db| {
            let mut unknown = Vec::new();
            for value in values {
                if !db.exists("SELECT 1 FROM frameworks WHERE framework_id = ?", [&value])? {
                    unknown.push(value);
                }
            }
            Ok(unknown)
        })
        .await
    }
}

/// Runs a query that begins with [`SELECT_RUNS`], and gives each run's row id with it.
pub(super) fn load_all(db: &Connection, sql: &str, values: impl Params) -> Result<Vec<(i64, Run)>> {
    with_tasks(db, db.query_all(sql, values, from_row)?)
}

/// The runs that are stored under these keys.
pub(super) fn load_each(db: &Connection, keys: impl IntoIterator<Item = u64>) -> Result<Vec<Run>> {
    let keys = List(keys.into_iter().map(|key| key as i64).collect::<Vec<_>>());
    if keys.0.is_empty() {
        return Ok(Vec::new());
    }
    let sql = format!("{SELECT_RUNS} WHERE r.key IN (SELECT value FROM json_each(?))");
    Ok(load_all(db, &sql, [keys])?.into_iter().map(|(_, run)| run).collect())
}

/// The row of the agent that a selected run is stored under.
pub(super) fn agent_of(row: &Row) -> Result<i64> {
    row.get(6)
}

pub(super) fn from_row(row: &Row) -> Result<(i64, Run)> {
    let mut record: RunRecord = message(row, 1)?;
    // The agent may have forgotten the framework of an old run, which other runs still name.
    if let Some(name) = row.get(4)? {
        (record.framework_name, record.principal) = (name, row.get(5)?);
    }
    Ok((row.get(0)?, Run { record, lifetime: message(row, 2)?, hostname: row.get(3)? }))
}

pub(super) fn with_tasks(db: &Connection, mut runs: Vec<(i64, Run)>) -> Result<Vec<(i64, Run)>> {
    let tasks = tasks_of(db, &Vec::from_iter(runs.iter().map(|(row, _)| *row)), MAX_LIVE_TASKS)?;
    runs.iter_mut().zip(tasks).for_each(|((_, run), tasks)| run.record.tasks = tasks);
    Ok(runs)
}

/// For each run's row, its newest live and ended tasks and its newest failed one, oldest first.
pub(super) fn tasks_of(db: &Connection, rows: &[i64], most_live: u32) -> Result<Vec<Vec<TaskRecord>>> {
    let sql = format!(
        "SELECT * FROM (SELECT id, record FROM tasks WHERE run = ?1 AND ended = 0 ORDER BY id DESC LIMIT {most_live}) live
         UNION ALL
         SELECT * FROM (SELECT id, record FROM tasks WHERE run = ?1 AND ended = 1 ORDER BY id DESC LIMIT {TASKS_PER_RUN}) past
         UNION ALL
         SELECT * FROM (SELECT id, record FROM tasks INDEXED BY failed_tasks_by_run
             WHERE run = ?1 AND ended = 1 AND state <> 'TASK_FINISHED' AND state <> 'TASK_KILLED'
             ORDER BY id DESC LIMIT 1) failure
         ORDER BY id"
    );
    let (mut tasks, mut last_id) = (vec![Vec::new(); rows.len()], None);
    db.query_each(&sql, rows.iter().map(|row| [*row]), |index, row| {
        let id = (index, row.get::<i64>(0)?);
        if last_id.replace(id) != Some(id) {
            tasks[index].push(message(row, 1)?);
        }
        Ok(())
    })?;
    Ok(tasks)
}

/// Saves the figures so far of those runs that are live.
pub(super) fn save_lifetimes(db: &Connection, runs: &[Run]) -> Result<()> {
    let values = |run: &Run| {
        let LifetimeUsage { cpu_nanos, peak_rss_bytes, .. } = run.lifetime;
        (run.lifetime.encode_to_vec(), signed(cpu_nanos), signed(peak_rss_bytes), run.key() as i64)
    };
    db.execute_set(
        "UPDATE runs SET tally = ?, cpu_nanos = ?, peak_rss_bytes = ? WHERE key = ? AND ended_at IS NULL",
        runs.iter().map(values),
    )?;
    Ok(())
}

/// Adds or replaces runs, each given with its agent's row. Gives their rows by their keys.
pub(super) fn write_rows<'a>(
    db: &Connection,
    runs: impl Iterator<Item = (i64, &'a Run)>,
) -> Result<HashMap<i64, i64>> {
    let changing = "parent_key, framework_id, role, executor_id, started_at, ended_at, cpu_nanos, cpu_exact, \
         peak_rss_bytes, peak_total_bytes, oom_killed, record, tally, class";
    let sql = format!(
        "INSERT INTO runs (key, agent, container_id, agent_id, failed, {changing})
         VALUES (?, ?, ?, ?, 0, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
         ON CONFLICT (key) DO UPDATE SET ({changing}) = (excluded.{}) RETURNING key, id",
        changing.replace(", ", ", excluded.")
    );
    let values = |(agent, run): (i64, &'a Run)| {
        let record = &run.record;
        (
            run.key() as i64,
            agent,
            &record.container_id,
            &record.agent_id,
            run.parent_key().map(|key| key as i64),
            &record.framework_id,
            &record.role,
            &record.executor_id,
            record.started_at_ms,
            run.ended_at_ms(),
            signed(run.cpu_nanos()),
            record.end.is_some_and(|end| end.cpu_exact),
            signed(run.lifetime.peak_rss_bytes),
            signed(record.peak_total_bytes),
            record.oom_killed,
            record.encode_to_vec(),
            run.lifetime.encode_to_vec(),
            class::likely(run),
        )
    };
    let mut ids = HashMap::default();
    db.query_set(&sql, runs.map(values), |row| row.try_into().map(|(key, id)| _ = ids.insert(key, id)))?;
    Ok(ids)
}

/// What a task's `labels` hold if `KEY` or `KEY=VALUE` selects it. A newline begins nothing else there.
pub(super) fn label_term(selector: &str) -> String {
    format!("\n{}", serde_json::Value::from(selector))
}

pub(crate) fn signed(count: Option<u64>) -> Option<i64> {
    count.map(|count| i64::try_from(count).unwrap_or(i64::MAX))
}
