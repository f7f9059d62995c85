//! What the usage half of the sidecar tells the output half.

use std::path::PathBuf;

use sidelight_proto::ingest::v1::{Identity, RunRecord};
use sidelight_proto::v1::Finding;
use tokio::sync::{mpsc, watch};

/// Notices that may wait for the output half. When it is full, the usage half keeps the newest
/// notice of each run and offers it again, so it never waits.
pub(crate) const NOTICE_QUEUE: usize = 1024;

/// The agent that this sidecar serves.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ServedAgent {
    pub(crate) identity: Identity,
    pub(crate) work_dir: PathBuf,
    /// Changing this makes the output half reconnect, and so be told of the store's unfinished streams.
    pub(crate) generation: u64,
}

/// All that is known of a run. It replaces any earlier notice of the same run.
///
/// A run's first notice waits until the agent has named its tasks, or for two seconds, so that
/// subscribers can match its first bytes. Its last has `record.end` set.
#[derive(Clone, Debug)]
pub(crate) struct RunNotice {
    pub(crate) record: RunRecord,
    /// The sandbox, relative to the work directory.
    pub(crate) sandbox: PathBuf,
}

/// The output half's ends of the channels between the halves.
pub(crate) struct OutputChannels {
    /// This is `None` until the agent's id and work directory are known.
    pub(crate) host: watch::Receiver<Option<ServedAgent>>,
    pub(crate) notices: mpsc::Receiver<RunNotice>,
    /// What is wrong with output now. The usage half sends it on in the agent's status.
    pub(crate) findings: watch::Sender<Vec<Finding>>,
}

/// Waits until the host is known. Returns `None` if the usage half has stopped.
pub(crate) async fn known_host(host: &mut watch::Receiver<Option<ServedAgent>>) -> Option<ServedAgent> {
    host.wait_for(Option::is_some).await.ok()?.clone()
}
