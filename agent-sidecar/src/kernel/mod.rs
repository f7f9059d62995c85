//! Reads a run's counters from the kernel: cgroups, or else its processes in `/proc`.

mod cgroup;
#[cfg(test)]
mod damaged_input;
mod docker;
mod exit_watch;
mod kept;
mod process;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

pub(crate) use cgroup::{Cgroup, Cgroups};
pub(crate) use docker::DockerIndex;
pub(crate) use exit_watch::{ExitWatch, LastSample, Target};
pub(crate) use kept::{FILES_PER_CGROUP, KeptFiles};
pub(crate) use process::{Proc, Process};
use sidelight_proto::ingest::v1::Sample;
use sidelight_proto::v1::SampleSource;

/// Holds any of the counter files in one read.
const BUFFER_BYTES: usize = 8 << 10;

/// The most that is read of one file, which allows for a long list of pids or a large environment.
const MAX_FILE_BYTES: usize = 2 << 20;

/// Reads small kernel files through one buffer.
#[derive(Default)]
pub(crate) struct Reader {
    buffer: Vec<u8>,
}

impl Reader {
    fn bytes(&mut self, path: &Path) -> io::Result<&[u8]> {
        let mut file = File::open(path)?;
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
        sample
    }
}
