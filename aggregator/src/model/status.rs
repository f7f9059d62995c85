//! A task as its scheduler's status describes it.

use sidelight_mesos::task::{HEALTH_CHECK_REASON, Status, is_terminal};
use sidelight_proto::ingest::v1::TaskRecord;
use sidelight_proto::text::{MAX_TEXT_BYTES, shorten};
use sidelight_proto::time::{now_ms, to_ms};
use sidelight_proto::v1::GetResultRequest;

use super::outcome::UNREACHABLE;

/// What a request says of its task's end, if it says that the task has ended or is unreachable. It has no id.
pub(crate) fn reported_task(request: &GetResultRequest) -> Option<TaskRecord> {
    let text = |text: &str| shorten(text, MAX_TEXT_BYTES).into_owned();
    let is_unhealthy = request.healthy == Some(false) && request.state == "TASK_KILLED";
    let reason =
        if is_unhealthy && request.reason.is_empty() { HEALTH_CHECK_REASON } else { &request.reason };
    let (status, has_ended) =
        (Status { message: text(&request.message), ..Status::default() }, is_terminal(&request.state));
    (has_ended || request.state == UNREACHABLE).then(|| TaskRecord {
        state: request.state.clone(),
        // The older API, which Java schedulers use, still says slave.
        reason: text(reason).replace("_SLAVE_", "_AGENT_"),
        exit_code: status.exit_code(),
        message: status.message,
        ended_at_ms: if has_ended { request.at.map_or_else(now_ms, to_ms) } else { 0 },
        ..TaskRecord::default()
    })
}
