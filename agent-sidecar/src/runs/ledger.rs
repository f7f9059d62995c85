//! What the tracker carries from one start of the sidecar to the next.
//!
//! It is saved only now and then. An old copy, or none, costs little: live runs are found again,
//! and the store ignores what it is told twice.

use std::ffi::OsString;

use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use std::{fs, io};

use prost::Message;
use sidelight_proto::ingest::v1::RunRecord;

use super::Run;
use super::counter::CpuCounter;
use super::host::AgentInfo;
use crate::delivery::Losses;
use crate::handoff::RunNotice;

use crate::state_dir::{frame, replace, unframe};

/// The most tasks that are saved of one run. The agent lists a live run's others again.
pub(super) const MAX_SAVED_TASKS: usize = 16;

#[derive(Clone, PartialEq, Message)]
pub(super) struct Ledger {
    #[prost(message, tag = "1")]
    pub(super) info: Option<AgentInfo>,
    #[prost(message, repeated, tag = "2")]
    pub(super) live: Vec<LiveRun>,
    #[prost(message, repeated, tag = "3")]
    pub(super) ended: Vec<EndedRun>,
    #[prost(fixed64, repeated, tag = "4")]
    pub(super) finished: Vec<u64>,
    #[prost(int64, optional, tag = "5")]
    pub(super) reported_until_ms: Option<i64>,
    #[prost(uint64, tag = "6")]
    pub(super) thinned_samples: u64,
    #[prost(uint64, tag = "7")]
    pub(super) dropped_runs: u64,
    #[prost(int64, tag = "8")]
    pub(super) saved_at_ms: i64,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct LiveRun {
    #[prost(message, tag = "1")]
    record: Option<RunRecord>,
    #[prost(string, repeated, tag = "2")]
    ancestors: Vec<String>,
    #[prost(bytes, tag = "3")]
    sandbox: Vec<u8>,
    #[prost(message, tag = "4")]
    counter: Option<CpuCounter>,
    #[prost(int64, optional, tag = "5")]
    last_sample_ms: Option<i64>,
    #[prost(bool, tag = "6")]
    has_runtime_dir: bool,
    #[prost(bool, tag = "7")]
    listed: bool,
    #[prost(bool, tag = "8")]
    anonymous: bool,
    #[prost(bool, tag = "9")]
    allocation_is_full: bool,
    #[prost(bool, tag = "10")]
    is_checkpointed: bool,
}

impl From<&Run> for LiveRun {
    fn from(run: &Run) -> Self {
        Self {
            record: Some(RunRecord { end: None, ..trimmed(run) }),
            ancestors: run.chain[..run.chain.len() - 1].to_vec(),
            sandbox: sandbox_bytes(run),
            counter: Some(run.counter).filter(|counter| counter.total().is_some()),
            last_sample_ms: run.last_sample_ms,
            has_runtime_dir: run.has_runtime_dir,
            listed: run.listed,
            anonymous: run.anonymous,
            allocation_is_full: run.allocation_is_full,
            is_checkpointed: run.is_checkpointed,
        }
    }
}

impl LiveRun {
    pub(super) fn into_run(self) -> Option<Run> {
        let mut run = Run::new(self.ancestors, self.record?, sandbox_path(&self.sandbox));
        (run.counter, run.last_sample_ms) = (self.counter.unwrap_or_default(), self.last_sample_ms);
        (run.has_runtime_dir, run.listed) = (self.has_runtime_dir, self.listed);
        (run.anonymous, run.allocation_is_full) = (self.anonymous, self.allocation_is_full);
        run.is_checkpointed = self.is_checkpointed;
        Some(run)
    }
}

/// A run that has been reported to its end. It stays encoded, which takes far less memory.
#[derive(Clone, PartialEq, Message)]
pub(super) struct EndedRun {
    #[prost(fixed64, tag = "1")]
    pub(super) key: u64,
    #[prost(bytes, tag = "2")]
    record: Vec<u8>,
    #[prost(bytes, tag = "3")]
    sandbox: Vec<u8>,
    /// The batch that reported its end.
    #[prost(uint64, tag = "4")]
    pub(super) sequence: u64,
    /// It had more tasks than are saved.
    #[prost(bool, tag = "5")]
    pub(super) lacks_tasks: bool,
}

impl From<&Run> for EndedRun {
    fn from(run: &Run) -> Self {
        let (record, sandbox) = (trimmed(run).encode_to_vec(), sandbox_bytes(run));
        let lacks_tasks = run.record.tasks.len() > MAX_SAVED_TASKS;
        Self { key: run.key, record, sandbox, sequence: run.end_sequence.unwrap_or(0), lacks_tasks }
    }
}

impl EndedRun {
    pub(super) fn record(&self) -> Option<RunRecord> {
        RunRecord::decode(&self.record[..]).ok()
    }

    pub(super) fn notice(&self) -> Option<RunNotice> {
        Some(RunNotice { record: self.record()?, sandbox: sandbox_path(&self.sandbox)? })
    }
}

impl Ledger {
    /// Returns `None` if the file is damaged or cannot be read.
    pub(super) fn load(path: &Path) -> Option<Self> {
        match fs::read(path) {
            Ok(bytes) => unframe(&bytes).0.pop(),
            Err(error) => (error.kind() == io::ErrorKind::NotFound).then(Self::default),
        }
    }

    pub(super) fn save(&self, path: &Path) -> io::Result<()> {
        let mut bytes = Vec::new();
        frame(self, &mut bytes);
        replace(path, &bytes, false)
    }

    /// The batches that reported ends, unless a full spool may have dropped some.
    pub(super) fn end_sequences(&self) -> impl Iterator<Item = u64> {
        self.ended.iter().filter(|_| self.dropped_runs == 0).map(|run| run.sequence)
    }

    pub(super) fn losses(&self) -> Losses {
        Losses { thinned_samples: self.thinned_samples, dropped_runs: self.dropped_runs }
    }
}

fn trimmed(run: &Run) -> RunRecord {
    let mut record = run.record.clone();
    record.tasks.drain(..record.tasks.len().saturating_sub(MAX_SAVED_TASKS));
    record
}

fn sandbox_bytes(run: &Run) -> Vec<u8> {
    run.sandbox.as_ref().map(|path| path.as_os_str().as_bytes().to_vec()).unwrap_or_default()
}

fn sandbox_path(bytes: &[u8]) -> Option<PathBuf> {
    (!bytes.is_empty()).then(|| OsString::from_vec(bytes.to_vec()).into())
}
