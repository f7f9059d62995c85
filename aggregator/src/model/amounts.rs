//! Usage in a form that adds up, over runs and over time.

use std::ops::AddAssign;

use super::interval::Interval;
use super::time::{Span, Steps, overlap};

/// CPU counters move in ticks, so a rate over less time than this is mostly noise.
const MIN_RATE_MS: i64 = 200;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Amounts {
    /// The time that containers were there for, added up over the containers.
    pub(crate) present_ms: u64,
    /// The part of it for which CPU use is known.
    pub(crate) cpu_ms: u64,
    /// The part of it for which RSS is known.
    pub(crate) rss_ms: u64,
    pub(crate) cpu_nanos: u64,
    pub(crate) cpu_periods: u64,
    pub(crate) cpu_throttled_periods: u64,
    pub(crate) rss_byte_seconds: f64,
    pub(crate) allocated_core_seconds: f64,
    pub(crate) allocated_byte_seconds: f64,
    /// The part of the allocation for which CPU use is known. It is not stored, nor is the next.
    pub(crate) measured_core_seconds: f64,
    /// The part of the allocation for which RSS is known.
    pub(crate) measured_byte_seconds: f64,
}

impl Amounts {
    pub(crate) const COLUMNS: usize = 9;

    /// An interval's share of a piece of its time.
    #[inline]
    fn of(interval: &Interval, piece: &Span) -> Self {
        let (whole, length_ms) = (interval.span(), (piece.end - piece.start) as u64);
        // Each edge is rounded by itself, so the shares add up to the count however it is cut.
        let share = |count: u64| {
            let until = |ms: i64| match count.checked_mul((ms - whole.start) as u64) {
                Some(product) => product / interval.length_ms as u64,
                None => (u128::from(count) * (ms - whole.start) as u128 / interval.length_ms as u128) as u64,
            };
            if *piece == whole || count == 0 { count } else { until(piece.end) - until(piece.start) }
        };
        let over_piece = |level: Option<f64>| level.unwrap_or(0.0) * length_ms as f64 / 1e3;
        let rss_bytes = interval.rss_bytes.filter(|_| !interval.bridged);
        Self {
            present_ms: length_ms,
            cpu_ms: interval.cpu_nanos.map_or(0, |_| length_ms),
            rss_ms: rss_bytes.map_or(0, |_| length_ms),
            cpu_nanos: interval.cpu_nanos.map_or(0, share),
            cpu_periods: share(interval.cpu_periods),
            cpu_throttled_periods: share(interval.cpu_throttled_periods),
            rss_byte_seconds: over_piece(rss_bytes.map(|bytes| bytes as f64)),
            allocated_core_seconds: over_piece(interval.allocated_cpus),
            allocated_byte_seconds: over_piece(interval.allocated_memory_bytes),
            measured_core_seconds: over_piece(interval.cpu_nanos.and(interval.allocated_cpus)),
            measured_byte_seconds: over_piece(rss_bytes.and(interval.allocated_memory_bytes)),
        }
    }

    /// The mean number of cores in use over some time, if any CPU use is known.
    pub(crate) fn cores(&self, over_ms: u64) -> Option<f64> {
        (self.cpu_ms > 0).then(|| self.cpu_nanos as f64 / 1e6 / over_ms as f64)
    }

    /// The mean RSS over some time, if any is known.
    pub(crate) fn rss_bytes(&self, over_ms: u64) -> Option<f64> {
        (self.rss_ms > 0).then(|| self.rss_byte_seconds * 1e3 / over_ms as f64)
    }

    pub(crate) fn throttled_percent(&self) -> Option<f64> {
        super::run_api::percent(Some(self.cpu_throttled_periods as f64), Some(self.cpu_periods as f64))
    }

    /// As whole numbers, which pack well: byte-seconds, and millionths of a core-second.
    pub(crate) fn to_columns(self) -> [u64; Self::COLUMNS] {
        [
            self.present_ms,
            self.present_ms.wrapping_sub(self.cpu_ms),
            self.present_ms.wrapping_sub(self.rss_ms),
            self.cpu_nanos,
            self.cpu_periods,
            self.cpu_throttled_periods,
            self.rss_byte_seconds.round() as u64,
            (self.allocated_core_seconds * 1e6).round() as u64,
            self.allocated_byte_seconds.round() as u64,
        ]
    }

    pub(crate) fn from_columns(columns: [u64; Self::COLUMNS]) -> Self {
        let [
            present_ms,
            no_cpu_ms,
            no_rss_ms,
            cpu_nanos,
            cpu_periods,
            cpu_throttled_periods,
            rss,
            cpus,
            memory,
        ] = columns;
        let (cpu_ms, rss_ms) = (present_ms.wrapping_sub(no_cpu_ms), present_ms.wrapping_sub(no_rss_ms));
        // This is exact for one run of one size, and an estimate for a sum of runs that differ in size.
        let share = |measured_ms: u64| measured_ms as f64 / present_ms.max(1) as f64;
        Self {
            present_ms,
            cpu_ms,
            rss_ms,
            cpu_nanos,
            cpu_periods,
            cpu_throttled_periods,
            rss_byte_seconds: rss as f64,
            allocated_core_seconds: cpus as f64 / 1e6,
            allocated_byte_seconds: memory as f64,
            measured_core_seconds: cpus as f64 / 1e6 * share(cpu_ms),
            measured_byte_seconds: memory as f64 * share(rss_ms),
        }
    }
}

impl AddAssign for Amounts {
    fn add_assign(&mut self, other: Self) {
        for (sum, more) in [
            (&mut self.present_ms, other.present_ms),
            (&mut self.cpu_ms, other.cpu_ms),
            (&mut self.rss_ms, other.rss_ms),
            (&mut self.cpu_nanos, other.cpu_nanos),
            (&mut self.cpu_periods, other.cpu_periods),
            (&mut self.cpu_throttled_periods, other.cpu_throttled_periods),
        ] {
            *sum = sum.saturating_add(more);
        }
        self.rss_byte_seconds += other.rss_byte_seconds;
        self.allocated_core_seconds += other.allocated_core_seconds;
        self.allocated_byte_seconds += other.allocated_byte_seconds;
        self.measured_core_seconds += other.measured_core_seconds;
        self.measured_byte_seconds += other.measured_byte_seconds;
    }
}

/// What one run used in some time, with its highest readings.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct RunUse {
    pub(crate) amounts: Amounts,
    pub(crate) peak_cores: f64,
    pub(crate) peak_rss_bytes: u64,
}

impl RunUse {
    /// An interval's share of each step, as far as it lies `within` a span. A run's first reading
    /// lasts no time, but it may be a peak.
    pub(crate) fn split(
        interval: &Interval,
        steps: Steps,
        within: &Span,
    ) -> impl Iterator<Item = (usize, Span, Self)> {
        let (end_ms, rss_bytes) = (interval.end_ms, interval.rss_bytes.unwrap_or(0));
        let first_reading =
            (interval.length_ms == 0 && rss_bytes > 0 && within.contains(&end_ms)).then(|| {
                (steps.index(end_ms), end_ms..end_ms, Self { peak_rss_bytes: rss_bytes, ..Self::default() })
            });
        let pieces = steps.cut(overlap(&interval.span(), within));
        pieces.map(|(index, piece)| (index, piece.clone(), Self::of(interval, &piece))).chain(first_reading)
    }

    #[inline]
    fn of(interval: &Interval, piece: &Span) -> Self {
        let amounts = Amounts::of(interval, piece);
        let rate = interval.cpu_nanos.filter(|_| interval.length_ms >= MIN_RATE_MS);
        let rss_bytes = interval.rss_bytes.filter(|_| amounts.rss_ms > 0 || piece.end == interval.end_ms);
        Self {
            amounts,
            peak_cores: rate.map_or(0.0, |nanos| nanos as f64 / 1e6 / interval.length_ms as f64),
            peak_rss_bytes: rss_bytes.unwrap_or(0),
        }
    }
}

/// Adds up a run's intervals by step, for as long as they stay in one.
pub(crate) struct StepSums {
    steps: Steps,
    /// The step that is being added to.
    span: Span,
    sum: RunUse,
}

impl StepSums {
    pub(crate) fn new(step_ms: i64) -> Self {
        Self { steps: Steps::of(step_ms), span: 0..0, sum: RunUse::default() }
    }

    /// Gives `take` the start and the sum of each step that the interval leaves behind.
    pub(crate) fn add(&mut self, interval: &Interval, within: &Span, mut take: impl FnMut(i64, RunUse)) {
        let (whole, step) = (interval.span(), overlap(&self.span, within));
        if !whole.is_empty() && step.start <= whole.start && whole.end <= step.end {
            self.sum += RunUse::of(interval, &whole);
            return;
        }
        for (index, _, used) in RunUse::split(interval, self.steps, within) {
            if self.steps.span(index) != self.span {
                self.flush(&mut take);
                self.span = self.steps.span(index);
            }
            self.sum += used;
        }
    }

    /// Gives `take` the step that is being added to, if anything has been.
    pub(crate) fn flush(&mut self, mut take: impl FnMut(i64, RunUse)) {
        if self.sum != RunUse::default() {
            take(self.span.start, std::mem::take(&mut self.sum));
        }
    }
}

impl AddAssign for RunUse {
    fn add_assign(&mut self, other: Self) {
        self.amounts += other.amounts;
        self.peak_cores = self.peak_cores.max(other.peak_cores);
        self.peak_rss_bytes = self.peak_rss_bytes.max(other.peak_rss_bytes);
    }
}
