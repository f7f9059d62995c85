//! The protobuf files that an agent writes. Field numbers are those of Mesos's `.proto` files.

use std::path::Path;

use prost::encoding::{double, uint64};

use crate::model::{AgentState, DISK_MB, Identity, Kind, LAUNCHER_DIR, PORTS, RunInfo, TaskState, USER};
use crate::task::{Resources, Status, Task};

/// An encoded message.
#[derive(Default)]
struct Message(Vec<u8>);

fn message() -> Message {
    Message::default()
}

impl Message {
    fn bytes(mut self, field: u32, value: impl AsRef<[u8]>) -> Self {
        prost::encoding::bytes::encode(field, &value.as_ref().to_vec(), &mut self.0);
        self
    }

    fn number(mut self, field: u32, value: u64) -> Self {
        uint64::encode(field, &value, &mut self.0);
        self
    }

    fn double(mut self, field: u32, value: f64) -> Self {
        double::encode(field, &value, &mut self.0);
        self
    }

    fn child(self, field: u32, child: Message) -> Self {
        self.bytes(field, child.0)
    }

    fn id(self, field: u32, id: &str) -> Self {
        self.child(field, message().bytes(1, id))
    }

    fn maybe<T>(self, value: Option<T>, add: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => add(self, value),
            None => self,
        }
    }

    fn resources(self, field: u32, resources: Resources, role: &str) -> Self {
        let allocated = |name, value| scalar(name, value).child(11, message().bytes(1, role));
        self.child(field, allocated("cpus", resources.cpus)).child(field, allocated("mem", resources.mem))
    }

    fn labels(self, field: u32, labels: &[(String, String)]) -> Self {
        self.maybe((!labels.is_empty()).then(|| pairs(labels)), |this, labels| this.child(field, labels))
    }

    /// The stored form is the length in four bytes of host order, then the message.
    fn framed(self) -> Vec<u8> {
        [&(self.0.len() as u32).to_ne_bytes()[..], &self.0].concat()
    }
}

/// `Labels` and `Environment` have this shape.
fn pairs(pairs: &[(String, String)]) -> Message {
    pairs.iter().fold(message(), |all, (key, value)| all.child(1, message().bytes(1, key).bytes(2, value)))
}

fn scalar(name: &str, value: f64) -> Message {
    message().bytes(1, name).number(2, 0).child(3, message().double(1, value)).bytes(6, "*")
}

pub(super) fn agent(agent: &AgentState) -> Vec<u8> {
    let ports = message().child(1, message().number(1, PORTS.0).number(2, PORTS.1));
    message()
        .bytes(1, &agent.config.hostname)
        .child(3, scalar("cpus", agent.config.cpus))
        .child(3, scalar("mem", agent.config.memory_mb))
        .child(3, scalar("disk", DISK_MB))
        .child(3, message().bytes(1, "ports").number(2, 1).child(4, ports).bytes(6, "*"))
        .id(6, &agent.id)
        .number(7, 1)
        .number(8, agent.port.into())
        .framed()
}

pub(super) fn framework(framework: &Identity) -> Vec<u8> {
    const MULTI_ROLE: u64 = 6;
    message()
        .bytes(1, USER)
        .bytes(2, &framework.info.name)
        .id(3, &framework.id)
        .number(5, framework.info.checkpoint.into())
        .child(10, message().number(1, MULTI_ROLE))
        .bytes(12, &framework.info.role)
        .framed()
}

pub(super) fn executor(run: &RunInfo) -> Vec<u8> {
    executor_info(run).framed()
}

fn executor_info(run: &RunInfo) -> Message {
    let executor = &run.executor;
    let info = message()
        .id(1, &executor.id)
        .resources(5, executor.resources, &run.framework.info.role)
        .child(7, executor_command(run))
        .id(8, &run.framework.id);
    match executor.kind {
        Kind::Command => info.bytes(9, &executor.name).bytes(10, &executor.id).labels(14, &executor.labels),
        Kind::Custom => info.bytes(9, &executor.name),
        Kind::Default => info.number(15, 1),
    }
}

fn executor_command(run: &RunInfo) -> Message {
    let program = match run.executor.kind {
        Kind::Command => "mesos-executor",
        Kind::Default => "mesos-default-executor",
        Kind::Custom => return message().bytes(3, &run.executor.startup),
    };
    message().bytes(3, format!("{LAUNCHER_DIR}/{program}")).number(6, 0).bytes(7, program)
}

fn config_start(run: &RunInfo, sandbox: &Path) -> Message {
    message().bytes(3, sandbox.as_os_str().as_encoded_bytes()).bytes(4, USER).child(8, executor_info(run))
}

/// The `ContainerConfig` of an executor that is launched for `tasks`.
pub(super) fn config(run: &RunInfo, tasks: &[TaskState]) -> Vec<u8> {
    let role = &run.framework.info.role;
    let task_info = |task: &Task| {
        message()
            .bytes(1, &task.name)
            .id(2, &task.id)
            .id(3, &run.agent_id)
            .resources(4, task.resources, role)
            .child(7, message().bytes(3, &task.command))
            .labels(10, &task.labels)
    };
    let command_task = tasks.first().filter(|_| run.executor.kind == Kind::Command);
    let total = tasks.iter().map(|task| task.task.resources).chain([run.executor.resources]).sum();
    config_start(run, &run.paths.sandbox)
        .maybe(command_task, |config, task| config.child(9, task_info(&task.task)))
        .child(11, executor_command(run))
        .resources(13, total, role)
        .framed()
}

/// A nested container's `ContainerConfig` does not name its task.
pub(super) fn nested_config(run: &RunInfo, sandbox: &Path, task: &Task) -> Vec<u8> {
    config_start(run, sandbox)
        .child(11, message().bytes(3, &task.command))
        .resources(13, task.resources, &run.framework.info.role)
        .number(14, 1)
        .framed()
}

pub(super) fn launch_info(environment: &[(String, String)], script: &str, sandbox: &Path) -> Vec<u8> {
    message()
        .child(2, pairs(environment))
        .child(5, message().bytes(3, script))
        .bytes(6, sandbox.as_os_str().as_encoded_bytes())
        .bytes(10, USER)
        .framed()
}

pub(super) fn termination(wait_status: u32) -> Vec<u8> {
    message().number(3, wait_status.into()).framed()
}

pub(super) fn task(task: &TaskState) -> Vec<u8> {
    message()
        .bytes(1, &task.task.name)
        .id(2, &task.task.id)
        .id(3, &task.framework.id)
        .maybe(task.executor_id.as_ref(), |this, id| this.id(4, id))
        .id(5, &task.agent_id)
        .number(6, enum_number("TASK_STAGING"))
        .resources(7, task.task.resources, &task.framework.info.role)
        .labels(11, &task.task.labels)
        .framed()
}

/// Two `StatusUpdateRecord`s: the update and its acknowledgement.
pub(super) fn acknowledged_update(framework_id: &str, status: &Status) -> Vec<u8> {
    let uuid = status.uuid.unwrap_or_default();
    let container = status.container_id.as_ref().map(|id| {
        message().bytes(1, id).maybe(status.parent_container_id.as_ref(), |this, parent| this.id(2, parent))
    });
    let task_status = message()
        .id(1, &status.task_id)
        .number(2, enum_number(status.state))
        .maybe(status.message.as_ref(), |this, text| this.bytes(4, text))
        .id(5, &status.agent_id)
        .double(6, status.timestamp)
        .maybe(status.executor_id.as_ref(), |this, id| this.id(7, id))
        .number(9, enum_number(status.source))
        .maybe(status.reason, |this, reason| this.number(10, enum_number(reason)))
        .bytes(11, uuid)
        .maybe(container, |this, id| this.child(13, message().child(4, id)));
    let update = message()
        .id(1, framework_id)
        .maybe(status.executor_id.as_ref(), |this, id| this.id(2, id))
        .id(3, &status.agent_id)
        .child(4, task_status)
        .double(5, status.timestamp)
        .bytes(6, uuid);
    [message().number(1, 0).child(2, update).framed(), message().number(1, 1).bytes(3, uuid).framed()]
        .concat()
}

/// Only the values that an agent of the stand-in records.
fn enum_number(name: &str) -> u64 {
    match name {
        "TASK_STARTING" => 0,
        "TASK_RUNNING" | "SOURCE_AGENT" | "REASON_EXECUTOR_TERMINATED" => 1,
        "TASK_FINISHED" | "SOURCE_EXECUTOR" => 2,
        "TASK_FAILED" => 3,
        "TASK_KILLED" => 4,
        "TASK_STAGING" => 6,
        "REASON_CONTAINER_LAUNCH_FAILED" => 21,
        "REASON_TASK_KILLED_DURING_LAUNCH" => 30,
        _ => unreachable!("an agent never records {name}"),
    }
}
