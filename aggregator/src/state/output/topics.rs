//! The ids under which readers wait for runs. Ids of all kinds share one hash, since a needless
//! wake-up is harmless.

use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{Label, RunRecord, TaskRecord};
use sidelight_proto::v1::Selector;

/// The id that every run has. No selector can hold it.
const EVERYTHING: &str = "";

/// Every run that the selector picks has one of these. They come from its most telling field.
pub(super) fn of_selector(selector: &Selector) -> Vec<u64> {
    let Selector { run, task, executor, app, framework, agent, label, role } = selector;
    let of_label =
        |label: &String| label.split_once('=').map_or(run_key(label), |(key, value)| pair(key, value));
    match [run, task, executor, app, framework, agent, role].into_iter().find(|ids| !ids.is_empty()) {
        Some(ids) => ids.iter().map(|id| run_key(id)).collect(),
        None if !label.is_empty() => label.iter().map(of_label).collect(),
        None => vec![run_key(EVERYTHING)],
    }
}

pub(crate) fn of_run(record: &RunRecord) -> impl Iterator<Item = u64> {
    let RunRecord { container_id, parent_container_id: parent, executor_id, agent_id, role, .. } = record;
    let of_run =
        [container_id, parent, executor_id, &record.framework_id, &record.framework_name, agent_id, role];
    let ids = of_run.into_iter().map(String::as_str).filter(|id| !id.is_empty());
    ids.chain([EVERYTHING]).map(run_key).chain(record.tasks.iter().flat_map(of_task))
}

pub(crate) fn of_task(task: &TaskRecord) -> impl Iterator<Item = u64> {
    let ids = [&task.task_id, &task.app].into_iter().filter(|id| !id.is_empty()).map(|id| run_key(id));
    ids.chain(task.labels.iter().flat_map(|Label { key, value }| [run_key(key), pair(key, value)]))
}

fn pair(key: &str, value: &str) -> u64 {
    run_key(key).rotate_left(1) ^ run_key(value)
}
