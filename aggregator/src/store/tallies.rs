//! Live runs' figures so far.
//!
//! While an agent reports, its runs' tallies are saved together in one row of `live_tallies`, which
//! costs far less than a write to each run. They are settled, or moved to the runs' own rows, once
//! the agent falls silent.

use prost::Message;

use super::agent_state::{self, Tallies};
use super::runs::{self, message};
use super::sql::Connection;
use super::{Result, Store};
use crate::codec::progress::Progress;
use crate::model::hash::HashMap;
use crate::model::run::Run;
use crate::model::tally::LifetimeUsage;

/// Agents that one write settles.
const AGENTS_AT_ONCE: usize = 20;

impl Store {
    /// The stored runs with these keys. A live one has its whole tally, which its own row lacks until its agent
    /// is settled. That agent can be an earlier id of a host whose new sidecar does not know of it.
    pub(crate) async fn runs_to_resume(&self, keys: Vec<u64>) -> Result<Vec<Run>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        self.read(move |db| {
            let (mut found, mut whole) = (runs::load_each(db, keys)?, HashMap::default());
            for run in found.iter_mut().filter(|run| run.is_live()) {
                if !whole.contains_key(&run.key()) {
                    let mut statement = db.prepare_cached("SELECT agent FROM runs WHERE key = ?")?;
                    let agent = agent_state::load_agent(
                        db,
                        statement.query_row([run.key() as i64], |row| row.get(0))?,
                        0,
                    )?;
                    whole
                        .extend(agent.iter().flat_map(|agent| &agent.runs).map(|run| (run.key(), run.tally)));
                }
                run.tally = whole.get(&run.key()).copied().unwrap_or(run.tally);
            }
            Ok(found)
        })
        .await
    }

    /// Settles the agents that were last heard before a time, so that all their batches can be sealed.
    pub(crate) async fn settle_silent_agents(&self, before_ms: i64) -> Result<()> {
        let find = self.read(move |db| {
            let mut statement = db.prepare_cached(
                "SELECT id, progress FROM agents a WHERE EXISTS (SELECT 1 FROM live_tallies WHERE agent = a.id)
                     OR EXISTS (SELECT 1 FROM usage_batches b WHERE b.agent = a.id AND b.id > a.tallied_batch)",
            )?;
            let agents = statement.query_map([], |row| Ok((row.get(0)?, message::<Progress>(row, 1)?.heard_ms)))?;
            agents.collect::<Result<Vec<(i64, i64)>>>()
        });
        let mut silent = find.await?;
        silent.retain(|(_, heard_ms)| *heard_ms < before_ms);
        for agents in silent.chunks(AGENTS_AT_ONCE).map(<[_]>::to_vec) {
            self.write(move |db| agents.into_iter().try_for_each(|(agent, _)| settle(db, agent))).await?;
        }
        Ok(())
    }
}

/// Saves each agent's tallies, which include all its batches.
pub(super) fn save(db: &Connection, agents: &[(i64, &[(u64, LifetimeUsage)])]) -> Result<()> {
    let encode = |(agent, of_runs): &(i64, &[(u64, LifetimeUsage)])| {
        let (run_keys, tallies) = of_runs.iter().copied().unzip();
        (*agent, Tallies { run_keys, tallies }.encode_to_vec())
    };
    db.execute_each(
        "INSERT INTO live_tallies VALUES (?, ?) ON CONFLICT (agent) DO UPDATE SET tallies = excluded.tallies",
        agents.iter().map(encode),
    )?;
    mark_tallied(db, agents.iter().map(|(agent, _)| *agent))
}

/// The whole tally of a live run that this agent reports, if the run is stored under another agent's row.
pub(super) fn hand_over(db: &Connection, key: i64, agent: i64) -> Result<Option<LifetimeUsage>> {
    let mut statement = db.prepare_cached("SELECT agent FROM runs WHERE key = ? AND agent <> ?")?;
    let Some(before) = statement.query_optional([key, agent], |row| row.get(0))? else { return Ok(None) };
    settle(db, before)?;
    Ok(runs::load(db, key as u64)?.map(|run| run.tally))
}

pub(super) fn settle(db: &Connection, agent: i64) -> Result<()> {
    let runs = agent_state::load_agent(db, agent, 0)?.map(|stored| stored.runs).unwrap_or_default();
    runs::save_tallies(db, &runs)?;
    db.execute("DELETE FROM live_tallies WHERE agent = ?", [agent])?;
    mark_tallied(db, [agent])
}

pub(super) fn mark_tallied(db: &Connection, agents: impl IntoIterator<Item = i64>) -> Result<()> {
    db.execute_each(
        "UPDATE agents SET tallied_batch = coalesce((SELECT max(id) FROM usage_batches WHERE agent = ?1), tallied_batch)
         WHERE id = ?1",
        agents.into_iter().map(|agent| [agent]),
    )?;
    Ok(())
}
