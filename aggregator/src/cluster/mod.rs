//! The master's view of the cluster, and what it adds to the sidecars' reports.
//!
//! One task follows the master and writes here. Users' queries only read what it has written.

mod capacity;
mod endings;
mod findings;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use sidelight_mesos::credentials::Credentials;
use sidelight_mesos::master::{self, Changes, Follower, Masters, Pace, Trouble, Update, View};
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{Key, ResourceUsage, Selector, UsageRow};
use tokio::sync::mpsc;

pub(crate) use self::capacity::{get, whole};
use self::endings::Endings;
pub(crate) use self::findings::findings;
use crate::fleet::Duty;
use crate::grouping::{Dimension, GroupId, Grouping};
use crate::live::Live;
use crate::selection::Selection;
use crate::{Config, Error, Shared};

/// Updates that wait to be applied. Beyond this the master's stream is not read.
const UPDATE_QUEUE: usize = 256;
/// How often the master's news of tasks and agents is merged into runs.
const MERGE_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Cluster {
    state: RwLock<State>,
    endings: Mutex<Endings>,
}

#[derive(Default)]
struct State {
    view: View,
    /// Empty until a leader has answered.
    leader: String,
    connected: bool,
    heard_ms: Option<i64>,
    /// Why the master is away or, while connected, why it is polled.
    trouble: Option<Trouble>,
}

/// Checks the settings for the master, if there are any.
pub(crate) async fn follower(config: &Config) -> Result<Option<Follower>, Error> {
    fn refuse(error: impl ToString) -> Error {
        Error(error.to_string())
    }
    if config.masters.is_empty() {
        if config.master_credentials == Credentials::default() {
            return Ok(None);
        }
        return Err(refuse(
            "credentials for the masters are of no use without --master; give both or neither",
        ));
    }
    let masters = Masters::parse(&config.masters.join(",")).map_err(refuse)?;
    let credentials = config.master_credentials.clone();
    let build = || Follower::new(masters, credentials, Pace::default()).map(Some).map_err(refuse);
    tokio::task::spawn_blocking(build).await.map_err(refuse)?
}

/// Follows the master until the aggregator stops.
pub(crate) async fn follow(shared: Arc<Shared>, follower: Follower) {
    let (sender, mut receiver) = mpsc::channel(UPDATE_QUEUE);
    let apply = async {
        let mut updates = Vec::new();
        while receiver.recv_many(&mut updates, UPDATE_QUEUE).await > 0 {
            let (shared, updates) = (shared.clone(), std::mem::take(&mut updates));
            let apply_all = move || updates.into_iter().for_each(|update| shared.cluster.apply(update));
            let _ = tokio::task::spawn_blocking(apply_all).await;
        }
    };
    let merge = async {
        loop {
            tokio::time::sleep(MERGE_INTERVAL).await;
            // The store's failure shows in Diagnose, and what was not merged is tried again.
            let merged = match shared.fleet.if_holding(Duty::Endings, endings::merge(&shared)).await {
                Some(merged) => merged,
                None => endings::stand_by(&shared).await,
            };
            if let Err(error) = merged {
                tracing::debug!(%error, "cannot store the master's news of tasks");
            }
        }
    };
    shared.shutdown.run_until_cancelled(async { tokio::join!(follower.run(sender), apply, merge) }).await;
}

impl Cluster {
    fn apply(&self, update: Update) {
        let changes = self.state.write().apply(update);
        self.endings.lock().note(changes, now_ms());
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.state.read().connected
    }

    /// How the newest attempt at a task ended, by the master's account, whether or not it launched.
    pub(crate) fn ended_task(&self, framework_id: &str, task_id: &str) -> Option<sidelight_proto::v1::Task> {
        if self.state.read().view.task(framework_id, task_id).is_some() {
            return None;
        }
        self.endings.lock().newest(framework_id, task_id).map(crate::run::task_to_api)
    }

    /// The selected agents that the master lists and no sidecar has lately reported for.
    pub(crate) fn agents_without_sidecar(&self, live: &Live, selection: &Selection) -> u32 {
        let state = self.state.read();
        let selected = |agent: &&master::Agent| selection.matches_agent(&agent.id, &agent.hostname);
        state.without_sidecar(live).filter(selected).count() as u32
    }

    /// In an answer by framework, gives a row to each active framework that has no measured run.
    pub(crate) fn add_framework_rows(
        &self,
        selection: &Selection,
        grouping: &Grouping,
        rows: &mut Vec<(GroupId<'static>, UsageRow)>,
    ) {
        let Selector { role, executor, run, agent, .. } = &selection.selector;
        let picks_runs = selection.needs_task() || [executor, run, agent].iter().any(|ids| !ids.is_empty());
        if picks_runs || grouping.dimensions != [Dimension::Framework] {
            return;
        }
        let present: HashSet<String> = rows.iter().map(|(group, _)| group.concat()).collect();
        let state = self.state.read();
        for framework in state.view.frameworks().values() {
            let has_role = role.is_empty() || framework.roles.iter().any(|own| role.contains(own));
            // What a framework holds may be charged to roles other than the selected ones.
            let is_whole =
                role.is_empty() || is_idle(framework) || framework.roles.iter().all(|own| role.contains(own));
            let is_selected = has_role
                && is_whole
                && selection.reaches_framework(&framework.id)
                && selection.matches_framework(&framework.id, &framework.name);
            if framework.active && is_selected && !present.contains(&framework.id) {
                rows.push((vec![Cow::Owned(framework.id.clone())], unmeasured_row(framework)));
            }
        }
    }
}

impl State {
    fn apply(&mut self, update: Update) -> Changes {
        let changes = match update {
            Update::Snapshot { leader, snapshot } => {
                if !self.connected {
                    tracing::info!(%leader, "following the master");
                }
                (self.leader, self.connected, self.trouble) = (leader.to_string(), true, None);
                self.view.replace(snapshot)
            }
            Update::Summary(summary) => {
                self.view.correct(summary);
                Changes::default()
            }
            Update::Event(event) => self.view.apply(event),
            Update::StreamRefused(trouble) => {
                self.trouble = Some(trouble);
                Changes::default()
            }
            Update::Lost(trouble) => {
                if self.trouble.as_ref() != Some(&trouble) {
                    tracing::warn!("cannot follow the master: {}; {}", trouble.cause, trouble.remedy);
                }
                (self.connected, self.trouble) = (false, Some(trouble));
                return Changes::default();
            }
        };
        self.heard_ms = Some(now_ms());
        changes
    }

    fn without_sidecar<'a>(&'a self, live: &'a Live) -> impl Iterator<Item = &'a master::Agent> {
        self.view.agents().values().filter(|agent| live.by_id(&agent.id).is_none())
    }
}

fn is_idle(framework: &master::Framework) -> bool {
    framework.allocated.cpus == Some(0.0) && framework.allocated.memory_bytes == Some(0.0)
}

/// A framework that holds nothing uses nothing. The use of any other is unknown.
fn unmeasured_row(framework: &master::Framework) -> UsageRow {
    let used = is_idle(framework).then_some(0.0);
    let usage = |allocated| Some(ResourceUsage { used, allocated, ..ResourceUsage::default() });
    UsageRow {
        key: Some(Key { framework_id: framework.id.clone(), ..Key::default() }),
        name: if framework.name.is_empty() { &framework.id } else { &framework.name }.clone(),
        framework_name: framework.name.clone(),
        cpu: usage(framework.allocated.cpus),
        memory: usage(framework.allocated.memory_bytes),
        disk: usage(framework.allocated.disk_bytes),
        ..UsageRow::default()
    }
}
