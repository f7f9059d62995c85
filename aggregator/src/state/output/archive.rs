//! Reads archived output, wherever it is by now, and keeps note of damage.

use std::ops::Range;

use bytes::Bytes;
use sidelight_proto::v1::GapReason;

use super::damage::Damage;
use crate::codec::output_passage::head_start;
use crate::codec::{Entry, Segment, output_entry};
use crate::model::{Result, StoreError};
use crate::store::output_read::Extent;
use crate::store::{Store, Stream, blocking, offload};

/// Segments that lie no further apart are read with one request.
const MAX_SKIPPED_BYTES: u32 = 32 << 10;

#[derive(Clone, Copy)]
pub(crate) struct Archive<'a> {
    pub(crate) store: &'a Store,
    pub(crate) damage: &'a Damage,
}

impl Archive<'_> {
    /// A stream and its next entries, of which the first may begin before `offset`. There are none at
    /// the stream's present end, and no stream once its run has been deleted.
    pub(crate) async fn page(self, stream: i64, offset: u64) -> Result<Option<(Stream, Vec<Entry>)>> {
        let Some((stream, extent)) = self.store.output_extent(stream, offset).await? else {
            return Ok(None);
        };
        let mut entries = match extent {
            Extent::Expired { until, reason } => vec![Entry::gap(0, reason, Some(until))],
            Extent::Sealed(segment) => {
                self.load(&segment).await?.unwrap_or_else(|reason| vec![segment.as_gap(reason)])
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
    pub(crate) async fn load(self, wanted: &Segment) -> Result<Result<Vec<Entry>, GapReason>> {
        let (mut entries, mut left) = (Vec::new(), vec![wanted.clone()]);
        while let Some(segment) = left.pop() {
            if let Some(more) = self.read(segment.clone()).await? {
                let has_moved = segment.block != wanted.block;
                // A small part would keep all of a compacted segment in memory.
                let own = |it: Entry| {
                    if has_moved { Entry { bytes: Bytes::copy_from_slice(&it.bytes), ..it } } else { it }
                };
                let sequences = wanted.first_sequence..=wanted.last_sequence;
                entries.extend(more.into_iter().filter(|it| sequences.contains(&it.sequence)).map(own));
                continue;
            }
            match self.store.output_successors(segment.clone()).await? {
                // It was compacted, or spared when its block gave way.
                Ok(moved) if moved.iter().all(|it| it.block != segment.block) => {
                    left.extend(moved.into_iter().rev())
                }
                Ok(_) => {
                    self.damage.note(&segment.block);
                    return Ok(Err(GapReason::Damaged));
                }
                Err(reason) => return Ok(Err(reason)),
            }
        }
        entries.sort_by_key(|entry| entry.sequence);
        entries.dedup_by_key(|entry| entry.sequence);
        Ok(Ok(entries))
    }

    async fn read(self, segment: Segment) -> Result<Option<Vec<Entry>>> {
        let (offset, length) = (segment.position.into(), segment.length as usize);
        let Some(bytes) = self.store.blocks().read_intact(&segment.block, offset, length).await? else {
            return Ok(None);
        };
        blocking(move || segment.check_version(&bytes).map(|()| segment.decode(&bytes))).await
    }

    /// The stored bytes of each segment, in few requests. They are empty where a block is missing or short.
    pub(crate) async fn stored(self, segments: &[&Segment]) -> Result<Vec<Bytes>> {
        let mut order: Vec<_> = segments.iter().enumerate().filter(|(_, it)| !it.block.is_empty()).collect();
        order.sort_unstable_by_key(|(_, it)| (&it.block, it.position));
        let mut found = vec![Bytes::new(); segments.len()];
        for near in order.chunk_by(|(_, a), (_, b)| {
            a.block == b.block && b.position <= a.position + a.length + MAX_SKIPPED_BYTES
        }) {
            let (first, last) = (near[0].1, near[near.len() - 1].1);
            let length = (last.position + last.length - first.position) as usize;
            let Some(bytes) =
                self.store.blocks().read_intact(&first.block, first.position.into(), length).await?
            else {
                continue;
            };
            let bytes = Bytes::from(bytes);
            for (index, segment) in near {
                let start = (segment.position - first.position) as usize;
                found[*index] = bytes.slice(start..start + segment.length as usize);
            }
        }
        Ok(found)
    }

    /// The data in a range of a stream, in the parts into which gaps cut it. A gap at either end gives an empty part there.
    pub(crate) async fn text(self, stream: i64, mut range: Range<u64>) -> Result<Vec<Vec<u8>>> {
        let (mut parts, mut part) = (Vec::new(), Vec::new());
        while !range.is_empty()
            && let Some((_, entries)) = self.page(stream, range.start).await?.filter(|(_, it)| !it.is_empty())
        {
            for entry in entries {
                let (start, end) = (range.start, entry.end().min(range.end));
                if start >= end {
                    break;
                }
                let within = (start - entry.offset) as usize..(end - entry.offset) as usize;
                range.start = end;
                match if entry.compressed { offload(move || entry.unpack()).await? } else { entry.unpack() } {
                    Some(bytes) => part.extend_from_slice(&bytes[within]),
                    None => parts.push(std::mem::take(&mut part)),
                }
            }
        }
        parts.push(part);
        Ok(parts)
    }

    /// The unfinished line before a segment, as far as a passage holds it.
    pub(crate) async fn head(self, segment: &Segment) -> Result<Bytes> {
        let range = head_start(segment.line_start, segment.start_offset)..segment.start_offset;
        Ok(self.text(segment.stream, range).await?.pop().unwrap_or_default().into())
    }
}
