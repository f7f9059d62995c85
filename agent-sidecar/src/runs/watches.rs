//! The watches that tell of new sandboxes and of changes in runtime directories.
//!
//! An agent can hold 100,000 finished sandboxes, so only the parts of the work directory that were
//! used lately are watched. A run elsewhere shows in the runtime directory or the agent's API.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use lru::LruCache;
use sidelight_mesos::layout::{CONTAINERS, LATEST, LEVELS, Sandbox, nest};

use super::inbox::{Inbox, WatchEvent};
use crate::file_events::{ARRIVAL, FileEvent, FileEvents, InotifyFailure, Watch, WatchError, WatchFlags};

/// The most watches in the work directory. Those of the executors used longest ago go first.
const MAX_WORK_WATCHES: NonZeroUsize = NonZeroUsize::new(2048).unwrap();

/// The most frameworks that are watched from the start, before they launch anything.
const MAX_IDLE_FRAMEWORKS: usize = 256;

/// The number of components in the path of `frameworks`. Watches down to there are never given up.
const FRAMEWORKS_DEPTH: usize = 3;

const SANDBOX_DEPTH: usize = 2 * LEVELS.len();

/// The files in a runtime directory that tell us something.
const RUNTIME_FILES: [&str; 5] = ["config", "pid", "status", "termination", CONTAINERS];

pub(crate) struct Watches {
    pub(super) events: FileEvents,
    pub(super) inbox: Inbox,
    /// These are on the work directory down to `FRAMEWORKS_DEPTH`, by path within it.
    top: HashMap<PathBuf, Watch>,
    /// These are on the directories below that.
    recent: LruCache<PathBuf, Watch>,
    /// These are on containers' runtime directories, by their chain of ids.
    containers: HashMap<Vec<String>, Watch>,
    /// These are on the directories that hold those, by the chain of their parent.
    listings: HashMap<Vec<String>, Watch>,
    /// This is on the nearest directory above the runtime directory, while that is missing.
    above_runtime: Option<Watch>,
    /// Why inotify last failed us.
    pub(super) failure: Option<InotifyFailure>,
}

impl Watches {
    pub(crate) fn new(events: FileEvents, inbox: Inbox) -> Self {
        let (top, containers, listings) = Default::default();
        let recent = LruCache::new(MAX_WORK_WATCHES);
        Self { events, inbox, top, recent, containers, listings, above_runtime: None, failure: None }
    }

    /// Drops every watch, for when they may no longer be on the right directories.
    pub(super) fn clear(&mut self) {
        *self = Self::new(self.events.clone(), self.inbox.clone());
    }

    pub(super) fn sees_runtime_dir(&self) -> bool {
        self.listings.contains_key([].as_slice())
    }

    /// Returns once all that has happened is in the inbox. Any one watch will do, as they share a queue.
    pub(super) fn flush(&self) {
        self.listings.get([].as_slice()).into_iter().for_each(Watch::flush);
    }

    pub(super) fn sees_work_dir(&self) -> bool {
        self.top.contains_key(Path::new(""))
    }

    /// Whether file events tell of new sandboxes.
    pub(super) fn sees_new_sandboxes(&self) -> bool {
        self.sees_work_dir() && self.failure.is_none()
    }

    /// Watches the top of the work directory, down to some of its frameworks' executors.
    pub(super) fn watch_work_dir(&mut self, work_dir: &Path) {
        self.watch_level(work_dir, Path::new(""));
        self.watch_level(work_dir, Path::new(LEVELS[0]));
        let mut frameworks = Vec::new();
        for agent in subdirectories(work_dir, Path::new(LEVELS[0])) {
            self.watch_level(work_dir, &agent);
            self.watch_level(work_dir, &agent.join(LEVELS[1]));
            let room = MAX_IDLE_FRAMEWORKS - frameworks.len();
            frameworks.extend(subdirectories(work_dir, &agent.join(LEVELS[1])).take(room));
        }
        for framework in frameworks {
            self.watch_level(work_dir, &framework.join(LEVELS[2]));
        }
    }

    /// Watches for more runs of a sandbox's executor, and more executors of its framework.
    pub(super) fn watch_siblings(&mut self, work_dir: &Path, sandbox: &Path) {
        for directory in sandbox.ancestors().skip(1).step_by(2).take(2) {
            self.watch_level(work_dir, directory);
        }
    }

    /// Watches a new directory and those that are in it already, and gives the sandboxes there.
    pub(super) fn descend(&mut self, work_dir: &Path, path: &Path, found: &mut Vec<Sandbox>) {
        let depth = path.iter().count();
        if depth == SANDBOX_DEPTH {
            found.extend(Sandbox::from_path(path));
            return;
        }
        // A watch under this name is on a directory that has since been removed.
        self.top.remove(path);
        self.recent.pop(path);
        self.watch_level(work_dir, path);
        if depth % 2 == 1
            && depth > FRAMEWORKS_DEPTH
            && let Some(parent) = path.parent()
        {
            // A framework's or an executor's directory was watched only for this one to appear.
            self.recent.pop(parent);
        }
        for below in subdirectories(work_dir, path) {
            self.descend(work_dir, &below, found);
        }
    }

    fn watch_level(&mut self, work_dir: &Path, path: &Path) {
        if self.top.contains_key(path) || self.recent.get(path).is_some() {
            return;
        }
        let (inbox, parent, depth) = (self.inbox.clone(), path.to_owned(), path.iter().count());
        let watch = self.watch(&work_dir.join(path), ARRIVAL, move |event| match event {
            FileEvent::Changed { name, .. } if leads_to_sandbox(depth, name) => {
                inbox.send_file(WatchEvent::Directory(parent.join(name)))
            }
            FileEvent::Rescan => inbox.send_file(WatchEvent::Overflow),
            FileEvent::Gone if depth == 0 => inbox.send_file(WatchEvent::Overflow),
            _ => {}
        });
        let Some(watch) = watch else { return };
        if depth <= FRAMEWORKS_DEPTH {
            self.top.insert(path.to_owned(), watch);
        } else {
            self.recent.put(path.to_owned(), watch);
        }
    }

    /// Watches for containers within the one with this chain of ids, or for top-level ones if it is empty.
    /// Returns the chains of those that are there, or `None` if they cannot be listed.
    pub(super) fn list_runtime(&mut self, runtime_dir: &Path, chain: &[String]) -> Option<Vec<Vec<String>>> {
        let directory = nest(runtime_dir, chain).join(CONTAINERS);
        let with = |chain: &[String], name: &OsStr| [chain, &[name.to_string_lossy().into_owned()]].concat();
        if !self.listings.contains_key(chain) {
            let (inbox, parent) = (self.inbox.clone(), chain.to_vec());
            let watch = self.watch(&directory, ARRIVAL | WatchFlags::DELETE, move |event| match event {
                FileEvent::Changed { name, .. } => inbox.send_file(WatchEvent::Runtime(with(&parent, name))),
                _ if parent.is_empty() => inbox.send_file(WatchEvent::Overflow),
                _ => {}
            });
            self.listings.extend(watch.map(|watch| (chain.to_vec(), watch)));
        }
        Some(fs::read_dir(directory).ok()?.flatten().map(|entry| with(chain, &entry.file_name())).collect())
    }

    /// Watches one container's runtime directory. With an empty chain that is the agent's own, in
    /// which `containers` appears only at the first launch.
    pub(super) fn watch_container(&mut self, runtime_dir: &Path, chain: &[String]) {
        if self.containers.contains_key(chain) {
            return;
        }
        if chain.is_empty() {
            self.above_runtime = self.await_directory(runtime_dir);
        }
        let (inbox, owned) = (self.inbox.clone(), chain.to_vec());
        let watch = self.watch(&nest(runtime_dir, chain), ARRIVAL | WatchFlags::MODIFY, move |event| {
            if matches!(event, FileEvent::Changed { name, .. } if RUNTIME_FILES.iter().any(|file| name == *file)) {
                inbox.send_file(WatchEvent::Runtime(owned.clone()));
            }
        });

        self.containers.extend(watch.map(|watch| (chain.to_vec(), watch)));
    }

    /// The agent makes its runtime directory only at its first launch, which is again so after every boot.
    fn await_directory(&mut self, runtime_dir: &Path) -> Option<Watch> {
        let awaited =
            runtime_dir.ancestors().take_while(|path| matches!(path.try_exists(), Ok(false))).last()?;
        let (inbox, awaited_name) = (self.inbox.clone(), awaited.file_name()?.to_owned());
        let watch = self.watch(awaited.parent()?, ARRIVAL, move |event| {
            if matches!(event, FileEvent::Changed { name, .. } if name == awaited_name) {
                inbox.send_file(WatchEvent::Runtime(Vec::new()));
            }
        });
        // It may have been made before the watch was set.
        if awaited.exists() {
            self.inbox.send_file(WatchEvent::Runtime(Vec::new()));
        }
        watch
    }

    pub(super) fn is_watching_container(&self, chain: &[String]) -> bool {
        self.containers.contains_key(chain)
    }

    /// Drops the watches on a container's runtime directory and on those within it.
    pub(super) fn forget_container(&mut self, chain: &[String]) {
        self.containers.retain(|watched, _| !watched.starts_with(chain));
        self.listings.retain(|watched, _| !watched.starts_with(chain));
    }

    fn watch(
        &mut self,
        path: &Path,
        interest: WatchFlags,
        callback: impl Fn(FileEvent<'_>) + Send + Sync + 'static,
    ) -> Option<Watch> {
        let watch = self.events.watch(path, interest | WatchFlags::ONLYDIR, callback);
        if let Err(WatchError::Inotify(failure)) = &watch {
            self.failure = Some(failure.clone());
        }
        watch.ok()
    }
}

/// Whether an entry of a directory at this depth can lead to a sandbox.
fn leads_to_sandbox(depth: usize, name: &OsStr) -> bool {
    if depth.is_multiple_of(2) {
        name == LEVELS[depth / 2]
    } else {
        depth + 1 < SANDBOX_DEPTH || name != LATEST
    }
}

/// The directories in one of the work directory's that can lead to a sandbox. Links are left out.
pub(super) fn subdirectories(work_dir: &Path, path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let (path, depth) = (path.to_owned(), path.iter().count());
    let entries = fs::read_dir(work_dir.join(&path)).into_iter().flatten().flatten();
    let directories = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let names = directories.map(|entry| entry.file_name());
    names.filter(move |name| leads_to_sandbox(depth, name)).map(move |name| path.join(name))
}

/// Every sandbox, read from the disk as it is asked for.
pub(super) fn all_sandboxes(work_dir: &Path) -> Box<dyn Iterator<Item = Sandbox> + Send> {
    let mut paths: Box<dyn Iterator<Item = PathBuf> + Send> = Box::new(std::iter::once(PathBuf::new()));
    for level in LEVELS {
        let work_dir = work_dir.to_owned();
        paths = Box::new(paths.flat_map(move |path| subdirectories(&work_dir, &path.join(level))));
    }
    Box::new(paths.filter_map(|path| Sandbox::from_path(&path)))
}
