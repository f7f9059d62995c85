//! The duty that keeps the log of events. It is a query's work, since an end quotes the task's stderr.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use sidelight_proto::ingest::v1::{RunKind, RunRecord, TaskRecord};
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::EventType;
use tokio::time::{Instant, sleep, timeout};

use crate::model::outcome::{self, UNREACHABLE, stderr};
use crate::model::{DAY_MS, Event, EventDetail, HashSet, OutputPolicy, Result, Run};
use crate::query::OutputQueries;
use crate::query::output::result;
use crate::state::EventFeed;
use crate::store::Store;
use crate::store::events::pending::PendingEvent;

const PENDING_AT_ONCE: usize = 2048;
/// How long a start waits for its run's task to be named, and an end for its reason.
const MAX_WAIT_MS: i64 = 5000;
/// How long an end waits for the sidecar to report the other half of it: the task's end, or the run's.
const MAX_END_WAIT_MS: i64 = 65_000;
/// How long the failures of one round wait for their stderr.
const STDERR_WAIT: Duration = Duration::from_secs(2);
/// How long a round waits for a run to change, after its pause.
const POLL: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_secs(1);
const CRASH_LOOPS_EVERY: Duration = Duration::from_secs(2);
const UPKEEP_EVERY: Duration = Duration::from_secs(5);
/// Work that takes long is followed by a pause this many times as long.
const IDLE_FACTOR: u32 = 4;
const RETENTION_MS: i64 = 7 * DAY_MS;
const MAX_EVENTS: i64 = 5_000_000;
/// How often a shared store is asked for the events that another aggregator has logged.
const FOLLOW_EVERY: Duration = Duration::from_millis(100);

pub(crate) struct EventKeeper {
    pub(crate) queries: Arc<OutputQueries>,
    pub(crate) events: Arc<EventFeed>,
}

/// A failure of the store shows in Diagnose, and each step is tried again.
pub(crate) async fn keep_log(service: Arc<EventKeeper>) {
    let EventKeeper { queries, events } = &*service;
    let store = &queries.store;
    let settling = async {
        let mut updates = queries.live.subscribe();
        loop {
            let began = Instant::now();
            updates = updates.resubscribe();
            events.note_failure(settle_all(queries, events).await.err());
            // Each round takes the turn to write from ingest, so a busy store gets few and large ones.
            sleep((began.elapsed() * IDLE_FACTOR).clamp(PAUSE, MAX_PAUSE)).await;
            let _ = timeout(POLL, updates.recv()).await;
        }
    };
    let crash_loops = repeat(CRASH_LOOPS_EVERY, async || {
        store.log_crash_loops(store.crash_loops().await?).await?;
        events.logged(store.newest_event().await?);
        Ok(false)
    });
    let causes = repeat(UPKEEP_EVERY, || store.add_missing_causes());
    let expiry = repeat(UPKEEP_EVERY, || store.expire_events(now_ms() - RETENTION_MS, MAX_EVENTS));
    queries.shutdown.run_until_cancelled(async { tokio::join!(settling, crash_loops, causes, expiry) }).await;
}

/// Wakes this aggregator's readers for the events that another one logs.
pub(crate) async fn follow_log(store: Store, events: Arc<EventFeed>) {
    loop {
        sleep(FOLLOW_EVERY).await;
        if events.is_awaited()
            && let Ok(newest) = store.newest_event().await
        {
            events.logged(newest);
        }
    }
}

/// `work` says whether it has more to do at once.
async fn repeat<F: Future<Output = Result<bool>>>(every: Duration, work: impl Fn() -> F) {
    loop {
        let began = Instant::now();
        let has_more =
            work().await.inspect_err(|error| tracing::debug!(%error, "cannot keep the log of events"));
        let has_more = has_more.unwrap_or(false);
        sleep(if has_more { began.elapsed() } else { every.max(began.elapsed() * IDLE_FACTOR) }).await;
    }
}

async fn settle_all(queries: &Arc<OutputQueries>, events: &EventFeed) -> Result<()> {
    // A run's later events wait for its earlier ones.
    let (store, mut waiting, mut after) = (&queries.store, HashSet::default(), 0);
    events.logged(store.newest_event().await?);
    loop {
        let page = store.pending_events(after, PENDING_AT_ONCE).await?;
        let Some(last) = page.last() else { return Ok(()) };
        let is_last = page.len() < PENDING_AT_ONCE;
        after = last.row;
        let mut settled = Vec::new();
        for pending in page {
            match &pending.run {
                Some(run) if waiting.contains(&run.key()) || !is_ready(&pending, run) => {
                    _ = waiting.insert(run.key())
                }
                _ => settled.push((pending.row, event_of(pending))),
            }
        }
        // No other run's events wait for a task's stderr.
        let has_line = |event: &&Event| stderr_line(queries, event).is_some();
        let reading: HashSet<u64> = settled
            .iter()
            .filter_map(|(_, event)| Some(event.as_ref().filter(has_line)?.run.key()))
            .collect();
        let is_reading = |event: &Event| reading.contains(&event.run.key());
        let (later, at_once): (Vec<_>, Vec<_>) =
            settled.into_iter().partition(|(_, event)| event.as_ref().is_some_and(is_reading));
        log(store, events, at_once).await?;
        let reads = later.iter().filter_map(|(_, event)| stderr_line(queries, event.as_ref()?));
        store.amend_runs(join_all(reads.collect::<Vec<_>>()).await.into_iter().flatten().collect()).await?;
        log(store, events, later).await?;
        if is_last {
            return Ok(());
        }
    }
}

async fn log(store: &Store, events: &EventFeed, settled: Vec<(i64, Option<Event>)>) -> Result<()> {
    if !settled.is_empty() {
        store.log_events(settled).await?;
        events.logged(store.newest_event().await?);
    }
    Ok(())
}

/// Whether the run is described well enough for the event, or has been waited for long enough.
fn is_ready(pending: &PendingEvent, run: &Run) -> bool {
    // A clock that is set back ends the wait too.
    let (waited_ms, tasks) = ((now_ms() - pending.noted_ms).abs(), &run.record.tasks);
    let is_explained = |task: &TaskRecord| {
        task.state != "TASK_FAILED" || !task.reason.is_empty() || !task.message.is_empty()
    };
    let own_task = pending.task.as_ref().or(tasks.last());
    if pending.kind != EventType::RunStarted
        && own_task.is_some_and(|task| outcome::awaits_run_end(task, run))
    {
        return waited_ms > MAX_END_WAIT_MS;
    }
    let is_described = match pending.kind {
        EventType::RunStarted => {
            let is_named = tasks.iter().any(|task| !task.name.is_empty() || task.ended_at_ms != 0);
            is_named || run.record.kind() == RunKind::TaskGroup || !run.is_live()
        }
        EventType::RunEnded
            if tasks.iter().any(|task| task.ended_at_ms == 0 && task.state != UNREACHABLE) =>
        {
            return waited_ms > MAX_END_WAIT_MS;
        }
        EventType::RunEnded => {
            let lacks_task =
                tasks.is_empty() && matches!(run.record.kind(), RunKind::Command | RunKind::Nested);
            !lacks_task && tasks.iter().all(is_explained)
        }
        _ => pending.task.as_ref().is_none_or(is_explained),
    };
    is_described || waited_ms > MAX_WAIT_MS
}

/// `None` if there is nothing to say any more.
fn event_of(PendingEvent { kind, noted_ms, run, task, .. }: PendingEvent) -> Option<Event> {
    let mut run = run?;
    let tasks = std::mem::take(&mut run.record.tasks);
    let own_task = tasks.last().filter(|task| run.ends_with(task));
    let (time_ms, outcome) = match kind {
        EventType::RunStarted => (run.record.started_at_ms, None),
        EventType::RunEnded => {
            let of_task = own_task.map(|task| task.ended_at_ms).filter(|ms| *ms != 0);
            // The failures of a shared executor's tasks have had their own events.
            let outcome = own_task.and_then(|task| outcome::of_task(task, &run));
            (of_task.or(run.ended_at_ms())?, Some(outcome.or_else(|| outcome::of_executor(&run, &tasks))?))
        }
        EventType::TaskUnreachable if task.as_ref()?.ended_at_ms != 0 => return None,
        _ => (task.as_ref()?.ended_at_ms, Some(outcome::of_task(task.as_ref()?, &run)?)),
    };
    let is_repeat =
        kind == EventType::RunEnded && own_task.is_none() && tasks.iter().any(outcome::is_executor_s_fault);
    let detail = EventDetail {
        time_ms: if time_ms == 0 { noted_ms } else { time_ms },
        outcome,
        crash_loop: None,
        is_repeat,
    };
    Some(Event { sequence: 0, kind, task: task.or_else(|| own_task.cloned()), run, detail })
}

/// The work of reading the line that explains a failure, if its task has a stderr of its own in the archive.
fn stderr_line<'a>(
    queries: &'a Arc<OutputQueries>,
    Event { run, task, detail, .. }: &'a Event,
) -> Option<impl Future<Output = Option<RunRecord>> + 'a> {
    let outcome = detail.outcome.as_ref().filter(|outcome| stderr::can_explain(outcome))?;
    let task = task.as_ref().filter(|task| stderr::is_about(task, run) && task.stderr_line.is_empty())?;
    let is_archived = queries.config.output.policy(&run.record) == OutputPolicy::Archive;
    let read = async move {
        let tail = timeout(STDERR_WAIT, Box::pin(result::stderr_so_far(queries, run))).await.ok()?.ok()?;
        let stderr_line = Some(stderr::evidence(outcome.cause(), &tail)).filter(|line| !line.is_empty())?;
        let TaskRecord { task_id, ended_at_ms, .. } = task.clone();
        let RunRecord { container_id, agent_id, .. } = run.record.clone();
        let tasks = vec![TaskRecord { task_id, ended_at_ms, stderr_line, ..TaskRecord::default() }];
        Some(RunRecord { container_id, agent_id, tasks, ..RunRecord::default() })
    };
    (is_archived && run.record.kind() != RunKind::NoContainer).then_some(read)
}
