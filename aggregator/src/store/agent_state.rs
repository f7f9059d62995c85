//! Loads all that memory needs of an agent: its progress, its live runs and their recent intervals.

use sidelight_proto::ingest::v1::AgentStatus;

use super::columns::{self, message};
use super::runs::{self, SELECT_RUNS};
use super::sql::{Connection, List, Row};
use crate::codec::{Progress, detail_rows};
use crate::model::{DetailRow, HashMap, HashSet, Interval, LifetimeUsage, Result, Run};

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
    /// Those of the newest batch that has any.
    pub(crate) details: Vec<DetailRow>,
}

pub(super) fn load_agent(db: &Connection, row: i64, recent_ms: i64) -> Result<Option<StoredAgent>> {
    Ok(load_agents(db, &[row], recent_ms)?.pop())
}

/// Those of the agents that are stored. It takes the same few statements for any number.
pub(super) fn load_agents(db: &Connection, rows: &[i64], recent_ms: i64) -> Result<Vec<StoredAgent>> {
    let read = |found: &Row| {
        let (agent_id, hostname, epoch, change, summed_batch) = found.try_into()?;
        let (progress, status, row) = (message(found, 5)?, message(found, 6)?, found.get(7)?);
        let (runs, intervals, details) = Default::default();
        let agent = StoredAgent {
            row,
            agent_id,
            hostname,
            progress,
            status,
            epoch,
            change,
            runs,
            intervals,
            details,
        };
        let saved: SavedLifetimes = message(found, 8)?;
        let saved = saved.run_keys.into_iter().zip(saved.lifetimes).collect();
        Ok(Loading { agent, summed_batch, saved, batches: Vec::new(), runs: HashMap::default() })
    };
    let sql = "SELECT agent_id, hostname, usage_epoch, coalesce((SELECT max(id) FROM usage_changes), 0), tallied_batch,
                 progress, status, a.id, coalesce(t.tallies, x'')
             FROM agents a LEFT JOIN live_tallies t ON t.agent = a.id WHERE a.id IN (SELECT value FROM json_each(?))";
    let mut all = db.query_all(sql, [List(rows.to_vec())], read)?;

    // They begin after the newest batch that is both summed and older than `recent_ms`.
    let sql = "SELECT id, intervals, details FROM usage_batches WHERE agent = ?1 AND id > coalesce((
                 SELECT id FROM usage_batches WHERE agent = ?1 AND id <= ?2
                     AND end_ms + ?3 < (SELECT end_ms FROM usage_batches WHERE agent = ?1 ORDER BY id DESC LIMIT 1)
                 ORDER BY id DESC LIMIT 1), 0)
             ORDER BY id";
    let wanted: Vec<_> = all.iter().map(|it| [it.agent.row, it.summed_batch, recent_ms]).collect();
    db.query_each(sql, wanted, |index, row| {
        // History names a damaged batch.
        let details = detail_rows::read(&columns::packed(row, 2)?).unwrap_or_default();
        all[index].batches.push((row.get(0)?, columns::intervals(row, 1)?.unwrap_or_default(), details));
        Ok(())
    })?;

    let (sql, mut owners, mut own) =
        (format!("{SELECT_RUNS} WHERE r.agent = ? AND r.ended_at IS NULL"), Vec::new(), Vec::new());
    db.query_each(&sql, Vec::from_iter(all.iter().map(|it| [it.agent.row])), |index, row| {
        owners.push(index);
        runs::from_row(row).map(|run| own.push(run))
    })?;
    for (index, (_, run)) in owners.into_iter().zip(runs::with_tasks(db, own)?) {
        all[index].runs.insert(run.key(), run);
    }
    let lacking: Vec<_> = all.iter().map(Loading::lacking_runs).collect();
    let others = runs::load_each(db, lacking.iter().flatten().copied())?;
    let others: HashMap<u64, Run> = others.into_iter().map(|run| (run.key(), run)).collect();
    for (loading, keys) in all.iter_mut().zip(lacking) {
        loading.runs.extend(keys.into_iter().filter_map(|key| Some((key, others.get(&key)?.clone()))));
    }
    Ok(all.into_iter().map(Loading::finish).collect())
}

struct Loading {
    agent: StoredAgent,
    summed_batch: i64,
    /// By run key. A run that is not among them has its totals in its own row.
    saved: HashMap<u64, LifetimeUsage>,
    /// Each with its id, in order.
    batches: Vec<(i64, Vec<Interval>, Vec<DetailRow>)>,
    runs: HashMap<u64, Run>,
}

impl Loading {
    /// These have ended, or are live and stored under an earlier id of the same host.
    fn lacking_runs(&self) -> HashSet<u64> {
        let sampled = self.batches.iter().flat_map(|(_, intervals, _)| intervals).map(|it| it.run_key);
        sampled.chain(self.saved.keys().copied()).filter(|key| !self.runs.contains_key(key)).collect()
    }

    fn finish(self) -> StoredAgent {
        let Self { mut agent, summed_batch, saved, batches, mut runs } = self;
        for (key, run) in runs.iter_mut().filter(|(_, run)| run.is_live()) {
            run.lifetime = saved.get(key).copied().unwrap_or(run.lifetime);
        }
        for (id, intervals, details) in batches {
            for row in details.iter().filter(|_| id > summed_batch) {
                if let Some(run) = runs.get_mut(&row.key).filter(|run| run.is_live()) {
                    run.lifetime.add_details(&row.details);
                }
            }
            if !details.is_empty() {
                agent.details = details;
            }
            for interval in intervals.iter().filter(|_| id > summed_batch) {
                if let Some(run) = runs.get_mut(&interval.run_key).filter(|run| run.is_live()) {
                    run.lifetime.add(interval);
                }
            }
            agent.intervals.extend(intervals);
        }
        agent.runs = runs.into_values().collect();
        agent
    }
}

#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct SavedLifetimes {
    #[prost(fixed64, repeated, tag = "1")]
    pub(super) run_keys: Vec<u64>,
    #[prost(message, repeated, tag = "2")]
    pub(super) lifetimes: Vec<LifetimeUsage>,
}
