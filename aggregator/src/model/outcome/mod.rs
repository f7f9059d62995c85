//! Why a task or a run ended, from what its records hold.

pub(crate) mod stderr;
#[cfg(test)]
mod tests;

use sidelight_proto::ingest::v1::{RunKind, TaskRecord};
use sidelight_proto::text::shorten;
use sidelight_proto::v1::{Cause, Outcome, UnmeasuredReason};

use super::display;
use super::error::CallError;
use super::run::Run;

pub(crate) const UNREACHABLE: &str = "TASK_UNREACHABLE";

/// An exit code above this is a signal's number plus this, by the habit of shells and of Docker.
const SIGNAL_BASE: i32 = 128;
const SIGKILL_CODE: i32 = SIGNAL_BASE + 9;
/// What `docker run` exits with when it could not start the container.
const DOCKER_RUN_FAILED: i32 = 125;
/// The most that a summary quotes of a message or a line.
const MAX_QUOTE_BYTES: usize = 400;

/// Linux's signals from 1 on.
const SIGNALS: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE",
    "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ",
    "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

/// A task's outcome, if it has ended or is unreachable. `run` is the one that it ran in.
pub(crate) fn of_task(task: &TaskRecord, run: &Run) -> Option<Outcome> {
    (task.ended_at_ms != 0 || task.state == UNREACHABLE)
        .then(|| by_reason(task, run).unwrap_or_else(|| by_state(task, run)))
}

/// A run's outcome, with the task that it comes from. `tasks` are the run's, oldest first.
pub(crate) fn of_run<'a>(run: &Run, tasks: &'a [TaskRecord]) -> Option<(Outcome, Option<&'a TaskRecord>)> {
    let of_tasks = || tasks.iter().rev().filter_map(|task| Some((of_task(task, run)?, task)));
    let decided = of_tasks().find(|(outcome, task)| outcome.failed || run.ends_with(task));
    decided.map(|(outcome, task)| (outcome, Some(task))).or_else(|| Some((of_executor(run, tasks)?, None)))
}

/// The outcome of an ended run, whatever became of its tasks.
pub(crate) fn of_executor(run: &Run, tasks: &[TaskRecord]) -> Option<Outcome> {
    // A task that its scheduler killed takes its executor down by signal, which is no failure.
    let was_killed = tasks.iter().any(|task| task.state == "TASK_KILLED");
    let are_over = tasks.iter().all(|task| task.ended_at_ms != 0);
    Some(match run.record.end?.exit_code {
        _ if run.record.oom_killed => out_of_memory("A process of it", "", run),
        Some(code) if code != 0 && !was_killed => executor_exit(code),
        Some(0) if are_over => ending(Cause::Succeeded, false, "Its executor exited with code 0"),
        _ if was_killed => {
            ending(Cause::Killed, false, "Its executor ended after a task was killed on request")
        }
        _ if are_over && tasks.last().is_some_and(|task| task.state == "TASK_FINISHED") => {
            ending(Cause::Succeeded, false, "Its executor ended after its last task had finished")
        }
        _ => ending(Cause::Unknown, false, "It has ended, and its agent did not say how"),
    })
}

/// Whether the end of the task's run can still change the cause.
pub(crate) fn awaits_run_end(task: &TaskRecord, run: &Run) -> bool {
    let is_ambiguous =
        task.state == "TASK_FAILED" && matches!(task.exit_code, Some(SIGKILL_CODE | DOCKER_RUN_FAILED));
    run.is_live() && (is_ambiguous && run.ends_with(task) || is_executor_s_fault(task))
}

/// Whether every outcome with this cause is a failure.
pub(crate) fn is_always_failure(cause: Cause) -> bool {
    !matches!(cause, Cause::Unspecified | Cause::Succeeded | Cause::Killed | Cause::Unknown)
}

/// Such as `out_of_memory`.
pub(crate) fn cause_name(cause: Cause) -> String {
    cause.as_str_name().trim_start_matches("CAUSE_").to_ascii_lowercase()
}

/// Checks the causes of a request.
pub(crate) fn parse_causes(numbers: &[i32]) -> Result<Vec<Cause>, CallError> {
    let parse = |number: &i32| {
        Cause::try_from(*number).ok().filter(|cause| *cause != Cause::Unspecified).ok_or_else(|| {
            let all: Vec<_> =
                (1..).map_while(|number| Cause::try_from(number).ok()).map(cause_name).collect();
            CallError::invalid_argument(format!(
                "{number} is not a cause; the choices are {}",
                all.join(", ")
            ))
        })
    };
    let mut causes = numbers.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
    causes.sort();
    causes.dedup();
    Ok(causes)
}

fn by_reason(task: &TaskRecord, run: &Run) -> Option<Outcome> {
    let failure = |cause, what: &str| ending(cause, true, &with_message(what, task));
    Some(match task.reason.strip_prefix("REASON_")? {
        "CONTAINER_LIMITATION_MEMORY" => out_of_memory("It", &task.message, run),
        "CONTAINER_LIMITATION_DISK" => failure(Cause::DiskLimit, "It was killed at its disk limit"),
        "TASK_HEALTH_CHECK_STATUS_UPDATED" if task.state == "TASK_KILLED" => {
            ending(Cause::HealthCheck, true, "It was killed after failed health checks")
        }
        "CONTAINER_LAUNCH_FAILED" if task.message.contains("Failed to fetch") => {
            ending(Cause::FetchFailed, true, "One of its URIs could not be fetched")
        }
        "CONTAINER_LAUNCH_FAILED" => failure(Cause::LaunchFailed, "Its container could not be started"),
        "CONTAINER_UPDATE_FAILED" => {
            failure(Cause::Unknown, "Its container could not be given its resources")
        }
        "EXECUTOR_REGISTRATION_TIMEOUT" => failure(Cause::LaunchFailed, "Its executor did not start in time"),
        "MAX_COMPLETION_TIME_REACHED" => ending(Cause::Killed, true, "It was killed at its time limit"),
        "CONTAINER_PREEMPTED" => failure(Cause::Killed, "It was preempted"),
        "CONTAINER_LIMITATION" => failure(Cause::Killed, "It was killed at a limit of its container"),
        "AGENT_DRAINING" if task.state == "TASK_KILLED" => {
            ending(Cause::Killed, false, "It was killed because its agent is being drained")
        }
        "FRAMEWORK_REMOVED" => {
            ending(Cause::Killed, false, "It was killed because its framework was removed")
        }
        "INVALID_OFFERS" | "GC_ERROR" => failure(Cause::Rejected, "Mesos refused to launch it"),
        "EXECUTOR_REREGISTRATION_TIMEOUT" => {
            failure(Cause::AgentLost, "Its agent restarted, and its executor did not return")
        }
        _ if is_executor_s_fault(task) => match run.record.end.and_then(|end| end.exit_code) {
            _ if run.record.oom_killed => out_of_memory("Its executor", "", run),
            Some(code) if code != 0 => executor_exit(code),
            _ => failure(Cause::Unknown, "Its executor ended before it did"),
        },
        _ => return None,
    })
}

/// Whether the task failed because its executor ended.
pub(crate) fn is_executor_s_fault(task: &TaskRecord) -> bool {
    matches!(&*task.reason, "REASON_EXECUTOR_TERMINATED" | "REASON_COMMAND_EXECUTOR_FAILED")
        && task.exit_code.is_none()
        && !matches!(&*task.state, "TASK_FINISHED" | "TASK_KILLED")
}

fn by_state(task: &TaskRecord, run: &Run) -> Outcome {
    let failure = |cause, what: &str| ending(cause, true, &with_message(what, task));
    let agent =
        if run.hostname.is_empty() { "its agent".into() } else { format!("its agent {}", run.hostname) };
    match &*task.state {
        "TASK_FINISHED" if run.record.oom_killed => {
            ending(Cause::Succeeded, false, "It finished, although a process was killed at the memory limit")
        }
        "TASK_FINISHED" => ending(Cause::Succeeded, false, "It finished successfully"),
        "TASK_KILLED" if task.reason == "REASON_TASK_KILLED_DURING_LAUNCH" => {
            ending(Cause::Killed, false, "It was killed on request before it had started")
        }
        "TASK_KILLED" => ending(Cause::Killed, false, "It was killed on request"),
        "TASK_ERROR" => failure(Cause::Rejected, "Mesos refused to launch it"),
        "TASK_DROPPED" => failure(Cause::Rejected, "Mesos dropped it before it had started"),
        UNREACHABLE => ending(
            Cause::AgentLost,
            true,
            &format!("The master lost contact with {agent}, so it may still run"),
        ),
        "TASK_LOST" | "TASK_GONE" | "TASK_GONE_BY_OPERATOR" => {
            failure(Cause::AgentLost, &format!("It was lost with {agent}"))
        }
        _ => by_exit(task, run).unwrap_or_else(|| match &*task.message {
            "" => ending(Cause::Unknown, true, "It failed, and Mesos did not say why"),
            _ => failure(Cause::Unknown, "It failed"),
        }),
    }
}

fn by_exit(task: &TaskRecord, run: &Run) -> Option<Outcome> {
    let record = &run.record;
    // In a shared executor, the process that the kernel killed can have been another task's.
    if record.oom_killed && (record.kind() != RunKind::Custom || task.exit_code == Some(SIGKILL_CODE)) {
        return Some(out_of_memory("It", "", run));
    }
    if task.message.starts_with("Failed to run docker container") {
        return Some(ending(Cause::LaunchFailed, true, &with_message("Docker could not start it", task)));
    }
    let code = task.exit_code?;
    let hint = |signal| format!(", which is how a shell or Docker reports {signal}");
    Some(match signal_name(code) {
        Some(signal) if task.message.contains("terminated with signal") => by_signal("It", code, &signal),
        _ if code == SIGKILL_CODE && record.oom_unknown => ending(
            Cause::Unknown,
            true,
            "It exited with code 137, and nothing tells whether that was a kill at its memory limit",
        ),
        _ if code == DOCKER_RUN_FAILED && record.unmeasured_reason() == UnmeasuredReason::NeverStarted => {
            ending(Cause::LaunchFailed, true, "Docker could not start it")
        }
        signal => {
            let summary = format!("It exited with code {code}{}", signal.map(hint).unwrap_or_default());
            ending(Cause::ExitCode, true, &summary)
        }
    })
}

fn executor_exit(code: i32) -> Outcome {
    match signal_name(code) {
        Some(signal) => by_signal("Its executor", code, &signal),
        None => ending(Cause::ExitCode, true, &format!("Its executor exited with code {code}")),
    }
}

fn by_signal(who: &str, code: i32, signal: &str) -> Outcome {
    let outcome = ending(Cause::Signal, true, &format!("{who} was ended by {signal}"));
    Outcome { signal: Some(code - SIGNAL_BASE), ..outcome }
}

fn signal_name(code: i32) -> Option<String> {
    let number = code.checked_sub(SIGNAL_BASE)?;
    let name = SIGNALS.get(usize::try_from(number).ok()?.checked_sub(1)?)?;
    Some(format!("signal {number} (SIG{name})"))
}

/// The figures in Mesos's message come first, as it reads them at the kill.
fn out_of_memory(who: &str, message: &str, run: &Run) -> Outcome {
    let said = |before: &str| Some(message.split_once(before)?.1.split_whitespace().next()?.to_owned());
    let allocation = run.record.allocation.unwrap_or_default();
    let limit = allocation.memory_limit_bytes.or(allocation.memory_bytes).map(display::bytes);
    let peak = run.record.peak_total_bytes.max(run.lifetime.peak_rss_bytes);
    let peak = peak.map(|bytes| display::bytes(bytes as f64));
    let [limit, peak] =
        [(said("Requested: ").or(limit), " of"), (said("Maximum Used: ").or(peak), ", with a peak of")]
            .map(|(size, words)| size.map(|size| format!("{words} {}", quotable(&size))).unwrap_or_default());
    ending(Cause::OutOfMemory, true, &format!("{who} was killed at its memory limit{limit}{peak}"))
}

fn with_message(what: &str, task: &TaskRecord) -> String {
    match quotable(&task.message) {
        message if message.is_empty() => what.to_owned(),
        message => format!("{what}: {message}"),
    }
}

/// Text from outside as a short part of one line.
fn quotable(text: &str) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
    shorten(&words.collect::<Vec<_>>().join(" "), MAX_QUOTE_BYTES).into_owned()
}

fn ending(cause: Cause, failed: bool, summary: &str) -> Outcome {
    let summary = format!("{}.", summary.trim_end_matches('.'));
    Outcome { cause: cause.into(), failed, signal: None, summary }
}
