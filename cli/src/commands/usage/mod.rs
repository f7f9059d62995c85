//! `sidelight usage`: what tasks use now, or used over a period.

pub(crate) mod view;

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use clap::ValueEnum;
use sidelight_proto::{
    time::Timestamp,
    v1::{GetUsageRequest, GetUsageResponse, UsageRow},
};

use self::view::View;
use super::grouping::{self, Grouping};
use crate::{
    args::{moment, period, seconds},
    client::{Client, ServerArgs},
    error::{Exit, Result},
    select::SelectorArgs,
    terminal::{self, DIM, DOUBTFUL, paint, text, units},
};

/// The largest page that the API gives.
pub(crate) const PAGE_SIZE: u32 = 5_000;

/// Show what tasks use, against what they were allocated
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sidelight usage                               each framework, now
  sidelight usage --framework marathon -g task  the tasks of one framework
  sidelight usage -g app --sort cpu-waste -n 5  the five apps that leave most CPU unused
  sidelight usage -g label:team --since 30d     core-hours and GiB-hours for chargeback")]
pub(crate) struct Args {
    /// One row for each: framework, framework_name, role, app, executor, task, run, agent, label:KEY or none
    #[arg(long, short, value_name = "WORDS", value_delimiter = ',', default_value = "framework")]
    group_by: Vec<Grouping>,
    /// The time that CPU use is averaged over; past 1m, memory and allocations are means too [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = period, conflicts_with = "since")]
    window: Option<Duration>,
    /// Total a past period instead: 24h, 2026-03-01, RFC 3339 or epoch seconds
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<Timestamp>,
    /// The end of that period [default: now]
    #[arg(long, value_name = "TIME", value_parser = moment, requires = "since")]
    until: Option<Timestamp>,
    /// What to put first; waste is what measured containers are allocated and do not use
    #[arg(long, value_name = "BY", default_value = "cpu")]
    sort: Sort,
    /// Show only the first rows; the total still holds them all
    #[arg(long, short = 'n', value_name = "ROWS", value_parser = clap::value_parser!(u32).range(1..=i64::from(PAGE_SIZE)))]
    limit: Option<u32>,
    /// Add limits, throttling, cache, disk, block I/O and network
    #[arg(long)]
    wide: bool,
    /// Keep the figures up to date until interrupted
    #[arg(long, short, conflicts_with = "since")]
    watch: bool,
    /// The time between updates with --watch
    #[arg(long, value_name = "DURATION", value_parser = period, default_value = "2s")]
    refresh: Duration,
    /// Print the answer as JSON; with --watch, one answer to a line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    selector: SelectorArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Sort {
    Cpu,
    #[value(alias = "mem")]
    Memory,
    #[value(alias = "cpu_waste")]
    CpuWaste,
    #[value(alias = "memory_waste")]
    MemoryWaste,
    #[value(alias = "key")]
    Name,
}

impl Sort {
    pub(crate) fn order_by(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::CpuWaste => "cpu_waste",
            Self::MemoryWaste => "memory_waste",
            Self::Name => "key",
        }
    }

    /// Puts the largest first and the unknown last, and equals in order of name.
    pub(crate) fn apply(self, rows: &mut [UsageRow]) {
        let figure = |row: &UsageRow| match self {
            Self::Cpu => row.cpu?.used,
            Self::Memory => row.memory?.used,
            Self::CpuWaste => view::waste(row, row.cpu?),
            Self::MemoryWaste => view::waste(row, row.memory?),
            Self::Name => None,
        };
        let size = |row: &UsageRow| figure(row).unwrap_or(f64::NEG_INFINITY);
        rows.sort_by(|a, b| size(b).total_cmp(&size(a)).then_with(|| a.name.cmp(&b.name)));
    }
}

pub(crate) async fn run(args: Args) -> Result {
    let client = args.server.client()?;
    let request = GetUsageRequest {
        selector: Some(args.selector.resolve(&client).await?),
        group_by: grouping::api_words(&args.group_by),
        window_seconds: seconds(args.window),
        since: args.since,
        // Fixed here, so that every page is of the same period.
        until: args.since.map(|_| args.until.unwrap_or_else(units::now)),
        ..Default::default()
    };
    let view = View {
        groupings: &args.group_by,
        wide: args.wide,
        sort: args.sort,
        period: request.since.zip(request.until),
    };
    let answer = fetch(&client, request.clone(), args.sort, args.limit).await?;
    answer.warnings.iter().for_each(terminal::warn);
    if args.watch {
        watch(&client, &args, &request, &view, answer).await
    } else if args.json {
        terminal::print_json(&answer)
    } else {
        terminal::print(&view.render(&answer, terminal::width().filter(|_| !args.wide)))
    }
}

/// The first `limit` rows, or all pages joined.
pub(crate) async fn fetch(
    client: &Client,
    mut request: GetUsageRequest,
    sort: Sort,
    limit: Option<u32>,
) -> Result<GetUsageResponse> {
    // Figures move between pages, so only the order of keys neither repeats a row nor skips one.
    request.order_by = if limit.is_some() { sort } else { Sort::Name }.order_by().to_owned();
    request.page_size = limit.unwrap_or(PAGE_SIZE);
    let mut answer = client.ask(client.usage().get_usage(request.clone())).await?;
    while limit.is_none() && !answer.next_page_token.is_empty() {
        request.page_token = answer.next_page_token;
        let page = client.ask(client.usage().get_usage(request.clone())).await?;
        answer.rows.extend(page.rows);
        answer.next_page_token = page.next_page_token;
    }
    sort.apply(&mut answer.rows);
    Ok(answer)
}

async fn watch(
    client: &Client,
    args: &Args,
    request: &GetUsageRequest,
    view: &View<'_>,
    first: GetUsageResponse,
) -> Result {
    terminal::exit_with_reader();
    let redraws = io::stdout().is_terminal() && !args.json;
    let (mut answer, mut lost) = (first, false);
    loop {
        let time = units::moment(answer.time);
        if redraws {
            let heading = match lost {
                true => paint(
                    DOUBTFUL,
                    format!("The aggregator is not answering. These figures are from {time}."),
                ),
                false => paint(DIM, format!("{time}, every {}", units::duration(args.refresh.as_secs_f64()))),
            };
            redraw(&heading, view, &answer)?;
        } else if !lost && args.json {
            terminal::print_json_line(&answer)?;
        } else if !lost {
            terminal::print(&format!("{time}\n{}\n", view.render(&answer, None)))?;
        }
        tokio::time::sleep(args.refresh).await;
        match fetch(client, request.clone(), args.sort, args.limit).await {
            Ok(next) => (answer, lost) = (next, false),
            Err(error) if error.exit == Exit::Unavailable => {
                if !lost && !redraws {
                    terminal::warn(format!("{}; still trying", text::first_line(&error.message)));
                }
                lost = true;
            }
            Err(error) => return Err(error),
        }
    }
}

/// Draws over the last frame, with as many rows as leave room for the total and the coverage.
fn redraw(heading: &str, view: &View, answer: &GetUsageResponse) -> Result {
    const OTHER_LINES: usize = 9;
    let mut answer = answer.clone();
    if let Some((_, height)) = terminal::size() {
        answer.rows.truncate(height.saturating_sub(OTHER_LINES).max(1));
    }
    let frame = terminal::for_stdout(&format!("{heading}\n{}", view.render(&answer, terminal::width())));
    terminal::write_raw(format!("\x1b[H{}\x1b[J", frame.replace('\n', "\x1b[K\n")).as_bytes())
}
