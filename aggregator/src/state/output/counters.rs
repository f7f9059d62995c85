//! Counts the output that has been committed since the aggregator started.

use std::ops::AddAssign;

use sidelight_proto::v1::GapReason;

use crate::codec::Entry;

/// The reasons that a sidecar gives, and the loss of archived output for space.
const REASONS: [GapReason; 7] = [
    GapReason::Rotated,
    GapReason::Truncated,
    GapReason::Deleted,
    GapReason::Capped,
    GapReason::Unreadable,
    GapReason::ContainerLogger,
    GapReason::Evicted,
];

#[derive(Clone, Copy, Default)]
pub(crate) struct OutputCounters {
    pub(crate) bytes: u64,
    gaps: [u64; REASONS.len()],
}

impl OutputCounters {
    pub(crate) fn count(&mut self, entry: &Entry) {
        if entry.is_data() {
            self.bytes += entry.span;
        } else {
            self.count_gaps(entry.reason(), 1);
        }
    }

    pub(crate) fn count_gaps(&mut self, reason: GapReason, count: u64) {
        if let Some(index) = REASONS.iter().position(|known| *known == reason) {
            self.gaps[index] += count;
        }
    }

    pub(crate) fn gaps(self) -> impl Iterator<Item = (GapReason, u64)> {
        REASONS.into_iter().zip(self.gaps)
    }
}

impl AddAssign for OutputCounters {
    fn add_assign(&mut self, more: Self) {
        self.bytes += more.bytes;
        self.gaps.iter_mut().zip(more.gaps).for_each(|(count, more)| *count += more);
    }
}
