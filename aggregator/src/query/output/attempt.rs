//! A run, with the task in it that a reader asked for.

use sidelight_proto::ingest::v1::{RunKind, TaskRecord};
use sidelight_proto::time::from_ms;
use sidelight_proto::v1::{End, EndReason, Source};

use crate::model::{Result, Run, STANDARD_FILES, Selection, task_to_api};
use crate::store::Store;

#[derive(Clone)]
pub(super) struct Attempt {
    pub(crate) run: Run,
    /// The one task that was selected, or else the run's only one. It may be no more than an id.
    pub(crate) task: Option<TaskRecord>,
    /// The file is a custom executor's and the reader asked for one task, whose end it ends with.
    pub(super) ends_with_task: bool,
}

impl Attempt {
    pub(crate) fn new(run: Run, selection: &Selection) -> Self {
        let task = only_task(&run, selection).cloned();
        Self { ends_with_task: run.hosts_many_tasks() && selection.needs_task() && task.is_some(), run, task }
    }

    /// As [`Attempt::new`], but also finds a task that ended too long ago to be loaded with its run.
    pub(crate) async fn load(run: Run, selection: &Selection, store: &Store) -> Result<Self> {
        let mut attempt = Self::new(run, selection);
        if let (None, [task_id]) = (&attempt.task, &selection.selector.task[..]) {
            let stored = store.task_of_run(attempt.run.key(), task_id.clone()).await?;
            attempt.task =
                stored.or_else(|| Some(TaskRecord { task_id: task_id.clone(), ..Default::default() }));
            attempt.ends_with_task = attempt.run.hosts_many_tasks();
        }
        Ok(attempt)
    }

    /// Whether the run can be the task's although the agent has not said so yet.
    pub(super) fn may_host(run: &Run, task_id: &str) -> bool {
        match run.record.kind() {
            RunKind::Custom => true,
            RunKind::TaskGroup | RunKind::NoContainer => false,
            RunKind::Nested => run.record.tasks.is_empty(),
            RunKind::Command | RunKind::Unspecified => run.record.executor_id == task_id,
        }
    }

    pub(super) fn started_ms(&self) -> i64 {
        let of_task = self.task.as_ref().filter(|_| self.ends_with_task).map(|task| task.started_at_ms);
        of_task.unwrap_or(0).max(self.run.record.started_at_ms)
    }

    pub(super) fn task_ended_ms(&self) -> Option<i64> {
        self.task.as_ref().map(|task| task.ended_at_ms).filter(|ms| *ms != 0)
    }

    /// The last moment that a status can be about.
    pub(super) fn ended_ms(&self) -> Option<i64> {
        match self.task_ended_ms() {
            Some(ms) if self.ends_with_task => Some(ms),
            of_task => self.run.ended_at_ms().map(|ms| ms.max(of_task.unwrap_or(0))),
        }
    }

    pub(crate) fn task_id(&self) -> &str {
        self.task.as_ref().map_or("", |task| &task.task_id)
    }

    pub(super) fn source(&self, file: &str) -> Source {
        source(&self.run, self.task.as_ref(), file)
    }

    pub(crate) fn end(&self, file: &str, offset: u64, reason: EndReason, met_gap: bool) -> End {
        End {
            offset,
            complete: !met_gap && reason != EndReason::MoreMayFollow,
            reason: reason.into(),
            task: self.task.as_ref().map(|task| task_to_api(task, &self.run, STANDARD_FILES.contains(&file))),
            executor_exit_code: self.run.record.end.and_then(|end| end.exit_code),
        }
    }

    /// Words that tell it from others, and that a selector can be made of.
    pub(super) fn describe(&self) -> String {
        let record = &self.run.record;
        let what = match self.task_id() {
            "" => format!("executor {:?}", record.executor_id),
            task_id => format!("task {task_id:?}"),
        };
        format!(
            "{what} of framework {:?} (run {:?} on {:?}, started {})",
            record.framework_id,
            record.container_id,
            self.run.hostname,
            from_ms(self.started_ms())
        )
    }
}

pub(super) fn only_task<'a>(run: &'a Run, selection: &Selection) -> Option<&'a TaskRecord> {
    let mut selected = run.record.tasks.iter().filter(|task| selection.matches_task(task));
    selected.next().filter(|_| selected.next().is_none())
}

pub(super) fn source(run: &Run, task: Option<&TaskRecord>, file: &str) -> Source {
    let record = &run.record;
    Source {
        container_id: record.container_id.clone(),
        framework_id: record.framework_id.clone(),
        framework_name: record.framework_name.clone(),
        executor_id: record.executor_id.clone(),
        task_id: task.map(|task| task.task_id.clone()).unwrap_or_default(),
        agent_id: record.agent_id.clone(),
        file: file.into(),
        shared: run.hosts_many_tasks(),
    }
}
