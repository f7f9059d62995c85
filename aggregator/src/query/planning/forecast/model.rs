//! One regression for each of several leads, and a guard for when they stop working.

use super::features::{FEATURES, Features, Origin};
use super::lad::{Problem, dot};
use super::stats::mean;

/// Leads that get a regression of their own. Those between them are interpolated.
const MAX_FITTED_LEADS: usize = 12;
/// Each of this many newest values is a row. Older ones are thinned in proportion to their age,
/// which keeps the cost nearly level however long the history is.
const DENSE_ROWS: f64 = 400.0;
/// Past this many values the thinning starts sooner, so that the number of rows stops growing.
const LONG_HISTORY: f64 = 4_032.0;
/// A row's weight falls by a factor of e over this many rows.
const MEMORY_ROWS: f64 = 2_000.0;
/// The pull towards repeating the last value, as a number of rows.
const RIDGE_ROWS: f64 = 25.0;
const FIRST_FIT_ROUNDS: usize = 5;
/// Fewer are needed when starting from an earlier fit.
const REFIT_ROUNDS: usize = 2;
/// The model is trusted fully until its latest errors are this many times those of the last value.
const TOLERATED_ERROR: f64 = 1.2;

pub(super) struct Model {
    leads: Vec<usize>,
    coefficients: Vec<[f64; FEATURES]>,
    /// The mean volatility of the rows. Absent until the first fit.
    typical_volatility: Option<f64>,
}

impl Model {
    /// Fits every lead of a short horizon. In a long one, the leads are closer at the start.
    pub(super) fn new(horizon: usize) -> Self {
        let count = horizon.min(MAX_FITTED_LEADS);
        let stretch = |nth: usize| (horizon - count) * nth * nth / (count - 1).max(1).pow(2);
        Self {
            leads: (0..count).map(|nth| nth + 1 + stretch(nth)).collect(),
            coefficients: vec![[0.0; FEATURES]; count],
            typical_volatility: None,
        }
    }

    pub(super) fn leads(&self) -> &[usize] {
        &self.leads
    }

    /// Fits to the first `known` values, starting from the previous fit.
    pub(super) fn fit(&mut self, features: &Features, known: usize) {
        let values = &features.values()[..known];
        let origins = training_origins(features, known);
        let rounds = if self.typical_volatility.is_some() { REFIT_ROUNDS } else { FIRST_FIT_ROUNDS };
        self.typical_volatility = Some(mean(origins.iter().map(|origin| origin.volatility)).max(0.0));
        // A wild stretch says no more about the coefficients than a calm one.
        let weight = |(age, origin)| (-(age as f64) / MEMORY_ROWS).exp() / self.error_scale(origin);
        let weights: Vec<f64> = origins.iter().enumerate().map(weight).collect();
        for (lead, coefficients) in self.leads.iter().zip(&mut self.coefficients) {
            let mut problem = Problem::with_capacity(origins.len());
            for (origin, weight) in origins.iter().zip(&weights) {
                if let Some(outcome) = values.get(origin.index + lead).filter(|value| !value.is_nan()) {
                    problem.push(&features.row(origin, *lead), outcome - origin.value, *weight);
                }
            }
            problem.refine(coefficients, RIDGE_ROWS, rounds);
        }
    }

    /// What errors from this origin are expected to be in proportion to. It is never zero.
    pub(super) fn error_scale(&self, origin: &Origin) -> f64 {
        origin.volatility + 0.3 * self.typical_volatility.unwrap_or(0.0) + f64::EPSILON
    }

    pub(super) fn predict(&self, features: &Features, origin: &Origin, leads: &[usize]) -> Vec<f64> {
        let trust = self.trust(features, origin);
        let blend =
            |lead: &usize| origin.level + trust * (self.regress(features, origin, *lead) - origin.level);
        leads.iter().map(blend).collect()
    }

    /// The value at `lead` on the line through the values that `at` gives for the nth fitted lead.
    pub(super) fn interpolate(&self, lead: usize, at: impl Fn(usize) -> f64) -> f64 {
        let above = self.leads.partition_point(|fitted| *fitted < lead);
        if self.leads[above] == lead {
            return at(above);
        }
        let share =
            (lead - self.leads[above - 1]) as f64 / (self.leads[above] - self.leads[above - 1]) as f64;
        at(above - 1) * (1.0 - share) + at(above) * share
    }

    fn regress(&self, features: &Features, origin: &Origin, lead: usize) -> f64 {
        let row = features.row(origin, lead);
        origin.value + self.interpolate(lead, |nth| dot(&self.coefficients[nth], &row))
    }

    /// From 1 down to 0, as the model does worse than the last value over the latest horizon. After
    /// a deployment moves the level for good, it would otherwise go on predicting a return.
    fn trust(&self, features: &Features, origin: &Origin) -> f64 {
        // Both start above zero, so that a few unlucky outcomes are not taken for a failure.
        let (mut error, mut naive_error) = (1.0, 1.0);
        for earlier in self.leads.iter().filter_map(|back| features.origin(origin.index.checked_sub(*back)?))
        {
            for lead in self.leads.iter().take_while(|lead| earlier.index + **lead <= origin.index) {
                let outcome = features.values()[earlier.index + lead];
                if !outcome.is_nan() {
                    let ours = (outcome - self.regress(features, &earlier, *lead)).abs();
                    let naive = (outcome - earlier.value).abs();
                    // The jump itself, which both missed, must not drown what came after it.
                    let weight = 1.0 / (ours + naive + self.error_scale(&earlier));
                    error += weight * ours;
                    naive_error += weight * naive;
                }
            }
        }
        if error <= TOLERATED_ERROR * naive_error {
            1.0
        } else {
            (TOLERATED_ERROR * naive_error / error).powi(2)
        }
    }
}

/// The origins to learn from, newest first.
fn training_origins(features: &Features, known: usize) -> Vec<Origin> {
    // The first day has no yesterday, so it is left out where it can be spared.
    let first = features.steps_in_day().filter(|day| known >= 2 * day).unwrap_or(0);
    let usable: Vec<usize> =
        (first..known).rev().filter(|index| !features.values()[*index].is_nan()).collect();
    let dense = DENSE_ROWS * (LONG_HISTORY / usable.len() as f64).min(1.0).powf(0.4);
    std::iter::successors(Some(0.0_f64), |age| Some(age + (age / dense).max(1.0)))
        .map_while(|age| usable.get(age as usize))
        .filter_map(|index| features.origin(*index))
        .collect()
}
