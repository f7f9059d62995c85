//! A large cluster's current usage by framework and role, added up in advance.
//!
//! It is made in rounds. An agent is added when its next batch comes, while its runs are in the
//! processor's cache, and those that send none are added at the round's end. No round is made while
//! nobody asks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sidelight_proto::ingest::v1::RunRecord;
use sidelight_proto::time::now_ms;

use super::DEFAULT_WINDOW_MS;
use super::sums::{Figures, Total};
use crate::Shared;
use crate::grouping::{Dimension, Grouping};
use crate::hash::{HashMap, HashSet};
use crate::live::{Agent, Live};
use crate::run::Run;
use crate::selection::Selection;

/// A little over the usual time between batches.
const SHORTEST_ROUND: Duration = Duration::from_millis(1200);
const LONGEST_ROUND: Duration = Duration::from_secs(5);
/// A round lasts this many times as long as the end of the one before took.
const REST_FACTOR: u32 = 20;
const IDLE_AFTER: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Overview {
    building: Mutex<Option<Round>>,
    finished: Mutex<Option<Arc<Round>>>,
    asked: Mutex<Option<Instant>>,
}

#[derive(Default)]
pub(super) struct Round {
    /// The rows of the agents in it.
    pub(super) agents: HashSet<i64>,
    pub(super) agents_reporting: u32,
    /// For each owner, a run that selections and groupings treat as they do all of its runs.
    pub(super) owners: HashMap<u64, (Run, Total)>,
}

impl Overview {
    /// The newest round, if it can give this answer.
    pub(super) fn answering(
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
        if !is_enough {
            return None;
        }
        *self.asked.lock() = Some(Instant::now());
        self.finished.lock().clone()
    }

    #[cfg(test)]
    pub(crate) fn is_ready(&self) -> bool {
        self.finished.lock().is_some()
    }

    /// Adds an agent to the round under way, unless it is in it.
    pub(crate) fn note(&self, agent: &Agent) {
        if let Some(round) = &mut *self.building.lock()
            && round.agents.insert(agent.row)
        {
            round.add(agent, now_ms());
        }
    }

    /// Ends the round under way, if there is one, and begins the next if it is `wanted`.
    fn turn(&self, live: &Live, wanted: bool) {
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
                let owner =
                    self.owners.entry(live.owner).or_insert_with(|| (stand_in(&live.run), Total::default()));
                owner.1.add(&figures, agent);
            }
        }
    }
}

fn stand_in(run: &Run) -> Run {
    let RunRecord { framework_id, framework_name, principal, role, .. } = run.record.clone();
    let record = RunRecord { framework_id, framework_name, principal, role, ..RunRecord::default() };
    Run { record, ..Run::default() }
}

pub(crate) async fn keep_up(shared: Arc<Shared>) {
    let mut length = SHORTEST_ROUND;
    while shared.shutdown.run_until_cancelled(tokio::time::sleep(length)).await.is_some() {
        let is_asked = shared.overview.asked.lock().is_some_and(|at| at.elapsed() < IDLE_AFTER);
        let (began, shared) = (Instant::now(), shared.clone());
        let turn = move || shared.overview.turn(&shared.live, is_asked && shared.live.is_large());
        let _ = tokio::task::spawn_blocking(turn).await;
        length = (REST_FACTOR * began.elapsed()).clamp(SHORTEST_ROUND, LONGEST_ROUND);
    }
}
