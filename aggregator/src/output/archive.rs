//! Reads archived output, wherever it is by now, and keeps note of damage.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use sidelight_proto::v1::{Finding, GapReason, Severity};

use super::block::Segment;
use super::entry::{self, Entry};
use crate::Shared;
use crate::diagnosis::finding;
use crate::store::output::Stream;
use crate::store::output_read::Stretch;
use crate::store::{Result, StoreError, blocking};

/// A stream and its next entries, of which the first may begin before `offset`. There are none at
/// the stream's present end, and no stream once its run has been deleted.
pub(super) async fn page(shared: &Shared, stream: i64, offset: u64) -> Result<Option<(Stream, Vec<Entry>)>> {
    let Some((stream, stretch)) = shared.store.output_stretch(stream, offset).await? else { return Ok(None) };
    let mut entries = match stretch {
        Stretch::Expired { until, reason } => vec![Entry::gap(0, reason, Some(until))],
        Stretch::Sealed(segment) => {
            load(shared, &segment).await?.unwrap_or_else(|reason| vec![segment.as_gap(reason)])
        }
        Stretch::Recent(entries) => entries,
    };
    entries.retain(|entry| entry.end() > offset);
    if offset < stream.size && entries.first().is_none_or(|first| first.offset > offset) {
        let message = "the index of this output is damaged; restore the database from a backup";
        return Err(StoreError::Damaged(message.into()));
    }
    Ok(Some((stream, entry::join(entries))))
}

/// A segment's entries, or why they are lost.
pub(super) async fn load(shared: &Shared, segment: &Segment) -> Result<Result<Vec<Entry>, GapReason>> {
    let mut segment = segment.clone();
    loop {
        if let Some(entries) = read(shared, segment.clone()).await? {
            return Ok(Ok(entries));
        }
        match shared.store.output_segment(segment.last_sequence).await? {
            // It was spared when its block gave way.
            Ok(moved) if moved.block != segment.block => segment = moved,
            Ok(_) => {
                shared.output.damage.note(&segment.block);
                return Ok(Err(GapReason::Damaged));
            }
            Err(reason) => return Ok(Err(reason)),
        }
    }
}

async fn read(shared: &Shared, segment: Segment) -> Result<Option<Vec<Entry>>> {
    let bytes =
        shared.store.blocks().read(&segment.block, segment.position.into(), segment.length as usize).await;
    match bytes {
        Ok(bytes) => blocking(move || Ok(segment.decode(&bytes))).await,
        Err(StoreError::Damaged(_)) => Ok(None),
        Err(error) => Err(error),
    }
}

/// The blocks that were found damaged or missing since the start, until they expire.
#[derive(Default)]
pub(crate) struct Damage(Mutex<BTreeSet<String>>);

impl Damage {
    pub(super) fn note(&self, block: &str) {
        if self.0.lock().insert(block.into()) {
            tracing::error!(block, "a block of output is damaged or missing; readers get a gap for it");
        }
    }

    pub(super) fn forget(&self, block: &str) {
        self.0.lock().remove(block);
    }

    pub(super) fn keep_only(&self, blocks: &BTreeSet<String>) {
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
        Some(finding(Severity::Error, "damaged-output", problem, remedy))
    }
}
