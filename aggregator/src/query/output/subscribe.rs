//! `SubscribeOutput`: a cursor over all committed output, so catching up and following are one loop.

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use async_stream::try_stream;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use lru::LruCache;
use regex::bytes::Regex;
use sidelight_proto::time::{from_ms, to_ms};
use sidelight_proto::v1::subscribe_output_response::Event;
use sidelight_proto::v1::{
    Data, EndReason, Gap, GapReason, Source, SubscribeOutputRequest, SubscribeOutputResponse,
};
use tokio::time::{Instant, timeout, timeout_at};

use super::OutputQueries;
use super::agent_watch::AgentWatch;
use super::attempt::{self, Attempt};
use super::cursor::Cursor;
use super::file::STATE_WAIT;
use super::lines::{self, LineSplitter, MAX_LINE_BYTES};
use super::scan::{ScanEvent, filter_cached, scan};
use crate::codec::{Entry, Piece};
use crate::model::{CallError, Caller, Selection};
use crate::state::output::notification::Chunk;
use crate::state::output::older_tasks;
use crate::state::{Origin, Watcher};
use crate::store::LateTask;

/// A quiet subscription is sent its cursor this often, so that resuming has little to pass over.
const HEARTBEAT: Duration = Duration::from_secs(10);
/// Data is sent in parts of this size, since a stalled subscriber's connection holds several copies of one.
const MAX_RESPONSE_BYTES: usize = 64 << 10;
/// Streams whose last gap and first naming a subscription caches.
const MAX_REMEMBERED: NonZeroUsize = NonZeroUsize::new(1000).unwrap();
/// Once this many open streams have had damage, a subscription calls no stream complete.
const MAX_DAMAGED: usize = 100_000;

type Response = SubscribeOutputResponse;

pub(crate) async fn subscribe(
    service: Arc<OutputQueries>,
    caller: &Caller,
    request: SubscribeOutputRequest,
) -> Result<BoxStream<'static, Result<Response, CallError>>, CallError> {
    let SubscribeOutputRequest { selector, file: files, cursor, since, lines, filter, catch_up_only } =
        request;
    let permit = service.output.admit(caller)?;
    let files = super::files_to_read(files, caller)?;
    let filter = if filter.is_empty() { None } else { Some(lines::compile(filter).await?) };
    let selection = Selection::new(selector, caller, &service.store).await?;

    // The watcher hears of all that is committed after `until` is read.
    let watcher = service.output.feed.watch(&selection.selector);
    let until = service.store.output_state().await?.last_sequence;
    let cursor = match since {
        _ if !cursor.is_empty() => Cursor::parse(&cursor, service.store.id(), until)?,
        Some(since) => Cursor::since(&service, to_ms(since)).await?,
        None => Cursor::after(until),
    };
    let subscription = Subscription {
        service: service.clone(),
        selection,
        files,
        lines: lines || filter.is_some(),
        filter,
        catch_up_only,
        cursor,
        gaps: LruCache::sparse(MAX_REMEMBERED),
        damaged: HashSet::new(),
        late_tasks: LruCache::sparse(MAX_REMEMBERED),
        page_began: Instant::now(),
        last_sent: Instant::now(),
    };
    Ok(super::until_stopping(&service, permit, subscription.responses(watcher, until)))
}

struct Subscription {
    service: Arc<OutputQueries>,
    selection: Selection,
    files: Vec<String>,
    lines: bool,
    filter: Option<Regex>,
    catch_up_only: bool,
    cursor: Cursor,
    /// By stream, the offset after the last gap that was sent, so as not to report it twice.
    gaps: LruCache<i64, u64>,
    /// The open streams in which it has met damage. The store knows of every other kind of gap.
    damaged: HashSet<i64>,
    /// By stream, the sequence number from which a task of its run is selected.
    late_tasks: LruCache<i64, i64>,
    page_began: Instant,
    last_sent: Instant,
}

/// What one sequence number adds to a stream.
struct Step {
    offset: u64,
    line_start: u64,
    archived_ms: Option<i64>,
    event: Event,
}

impl Step {
    async fn of(entry: Entry, from: u64, until: u64) -> Option<Self> {
        let (offset, line_start, archived_ms) =
            (entry.offset, entry.line_start, Some(entry.archived_ms).filter(|ms| *ms > 0));
        entry.piece(from, until).await.map(|piece| Self {
            offset,
            line_start,
            archived_ms,
            event: event(piece),
        })
    }
}

impl Subscription {
    fn responses(
        mut self,
        watcher: Watcher,
        mut until: i64,
    ) -> impl Stream<Item = Result<Response, CallError>> {
        try_stream! {
            yield self.respond(None, None);
            let mut at_hand: Option<Vec<Arc<Chunk>>> = None;
            loop {
                if self.cursor.done() < until {
                    let Self { service, selection, files, cursor, .. } = &self;
                    let needs_store = |chunk: &Arc<Chunk>| older_tasks::may_be_selected(selection, &chunk.origin.run);
                    let page = match at_hand.take().filter(|chunks| !chunks.iter().any(needs_store)) {
                        Some(chunks) => filter_cached(service, selection, files, *cursor, until, &chunks),
                        None => scan(service, selection, files, *cursor, until).await?,
                    };
                    self.page_began = Instant::now();
                    for (sequence, scanned) in page.events {
                        for await response in self.responses_for(sequence, scanned).boxed() {
                            yield response?;
                        }
                    }
                    self.cursor.pass(page.until);
                    until = page.last_loss.map_or(until, |sequence| sequence.max(until));
                } else if self.catch_up_only {
                    yield self.respond(None, None);
                    break;
                } else {
                    let _ = timeout_at(self.last_sent + HEARTBEAT, watcher.notified()).await;
                    let changes = watcher.take();
                    let (first, last) = changes.output.as_ref().map_or((changes.head + 1, until), |notification| (notification.first, notification.last));
                    at_hand = changes.output.and_then(|notification| notification.chunks);
                    self.cursor.pass(first - 1);
                    until = until.max(last);
                    if changes.run_changed && !self.selection.framework_names.is_empty() {
                        self.selection = self.selection.renewed(&self.service.store).await?;
                    }
                }
                if self.last_sent.elapsed() >= HEARTBEAT {
                    yield self.respond(None, None);
                }
            }
        }
    }

    fn respond(&mut self, source: Option<&Source>, event: Option<Event>) -> Response {
        self.last_sent = Instant::now();
        Response {
            cursor: self.cursor.to_text(self.service.store.id()),
            source: source.cloned(),
            event,
            time: None,
        }
    }

    /// The responses for one sequence number, each with the cursor that resumes after it.
    ///
    /// What comes before a selected task is named is passed over, and given at that naming. So it
    /// comes once, whether the subscriber follows or catches up.
    fn responses_for(
        &mut self,
        sequence: i64,
        scanned: ScanEvent,
    ) -> impl Stream<Item = Result<Response, CallError>> {
        try_stream! {
            let done = Cursor::after(sequence);
            let responses = match scanned {
                ScanEvent::Entry(origin, entry) => {
                    if sequence < self.selected_from(&origin).await? {
                        return;
                    }
                    let from = if self.lines || !entry.is_data() { 0 } else { self.sent_until(sequence) };
                    let Some(step) = Step::of(entry, from, u64::MAX).await else { return };
                    self.send(origin, step, done).boxed()
                }
                ScanEvent::End(origin) => {
                    if sequence < self.selected_from(&origin).await? {
                        return;
                    }
                    let Some(step) = self.end(&origin).await? else { return };
                    self.send(origin, step, done).boxed()
                }
                ScanEvent::LateTask(origin, late_task) => {
                    if sequence != self.selected_from(&origin).await? {
                        return;
                    }
                    self.replay(sequence, origin, late_task).boxed()
                }
                ScanEvent::Forgotten(source) => {
                    self.cursor = done;
                    let gap = Gap { reason: GapReason::Expired.into(), ..Gap::default() };
                    yield self.respond(source.as_ref(), Some(Event::Gap(gap)));
                    return;
                }
            };
            for await response in responses {
                yield response?;
            }
        }
    }

    async fn selected_from(&mut self, origin: &Origin) -> Result<i64, CallError> {
        if !self.selection.needs_task() {
            return Ok(0);
        }
        if let Some(sequence) = self.late_tasks.get(&origin.stream) {
            return Ok(*sequence);
        }
        let sequence = self.service.store.first_late_task(origin.stream, self.selection.clone()).await?;
        self.late_tasks.put(origin.stream, sequence);
        Ok(sequence)
    }

    fn sent_until(&self, sequence: i64) -> u64 {
        self.cursor.offset.filter(|_| self.cursor.sequence == sequence).unwrap_or(0)
    }

    /// A stream from its start to where it was at a naming.
    fn replay(
        &mut self,
        sequence: i64,
        origin: Arc<Origin>,
        late_task: LateTask,
    ) -> impl Stream<Item = Result<Response, CallError>> {
        try_stream! {
            let mut offset = self.sent_until(sequence);
            while offset < late_task.size {
                for entry in self.entries(&origin, offset, late_task.size).await? {
                    let from = if self.lines && entry.is_data() { 0 } else { offset };
                    offset = entry.end().min(late_task.size);
                    let Some(step) = Step::of(entry, from, late_task.size).await else { continue };
                    for await response in self.send(origin.clone(), step, Cursor { sequence, offset: Some(offset) }).boxed() {
                        yield response?;
                    }
                }
            }
            let end = if late_task.ended { self.end(&origin).await? } else { None };
            if let Some(step) = end {
                for await response in self.send(origin, step, Cursor::after(sequence)).boxed() {
                    yield response?;
                }
            }
        }
    }

    /// The responses for one step, after which the cursor is at `done`.
    fn send(
        &mut self,
        origin: Arc<Origin>,
        step: Step,
        done: Cursor,
    ) -> impl Stream<Item = Result<Response, CallError>> {
        try_stream! {
            let time = step.archived_ms.map(from_ms);
            let (sequence, sent_until) = (done.sequence, self.sent_until(done.sequence));
            let source = attempt::source(&origin.run, attempt::only_task(&origin.run, &self.selection), &origin.file);

            let pieces = if self.lines { self.line_pieces(&origin, &step, sent_until).await? } else { Vec::new() };
            let count = pieces.len();
            for (index, piece) in pieces.into_iter().enumerate() {
                let Piece::Data(Data { offset, data: bytes }) = piece else {
                    self.cursor = Cursor { sequence, offset: Some(piece.end()) };
                    self.gaps.put(origin.stream, piece.end());
                    if let Piece::Gap(gap) = &piece {
                        self.note_damage(origin.stream, gap);
                    }
                    yield Response { time, ..self.respond(Some(&source), Some(event(piece))) };
                    continue;
                };
                let is_closed = index + 1 < count || !matches!(step.event, Event::Data(_));
                let mut splitter = LineSplitter { offset, bytes, is_closed, filter: self.filter.clone() };
                loop {
                    let (rest, lines) = splitter.next().await?;
                    if lines.is_empty() {
                        break;
                    }
                    splitter = rest;
                    for line in lines {
                        self.cursor = Cursor { sequence, offset: Some(line.offset + line.data.len() as u64) };
                        yield Response { time, ..self.respond(Some(&source), Some(Event::Data(line))) };
                    }
                }
            }

            let mut last = step.event;
            match &mut last {
                // The cursor stays before the unfinished line.
                Event::Data(_) if self.lines => return,
                Event::Data(rest) => {
                    while rest.data.len() > MAX_RESPONSE_BYTES {
                        let part = Data { offset: rest.offset, data: rest.data.split_to(MAX_RESPONSE_BYTES) };
                        rest.offset += MAX_RESPONSE_BYTES as u64;
                        self.cursor = Cursor { sequence, offset: Some(rest.offset) };
                        yield Response { time, ..self.respond(Some(&source), Some(Event::Data(part))) };
                    }
                }
                Event::Gap(gap) => {
                    self.gaps.put(origin.stream, gap.offset + gap.length.unwrap_or(1));
                    self.note_damage(origin.stream, gap);
                }
                Event::End(end) => {
                    end.complete &= self.gaps.pop(&origin.stream).is_none();
                    end.complete &= self.damaged.len() < MAX_DAMAGED && !self.damaged.remove(&origin.stream);
                }
            }
            self.cursor = done;
            yield Response { time, ..self.respond(Some(&source), Some(last)) };
        }
    }

    fn note_damage(&mut self, stream: i64, gap: &Gap) {
        if gap.reason() == GapReason::Damaged && self.damaged.len() < MAX_DAMAGED {
            self.damaged.insert(stream);
        }
    }

    async fn end(&self, origin: &Origin) -> Result<Option<Step>, CallError> {
        let stream = self.service.store.output_stream(origin.run.key(), origin.file.clone()).await?;
        let Some((stream, attempt)) = stream.zip(self.outcome(origin.run.key()).await?) else {
            return Ok(None);
        };
        let end = attempt.end(&origin.file, stream.size, EndReason::RunEnded, stream.whole_from() > 0);
        Ok(Some(Step {
            offset: stream.size,
            line_start: stream.line_start,
            archived_ms: None,
            event: Event::End(end),
        }))
    }

    /// The last byte can come before the word of how the task ended. The wait for that counts from
    /// the run's end or the page's start, so that the waits of many runs do not add up.
    async fn outcome(&self, key: u64) -> Result<Option<Attempt>, CallError> {
        let watcher = self.service.output.feed.watch_run(key);
        loop {
            let Some(run) = self.service.store.runs_by_key(vec![key]).await?.pop() else { return Ok(None) };
            let run =
                older_tasks::add_selected(&self.service.store, &self.selection, &run).await?.unwrap_or(run);
            let attempt = Attempt::new(run, &self.selection);
            let mut wait = STATE_WAIT.saturating_sub(self.page_began.elapsed());
            if let Some(ended_ms) = attempt.run.ended_at_ms() {
                if attempt.task.is_none() || attempt.task_ended_ms().is_some() {
                    return Ok(Some(attempt));
                }
                let Ok(agent_watch) = AgentWatch::new(&self.service, key).await else {
                    return Ok(Some(attempt));
                };
                wait = wait.min(STATE_WAIT.saturating_sub(agent_watch.age(ended_ms)));
            }
            if wait.is_zero() || timeout(wait, watcher.notified()).await.is_err() {
                return Ok(Some(attempt));
            }
        }
    }

    /// A step's data with the unfinished line before it, from `sent_until` on. That line is read from
    /// the store, so a subscriber holds nothing between steps and can resume at any of them.
    async fn line_pieces(
        &self,
        origin: &Origin,
        step: &Step,
        sent_until: u64,
    ) -> Result<Vec<Piece>, CallError> {
        let line_start = lines::piece_start(step.line_start, step.offset);
        let mut offset = line_start.max(sent_until).max(self.gaps.peek(&origin.stream).copied().unwrap_or(0));
        let data = match &step.event {
            Event::Data(Data { data, .. }) => {
                let fills_a_piece = step.offset + data.len() as u64 - line_start >= MAX_LINE_BYTES;
                if !fills_a_piece && memchr::memchr(b'\n', data).is_none() {
                    return Ok(Vec::new());
                }
                let skipped = (offset.saturating_sub(step.offset) as usize).min(data.len());
                Some(Data { offset: step.offset + skipped as u64, data: data.slice(skipped..) })
            }
            _ => None,
        };
        let mut pieces = Vec::new();
        while offset < step.offset {
            for entry in self.entries(origin, offset, step.offset).await? {
                if let Some(piece) = entry.piece(offset, step.offset).await {
                    offset = piece.end();
                    pieces.push(piece);
                }
            }
        }
        pieces.extend(data.map(Piece::Data));
        Ok(lines::join(pieces))
    }

    /// A stream's next entries. If its run has been deleted, that is a gap up to `until`.
    async fn entries(&self, origin: &Origin, offset: u64, until: u64) -> Result<Vec<Entry>, CallError> {
        let page = self.service.archive().page(origin.stream, offset).await?;
        Ok(page.map_or_else(|| vec![Entry::gap(0, GapReason::Expired, Some(until))], |(_, entries)| entries))
    }
}

fn event(piece: Piece) -> Event {
    match piece {
        Piece::Data(data) => Event::Data(data),
        Piece::Gap(gap) => Event::Gap(gap),
    }
}
