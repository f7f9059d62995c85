//! The kernel's view of processes, from `/proc`.

use std::fs;

use rustix::process::{Pid, Signal};

pub(crate) struct Process {
    pid: u32,
    parent: u32,
    pub(crate) user_seconds: f64,
    pub(crate) system_seconds: f64,
    /// What the children that it has waited for used.
    pub(crate) reaped_seconds: f64,
    pub(crate) rss_bytes: u64,
}

impl Process {
    pub(crate) fn read(pid: u32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let after_name: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        // Fields are numbered as in proc(5), where the name is field 2.
        let field = |number: usize| after_name.get(number - 3)?.parse::<u64>().ok();
        let seconds = |ticks: u64| ticks as f64 / rustix::param::clock_ticks_per_second() as f64;
        Some(Self {
            pid,
            parent: field(4)? as u32,
            user_seconds: seconds(field(14)?),
            system_seconds: seconds(field(15)?),
            reaped_seconds: seconds(field(16)? + field(17)?),
            rss_bytes: field(24)? * rustix::param::page_size() as u64,
        })
    }
}

#[derive(Default)]
pub(crate) struct ProcessTable(Vec<Process>);

impl ProcessTable {
    pub(crate) fn read() -> Self {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        Self(entries.filter_map(|entry| Process::read(entry.file_name().to_str()?.parse().ok()?)).collect())
    }

    /// A process and its descendants, parents first.
    pub(crate) fn tree(&self, root: u32) -> Vec<&Process> {
        let mut tree: Vec<_> = self.0.iter().filter(|process| process.pid == root).collect();
        let mut next = 0;
        while let Some(parent) = tree.get(next).map(|process| process.pid) {
            tree.extend(self.0.iter().filter(|process| process.parent == parent && process.pid != root));
            next += 1;
        }
        tree
    }
}

/// Signals `root` and its descendants, provided that it still belongs to the container of `helper`.
pub(crate) fn signal_tree(helper: u32, root: u32, signal: Signal) {
    let table = ProcessTable::read();
    if table.tree(helper).iter().any(|process| process.pid == root) {
        send(table.tree(root), signal);
    }
}

/// Signals all that a launch helper started, and leaves it to write the status.
pub(crate) fn signal_below(helper: u32, signal: Signal) {
    send(ProcessTable::read().tree(helper).into_iter().skip(1), signal);
}

fn send<'a>(processes: impl IntoIterator<Item = &'a Process>, signal: Signal) {
    for pid in processes.into_iter().filter_map(|process| Pid::from_raw(process.pid as i32)) {
        // It may have ended since the table was read.
        let _ = rustix::process::kill_process(pid, signal);
    }
}
