//! Finds the matching lines in passages. A line belongs to the chunk in which it ends, or to the gap that ends it.

use std::ops::Range;

use memchr::{memchr, memrchr};
use sidelight_proto::time::from_ms;
use sidelight_proto::v1::{Highlight, Match};

use super::pattern::Pattern;
use crate::codec::output_passage::{ESCAPES, Passage, WHOLE_LINE_BYTES, line_start_after, visible};

/// A longer line is cut to this around its first match.
const SHOWN_BYTES: usize = 4096;
const MAX_HIGHLIGHTS: usize = 100;

/// The number of a line's chunk and the line's offset. Matches are in falling order of these.
pub(super) type Position = (i64, u64);

/// A line that a pattern has picked.
pub(super) struct Line<'a> {
    pub(super) position: Position,
    pub(super) time_ms: i64,
    /// The offset after it.
    pub(super) end: u64,
    text: &'a [u8],
}

/// `is_last` says that nothing follows the passage, so that its last line needs no newline.
pub(super) fn each_line(passage: &Passage, pattern: &Pattern, is_last: bool, mut take: impl FnMut(Line)) {
    let mut chunks = None;
    for (index, (entry, raw, offset)) in passage.texts().enumerate() {
        let gap = if entry.is_data() { passage.entries.get(index + 1) } else { Some(entry) };
        let is_overlong = entry.end().saturating_sub(line_start_after(entry)) > WHOLE_LINE_BYTES;
        let length = if gap.is_some() || is_last || is_overlong {
            raw.len()
        } else {
            memrchr(b'\n', &raw).map_or(0, |at| at + 1)
        };
        let (raw, text) = (&raw[..length], visible(&raw[..length]));
        let mut lines = pattern.lines(&text);
        // The head of an overlong line has been searched with the passage before.
        if index == 0 && entry.offset.saturating_sub(entry.line_start) > WHOLE_LINE_BYTES {
            let searched = visible(&passage.head).len();
            lines.retain(|line| {
                line.start > 0 || pattern.places(&text[line.clone()]).any(|place| place.end > searched)
            });
        }
        if lines.is_empty() {
            continue;
        }
        let chunks =
            chunks.get_or_insert_with(|| passage.chunks().unwrap_or_else(|| passage.entries.clone()));
        let in_raw = raw_places(raw);
        for line in lines {
            let (Range { start, end }, is_unfinished) = (in_raw(&line), line.end == text.len());
            let end = offset + (end + 1).min(length) as u64;
            let own = &chunks[chunks.partition_point(|chunk| chunk.end() < end).min(chunks.len() - 1)];
            let chunk = gap.filter(|_| is_unfinished).unwrap_or(own);
            let position = (chunk.sequence, offset + start as u64);
            take(Line { position, time_ms: chunk.archived_ms, end, text: &text[line] });
        }
    }
}

/// Tells where a line of the visible text lies in the raw one, with the control sequences at its edges.
fn raw_places(raw: &[u8]) -> impl Fn(&Range<usize>) -> Range<usize> + use<> {
    // For each sequence: where it was in the visible text, and the bytes that are left out up to its end.
    let mut cuts = vec![(0, 0)];
    for found in memchr(0x1b, raw).into_iter().flat_map(|_| ESCAPES.find_iter(raw)) {
        let (_, before) = cuts[cuts.len() - 1];
        cuts.push((found.start() - before, before + found.len()));
    }
    move |line| {
        let left_out_before = |place: usize| cuts[cuts[1..].partition_point(|(at, _)| *at < place)].1;
        line.start + left_out_before(line.start)..line.end + left_out_before(line.end + 1)
    }
}

impl Line<'_> {
    /// All of it but its source and its context.
    pub(super) fn to_match(&self, pattern: &Pattern) -> Match {
        let is_cut = self.text.len() > SHOWN_BYTES;
        let first = if is_cut { pattern.places(self.text).next().map_or(0, |place| place.start) } else { 0 };
        let line = as_text(&self.text[first.saturating_sub(SHOWN_BYTES / 8)..]);
        let places =
            pattern.places(line.as_bytes()).filter(|it| line.get(it.clone()).is_some()).take(MAX_HIGHLIGHTS);
        let highlights = places.map(|it| Highlight { start: it.start as u32, end: it.end as u32 }).collect();
        Match {
            offset: self.position.1,
            time: Some(from_ms(self.time_ms)),
            line,
            is_cut,
            highlights,
            ..Match::default()
        }
    }
}

/// The start of a visible line, without its line ending.
pub(super) fn as_text(line: &[u8]) -> String {
    String::from_utf8_lossy(&line[..line.len().min(SHOWN_BYTES)]).trim_end_matches(['\n', '\r']).into()
}
