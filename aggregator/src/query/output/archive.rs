//! Reads archived output, wherever it is by now, and keeps note of damage.

use sidelight_proto::v1::GapReason;

use super::OutputQueries;
use crate::codec::{Entry, Segment, output_entry};
use crate::model::{Result, StoreError};
use crate::store::output_read::Extent;
use crate::store::{Stream, blocking};

/// A stream and its next entries, of which the first may begin before `offset`. There are none at
/// the stream's present end, and no stream once its run has been deleted.
pub(crate) async fn page(
    service: &OutputQueries,
    stream: i64,
    offset: u64,
) -> Result<Option<(Stream, Vec<Entry>)>> {
    let Some((stream, extent)) = service.store.output_extent(stream, offset).await? else {
        return Ok(None);
    };
    let mut entries = match extent {
        Extent::Expired { until, reason } => vec![Entry::gap(0, reason, Some(until))],
        Extent::Sealed(segment) => {
            load(service, &segment).await?.unwrap_or_else(|reason| vec![segment.as_gap(reason)])
        }
        Extent::Recent(entries) => entries,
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
    let (offset, length) = (segment.position.into(), segment.length as usize);
    let Some(bytes) = service.store.blocks().read_intact(&segment.block, offset, length).await? else {
        return Ok(None);
    };
    blocking(move || segment.check_version(&bytes).map(|()| segment.decode(&bytes))).await
}
