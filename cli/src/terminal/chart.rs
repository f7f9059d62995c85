//! Charts of one series over time, drawn with block characters.

use anstyle::Style;
use unicode_width::UnicodeWidthStr;

use super::{ACCENT, DIM, PLAIN, WARNING, paint, units};

const EIGHTHS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const ZERO: char = '_';
const HOLE: char = '·';
const CEILING: char = '╌';
const BAND: char = '░';
const CENTRE: char = '━';
const PARTIAL_AXIS: char = '┈';
const HEIGHT: usize = 8;
/// Rows between two labels on the vertical axis.
const LABEL_ROWS: usize = 2;
/// Columns for those labels, the same in every chart so that stacked charts line up.
const MARGIN: usize = 10;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Unit {
    Number,
    Bytes,
}

impl Unit {
    pub(crate) fn format(self, value: Option<f64>) -> String {
        match self {
            Self::Number => units::number(value),
            Self::Bytes => units::bytes(value),
        }
    }

    /// The smallest round number that is at least `value`.
    fn round_up(self, value: f64) -> f64 {
        if self == Self::Bytes {
            return 2_f64.powf(value.max(1.0).log2().ceil());
        }
        let power = 10_f64.powf(value.log10().floor());
        let steps = [1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 7.5].map(|step| step * power);
        steps.into_iter().find(|&step| step >= value).unwrap_or(power * 10.0)
    }
}

/// One step of a series.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sample {
    /// A hole has none.
    pub(crate) value: Option<f64>,
    /// It is drawn as a dashed line. The allocation is one.
    pub(crate) ceiling: Option<f64>,
    /// With this, the value is a line within a shaded band, not a bar.
    pub(crate) band: Option<(f64, f64)>,
    /// Some of the step went unmeasured.
    pub(crate) partial: bool,
}

/// Draws the samples in `width` columns. `label` names the time at a fraction of their span.
pub(crate) fn draw(samples: &[Sample], unit: Unit, width: usize, label: impl Fn(f64) -> String) -> String {
    let columns = resample(samples, width.saturating_sub(MARGIN + 2).max(10));
    let (bottom, row_height) = scale(&columns, unit);
    let axis_label = |rows: usize| unit.format(Some(bottom + row_height * rows as f64)).replace(".0 ", " ");
    let mut chart = String::new();
    for row in (0..HEIGHT).rev() {
        let labelled = (row + 1) % LABEL_ROWS == 0;
        let (text, tick) = if labelled { (axis_label(row + 1), '┤') } else { (String::new(), '│') };
        let cells = columns.iter().map(|sample| cell(sample, row, |value| (value - bottom) / row_height));
        chart +=
            &format!("{}{}\n", paint(DIM, format!("{text:>MARGIN$} {tick}")), paint_cells(cells).trim_end());
    }
    let (ticks, labels) = time_labels(columns.len(), label);
    let axis = columns.iter().enumerate().map(|(index, sample)| match sample {
        Sample { partial: true, .. } => (PARTIAL_AXIS, WARNING),
        _ if ticks.contains(&index) => ('┬', DIM),
        _ => ('─', DIM),
    });
    chart += &format!("{}{}\n", paint(DIM, format!("{:>MARGIN$} └", axis_label(0))), paint_cells(axis));
    chart + &format!("{:MARGIN$}  {}\n", "", paint(DIM, labels))
}

/// Explains the marks that a chart of these samples has.
pub(crate) fn legend(samples: &[Sample]) -> String {
    let any = |test: fn(&Sample) -> bool| samples.iter().any(test);
    let marks = [
        (any(|sample| sample.band.is_none() && sample.value.is_some()), EIGHTHS[7], ACCENT, "used"),
        (any(|sample| sample.ceiling.is_some()), CEILING, PLAIN, "allocated"),
        (any(|sample| sample.band.is_some()), CENTRE, ACCENT, "forecast"),
        (any(|sample| sample.band.is_some_and(|(lower, upper)| lower < upper)), BAND, DIM, "80% band"),
        (any(|sample| sample.value.is_none()), HOLE, WARNING, "no data"),
        (any(|sample| sample.partial || sample.value.is_none()), PARTIAL_AXIS, WARNING, "not fully measured"),
    ];
    let shown = marks.iter().filter(|(shown, ..)| *shown);
    let parts: Vec<_> =
        shown.map(|(_, mark, style, meaning)| format!("{} {meaning}", paint(*style, mark))).collect();
    format!("{:MARGIN$}  {}\n", "", parts.join("   "))
}

/// A chart of one row, scaled from zero to its own highest column.
pub(crate) fn sparkline(samples: &[Sample], width: usize) -> String {
    let columns = resample(samples, width);
    let top = columns.iter().filter_map(|sample| sample.value).fold(f64::MIN_POSITIVE, f64::max);
    columns.iter().map(|sample| sample.value.map_or(HOLE, |value| bar(value / top))).collect()
}

pub(crate) fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0_u32), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / f64::from(count))
}

/// Stretches or averages the samples to one for each column.
fn resample(samples: &[Sample], width: usize) -> Vec<Sample> {
    let column = |index: usize| {
        let start = index * samples.len() / width;
        let end = ((index + 1) * samples.len() / width).max(start + 1);
        let covered = samples.get(start..end).unwrap_or_default();
        let average = |pick: fn(&Sample) -> Option<f64>| mean(covered.iter().filter_map(pick));
        Sample {
            value: average(|sample| sample.value),
            ceiling: average(|sample| sample.ceiling),
            band: average(|sample| Some(sample.band?.0)).zip(average(|sample| Some(sample.band?.1))),
            partial: covered.iter().any(|sample| sample.partial || sample.value.is_none()),
        }
    };
    (0..width).map(column).collect()
}

/// The value at the foot of the chart, which is zero unless the series is negative, and the height
/// of a row.
fn scale(columns: &[Sample], unit: Unit) -> (f64, f64) {
    let heights = |sample: &Sample| {
        [sample.value, sample.ceiling, sample.band.map(|band| band.0), sample.band.map(|band| band.1)]
    };
    let (low, high) = columns
        .iter()
        .flat_map(heights)
        .flatten()
        .fold((0.0, 0.0), |(low, high), value| (value.min(low), value.max(high)));
    // A negative foot is rounded down, which can take up one interval.
    let intervals = HEIGHT / LABEL_ROWS - usize::from(low < 0.0);
    let interval = unit.round_up(if high > low { high - low } else { 1.0 } / intervals as f64);
    ((low / interval).floor() * interval, interval / LABEL_ROWS as f64)
}

/// What a column shows in a row. `rows` turns a value into its height in rows.
fn cell(sample: &Sample, row: usize, rows: impl Fn(f64) -> f64) -> (char, Style) {
    let row_of = |value: f64| (rows(value).ceil() as usize).clamp(1, HEIGHT) - 1;
    match (sample.value, sample.band) {
        (Some(value), Some(_)) if row == row_of(value) => (CENTRE, ACCENT),
        (_, Some((lower, upper))) if (row_of(lower)..=row_of(upper)).contains(&row) => (BAND, DIM),
        (Some(value), None) if row <= row_of(value) => (bar(rows(value) - row as f64), ACCENT),
        (None, _) if row == 0 => (HOLE, WARNING),
        _ if sample.ceiling.is_some_and(|ceiling| row == row_of(ceiling)) => (CEILING, PLAIN),
        _ => (' ', PLAIN),
    }
}

/// The character that fills this share of a row. Anything above zero shows.
fn bar(share: f64) -> char {
    if share <= 0.0 { ZERO } else { EIGHTHS[((share * 8.0).round() as usize).clamp(1, 8) - 1] }
}

fn paint_cells(cells: impl Iterator<Item = (char, Style)>) -> String {
    let cells: Vec<_> = cells.collect();
    let run = |run: &[(char, Style)]| paint(run[0].1, run.iter().map(|(c, _)| c).collect::<String>());
    cells.chunk_by(|a, b| a.1 == b.1).map(run).collect()
}

/// The columns that get a tick, and the line of labels beneath them, from end to end.
fn time_labels(width: usize, label: impl Fn(f64) -> String) -> (Vec<usize>, String) {
    let room = label(0.0).width().max(label(1.0).width()) * 3 / 2 + 3;
    let intervals = [6, 4, 3, 2].into_iter().find(|intervals| width / intervals >= room).unwrap_or(1);
    let (mut ticks, mut line) = (Vec::new(), String::new());
    for index in 0..=intervals {
        let column = index * (width - 1) / intervals;
        let text = label(index as f64 / intervals as f64);
        let start = column.saturating_sub(text.width() / 2).min(width.saturating_sub(text.width()));
        line += &" ".repeat(start.saturating_sub(line.width()).max(usize::from(index > 0)));
        line += &text;
        ticks.push(column);
    }
    (ticks, line)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples(values: &[Option<f64>]) -> Vec<Sample> {
        values.iter().map(|&value| Sample { value, ..Default::default() }).collect()
    }

    #[test]
    fn a_hole_and_a_zero_look_different() {
        let mut series = samples(&[Some(1.0), None, Some(0.0), Some(2.25), Some(4.0)]);
        series[0].ceiling = Some(3.0);
        let chart = draw(&series, Unit::Number, 22, |at| format!("{at}"));
        let expected = [
            "         4 ┤        ██",
            "           │        ██",
            "         3 ┤╌╌      ██",
            "           │      ▄▄██",
            "         2 ┤      ████",
            "           │      ████",
            "         1 ┤██    ████",
            "           │██··__████",
            "         0 └┬─┈┈┬────┬",
            "            0  0.5   1",
        ];
        assert_eq!(anstream::adapter::strip_str(&chart).to_string().lines().collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_hole_narrower_than_a_column_is_marked_and_does_not_lower_the_mean() {
        let columns = resample(&samples(&[Some(4.0), None, Some(1.0), Some(3.0)]), 2);
        let shown: Vec<_> = columns.iter().map(|column| (column.value, column.partial)).collect();
        assert_eq!(shown, [(Some(4.0), true), (Some(2.0), false)]);
    }

    #[test]
    fn the_scale_holds_every_value() {
        for (low, high) in [(0.0, 0.0), (0.0, 0.003), (-7.0, 13.0), (-5.0, -1.0), (3.0, 9e11)] {
            for unit in [Unit::Number, Unit::Bytes] {
                let (bottom, row) = scale(&samples(&[Some(low), Some(high)]), unit);
                assert!(row > 0.0 && bottom <= low && bottom + row * HEIGHT as f64 >= high, "{low} {high}");
            }
        }
    }

    #[test]
    fn a_sparkline_keeps_holes() {
        assert_eq!(sparkline(&samples(&[Some(0.0), None, Some(1.0), Some(2.0)]), 4), "_·▄█");
    }
}
