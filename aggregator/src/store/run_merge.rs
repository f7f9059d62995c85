//! Merges updates into a run's stored record and its tasks.

use prost::Message;
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{Label, RunRecord, TaskRecord};

use super::run_sums::{self, SumContributions};
use super::runs::{SELECT_RUNS, from_row, label_term, write_row};
use super::sql::Connection;
use super::{lifetimes, output_runs};
use crate::model::{LifetimeUsage, Result, Run, merge_task};

/// Adds a run, or merges an update into it. `agent` is the row of the agent that reports it.
pub(super) fn merge(
    db: &Connection,
    agent: i64,
    update: &RunRecord,
    lifetime: Option<LifetimeUsage>,
) -> Result<()> {
    let key = run_key(&update.container_id) as i64;
    let (id, mut run) = db
        .query_optional(&format!("{SELECT_RUNS} WHERE r.key = ?"), [key], from_row)?
        .map_or((None, Run::default()), |(id, run)| (Some(id), run));
    let framework_before = (run.record.framework_name.clone(), run.record.principal.clone(), id);
    let sql = "SELECT 1 FROM agents WHERE id = ? AND hostname = ?";
    if id.is_some() && !db.exists(sql, (agent, &run.hostname))? {
        // One host has no say in another's runs.
        return Ok(());
    }
    if id.is_some() && run.is_live() && lifetime.is_none() {
        run.lifetime = lifetimes::hand_over(db, key, agent)?.unwrap_or(run.lifetime);
    }
    let (had_ended, started_before_ms) = (!run.is_live(), run.record.started_at_ms);
    if !run.merge(update) || (id.is_none() && run.record.agent_id.is_empty()) {
        return Ok(());
    }
    run.record.tasks.clear();
    // Two rows of one host can each hold a run in memory, and the one that knows less can end it last.
    let is_news = |new: &LifetimeUsage| !had_ended || new.cpu_nanos > run.lifetime.cpu_nanos;
    run.lifetime = lifetime.filter(is_news).unwrap_or(run.lifetime);

    let record = &run.record;
    if id.is_none() || framework_before != (record.framework_name.clone(), record.principal.clone(), id) {
        // Mesos lets no framework change its principal, and limited tokens go by it.
        let sql = "INSERT INTO frameworks VALUES (?, ?, ?) ON CONFLICT (framework_id) DO UPDATE
             SET name = excluded.name, principal = coalesce(nullif(frameworks.principal, ''), excluded.principal)
             WHERE excluded.name <> ''
                 AND (frameworks.name, frameworks.principal) <> (excluded.name, excluded.principal)";
        db.execute(sql, [&record.framework_id, &record.framework_name, &record.principal])?;
    }
    let contributions =
        if had_ended { SumContributions::of(db, vec![key])? } else { SumContributions::of_unended(key) };
    let (was_stored, id) = (id.is_some(), write_row(db, agent, &run)?);
    if !was_stored {
        db.execute("INSERT INTO agent_ids VALUES (?, ?) ON CONFLICT DO NOTHING", (&record.agent_id, agent))?;
    } else if !run.is_live() || record.started_at_ms != started_before_ms {
        run_sums::place_tasks(db, [id])?;
    }
    for task in &update.tasks {
        if let Some(added) = write_task(db, id, task)?.filter(|_| was_stored) {
            output_runs::note_late_task(db, key, added)?;
        }
    }
    if !run.is_live() {
        // A task that its scheduler killed takes its executor down by signal, which is no failure.
        let bad_exit = record.end.and_then(|end| end.exit_code).is_some_and(|code| code != 0);
        let sql = "UPDATE runs SET failed = CASE WHEN oom_killed = 1
                 OR EXISTS (SELECT 1 FROM tasks WHERE run = ?1 AND state = 'TASK_FAILED')
                 OR (?2 = 1 AND NOT EXISTS (SELECT 1 FROM tasks WHERE run = ?1 AND state = 'TASK_KILLED'))
             THEN 1 ELSE 0 END WHERE id = ?1";
        db.execute(sql, (id, bad_exit))?;
        contributions.apply(db)?;
    }
    Ok(())
}

/// Gives the task's row if it is new.
fn write_task(db: &Connection, run: i64, update: &TaskRecord) -> Result<Option<i64>> {
    let sql = "SELECT record FROM tasks WHERE task_id = ? AND run = ?";
    let stored: Option<Vec<u8>> = db.query_optional(sql, (&update.task_id, run), |row| row.get(0))?;
    let mut task = stored.as_deref().map_or_else(|| Ok(update.clone()), TaskRecord::decode)?;
    merge_task(&mut task, update);
    let record = task.encode_to_vec();
    if stored.as_ref() == Some(&record) {
        return Ok(None);
    }
    let labels: String = (task.labels.iter().filter(|label| !label.key.contains('=')))
        .flat_map(|Label { key, value }| [label_term(key), label_term(&format!("{key}={value}"))])
        .collect();
    let sql = "INSERT INTO tasks (run, task_id, app, state, ended, labels, record, run_class, run_started_at)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7,
                 (SELECT class FROM runs WHERE id = ?1), (SELECT started_at FROM runs WHERE id = ?1))
             ON CONFLICT (task_id, run) DO UPDATE SET app = ?3, state = ?4, ended = ?5, labels = ?6, record = ?7
             RETURNING id";
    let id = db.query_row(
        sql,
        (run, &task.task_id, &task.app, &task.state, task.ended_at_ms != 0, labels, &record),
        |row| row.get(0),
    )?;
    Ok(stored.is_none().then_some(id))
}
