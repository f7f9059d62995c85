//! Finds and reads cgroups, version 1 and 2.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use sidelight_proto::ingest::v1::Sample;
use sidelight_proto::v1::SampleSource;

use super::{FdCache, Reader};
use crate::limits::Limit;

/// The most cgroups that are looked at below one. A task can make its own.
pub(super) const MAX_DESCENDANTS: usize = 1024;

const MANY_DESCENDANTS: Limit = Limit {
    problem: "a run had too many cgroups to list its processes, so its CPU total may be a lower bound",
    remedy: "have the task remove the cgroups that it no longer uses",
};

/// Version 1 shows no memory limit as the largest multiple of a page, or on old kernels as 2^64 - 1.
const NO_MEMORY_LIMIT: u64 = 1 << 62;

/// The mounted hierarchies.
#[derive(Clone, Debug)]
pub(crate) struct Cgroups(Cgroup);

/// One cgroup. It can be removed at any moment, and then reads as unknown.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Cgroup {
    /// A directory in each hierarchy that has the cgroup.
    V1 {
        cpuacct: Option<PathBuf>,
        cpu: Option<PathBuf>,
        memory: Option<PathBuf>,
        blkio: Option<PathBuf>,
    },
    V2 {
        directory: PathBuf,
        has_memory: bool,
    },
}

/// What the kernel remembers of a cgroup's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct MemoryRecord {
    pub(crate) peak_bytes: Option<u64>,
    /// Version 1 counts the kills only from Linux 4.13.
    pub(crate) oom_killed: Option<bool>,
}

/// The ceilings that the kernel enforces on a cgroup. Each is infinite if there is none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct CgroupLimits {
    pub(crate) cpus: Option<f64>,
    pub(crate) memory_bytes: Option<f64>,
}

impl Cgroups {
    /// Looks at what is mounted at or in `mount`.
    pub(crate) fn at(mount: &Path) -> Self {
        if mount.join("cgroup.controllers").exists() {
            return Self(Cgroup::V2 { directory: mount.to_owned(), has_memory: false });
        }
        let mounted: Vec<_> = fs::read_dir(mount).into_iter().flatten().flatten().collect();
        // Subsystems can share a mount, which is then named like `cpu,cpuacct`.
        let find = |subsystem: &str| {
            let holds = |entry: &&fs::DirEntry| {
                entry.file_name().to_string_lossy().split(',').any(|name| name == subsystem)
            };
            mounted.iter().find(holds).map(fs::DirEntry::path)
        };
        Self(Cgroup::V1 {
            cpuacct: find("cpuacct"),
            cpu: find("cpu"),
            memory: find("memory"),
            // Every host has read something, so a root without a byte shows a kernel that does not count.
            blkio: find("blkio").filter(|root| {
                let totals = fs::read_to_string(root.join("blkio.throttle.io_service_bytes"));
                totals.map_or(true, |text| io_bytes_v1(&text) != (0, 0))
            }),
        })
    }

    /// The cgroup at a path within the hierarchies, if it exists and counts CPU time or memory.
    pub(crate) fn find(&self, path: &Path) -> Option<Cgroup> {
        let below = |root: &PathBuf| Some(root.join(path)).filter(|directory| directory.is_dir());
        match &self.0 {
            Cgroup::V2 { directory, .. } => below(directory).map(|directory| Cgroup::V2 {
                has_memory: directory.join("memory.current").exists(),
                directory,
            }),
            Cgroup::V1 { cpuacct, cpu, memory, blkio } => {
                let [cpuacct, cpu, memory, blkio] =
                    [cpuacct, cpu, memory, blkio].map(|root| root.as_ref().and_then(below));
                (cpuacct.is_some() || memory.is_some()).then_some(Cgroup::V1 { cpuacct, cpu, memory, blkio })
            }
        }
    }

    /// The root of the hierarchy in which cgroups are looked for.
    pub(super) fn root(&self) -> Option<&Path> {
        self.0.main_directory()
    }
}

impl Cgroup {
    pub(super) fn main_directory(&self) -> Option<&Path> {
        match self {
            Self::V1 { cpuacct, memory, .. } => cpuacct.as_deref().or(memory.as_deref()),
            Self::V2 { directory, .. } => Some(directory),
        }
    }

    pub(crate) fn cpu_source(&self) -> Option<SampleSource> {
        match self {
            Self::V1 { cpuacct, .. } => cpuacct.as_ref().map(|_| SampleSource::CgroupV1),
            Self::V2 { .. } => Some(SampleSource::CgroupV2),
        }
    }

    pub(crate) fn has_memory(&self) -> bool {
        matches!(self, Self::V1 { memory: Some(_), .. } | Self::V2 { has_memory: true, .. })
    }

    /// On version 2, a nested container that shares its parent's cgroups still gets a bare one.
    pub(crate) fn has_controllers(&self) -> bool {
        match self {
            Self::V1 { .. } => true,
            Self::V2 { directory, has_memory } => *has_memory || directory.join("cpu.weight").exists(),
        }
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.main_directory().is_none_or(|directory| matches!(directory.try_exists(), Ok(false)))
    }

    /// The counters and the gauges.
    pub(super) fn read(&self, reader: &mut Reader, cache: &mut FdCache) -> Sample {
        let mut sample = self.counters(reader, cache);
        let (directory, keys, total) = match self {
            Self::V1 { memory: Some(memory), .. } => {
                (memory, ["total_rss", "total_cache"], "memory.usage_in_bytes")
            }
            Self::V2 { directory, has_memory: true } => (directory, ["anon", "file"], "memory.current"),
            _ => return sample,
        };
        [sample.rss_bytes, sample.cache_bytes] = fields(cache.text(reader, directory, "memory.stat"), keys);
        sample.total_bytes = number(cache.text(reader, directory, total));
        sample
    }

    /// CPU time, which is read first, then throttling and block I/O.
    pub(super) fn counters(&self, reader: &mut Reader, cache: &mut FdCache) -> Sample {
        let mut sample = Sample::default();
        match self {
            Self::V1 { cpuacct, cpu, blkio, .. } => {
                sample.cpu_nanos =
                    cpuacct.as_ref().and_then(|cpuacct| number(cache.text(reader, cpuacct, "cpuacct.usage")));
                if let Some(cpu) = cpu {
                    [sample.cpu_periods, sample.cpu_throttled_periods] =
                        fields(cache.text(reader, cpu, "cpu.stat"), ["nr_periods", "nr_throttled"]);
                }
                if let Some(blkio) = blkio {
                    // The first, which includes nested cgroups, needs Linux 4.16.
                    let names =
                        ["blkio.throttle.io_service_bytes_recursive", "blkio.throttle.io_service_bytes"];
                    let totals =
                        names.iter().find_map(|name| cache.text(reader, blkio, name).map(io_bytes_v1));
                    (sample.io_read_bytes, sample.io_write_bytes) = totals.unzip();
                }
            }
            Self::V2 { directory, .. } => {
                let micros;
                [micros, sample.cpu_periods, sample.cpu_throttled_periods] = fields(
                    cache.text(reader, directory, "cpu.stat"),
                    ["usage_usec", "nr_periods", "nr_throttled"],
                );
                sample.cpu_nanos = micros.map(|micros| micros.saturating_mul(1000));
                (sample.io_read_bytes, sample.io_write_bytes) =
                    cache.text(reader, directory, "io.stat").map(io_bytes_v2).unzip();
            }
        }
        sample
    }

    pub(crate) fn memory_record(&self, reader: &mut Reader) -> MemoryRecord {
        let (directory, peak, events) = match self {
            Self::V1 { memory: Some(memory), .. } => {
                (memory, "memory.max_usage_in_bytes", "memory.oom_control")
            }
            Self::V2 { directory, has_memory: true } => (directory, "memory.peak", "memory.events"),
            _ => return MemoryRecord::default(),
        };
        let [kills] = fields(reader.text(directory, events), ["oom_kill"]);
        let oom_killed = kills.map(|kills| kills > 0);
        MemoryRecord { peak_bytes: number(reader.text(directory, peak)), oom_killed }
    }

    pub(crate) fn limits(&self, reader: &mut Reader) -> CgroupLimits {
        let mut read =
            |directory: Option<&PathBuf>, name| Some(reader.text(directory?, name)?.trim().to_owned());
        // Both versions give the text `QUOTA PERIOD`, once version 1's two files are joined.
        let (cpu, memory) = match self {
            Self::V1 { cpu, memory, .. } => {
                let both =
                    read(cpu.as_ref(), "cpu.cfs_quota_us").zip(read(cpu.as_ref(), "cpu.cfs_period_us"));
                let cpu = both.map(|(quota, period)| format!("{quota} {period}"));
                (cpu, read(memory.as_ref(), "memory.limit_in_bytes"))
            }
            Self::V2 { directory, .. } => {
                (read(Some(directory), "cpu.max"), read(Some(directory), "memory.max"))
            }
        };
        let ceiling = |text: &str| match text.parse::<u64>() {
            Ok(amount) if amount < NO_MEMORY_LIMIT => Some(amount as f64),
            parsed => (parsed.is_ok() || matches!(text, "max" | "-1")).then_some(f64::INFINITY),
        };
        let cpus = cpu.and_then(|text| {
            let (quota, period) = text.split_once(' ')?;
            Some(ceiling(quota)? / number(Some(period)).filter(|period| *period > 0)? as f64)
        });
        CgroupLimits { cpus, memory_bytes: memory.and_then(|memory| ceiling(&memory)) }
    }

    /// Whether any process is in it or below it. On version 1 this sees only our pid namespace.
    pub(super) fn is_populated(&self, reader: &mut Reader) -> Option<bool> {
        match self {
            Self::V1 { .. } => self.pids(reader, |_| true).map(|pids| !pids.is_empty()),
            Self::V2 { directory, .. } => {
                fields(reader.text(directory, "cgroup.events"), ["populated"])[0].map(|flag| flag != 0)
            }
        }
    }

    /// The processes in it and in the cgroups below it whose names `enters` accepts, or `None` if the
    /// list cannot be complete.
    pub(super) fn pids(&self, reader: &mut Reader, enters: fn(&OsStr) -> bool) -> Option<Vec<i32>> {
        let (mut pending, mut pids) = (vec![self.main_directory()?.to_owned()], Vec::new());
        let is_entered = |entry: &fs::DirEntry| {
            entry.file_type().is_ok_and(|kind| kind.is_dir()) && enters(&entry.file_name())
        };
        for _ in 0..MAX_DESCENDANTS {
            let Some(directory) = pending.pop() else { return Some(pids) };
            let listed = reader.text(&directory, "cgroup.procs")?;
            pids.extend(listed.lines().filter_map(|pid| pid.parse::<i32>().ok()));
            let children = fs::read_dir(directory).ok()?.flatten().filter(is_entered);
            pending.extend(children.map(|entry| entry.path()));
        }
        let detail = format!("{MAX_DESCENDANTS} or more in {}", self.main_directory()?.display());
        reader.limits.record(MANY_DESCENDANTS, detail);
        None
    }
}

pub(super) fn number(text: Option<&str>) -> Option<u64> {
    text?.trim().parse().ok()
}

/// The numbers after `keys` in a file of `key value` lines.
pub(super) fn fields<const N: usize>(text: Option<&str>, keys: [&str; N]) -> [Option<u64>; N] {
    keys.map(|key| number(text?.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '))))
}

fn total<'a>(numbers: impl Iterator<Item = &'a str>) -> u64 {
    numbers.filter_map(|number| number.parse().ok()).fold(0, u64::saturating_add)
}

/// Bytes read and written, from lines like `8:0 Read 4096`.
fn io_bytes_v1(text: &str) -> (u64, u64) {
    let sum = |operation| total(text.lines().filter_map(|line| Some(line.split_once(operation)?.1)));
    (sum(" Read "), sum(" Write "))
}

/// Bytes read and written, from lines like `8:0 rbytes=4096 wbytes=0`.
fn io_bytes_v2(text: &str) -> (u64, u64) {
    let sum = |key| total(text.split_whitespace().filter_map(|field| field.strip_prefix(key)));
    (sum("rbytes="), sum("wbytes="))
}
