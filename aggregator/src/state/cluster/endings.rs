//! What only the master knows, until it is merged into runs: how tasks ended, and which agents are gone.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use sidelight_mesos::master::Changes;
use sidelight_mesos::task::{Task, is_terminal};
use sidelight_proto::ingest::v1::{RunRecord, TaskRecord};
use sidelight_proto::text::{MAX_TEXT_BYTES, shorten};
use sidelight_proto::v1::Finding;

use crate::model::limit_reached;
use crate::state::live::Live;
use crate::store::Attempt;
use crate::store::amendments::AttemptQuery;

/// Tasks whose newest ending is remembered: twice what a master keeps by default for 50 frameworks.
const MAX_REMEMBERED: usize = 100_000;
/// Updates that wait for their agent's sidecar. The oldest is given up first.
const MAX_PENDING: usize = MAX_REMEMBERED;
/// How long it is reported that an update was given up.
const FINDING_TTL_MS: i64 = 86_400_000;
/// Updates that are merged in one transaction.
const MERGE_BATCH: usize = 1_000;
/// How long an update waits for a sidecar that is away.
const PENDING_TTL_MS: i64 = 3_600_000;
/// The agent's and the master's times for one ending differ by less than this.
const SAME_ENDING_MS: i64 = 1_000;

const UNREACHABLE: &str = "TASK_UNREACHABLE";

/// A task that ended, became unreachable, or came back.
#[derive(Debug)]
pub(crate) struct TaskUpdate {
    /// Its time is that of the status.
    pub(crate) attempt: AttemptQuery,
    /// When the attempt began, if the master knows.
    started_ms: Option<i64>,
    task: TaskRecord,
    heard_ms: i64,
}

#[derive(Default)]
pub(crate) struct Endings {
    /// By framework id and task id.
    newest: HashMap<(String, String), Arc<TaskUpdate>>,
    arrival_order: VecDeque<(String, String)>,
    /// With whether it was tried while the sidecar was away.
    pub(crate) pending: VecDeque<(Arc<TaskUpdate>, bool)>,
    /// When an update was last given up without having been tried.
    pub(crate) given_up_ms: Option<i64>,
    pub(crate) removed_agents: HashSet<String>,
}

impl Endings {
    pub(super) fn note(&mut self, changes: Changes, now_ms: i64) {
        self.removed_agents.extend(changes.removed_agents);
        for task in changes.tasks {
            let key = (task.framework_id.clone(), task.id.clone());
            let Some(update) =
                TaskUpdate::of(&task, self.newest.get(&key).map(Arc::as_ref), now_ms).map(Arc::new)
            else {
                continue;
            };
            self.pending.push_back((update.clone(), false));
            if self.newest.insert(key.clone(), update).is_none() {
                self.arrival_order.push_back(key);
            }
        }
        let surplus = self.pending.len().saturating_sub(MAX_PENDING);
        if self.pending.drain(..surplus).any(|(_, was_tried)| !was_tried) {
            self.given_up_ms = Some(now_ms);
        }
        for key in self.arrival_order.drain(..self.arrival_order.len().saturating_sub(MAX_REMEMBERED)) {
            self.newest.remove(&key);
        }
    }

    pub(super) fn limit_finding(&self, now_ms: i64) -> Option<Finding> {
        self.given_up_ms.filter(|at_ms| now_ms - at_ms < FINDING_TTL_MS)?;
        let problem = format!(
            "Over {MAX_PENDING} of the master's reports of ended tasks waited to be stored, and the oldest were given up, so some runs may lack the reason for their end."
        );
        Some(limit_reached(problem, "Check that the store and the sidecars keep up."))
    }

    pub(super) fn newest(&self, framework_id: &str, task_id: &str) -> Option<&TaskRecord> {
        let update = self.newest.get(&(framework_id.to_owned(), task_id.to_owned()))?;
        Some(&update.task).filter(|task| task.ended_at_ms != 0)
    }

    /// Takes each update whose run has been described by now, if it ever will be. One for a silent
    /// agent is given once, and kept for when its sidecar returns.
    pub(crate) fn take_ready(&mut self, live: &Live, now_ms: i64) -> Vec<Arc<TaskUpdate>> {
        let mut ready = Vec::new();
        self.pending.retain_mut(|(update, was_tried)| {
            if ready.len() == MERGE_BATCH {
                return true;
            }
            let (is_described, is_silent) =
                live.by_id(&update.attempt.agent_id).map_or((false, true), |agent| {
                    let agent = agent.lock();
                    (agent.described_until_ms >= update.attempt.at_ms, agent.is_silent(now_ms))
                });
            if is_described || (is_silent && !std::mem::replace(was_tried, true)) {
                ready.push(update.clone());
            }
            !is_described && now_ms - update.heard_ms < PENDING_TTL_MS
        });
        ready
    }
}

impl TaskUpdate {
    /// What a run should learn from the task, unless `known` has said it already.
    fn of(task: &Task, known: Option<&TaskUpdate>, now_ms: i64) -> Option<Self> {
        let status = task.statuses.last()?;
        let (at_ms, has_ended) = (status.time_ms?, is_terminal(&status.state));
        let is_new = if has_ended || status.state == UNREACHABLE {
            known.is_none_or(|known| {
                at_ms > known.attempt.at_ms || known.is_in_doubt() && known.task.state != status.state
            })
        } else {
            known.is_some_and(TaskUpdate::is_in_doubt)
        };
        is_new.then(|| Self {
            attempt: AttemptQuery {
                framework_id: task.framework_id.clone(),
                task_id: task.id.clone(),
                agent_id: task.agent_id.clone(),
                container_id: task.container().map(|container| container.value.clone()),
                at_ms,
            },
            started_ms: task.first_status_ms(),
            task: TaskRecord {
                task_id: task.id.clone(),
                state: status.state.clone(),
                reason: status.reason.clone(),
                message: shorten(&status.message, MAX_TEXT_BYTES).into_owned(),
                exit_code: status.exit_code(),
                ended_at_ms: if has_ended { at_ms } else { 0 },
                ..TaskRecord::default()
            },
            heard_ms: now_ms,
        })
    }

    /// A task that is lost with its agent goes on running if the agent comes back.
    fn is_in_doubt(&self) -> bool {
        matches!(self.task.state.as_str(), UNREACHABLE | "TASK_LOST")
    }

    /// The record that tells the run of it. What the agent said of an ending stands.
    pub(crate) fn amendment(&self, found: Attempt) -> Option<RunRecord> {
        let stored = &found.task;
        if stored.ended_at_ms != 0 {
            let began_ms = self.started_ms.unwrap_or(self.attempt.at_ms);
            let is_earlier =
                self.attempt.container_id.is_none() && stored.ended_at_ms < began_ms - SAME_ENDING_MS;
            if is_earlier || stored.state != self.task.state {
                return None;
            }
        }
        let mut task = self.task.clone();
        if self.is_in_doubt() && found.run_is_live && stored.ended_at_ms == 0 {
            (task.state, task.ended_at_ms) = (UNREACHABLE.into(), 0);
        }
        let oom_killed = task.reason == "REASON_CONTAINER_LIMITATION_MEMORY";
        Some(RunRecord {
            container_id: found.container_id,
            tasks: vec![task],
            oom_killed,
            ..RunRecord::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use sidelight_mesos::task::Status;

    use super::*;

    #[test]
    fn news_that_is_given_up_is_reported_for_a_day() {
        let failed = |ids: std::ops::Range<usize>| {
            let status = Status { state: "TASK_FAILED".into(), time_ms: Some(1), ..Status::default() };
            let task =
                |id: usize| Task { id: id.to_string(), statuses: vec![status.clone()], ..Task::default() };
            Changes { tasks: ids.map(task).collect(), ..Changes::default() }
        };
        let mut endings = Endings::default();
        endings.note(failed(0..MAX_PENDING), 1);
        assert_eq!(endings.limit_finding(1), None);
        endings.note(failed(MAX_PENDING..MAX_PENDING + 1), 1);
        assert_eq!(endings.limit_finding(1).unwrap().code, "limit-reached");
        assert_eq!(endings.limit_finding(1 + FINDING_TTL_MS), None);
    }
}
