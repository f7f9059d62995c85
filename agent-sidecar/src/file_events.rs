//! The process's one inotify instance. A host allows each user few of them, 128 by default.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
pub(crate) use rustix::fs::inotify::WatchFlags;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags};
use rustix::io::Errno;

/// The buffer holds several hundred events.
const BUFFER_BYTES: usize = 16 << 10;

const SMALLEST_EVENT_BYTES: u64 = 16;

/// The thread sleeps this long after a batch of nothing but writes. The kernel merges repeated events
/// meanwhile, so a task that writes a byte at a time does not wake us for each.
const WRITE_DEBOUNCE: Duration = Duration::from_millis(1);

/// The events by which a name appears in a directory.
pub(crate) const ARRIVAL: WatchFlags = WatchFlags::CREATE.union(WatchFlags::MOVED_TO);

/// What a watcher is told.
#[derive(Clone, Copy, Debug)]
pub(crate) enum FileEvent<'a> {
    /// `what` happened to the entry `name`, which is empty for the watched path itself.
    Changed { name: &'a OsStr, what: WatchFlags },
    /// Events were lost, so anything may have changed.
    Rescan,
    /// The watched path was deleted or unmounted. No event follows.
    Gone,
}

/// Why a path cannot be watched. Callers poll instead.
#[derive(Debug)]
pub(crate) enum WatchError {
    Inotify(InotifyFailure),
    /// The path is missing, say, or may not be read.
    Path,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct InotifyFailure {
    pub(crate) problem: String,
    pub(crate) remedy: &'static str,
}

fn unavailable(error: io::Error) -> InotifyFailure {
    let remedy = "raise the sysctl fs.inotify.max_user_instances";
    InotifyFailure { problem: format!("inotify is unavailable ({error})"), remedy }
}

type Callback = Arc<dyn Fn(FileEvent<'_>) + Send + Sync>;

struct Watcher {
    id: u64,
    interest: WatchFlags,
    callback: Callback,
}

#[derive(Default)]
struct Watchers {
    next_id: u64,
    by_descriptor: HashMap<i32, Vec<Watcher>>,
}

struct Instance {
    inotify: OwnedFd,
    stop: OwnedFd,
    watchers: Mutex<Watchers>,
    /// This is locked while events are on their way from the kernel to the callbacks.
    delivering: Mutex<()>,
}

/// Stops the thread when the last handle and watch are gone.
struct StopGuard(Arc<Instance>);

impl Drop for StopGuard {
    fn drop(&mut self) {
        let _ = rustix::io::write(&self.0.stop, &1u64.to_ne_bytes());
    }
}

/// A handle on the instance. Clones share it.
#[derive(Clone)]
pub(crate) struct FileEvents(Result<Arc<StopGuard>, InotifyFailure>);

impl FileEvents {
    /// Starts the thread. If that fails, every `watch` says why.
    pub(crate) fn start() -> Self {
        Self(Self::spawn().map_err(unavailable))
    }

    /// Returns a handle on which every `watch` fails, as on a host without inotify.
    #[cfg(test)]
    pub(crate) fn switched_off() -> Self {
        Self(Err(unavailable(io::Error::other("switched off"))))
    }

    fn spawn() -> io::Result<Arc<StopGuard>> {
        let instance = Arc::new(Instance {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
            stop: eventfd(0, EventfdFlags::CLOEXEC)?,
            watchers: Mutex::default(),
            delivering: Mutex::default(),
        });
        let guard = Arc::new(StopGuard(instance.clone()));
        thread::Builder::new().name("file-events".into()).spawn(move || instance.serve())?;
        Ok(guard)
    }

    /// Calls `callback` for the events in `interest` until the watch is dropped. Scan the directory
    /// after this returns, or changes made just before are missed.
    ///
    /// Callbacks run one at a time, so they must only forward the event. They may add and drop watches, and
    /// one call can still come just after the drop.
    pub(crate) fn watch(
        &self,
        path: &Path,
        interest: WatchFlags,
        callback: impl Fn(FileEvent<'_>) + Send + Sync + 'static,
    ) -> Result<Watch, WatchError> {
        let guard = self.0.clone().map_err(WatchError::Inotify)?;
        // The lock is held across the call, so that the first event finds its watcher.
        let mut watchers = guard.0.watchers.lock();
        let descriptor = match inotify::add_watch(&guard.0.inotify, path, interest | WatchFlags::MASK_ADD) {
            Ok(descriptor) => descriptor,
            Err(Errno::NOSPC | Errno::NOMEM) => {
                let (problem, remedy) =
                    ("inotify is out of watches".into(), "raise the sysctl fs.inotify.max_user_watches");
                return Err(WatchError::Inotify(InotifyFailure { problem, remedy }));
            }
            Err(_) => return Err(WatchError::Path),
        };
        watchers.next_id += 1;
        let id = watchers.next_id;
        let watcher = Watcher { id, interest, callback: Arc::new(callback) };
        watchers.by_descriptor.entry(descriptor).or_default().push(watcher);
        drop(watchers);
        Ok(Watch { guard, descriptor, id })
    }
}

/// Ends the watch when dropped.
pub(crate) struct Watch {
    guard: Arc<StopGuard>,
    descriptor: i32,
    id: u64,
}

impl Watch {
    /// Returns once every earlier event has reached its watchers. A callback must not call it.
    pub(crate) fn flush(&self) {
        self.guard.0.deliver();
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let instance = &self.guard.0;
        let mut watchers = instance.watchers.lock();
        let Some(sharing) = watchers.by_descriptor.get_mut(&self.descriptor) else { return };
        let removed = sharing.extract_if(.., |watcher| watcher.id == self.id).next();
        if sharing.is_empty() {
            watchers.by_descriptor.remove(&self.descriptor);
            let _ = inotify::remove_watch(&instance.inotify, self.descriptor);
        }
        // The callback may own other watches, whose drop takes the lock.
        drop(watchers);
        drop(removed);
    }
}

impl Instance {
    fn serve(&self) {
        loop {
            let mut ready = [&self.stop, &self.inotify].map(|fd| PollFd::new(fd, PollFlags::IN));
            if poll(&mut ready, None).is_ok() && !ready[0].revents().is_empty() {
                return;
            }
            if self.deliver() == ReadFlags::MODIFY {
                thread::sleep(WRITE_DEBOUNCE);
            }
        }
    }

    /// Delivers the events that are queued now, and says which kinds there were.
    fn deliver(&self) -> ReadFlags {
        let _delivering = self.delivering.lock();
        let mut buffer = [MaybeUninit::uninit(); BUFFER_BYTES];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        let mut kinds = ReadFlags::empty();
        // The events are counted, because under a flood the queue need never be empty.
        let mut events = rustix::io::ioctl_fionread(&self.inotify).unwrap_or(u64::MAX) / SMALLEST_EVENT_BYTES;
        while events > 0 || !reader.is_buffer_empty() {
            let Ok(event) = reader.next() else { break };
            events = events.saturating_sub(1);
            kinds |= event.events();
            self.dispatch(&event);
        }
        kinds
    }

    fn dispatch(&self, event: &inotify::Event<'_>) {
        let mut watchers = self.watchers.lock();
        let callback = |watcher: &Watcher| watcher.callback.clone();
        let (notification, callbacks): (_, Vec<_>) = if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
            (FileEvent::Rescan, watchers.by_descriptor.values().flatten().map(callback).collect())
        } else if event.events().contains(ReadFlags::IGNORED) {
            let ended = watchers.by_descriptor.remove(&event.wd()).unwrap_or_default();
            (FileEvent::Gone, ended.iter().map(callback).collect())
        } else {
            let what = WatchFlags::from_bits_truncate(event.events().bits()) & WatchFlags::ALL_EVENTS;
            let name = OsStr::from_bytes(event.file_name().map_or(&[], |name| name.to_bytes()));
            let sharing = watchers.by_descriptor.get(&event.wd()).into_iter().flatten();
            let interested = sharing.filter(|watcher| watcher.interest.intersects(what));
            (FileEvent::Changed { name, what }, interested.map(callback).collect())
        };
        drop(watchers);
        for callback in callbacks {
            callback(notification);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::sync::mpsc::{self, Receiver};

    use super::*;

    fn listen(events: &FileEvents, path: &Path, interest: WatchFlags) -> (Watch, Receiver<String>) {
        let (sender, received) = mpsc::channel();
        let watch = events.watch(path, interest, move |event| {
            let _ = sender.send(match event {
                FileEvent::Changed { name, .. } => name.to_string_lossy().into_owned(),
                other => format!("{other:?}"),
            });
        });
        (watch.unwrap(), received)
    }

    fn next(received: &Receiver<String>) -> String {
        received.recv_timeout(Duration::from_secs(60)).unwrap()
    }

    #[test]
    fn watchers_of_one_directory_hear_their_own_events_and_outlive_each_other() {
        let (events, dir) = (FileEvents::start(), tempfile::tempdir().unwrap());
        let (creations, created) = listen(&events, dir.path(), WatchFlags::CREATE);
        let (_deletions, deleted) = listen(&events, dir.path(), WatchFlags::DELETE);
        for name in ["a", "b"] {
            fs::write(dir.path().join(name), "").unwrap();
            assert_eq!(next(&created), name);
        }
        drop(creations);
        fs::remove_file(dir.path().join("b")).unwrap();
        dir.close().unwrap();
        assert_eq!([next(&deleted), next(&deleted), next(&deleted)], ["b", "a", "Gone"]);
    }

    #[test]
    fn an_overflow_tells_every_watcher_to_rescan() {
        let limit = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
        let (events, busy, quiet) =
            (FileEvents::start(), tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (_quiet, received) = listen(&events, quiet.path(), WatchFlags::CREATE);
        let gate = Arc::new(Mutex::new(()));
        let shut = gate.lock();
        let stalled = gate.clone();
        let _busy = events.watch(busy.path(), WatchFlags::MODIFY, move |_| drop(stalled.lock())).unwrap();
        // Two files, because the kernel merges an event with an equal one before it.
        let files = ["a", "b"].map(|name| fs::File::create(busy.path().join(name)).unwrap());
        for count in 0..limit.trim().parse::<usize>().unwrap() + BUFFER_BYTES / 16 {
            rustix::io::pwrite(&files[count % 2], b"x", 0).unwrap();
        }
        drop(shut);
        assert_eq!(next(&received), "Rescan");
    }

    #[test]
    fn a_missing_path_is_told_apart_from_missing_inotify() {
        let dir = tempfile::tempdir().unwrap();
        let watch = |events: FileEvents| events.watch(&dir.path().join("absent"), WatchFlags::CREATE, |_| ());
        assert!(matches!(watch(FileEvents::start()), Err(WatchError::Path)));
        assert!(matches!(watch(FileEvents::switched_off()), Err(WatchError::Inotify(_))));
    }
}
