//! What the regression sees: simple forecasts, each as its distance from the last value.
//!
//! Nothing here reads a value later than the origin that it is asked about.

use super::lad::dot;
use super::stats::{Sums, mean, median, quantile, window};

const RECENT: usize = 12;
const SEASONAL: usize = 10;
pub(super) const FEATURES: usize = RECENT + SEASONAL;

/// How many earlier days, or cycles, make a typical one.
const PERIODS_IN_PROFILE: usize = 7;
/// A cycle is looked for in this many of the newest values, and is at most a fifth as long.
const CYCLE_SEARCH_VALUES: usize = 1_000;

/// The part of a row that is the same for every lead.
pub(super) struct Origin {
    pub(super) index: usize,
    pub(super) value: f64,
    /// How much the series has been moving. Errors are expected in proportion to it.
    pub(super) volatility: f64,
    /// The median of the newest few values, which one odd reading does not move.
    pub(super) level: f64,
    recent: [f64; RECENT],
}

/// The median of the same moment in earlier periods.
struct Season {
    period: usize,
    /// Reaches one period past the end of the history.
    profile: Vec<f64>,
    sums: Sums,
}

impl Season {
    fn new(values: &[f64], period: usize, periods: usize) -> Self {
        let profile: Vec<f64> = (0..values.len() + period)
            .map(|index| {
                median((1..=periods).map_while(|back| index.checked_sub(back * period)).map(|i| values[i]))
            })
            .collect();
        Self { period, sums: Sums::new(profile.iter().copied()), profile }
    }

    /// A running mean in place of the median, which is too slow over many periods.
    fn smoothed(values: &[f64], period: usize, periods: usize) -> Self {
        let mut profile = vec![f64::NAN; period];
        for (index, value) in values.iter().enumerate() {
            let old = profile[index];
            profile.push(if old.is_nan() { *value } else { old + known(value - old) / periods as f64 });
        }
        Self { period, sums: Sums::new(profile.iter().copied()), profile }
    }

    /// The moment within one period after `origin` that is in phase with `lead` steps after it.
    fn in_phase(&self, origin: usize, lead: usize) -> usize {
        origin + if lead <= self.period { lead } else { (lead - 1) % self.period + 1 }
    }

    /// The profile's mean around `index`, as far as it is known at `origin`.
    fn around(&self, origin: usize, index: usize, reach: usize) -> f64 {
        let end = (index + reach).min(origin + self.period);
        self.sums.mean(end, end - index + reach + 1)
    }
}

pub(super) struct Features<'a> {
    values: &'a [f64],
    /// The steps in the shortest averaging window. The others are multiples of it.
    unit: usize,
    sums: Sums,
    moves: Sums,
    yesterday: Option<Season>,
    days: Option<Season>,
    weeks: Option<Season>,
    hours: Option<Season>,
    cycle: Option<Season>,
}

impl<'a> Features<'a> {
    pub(super) fn new(values: &'a [f64], step_seconds: f64, horizon: usize) -> Self {
        let steps = |seconds: f64| {
            let period = (seconds / step_seconds).round();
            (period >= 2.0 && period * 1.25 <= values.len() as f64).then_some(period as usize)
        };
        let season = |seconds, periods| steps(seconds).map(|period| Season::new(values, period, periods));
        let moves = values.windows(2).map(|pair| (pair[1] - pair[0]).abs());
        Self {
            values,
            unit: horizon.div_ceil(12).min(values.len().div_ceil(500)).max(1),
            sums: Sums::new(values.iter().copied()),
            moves: Sums::new([f64::NAN].into_iter().chain(moves)),
            yesterday: season(86_400.0, 1),
            days: season(86_400.0, PERIODS_IN_PROFILE),
            weeks: season(604_800.0, 3),
            hours: steps(3_600.0).map(|period| Season::smoothed(values, period, 16)),
            cycle: None,
        }
    }

    pub(super) fn values(&self) -> &'a [f64] {
        self.values
    }

    pub(super) fn steps_in_cycle(&self) -> Option<usize> {
        self.cycle.as_ref().map(|cycle| cycle.period)
    }

    pub(super) fn steps_in_day(&self) -> Option<usize> {
        self.days.as_ref().map(|days| days.period)
    }

    /// Looks in the first `known` values for a short cycle, such as that of an hourly job.
    pub(super) fn find_cycle(&mut self, known: usize) {
        let period = strongest_cycle(&self.values[known.saturating_sub(CYCLE_SEARCH_VALUES)..known]);
        if period != self.steps_in_cycle() {
            self.cycle = period.map(|period| Season::new(self.values, period, PERIODS_IN_PROFILE));
        }
    }

    /// The origin at `index`, unless that is a hole.
    pub(super) fn origin(&self, index: usize) -> Option<Origin> {
        let (values, unit, value) = (self.values, self.unit, self.values[index]);
        if value.is_nan() {
            return None;
        }
        let back = |steps| index.checked_sub(steps).map_or(f64::NAN, |earlier| values[earlier]);
        let moves = |length| self.moves.mean(index, length * unit);
        let volatility = known(mean([moves(12), moves(48), moves(288)].into_iter()));
        let level = median(window(values, index, 3 * unit));
        let usual = median(window(values, index, 12 * unit));
        let recent = [
            back(1),
            back(2),
            level,
            self.sums.mean(index, 6 * unit),
            self.sums.mean(index, 12 * unit),
            usual,
            // These two let small and large departures, and rises and falls, fade at different rates.
            usual.max(value - 2.0 * volatility).min(value + 2.0 * volatility),
            value + (value - level).abs(),
            self.sums.mean(index, 36 * unit),
            median(window(values, index, 72 * unit)),
            median(window(values, index, 288 * unit)),
            // The intercept, in the series' own units.
            value + volatility,
        ];
        Some(Origin {
            index,
            value,
            volatility,
            level,
            recent: recent.map(|forecast| known(forecast - value)),
        })
    }

    pub(super) fn row(&self, origin: &Origin, lead: usize) -> [f64; FEATURES] {
        let (now, unit) = (origin.index, self.unit);
        let level = |season: &Option<Season>| {
            season.as_ref().map_or(0.0, |season| season.profile[season.in_phase(now, lead)] - origin.value)
        };
        let change = |season: &Option<Season>, reach: usize, since: usize| {
            season.as_ref().map_or(0.0, |season| {
                season.around(now, season.in_phase(now, lead), reach) - season.sums.mean(now, since)
            })
        };
        let seasonal: [f64; SEASONAL] = [
            level(&self.yesterday),
            change(&self.yesterday, 2 * unit, 4 * unit),
            level(&self.days),
            change(&self.days, 0, 1),
            change(&self.days, 3 * unit, 6 * unit),
            change(&self.weeks, unit, 3 * unit),
            change(&self.hours, 0, 12 * unit),
            level(&self.cycle),
            change(&self.cycle, 0, 1),
            change(&self.cycle, 0, 12 * unit),
        ];
        let mut row = [0.0; FEATURES];
        row[..RECENT].copy_from_slice(&origin.recent);
        row[RECENT..].copy_from_slice(&seasonal.map(known));
        row
    }
}

/// A forecast that cannot be made has no say.
fn known(distance: f64) -> f64 {
    if distance.is_nan() { 0.0 } else { distance }
}

/// The lag at which the series' moves repeat best, if they do so beyond chance.
fn strongest_cycle(values: &[f64]) -> Option<usize> {
    let mut moves: Vec<f64> = values.windows(2).map(|pair| known(pair[1] - pair[0])).collect();
    // A few huge moves must not decide it.
    let cap = quantile(&mut moves.iter().map(|step| step.abs()).collect::<Vec<_>>(), 0.98);
    moves.iter_mut().for_each(|step| *step = step.max(-cap).min(cap));
    let energy = dot(&moves, &moves);
    let correlations: Vec<f64> =
        (0..=moves.len() / 5).map(|lag| dot(&moves[lag..], &moves[..moves.len() - lag]) / energy).collect();
    // A smooth series resembles itself at every short lag, so a cycle counts only after a dip.
    let dip = correlations.iter().position(|correlation| *correlation <= 0.0)?;
    let best = correlations[dip..].iter().copied().fold(0.0, f64::max);
    // Chance correlations have a standard deviation of one over the root of the count.
    if best < 4.0 / (moves.len() as f64).sqrt() {
        return None;
    }
    (dip..correlations.len()).find(|lag| correlations[*lag] >= 0.95 * best)
}
