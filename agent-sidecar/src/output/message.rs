//! What the tailer's thread is sent.

use std::path::PathBuf;
use std::time::Duration;

use sidelight_proto::ingest::v1::{OpenedStream, OutputWelcome};
use tokio::sync::OwnedSemaphorePermit;

use super::outbox::Uplink;
use super::schedule::Key;
use crate::handoff::RunNotice;

pub(super) enum Message {
    Notice {
        notice: Box<RunNotice>,
        work_dir: PathBuf,
        _permit: OwnedSemaphorePermit,
    },
    Connected {
        uplink: Uplink,
        welcome: OutputWelcome,
        work_dir: PathBuf,
    },
    Disconnected {
        error: Option<String>,
    },
    Opened(Vec<OpenedStream>),
    Committed {
        sequence: u64,
        flush_interval: Duration,
    },
    Flush {
        request_id: u64,
        container_id: String,
        file: String,
    },
    Wake(Key),
    /// A followed file has been replaced, as by rotation.
    Replaced,
    Stop,
}
