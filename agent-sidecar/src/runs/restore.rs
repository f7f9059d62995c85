//! Writes the tracker's state into a ledger, and restores it from one.

use std::ops::Range;

use std::time::Instant;

use sidelight_proto::time::now_ms;

use super::Tracker;
use super::ledger::{EndedRun, Ledger, LiveRun, MAX_SAVED_TASKS};
use crate::delivery::Losses;
use crate::handoff::RunNotice;
use crate::limits::Limit;

const UNSAVED_TASKS: Limit = Limit {
    problem: "ended runs were reported again with only their last tasks, so the store may lack the others",
    remedy: "select by executor for their usage and output",
};

impl Tracker {
    pub(super) fn ledger(&self, losses: Losses) -> Ledger {
        let (ended, live): (Vec<_>, Vec<_>) =
            self.runs.values().filter(|run| !run.is_history).partition(|run| run.end_sequence.is_some());

        Ledger {
            info: Some(self.host.info.clone()),
            live: live.into_iter().map(LiveRun::from).collect(),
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
            self.limits.record(UNSAVED_TASKS, format!("{count} had over {MAX_SAVED_TASKS} tasks"));
        }
    }

    /// Carries on from a ledger, which is empty at the first start. Returns notices of the runs
    /// that ended within `backfill_ms`, whose output may be unfinished.
    pub(super) fn restore(&mut self, ledger: Ledger, backfill_ms: i64) -> Vec<RunNotice> {
        self.host.info = ledger.info.unwrap_or_default();
        self.finished = ledger.finished.into_iter().map(|key| (key, Instant::now())).collect();
        self.ended = ledger.ended.into();
        self.runs.extend(ledger.live.into_iter().filter_map(LiveRun::into_run).map(|run| (run.key, run)));
        // The output half wants what was ending when the sidecar stopped, however long ago that is.
        let stopped_ms = Some(ledger.saved_at_ms).filter(|ms| *ms > 0).unwrap_or_else(now_ms);
        let recent_ms = stopped_ms.saturating_sub(backfill_ms).max(0);
        self.history.reported_until_ms = ledger.reported_until_ms;
        self.history.want(ledger.reported_until_ms.map_or(recent_ms, |until| until.min(recent_ms)));

        let is_recent = |notice: &RunNotice| notice.record.end.is_some_and(|end| end.at_ms >= recent_ms);
        self.ended.iter().filter_map(EndedRun::notice).filter(is_recent).collect()
    }
}
