//! `sidelight forecast`: what comes next, for a selection or for the user's own series.

pub(crate) mod input;

use std::path::{Path, PathBuf};
use std::time::Duration;

use sidelight_proto::time;
use sidelight_proto::v1::{Backtest, ForecastRequest, ForecastResponse, Selector};

use super::history::{self, Resource};
use crate::error::{Error, Result};
use crate::parsers::{parse_nonzero_duration, seconds};
use crate::terminal::chart::{self, Sample, Unit};
use crate::terminal::table::{Cell, Table};
use crate::terminal::{self, BOLD, DIM, WARNING, paint, paint_lines, text, units};

/// The table shows this many points at most, evenly spread. JSON has them all.
const MAX_ROWS: usize = 6;

/// Forecast CPU or memory, or a series of your own, with an 80% band
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sidelight forecast                               the cluster's CPU in the next hour
  sidelight forecast --app /web --resource memory  one app's memory
  sidelight forecast --values requests.csv         a table with a column of times
  sidelight forecast --values - --step 5m          numbers from standard input")]
pub(crate) struct Args {
    /// What to forecast
    #[arg(long, default_value = "cpu")]
    resource: Resource,
    /// How far ahead [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration)]
    horizon: Option<Duration>,
    /// Forecast your own series: numbers, a JSON array or a table, from a file or - for standard input
    #[arg(long, value_name = "FILE")]
    values: Option<PathBuf>,
    /// The table's column to forecast, by heading or by number from 1
    #[arg(long, requires = "values")]
    column: Option<String>,
    /// The time between values [default: from the table's times, or one that suits the history]
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration)]
    step: Option<Duration>,
    #[command(flatten)]
    query: super::query::QueryArgs,
}

pub(crate) async fn run(args: Args) -> Result {
    let client = args.query.server.client()?;
    let mut request = ForecastRequest {
        step_seconds: seconds(args.step),
        horizon_seconds: seconds(args.horizon),
        ..Default::default()
    };
    let (title, unit) = if let Some(path) = &args.values {
        let series = read_series(&args, path)?;
        (request.values, request.step_seconds) = (series.values, series.step_seconds);
        (text::name_or(&series.name, "Your series").to_owned(), Unit::Number)
    } else {
        request.selector = Some(args.query.selector.resolve(&client).await?);
        request.resource = if args.resource == Resource::Cpu { "cpu" } else { "memory" }.to_owned();
        (args.resource.title().to_owned(), args.resource.unit())
    };
    let answer = client.call(client.planning().forecast(request)).await?;
    args.query.print(&answer, || render(&answer, &title, unit))
}

/// The user's series, with its step settled.
fn read_series(args: &Args, path: &Path) -> Result<input::Series> {
    if args.query.selector.unresolved() != Selector::default() {
        return Err(Error::bad_request(
            "--values is forecast by itself; leave out the flags that select tasks",
        ));
    }
    let mut series = input::read(path, args.column.as_deref()).map_err(Error::bad_request)?;
    series.warnings.iter().for_each(terminal::warn);
    match (series.step_seconds, seconds(args.step)) {
        (None, None) => return Err(Error::bad_request("say how far apart the values are, as in --step 5m")),
        (Some(found), Some(given)) if (found - given).abs() > found / 10.0 => {
            let [found, given] = [found, given].map(units::duration);
            return Err(Error::bad_request(format!(
                "the table's times are {found} apart, not {given}; leave out --step"
            )));
        }
        (found, given) => series.step_seconds = given.or(found),
    }
    Ok(series)
}

fn render(answer: &ForecastResponse, title: &str, unit: Unit) -> String {
    let width = history::chart_width();
    let style = if answer.history_too_short { WARNING } else { DIM };
    let prose = |note: &str| paint_lines(style, text::wrap(note, width).lines());
    if answer.points.is_empty() {
        return format!("There is no history to forecast from.\n{}", prose(&answer.note));
    }
    let horizon = answer.points.len() as f64 * answer.step_seconds;
    let basis = format!(
        "next {}, from {} of history",
        units::duration(horizon),
        units::duration(answer.history_seconds)
    );
    let heading = format!("{}  {}", paint(BOLD, text::escape(title)), paint(DIM, basis));
    let backtest =
        answer.backtest.map(|backtest| prose(&describe_backtest(&backtest, unit))).unwrap_or_default();
    let table = table(answer, unit).render(None);
    format!("{heading}\n{}\n{table}\n{}{backtest}", draw(answer, unit, width), prose(&answer.note))
}

fn draw(answer: &ForecastResponse, unit: Unit, width: usize) -> String {
    let samples: Vec<_> = (answer.points.iter())
        .map(|point| Sample {
            value: point.value,
            band: point.lower.or(point.value).zip(point.upper.or(point.value)),
            ..Default::default()
        })
        .collect();
    let horizon = samples.len() as f64 * answer.step_seconds;
    let chart = match answer.points.first().and_then(|point| point.time) {
        Some(start) => {
            let end = time::from_ms(time::to_ms(start).saturating_add((horizon * 1000.0) as i64));
            chart::draw(&samples, unit, width, history::time_label(start, end))
        }
        None => {
            chart::draw(&samples, unit, width, |fraction| format!("+{}", units::duration(fraction * horizon)))
        }
    };
    chart + &chart::legend(&samples)
}

fn table(answer: &ForecastResponse, unit: Unit) -> Table {
    let mut table = Table::new(["AHEAD", "TIME", "FORECAST", "LOW", "HIGH"]);
    let (points, rows) = (answer.points.len(), answer.points.len().min(MAX_ROWS));
    for steps in (1..=rows).map(|row| row * points / rows) {
        let point = &answer.points[steps - 1];
        let ahead = Cell::number(units::duration(steps as f64 * answer.step_seconds));
        let time = point.time.map(|time| units::timestamp(Some(time))).unwrap_or_default();
        let figures = [point.value, point.lower, point.upper].map(|value| Cell::number(unit.format(value)));
        table.row([ahead, time.into()].into_iter().chain(figures));
    }
    table
}

fn describe_backtest(backtest: &Backtest, unit: Unit) -> String {
    let error = unit.format(backtest.mean_absolute_error);
    let mut text = format!(
        "Tried from {} in its past, it was off by {error} on average",
        text::count(backtest.origins, "moment")
    );
    if let Some(relative) = backtest.relative_error {
        text += &format!(", {relative:.2} times the error of repeating the last value");
    }
    if let Some(within) = backtest.percent_within_band {
        text += &format!(", and the band held {within:.0}% of outcomes");
    }
    text + "."
}
