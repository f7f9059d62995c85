//! What the master and the agents remember.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use serde_json::Value;
use tokio::sync::mpsc;

use crate::config::AgentConfig;
use crate::task::{Executor, FrameworkInfo, Resources, Status, Task};

pub(crate) const USER: &str = "mesos";
pub(crate) const LAUNCHER_DIR: &str = "/usr/libexec/mesos";
pub(crate) const DISK_MB: f64 = 20_000.0;
pub(crate) const PORTS: (u64, u64) = (31_000, 32_000);
pub(crate) const AGENT_CAPABILITIES: [&str; 3] =
    ["MULTI_ROLE", "HIERARCHICAL_ROLE", "RESERVATION_REFINEMENT"];

/// What an agent adds to a command task's container, and the master does not charge.
const COMMAND_ALLOWANCE: Resources = Resources { cpus: 0.1, mem: 32.0 };
const EXECUTOR_RESOURCES: Resources = Resources { cpus: 0.1, mem: 64.0 };

/// The part of a framework that never changes.
pub(crate) struct Identity {
    pub(crate) id: String,
    pub(crate) info: FrameworkInfo,
}

/// A framework as the master sees it.
pub(crate) struct FrameworkState {
    pub(crate) identity: Arc<Identity>,
    pub(crate) registered_at: f64,
    pub(crate) removed_at: Option<f64>,
    /// Completed tasks are among them.
    pub(crate) tasks: Vec<TaskState>,
    /// Updates that the scheduler has yet to take or acknowledge.
    pub(crate) updates: VecDeque<Status>,
    /// Only a scheduler that came over HTTP has one.
    pub(crate) subscription: Option<Subscription>,
}

/// A scheduler's open subscription.
pub(crate) struct Subscription {
    pub(crate) stream_id: String,
    pub(crate) events: mpsc::Sender<Value>,
    pub(crate) suppressed: bool,
    /// The scheduler wants no offer from each of these agents until that time.
    pub(crate) declined_until: HashMap<usize, Instant>,
    pub(crate) last_offered: Instant,
}

pub(crate) struct Offer {
    pub(crate) id: String,
    pub(crate) framework_id: String,
    pub(crate) role: String,
    pub(crate) agent: usize,
    pub(crate) resources: Resources,
}

#[derive(Clone)]
pub(crate) struct TaskState {
    /// It tells apart the uses of one task id.
    pub(crate) key: u64,
    pub(crate) task: Arc<Task>,
    pub(crate) framework: Arc<Identity>,
    pub(crate) agent_id: String,
    /// A command task has none.
    pub(crate) executor_id: Option<String>,
    /// The executor has not been given it yet.
    pub(crate) queued: bool,
    pub(crate) statuses: Vec<Status>,
}

impl TaskState {
    pub(crate) fn state(&self) -> &'static str {
        self.statuses.last().map_or("TASK_STAGING", |status| status.state)
    }

    pub(crate) fn is_live(&self) -> bool {
        !self.statuses.last().is_some_and(Status::is_terminal)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Command,
    Custom,
    /// The executor of task groups.
    Default,
}

pub(crate) struct ExecutorInfo {
    pub(crate) kind: Kind,
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) startup: String,
    pub(crate) resources: Resources,
    pub(crate) labels: Vec<(String, String)>,
}

impl ExecutorInfo {
    pub(crate) fn command(task: &Task) -> Self {
        let command = match task.command.len() {
            0..=15 => task.command.clone(),
            _ => format!("{}...", task.command.chars().take(12).collect::<String>()),
        };
        Self {
            kind: Kind::Command,
            name: format!("Command Executor (Task: {}) (Command: sh -c '{command}')", task.id),
            resources: COMMAND_ALLOWANCE,
            labels: task.labels.clone(),
            ..Self::default_executor(&task.id)
        }
    }

    pub(crate) fn custom(executor: &Executor) -> Self {
        Self {
            kind: Kind::Custom,
            name: executor.id.clone(),
            startup: executor.startup.clone(),
            ..Self::default_executor(&executor.id)
        }
    }

    pub(crate) fn default_executor(id: &str) -> Self {
        Self {
            kind: Kind::Default,
            id: id.to_owned(),
            name: String::new(),
            startup: String::new(),
            resources: EXECUTOR_RESOURCES,
            labels: Vec::new(),
        }
    }

    pub(crate) fn source(&self) -> &str {
        if self.kind == Kind::Command { &self.id } else { "" }
    }
}

/// The part of a run that never changes.
pub(crate) struct RunInfo {
    pub(crate) container_id: String,
    pub(crate) agent: usize,
    pub(crate) agent_id: String,
    pub(crate) framework: Arc<Identity>,
    pub(crate) executor: ExecutorInfo,
    pub(crate) paths: RunPaths,
}

pub(crate) struct RunPaths {
    pub(crate) sandbox: PathBuf,
    pub(crate) runtime: PathBuf,
    /// The run's directory under `meta/`, if its framework checkpoints.
    pub(crate) meta: Option<PathBuf>,
}

impl RunPaths {
    pub(crate) fn new(
        agent: &AgentState,
        framework: &Identity,
        executor_id: &str,
        container_id: &str,
    ) -> Self {
        let run = format!(
            "slaves/{}/frameworks/{}/executors/{executor_id}/runs/{container_id}",
            agent.id, framework.id
        );
        Self {
            sandbox: agent.work_dir.join(&run),
            runtime: agent.runtime_dir.join("containers").join(container_id),
            meta: framework.info.checkpoint.then(|| agent.work_dir.join("meta").join(&run)),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    /// The agent has made no sandbox yet, and does not list the run.
    Pending,
    Live,
    Ended,
}

/// One launch of an executor.
pub(crate) struct Run {
    pub(crate) info: Arc<RunInfo>,
    pub(crate) stage: Stage,
    pub(crate) helper_pid: Option<u32>,
    pub(crate) tasks: Vec<TaskState>,
    pub(crate) nested: Vec<NestedContainer>,
    /// It is false from an agent's restart to the container's next update.
    pub(crate) limits_known: bool,
    /// Keys of tasks that the scheduler wants killed.
    pub(crate) kills: Vec<u64>,
    /// The container is to be destroyed.
    pub(crate) must_destroy: bool,
}

impl Run {
    /// The executor's own and its live tasks'.
    pub(crate) fn resources(&self) -> Resources {
        let tasks = self.tasks.iter().filter(|task| task.is_live()).map(|task| task.task.resources);
        tasks.chain([self.info.executor.resources]).sum()
    }

    pub(crate) fn charged(&self) -> Resources {
        match (self.stage, self.info.executor.kind) {
            (Stage::Ended, _) => Resources::default(),
            (_, Kind::Command) => self.resources().without(COMMAND_ALLOWANCE),
            _ => self.resources(),
        }
    }
}

/// A container that has ended, with the kernel's account of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndedRun {
    pub container_id: String,
    pub executor_id: String,
    /// What its cgroup counted. Without one, what the launch helper and all below it used, in whole clock ticks.
    pub cpu_seconds: f64,
}

pub(crate) struct NestedContainer {
    pub(crate) id: String,
    pub(crate) helper_pid: u32,
    pub(crate) resources: Resources,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Phase {
    /// The process has no routes yet.
    Starting,
    Recovering,
    Up,
}

pub(crate) struct AgentState {
    pub(crate) config: AgentConfig,
    pub(crate) id: String,
    pub(crate) port: u16,
    pub(crate) work_dir: PathBuf,
    pub(crate) runtime_dir: PathBuf,
    pub(crate) started_at: f64,
    pub(crate) phase: Phase,
    pub(crate) has_power: bool,
    /// The routes and calls that abort it, besides those that its version is known for.
    pub(crate) fatal_requests: Vec<String>,
    pub(crate) aborts: usize,
    /// Live and completed runs, oldest first.
    pub(crate) runs: Vec<Run>,
    /// Runs whose directories wait for collection, with when they ended.
    pub(crate) garbage: Vec<(Instant, Arc<RunInfo>)>,
}

impl AgentState {
    pub(crate) fn capacity(&self) -> Resources {
        Resources { cpus: self.config.cpus, mem: self.config.memory_mb }
    }

    pub(crate) fn charged(&self) -> Resources {
        self.runs.iter().map(Run::charged).sum()
    }

    pub(crate) fn is_up(&self) -> bool {
        self.phase == Phase::Up
    }

    pub(crate) fn pid(&self) -> String {
        format!("slave(1)@127.0.0.1:{}", self.port)
    }
}

pub(crate) fn version(old: bool) -> &'static str {
    if old { "0.27.0" } else { "1.12.0" }
}
