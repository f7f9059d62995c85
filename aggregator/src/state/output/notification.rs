//! What a watcher has been told of output and has yet to take.
//!
//! Small chunks come with the notification, shared among all who get them, so following a task that prints
//! lines takes no query. For all else, and once a watcher falls behind, a notification only says where to look.

use std::sync::Arc;

use crate::codec::Entry;
use crate::model::Run;
use crate::store::Activity;
use crate::store::output_activity::SmallChunk;

/// What an entry is taken to cost in memory, beside its bytes.
pub(crate) const ENTRY_BYTES: usize = 100;

/// What the chunks that wait for one watcher may take.
const MAX_BYTES: usize = 64 << 10;

pub(crate) struct Chunk {
    pub(crate) origin: Arc<Origin>,
    pub(crate) entry: Entry,
}

#[derive(Clone)]
pub(crate) struct Notification {
    /// The watcher's output is all between these sequence numbers, both included.
    pub(crate) first: i64,
    pub(crate) last: i64,
    /// All of that output, if it is at hand. Each stream's is in order.
    pub(crate) chunks: Option<Vec<Arc<Chunk>>>,
    bytes: usize,
}

impl Notification {
    pub(crate) fn between(first: i64, last: i64) -> Self {
        Self { first, last, chunks: None, bytes: 0 }
    }

    pub(crate) fn of(run: &Arc<Run>, activity: Activity) -> Self {
        let sizes = activity.chunks.iter().flatten().map(|chunk| chunk.entry.bytes.len() + ENTRY_BYTES);
        let bytes = sizes.sum();
        let share = |SmallChunk { stream, file, entry }| {
            Arc::new(Chunk { origin: Arc::new(Origin { stream, run: run.clone(), file }), entry })
        };
        let chunks = activity.chunks.filter(|_| bytes <= MAX_BYTES);
        let chunks = chunks.map(|chunks| chunks.into_iter().map(share).collect());
        Self { first: activity.first, last: activity.last, chunks, bytes }
    }

    pub(crate) fn add(&mut self, more: &Self) {
        (self.first, self.last) = (self.first.min(more.first), self.last.max(more.last));
        self.bytes = self.bytes.saturating_add(more.bytes);
        match self.chunks.as_mut().zip(more.chunks.as_ref()) {
            Some((chunks, more)) if self.bytes <= MAX_BYTES => chunks.extend_from_slice(more),
            _ => self.chunks = None,
        }
    }
}

/// The newest entries of the one stream that a reader follows, as far as notifications have brought them.
#[derive(Default)]
pub(crate) struct Lookahead {
    /// `None` once anything has happened that only the store can tell.
    entries: Option<Vec<Entry>>,
}

impl Lookahead {
    pub(crate) fn receive(&mut self, notification: &Notification, stream: i64) {
        // Entries that were not taken go too, which bounds them.
        let chunks =
            notification.chunks.as_ref().filter(|_| self.entries.as_ref().is_some_and(Vec::is_empty));
        self.entries = chunks.map(|chunks| {
            chunks
                .iter()
                .filter(|chunk| chunk.origin.stream == stream)
                .map(|chunk| chunk.entry.clone())
                .collect()
        });
    }

    /// The entries from `offset` to the newest that the feed has told of. Without any, read the store.
    pub(crate) fn take(&mut self, offset: u64) -> Option<Vec<Entry>> {
        let mut entries = self.entries.replace(Vec::new())?;
        entries.retain(|entry| entry.end() > offset);
        (entries.first()?.offset <= offset).then_some(entries)
    }
}

/// A stream that the subscription selects.
pub(crate) struct Origin {
    pub(crate) stream: i64,
    pub(crate) run: Arc<Run>,
    pub(crate) file: String,
}
