//! Reads a run's counters from the kernel: cgroups, or else its processes in `/proc`.

mod cgroup;
mod docker;
mod exit_watch;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz_checks;
mod kept;
mod mounts;
mod network;
mod process;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

pub(crate) use cgroup::{Cgroup, Cgroups, Limits, MemoryRecord};
pub(crate) use docker::{DockerContainer, DockerScope, DockerSearch, DockerSight};
pub(crate) use exit_watch::{ExitWatch, LastSample, Target};
pub(crate) use kept::{FILES_PER_CGROUP, KeptFiles};
pub(crate) use mounts::has_mount_point;
pub(crate) use network::Network;
pub(crate) use process::{Proc, Process};
use sidelight_proto::ingest::v1::Sample;
use sidelight_proto::v1::SampleSource;

use crate::limits::{Limit, Reached};

/// Holds any of the counter files in one read.
const BUFFER_BYTES: usize = 8 << 10;

/// The most that is read of one file, which allows for a long list of pids or mounts.
const MAX_FILE_BYTES: usize = 16 << 20;

const LONG_FILE: Limit = Limit {
    problem: "a file of /proc or of a cgroup was too long to read, so its figures are unknown",
    remedy: "look for a task that leaks processes or mounts",
};

/// Puts a thread ahead of the tasks on a busy host.
const NICENESS: i32 = -10;

/// Returns whether the sidecar is allowed to.
fn raise_thread_priority() -> bool {
    rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS).is_ok()
}

/// Reads small kernel files through one buffer.
#[derive(Default)]
pub(crate) struct Reader {
    buffer: Vec<u8>,
    /// Each process's children, where the kernel does not list them. One scan of `/proc` serves all runs.
    children: Option<HashMap<i32, Vec<i32>>>,
    pub(crate) limits: Reached,
}

impl Reader {
    /// Makes the next process tree start from a new scan.
    pub(crate) fn forget_processes(&mut self) {
        self.children = None;
    }

    fn bytes(&mut self, path: &Path) -> io::Result<&[u8]> {
        self.read(File::open(path)?)
    }

    fn read(&mut self, mut file: File) -> io::Result<&[u8]> {
        let mut length = 0;
        while length < MAX_FILE_BYTES {
            if self.buffer.len() == length {
                self.buffer.resize(length + BUFFER_BYTES, 0);
            }
            match file.read(&mut self.buffer[length..])? {
                0 => break,
                count => length += count,
            }
        }
        if length >= MAX_FILE_BYTES {
            self.limits.note(LONG_FILE, format!("the limit is {} MiB", MAX_FILE_BYTES >> 20));
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        Ok(&self.buffer[..length])
    }

    fn text(&mut self, directory: &Path, name: &str) -> Option<&str> {
        str::from_utf8(self.bytes(&directory.join(name)).ok()?).ok()
    }
}

/// Where the kernel keeps one run's figures.
#[derive(Clone, Debug, Default)]
pub(crate) struct Probe {
    pub(crate) cgroup: Option<Cgroup>,
    /// The run's first process. Its tree gives what the cgroup does not.
    pub(crate) process: Option<Process>,
    /// That process's network namespace, if the run has it to itself.
    pub(crate) network: Option<Network>,
}

impl Probe {
    /// Where the CPU counter comes from.
    pub(crate) fn cpu_source(&self) -> Option<SampleSource> {
        let tree = self.process.as_ref().map(|_| SampleSource::ProcessTree);
        self.cgroup.as_ref().and_then(Cgroup::cpu_source).or(tree)
    }

    /// The raw counters and gauges. What cannot be read is absent.
    pub(crate) fn read(&self, proc: &Proc, reader: &mut Reader, kept: &mut KeptFiles) -> Sample {
        let mut sample = self.cgroup.as_ref().map(|cgroup| cgroup.read(reader, kept)).unwrap_or_default();
        let needs_cpu = self.cpu_source() == Some(SampleSource::ProcessTree);
        let needs_memory = !self.cgroup.as_ref().is_some_and(Cgroup::has_memory);
        if (needs_cpu || needs_memory)
            && let Some(tree) = self.process.as_ref().and_then(|process| proc.tree(process, reader))
        {
            if needs_cpu {
                sample.cpu_nanos = Some(tree.cpu_nanos);
            }
            if needs_memory {
                sample.rss_bytes = tree.rss_bytes;
            }
        }
        let traffic = self.network.as_ref().and_then(|network| network.traffic(reader));
        (sample.network_rx_bytes, sample.network_tx_bytes) = traffic.unzip();
        sample
    }
}
