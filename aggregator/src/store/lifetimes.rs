//! Live runs' figures so far.
//!
//! While an agent reports, its runs' lifetime totals are saved together in one row of `live_tallies`, which
//! costs far less than a write to each run. They are settled, or moved to the runs' own rows, once
//! the agent falls silent.

use prost::Message;

use super::agent_state::{self, SavedLifetimes};
use super::columns::message;
use super::sql::Connection;
use super::{Store, runs};
use crate::codec::Progress;
use crate::model::{HashMap, LifetimeUsage, Result, Run};

/// Agents that one write settles.
const AGENTS_AT_ONCE: usize = 20;

impl Store {
    /// The stored runs with these keys. A live one has its whole totals, which its own row lacks until its agent
    /// is settled. That agent can be an earlier id of a host whose new sidecar does not know of it.
    pub(crate) async fn runs_to_resume(&self, keys: Vec<u64>) -> Result<Vec<Run>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        self.read(move |db| {
            let (mut found, mut whole) = (runs::load_each(db, keys)?, HashMap::default());
            for run in found.iter_mut().filter(|run| run.is_live()) {
                if !whole.contains_key(&run.key()) {
                    let sql = "SELECT agent FROM runs WHERE key = ?";
                    let agent = db.query_row(sql, [run.key() as i64], |row| row.get(0))?;
                    let runs =
                        agent_state::load_agent(db, agent, 0)?.into_iter().flat_map(|agent| agent.runs);
                    whole.extend(runs.map(|run| (run.key(), run.lifetime)));
                }
                run.lifetime = whole.get(&run.key()).copied().unwrap_or(run.lifetime);
            }
            Ok(found)
        })
        .await
    }

    /// Settles the agents that were last heard before a time, so that all their batches can be sealed.
    pub(crate) async fn flush_silent_agents(&self, before_ms: i64) -> Result<()> {
        let find = self.read(move |db| {
            let sql = "SELECT id, progress FROM agents a WHERE EXISTS (SELECT 1 FROM live_tallies WHERE agent = a.id)
                     OR EXISTS (SELECT 1 FROM usage_batches b WHERE b.agent = a.id AND b.id > a.tallied_batch)";
            db.query_all(sql, [], |row| Ok((row.get(0)?, message::<Progress>(row, 1)?.heard_ms)))
        });
        let mut silent = find.await?;
        silent.retain(|(_, heard_ms)| *heard_ms < before_ms);
        for agents in silent.chunks(AGENTS_AT_ONCE).map(<[_]>::to_vec) {
            self.write(move |db| agents.into_iter().try_for_each(|(agent, _)| flush(db, agent))).await?;
        }
        Ok(())
    }
}

/// Saves each agent's lifetime totals, which include all its batches.
pub(super) fn save(db: &Connection, agents: &[(i64, &[(u64, LifetimeUsage)])]) -> Result<()> {
    let encode = |(agent, of_runs): &(i64, &[(u64, LifetimeUsage)])| {
        let (run_keys, lifetimes) = of_runs.iter().copied().unzip();
        (*agent, SavedLifetimes { run_keys, lifetimes }.encode_to_vec())
    };
    db.execute_set(
        "INSERT INTO live_tallies VALUES (?, ?) ON CONFLICT (agent) DO UPDATE SET tallies = excluded.tallies",
        agents.iter().map(encode),
    )?;
    mark_batches_summed(db, agents.iter().map(|(agent, _)| *agent))
}

pub(super) fn flush(db: &Connection, agent: i64) -> Result<()> {
    let runs = agent_state::load_agent(db, agent, 0)?.map(|stored| stored.runs).unwrap_or_default();
    runs::save_lifetimes(db, &runs)?;
    db.execute("DELETE FROM live_tallies WHERE agent = ?", [agent])?;
    mark_batches_summed(db, [agent])
}

pub(super) fn mark_batches_summed(db: &Connection, agents: impl IntoIterator<Item = i64>) -> Result<()> {
    db.execute_set(
        "UPDATE agents SET tallied_batch = coalesce((SELECT max(id) FROM usage_batches WHERE agent = ?1), tallied_batch)
         WHERE id = ?1",
        agents.into_iter().map(|agent| [agent]),
    )?;
    Ok(())
}
