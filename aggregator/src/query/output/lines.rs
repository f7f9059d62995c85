//! Cuts output into lines. Where the cuts fall depends only on the stream, never on the reader.

use bytes::Bytes;
use regex::bytes::{Regex, RegexBuilder};
use sidelight_proto::v1::Data;

use crate::codec::Piece;
use crate::codec::output_passage::visible;
use crate::model::CallError;
use crate::store::offload;

/// A longer line is cut into pieces of this size, counted from its start.
pub(super) const MAX_LINE_BYTES: u64 = 128 << 10;
pub(super) const MAX_FILTER_BYTES: usize = 4096;
/// The memory of a compiled pattern. Each `\w` takes 50 KiB, as it stands for the letters of all scripts.
pub(super) const MAX_COMPILED_BYTES: usize = 8 << 20;
const MAX_CACHE_BYTES: usize = 1 << 20;
/// Lines that are cut before the first of them is sent.
const LINES_AT_ONCE: usize = 1000;
/// More than this is cut and matched away from the async threads.
const INLINE_BYTES: usize = 1024;

pub(super) async fn compile(filter: String) -> Result<Regex, CallError> {
    if filter.len() > MAX_FILTER_BYTES {
        return Err(CallError::invalid_argument(format!(
            "the filter is over {MAX_FILTER_BYTES} bytes long; shorten it"
        )));
    }
    let build = move || {
        RegexBuilder::new(&filter).size_limit(MAX_COMPILED_BYTES).dfa_size_limit(MAX_CACHE_BYTES).build()
    };
    offload(build).await?.map_err(|error| {
        CallError::invalid_argument(format!(
            "the filter is not a regular expression that can be used; mend it: {error}"
        ))
    })
}

/// Where the piece of a line that is unfinished at `offset` begins.
pub(super) fn piece_start(line_start: u64, offset: u64) -> u64 {
    offset - (offset - line_start) % MAX_LINE_BYTES
}

/// Makes one piece of each stretch of data, so that only gaps part them.
pub(crate) fn join(pieces: Vec<Piece>) -> Vec<Piece> {
    let mut joined = Vec::new();
    for piece in pieces {
        match (joined.last_mut(), piece) {
            (Some(Piece::Data(before)), Piece::Data(more)) => {
                let mut bytes = Vec::from(std::mem::take(&mut before.data));
                bytes.extend_from_slice(&more.data);
                before.data = bytes.into();
            }
            (_, piece) => joined.push(piece),
        }
    }
    joined
}

/// Bytes that begin at the start of a line or piece.
pub(super) struct LineSplitter {
    pub(crate) offset: u64,
    pub(crate) bytes: Bytes,
    /// A gap or the end follows, so the last line needs no newline.
    pub(super) is_closed: bool,
    pub(crate) filter: Option<Regex>,
}

impl LineSplitter {
    /// The next lines that pass the filter. There are none once only an unfinished one is left.
    pub(crate) async fn next(mut self) -> Result<(Self, Vec<Data>), CallError> {
        let is_small = self.bytes.len() <= INLINE_BYTES;
        let cut = move || {
            let lines = std::iter::from_fn(|| self.next_match()).take(LINES_AT_ONCE).collect();
            (self, lines)
        };
        if is_small { Ok(cut()) } else { Ok(offload(cut).await?) }
    }

    fn next_match(&mut self) -> Option<Data> {
        loop {
            let room = &self.bytes[..self.bytes.len().min(MAX_LINE_BYTES as usize)];
            let is_whole = room.len() == MAX_LINE_BYTES as usize || (self.is_closed && !room.is_empty());
            let length = memchr::memchr(b'\n', room).map(|at| at + 1).or(is_whole.then_some(room.len()))?;
            let line = Data { offset: self.offset, data: self.bytes.split_to(length) };
            self.offset += length as u64;
            let text = line.data.strip_suffix(b"\n").unwrap_or(&line.data);
            if self.filter.as_ref().is_none_or(|filter| {
                let text = text.strip_suffix(b"\r").unwrap_or(text);
                filter.is_match(text) || filter.is_match(&visible(text))
            }) {
                return Some(line);
            }
        }
    }
}
