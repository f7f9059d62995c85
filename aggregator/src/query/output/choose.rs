//! Picks the one run that a selector and the fields of a task's status mean.

use std::collections::HashSet;
use std::time::Duration;

use prost_types::Timestamp;
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::RunKind;
use sidelight_proto::time::{from_ms, now_ms, to_ms};
use sidelight_proto::v1::{EndReason, Selector, Task, UnmeasuredReason};
use tokio::time::{Instant, timeout_at};

use super::attempt::Attempt;
use super::task_phase::TaskPhase;
use super::{OutputQueries, agent_watch};
use crate::model::{CallError, Run, Selection};
use crate::store::RunSearch;

/// A status can be stamped this long after its run ended: the agent makes that of a crashed executor
/// only once it has noticed the exit and destroyed the container.
const STATUS_DELAY_MS: i64 = 5000;
/// Mesos's times are fractional seconds, which a scheduler and the sidecar may round differently.
const ROUNDING_MS: i64 = 1;
/// For a status older than this, having no run may mean that the run was never recorded or is gone.
const RECENT_STATUS_MS: i64 = 600_000;
const SEARCH_PAGE: usize = 100;
/// The runs that one choice looks through.
const MAX_SEARCHED: usize = 10_000;
const MAX_LISTED: usize = 10;
/// An update of a run need not repeat the ids that a waiting reader watches, so it also polls this often.
const POLL_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct RunRequest {
    pub(crate) selection: Selection,
    pub(super) when: When,
    pub(crate) state: TaskPhase,
    pub(super) state_name: String,
    /// How long to wait for the run to appear.
    pub(super) wait: Duration,
}

#[derive(Clone, Copy, Default)]
pub(super) enum When {
    #[default]
    Newest,
    At(i64),
    StartedAfter(i64),
}

impl When {
    pub(super) fn parse(at: Option<Timestamp>, started_after: Option<Timestamp>) -> Result<Self, CallError> {
        match (at, started_after) {
            (None, None) => Ok(Self::Newest),
            (Some(at), None) => Ok(Self::At(to_ms(at))),
            (None, Some(after)) => Ok(Self::StartedAfter(to_ms(after))),
            _ => Err(CallError::invalid_argument("at and started_after pick different runs; give only one")),
        }
    }
}

/// The run, or why there is none.
pub(super) type Choice = Result<Attempt, EndReason>;

pub(super) async fn choose(service: &OutputQueries, wanted: &RunRequest) -> Result<Choice, CallError> {
    let selector = &wanted.selection.selector;
    check_selector(wanted)?;
    let names_run = !selector.run.is_empty();
    if wanted.state == TaskPhase::Refused && !names_run {
        return Ok(Err(EndReason::NeverLaunched));
    }
    let deadline = Instant::now() + wanted.wait;
    let watcher = service.output.feed.watch(selector);
    loop {
        let is_last_try = Instant::now() >= deadline;
        let choice = match wanted.when {
            When::At(at_ms) if !names_run => choose_at(service, wanted, at_ms, deadline, is_last_try).await?,
            When::At(_) | When::Newest => {
                let mut known = attempts(service, wanted).await?;
                // A sidecar can report a lost task's container after all.
                known.sort_by_key(|it| has_container(it) || why_no_container(it) == EndReason::NeverLaunched);
                let newest = only(wanted, known)?.pop();
                newest
                    .map(
                        |attempt| {
                            if has_container(&attempt) {
                                Ok(attempt)
                            } else {
                                Err(why_no_container(&attempt))
                            }
                        },
                    )
                    .or_else(|| refused_task(service, wanted).map(|_| Err(EndReason::NeverLaunched)))
            }
            When::StartedAfter(after_ms) => {
                let mut later = candidates(service, wanted).await?;
                later.retain(|attempt| attempt.started_ms() > after_ms);
                only(wanted, later)?.into_iter().next().map(Ok)
            }
        };
        if let Some(choice) = choice.or(is_last_try.then_some(Err(EndReason::NeverSeen))) {
            return Ok(choice);
        }
        let notification = async {
            while !watcher.take().run_changed {
                watcher.notified().await;
            }
        };
        let _ = timeout_at(deadline.min(Instant::now() + POLL_EVERY), notification).await;
    }
}

fn check_selector(wanted: &RunRequest) -> Result<(), CallError> {
    if wanted.selection.value_count() == 0 {
        return Err(CallError::invalid_argument(
            "the selector is empty; name a task, an executor or a run, or subscribe to follow many",
        ));
    }
    Ok(())
}

/// The newest run that the request can mean, of those that have been reported. It waits for no agent.
/// A status from reconciliation can be about a task that ended long before.
pub(super) async fn last_reported(
    service: &OutputQueries,
    wanted: &RunRequest,
    is_reconciled: bool,
) -> Result<Option<Attempt>, CallError> {
    check_selector(wanted)?;
    let mut known = candidates(service, wanted).await?;
    known.retain(|attempt| match wanted.when {
        When::Newest => true,
        When::StartedAfter(after_ms) => attempt.started_ms() > after_ms,
        // A lost agent's run is ended at its last reading, long before the master gives it up.
        When::At(at_ms) => {
            let is_earlier = attempt.task_ended_ms().is_some_and(|ms| at_ms - ms > ROUNDING_MS);
            let is_named = !wanted.selection.selector.run.is_empty();
            is_named || attempt.started_ms() <= at_ms + ROUNDING_MS && (is_reconciled || !is_earlier)
        }
    });
    Ok(only(wanted, known)?.pop())
}

fn has_container(attempt: &Attempt) -> bool {
    attempt.run.record.kind() != RunKind::NoContainer
}

fn why_no_container(attempt: &Attempt) -> EndReason {
    match attempt.run.record.unmeasured_reason() {
        UnmeasuredReason::NeverStarted => EndReason::NeverLaunched,
        _ => EndReason::NeverSeen,
    }
}

/// The master's account of the wanted task, if that says that it never reached an executor.
pub(super) fn refused_task(service: &OutputQueries, wanted: &RunRequest) -> Option<Task> {
    let Selector { framework, task, run, .. } = &wanted.selection.selector;
    let ([framework_id], [task_id], []) = (&framework[..], &task[..], &run[..]) else { return None };
    let task = service
        .cluster
        .ended_task(framework_id, task_id)
        .filter(|_| wanted.selection.may_see_framework(framework_id))?;
    TaskPhase::parse(&task.state).is_ok_and(|state| state == TaskPhase::Refused).then_some(task)
}

/// The choice for a status's timestamp, unless it is worth waiting for more updates.
async fn choose_at(
    service: &OutputQueries,
    wanted: &RunRequest,
    at_ms: i64,
    deadline: Instant,
    is_last_try: bool,
) -> Result<Option<Choice>, CallError> {
    let mut known = candidates(service, wanted).await?;
    if let Some(own) = ended_at(&known, at_ms) {
        return Ok(Some(Ok(own)));
    }
    let had_started = |attempt: &Attempt| attempt.started_ms() <= at_ms + ROUNDING_MS;
    known.retain(had_started);
    let agent_has_reported =
        agent_watch::await_reports(service, &wanted.selection, known.last(), at_ms, deadline).await?;

    let known = candidates(service, wanted).await?;
    if let Some(own) = ended_at(&known, at_ms) {
        return Ok(Some(Ok(own)));
    }
    let (earlier, later): (Vec<_>, Vec<_>) = known.into_iter().partition(had_started);
    let (current, mut past): (Vec<_>, Vec<_>) =
        earlier.into_iter().partition(|attempt| can_be_meant(attempt, wanted, at_ms));
    if let Some(attempt) = only(wanted, current)?.pop() {
        return Ok(Some(Ok(attempt)));
    }
    // A task id that an executor has used again has only its later start, but the same file. And a
    // status of a task that is still to run can come before its sandbox.
    let fits =
        |attempt: &Attempt| attempt.run.record.started_at_ms <= at_ms || wanted.state == TaskPhase::Active;
    if let Some(attempt) = only(wanted, later.into_iter().filter(fits).collect())?.into_iter().next() {
        return Ok(Some(Ok(attempt)));
    }

    let is_final = agent_has_reported && !matches!(wanted.state, TaskPhase::NotGiven | TaskPhase::Active);
    let past = past.pop();
    if is_final
        && wanted.state == TaskPhase::Stopped
        && now_ms() - at_ms < RECENT_STATUS_MS
        && past
            .as_ref()
            .is_none_or(|past| past.task_ended_ms().is_some_and(|ms| at_ms - ms > STATUS_DELAY_MS))
    {
        return Ok(Some(Err(EndReason::NeverLaunched)));
    }
    match past {
        Some(past) if is_last_try || (wanted.state != TaskPhase::Active && agent_has_reported) => {
            Err(CallError::not_found(format!(
                "no run was under way at {}; the one before had ended at {}: {}. To read it, select that run",
                from_ms(at_ms),
                from_ms(past.ended_ms().unwrap_or(0)),
                past.describe()
            )))
        }
        _ => Ok(is_final.then_some(Err(EndReason::NeverSeen))),
    }
}

/// A task that ended at this very time is the one that the status is of.
fn ended_at(attempts: &[Attempt], at_ms: i64) -> Option<Attempt> {
    let ended_then =
        |attempt: &&Attempt| attempt.task_ended_ms().is_some_and(|ms| (ms - at_ms).abs() <= ROUNDING_MS);
    let mut own = attempts.iter().filter(ended_then);
    own.next().filter(|_| own.next().is_none()).cloned()
}

/// Whether a status of this time can be about an attempt that had started by then.
fn can_be_meant(attempt: &Attempt, wanted: &RunRequest, at_ms: i64) -> bool {
    let ended_otherwise = attempt.task.as_ref().is_some_and(|task| {
        let is_other = match wanted.state {
            TaskPhase::Active => true,
            state => state.is_over() && task.state != wanted.state_name,
        };
        is_other && (1..at_ms - ROUNDING_MS).contains(&task.ended_at_ms)
    });
    !ended_otherwise && attempt.ended_ms().is_none_or(|ended_ms| at_ms - ended_ms <= STATUS_DELAY_MS)
}

/// The attempts that may be meant and had a container, oldest first.
async fn candidates(service: &OutputQueries, wanted: &RunRequest) -> Result<Vec<Attempt>, CallError> {
    Ok(attempts(service, wanted).await?.into_iter().filter(has_container).collect())
}

async fn attempts(service: &OutputQueries, wanted: &RunRequest) -> Result<Vec<Attempt>, CallError> {
    let selection = &wanted.selection.renewed(&service.store).await?;
    let selector = &selection.selector;
    let mut runs = service.store.runs_by_key(selector.run.iter().map(|id| run_key(id)).collect()).await?;
    runs.retain(|run| {
        let may_host = matches!(&selector.task[..], [task_id] if Attempt::may_host(run, task_id));
        selection.matches(run) || (may_host && selection.matches_run_fields(run))
    });
    if runs.is_empty() && (selector.run.is_empty() || selection.needs_task()) {
        runs = search(service, selection, wanted).await?;
    }
    let mut attempts = Vec::new();
    for run in runs.into_iter().rev() {
        attempts.push(Attempt::load(run, selection, &service.store).await?);
    }
    attempts.sort_by_key(Attempt::started_ms);
    Ok(attempts)
}

/// The newest matching runs that started by the wanted time, and all that started later.
async fn search(
    service: &OutputQueries,
    selection: &Selection,
    wanted: &RunRequest,
) -> Result<Vec<Run>, CallError> {
    let mut search = RunSearch { selection: selection.clone(), ..RunSearch::default() };
    let mut reach_ms = i64::MAX;
    match wanted.when {
        When::Newest => {}
        When::At(at_ms) if wanted.state == TaskPhase::Active => reach_ms = at_ms,
        When::At(at_ms) => search.until_ms = Some(at_ms + ROUNDING_MS + 1),
        When::StartedAfter(after_ms) => (search.since_ms, reach_ms) = (Some(after_ms), i64::MIN),
    }
    let (mut runs, mut position) = (Vec::new(), None);
    for _ in 0..MAX_SEARCHED / SEARCH_PAGE {
        let page = service.store.find_runs(search.clone(), position, SEARCH_PAGE).await?;
        let is_last = page.len() < SEARCH_PAGE;
        position = page.last().map(|(position, _)| *position);
        // Without a task, it is an executor's own file that is meant.
        runs.extend(
            page.into_iter().map(|(_, run)| run).filter(|run| selection.needs_task() || !run.is_nested()),
        );
        if is_last || runs.last().is_some_and(|run| run.record.started_at_ms <= reach_ms) {
            return Ok(runs);
        }
    }
    Err(CallError::invalid_argument(format!(
        "over {MAX_SEARCHED} runs match; narrow the selector, or give a later time"
    )))
}

/// Passes the attempts on if they are all of one task, or one executor, or one run.
fn only(wanted: &RunRequest, attempts: Vec<Attempt>) -> Result<Vec<Attempt>, CallError> {
    let selection = &wanted.selection;
    let by_task = selection.needs_task();
    // An executor id is unique only on its agent, so those that run side by side are different ones.
    let adjacent = !by_task && attempts.iter().filter(|attempt| attempt.run.is_live()).count() > 1;
    let mut seen = HashSet::new();
    let distinct = attempts.iter().rev().filter(|attempt| {
        let record = &attempt.run.record;
        let (name, agent) = match attempt.task_id() {
            _ if !selection.selector.run.is_empty() => (&*record.container_id, ""),
            task_id if by_task && !task_id.is_empty() => (task_id, ""),
            _ => (&*record.executor_id, if adjacent { &*record.agent_id } else { "" }),
        };
        seen.insert((&record.framework_id, name, agent))
    });
    let listed: Vec<_> = distinct.take(MAX_LISTED + 1).map(Attempt::describe).collect();
    if listed.len() <= 1 {
        return Ok(attempts);
    }
    let more = if listed.len() > MAX_LISTED { "\n  and more" } else { "" };
    Err(CallError::invalid_argument(format!(
        "the selector is ambiguous; add a framework id, task, agent or run to pick one of:\n  {}{more}",
        listed[..listed.len().min(MAX_LISTED)].join("\n  ")
    )))
}
