//! The output stream and its outbox, fed with made-up lines in place of files.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use bytes::{Buf, BytesMut};
use sidelight_proto::ingest::v1::{Chunk, Identity, OpenStream, OpenStreams, RunRecord, chunk, output_up};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::checkpoint::{Checkpoint, FileId, Mark};
use super::message::Message;
use super::outbox::Outbox;
use super::{OutputConfig, session, stream};
use crate::handoff::ServedAgent;
use crate::link::Link;

/// The most streams that the protocol lets one message open.
const MAX_OFFERED: usize = 1000;

thread_local! {
    static COMPRESSOR: RefCell<zstd::bulk::Compressor<'static>> = RefCell::new(stream::compressor().expect("its settings are valid"));
}

pub struct OutputDelivery {
    messages: mpsc::Receiver<Message>,
    outbox: Option<Outbox>,
    /// Each run's `stdout`, by container id.
    files: HashMap<String, File>,
    _session: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct File {
    run: RunRecord,
    is_offered: bool,
    /// Its id and the offset of its next chunk, once it is open.
    stream: Option<(u64, u64)>,
    /// What is not known to be committed, which begins at `kept_from`.
    kept: BytesMut,
    kept_from: u64,
    /// The newest batch that has any of it.
    sent_in: u64,
    has_ended: bool,
    is_end_sent: bool,
}

impl OutputDelivery {
    pub(crate) fn start(link: Link, identity: Identity) -> Self {
        let (mailbox, messages) = mpsc::channel();
        let session = tokio::spawn(async move {
            let host = watch::Sender::new(Some(ServedAgent {
                identity,
                work_dir: "/dev/null".into(),
                generation: 0,
            }));
            session::keep_connected(Arc::new(OutputConfig::default()), link, host.subscribe(), &mailbox)
                .await;
        });
        Self { messages, outbox: None, files: HashMap::new(), _session: AbortOnDropHandle::new(session) }
    }

    pub fn print(&mut self, run: &RunRecord, bytes: &[u8]) {
        if !self.files.contains_key(&run.container_id) {
            self.files.insert(run.container_id.clone(), File { run: run.clone(), ..File::default() });
        }
        self.files.get_mut(&run.container_id).into_iter().for_each(|file| file.kept.extend_from_slice(bytes));
    }

    pub fn end(&mut self, container_id: &str) {
        self.files.get_mut(container_id).into_iter().for_each(|file| file.has_ended = true);
        self.outbox.iter_mut().for_each(Outbox::resume);
    }

    /// The bytes that have been printed and are not known to be committed.
    pub fn undelivered_bytes(&self) -> usize {
        self.files.values().map(|file| file.kept.len()).sum()
    }

    /// Does what the tailer would do by now.
    pub fn work(&mut self, now: Instant) {
        while let Ok(message) = self.messages.try_recv() {
            self.handle(message, now);
        }
        let Some(outbox) = &mut self.outbox else { return };
        self.files.retain(|_, file| file.forget_committed(outbox));
        let unoffered = self.files.values_mut().filter(|file| !file.is_offered);
        let offer = |file: &mut File| {
            file.is_offered = true;
            OpenStream { run: Some(file.run.clone()), file: "stdout".into(), old: false }
        };
        let streams: Vec<_> = unoffered.take(MAX_OFFERED).map(offer).collect();
        if !streams.is_empty() {
            outbox.uplink.send(output_up::Message::Open(OpenStreams { streams }));
        }
        if outbox.paused_until(now).is_none() && outbox.has_room_for_quiet() {
            self.files.values_mut().for_each(|file| file.send(outbox));
            outbox.send_batch(now);
            outbox.pause(now);
        }
    }

    fn handle(&mut self, message: Message, now: Instant) {
        match message {
            Message::Connected { uplink, .. } => self.outbox = Some(Outbox::new(uplink)),
            Message::Disconnected { .. } => {
                self.outbox = None;
                for file in self.files.values_mut() {
                    (file.is_offered, file.stream, file.is_end_sent, file.sent_in) = (false, None, false, 0);
                }
            }
            Message::Opened(streams) => {
                for opened in streams {
                    match self.files.get_mut(&opened.container_id) {
                        Some(file) if !opened.closed => file.stream = Some((opened.stream_id, opened.offset)),
                        _ => drop(self.files.remove(&opened.container_id)),
                    }
                }
            }
            Message::Committed { sequence, flush_interval } => {
                if let Some(outbox) = &mut self.outbox {
                    outbox.acknowledge(sequence, now);
                    outbox.flush_interval = flush_interval;
                }
            }
            _ => {}
        }
    }
}

impl File {
    /// False once all of it is committed, with its end.
    fn forget_committed(&mut self, outbox: &Outbox) -> bool {
        let Some((_, offset)) = self.stream.filter(|_| outbox.is_committed(self.sent_in)) else {
            return true;
        };
        self.kept.advance((offset - self.kept_from) as usize);
        self.kept_from = offset;
        !self.is_end_sent
    }

    fn send(&mut self, outbox: &mut Outbox) {
        let Some((stream_id, offset)) = self.stream.as_mut().filter(|_| !self.is_end_sent) else { return };
        let unsent = &self.kept[(*offset - self.kept_from) as usize..];
        let pack = |bytes: &[u8]| COMPRESSOR.with_borrow_mut(|zstd| stream::compress(bytes.to_vec(), zstd));
        let data =
            unsent.chunks(stream::SLICE_BYTES).map(|bytes| (bytes.len(), chunk::Body::Data(pack(bytes))));
        for (length, body) in data.chain(self.has_ended.then_some((0, chunk::Body::End(true)))) {
            let end = *offset + length as u64;
            let id = FileId { inode: *stream_id << 20, born_ns: i64::MAX };
            let mark =
                Mark { id, position: end, head: !end, tail: !end, modified_ns: i64::MAX, repeats: false };
            let checkpoint =
                Checkpoint { offset: end, current: Some(mark), ..Checkpoint::default() }.to_bytes();
            outbox.push(Chunk { stream_id: *stream_id, offset: *offset, checkpoint, body: Some(body) });
            (*offset, self.sent_in) = (end, outbox.covering_sequence());
        }
        self.is_end_sent = self.has_ended;
    }
}
