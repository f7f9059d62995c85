//! The newest reading of the data directory and its disk.

use parking_lot::Mutex;
use sidelight_proto::v1::Finding;
use tokio::time::Instant;

use crate::model::{DiskUsage, MAX_BUFFER_BYTES, finding};

#[derive(Default)]
pub(crate) struct Disk(pub(crate) Mutex<State>);

#[derive(Clone, Copy, Default)]
pub(crate) struct State {
    pub(crate) reading: Option<DiskUsage>,
    pub(crate) history_bytes: Option<(Instant, u64)>,
    /// When an attempt to make room last fell short.
    pub(crate) failed_at: Option<Instant>,
    pub(crate) marked_at: Option<Instant>,
    pub(crate) is_rolled_back: bool,
}

impl Disk {
    pub(crate) fn reading(&self) -> Option<DiskUsage> {
        self.0.lock().reading
    }

    /// The most output that the disk has room for.
    pub(crate) fn output_limit(&self) -> u64 {
        self.reading().map_or(u64::MAX, |reading| reading.output_limit())
    }

    /// The most output that may wait to be sealed.
    pub(crate) fn unsealed_limit(&self) -> u64 {
        self.reading().map_or(MAX_BUFFER_BYTES, |reading| reading.buffer_bytes())
    }

    /// The budget as far as the disk can hold it.
    pub(crate) fn usable_bytes(&self) -> Option<u64> {
        self.reading().map(|reading| reading.usable_bytes())
    }

    pub(crate) fn findings(&self) -> Vec<Finding> {
        let State { reading, is_rolled_back, .. } = *self.0.lock();
        reading.iter().flat_map(DiskUsage::findings).chain(is_rolled_back.then(rolled_back)).collect()
    }
}

fn rolled_back() -> Finding {
    let problem = "The database had lost its newest commits when the aggregator started: sidelight.db or its -wal \
                   file was damaged, deleted or replaced. Runs and usage from that time are missing, and so is \
                   output that the sandboxes no longer hold. Subscribers' cursors are void.";
    let remedy =
        "Check the data directory's disk, and never delete sidelight.db-wal. A restart clears this finding.";
    finding::error("store-rolled-back", problem, remedy)
}
