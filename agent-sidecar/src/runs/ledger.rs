//! What the tracker carries from one start of the sidecar to the next.
//!
//! It is saved only now and then. An old copy, or none, costs little: live runs are found again,
//! and the store ignores what it is told twice.

use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{fs, io};

use prost::Message;
use sidelight_proto::ingest::v1::RunRecord;
use sidelight_proto::time::now_ms;

use super::counter::CpuCounter;
use super::host::Facts;
use super::{Run, Tracker};
use crate::delivery::Losses;
use crate::handoff::RunNotice;
use crate::limits::Limit;
use crate::state_dir::{frame, replace, unframe};

/// The most tasks that are saved of one run. The agent lists a live run's others again.
const MAX_SAVED_TASKS: usize = 16;

const UNSAVED_TASKS: Limit = Limit {
    problem: "ended runs were reported again with only their last tasks, so the store may lack the others",
    remedy: "select by executor for their usage and output",
};

#[derive(Clone, PartialEq, Message)]
pub(super) struct Ledger {
    #[prost(message, tag = "1")]
    facts: Option<Facts>,
    #[prost(message, repeated, tag = "2")]
    live: Vec<LiveRun>,
    #[prost(message, repeated, tag = "3")]
    ended: Vec<EndedRun>,
    #[prost(fixed64, repeated, tag = "4")]
    finished: Vec<u64>,
    #[prost(int64, optional, tag = "5")]
    reported_until_ms: Option<i64>,
    #[prost(uint64, tag = "6")]
    thinned_samples: u64,
    #[prost(uint64, tag = "7")]
    dropped_runs: u64,
    #[prost(int64, tag = "8")]
    saved_at_ms: i64,
}

#[derive(Clone, PartialEq, Message)]
struct LiveRun {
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
    lacks_tasks: bool,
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
}

impl Ledger {
    /// `None` if the file is damaged or cannot be read.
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

impl Tracker {
    pub(super) fn ledger(&self, losses: Losses) -> Ledger {
        let (ended, live): (Vec<_>, Vec<_>) =
            self.runs.values().filter(|run| !run.is_history).partition(|run| run.end_sequence.is_some());
        let save = |run: &Run| LiveRun {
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
        };
        Ledger {
            facts: Some(self.host.facts.clone()),
            live: live.into_iter().map(save).collect(),
            ended: self.ended.iter().cloned().chain(ended.into_iter().map(EndedRun::from)).collect(),
            finished: self.finished.keys().copied().collect(),
            reported_until_ms: self.history.reported_until_ms,
            thinned_samples: losses.thinned_samples,
            dropped_runs: losses.dropped_runs,
            saved_at_ms: now_ms(),
        }
    }

    /// The saved records of ended runs are standing in for these batches.
    pub(super) fn note_unsaved_tasks(&mut self, lost: Range<u64>) {
        let count = self.ended.iter().filter(|run| run.lacks_tasks && lost.contains(&run.sequence)).count();
        if count > 0 {
            self.limits.note(UNSAVED_TASKS, format!("{count} had over {MAX_SAVED_TASKS} tasks"));
        }
    }

    /// Carries on from a ledger, which is empty at the first start. Returns notices of the runs
    /// that ended within `backfill_ms`, whose output may be unfinished.
    pub(super) fn restore(&mut self, ledger: Ledger, backfill_ms: i64) -> Vec<RunNotice> {
        self.host.facts = ledger.facts.unwrap_or_default();
        self.finished = ledger.finished.into_iter().map(|key| (key, Instant::now())).collect();
        self.ended = ledger.ended.into();
        for saved in ledger.live {
            let Some(record) = saved.record else { continue };
            let mut run = Run::new(saved.ancestors, record, sandbox_path(&saved.sandbox));
            (run.counter, run.last_sample_ms) = (saved.counter.unwrap_or_default(), saved.last_sample_ms);
            (run.has_runtime_dir, run.listed) = (saved.has_runtime_dir, saved.listed);
            (run.anonymous, run.allocation_is_full) = (saved.anonymous, saved.allocation_is_full);
            run.is_checkpointed = saved.is_checkpointed;
            self.runs.insert(run.key, run);
        }
        // The output half wants what was ending when the sidecar stopped, however long ago that is.
        let stopped_ms = Some(ledger.saved_at_ms).filter(|ms| *ms > 0).unwrap_or_else(now_ms);
        let recent_ms = stopped_ms.saturating_sub(backfill_ms).max(0);
        self.history.reported_until_ms = ledger.reported_until_ms;
        self.history.want(ledger.reported_until_ms.map_or(recent_ms, |until| until.min(recent_ms)));

        let notice =
            |run: &EndedRun| Some(RunNotice { record: run.record()?, sandbox: sandbox_path(&run.sandbox)? });
        let is_recent = |notice: &RunNotice| notice.record.end.is_some_and(|end| end.at_ms >= recent_ms);
        self.ended.iter().filter_map(notice).filter(is_recent).collect()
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
