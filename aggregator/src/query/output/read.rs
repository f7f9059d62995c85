//! `ReadOutput`: one file of one run, from some offset to its end.

use std::sync::Arc;
use std::time::Duration;

use async_stream::try_stream;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use sidelight_proto::v1::read_output_request::From;
use sidelight_proto::v1::read_output_response::Event;
use sidelight_proto::v1::{End, EndReason, ReadOutputRequest, ReadOutputResponse, Start, Task};
use tokio::time::Instant;

use super::choose::{RunRequest, When, choose, refused_task};
use super::file::RunFile;
use super::task_phase::TaskPhase;
use super::{OutputQueries, tail};
use crate::codec::Piece;
use crate::model::{CallError, Caller, STANDARD_FILES, Selection, bounded, check_path};

const DEFAULT_WAIT_SECONDS: f64 = 60.0;
const MAX_WAIT_SECONDS: f64 = 86_400.0;
/// A shared file that has not grown for this long after its task's end holds all of that task's.
const QUIET: Duration = Duration::from_secs(1);
/// Other tasks can keep it growing, so this long after the task's end it is taken as it stands.
const MAX_SETTLING: Duration = Duration::from_secs(5);

/// A request that has been checked and admitted.
pub(crate) struct Read {
    service: Arc<OutputQueries>,
    wanted: RunRequest,
    file: String,
    follow: bool,
    from: Option<From>,
    permit: super::Permit,
}

pub(crate) enum Opened {
    Found(OpenRead),
    /// There is no run to read, and this is the whole answer.
    Nothing(End),
}

pub(crate) struct OpenRead {
    pub(crate) start: Start,
    /// The end is settled, so nothing can follow what this call gives.
    pub(crate) is_final: bool,
    pub(crate) has_known_gap: bool,
    /// Data and gaps, then one end.
    pub(crate) events: BoxStream<'static, Result<Event, CallError>>,
}

impl Read {
    pub(crate) async fn new(
        service: Arc<OutputQueries>,
        caller: &Caller,
        request: ReadOutputRequest,
    ) -> Result<Self, CallError> {
        let ReadOutputRequest { selector, file, follow, at, state, started_after, wait_seconds, from } =
            request;
        let permit = service.output.admit(caller)?;
        let file = if file.is_empty() { STANDARD_FILES[0].into() } else { file };
        check_path(&file)?;
        caller.require_file(&file)?;
        let (when, wait) = (When::parse(at, started_after)?, parse_wait(wait_seconds)?);
        let wanted = RunRequest {
            selection: Selection::new(selector, caller, &service.store).await?,
            when,
            state: TaskPhase::parse(&state)?,
            state_name: state,
            wait: if follow { wait } else { Duration::ZERO },
        };
        Ok(Self { service, wanted, file, follow, from, permit })
    }

    /// The whole answer. Nothing waits until it is polled, so a call's headers can go out first.
    pub(crate) fn responses(
        self,
    ) -> impl Stream<Item = Result<ReadOutputResponse, CallError>> + Send + 'static {
        let events = stream::once(self.open()).map_ok(|opened| match opened {
            Opened::Found(reading) => {
                stream::iter([Ok(Event::Start(reading.start))]).chain(reading.events).boxed()
            }
            Opened::Nothing(end) => stream::iter([Ok(Event::End(end))]).boxed(),
        });
        events.try_flatten().map_ok(|event| ReadOutputResponse { event: Some(event) })
    }

    /// Picks the run and the offset to start at.
    pub(crate) async fn open(self) -> Result<Opened, CallError> {
        let shutdown = self.service.shutdown.clone();
        super::unless_stopping(&shutdown, self.find()).await
    }

    async fn find(self) -> Result<Opened, CallError> {
        let Self { service, wanted, file, follow, from, permit } = self;
        let attempt = match choose(&service, &wanted).await? {
            Ok(attempt) => attempt,
            Err(reason) => return Ok(Opened::Nothing(end_without_run(&service, &wanted, reason))),
        };
        let is_over = wanted.state.is_over();
        let file = RunFile::open(&service, wanted.selection, attempt, file, follow).await?;
        let reading = OpenRead::new(file, follow, from, is_over).await?;
        Ok(Opened::Found(OpenRead {
            events: super::until_stopping(&service, permit, reading.events),
            ..reading
        }))
    }
}

pub(super) fn parse_wait(seconds: Option<f64>) -> Result<Duration, CallError> {
    bounded("wait_seconds", seconds.unwrap_or(DEFAULT_WAIT_SECONDS), 0.0, MAX_WAIT_SECONDS)
        .map(Duration::from_secs_f64)
}

impl OpenRead {
    /// Picks the offset to start at. `is_over` is the caller's word that the task has ended.
    pub(super) async fn new(
        file: RunFile,
        follow: bool,
        from: Option<From>,
        is_over: bool,
    ) -> Result<Self, CallError> {
        let mut reader =
            Reader { file, offset: 0, stop: None, over_since: is_over.then(Instant::now), probe: None };

        let extent = reader.file.measure().await?;
        if extent.ended {
            reader.stop = Some((extent.size, EndReason::RunEnded));
        } else if !follow {
            reader.stop = Some(reader.stop_for_now(extent.size).await);
        }
        let size = reader.stop.map_or(extent.size, |(size, _)| size);
        reader.offset = match from {
            None => 0,
            Some(From::Offset(offset)) if extent.ended && offset > size => {
                return Err(past_the_end(offset, size));
            }
            Some(From::Offset(offset)) => offset,
            Some(From::TailBytes(bytes)) => size.saturating_sub(bytes),
            Some(From::TailLines(lines)) => tail::start_of_last_lines(&mut reader.file, size, lines).await?,
        };
        let has_known_gap = reader.file.has_gap_from(reader.offset, &extent).await?;
        let source = Some(reader.file.attempt.source(&reader.file.name));
        Ok(Self {
            start: Start { source, offset: reader.offset, size },
            is_final: reader.stop.is_some_and(|(_, reason)| reason != EndReason::MoreMayFollow),
            has_known_gap,
            events: reader.events().boxed(),
        })
    }
}

struct Reader {
    file: RunFile,
    offset: u64,
    /// Where and why the answer ends, once that is known.
    stop: Option<(u64, EndReason)>,
    /// When this call learnt that the task is over.
    over_since: Option<Instant>,
    /// When the sidecar was last asked how far a shared file reaches, and its answer.
    probe: Option<(Instant, Option<u64>)>,
}

impl Reader {
    fn events(mut self) -> impl Stream<Item = Result<Event, CallError>> {
        try_stream! {
            let mut met_gap = false;
            let reason = loop {
                if let Some((_, reason)) = self.stop.filter(|(stop, _)| self.offset >= *stop) {
                    break reason;
                }
                let page = self.file.page(self.offset).await?;
                let (before, until) = (self.offset, self.stop.map_or(u64::MAX, |(stop, _)| stop));
                for entry in page.entries {
                    let Some(piece) = entry.piece(self.offset, until).await else { continue };
                    self.offset = piece.end();
                    met_gap |= matches!(piece, Piece::Gap(_));
                    yield match piece {
                        Piece::Data(data) => Event::Data(data),
                        Piece::Gap(gap) => Event::Gap(gap),
                    };
                }
                if self.offset > before {
                    self.file.agent_watch.heard();
                }
                self.go_on(page.size, page.ended, self.offset > before).await?;
            };
            if reason != EndReason::MoreMayFollow {
                self.file.await_outcome(reason == EndReason::RunEnded).await?;
            }
            yield Event::End(self.file.attempt.end(&self.file.name, self.offset, reason, met_gap));
        }
    }

    /// After a page: settles where the answer ends, or waits if there is nothing more to read yet.
    async fn go_on(&mut self, size: u64, ended: bool, advanced: bool) -> Result<(), CallError> {
        match self.stop {
            // A sandbox file can fall short of its estimated size.
            Some((_, reason)) if !advanced => self.stop = Some((self.offset, reason)),
            Some(_) => {}
            None if ended && self.offset > size => return Err(past_the_end(self.offset, size)),
            None if ended => self.stop = Some((size, EndReason::RunEnded)),
            None => {
                let has_changed = self.file.catch_up().await?;
                let next_probe = self.end_when_quiet().await?;
                if self.stop.is_none() && self.offset >= size && !has_changed {
                    self.file.wait(next_probe).await?;
                }
            }
        }
        Ok(())
    }

    /// How long a task that shares its file has been over.
    fn over_for(&mut self) -> Option<Duration> {
        let attempt = Some(&self.file.attempt).filter(|attempt| attempt.ends_with_task)?;
        let recorded = attempt.task_ended_ms().map(|ms| self.file.agent_watch.age(ms));
        if recorded.is_some() {
            self.over_since.get_or_insert_with(Instant::now);
        }
        recorded.max(self.over_since.map(|since| since.elapsed()))
    }

    /// Ends a shared file once it is quiet after its task's end. Until then it says when to ask again.
    async fn end_when_quiet(&mut self) -> Result<Option<Instant>, CallError> {
        let Some(over_for) = self.over_for() else { return Ok(None) };
        if self.probe.is_none_or(|(at, _)| at.elapsed() >= QUIET) {
            let written = self.file.written().await?;
            if over_for >= MAX_SETTLING || self.probe.is_some_and(|(_, before)| before == written) {
                self.stop = written.map(|written| (written, EndReason::TaskEnded));
            }
            self.probe = Some((Instant::now(), written));
        }
        Ok(self.probe.map(|(at, _)| at + QUIET))
    }

    /// Where a read without `follow` stops in a file that has not ended.
    async fn stop_for_now(&mut self, size: u64) -> (u64, EndReason) {
        if self.over_for().is_some_and(|over_for| over_for >= MAX_SETTLING)
            && let Ok(Ok(Some(written))) = tokio::time::timeout(MAX_SETTLING, self.file.written()).await
        {
            return (written, EndReason::TaskEnded);
        }
        (size, EndReason::MoreMayFollow)
    }
}

fn end_without_run(service: &OutputQueries, wanted: &RunRequest, reason: EndReason) -> End {
    let never_launched = reason == EndReason::NeverLaunched;
    let task = match &wanted.selection.selector.task[..] {
        [task_id] if never_launched => refused_task(service, wanted)
            .filter(|task| wanted.state == TaskPhase::NotGiven || task.state == wanted.state_name)
            .or_else(|| {
                Some(Task { task_id: task_id.clone(), state: wanted.state_name.clone(), ..Task::default() })
            }),
        _ => None,
    };
    End { complete: never_launched, reason: reason.into(), task, ..End::default() }
}

fn past_the_end(offset: u64, size: u64) -> CallError {
    CallError::out_of_range(format!(
        "offset {offset} is past the end of this output, which is at {size}; an offset belongs to one run and file"
    ))
}
