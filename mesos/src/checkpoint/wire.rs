//! The fields that we read of Mesos's protobuf messages. Commands and environments are left
//! undeclared, so they are never decoded. Text is bytes, since Mesos does not check its encoding.

use prost::Message;

#[derive(Message)]
pub(super) struct Id {
    #[prost(bytes, tag = "1")]
    pub(super) value: Vec<u8>,
    /// Only a container's id has one.
    #[prost(message, boxed, tag = "2")]
    pub(super) parent: Option<Box<Id>>,
}

#[derive(Message)]
pub(super) struct Scalar {
    #[prost(double, tag = "1")]
    pub(super) value: f64,
}

#[derive(Message)]
pub(super) struct Resource {
    #[prost(bytes, tag = "1")]
    pub(super) name: Vec<u8>,
    #[prost(message, tag = "3")]
    pub(super) scalar: Option<Scalar>,
    /// `AllocationInfo`, whose role lies where an id's value does.
    #[prost(message, tag = "11")]
    pub(super) allocation_role: Option<Id>,
}

/// An entry of a map of limits.
#[derive(Message)]
pub(super) struct Limit {
    #[prost(bytes, tag = "1")]
    pub(super) name: Vec<u8>,
    #[prost(message, tag = "2")]
    pub(super) scalar: Option<Scalar>,
}

#[derive(Message)]
pub(super) struct Label {
    #[prost(bytes, tag = "1")]
    pub(super) key: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub(super) value: Vec<u8>,
}

#[derive(Message)]
pub(super) struct Labels {
    #[prost(message, repeated, tag = "1")]
    pub(super) labels: Vec<Label>,
}

#[derive(Message)]
pub(super) struct SlaveInfo {
    #[prost(bytes, tag = "1")]
    pub(super) hostname: Vec<u8>,
}

#[derive(Message)]
pub(super) struct FrameworkInfo {
    #[prost(bytes, tag = "2")]
    pub(super) name: Vec<u8>,
    #[prost(bytes, tag = "8")]
    pub(super) principal: Vec<u8>,
}

#[derive(Message)]
pub(super) struct ExecutorInfo {
    #[prost(bytes, tag = "9")]
    pub(super) name: Vec<u8>,
    #[prost(int32, tag = "15")]
    pub(super) kind: i32,
}

pub(super) const DEFAULT_EXECUTOR: i32 = 1;

#[derive(Message)]
pub(super) struct TaskInfo {
    #[prost(bytes, tag = "1")]
    pub(super) name: Vec<u8>,
    #[prost(message, tag = "2")]
    pub(super) id: Option<Id>,
    #[prost(message, repeated, tag = "4")]
    pub(super) resources: Vec<Resource>,
    #[prost(message, tag = "10")]
    pub(super) labels: Option<Labels>,
    #[prost(message, repeated, tag = "15")]
    pub(super) limits: Vec<Limit>,
}

#[derive(Message)]
pub(super) struct Task {
    #[prost(bytes, tag = "1")]
    pub(super) name: Vec<u8>,
    #[prost(message, tag = "2")]
    pub(super) id: Option<Id>,
    #[prost(message, tag = "4")]
    pub(super) executor_id: Option<Id>,
    #[prost(message, repeated, tag = "7")]
    pub(super) resources: Vec<Resource>,
    #[prost(message, tag = "11")]
    pub(super) labels: Option<Labels>,
    #[prost(message, repeated, tag = "17")]
    pub(super) limits: Vec<Limit>,
}

#[derive(Message)]
pub(super) struct ContainerConfig {
    #[prost(bytes, tag = "3")]
    pub(super) directory: Vec<u8>,
    #[prost(message, tag = "8")]
    pub(super) executor: Option<ExecutorInfo>,
    #[prost(message, tag = "9")]
    pub(super) task: Option<TaskInfo>,
    #[prost(message, repeated, tag = "13")]
    pub(super) resources: Vec<Resource>,
    #[prost(int32, tag = "14")]
    pub(super) class: i32,
    #[prost(message, repeated, tag = "16")]
    pub(super) limits: Vec<Limit>,
}

pub(super) const DEBUG_CLASS: i32 = 2;

#[derive(Message)]
pub(super) struct ContainerTermination {
    #[prost(int32, optional, tag = "3")]
    pub(super) status: Option<i32>,
}

#[derive(Message)]
pub(super) struct StatusUpdateRecord {
    #[prost(message, tag = "2")]
    pub(super) update: Option<StatusUpdate>,
}

#[derive(Message)]
pub(super) struct StatusUpdate {
    #[prost(message, tag = "4")]
    pub(super) status: Option<TaskStatus>,
}

#[derive(Message)]
pub(super) struct TaskStatus {
    #[prost(uint32, tag = "2")]
    pub(super) state: u32,
    #[prost(bytes, tag = "4")]
    pub(super) message: Vec<u8>,
    #[prost(double, tag = "6")]
    pub(super) timestamp: f64,
    #[prost(bool, optional, tag = "8")]
    pub(super) healthy: Option<bool>,
    #[prost(uint32, optional, tag = "10")]
    pub(super) reason: Option<u32>,
    #[prost(message, tag = "13")]
    pub(super) container: Option<ContainerStatus>,
}

#[derive(Message)]
pub(super) struct ContainerStatus {
    #[prost(message, tag = "4")]
    pub(super) id: Option<Id>,
}

/// `TaskState`, by number.
pub(super) const STATES: [&str; 14] = [
    "TASK_STARTING",
    "TASK_RUNNING",
    "TASK_FINISHED",
    "TASK_FAILED",
    "TASK_KILLED",
    "TASK_LOST",
    "TASK_STAGING",
    "TASK_ERROR",
    "TASK_KILLING",
    "TASK_DROPPED",
    "TASK_UNREACHABLE",
    "TASK_GONE",
    "TASK_GONE_BY_OPERATOR",
    "TASK_UNKNOWN",
];

/// The reasons that an agent gives for the end of a task that it launched, as the v1 API names them.
pub(super) const REASONS: [(u32, &str); 14] = [
    (0, "REASON_COMMAND_EXECUTOR_FAILED"),
    (1, "REASON_EXECUTOR_TERMINATED"),
    (8, "REASON_CONTAINER_LIMITATION_MEMORY"),
    (12, "REASON_AGENT_RESTARTED"),
    (17, "REASON_CONTAINER_PREEMPTED"),
    (19, "REASON_CONTAINER_LIMITATION"),
    (20, "REASON_CONTAINER_LIMITATION_DISK"),
    (21, "REASON_CONTAINER_LAUNCH_FAILED"),
    (22, "REASON_CONTAINER_UPDATE_FAILED"),
    (23, "REASON_EXECUTOR_REGISTRATION_TIMEOUT"),
    (24, "REASON_EXECUTOR_REREGISTRATION_TIMEOUT"),
    (30, "REASON_TASK_KILLED_DURING_LAUNCH"),
    (33, "REASON_MAX_COMPLETION_TIME_REACHED"),
    (34, "REASON_AGENT_DRAINING"),
];
