//! Reads and writes single runs and their tasks.

use prost::Message;
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{Label, RunRecord, TaskRecord};

use super::run_sums::{self, Shares, class};
use super::sql::{Connection, Params, Row, params};
use super::{Result, Store, output_runs, tallies};
use crate::run::{Run, TASKS_PER_RUN, merge_task};
use crate::tally::Tally;

/// Live tasks that are loaded with a run.
const MAX_LIVE_TASKS: u32 = 10_000;

/// Selects what [`from_row`] reads. The run's table is `r`.
pub(super) const SELECT_RUNS: &str = "
    SELECT r.id, r.record, r.tally, a.hostname, f.name, f.principal FROM runs r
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
        self.read(move |db| {
            let mut statement =
                db.prepare_cached("SELECT framework_id FROM frameworks WHERE principal = ?")?;
            let mut ids = Vec::new();
            for principal in principals {
                for id in statement.query_map([principal], |row| row.get(0))? {
                    ids.push(id?);
                }
            }
            Ok(ids)
        })
        .await
    }

    /// Those of the values that are not the id of a stored framework.
    pub(crate) async fn unknown_framework_ids(&self, values: Vec<String>) -> Result<Vec<String>> {
        if values.is_empty() {
            return Ok(values);
        }
        self.read(move |db| {
            let mut known = db.prepare_cached("SELECT 1 FROM frameworks WHERE framework_id = ?")?;
            let mut unknown = Vec::new();
            for value in values {
                if !known.exists([&value])? {
                    unknown.push(value);
                }
            }
            Ok(unknown)
        })
        .await
    }
}

pub(super) fn load(db: &Connection, key: u64) -> Result<Option<Run>> {
    Ok(load_all(db, &format!("{SELECT_RUNS} WHERE r.key = ?"), [key as i64])?.pop().map(|(_, run)| run))
}

/// Runs a query that begins with [`SELECT_RUNS`], and gives each run's row id with it.
pub(super) fn load_all(db: &Connection, sql: &str, values: impl Params) -> Result<Vec<(i64, Run)>> {
    with_tasks(db, db.prepare_cached(sql)?.query_map(values, from_row)?.collect::<Result<_>>()?)
}

/// The runs that are stored under these keys.
pub(super) fn load_each(db: &Connection, keys: impl IntoIterator<Item = u64>) -> Result<Vec<Run>> {
    let (sql, mut found) = (format!("{SELECT_RUNS} WHERE r.key = ?"), Vec::new());
    db.query_each(&sql, keys.into_iter().map(|key| [key as i64]), |_, row| {
        from_row(row).map(|run| found.push(run))
    })?;
    Ok(with_tasks(db, found)?.into_iter().map(|(_, run)| run).collect())
}

fn from_row(row: &Row) -> Result<(i64, Run)> {
    let mut record: RunRecord = message(row, 1)?;
    // The agent may have forgotten the framework of an old run, which other runs still name.
    if let Some(name) = row.get(4)? {
        (record.framework_name, record.principal) = (name, row.get(5)?);
    }
    Ok((row.get(0)?, Run { record, tally: message(row, 2)?, hostname: row.get(3)? }))
}

/// Decodes a column that holds a message.
pub(super) fn message<M: Message + Default>(row: &Row, column: usize) -> Result<M> {
    Ok(M::decode(row.blob(column)?)?)
}

fn with_tasks(db: &Connection, mut runs: Vec<(i64, Run)>) -> Result<Vec<(i64, Run)>> {
    let tasks = format!(
        "SELECT * FROM (SELECT id, record FROM tasks WHERE run = ?1 AND ended = 0 ORDER BY id DESC LIMIT {MAX_LIVE_TASKS}) live
         UNION ALL
         SELECT * FROM (SELECT id, record FROM tasks WHERE run = ?1 AND ended = 1 ORDER BY id DESC LIMIT {TASKS_PER_RUN}) past
         ORDER BY id"
    );
    let ids: Vec<_> = runs.iter().map(|(id, _)| [*id]).collect();
    db.query_each(&tasks, ids, |index, row| {
        message(row, 1).map(|task| runs[index].1.record.tasks.push(task))
    })?;
    Ok(runs)
}

/// Adds a run, or merges news into it. `agent` is the row of the agent that reports it.
pub(super) fn merge(db: &Connection, agent: i64, news: &RunRecord, tally: Option<Tally>) -> Result<()> {
    let key = run_key(&news.container_id) as i64;
    let (id, mut run) = db
        .prepare_cached(&format!("{SELECT_RUNS} WHERE r.key = ?"))?
        .query_optional([key], from_row)?
        .map_or((None, Run::default()), |(id, run)| (Some(id), run));
    let framework_before = (run.record.framework_name.clone(), run.record.principal.clone(), id);
    if id.is_some()
        && !db
            .prepare_cached("SELECT 1 FROM agents WHERE id = ? AND hostname = ?")?
            .exists(params![agent, run.hostname])?
    {
        // One host has no say in another's runs.
        return Ok(());
    }
    if id.is_some() && run.is_live() && tally.is_none() {
        run.tally = tallies::hand_over(db, key, agent)?.unwrap_or(run.tally);
    }
    let (had_ended, started_before_ms) = (!run.is_live(), run.record.started_at_ms);
    if !run.merge(news) || (id.is_none() && run.record.agent_id.is_empty()) {
        return Ok(());
    }
    run.record.tasks.clear();
    run.tally = tally.unwrap_or(run.tally);

    let record = &run.record;
    if id.is_none() || framework_before != (record.framework_name.clone(), record.principal.clone(), id) {
        // Mesos lets no framework change its principal, and limited tokens go by it.
        db.prepare_cached(
            "INSERT INTO frameworks VALUES (?, ?, ?) ON CONFLICT (framework_id) DO UPDATE
             SET name = excluded.name, principal = coalesce(nullif(frameworks.principal, ''), excluded.principal)
             WHERE excluded.name <> ''
                 AND (frameworks.name, frameworks.principal) <> (excluded.name, excluded.principal)",
        )?
        .execute([&record.framework_id, &record.framework_name, &record.principal])?;
    }
    let shares = if had_ended { Shares::of(db, vec![key])? } else { Shares::of_unended(key) };
    let (was_stored, id) = (id.is_some(), write_row(db, agent, &run)?);
    if !was_stored {
        db.execute("INSERT INTO agent_ids VALUES (?, ?) ON CONFLICT DO NOTHING", (&record.agent_id, agent))?;
    } else if !run.is_live() || record.started_at_ms != started_before_ms {
        run_sums::place_tasks(db, [id])?;
    }
    for task in &news.tasks {
        if let Some(added) = write_task(db, id, task)?.filter(|_| was_stored) {
            output_runs::note_late_task(db, key, added)?;
        }
    }
    if !run.is_live() {
        // A task that its scheduler killed takes its executor down by signal, which is no failure.
        let bad_exit = record.end.and_then(|end| end.exit_code).is_some_and(|code| code != 0);
        db.prepare_cached(
            "UPDATE runs SET failed = CASE WHEN oom_killed = 1
                 OR EXISTS (SELECT 1 FROM tasks WHERE run = ?1 AND state = 'TASK_FAILED')
                 OR (?2 = 1 AND NOT EXISTS (SELECT 1 FROM tasks WHERE run = ?1 AND state = 'TASK_KILLED'))
             THEN 1 ELSE 0 END WHERE id = ?1",
        )?
        .execute(params![id, bad_exit])?;
        shares.settle(db)?;
    }
    Ok(())
}

/// Saves the figures so far of those runs that are live.
pub(super) fn save_tallies(db: &Connection, runs: &[Run]) -> Result<()> {
    let values = |run: &Run| {
        let tally = run.tally;
        (tally.encode_to_vec(), signed(tally.cpu_nanos), signed(tally.peak_rss_bytes), run.key() as i64)
    };
    db.execute_each(
        "UPDATE runs SET tally = ?, cpu_nanos = ?, peak_rss_bytes = ? WHERE key = ? AND ended_at IS NULL",
        runs.iter().map(values),
    )?;
    Ok(())
}

fn write_row(db: &Connection, agent: i64, run: &Run) -> Result<i64> {
    let record = &run.record;
    let mut statement = db.prepare_cached(
        "INSERT INTO runs (key, agent, container_id, agent_id, failed, parent_key, framework_id, role, executor_id,
             started_at, ended_at, cpu_nanos, cpu_exact, peak_rss_bytes, peak_total_bytes, oom_killed, record, tally, class)
         VALUES (?1, ?2, ?3, ?4, 0, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17, ?18)
         ON CONFLICT (key) DO UPDATE SET parent_key = ?5, framework_id = ?6, role = ?7, executor_id = ?8,
             started_at = ?9, ended_at = ?10, cpu_nanos = ?11, cpu_exact = ?12, peak_rss_bytes = ?13,
             peak_total_bytes = ?14, oom_killed = ?15, record = ?16, tally = ?17, class = ?18
         RETURNING id",
    )?;
    let values = params![
        run.key() as i64,
        agent,
        record.container_id,
        record.agent_id,
        run.parent_key().map(|key| key as i64),
        record.framework_id,
        record.role,
        record.executor_id,
        record.started_at_ms,
        run.ended_at_ms(),
        signed(run.cpu_nanos()),
        record.end.is_some_and(|end| end.cpu_exact),
        signed(run.tally.peak_rss_bytes),
        signed(record.peak_total_bytes),
        record.oom_killed,
        record.encode_to_vec(),
        run.tally.encode_to_vec(),
        class::likely(run),
    ];
    statement.query_row(values, |row| row.get(0))
}

/// Gives the task's row if it is new.
fn write_task(db: &Connection, run: i64, news: &TaskRecord) -> Result<Option<i64>> {
    let stored: Option<Vec<u8>> = db
        .prepare_cached("SELECT record FROM tasks WHERE task_id = ? AND run = ?")?
        .query_optional(params![news.task_id, run], |row| row.get(0))?;
    let mut task = stored.as_deref().map_or_else(|| Ok(news.clone()), TaskRecord::decode)?;
    merge_task(&mut task, news);
    let record = task.encode_to_vec();
    if stored.as_ref() == Some(&record) {
        return Ok(None);
    }
    let labels: String = (task.labels.iter().filter(|label| !label.key.contains('=')))
        .flat_map(|Label { key, value }| [label_term(key), label_term(&format!("{key}={value}"))])
        .collect();
    let id = db
        .prepare_cached(
            "INSERT INTO tasks (run, task_id, app, state, ended, labels, record, run_class, run_started_at)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7,
                 (SELECT class FROM runs WHERE id = ?1), (SELECT started_at FROM runs WHERE id = ?1))
             ON CONFLICT (task_id, run) DO UPDATE SET app = ?3, state = ?4, ended = ?5, labels = ?6, record = ?7
             RETURNING id",
        )?
        .query_row(
            params![run, task.task_id, task.app, task.state, task.ended_at_ms != 0, labels, record],
            |row| row.get(0),
        )?;
    Ok(stored.is_none().then_some(id))
}

/// What a task's `labels` hold if `KEY` or `KEY=VALUE` selects it. A newline begins nothing else there.
pub(super) fn label_term(selector: &str) -> String {
    format!("\n{}", serde_json::Value::from(selector))
}

pub(crate) fn signed(count: Option<u64>) -> Option<i64> {
    count.map(|count| i64::try_from(count).unwrap_or(i64::MAX))
}
