//! What is known of one run, and how an update of it is merged in.

use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{RunKind, RunRecord, TaskRecord};
use sidelight_proto::v1::CpuAccuracy;

use super::lifetime_usage::LifetimeUsage;

/// A run carries its live tasks and this many ended ones. The store keeps them all.
pub(crate) const TASKS_PER_RUN: usize = 100;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Run {
    pub(crate) record: RunRecord,
    pub(crate) hostname: String,
    pub(crate) lifetime: LifetimeUsage,
}

impl Run {
    pub(crate) fn key(&self) -> u64 {
        run_key(&self.record.container_id)
    }

    pub(crate) fn parent_key(&self) -> Option<u64> {
        self.is_nested().then(|| run_key(&self.record.parent_container_id))
    }

    pub(crate) fn is_nested(&self) -> bool {
        !self.record.parent_container_id.is_empty()
    }

    pub(crate) fn ended_at_ms(&self) -> Option<i64> {
        self.record.end.map(|end| end.at_ms)
    }

    pub(crate) fn is_live(&self) -> bool {
        self.record.end.is_none()
    }

    /// Whether Mesos is still fetching its files or pulling its image, so that it has no container yet.
    pub(crate) fn is_launching(&self) -> bool {
        let is_early = |task: &TaskRecord| {
            // A task is without a state while it is queued, and then has its name, unlike one known by id alone.
            matches!(&task.state[..], "TASK_STAGING" | "TASK_STARTING")
                || (task.state.is_empty() && !task.name.is_empty())
        };
        !self.record.tasks.is_empty() && self.record.tasks.iter().all(is_early)
    }

    /// Whether its figures and files can be those of several tasks.
    pub(crate) fn hosts_many_tasks(&self) -> bool {
        self.record.kind() == RunKind::Custom || self.record.tasks.len() > 1
    }

    /// Whether the run is there for this task alone.
    pub(crate) fn ends_with(&self, task: &TaskRecord) -> bool {
        match self.record.kind() {
            RunKind::Command | RunKind::Nested | RunKind::NoContainer => true,
            RunKind::Unspecified => self.record.executor_id == task.task_id,
            RunKind::Custom | RunKind::TaskGroup => false,
        }
    }

    pub(crate) fn cpu_nanos(&self) -> Option<u64> {
        match self.record.end {
            Some(end) if end.cpu_exact && end.cpu_nanos.is_some() => end.cpu_nanos,
            end => self.lifetime.cpu_nanos.max(end.and_then(|end| end.cpu_nanos)),
        }
    }

    pub(crate) fn cpu_accuracy(&self) -> CpuAccuracy {
        match self.record.end {
            Some(end) if end.cpu_exact && end.cpu_nanos.is_some() => CpuAccuracy::Exact,
            _ if self.cpu_nanos().is_some() => CpuAccuracy::LowerBound,
            _ => CpuAccuracy::Unmeasured,
        }
    }

    /// Merges an update of this run. It returns false, and changes nothing, for one of another run
    /// that has the same key, as an executor can choose the ids of its nested containers.
    pub(crate) fn merge(&mut self, update: &RunRecord) -> bool {
        let is_merged = self.merge_without_tasks(update);
        if is_merged {
            self.merge_tasks(&update.tasks);
        }
        is_merged
    }

    pub(crate) fn merge_without_tasks(&mut self, update: &RunRecord) -> bool {
        let known = &mut self.record;
        let ids = [
            (&known.container_id, &update.container_id),
            (&known.agent_id, &update.agent_id),
            (&known.framework_id, &update.framework_id),
        ];
        let are_placed = !known.executor_id.is_empty() && !update.parent_container_id.is_empty();
        let has_moved = are_placed && known.parent_container_id != update.parent_container_id;
        if has_moved || ids.iter().any(|(known, new)| !known.is_empty() && !new.is_empty() && known != new) {
            return false;
        }
        for (known, new) in [
            (&mut known.container_id, &update.container_id),
            (&mut known.parent_container_id, &update.parent_container_id),
            (&mut known.agent_id, &update.agent_id),
            (&mut known.framework_id, &update.framework_id),
            (&mut known.framework_name, &update.framework_name),
            (&mut known.principal, &update.principal),
            (&mut known.role, &update.role),
            (&mut known.executor_id, &update.executor_id),
            (&mut known.executor_name, &update.executor_name),
        ] {
            replace_unless_empty(known, new);
        }
        replace_unless_empty(&mut known.kind, &update.kind);
        replace_unless_empty(&mut known.source, &update.source);
        replace_unless_empty(&mut known.allocation, &update.allocation);
        if update.started_at_ms != 0 {
            known.start_is_unknown =
                update.start_is_unknown && (known.start_is_unknown || known.started_at_ms == 0);
        }
        known.started_at_ms = earliest(known.started_at_ms, update.started_at_ms);
        known.peak_total_bytes = known.peak_total_bytes.max(update.peak_total_bytes);
        if update.peak_working_set_bytes.is_some() {
            known.peak_is_sampled =
                update.peak_is_sampled && (known.peak_is_sampled || known.peak_working_set_bytes.is_none());
        }
        known.peak_working_set_bytes = known.peak_working_set_bytes.max(update.peak_working_set_bytes);
        known.rejected_readings = known.rejected_readings.max(update.rejected_readings);
        known.oom_killed |= update.oom_killed;
        known.oom_unknown |= update.oom_unknown && known.end.is_none();
        if known.unmeasured_reason == 0 {
            known.unmeasured_reason = update.unmeasured_reason;
        }
        if let Some(new) = update.end {
            let end = known.end.get_or_insert(new);
            end.exit_code = end.exit_code.or(new.exit_code);
            if new.cpu_exact {
                (end.cpu_nanos, end.cpu_exact) = (new.cpu_nanos, true);
            } else if !end.cpu_exact {
                end.cpu_nanos = end.cpu_nanos.max(new.cpu_nanos);
            }
        }
        true
    }

    fn merge_tasks(&mut self, update: &[TaskRecord]) {
        let tasks = &mut self.record.tasks;
        for new in update {
            match tasks.iter_mut().find(|task| task.task_id == new.task_id) {
                Some(task) => merge_task(task, new),
                None => tasks.push(new.clone()),
            }
        }
        let mut surplus =
            tasks.iter().filter(|task| task.ended_at_ms != 0).count().saturating_sub(TASKS_PER_RUN);
        tasks.retain(|task| {
            let drop = surplus > 0 && task.ended_at_ms != 0;
            surplus -= usize::from(drop);
            !drop
        });
    }
}

/// Merges an update of a task. An ended task stays ended unless its id was used for a later start.
pub(crate) fn merge_task(known: &mut TaskRecord, update: &TaskRecord) {
    let had_ended = known.ended_at_ms != 0;
    if had_ended && update.started_at_ms > known.ended_at_ms {
        *known = update.clone();
        return;
    }
    // Once a task has been named, its app stays, whatever the rules have become since.
    if known.name.is_empty() || known.app.is_empty() {
        replace_unless_empty(&mut known.app, &update.app);
    }
    replace_unless_empty(&mut known.name, &update.name);
    replace_unless_empty(&mut known.labels, &update.labels);
    known.started_at_ms = earliest(known.started_at_ms, update.started_at_ms);
    if had_ended && update.ended_at_ms == 0 {
        return;
    }
    if !update.state.is_empty() && update.state != known.state {
        // The reason and message explained the state before.
        (known.reason, known.message) = Default::default();
    }
    replace_unless_empty(&mut known.state, &update.state);
    replace_unless_empty(&mut known.reason, &update.reason);
    replace_unless_empty(&mut known.message, &update.message);
    replace_unless_empty(&mut known.exit_code, &update.exit_code);
    replace_unless_empty(&mut known.stderr_line, &update.stderr_line);
    known.ended_at_ms = earliest(known.ended_at_ms, update.ended_at_ms);
}

/// The earlier of two times, where 0 is unknown.
fn earliest(a: i64, b: i64) -> i64 {
    if a == 0 || b == 0 { a.max(b) } else { a.min(b) }
}

fn replace_unless_empty<T: Clone + Default + PartialEq>(known: &mut T, new: &T) {
    if *new != T::default() {
        known.clone_from(new);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_cannot_be_claimed_as_nested_in_another() {
        let record = |parent: &str, role: &str| RunRecord {
            container_id: "c".into(),
            executor_id: "e".into(),
            parent_container_id: parent.into(),
            role: role.into(),
            ..RunRecord::default()
        };
        for parent in ["", "own"] {
            let mut run = Run::default();
            assert!(run.merge(&record(parent, "victim")) && run.merge(&record(parent, "victim")));
            assert!(!run.merge(&record("other", "forger")));
            assert_eq!((&run.record.parent_container_id[..], &run.record.role[..]), (parent, "victim"));
        }
    }
}
