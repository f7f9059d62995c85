//! What an agent in memory has taken in and the store has not.

use sidelight_proto::ingest::v1::{AgentStatus, RunRecord};

use super::CounterDelta;
use super::pending_intervals::PendingIntervals;
use crate::model::{DetailRow, LifetimeUsage};

/// About what a row of details takes when it is stored.
const DETAIL_BYTES: usize = 24;

#[derive(Default)]
pub(crate) struct Pending {
    /// The sequence number of the newest batch that has been applied.
    pub(crate) sequence: u64,
    pub(crate) state_id: String,
    pub(crate) batches: usize,
    pub(crate) status: Option<AgentStatus>,
    /// Run updates, with the final totals of those that end.
    pub(crate) runs: Vec<(RunRecord, Option<LifetimeUsage>)>,
    pub(super) intervals: PendingIntervals,
    pub(super) details: Vec<DetailRow>,
    /// When the sidecar had a view of its agent.
    pub(super) reports_ms: Vec<i64>,
    /// What ends add to the exported counters, by run.
    pub(super) counter_delta: Vec<(u64, CounterDelta)>,
}

impl Pending {
    /// An empty buffer that follows the batch with this number.
    pub(crate) fn after(sequence: u64, state_id: String) -> Self {
        Self { sequence, state_id, ..Self::default() }
    }

    pub(crate) fn run_count(&self) -> usize {
        self.runs.len()
    }

    pub(crate) fn has_updates(&self) -> bool {
        self.status.is_some() || !self.runs.is_empty()
    }

    pub(crate) fn byte_count(&self) -> usize {
        self.intervals.log.byte_count() + DETAIL_BYTES * self.details.len()
    }
}
