//! A run's figures over its life so far.

use super::details::{Detail, Details};
use super::interval::Interval;

pub(crate) const START_UP_MS: f64 = 60_000.0;

/// The sum of a run's intervals.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub(crate) struct LifetimeUsage {
    /// The end of the newest interval. 0 before the first.
    #[prost(int64, tag = "1")]
    pub(crate) until_ms: i64,
    /// The highest counter that was read.
    #[prost(uint64, optional, tag = "2")]
    pub(crate) cpu_nanos: Option<u64>,
    #[prost(uint64, optional, tag = "3")]
    pub(crate) peak_rss_bytes: Option<u64>,
    #[prost(message, required, tag = "4")]
    pub(crate) rss_bytes: Mean,
    #[prost(message, required, tag = "5")]
    pub(crate) allocated_cpus: Mean,
    #[prost(message, required, tag = "6")]
    pub(crate) allocated_memory_bytes: Mean,
    #[prost(uint64, tag = "7")]
    pub(crate) cpu_periods: u64,
    #[prost(uint64, tag = "8")]
    pub(crate) cpu_throttled_periods: u64,
    /// One more than the first counter that was read. It is 0 if that is unknown, as in the first release's records.
    #[prost(uint64, tag = "9")]
    pub(crate) cpu_baseline: u64,
    /// Absent while nothing is known that could show it.
    #[prost(uint64, optional, tag = "10")]
    pub(crate) short_of_memory_ms: Option<u64>,
    /// The CPU time of its first [`START_UP_MS`], if it was seen to begin.
    #[prost(uint32, tag = "11")]
    pub(crate) start_up_cpu_ms: u32,
}

impl LifetimeUsage {
    /// As `until_ms`, but 0 for a run that has never had a reading.
    pub(crate) fn sampled_until_ms(&self) -> i64 {
        if self.cpu_nanos.or(self.peak_rss_bytes).is_some() { self.until_ms } else { 0 }
    }

    /// The CPU time that its intervals have put into history, if that is known.
    pub(crate) fn cpu_nanos_in_history(&self) -> Option<u64> {
        self.cpu_nanos.map_or(Some(0), |nanos| Some(nanos.saturating_sub(self.cpu_baseline.checked_sub(1)?)))
    }

    pub(crate) fn add_details(&mut self, details: &Details) {
        if let known_ms @ 1.. = details.known_ms(Detail::Refaults) {
            let short_ms = if details.is_short_of_memory() { known_ms } else { 0 };
            self.short_of_memory_ms = Some(self.short_of_memory_ms.unwrap_or(0).saturating_add(short_ms));
        }
    }

    pub(crate) fn add(&mut self, interval: &Interval) {
        if let Some(nanos) = interval.cpu_baseline_nanos {
            self.cpu_baseline = nanos.saturating_add(1);
        }
        let left_ms = START_UP_MS - self.allocated_cpus.weight_ms;
        if left_ms > 0.0 && self.cpu_baseline == 1 && interval.allocated_cpus.is_some() {
            let share = (left_ms / interval.length_ms as f64).min(1.0);
            let spent_ms = share * interval.cpu_nanos.unwrap_or(0) as f64 / 1e6;
            self.start_up_cpu_ms = self.start_up_cpu_ms.saturating_add(spent_ms as u32);
        }
        self.until_ms = interval.end_ms;
        if let Some(nanos) = interval.cpu_nanos.or(interval.cpu_baseline_nanos) {
            self.cpu_nanos = Some(self.cpu_nanos.unwrap_or(0).saturating_add(nanos));
        }
        self.peak_rss_bytes = self.peak_rss_bytes.max(interval.rss_bytes);
        if !interval.bridged {
            self.rss_bytes.add(interval.rss_bytes.map(|bytes| bytes as f64), interval.length_ms);
        }
        self.allocated_cpus.add(interval.allocated_cpus, interval.length_ms);
        self.allocated_memory_bytes.add(interval.allocated_memory_bytes, interval.length_ms);
        self.cpu_periods = self.cpu_periods.saturating_add(interval.cpu_periods);
        self.cpu_throttled_periods =
            self.cpu_throttled_periods.saturating_add(interval.cpu_throttled_periods);
    }
}

/// A mean weighted by time.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub(crate) struct Mean {
    #[prost(double, tag = "1")]
    mean: f64,
    #[prost(double, tag = "2")]
    weight_ms: f64,
}

impl Mean {
    fn add(&mut self, value: Option<f64>, length_ms: i64) {
        if let Some(value) = value.filter(|_| length_ms > 0) {
            self.weight_ms += length_ms as f64;
            // In this form a value that never changes is its own mean, with no rounding.
            self.mean += (value - self.mean) * (length_ms as f64 / self.weight_ms);
        }
    }

    pub(crate) fn get(&self) -> Option<f64> {
        (self.weight_ms > 0.0).then_some(self.mean)
    }
}
