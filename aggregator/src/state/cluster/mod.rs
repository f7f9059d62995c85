//! The master's view of the cluster, and what it adds to the sidecars' reports.
//!
//! One task follows the master and writes here. Users' queries only read what it has written.

mod endings;
mod findings;
mod listed;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use sidelight_mesos::credentials::Credentials;
use sidelight_mesos::master::{Changes, Follower, Masters, Pace, Trouble, Update, View};
use sidelight_proto::time::now_ms;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use self::endings::Endings;
pub(crate) use self::findings::findings;
use super::fleet::Fleet;
use super::live::Live;
use crate::model::config::Config;
use crate::model::error::Error;
use crate::store::Store;
use crate::store::duties::Duty;

/// Updates that wait to be applied. Beyond this the master's stream is not read.
const UPDATE_QUEUE: usize = 256;
/// How often the master's news of tasks and agents is merged into runs.
const MERGE_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Cluster {
    pub(crate) state: RwLock<State>,
    endings: Mutex<Endings>,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) view: View,
    /// Empty until a leader has answered.
    pub(crate) leader: String,
    pub(crate) connected: bool,
    pub(crate) heard_ms: Option<i64>,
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

/// Keeps the master's view current, and merges its news into runs.
pub(crate) struct MasterFollower {
    pub(crate) store: Store,
    pub(crate) live: Arc<Live>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) shutdown: CancellationToken,
}

/// Follows the master until the aggregator stops.
pub(crate) async fn follow(service: Arc<MasterFollower>, follower: Follower) {
    let (sender, mut receiver) = mpsc::channel(UPDATE_QUEUE);
    let apply = async {
        let mut updates = Vec::new();
        while receiver.recv_many(&mut updates, UPDATE_QUEUE).await > 0 {
            let (service, updates) = (service.clone(), std::mem::take(&mut updates));
            let apply_all = move || updates.into_iter().for_each(|update| service.cluster.apply(update));
            let _ = tokio::task::spawn_blocking(apply_all).await;
        }
    };
    let merge = async {
        loop {
            tokio::time::sleep(MERGE_INTERVAL).await;
            // The store's failure shows in Diagnose, and what was not merged is tried again.
            let merged = match service.fleet.if_holding(Duty::Endings, endings::merge(&service)).await {
                Some(merged) => merged,
                None => endings::stand_by(&service).await,
            };
            if let Err(error) = merged {
                tracing::debug!(%error, "cannot store the master's news of tasks");
            }
        }
    };
    service.shutdown.run_until_cancelled(async { tokio::join!(follower.run(sender), apply, merge) }).await;
}

impl Cluster {
    fn apply(&self, update: Update) {
        let changes = self.state.write().apply(update);
        self.endings.lock().note(changes, now_ms());
    }

    pub(crate) fn limit_finding(&self) -> Option<sidelight_proto::v1::Finding> {
        self.endings.lock().limit_finding(now_ms())
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.state.read().connected
    }

    /// How the newest attempt at a task ended, by the master's account, whether or not it launched.
    pub(crate) fn ended_task(&self, framework_id: &str, task_id: &str) -> Option<sidelight_proto::v1::Task> {
        if self.state.read().view.task(framework_id, task_id).is_some() {
            return None;
        }
        self.endings.lock().newest(framework_id, task_id).map(crate::model::run::task_to_api)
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
}
