//! Wakes the tailer at file events.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

use super::checkpoint::FileId;
use super::follower::Arrivals;
use super::message::Message;
use super::schedule::Key;
use crate::file_events::{ARRIVAL, FileEvent, FileEvents, Watch, WatchError, WatchFlags};
use crate::sandbox::Directory;

const CHANGE: WatchFlags = ARRIVAL
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MOVE_SELF);

/// However often it is woken, it has at most one message of each kind in the mailbox.
pub(super) struct Waker {
    key: Key,
    woken: AtomicBool,
    replaced: AtomicBool,
    mailbox: mpsc::Sender<Message>,
}

impl Waker {
    pub(super) fn new(key: Key, mailbox: mpsc::Sender<Message>) -> Arc<Self> {
        Arc::new(Self { key, woken: AtomicBool::new(false), replaced: AtomicBool::new(false), mailbox })
    }

    pub(super) fn wake(&self) {
        if !self.woken.swap(true, Ordering::AcqRel) {
            let _ = self.mailbox.send(Message::Wake(self.key));
        }
    }

    fn note_replacement(&self) {
        if !self.replaced.swap(true, Ordering::AcqRel) {
            let _ = self.mailbox.send(Message::Replaced);
        }
    }

    /// Returns whether it was woken. Call it before reading the files.
    pub(super) fn rearm(&self) -> bool {
        self.replaced.store(false, Ordering::Release);
        self.woken.swap(false, Ordering::AcqRel)
    }
}

/// Watches one name in a directory, and the names of its rotations.
pub(super) struct NameWatch {
    directory: FileId,
    watch: Watch,
    arrivals: Arc<Mutex<Arrivals>>,
}

impl NameWatch {
    pub(super) fn new(
        events: &FileEvents,
        directory: &Directory,
        name: &str,
        waker: Arc<Waker>,
    ) -> Result<Self, WatchError> {
        let arrivals = Arc::new(Mutex::new(Arrivals { epoch: fastrand::u64(..), count: 0 }));
        let (counted, followed) = (arrivals.clone(), name.to_owned());
        let watch = events.watch(&directory.pinned_path(), CHANGE, move |event| {
            match event {
                FileEvent::Changed { name, what } => {
                    match name.as_encoded_bytes().strip_prefix(followed.as_bytes()) {
                        Some([]) if what.intersects(ARRIVAL) => {
                            counted.lock().count += 1;
                            waker.note_replacement();
                        }
                        Some([] | [b'.', ..]) => {}
                        _ if name.is_empty() => {}
                        _ => return,
                    }
                }
                FileEvent::Rescan => counted.lock().epoch = fastrand::u64(..),
                FileEvent::Gone => {}
            }
            waker.wake();
        })?;
        Ok(Self {
            directory: FileId::of(&directory.metadata().map_err(|_| WatchError::Path)?),
            watch,
            arrivals,
        })
    }

    pub(super) fn is_on(&self, directory: &Directory) -> bool {
        directory.metadata().is_ok_and(|metadata| FileId::of(&metadata) == self.directory)
    }

    pub(super) fn arrivals(&self) -> Arrivals {
        self.watch.flush();
        *self.arrivals.lock()
    }
}
