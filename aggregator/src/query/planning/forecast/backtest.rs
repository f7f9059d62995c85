//! Forecasts from past moments, each made without what came after. Their errors give the band.

use super::features::Features;
use super::model::Model;
use super::stats::quantile;

/// The model is refitted before each of this many stretches. The first only calibrates the band.
const FOLDS: usize = 4;
const ORIGINS_PER_FOLD: usize = 96;
/// The back-test covers the newest half of the history, but no more than this many horizons...
const MAX_HORIZONS: usize = 96;
/// ...unless those are fewer steps than this.
const MIN_SPAN_STEPS: usize = 1_000;
/// The share of outcomes that the band is meant to hold.
pub(super) const BAND_SHARE: f64 = 0.8;

/// How the method did on the series' own past.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Score {
    pub(crate) origins: u32,
    outcomes: u32,
    within_band: u32,
    pub(super) error: f64,
    pub(super) naive_error: f64,
}

impl Score {
    pub(super) fn add(&mut self, outcome: f64, last_value: f64, forecast: f64, within_band: bool) {
        self.outcomes += 1;
        self.within_band += u32::from(within_band);
        self.error += (outcome - forecast).abs();
        self.naive_error += (outcome - last_value).abs();
    }

    pub(crate) fn mean_absolute_error(&self) -> f64 {
        self.error / f64::from(self.outcomes)
    }

    /// Absent when repeating the last value made no error.
    pub(crate) fn relative_error(&self) -> Option<f64> {
        (self.naive_error > 0.0).then(|| self.error / self.naive_error)
    }

    pub(crate) fn percent_within_band(&self) -> f64 {
        100.0 * f64::from(self.within_band) / f64::from(self.outcomes)
    }
}

#[derive(Clone, Copy)]
struct Miss {
    /// The index of the outcome.
    at: usize,
    error: f64,
    scale: f64,
}

/// The spread of past errors at one lead.
pub(super) struct Band {
    below: f64,
    above: f64,
    largest_error: f64,
}

impl Band {
    /// From the misses that were known after `known` values.
    fn of(misses: &[Miss], known: usize) -> Self {
        let misses = &misses[..misses.partition_point(|miss| miss.at < known)];
        let mut scaled: Vec<f64> = misses.iter().map(|miss| miss.error / miss.scale).collect();
        // With few errors, a new one falls outside their quantiles more often than those say.
        let tail = ((1.0 - BAND_SHARE) / 2.0 - BAND_SHARE / scaled.len().max(1) as f64).max(0.0);
        Self {
            below: quantile(&mut scaled, tail).min(0.0),
            above: quantile(&mut scaled, 1.0 - tail).max(0.0),
            largest_error: misses.iter().map(|miss| miss.error.abs()).fold(0.0, f64::max),
        }
    }

    /// What to add to a forecast for its lower and upper bounds.
    pub(super) fn offsets(&self, scale: f64) -> [f64; 2] {
        // A series that wakes after lying flat has scaled errors that are out of all proportion.
        let limit = self.largest_error.max(10.0 * scale);
        [(self.below * scale).max(-limit), (self.above * scale).min(limit)]
    }
}

/// Walks the model through the history. Gives the score, if any forecast could be checked, and a
/// band for each fitted lead. No forecast goes below `floor`.
pub(super) fn run(features: &mut Features, model: &mut Model, floor: f64) -> Option<(Score, Vec<Band>)> {
    let values = features.values();
    let leads = model.leads().to_vec();
    let present: Vec<usize> = (0..values.len()).filter(|index| !values[*index].is_nan()).collect();
    let span = (present.len() / 2).min((MAX_HORIZONS * leads.last()?).max(MIN_SPAN_STEPS));
    let mut misses = vec![Vec::new(); leads.len()];
    let mut score = Score::default();
    for (fold, stretch) in present[present.len() - span..].chunks(span.div_ceil(FOLDS)).enumerate() {
        let known = stretch[0] + 1;
        features.find_cycle(known);
        model.fit(features, known);
        let bands: Vec<Band> = misses.iter().map(|misses| Band::of(misses, known)).collect();
        for origin in spread(stretch).filter_map(|index| features.origin(index)) {
            let scale = model.error_scale(&origin);
            let outcomes_before = score.outcomes;
            for (nth, forecast) in model.predict(features, &origin, &leads).into_iter().enumerate() {
                let (at, forecast) = (origin.index + leads[nth], forecast.max(floor));
                let Some(outcome) = values.get(at).filter(|value| !value.is_nan()) else { continue };
                let error = outcome - forecast;
                misses[nth].push(Miss { at, error, scale });
                if fold > 0 {
                    let [below, above] = bands[nth].offsets(scale);
                    score.add(*outcome, origin.value, forecast, (below..=above).contains(&error));
                }
            }
            score.origins += u32::from(score.outcomes > outcomes_before);
        }
    }
    (score.origins > 0 && misses.iter().all(|misses| !misses.is_empty()))
        .then(|| (score, misses.iter().map(|misses| Band::of(misses, values.len())).collect()))
}

/// Evenly spread indexes, jittered by the golden ratio so that they fall in with no cycle.
fn spread(indexes: &[usize]) -> impl Iterator<Item = usize> {
    let count = indexes.len().min(ORIGINS_PER_FOLD);
    (0..count).map(move |nth| {
        let (from, to) = (nth * indexes.len() / count, (nth + 1) * indexes.len() / count);
        indexes[from + ((nth as f64 * 0.618_034).fract() * (to - from) as f64) as usize]
    })
}
