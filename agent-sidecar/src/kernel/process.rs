//! Processes in `/proc`.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::time::{ClockId, clock_gettime};

use super::{Cgroup, Reader};
use crate::limits::Limit;

const MAX_TREE_PROCESSES: usize = 65_536;

const LARGE_TREE: Limit = Limit {
    problem: "a run had too many processes to add up, so its memory is unknown and its CPU time is too low",
    remedy: "give the agent --isolation=cgroups/cpu,cgroups/mem, which counts any number",
};

/// How long before its pid file was written a launch helper can have started.
const START_BEFORE_FILE: Duration = Duration::from_secs(3);

/// How long after, which allows for the coarse clocks of both.
const START_AFTER_FILE: Duration = Duration::from_millis(100);

/// One process. Its start time tells it from a later one with the same pid. Older ones sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Process {
    start_ticks: u64,
    pub(super) pid: i32,
}

impl Process {
    pub(super) fn age(&self) -> Duration {
        start_time(self.start_ticks).and_then(|start| start.elapsed().ok()).unwrap_or_default()
    }
}

/// The totals of a process and its descendants.
#[derive(Debug, PartialEq)]
pub(super) struct Tree {
    /// This includes children that were waited for.
    pub(super) cpu_nanos: u64,
    /// This is unknown once the first process has exited, or if there are too many.
    pub(super) rss_bytes: Option<u64>,
}

struct Stat {
    exited: bool,
    parent: i32,
    cpu_ticks: u64,
    threads: u64,
    start_ticks: u64,
    rss_pages: u64,
    wait_status: Option<i32>,
}

/// A mounted `/proc`.
#[derive(Clone, Debug)]
pub(crate) struct Proc {
    root: PathBuf,
    /// The kernel lists each thread's children, so that no scan of all processes is needed.
    lists_children: bool,
    pub(crate) has_pidfd: bool,
    /// The most processes that are counted in one tree.
    pub(super) max_tree: usize,
}

impl Proc {
    pub(crate) fn of_this_host() -> Self {
        Self::at(Path::new("/proc"))
    }

    pub(super) fn at(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
            // `/proc/thread-self` came only in Linux 3.17, years after the lists.
            lists_children: root.join(format!("self/task/{}/children", std::process::id())).exists(),
            has_pidfd: pidfd_open(rustix::process::getpid(), PidfdFlags::empty()).is_ok(),
            max_tree: MAX_TREE_PROCESSES,
        }
    }

    /// Behaves like an old kernel, with no pidfd and no lists of children.
    #[cfg(any(test, feature = "fuzzing"))]
    pub(crate) fn old_kernel(root: &Path) -> Self {
        Self { root: root.to_owned(), lists_children: false, has_pidfd: false, max_tree: MAX_TREE_PROCESSES }
    }

    /// The process named in a container's pid file, if it is still the one that was meant: it is in
    /// the container's cgroup or sandbox, or it started just before the file was written.
    pub(crate) fn confirm(
        &self,
        pid: i32,
        written: SystemTime,
        container_id: &str,
        reader: &mut Reader,
    ) -> Option<Process> {
        let stat = self.stat(pid, reader)?;
        let directory = self.directory(pid);
        let started_in_time = || {
            let window = written.checked_sub(START_BEFORE_FILE)?..=written.checked_add(START_AFTER_FILE)?;
            Some(window.contains(&start_time(stat.start_ticks)?))
        };
        let names_container = |paths: &str| paths.split(['/', '\n']).any(|name| name == container_id);
        let is_confirmed = started_in_time() == Some(true)
            || reader.text(&directory, "cgroup").is_some_and(names_container)
            || fs::read_link(directory.join("cwd")).is_ok_and(|sandbox| sandbox.ends_with(container_id));
        is_confirmed.then_some(Process { pid, start_ticks: stat.start_ticks })
    }

    /// The oldest process in a cgroup.
    pub(crate) fn first_in(&self, cgroup: &Cgroup, reader: &mut Reader) -> Option<Process> {
        let pids = cgroup.pids(reader, |_| true)?;
        self.oldest_first(pids, reader).into_iter().next()
    }

    /// Returns those of the processes that can be seen.
    pub(super) fn oldest_first(&self, pids: Vec<i32>, reader: &mut Reader) -> Vec<Process> {
        let mut processes: Vec<_> =
            pids.into_iter().take(self.max_tree).filter_map(|pid| self.process(pid, reader)).collect();
        processes.sort_unstable();
        processes
    }

    pub(super) fn parent_pid(&self, process: &Process, reader: &mut Reader) -> Option<i32> {
        self.current_stat(process, reader).map(|stat| stat.parent)
    }

    /// The oldest child of a process.
    pub(super) fn first_child(&self, parent: &Process, reader: &mut Reader) -> Option<Process> {
        let pid = self.listed_children(parent.pid, 1, reader).into_iter().next()?;
        self.process(pid, reader)
    }

    /// A descriptor that becomes readable when the process exits.
    pub(super) fn pidfd(&self, process: &Process, reader: &mut Reader) -> Option<OwnedFd> {
        let pid = Pid::from_raw(process.pid).filter(|_| self.has_pidfd)?;
        let pidfd = pidfd_open(pid, PidfdFlags::empty()).ok()?;
        // The pid may have passed to another process before the descriptor was opened.
        self.current_stat(process, reader).map(|_| pidfd)
    }

    pub(crate) fn has_exited(&self, process: &Process, reader: &mut Reader) -> bool {
        match self.try_stat(process.pid, reader) {
            Ok(stat) => stat.exited || stat.start_ticks != process.start_ticks,
            // Another error, such as running out of descriptors, says nothing about the process.
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        }
    }

    /// The raw wait status of a process that has exited and has not been waited for. The kernel
    /// shows 0 to those who may not see it, so 0 counts as unknown.
    pub(super) fn wait_status(&self, process: &Process, reader: &mut Reader) -> Option<i32> {
        let stat = self.current_stat(process, reader).filter(|stat| stat.exited)?;
        stat.wait_status.filter(|status| *status != 0)
    }

    pub(super) fn tree(&self, first: &Process, reader: &mut Reader) -> Option<Tree> {
        self.walk_tree(first, reader, |_| {})
    }

    /// A parent is always read before its children. A child that is waited for in between is then
    /// missed for this once, where the other order would count it twice.
    pub(super) fn walk_tree(
        &self,
        first: &Process,
        reader: &mut Reader,
        mut visit: impl FnMut(i32),
    ) -> Option<Tree> {
        if !self.lists_children && reader.children.is_none() {
            reader.children = Some(self.scan_children(reader));
        }
        let root = self.current_stat(first, reader)?;
        let is_alive = !root.exited;
        let (mut ticks, mut pages) = (0u64, 0u64);
        let mut seen = HashSet::from([first.pid]);
        let mut pending = vec![(first.pid, root)];
        while let Some((pid, stat)) = pending.pop() {
            visit(pid);
            ticks = ticks.saturating_add(stat.cpu_ticks);
            pages = pages.saturating_add(stat.rss_pages);
            let children = match &reader.children {
                Some(scanned) => scanned.get(&pid).cloned().unwrap_or_default(),
                None => self.listed_children(pid, stat.threads, reader),
            };
            let children =
                children.into_iter().filter(|child| seen.len() < self.max_tree && seen.insert(*child));
            let stats = children.filter_map(|child| Some((child, self.stat(child, reader)?)));
            pending.extend(stats.filter(|(_, stat)| stat.parent == pid));
        }
        let is_whole = seen.len() < self.max_tree;
        if !is_whole {
            reader.limits.record(LARGE_TREE, format!("{} or more under pid {}", self.max_tree, first.pid));
        }
        let rss_bytes =
            (is_alive && is_whole).then(|| pages.saturating_mul(rustix::param::page_size() as u64));
        Some(Tree { cpu_nanos: ticks_to_nanos(ticks), rss_bytes })
    }

    fn listed_children(&self, pid: i32, threads: u64, reader: &mut Reader) -> Vec<i32> {
        let tasks = self.directory(pid).join("task");
        let threads: Vec<_> = match threads {
            0 | 1 => vec![tasks.join(pid.to_string())],
            _ => fs::read_dir(tasks).into_iter().flatten().flatten().map(|entry| entry.path()).collect(),
        };
        let mut children = Vec::new();
        for thread in threads {
            let listed = reader.text(&thread, "children").unwrap_or_default();
            children.extend(listed.split_whitespace().filter_map(|child| child.parse::<i32>().ok()));
        }
        children
    }

    fn scan_children(&self, reader: &mut Reader) -> HashMap<i32, Vec<i32>> {
        let mut children: HashMap<_, Vec<_>> = HashMap::new();
        let entries = fs::read_dir(&self.root).into_iter().flatten().flatten();
        for pid in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
            if let Some(stat) = self.stat(pid, reader) {
                children.entry(stat.parent).or_default().push(pid);
            }
        }
        children
    }

    pub(super) fn directory(&self, pid: impl ToString) -> PathBuf {
        self.root.join(pid.to_string())
    }

    fn process(&self, pid: i32, reader: &mut Reader) -> Option<Process> {
        self.stat(pid, reader).map(|stat| Process { pid, start_ticks: stat.start_ticks })
    }

    fn current_stat(&self, process: &Process, reader: &mut Reader) -> Option<Stat> {
        self.stat(process.pid, reader).filter(|stat| stat.start_ticks == process.start_ticks)
    }

    fn stat(&self, pid: i32, reader: &mut Reader) -> Option<Stat> {
        self.try_stat(pid, reader).ok()
    }

    fn try_stat(&self, pid: i32, reader: &mut Reader) -> io::Result<Stat> {
        parse_stat(reader.bytes(&self.directory(pid).join("stat"))?).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// The machine's memory, or 0 if it cannot be read.
    pub(crate) fn memory_bytes(&self, reader: &mut Reader) -> u64 {
        let mut lines = reader.text(&self.root, "meminfo").unwrap_or_default().lines();
        let kibibytes = lines.find_map(|line| line.strip_prefix("MemTotal:")?.split_whitespace().next());
        kibibytes.and_then(|number| number.parse::<u64>().ok()).unwrap_or(0).saturating_mul(1024)
    }

    /// The number of CPUs, whatever this process is confined to.
    pub(crate) fn cpu_count(&self, reader: &mut Reader) -> usize {
        let lines = reader.text(&self.root, "stat").unwrap_or_default().lines();
        lines.filter(|line| line.starts_with("cpu") && !line.starts_with("cpu ")).count()
    }
}

/// This niceness puts a thread ahead of the tasks on a busy host.
const NICENESS: i32 = -10;

/// Applies `NICENESS` to this thread, and returns whether that was allowed.
pub(super) fn raise_thread_priority() -> bool {
    rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS).is_ok()
}

fn parse_stat(line: &[u8]) -> Option<Stat> {
    // A process names itself, with any bytes, so only the last parenthesis can be trusted.
    let after_name = line.rsplit(|byte| *byte == b')').next()?;
    let fields: Vec<_> = str::from_utf8(after_name).ok()?.split_whitespace().collect();
    // The fields are numbered as in proc_pid_stat(5).
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    let threads = field(20)?;
    Some(Stat {
        // A process whose first thread alone has exited also shows as a zombie.
        exited: matches!(fields[0], "Z" | "X") && threads <= 1,
        parent: field(4)?.try_into().ok()?,
        cpu_ticks: [field(14)?, field(15)?, field(16)?, field(17)?].into_iter().fold(0, u64::saturating_add),
        threads,
        start_ticks: field(22)?,
        rss_pages: field(24)?,
        wait_status: field(52).and_then(|status| status.try_into().ok()),
    })
}

fn ticks_to_nanos(ticks: u64) -> u64 {
    ticks.saturating_mul(1_000_000_000 / rustix::param::clock_ticks_per_second())
}

fn start_time(start_ticks: u64) -> Option<SystemTime> {
    let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?;
    SystemTime::now().checked_sub(uptime)?.checked_add(Duration::from_nanos(ticks_to_nanos(start_ticks)))
}
