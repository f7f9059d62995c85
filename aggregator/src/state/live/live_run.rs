//! One run in memory: turns its samples into intervals, and keeps its recent readings.

use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU64;
use std::sync::LazyLock;

use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{RunKind, Sample};

use super::CounterDelta;
use super::readings::{Counter, Readings};
use super::window::{CpuUse, CpuWindow};
use crate::model::{Interval, LatestDetails, MAX_WINDOW_MS, Run};

/// With a secret key, so that no framework can choose a name that makes it another.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// How often an agent's sidecar samples.
#[derive(Clone, Copy)]
pub(crate) struct SampleInterval {
    pub(crate) interval_ms: i64,
}

impl SampleInterval {
    /// A sample stands for at most this long. After that, data is stale.
    pub(crate) fn stale_after_ms(self) -> i64 {
        (3 * self.interval_ms).max(10_000)
    }
}

#[derive(Debug, Default)]
pub(crate) struct LiveRun {
    pub(crate) run: Run,
    /// When the sidecar last sent a sample of it, on our clock.
    pub(crate) heard_ms: Option<i64>,
    pub(crate) counter_delta: CounterDelta,
    pub(crate) readings: Readings,
    pub(crate) details: LatestDetails,
    /// A keyed hash of its framework's id, name and principal, and of its role.
    pub(crate) owner_hash: u64,
    /// The hash of its agent's id, which is an earlier one for a run that has outlived it.
    pub(crate) agent_key: u64,
    /// A keyed hash of its owner and its app, if it is a top-level run with a task of its own, as most are. Sums go by
    /// it, since reading the names costs more than adding up does.
    pub(crate) app_hash: Option<NonZeroU64>,
    cpu: CpuWindow,
    /// When the newest RSS was read.
    rss_ms: i64,
}

impl LiveRun {
    /// Boxed, as a table of them is up to half empty.
    pub(crate) fn new(run: Run) -> Box<Self> {
        let mut live = Box::new(Self { run, ..Self::default() });
        live.note_description();
        live
    }

    /// To be called when a sidecar's record has been merged.
    pub(super) fn note_description(&mut self) {
        let record = &mut self.run.record;
        self.owner_hash =
            HASHER.hash_one([&record.framework_id, &record.framework_name, &record.principal, &record.role]);
        self.agent_key = run_key(&record.agent_id);
        if record.tasks.len() == 1 {
            record.tasks.shrink_to_fit();
        }
        self.app_hash = match &self.run.record.tasks[..] {
            [task] if self.run.record.kind() == RunKind::Command && !self.run.is_nested() => {
                Some(self.hash_with_app(&task.app))
            }
            _ => None,
        };
    }

    pub(crate) fn hash_with_app(&self, app: &str) -> NonZeroU64 {
        NonZeroU64::MIN | HASHER.hash_one((self.owner_hash, app))
    }

    /// Takes a sample, and gives the interval that it closes.
    pub(super) fn sample(
        &mut self,
        sample: &Sample,
        time_ms: i64,
        sample_interval: SampleInterval,
    ) -> Option<Interval> {
        let lifetime = self.run.lifetime;
        let spent = sample.cpu_nanos.zip(lifetime.cpu_nanos).map(|(now, before)| now.saturating_sub(before));
        let is_first = lifetime.cpu_nanos.is_none() && lifetime.peak_rss_bytes.is_none();
        let (end_ms, length_ms) = match time_ms - lifetime.until_ms {
            _ if lifetime.until_ms == 0 => (time_ms, 0),
            // Its time so far has been written down as unmeasured.
            ..0 if is_first => (lifetime.until_ms, 0),
            0 if !is_first && spent.unwrap_or(0) == 0 && time_ms == self.readings.time_ms() => return None,
            // Two readings in one millisecond, or a little out of order.
            -999..=0 if !is_first => (lifetime.until_ms + 1, 1),
            // The clock has stepped back.
            ..0 => (time_ms, sample_interval.interval_ms),
            length_ms => (time_ms, length_ms),
        };
        let rise = |now: Option<u64>, counter| {
            now.zip(self.readings.count(counter)).map_or(0, |(now, before)| now.saturating_sub(before))
        };
        let interval = Interval {
            cpu_nanos: spent,
            cpu_baseline_nanos: sample.cpu_nanos.filter(|_| spent.is_none()),
            rss_bytes: sample.rss_bytes,
            cpu_periods: rise(sample.cpu_periods, Counter::Periods),
            cpu_throttled_periods: rise(sample.cpu_throttled_periods, Counter::ThrottledPeriods),
            ..self.interval(sample.run_key, end_ms, length_ms, sample_interval)
        };
        self.run.lifetime.add(&interval);
        self.add_to_window(&interval);
        self.readings.note(sample, end_ms);
        Some(interval)
    }

    /// Gives an interval of allocation alone, for time up to `end_ms` that no sample covers.
    pub(super) fn unmeasured_until(
        &mut self,
        end_ms: i64,
        first_seen_ms: i64,
        sample_interval: SampleInterval,
    ) -> Option<Interval> {
        let start_ms =
            if self.run.lifetime.until_ms == 0 { first_seen_ms } else { self.run.lifetime.until_ms };
        if self.run.is_nested() || start_ms <= 0 || end_ms <= start_ms {
            return None;
        }
        let interval = self.interval(self.run.key(), end_ms, end_ms - start_ms, sample_interval);
        self.run.lifetime.add(&interval);
        Some(interval)
    }

    /// Puts an interval in the window, and leaves the lifetime totals alone.
    pub(super) fn add_to_window(&mut self, interval: &Interval) {
        if let Some(baseline) = interval.cpu_baseline_nanos {
            self.cpu.begin(interval.end_ms, baseline == 0);
        } else if let Some(spent) = interval.cpu_nanos {
            self.cpu.add(interval.start_ms(), interval.end_ms, spent);
        }
        // A figure that later samples go on lacking is unknown again.
        let is_stale = |time_ms: i64| interval.end_ms - time_ms > MAX_WINDOW_MS;
        if self.cpu.newest_ms().is_some_and(is_stale) {
            self.cpu = CpuWindow::default();
        }
        if interval.rss_bytes.is_some() || is_stale(self.rss_ms) {
            self.readings.set_rss(interval.rss_bytes);
            self.rss_ms = interval.end_ms;
        }
    }

    fn interval(
        &self,
        run_key: u64,
        end_ms: i64,
        length_ms: i64,
        sample_interval: SampleInterval,
    ) -> Interval {
        let allocation = self.run.record.allocation.unwrap_or_default();
        Interval {
            run_key,
            end_ms,
            length_ms,
            bridged: length_ms > sample_interval.stale_after_ms(),
            allocated_cpus: allocation.cpus,
            allocated_memory_bytes: allocation.memory_bytes,
            ..Interval::default()
        }
    }

    /// The time of the newest CPU reading, on the agent's clock.
    pub(crate) fn newest_cpu_ms(&self) -> Option<i64> {
        self.cpu.newest_ms()
    }

    /// CPU use in the window. `until_ms` is the agent's newest sample.
    pub(crate) fn cpu_use(&self, window_ms: i64, until_ms: i64) -> Option<CpuUse> {
        if self.run.is_live() {
            self.cpu.of_live_run(window_ms)
        } else {
            self.cpu.of_ended_run(window_ms, until_ms)
        }
    }
}
