//! Follows every task that matches, each line under its task's name.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, IsTerminal};

use anstyle::AnsiColor::{
    Blue, BrightBlue, BrightCyan, BrightGreen, BrightMagenta, Cyan, Green, Magenta, Yellow,
};
use sidelight_proto::time::{Timestamp, to_ms};
use sidelight_proto::v1::subscribe_output_response::Event;
use sidelight_proto::v1::{Source, SubscribeOutputRequest, SubscribeOutputResponse};

use super::gap::{describe_gap, fail_on_gaps};
use crate::client::Client;
use crate::client::retry::{self, Retry};
use crate::commands::describe;
use crate::error::Result;
use crate::terminal::{self, DIM, paint, text, units};

pub(super) struct Display {
    pub(super) json: bool,
    pub(super) timestamps: bool,
    pub(super) until: Option<Timestamp>,
    /// It ends with that task, and other tasks' losses are not its own.
    pub(super) is_one_task: bool,
}

/// Follows until it has caught up, if that is all that is asked, or until the user interrupts it, which is a success unless there was a gap.
pub(super) async fn follow(
    client: &Client,
    request: SubscribeOutputRequest,
    retry: Retry,
    display: Display,
) -> Result {
    let mut follower = Follower { request, retry, display, gaps: 0 };
    terminal::until_interrupted(follower.run(client)).await?;
    fail_on_gaps(follower.gaps)
}

struct Follower {
    /// It always asks for what comes after the last response that was written.
    request: SubscribeOutputRequest,
    retry: Retry,
    display: Display,
    gaps: u64,
}

impl Follower {
    async fn run(&mut self, client: &Client) -> Result {
        loop {
            let opened = client.output().subscribe_output(self.request.clone()).await;
            let Some(mut stream) = self.retry.check(opened).await? else { continue };
            if self.request.cursor.is_empty() && self.request.since.is_none() && io::stdout().is_terminal() {
                terminal::note("following new output until Ctrl-C; --since 10m starts earlier");
            }
            loop {
                let next = match self.request.catch_up_only {
                    true => stream.get_mut().message().await,
                    false => retry::next(stream.get_mut()).await.map(Some),
                };
                let Some(next) = self.retry.check(next).await? else { break };
                let is_too_new = |it: &SubscribeOutputResponse| {
                    it.time.zip(self.display.until).is_some_and(|(time, until)| to_ms(time) >= to_ms(until))
                };
                let Some(response) = next.filter(|it| !is_too_new(it)) else { return Ok(()) };
                self.retry.on_message(true);
                let has_run = response.source.as_ref().is_some_and(|it| !it.container_id.is_empty());
                if has_run || !self.display.is_one_task {
                    self.print(&response)?;
                }
                if self.display.is_one_task
                    && !self.request.catch_up_only
                    && matches!(response.event, Some(Event::End(_)))
                {
                    return Ok(());
                }
                if !response.cursor.is_empty() {
                    (self.request.cursor, self.request.since) = (response.cursor, None);
                }
            }
        }
    }

    fn print(&mut self, response: &SubscribeOutputResponse) -> Result {
        let unknown = Source::default();
        let source = response.source.as_ref().unwrap_or(&unknown);
        if let Some(Event::Gap(gap)) = &response.event {
            self.gaps += 1;
            terminal::warn(match source.container_id.as_str() {
                "" => "runs have passed retention since that cursor or time, and their output with them"
                    .to_owned(),
                _ => format!("{} {}: {}", source_name(source), source.file, describe_gap(gap)),
            });
        }
        match &response.event {
            _ if self.display.json => terminal::print_json_line(response),
            Some(Event::Data(data)) => {
                let time = if self.display.timestamps {
                    units::timestamp(response.time) + " "
                } else {
                    String::new()
                };
                terminal::write_raw(
                    &[time.as_bytes(), &line(source, &data.data, io::stdout().is_terminal())].concat(),
                )
            }
            Some(Event::End(end)) if self.reports_end_of(source) => {
                let state = describe::end_state(end).map(|state| format!(": {state}")).unwrap_or_default();
                terminal::note(format!("{} has ended{state}", source_name(source)));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Each of a run's files has an end, and one note is enough. A filter asks for quiet.
    fn reports_end_of(&self, source: &Source) -> bool {
        self.request.filter.is_empty()
            && source.file == self.request.file.first().map_or("stdout", String::as_str)
    }
}

pub(crate) fn source_name(source: &Source) -> &str {
    text::name_or(&source.task_id, text::name_or(&source.executor_id, &source.container_id))
}

/// On a terminal the bytes are escaped, so that no task can overwrite another's lines.
fn line(source: &Source, bytes: &[u8], on_terminal: bool) -> Vec<u8> {
    let colors = [Cyan, Green, Magenta, Yellow, Blue, BrightCyan, BrightGreen, BrightMagenta, BrightBlue];
    let mut hasher = DefaultHasher::new();
    source.container_id.hash(&mut hasher);
    let color = colors[hasher.finish() as usize % colors.len()].on_default();
    let file =
        if source.file == "stdout" { String::new() } else { format!(" {}", text::escape(&source.file)) };
    let prefix = paint(color, text::escape(source_name(source))) + &paint(DIM, format!("{file} | "));

    let mut line = terminal::strip_unwanted_color(&prefix).into_bytes();
    if on_terminal {
        line.extend(text::output_line(bytes).as_bytes());
    } else {
        line.extend(bytes.strip_suffix(b"\n").unwrap_or(bytes));
    }
    line.push(b'\n');
    line
}
