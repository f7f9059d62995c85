//! What only the master knows, until it is merged into runs: how tasks ended, and which agents are gone.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use sidelight_mesos::master::Changes;
use sidelight_mesos::task::{Task, is_terminal};
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{Label, RunEnd, RunKind, RunRecord, TaskRecord};
use sidelight_proto::text::{MAX_TEXT_BYTES, shorten};
use sidelight_proto::v1::{Finding, UnmeasuredReason};

use crate::model::limit_reached;
use crate::model::outcome::UNREACHABLE;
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

/// How long a lost task waits for a silent sidecar to report its run, as after a restart of the aggregator.
const SIDECAR_GRACE_MS: i64 = 30_000;
const KILLED_EARLY: &str = "REASON_TASK_KILLED_DURING_LAUNCH";

fn was_refused(state: &str) -> bool {
    matches!(state, "TASK_ERROR" | "TASK_DROPPED")
}

fn was_lost(state: &str) -> bool {
    matches!(state, "TASK_LOST" | "TASK_GONE" | "TASK_GONE_BY_OPERATOR")
}

/// A task that ended, became unreachable, or came back.
#[derive(Debug)]
pub(crate) struct TaskUpdate {
    /// Its time is that of the status.
    pub(crate) attempt: AttemptQuery,
    /// When the attempt began, if the master knows.
    started_ms: Option<i64>,
    task: TaskRecord,
    /// The master's whole record, if the task ended in a way that can leave it without a run.
    described: Option<Box<Task>>,
    heard_ms: i64,
}

#[derive(Default)]
pub(crate) struct Endings {
    /// By framework id and task id.
    newest: HashMap<(String, String), Arc<TaskUpdate>>,
    arrival_order: VecDeque<(String, String)>,
    /// With whether it was tried while the sidecar was away.
    pub(crate) pending: VecDeque<(Arc<TaskUpdate>, bool)>,
    /// Lost tasks with no run, to be tried again when their grace is over.
    pub(crate) in_grace: VecDeque<Arc<TaskUpdate>>,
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

    /// Takes each update whose run has been described by now, if it ever will be. One that names its
    /// container, or is for a silent agent, is also given once before that.
    pub(crate) fn take_ready(&mut self, live: &Live, now_ms: i64) -> Vec<Arc<TaskUpdate>> {
        let due =
            self.in_grace.iter().take(MERGE_BATCH).take_while(|update| !update.is_in_grace(now_ms)).count();
        let mut ready: Vec<_> = self.in_grace.drain(..due).collect();
        self.pending.retain_mut(|(update, was_tried)| {
            if ready.len() == MERGE_BATCH {
                return true;
            }
            let (is_described, is_silent) = update.agent_progress(live, now_ms);
            let is_worth_trying = is_silent || update.attempt.container_id.is_some();
            if is_described || (is_worth_trying && !std::mem::replace(was_tried, true)) {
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
            described: (was_refused(&status.state)
                || was_lost(&status.state)
                || status.reason == KILLED_EARLY)
                .then(|| Box::new(task.clone())),
            heard_ms: now_ms,
        })
    }

    /// Whether the agent's sidecar has reported past this update, and whether it is silent.
    pub(crate) fn agent_progress(&self, live: &Live, now_ms: i64) -> (bool, bool) {
        live.by_id(&self.attempt.agent_id).map_or((false, true), |agent| {
            let agent = agent.lock();
            (agent.described_until_ms >= self.attempt.at_ms, agent.is_silent(now_ms))
        })
    }

    pub(crate) fn is_in_grace(&self, now_ms: i64) -> bool {
        was_lost(&self.task.state) && (0..SIDECAR_GRACE_MS).contains(&(now_ms - self.heard_ms))
    }

    /// Whether a stored attempt had ended before this one began, and so only has the same task id.
    pub(crate) fn follows(&self, found: &Attempt) -> bool {
        let began_ms = self.started_ms.unwrap_or(self.attempt.at_ms);
        self.attempt.container_id.is_none()
            && (1..began_ms - SAME_ENDING_MS).contains(&found.task.ended_at_ms)
    }

    /// A task that is lost with its agent goes on running if the agent comes back.
    fn is_in_doubt(&self) -> bool {
        matches!(self.task.state.as_str(), UNREACHABLE | "TASK_LOST")
    }

    /// The run that stands for a task which no stored run has, if the task was lost or never had a container.
    /// `is_described` says that its agent's sidecar has reported past its end.
    pub(crate) fn run_without_container(&self, is_described: bool) -> Option<RunRecord> {
        let AttemptQuery { framework_id, task_id, agent_id, at_ms, .. } = self.attempt.clone();
        let launched = self.described.as_deref()?.clone();
        let never_started = was_refused(&self.task.state) || self.task.reason == KILLED_EARLY && is_described;
        // A snapshot repeats old tasks, whose runs may have passed retention.
        if !(never_started || was_lost(&self.task.state)) || self.heard_ms - at_ms > PENDING_TTL_MS {
            return None;
        }
        let labels = launched.labels.iter().map(|(key, value)| Label::new(key.clone(), value.clone()));
        let task = TaskRecord {
            app: if launched.name.is_empty() { String::new() } else { launched.app() },
            name: launched.name.clone(),
            labels: labels.collect(),
            ..self.task.clone()
        };
        let reason = if never_started { UnmeasuredReason::NeverStarted } else { UnmeasuredReason::NotSeen };
        let key = run_key(&format!("{framework_id}\n{task_id}\n{agent_id}\n{at_ms}"));
        Some(RunRecord {
            container_id: format!("no-container-{key:016x}"),
            executor_id: if launched.executor_id.is_empty() { task_id } else { launched.executor_id },
            framework_id,
            agent_id,
            role: launched.role,
            kind: RunKind::NoContainer.into(),
            started_at_ms: self.started_ms.unwrap_or(at_ms),
            end: Some(RunEnd { at_ms, ..RunEnd::default() }),
            unmeasured_reason: reason.into(),
            tasks: vec![task],
            ..RunRecord::default()
        })
    }

    /// The record that tells the run of it. What the agent said of an ending stands.
    pub(crate) fn amendment(&self, found: Attempt) -> Option<RunRecord> {
        let stored = &found.task;
        if stored.ended_at_ms != 0 && stored.state != self.task.state {
            return None;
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
