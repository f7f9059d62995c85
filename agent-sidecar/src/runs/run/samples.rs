//! Checks a run's samples and queues them.

use sidelight_proto::ingest::v1::Sample;
use sidelight_proto::v1::SampleSource;

use super::Run;
use crate::runs::counter::{CpuCounter, Reading};

/// A cgroup's total is approximate, and is not read at the same moment as its parts. So a part is
/// rejected only when it is more than twice the total and this much.
const MEMORY_SLACK_BYTES: u64 = 64 << 20;

impl Run {
    /// Notes that the run had used nothing at this time.
    pub(crate) fn began_after(&mut self, time_ms: i64) {
        self.was_seen_live = true;
        if self.baseline_ms.is_none() && self.counter.total().is_none() {
            (self.baseline_ms, self.counter) = (Some(time_ms), CpuCounter::starting_at(time_ms));
        }
    }

    /// Notes that the run had still used nothing at this time, as when its image was being pulled.
    pub(crate) fn idled_until(&mut self, time_ms: i64) {
        if let Some(baseline) = self.baseline_ms.take_if(|baseline| *baseline < time_ms) {
            self.push_cpu_total(baseline, Some(0));
        }
        self.began_after(time_ms);
    }

    /// Queues a sample, less the figures that cannot be true. Its raw CPU counter, if it has one,
    /// is described by `reading`. Returns how much the run's CPU total rose.
    pub(crate) fn add_sample(
        &mut self,
        mut sample: Sample,
        reading: Reading,
        source: SampleSource,
        max_memory_bytes: u64,
    ) -> u64 {
        let before = self.counter.total();
        // A reading from before the supposed beginning shows that the run was there all along.
        if self.baseline_ms.take_if(|baseline| *baseline > reading.time_ms).is_some() {
            self.counter = CpuCounter::default();
        }
        let mut rejected = drop_impossible_memory(&mut sample, max_memory_bytes);
        sample.cpu_nanos = sample.cpu_nanos.and_then(|nanos| {
            let is_possible = self.counter.advance(Reading { nanos, ..reading }, self.record.started_at_ms);
            rejected += u32::from(!is_possible);
            self.counter.total().filter(|_| is_possible)
        });
        self.reject(rejected);
        if sample == Sample::default() {
            return 0;
        }
        if sample.cpu_nanos.is_some() {
            if let Some(baseline) = self.baseline_ms.take() {
                self.push_cpu_total(baseline.min(reading.time_ms - 1), Some(0));
            }
            self.changed |= self.record.source() != source;
            self.record.set_source(source);
        }
        self.existed_at(reading.time_ms);
        (self.last_sample_ms, self.last_rss_bytes) = (Some(reading.time_ms), sample.rss_bytes);
        self.samples.push((reading.time_ms, sample));
        self.counter.total().unwrap_or(0) - before.unwrap_or(0)
    }

    /// Queues a sample that has only a CPU total.
    pub(crate) fn push_cpu_total(&mut self, time_ms: i64, cpu_nanos: Option<u64>) {
        self.samples.push((time_ms, Sample { cpu_nanos, ..Sample::default() }));
    }

    /// Puts a higher peak of memory into the record: any with `is_due`, and otherwise one that is a tenth higher.
    pub(crate) fn publish_peak(&mut self, is_due: bool) {
        let (peak, record) = (&self.details.peak, &mut self.record);
        let known = record.peak_working_set_bytes;
        if peak.bytes > known.map(|bytes| if is_due { bytes } else { bytes.saturating_add(bytes / 10) }) {
            // An earlier sidecar may have seen the start that this one missed.
            record.peak_is_sampled = peak.is_sampled && (known.is_none() || record.peak_is_sampled);
            (record.peak_working_set_bytes, self.changed) = (peak.bytes, true);
        }
    }

    pub(crate) fn reject(&mut self, readings: u32) {
        if readings > 0 {
            self.record.rejected_readings = self.record.rejected_readings.saturating_add(readings);
            self.changed = true;
        }
    }
}

/// Returns how many figures it took out.
fn drop_impossible_memory(sample: &mut Sample, max_bytes: u64) -> u32 {
    let drop_above =
        |gauge: &mut Option<u64>, most| u32::from(gauge.take_if(|bytes| *bytes > most).is_some());
    let dropped = drop_above(&mut sample.total_bytes, max_bytes);
    let max_part =
        sample.total_bytes.map_or(max_bytes, |total| max_bytes.min(2 * total + MEMORY_SLACK_BYTES));
    dropped + drop_above(&mut sample.rss_bytes, max_part) + drop_above(&mut sample.cache_bytes, max_part)
}
