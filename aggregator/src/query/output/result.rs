//! `GetResult`: a task's outcome, its final figures and the ends of its output.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use sidelight_proto::ingest::v1::{RunKind, TaskRecord};
use sidelight_proto::v1::read_output_request::From;
use sidelight_proto::v1::read_output_response::Event;
use sidelight_proto::v1::{Cause, EndReason, GetResultRequest, GetResultResponse, OutputTail, Selector};
use tokio::time::{Instant, timeout, timeout_at};

use super::agent_watch::AgentWatch;
use super::attempt::Attempt;
use super::choose::{self, RunRequest, When};
use super::file::{RunFile, STATE_WAIT};
use super::read::{self, OpenRead};
use super::task_phase::TaskPhase;
use super::{OutputQueries, no_run};
use crate::model::outcome::{self, UNREACHABLE, stderr};
use crate::model::{
    CallError, Caller, ErrorKind, Right, Run, STANDARD_FILES, Selection, bounded, reported_task, task_to_api,
};
use crate::store::RunSearch;

const DEFAULT_TAIL_BYTES: u32 = 64 << 10;
/// Both tails, as bytes and as text, then stay below gRPC clients' default limit of 4 MiB.
const MAX_TAIL_BYTES: u32 = 256 << 10;
/// The least time that the files get, and all that they get when their agent is away.
const READ_WAIT: Duration = Duration::from_secs(5);
/// How often a wait for the end checks on the agent.
const POLL: Duration = Duration::from_millis(500);

pub(crate) async fn get(
    service: &Arc<OutputQueries>,
    caller: &Caller,
    request: GetResultRequest,
) -> Result<GetResultResponse, CallError> {
    let _permit = service.output.admit(caller)?;
    caller.require(Right::Output)?;
    let tail_bytes = request.tail_bytes.unwrap_or(DEFAULT_TAIL_BYTES);
    bounded("tail_bytes", tail_bytes.into(), 0.0, MAX_TAIL_BYTES.into())?;
    let wanted = RunRequest {
        selection: Selection::new(request.selector.clone(), caller, &service.store).await?,
        when: When::parse(request.at, request.started_after)?,
        state: TaskPhase::parse(&request.state)?,
        state_name: request.state.clone(),
        wait: read::parse_wait(request.wait_seconds)?,
    };
    let status = reported_task(&request);
    let deadline = Instant::now() + wanted.wait;
    // These futures are large, and each layer above would copy them on its stack.
    let answer = Box::pin(async {
        match find(service, &wanted, request.reason == "REASON_RECONCILIATION").await? {
            Ok(attempt) => of_run(service, &wanted, attempt, status, tail_bytes, deadline).await,
            Err(reason) => without_run(service, &wanted, reason, status).await,
        }
    });
    let mut response = super::unless_stopping(&service.shutdown, answer).await?;
    if caller.require(Right::Usage).is_err() && response.run.take().is_some() {
        response.missing.push("The figures are left out, as this token lacks the right \"usage\".".into());
    }
    Ok(GetResultResponse { complete: response.missing.is_empty(), ..response })
}

/// The end of what a run has written to stderr by now. It is empty if the rest cannot be had.
pub(crate) async fn stderr_so_far(service: &Arc<OutputQueries>, run: &Run) -> Result<String, CallError> {
    let selection = Selection::default();
    let attempt = Attempt::new(run.clone(), &selection);
    let is_connected = AgentWatch::new(service, run.key()).await?.is_connected();
    let has_ended =
        service.store.output_stream(run.key(), STANDARD_FILES[1].into()).await?.is_some_and(|it| it.ended);
    if !is_connected && !has_ended {
        return Ok(String::new());
    }
    let mut file = RunFile::open(service, selection, attempt, STANDARD_FILES[1].into(), true).await?;
    while !file.measure().await?.ended && file.written().await?.is_none() {
        file.wait(Some(Instant::now() + POLL / 10)).await?;
    }
    let mut tail = OutputTail::default();
    let from = Some(From::TailBytes(stderr::TAIL_BYTES.into()));
    collect(OpenRead::new(file, false, from, true).await?, stderr::TAIL_BYTES, &mut tail).await?;
    Ok(String::from_utf8_lossy(&tail.data).into_owned())
}

/// As [`choose::choose`], but an agent that is away leaves the newest run that it has reported.
async fn find(
    service: &OutputQueries,
    wanted: &RunRequest,
    is_reconciled: bool,
) -> Result<choose::Choice, CallError> {
    if wanted.state == TaskPhase::Lost {
        return Ok(choose::last_reported(service, wanted, is_reconciled).await?.ok_or(EndReason::NeverSeen));
    }
    match choose::choose(service, wanted).await {
        Err(away) if away.kind() == ErrorKind::Unavailable => {
            choose::last_reported(service, wanted, is_reconciled).await?.map(Ok).ok_or(away)
        }
        choice => choice,
    }
}

async fn of_run(
    service: &Arc<OutputQueries>,
    wanted: &RunRequest,
    mut attempt: Attempt,
    status: Option<TaskRecord>,
    tail_bytes: u32,
    deadline: Instant,
) -> Result<GetResultResponse, CallError> {
    let wait = await_end(service, wanted, &mut attempt, deadline).await?;
    let mut missing = Vec::from_iter(match wait {
        Wait::Ended => None,
        Wait::AgentAway => Some(format!(
            "The agent {:?} is lost or silent, so the figures and the output are what was archived before.",
            attempt.run.hostname
        )),
        Wait::TimedOut => {
            Some("The run has not ended yet, so the figures and the output are those so far.".into())
        }
    });

    let has_ended = wait == Wait::Ended;
    let least = Instant::now() + READ_WAIT;
    let until = if has_ended && !wanted.wait.is_zero() { deadline.max(least) } else { least };
    let read = async |name: &str| {
        // The end of stderr is searched even if the caller wants little of it.
        let (mut tail, bytes) = (OutputTail::default(), tail_bytes.max(stderr::TAIL_BYTES));
        let reading = async {
            let file =
                RunFile::open(service, wanted.selection.clone(), attempt.clone(), name.into(), has_ended);
            let from = Some(From::TailBytes(bytes.into()));
            collect(OpenRead::new(file.await?, has_ended, from, has_ended).await?, bytes, &mut tail).await
        };
        let outcome = timeout_at(until, Box::pin(reading)).await;
        let searched = String::from_utf8_lossy(&tail.data).into_owned();
        let tail = OutputTail { shared: attempt.run.hosts_many_tasks(), ..finish(tail, tail_bytes) };
        let problem = match outcome {
            Ok(Ok(())) => tail
                .gaps
                .first()
                .map(|gap| format!("The end of {name} has a gap: {}.", gap.reason().as_str_name())),
            Ok(Err(error)) => Some(format!("The end of {name} could not be read: {}.", error.message())),
            Err(_) => Some(format!("The end of {name} did not arrive in time.")),
        };
        (tail, problem, searched)
    };
    let ((stdout, of_stdout, _), (stderr, of_stderr, searched)) =
        tokio::join!(read(STANDARD_FILES[0]), read(STANDARD_FILES[1]));
    missing.extend(of_stdout.into_iter().chain(of_stderr));

    let Attempt { mut run, mut task, .. } = attempt;
    if run.ended_at_ms().is_none() {
        service.live.freshen(&mut run);
    }
    let quotes_stderr = super::readable(service, &run).is_ok();
    if let Some(task) = &mut task {
        status.iter().for_each(|status| add_status(task, status));
        let line = outcome::of_task(task, &run)
            .filter(|outcome| stderr::is_about(task, &run) && stderr::can_explain(outcome))
            .map(|outcome| stderr::evidence(outcome.cause(), &searched));
        task.stderr_line = line.filter(|line| !line.is_empty()).unwrap_or(task.stderr_line.clone());
    }
    let task = task.map(|task| task_to_api(&task, &run, quotes_stderr));
    let run = sidelight_proto::v1::Run { agent_silent: wait == Wait::AgentAway, ..run.to_api(quotes_stderr) };
    let of_whole_run = || run.outcome.clone().filter(|_| run.ended_at.is_some());
    Ok(GetResultResponse {
        outcome: task.as_ref().and_then(|task| task.outcome.clone()).or_else(of_whole_run),
        task,
        run: Some(run),
        stdout: Some(stdout),
        stderr: Some(stderr),
        complete: false,
        missing,
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Wait {
    Ended,
    AgentAway,
    TimedOut,
}

/// Keeps the attempt current until it is over, with its run unless it shares that.
async fn await_end(
    service: &Arc<OutputQueries>,
    wanted: &RunRequest,
    attempt: &mut Attempt,
    deadline: Instant,
) -> Result<Wait, CallError> {
    let key = attempt.run.key();
    let (watcher, mut agent) = (service.output.feed.watch_run(key), AgentWatch::new(service, key).await?);
    let mut is_stale = true;
    loop {
        if is_stale | watcher.take().run_changed {
            let run = service.store.runs_by_key(vec![key]).await?.pop().ok_or_else(super::run_deleted)?;
            *attempt = Attempt::load(run, &wanted.selection, &service.store).await?;
        }
        let task = attempt.task.as_ref();
        let task_has_ended = task.is_none_or(|task| task.ended_at_ms != 0);
        let is_over = match attempt.run.ended_at_ms() {
            // The word of how the task ended can come after its run's end.
            Some(ended_ms) => task_has_ended || agent.age(ended_ms) > STATE_WAIT,
            None => task_has_ended && attempt.ends_with_task,
        };
        let is_lost = wanted.state == TaskPhase::Lost
            || task.is_some_and(|task| TaskPhase::parse(&task.state).is_ok_and(|it| it == TaskPhase::Lost));
        let is_unreachable = task.is_some_and(|task| task.state == UNREACHABLE);
        if (is_lost && !agent.is_connected()) || (is_unreachable && wanted.state == TaskPhase::Lost) {
            return Ok(Wait::AgentAway);
        } else if is_over {
            return Ok(Wait::Ended);
        } else if Instant::now() >= deadline {
            return Ok(if agent.is_connected() { Wait::TimedOut } else { Wait::AgentAway });
        }
        match agent.check().await {
            Err(silent) if silent.kind() == ErrorKind::Unavailable => return Ok(Wait::AgentAway),
            checked => checked?,
        }
        let pause = POLL.min(deadline.saturating_duration_since(Instant::now()));
        is_stale = timeout(pause, watcher.notified()).await.is_err() && Instant::now() >= deadline;
    }
}

/// Adds what only the scheduler was told. What the agent has said of an ending stands.
fn add_status(task: &mut TaskRecord, status: &TaskRecord) {
    let TaskRecord { state, reason, message, exit_code, ended_at_ms, .. } = status.clone();
    if task.ended_at_ms == 0 {
        *task = TaskRecord { state, reason, message, exit_code, ended_at_ms, ..task.clone() };
    } else if task.state == state {
        task.exit_code = task.exit_code.or(exit_code);
        for (known, told) in [(&mut task.reason, reason), (&mut task.message, message)] {
            if known.is_empty() {
                *known = told;
            }
        }
    }
}

/// The answer for a task of which no container is known: from the master's record, or from the status alone.
async fn without_run(
    service: &OutputQueries,
    wanted: &RunRequest,
    reason: EndReason,
    status: Option<TaskRecord>,
) -> Result<GetResultResponse, CallError> {
    let search = RunSearch { selection: wanted.selection.clone(), ..RunSearch::default() };
    let newest = service.store.find_runs(search, None, 1).await?.pop().map(|(_, run)| run);
    let is_meant = |run: &Run| {
        let is_same = |task: &TaskRecord| {
            let is_at_that_time = |at_ms: i64| (task.ended_at_ms - at_ms).abs() <= 1;
            status.as_ref().is_none_or(|status| status.state == task.state)
                && !matches!(wanted.when, When::At(at_ms) if !is_at_that_time(at_ms))
        };
        run.record.kind() == RunKind::NoContainer && run.record.tasks.iter().all(is_same)
    };
    let run = newest.filter(is_meant);
    let Selector { task: task_ids, .. } = &wanted.selection.selector;
    let from_status = status
        .filter(|_| {
            task_ids.len() == 1 && (reason == EndReason::NeverLaunched || wanted.state == TaskPhase::Lost)
        })
        .map(|status| TaskRecord { task_id: task_ids[0].clone(), ..status });
    let task =
        run.as_ref().and_then(|run| run.record.tasks.first().cloned()).or(from_status).ok_or_else(no_run)?;

    let task = task_to_api(&task, run.as_ref().unwrap_or(&Run::default()), false);
    let may_have_run = task.outcome.as_ref().is_some_and(|outcome| outcome.cause() == Cause::AgentLost);
    let unseen = "No sidecar has reported this task, so its figures and its output are unknown.";
    let empty = Some(OutputTail { complete: !may_have_run, ..OutputTail::default() });
    Ok(GetResultResponse {
        outcome: task.outcome.clone(),
        task: Some(task),
        run: run.map(|run| run.to_api(false)),
        stdout: empty.clone(),
        stderr: empty,
        complete: false,
        missing: Vec::from_iter(may_have_run.then(|| unseen.to_owned())),
    })
}

/// Keeps the last `bytes` positions of a read in `tail`, which holds what came before a failure too.
async fn collect(mut reading: OpenRead, bytes: u32, tail: &mut OutputTail) -> Result<(), CallError> {
    (tail.offset, tail.size) = (reading.start.offset, reading.start.offset);
    while let Some(event) = reading.events.try_next().await? {
        match event {
            Event::Data(piece) => {
                tail.size = piece.offset + piece.data.len() as u64;
                tail.data = [&tail.data[..], &piece.data].concat().into();
            }
            Event::Gap(gap) => {
                tail.size = gap.offset + gap.length.unwrap_or(1);
                tail.gaps.push(gap);
            }
            Event::End(end) => tail.complete = end.reason() != EndReason::MoreMayFollow,
            Event::Start(_) => {}
        }
        keep_last(tail, bytes);
    }
    Ok(())
}

fn keep_last(tail: &mut OutputTail, positions: u32) {
    let offset = tail.offset.max(tail.size.saturating_sub(positions.into()));
    let end_of = |gap: &sidelight_proto::v1::Gap| gap.offset + gap.length.unwrap_or(1);
    tail.gaps.retain(|gap| end_of(gap) > offset);
    let lacking: u64 = tail.gaps.iter().map(|gap| end_of(gap) - gap.offset.max(offset)).sum();
    let kept = (tail.size - offset).saturating_sub(lacking) as usize;
    (tail.offset, tail.data) = (offset, tail.data.slice(tail.data.len().saturating_sub(kept)..));
}

fn finish(mut tail: OutputTail, bytes: u32) -> OutputTail {
    keep_last(&mut tail, bytes);
    let text = String::from_utf8_lossy(&tail.data).into_owned();
    OutputTail { text, complete: tail.complete && tail.gaps.is_empty(), ..tail }
}
