//! `sidelight runs --csv`.

use sidelight_proto::v1::{Run, RunGroup};

use super::groups::Column;
use crate::commands::describe;
use crate::terminal::csv::{self, optional, text};

pub(super) fn of_runs(runs: &[Run]) -> crate::error::Result {
    let header = fields(&Run::default()).map(|(name, _)| name.to_owned());
    csv::print([header].into_iter().chain(runs.iter().map(|run| fields(run).map(|(_, value)| value))))
}

pub(super) fn of_groups(groups: &[RunGroup], columns: &[Column]) -> crate::error::Result {
    let names = columns.iter().filter_map(Column::api_name).map(|name| text(&name));
    let header: Vec<_> =
        names.chain(["name", "runs", "failed_runs", "last_ended_at"].map(String::from)).collect();
    let row = |group: &RunGroup| {
        let counts = [
            text(&group.name),
            group.runs.to_string(),
            group.failed_runs.to_string(),
            optional(group.last_ended_at),
        ];
        columns.iter().map(|column| text(&column.id(group))).chain(counts).collect()
    };
    csv::print([header].into_iter().chain(groups.iter().map(row)))
}

/// Each column's name and value. A run with many tasks shows the newest that failed, or else the newest.
fn fields(run: &Run) -> [(&'static str, String); 21] {
    let has_failed = |task: &&sidelight_proto::v1::Task| task.outcome.as_ref().is_some_and(|it| it.failed);
    let task = run.tasks.iter().rfind(has_failed).or(run.tasks.last()).cloned().unwrap_or_default();
    let outcome = run.outcome.clone().unwrap_or_default();
    [
        ("run", text(&run.container_id)),
        ("framework", text(&run.framework_name)),
        ("framework_id", text(&run.framework_id)),
        ("role", text(&run.role)),
        ("app", text(&task.app)),
        ("executor", text(&run.executor_id)),
        ("task", text(&task.task_id)),
        ("hostname", text(&run.hostname)),
        ("started_at", optional(run.started_at)),
        ("ended_at", optional(run.ended_at)),
        ("state", text(&task.state)),
        ("cause", describe::cause_word(outcome.cause())),
        ("failed", optional(run.outcome.as_ref().map(|outcome| outcome.failed))),
        ("exit_code", optional(task.exit_code)),
        ("signal", optional(outcome.signal)),
        ("cpu_seconds", optional(run.cpu_seconds)),
        ("cpu_accuracy", run.cpu_accuracy().as_str_name().to_lowercase()),
        ("allocated_cpus", optional(run.allocated_cpus)),
        ("peak_rss_bytes", optional(run.peak_rss_bytes)),
        ("allocated_memory_bytes", optional(run.allocated_memory_bytes)),
        ("summary", text(&outcome.summary)),
    ]
}
