//! Spans, steps and tiers. Times are milliseconds since the Unix epoch.

use std::ops::Range;
use std::time::Duration;

/// The year 9999. Later times are refused, which keeps arithmetic on them from overflowing.
pub(crate) const MAX_TIME_MS: i64 = 253_402_300_799_999;

/// The longest window that memory answers. Longer ones come from history.
pub(crate) const MAX_WINDOW_MS: i64 = 60_000;

pub(crate) const DEFAULT_WINDOW_MS: i64 = 10_000;

pub(crate) const SECOND_MS: i64 = 1000;
/// Series are kept in slots of this length, and their peaks and percentiles are those of the slots.
pub(crate) const SLOT_MS: i64 = 10 * SECOND_MS;
pub(crate) const MINUTE_MS: i64 = 60 * SECOND_MS;
pub(crate) const HOUR_MS: i64 = 60 * MINUTE_MS;
pub(crate) const DAY_MS: i64 = 24 * HOUR_MS;

pub(crate) type Span = Range<i64>;

/// A resolution at which usage is kept. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tier {
    Samples = 0,
    Minutes = 1,
    Hours = 2,
}

impl Tier {
    /// The finest first.
    pub(crate) const ALL: [Self; 3] = [Self::Samples, Self::Minutes, Self::Hours];

    /// The tier can tell apart any two times that are multiples of this.
    pub(crate) fn grain_ms(self) -> i64 {
        [1, MINUTE_MS, HOUR_MS][self as usize]
    }

    pub(crate) fn coarser(self) -> Option<Self> {
        Self::ALL.get(self as usize + 1).copied()
    }

    /// Series expire by whole hours, so the tiers that have them begin on the hour.
    pub(crate) fn whole_floor(self, ms: i64) -> i64 {
        round_down(ms.max(0), if self == Self::Samples { 1 } else { HOUR_MS })
    }
}

/// A setting's length, held to one that arithmetic on times cannot overflow with.
pub(crate) fn length_ms(length: Duration) -> i64 {
    length.as_millis().min(MAX_TIME_MS as u128) as i64
}

pub(crate) fn round_down(ms: i64, step_ms: i64) -> i64 {
    ms - ms.rem_euclid(step_ms)
}

pub(crate) fn round_up(ms: i64, step_ms: i64) -> i64 {
    round_down(ms + step_ms - 1, step_ms)
}

/// The time that two spans have in common. It may be empty.
pub(crate) fn overlap(a: &Span, b: &Span) -> Span {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The shortest span that holds both.
pub(crate) fn hull(a: &Span, b: &Span) -> Span {
    a.start.min(b.start)..a.end.max(b.end)
}

/// The same time as spans that are in order and more than `gap_ms` apart.
pub(crate) fn union(spans: impl IntoIterator<Item = Span>, gap_ms: i64) -> Vec<Span> {
    let mut spans: Vec<_> = spans.into_iter().collect();
    spans.sort_unstable_by_key(|span| span.start);
    spans.dedup_by(|next, kept| {
        let joins = next.start <= kept.end + gap_ms;
        if joins {
            kept.end = kept.end.max(next.end);
        }
        joins
    });
    spans
}

/// Steps of equal length, counted from `start_ms`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Steps {
    pub(crate) start_ms: i64,
    pub(crate) step_ms: i64,
}

impl Steps {
    pub(crate) const fn of(step_ms: i64) -> Self {
        Self { start_ms: 0, step_ms }
    }

    pub(crate) fn index(self, ms: i64) -> usize {
        ((ms - self.start_ms) / self.step_ms) as usize
    }

    pub(crate) fn span(self, index: usize) -> Span {
        let start = self.start_ms + index as i64 * self.step_ms;
        start..start + self.step_ms
    }

    /// Cuts a span at the steps' edges, and gives each piece with the index of its step.
    pub(crate) fn cut(self, span: Span) -> impl Iterator<Item = (usize, Span)> {
        let indexes =
            if span.is_empty() { 0..0 } else { self.index(span.start)..self.index(span.end - 1) + 1 };
        indexes.map(move |index| (index, overlap(&span, &self.span(index))))
    }
}

/// A time for messages, in a form that queries accept.
pub(crate) fn show(ms: i64) -> String {
    sidelight_proto::time::from_ms(round_down(ms, SECOND_MS)).to_string()
}

/// A length of time for messages, in a form that queries accept.
pub(crate) fn show_length(ms: i64) -> String {
    let units = [(DAY_MS, "d"), (HOUR_MS, "h"), (MINUTE_MS, "m"), (SECOND_MS, "s")];
    let (unit_ms, unit) = units.into_iter().find(|(unit_ms, _)| ms % unit_ms == 0).unwrap_or((1, "ms"));
    format!("{}{unit}", ms / unit_ms)
}
