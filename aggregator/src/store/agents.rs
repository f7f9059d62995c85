//! Agents, their epochs and positions, and the commit of their usage.

use prost::Message;
use sidelight_proto::ingest::v1::{AgentStatus, Identity, RunRecord};

use super::history::{self, Reports};
use super::runs::{self, SELECT_RUNS, message};
use super::sql::{Connection, Row, params};
use super::{Result, Store, StoreError};
use crate::interval::{Interval, IntervalBatch};
use crate::run::Run;
use crate::tally::Tally;

/// How far an agent's reports have come.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Progress {
    /// The time of the newest batch, on the agent's clock.
    #[prost(int64, tag = "1")]
    pub(crate) time_ms: i64,
    /// Runs and tasks that began before this time, on the agent's clock, are all stored.
    #[prost(int64, tag = "2")]
    pub(crate) described_until_ms: i64,
    /// When the sidecar last had a view of the agent, on our clock.
    #[prost(int64, tag = "3")]
    pub(crate) heard_ms: i64,
    #[prost(uint32, tag = "4")]
    pub(crate) interval_ms: u32,
    /// The state directory that the newest batch came from.
    #[prost(string, tag = "5")]
    pub(crate) state_id: String,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum StreamKind {
    Usage,
    Output,
}

/// The right to commit one kind of stream for one agent, until a newer connection takes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Lease {
    /// The agent's row.
    pub(crate) agent: i64,
    pub(crate) epoch: i64,
}

pub(crate) struct UsageStart {
    pub(crate) lease: Lease,
    pub(crate) committed: u64,
    pub(crate) live_container_ids: Vec<String>,
    /// Rows of the agent's earlier ids that were folded into its row.
    pub(crate) replaced_agents: Vec<i64>,
}

/// All that memory holds of an agent, as it was committed.
pub(crate) struct StoredAgent {
    pub(crate) row: i64,
    pub(crate) agent_id: String,
    pub(crate) hostname: String,
    pub(crate) progress: Progress,
    pub(crate) status: AgentStatus,
    /// The live runs, and those that `intervals` mention.
    pub(crate) runs: Vec<Run>,
    /// Recent intervals in order, each with whether its run's stored tally has it already.
    pub(crate) intervals: Vec<(Interval, bool)>,
}

/// What a usage stream commits in one piece.
#[derive(Default)]
pub(crate) struct UsageCommit {
    pub(crate) sequence: u64,
    pub(crate) state_id: String,
    pub(crate) progress: Progress,
    pub(crate) status: Option<AgentStatus>,
    /// News of runs, with the final tally of those that end.
    pub(crate) runs: Vec<(RunRecord, Option<Tally>)>,
    pub(crate) intervals: Vec<Interval>,
    pub(crate) reports: Reports,
    /// Now and then, the tally of every live run, up to and including `intervals`.
    pub(crate) tallies: Option<Vec<(u64, Tally)>>,
}

impl Store {
    /// Fences any older usage stream of this agent, and says where to resume.
    pub(crate) async fn start_usage(
        &self,
        identity: Identity,
        previous_ids: Vec<String>,
    ) -> Result<UsageStart> {
        self.write(move |db| {
            let lease = take_lease(db, &identity, StreamKind::Usage)?;
            let mut replaced_agents = Vec::new();
            for previous in previous_ids.iter().filter(|previous| **previous != identity.agent_id) {
                replaced_agents.extend(fold_into(db, lease.agent, previous, &identity.hostname)?);
            }
            let committed: Option<i64> = db
                .prepare_cached("SELECT sequence FROM positions WHERE agent = ? AND state_id = ?")?
                .query_optional(params![lease.agent, identity.state_id], |row| row.get(0))?;
            let live_container_ids = db
                .prepare_cached("SELECT container_id FROM runs WHERE agent = ? AND ended_at IS NULL")?
                .query_map([lease.agent], |row| row.get(0))?
                .collect::<Result<_, _>>()?;
            Ok(UsageStart {
                lease,
                committed: committed.unwrap_or(0) as u64,
                live_container_ids,
                replaced_agents,
            })
        })
        .await
    }

    pub(crate) async fn commit_usage(&self, lease: Lease, commit: UsageCommit) -> Result<()> {
        let UsageCommit { sequence, state_id, progress, status, runs, intervals, reports, tallies } = commit;
        let start = intervals.iter().map(Interval::start_ms).min();
        let span = start.zip(intervals.iter().map(|interval| interval.end_ms).max());
        let batch = IntervalBatch { intervals };
        let intervals = batch.encode_to_vec();
        self.write(move |db| {
            check_lease(db, lease, StreamKind::Usage)?;
            let agent = lease.agent;
            db.prepare_cached("UPDATE agents SET progress = ?, status = coalesce(?, status) WHERE id = ?")?
                .execute(params![progress.encode_to_vec(), status.map(|status| status.encode_to_vec()), agent])?;
            db.prepare_cached(
                "INSERT INTO positions VALUES (?, ?, ?)
                 ON CONFLICT (agent, state_id) DO UPDATE SET sequence = excluded.sequence",
            )?
                .execute(params![agent, state_id, sequence as i64])?;
            for (record, tally) in &runs {
                runs::merge(db, agent, record, *tally)?;
            }
            if let Some((start, end)) = span {
                db.prepare_cached("INSERT INTO usage_batches (agent, start_ms, end_ms, intervals) VALUES (?, ?, ?, ?)")?
                    .execute(params![agent, start, end, intervals])?;
            }
            history::note_reports(db, agent, &reports, &batch.intervals)?;
            tallies.map_or(Ok(()), |tallies| save_tallies(db, agent, &tallies))
        })
        .await
    }

    /// Saves the tallies of an agent that has no stream, so that all its batches can be sealed.
    pub(crate) async fn save_tallies(&self, agent: i64, tallies: Vec<(u64, Tally)>) -> Result<()> {
        self.write(move |db| save_tallies(db, agent, &tallies)).await
    }

    pub(crate) async fn hostname_of(&self, agent_id: String) -> Result<Option<String>> {
        self.read(move |db| {
            db.prepare_cached("SELECT hostname FROM agents WHERE agent_id = ?")?
                .query_optional([agent_id], |row| row.get(0))
        })
        .await
    }

    /// Every agent's row and progress.
    pub(crate) async fn agent_progress(&self) -> Result<Vec<(i64, Progress)>> {
        self.read(|db| {
            db.prepare_cached("SELECT id, progress FROM agents WHERE usage_epoch > 0")?
                .query_map([], |row| Ok((row.get(0)?, message(row, 1)?)))?
                .collect()
        })
        .await
    }

    /// Loads an agent with its intervals that are untallied or less than `recent_ms` old.
    pub(crate) async fn load_agent(&self, row: i64, recent_ms: i64) -> Result<StoredAgent> {
        self.read(move |db| load_agent(db, row, recent_ms)).await
    }
}

/// Gives a stream of this agent a new epoch, and so fences the one before.
pub(super) fn take_lease(db: &Connection, identity: &Identity, kind: StreamKind) -> Result<Lease> {
    let epoch = kind.column();
    let sql = format!(
        "INSERT INTO agents (agent_id, hostname, {epoch}) VALUES (?1, ?2, 1)
         ON CONFLICT (agent_id) DO UPDATE SET hostname = ?2, {epoch} = agents.{epoch} + 1 RETURNING id, {epoch}"
    );
    let lease = |row: &Row| Ok(Lease { agent: row.get(0)?, epoch: row.get(1)? });
    db.prepare_cached(&sql)?.query_row([&identity.agent_id, &identity.hostname], lease)
}

/// Must open every write of a stream.
pub(super) fn check_lease(db: &Connection, lease: Lease, kind: StreamKind) -> Result<()> {
    let sql = format!("SELECT 1 FROM agents WHERE id = ? AND {} = ?", kind.column());
    if db.prepare_cached(&sql)?.exists([lease.agent, lease.epoch])? {
        Ok(())
    } else {
        Err(StoreError::Fenced)
    }
}

impl StreamKind {
    fn column(self) -> &'static str {
        match self {
            Self::Usage => "usage_epoch",
            Self::Output => "output_epoch",
        }
    }
}

/// Hands all that was reported under an earlier id of the same host to the agent's present row.
fn fold_into(db: &Connection, agent: i64, previous_id: &str, hostname: &str) -> Result<Option<i64>> {
    // The host name must agree, as a work directory can be copied with a machine's image.
    let previous: Option<i64> = db
        .prepare_cached("SELECT id FROM agents WHERE agent_id = ? AND hostname = ?")?
        .query_optional([previous_id, hostname], |row| row.get(0))?;
    let Some(previous) = previous else { return Ok(None) };
    for row in [previous, agent] {
        let stored = load_agent(db, row, 0)?;
        let tallies: Vec<_> = stored.runs.iter().map(|run| (run.key(), stored.whole_tally(run))).collect();
        save_tallies(db, row, &tallies)?;
    }
    db.execute(
        "DELETE FROM positions WHERE agent = ? AND state_id IN (SELECT state_id FROM positions WHERE agent = ?)",
        [previous, agent],
    )?;
    db.execute(
        "DELETE FROM agent_ids WHERE agent = ? AND agent_id IN (SELECT agent_id FROM agent_ids WHERE agent = ?)",
        [previous, agent],
    )?;
    for table in ["runs", "agent_ids", "usage_batches", "positions"] {
        db.execute(&format!("UPDATE {table} SET agent = ? WHERE agent = ?"), [agent, previous])?;
    }
    db.execute(
        "UPDATE agents SET (progress, status) = (SELECT progress, status FROM agents WHERE id = ?)
         WHERE id = ? AND progress = x''",
        [previous, agent],
    )?;
    db.execute("DELETE FROM agents WHERE id = ?", [previous])?;
    save_tallies(db, agent, &[])?;
    Ok(Some(previous))
}

fn save_tallies(db: &Connection, agent: i64, tallies: &[(u64, Tally)]) -> Result<()> {
    for (key, tally) in tallies {
        runs::save_tally(db, *key, tally)?;
    }
    db.prepare_cached(
        "UPDATE agents SET tallied_batch = coalesce((SELECT max(id) FROM usage_batches WHERE agent = ?1), tallied_batch)
         WHERE id = ?1",
    )?
    .execute([agent])?;
    Ok(())
}

fn load_agent(db: &Connection, row: i64, recent_ms: i64) -> Result<StoredAgent> {
    let (mut agent, tallied_batch) = db
        .prepare_cached(
            "SELECT agent_id, hostname, progress, status, tallied_batch FROM agents WHERE id = ?",
        )?
        .query_map([row], |found| -> Result<_> {
            let (agent_id, hostname) = (found.get(0)?, found.get(1)?);
            let (progress, status) = (message(found, 2)?, message(found, 3)?);
            let agent =
                StoredAgent { row, agent_id, hostname, progress, status, runs: vec![], intervals: vec![] };
            Ok((agent, found.get::<i64>(4)?))
        })?
        .next()
        .ok_or(StoreError::Fenced)??;

    let mut newest_first = db
        .prepare_cached("SELECT id, end_ms, intervals FROM usage_batches WHERE agent = ? ORDER BY id DESC")?;
    let mut batches = newest_first.stream([row])?;
    let mut newest_ms = None;
    while let Some(batch) = batches.next()? {
        let (tallied, end_ms) = (batch.get::<i64>(0)? <= tallied_batch, batch.get::<i64>(1)?);
        if tallied && end_ms < *newest_ms.get_or_insert(end_ms) - recent_ms {
            break;
        }
        let intervals = message::<IntervalBatch>(batch, 2)?.intervals;
        agent.intervals.extend(intervals.into_iter().rev().map(|interval| (interval, tallied)));
    }
    agent.intervals.reverse();

    let live = runs::load_all(db, &format!("{SELECT_RUNS} WHERE r.agent = ? AND r.ended_at IS NULL"), [row])?;
    agent.runs = live.into_iter().map(|(_, run)| run).collect();
    let mut known: std::collections::HashSet<u64> = agent.runs.iter().map(Run::key).collect();
    for (interval, _) in &agent.intervals {
        if known.insert(interval.run_key) {
            agent.runs.extend(runs::load(db, interval.run_key)?);
        }
    }
    Ok(agent)
}

impl StoredAgent {
    /// A run's stored tally with its later intervals added. An ended run's is final as it is.
    pub(crate) fn whole_tally(&self, run: &Run) -> Tally {
        let (key, mut tally) = (run.key(), run.tally);
        for (interval, tallied) in &self.intervals {
            if run.is_live() && !tallied && interval.run_key == key {
                tally.add(interval);
            }
        }
        tally
    }
}
