//! What a page of a search has found so far.

use std::collections::BTreeMap;
use std::sync::Arc;

use sidelight_proto::time::from_ms;
use sidelight_proto::v1::{Match, SearchOutputResponse, Source, SourceCount, StepCount};

use super::matching::{self, Line, Position};
use super::pattern::Pattern;
use crate::codec::output_passage::Passage;
use crate::model::{HashMap, Span, paging, round_down};

/// A page ends early once it has counted this many sources or steps, and gives no more sources.
const MAX_COUNTS: usize = 5000;

pub(super) struct Findings {
    pattern: Pattern,
    span: Span,
    /// Only lines before this count.
    pub(super) before: Position,
    /// The matches to keep, or else the length of the steps to count in.
    size: usize,
    step_ms: Option<i64>,
    pub(super) newest: BTreeMap<Position, Found>,
    /// By stream: its source, its matches, and the times of the first and the last.
    counts: HashMap<i64, (Arc<Source>, u64, [i64; 2])>,
    steps: BTreeMap<i64, u64>,
    bytes_read: u64,
}

pub(super) struct Found {
    pub(super) stream: i64,
    /// The offset after its line.
    pub(super) end: u64,
    pub(super) source: Arc<Source>,
    pub(super) line: Match,
}

impl Findings {
    pub(super) fn new(
        pattern: Pattern,
        span: Span,
        before: Position,
        size: usize,
        step_ms: Option<i64>,
    ) -> Self {
        let (newest, counts, steps) = Default::default();
        Self { pattern, span, before, size, step_ms, newest, counts, steps, bytes_read: 0 }
    }

    pub(super) fn search(&mut self, stream: i64, source: &Arc<Source>, passage: &Passage, is_last: bool) {
        let Self { pattern, span, before, size, step_ms, newest, counts, steps, bytes_read } = self;
        *bytes_read += passage.entries.iter().map(|entry| entry.bytes.len() as u64).sum::<u64>();
        matching::each_line(passage, pattern, is_last, |line| {
            let Line { position, time_ms, end, .. } = line;
            if position >= *before || !span.contains(&time_ms) {
                return;
            }
            if let Some(step_ms) = *step_ms {
                let (_, count, [first_ms, last_ms]) =
                    counts.entry(stream).or_insert_with(|| (source.clone(), 0, [time_ms; 2]));
                (*count, *first_ms, *last_ms) = (*count + 1, time_ms.min(*first_ms), time_ms.max(*last_ms));
                *steps.entry(round_down(time_ms, step_ms)).or_default() += 1;
            } else if newest.len() < *size || newest.keys().next() < Some(&position) {
                newest.insert(
                    position,
                    Found { stream, end, source: source.clone(), line: line.to_match(pattern) },
                );
                if newest.len() > *size {
                    newest.pop_first();
                }
            }
        });
    }

    /// The oldest match of a page that is full.
    pub(super) fn full_from(&self) -> Option<Position> {
        self.newest.keys().next().copied().filter(|_| self.newest.len() == self.size)
    }

    pub(super) fn has_many_counts(&self) -> bool {
        self.counts.len().max(self.steps.len()) >= MAX_COUNTS
    }

    /// All of the answer but its matches.
    pub(super) fn counted(&self) -> SearchOutputResponse {
        let mut counts: Vec<_> = self.counts.iter().collect();
        counts.sort_unstable_by_key(|(stream, (_, count, _))| (std::cmp::Reverse(*count), **stream));
        let counts = counts.into_iter().map(|(_, (source, count, [first_ms, last_ms]))| SourceCount {
            source: Some(Source::clone(source)),
            count: *count as f64,
            first_time: Some(from_ms(*first_ms)),
            last_time: Some(from_ms(*last_ms)),
        });
        let mut counts: Vec<_> = counts.collect();
        let left_out = counts.split_off(paging::fitting(&counts, usize::MAX));
        let step = |(start_ms, count): (&i64, &u64)| StepCount {
            time: Some(from_ms(*start_ms)),
            count: *count as f64,
        };
        SearchOutputResponse {
            counts,
            count_left_out: left_out.iter().fold(0.0, |sum, it| sum + it.count),
            counts_by_time: self.steps.iter().map(step).collect(),
            bytes_read: self.bytes_read as f64,
            ..SearchOutputResponse::default()
        }
    }
}
