//! The readings that only memory keeps: a run's newest sizes, and the rates of its other counters.

use std::num::NonZeroU64;

use sidelight_proto::ingest::v1::Sample;

/// Rates are taken over one to two times this long.
const RATE_SPAN_MS: i64 = 10_000;

#[derive(Clone, Copy)]
pub(crate) enum Size {
    Cache,
    Total,
    Disk,
    Rss,
}

#[derive(Clone, Copy)]
pub(crate) enum Counter {
    Periods,
    ThrottledPeriods,
    IoRead,
    IoWrite,
    NetworkRx,
    NetworkTx,
}

/// An `Option<u64>` in half the space.
#[derive(Clone, Copy, Debug, Default)]
struct Value(Option<NonZeroU64>);

impl Value {
    fn get(self) -> Option<u64> {
        self.0.map(|stored| stored.get() - 1)
    }

    /// Takes a value if there is one, and says whether it is the first.
    fn update(&mut self, new: Option<u64>) -> bool {
        new.is_some_and(|new| self.0.replace(NonZeroU64::MIN.saturating_add(new)).is_none())
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Counters {
    time_ms: i64,
    values: [Value; 6],
}

#[derive(Debug, Default)]
pub(crate) struct Readings {
    sizes: [Value; 4],
    newest: Counters,
    /// Two earlier readings, the older first, that rates are taken from.
    marks: [Counters; 2],
}

impl Readings {
    pub(crate) fn note(&mut self, sample: &Sample, time_ms: i64) {
        let sizes = [sample.cache_bytes, sample.total_bytes, sample.disk_bytes];
        for (known, new) in self.sizes.iter_mut().zip(sizes) {
            known.update(new);
        }
        let counters = [
            sample.cpu_periods,
            sample.cpu_throttled_periods,
            sample.io_read_bytes,
            sample.io_write_bytes,
            sample.network_rx_bytes,
            sample.network_tx_bytes,
        ];
        let mut is_new_counter = false;
        for (known, new) in self.newest.values.iter_mut().zip(counters) {
            is_new_counter |= known.update(new);
        }
        self.newest.time_ms = time_ms;
        if is_new_counter || time_ms < self.marks[1].time_ms {
            self.marks = [self.newest; 2];
        } else if time_ms - self.marks[1].time_ms >= RATE_SPAN_MS {
            self.marks = [self.marks[1], self.newest];
        }
    }

    /// A sample that would bring other readings up to these. Its offset is its whole time.
    pub(super) fn to_sample(&self, run_key: u64) -> Sample {
        Sample {
            run_key,
            time_offset_ms: self.time_ms(),
            cache_bytes: self.size(Size::Cache),
            total_bytes: self.size(Size::Total),
            disk_bytes: self.size(Size::Disk),
            cpu_periods: self.count(Counter::Periods),
            cpu_throttled_periods: self.count(Counter::ThrottledPeriods),
            io_read_bytes: self.count(Counter::IoRead),
            io_write_bytes: self.count(Counter::IoWrite),
            network_rx_bytes: self.count(Counter::NetworkRx),
            network_tx_bytes: self.count(Counter::NetworkTx),
            ..Sample::default()
        }
    }

    /// RSS is taken from intervals, because they outlive a restart and samples do not.
    pub(super) fn set_rss(&mut self, bytes: Option<u64>) {
        self.sizes[Size::Rss as usize] = Value::default();
        self.sizes[Size::Rss as usize].update(bytes);
    }

    /// Of the newest sample.
    pub(super) fn time_ms(&self) -> i64 {
        self.newest.time_ms
    }

    pub(crate) fn size(&self, size: Size) -> Option<u64> {
        self.sizes[size as usize].get()
    }

    pub(super) fn count(&self, counter: Counter) -> Option<u64> {
        self.newest.values[counter as usize].get()
    }

    /// How fast a counter has risen lately, in each second.
    pub(crate) fn rate(&self, counter: Counter) -> Option<f64> {
        let span_ms = self.newest.time_ms - self.marks[0].time_ms;
        let rise = self.count(counter)?.checked_sub(self.marks[0].values[counter as usize].get()?)?;
        (span_ms > 0).then(|| rise as f64 * 1e3 / span_ms as f64)
    }
}
