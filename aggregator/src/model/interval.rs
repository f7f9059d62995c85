//! The stored unit of usage: what one run used between two moments.

use std::ops::Range;

/// A week. It bounds the work that a clock which jumps by years can cause.
const MAX_LENGTH_MS: i64 = 7 * 86_400_000;

/// Intervals by run key.
pub(crate) type ByRun = super::hash::HashMap<u64, Vec<Interval>>;

/// A run's intervals follow one another without overlap, so they can be added up in any order and
/// whenever they arrive. A run's first reading is an interval of no length.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Interval {
    pub(crate) run_key: u64,
    /// On the agent's clock.
    pub(crate) end_ms: i64,
    pub(crate) length_ms: i64,
    /// Too long for the reading at its end to stand for all of it. Its CPU time is still true.
    pub(crate) bridged: bool,
    /// Spent within the interval.
    pub(crate) cpu_nanos: Option<u64>,
    /// The run's counter when it was first read, which belongs to no interval.
    pub(crate) cpu_baseline_nanos: Option<u64>,
    /// At the end of the interval.
    pub(crate) rss_bytes: Option<u64>,
    pub(crate) allocated_cpus: Option<f64>,
    pub(crate) allocated_memory_bytes: Option<f64>,
    /// CPU quota periods since the reading before.
    pub(crate) cpu_periods: u64,
    pub(crate) cpu_throttled_periods: u64,
}

impl Interval {
    pub(crate) const COLUMNS: usize = 9;

    pub(crate) fn start_ms(&self) -> i64 {
        self.end_ms - self.length_ms
    }

    pub(crate) fn span(&self) -> Range<i64> {
        self.start_ms()..self.end_ms
    }

    /// The interval as history takes it: no longer than [`MAX_LENGTH_MS`], with all its CPU time.
    pub(crate) fn clamp_length(self) -> Self {
        Self { length_ms: self.length_ms.min(MAX_LENGTH_MS).min(self.end_ms), ..self }
    }

    pub(crate) fn has_readings(&self) -> bool {
        self.cpu_nanos.or(self.rss_bytes).is_some()
    }

    /// As whole numbers that change little from one interval of a run to the next, those that
    /// change most often first. The run's interval before ended at `end_before_ms`.
    pub(crate) fn to_columns(self, end_before_ms: i64) -> [u64; Self::COLUMNS] {
        let flags = [
            self.bridged,
            self.cpu_nanos.is_some(),
            self.cpu_baseline_nanos.is_some(),
            self.rss_bytes.is_some(),
            self.allocated_cpus.is_some(),
            self.allocated_memory_bytes.is_some(),
        ];
        // A round number's low bytes are zeros.
        let bits = |amount: Option<f64>| amount.map_or(0, |amount| amount.to_bits().swap_bytes());
        [
            self.cpu_nanos.or(self.cpu_baseline_nanos).unwrap_or(0),
            self.rss_bytes.unwrap_or(0),
            self.length_ms as u64,
            self.cpu_periods,
            self.cpu_throttled_periods,
            self.start_ms().wrapping_sub(end_before_ms) as u64,
            flags.into_iter().rev().fold(0, |bits, flag| bits << 1 | u64::from(flag)),
            bits(self.allocated_cpus),
            bits(self.allocated_memory_bytes),
        ]
    }

    pub(crate) fn from_columns(
        run_key: u64,
        end_before_ms: i64,
        columns: [u64; Self::COLUMNS],
    ) -> Option<Self> {
        let [cpu, rss, length_ms, cpu_periods, cpu_throttled_periods, gap_ms, flags, cpus, memory] = columns;
        let flag = |bit: u32| flags >> bit & 1 == 1;
        let interval = Self {
            run_key,
            end_ms: end_before_ms.wrapping_add_unsigned(gap_ms.wrapping_add(length_ms)),
            length_ms: length_ms as i64,
            bridged: flag(0),
            cpu_nanos: flag(1).then_some(cpu),
            cpu_baseline_nanos: flag(2).then_some(cpu),
            rss_bytes: flag(3).then_some(rss),
            allocated_cpus: flag(4).then_some(f64::from_bits(cpus.swap_bytes())),
            allocated_memory_bytes: flag(5).then_some(f64::from_bits(memory.swap_bytes())),
            cpu_periods,
            cpu_throttled_periods,
        };
        (is_time(interval.end_ms) && interval.length_ms >= 0 && is_time(interval.length_ms))
            .then_some(interval)
    }
}

/// Whether a stored time or length is small enough to work with. Any that was ever written is.
pub(crate) fn is_time(ms: i64) -> bool {
    ms.unsigned_abs() < 1 << 56
}
