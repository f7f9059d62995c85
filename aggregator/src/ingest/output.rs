//! One sidecar's output stream. Batches are checked while those before them are being committed.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use prost::Message;
use sidelight_proto::ingest::v1::{
    Chunk, Identity, OpenStream, OpenedStream, OpenedStreams, OutputBatch, OutputDown, OutputUp,
    OutputWelcome, chunk, output_down, output_up,
};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::{HELLO_TIMEOUT, Ingest, Messages, REPLY_QUEUE, admit};
use crate::codec::{Entry, SMALL_BYTES};
use crate::model::checks::check_record;
use crate::model::{CallError, Caller, StoreError};
use crate::state::output::counters::OutputCounters;
use crate::state::output::links::Link;
use crate::store::output_streams::{Append, AppendKind, Misplaced, OutputCommit};
use crate::store::{FencingToken, offload};

/// Checked messages that may wait for their commit.
const PIPELINE: usize = 8;
/// A commit takes no further batch past this size, so that it holds up usage commits only briefly.
const COMMIT_BYTES: usize = 2 << 20;
/// A commit of more than this is part of a flood.
const FLOOD_BYTES: usize = 32 << 10;
/// Other commits go on until this many times the usual limit is unsealed.
const QUIET_ALLOWANCE: u64 = 4;
/// The interval between polls of whether the sealer has caught up.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A chunk of less than this costs more as a row than for its bytes.
const SMALL_CHUNK_BYTES: u64 = 4 << 10;
/// Roughly what the store takes over each.
const CHUNK_COST: Duration = Duration::from_micros(20);
const KIB_COST: Duration = Duration::from_micros(40);
/// Streams that one write opens, so that it holds up other writes only briefly.
const OPENED_AT_ONCE: usize = 200;
const MAX_STREAMS_PER_OPEN: usize = 1000;
/// Streams that one connection may have open at once.
const MAX_OPEN_STREAMS: usize = 200_000;
const MAX_CHECKPOINT_BYTES: usize = 4096;
const MAX_BATCH_CHUNKS: usize = 50_000;
/// What one batch may unpack to.
const MAX_BATCH_DATA_BYTES: u64 = 256 << 20;

type Replies = mpsc::Sender<Result<OutputDown, CallError>>;

enum Work {
    Open(Vec<OpenStream>),
    Batch(Batch),
}

struct Batch {
    sequence: u64,
    appends: Vec<Append>,
    bytes: usize,
}

impl Ingest {
    pub(crate) fn push_output(
        self: &Arc<Self>,
        caller: Caller,
        inbound: Messages<OutputUp>,
    ) -> Result<Messages<OutputDown>, CallError> {
        let (replies, outbound) = mpsc::channel(REPLY_QUEUE);
        let (service, stream_guard) = (self.clone(), self.peers.stream_guard()?);
        let session = async move { receive(&service, &caller, inbound, &replies).await };
        Ok(stream_guard.hold(self.replies_of(session, outbound)))
    }
}

async fn receive(
    service: &Ingest,
    caller: &Caller,
    mut inbound: Messages<OutputUp>,
    replies: &Replies,
) -> Result<(), CallError> {
    let hello = tokio::time::timeout(HELLO_TIMEOUT, inbound.try_next());
    let Ok(Ok(Some(OutputUp { message: Some(output_up::Message::Hello(hello)) }))) =
        service.shutdown.run_until_cancelled(hello).await.ok_or(StoreError::Closed)?
    else {
        return Err(CallError::invalid_argument("an output stream must open with a hello"));
    };
    let identity = admit(service, caller, hello.identity).await?;
    let (fence, unfinished) = service.store.start_output(identity.clone()).await?;
    let mut session =
        Session { service, identity, fence, replies, open: HashSet::new(), flush_interval: Duration::ZERO };
    let welcome = OutputWelcome { store_id: service.store.id().into(), unfinished };
    session.reply(output_down::Message::Welcome(welcome)).await?;

    let link = service.output.links.connect(fence, replies).ok_or(StoreError::Fenced)?;
    let (checked, work) = mpsc::channel(PIPELINE);
    let receiving = async {
        let failure = tokio::select! {
            outcome = check_messages(&mut inbound, &link, &checked) => outcome.err(),
            () = link.replaced() => Some(StoreError::Fenced.into()),
            () = service.shutdown.cancelled() => Some(StoreError::Closed.into()),
            () = checked.closed() => None,
        };
        drop((checked, link));
        failure.map_or(Ok(()), Err)
    };
    // What was received in good order is committed, whatever came after it.
    let (received, committed) = tokio::join!(receiving, session.commit_all(work));
    committed.and(received)
}

async fn check_messages(
    inbound: &mut Messages<OutputUp>,
    link: &Link,
    checked: &mpsc::Sender<Work>,
) -> Result<(), CallError> {
    let mut last_sequence = 0;
    while let Some(OutputUp { message }) = inbound.try_next().await? {
        let work = match message {
            Some(output_up::Message::Reply(reply)) => {
                link.deliver(reply);
                continue;
            }
            Some(output_up::Message::Open(open)) if open.streams.len() <= MAX_STREAMS_PER_OPEN => {
                Work::Open(open.streams)
            }
            Some(output_up::Message::Batch(batch)) if batch.sequence == last_sequence + 1 => {
                last_sequence = batch.sequence;
                let is_small = data_bytes(&batch).max(batch.encoded_len() as u64) <= SMALL_BYTES as u64;
                Work::Batch(if is_small {
                    check_batch(batch)?
                } else {
                    offload(|| check_batch(batch)).await??
                })
            }
            _ => {
                return Err(CallError::invalid_argument(format!(
                    "after the hello, send replies, opens of at most {MAX_STREAMS_PER_OPEN} streams, or batch {}",
                    last_sequence + 1
                )));
            }
        };
        if checked.send(work).await.is_err() {
            break;
        }
    }
    Ok(())
}

fn data_bytes(batch: &OutputBatch) -> u64 {
    let length = |chunk: &Chunk| match &chunk.body {
        Some(chunk::Body::Data(payload)) => u64::from(payload.length),
        _ => 0,
    };
    batch.chunks.iter().map(length).sum()
}

fn check_batch(batch: OutputBatch) -> Result<Batch, CallError> {
    if batch.chunks.len() > MAX_BATCH_CHUNKS || data_bytes(&batch) > MAX_BATCH_DATA_BYTES {
        return Err(CallError::invalid_argument(format!(
            "a batch may hold {MAX_BATCH_CHUNKS} chunks and unpack to {MAX_BATCH_DATA_BYTES} bytes; send smaller ones"
        )));
    }
    let bytes = batch.encoded_len();
    let appends = batch.chunks.into_iter().map(check_chunk).collect::<Result<_, _>>()?;
    Ok(Batch { sequence: batch.sequence, appends, bytes })
}

fn check_chunk(chunk: Chunk) -> Result<Append, CallError> {
    let Chunk { stream_id, offset, checkpoint, body } = chunk;
    let refuse = |problem: &str| {
        CallError::invalid_argument(format!("the chunk at offset {offset} of stream {stream_id} {problem}"))
    };
    if checkpoint.len() > MAX_CHECKPOINT_BYTES {
        return Err(refuse("has a checkpoint of over 4 KiB"));
    }
    let change = match body {
        Some(chunk::Body::End(true)) => AppendKind::End,
        Some(chunk::Body::Gap(gap)) if gap.length == Some(0) => AppendKind::CheckpointOnly,
        Some(chunk::Body::End(false)) | None => AppendKind::CheckpointOnly,
        Some(body) => {
            let entry = Entry::from_body(offset, body).ok_or_else(|| refuse("has an impossible length"))?;
            let mut line_start = None;
            if entry.is_data() {
                let data = entry.unpack().ok_or_else(|| refuse("does not unpack to its stated length"))?;
                line_start = memchr::memrchr(b'\n', &data).map(|at| offset + at as u64 + 1);
            }
            AppendKind::Entry(entry, line_start)
        }
    };
    Ok(Append { stream: stream_id as i64, offset, checkpoint, change })
}

struct Session<'a> {
    service: &'a Ingest,
    identity: Identity,
    fence: FencingToken,
    replies: &'a Replies,
    /// The streams that this connection has opened, and so may write to.
    open: HashSet<i64>,
    flush_interval: Duration,
}

impl Session<'_> {
    async fn commit_all(&mut self, mut work: mpsc::Receiver<Work>) -> Result<(), CallError> {
        let mut next = work.recv().await;
        while let Some(first) = next.take() {
            match first {
                Work::Open(streams) => self.open(streams).await?,
                Work::Batch(mut batch) => {
                    while next.is_none() && batch.bytes < COMMIT_BYTES {
                        match work.try_recv() {
                            Ok(Work::Batch(more)) => {
                                (batch.sequence, batch.bytes) = (more.sequence, batch.bytes + more.bytes);
                                batch.appends.extend(more.appends);
                            }
                            Ok(open) => next = Some(open),
                            Err(_) => break,
                        }
                    }
                    self.commit(batch).await?;
                }
            }
            if next.is_none() {
                next = work.recv().await;
            }
        }
        Ok(())
    }

    async fn open(&mut self, requests: Vec<OpenStream>) -> Result<(), CallError> {
        if self.open.len() >= MAX_OPEN_STREAMS {
            return Err(CallError::resource_exhausted(format!(
                "a connection may have {MAX_OPEN_STREAMS} streams open; archive fewer files"
            )));
        }
        let (mut usable, mut refused) = (Vec::new(), Vec::new());
        for mut request in requests {
            let fits = self.service.output.refused_paths.admit(&self.identity, &request);
            if fits && request.run.as_mut().is_some_and(check_record) {
                usable.push(request);
            } else {
                let container_id = request.run.unwrap_or_default().container_id;
                refused.push(OpenedStream {
                    container_id,
                    file: request.file,
                    closed: true,
                    ..Default::default()
                });
            }
        }
        let Ingest { store, config, output, .. } = self.service;
        let mut streams = Vec::new();
        for requests in usable.chunks(OPENED_AT_ONCE) {
            let (opened, sequence) =
                store.open_streams(self.fence, requests.to_vec(), config.output.clone()).await?;
            output.feed.committed(sequence);
            requests
                .iter()
                .flat_map(|request| &request.run)
                .for_each(|record| output.feed.run_changed(record));
            streams.extend(opened);
        }
        self.open
            .extend(streams.iter().filter(|stream| !stream.closed).map(|stream| stream.stream_id as i64));
        streams.extend(refused);
        self.reply(output_down::Message::Opened(OpenedStreams { streams })).await
    }

    async fn commit(&mut self, batch: Batch) -> Result<(), CallError> {
        let mut counters = OutputCounters::default();
        for append in &batch.appends {
            if !self.open.contains(&append.stream) {
                return Err(CallError::failed_precondition(format!(
                    "stream {} is not open on this connection; open it first",
                    append.stream
                )));
            }
            match &append.change {
                AppendKind::Entry(entry, _) => counters.count(entry),
                AppendKind::End => _ = self.open.remove(&append.stream),
                AppendKind::CheckpointOnly => {}
            }
        }
        let Ingest { writers, output, .. } = self.service;
        let is_small = |append: &&Append| matches!(&append.change, AppendKind::Entry(entry, _) if entry.span < SMALL_CHUNK_BYTES);
        self.flush_interval = writers.output_pace.note(batch.appends.iter().filter(is_small).count());
        let cost = CHUNK_COST * batch.appends.len() as u32 + KIB_COST * (batch.bytes >> 10) as u32;
        let committed =
            writers.output.commit(OutputCommit { fence: self.fence, appends: batch.appends }, cost).await?;
        let committed = committed.map_err(|Misplaced { stream, offset }| {
            CallError::failed_precondition(format!(
                "a chunk of stream {} begins at offset {offset}, but the stream {} {}; open it again",
                stream.id,
                if stream.ended { "has ended at" } else { "goes on at" },
                stream.size
            ))
        })?;
        output.feed.committed(committed.last_sequence);
        *output.counters.lock() += counters;
        self.reply(output_down::Message::Committed(batch.sequence)).await?;
        self.await_sealing(committed.recent_bytes, batch.bytes).await
    }

    /// Takes no more while too much waits to be sealed, so the rest stays in the sandboxes. A sidecar
    /// that sends a flood stops well before those that send a few lines. It asks the store, since
    /// another aggregator may be the one that seals.
    async fn await_sealing(&self, mut recent_bytes: u64, sent_bytes: usize) -> Result<(), CallError> {
        let Ingest { store, config, disk, shutdown, .. } = self.service;
        let allowance = if sent_bytes > FLOOD_BYTES { 1 } else { QUIET_ALLOWANCE };
        // It rises when the disk gains room, and the sealer then waits for a larger block.
        let limit = || allowance * config.output.max_unsealed_bytes.min(disk.unsealed_limit());
        let began = Instant::now();
        while recent_bytes > limit() && !self.replies.is_closed() {
            // The longer it has taken, the less often a whole cluster's connections ask.
            let pause = (began.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            shutdown.run_until_cancelled(sleep(pause)).await.ok_or(StoreError::Closed)?;
            recent_bytes = store.output_state().await?.recent_bytes;
        }
        Ok(())
    }

    async fn reply(&self, message: output_down::Message) -> Result<(), CallError> {
        let flush_interval_ms = self.flush_interval.as_millis() as u32;
        let sending = self.replies.send(Ok(OutputDown { message: Some(message), flush_interval_ms }));
        let sent = self.service.shutdown.run_until_cancelled(sending).await.ok_or(StoreError::Closed)?;
        sent.map_err(|_| CallError::cancelled("the sidecar has hung up"))
    }
}
