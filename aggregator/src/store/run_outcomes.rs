//! Keeps the columns `cause` and `failed` of runs in line with their records.

use sidelight_proto::v1::EventType;

use super::Store;
use super::events::pending;
use super::run_sums::SumContributions;
use super::runs::{self, SELECT_RUNS, from_row};
use super::sql::Connection;
use crate::model::{Result, Run, outcome};

/// Runs of format 1 that one write gives a cause.
const RUNS_AT_ONCE: usize = 500;
const WITHOUT_CAUSE: &str =
    "SELECT id FROM runs INDEXED BY runs_without_cause WHERE judged_failed <> failed AND class > 0";

/// Stores the outcomes of runs, each given with its row. The caller settles their sums.
pub(super) fn write(db: &Connection, runs: &[(i64, &Run)]) -> Result<()> {
    let tasks = runs::tasks_of(db, &Vec::from_iter(runs.iter().map(|(row, _)| *row)), 1)?;
    let values = runs.iter().zip(&tasks).map(|((row, run), tasks)| {
        let outcome = outcome::of_run(run, tasks).map(|(outcome, _)| outcome).unwrap_or_default();
        let judged_failed = if run.is_live() { -1 } else { i64::from(outcome.failed) };
        (*row, i64::from(outcome.cause), outcome.failed, judged_failed)
    });
    let sql = "UPDATE runs SET cause = ?2, failed = ?3, judged_failed = ?4
         WHERE id = ?1 AND (cause, failed, judged_failed) <> (?2, ?3, ?4)";
    db.execute_set(sql, values).map(drop)
}

/// Whether some ended runs have no cause yet.
pub(super) fn are_lacking(db: &Connection) -> Result<bool> {
    db.exists(&format!("{WITHOUT_CAUSE} LIMIT 1"), [])
}

impl Store {
    /// Gives a cause to some runs that an aggregator of format 1 has ended, the newest first, and an event
    /// to those that it ended after the upgrade. False if there were none.
    pub(crate) async fn add_missing_causes(&self) -> Result<bool> {
        if !self.read(are_lacking).await? {
            return Ok(false);
        }
        self.write(|db| {
            let sql = format!(
                "{SELECT_RUNS} WHERE r.id IN ({WITHOUT_CAUSE} ORDER BY id DESC LIMIT {RUNS_AT_ONCE})"
            );
            let runs = db.query_all(&sql, [], from_row)?;
            let contributions =
                SumContributions::of(db, runs.iter().map(|(_, run)| run.key() as i64).collect())?;
            write(db, &Vec::from_iter(runs.iter().map(|(row, run)| (*row, run))))?;
            contributions.apply(db)?;

            let began_ms: i64 = db.query_row("SELECT began_ms FROM event_log", [], |row| row.get(0))?;
            let recent = runs.iter().filter(|(_, run)| run.ended_at_ms() >= Some(began_ms));
            pending::note(db, recent.map(|(_, run)| (run.key(), EventType::RunEnded, "")))?;
            Ok(!runs.is_empty())
        })
        .await
    }
}
