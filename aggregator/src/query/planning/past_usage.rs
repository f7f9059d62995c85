//! The stored history of a selection, as evenly spaced values for the forecaster.

use std::sync::Arc;

use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{Coverage, Point, PointValue};

use super::{DAY_SECONDS, is_covered};
use crate::model::{CallError, Selection, Span};
use crate::query::Queries;
use crate::query::history::{self, App};

/// Two weeks of five minutes.
const MAX_STEPS: f64 = 4_032.0;
/// A step is chosen that gives the horizon no more points than this.
const MAX_HORIZON_STEPS: f64 = 168.0;
const ROUND_STEPS: [f64; 4] = [60.0, 300.0, 900.0, 3_600.0];
/// The most history that the forecaster is given.
pub(super) const MAX_SPAN_SECONDS: f64 = 14.0 * DAY_SECONDS;
/// A step is taken for whole once the agents have had this long to report its end.
const SETTLE_MS: i64 = 2_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Resource {
    Cpu,
    Memory,
}

/// Whole steps, from the first that has a value. A hole is NaN.
#[derive(Clone, Debug, Default)]
pub(super) struct PastUsage {
    pub(super) step_seconds: f64,
    /// The end of the last step.
    pub(super) until_ms: i64,
    pub(crate) cores: Vec<f64>,
    pub(crate) bytes: Vec<f64>,
}

impl PastUsage {
    /// Reads at most `span_seconds`, at a step that suits as much history as there is.
    pub(super) async fn read(
        service: &Arc<Queries>,
        selection: &Selection,
        span_seconds: f64,
        horizon_seconds: f64,
    ) -> Result<Self, CallError> {
        let step = round_step(span_seconds.min(MAX_SPAN_SECONDS), horizon_seconds);
        let past = Self::read_at(service, selection, span_seconds, step).await?;
        match past.finer(span_seconds, horizon_seconds) {
            Some((found_seconds, finer)) => Self::read_at(service, selection, found_seconds, finer).await,
            None => Ok(past),
        }
    }

    /// The same for each of some apps within the selection.
    pub(super) async fn of_apps(
        service: &Arc<Queries>,
        selection: &Selection,
        apps: &[App],
        until_ms: i64,
        span_seconds: f64,
        horizon_seconds: f64,
    ) -> Result<Vec<Self>, CallError> {
        let read_at = async |apps: &[App], span_seconds, step_seconds| {
            let (range, step_ms) = whole_steps(service, until_ms, span_seconds, step_seconds);
            let past = |points: &[Point]| Self::new(points, &range, step_ms, has_its_instances);
            history::app_traces(service, selection, apps, (range.clone(), step_ms), past).await
        };
        let step = round_step(span_seconds.min(MAX_SPAN_SECONDS), horizon_seconds);
        let mut pasts = read_at(apps, span_seconds, step).await?;
        let finer: Vec<_> = pasts.iter().map(|past| past.finer(span_seconds, horizon_seconds)).collect();
        for step in ROUND_STEPS {
            let (mut positions, mut longest) = (Vec::new(), 0.0);
            for (position, finer) in finer.iter().enumerate() {
                if let Some((found_seconds, _)) = finer.filter(|(_, finer)| *finer == step) {
                    positions.push(position);
                    longest = found_seconds.max(longest);
                }
            }
            let young: Vec<_> = positions.iter().map(|position| apps[*position].clone()).collect();
            for (position, past) in positions.into_iter().zip(read_at(&young, longest, step).await?) {
                pasts[position] = past;
            }
        }
        Ok(pasts)
    }

    /// Reads at most `span_seconds`, and no further back than this step is kept.
    pub(super) async fn read_at(
        service: &Arc<Queries>,
        selection: &Selection,
        span_seconds: f64,
        step_seconds: f64,
    ) -> Result<Self, CallError> {
        let (range, step_ms) = whole_steps(service, now_ms(), span_seconds, step_seconds);
        let points = history::trace(service, selection.clone(), range.start, range.end, step_ms).await?;
        Ok(Self::new(&points, &range, step_ms, has_its_agents))
    }

    fn new(points: &[Point], range: &Span, step_ms: i64, is_whole: fn(Coverage) -> bool) -> Self {
        // A sum over a part would read as a drop in load, so it counts as a hole.
        let used = |point: &Point, value: Option<PointValue>| {
            value
                .and_then(|value| value.used)
                .filter(|_| point.coverage.is_none_or(is_whole))
                .unwrap_or(f64::NAN)
        };
        let steps = ((range.end - range.start) / step_ms) as usize;
        let values =
            points.iter().take(steps).map(|point| (used(point, point.cpu), used(point, point.memory)));
        // The time before the first run is no evidence of low use.
        let (cores, bytes) = values.skip_while(|(cores, bytes)| !(*cores > 0.0 || *bytes > 0.0)).unzip();
        Self { step_seconds: step_ms as f64 / 1e3, until_ms: range.end, cores, bytes }
    }

    /// The span that has history and the step that suits it, if that is finer than this one.
    fn finer(&self, span_seconds: f64, horizon_seconds: f64) -> Option<(f64, f64)> {
        // History may also have begun in the step that is not whole yet.
        let found_seconds = span_seconds.min((self.cores.len() + 1) as f64 * self.step_seconds);
        let step = round_step(found_seconds, horizon_seconds);
        (step < self.step_seconds).then_some((found_seconds, step))
    }

    pub(super) fn values(&self, resource: Resource) -> &[f64] {
        match resource {
            Resource::Cpu => &self.cores,
            Resource::Memory => &self.bytes,
        }
    }

    /// The time that has CPU figures.
    pub(super) fn measured_seconds(&self) -> f64 {
        self.cores.iter().filter(|cores| !cores.is_nan()).count() as f64 * self.step_seconds
    }
}

/// The newest steps before a time that are whole and kept, and their length.
fn whole_steps(service: &Queries, until_ms: i64, span_seconds: f64, step_seconds: f64) -> (Span, i64) {
    let kept = &service.config.history;
    let kept_seconds = match step_seconds {
        step if step % 3_600.0 == 0.0 => MAX_SPAN_SECONDS,
        step if step % 60.0 == 0.0 => kept.keep_minutes.as_secs_f64() - 2.0 * step,
        step => kept.keep_samples.as_secs_f64() - 2.0 * step,
    };
    let steps = (span_seconds.min(MAX_SPAN_SECONDS).min(kept_seconds) / step_seconds).clamp(1.0, MAX_STEPS);
    let step_ms = (step_seconds * 1e3) as i64;
    let until_ms = until_ms.min(now_ms() - SETTLE_MS) / step_ms * step_ms;
    (until_ms - steps as i64 * step_ms..until_ms, step_ms)
}

fn round_step(span_seconds: f64, horizon_seconds: f64) -> f64 {
    let least = (span_seconds / MAX_STEPS).max(horizon_seconds / MAX_HORIZON_STEPS);
    ROUND_STEPS.into_iter().find(|step| *step >= least).unwrap_or(3_600.0)
}

fn has_its_agents(coverage: Coverage) -> bool {
    coverage.agents_reporting == 0 || is_covered(coverage.agents_reporting, coverage.agents_expected)
}

/// A silent agent's runs count as unmeasured, so one that runs none of an app takes nothing from it.
fn has_its_instances(coverage: Coverage) -> bool {
    coverage.containers_running == 0 || is_covered(coverage.containers_measured, coverage.containers_running)
}
