//! A container's cgroups, as Mesos's isolators for cgroups v1 make and remove them.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

/// The first has the CPU time.
const CONTROLLERS: [&str; 4] = ["cpuacct", "cpu", "freezer", "memory"];
/// Mesos's default for `--cgroups_destroy_timeout`.
const DESTROY_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Cgroup([PathBuf; 4]);

impl Cgroup {
    /// Makes those of a top-level container, unless they are there. Its nested containers share them.
    pub(super) fn create(hierarchy: &Path, container_id: &str) -> io::Result<Self> {
        let paths = CONTROLLERS.map(|controller| hierarchy.join(controller).join("mesos").join(container_id));
        paths.iter().try_for_each(fs::create_dir_all)?;
        Ok(Self(paths))
    }

    pub(super) fn assign(&self, pid: u32) -> io::Result<()> {
        self.0.iter().try_for_each(|path| fs::write(path.join("cgroup.procs"), pid.to_string()))
    }

    /// Waits for its killed processes to leave, removes it, and gives its CPU seconds.
    pub(super) fn destroy(&self) -> Option<f64> {
        let (read, deadline) =
            (|name| fs::read_to_string(self.0[0].join(name)).ok(), Instant::now() + DESTROY_TIMEOUT);
        while !read("cgroup.procs")?.is_empty() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(10));
        }
        let nanos: f64 = read("cpuacct.usage")?.trim().parse().ok()?;
        // Controllers that are mounted together have one directory.
        self.0.iter().for_each(|path| drop(fs::remove_dir(path)));
        Some(nanos / 1e9)
    }
}

/// An agent makes its root when it starts.
pub(super) fn create_root(hierarchy: &Path) -> io::Result<()> {
    Cgroup::create(hierarchy, "").map(drop)
}
