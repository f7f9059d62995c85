//! What forecasts and advice need of history.

use std::collections::BTreeSet;
use std::sync::Arc;

use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{Key, Point, Selector};

use super::aggregation::Group;
use super::aggregation::execution::Reader;
use super::aggregation::request::{Query, Source};
use super::answer::{HistoryRequest, MAX_POINTS, describe_limit};
use crate::codec::series::Kind;
use crate::model::{
    Amounts, CallError, Dimension, ErrorKind, Grouping, HOUR_MS, HashMap, Levels, MINUTE_MS, SLOT_MS,
    Selection, Span, Steps, Tier, round_down, round_up,
};
use crate::query::Queries;

const MAX_APPS: usize = 50_000;
/// Older samples that are not sealed are a late backlog, which must not hold all advice back.
const LONGEST_UNSEALED_MS: i64 = 10 * MINUTE_MS;

/// The selection's means and coverage in every step, holes included. It is refused as `GetHistory` is.
pub(crate) async fn trace(
    service: &Arc<Queries>,
    selection: Selection,
    since_ms: i64,
    until_ms: i64,
    step_ms: i64,
) -> Result<Vec<Point>, CallError> {
    let range = since_ms.clamp(0, until_ms)..until_ms;
    let ask = HistoryRequest {
        selection,
        grouping: Grouping::default(),
        range,
        with_levels: false,
        with_details: false,
    };
    if ask.range.is_empty() {
        return Ok(Vec::new());
    }
    let mut response = ask.answer(service, Some(step_ms.max(1))).await?;
    Ok(response.series.pop().map(|series| series.points).unwrap_or_default())
}

/// A framework's id and an app's name.
pub(crate) type App = (String, String);

/// Narrows a selection to these apps, and to any of the same name in another of their frameworks.
fn of_apps(selection: &Selection, apps: &[App]) -> Selection {
    let (framework, app): (BTreeSet<_>, BTreeSet<_>) = apps.iter().cloned().unzip();
    let (framework, app) = (Vec::from_iter(framework), Vec::from_iter(app));
    let selector = Selector { framework, app, ..selection.selector.clone() };
    Selection { selector, framework_names: Vec::new(), ..selection.clone() }
}

/// What `read` makes of the [`trace`] of each app. Every query reads all that the apps' agents have sent
/// lately, so each takes as many apps as it can.
pub(crate) async fn app_traces<T>(
    service: &Arc<Queries>,
    selection: &Selection,
    apps: &[App],
    (range, step_ms): (Span, i64),
    read: impl Fn(&[Point]) -> T,
) -> Result<Vec<T>, CallError> {
    let steps = ((range.end - range.start) / step_ms).max(1) as usize;
    let mut pending: Vec<_> = apps.chunks((MAX_POINTS / steps).max(1)).rev().collect();
    let mut traces = Vec::new();
    while let Some(some) = pending.pop() {
        let (selection, range) = (of_apps(selection, some), range.clone());
        match (HistoryRequest {
            selection,
            grouping: by_app(),
            range,
            with_levels: false,
            with_details: false,
        })
        .answer(service, Some(step_ms))
        .await
        {
            Ok(response) => traces.extend(some.iter().map(|(framework_id, app)| {
                let is_its = |key: &Key| key.framework_id == *framework_id && key.app == *app;
                let series = response.series.iter().find(|series| series.key.as_ref().is_some_and(is_its));
                read(series.map_or(&[], |series| &series.points))
            })),
            // Together they are past some limit.
            Err(error) if error.kind() == ErrorKind::InvalidArgument && some.len() > 1 => {
                let (first, second) = some.split_at(some.len() / 2);
                pending.extend([second, first]);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(traces)
}

/// Where advice and costs stop reading history. Apps and accounts are added up when samples are sealed, and a large cluster has too
/// many samples after that for one call.
pub(crate) async fn apps_summed_until_ms(service: &Queries) -> Result<i64, CallError> {
    let now = now_ms();
    if !service.live.is_large() {
        return Ok(i64::MAX);
    }
    let oldest_unsealed_ms = service.store.snapshot(|db| db.oldest_batch_ms()).await?;
    Ok(oldest_unsealed_ms.map_or(i64::MAX, |ms| round_down(ms.max(now - LONGEST_UNSEALED_MS), SLOT_MS)))
}

fn by_app() -> Grouping {
    Grouping { dimensions: vec![Dimension::Framework, Dimension::App] }
}

/// How the instances of an app have behaved.
#[derive(Default)]
pub(crate) struct AppUsage {
    /// One instance's mean cores over ten seconds, and its highest RSS in them.
    pub(crate) levels: Levels,
    /// Over all instances.
    pub(crate) amounts: Amounts,
    /// The time in which any instance ran.
    pub(crate) busy_ms: u64,
}

impl AppUsage {
    pub(crate) fn merge(&mut self, other: &Self) {
        self.levels.merge(&other.levels);
        self.amounts += other.amounts;
        self.busy_ms += other.busy_ms;
    }
}

/// The apps of these names, in every framework that the caller may see, since the start of the hour of `since_ms`.
pub(crate) async fn apps(
    service: &Arc<Queries>,
    selection: &Selection,
    names: BTreeSet<String>,
    since_ms: i64,
) -> Result<HashMap<App, AppUsage>, CallError> {
    if selection.is_limited_by_role() {
        return Err(CallError::permission_denied(
            "advice rests on whole apps, which a token limited by role may not see; use one limited by framework id or principal",
        ));
    }
    if names.is_empty() {
        return Ok(HashMap::default());
    }
    let selector = Selector { app: Vec::from_iter(names), ..Selector::default() };
    let selection = Selection { selector, framework_names: Vec::new(), ..selection.clone() };
    let reader = Reader::begin_until(service, &selection, apps_summed_until_ms(service).await?).await?;
    let now = now_ms();
    let span = round_down(since_ms.clamp(0, now), HOUR_MS)..round_up(now + 1, HOUR_MS);
    let query = Query {
        selection,
        grouping: by_app(),
        steps: Steps { start_ms: span.start, step_ms: span.end - span.start },
        step_count: 1,
        parts: vec![(Tier::Hours, span)],
        source: Source::Series(Kind::App),
        with_levels: false,
        max_groups: MAX_APPS,
    };
    match reader.run(query).await {
        Ok(answer) => Ok(answer.groups.into_iter().filter_map(|(_, group)| app_usage(group)).collect()),
        Err(refusal) => {
            let problem = describe_limit(refusal, false)?;
            Err(CallError::invalid_argument(format!(
                "{problem}; look back less far, or select a framework or an app"
            )))
        }
    }
}

fn app_usage(mut group: Group) -> Option<(App, AppUsage)> {
    let sums = group.cells.pop().filter(|_| !group.key.app.is_empty())?.sums;
    let used = AppUsage { levels: sums.instances, amounts: sums.amounts, busy_ms: sums.busy_ms };
    Some(((group.key.framework_id, group.key.app), used))
}
