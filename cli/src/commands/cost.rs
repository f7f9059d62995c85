//! `sidelight cost`: hours and money for a period.

use sidelight_proto::time::Timestamp;
use sidelight_proto::v1::{Charge, CostRow, GetCostsRequest, GetCostsResponse};

use super::grouping::{self, Grouping, Names, parse_grouping};
use super::usage::PAGE_SIZE;
use crate::error::Result;
use crate::parsers::parse_timestamp;
use crate::terminal::table::{Cell, Table};
use crate::terminal::text::escape;
use crate::terminal::{self, BOLD, DIM, WARNING, csv, paint_lines, units};

/// Show what each team, app or framework cost, and how much of that was idle
#[derive(clap::Args)]
#[command(after_help = "\
Money needs the aggregator's --prices. Without them the answer is in hours.

Examples:
  sidelight cost                                        each framework, over the last 30 days
  sidelight cost -g label:team --month last             each team, last month
  sidelight cost -g role,app --month 2026-03 --csv > march.csv")]
pub(crate) struct Args {
    /// Give a row for each framework, framework_name, role, app, label:KEY or none
    #[arg(long, short, value_name = "WORDS", value_parser = parse_grouping, value_delimiter = ',', default_value = "framework_name")]
    group_by: Vec<Grouping>,
    /// A calendar month: 2026-03, this or last
    #[arg(long, value_name = "MONTH", value_parser = parse_month, conflicts_with_all = ["since", "until"])]
    month: Option<(Timestamp, Timestamp)>,
    /// The start: 24h, 2026-03-01, RFC 3339 or epoch seconds [default: 30 days before the end]
    #[arg(long, value_name = "TIME", value_parser = parse_timestamp)]
    since: Option<Timestamp>,
    /// The end [default: now]
    #[arg(long, value_name = "TIME", value_parser = parse_timestamp)]
    until: Option<Timestamp>,
    #[command(flatten)]
    query: super::query::QueryArgs,
    /// Print every figure as CSV, with a line for each row
    #[arg(long, conflicts_with = "json", help_heading = None)]
    csv: bool,
}

/// Its first day and the next month's are read as `--since` reads a date.
fn parse_month(text: &str) -> std::result::Result<(Timestamp, Timestamp), String> {
    let today = jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::system()).date();
    let (this, one) = (today.first_of_month(), jiff::Span::new().months(1));
    let first = match text.trim().to_lowercase().as_str() {
        "this" => Some(this),
        "last" => this.checked_sub(one).ok(),
        other => other.split_once(['-', '/']).and_then(|(year, month)| {
            jiff::civil::Date::new(year.parse().ok().filter(|year| *year >= 1970)?, month.parse().ok()?, 1)
                .ok()
        }),
    };
    let start = |date: jiff::civil::Date| parse_timestamp(&date.to_string()).ok();
    let span = first.and_then(|first| start(first).zip(start(first.checked_add(one).ok()?)));
    span.ok_or_else(|| "write a year and a month, such as 2026-03, or `this` or `last`".into())
}

pub(crate) async fn run(args: Args) -> Result {
    let (client, selector) = args.query.connect().await?;
    let (since, until) =
        args.month.map_or((args.since, args.until), |(since, until)| (Some(since), Some(until)));
    let group_by = grouping::api_names(&args.group_by);
    let mut request = GetCostsRequest {
        selector: Some(selector),
        group_by,
        since,
        until,
        page_size: PAGE_SIZE,
        ..Default::default()
    };
    let mut answer = client.call(client.usage().get_costs(request.clone())).await?;
    while !answer.next_page_token.is_empty() {
        (request.since, request.until, request.page_token) =
            (answer.since, answer.until, answer.next_page_token);
        let page = client.call(client.usage().get_costs(request.clone())).await?;
        answer.rows.extend(page.rows);
        answer.next_page_token = page.next_page_token;
    }
    let size = |row: &CostRow| row.allocated.and_then(|it| it.money.or(it.core_hours)).unwrap_or(0.0);
    answer.rows.sort_by(|a, b| size(b).total_cmp(&size(a)));
    answer.warnings.iter().for_each(terminal::warn);
    if args.csv {
        return csv::print(csv_rows(&answer, &args.group_by));
    }
    args.query.print(&answer, || render(&answer, &args.group_by))
}

type Figure = fn(Charge) -> Option<f64>;
type Part = fn(&CostRow) -> Option<Charge>;

const FIGURES: [(&str, Figure); 5] = [
    ("money", |it| it.money),
    ("core_hours", |it| it.core_hours),
    ("memory_gib_hours", |it| it.memory_gib_hours),
    ("disk_gib_hours", |it| it.disk_gib_hours),
    ("gpu_hours", |it| it.gpu_hours),
];
const PARTS: [(&str, Part); 5] = [
    ("allocated", |row| row.allocated),
    ("used", |row| row.used),
    ("idle", |row| row.idle),
    ("unmeasured", |row| row.unmeasured),
    ("unallocated", |row| row.unallocated),
];

fn csv_rows(answer: &GetCostsResponse, groupings: &[Grouping]) -> Vec<Vec<String>> {
    let mut header = grouping::csv_header(groupings);
    header.extend(["since", "until", "currency"].map(String::from));
    header.extend(FIGURES.iter().flat_map(|(figure, _)| PARTS.map(|(part, _)| format!("{part}_{figure}"))));
    let line = |row: &CostRow| {
        let mut line = grouping::csv_fields(groupings, row.key.as_ref(), &row.name);
        line.extend([csv::optional(answer.since), csv::optional(answer.until), csv::text(&answer.currency)]);
        line.extend(
            FIGURES
                .iter()
                .flat_map(|(_, figure)| PARTS.map(|(_, part)| csv::optional(part(row).and_then(figure)))),
        );
        line
    };
    [header].into_iter().chain(answer.rows.iter().map(line)).collect()
}

fn render(answer: &GetCostsResponse, keys: &[Grouping]) -> String {
    let range = units::time_range(answer.since.unwrap_or_default(), answer.until.unwrap_or_default());
    let Some((total, allocated)) = answer.total.as_ref().and_then(|total| Some((total, total.allocated?)))
    else {
        return paint_lines(WARNING, [format!("No agent reported from {range}, so its cost is unknown.")]);
    };
    let [(_, money), (_, cores), (_, memory), (_, disk), (_, gpus)] = FIGURES;
    let [of_allocated, used, idle, unmeasured, unallocated] = PARTS.map(|(_, part)| part);
    let is_priced = allocated.money.is_some();
    let mut columns: Vec<(&str, Part, Figure)> = match is_priced {
        true => vec![
            ("COST", of_allocated, money),
            ("USED", used, money),
            ("IDLE", idle, money),
            ("UNMEASURED", unmeasured, money),
            ("UNALLOCATED", unallocated, money),
            ("CORE-HOURS", of_allocated, cores),
            ("GIB-HOURS", of_allocated, memory),
        ],
        false => vec![
            ("CORE-HOURS", of_allocated, cores),
            ("CPU-USED", used, cores),
            ("CPU-UNALLOCATED", unallocated, cores),
            ("GIB-HOURS", of_allocated, memory),
            ("MEM-USED", used, memory),
            ("MEM-UNALLOCATED", unallocated, memory),
        ],
    };
    let rare = [("DISK-GIB-HOURS", of_allocated, disk), ("GPU-HOURS", of_allocated, gpus)];
    columns.extend(rare.into_iter().filter(|(.., figure)| figure(allocated) > Some(0.0)));
    let cells =
        |row| columns.iter().map(move |(_, part, figure)| Cell::number(amount(part(row).and_then(figure))));
    let mut table = Table::new(
        keys.iter().map(Grouping::title).chain(columns.iter().map(|(title, ..)| (*title).to_owned())),
    );
    for row in &answer.rows {
        let (key, names) =
            (row.key.clone().unwrap_or_default(), Names { framework: &row.framework_name, agent: "" });
        table.row(keys.iter().map(|grouping| Cell::from(grouping.format(&key, &names))).chain(cells(row)));
    }
    if keys != [Grouping::None] {
        let label = (0..keys.len()).map(|index| Cell::from(if index == 0 { "TOTAL" } else { "" }));
        table.row(label.chain(cells(total)).map(|cell| cell.styled(BOLD)));
    }

    let in_all = |charge: Charge| match charge.money {
        Some(money) => format!("{} {}", amount(Some(money)), escape(&answer.currency)).trim_end().to_owned(),
        None => format!(
            "{} core-hours and {} GiB-hours",
            amount(charge.core_hours),
            amount(charge.memory_gib_hours)
        ),
    };
    let mut notes = vec![format!(
        "From {range}. {} what was allocated.",
        if is_priced { "COST and the hours are for" } else { "The hours are" }
    )];
    if let Some(capacity) = answer.capacity {
        notes.push(format!(
            "The cluster's capacity was {}. UNALLOCATED is each row's share of the part that nobody held.",
            in_all(capacity)
        ));
    }
    let missing = answer.missing.filter(|it| it.core_hours > Some(0.005));
    notes.extend(missing.map(|it| {
        format!("Of that capacity, {} is missing from the rows, as its agents did not report.", in_all(it))
    }));
    format!("{}\n{}", table.render(terminal::width()), paint_lines(DIM, notes))
}

fn amount(figure: Option<f64>) -> String {
    figure
        .map_or(units::UNKNOWN.to_owned(), |figure| format!("{:.2}", (figure * 100.0).round() / 100.0 + 0.0))
}
