//! One file of one run, read from the archive or else from its sandbox.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sidelight_proto::ingest::v1::sandbox_reply::Result as Answer;
use sidelight_proto::ingest::v1::sandbox_request::Action;
use sidelight_proto::ingest::v1::{FilePart, ReadFile};
use sidelight_proto::v1::GapReason;
use tokio::time::{Instant, timeout_at};

use super::agent_watch::AgentWatch;
use super::attempt::Attempt;
use super::sandbox_fallback::SandboxFallback;
use super::{OutputQueries, run_deleted};
use crate::codec::{Entry, MAX_DATA_BYTES, output_entry};
use crate::model::{CallError, ErrorKind, OutputPolicy, STANDARD_FILES, Selection};
use crate::state::Watcher;
use crate::state::output::notification::Lookahead;

/// How long a connected sidecar gets to begin archiving a file before the sandbox is read instead.
const OPEN_WAIT: Duration = Duration::from_secs(10);
/// A run that started or ended longer ago than this has no more updates on their way.
const FRESH: Duration = Duration::from_secs(30);
/// A logger can drain its pipe for a moment after the container has gone.
const DRAIN_TIME: Duration = Duration::from_secs(2);
/// How often a followed sandbox file is read, and a waiting reader checks on the agent.
const POLL: Duration = Duration::from_millis(500);
/// How long an end waits for the task's terminal state.
pub(super) const STATE_WAIT: Duration = Duration::from_secs(3);

pub(super) struct RunFile {
    service: Arc<OutputQueries>,
    selection: Selection,
    pub(super) attempt: Attempt,
    pub(crate) name: String,
    follow: bool,
    watcher: Watcher,
    lookahead: Lookahead,
    sandbox_fallback: SandboxFallback,
    pub(super) agent_watch: AgentWatch,
    origin: Origin,
}

enum Origin {
    Archive {
        stream: i64,
    },
    /// The sidecar's position in the file, and the offset that it stands for.
    Sandbox {
        checkpoint: Bytes,
        offset: u64,
    },
    /// The archive has yet to get the first of it.
    Awaited,
    /// It was never archived, and its sandbox has gone.
    Lost,
}

#[derive(Default)]
pub(super) struct Page {
    /// In order. The first may begin before the offset that was asked for.
    pub(crate) entries: Vec<Entry>,
    pub(super) size: u64,
    /// The size is final.
    pub(super) ended: bool,
    /// No gap is known from this offset on. Only [`RunFile::measure`] is sure to give it.
    pub(super) whole_from: u64,
}

impl RunFile {
    pub(crate) async fn open(
        service: &Arc<OutputQueries>,
        selection: Selection,
        attempt: Attempt,
        name: String,
        follow: bool,
    ) -> Result<Self, CallError> {
        let key = attempt.run.key();
        let (watcher, agent_watch) =
            (service.output.feed.watch_run(key), AgentWatch::new(service, key).await?);
        let mut file = Self {
            service: service.clone(),
            selection,
            attempt,
            name,
            follow,
            watcher,
            lookahead: Lookahead::default(),
            sandbox_fallback: SandboxFallback::default(),
            agent_watch,
            origin: Origin::Awaited,
        };
        // The run may have changed before the watcher was there to hear it.
        file.reload().await?;
        file.origin = file.find_origin().await?;
        Ok(file)
    }

    async fn find_origin(&mut self) -> Result<Origin, CallError> {
        let mut connected_since = Instant::now();
        loop {
            let policy = super::readable(&self.service, &self.attempt.run)?;
            if let Some(stream) =
                self.service.store.output_stream(self.attempt.run.key(), self.name.clone()).await?
            {
                return Ok(Origin::Archive { stream: stream.id });
            }
            let run = &self.attempt.run;
            let is_fresh =
                self.agent_watch.age(run.ended_at_ms().unwrap_or(run.record.started_at_ms)) < FRESH;
            let is_due = policy == OutputPolicy::Archive && self.is_standard() && is_fresh;
            if !self.agent_watch.is_connected() {
                connected_since = Instant::now();
            }
            if !is_due || connected_since.elapsed() > OPEN_WAIT {
                return Ok(Origin::Sandbox { checkpoint: Bytes::new(), offset: 0 });
            }
            if !self.follow {
                return Ok(Origin::Awaited);
            }
            self.wait(Some(Instant::now() + POLL)).await?;
        }
    }

    fn is_standard(&self) -> bool {
        STANDARD_FILES.contains(&&*self.name)
    }

    /// How far the file reaches, without any of it.
    pub(crate) async fn measure(&mut self) -> Result<Page, CallError> {
        if !matches!(self.origin, Origin::Sandbox { .. }) {
            return self.page(u64::MAX).await;
        }
        let ended = self.is_drained();
        match self.read_sandbox(ReadFile::default()).await {
            Ok(part) => Ok(Page { size: part.size, ended, ..Page::default() }),
            Err(missing) if missing.kind() == ErrorKind::NotFound && self.is_standard() && ended => {
                self.origin = Origin::Lost;
                self.page(u64::MAX).await
            }
            Err(missing) if self.may_appear(&missing) && !ended => Ok(Page::default()),
            Err(refusal) => Err(refusal),
        }
    }

    /// Whether a gap is known from `offset` on that the sandbox cannot fill.
    pub(super) async fn has_gap_from(&mut self, offset: u64, extent: &Page) -> Result<bool, CallError> {
        Ok(offset < extent.whole_from && offset < self.page(offset).await?.whole_from)
    }

    pub(crate) async fn page(&mut self, offset: u64) -> Result<Page, CallError> {
        match &self.origin {
            Origin::Archive { stream } => {
                if let Some(entries) = self.lookahead.take(offset) {
                    let size = entries.last().map_or(offset, Entry::end);
                    return Ok(Page { entries: output_entry::join(entries), size, ..Page::default() });
                }
                let (stream, entries) =
                    self.service.archive().page(*stream, offset).await?.ok_or_else(run_deleted)?;
                let page =
                    Page { entries, size: stream.size, ended: stream.ended, whole_from: stream.whole_from() };
                let evicted = page.entries.first().filter(|entry| entry.reason() == GapReason::Evicted);
                let Some(until) = evicted.map(Entry::end) else { return Ok(page) };
                let run = &self.attempt.run.record;
                let copy =
                    self.sandbox_fallback.page(&mut self.agent_watch, run, &self.name, stream, offset..until);
                let Some(entries) = copy.await else { return Ok(page) };
                Ok(Page { entries, whole_from: stream.gap_until, ..page })
            }
            Origin::Sandbox { checkpoint, offset: position } => {
                let checkpoint = if *position == offset { checkpoint.clone() } else { Bytes::new() };
                self.sandbox_page(ReadFile { checkpoint, offset, max_bytes: MAX_DATA_BYTES }).await
            }
            Origin::Awaited => Ok(Page::default()),
            Origin::Lost => {
                let entries = vec![Entry::gap(0, GapReason::NotArchived, None)];
                Ok(Page { entries, size: 1, ended: true, whole_from: 1 })
            }
        }
    }

    async fn sandbox_page(&mut self, read: ReadFile) -> Result<Page, CallError> {
        let (mut offset, is_drained, is_first) = (read.offset, self.is_drained(), read.checkpoint.is_empty());
        let part = match self.read_sandbox(read).await {
            Err(missing) if is_first && self.may_appear(&missing) && !is_drained => {
                return Ok(Page::default());
            }
            part => part?,
        };
        let mut entries = Vec::new();
        for chunk in part.chunks {
            let entry = chunk.body.and_then(|body| Entry::from_body(chunk.offset, body));
            let entry = entry.filter(|entry| entry.offset >= offset).ok_or_else(invalid_answer)?;
            if entry.offset > offset {
                entries.push(Entry::gap(offset, GapReason::NotArchived, Some(entry.offset - offset)));
            }
            offset = entry.end();
            entries.push(entry);
        }
        self.origin = Origin::Sandbox { checkpoint: part.checkpoint, offset };
        // The size is an estimate, and only an empty read proves the end.
        let size = if entries.is_empty() { part.size.min(offset) } else { part.size.max(offset + 1) };
        Ok(Page { ended: is_drained && entries.is_empty(), entries, size, whole_from: 0 })
    }

    async fn read_sandbox(&mut self, read: ReadFile) -> Result<FilePart, CallError> {
        match self.agent_watch.ask(&self.attempt.run.record, &self.name, Action::Read(read)).await? {
            Answer::Part(part) => Ok(part),
            _ => Err(invalid_answer()),
        }
    }

    fn may_appear(&self, refusal: &CallError) -> bool {
        refusal.kind() == ErrorKind::NotFound && (self.follow || self.is_standard())
    }

    fn is_drained(&self) -> bool {
        self.attempt.run.ended_at_ms().is_some_and(|ms| self.agent_watch.age(ms) >= DRAIN_TIME)
    }

    /// The offset after all that has been written by now, if the sidecar can say.
    pub(crate) async fn written(&mut self) -> Result<Option<u64>, CallError> {
        match self.origin {
            Origin::Sandbox { .. } => return Ok(Some(self.measure().await?.size)),
            // Whatever the sidecar says, this call has no stream to read that far in.
            Origin::Awaited => return Ok(None),
            Origin::Archive { .. } | Origin::Lost => {}
        }
        match self.agent_watch.try_ask(&self.attempt.run.record, &self.name, Action::Flush(true)).await {
            Ok(Some(Answer::Flushed(offset))) => Ok(Some(offset)),
            // It has yet to open the file again, or has just ended it.
            Err(refusal) if matches!(refusal.kind(), ErrorKind::NotFound | ErrorKind::ResourceExhausted) => {
                Ok(None)
            }
            other => other.map(|_| None),
        }
    }

    /// Applies any update of the run, and says whether anything has changed.
    pub(super) async fn catch_up(&mut self) -> Result<bool, CallError> {
        let changes = self.watcher.take();
        if let (Some(notification), Origin::Archive { stream }) = (&changes.output, &self.origin) {
            self.lookahead.receive(notification, *stream);
        }
        if changes.run_changed {
            self.reload().await?;
        }
        Ok(changes.run_changed || changes.output.is_some())
    }

    async fn reload(&mut self) -> Result<(), CallError> {
        let run = self.service.store.runs_by_key(vec![self.attempt.run.key()]).await?.pop();
        self.attempt =
            Attempt::load(run.ok_or_else(run_deleted)?, &self.selection, &self.service.store).await?;
        Ok(())
    }

    /// Waits until there may be more to read, or `until`. It fails if the agent falls silent.
    pub(super) async fn wait(&mut self, until: Option<Instant>) -> Result<(), CallError> {
        let is_polled = matches!(self.origin, Origin::Sandbox { .. });
        loop {
            let next_poll = Instant::now() + POLL;
            let _ =
                timeout_at(until.map_or(next_poll, |until| until.min(next_poll)), self.watcher.notified())
                    .await;
            if self.catch_up().await? {
                return Ok(());
            }
            self.agent_watch.check().await?;
            if is_polled || until.is_some_and(|until| Instant::now() >= until) {
                return Ok(());
            }
        }
    }

    /// The last byte can come before the word of how the task ended, so this waits a little for that.
    pub(super) async fn await_outcome(&mut self, of_run: bool) -> Result<(), CallError> {
        let deadline = Instant::now() + STATE_WAIT;
        loop {
            self.catch_up().await?;
            let Attempt { run, task, .. } = &self.attempt;
            let task_is_known = task.as_ref().is_none_or(|task| task.ended_at_ms != 0);
            let is_settled = match run.ended_at_ms() {
                Some(ended_ms) => task_is_known || self.agent_watch.age(ended_ms) > FRESH,
                None => task_is_known && !of_run,
            };
            if is_settled || timeout_at(deadline, self.watcher.notified()).await.is_err() {
                return Ok(());
            }
        }
    }
}

pub(super) fn invalid_answer() -> CallError {
    CallError::internal(
        "the agent's sidecar gave an answer that makes no sense; upgrade it and the aggregator",
    )
}
