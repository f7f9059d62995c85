//! Loads all that memory needs of an agent: its progress, its live runs and their recent intervals.

use sidelight_proto::ingest::v1::AgentStatus;

use super::columns::{self, message};
use super::runs::{self, SELECT_RUNS};
use super::sql::{Connection, Row};
use crate::codec::Progress;
use crate::model::{HashMap, HashSet, Interval, LifetimeUsage, Result, Run};

/// All that memory holds of an agent, as it was committed.
pub(crate) struct StoredAgent {
    pub(crate) row: i64,
    pub(crate) agent_id: String,
    pub(crate) hostname: String,
    pub(crate) progress: Progress,
    pub(crate) status: AgentStatus,
    /// The epoch of its newest usage stream.
    pub(crate) epoch: i64,
    /// The newest row of `usage_changes`. All up to it is included.
    pub(crate) change: i64,
    /// The live runs with their whole lifetime totals, and the ended ones that `intervals` mention.
    pub(crate) runs: Vec<Run>,
    /// Recent ones, in order.
    pub(crate) intervals: Vec<Interval>,
}

pub(super) fn load_agent(db: &Connection, row: i64, recent_ms: i64) -> Result<Option<StoredAgent>> {
    let read = |found: &Row| {
        let (agent_id, hostname, epoch, change, summed_batch) = found.try_into()?;
        let (progress, status) = (message(found, 5)?, message(found, 6)?);
        let (runs, intervals) = Default::default();
        let agent = StoredAgent { row, agent_id, hostname, progress, status, epoch, change, runs, intervals };
        Ok((agent, summed_batch))
    };
    let sql = "SELECT agent_id, hostname, usage_epoch, (SELECT max(id) FROM usage_changes), tallied_batch, progress, status
             FROM agents WHERE id = ?";
    let found = db.query_optional(sql, [row], read)?;
    let Some((mut agent, summed_batch)) = found else { return Ok(None) };

    let (saved, batches) = (saved_lifetimes(db, row)?, recent_batches(db, row, summed_batch, recent_ms)?);
    let own = runs::load_all(db, &format!("{SELECT_RUNS} WHERE r.agent = ? AND r.ended_at IS NULL"), [row])?;
    let mut runs: HashMap<u64, Run> = own.into_iter().map(|(_, run)| (run.key(), run)).collect();
    // These have ended, or are live and stored under an earlier id of the same host.
    let sampled = batches.iter().flat_map(|(_, intervals)| intervals).map(|interval| interval.run_key);
    let others: HashSet<u64> =
        sampled.chain(saved.keys().copied()).filter(|key| !runs.contains_key(key)).collect();
    runs.extend(runs::load_each(db, others)?.into_iter().map(|run| (run.key(), run)));
    for (key, run) in runs.iter_mut().filter(|(_, run)| run.is_live()) {
        run.lifetime = saved.get(key).copied().unwrap_or(run.lifetime);
    }
    for (id, intervals) in batches.into_iter().rev() {
        for interval in intervals.iter().filter(|_| id > summed_batch) {
            if let Some(run) = runs.get_mut(&interval.run_key).filter(|run| run.is_live()) {
                run.lifetime.add(interval);
            }
        }
        agent.intervals.extend(intervals);
    }
    agent.runs = runs.into_values().collect();
    Ok(Some(agent))
}

/// The id and the intervals of each batch after `summed` or less than `recent_ms` old, the newest first.
fn recent_batches(
    db: &Connection,
    agent: i64,
    summed: i64,
    recent_ms: i64,
) -> Result<Vec<(i64, Vec<Interval>)>> {
    let sql = "SELECT id, end_ms, intervals FROM usage_batches WHERE agent = ? ORDER BY id DESC";
    let (mut batches, mut newest_ms) = (Vec::new(), None);
    db.stream(sql, [agent], |row| {
        let (id, end_ms): (i64, i64) = row.try_into()?;
        let is_needed = end_ms >= *newest_ms.get_or_insert(end_ms) - recent_ms || id > summed;
        if is_needed {
            // History names a damaged batch.
            batches.push((id, columns::intervals(row, 2)?.unwrap_or_default()));
        }
        Ok(is_needed)
    })?;
    Ok(batches)
}

#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct SavedLifetimes {
    #[prost(fixed64, repeated, tag = "1")]
    pub(super) run_keys: Vec<u64>,
    #[prost(message, repeated, tag = "2")]
    pub(super) lifetimes: Vec<LifetimeUsage>,
}

/// By run key. A run that is not among them has its totals in its own row.
fn saved_lifetimes(db: &Connection, agent: i64) -> Result<HashMap<u64, LifetimeUsage>> {
    let sql = "SELECT tallies FROM live_tallies WHERE agent = ?";
    let saved: SavedLifetimes = db.query_optional(sql, [agent], |row| message(row, 0))?.unwrap_or_default();
    Ok(saved.run_keys.into_iter().zip(saved.lifetimes).collect())
}
