//! Parts of answers that several commands format alike.

use sidelight_proto::v1::{Cause, Coverage, CpuAccuracy, End, Outage, Task};

use crate::terminal::{DIM, WARNING, paint, units};

/// Samples older than this are called out.
const STALE_SECONDS: f64 = 30.0;
/// A period with data for less than this much of it is called out.
const COMPLETE_PERCENT: f64 = 99.0;
/// A UUID's first group, which is enough to select a run by.
const SHORT_ID_LENGTH: usize = 8;

/// How much of the cluster an answer rests on, and whether that is all of it.
pub(crate) fn coverage(coverage: Option<Coverage>) -> (String, bool) {
    let (text, is_complete) = counts(coverage);
    match coverage.unwrap_or_default().outage() {
        Outage::Unspecified => (text, is_complete),
        Outage::DatabaseAway => (format!("the aggregator cannot reach PostgreSQL; {text}"), false),
        Outage::BlocksAway => (format!("{text}; S3 is out of reach, and with it older data"), is_complete),
    }
}

fn counts(coverage: Option<Coverage>) -> (String, bool) {
    let Some(coverage) = coverage.filter(|coverage| coverage.agents_expected > 0) else {
        return ("no agent is reporting".to_owned(), false);
    };
    let mut text = format!(
        "{}/{} agents reporting, {}/{} containers measured",
        coverage.agents_reporting,
        coverage.agents_expected,
        coverage.containers_measured,
        coverage.containers_running
    );
    if coverage.containers_starting > 0 {
        text += &format!(" and {} just starting", coverage.containers_starting);
    }
    let stale = coverage.oldest_sample_age_seconds.filter(|&age| age > STALE_SECONDS);
    if let Some(age) = stale {
        text += &format!(", oldest sample {} old", units::duration(age));
    }
    let is_short = coverage.percent_with_data.is_some_and(|share| share < COMPLETE_PERCENT);
    if let Some(seconds) = coverage.seconds_with_data.filter(|_| is_short) {
        text += &format!(", data for only {} of the period", units::duration(seconds));
    }
    let is_complete = coverage.agents_reporting >= coverage.agents_expected
        && coverage.containers_measured + coverage.containers_starting >= coverage.containers_running;
    (text, is_complete && stale.is_none() && !is_short)
}

pub(crate) fn coverage_line(of: Option<Coverage>) -> String {
    match coverage(of) {
        (text, true) => paint(DIM, format!("Coverage: {text}.")) + "\n",
        (text, false) => paint(WARNING, format!("Incomplete: {text}. `sidelight doctor` says why.")) + "\n",
    }
}

/// `TASK_FAILED` as `failed`.
pub(crate) fn enum_label(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).replace('_', " ").to_lowercase()
}

/// A cause as `--cause` takes it. Empty for none.
pub(crate) fn cause_word(cause: Cause) -> String {
    let name = if cause == Cause::Unspecified { "" } else { cause.as_str_name() };
    name.trim_start_matches("CAUSE_").to_lowercase()
}

/// Marked as a lower bound unless it is exact.
pub(crate) fn cpu_seconds(seconds: Option<f64>, accuracy: CpuAccuracy) -> String {
    let bound = if seconds.is_some() && accuracy != CpuAccuracy::Exact { "≥" } else { "" };
    format!("{bound}{}", units::cpu_seconds(seconds))
}

/// How a task stands, such as `failed, exit 3`. Empty when nothing is known.
pub(crate) fn task_state(task: &Task) -> String {
    let exit = task.exit_code.filter(|&code| code != 0).map(|code| format!("exit {code}"));
    // These reasons only repeat the state.
    let reason = Some(task.reason.as_str())
        .filter(|reason| {
            !["REASON_COMMAND_EXECUTOR_FAILED", "REASON_EXECUTOR_TERMINATED", "REASON_RECONCILIATION"]
                .contains(reason)
        })
        .map(|reason| match reason {
            "REASON_CONTAINER_LIMITATION_MEMORY" => "out of memory".to_owned(),
            "REASON_TASK_HEALTH_CHECK_STATUS_UPDATED" => "unhealthy".to_owned(),
            _ => enum_label(reason, "REASON_"),
        });
    let parts = [Some(enum_label(&task.state, "TASK_")), reason, exit];
    parts.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", ")
}

/// The state of the task whose output has ended, if it is known.
pub(crate) fn end_state(end: &End) -> Option<String> {
    end.task.as_ref().map(task_state).filter(|state| !state.is_empty())
}

/// The start of a container id if it is a UUID, otherwise all of it.
pub(crate) fn short_id(container_id: &str) -> &str {
    match container_id.split_once('-') {
        Some((start, _)) if start.len() == SHORT_ID_LENGTH && container_id.len() == 36 => start,
        _ => container_id,
    }
}
