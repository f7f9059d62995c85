//! Reads one run from its cgroup, its process tree and its network.

use sidelight_proto::ingest::v1::Sample;
use sidelight_proto::v1::SampleSource;

use super::{Cgroup, FdCache, Network, Proc, Process, Reader};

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
    pub(crate) fn read(&self, proc: &Proc, reader: &mut Reader, cache: &mut FdCache) -> Sample {
        let mut sample = self.cgroup.as_ref().map(|cgroup| cgroup.read(reader, cache)).unwrap_or_default();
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
