//! `sidelight runs`: each attempt, how it ended and what it used.

mod csv;
mod groups;
mod table;
mod watch;

use sidelight_proto::json::parse_enum_field;
use sidelight_proto::time::Timestamp;
use sidelight_proto::v1::{CrashLoop, EventType, ListRunsRequest, ListRunsResponse, WatchRunsRequest};

use self::groups::Column;
use crate::client::Client;
use crate::error::Result;
use crate::parsers::parse_timestamp;
use crate::terminal;

/// The largest page that the API gives.
const PAGE_SIZE: usize = 1_000;
/// The rows of a table unless more are asked for.
const DEFAULT_ROWS: usize = 30;

/// List each attempt of a task, how it ended and what it used
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sidelight runs --executor looper        every attempt of a crash loop, and their total
  sidelight runs --app /web --since 2h    the runs of an app in the last two hours
  sidelight runs --failed --since 12h     what failed last night
  sidelight runs --failed -g app,cause    failures counted by app and cause
  sidelight runs --watch --failed         each failure as it happens
  sidelight runs --task etl-7 --wide      with whole ids, agents and each outcome's summary
  sidelight runs --ended --json           every ended run, for a script")]
pub(crate) struct Args {
    /// Only runs that had not ended by then: 2h, 2026-03-01, RFC 3339 or epoch seconds
    #[arg(long, value_name = "TIME", value_parser = parse_timestamp)]
    since: Option<Timestamp>,
    /// Only runs that had started by then
    #[arg(long, value_name = "TIME", value_parser = parse_timestamp)]
    until: Option<Timestamp>,
    /// Only live runs
    #[arg(long, conflicts_with = "ended")]
    live: bool,
    /// Only ended runs
    #[arg(long)]
    ended: bool,
    /// Only runs that failed
    #[arg(long)]
    failed: bool,
    /// Only these causes: succeeded, exit_code, signal, out_of_memory, disk_limit, health_check, fetch_failed,
    /// launch_failed, killed, agent_lost, rejected or unknown
    #[arg(long, value_name = "CAUSES", value_parser = parse_cause, value_delimiter = ',')]
    cause: Vec<i32>,
    /// Count the runs by: cause, framework, framework_name, role, app, executor, task, run, agent or label:KEY
    #[arg(long, short, value_name = "WORDS", value_parser = groups::parse_column, value_delimiter = ',')]
    group_by: Vec<Column>,
    /// What to sort by, the latest or largest first
    #[arg(
        long,
        value_name = "WHAT",
        default_value = "start",
        ignore_case = true,
        conflicts_with = "group_by"
    )]
    #[arg(value_parser = ["start", "end", "duration", "cpu", "memory"])]
    sort: String,
    /// Print starts, ends and crash loops as they happen, from --since or from now
    #[arg(long, conflicts_with_all = ["until", "live", "group_by", "sort", "limit", "wide", "csv"])]
    watch: bool,
    /// With --watch: resume after the JSON line that had this cursor
    #[arg(long, requires = "watch", conflicts_with = "since")]
    cursor: Option<String>,
    /// Print a line of CSV for each run or group
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Show only the first runs, or all for 0; the total holds them all [default: 30, or all with --json or --csv]
    #[arg(long, short = 'n', value_name = "ROWS")]
    limit: Option<usize>,
    /// Add whole ids, frameworks, agents, more figures, Mesos's message and the outcome's summary
    #[arg(long)]
    wide: bool,
    #[command(flatten)]
    query: super::query::QueryArgs,
}

pub(crate) async fn run(args: Args) -> Result {
    let (client, selector) = args.query.connect().await?;
    if args.watch {
        let ends = [EventType::RunEnded, EventType::TaskEnded].map(i32::from);
        let request = WatchRunsRequest {
            selector: Some(selector),
            cursor: args.cursor.unwrap_or_default(),
            since: args.since,
            r#type: if args.ended { ends.into() } else { Vec::new() },
            failed: args.failed,
            cause: args.cause,
        };
        return watch::follow(&client, request, args.query.json).await;
    }
    let columns = groups::columns(&args.group_by);
    let request = ListRunsRequest {
        selector: Some(selector),
        since: args.since,
        until: args.until,
        live: (args.live || args.ended).then_some(args.live),
        failed: args.failed.then_some(true),
        cause: args.cause,
        group_by: columns.iter().filter_map(Column::api_name).collect(),
        order_by: args.sort.to_lowercase(),
        ..Default::default()
    };
    let limit = match args.limit {
        None if !args.query.json && !args.csv => DEFAULT_ROWS,
        None | Some(0) => usize::MAX,
        Some(limit) => limit,
    };
    let mut answer = fetch(&client, request, if columns.is_empty() { limit } else { 1 }).await?;
    if !columns.is_empty() {
        (answer.runs, answer.next_page_token) = Default::default();
        let shown = args.limit.map_or(usize::MAX, |_| limit).min(answer.groups.len());
        answer.groups_left_out += answer.groups.split_off(shown).len() as u32;
    }
    if args.csv {
        // The runs themselves are all there, unless they were sorted.
        let is_whole =
            columns.is_empty() && args.sort.eq_ignore_ascii_case("start") && answer.causes.is_empty();
        groups::warnings(&answer).iter().filter(|_| !is_whole).for_each(terminal::warn);
        return if columns.is_empty() {
            csv::of_runs(&answer.runs)
        } else {
            csv::of_groups(&answer.groups, &columns)
        };
    }
    let width = terminal::width().filter(|_| !args.wide);
    args.query.print(&answer, || {
        if columns.is_empty() {
            table::render(&answer, args.wide, width)
        } else {
            groups::render(&answer, &columns, width)
        }
    })
}

fn parse_cause(text: &str) -> std::result::Result<i32, String> {
    parse_enum_field::<ListRunsRequest>("cause", text)
}

async fn fetch(client: &Client, mut request: ListRunsRequest, limit: usize) -> Result<ListRunsResponse> {
    let mut answer = ListRunsResponse::default();
    loop {
        request.page_size = PAGE_SIZE.min(limit - answer.runs.len()) as u32;
        let page = client.call(client.usage().list_runs(request.clone())).await?;
        answer.runs.extend(page.runs);
        if answer.totals.is_none() {
            (answer.totals, answer.causes) = (page.totals, page.causes);
            (answer.groups, answer.groups_left_out) = (page.groups, page.groups_left_out);
        }
        for found in page.crash_loops {
            let ids = |of: &CrashLoop| (of.framework_id.clone(), of.executor_id.clone(), of.app.clone());
            if answer.crash_loops.iter().all(|known| ids(known) != ids(&found)) {
                answer.crash_loops.push(found);
            }
        }
        answer.next_page_token.clone_from(&page.next_page_token);
        if page.next_page_token.is_empty() || answer.runs.len() >= limit {
            return Ok(answer);
        }
        request.page_token = page.next_page_token;
    }
}
