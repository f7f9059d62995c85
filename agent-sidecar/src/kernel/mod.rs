//! Reads a run's counters from the kernel: cgroups, or else its processes in `/proc`.

mod cgroup;
mod docker;
mod exit_watch;
mod fd_cache;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz_checks;
mod memory;
mod mounts;
mod network;
mod probe;
mod process;
mod reader;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod waiting;

pub(crate) use cgroup::{Cgroup, CgroupLimits, Cgroups, MemoryRecord};
pub(crate) use docker::{DockerContainer, DockerScope, DockerSearch, SearchStatus};
pub(crate) use exit_watch::{EMPTY_CGROUP_TIMEOUT, ExitTarget, ExitWatch, LastSample};
pub(crate) use fd_cache::{FILES_PER_CGROUP, FdCache};
pub(crate) use memory::{HUGE_PAGE_BYTES, MemoryUse};
pub(crate) use mounts::has_mount_point;
pub(crate) use network::Network;
pub(crate) use probe::Probe;
pub(crate) use process::{Proc, Process};
pub(crate) use reader::Reader;
pub(crate) use waiting::{HostCounters, Pressure};
