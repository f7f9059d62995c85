//! `sidelight logs`: one run's output byte for byte, or that of many tasks line by line.

mod grep;
mod many;
mod one;
mod retry;

use std::time::Duration;

use regex::bytes::Regex;
use sidelight_proto::{
    time::{Timestamp, parse_duration},
    v1::{Gap, GapReason, ReadOutputRequest, Selector, SubscribeOutputRequest, read_output_request::From},
};

use self::retry::Retry;
pub(crate) use self::{one::advance, retry::next};
use crate::{
    args::{moment, seconds},
    client::ServerArgs,
    error::{Error, Exit, Result},
    select::{self, SelectorArgs},
    terminal::{self, text::count},
};

const ONE: &str = "One task";
const MANY: &str = "Many tasks (-f without a task, executor or run)";

/// Print a task's output, or follow that of many tasks
#[derive(clap::Args)]
#[command(after_help = "\
One task's output is written byte for byte. Missing bytes are reported on stderr, and the exit code is then 6.

Examples:
  sidelight logs etl-7                          what its newest run has printed so far
  sidelight logs -f etl-7 > etl-7.out           wait for it to start, and return when it has ended
  sidelight logs etl-7 --stderr --tail 20       the end of its stderr
  sidelight logs --run 3f2b9c1e                 an earlier attempt, from `sidelight runs`
  sidelight logs -f --app /web --grep ERROR     matching lines of every task, future ones too")]
pub(crate) struct Args {
    /// A task id, or the start of one
    #[arg(value_name = "TASK")]
    name: Option<String>,
    /// Keep printing until the task ends, waiting for it to start if need be
    #[arg(long, short)]
    follow: bool,
    /// Read stderr; short for --file stderr
    #[arg(long, conflicts_with = "file")]
    stderr: bool,
    /// Read this file of the sandbox [default: stdout, and for many tasks stderr too]
    #[arg(long, value_name = "PATH")]
    file: Option<String>,
    /// Only lines that match this regular expression
    #[arg(long, value_name = "REGEX", value_parser = Regex::new)]
    grep: Option<Regex>,
    /// How long to keep trying after the aggregator or the agent is lost
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "1m")]
    retry_for: Duration,
    /// Print each event as a line of JSON, with data in base64
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServerArgs,

    /// Start this many lines before the end
    #[arg(long, short = 'n', value_name = "LINES", group = "start", help_heading = ONE)]
    tail: Option<u32>,
    /// Start this many bytes before the end
    #[arg(long, short = 'c', value_name = "BYTES", group = "start", help_heading = ONE)]
    tail_bytes: Option<u64>,
    /// Start at this offset
    #[arg(long, value_name = "BYTES", group = "start", help_heading = ONE)]
    offset: Option<u64>,
    /// Read the attempt that was the newest at this time: 10m, RFC 3339 or epoch seconds
    #[arg(long, value_name = "TIME", value_parser = moment, help_heading = ONE)]
    at: Option<Timestamp>,
    /// Read the first attempt that started after this time; `now` waits for the next
    #[arg(long, value_name = "TIME", value_parser = moment, conflicts_with = "at", help_heading = ONE)]
    started_after: Option<Timestamp>,
    /// The state in the task's status, so that a task that never launched is answered at once
    #[arg(long, value_name = "TASK_STATE", help_heading = ONE)]
    state: Option<String>,
    /// How long -f waits for the task to appear [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, help_heading = ONE)]
    wait: Option<Duration>,

    /// Follow every task that a prefix fits, and every attempt
    #[arg(long, requires = "follow", help_heading = MANY)]
    all: bool,
    /// Start with what was printed since this time [default: now]
    #[arg(long, value_name = "TIME", value_parser = moment, help_heading = MANY)]
    since: Option<Timestamp>,
    /// Resume after the JSON line that had this cursor
    #[arg(long, conflicts_with = "since", help_heading = MANY)]
    cursor: Option<String>,

    #[command(flatten)]
    selector: SelectorArgs,
}

impl Args {
    fn file(&self) -> Option<String> {
        self.file.clone().or_else(|| self.stderr.then(|| "stderr".to_owned()))
    }

    fn start(&self) -> Option<From> {
        let tail = self.tail.map(From::TailLines).or(self.tail_bytes.map(From::TailBytes));
        tail.or(self.offset.map(From::Offset))
    }

    /// Whether it is many tasks that are wanted. Flags for the other case are refused.
    fn wants_many(&self) -> Result<bool> {
        let typed = self.selector.typed();
        let names_one = [&typed.task, &typed.executor, &typed.run].iter().any(|ids| ids.len() == 1);
        let many = self.follow && (self.all || !names_one);
        let of_one = self.start().is_some()
            || self.at.or(self.started_after).is_some()
            || self.state.is_some()
            || self.wait.is_some();
        let mistake = if many && of_one {
            "--tail, --offset, --at and the like are for one task; name one, or go back in time with --since"
        } else if !many && (self.since.is_some() || self.cursor.is_some()) {
            "--since and --cursor are for many tasks; add -f --all, or start one task's output with --tail or --offset"
        } else if !many && typed == Selector::default() {
            "name a task, as in `sidelight logs TASK`, or follow them all with -f; `sidelight runs` lists them"
        } else {
            return Ok(many);
        };
        Err(Error::bad_request(mistake))
    }
}

pub(crate) async fn run(mut args: Args) -> Result {
    args.selector.task.extend(args.name.take());
    // A status is of one exact task, which may not have been seen yet or may never be.
    args.selector.exact |= args.state.is_some();
    let many = args.wants_many()?;
    let client = args.server.client()?;
    let selector = args.selector.resolve(&client).await?;
    let retry = Retry::new(&client, args.retry_for);
    if args.follow {
        terminal::exit_with_reader();
    }
    if many {
        let request = SubscribeOutputRequest {
            selector: Some(selector),
            file: args.file().into_iter().collect(),
            cursor: args.cursor.unwrap_or_default(),
            since: args.since,
            lines: true,
            filter: args.grep.map(|pattern| pattern.to_string()).unwrap_or_default(),
            ..Default::default()
        };
        return many::follow(&client, request, retry, args.json).await;
    }
    let advice = "Type more of the id, add --framework, or follow them all with -f --all.";
    select::require_one(&client, &selector, advice).await?;
    let request = ReadOutputRequest {
        selector: Some(selector),
        file: args.file().unwrap_or_default(),
        follow: args.follow,
        from: args.start(),
        at: args.at,
        state: args.state.unwrap_or_default(),
        started_after: args.started_after,
        wait_seconds: seconds(args.wait),
    };
    one::read(&client, request, retry, args.grep, args.json).await
}

/// What is missing, and why.
pub(crate) fn gap_words(gap: &Gap) -> String {
    let why = match gap.reason() {
        GapReason::Rotated => "log rotation removed them before they were read",
        GapReason::Truncated => "the file was cut short before they were read",
        GapReason::Deleted => "the file was deleted before they were read",
        GapReason::Expired => "they have passed retention",
        GapReason::Evicted => "they gave way when the archive ran out of space",
        GapReason::Capped => "the run passed its cap on archived output",
        GapReason::NotArchived => "they were not archived, and the sandbox cannot be read",
        GapReason::Damaged => "the block that held them is damaged",
        GapReason::Unreadable => "the sidecar could not read the file, or refused to",
        GapReason::ContainerLogger => {
            "the agent's --container_logger put nothing in the sandbox; `sidelight doctor` names it"
        }
        GapReason::Unspecified => "the reason is not known",
    };
    let amount =
        gap.length.map_or_else(|| "an unknown number of bytes".to_owned(), |length| count(length, "byte"));
    format!("{amount} missing at offset {}: {why}", gap.offset)
}

/// Succeeds only if no gap was met.
fn verdict(gaps: u64) -> Result {
    match gaps {
        0 => Ok(()),
        _ => Err(Error::new(Exit::Gap, format!("the output is incomplete: it has {}", count(gaps, "gap")))),
    }
}
