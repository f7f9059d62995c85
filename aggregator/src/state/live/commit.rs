//! Turns what is pending into a commit, and takes it as settled once that is stored.

use super::agent::Agent;
use super::counter_delta::CounterDelta;
use super::pending::Pending;
use super::pending_intervals::PendingIntervals;
use crate::codec::detail_rows;
use crate::codec::usage_change::Change;
use crate::model::{Result, union};
use crate::store::usage_commit::CoverageSpans;
use crate::store::{FencingToken, UsageCommit};

/// What memory takes as settled once a commit has succeeded.
pub(crate) struct Receipt {
    described_until_ms: i64,
    until_ms: i64,
    counter_delta: Vec<(u64, CounterDelta)>,
}

impl Agent {
    /// `is_shared_store` says that other aggregators must hear of the commit.
    pub(crate) fn prepare(
        &self,
        pending: Pending,
        fence: FencingToken,
        is_shared_store: bool,
    ) -> Result<(UsageCommit, Receipt)> {
        let Pending {
            sequence, state_id, status, runs, intervals, details, reports_ms, counter_delta, ..
        } = pending;
        let details = detail_rows::write(&details)?;
        let PendingIntervals { log, counter_delta: mut of_samples, sums, measured, unmeasured } = intervals;
        let interval_log = log.finish();
        let keys = || of_samples.iter().map(|(key, _)| key);
        // A parent's figures include those of the runs nested in it.
        let framework_of = |key| {
            let live = self.runs.get(key).filter(|live| !live.run.is_nested())?;
            Some(live.run.record.framework_id.as_str())
        };
        let sums = sums.finish(keys().map(framework_of));
        let change = is_shared_store.then(|| {
            let log = interval_log.as_ref().map(|(_, log)| log.clone());
            Change {
                status: status.clone(),
                log,
                details: details.clone(),
                ..Change::of(self, &runs, keys(), &counter_delta)
            }
        });
        of_samples.extend(counter_delta);
        let stale_after_ms = self.stale_after_ms();
        let reports = CoverageSpans {
            reported: union(reports_ms.into_iter().map(|ms| ms..ms), stale_after_ms),
            stale_after_ms,
            measured: union(measured, 0),
            unmeasured: union(unmeasured, 0),
            stored: None,
        };
        let progress = self.progress.clone();
        let receipt = Receipt {
            described_until_ms: progress.described_until_ms,
            until_ms: self.window_end_ms(),
            counter_delta: of_samples,
        };
        let lifetimes = None;
        let commit = UsageCommit {
            fence,
            sequence,
            state_id,
            progress,
            status,
            runs,
            interval_log,
            details,
            reports,
            sums,
            lifetimes,
            change,
        };
        Ok((commit, receipt))
    }

    pub(crate) fn confirm(&mut self, receipt: Receipt) {
        self.uncommitted = false;
        self.described_until_ms = receipt.described_until_ms;
        self.committed_until_ms = receipt.until_ms;
        for (key, counter_delta) in receipt.counter_delta {
            self.runs.entry(key).and_modify(|live| live.counter_delta += counter_delta);
        }
        self.evict_ended_runs();
    }
}
