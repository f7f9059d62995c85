//! A scheduler in this process.

use std::sync::Arc;

use crate::agent::Agent;
use crate::host::executor;
use crate::model::{ExecutorInfo, Identity};
use crate::state::Context;
use crate::task::{Executor, Status, Task};

/// A registered framework. It needs no offers. A launch that Mesos would refuse gives `TASK_ERROR`.
pub struct Framework {
    pub(crate) context: Arc<Context>,
    pub(crate) identity: Arc<Identity>,
}

impl Framework {
    pub fn id(&self) -> &str {
        &self.identity.id
    }

    /// Runs a task under a command executor of its own.
    pub fn launch(&self, agent: &Agent, task: Task) {
        self.submit(agent, ExecutorInfo::command(&task), vec![task]);
    }

    /// Gives a task to a custom executor, which is started unless it is running.
    pub fn launch_in(&self, agent: &Agent, executor: &Executor, task: Task) {
        self.submit(agent, ExecutorInfo::custom(executor), vec![task]);
    }

    /// Runs each task in a nested container, under a default executor of 0.1 cpus and 64 MB.
    pub fn launch_group(&self, agent: &Agent, executor_id: &str, tasks: Vec<Task>) {
        self.submit(agent, ExecutorInfo::default_executor(executor_id), tasks);
    }

    fn submit(&self, agent: &Agent, executor: ExecutorInfo, tasks: Vec<Task>) {
        executor::launch(&self.context, &self.identity, agent.index, executor, tasks);
    }

    pub fn kill(&self, task_id: &str) {
        self.context.state.lock().kill(self.id(), task_id);
    }

    /// Ends the framework and all that it runs.
    pub fn teardown(self) {
        self.context.state.lock().remove_framework(self.id());
    }

    /// The task's next `TASK_RUNNING`. Each status is handed out once.
    pub async fn wait_for_running(&self, task_id: &str) -> Status {
        self.take_status(|status| status.task_id == task_id && status.state == "TASK_RUNNING").await
    }

    /// The task's next terminal status. Each status is handed out once.
    pub async fn wait_for_end(&self, task_id: &str) -> Status {
        self.take_status(|status| status.task_id == task_id && status.is_terminal()).await
    }

    async fn take_status(&self, wanted: impl Fn(&Status) -> bool) -> Status {
        let mut changes = self.context.state.lock().status_notifier.subscribe();
        loop {
            let found = self.context.state.lock().framework_mut(self.id()).and_then(|framework| {
                let position = framework.updates.iter().position(&wanted)?;
                framework.updates.remove(position)
            });
            if let Some(status) = found {
                return status;
            }
            // The sender lives in the state, which `self` keeps alive.
            let _ = changes.changed().await;
        }
    }
}
