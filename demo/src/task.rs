//! What a scheduler registers with and launches, and what it hears back.

use std::iter::Sum;
use std::time::{SystemTime, UNIX_EPOCH};

use uuid::Uuid;

/// What a framework registers with.
#[derive(Clone, Debug)]
pub struct FrameworkInfo {
    pub(crate) name: String,
    pub(crate) role: String,
    pub(crate) checkpoint: bool,
}

impl FrameworkInfo {
    /// A framework in the role `*` that does not checkpoint.
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), role: "*".to_owned(), checkpoint: false }
    }

    pub fn role(self, role: &str) -> Self {
        Self { role: role.to_owned(), ..self }
    }

    /// Its executors survive an agent's restart, and are described under `meta/`.
    pub fn checkpoint(self) -> Self {
        Self { checkpoint: true, ..self }
    }
}

/// A shell command and its allocation.
#[derive(Clone, Debug)]
pub struct Task {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) command: String,
    pub(crate) resources: Resources,
    pub(crate) labels: Vec<(String, String)>,
}

impl Task {
    /// A task of 0.5 cpus and 128 MB that is named after its id.
    pub fn new(id: &str, command: &str) -> Self {
        Self {
            id: id.to_owned(),
            name: id.to_owned(),
            command: command.to_owned(),
            resources: Resources { cpus: 0.5, mem: 128.0 },
            labels: Vec::new(),
        }
    }

    pub fn name(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    pub fn resources(self, cpus: f64, memory_mb: f64) -> Self {
        Self { resources: Resources { cpus, mem: memory_mb }, ..self }
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.labels.push((key.to_owned(), value.to_owned()));
        self
    }
}

/// A framework's own executor, of 0.1 cpus and 64 MB. Its tasks share its container and its output
/// files. It outlives them, and they find its process id in `$EXECUTOR_PID`.
#[derive(Clone, Debug)]
pub struct Executor {
    pub(crate) id: String,
    pub(crate) startup: String,
}

impl Executor {
    /// The executor runs the shell code `startup` before it takes tasks. An `exit` there is a crash.
    pub fn new(id: &str, startup: &str) -> Self {
        Self { id: id.to_owned(), startup: startup.to_owned() }
    }
}

/// The fields of a Mesos `TaskStatus`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    pub task_id: String,
    /// Mesos's name for the state, such as `TASK_RUNNING`.
    pub state: &'static str,
    pub source: &'static str,
    pub reason: Option<&'static str>,
    pub message: Option<String>,
    pub agent_id: String,
    pub executor_id: Option<String>,
    /// It is missing after an executor's crash, and for a task that never reached one.
    pub container_id: Option<String>,
    pub parent_container_id: Option<String>,
    /// Seconds since the Unix epoch.
    pub timestamp: f64,
    pub(crate) executor_pid: Option<u32>,
    /// It is missing from the master's own updates, which take no acknowledgement.
    pub(crate) uuid: Option<Uuid>,
}

impl Status {
    /// An update from an executor. The state fills in the ids when it takes the update.
    pub(crate) fn new(state: &'static str, message: Option<String>) -> Self {
        Self {
            task_id: String::new(),
            state,
            source: "SOURCE_EXECUTOR",
            reason: None,
            message,
            agent_id: String::new(),
            executor_id: None,
            container_id: None,
            parent_container_id: None,
            timestamp: now(),
            executor_pid: None,
            uuid: Some(Uuid::new_v4()),
        }
    }

    pub(crate) fn from_agent(state: &'static str, reason: &'static str, message: &str) -> Self {
        Self { source: "SOURCE_AGENT", reason: Some(reason), ..Self::new(state, Some(message.to_owned())) }
    }

    pub(crate) fn from_master(state: &'static str, reason: &'static str, message: &str) -> Self {
        Self { source: "SOURCE_MASTER", uuid: None, ..Self::from_agent(state, reason, message) }
    }

    pub(crate) fn is_terminal(&self) -> bool {
        !matches!(self.state, "TASK_STARTING" | "TASK_RUNNING")
    }
}

/// Cores, and memory in MB.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Resources {
    pub(crate) cpus: f64,
    pub(crate) mem: f64,
}

impl Resources {
    pub(crate) fn without(self, other: Self) -> Self {
        Self {
            cpus: thousandths(self.cpus - other.cpus).max(0.0),
            mem: thousandths(self.mem - other.mem).max(0.0),
        }
    }

    pub(crate) fn covers(self, other: Self) -> bool {
        other.cpus <= self.cpus && other.mem <= self.mem
    }
}

impl Sum for Resources {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            cpus: thousandths(sum.cpus + part.cpus),
            mem: thousandths(sum.mem + part.mem),
        })
    }
}

/// Mesos adds resources in fixed point.
fn thousandths(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}

pub(crate) fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0.0, |since| since.as_micros() as f64 / 1e6)
}

/// Whether Mesos takes this as a task's or executor's id. Ids become directory names.
pub(crate) fn is_valid_id(id: &str) -> bool {
    (1..=255).contains(&id.len())
        && !matches!(id, "." | "..")
        && !id.chars().any(|c| c.is_ascii_control() || c == '/' || c == '\\')
}
