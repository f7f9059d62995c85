//! Events for the tracker, from the threads and tasks around it.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use sidelight_proto::ingest::v1::{RunRecord, UsageWelcome};
use tokio::sync::oneshot;

use crate::agent_poll::Poll;
use crate::kernel::{DockerContainer, LastSample};

/// The most file events that may wait. Further ones are dropped, and the tracker rescans everything.
pub(super) const MAX_FILE_EVENTS: usize = 4096;

pub(crate) enum Event {
    File(WatchEvent),
    Poll(Box<Poll>),
    LastSample(Box<LastSample>),
    /// A container has appeared, and its exit is watched already.
    Docker(Box<DockerContainer>),
    /// Asks for the runs that a hello describes.
    Hello(oneshot::Sender<Vec<RunRecord>>),
    /// `may_lack_runs` is set on the first connection, and when the store has gone back in time.
    Welcome {
        welcome: UsageWelcome,
        may_lack_runs: bool,
    },
    Stop,
}

pub(crate) enum WatchEvent {
    /// A directory was made at this path within the work directory.
    Directory(PathBuf),
    /// The runtime directory of the container with this chain of ids was made, changed or removed.
    Runtime(Vec<String>),
    /// Events were lost.
    Overflow,
}

#[derive(Default)]
struct QueueState {
    file_events: AtomicUsize,
    overflowed: AtomicBool,
}

/// Sending never blocks. File events are limited here, and the others by their senders: one poll
/// and one hello at a time, and one container and one last sample for each run.
#[derive(Clone)]
pub(crate) struct Inbox {
    deliver: Arc<dyn Fn(Event) + Send + Sync>,
    queue: Arc<QueueState>,
}

pub(crate) struct Events {
    receiver: mpsc::Receiver<Event>,
    queue: Arc<QueueState>,
}

pub(crate) fn inbox() -> (Inbox, Events) {
    let (sender, receiver) = mpsc::channel();
    let queue = Arc::<QueueState>::default();
    // A tracker that has stopped needs no events.
    let deliver = Arc::new(move |event| drop(sender.send(event)));
    (Inbox { deliver, queue: queue.clone() }, Events { receiver, queue })
}

impl Inbox {
    /// One that hands each event to a function, in place of a tracker's thread.
    #[cfg(feature = "simulation")]
    pub(crate) fn calling(deliver: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self { deliver: Arc::new(deliver), queue: Arc::default() }
    }

    pub(crate) fn send(&self, event: Event) {
        (self.deliver)(event);
    }

    pub(super) fn send_file(&self, event: WatchEvent) {
        let is_full = self.queue.file_events.load(Ordering::Relaxed) >= MAX_FILE_EVENTS;
        if is_full || matches!(event, WatchEvent::Overflow) {
            self.queue.overflowed.store(true, Ordering::Relaxed);
        } else {
            self.queue.file_events.fetch_add(1, Ordering::Relaxed);
            self.send(Event::File(event));
        }
    }
}

impl Events {
    pub(super) fn next(&self, timeout: Duration) -> Option<Event> {
        if self.queue.overflowed.swap(false, Ordering::Relaxed) {
            return Some(Event::File(WatchEvent::Overflow));
        }
        let event = self.receiver.recv_timeout(timeout).ok()?;
        if matches!(event, Event::File(_)) {
            self.queue.file_events.fetch_sub(1, Ordering::Relaxed);
        }
        Some(event)
    }
}
