//! Decides which of two sidecars on one agent reports the ends of older runs.
//!
//! A new sidecar has seen only part of such a run. If it reported the end while the older sidecar was cut
//! off from the aggregator, the older one's exact total would later change the figures of an ended run.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::{Duration, Instant};

use sidelight_proto::ingest::v1::RunRecord;
use sidelight_proto::time::now_ms;

/// How long after its start a sidecar defers to another one, at most.
const MAX_DEFERRAL: Duration = Duration::from_secs(120);

/// An advisory lock on the agent's work directory, which the older sidecar holds.
pub(crate) struct WorkDirLock {
    locked: Option<File>,
    /// Another process held the lock at the last attempt.
    is_contended: bool,
    started_at_ms: i64,
    pub(super) deadline: Instant,
}

impl WorkDirLock {
    pub(super) fn new() -> Self {
        let deadline = Instant::now() + MAX_DEFERRAL;
        Self { locked: None, is_contended: false, started_at_ms: now_ms(), deadline }
    }

    /// Takes the lock if it is free. Where it cannot be taken at all, there is nobody to defer to.
    pub(super) fn try_lock(&mut self, work_dir: Option<&Path>) {
        let Some(work_dir) = work_dir.filter(|_| self.locked.is_none()) else { return };
        let opened = File::open(work_dir).map_err(TryLockError::Error);
        let attempt = opened.and_then(|directory| directory.try_lock().map(|()| directory));
        let is_contended = matches!(attempt, Err(TryLockError::WouldBlock));
        if !std::mem::replace(&mut self.is_contended, is_contended) && self.is_deferring() {
            tracing::warn!(
                "another sidecar has locked the work directory, so the ends of older runs are left to it"
            );
        }
        self.locked = attempt.ok();
    }

    pub(super) fn is_deferring(&self) -> bool {
        self.is_contended && Instant::now() < self.deadline
    }

    /// Whether this run's end is left to the other sidecar for now.
    pub(super) fn defers(&self, run: &RunRecord) -> bool {
        self.is_deferring() && (run.start_is_unknown || run.started_at_ms < self.started_at_ms)
    }
}
