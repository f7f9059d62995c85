//! The blocks of output that cannot be read.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use sidelight_proto::v1::Finding;

use crate::model::finding;

/// The blocks that were found damaged or missing since the start, until they expire.
#[derive(Default)]
pub(crate) struct Damage(Mutex<BTreeSet<String>>);

impl Damage {
    pub(crate) fn note(&self, block: &str) {
        if self.0.lock().insert(block.into()) {
            tracing::error!(block, "a block of output is damaged or missing; readers get a gap for it");
        }
    }

    pub(crate) fn forget(&self, block: &str) {
        self.0.lock().remove(block);
    }

    pub(crate) fn keep_only(&self, blocks: &BTreeSet<String>) {
        self.0.lock().retain(|block| blocks.contains(block));
    }

    pub(crate) fn count(&self) -> u64 {
        self.0.lock().len() as u64
    }

    pub(crate) fn finding(&self) -> Option<Finding> {
        let blocks = self.0.lock();
        let problem = format!(
            "Blocks of archived output are damaged or missing ({} in all, such as blocks/{}), so readers get gaps.",
            blocks.len(),
            blocks.first()?
        );
        let remedy = "Check the data directory's disk. Copy the blocks that the log names from a backup and \
                      restart the aggregator, or let them expire.";
        Some(finding::error("damaged-output", problem, remedy))
    }
}
