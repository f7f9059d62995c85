//! The cgroups of one agent, on either version.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};

use super::Daemon;

const MOUNTS: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 4] = ["freezer", "cpu", "cpuacct", "memory"];
/// How long killed processes get to leave their cgroups.
const REMOVAL_TIME: Duration = Duration::from_secs(20);

pub(crate) fn is_version_2() -> bool {
    Path::new(MOUNTS).join("cgroup.controllers").exists()
}

/// The CPU time of a cgroup, which keeps what the removed ones below it were charged.
pub(super) fn cpu_seconds(name: &str) -> f64 {
    let figure = |file| fs::read_to_string(path("cpuacct", name).join(file)).unwrap();
    if is_version_2() {
        let stat = figure("cpu.stat");
        stat.lines().find_map(|line| line.strip_prefix("usage_usec ")).unwrap().parse::<f64>().unwrap() / 1e6
    } else {
        figure("cpuacct.usage").trim().parse::<f64>().unwrap() / 1e9
    }
}

fn path(controller: &str, name: &str) -> PathBuf {
    Path::new(MOUNTS).join(if is_version_2() { "" } else { controller }).join(name)
}

/// A value for `--cgroups_root` that no other agent has. Dropping it kills the agent's containers.
pub(super) struct CgroupRoot {
    pub(super) name: String,
}

impl CgroupRoot {
    pub(super) fn new(agent_port: u16) -> Self {
        assert!(path("freezer", "cgroup.procs").exists(), "{MOUNTS} must hold the cgroups");
        let name = format!("sidelight-conformance-{}-{agent_port}", std::process::id());
        // Clusterd makes it only with `--agent_subsystems`, which would put the agent's own CPU time into it.
        if is_version_2() {
            fs::create_dir(path("", &name)).unwrap();
            for cgroup in ["", &name] {
                fs::write(path("", cgroup).join("cgroup.subtree_control"), "+cpu +memory").unwrap();
            }
        }
        Self { name }
    }

    /// Executors leave the agent's session and outlive it. In a cgroup they can still be found.
    pub(super) fn adopt(&self, agent: &Daemon) {
        let cgroup = path("freezer", &self.agent_name());
        fs::create_dir_all(&cgroup).unwrap();
        fs::write(cgroup.join("cgroup.procs"), agent.pid().to_string()).unwrap();
    }

    /// It lies beside the root, whose CPU time is then that of the containers alone.
    fn agent_name(&self) -> String {
        format!("{}-agent", self.name)
    }
}

impl Drop for CgroupRoot {
    fn drop(&mut self) {
        let deadline = Instant::now() + REMOVAL_TIME;
        let names = [self.agent_name(), self.name.clone()];
        for root in names.iter().flat_map(|name| CONTROLLERS.map(|controller| path(controller, name))) {
            while !kill_and_remove(&root) {
                if Instant::now() > deadline {
                    return eprintln!("could not remove the cgroup {}", root.display());
                }
                thread::sleep(Duration::from_millis(50));
            }
        }
    }
}

/// Returns whether the cgroup is gone. Any step may fail while processes are still dying.
fn kill_and_remove(cgroup: &Path) -> bool {
    let Ok(entries) = fs::read_dir(cgroup) else { return true };
    for child in entries.flatten().map(|entry| entry.path()).filter(|path| path.is_dir()) {
        kill_and_remove(&child);
    }
    let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    for pid in members.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)) {
        let _ = kill_process(pid, Signal::KILL);
    }
    // The agent may have died between freezing a container and thawing it.
    let _ = fs::write(cgroup.join("freezer.state"), "THAWED");
    fs::remove_dir(cgroup).is_ok()
}
