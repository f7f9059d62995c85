//! Real cgroups for the stand-in, below those of this process.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

/// A directory that links to a new cgroup of each controller. They are removed when it is dropped.
pub(crate) struct Hierarchy {
    links: TempDir,
    cgroups: Vec<PathBuf>,
}

impl Hierarchy {
    /// Without cgroups v1 that this user can write to, it says so.
    pub(crate) fn create() -> Option<Self> {
        let mut hierarchy =
            Self { links: TempDir::with_prefix("sidelight-faults-").unwrap(), cgroups: Vec::new() };
        let linked = ["cpu", "cpuacct", "freezer", "memory"].iter().try_for_each(|name| hierarchy.link(name));
        if linked.is_none() {
            println!("both agents have posix isolation, as cgroups need root and version 1");
        }
        linked.map(|()| hierarchy)
    }

    fn link(&mut self, controller: &str) -> Option<()> {
        let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
        let own = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == controller).then_some(path)
        })?;
        let cgroup = Path::new("/sys/fs/cgroup").join(controller).join(own).join(self.path().file_name()?);
        fs::create_dir_all(&cgroup).ok()?;
        self.cgroups.push(cgroup.clone());
        symlink(cgroup, self.path().join(controller)).ok()
    }

    pub(crate) fn path(&self) -> &Path {
        self.links.path()
    }
}

impl Drop for Hierarchy {
    fn drop(&mut self) {
        for cgroup in &self.cgroups {
            let _ = Command::new("find").arg(cgroup).args(["-depth", "-type", "d", "-delete"]).output();
        }
    }
}
