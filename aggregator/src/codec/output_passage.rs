//! Consecutive output of one stream as plain text, which is how it is compacted and searched.
//!
//! It is stored as the entries of a segment, with its data joined. Two further fields hold what is needed to cut the
//! data into its chunks again, and the start of its first line. A reader that knows neither still gets every byte.

use std::borrow::Cow;
use std::sync::LazyLock;

use bytes::Bytes;
use memchr::{memchr, memchr_iter, memrchr};
use regex::bytes::Regex;
use sidelight_proto::v1::GapReason;

use super::output_entry::{Entry, PAGE_BYTES};
use super::packing::Table;

/// A line up to this long is searched whole. A longer one is searched in parts, which overlap by the next figure.
pub(crate) const WHOLE_LINE_BYTES: u64 = 256 << 10;
const OVERLAP_BYTES: u64 = 16 << 10;
const MAX_CHUNKS: usize = 10_000;

/// The control sequences of terminals. None reaches over a newline.
pub(crate) static ESCAPES: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
        .expect("it is valid")
});

/// What a person sees of it.
pub(crate) fn visible(text: &[u8]) -> Cow<'_, [u8]> {
    if memchr(0x1b, text).is_some() { ESCAPES.replace_all(text, &b""[..]) } else { text.into() }
}

/// From where the unfinished line before `offset` belongs to the passage that begins there.
pub(crate) fn head_start(line_start: u64, offset: u64) -> u64 {
    if offset.saturating_sub(line_start) > WHOLE_LINE_BYTES { offset - OVERLAP_BYTES } else { line_start }
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Passage {
    /// Each stretch of data has the number and the time of its last chunk.
    #[prost(message, repeated, tag = "1")]
    pub(crate) entries: Vec<Entry>,
    /// For each chunk of data: its number, its time, and twice its lines if it ends with a newline, or else twice its
    /// bytes and one. Without this, the entries are the chunks as they came.
    #[prost(message, optional, tag = "2")]
    chunks: Option<Table>,
    /// What comes before the first entry, from [`head_start`] on.
    #[prost(bytes = "bytes", tag = "3")]
    pub(crate) head: Bytes,
}

impl Passage {
    pub(super) fn of_chunks(entries: Vec<Entry>) -> Self {
        Self { entries, ..Self::default() }
    }

    pub(crate) fn is_compact(&self) -> bool {
        self.chunks.is_some()
    }

    /// The entries as they were archived, unless the table does not fit the data.
    pub(crate) fn chunks(&self) -> Option<Vec<Entry>> {
        let Some(table) = &self.chunks else { return Some(self.entries.clone()) };
        let (mut rows, mut chunks) = (table.rows::<3>().ok()?.into_iter(), Vec::new());
        for entry in &self.entries {
            if !entry.is_data() {
                chunks.push(entry.clone());
            }
            let (mut rest, mut offset, mut line_start) =
                (entry.bytes.clone(), entry.offset, entry.line_start);
            while !rest.is_empty() {
                let [sequence, archived_ms, size] = rows.next()?;
                let before_last = (size as usize / 2).checked_sub(1)?;
                let last =
                    if size % 2 == 1 { before_last } else { memchr_iter(b'\n', &rest).nth(before_last)? };
                let bytes = (last < rest.len()).then(|| rest.split_to(last + 1))?;
                let (sequence, archived_ms) = (sequence as i64, archived_ms as i64);
                let chunk = Entry { sequence, archived_ms, line_start, ..Entry::plain(offset, bytes) };
                (offset, line_start) = (chunk.end(), line_start_after(&chunk));
                chunks.push(chunk);
            }
        }
        Some(chunks)
    }

    /// Each entry, with its text and the offset of that. A gap that comes first has the head as its text.
    pub(crate) fn texts(&self) -> impl Iterator<Item = (&Entry, Cow<'_, [u8]>, u64)> {
        self.entries.iter().enumerate().map(|(index, entry)| match index == 0 && !self.head.is_empty() {
            true => {
                let offset = entry.offset.saturating_sub(self.head.len() as u64);
                (entry, [&self.head[..], &entry.bytes].concat().into(), offset)
            }
            false => (entry, entry.bytes[..].into(), entry.offset),
        })
    }

    /// `chunks` are not compressed.
    fn join(head: Bytes, chunks: &[Entry]) -> Self {
        let row = |chunk: &Entry| {
            let size = match chunk.bytes.ends_with(b"\n") {
                true => 2 * memchr_iter(b'\n', &chunk.bytes).count() as u64,
                false => 2 * chunk.span + 1,
            };
            [chunk.sequence as u64, chunk.archived_ms as u64, size]
        };
        let rows: Vec<_> = chunks.iter().filter(|chunk| chunk.is_data()).map(row).collect();
        let as_one = |alike: &[Entry]| {
            let (first, last) = (&alike[0], &alike[alike.len() - 1]);
            let bytes = alike.iter().map(|chunk| &chunk.bytes[..]).collect::<Vec<_>>().concat().into();
            let (offset, line_start) = (first.offset, first.line_start);
            Entry { offset, line_start, span: last.end() - offset, bytes, ..last.clone() }
        };
        let entries = chunks.chunk_by(|a, b| a.is_data() && b.is_data()).map(as_one).collect();
        Self { entries, chunks: Some(Table::new(&rows)), head }
    }

    /// The head of the passage that follows.
    fn tail(&self) -> Bytes {
        let Some((last, text, offset)) = self.texts().last() else { return Bytes::new() };
        let start = head_start(line_start_after(last), last.end()).saturating_sub(offset) as usize;
        Bytes::copy_from_slice(text.get(start..).unwrap_or_default())
    }
}

/// Where the line that is unfinished after an entry began.
pub(crate) fn line_start_after(entry: &Entry) -> u64 {
    match memrchr(b'\n', &entry.bytes) {
        Some(at) => entry.offset + at as u64 + 1,
        None if entry.is_data() => entry.line_start,
        None => entry.end(),
    }
}

/// Joins consecutive chunks into passages of about a page. It unpacks them as it goes, and one that is damaged becomes a gap.
pub(crate) fn passages(
    mut head: Bytes,
    chunks: impl Iterator<Item = Entry>,
) -> impl Iterator<Item = Passage> {
    let mut chunks = chunks.map(|chunk| match chunk.is_data().then(|| chunk.unpack()) {
        Some(Some(bytes)) => Entry { bytes, compressed: false, ..chunk },
        Some(None) => {
            Entry { bytes: Bytes::new(), compressed: false, reason: GapReason::Damaged.into(), ..chunk }
        }
        None => chunk,
    });
    std::iter::from_fn(move || {
        let (mut taken, mut bytes) = (Vec::new(), 0);
        while bytes < PAGE_BYTES
            && taken.len() < MAX_CHUNKS
            && let Some(chunk) = chunks.next()
        {
            bytes += chunk.bytes.len();
            taken.push(chunk);
        }
        let passage = (!taken.is_empty()).then(|| Passage::join(head.clone(), &taken))?;
        head = passage.tail();
        Some(passage)
    })
}
