//! Which runs and tasks a selector picks. `store::run_search` says the same in SQL.

use std::collections::HashSet;
use std::sync::Arc;

use sidelight_proto::ingest::v1::{RunRecord, TaskRecord};
use sidelight_proto::v1::Selector;

use super::caller::TokenScope;
use super::run::Run;

/// A selector that has been checked.
#[derive(Clone, Debug, Default)]
pub(crate) struct Selection {
    pub(crate) selector: Selector,
    /// The `framework` values that are no known framework's id. Only they match names, so a
    /// framework cannot join another's answers by naming itself after that one's id.
    pub(crate) framework_names: Vec<String>,
    /// What the caller's token limits it to. A shortcut that does not look at each run must heed it.
    pub(crate) token_scope: Option<Arc<TokenScope>>,
    /// The frameworks known to be wholly within that scope.
    pub(crate) visible_frameworks: Arc<HashSet<String>>,
}

impl Selection {
    /// Whether the caller may see all of a framework, going by its id alone.
    pub(crate) fn may_see_framework(&self, id: &str) -> bool {
        self.token_scope.is_none() || self.visible_frameworks.contains(id)
    }

    /// Whether the caller may see only part of some frameworks, which their sums cannot give.
    pub(crate) fn is_limited_by_role(&self) -> bool {
        self.token_scope.as_ref().is_some_and(|token_scope| !token_scope.roles.is_empty())
    }

    pub(crate) fn value_count(&self) -> usize {
        value_count(&self.selector)
    }

    /// Whether only a run's tasks can satisfy it.
    pub(crate) fn needs_task(&self) -> bool {
        let Selector { app, task, label, .. } = &self.selector;
        !(app.is_empty() && task.is_empty() && label.is_empty())
    }

    /// Whether the run, or a task of it, is selected.
    pub(crate) fn matches(&self, run: &Run) -> bool {
        self.matches_run_fields(run)
            && (!self.needs_task() || run.record.tasks.iter().any(|task| self.matches_task(task)))
    }

    /// The fields that are not about tasks. A container id also picks the runs nested in it.
    pub(crate) fn matches_run_fields(&self, run: &Run) -> bool {
        let (selector, record) = (&self.selector, &run.record);
        self.matches_owner(record)
            && self.matches_agent(&record.agent_id, &run.hostname)
            && allows(&selector.executor, &record.executor_id)
            && (allows(&selector.run, &record.container_id)
                || selector.run.contains(&record.parent_container_id))
    }

    /// The framework and the role, and whether the caller may see them.
    pub(crate) fn matches_owner(&self, record: &RunRecord) -> bool {
        self.matches_framework(&record.framework_id, &record.framework_name)
            && (self.may_see_framework(&record.framework_id)
                || self.token_scope.iter().any(|token_scope| token_scope.covers(record)))
            && allows(&self.selector.role, &record.role)
    }

    pub(crate) fn matches_framework(&self, id: &str, name: &str) -> bool {
        allows(&self.selector.framework, id) || self.framework_names.iter().any(|value| value == name)
    }

    pub(crate) fn matches_agent(&self, agent_id: &str, hostname: &str) -> bool {
        allows(&self.selector.agent, agent_id) || allows(&self.selector.agent, hostname)
    }

    pub(crate) fn matches_task(&self, task: &TaskRecord) -> bool {
        let has_label = |label: &String| match label.split_once('=') {
            Some((key, value)) => task.label(key) == Some(value),
            None => task.label(label).is_some(),
        };
        allows(&self.selector.task, &task.task_id)
            && allows(&self.selector.app, &task.app)
            && (self.selector.label.is_empty() || self.selector.label.iter().any(has_label))
    }
}

fn allows(values: &[String], found: &str) -> bool {
    values.is_empty() || values.iter().any(|value| value == found)
}

pub(crate) fn fields(selector: &Selector) -> [(&'static str, &Vec<String>); 8] {
    let Selector { framework, role, app, executor, task, run, agent, label } = selector;
    [
        ("framework", framework),
        ("role", role),
        ("app", app),
        ("executor", executor),
        ("task", task),
        ("run", run),
        ("agent", agent),
        ("label", label),
    ]
}

pub(crate) fn value_count(selector: &Selector) -> usize {
    fields(selector).iter().map(|(_, values)| values.len()).sum()
}
