//! `Forecast` and `Advise`: what tasks will use, and what to do about it.

mod advice;
mod apps;
mod evidence;
mod forecast;
mod forecast_call;
mod past_usage;
mod rules;
#[cfg(test)]
mod tests;

pub(crate) use self::advice::advise;
pub(crate) use self::forecast_call::{forecast, request_from_json};
use crate::model::{CallError, bounded};
use crate::store::background::low_priority;

const DAY_SECONDS: f64 = 86_400.0;
const DEFAULT_HORIZON_SECONDS: f64 = 3_600.0;
/// For stored history, of which two weeks are looked at.
const MAX_HORIZON_SECONDS: f64 = 7.0 * DAY_SECONDS;

fn horizon_seconds(asked: Option<f64>) -> Result<f64, CallError> {
    bounded("horizon_seconds", asked.unwrap_or(DEFAULT_HORIZON_SECONDS), 1.0, MAX_HORIZON_SECONDS)
}

/// Whether enough was measured to go by: nine in ten, and at least one.
fn is_covered(measured: u32, expected: u32) -> bool {
    measured > 0 && 10 * u64::from(measured) >= 9 * u64::from(expected)
}

/// Runs the forecaster on a thread that gives way to ingest and to other calls.
async fn compute(values: Vec<f64>, step_seconds: f64, steps: usize) -> Result<forecast::Forecast, CallError> {
    Ok(low_priority(move || Ok(forecast::forecast(&values, step_seconds, steps))).await?)
}
