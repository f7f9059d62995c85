//! Reports of runs that are stored under another host's name. The store refuses them, and `Diagnose` says so.

use std::collections::HashSet;
use std::num::NonZeroUsize;

use lru::LruCache;
use parking_lot::Mutex;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::Finding;

use super::live::Agent;
use crate::model::{Run, finding};

/// Reporting agents that are remembered. One more takes the place of the one that reported longest ago.
const MAX_AGENTS: NonZeroUsize = NonZeroUsize::new(1000).unwrap();
/// Runs that are counted for one agent.
const MAX_RUNS: usize = 1000;
/// An agent is remembered for this long after its last such report.
const REMEMBER_MS: i64 = 86_400_000;

/// By the id of the agent that reported them.
pub(crate) struct ForeignRuns(Mutex<LruCache<String, Refused>>);

#[derive(Default)]
struct Refused {
    hostname: String,
    keys: HashSet<u64>,
    /// The container id of the newest, and the host that it is stored under.
    example: (String, String),
    at_ms: i64,
}

impl ForeignRuns {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_AGENTS)))
    }

    /// Counts those of the stored runs that an agent has reported and that are not of its host.
    pub(crate) fn note(&self, agent: &Agent, stored: &[Run]) {
        for run in stored.iter().filter(|run| run.hostname != agent.hostname) {
            let mut agents = self.0.lock();
            let refused = agents.get_or_insert_mut(agent.agent_id.clone(), Refused::default);
            refused.hostname.clone_from(&agent.hostname);
            refused.example = (run.record.container_id.clone(), run.hostname.clone());
            refused.at_ms = now_ms();
            if refused.keys.len() < MAX_RUNS {
                refused.keys.insert(run.key());
            }
        }
    }

    pub(crate) fn findings(&self, now_ms: i64) -> Vec<Finding> {
        let agents = self.0.lock();
        let recent = agents.iter().filter(|(_, refused)| now_ms - refused.at_ms < REMEMBER_MS);
        recent.map(|(agent_id, refused)| refused.finding(agent_id)).collect()
    }
}

impl Refused {
    fn finding(&self, agent_id: &str) -> Finding {
        let runs = match self.keys.len() {
            1 => "1 run".to_owned(),
            MAX_RUNS => format!("{MAX_RUNS} or more runs"),
            count => format!("{count} runs"),
        };
        let (container_id, owner) = &self.example;
        let problem = format!(
            "What this host reported of {runs} was not stored, because another host reported the same \
             container id first. One is {container_id}, of {owner}."
        );
        let remedy = "If the host was renamed, its earlier runs are under its old name. If its work directory \
                      was copied from another host, remove the copied sandboxes.";
        finding::on_agent(finding::warning("runs-of-another-host", problem, remedy), agent_id, &self.hostname)
    }
}
