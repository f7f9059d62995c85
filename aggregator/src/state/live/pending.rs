//! What an agent in memory has taken in and the store has not, and how that becomes a commit.

use sidelight_proto::ingest::v1::{AgentStatus, RunRecord};

use super::pending_intervals::PendingIntervals;
use super::{Agent, CounterDelta};
use crate::codec::usage_change::Change;
use crate::model::tally::LifetimeUsage;
use crate::model::time::union;
use crate::store::agents::Lease;
use crate::store::usage_commit::{Reports, UsageCommit};

#[derive(Default)]
pub(crate) struct Pending {
    /// Of the newest batch.
    pub(crate) sequence: u64,
    pub(crate) state_id: String,
    pub(crate) batches: usize,
    pub(crate) status: Option<AgentStatus>,
    /// News of runs, with the final tally of those that end.
    pub(crate) runs: Vec<(RunRecord, Option<LifetimeUsage>)>,
    pub(super) intervals: PendingIntervals,
    /// When the sidecar had a view of its agent.
    pub(super) reports_ms: Vec<i64>,
    /// What ends add to the exported counters, by run.
    pub(super) growth: Vec<(u64, CounterDelta)>,
}

impl Pending {
    /// Nothing yet, after the batch with this number.
    pub(crate) fn after(sequence: u64, state_id: String) -> Self {
        Self { sequence, state_id, ..Self::default() }
    }

    pub(crate) fn run_count(&self) -> usize {
        self.runs.len()
    }

    pub(crate) fn has_news(&self) -> bool {
        self.status.is_some() || !self.runs.is_empty()
    }

    pub(crate) fn byte_count(&self) -> usize {
        self.intervals.log.byte_count()
    }
}

/// What memory takes as settled once a commit has succeeded.
pub(crate) struct Receipt {
    described_until_ms: i64,
    until_ms: i64,
    growth: Vec<(u64, CounterDelta)>,
}

impl Agent {
    /// `is_followed` says that other aggregators must hear of the commit.
    pub(crate) fn prepare(
        &self,
        pending: Pending,
        lease: Lease,
        is_followed: bool,
    ) -> (UsageCommit, Receipt) {
        let Pending { sequence, state_id, status, runs, intervals, reports_ms, growth, .. } = pending;
        let PendingIntervals { log, growth: mut of_samples, sums, measured, listed } = intervals;
        let batch = log.finish();
        let keys = || of_samples.iter().map(|(key, _)| key);
        // A parent's figures include those of the runs nested in it.
        let framework_of = |key| {
            let live = self.runs.get(key).filter(|live| !live.run.is_nested())?;
            Some(live.run.record.framework_id.as_str())
        };
        let sums = sums.finish(keys().map(framework_of));
        let change = is_followed.then(|| {
            let log = batch.as_ref().map(|(_, log)| log.clone());
            Change { status: status.clone(), log, ..Change::of(self, &runs, keys(), &growth) }
        });
        of_samples.extend(growth);
        let patience_ms = self.patience_ms();
        let reports = Reports {
            reported: union(reports_ms.into_iter().map(|ms| ms..ms), patience_ms),
            patience_ms,
            measured: union(measured, 0),
            listed: union(listed, 0),
            stored: None,
        };
        let progress = self.progress.clone();
        let receipt = Receipt {
            described_until_ms: progress.described_until_ms,
            until_ms: self.window_end_ms(),
            growth: of_samples,
        };
        let tallies = None;
        let commit = UsageCommit {
            lease,
            sequence,
            state_id,
            progress,
            status,
            runs,
            batch,
            reports,
            sums,
            tallies,
            change,
        };
        (commit, receipt)
    }

    pub(crate) fn confirm(&mut self, receipt: Receipt) {
        self.uncommitted = false;
        self.described_until_ms = receipt.described_until_ms;
        self.committed_until_ms = receipt.until_ms;
        for (key, growth) in receipt.growth {
            self.runs.entry(key).and_modify(|live| live.growth += growth);
        }
        self.let_go();
    }
}
