//! A large cluster's current usage as additive parts: by owner, by app and by agent. An answer merges parts
//! instead of visiting every run.
//!
//! They are made in rounds. An agent is added when it next commits, while its runs are in the
//! processor's cache, and those that do not are added at the round's end.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sidelight_proto::ingest::v1::{RunKind, RunRecord, TaskRecord};
use sidelight_proto::time::now_ms;
use tokio::sync::watch;

use super::cluster::Cluster;
use super::flush;
use super::live::{Agent, Live};
use super::usage_sums::{Figures, Total};
use crate::model::{DEFAULT_WINDOW_MS, Dimension, Grouping, HashMap, HashSet, Run, Selection};
use crate::store::offload;

/// A round lasts this much longer than the flush interval.
const MARGIN: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(crate) struct UsageCache {
    building: Mutex<Option<Round>>,
    /// The newest finished round, while the cluster is large.
    pub(crate) finished: watch::Sender<Option<Arc<Round>>>,
}

/// The sum of some runs, with a run that selections and groupings treat as they do each of them.
pub(crate) struct Part {
    pub(crate) run: Run,
    pub(crate) total: Total,
    /// Some of its containers also serve other apps.
    pub(crate) is_shared: bool,
}

#[derive(Default)]
pub(crate) struct Round {
    /// The rows of the agents in it.
    pub(crate) agents: HashSet<i64>,
    pub(crate) agents_reporting: u32,
    /// An owner is a framework in one of its roles.
    pub(crate) by_owner: Parts,
    /// By owner and app. A container that serves several apps is in the part of each.
    pub(crate) by_app: Parts,
    pub(crate) by_agent: Parts,
}

#[derive(Default)]
pub(crate) struct Parts {
    pub(crate) all: Vec<Part>,
    positions: HashMap<u64, usize>,
}

impl UsageCache {
    /// The newest round, if its parts can give this answer.
    pub(crate) fn answering(
        &self,
        selection: &Selection,
        grouping: &Grouping,
        window_ms: i64,
    ) -> Option<Arc<Round>> {
        use Dimension::{Agent, App, Framework, FrameworkName, Role};
        let (selector, by) = (&selection.selector, &grouping.dimensions);
        let of_owners = selection.value_count() == selector.framework.len() + selector.role.len()
            && by.iter().all(|by| matches!(by, Framework | FrameworkName | Role | App));
        let of_agents = selection.value_count() == 0 && selection.token_scope.is_none() && *by == [Agent];
        self.finished.borrow().clone().filter(|_| window_ms == DEFAULT_WINDOW_MS && (of_owners || of_agents))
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
        let mut ended = ended.filter(|_| wanted);
        // In the order of an answer's rows, all parts after a page's last are turned away at once.
        if let Some(Round { by_agent, by_app, .. }) = &mut ended {
            by_agent.all.sort_by_cached_key(|part| part.run.record.agent_id.clone());
            by_app.all.sort_by_cached_key(|part| part.run.record.tasks[0].app.clone());
        }
        self.finished.send_replace(ended.map(Arc::new));
    }
}

impl Round {
    /// The parts that tell a grouping's groups apart.
    pub(crate) fn parts(&self, grouping: &Grouping) -> &[Part] {
        match &grouping.dimensions {
            by if by.contains(&Dimension::App) => &self.by_app.all,
            by if by.contains(&Dimension::Agent) => &self.by_agent.all,
            _ => &self.by_owner.all,
        }
    }

    fn add(&mut self, agent: &Agent, now_ms: i64) {
        self.agents_reporting += u32::from(agent.is_reporting(now_ms));
        let (until_ms, everything) = (agent.window_end_ms(), Selection::default());
        let by_app = Grouping { dimensions: vec![Dimension::App] };
        agent.for_each_family(|family, runs| {
            let figures_of = |live| Figures::of(live, agent, DEFAULT_WINDOW_MS, until_ms, now_ms);
            let (head, whole) = (family[0], figures_of(family[0]));
            if let Some(whole) = &whole {
                self.by_owner.part(head.owner_hash, || owner(&head.run, None)).total.add(whole, agent);
                self.by_agent.part(head.agent_key, || host(&head.run)).total.add(whole, agent);
            }
            if let (Some(key), Some(whole), 1) = (head.app_hash, &whole, family.len()) {
                let run = || owner(&head.run, Some(&head.run.record.tasks[0].app));
                return self.by_app.part(key.get(), run).total.add(whole, agent);
            }
            for placed in by_app.place(&everything, runs, until_ms - DEFAULT_WINDOW_MS) {
                let nested = (placed.measured_index > 0).then(|| figures_of(family[placed.measured_index]));
                let Some(figures) = nested.as_ref().unwrap_or(&whole) else { continue };
                let key = head.hash_with_app(&placed.group[0]).get();
                let part = self.by_app.part(key, || owner(&head.run, Some(&placed.group[0])));
                part.total.add(figures, agent);
                part.is_shared |= placed.shared;
            }
        });
    }
}

impl Parts {
    fn part(&mut self, key: u64, run: impl FnOnce() -> Run) -> &mut Part {
        let position = *self.positions.entry(key).or_insert_with(|| {
            self.all.push(Part { run: run(), total: Total::default(), is_shared: false });
            self.all.len() - 1
        });
        &mut self.all[position]
    }
}

fn owner(run: &Run, app: Option<&str>) -> Run {
    let record = RunRecord {
        framework_id: run.record.framework_id.clone(),
        framework_name: run.record.framework_name.clone(),
        principal: run.record.principal.clone(),
        role: run.record.role.clone(),
        kind: RunKind::Command.into(),
        tasks: Vec::from_iter(app.map(|app| TaskRecord { app: app.into(), ..TaskRecord::default() })),
        ..RunRecord::default()
    };
    Run { record, ..Run::default() }
}

fn host(run: &Run) -> Run {
    let record = RunRecord { agent_id: run.record.agent_id.clone(), ..RunRecord::default() };
    Run { record, hostname: run.hostname.clone(), ..Run::default() }
}

/// `flush_interval` is the setting.
pub(crate) async fn refresh_regularly(
    usage_cache: Arc<UsageCache>,
    live: Arc<Live>,
    cluster: Arc<Cluster>,
    flush_interval: Option<Duration>,
) {
    loop {
        let interval = flush::interval(flush_interval, live.count()).max(Duration::from_secs(1));
        tokio::time::sleep(interval + MARGIN).await;
        let (usage_cache, live, cluster) = (usage_cache.clone(), live.clone(), cluster.clone());
        let rotate = move || {
            cluster.note_discrepancies(&live);
            usage_cache.rotate(&live);
        };
        let _ = offload(rotate).await;
    }
}
