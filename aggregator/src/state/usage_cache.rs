//! A large cluster's current usage by framework and role, added up in advance.
//!
//! It is made in rounds. An agent is added when it next commits, while its runs are in the
//! processor's cache, and those that do not are added at the round's end.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sidelight_proto::ingest::v1::RunRecord;
use sidelight_proto::time::now_ms;

use super::commit_schedule;
use super::live::{Agent, Live};
use super::usage_sums::{Figures, Total};
use crate::model::{DEFAULT_WINDOW_MS, Dimension, Grouping, HashMap, HashSet, Run, Selection};
use crate::store::offload;

/// A round lasts this much longer than the time between an agent's commits.
const MARGIN: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(crate) struct UsageCache {
    building: Mutex<Option<Round>>,
    finished: Mutex<Option<Arc<Round>>>,
}

#[derive(Default)]
pub(crate) struct Round {
    /// The rows of the agents in it.
    pub(crate) agents: HashSet<i64>,
    pub(crate) agents_reporting: u32,
    /// For each owner, a run that selections and groupings treat as they do all of its runs.
    pub(crate) owners: HashMap<u64, (Run, Total)>,
}

impl UsageCache {
    /// The newest round, if it can give this answer.
    pub(crate) fn answering(
        &self,
        selection: &Selection,
        grouping: &Grouping,
        window_ms: i64,
    ) -> Option<Arc<Round>> {
        use Dimension::{Framework, FrameworkName, Role};
        let selector = &selection.selector;
        let is_enough = window_ms == DEFAULT_WINDOW_MS
            && selection.value_count() == selector.framework.len() + selector.role.len()
            && grouping.dimensions.iter().all(|by| matches!(by, Framework | FrameworkName | Role));
        self.finished.lock().clone().filter(|_| is_enough)
    }

    /// Adds an agent to the round under way, unless it is in it.
    pub(crate) fn note(&self, agent: &Agent) {
        if let Some(round) = &mut *self.building.lock()
            && round.agents.insert(agent.row)
        {
            round.add(agent, now_ms());
        }
    }

    /// Ends the round under way, if there is one, and begins the next if the cluster is large.
    fn rotate(&self, live: &Live) {
        let wanted = live.is_large();
        if self.building.lock().is_some() {
            live.agents().iter().for_each(|agent| self.note(&agent.lock()));
        }
        let ended = std::mem::replace(&mut *self.building.lock(), wanted.then(Round::default));
        *self.finished.lock() = ended.filter(|_| wanted).map(Arc::new);
    }
}

impl Round {
    fn add(&mut self, agent: &Agent, now_ms: i64) {
        self.agents_reporting += u32::from(agent.is_reporting(now_ms));
        let until_ms = agent.window_end_ms();
        for live in agent.runs.values().filter(|live| agent.is_top_level(&live.run)) {
            if let Some(figures) = Figures::of(live, agent, DEFAULT_WINDOW_MS, until_ms, now_ms) {
                let owner = self
                    .owners
                    .entry(live.owner_hash)
                    .or_insert_with(|| (placeholder(&live.run), Total::default()));
                owner.1.add(&figures, agent);
            }
        }
    }
}

fn placeholder(run: &Run) -> Run {
    let RunRecord { framework_id, framework_name, principal, role, .. } = run.record.clone();
    let record = RunRecord { framework_id, framework_name, principal, role, ..RunRecord::default() };
    Run { record, ..Run::default() }
}

pub(crate) async fn refresh_regularly(usage_cache: Arc<UsageCache>, live: Arc<Live>) {
    loop {
        tokio::time::sleep(commit_schedule::period(live.count()) + MARGIN).await;
        let (usage_cache, live) = (usage_cache.clone(), live.clone());
        let rotate = move || usage_cache.rotate(&live);
        let _ = offload(rotate).await;
    }
}
