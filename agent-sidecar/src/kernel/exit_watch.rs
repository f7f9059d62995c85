//! Takes each run's last sample, on a thread that does nothing else.
//!
//! Mesos removes a cgroup, or waits for the launch helper, only when its next poll finds that the
//! helper has exited. That leaves from no time to a second in which the totals can still be read.
//! Docker's cgroups go sooner: under systemd, within a millisecond or so of becoming empty.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::buffer::spare_capacity;
use rustix::event::{EventfdFlags, epoll, eventfd};
use sidelight_mesos::checkpoint;
use sidelight_proto::ingest::v1::Sample;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::SampleSource;

use super::process::raise_thread_priority;
use super::{Cgroup, FdCache, MemoryRecord, Probe, Proc, Process, Reader};

/// The interval between readings of a cgroup that is being killed, which can still use CPU.
const KILL_INTERVAL: Duration = Duration::from_millis(2);

/// The interval between readings of an empty cgroup, and between searches for a new run's executor.
const IDLE_INTERVAL: Duration = Duration::from_millis(20);

/// The interval between polls of a process that has no pidfd, or of a cgroup that outlives its helper.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// How long an empty cgroup is watched if nobody removes it.
pub(crate) const EMPTY_CGROUP_TIMEOUT: Duration = Duration::from_secs(1);

/// How long the shorter intervals apply.
const FAST_POLL_PERIOD: Duration = Duration::from_secs(1);

/// How long a new run's executor is looked for. Fetching its files can take longer, but a run is
/// then sampled as usual.
const EXECUTOR_SEARCH_TIMEOUT: Duration = Duration::from_secs(5);

/// A cgroup that goes as soon as it is empty is also read after each such fraction of its age, until that
/// reaches `FAST_POLL_PERIOD`. A last sample that comes too late then costs a short run 2% and not all.
const AGE_PER_READING: u32 = 50;

/// The epoll token of the wake-up descriptor. A watch's id is its run's key without the lowest bit. That is
/// the token of its helper, and with the bit set, of its early signal.
const WAKE: u64 = u64::MAX;
const EARLY_SIGNAL: u64 = 1;

/// A run whose end is awaited.
pub(crate) struct ExitTarget {
    pub(crate) key: u64,
    pub(crate) probe: Probe,
    /// Where the launch helper writes the executor's exit status.
    pub(crate) runtime_dir: Option<PathBuf>,
    /// Its cgroup goes as soon as it is empty.
    pub(crate) is_docker: bool,
}

/// What could be read at a run's end.
#[derive(Debug, Default)]
pub(crate) struct LastSample {
    pub(crate) key: u64,
    pub(crate) exited_at_ms: i64,
    pub(crate) counters: Sample,
    /// The CPU counter is the cgroup's own, and was read after the cgroup was seen empty.
    pub(crate) exact: bool,
    /// It says that nothing was killed only if that was read after the exit.
    pub(crate) memory: MemoryRecord,
    pub(crate) exit_code: Option<i32>,
}

enum Command {
    Watch(Box<ExitTarget>),
    Exited(u64),
    Forget(u64),
    Stop,
}

/// A handle on the thread, which ends when this is dropped. At most a few commands for each run
/// can be waiting.
pub(crate) struct ExitWatch {
    commands: mpsc::Sender<Command>,
    wake: Arc<OwnedFd>,
    has_priority: Arc<OnceLock<bool>>,
}

impl ExitWatch {
    /// `deliver` is called once for each run, and must not block.
    pub(crate) fn start(
        proc: Proc,
        empty_timeout: Duration,
        deliver: impl Fn(LastSample) + Send + 'static,
    ) -> io::Result<Self> {
        let wake = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &wake, epoll::EventData::new_u64(WAKE), epoll::EventFlags::IN)?;
        let (commands, inbox) = mpsc::channel();
        let kernel = Kernel { proc, epoll, empty_timeout, reader: Reader::default(), sees_pids: false };
        let watcher = Watcher { kernel, watches: HashMap::new(), timed: HashSet::new() };
        let has_priority = Arc::new(OnceLock::new());
        let (woken, outcome) = (wake.clone(), has_priority.clone());
        thread::Builder::new().name("last-sample".into()).spawn(move || {
            outcome.get_or_init(raise_thread_priority);
            watcher.serve(&inbox, &woken, deliver)
        })?;
        Ok(Self { commands, wake, has_priority })
    }

    /// Whether the thread was refused a higher priority than the tasks'.
    pub(crate) fn lacks_priority(&self) -> bool {
        self.has_priority.get() == Some(&false)
    }

    /// Does nothing for a run that is watched already.
    pub(crate) fn watch(&self, target: ExitTarget) {
        self.send(Command::Watch(Box::new(target)));
    }

    /// Reports the exit of a run whose helper cannot be watched.
    pub(crate) fn exited(&self, key: u64) {
        self.send(Command::Exited(key));
    }

    pub(crate) fn forget(&self, key: u64) {
        self.send(Command::Forget(key));
    }

    fn send(&self, command: Command) {
        // Both fail only if the thread has gone, and runs then end by their other signs.
        let _ = self.commands.send(command);
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }
}

impl Drop for ExitWatch {
    fn drop(&mut self) {
        self.send(Command::Stop);
    }
}

struct Kernel {
    proc: Proc,
    epoll: OwnedFd,
    empty_timeout: Duration,
    reader: Reader,
    /// A container's processes have been seen. From another pid namespace every
    /// version 1 cgroup looks empty, so until then emptiness proves nothing.
    sees_pids: bool,
}

struct Watcher {
    kernel: Kernel,
    watches: HashMap<u64, WatchedRun>,
    /// The watches that have a `due` time.
    timed: HashSet<u64>,
}

impl Watcher {
    fn serve(mut self, inbox: &mpsc::Receiver<Command>, wake: &OwnedFd, deliver: impl Fn(LastSample)) {
        let mut ready = Vec::with_capacity(64);
        loop {
            let due = self.timed.iter().filter_map(|id| self.watches.get(id)?.due).min();
            let timeout = due.and_then(|due| due.saturating_duration_since(Instant::now()).try_into().ok());
            ready.clear();
            // An interrupted wait just gives no events.
            let _ = epoll::wait(&self.kernel.epoll, spare_capacity(&mut ready), timeout.as_ref());
            for token in ready.iter().map(|event| event.data.u64()).filter(|token| *token != WAKE) {
                self.on_exit(watch_id(token), token & EARLY_SIGNAL != 0);
            }
            let _ = rustix::io::read(wake, &mut [0; 8]);
            for command in inbox.try_iter() {
                match command {
                    Command::Watch(target) => self.add(*target),
                    Command::Exited(key) => self.on_exit(watch_id(key), false),
                    Command::Forget(key) => drop(self.watches.remove(&watch_id(key))),
                    Command::Stop => return,
                }
            }
            self.serve_timed(&deliver);
        }
    }

    fn on_exit(&mut self, id: u64, is_early_signal: bool) {
        let Some(watch) = self.watches.get_mut(&id) else { return };
        if is_early_signal {
            watch.read_tree(&mut self.kernel);
            watch.read_cgroup(&mut self.kernel);
        } else {
            watch.begin_closing(&mut self.kernel);
            self.timed.insert(id);
        }
    }

    fn add(&mut self, target: ExitTarget) {
        let id = watch_id(target.key);
        self.watches.entry(id).or_insert_with(|| WatchedRun::new(target, &mut self.kernel));
        self.timed.insert(id);
    }

    fn serve_timed(&mut self, deliver: &impl Fn(LastSample)) {
        let now = Instant::now();
        self.timed.retain(|id| {
            let Some(watch) = self.watches.get_mut(id) else { return false };
            if watch.due.is_some_and(|due| due <= now) {
                watch.due = watch.step(&mut self.kernel).map(|delay| Instant::now() + delay);
            }
            let is_timed = watch.due.is_some();
            if !is_timed
                && watch.exited.is_some()
                && let Some(watch) = self.watches.remove(id)
            {
                deliver(watch.last);
            }
            is_timed
        });
    }
}

fn watch_id(key: u64) -> u64 {
    key & !EARLY_SIGNAL
}

struct WatchedRun {
    target: ExitTarget,
    helper: Option<OwnedFd>,
    /// What tells of the end a moment before the helper exits. Without a cgroup it is the helper's child,
    /// which covers the times when Mesos waits for the helper before we have read it. For a Docker container
    /// it is `cgroup.events`, which systemd also watches, and after which it removes the cgroup.
    early_signal: Option<OwnedFd>,
    seeks_executor_until: Option<Instant>,
    exited: Option<Instant>,
    empty_since: Option<Instant>,
    due: Option<Instant>,
    last: LastSample,
}

impl WatchedRun {
    fn new(target: ExitTarget, kernel: &mut Kernel) -> Self {
        let (id, now) = (watch_id(target.key), Instant::now());
        let helper = target.probe.process.and_then(|process| kernel.await_exit(&process, id));
        // A process that was confirmed, or found in the cgroup, is in a pid namespace that we see.
        kernel.sees_pids |= target.probe.process.is_some();
        let is_tree = target.probe.cpu_source() == Some(SampleSource::ProcessTree);
        let docker_cgroup = target.probe.cgroup.as_ref().filter(|_| target.is_docker);
        let early_signal = docker_cgroup.and_then(|cgroup| kernel.await_empty(cgroup, id | EARLY_SIGNAL));
        Self {
            seeks_executor_until: (is_tree && helper.is_some()).then(|| now + EXECUTOR_SEARCH_TIMEOUT),
            last: LastSample { key: target.key, ..LastSample::default() },
            target,
            helper,
            early_signal,
            exited: None,
            empty_since: None,
            due: Some(now),
        }
    }

    /// Does what is due, and returns the delay until more is, if ever.
    fn step(&mut self, kernel: &mut Kernel) -> Option<Duration> {
        if self.exited.is_some() {
            return self.read_closing(kernel);
        }
        let process = self.target.probe.process?;
        if self.helper.is_none() && kernel.proc.has_exited(&process, &mut kernel.reader) {
            self.begin_closing(kernel);
            return self.read_closing(kernel);
        }
        let poll = self.helper.is_none().then_some(POLL_INTERVAL);
        if self.target.is_docker {
            return [poll, self.read_young(&process, kernel)].into_iter().flatten().min();
        }
        if poll.is_some() {
            return poll;
        }
        if let Some(child) =
            self.seeks_executor_until.and_then(|_| kernel.proc.first_child(&process, &mut kernel.reader))
        {
            self.early_signal = kernel.await_exit(&child, self.target.key | EARLY_SIGNAL);
            return None;
        }
        self.seeks_executor_until.filter(|until| Instant::now() < *until).map(|_| IDLE_INTERVAL)
    }

    /// Returns the delay until the next reading, or `None` once the usual samples are close enough.
    fn read_young(&mut self, process: &Process, kernel: &mut Kernel) -> Option<Duration> {
        let delay = Some((process.age() / AGE_PER_READING).max(IDLE_INTERVAL))
            .filter(|delay| *delay < FAST_POLL_PERIOD)?;
        let counters =
            self.target.probe.cgroup.as_ref()?.counters(&mut kernel.reader, &mut FdCache::default());
        if counters.cpu_nanos.is_some() {
            self.last.counters = counters;
        }
        Some(delay)
    }

    fn begin_closing(&mut self, kernel: &mut Kernel) {
        if self.exited.is_some() {
            return;
        }
        self.read_tree(kernel);
        self.read_cgroup(kernel);
        let now = Instant::now();
        (self.helper, self.early_signal, self.exited, self.due) = (None, None, Some(now), Some(now));
        self.last.exited_at_ms = now_ms();
        // A helper that was killed has written no status, but has one of its own.
        let helper = self.target.probe.process;
        let own_status = helper.and_then(|process| kernel.proc.wait_status(&process, &mut kernel.reader));
        let written = |directory| checkpoint::exit(directory).and_then(|exit| exit.code);
        let runtime_dir = self.target.runtime_dir.as_deref();
        self.last.exit_code =
            runtime_dir.and_then(|directory| written(directory).or(own_status.map(checkpoint::exit_code)));
    }

    fn read_tree(&mut self, kernel: &mut Kernel) {
        kernel.reader.forget_processes();
        if self.target.probe.cpu_source() == Some(SampleSource::ProcessTree)
            && let Some(tree) =
                self.target.probe.process.and_then(|process| kernel.proc.tree(&process, &mut kernel.reader))
        {
            self.last.counters.cpu_nanos = self.last.counters.cpu_nanos.max(Some(tree.cpu_nanos));
        }
    }

    /// Looks whether the cgroup is empty, and only then reads it.
    fn read_cgroup(&mut self, kernel: &mut Kernel) {
        let Some(cgroup) = &self.target.probe.cgroup else { return };
        let populated = cgroup.is_populated(&mut kernel.reader);
        let counters = cgroup.counters(&mut kernel.reader, &mut FdCache::default());
        let memory = cgroup.memory_record(&mut kernel.reader);

        let is_v1 = matches!(cgroup, Cgroup::V1 { .. });
        kernel.sees_pids |= is_v1 && populated == Some(true);
        match populated {
            Some(true) => self.empty_since = None,
            Some(false) => self.empty_since = self.empty_since.or_else(|| Some(Instant::now())),
            None => {}
        }
        if counters.cpu_nanos.is_some() {
            self.last.exact = self.empty_since.is_some() && (kernel.sees_pids || !is_v1);
            self.last.counters = counters;
        }
        self.last.memory.peak_bytes = self.last.memory.peak_bytes.max(memory.peak_bytes);
        self.last.memory.oom_killed = self.last.memory.oom_killed.max(memory.oom_killed);
    }

    /// Reads on until the cgroup goes: what is left in it can use CPU while it is killed.
    fn read_closing(&mut self, kernel: &mut Kernel) -> Option<Duration> {
        self.read_cgroup(kernel);
        if self.target.probe.cgroup.as_ref().is_none_or(Cgroup::is_gone) {
            return None;
        }
        match self.empty_since.map(|since| since.elapsed()) {
            Some(empty) if empty >= kernel.empty_timeout => None,
            // A process leaves the list a moment before it has freed its memory.
            Some(empty) if empty >= IDLE_INTERVAL => Some(IDLE_INTERVAL),
            _ if self.exited.is_some_and(|exited| exited.elapsed() >= FAST_POLL_PERIOD) => {
                Some(POLL_INTERVAL)
            }
            _ => Some(KILL_INTERVAL),
        }
    }
}

impl Kernel {
    fn await_exit(&mut self, process: &Process, token: u64) -> Option<OwnedFd> {
        let pidfd = self.proc.pidfd(process, &mut self.reader)?;
        let once = epoll::EventFlags::IN | epoll::EventFlags::ONESHOT;
        epoll::add(&self.epoll, &pidfd, epoll::EventData::new_u64(token), once).ok()?;
        Some(pidfd)
    }

    fn await_empty(&self, cgroup: &Cgroup, token: u64) -> Option<OwnedFd> {
        let Cgroup::V2 { directory, .. } = cgroup else { return None };
        let events = File::open(directory.join("cgroup.events")).ok()?;
        let each_change = epoll::EventFlags::PRI | epoll::EventFlags::ET;
        epoll::add(&self.epoll, &events, epoll::EventData::new_u64(token), each_change).ok()?;
        Some(events.into())
    }
}
