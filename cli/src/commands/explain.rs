//! `sidelight explain`: what happened to a task.

use std::time::Duration;

use sidelight_proto::time::{Timestamp, parse_duration};
use sidelight_proto::v1::{
    GetBottlenecksRequest, GetBottlenecksResponse, GetResultRequest, GetResultResponse, OutputTail, Run,
    Selector,
};

use super::describe;
use crate::client::retry::Retry;
use crate::error::{Error, Result};
use crate::parsers::parse_timestamp;
use crate::select;
use crate::terminal::text::{self, escape, name_or};
use crate::terminal::{self, BOLD, DIM, ERROR, SUCCESS, WARNING, paint, units};

const RETRY_FOR: Duration = Duration::from_secs(60);

/// Say how a task ended and why, why it is or was slow, and what it printed last
#[derive(clap::Args)]
#[command(after_help = "\
The exit code is 0 whenever there is an answer, whatever became of the task.

Examples:
  sidelight explain etl-7                     its newest attempt
  sidelight explain etl-7 --wait 1h --json    wait for it to end, for a script
  sidelight explain web-3 --since 2h          whether it was slow in the last two hours
  sidelight explain --run 3f2b9c1e            an earlier attempt, from `sidelight runs`")]
pub(crate) struct Args {
    /// A task id, or the start of one
    #[arg(value_name = "TASK")]
    name: Option<String>,
    /// How long to wait for the task to start and end
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "0s")]
    wait: Duration,
    /// Explain the attempt that was the newest at this time: 10m, RFC 3339 or epoch seconds
    #[arg(long, value_name = "TIME", value_parser = parse_timestamp)]
    at: Option<Timestamp>,
    /// Look for slowness from this time on [default: 15 minutes before the end]
    #[arg(long, value_name = "TIME", value_parser = parse_timestamp)]
    since: Option<Timestamp>,
    /// Look for it up to this time [default: now, or the task's end]
    #[arg(long, value_name = "TIME", value_parser = parse_timestamp)]
    until: Option<Timestamp>,
    /// How many of each file's last lines to show
    #[arg(long, short = 'n', value_name = "LINES", default_value = "10")]
    tail: usize,
    #[command(flatten)]
    query: super::query::QueryArgs,
}

pub(crate) async fn run(mut args: Args) -> Result {
    args.query.selector.task.extend(args.name);
    if args.query.selector.unresolved() == Default::default() {
        return Err(Error::bad_request(
            "name a task, as in `sidelight explain TASK`; `sidelight runs` lists them",
        ));
    }
    let (client, selector) = args.query.connect().await?;
    select::require_one(&client, &selector, "Type more of the id, or add a --framework id or --run.").await?;
    let (mut retry, began) = (Retry::new(&client, RETRY_FOR.min(args.wait)), std::time::Instant::now());
    retry.on_message(true);
    let answer = loop {
        let wait_seconds = Some(args.wait.saturating_sub(began.elapsed()).as_secs_f64());
        let request = GetResultRequest {
            selector: Some(selector.clone()),
            at: args.at.or(args.until),
            wait_seconds,
            ..Default::default()
        };
        if let Some(answer) = retry.check(client.tasks().get_result(request).await).await? {
            break answer.into_inner();
        }
    };
    let mut slowness = None;
    if let Some(run) = answer.run.as_ref().filter(|run| {
        run.cpu_seconds.is_some() || run.ended_at.is_none() || !run.parent_container_id.is_empty()
    }) {
        let selector = Some(Selector { run: vec![run.container_id.clone()], ..Selector::default() });
        let request = GetBottlenecksRequest { selector, since: args.since, until: args.until };
        // The outcome is worth showing without it.
        slowness = client
            .call(client.tasks().get_bottlenecks(request))
            .await
            .inspect_err(|error| {
                terminal::warn(format!("cannot tell whether it was slow: {}", error.message))
            })
            .ok();
    }
    if args.query.json {
        let mut value = terminal::to_json(&answer)?;
        if let Some(slowness) = &slowness {
            value["slowness"] = terminal::to_json(slowness)?;
        }
        return terminal::print_json_value(&value);
    }
    terminal::print(&render(&answer, slowness.as_ref(), args.tail, terminal::width()))
}

fn bottlenecks(slowness: &GetBottlenecksResponse, width: Option<usize>) -> String {
    let style = if slowness.bottlenecks.is_empty() { anstyle::Style::new() } else { WARNING.bold() };
    let inner = width.map(|width| width.saturating_sub(2));
    let reasons = slowness
        .bottlenecks
        .iter()
        .map(|it| text::paragraph(&format!("{} {}", it.summary, it.remedy), inner));
    let unknown =
        slowness.missing.iter().map(|it| terminal::paint_lines(DIM, text::paragraph(it, inner).lines()));
    terminal::paint_lines(style, text::paragraph(&slowness.summary, width).lines())
        + &text::indent(&reasons.chain(unknown).collect::<String>())
}

fn render(
    answer: &GetResultResponse,
    slowness: Option<&GetBottlenecksResponse>,
    lines: usize,
    width: Option<usize>,
) -> String {
    let who = match (&answer.task, &answer.run) {
        (Some(task), _) => format!("Task {}", task.task_id),
        (None, run) => format!("Executor {}", run.as_ref().map_or("", |run| &run.executor_id)),
    };
    let (style, verdict) = match &answer.outcome {
        None => (BOLD, "has not ended".to_owned()),
        Some(outcome) if outcome.failed => {
            (ERROR.bold(), format!("failed: {}", describe::cause_word(outcome.cause())))
        }
        Some(outcome) => (SUCCESS.bold(), format!("ended: {}", describe::cause_word(outcome.cause()))),
    };
    let mut parts = vec![format!("{} {}\n", paint(BOLD, escape(&who)), paint(style, verdict))];
    parts[0].extend(answer.outcome.iter().map(|outcome| text::paragraph(&outcome.summary, width)));
    parts.extend(answer.run.iter().map(facts));
    parts.extend(slowness.map(|it| bottlenecks(it, width)));
    for (name, tail) in [("stdout", &answer.stdout), ("stderr", &answer.stderr)] {
        parts.extend(tail.iter().filter(|_| lines > 0).map(|tail| last_lines(name, tail, lines)));
    }
    if !answer.missing.is_empty() {
        parts.push(terminal::paint_lines(WARNING, answer.missing.iter().map(|sentence| escape(sentence))));
    }
    parts.join("\n")
}

fn facts(run: &Run) -> String {
    let place = format!(
        "{} on {}",
        name_or(&run.framework_name, &run.framework_id),
        name_or(&run.hostname, &run.agent_id)
    );
    let took = run
        .started_at
        .zip(run.ended_at)
        .map(|(start, end)| units::duration(units::seconds_between(start, end)));
    let share = |percent: Option<f64>, whole: String| {
        percent.map(|it| format!(", {} of {whole}", units::percent(Some(it))))
    };
    let cpu = run.cpu_seconds.map(|_| {
        let allocated = format!("the {} cores allocated", units::number(run.allocated_cpus));
        let share = share(run.cpu_percent_of_allocated, allocated).unwrap_or_default();
        format!("{} CPU seconds{share}", describe::cpu_seconds(run.cpu_seconds, run.cpu_accuracy()))
    });
    let own = run
        .peak_working_set_bytes
        .map_or((run.peak_rss_bytes, "resident"), |bytes| (Some(bytes), "in its working set"));
    let bound = if run.peak_is_lower_bound { "at least " } else { "" };
    let peaks = [own, (run.peak_total_bytes, "with page cache")];
    let peaks: Vec<_> = peaks
        .iter()
        .filter_map(|(bytes, kind)| Some(format!("{} {kind}", units::bytes(Some((*bytes)?)))))
        .collect();
    let allocated =
        run.allocated_memory_bytes.map(|bytes| format!(", of {} allocated", units::bytes(Some(bytes))));
    let memory = (!peaks.is_empty())
        .then(|| format!("{bound}{}{}", peaks.join(" and "), allocated.unwrap_or_default()));
    let unmeasured = || "not measured".to_owned();
    let rows = [
        ("Run", format!("{}, of {place}", describe::short_id(&run.container_id))),
        (
            "Started",
            units::timestamp(run.started_at)
                + &took.map(|took| format!(", and took {took}")).unwrap_or_default(),
        ),
        ("CPU", cpu.unwrap_or_else(unmeasured)),
        ("Peak", memory.unwrap_or_else(unmeasured)),
    ];
    rows.map(|(title, value)| format!("  {}  {}\n", paint(DIM, format!("{title:7}")), escape(&value)))
        .concat()
}

fn last_lines(name: &str, tail: &OutputTail, most: usize) -> String {
    let lines: Vec<_> = tail.data.split_inclusive(|byte| *byte == b'\n').collect();
    let shown = &lines[lines.len().saturating_sub(most)..];
    let title = match shown.len() {
        0 if tail.complete => format!("{name} is empty."),
        0 if tail.gaps.is_empty() => format!("Nothing of {name} has arrived so far."),
        0 => format!("Nothing of {name} is known."),
        count if count == lines.len() && tail.offset == 0 => format!("{name}:"),
        _ => format!("The end of {name}:"),
    };
    let shared =
        if tail.shared && !shown.is_empty() { " (shared with the executor's other tasks)" } else { "" };
    let lines = shown.iter().map(|line| format!("  {}\n", text::output_line(line)));
    format!("{}{}\n{}", paint(BOLD, title), paint(DIM, shared), lines.collect::<String>())
}
