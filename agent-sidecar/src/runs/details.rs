//! Reads what samples leave out, every ten seconds: what memory is made of, waiting, and the host's load.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use sidelight_proto::ingest::v1::{DetailSample, Sample};

use super::memory_peak::MemoryPeak;
use crate::kernel::{
    Cgroup, FdCache, HUGE_PAGE_BYTES, HostCounters, MemoryUse, Pressure, Probe, Proc, Reader,
};

/// Details are read in the first round of each such slot of the clock, so that each of history's slots has one.
const SLOT_MS: i64 = 10_000;
/// In its first slot's time, a run is read this often, so that a short one has details too.
const EARLY_MS: i64 = 2_000;
/// Without pressure figures: the threads whose delays are read in one round, and those that are looked at for being
/// blocked. Runs take turns when there are more.
const DELAYS_PER_ROUND: usize = 2_000;
const LOOKS_PER_ROUND: usize = 100;
/// Adding up processes' pages is followed by a pause this many times as long as it took.
const IDLE_FACTOR: u32 = 500;

/// What all runs share in one round of samples.
#[derive(Default)]
pub(super) struct Round {
    now_ms: i64,
    host: HostCounters,
    /// Its count of huge pages at the cut before the last.
    earlier_huge_faults: u64,
    /// The host's last cut.
    last: Option<(Cut, HostCounters, Pressure)>,
    delays_left: usize,
    looks_left: usize,
    /// They are sent with the next batch.
    pub(super) samples: Vec<DetailSample>,
}

#[derive(Clone, Copy)]
struct Cut {
    at: Instant,
    at_ms: i64,
}

impl Round {
    pub(super) fn begin(&mut self, proc: &Proc, reader: &mut Reader, now_ms: i64) {
        (self.now_ms, self.host) = (now_ms, proc.host_counters(reader));
        (self.delays_left, self.looks_left) = (DELAYS_PER_ROUND, LOOKS_PER_ROUND);
        if self.last.is_some_and(|(cut, ..)| !self.is_past(cut)) {
            return;
        }
        let (now, pressure) = (self.host, proc.host_pressure(reader));
        let before = self.last.replace((self.cut(), now, pressure));
        self.earlier_huge_faults = before.map_or(now, |(_, before, _)| before).huge_faults;
        if let Some((cut, before, pressure_before)) = before {
            let [unreclaimable_bytes, swap_bytes] = proc.host_memory(reader);
            self.samples.push(DetailSample {
                unreclaimable_bytes,
                swap_bytes,
                busy_cpu_ms: rise(before.busy_cpu_ms, now.busy_cpu_ms),
                all_cpu_ms: rise(before.all_cpu_ms, now.all_cpu_ms),
                ..waits(cut, pressure_before, pressure)
            });
        }
    }

    fn cut(&self) -> Cut {
        Cut { at: Instant::now(), at_ms: self.now_ms }
    }

    fn is_past(&self, cut: Cut) -> bool {
        self.now_ms / SLOT_MS != cut.at_ms / SLOT_MS
    }
}

/// One run's counters at its last cut.
#[derive(Clone, Copy)]
struct Counters {
    cut: Cut,
    sample: Sample,
    pressure: Pressure,
    refaults: Option<u64>,
    limit_hits: Option<u64>,
}

#[derive(Default)]
pub(super) struct RunDetails {
    pub(super) peak: MemoryPeak,
    first_ms: i64,
    last: Option<Counters>,
    /// By thread, and when they were read.
    delays: Option<(Instant, HashMap<i32, u64>)>,
    /// Since the last cut: the looks at its threads, and those that found one blocked.
    looks: (u64, u64),
    /// Its processes' memory, and until when that must do.
    of_processes: Option<(Option<MemoryUse>, Instant)>,
}

/// Where one run is read from.
pub(super) struct Source<'a> {
    pub(super) probe: &'a Probe,
    pub(super) proc: &'a Proc,
    pub(super) reader: &'a mut Reader,
    pub(super) fd_cache: &'a mut FdCache,
}

impl RunDetails {
    /// For a run that has only just begun.
    pub(super) fn begin(&mut self, probe: &Probe, round: &Round) {
        let counts_for_host = matches!(probe.cgroup, Some(Cgroup::V1 { .. }));
        self.peak.begin(if counts_for_host {
            round.earlier_huge_faults.saturating_mul(HUGE_PAGE_BYTES)
        } else {
            0
        });
    }

    /// To be called in each round, with the run's sample.
    pub(super) fn read(
        &mut self,
        sample: &Sample,
        mut source: Source,
        round: &mut Round,
    ) -> Option<DetailSample> {
        let cgroup = source.probe.cgroup.as_ref();
        let is_early = |cut: Cut| cut.at_ms - self.first_ms < SLOT_MS && round.now_ms - cut.at_ms >= EARLY_MS;
        let is_due = self.last.is_none_or(|last| round.is_past(last.cut) || is_early(last.cut));
        let memory = self.read_memory(is_due, &mut source, round);
        sample.rss_bytes.into_iter().for_each(|bytes| self.peak.note_sample(bytes, sample.total_bytes));
        if self.last.is_some_and(|last| last.pressure[2].is_none()) {
            self.look_for_blocked_threads(&mut source, round);
        }
        if !is_due {
            return None;
        }
        let now = Counters {
            cut: round.cut(),
            sample: *sample,
            pressure: cgroup.map(|cgroup| cgroup.pressure(source.reader)).unwrap_or_default(),
            refaults: memory.and_then(|memory| memory.refaults),
            limit_hits: cgroup.and_then(|cgroup| cgroup.limit_hits(source.reader)),
        };
        let delayed = if now.pressure[0].is_none() { self.delayed_share(&mut source, round) } else { None };
        let Some(before) = self.last.replace(now) else {
            self.first_ms = round.now_ms;
            return None;
        };
        let (waited, (looks, blocked)) =
            (waits(before.cut, before.pressure, now.pressure), std::mem::take(&mut self.looks));
        let of_sample = |counter: fn(&Sample) -> Option<u64>| rise(counter(&before.sample), counter(sample));
        let covered_ms = u64::from(waited.covered_ms);
        Some(DetailSample {
            unreclaimable_bytes: memory.map(|memory| memory.unreclaimable),
            working_set_bytes: memory.map(|memory| memory.working_set),
            swap_bytes: memory.and_then(|memory| memory.swap),
            cpu_wait_ms: waited.cpu_wait_ms.or(delayed.map(|share| (share * covered_ms as f64) as u64)),
            io_wait_ms: waited.io_wait_ms.or((covered_ms * blocked).checked_div(looks)),
            refaults: rise(before.refaults, now.refaults),
            memory_limit_hits: rise(before.limit_hits, now.limit_hits),
            io_read_bytes: of_sample(|it| it.io_read_bytes),
            io_write_bytes: of_sample(|it| it.io_write_bytes),
            network_rx_bytes: of_sample(|it| it.network_rx_bytes),
            network_tx_bytes: of_sample(|it| it.network_tx_bytes),
            ..waited
        })
    }

    /// It is read when details are due, and whenever the kernel's high-water mark has risen.
    fn read_memory(&mut self, is_due: bool, source: &mut Source, round: &Round) -> Option<MemoryUse> {
        let (memory, mark) = match source.probe.cgroup.as_ref().filter(|cgroup| cgroup.has_memory()) {
            Some(cgroup) => {
                let mark = cgroup.memory_peak(source.reader, source.fd_cache);
                (is_due || self.peak.has_risen(mark)).then_some(())?;
                (cgroup.memory_use(source.reader, round.host.huge_faults)?, mark)
            }
            None => {
                let (process, began) = (source.probe.process.as_ref().filter(|_| is_due)?, Instant::now());
                if self.of_processes.is_none_or(|(_, until)| until <= began) {
                    let memory = source.proc.memory_use(process, source.reader);
                    self.of_processes = Some((memory, began + IDLE_FACTOR * began.elapsed()));
                }
                (self.of_processes?.0?, None)
            }
        };
        self.peak.note(memory, mark);
        Some(memory)
    }

    /// The share of the time since the last reading that its threads spent in run queues, at most 1.
    fn delayed_share(&mut self, source: &mut Source, round: &mut Round) -> Option<f64> {
        let threads = source.probe.cgroup.as_ref().filter(|_| round.delays_left > 0)?.threads(source.reader);
        round.delays_left = round.delays_left.saturating_sub(threads.len());
        let delays =
            Some(source.proc.run_queue_delays(&threads, source.reader)).filter(|it| !it.is_empty())?;
        let share = self.delays.take().map(|(at, before)| {
            let rises = delays
                .iter()
                .map(|(id, now)| now.saturating_sub(before.get(id).copied().unwrap_or(0)) as f64);
            (rises.sum::<f64>() / at.elapsed().as_nanos() as f64).min(1.0)
        });
        self.delays = Some((Instant::now(), delays));
        share
    }

    fn look_for_blocked_threads(&mut self, source: &mut Source, round: &mut Round) {
        let is_blocked = match (round.host.blocked_threads, &source.probe.cgroup) {
            (Some(0), Some(_)) => false,
            (Some(_), Some(cgroup)) if round.looks_left > 0 => {
                let threads = cgroup.threads(source.reader);
                round.looks_left = round.looks_left.saturating_sub(1 + threads.len());
                source.proc.is_any_blocked(&threads, source.reader)
            }
            _ => return,
        };
        self.looks = (self.looks.0 + 1, self.looks.1 + u64::from(is_blocked));
    }
}

/// A sample for the time since a cut, with only its pressure.
fn waits(cut: Cut, before: Pressure, now: Pressure) -> DetailSample {
    let covered = cut.at.elapsed().min(Duration::from_millis(u32::MAX.into()));
    let [cpu_wait_ms, memory_wait_ms, io_wait_ms] =
        std::array::from_fn(|index| rise(before[index], now[index]));
    DetailSample {
        covered_ms: covered.as_millis() as u32,
        cpu_wait_ms,
        memory_wait_ms,
        io_wait_ms,
        ..Default::default()
    }
}

/// A counter that has fallen has begun anew, so its rise is unknown.
fn rise(before: Option<u64>, now: Option<u64>) -> Option<u64> {
    now?.checked_sub(before?)
}
