//! Limits on what a sidecar sends. What is merely too long is cut and marked, so that it cannot block the rest.

use sidelight_proto::ingest::v1::{Allocation, Identity, RunRecord, UsageBatch};
use sidelight_proto::text::{MAX_LABELS, MAX_TEXT_BYTES, shorten};
use sidelight_proto::v1::Finding;

use super::error::CallError;
use super::time::MAX_TIME_MS;

/// Mesos's own ids stop at 255 bytes.
pub(super) const MAX_ID_BYTES: usize = 1024;
/// With [`MAX_ID_BYTES`] each for an app and a framework's id, it fits an entry of an index.
const MAX_ROLE_BYTES: usize = 512;
const MAX_FINDINGS: usize = 100;

pub(crate) fn check_identity(identity: Option<Identity>) -> Result<Identity, CallError> {
    let is_id = |id: &str| (1..=MAX_ID_BYTES).contains(&id.len());
    identity
        .filter(|identity| is_id(&identity.agent_id) && is_id(&identity.state_id))
        .filter(|identity| identity.hostname.len() <= MAX_ID_BYTES)
        .ok_or_else(|| CallError::invalid_argument("a hello must name its agent and its state directory"))
}

/// Brings a record within the limits, and says whether it can be stored at all.
pub(crate) fn check_record(record: &mut RunRecord) -> bool {
    for text in [&mut record.framework_name, &mut record.principal, &mut record.executor_name] {
        truncate_text(text);
    }
    cut(&mut record.role, MAX_ROLE_BYTES);
    record.started_at_ms = record.started_at_ms.clamp(0, MAX_TIME_MS);
    if let Some(end) = &mut record.end {
        end.at_ms = end.at_ms.clamp(1, MAX_TIME_MS).max(record.started_at_ms);
        end.cpu_exact &= end.cpu_nanos.is_some();
    }
    record.allocation.iter_mut().for_each(drop_impossible);
    record.tasks.retain(|task| (1..=MAX_ID_BYTES).contains(&task.task_id.len()));
    for task in &mut record.tasks {
        task.labels.retain(|label| label.key.len() <= MAX_ID_BYTES);
        task.labels.sort_by(|a, b| a.key.cmp(&b.key));
        task.labels.dedup_by(|a, b| a.key == b.key);
        task.labels.truncate(MAX_LABELS);
        let texts = [&mut task.name, &mut task.state, &mut task.reason, &mut task.message];
        texts.into_iter().chain(task.labels.iter_mut().map(|label| &mut label.value)).for_each(truncate_text);
        cut(&mut task.app, MAX_ID_BYTES);
        task.stderr_line.clear();
        task.started_at_ms = task.started_at_ms.clamp(0, MAX_TIME_MS);
        task.ended_at_ms = task.ended_at_ms.clamp(0, MAX_TIME_MS);
    }
    let ids = [
        &record.container_id,
        &record.parent_container_id,
        &record.agent_id,
        &record.framework_id,
        &record.executor_id,
    ];
    !record.container_id.is_empty()
        && record.container_id != record.parent_container_id
        && ids.iter().all(|id| id.len() <= MAX_ID_BYTES)
}

pub(crate) fn check_batch(batch: &mut UsageBatch) {
    batch.time_ms = batch.time_ms.clamp(0, MAX_TIME_MS);
    batch.runs.retain_mut(check_record);
    if let Some(status) = &mut batch.status {
        trim_findings(&mut status.findings);
        status.capacity.iter_mut().for_each(drop_impossible);
    }
}

pub(crate) fn trim_findings(findings: &mut Vec<Finding>) {
    findings.truncate(MAX_FINDINGS);
    for finding in findings {
        [&mut finding.problem, &mut finding.remedy, &mut finding.code].into_iter().for_each(truncate_text);
    }
}

fn drop_impossible(allocation: &mut Allocation) {
    let Allocation {
        cpus,
        memory_bytes,
        disk_bytes,
        gpus,
        cpu_limit,
        memory_limit_bytes,
        disk_limit_bytes,
        ..
    } = allocation;
    for amount in [cpus, memory_bytes, disk_bytes, gpus, cpu_limit, memory_limit_bytes, disk_limit_bytes] {
        *amount = amount.filter(|amount| amount.is_finite() && *amount >= 0.0);
    }
}

fn truncate_text(text: &mut String) {
    cut(text, MAX_TEXT_BYTES);
}

fn cut(text: &mut String, bytes: usize) {
    if text.len() > bytes {
        *text = shorten(text, bytes).into_owned();
    }
}

#[cfg(test)]
mod tests {
    use sidelight_proto::ingest::v1::{Label, TaskRecord};

    use super::*;

    #[test]
    fn all_labels_that_a_sidecar_keeps_are_stored_and_a_cut_text_is_marked() {
        let labels = (0..MAX_LABELS).map(|key| Label::new(key.to_string(), String::new())).collect();
        let task = TaskRecord { task_id: "t".into(), app: "a".repeat(2000), labels, ..TaskRecord::default() };
        let mut record = RunRecord { container_id: "c".into(), tasks: vec![task], ..RunRecord::default() };
        assert!(check_record(&mut record));
        assert_eq!(record.tasks[0].labels.len(), MAX_LABELS);
        assert!(record.tasks[0].app.ends_with('…'));
    }
}
