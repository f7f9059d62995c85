//! `sidelight usage`: what tasks use now, or used over a period.

mod csv;
pub(crate) mod view;

use std::io::{self, IsTerminal};
use std::time::Duration;

use sidelight_proto::time::Timestamp;
use sidelight_proto::v1::{GetUsageRequest, GetUsageResponse};

pub(crate) use self::view::{Sort, View};
use super::grouping::{self, Grouping, parse_grouping};
use crate::client::Client;
use crate::error::{Exit, Result};
use crate::parsers::{parse_nonzero_duration, parse_timestamp, seconds};
use crate::terminal::{self, DIM, WARNING, paint, text, units};

/// The largest page that the API gives.
pub(crate) const PAGE_SIZE: u32 = 5_000;

/// Show what tasks use, against what they were allocated
#[derive(clap::Args)]
#[command(mut_arg("json", |arg| arg.help("Print the answer as JSON; with --watch, one answer to a line")))]
#[command(after_help = "\
Examples:
  sidelight usage                               each framework, now
  sidelight usage --framework marathon -g task  the tasks of one framework
  sidelight usage -g app --sort cpu-waste -n 5  the five apps that leave most CPU unused
  sidelight usage -g label:team --since 24h     what each team used in the last day")]
pub(crate) struct Args {
    /// Give a row for each framework, framework_name, role, app, executor, task, run, agent, label:KEY or none
    #[arg(long, short, value_name = "WORDS", value_parser = parse_grouping, value_delimiter = ',', default_value = "framework")]
    group_by: Vec<Grouping>,
    /// The time that CPU use is averaged over; past 1m, memory and allocations are means too [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration, conflicts_with = "since")]
    window: Option<Duration>,
    /// Total a past period instead: 24h, 2026-03-01, RFC 3339 or epoch seconds
    #[arg(long, value_name = "TIME", value_parser = parse_timestamp)]
    since: Option<Timestamp>,
    /// The end of that period [default: now]
    #[arg(long, value_name = "TIME", value_parser = parse_timestamp, requires = "since")]
    until: Option<Timestamp>,
    /// What to put first; waste is what measured containers are allocated and do not use
    #[arg(long, value_name = "BY", default_value = "cpu")]
    sort: Sort,
    /// Show only the first rows; the total still holds them all
    #[arg(long, short = 'n', value_name = "ROWS", value_parser = clap::value_parser!(u32).range(1..=i64::from(PAGE_SIZE)))]
    limit: Option<u32>,
    /// Add limits, throttling, waiting, working set, cache, disk, block I/O and network
    #[arg(long)]
    wide: bool,
    /// Keep the figures up to date until interrupted
    #[arg(long, short, conflicts_with = "since")]
    watch: bool,
    /// The time between updates with --watch
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration, default_value = "2s")]
    refresh: Duration,
    #[command(flatten)]
    query: super::query::QueryArgs,
    /// Print every figure as CSV, with a line for each row and empty fields for what is unknown
    #[arg(long, conflicts_with_all = ["json", "watch"], help_heading = None)]
    csv: bool,
}

pub(crate) async fn run(args: Args) -> Result {
    let (client, selector) = args.query.connect().await?;
    let request = GetUsageRequest {
        selector: Some(selector),
        group_by: grouping::api_names(&args.group_by),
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
    if args.csv {
        return csv::print(&answer, &args.group_by);
    }
    if args.watch {
        return watch(&client, &args, &request, &view, answer).await;
    }
    args.query.print(&answer, || view.render(&answer, terminal::width().filter(|_| !args.wide)))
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
    let mut answer = client.call(client.usage().get_usage(request.clone())).await?;
    while limit.is_none() && !answer.next_page_token.is_empty() {
        request.page_token = answer.next_page_token;
        let page = client.call(client.usage().get_usage(request.clone())).await?;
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
    terminal::exit_on_closed_pipe();
    let redraws = io::stdout().is_terminal() && !args.query.json;
    let (mut answer, mut lost) = (first, false);
    loop {
        let time = units::timestamp(answer.time);
        if redraws {
            let heading = match lost {
                true => {
                    paint(WARNING, format!("The aggregator is not answering. These figures are from {time}."))
                }
                false => paint(DIM, format!("{time}, every {}", units::duration(args.refresh.as_secs_f64()))),
            };
            redraw(&heading, view, &answer)?;
        } else if !lost && args.query.json {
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
    let frame =
        terminal::strip_unwanted_color(&format!("{heading}\n{}", view.render(&answer, terminal::width())));
    terminal::write_raw(format!("\x1b[H{}\x1b[J", frame.replace('\n', "\x1b[K\n")).as_bytes())
}
