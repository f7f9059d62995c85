//! The figures that sidecars read every ten seconds, in a form that adds up over runs and over time.

use std::ops::AddAssign;

use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::DetailSample;
use sidelight_proto::v1;

/// The numbers are stored, as positions of columns.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Detail {
    Unreclaimable,
    WorkingSet,
    Swap,
    CpuWait,
    MemoryWait,
    IoWait,
    Refaults,
    LimitHits,
    IoRead,
    IoWrite,
    NetworkRx,
    NetworkTx,
    BusyCpu,
    AllCpu,
}

const COUNT: usize = Detail::AllCpu as usize + 1;
/// Those up to here are levels, and those after it amounts.
const LAST_LEVEL: usize = Detail::Swap as usize;
/// Levels and times are kept in these units, as finer ones would store only noise.
const LEVEL_UNIT_BYTES: u64 = 64 << 10;
const TICK_MS: u64 = 100;
/// A run that reads back so many pages in a second, about 1 MiB, misses what it had to give up.
const MANY_REFAULTS: f64 = 256.0;
const MUCH_MEMORY_WAIT_PERCENT: f64 = 10.0;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Details {
    /// For each figure, the time for which it is known, in ticks and added up over the containers.
    known: [u64; COUNT],
    /// An amount, or a level times its time.
    totals: [u64; COUNT],
}

/// What one run or host had around a moment, or in the minute or hour that begins then.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DetailRow {
    pub(crate) key: u64,
    pub(crate) time_ms: i64,
    pub(crate) details: Details,
}

/// What stands for a run's key in a host's rows. No container id has a slash.
pub(crate) fn host_key(agent_id: &str) -> u64 {
    run_key(&format!("host/{agent_id}"))
}

impl DetailRow {
    /// For a sample in a batch of this time. Its moment is the middle of what it covers.
    pub(crate) fn new(key: u64, sample: &DetailSample, batch_ms: i64) -> Self {
        let figures = [
            sample.unreclaimable_bytes,
            sample.working_set_bytes,
            sample.swap_bytes,
            sample.cpu_wait_ms,
            sample.memory_wait_ms,
            sample.io_wait_ms,
            sample.refaults,
            sample.memory_limit_hits,
            sample.io_read_bytes,
            sample.io_write_bytes,
            sample.network_rx_bytes,
            sample.network_tx_bytes,
            sample.busy_cpu_ms,
            sample.all_cpu_ms,
        ];
        let (ticks, mut details) =
            ((u64::from(sample.covered_ms) + TICK_MS / 2) / TICK_MS, Details::default());
        for (index, figure) in figures.into_iter().enumerate() {
            let Some(figure) = figure.filter(|_| ticks > 0) else { continue };
            details.known[index] = ticks;
            details.totals[index] = if index <= LAST_LEVEL {
                figure.div_ceil(LEVEL_UNIT_BYTES).saturating_mul(ticks)
            } else {
                figure
            };
        }
        let middle_ms = (batch_ms - i64::from(sample.covered_ms / 2)).max(0);
        Self { key, time_ms: super::time::round_down(middle_ms, 1000), details }
    }
}

impl Details {
    pub(crate) const COLUMNS: usize = 2 * COUNT;

    pub(crate) fn known_ms(&self, detail: Detail) -> u64 {
        self.known[detail as usize].saturating_mul(TICK_MS)
    }

    /// For one container: a level in bytes, or an amount in each second.
    pub(crate) fn mean(&self, detail: Detail) -> Option<f64> {
        self.mean_at(detail as usize)
    }

    fn mean_at(&self, index: usize) -> Option<f64> {
        let scale = if index <= LAST_LEVEL { LEVEL_UNIT_BYTES } else { 1000 / TICK_MS };
        (self.known[index] > 0).then(|| self.totals[index] as f64 * scale as f64 / self.known[index] as f64)
    }

    /// For all the containers together, which were there for `present_ms` in all of a time of `over_ms`.
    pub(crate) fn sum(&self, detail: Detail, present_ms: u64, over_ms: u64) -> Option<f64> {
        Some(self.mean(detail)? * self.known_ms(detail).min(present_ms) as f64 / over_ms.max(1) as f64)
    }

    pub(crate) fn wait_percent(&self, detail: Detail) -> Option<f64> {
        self.mean(detail).map(wait_percent)
    }

    /// Writing files also meets the limit, and reading them once also refaults. Only both together show a shortage.
    pub(crate) fn is_short_of_memory(&self) -> bool {
        let is_waiting = self.wait_percent(Detail::MemoryWait) >= Some(MUCH_MEMORY_WAIT_PERCENT);
        self.mean(Detail::Refaults) >= Some(MANY_REFAULTS)
            && (is_waiting || self.mean(Detail::LimitHits) > Some(0.0))
    }

    pub(crate) fn to_api(self, present_ms: u64, over_ms: u64) -> Option<v1::Details> {
        to_api(|detail| self.mean(detail), |detail| self.sum(detail, present_ms, over_ms))
    }

    /// For one container.
    pub(crate) fn means_to_api(self) -> Option<v1::Details> {
        to_api(|detail| self.mean(detail), |detail| self.mean(detail))
    }

    pub(crate) fn to_columns(self) -> [u64; Self::COLUMNS] {
        std::array::from_fn(|at| if at < COUNT { self.known[at] } else { self.totals[at - COUNT] })
    }

    pub(crate) fn from_columns(columns: [u64; Self::COLUMNS]) -> Self {
        Self {
            known: std::array::from_fn(|at| columns[at]),
            totals: std::array::from_fn(|at| columns[COUNT + at]),
        }
    }
}

impl AddAssign for Details {
    fn add_assign(&mut self, other: Self) {
        for (sum, more) in self.known.iter_mut().chain(&mut self.totals).zip(other.to_columns()) {
            *sum = sum.saturating_add(more);
        }
    }
}

/// The means of the newest details, in little space.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LatestDetails {
    means: [f32; COUNT],
    /// A bit for each that is known.
    known: u16,
}

impl From<&Details> for LatestDetails {
    fn from(details: &Details) -> Self {
        let known = details.known.iter().rev().fold(0, |bits, ticks| bits << 1 | u16::from(*ticks > 0));
        Self { means: std::array::from_fn(|index| details.mean_at(index).unwrap_or(0.0) as f32), known }
    }
}

impl LatestDetails {
    pub(crate) fn mean(&self, detail: Detail) -> Option<f64> {
        (self.known >> detail as usize & 1 == 1).then(|| self.means[detail as usize].into())
    }

    /// For a host's own details, when its measured containers use so many cores.
    pub(crate) fn to_host_load(self, used_cores: Option<f64>) -> Option<v1::HostLoad> {
        let [cores, busy_cores] =
            [Detail::AllCpu, Detail::BusyCpu].map(|detail| Some(self.mean(detail)? / 1e3));
        (self.known != 0).then(|| v1::HostLoad {
            cores: cores.map(f64::round),
            busy_cores,
            other_cores: busy_cores.zip(used_cores).map(|(busy, used)| (busy - used).max(0.0)),
            memory_used_bytes: self.mean(Detail::Unreclaimable),
            memory_swap_bytes: self.mean(Detail::Swap),
            cpu_wait_percent: self.mean(Detail::CpuWait).map(wait_percent),
            memory_wait_percent: self.mean(Detail::MemoryWait).map(wait_percent),
            io_wait_percent: self.mean(Detail::IoWait).map(wait_percent),
        })
    }
}

/// The newest details of many containers, as far as [`v1::Details`] shows them.
#[derive(Default)]
pub(crate) struct DetailSums {
    sums: [f64; Self::SHOWN],
    counts: [u32; Self::SHOWN],
}

impl DetailSums {
    const SHOWN: usize = Detail::LimitHits as usize + 1;

    pub(crate) fn add(&mut self, latest: &LatestDetails) {
        for index in 0..Self::SHOWN {
            self.sums[index] += f64::from(latest.means[index]);
            self.counts[index] += u32::from(latest.known >> index & 1);
        }
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        for index in 0..Self::SHOWN {
            self.sums[index] += other.sums[index];
            self.counts[index] += other.counts[index];
        }
    }

    pub(crate) fn to_api(&self) -> Option<v1::Details> {
        let sum = |detail: Detail| (self.counts[detail as usize] > 0).then_some(self.sums[detail as usize]);
        to_api(|detail| Some(sum(detail)? / f64::from(self.counts[detail as usize])), sum)
    }
}

fn to_api(mean: impl Fn(Detail) -> Option<f64>, sum: impl Fn(Detail) -> Option<f64>) -> Option<v1::Details> {
    let details = v1::Details {
        memory_unreclaimable_bytes: sum(Detail::Unreclaimable),
        memory_working_set_bytes: sum(Detail::WorkingSet),
        memory_swap_bytes: sum(Detail::Swap),
        cpu_wait_percent: mean(Detail::CpuWait).map(wait_percent),
        memory_wait_percent: mean(Detail::MemoryWait).map(wait_percent),
        io_wait_percent: mean(Detail::IoWait).map(wait_percent),
        refaults_per_second: sum(Detail::Refaults),
        memory_limit_hits_per_second: sum(Detail::LimitHits),
    };
    (details != v1::Details::default()).then_some(details)
}

fn wait_percent(ms_per_second: f64) -> f64 {
    (ms_per_second / 10.0).min(100.0)
}
