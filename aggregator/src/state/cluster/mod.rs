//! The master's view of the cluster, and what it adds to the sidecars' reports.
//!
//! `jobs/master.rs` follows the master and writes here. Users' queries only read what it has written.

mod discrepancies;
pub(crate) mod endings;
mod findings;
mod listed;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use sidelight_mesos::master::{Changes, Trouble, Update, View};
use sidelight_proto::time::now_ms;
use tokio::sync::Notify;

use self::discrepancies::Discrepancies;
use self::endings::Endings;
pub(crate) use self::findings::findings;
pub(crate) use self::listed::holds_nothing;
use crate::model::{Run, task_to_api};

#[derive(Default)]
pub(crate) struct Cluster {
    pub(crate) state: RwLock<State>,
    pub(crate) endings: Mutex<Endings>,
    /// Tells the merge that `endings` has more.
    pub(crate) has_endings: Notify,
    /// A large cluster's are found once for each round of usage. Otherwise an overload that silences many agents
    /// would make every answer dearer, and so feed itself.
    discrepancies: Mutex<Option<Arc<Discrepancies>>>,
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

impl Cluster {
    pub(crate) fn apply(&self, update: Update) {
        if matches!(update, Update::Snapshot { .. }) && !self.is_connected() {
            self.discrepancies.lock().take();
        }
        let changes = self.state.write().apply(update);
        let has_ending = changes.tasks.iter().any(|task| task.has_ended());
        self.endings.lock().note(changes, now_ms());
        if has_ending {
            self.has_endings.notify_one();
        }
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
        self.endings
            .lock()
            .newest(framework_id, task_id)
            .map(|task| task_to_api(task, &Run::default(), false))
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
