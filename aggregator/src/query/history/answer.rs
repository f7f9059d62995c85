//! `GetHistory`: checks the range and the step, and suggests what would work if they do not.

use std::sync::Arc;

use sidelight_proto::time::{from_ms, now_ms, to_ms};
use sidelight_proto::v1::{GetHistoryRequest, GetHistoryResponse, Series};

use super::aggregation::execution::Reader;
use super::aggregation::request::{MAX_SERIES, Query, QueryError, Source};
use super::aggregation::{Group, MAX_ACCOUNTS, MAX_ROWS, MAX_RUNS, kind_of};
use super::point::Points;
use crate::codec::series::Kind;
use crate::model::{
    CallError, Caller, DAY_MS, Grouping, HOUR_MS, SECOND_MS, SLOT_MS, Selection, Span, Steps, Tier, error,
    round_down, round_up, show, show_length,
};
use crate::query::Queries;

/// The points of all series together. With more, a reply could pass gRPC's usual limit of 4 MiB.
pub(super) const MAX_POINTS: usize = 25_000;
/// The same, for points with details.
const MAX_DETAILED_POINTS: usize = 10_000;
/// The default step gives at most this many points a series.
const DEFAULT_POINTS: usize = 400;
/// The longest range and step, unless hours are kept for longer.
const MAX_RANGE_MS: i64 = 400 * DAY_MS;

/// The steps that are chosen and suggested. After them come whole days.
const ROUND_STEPS_SECONDS: [i64; 16] =
    [1, 2, 5, 10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200];

pub(crate) async fn get(
    service: &Arc<Queries>,
    caller: &Caller,
    request: GetHistoryRequest,
) -> Result<GetHistoryResponse, CallError> {
    let grouping = Grouping::parse(&request.group_by)?;
    let selection = Selection::new(request.selector, caller, &service.store).await?;
    let until_ms = request.until.map_or_else(now_ms, to_ms);
    let range = check_range(service, request.since.map_or((until_ms - HOUR_MS).max(0), to_ms)..until_ms)?;
    let step_ms = request.step_seconds.map(check_step).transpose()?;
    HistoryRequest { selection, grouping, range, with_levels: true, with_details: request.details }
        .answer(service, step_ms)
        .await
}

pub(crate) fn check_range(service: &Queries, range: Span) -> Result<Span, CallError> {
    if range.is_empty() {
        let (since, until) = (show(range.start), show(range.end));
        return Err(CallError::invalid_argument(format!(
            "since ({since}) must be before until ({until}); swap them"
        )));
    }
    let most_ms = round_up(MAX_RANGE_MS.max(service.config.history.keep_ms(Tier::Hours)), DAY_MS);
    // The caller worked out `since` a moment ago, by its own clock.
    if range.end - range.start > most_ms + HOUR_MS {
        let (most, since) = (show_length(most_ms), show(range.end - most_ms));
        return Err(CallError::invalid_argument(format!(
            "the range is over the limit of {most}; ask with since={since}"
        )));
    }
    Ok(range)
}

fn check_step(seconds: f64) -> Result<i64, CallError> {
    error::bounded("step_seconds", seconds, 1.0, (MAX_RANGE_MS / SECOND_MS) as f64)?;
    if seconds.fract() != 0.0 {
        let message = format!("step_seconds is {seconds}; it must be whole, such as {}", seconds.ceil());
        return Err(CallError::invalid_argument(message));
    }
    Ok(seconds as i64 * SECOND_MS)
}

/// A request for history, apart from its step.
pub(super) struct HistoryRequest {
    pub(crate) selection: Selection,
    pub(crate) grouping: Grouping,
    pub(crate) range: Span,
    pub(crate) with_levels: bool,
    pub(crate) with_details: bool,
}

/// Why a step will not do, and a step that is better, if a step can help.
struct StepRejection {
    problem: String,
    better_ms: Option<i64>,
}

impl HistoryRequest {
    /// With no step given, it takes the finest round one that is within every limit.
    pub(crate) async fn answer(
        self,
        service: &Arc<Queries>,
        step_ms: Option<i64>,
    ) -> Result<GetHistoryResponse, CallError> {
        let reader = Reader::begin(service, &self.selection).await?;
        let mut tried_ms = step_ms.unwrap_or_else(|| {
            self.round_step(&reader, if self.with_details { SLOT_MS } else { 0 }, DEFAULT_POINTS)
        });
        loop {
            let StepRejection { problem, better_ms } = match self.attempt(&reader, tried_ms).await? {
                Ok(response) => return Ok(response),
                Err(rejection) => rejection,
            };
            match (better_ms, step_ms) {
                (Some(better_ms), None) => tried_ms = better_ms,
                (Some(better_ms), Some(_)) => {
                    let better = show_length(better_ms);
                    return Err(CallError::invalid_argument(format!("{problem}; ask with step={better}")));
                }
                (None, _) => return Err(CallError::invalid_argument(problem)),
            }
        }
    }

    async fn attempt(
        &self,
        reader: &Arc<Reader>,
        step_ms: i64,
    ) -> Result<Result<GetHistoryResponse, StepRejection>, CallError> {
        let (span, step_count, most) = (self.widened(step_ms), self.step_count(step_ms), self.max_points());
        if !self.is_kept(reader, step_ms) || step_count > self.max_points() {
            let fitting_ms = self.round_step(reader, step_ms, self.max_points());
            let series = self.count_series(reader, fitting_ms).await?;
            let problem = if step_count > self.max_points() {
                format!("that is {step_count} points a series, and the limit is {most} in all")
            } else {
                self.not_kept(reader, step_ms)
            };
            return Ok(Err(self.for_series(reader, fitting_ms, series, problem)));
        }
        let query = self.query(step_ms, MAX_SERIES.min(self.max_points() / step_count));
        let mut answer = match reader.run(query.clone()).await {
            Ok(answer) => answer,
            Err(refusal) => return self.reject(reader, &query, refusal).map(Err),
        };
        if self.grouping.dimensions.is_empty() && answer.groups.is_empty() {
            answer.groups.push((Vec::new(), Group::empty(step_count)));
        }
        answer.warnings.extend(not_kept_at_all(reader, self.range.start));
        let build = move || {
            let points = Points::new(&query, &answer.agent_coverage);
            let series = |(_, group): (_, Group)| {
                let points = points.of(&group);
                Series { points, key: Some(group.key), name: group.name, shared: group.shared }
            };
            Ok(GetHistoryResponse {
                series: answer.groups.into_iter().map(series).collect(),
                since: Some(from_ms(span.start)),
                until: Some(from_ms(span.end)),
                step_seconds: step_ms as f64 / 1e3,
                warnings: answer.warnings,
            })
        };
        Ok(Ok(crate::store::background::blocking(build).await?))
    }

    fn max_points(&self) -> usize {
        if self.with_details { MAX_DETAILED_POINTS } else { MAX_POINTS }
    }

    /// Series have no details.
    fn series(&self) -> Option<Kind> {
        kind_of(&self.selection, &self.grouping).filter(|_| !self.with_details)
    }

    fn query(&self, step_ms: i64, max_groups: usize) -> Query {
        let span = self.widened(step_ms);
        Query {
            selection: self.selection.clone(),
            grouping: self.grouping.clone(),
            steps: Steps { start_ms: span.start, step_ms },
            step_count: self.step_count(step_ms),
            parts: vec![(tier_of(step_ms), span)],
            source: match self.series().filter(|_| step_ms % SLOT_MS == 0) {
                Some(kind) => Source::Series(kind),
                None if self.with_details => Source::RunsInDetail,
                None => Source::Runs,
            },
            with_levels: self.with_levels,
            max_groups,
        }
    }

    /// Counts the series without reading their figures.
    async fn count_series(&self, reader: &Arc<Reader>, step_ms: i64) -> Result<usize, CallError> {
        if self.grouping.dimensions.is_empty() {
            return Ok(1);
        }
        match reader.run(self.query(step_ms, 0)).await {
            Err(QueryError::Groups(count)) => Ok(count),
            Err(QueryError::Store(error)) => Err(error.into()),
            _ => Ok(1),
        }
    }

    fn reject(
        &self,
        reader: &Reader,
        query: &Query,
        refusal: QueryError,
    ) -> Result<StepRejection, CallError> {
        let (step_ms, points, most) = (query.steps.step_ms, query.step_count, self.max_points());
        let has_series = self.series().is_some();
        let coarser_ms = match query.series() {
            None if has_series => Some(SLOT_MS),
            None => {
                tier_of(step_ms).coarser().filter(|_| matches!(refusal, QueryError::Rows)).map(Tier::grain_ms)
            }
            Some(_) => (tier_of(step_ms) < Tier::Hours).then_some(HOUR_MS),
        };
        let better_ms =
            coarser_ms.map(|ms| self.round_step(reader, round_up(step_ms, ms), self.max_points()));
        let problem = match refusal {
            QueryError::Groups(series) => {
                let problem =
                    format!("that is {series} series of {points} points, and the limit is {most} in all");
                return Ok(self.for_series(reader, step_ms + 1, series, problem));
            }
            refusal => describe_limit(refusal, better_ms.is_none())?,
        };
        Ok(StepRejection { problem, better_ms })
    }

    /// Adds the finest step from `least_ms` on that leaves room for so many series.
    fn for_series(&self, reader: &Reader, least_ms: i64, series: usize, problem: String) -> StepRejection {
        if series > MAX_SERIES {
            let problem = format!(
                "that is at least {series} series, and the limit is {MAX_SERIES}; select less, ask for a shorter time, \
                 or group by something coarser, such as app or framework"
            );
            return StepRejection { problem, better_ms: None };
        }
        // Coarser steps widen the range, which can bring in a few more series.
        let points = self.max_points() / (series + series / 10).max(1);
        StepRejection { problem, better_ms: Some(self.round_step(reader, least_ms, points)) }
    }

    /// The finest round step from `least_ms` on that is kept and gives at most so many points.
    fn round_step(&self, reader: &Reader, least_ms: i64, points: usize) -> i64 {
        let short = ROUND_STEPS_SECONDS.into_iter().map(|seconds| seconds * SECOND_MS);
        let mut steps = short.chain((1..).map(|days| days * DAY_MS));
        let fits = |ms: &i64| *ms >= least_ms && self.step_count(*ms) <= points && self.is_kept(reader, *ms);
        steps.find(fits).unwrap_or(MAX_RANGE_MS)
    }

    fn is_kept(&self, reader: &Reader, step_ms: i64) -> bool {
        reader.finest_at(self.widened(step_ms).start) <= tier_of(step_ms)
    }

    fn not_kept(&self, reader: &Reader, step_ms: i64) -> String {
        let (step, floor) = (show_length(step_ms), show(reader.floor_ms(tier_of(step_ms))));
        let unit =
            if reader.finest_at(self.widened(step_ms).start) == Tier::Minutes { "minutes" } else { "hours" };
        format!("steps of {step} reach back only to {floor}, and this range is kept in whole {unit}")
    }

    fn widened(&self, step_ms: i64) -> Span {
        round_down(self.range.start, step_ms)..round_up(self.range.end, step_ms)
    }

    fn step_count(&self, step_ms: i64) -> usize {
        let span = self.widened(step_ms);
        ((span.end - span.start) / step_ms) as usize
    }
}

/// The coarsest tier that can tell the steps apart.
pub(crate) fn tier_of(step_ms: i64) -> Tier {
    Tier::ALL.into_iter().rfind(|tier| step_ms % tier.grain_ms() == 0).unwrap_or(Tier::Samples)
}

/// The warning for a range that begins before history does.
pub(crate) fn not_kept_at_all(reader: &Reader, since_ms: i64) -> Option<String> {
    let floor_ms = reader.floor_ms(Tier::Hours);
    (since_ms < floor_ms).then(|| format!("History from before {} is not kept.", show(floor_ms)))
}

/// Says what limit a query has passed, and what to do about it if asked `with_remedy`.
pub(crate) fn describe_limit(refusal: QueryError, with_remedy: bool) -> Result<String, CallError> {
    let problem = match refusal {
        QueryError::Store(error) => return Err(error.into()),
        QueryError::ExpiredMeanwhile => {
            return Err(CallError::unavailable("history expired while it was read; try again"));
        }
        QueryError::Groups(count) => format!("{count} groups are too many"),
        QueryError::Accounts => {
            return Ok(format!(
                "that period has over {MAX_ACCOUNTS} different sets of framework, role, app and labels; ask for a shorter time, and name the labels that matter in the aggregator's --cost-label"
            ));
        }
        QueryError::Runs => format!("that covers more runs than the limit of {MAX_RUNS}"),
        QueryError::Rows => format!("that would read more stored figures than the limit of about {MAX_ROWS}"),
    };
    let remedy = "; ask for a shorter time, or select and group only by framework and app, or only by agent; for long periods by label or role, use `sidelight cost`";
    Ok(problem + if with_remedy { remedy } else { "" })
}
