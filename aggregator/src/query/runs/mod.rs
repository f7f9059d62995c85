//! `ListRuns`: stored runs, with fresher figures from memory for the live ones.

mod groups;
#[cfg(test)]
mod tests;

use sidelight_proto::time::{now_ms, to_ms};
use sidelight_proto::v1::{
    self, CauseCount, CpuAccuracy, CrashLoop, ListRunsRequest, ListRunsResponse, RunTotals,
};

use self::groups::Groups;
use super::Queries;
use crate::model::{CallError, Caller, Run, Selection, StoreError, outcome, paging};
use crate::store::RunSearch;
use crate::store::run_search::failures::{CRASH_LOOP_SPAN_MS, Failures, MAX_CRASH_LOOPS};
use crate::store::run_search::{Matches, RunOrder, RunPage};
use crate::store::runs::signed;

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;
/// Each prefix is a condition of its own in the query.
const MAX_PREFIXES: usize = 100;
/// Stored runs that a call goes through one by one for its page, and again for its totals.
const MAX_EXAMINED: usize = 100_000;

pub(crate) async fn list(
    service: &Queries,
    caller: &Caller,
    request: ListRunsRequest,
) -> Result<ListRunsResponse, CallError> {
    let search = RunSearch {
        selection: Selection::new(request.selector, caller, &service.store).await?,
        prefixes: request.match_prefixes,
        since_ms: request.since.map(to_ms),
        until_ms: request.until.map(to_ms),
        live: request.live,
        failed: request.failed,
        causes: outcome::parse_causes(&request.cause)?,
        counts_causes: request.failed.is_some() || !request.cause.is_empty() || !request.group_by.is_empty(),
    };
    let (order, groups) =
        (RunOrder::parse(&request.order_by)?, Groups::parse(&request.group_by, &search.selection)?);
    if search.prefixes && search.selection.value_count() > MAX_PREFIXES {
        return Err(CallError::invalid_argument(format!(
            "at most {MAX_PREFIXES} values can match as prefixes"
        )));
    }
    if search.since_ms.zip(search.until_ms).is_some_and(|(since, until)| since > until) {
        return Err(CallError::invalid_argument("since is later than until; swap them"));
    }
    let size = paging::size(request.page_size, DEFAULT_PAGE, MAX_PAGE);
    let after = paging::parse_token(&request.page_token)?;
    let RunPage { runs: found, stopped_at, mut matches } =
        service.store.list_runs(search.clone(), order, after, size + 1, MAX_EXAMINED).await?;
    let causes = if search.counts_causes { cause_counts(&matches) } else { Vec::new() };
    let (groups, groups_left_out) = match groups.filter(|_| after.is_none()) {
        Some(groups) => {
            let (groups, is_partial) =
                service.store.fold_runs(search, MAX_EXAMINED, groups, Groups::add).await?;
            matches.is_partial |= is_partial;
            groups.finish()
        }
        None => Default::default(),
    };

    let loops = crash_loops(service).await?;
    let (positions, mut runs): (Vec<_>, Vec<_>) =
        found.into_iter().map(|(position, run)| (position, show(service, caller, run))).unzip();
    let fitting = paging::fitting(&runs, size);
    let next_position = if fitting < runs.len() { Some(positions[fitting - 1]) } else { stopped_at };
    let next_page_token = next_position.as_ref().map(paging::token).unwrap_or_default();
    runs.truncate(fitting);
    for run in &mut runs {
        run.crash_looping = loops.iter().any(|crash_loop| is_part_of(run, crash_loop));
    }
    let crash_loops =
        loops.into_iter().filter(|found| runs.iter().any(|run| is_part_of(run, found))).collect();
    let totals = Some(totals(service, matches));
    Ok(ListRunsResponse { runs, totals, next_page_token, crash_loops, causes, groups, groups_left_out })
}

fn cause_counts(matches: &Matches) -> Vec<CauseCount> {
    let known = matches.causes.iter().filter(|(cause, _)| **cause != 0);
    let mut counts: Vec<_> = known.map(|(&cause, &runs)| CauseCount { cause, runs }).collect();
    counts.sort_by_key(|count| std::cmp::Reverse(count.runs));
    counts
}

/// The crash loops that are going on now, the worst first.
pub(crate) async fn crash_loops(service: &Queries) -> Result<Vec<CrashLoop>, StoreError> {
    Ok(service.store.crash_loops().await?.iter().map(Failures::to_api).collect())
}

/// Says so if there may be more crash loops than the `found` ones.
pub(crate) fn limit_finding(found: usize) -> Option<v1::Finding> {
    (found >= MAX_CRASH_LOOPS).then(|| {
        let problem =
            format!("Only the {MAX_CRASH_LOOPS} crash loops with the most failures are marked as such.");
        crate::model::finding::limit_reached(problem, "List the failed runs to see the others.")
    })
}

/// A run that ended well, or before the span, is not one of the loop's.
fn is_part_of(run: &v1::Run, crash_loop: &CrashLoop) -> bool {
    let is_same = if crash_loop.app.is_empty() {
        run.executor_id == crash_loop.executor_id
    } else {
        run.tasks.iter().any(|task| task.app == crash_loop.app)
    };
    let since_ms = crash_loop.last_failure_at.map_or(0, to_ms) - CRASH_LOOP_SPAN_MS;
    let ended_well = run.outcome.as_ref().is_some_and(|outcome| outcome.cause() == v1::Cause::Succeeded);
    is_same
        && run.framework_id == crash_loop.framework_id
        && !ended_well
        && run.ended_at.or(run.started_at).is_some_and(|time| to_ms(time) >= since_ms)
}

fn show(service: &Queries, caller: &Caller, mut run: Run) -> v1::Run {
    let mut agent_silent = run.is_live();
    if let Some(agent) = service.live.by_id(&run.record.agent_id).filter(|_| run.is_live()) {
        let agent = agent.lock();
        run.lifetime = agent.runs.get(&run.key()).map_or(run.lifetime, |live| live.run.lifetime);
        agent_silent = agent.is_silent(now_ms());
    }
    v1::Run { agent_silent, ..run.to_api(service.may_quote_stderr(caller, &run)) }
}

fn totals(service: &Queries, matches: Matches) -> RunTotals {
    let mut sums = matches.ended;
    for stored in &matches.live {
        let mut figures = stored.figures;
        let agent = service.live.by_row(stored.agent);
        if let Some(lifetime) = agent.and_then(|agent| Some(agent.lock().runs.get(&stored.key)?.run.lifetime))
        {
            (figures.cpu_nanos, figures.peak_rss_bytes) =
                (signed(lifetime.cpu_nanos), signed(lifetime.peak_rss_bytes));
        }
        sums += figures.sums(stored.is_counted);
    }
    let cpu_accuracy = match sums.measured {
        0 => CpuAccuracy::Unmeasured,
        _ if sums.exact == sums.counted && !matches.is_partial => CpuAccuracy::Exact,
        _ => CpuAccuracy::LowerBound,
    };
    let count = |runs: i64| u32::try_from(runs).unwrap_or(u32::MAX);
    RunTotals {
        runs: count(sums.runs),
        cpu_seconds: (sums.measured > 0).then(|| sums.cpu_seconds()),
        peak_rss_bytes: sums.peak_rss_bytes.map(|bytes| bytes as f64),
        peak_total_bytes: sums.peak_total_bytes.map(|bytes| bytes as f64),
        cpu_accuracy: cpu_accuracy.into(),
        unmeasured_runs: count(sums.counted - sums.measured),
        live_runs: matches.live.len() as u32,
        failed_runs: count(sums.failed),
        oom_killed_runs: count(sums.oom_killed),
        partial: matches.is_partial,
    }
}
