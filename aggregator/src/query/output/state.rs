//! What the state in a scheduler's status says about a task's launch.

use crate::model::error::CallError;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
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
const STATES: [(&str, State); 14] = [
    ("TASK_STAGING", State::Active),
    ("TASK_STARTING", State::Active),
    ("TASK_RUNNING", State::Active),
    ("TASK_KILLING", State::Active),
    ("TASK_FINISHED", State::Finished),
    ("TASK_FAILED", State::Stopped),
    ("TASK_KILLED", State::Stopped),
    ("TASK_ERROR", State::Refused),
    ("TASK_DROPPED", State::Refused),
    ("TASK_LOST", State::Lost),
    ("TASK_UNREACHABLE", State::Lost),
    ("TASK_GONE", State::Lost),
    ("TASK_GONE_BY_OPERATOR", State::Lost),
    ("TASK_UNKNOWN", State::Lost),
];

impl State {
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
