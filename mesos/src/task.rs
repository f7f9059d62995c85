//! A task, as agents and masters describe it in either API.

use std::collections::BTreeMap;

use crate::app::app_name;
use crate::json::{Json, Object};
use crate::resources::{Resources, allocation_role};

/// The longest chain of parents that is followed. The kernel nests pid namespaces no deeper.
const MAX_NESTING: usize = 32;

/// The reason that a [`Status`] gets for a kill after failed health checks, which Mesos marks only as unhealthy.
pub const HEALTH_CHECK_REASON: &str = "REASON_TASK_HEALTH_CHECK_STATUS_UPDATED";

/// What `strsignal` calls the signals that end tasks, by their number on Linux.
const SIGNALS: [(&str, i32); 17] = [
    ("Hangup", 1),
    ("Interrupt", 2),
    ("Quit", 3),
    ("Illegal instruction", 4),
    ("Trace/breakpoint trap", 5),
    ("Aborted", 6),
    ("Bus error", 7),
    ("Floating point exception", 8),
    ("Killed", 9),
    ("User defined signal 1", 10),
    ("Segmentation fault", 11),
    ("User defined signal 2", 12),
    ("Broken pipe", 13),
    ("Alarm clock", 14),
    ("Terminated", 15),
    ("CPU time limit exceeded", 24),
    ("File size limit exceeded", 25),
];

/// A container's id, with those of the containers around it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ContainerId {
    pub value: String,
    /// The outermost first. Empty for a top-level container.
    pub ancestors: Vec<String>,
}

impl ContainerId {
    /// Reads a string, or `{"value": …, "parent": …}`.
    pub fn from_json(json: Json<'_>) -> Option<Self> {
        let mut level = json.object();
        let value = if json.is_object() { level.text("value") } else { json.text() };
        let mut ancestors = Vec::new();
        while level.get("parent").is_object() && ancestors.len() < MAX_NESTING {
            level = level.object("parent");
            ancestors.insert(0, level.text("value"));
        }
        (!value.is_empty()).then_some(Self { value, ancestors })
    }
}

/// One status update.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    pub state: String,
    /// Only the v1 API and the checkpoint files have it, except for [`HEALTH_CHECK_REASON`].
    pub reason: String,
    /// Only the v1 API and the checkpoint files have it.
    pub message: String,
    pub time_ms: Option<i64>,
    pub container: Option<ContainerId>,
}

impl Status {
    /// Reads a `TaskStatus`.
    pub fn from_json(status: &Object<'_>) -> Self {
        Self {
            state: status.text("state"),
            reason: status.text("reason"),
            message: status.text("message"),
            time_ms: status.time_ms("timestamp"),
            container: ContainerId::from_json(status.object("container_status").get("container_id")),
        }
        .with_health(status.get("healthy").boolean())
    }

    pub(crate) fn with_health(mut self, is_healthy: Option<bool>) -> Self {
        if is_healthy == Some(false) && self.state == "TASK_KILLED" && self.reason.is_empty() {
            self.reason = HEALTH_CHECK_REASON.into();
        }
        self
    }

    /// The exit code, or 128 plus the signal. Mesos's executors give it only in their message.
    pub fn exit_code(&self) -> Option<i32> {
        let ending = self.message.strip_prefix("Command ").or(self.message.strip_prefix("Container "))?;
        if let Some(code) = ending.strip_prefix("exited with status ") {
            return code.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
        }
        let signal = ending.strip_prefix("terminated with signal ")?;
        SIGNALS.iter().find(|(name, _)| signal.starts_with(name)).map(|(_, number)| 128 + number)
    }
}

/// A task. Text that the reply lacks is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Task {
    pub id: String,
    pub name: String,
    pub framework_id: String,
    /// It is empty for a command task, whose executor has the task's id.
    pub executor_id: String,
    pub agent_id: String,
    /// It is empty while the task is queued.
    pub state: String,
    /// The role that is charged.
    pub role: String,
    pub resources: Resources,
    /// Explicit limits, which can be infinite.
    pub limits: Resources,
    pub labels: BTreeMap<String, String>,
    /// The oldest comes first.
    pub statuses: Vec<Status>,
    /// It runs under the Docker containerizer.
    pub docker: bool,
    /// As a task of a task group, it has cgroups of its own.
    pub own_cgroups: bool,
}

impl Task {
    /// Reads a task of `/state` or of the v1 API. One with no id is `None`.
    pub fn from_json(task: &Object<'_>) -> Option<Self> {
        let id = Some(task.id(&["id", "task_id"])).filter(|id| !id.is_empty())?;
        let container = task.object("container");
        let role = Some(task.text("role")).filter(|role| !role.is_empty());
        Some(Self {
            id,
            name: task.text("name"),
            framework_id: task.id(&["framework_id"]),
            executor_id: task.id(&["executor_id"]),
            agent_id: task.id(&["agent_id", "slave_id"]),
            state: task.text("state"),
            role: role.unwrap_or_else(|| allocation_role(task.get("resources"))),
            resources: Resources::from_json(task.get("resources")),
            limits: Resources::from_json(task.get("limits")),
            labels: labels(task.get("labels")),
            statuses: task.objects("statuses").map(|status| Status::from_json(&status)).collect(),
            docker: container.text("type") == "DOCKER",
            own_cgroups: container.object("linux_info").get("share_cgroups").boolean() == Some(false),
        })
    }

    /// See [`app_name`].
    pub fn app(&self) -> String {
        app_name(&self.id, &self.name, &self.labels)
    }

    /// Whether the task has ended.
    pub fn has_ended(&self) -> bool {
        is_terminal(&self.state)
    }

    /// The time of the earliest status.
    pub fn first_status_ms(&self) -> Option<i64> {
        self.statuses.iter().filter_map(|status| status.time_ms).min()
    }

    /// The status that ended the task.
    pub fn ending(&self) -> Option<&Status> {
        self.statuses.last().filter(|status| is_terminal(&status.state))
    }

    /// The container that the newest status to name one names.
    pub fn container(&self) -> Option<&ContainerId> {
        self.statuses.iter().rev().find_map(|status| status.container.as_ref())
    }
}

/// Whether a task in this state has ended. An unreachable or unknown task may come back.
pub fn is_terminal(state: &str) -> bool {
    matches!(
        state.strip_prefix("TASK_"),
        Some("FINISHED" | "FAILED" | "KILLED" | "ERROR" | "LOST" | "DROPPED" | "GONE" | "GONE_BY_OPERATOR")
    )
}

/// Reads a list of labels, bare or inside `{"labels": …}`.
fn labels(json: Json<'_>) -> BTreeMap<String, String> {
    let list = if json.is_object() { json.object().get("labels") } else { json };
    let pairs = list.list().map(Json::object).map(|label| (label.text("key"), label.text("value")));
    pairs.filter(|(key, _)| !key.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exit_codes_are_read_from_the_executors_messages() {
        for (message, code) in [
            ("Command exited with status 3", Some(3)),
            ("Container exited with status 137", Some(137)),
            ("Command terminated with signal Segmentation fault (core dumped)", Some(139)),
            ("Memory limit exceeded: Requested: 128MB", None),
        ] {
            assert_eq!(Status { message: message.into(), ..Status::default() }.exit_code(), code);
        }
    }
}
