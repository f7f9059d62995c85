//! `Forecast`: checks the request, finds the series, and says how far to trust the answer.

use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::Value;
use sidelight_proto::time::from_ms;
use sidelight_proto::v1::{Backtest, ForecastPoint, ForecastRequest, ForecastResponse, Selector};

use super::forecast::{Forecast, values_needed};
use super::past_usage::{MAX_SPAN_SECONDS, PastUsage, Resource};
use super::{DAY_SECONDS, DEFAULT_HORIZON_SECONDS, compute, horizon_seconds, is_covered};
use crate::model::display;
use crate::model::{CallError, Caller, DEFAULT_WINDOW_MS, Grouping, Selection, bounded};
use crate::query::{Queries, usage};

/// Of the caller's own series: five weeks of minutes.
const MAX_VALUES: usize = 50_400;
/// A JSON body has room for that many values, the largest selector and the other fields.
const MAX_JSON_ITEMS: usize = MAX_VALUES + 2000;
const MAX_POINTS: f64 = 5_000.0;
const MAX_STEP_SECONDS: f64 = 366.0 * DAY_SECONDS;

/// Reads a request's JSON form. Among the values, `null` is a hole as `"NaN"` is.
pub(crate) fn request_from_json(body: &[u8]) -> Result<ForecastRequest, CallError> {
    check_size(body)?;
    let mut json: Value = serde_json::from_slice(body)
        .map_err(|error| CallError::invalid_argument(format!("the body is not JSON: {error}")))?;
    let values = json.get_mut("values").and_then(Value::as_array_mut);
    values.into_iter().flatten().filter(|value| value.is_null()).for_each(|value| *value = "NaN".into());
    sidelight_proto::json::from_value(json)
        .map_err(|error| CallError::invalid_argument(format!("the body is not a forecast request: {error}")))
}

/// Refuses a body with too many items before it is parsed, as each item then takes over 100 bytes.
fn check_size(body: &[u8]) -> Result<(), CallError> {
    /// A list of these takes no memory.
    #[derive(serde::Deserialize)]
    struct Outline {
        values: Vec<IgnoredAny>,
    }
    // Every item of a list or an object follows one of these bytes.
    if memchr::memchr3_iter(b',', b'[', b'{', body).count() <= MAX_JSON_ITEMS {
        return Ok(());
    }
    check_count(serde_json::from_slice::<Outline>(body).map_or(0, |outline| outline.values.len()))?;
    Err(CallError::invalid_argument(format!(
        "the body has over {MAX_JSON_ITEMS} commas and brackets; send one list of at most {MAX_VALUES} values"
    )))
}

fn check_count(values: usize) -> Result<(), CallError> {
    if values <= MAX_VALUES {
        return Ok(());
    }
    let factor = values.div_ceil(MAX_VALUES);
    Err(CallError::invalid_argument(format!(
        "there are {values} values and the limit is {MAX_VALUES}; send the newest, or the mean of every {factor}"
    )))
}

pub(crate) async fn forecast(
    service: &Arc<Queries>,
    caller: &Caller,
    request: ForecastRequest,
) -> Result<ForecastResponse, CallError> {
    let resource = match request.resource.as_str() {
        "" | "cpu" => Resource::Cpu,
        "memory" => Resource::Memory,
        other => {
            return Err(CallError::invalid_argument(format!(
                "cannot forecast {other:?}; the choices are cpu and memory"
            )));
        }
    };
    if request.values.is_empty() {
        of_history(service, caller, request, resource).await
    } else {
        of_values(service, caller, request).await
    }
}

async fn of_values(
    service: &Queries,
    caller: &Caller,
    request: ForecastRequest,
) -> Result<ForecastResponse, CallError> {
    let ForecastRequest { selector, values, step_seconds, horizon_seconds, .. } = request;
    if selector.is_some_and(|selector| selector != Selector::default()) {
        return Err(CallError::invalid_argument("give either a selector or values, not both"));
    }
    check_count(values.len())?;
    if let Some(index) = values.iter().position(|value| value.is_infinite()) {
        return Err(CallError::invalid_argument(format!(
            "values[{index}] is infinite; write NaN for a hole"
        )));
    }
    let step = step_seconds
        .ok_or_else(|| CallError::invalid_argument("values need step_seconds, the time between them"))?;
    let step = bounded("step_seconds", step, 0.001, MAX_STEP_SECONDS)?;
    let horizon = bounded(
        "horizon_seconds",
        horizon_seconds.unwrap_or(DEFAULT_HORIZON_SECONDS),
        0.001,
        10.0 * MAX_STEP_SECONDS,
    )?;
    let steps = steps_in(horizon, step)?;
    let _permit = service.limits.planning.acquire(caller).await?;
    Ok(describe(&compute(values, step, steps).await?, step, None))
}

async fn of_history(
    service: &Arc<Queries>,
    caller: &Caller,
    request: ForecastRequest,
    resource: Resource,
) -> Result<ForecastResponse, CallError> {
    let horizon = horizon_seconds(request.horizon_seconds)?;
    if let Some(step) = request.step_seconds {
        steps_in(horizon, bounded("step_seconds", step, 1.0, DAY_SECONDS)?)?;
        if step.fract() != 0.0 {
            return Err(CallError::invalid_argument(
                "step_seconds must be a whole number for stored history",
            ));
        }
    }
    let selection = Selection::new(request.selector, caller, &service.store).await?;
    let _permit = service.limits.planning.acquire(caller).await?;
    let past = match request.step_seconds {
        Some(step) => PastUsage::read_at(service, &selection, MAX_SPAN_SECONDS, step).await?,
        None => PastUsage::read(service, &selection, MAX_SPAN_SECONDS, horizon).await?,
    };
    let now = usage::current(service, selection, Grouping::default(), DEFAULT_WINDOW_MS).await?;

    let mut values = past.values(resource).to_vec();
    let is_young = values.iter().all(|value| value.is_nan());
    if is_young {
        let current = if resource == Resource::Cpu { now.total.cpu } else { now.total.memory };
        values =
            current.and_then(|usage| usage.used).filter(|_| now.total.containers > 0).into_iter().collect();
    }
    let step = past.step_seconds;
    let mut answer =
        describe(&compute(values, step, steps_in(horizon, step)?).await?, step, Some(past.until_ms));
    if is_young && !answer.points.is_empty() {
        answer.history_seconds = 0.0;
        answer.note = "The history is too short for a tested forecast: it has no whole step yet. Present use is repeated.".into();
    }
    let (reporting, expected) = (now.coverage.agents_reporting, now.coverage.agents_expected);
    if expected > 0 && !is_covered(reporting, expected) {
        answer.note += &format!(" Only {reporting} of {expected} agents are reporting.");
    }
    Ok(answer)
}

fn steps_in(horizon_seconds: f64, step_seconds: f64) -> Result<usize, CallError> {
    // The allowance keeps 0.9 / 0.3 from being four steps.
    let steps = (horizon_seconds / step_seconds - 1e-9).ceil().max(1.0);
    if steps > MAX_POINTS {
        return Err(CallError::invalid_argument(format!(
            "that horizon is {steps} steps and the limit is {MAX_POINTS}; ask for horizon_seconds of at most {}, \
             or step_seconds of at least {}",
            (MAX_POINTS * step_seconds).floor(),
            (horizon_seconds / MAX_POINTS).ceil()
        )));
    }
    Ok(steps as usize)
}

fn describe(forecast: &Forecast, step_seconds: f64, from: Option<i64>) -> ForecastResponse {
    let points = forecast.points.iter().zip(0_u32..).map(|(point, nth)| ForecastPoint {
        value: Some(point.value),
        lower: point.band.map(|[lower, _]| lower),
        upper: point.band.map(|[_, upper]| upper),
        time: from.map(|ms| from_ms(ms + (f64::from(nth) * step_seconds * 1e3) as i64)),
    });
    ForecastResponse {
        points: points.collect(),
        step_seconds,
        backtest: forecast.backtest.map(|score| Backtest {
            origins: score.origins,
            mean_absolute_error: Some(score.mean_absolute_error()),
            relative_error: score.relative_error(),
            percent_within_band: Some(score.percent_within_band()),
        }),
        history_too_short: forecast.backtest.is_none(),
        note: note(forecast, step_seconds),
        history_seconds: forecast.values_used as f64 * step_seconds,
    }
}

fn note(forecast: &Forecast, step_seconds: f64) -> String {
    if forecast.points.is_empty() {
        return "There is no history to go by.".into();
    }
    let time = |steps: usize| display::duration(steps as f64 * step_seconds);
    let mut sentences = Vec::new();
    if let Some(score) = forecast.backtest {
        let days = if forecast.uses_days { " and the same time on earlier days" } else { "" };
        sentences.push(format!("A least-absolute-error regression on recent values{days}."));
        sentences.extend(forecast.cycle_steps.map(|steps| format!("It follows a cycle of {}.", time(steps))));
        if score.relative_error().is_some_and(|relative| relative >= 1.0) {
            sentences.push("On this series' past it did no better than repeating the last value.".into());
        }
        if score.percent_within_band() < 70.0 {
            sentences
                .push(format!("The band held only {:.0}% of past outcomes.", score.percent_within_band()));
        }
    } else {
        let needed = values_needed(forecast.stale_steps + forecast.points.len());
        let shortfall = if forecast.values_used < needed {
            format!("it has {} and this horizon needs {}", time(forecast.values_used), time(needed))
        } else {
            "too many of its steps are holes".into()
        };
        sentences.push(format!(
            "The history is too short for a tested forecast: {shortfall}. The recent level is repeated, and the band is untested."
        ));
    }
    if forecast.stale_steps > 0 {
        sentences.push(format!("The newest value is {} old.", time(forecast.stale_steps)));
    }
    sentences.join(" ")
}
