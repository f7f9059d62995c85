//! A chunk as it is stored: data or a gap, at an offset of its stream.

use bytes::Bytes;
use sidelight_proto::ingest::v1::chunk::Body;
use sidelight_proto::v1::{Data, Gap, GapReason};

use super::packing::DECOMPRESSOR;

/// The most data in one chunk, before compression.
pub(crate) const MAX_DATA_BYTES: u32 = 1 << 20;
/// A reader takes about this many stored bytes at a time, and holds no more while it is slow.
pub(crate) const PAGE_BYTES: usize = 256 << 10;
/// So few bytes are checked, unpacked or handed on in less time than it takes to wake a thread.
pub(crate) const SMALL_BYTES: usize = 8 << 10;
/// No stream reaches this far. It keeps offsets within SQL's integers.
const MAX_OFFSET: u64 = 1 << 62;

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Entry {
    #[prost(int64, tag = "1")]
    pub(crate) sequence: i64,
    #[prost(int64, tag = "2")]
    pub(crate) archived_ms: i64,
    #[prost(uint64, tag = "3")]
    pub(crate) offset: u64,
    /// The positions that it takes, at least one.
    #[prost(uint64, tag = "4")]
    pub(crate) span: u64,
    /// Where the line that is unfinished at `offset` began.
    #[prost(uint64, tag = "5")]
    pub(crate) line_start: u64,
    /// Empty for a gap.
    #[prost(bytes = "bytes", tag = "6")]
    pub(crate) bytes: Bytes,
    /// `bytes` is a zstd frame.
    #[prost(bool, tag = "7")]
    pub(crate) compressed: bool,
    #[prost(enumeration = "GapReason", tag = "8")]
    pub(crate) reason: i32,
    /// It is a gap of unknown length.
    #[prost(bool, tag = "9")]
    pub(crate) unmeasured: bool,
}

/// An entry as a reader gets it.
pub(crate) enum Piece {
    Data(Data),
    Gap(Gap),
}

impl Entry {
    pub(crate) fn plain(offset: u64, bytes: Bytes) -> Self {
        Self { offset, span: bytes.len() as u64, bytes, ..Self::default() }
    }

    pub(crate) fn gap(offset: u64, reason: GapReason, length: Option<u64>) -> Self {
        let (span, unmeasured) = (length.unwrap_or(1), length.is_none());
        Self { offset, span, reason: reason.into(), unmeasured, ..Self::default() }
    }

    /// A sidecar's data or gap, if its length is possible.
    pub(crate) fn from_body(offset: u64, body: Body) -> Option<Self> {
        let entry = match body {
            Body::Data(data) if data.length <= MAX_DATA_BYTES && !data.bytes.is_empty() => Self {
                span: data.length.into(),
                compressed: data.compressed,
                ..Self::plain(offset, data.bytes)
            },
            Body::Gap(gap) => Self { reason: gap.reason, ..Self::gap(offset, gap.reason(), gap.length) },
            _ => return None,
        };
        let fits = entry.span > 0 && offset.saturating_add(entry.span) < MAX_OFFSET;
        (fits && entry.bytes.len() <= 2 * MAX_DATA_BYTES as usize).then_some(entry)
    }

    pub(crate) fn end(&self) -> u64 {
        self.offset + self.span
    }

    pub(crate) fn is_data(&self) -> bool {
        !self.bytes.is_empty()
    }

    /// Its data, unless that is damaged. It blocks for a compressed entry.
    pub(crate) fn unpack(&self) -> Option<Bytes> {
        let bytes = match self.compressed {
            true => DECOMPRESSOR
                .with_borrow_mut(|zstd| zstd.decompress(&self.bytes, self.span as usize))
                .ok()?
                .into(),
            false => self.bytes.clone(),
        };
        (bytes.len() as u64 == self.span).then_some(bytes)
    }
}

impl Piece {
    pub(crate) fn end(&self) -> u64 {
        match self {
            Self::Data(data) => data.offset + data.data.len() as u64,
            Self::Gap(gap) => gap.offset + gap.length.unwrap_or(1),
        }
    }
}

/// Joins consecutive entries that are alike, so that a chatty task does not cost a message a line.
pub(crate) fn join(entries: Vec<Entry>) -> Vec<Entry> {
    let are_alike = |a: &Entry, b: &Entry| match (a.is_data(), b.is_data()) {
        (true, true) => [a, b].iter().all(|entry| !entry.compressed && entry.bytes.len() < PAGE_BYTES / 4),
        (false, false) => a.reason == b.reason && !a.unmeasured && !b.unmeasured,
        _ => false,
    };
    let as_one = |alike: &[Entry]| match alike {
        [only] => only.clone(),
        _ => Entry {
            span: alike.iter().map(|entry| entry.span).sum(),
            bytes: alike.iter().map(|entry| &entry.bytes[..]).collect::<Vec<_>>().concat().into(),
            ..alike[0].clone()
        },
    };
    entries.chunk_by(are_alike).map(as_one).collect()
}
