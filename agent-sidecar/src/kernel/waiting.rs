//! How long runs and the host wait for CPU, memory and disk.
//!
//! Cgroups v2 keeps pressure figures. On v1 the threads themselves must be asked, so one that starts and ends between
//! two looks is missed.

use std::collections::HashMap;
use std::path::Path;

use super::cgroup::{fields, number};
use super::memory::kibibytes;
use super::{Cgroup, Proc, Reader};

/// Of more threads, only the first are asked.
const MAX_THREADS: usize = 512;

/// For CPU, memory and I/O, the milliseconds so far in which some thread has waited.
pub(crate) type Pressure = [Option<u64>; 3];

fn pressure(reader: &mut Reader, directory: &Path, names: [&str; 3]) -> Pressure {
    names.map(|name| {
        let some = reader.text(directory, name)?.lines().find(|line| line.starts_with("some "))?;
        Some(number(Some(some.rsplit_once("total=")?.1))? / 1000)
    })
}

impl Cgroup {
    pub(crate) fn pressure(&self, reader: &mut Reader) -> Pressure {
        match self {
            Self::V1 { .. } => Pressure::default(),
            Self::V2 { directory, .. } => {
                pressure(reader, directory, ["cpu.pressure", "memory.pressure", "io.pressure"])
            }
        }
    }

    /// Those in it and not below it.
    pub(crate) fn threads(&self, reader: &mut Reader) -> Vec<i32> {
        let name = if matches!(self, Self::V1 { .. }) { "tasks" } else { "cgroup.threads" };
        let listed = self.main_directory().and_then(|directory| reader.text(directory, name));
        listed.unwrap_or_default().lines().filter_map(|id| id.parse().ok()).take(MAX_THREADS).collect()
    }
}

/// The host's counters so far.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct HostCounters {
    pub(crate) busy_cpu_ms: Option<u64>,
    pub(crate) all_cpu_ms: Option<u64>,
    /// Threads that wait for I/O now.
    pub(crate) blocked_threads: Option<u64>,
    pub(crate) huge_faults: u64,
}

impl Proc {
    /// The nanoseconds that each thread has spent ready to run and waiting for a CPU.
    pub(crate) fn run_queue_delays(&self, threads: &[i32], reader: &mut Reader) -> HashMap<i32, u64> {
        let mut delay = |id: i32| number(reader.text(&self.directory(id), "schedstat")?.split(' ').nth(1));
        threads.iter().filter_map(|id| Some((*id, delay(*id)?))).collect()
    }

    /// Whether any of the threads is in an uninterruptible sleep, as one that waits for a disk is.
    pub(crate) fn is_any_blocked(&self, threads: &[i32], reader: &mut Reader) -> bool {
        threads.iter().any(|id| {
            let stat = reader.bytes(&self.directory(id).join(format!("task/{id}/stat"))).unwrap_or_default();
            stat.rsplit(|byte| *byte == b')').next().is_some_and(|rest| rest.starts_with(b" D"))
        })
    }

    pub(crate) fn host_counters(&self, reader: &mut Reader) -> HostCounters {
        let [huge_faults] = fields(reader.text(&self.directory(""), "vmstat"), ["thp_fault_alloc"]);
        let stat = reader.text(&self.directory(""), "stat");
        // User, nice, system, idle, I/O wait, interrupts, soft interrupts and steal. Guests are within the first two.
        let line = stat.and_then(|stat| stat.strip_prefix("cpu ")?.lines().next()).unwrap_or_default();
        let ticks: Vec<u64> =
            line.split_whitespace().take(8).filter_map(|ticks| ticks.parse().ok()).collect();
        let tick_ms = 1000 / rustix::param::clock_ticks_per_second();
        let in_ms =
            |ticks: &[u64]| ticks.iter().copied().fold(0, u64::saturating_add).saturating_mul(tick_ms);
        let (all, idle) = ticks.get(3..5).map(|idle| (in_ms(&ticks), in_ms(idle))).unzip();
        HostCounters {
            busy_cpu_ms: all.zip(idle).map(|(all, idle)| all - idle),
            all_cpu_ms: all,
            blocked_threads: fields(stat, ["procs_blocked"])[0],
            huge_faults: huge_faults.unwrap_or(0),
        }
    }

    pub(crate) fn host_pressure(&self, reader: &mut Reader) -> Pressure {
        pressure(reader, &self.directory("pressure"), ["cpu", "memory", "io"])
    }

    /// The bytes of memory that are not available, and those of swap that are in use.
    pub(crate) fn host_memory(&self, reader: &mut Reader) -> [Option<u64>; 2] {
        let text = reader.text(&self.directory(""), "meminfo").unwrap_or_default();
        [("MemTotal", "MemAvailable"), ("SwapTotal", "SwapFree")]
            .map(|(all, free)| kibibytes(text, all)?.checked_sub(kibibytes(text, free)?))
    }
}
