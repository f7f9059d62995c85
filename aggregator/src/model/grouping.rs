//! Which group a run's figures go to, so that nested and shared containers are counted once.

use std::borrow::Cow;

use sidelight_proto::ingest::v1::{RunKind, TaskRecord};
use sidelight_proto::v1::Key;

use super::error::CallError;
use super::run::Run;
use super::selection::Selection;

const MAX_DIMENSIONS: usize = 16;
const CHOICES: &str = "framework, framework_name, role, app, executor, task, run, agent and label:KEY";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Dimension {
    Framework,
    FrameworkName,
    Role,
    App,
    Executor,
    Task,
    Run,
    Agent,
    Label(String),
}

/// A checked `group_by`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Grouping {
    pub(crate) dimensions: Vec<Dimension>,
}

/// The ids of one group, in the order of the dimensions.
pub(crate) type GroupId<'a> = Vec<Cow<'a, str>>;

/// One container's figures belong in one group.
#[derive(Debug)]
pub(crate) struct Placement<'a> {
    pub(crate) group: GroupId<'a>,
    /// The position in the family of the run whose figures count.
    pub(crate) measured_index: usize,
    /// That container also serves tasks outside the group.
    pub(crate) shared: bool,
    /// The run and task that the group is named after.
    pub(crate) run: &'a Run,
    pub(crate) task: Option<&'a TaskRecord>,
}

impl Grouping {
    pub(crate) fn parse(words: &[String]) -> Result<Self, CallError> {
        let mut dimensions = Vec::new();
        for word in words {
            let dimension = match word.as_str() {
                "framework" => Dimension::Framework,
                "framework_name" => Dimension::FrameworkName,
                "role" => Dimension::Role,
                "app" => Dimension::App,
                "executor" => Dimension::Executor,
                "task" => Dimension::Task,
                "run" => Dimension::Run,
                "agent" => Dimension::Agent,
                other => match other.strip_prefix("label:") {
                    Some(key) if !key.is_empty() => Dimension::Label(key.to_owned()),
                    _ => {
                        let message = format!("cannot group by {other:?}; the choices are {CHOICES}");
                        return Err(CallError::invalid_argument(message));
                    }
                },
            };
            if !dimensions.contains(&dimension) {
                dimensions.push(dimension);
            }
            if dimensions.len() > MAX_DIMENSIONS {
                return Err(CallError::invalid_argument(format!("group by at most {MAX_DIMENSIONS} things")));
            }
        }
        Ok(Self { dimensions })
    }

    pub(crate) fn needs_task(&self) -> bool {
        self.dimensions.iter().any(|by| matches!(by, Dimension::App | Dimension::Task | Dimension::Label(_)))
    }

    /// Places a family: a top-level run, then the runs nested in it. Tasks that had ended before
    /// `since_ms` are passed over.
    ///
    /// A parent's figures include its children's, so no group gets both. A nested task with no
    /// counters of its own is carried by its parent.
    pub(crate) fn place<'a>(
        &self,
        selection: &Selection,
        family: &[&'a Run],
        since_ms: i64,
    ) -> Vec<Placement<'a>> {
        let whole = |measured_index: usize| Placement {
            measured_index,
            ..self.place_alone(family[measured_index], None)
        };
        let by_task = self.needs_task() || selection.needs_task();
        if !by_task && selection.matches_run_fields(family[0]) {
            return vec![whole(0)];
        }

        // The usual run needs none of the bookkeeping below.
        if let [run] = *family
            && let [task] = &run.record.tasks[..]
            && !run.is_nested()
            && ran_since(run, task, since_ms)
        {
            let is_selected = selection.matches_run_fields(run) && selection.matches_task(task);
            return Vec::from_iter(is_selected.then(|| self.place_alone(run, Some(task))));
        }

        let carrier_of = |index: usize| if family[index].lifetime.cpu_nanos.is_some() { index } else { 0 };
        let mut placements: Vec<Placement> = Vec::new();
        let mut tasks = Vec::new();
        for (index, &run) in family.iter().enumerate() {
            let selected = selection.matches_run_fields(run);
            for task in run.record.tasks.iter().filter(|task| ran_since(run, task, since_ms)) {
                let group = (selected && selection.matches_task(task)).then(|| self.group(run, Some(task)));
                let measured_index = carrier_of(index);
                if let Some(group) = &group
                    && !placements
                        .iter()
                        .any(|placed| placed.measured_index == measured_index && placed.group == *group)
                {
                    placements.push(Placement {
                        group: group.clone(),
                        measured_index,
                        shared: false,
                        run,
                        task: Some(task),
                    });
                }
                tasks.push((measured_index, group));
            }
        }
        if !selection.needs_task() && placements.is_empty() {
            // An executor with no known task, or a nested container that runs none.
            let first = family.iter().position(|run| selection.matches_run_fields(run));
            return first.map(whole).into_iter().collect();
        }

        let with_parent: Vec<GroupId> = placements
            .iter()
            .filter(|placed| placed.measured_index == 0)
            .map(|placed| placed.group.clone())
            .collect();
        placements.retain(|placed| placed.measured_index == 0 || !with_parent.contains(&placed.group));
        let is_one_task = self.dimensions.contains(&Dimension::Task) || !selection.selector.task.is_empty();
        for placed in placements.iter_mut().filter(|placed| placed.measured_index == 0) {
            placed.shared = tasks.iter().any(|(_, group)| group.as_ref() != Some(&placed.group))
                || (is_one_task && (placed.run.is_nested() || placed.run.record.tasks.len() > 1));
        }
        placements
    }

    /// Places one run by one of its tasks, whatever it is nested in.
    pub(crate) fn place_alone<'a>(&self, run: &'a Run, task: Option<&'a TaskRecord>) -> Placement<'a> {
        Placement { group: self.group(run, task), measured_index: 0, shared: false, run, task }
    }

    fn group<'a>(&self, run: &'a Run, task: Option<&'a TaskRecord>) -> GroupId<'a> {
        let record = &run.record;
        let mut ids: Vec<&str> = Vec::with_capacity(self.dimensions.len());
        for dimension in &self.dimensions {
            match (dimension, task) {
                (Dimension::Framework, _) => ids.push(&record.framework_id),
                (Dimension::FrameworkName, _) => ids.push(&record.framework_name),
                (Dimension::Role, _) => ids.push(&record.role),
                (Dimension::Run, _) => ids.push(&record.container_id),
                (Dimension::Agent, _) => ids.push(&record.agent_id),
                (Dimension::Executor, _) => ids.extend([record.framework_id.as_str(), &record.executor_id]),
                (Dimension::Task, Some(task)) => ids.extend([&record.framework_id, &task.task_id, ""]),
                (Dimension::Task, None) => ids.extend([&record.framework_id, "", &record.executor_id]),
                (Dimension::App, _) => ids.push(task.map_or("", |task| &task.app)),
                (Dimension::Label(key), _) => {
                    ids.push(task.and_then(|task| task.label(key)).unwrap_or(""));
                }
            }
        }
        ids.into_iter().map(Cow::Borrowed).collect()
    }

    /// The key and the display name of a placement's group.
    pub(crate) fn describe(&self, placed: &Placement) -> (Key, String) {
        let (record, task) = (&placed.run.record, placed.task);
        let mut key = Key::default();
        let mut names = Vec::new();
        for dimension in &self.dimensions {
            if matches!(dimension, Dimension::Framework | Dimension::Executor | Dimension::Task) {
                key.framework_id.clone_from(&record.framework_id);
            }
            let set = |field: &mut String, id: &str| {
                id.clone_into(field);
                id.to_owned()
            };
            names.push(match (dimension, task) {
                (Dimension::Framework, _) => name_or_id(&record.framework_name, &record.framework_id),
                (Dimension::FrameworkName, _) => set(&mut key.framework_name, &record.framework_name),
                (Dimension::Role, _) => set(&mut key.role, &record.role),
                (Dimension::Run, _) => set(&mut key.container_id, &record.container_id),
                (Dimension::Agent, _) => {
                    name_or_id(&placed.run.hostname, &set(&mut key.agent_id, &record.agent_id))
                }
                (Dimension::Executor, _) | (Dimension::Task, None) => {
                    set(&mut key.executor_id, &record.executor_id)
                }
                (Dimension::Task, Some(task)) => set(&mut key.task_id, &task.task_id),
                (Dimension::App, _) => set(&mut key.app, task.map_or("", |task| &task.app)),
                (Dimension::Label(label), _) => set(
                    key.labels.entry(label.clone()).or_default(),
                    task.and_then(|task| task.label(label)).unwrap_or(""),
                ),
            });
        }
        (key, names.join(" / "))
    }
}

/// A group's ids, no longer borrowed from a run.
pub(crate) fn owned(group: &GroupId) -> GroupId<'static> {
    group.iter().map(|id| Cow::Owned(id.to_string())).collect()
}

fn name_or_id(name: &str, id: &str) -> String {
    if name.is_empty() { id } else { name }.to_owned()
}

/// A command task stands for its container until that is gone.
fn ran_since(run: &Run, task: &TaskRecord, since_ms: i64) -> bool {
    task.ended_at_ms == 0 || task.ended_at_ms >= since_ms || run.record.kind() == RunKind::Command
}
