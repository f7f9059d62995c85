//! Continues a series, with an 80% band and a back-test. `../README.md` describes the method.

mod backtest;
mod features;
mod lad;
mod model;
mod stats;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod traces;

use self::backtest::Score;
use self::features::Features;
use self::model::Model;
pub(crate) use self::stats::quantile;

/// A tested forecast needs this many values...
const MIN_VALUES: usize = 48;
/// ...and a history this many times as long as the horizon.
const MIN_HORIZONS: usize = 6;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Estimate {
    pub(crate) value: f64,
    /// The lower and upper bounds. Absent with fewer than three values to go by.
    pub(crate) band: Option<[f64; 2]>,
}

#[derive(Debug, Default)]
pub(crate) struct Forecast {
    /// One for each step of the horizon, or none if the history holds no value.
    pub(crate) points: Vec<Estimate>,
    /// Absent when the history is too short, and the recent level was repeated instead.
    pub(crate) backtest: Option<Score>,
    /// The values that were not holes.
    pub(crate) values_used: usize,
    /// The holes after the newest value.
    pub(crate) stale_steps: usize,
    pub(crate) uses_days: bool,
    /// The length of a shorter cycle that was found.
    pub(crate) cycle_steps: Option<usize>,
}

/// How many values a tested forecast over `horizon` steps needs.
pub(crate) fn values_needed(horizon: usize) -> usize {
    MIN_VALUES.max(MIN_HORIZONS * horizon)
}

/// Forecasts the `horizon` steps after `history`, in which anything that is not finite is a hole.
pub(crate) fn forecast(history: &[f64], step_seconds: f64, horizon: usize) -> Forecast {
    let is_value = |value: &f64| value.is_finite();
    let (Some(first), Some(last), 1..) =
        (history.iter().position(is_value), history.iter().rposition(is_value), horizon)
    else {
        return Forecast::default();
    };
    let present = || history.iter().copied().filter(is_value);
    let floor = if present().all(|value| value >= 0.0) { 0.0 } else { f64::MIN };
    // A power of two scales without rounding, and keeps squares of huge or tiny values in range.
    let unit = present().map(f64::abs).fold(f64::MIN_POSITIVE, f64::max).log2().floor().min(1023.0).exp2();
    let values: Vec<f64> = history[first..=last]
        .iter()
        .map(|value| if is_value(value) { value / unit } else { f64::NAN })
        .collect();
    let (values_used, stale_steps) = (present().count(), history.len() - 1 - last);
    let leads: Vec<usize> = (stale_steps + 1..=stale_steps + horizon).collect();

    let mut forecast = (values_used >= values_needed(stale_steps + horizon))
        .then(|| tested(&values, step_seconds, &leads, floor))
        .flatten()
        .unwrap_or_else(|| untested(&values, &leads));
    let restore = |value: f64| (value * unit).clamp(floor, f64::MAX);
    for point in &mut forecast.points {
        *point = Estimate { value: restore(point.value), band: point.band.map(|band| band.map(restore)) };
    }
    if let Some(score) = &mut forecast.backtest {
        (score.error, score.naive_error) = (restore(score.error), restore(score.naive_error));
    }
    Forecast { values_used, stale_steps, ..forecast }
}

fn tested(values: &[f64], step_seconds: f64, leads: &[usize], floor: f64) -> Option<Forecast> {
    let horizon = *leads.last()?;
    let mut features = Features::new(values, step_seconds, horizon);
    let mut model = Model::new(horizon);
    let (score, bands) = backtest::run(&mut features, &mut model, floor)?;
    features.find_cycle(values.len());
    model.fit(&features, values.len());

    let origin = features.origin(values.len() - 1)?;
    let scale = model.error_scale(&origin);
    let estimate = |(value, lead): (f64, &usize)| {
        let value = value.max(floor);
        let bound = |side: usize| value + model.interpolate(*lead, |nth| bands[nth].offsets(scale)[side]);
        Estimate { value, band: Some([bound(0), bound(1)]) }
    };
    Some(Forecast {
        points: model.predict(&features, &origin, leads).into_iter().zip(leads).map(estimate).collect(),
        backtest: Some(score),
        uses_days: features.steps_in_day().is_some(),
        cycle_steps: features.steps_in_cycle(),
        ..Forecast::default()
    })
}

/// Repeats the recent level. The band is how far the series has moved over as long a time, and
/// beyond what the history shows it widens as a random walk's does.
fn untested(values: &[f64], leads: &[usize]) -> Forecast {
    let present: Vec<f64> = values.iter().copied().filter(|value| !value.is_nan()).collect();
    let newest = present.len() - 1;
    let value = if newest < 2 { present[newest] } else { stats::median(stats::window(&present, newest, 3)) };
    let band = |lead: usize| {
        let lag = lead.min(present.len() / 2);
        let pairs = present.iter().zip(&present[lag..]).step_by(present.len().div_ceil(500));
        let mut moves: Vec<f64> = pairs.map(|(from, to)| (to - from).abs()).collect();
        let reach = quantile(&mut moves, backtest::BAND_SHARE) * (lead as f64 / lag as f64).sqrt();
        [value - reach, value + reach]
    };
    let points =
        leads.iter().map(|lead| Estimate { value, band: (newest >= 2).then(|| band(*lead)) }).collect();
    Forecast { points, ..Forecast::default() }
}
