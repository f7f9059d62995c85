//! `sidelight history`: use over time, as charts, CSV or JSON.

use std::time::Duration;

use clap::ValueEnum;
use sidelight_proto::time::{self, Timestamp};
use sidelight_proto::v1::{Coverage, GetHistoryRequest, GetHistoryResponse, Point, PointValue, Series};

use super::details;
use super::grouping::{self, Grouping, parse_grouping};
use crate::error::{Error, Result};
use crate::parsers::{parse_nonzero_duration, parse_timestamp, seconds};
use crate::terminal::chart::{self, Sample, Unit};
use crate::terminal::table::{Cell, Table};
use crate::terminal::text::{escape, name_or};
use crate::terminal::{self, ACCENT, BOLD, DIM, csv, paint, units};

/// With more series than this, each gets one line instead of a chart.
const MAX_CHARTS: usize = 2;
/// The allocation is drawn if it is at most this many times the highest use.
const MAX_CEILING_RATIO: f64 = 3.0;

/// Chart CPU and memory over time
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sidelight history                                    the whole cluster over the last hour
  sidelight history --app /web --since 2d              one app over two days
  sidelight history -g app --resource memory           a line for each app
  sidelight history -g framework --step 1h --since 7d --csv > week.csv")]
pub(crate) struct Args {
    /// One series for each: framework, framework_name, role, app, executor, task, run, agent or label:KEY
    #[arg(long, short, value_name = "WORDS", value_parser = parse_grouping, value_delimiter = ',')]
    group_by: Vec<Grouping>,
    /// The start: 90m, 2d, 2026-03-01, RFC 3339 or epoch seconds [default: an hour before the end]
    #[arg(long, value_name = "TIME", value_parser = parse_timestamp)]
    since: Option<Timestamp>,
    /// The end [default: now]
    #[arg(long, value_name = "TIME", value_parser = parse_timestamp)]
    until: Option<Timestamp>,
    /// The time between points [default: one that gives a few hundred]
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration)]
    step: Option<Duration>,
    /// Chart only this resource
    #[arg(long)]
    resource: Option<Resource>,
    /// Add throttling, waiting, working set, I/O, network and an agent's host to --csv or --json
    #[arg(long)]
    details: bool,
    #[command(flatten)]
    query: super::query::QueryArgs,
    /// Print a line of CSV for each point, with empty fields in a hole
    #[arg(long, conflicts_with = "json", help_heading = None)]
    csv: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Resource {
    Cpu,
    #[value(alias = "mem")]
    Memory,
}

impl Resource {
    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Cpu => "CPU (cores)",
            Self::Memory => "Memory (RSS)",
        }
    }

    pub(crate) fn unit(self) -> Unit {
        match self {
            Self::Cpu => Unit::Number,
            Self::Memory => Unit::Bytes,
        }
    }

    fn format(self, value: Option<f64>) -> String {
        match self {
            Self::Cpu => units::decimal(value),
            Self::Memory => units::bytes(value),
        }
    }

    fn value_at(self, point: &Point) -> PointValue {
        match self {
            Self::Cpu => point.cpu,
            Self::Memory => point.memory,
        }
        .unwrap_or_default()
    }

    pub(crate) fn samples(self, series: &Series) -> Vec<Sample> {
        let partial = |of: Coverage| {
            of.agents_reporting < of.agents_expected || of.containers_measured < of.containers_running
        };
        let sample = |point: &Point| Sample {
            value: self.value_at(point).used,
            ceiling: self.value_at(point).allocated,
            band: None,
            partial: point.coverage.is_some_and(partial),
        };
        series.points.iter().map(sample).collect()
    }

    /// The mean use, the peak where the series has one, and the mean allocation.
    fn summary(self, series: &Series) -> [Option<f64>; 3] {
        let values = || series.points.iter().map(|point| self.value_at(point));
        [
            chart::mean(values().filter_map(|value| value.used)),
            values().filter_map(|value| value.peak).reduce(f64::max),
            chart::mean(values().filter_map(|value| value.allocated)),
        ]
    }
}

pub(crate) async fn run(args: Args) -> Result {
    if args.details && !args.csv && !args.query.json {
        return Err(Error::bad_request(
            "details have no chart; add --csv or --json, or ask `sidelight explain TASK`",
        ));
    }
    let (client, selector) = args.query.connect().await?;
    let request = GetHistoryRequest {
        selector: Some(selector),
        group_by: grouping::api_names(&args.group_by),
        since: args.since,
        until: args.until,
        step_seconds: seconds(args.step),
        details: args.details,
    };
    let answer = client.call(client.usage().get_history(request)).await?;
    answer.warnings.iter().for_each(terminal::warn);
    if args.csv {
        return csv::print(csv_rows(&answer, &args.group_by, args.details));
    }
    let resources = args.resource.map_or(vec![Resource::Cpu, Resource::Memory], |only| vec![only]);
    args.query.print(&answer, || render(&answer, &resources, chart_width()))
}

pub(crate) fn chart_width() -> usize {
    terminal::width().unwrap_or(80).min(160)
}

/// Names the time at a fraction of the way from `since` to `until`, as finely as that span needs.
pub(crate) fn time_label(since: Timestamp, until: Timestamp) -> impl Fn(f64) -> String {
    let span = units::seconds_between(since, until);
    let format = match span as u64 {
        0..1_200 => "%T",
        1_200..80_000 => "%H:%M",
        80_000..1_000_000 => "%b %d %H:%M",
        _ => "%F",
    };
    move |fraction| {
        units::strftime(time::from_ms(time::to_ms(since) + (span * fraction * 1000.0) as i64), format)
    }
}

fn render(answer: &GetHistoryResponse, resources: &[Resource], width: usize) -> String {
    let (since, until) = (answer.since.unwrap_or_default(), answer.until.unwrap_or_default());
    let range = units::time_range(since, until);
    let measured = |point: &Point| resources.iter().any(|resource| resource.value_at(point).used.is_some());
    if !answer.series.iter().flat_map(|series| &series.points).any(measured) {
        return format!("Nothing that matches was measured from {range}.\n");
    }
    let mut sections = Vec::new();
    let mut footer = format!("{range}, in steps of {}.", units::duration(answer.step_seconds));
    if answer.series.len() > MAX_CHARTS {
        sections.extend(resources.iter().map(|&resource| sparklines(&answer.series, resource, width)));
        footer += "\nEach line has its own scale. _ is zero and · is no data.";
    } else {
        let mut drawn = Vec::new();
        for series in &answer.series {
            for &resource in resources {
                let mut samples = resource.samples(series);
                let note = if hide_distant_ceiling(&mut samples) { " (off the chart)" } else { "" };
                sections.push(
                    heading(series, resource, note)
                        + &chart::draw(&samples, resource.unit(), width, time_label(since, until)),
                );
                drawn.extend(samples);
            }
        }
        sections.push(chart::legend(&drawn));
    }
    format!("{}\n{}\n", sections.join("\n"), paint(DIM, footer))
}

/// Leaves out an allocation so far above the use that it would flatten it, and says whether it did.
fn hide_distant_ceiling(samples: &mut [Sample]) -> bool {
    let highest = |pick: fn(&Sample) -> Option<f64>| samples.iter().filter_map(pick).fold(0.0, f64::max);
    let used = highest(|sample| sample.value);
    let distant = used > 0.0 && highest(|sample| sample.ceiling) > used * MAX_CEILING_RATIO;
    if distant {
        samples.iter_mut().for_each(|sample| sample.ceiling = None);
    }
    distant
}

fn name(series: &Series) -> String {
    format!("{}{}", series.name, if series.shared { " (shared)" } else { "" })
}

fn heading(series: &Series, resource: Resource, note: &str) -> String {
    let known = ["mean", "peak", "allocated"]
        .into_iter()
        .zip(resource.summary(series))
        .filter(|(_, value)| value.is_some());
    let figures: Vec<_> = known.map(|(what, value)| format!("{what} {}", resource.format(value))).collect();
    let name = escape(&name(series));
    let title =
        if name.is_empty() { resource.title().to_owned() } else { format!("{name}: {}", resource.title()) };
    format!("{}  {}\n", paint(BOLD, title), paint(DIM, figures.join(", ") + note))
}

fn sparklines(all: &[Series], resource: Resource, width: usize) -> String {
    let mut rows: Vec<_> = all.iter().map(|series| (series, resource.summary(series))).collect();
    rows.sort_by(|(_, a), (_, b)| b[0].unwrap_or(-1.0).total_cmp(&a[0].unwrap_or(-1.0)));
    let mut table = Table::new([resource.title(), "", "MEAN", "PEAK", "ALLOC"]).optional([4]);
    for (series, summary) in rows {
        let line =
            Cell::number(chart::sparkline(&resource.samples(series), (width / 3).max(10))).styled(ACCENT);
        let figures = summary.map(|value| Cell::number(resource.format(value)));
        table.row([name_or(&name(series), units::UNKNOWN).into(), line].into_iter().chain(figures));
    }
    table.render(terminal::width())
}

fn csv_rows(answer: &GetHistoryResponse, groupings: &[Grouping], with_details: bool) -> Vec<Vec<String>> {
    const FIGURES: [&str; 6] = ["used", "allocated", "peak", "p50", "p95", "p99"];
    let more = |point: &Point| {
        let all = details::rate_fields!(point).into_iter().chain(details::fields(point.details));
        all.chain(details::host_fields(point.host)).filter(move |_| with_details)
    };
    let mut header = vec!["time".to_owned()];
    header.extend(grouping::csv_header(groupings));
    header.extend(
        ["cpu", "memory"].iter().flat_map(|resource| FIGURES.map(|figure| format!("{resource}_{figure}"))),
    );
    header.extend(
        ["cpu_seconds", "agents_reporting", "agents_expected", "containers_measured", "containers_running"]
            .map(String::from),
    );

    header.extend(more(&Point::default()).map(|(name, _)| name.to_owned()));
    let mut rows = vec![header];
    for series in &answer.series {
        let names = grouping::csv_fields(groupings, series.key.as_ref(), &series.name);
        for point in &series.points {
            let (time, figures) = (
                csv::optional(point.time),
                csv_figures(point).chain(more(point).map(|(_, value)| value)).map(csv::optional),
            );
            rows.push([time].into_iter().chain(names.iter().cloned()).chain(figures).collect());
        }
    }
    rows
}

fn csv_figures(point: &Point) -> impl Iterator<Item = Option<f64>> {
    let figures = |of: PointValue| [of.used, of.allocated, of.peak, of.p50, of.p95, of.p99];
    let counts = point.coverage.map_or([None; 4], |of| {
        [of.agents_reporting, of.agents_expected, of.containers_measured, of.containers_running]
            .map(|count| Some(count.into()))
    });
    [Resource::Cpu.value_at(point), Resource::Memory.value_at(point)]
        .into_iter()
        .flat_map(figures)
        .chain([point.cpu_seconds])
        .chain(counts)
}
