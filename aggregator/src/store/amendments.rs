//! Changes to stored runs that come from the master, and so under no sidecar's fencing token.

use std::collections::BTreeSet;

use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{RunRecord, TaskRecord};

use super::columns::message;
use super::run_merge::RunUpdate;
use super::{Store, agent_state, changes, lifetimes, run_merge};
use crate::codec::usage_change::Changes;
use crate::model::{Result, Run};

/// One attempt at a task, as the master knows it.
#[derive(Clone, Debug)]
pub(crate) struct AttemptQuery {
    pub(crate) framework_id: String,
    pub(crate) task_id: String,
    pub(crate) agent_id: String,
    /// Without it, the newest run of the task that had started by `at_ms`.
    pub(crate) container_id: Option<String>,
    pub(crate) at_ms: i64,
}

pub(crate) struct Attempt {
    pub(crate) container_id: String,
    pub(crate) run_is_live: bool,
    pub(crate) task: TaskRecord,
}

impl Store {
    /// The stored run for each query, where there is one.
    pub(crate) async fn find_attempts(&self, queries: Vec<AttemptQuery>) -> Result<Vec<Option<Attempt>>> {
        let sql =
            "SELECT r.container_id, r.ended_at IS NULL, t.record FROM tasks t CROSS JOIN runs r ON r.id = t.run
             WHERE t.task_id = ?1 AND r.framework_id = ?2 AND r.agent_id = ?3
                 AND coalesce(r.container_id = ?4, r.started_at <= ?5)
             ORDER BY r.started_at DESC LIMIT 1";
        self.read(move |db| {
            let mut found: Vec<_> = queries.iter().map(|_| None).collect();
            let values = queries
                .iter()
                .map(|it| (&it.task_id, &it.framework_id, &it.agent_id, &it.container_id, it.at_ms));
            db.query_each(sql, values, |position, row| {
                let (container_id, run_is_live) = row.try_into()?;
                found[position] = Some(Attempt { container_id, run_is_live, task: message(row, 2)? });
                Ok(())
            })?;
            Ok(found)
        })
        .await
    }

    /// The runs of an agent that have not ended.
    pub(crate) async fn live_runs_of(&self, agent_id: String) -> Result<Vec<Run>> {
        self.read(move |db| {
            let sql = "SELECT id FROM agents WHERE agent_id = ?";
            let Some(row) = db.query_optional(sql, [agent_id], |row| row.get(0))? else {
                return Ok(Vec::new());
            };
            let runs = agent_state::load_agent(db, row, 0)?.into_iter().flat_map(|agent| agent.runs);
            Ok(runs.filter(Run::is_live).collect())
        })
        .await
    }

    /// Stores tasks that ended with no known container, each as a run. One that is stored is left as it is.
    pub(crate) async fn add_runs_without_container(&self, records: Vec<RunRecord>) -> Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        self.write(move |db| {
            let sql = "SELECT id FROM agents WHERE agent_id IN (?, '') ORDER BY agent_id DESC LIMIT 1";
            // This row stands for all agents that no sidecar has reported for.
            let stand_in = "INSERT INTO agents (agent_id, hostname)
                 SELECT '', '' WHERE NOT EXISTS (SELECT 1 FROM agents WHERE agent_id = '')";
            db.execute(stand_in, [])?;
            let mut updates = Vec::new();
            db.query_each(sql, records.iter().map(|record| [&record.agent_id]), |position, row| {
                row.get(0).map(|agent| {
                    updates.push(RunUpdate { agent, record: &records[position], lifetime: None })
                })
            })?;
            run_merge::merge(db, &updates)
        })
        .await
    }

    /// Merges updates into runs that are stored already, and passes over the rest.
    pub(crate) async fn amend_runs(&self, records: Vec<RunRecord>) -> Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        let origin = self.origin();
        self.write(move |db| {
            let mut updates = Vec::new();
            let keys = records.iter().map(|record| [run_key(&record.container_id) as i64]);
            db.query_each("SELECT agent FROM runs WHERE key = ?", keys, |position, row| {
                row.get(0).map(|agent| {
                    updates.push(RunUpdate { agent, record: &records[position], lifetime: None })
                })
            })?;
            // Only the runs of an agent that is gone are ended this way.
            let ending = updates.iter().filter(|update| update.record.end.is_some());
            let dropped_agents = Vec::from_iter(ending.map(|update| update.agent).collect::<BTreeSet<_>>());
            dropped_agents.iter().try_for_each(|agent| lifetimes::flush(db, *agent))?;
            run_merge::merge(db, &updates)?;
            let changes = Changes { amendments: records, dropped_agents, ..Changes::default() };
            changes::publish(db, origin, &changes)
        })
        .await
    }
}
