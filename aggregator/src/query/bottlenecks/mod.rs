//! `GetBottlenecks`: why a run is slow.

mod rules;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use sidelight_proto::ingest::run_key;
use sidelight_proto::time::{from_ms, now_ms, to_ms};
use sidelight_proto::v1::{
    BottleneckKind, GetBottlenecksRequest, GetBottlenecksResponse, Neighbour, Selector,
};

use self::rules::Evidence;
use super::Queries;
use super::history::aggregation::execution::Reader;
use super::history::aggregation::request::{Query, Source};
use super::history::aggregation::{Cell, Group};
use super::history::answer::{check_range, describe_limit, tier_of};
use crate::model::{
    CallError, Caller, Dimension, Grouping, MINUTE_MS, Run, SLOT_MS, Selection, Span, Steps, overlap,
    round_down, round_up,
};
use crate::store::RunSearch;

const DEFAULT_PERIOD_MS: i64 = 15 * MINUTE_MS;
/// The period is judged in about this many steps, so that a bad stretch is not lost in a mean.
const STEPS: i64 = 90;
const MAX_NEIGHBOURS: usize = 3;
/// A neighbour that used less is no cause.
const LEAST_CORES: f64 = 0.05;
/// The runs of the host that can be told apart.
const MAX_RUNS_ON_HOST: usize = 2000;

pub(crate) async fn get(
    service: &Arc<Queries>,
    caller: &Caller,
    request: GetBottlenecksRequest,
) -> Result<GetBottlenecksResponse, CallError> {
    let selection = Selection::new(request.selector, caller, &service.store).await?;
    if selection.value_count() == 0 {
        return Err(CallError::invalid_argument("select a task, a run or an app, as in task=ID"));
    }
    let (since_ms, until_ms) = (request.since.map(to_ms), request.until.map(to_ms));
    since_ms.map(|since_ms| check_range(service, since_ms..until_ms.unwrap_or_else(now_ms))).transpose()?;
    let search = RunSearch { selection: selection.clone(), since_ms, until_ms, ..RunSearch::default() };
    let Some((_, run)) = service.store.find_runs(search, None, 1).await?.pop() else {
        return Err(CallError::not_found(
            "no run matches in that period; `sidelight runs` lists those that are known",
        ));
    };
    let life =
        run.record.started_at_ms..run.ended_at_ms().unwrap_or_else(now_ms).max(run.record.started_at_ms) + 1;
    let until_ms = until_ms.unwrap_or(life.end).min(life.end);
    let asked = overlap(&(since_ms.unwrap_or(until_ms - DEFAULT_PERIOD_MS)..until_ms), &life);

    let of_host = Selector { agent: vec![run.record.agent_id.clone()], ..Selector::default() };
    let of_host = Selection { selector: of_host, ..Selection::default() };
    let history = History::new(Reader::begin(service, &of_host).await?, &asked);
    let of_run = Selector { run: vec![run.record.container_id.clone()], ..of_host.selector.clone() };
    let mut missing = Vec::new();
    let own = history.read_one(Selection { selector: of_run, ..Selection::default() }, &mut missing).await?;
    let host = history.read_one(of_host.clone(), &mut missing).await?;
    let steps: Vec<_> = own.iter().zip(&host).map(|(own, host)| Evidence::new(own, host)).collect();

    let mut answer = rules::judge(&steps, &run, selection.token_scope.is_none());
    for found in answer.bottlenecks.iter_mut().filter(|it| it.kind() == BottleneckKind::Starved) {
        let when: Vec<bool> = steps.iter().map(|step| step.shows(BottleneckKind::Starved)).collect();
        let visible =
            Selection { selector: Selector::default(), framework_names: Vec::new(), ..selection.clone() };
        found.neighbours = history.neighbours(of_host.clone(), &when, &run, &visible).await?;
        found.summary += &rules::name_neighbours(&found.neighbours);
    }
    answer.missing.extend(missing);
    answer.missing.dedup();
    Ok(GetBottlenecksResponse {
        container_id: run.record.container_id,
        since: Some(from_ms(asked.start)),
        until: Some(from_ms(asked.end.max(asked.start))),
        ..answer
    })
}

/// The period, in steps.
struct History {
    reader: Arc<Reader>,
    span: Span,
    step_ms: i64,
}

impl History {
    fn new(reader: Arc<Reader>, asked: &Span) -> Self {
        let grain_ms = reader.finest_at(asked.start).grain_ms().max(SLOT_MS);
        let step_ms = round_up(((asked.end - asked.start) / STEPS).max(1), grain_ms);
        let step_ms = if step_ms > MINUTE_MS { round_up(step_ms, MINUTE_MS) } else { step_ms };
        let start_ms = round_down(asked.start, grain_ms.max(tier_of(step_ms).grain_ms()));
        Self { reader, span: start_ms..start_ms + round_up((asked.end - start_ms).max(1), step_ms), step_ms }
    }

    fn query(&self, selection: Selection, dimensions: Vec<Dimension>, source: Source) -> Query {
        Query {
            selection,
            grouping: Grouping { dimensions },
            steps: Steps { start_ms: self.span.start, step_ms: self.step_ms },
            step_count: ((self.span.end - self.span.start) / self.step_ms) as usize,
            parts: vec![(tier_of(self.step_ms), self.span.clone())],
            source,
            with_levels: false,
            max_groups: MAX_RUNS_ON_HOST,
        }
    }

    async fn read_one(
        &self,
        selection: Selection,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Cell>, CallError> {
        let query = self.query(selection, Vec::new(), Source::RunsInDetail);
        let nothing = Group::empty(query.step_count);
        match self.reader.run(query).await {
            Ok(mut answer) => {
                warnings.extend(answer.warnings);
                Ok(answer.groups.pop().map_or(nothing, |(_, group)| group).cells)
            }
            Err(refusal) => {
                Err(CallError::invalid_argument(describe_limit(refusal, false)? + "; ask for a shorter time"))
            }
        }
    }

    /// The runs that used the most CPU in the steps `when` a run was starved. On a host with too many, there are none.
    async fn neighbours(
        &self,
        of_host: Selection,
        when: &[bool],
        own: &Run,
        visible: &Selection,
    ) -> Result<Vec<Neighbour>, CallError> {
        let groups = match self.reader.run(self.query(of_host, vec![Dimension::Run], Source::Runs)).await {
            Ok(answer) => answer.groups,
            Err(refusal) => describe_limit(refusal, false).map(|_| Vec::new())?,
        };
        let starved_ms = when.iter().filter(|is_starved| **is_starved).count() as f64 * self.step_ms as f64;
        let cores = |group: &Group| {
            let cells = group.cells.iter().zip(when).filter(|(_, is_starved)| **is_starved);
            cells.map(|(cell, _)| cell.sums.amounts.cpu_nanos as f64).sum::<f64>() / 1e6 / starved_ms
        };
        let mut others: Vec<_> =
            groups.iter().map(|(_, group)| (run_key(&group.key.container_id), cores(group))).collect();
        others.retain(|(key, cores)| *cores >= LEAST_CORES && *key != own.parent_key().unwrap_or(own.key()));
        others.sort_by(|a, b| b.1.total_cmp(&a.1));
        let runs =
            self.reader.service.store.runs_by_key(others.iter().map(|(key, _)| *key).collect()).await?;
        let describe = |(key, cores): (u64, f64)| {
            let record =
                &runs.iter().find(|run| run.key() == key && visible.matches_owner(&run.record))?.record;
            let name = if let [task] = &record.tasks[..] { &task.task_id } else { &record.executor_id };
            let (container_id, framework_name) = (record.container_id.clone(), record.framework_name.clone());
            Some(Neighbour { container_id, name: name.clone(), framework_name, cores })
        };
        Ok(others.into_iter().filter_map(describe).take(MAX_NEIGHBOURS).collect())
    }
}
