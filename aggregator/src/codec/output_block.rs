//! The format of a block of output.
//!
//! A block is `SLOB`, a version byte, and segments. A segment holds consecutive entries of one
//! stream: a codec byte, then a [`Passage`], as it is or as a zstd frame. The database has
//! each segment's offset and CRC-32, so damage costs only the segments that it touches.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;
use sidelight_proto::v1::GapReason;

use super::output_entry::{Entry, MAX_DATA_BYTES, PAGE_BYTES};
use super::output_passage::Passage;
use super::packing::DECOMPRESSOR;
use super::version::refuse_newer;
use crate::model::StoreError;

/// The folder of the blocks.
pub(crate) const BLOCK_KIND: &str = "output";
pub(crate) const HEADER: &[u8] = b"SLOB\x01";
const STORED: u8 = 0;
const ZSTD: u8 = 1;
const ZSTD_LEVEL: i32 = 1;
/// Compaction is in no hurry, and what it writes stays.
const COMPACT_ZSTD_LEVEL: i32 = 6;
/// A segment is closed once it passes a page, so it has at most one more entry, and a head.
const MAX_SEGMENT_BYTES: usize = 2 * PAGE_BYTES + 2 * MAX_DATA_BYTES as usize;

#[derive(Clone, Debug, Default)]
pub(crate) struct Segment {
    pub(crate) stream: i64,
    pub(crate) first_sequence: i64,
    pub(crate) last_sequence: i64,
    pub(crate) start_offset: u64,
    pub(crate) end_offset: u64,
    pub(crate) line_start: u64,
    /// Empty until the block has been written.
    pub(crate) block: String,
    pub(crate) position: u32,
    pub(crate) length: u32,
    pub(crate) checksum: u32,
}

/// Lays out entries, each given with its stream, in order of sequence.
pub(crate) fn encode(entries: Vec<(i64, Entry)>) -> (Vec<u8>, Vec<Segment>) {
    let (mut block, mut segments) = (HEADER.to_vec(), Vec::new());
    let mut open: BTreeMap<i64, (Vec<Entry>, usize)> = BTreeMap::new();
    for (stream, entry) in entries {
        let (entries, bytes) = open.entry(stream).or_default();
        *bytes += entry.encoded_len();
        entries.push(entry);
        if *bytes >= PAGE_BYTES {
            *bytes = 0;
            segments.extend(write_segment(&mut block, stream, &Passage::of_chunks(std::mem::take(entries))));
        }
    }
    for (stream, (entries, _)) in open {
        segments.extend(write_segment(&mut block, stream, &Passage::of_chunks(entries)));
    }
    (block, segments)
}

pub(crate) fn write_segment(block: &mut Vec<u8>, stream: i64, passage: &Passage) -> Option<Segment> {
    let entries = passage.chunks()?;
    let (first, last) = (entries.first()?, entries.last()?);
    let mut segment = Segment {
        stream,
        first_sequence: first.sequence,
        last_sequence: last.sequence,
        start_offset: first.offset,
        end_offset: last.end(),
        line_start: first.line_start,
        position: block.len() as u32,
        ..Segment::default()
    };
    let packed_bytes: usize =
        entries.iter().filter(|entry| entry.compressed).map(|entry| entry.bytes.len()).sum();
    let (message, level) =
        (passage.encode_to_vec(), if passage.is_compact() { COMPACT_ZSTD_LEVEL } else { ZSTD_LEVEL });
    // What the sidecar compressed is not worth a second pass.
    let frame = (packed_bytes < message.len() / 2).then(|| zstd::bulk::compress(&message, level).ok());
    let (codec, body) = match frame.flatten() {
        Some(frame) if frame.len() < message.len() => (ZSTD, frame),
        _ => (STORED, message),
    };
    block.push(codec);
    block.extend(body);
    let written = &block[segment.position as usize..];
    (segment.length, segment.checksum) = (written.len() as u32, crc32fast::hash(written));
    Some(segment)
}

impl Segment {
    /// Reads its entries from its bytes, unless they are damaged.
    pub(crate) fn decode(&self, bytes: &[u8]) -> Option<Vec<Entry>> {
        self.passage(bytes)?.chunks()
    }

    pub(crate) fn passage(&self, bytes: &[u8]) -> Option<Passage> {
        if crc32fast::hash(bytes) != self.checksum {
            return None;
        }
        let message = match bytes.split_first()? {
            (&STORED, message) => message.to_vec(),
            (&ZSTD, frame) => {
                let length =
                    zstd::zstd_safe::get_frame_content_size(frame).ok()??.min(MAX_SEGMENT_BYTES as u64);
                DECOMPRESSOR.with_borrow_mut(|zstd| zstd.decompress(frame, length as usize)).ok()?
            }
            _ => return None,
        };
        Passage::decode(Bytes::from(message)).ok()
    }

    /// A segment is read without its block's header, so its codec byte is its version.
    pub(crate) fn check_version(&self, bytes: &[u8]) -> Result<(), StoreError> {
        refuse_newer(bytes, ZSTD, || crc32fast::hash(bytes) == self.checksum)
    }

    /// What stands for its entries when they cannot be read.
    pub(crate) fn as_gap(&self, reason: GapReason) -> Entry {
        let gap = Entry::gap(self.start_offset, reason, Some(self.end_offset - self.start_offset));
        Entry { sequence: self.last_sequence, line_start: self.line_start, ..gap }
    }
}
