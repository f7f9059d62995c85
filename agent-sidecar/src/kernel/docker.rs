//! Finds the cgroups of Docker containers, whose paths hold Docker's id and not Mesos's.
//!
//! An engine may put a container under any parent, so a thread watches the whole cgroup tree. The runtime
//! enters a container's root some milliseconds before it starts the task there. The thread matches the
//! container in that time, so that even a task which exits at once has its last sample.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use parking_lot::{Condvar, Mutex};
use sidelight_proto::ingest::run_key;
use sidelight_proto::time::now_ms;

use super::mounts::{Owner, engine_id, identify};
use super::process::raise_thread_priority;
use super::{Cgroups, ExitTarget, Network, Probe, Proc, Reader};
use crate::file_events::{FileEvents, InotifyFailure, Watch, WatchError, WatchFlags};

/// The most cgroups that are searched. Those below a run's own do not count.
const MAX_CGROUPS: usize = 8192;

/// An unmatched container is retried after this fraction of its age, within the bounds.
const AGE_PER_RETRY_DELAY: u32 = 200;
const MIN_RETRY_DELAY: Duration = Duration::from_millis(4);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);

/// The intervals between listings of the whole tree, with inotify and without.
const RESCAN_INTERVAL: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// How many of a container's processes are looked at, oldest first. Some may have called `chroot`.
const MAX_INSPECTED: usize = 16;

/// How many runs are remembered to have had their container.
const MAX_MATCHED: usize = 4096;

/// Where to look, and for what.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DockerScope {
    pub(crate) cgroup_mount: PathBuf,
    /// The parent of the Mesos containerizer's cgroups, which are not searched.
    pub(crate) mesos_parent: PathBuf,
    /// Where a container sees its sandbox.
    pub(crate) sandbox_mount: PathBuf,
}

/// A container that is a run's.
#[derive(Debug)]
pub(crate) struct DockerContainer {
    pub(crate) container_id: String,
    /// The end of the sandbox's path, or all of it.
    pub(crate) sandbox: PathBuf,
    pub(crate) probe: Probe,
    /// When its cgroup was made. `None` if that was before the search began.
    pub(crate) appeared_at_ms: Option<i64>,
}

impl DockerContainer {
    pub(crate) fn target(&self) -> ExitTarget {
        ExitTarget {
            key: run_key(&self.container_id),
            probe: self.probe.clone(),
            runtime_dir: None,
            is_docker: true,
        }
    }
}

/// What the search has come across, which explains why a container is not found.
#[derive(Clone, Debug, Default)]
pub(crate) struct SearchStatus {
    pub(crate) saw_container: bool,
    /// A container had no process that we could see.
    pub(crate) saw_hidden: bool,
    pub(crate) has_matched: bool,
    /// The limit on cgroups, if the tree has more.
    pub(crate) cut_at: Option<usize>,
    pub(crate) watch_failure: Option<InotifyFailure>,
}

#[derive(Default)]
struct Mailbox {
    /// The watched cgroups whose children have changed.
    changed: HashSet<PathBuf>,
    is_stopping: bool,
    status: SearchStatus,
}

#[derive(Default)]
struct Shared {
    mailbox: Mutex<Mailbox>,
    wake: Condvar,
}

/// A handle on the thread, which ends when this is dropped.
pub(crate) struct DockerSearch(Arc<Shared>);

impl DockerSearch {
    /// Returns the containers that exist now. `deliver` is given each later one, and must not block.
    pub(crate) fn start(
        scope: DockerScope,
        proc: Proc,
        events: FileEvents,
        deliver: impl Fn(DockerContainer) + Send + 'static,
    ) -> io::Result<(Self, Vec<DockerContainer>)> {
        let shared = Arc::<Shared>::default();
        let mut searcher = Searcher {
            cgroups: Cgroups::at(&scope.cgroup_mount),
            scope,
            proc,
            events,
            reader: Reader::default(),
            shared: shared.clone(),
            tree: BTreeMap::new(),
            matched: VecDeque::new(),
            status: SearchStatus::default(),
        };
        searcher.rescan(None);
        let found = searcher.examine_due();
        thread::Builder::new().name("docker-search".into()).spawn(move || searcher.serve(deliver))?;
        Ok((Self(shared), found))
    }

    pub(crate) fn status(&self) -> SearchStatus {
        self.0.mailbox.lock().status.clone()
    }
}

impl Drop for DockerSearch {
    fn drop(&mut self) {
        self.0.mailbox.lock().is_stopping = true;
        self.0.wake.notify_one();
    }
}

struct Node {
    inode: u64,
    watch: Option<Watch>,
    role: Role,
}

enum Role {
    /// It may come to hold containers. So may a container that is no run's, if an engine runs in it.
    Parent,
    /// It is named like a container.
    Unmatched {
        seen: Instant,
        appeared_at_ms: Option<i64>,
        due: Instant,
    },
    Run(String),
}

struct Searcher {
    scope: DockerScope,
    cgroups: Cgroups,
    proc: Proc,
    events: FileEvents,
    reader: Reader,
    shared: Arc<Shared>,
    /// The key is the path within the hierarchy, so that a cgroup's descendants follow it.
    tree: BTreeMap<PathBuf, Node>,
    /// The runs whose containers have gone, oldest first.
    matched: VecDeque<String>,
    status: SearchStatus,
}

impl Searcher {
    fn serve(mut self, deliver: impl Fn(DockerContainer)) {
        raise_thread_priority();
        let mut scanned = Instant::now();
        loop {
            let delay = if self.status.watch_failure.is_some() { POLL_INTERVAL } else { RESCAN_INTERVAL };
            let due = self.unmatched().map(|(_, due)| due).fold(scanned + delay, Instant::min);
            let mut mailbox = self.shared.mailbox.lock();
            let is_idle = |mailbox: &mut Mailbox| mailbox.changed.is_empty() && !mailbox.is_stopping;
            self.shared.wake.wait_while_until(&mut mailbox, is_idle, due);
            if mailbox.is_stopping {
                return;
            }
            let changed = std::mem::take(&mut mailbox.changed);
            drop(mailbox);
            for path in changed {
                self.list(&path, Some(now_ms()));
            }
            if scanned.elapsed() >= delay {
                // Whatever is new was made after the last scan.
                self.rescan(Some(now_ms() - scanned.elapsed().as_millis() as i64));
                scanned = Instant::now();
            }
            self.examine_due().into_iter().for_each(&deliver);
        }
    }

    fn rescan(&mut self, appeared_at_ms: Option<i64>) {
        self.cgroups = Cgroups::at(&self.scope.cgroup_mount);
        (self.status.cut_at, self.status.watch_failure) = (None, None);
        self.tree.entry(PathBuf::new()).or_insert(Node { inode: 0, watch: None, role: Role::Parent });
        for path in self.tree.keys().cloned().collect::<Vec<_>>() {
            self.list(&path, appeared_at_ms);
        }
    }

    /// Brings the tree up to date with the children of one cgroup, and with all below the new ones.
    fn list(&mut self, path: &Path, appeared_at_ms: Option<i64>) {
        let Some(directory) = self.cgroups.root().map(|root| root.join(path)) else { return };
        match self.tree.get(path) {
            None | Some(Node { role: Role::Run(_), .. }) => return,
            Some(Node { watch: None, .. }) => self.watch(path, &directory),
            Some(_) => {}
        }
        // An error, such as running out of descriptors, says nothing about the children.
        let Ok(entries) = fs::read_dir(directory) else { return };
        let is_searched = |entry: &fs::DirEntry| {
            entry.file_type().is_ok_and(|kind| kind.is_dir())
                && (path != self.scope.mesos_parent || engine_id(&entry.file_name()).is_some())
        };
        let entries = entries.flatten().filter(is_searched);
        let children: BTreeMap<_, _> =
            entries.map(|entry| (path.join(entry.file_name()), entry.ino())).collect();
        let is_gone = |(child, node): &(&PathBuf, &Node)| {
            child.parent() == Some(path) && children.get(*child) != Some(&node.inode)
        };
        for gone in self.subtree(path).filter(is_gone).map(|(child, _)| child.clone()).collect::<Vec<_>>() {
            self.remove(&gone);
        }
        for (child, inode) in children {
            if self.tree.contains_key(&child) {
                continue;
            }
            if self.tree.len() >= MAX_CGROUPS {
                self.status.cut_at = Some(MAX_CGROUPS);
                return;
            }
            let now = Instant::now();
            let role = match child.file_name().and_then(engine_id) {
                Some(_) => Role::Unmatched { seen: now, appeared_at_ms, due: now },
                None => Role::Parent,
            };
            self.tree.insert(child.clone(), Node { inode, watch: None, role });
            self.list(&child, appeared_at_ms);
        }
    }

    fn watch(&mut self, path: &Path, directory: &Path) {
        let (shared, changed) = (self.shared.clone(), path.to_owned());
        let interest = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::ONLYDIR;
        let watch = self.events.watch(directory, interest, move |_| {
            shared.mailbox.lock().changed.insert(changed.clone());
            shared.wake.notify_one();
        });
        match watch {
            Ok(watch) => _ = self.tree.entry(path.to_owned()).and_modify(|node| node.watch = Some(watch)),
            Err(WatchError::Path) => {}
            Err(WatchError::Inotify(failure)) => self.status.watch_failure = Some(failure),
        }
    }

    fn subtree<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a PathBuf, &'a Node)> {
        self.tree.range(path.to_owned()..).take_while(move |(below, _)| below.starts_with(path))
    }

    fn remove(&mut self, path: &Path) {
        for below in self.subtree(path).map(|(below, _)| below.clone()).collect::<Vec<_>>() {
            if let Some(Node { role: Role::Run(container_id), .. }) = self.tree.remove(&below) {
                self.matched.push_back(container_id);
            }
        }
        self.matched.drain(..self.matched.len().saturating_sub(MAX_MATCHED));
    }

    fn unmatched(&self) -> impl Iterator<Item = (&PathBuf, Instant)> {
        self.tree.iter().filter_map(|(path, node)| match node.role {
            Role::Unmatched { due, .. } => Some((path, due)),
            _ => None,
        })
    }

    /// A task can start more containers with its own mounts, as `--volumes-from` does. So a run's
    /// container is the oldest that has its sandbox, and it never gets a second.
    fn examine_due(&mut self) -> Vec<DockerContainer> {
        let now = Instant::now();
        let due: Vec<_> =
            self.unmatched().filter(|(_, due)| *due <= now).map(|(path, _)| path.clone()).collect();
        let mut claims: Vec<_> =
            due.into_iter().filter_map(|path| Some((self.examine(&path)?, path))).collect();
        claims.sort_by_key(|(container, _)| container.probe.process);
        let mut found = Vec::new();
        for (container, path) in claims {
            let id = &container.container_id;
            let is_taken = self.matched.contains(id)
                || self.tree.values().any(|node| matches!(&node.role, Role::Run(run) if run == id));
            if let Some(node) = self.tree.get_mut(&path).filter(|_| !is_taken) {
                (node.role, node.watch, self.status.has_matched) = (Role::Run(id.clone()), None, true);
                found.push(container);
            }
        }
        self.shared.mailbox.lock().status.clone_from(&self.status);
        found
    }

    fn examine(&mut self, path: &Path) -> Option<DockerContainer> {
        let (node, reader) = (self.tree.get_mut(path)?, &mut self.reader);
        let Role::Unmatched { seen, appeared_at_ms, due } = &mut node.role else { return None };
        let (appeared_at_ms, own_id) = (*appeared_at_ms, engine_id(path.file_name()?)?);
        let pids =
            self.cgroups.find(path).and_then(|cgroup| cgroup.pids(reader, |name| engine_id(name).is_none()));
        let processes = self.proc.oldest_first(pids.unwrap_or_default(), reader);
        let age = processes.first().map_or(Duration::ZERO, |first| first.age()).max(seen.elapsed());
        *due = Instant::now() + (age / AGE_PER_RETRY_DELAY).clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
        self.status.saw_container = true;
        if processes.is_empty() {
            // Anonymous memory goes with its processes, so some are there.
            let sample = self.cgroups.find(path)?.read(reader, &mut Default::default());
            self.status.saw_hidden |= sample.rss_bytes > Some(0);
        }

        let (owner, inspected) = processes.iter().take(MAX_INSPECTED).find_map(|process| {
            let mountinfo = reader.bytes(&self.proc.directory(process.pid).join("mountinfo")).ok()?;
            let owner = identify(mountinfo, own_id, &self.scope.sandbox_mount);
            (owner != Owner::Unknown).then_some((owner, *process))
        })?;
        // The runtime's own first processes may have exited since they were listed.
        let process =
            processes.into_iter().find(|process| !self.proc.has_exited(process, reader)).unwrap_or(inspected);
        node.role = Role::Parent;
        let Owner::Run { container_id, sandbox, borrows_network } = owner else { return None };
        let network = Network::of(&process, &self.proc, reader).filter(|_| !borrows_network);
        // Only now has the runtime made the cgroup in every hierarchy.
        let probe = Probe { cgroup: Some(self.cgroups.find(path)?), process: Some(process), network };
        Some(DockerContainer { container_id, sandbox, probe, appeared_at_ms })
    }
}
