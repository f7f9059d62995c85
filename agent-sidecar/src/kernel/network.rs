//! The traffic of a container that has a network namespace of its own.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::{Proc, Process, Reader};

/// The counters of one namespace's interfaces.
///
/// The file has an inode number of its own in each namespace. Unlike `ns/net`, that can be read of any
/// process without `CAP_SYS_PTRACE`. The file is never kept open, which would keep the namespace alive.
#[derive(Clone, Debug)]
pub(crate) struct Network {
    counters: PathBuf,
    inode: u64,
}

impl Network {
    /// The namespace of a container's first process, unless the host, the sidecar or whatever launched
    /// the container is in it too.
    pub(crate) fn of(process: &Process, proc: &Proc, reader: &mut Reader) -> Option<Self> {
        let counters = |pid: &str| proc.directory(pid).join("net/dev");
        let inode = |pid: &str| fs::metadata(counters(pid)).ok().map(|file| file.ino());
        let (pid, parent) = (process.pid.to_string(), proc.parent_pid(process, reader)?.to_string());
        let own = inode(&pid)?;
        let is_shared =
            inode(&parent)? == own || ["1", "self"].into_iter().any(|other| inode(other) == Some(own));
        (!is_shared).then(|| Self { counters: counters(&pid), inode: own })
    }

    /// The kernel gives an inode number out again, so this also checks that its own namespace still exists.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        self.inode == other.inode && fs::metadata(&self.counters).is_ok_and(|file| file.ino() == self.inode)
    }

    /// Bytes received and sent.
    pub(super) fn traffic(&self, reader: &mut Reader) -> Option<(u64, u64)> {
        let file = File::open(&self.counters).ok()?;
        // The pid may have passed to a process elsewhere.
        file.metadata().ok().filter(|file| file.ino() == self.inode)?;
        parse_traffic(&String::from_utf8_lossy(reader.read(file).ok()?))
    }
}

/// The sums over all interfaces but loopback. Two lines of titles come first.
pub(super) fn parse_traffic(text: &str) -> Option<(u64, u64)> {
    let mut lines = text.lines();
    lines.nth(1)?;
    lines.try_fold((0u64, 0u64), |(received, sent), line| {
        let (name, figures) = line.rsplit_once(':')?;
        let figure = |column| figures.split_whitespace().nth(column)?.parse().ok();
        Some(match name.trim() {
            "lo" => (received, sent),
            _ => (received.saturating_add(figure(0)?), sent.saturating_add(figure(8)?)),
        })
    })
}
