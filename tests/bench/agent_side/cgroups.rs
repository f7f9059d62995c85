//! A cgroup for each container: real ones of version 1 where we may make them, or else plain files.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::site::Running;

/// `blkio` is left out, as the sidecar reads it only on kernels that count in it.
const CONTROLLERS: [&str; 3] = ["cpuacct", "cpu", "memory"];
/// What the sidecar reads of a container in every round, and what a plain file holds in its place.
pub(super) const FILES: [(&str, &str); 5] = [
    ("cpuacct.usage", "1500000000\n"),
    ("cpu.stat", "nr_periods 0\nnr_throttled 0\nthrottled_time 0\n"),
    ("memory.stat", "cache 0\nrss 409600\ntotal_cache 0\ntotal_rss 409600\n"),
    ("memory.usage_in_bytes", "524288\n"),
    ("memory.max_usage_in_bytes", "524288\n"),
];
/// How long the processes in a cgroup get to die before it is left behind.
const REMOVAL_PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Cgroups {
    /// Holds a directory for each controller, or a link to a real cgroup beneath our own.
    mount: TempDir,
    /// The real ones, parents first.
    made: Vec<PathBuf>,
    pub(super) are_real: bool,
}

impl Cgroups {
    pub(super) fn new() -> Result<Self> {
        let mut real = Self { mount: tempfile::tempdir()?, made: Vec::new(), are_real: true };
        if CONTROLLERS.iter().all(|controller| real.make_root(controller).is_ok()) {
            return Ok(real);
        }
        Ok(Self { mount: tempfile::tempdir()?, made: Vec::new(), are_real: false })
    }

    fn make_root(&mut self, controller: &str) -> Result<()> {
        let own = fs::read_to_string("/proc/self/cgroup")?;
        let path_in = |line: &str| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == controller).then(|| path.to_owned())
        };
        let own = own.lines().find_map(path_in).context("no hierarchy has the controller")?;
        let root = Path::new("/sys/fs/cgroup").join(controller).join(own);
        let root = root.join(format!("sidelight-bench-{}", std::process::id()));
        self.make(&root)?;
        self.make(&root.join("mesos"))?;
        Ok(symlink(root, self.mount().join(controller))?)
    }

    fn make(&mut self, cgroup: &Path) -> io::Result<()> {
        // Controllers can share a hierarchy.
        if !cgroup.exists() {
            fs::create_dir(cgroup)?;
            self.made.push(cgroup.canonicalize()?);
        }
        Ok(())
    }

    pub(super) fn mount(&self) -> &Path {
        self.mount.path()
    }

    /// Gives a container its cgroups, and returns the shortest paths of its [`FILES`].
    pub(super) fn add(&mut self, task: &Running) -> Result<Vec<PathBuf>> {
        let (pids, mut files) = (process_tree(task.helper.as_raw_pid().to_string()), Vec::new());
        for (name, content) in FILES {
            let controller = name.split('.').next().unwrap_or(name);
            let cgroup = self.mount().join(controller).join("mesos").join(&task.container_id);
            if !self.are_real {
                fs::create_dir_all(&cgroup)?;
                fs::write(cgroup.join(name), content)?;
            } else if !cgroup.exists() {
                self.make(&cgroup)?;
                fs::write(cgroup.join("cgroup.procs"), &pids[0])?;
                // One of these may just have exited.
                pids[1..].iter().for_each(|pid| drop(fs::write(cgroup.join("cgroup.procs"), pid)));
            }
            files.push(cgroup.join(name).canonicalize()?);
        }
        Ok(files)
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        let began = Instant::now();
        for cgroup in self.made.iter().rev() {
            while let Err(error) = fs::remove_dir(cgroup) {
                if began.elapsed() > REMOVAL_PATIENCE {
                    eprintln!("cannot remove {}: {error}", cgroup.display());
                    break;
                }
                thread::sleep(Duration::from_millis(20));
            }
        }
    }
}

/// A process, then all below it.
fn process_tree(pid: String) -> Vec<String> {
    let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    let below = children.split_whitespace().flat_map(|child| process_tree(child.into()));
    std::iter::once(pid).chain(below).collect()
}

/// Opens, reads and closes each file once a second, and gives the CPU time of all the passes.
pub(super) fn bare_loop(files: &[PathBuf], passes: u32) -> Result<Duration> {
    let cpu = || Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime));
    let (began, cpu_before, mut buffer) = (Instant::now(), cpu()?, [0; 8192]);
    for pass in 1..=passes {
        for file in files {
            anyhow::ensure!(File::open(file)?.read(&mut buffer)? > 0, "{} is empty", file.display());
        }
        thread::sleep(Duration::from_secs(pass.into()).saturating_sub(began.elapsed()));
    }
    Ok(cpu()? - cpu_before)
}
