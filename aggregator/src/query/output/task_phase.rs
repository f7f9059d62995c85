//! What the state in a scheduler's status says about a task's launch.

use crate::model::CallError;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum TaskPhase {
    #[default]
    NotGiven,
    /// It is starting or running.
    Active,
    /// It ran to its end.
    Finished,
    /// It has ended, perhaps before it had a sandbox.
    Stopped,
    /// It never reached an executor.
    Refused,
    /// Mesos has lost track of it, so it may have run and may still.
    Lost,
}

/// Every `TaskState` of `mesos.proto`.
const STATES: [(&str, TaskPhase); 14] = [
    ("TASK_STAGING", TaskPhase::Active),
    ("TASK_STARTING", TaskPhase::Active),
    ("TASK_RUNNING", TaskPhase::Active),
    ("TASK_KILLING", TaskPhase::Active),
    ("TASK_FINISHED", TaskPhase::Finished),
    ("TASK_FAILED", TaskPhase::Stopped),
    ("TASK_KILLED", TaskPhase::Stopped),
    ("TASK_ERROR", TaskPhase::Refused),
    ("TASK_DROPPED", TaskPhase::Refused),
    ("TASK_LOST", TaskPhase::Lost),
    ("TASK_UNREACHABLE", TaskPhase::Lost),
    ("TASK_GONE", TaskPhase::Lost),
    ("TASK_GONE_BY_OPERATOR", TaskPhase::Lost),
    ("TASK_UNKNOWN", TaskPhase::Lost),
];

impl TaskPhase {
    pub(crate) fn parse(name: &str) -> Result<Self, CallError> {
        match STATES.iter().find(|(known, _)| *known == name) {
            Some((_, state)) => Ok(*state),
            None if name.is_empty() => Ok(Self::NotGiven),
            None => Err(CallError::invalid_argument(format!(
                "{name:?} is not a task state; the choices are {}",
                STATES.map(|(name, _)| name).join(", ")
            ))),
        }
    }

    /// Whether the task's own agent has seen it end.
    pub(super) fn is_over(self) -> bool {
        matches!(self, Self::Finished | Self::Stopped)
    }
}
