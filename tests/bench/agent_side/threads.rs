//! What a process's threads have used, in finer units than its clock ticks.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::process::Process;

/// It remembers threads that have gone, so look more often than an idle thread lives.
pub(super) struct Threads {
    pid: u32,
    by_id: HashMap<String, Thread>,
}

struct Thread {
    name: String,
    cpu_nanos: u64,
    /// The times that it was given a CPU.
    turns: u64,
}

impl Threads {
    pub(super) fn of(process: &Process) -> Self {
        Self { pid: process.id(), by_id: HashMap::new() }
    }

    pub(super) fn look(&mut self) -> Result<()> {
        for entry in fs::read_dir(format!("/proc/{}/task", self.pid))?.flatten() {
            let read = |name| fs::read_to_string(entry.path().join(name));
            let (Ok(name), Ok(figures)) = (read("comm"), read("schedstat")) else { continue };
            let figures = figures.split_whitespace().map(str::parse).collect::<Result<Vec<u64>, _>>()?;
            let [cpu_nanos, _, turns] = figures.try_into().ok().context("an odd schedstat file")?;
            let thread = Thread { name: name.trim().into(), cpu_nanos, turns };
            self.by_id.insert(entry.file_name().to_string_lossy().into(), thread);
        }
        ensure!(!self.cpu().is_zero(), "this kernel gives no CPU time in /proc/PID/task/TID/schedstat");
        Ok(())
    }

    pub(super) fn cpu(&self) -> Duration {
        Duration::from_nanos(self.by_id.values().map(|thread| thread.cpu_nanos).sum())
    }

    /// How often the threads with these names have run.
    pub(super) fn turns(&self, names: &[&str]) -> u64 {
        self.by_id.values().filter(|thread| names.contains(&&*thread.name)).map(|thread| thread.turns).sum()
    }

    /// The calls of `read` and its kin that the whole process has made.
    pub(super) fn reads(&self) -> Result<u64> {
        self.figure("io", "syscr:")
    }

    /// What is resident now, less the pages of the program's file and its libraries.
    pub(super) fn private_mib(&self) -> Result<f64> {
        Ok(self.figure("status", "RssAnon:")? as f64 / 1024.0)
    }

    fn figure(&self, file: &str, key: &str) -> Result<u64> {
        let figures = fs::read_to_string(format!("/proc/{}/{file}", self.pid))?;
        let value = figures.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
        Ok(value.with_context(|| format!("no {key} in /proc/PID/{file}"))?.parse()?)
    }
}
