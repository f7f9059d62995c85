//! Batches chunks for one connection, and limits how much is unacknowledged.
//!
//! A quiet file's next line waits behind all that was sent before it. So the window for busy files
//! is only as wide as the link can drain quickly, and quiet files may go beyond it.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use sidelight_proto::ingest::v1::sandbox_reply::Result as Answer;
use sidelight_proto::ingest::v1::{Chunk, OutputBatch, OutputUp, SandboxReply, chunk, output_up};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

/// The window's limits, in bytes before compression.
const MIN_WINDOW: usize = 512 << 10;
pub(super) const MAX_WINDOW: usize = 8 << 20;

/// How far beyond the window quiet files may go.
pub(super) const HEADROOM: usize = 1 << 20;

/// The window narrows when acknowledgements take this much longer than the quickest did.
const TOLERATED_DELAY: Duration = Duration::from_millis(100);

/// The longest that an aggregator may ask for lines to be left.
const MAX_FLUSH_INTERVAL: Duration = Duration::from_secs(5);

/// A file that grows by this much between two reads could rotate away in a pause, so there is none for a while.
const BUSY_CHUNK_BYTES: usize = 64 << 10;
const BUSY_FOR: Duration = Duration::from_secs(60);

const FULL_BATCH: usize = 512 << 10;

/// What a chunk counts for besides its data, so that tiny chunks are bounded too.
const CHUNK_OVERHEAD: usize = 256;

/// The sending side of a connection. A permit is held until its message has been taken up.
#[derive(Clone)]
pub(super) struct Uplink(pub(super) UnboundedSender<(OutputUp, Option<OwnedSemaphorePermit>)>);

impl Uplink {
    /// On a dead connection the message is dropped. The next one starts from the store's positions.
    pub(super) fn send(&self, message: output_up::Message) {
        let _ = self.0.send((OutputUp { message: Some(message) }, None));
    }

    pub(super) fn reply(&self, request_id: u64, answer: Answer, permit: Option<OwnedSemaphorePermit>) {
        let reply = output_up::Message::Reply(SandboxReply { request_id, result: Some(answer) });
        let _ = self.0.send((OutputUp { message: Some(reply) }, permit));
    }
}

struct Sent {
    sequence: u64,
    bytes: usize,
    at: Instant,
}

pub(super) struct Outbox {
    pub(super) uplink: Uplink,
    chunks: Vec<Chunk>,
    batch_bytes: usize,
    /// The number of the last batch that was sent.
    sequence: u64,
    unacknowledged: VecDeque<Sent>,
    /// The size of those batches and of the one being filled.
    bytes: usize,
    window: usize,
    min_delay: Duration,
    /// As the aggregator last stated it.
    pub(super) flush_interval: Duration,
    /// Something has been sent since the last pause.
    has_sent: bool,
    /// One of its chunks was large.
    has_sent_much: bool,
    /// No pause begins before this.
    busy_until: Option<Instant>,
    paused_until: Option<Instant>,
}

impl Outbox {
    pub(super) fn new(uplink: Uplink) -> Self {
        Self {
            uplink,
            chunks: Vec::new(),
            batch_bytes: 0,
            sequence: 0,
            unacknowledged: VecDeque::new(),
            bytes: 0,
            window: MIN_WINDOW,
            min_delay: Duration::MAX,
            flush_interval: Duration::ZERO,
            has_sent: false,
            has_sent_much: false,
            busy_until: None,
            paused_until: None,
        }
    }

    /// Every file is drained. If that took a batch, new lines gather for the flush interval.
    pub(super) fn pause(&mut self, now: Instant) {
        if mem::take(&mut self.has_sent_much) {
            self.busy_until = Some(now + BUSY_FOR);
        }
        if mem::take(&mut self.has_sent) && self.busy_until.is_none_or(|until| now >= until) {
            self.paused_until = Some(now + self.flush_interval.min(MAX_FLUSH_INTERVAL));
        }
    }

    pub(super) fn resume(&mut self) {
        self.paused_until = None;
    }

    /// The end of the pause, if there is one at `now`.
    pub(super) fn paused_until(&self, now: Instant) -> Option<Instant> {
        self.paused_until.filter(|until| now < *until)
    }

    pub(super) fn has_room_for_busy(&self) -> bool {
        self.bytes < self.window
    }

    pub(super) fn has_room_for_quiet(&self) -> bool {
        self.bytes < self.window + HEADROOM
    }

    pub(super) fn batch_is_full(&self) -> bool {
        self.batch_bytes >= FULL_BATCH
    }

    pub(super) fn push(&mut self, chunk: Chunk) {
        let data =
            if let Some(chunk::Body::Data(payload)) = &chunk.body { payload.length as usize } else { 0 };
        self.has_sent_much |= data >= BUSY_CHUNK_BYTES;
        self.batch_bytes += data + CHUNK_OVERHEAD;
        self.bytes += data + CHUNK_OVERHEAD;
        self.chunks.push(chunk);
    }

    /// The batch whose acknowledgement covers all that has been pushed.
    pub(super) fn covering_sequence(&self) -> u64 {
        self.sequence + u64::from(!self.chunks.is_empty())
    }

    pub(super) fn is_committed(&self, sequence: u64) -> bool {
        sequence < self.unacknowledged.front().map_or(self.sequence + 1, |oldest| oldest.sequence)
    }

    pub(super) fn send_batch(&mut self, now: Instant) {
        if self.chunks.is_empty() {
            return;
        }
        (self.sequence, self.has_sent) = (self.sequence + 1, true);
        let (sequence, chunks) = (self.sequence, mem::take(&mut self.chunks));
        self.unacknowledged.push_back(Sent { sequence, bytes: mem::take(&mut self.batch_bytes), at: now });
        self.uplink.send(output_up::Message::Batch(OutputBatch { sequence, chunks }));
    }

    pub(super) fn acknowledge(&mut self, sequence: u64, now: Instant) {
        let was_needed = self.bytes >= self.window / 2;
        while let Some(sent) = self.unacknowledged.pop_front_if(|sent| sent.sequence <= sequence) {
            let delay = now.saturating_duration_since(sent.at);
            self.min_delay = self.min_delay.min(delay);
            self.bytes -= sent.bytes;
            if delay > self.min_delay + TOLERATED_DELAY {
                self.window = self.window.saturating_sub(sent.bytes / 2).max(MIN_WINDOW);
            } else if was_needed {
                self.window = (self.window + sent.bytes).min(MAX_WINDOW);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use sidelight_proto::ingest::v1::Payload;

    use super::*;

    fn fill_and_acknowledge(outbox: &mut Outbox, delay: Duration) -> usize {
        let (now, mut sent) = (Instant::now(), 0);
        while outbox.has_room_for_busy() {
            let payload = Payload { length: (64 << 10) - CHUNK_OVERHEAD as u32, ..Payload::default() };
            outbox.push(Chunk { body: Some(chunk::Body::Data(payload)), ..Chunk::default() });
            outbox.send_batch(now);
            sent += 64 << 10;
        }
        assert!(outbox.has_room_for_quiet() && !outbox.is_committed(outbox.covering_sequence()));
        outbox.acknowledge(outbox.covering_sequence(), now + delay);
        sent
    }

    #[test]
    fn the_window_widens_on_a_quick_link_and_narrows_when_a_queue_builds_up() {
        let mut outbox = Outbox::new(Uplink(tokio::sync::mpsc::unbounded_channel().0));
        let mut rounds = |delay_ms| -> Vec<_> {
            (0..8).map(|_| fill_and_acknowledge(&mut outbox, Duration::from_millis(delay_ms))).collect()
        };
        let (quick, slow) = (rounds(5), rounds(500));
        assert_eq!([quick[0], quick[7], slow[7]], [MIN_WINDOW, MAX_WINDOW, MIN_WINDOW]);
    }
}
