//! Reads archived output, wherever it is by now, and keeps note of damage.

use sidelight_proto::v1::GapReason;

use super::OutputQueries;
use crate::codec::output_block::Segment;
use crate::codec::output_entry::{self, Entry};
use crate::model::error::StoreError;
use crate::store::output_read::Stretch;
use crate::store::output_streams::Stream;
use crate::store::{Result, blocking};

/// A stream and its next entries, of which the first may begin before `offset`. There are none at
/// the stream's present end, and no stream once its run has been deleted.
pub(crate) async fn page(
    service: &OutputQueries,
    stream: i64,
    offset: u64,
) -> Result<Option<(Stream, Vec<Entry>)>> {
    let Some((stream, stretch)) = service.store.output_stretch(stream, offset).await? else {
        return Ok(None);
    };
    let mut entries = match stretch {
        Stretch::Expired { until, reason } => vec![Entry::gap(0, reason, Some(until))],
        Stretch::Sealed(segment) => {
            load(service, &segment).await?.unwrap_or_else(|reason| vec![segment.as_gap(reason)])
        }
        Stretch::Recent(entries) => entries,
    };
    entries.retain(|entry| entry.end() > offset);
    if offset < stream.size && entries.first().is_none_or(|first| first.offset > offset) {
        let message = "the index of this output is damaged; restore the database from a backup";
        return Err(StoreError::Damaged(message.into()));
    }
    Ok(Some((stream, output_entry::join(entries))))
}

/// A segment's entries, or why they are lost.
pub(crate) async fn load(
    service: &OutputQueries,
    segment: &Segment,
) -> Result<Result<Vec<Entry>, GapReason>> {
    let mut segment = segment.clone();
    loop {
        if let Some(entries) = read(service, segment.clone()).await? {
            return Ok(Ok(entries));
        }
        match service.store.output_segment(segment.last_sequence).await? {
            // It was spared when its block gave way.
            Ok(moved) if moved.block != segment.block => segment = moved,
            Ok(_) => {
                service.output.damage.note(&segment.block);
                return Ok(Err(GapReason::Damaged));
            }
            Err(reason) => return Ok(Err(reason)),
        }
    }
}

async fn read(service: &OutputQueries, segment: Segment) -> Result<Option<Vec<Entry>>> {
    let bytes =
        service.store.blocks().read(&segment.block, segment.position.into(), segment.length as usize).await;
    match bytes {
        Ok(bytes) => blocking(move || Ok(segment.decode(&bytes))).await,
        Err(StoreError::Damaged(_)) => Ok(None),
        Err(error) => Err(error),
    }
}
