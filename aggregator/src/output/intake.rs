//! Counts the output that has been committed since the aggregator started.

use std::ops::AddAssign;

use sidelight_proto::v1::GapReason;

use super::entry::Entry;

/// The reasons that a sidecar gives.
const REASONS: [GapReason; 6] = [
    GapReason::Rotated,
    GapReason::Truncated,
    GapReason::Deleted,
    GapReason::Capped,
    GapReason::Unreadable,
    GapReason::ContainerLogger,
];

#[derive(Clone, Copy, Default)]
pub(crate) struct Intake {
    pub(crate) bytes: u64,
    gaps: [u64; REASONS.len()],
}

impl Intake {
    pub(crate) fn count(&mut self, entry: &Entry) {
        if entry.is_data() {
            self.bytes += entry.span;
        } else if let Some(index) = REASONS.iter().position(|reason| *reason == entry.reason()) {
            self.gaps[index] += 1;
        }
    }

    pub(crate) fn gaps(self) -> impl Iterator<Item = (GapReason, u64)> {
        REASONS.into_iter().zip(self.gaps)
    }
}

impl AddAssign for Intake {
    fn add_assign(&mut self, more: Self) {
        self.bytes += more.bytes;
        self.gaps.iter_mut().zip(more.gaps).for_each(|(count, more)| *count += more);
    }
}
