//! `sidelight logs`: one run's output byte for byte, or that of many tasks line by line.

mod gap;
mod grep;
mod many;
mod one;

use std::time::Duration;

use regex::bytes::Regex;
use sidelight_proto::time::{Timestamp, parse_duration};
use sidelight_proto::v1::read_output_request::From;
use sidelight_proto::v1::{ReadOutputRequest, Selector, SubscribeOutputRequest};

pub(crate) use self::gap::describe_gap;
pub(crate) use self::many::source_name;
pub(crate) use self::one::advance;
use crate::client::ServerArgs;
use crate::client::retry::Retry;
use crate::error::{Error, Result};
use crate::parsers::{parse_timestamp, seconds};
use crate::select::{self, SelectorArgs};
use crate::terminal;

const ONE_TASK_HEADING: &str = "One task";
const MANY_TASKS_HEADING: &str = "Many tasks, or by time";

/// Print a task's output, or follow that of many tasks
#[derive(clap::Args)]
#[command(after_help = "\
One task's output is written byte for byte. Missing bytes are reported on stderr, and the exit code is then 6.

Examples:
  sidelight logs etl-7                          what its newest run has printed so far
  sidelight logs -f etl-7 > etl-7.out           wait for it to start, and return when it has ended
  sidelight logs etl-7 --stderr --tail 20       the end of its stderr
  sidelight logs --run 3f2b9c1e                 an earlier attempt, from `sidelight runs`
  sidelight logs --app /web --since 1h --timestamps   what they printed in the last hour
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
    #[arg(long, short = 'n', value_name = "LINES", group = "start", help_heading = ONE_TASK_HEADING)]
    tail: Option<u32>,
    /// Start this many bytes before the end
    #[arg(long, short = 'c', value_name = "BYTES", group = "start", help_heading = ONE_TASK_HEADING)]
    tail_bytes: Option<u64>,
    /// Start at this offset
    #[arg(long, value_name = "BYTES", group = "start", help_heading = ONE_TASK_HEADING)]
    offset: Option<u64>,
    /// Read the attempt that was the newest at this time: 10m, RFC 3339 or epoch seconds
    #[arg(long, value_name = "TIME", value_parser = parse_timestamp, help_heading = ONE_TASK_HEADING)]
    at: Option<Timestamp>,
    /// Read the first attempt that started after this time; `now` waits for the next
    #[arg(long, value_name = "TIME", value_parser = parse_timestamp, conflicts_with = "at", help_heading = ONE_TASK_HEADING)]
    started_after: Option<Timestamp>,
    /// The state in the task's status, so that a task that never launched is answered at once
    #[arg(long, value_name = "TASK_STATE", help_heading = ONE_TASK_HEADING)]
    state: Option<String>,
    /// How long -f waits for the task to appear [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, help_heading = ONE_TASK_HEADING)]
    wait: Option<Duration>,

    /// Follow every task that a prefix fits, and every attempt
    #[arg(long, requires = "follow", help_heading = MANY_TASKS_HEADING)]
    all: bool,
    /// Start with what was printed since this time [default: now, or for one task its start]
    #[arg(long, value_name = "TIME", value_parser = parse_timestamp, help_heading = MANY_TASKS_HEADING)]
    since: Option<Timestamp>,
    /// End with what was printed before this time
    #[arg(long, value_name = "TIME", value_parser = parse_timestamp, conflicts_with = "follow", help_heading = MANY_TASKS_HEADING)]
    until: Option<Timestamp>,
    /// Begin each line with the time at which it was archived
    #[arg(long, help_heading = MANY_TASKS_HEADING)]
    timestamps: bool,
    /// Resume after the JSON line that had this cursor
    #[arg(long, conflicts_with = "since", help_heading = MANY_TASKS_HEADING)]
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

    fn names_one(&self) -> bool {
        let selector = self.selector.unresolved();
        [&selector.task, &selector.executor, &selector.run].iter().any(|ids| ids.len() == 1)
    }

    /// Whether it is many tasks that are wanted. Flags for the other case are refused.
    fn wants_many(&self) -> Result<bool> {
        let selector = self.selector.unresolved();
        let is_by_time = self.timestamps || self.since.or(self.until).is_some() || self.cursor.is_some();
        let many = is_by_time || self.follow && (self.all || !self.names_one());
        let has_flags_for_one = self.start().is_some()
            || self.at.or(self.started_after).is_some()
            || self.state.is_some()
            || self.wait.is_some();
        let problem = if many && has_flags_for_one {
            "--tail, --offset, --at and the like are for one task's bytes; name one, or go by time with --since and --until"
        } else if !many && selector == Selector::default() {
            "name a task, as in `sidelight logs TASK`, or follow them all with -f; `sidelight runs` lists them"
        } else {
            return Ok(many);
        };
        Err(Error::bad_request(problem))
    }
}

pub(crate) async fn run(mut args: Args) -> Result {
    args.selector.task.extend(args.name.take());
    // A status is of one exact task, which may not have been seen yet or may never be.
    args.selector.exact |= args.state.is_some();
    let many = args.wants_many()?;
    let is_one_task = args.names_one() && !args.all;
    let is_whole = !args.follow || is_one_task;
    let since = args.since.or((is_whole && args.cursor.is_none()).then(Timestamp::default));
    let client = args.server.client()?;
    let selector = args.selector.resolve(&client).await?;
    let retry = Retry::new(&client, args.retry_for);
    if args.follow {
        terminal::exit_on_closed_pipe();
    }
    if is_one_task || !many {
        let advice = "Type more of the id, add a --framework id or --run, or follow them all with -f --all.";
        select::require_one(&client, &selector, advice).await?;
    }
    if many {
        let request = SubscribeOutputRequest {
            selector: Some(selector),
            file: args.file().or(is_one_task.then(|| "stdout".into())).into_iter().collect(),
            cursor: args.cursor.unwrap_or_default(),
            since,
            catch_up_only: !args.follow,
            lines: true,
            filter: args.grep.map(|pattern| pattern.to_string()).unwrap_or_default(),
        };
        return many::follow(
            &client,
            request,
            retry,
            many::Display { json: args.json, timestamps: args.timestamps, until: args.until, is_one_task },
        )
        .await;
    }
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
