//! Reads one file of one run, and resumes at its offset when the stream breaks.

use std::io::{self, IsTerminal};
use std::time::Duration;

use regex::bytes::Regex;
use sidelight_proto::v1::read_output_request::From;
use sidelight_proto::v1::read_output_response::Event;
use sidelight_proto::v1::{
    Data, End, EndReason, ReadOutputRequest, ReadOutputResponse, Selector, Source, Start,
};
use tokio_util::task::AbortOnDropHandle;

use super::gap::{describe_gap, fail_on_gaps};
use super::grep::Grep;
use crate::client::Client;
use crate::client::retry::{self, Retry};
use crate::commands::describe;
use crate::error::{Error, Exit, Result};
use crate::terminal::{self, units};

/// After this long without a run, the user is told what is being waited for.
const WAITING_NOTE_DELAY: Duration = Duration::from_secs(2);

pub(super) async fn read(
    client: &Client,
    request: ReadOutputRequest,
    retry: Retry,
    grep: Option<Regex>,
    json: bool,
) -> Result {
    let grep = grep.map(Grep::new);
    let mut reader =
        Reader { request, retry, grep, json, started: false, gaps: 0, mid_line: false, waiting_note: None };
    loop {
        if let Some(end) = reader.stream(client).await? {
            return reader.finish(end);
        }
    }
}

/// Moves a request past an event, so that sending it again neither loses nor repeats a byte.
pub(crate) fn advance(request: &mut ReadOutputRequest, event: &Event) {
    let offset = match event {
        Event::Start(start) => {
            // The run is pinned, as a newer one may start. The task decides when a shared file ends.
            let run = start.source.iter().map(|source| source.container_id.clone()).collect();
            let task = request.selector.take().unwrap_or_default().task;
            request.selector = Some(Selector { run, task, ..Default::default() });
            (request.at, request.started_after) = (None, None);
            start.offset
        }
        Event::Data(data) => data.offset.saturating_add(data.data.len() as u64),
        Event::Gap(gap) => gap.offset.saturating_add(gap.length.unwrap_or(1)),
        Event::End(end) => end.offset,
    };
    request.from = Some(From::Offset(offset));
}

struct Reader {
    /// It always asks for what has not been written yet.
    request: ReadOutputRequest,
    retry: Retry,
    grep: Option<Grep>,
    json: bool,
    started: bool,
    gaps: u64,
    /// The last byte written was not a newline.
    mid_line: bool,
    waiting_note: Option<AbortOnDropHandle<()>>,
}

impl Reader {
    /// Follows one call to its `End`. `None` means that it broke, and is to be retried.
    async fn stream(&mut self, client: &Client) -> Result<Option<End>> {
        self.waiting_note = (self.request.follow && !self.started).then(note_waiting);
        let opened = client.output().read_output(self.request.clone()).await;
        let Some(mut stream) = self.check(opened).await? else { return Ok(None) };
        self.retry.on_message(false);
        while let Some(ReadOutputResponse { event }) = self.check(retry::next(stream.get_mut()).await).await?
        {
            self.waiting_note = None;
            self.retry.on_message(!matches!(event, Some(Event::Start(_))));
            event.iter().for_each(|event| advance(&mut self.request, event));
            match event {
                Some(Event::Start(start)) if !self.started => self.start(start)?,
                Some(Event::Data(data)) => self.data(data)?,
                Some(Event::Gap(gap)) => {
                    self.end_line()?;
                    self.gaps += 1;
                    terminal::warn(describe_gap(&gap));
                    self.emit(Event::Gap(gap))?;
                }
                Some(Event::End(end)) => return Ok(Some(end)),
                Some(Event::Start(_)) | None => {}
            }
        }
        Ok(None)
    }

    /// Like [`Retry::check`], with an error that says how to resume.
    async fn check<T>(&mut self, result: tonic::Result<T>) -> Result<Option<T>> {
        self.waiting_note.take_if(|_| result.is_err());
        self.retry.check(result).await.or_else(|mut error| {
            self.end_line()?;
            if let (true, Some(From::Offset(offset)), Some(selector)) =
                (self.started, self.request.from, &self.request.selector)
            {
                error.message +=
                    &format!("\nTo go on from here, add --run {} --offset {offset}", selector.run.concat());
            }
            Err(error)
        })
    }

    fn start(&mut self, start: Start) -> Result {
        if let Some(Source { shared: true, executor_id, .. }) = &start.source {
            terminal::note(format!(
                "this is the whole file of executor {executor_id:?}, which its tasks share"
            ));
        }
        if start.offset > start.size {
            terminal::note(format!("the output has only reached offset {} so far", start.size));
        }
        self.started = true;
        self.emit(Event::Start(start))
    }

    fn data(&mut self, data: Data) -> Result {
        match &mut self.grep {
            Some(grep) => grep.push(&data).into_iter().try_for_each(|line| self.emit(Event::Data(line))),
            None => self.emit(Event::Data(data)),
        }
    }

    fn emit(&mut self, event: Event) -> Result {
        match event {
            _ if self.json => terminal::print_json_line(&ReadOutputResponse { event: Some(event) }),
            Event::Data(Data { data, .. }) if !data.is_empty() => {
                self.mid_line = !data.ends_with(b"\n");
                terminal::write_raw(&data)
            }
            _ => Ok(()),
        }
    }

    /// Gives out a line that was held back, and moves a terminal to a fresh line for a note.
    fn end_line(&mut self) -> Result {
        if let Some(line) = self.grep.as_mut().and_then(Grep::finish_line) {
            self.emit(Event::Data(line))?;
        }
        if std::mem::take(&mut self.mid_line) && io::stdout().is_terminal() {
            terminal::write_raw(b"\n")?;
        }
        Ok(())
    }

    fn finish(&mut self, mut end: End) -> Result {
        self.end_line()?;
        let ended = matches!(end.reason(), EndReason::RunEnded | EndReason::TaskEnded);
        let unexplained = ended && !end.complete && self.gaps == 0;
        // The aggregator speaks only for the last call.
        end.complete &= self.gaps == 0;
        self.emit(Event::End(end.clone()))?;
        let state = describe::end_state(&end);
        let is_terminal = io::stdout().is_terminal();
        match (end.reason(), state) {
            (EndReason::NeverSeen, _) => return Err(self.never_seen()),
            (EndReason::NeverLaunched, _) => terminal::note("the task never launched, so it printed nothing"),
            (EndReason::MoreMayFollow, _) if is_terminal => terminal::note("more may come; -f follows it"),
            (_, Some(state)) if ended && is_terminal => {
                terminal::note(format!("the task has ended: {state}"))
            }
            _ => {}
        }
        if unexplained {
            return Err(Error::new(Exit::Gap, "the aggregator says that the output is incomplete"));
        }
        fail_on_gaps(self.gaps)
    }

    fn never_seen(&self) -> Error {
        let what = match (self.request.follow, self.request.wait_seconds) {
            (false, _) => "no run matches".to_owned(),
            (true, Some(wait)) => format!("no matching run appeared within {}", units::duration(wait)),
            (true, None) => "no matching run appeared in time, and --wait waits longer".to_owned(),
        };
        Error::new(Exit::NotFound, format!("{what}; `sidelight runs` lists those that are known"))
    }
}

/// Says that the task has not been seen, unless it is dropped soon.
fn note_waiting() -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async {
        tokio::time::sleep(WAITING_NOTE_DELAY).await;
        if io::stderr().is_terminal() {
            terminal::note("waiting for the task to start");
        }
    }))
}
