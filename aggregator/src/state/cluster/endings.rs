//! Merges what only the master knows into runs: how tasks ended, and which agents are gone.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use sidelight_mesos::master::Changes;
use sidelight_mesos::task::{Task, is_terminal};
use sidelight_proto::ingest::v1::{RunEnd, RunRecord, TaskRecord};
use sidelight_proto::text::{MAX_TEXT_BYTES, shorten};
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::Finding;

use super::MasterFollower;
use crate::model::error::StoreError;
use crate::model::finding::limit_reached;
use crate::store::amendments::{Attempt, AttemptQuery};

/// Tasks whose newest ending is remembered: twice what a master keeps by default for 50 frameworks.
const MAX_REMEMBERED: usize = 100_000;
/// News that waits for its agent's sidecar. The oldest is given up first.
const MAX_PENDING: usize = MAX_REMEMBERED;
/// How long it is reported that news was given up.
const FINDING_LIFE_MS: i64 = 86_400_000;
/// News that is merged in one transaction.
const MERGE_BATCH: usize = 1_000;
/// How long news waits for a sidecar that is away.
const PENDING_LIFE_MS: i64 = 3_600_000;
/// The agent's and the master's times for one ending differ by less than this.
const SAME_ENDING_MS: i64 = 1_000;

const UNREACHABLE: &str = "TASK_UNREACHABLE";

/// A task that ended, became unreachable, or came back.
#[derive(Debug)]
struct News {
    /// Its time is that of the status.
    attempt: AttemptQuery,
    /// When the attempt began, if the master knows.
    started_ms: Option<i64>,
    task: TaskRecord,
    heard_ms: i64,
}

#[derive(Default)]
pub(super) struct Endings {
    /// By framework id and task id.
    newest: HashMap<(String, String), Arc<News>>,
    arrival_order: VecDeque<(String, String)>,
    /// With whether it was tried while the sidecar was away.
    pending: VecDeque<(Arc<News>, bool)>,
    /// When news was last given up without having been tried.
    given_up_ms: Option<i64>,
    removed_agents: HashSet<String>,
}

impl Endings {
    pub(super) fn note(&mut self, changes: Changes, now_ms: i64) {
        self.removed_agents.extend(changes.removed_agents);
        for task in changes.tasks {
            let key = (task.framework_id.clone(), task.id.clone());
            let Some(news) = News::of(&task, self.newest.get(&key).map(Arc::as_ref), now_ms).map(Arc::new)
            else {
                continue;
            };
            self.pending.push_back((news.clone(), false));
            if self.newest.insert(key.clone(), news).is_none() {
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
        self.given_up_ms.filter(|at_ms| now_ms - at_ms < FINDING_LIFE_MS)?;
        let problem = format!(
            "Over {MAX_PENDING} of the master's reports of ended tasks waited to be stored, and the oldest were given up, so some runs may lack the reason for their end."
        );
        Some(limit_reached(problem, "Check that the store and the sidecars keep up."))
    }

    pub(super) fn newest(&self, framework_id: &str, task_id: &str) -> Option<&TaskRecord> {
        let news = self.newest.get(&(framework_id.to_owned(), task_id.to_owned()))?;
        Some(&news.task).filter(|task| task.ended_at_ms != 0)
    }

    /// Takes the news whose run has been described by now, if it ever will be. News for a silent
    /// agent is given once, and kept for when its sidecar returns.
    fn take_ready(&mut self, service: &MasterFollower, now_ms: i64) -> Vec<Arc<News>> {
        let mut ready = Vec::new();
        self.pending.retain_mut(|(news, was_tried)| {
            if ready.len() == MERGE_BATCH {
                return true;
            }
            let (is_described, is_silent) =
                service.live.by_id(&news.attempt.agent_id).map_or((false, true), |agent| {
                    let agent = agent.lock();
                    (agent.described_until_ms >= news.attempt.at_ms, agent.is_silent(now_ms))
                });
            if is_described || (is_silent && !std::mem::replace(was_tried, true)) {
                ready.push(news.clone());
            }
            !is_described && now_ms - news.heard_ms < PENDING_LIFE_MS
        });
        ready
    }
}

impl News {
    /// What a run should learn from the task, unless `known` has said it already.
    fn of(task: &Task, known: Option<&News>, now_ms: i64) -> Option<Self> {
        let status = task.statuses.last()?;
        let (at_ms, has_ended) = (status.time_ms?, is_terminal(&status.state));
        let is_news = if has_ended || status.state == UNREACHABLE {
            known.is_none_or(|known| {
                at_ms > known.attempt.at_ms || known.is_in_doubt() && known.task.state != status.state
            })
        } else {
            known.is_some_and(News::is_in_doubt)
        };
        is_news.then(|| Self {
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
    fn amendment(&self, found: Attempt) -> Option<RunRecord> {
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

/// Stores all that can be stored by now.
pub(super) async fn merge(service: &MasterFollower) -> Result<(), StoreError> {
    let removed: Vec<String> = service.cluster.endings.lock().removed_agents.iter().cloned().collect();
    for agent_id in removed {
        end_runs(service, agent_id).await?;
    }
    let news = service.cluster.endings.lock().take_ready(service, now_ms());
    let mut unstored = Unstored { service, news };
    store(service, &unstored.news).await?;
    unstored.news.clear();
    Ok(())
}

/// Puts news back in line when its merge fails, or is dropped with the duty.
struct Unstored<'a> {
    service: &'a MasterFollower,
    news: Vec<Arc<News>>,
}

impl Drop for Unstored<'_> {
    fn drop(&mut self) {
        self.service.cluster.endings.lock().pending.extend(self.news.drain(..).map(|news| (news, false)));
    }
}

/// While another aggregator has the duty, news is kept for a takeover, as merging it twice does no
/// harm. Removed agents are only no longer expected.
pub(super) async fn stand_by(service: &MasterFollower) -> Result<(), StoreError> {
    service.cluster.endings.lock().given_up_ms = None;
    let removed: Vec<String> = service.cluster.endings.lock().removed_agents.iter().cloned().collect();
    for agent_id in removed {
        if stop_expecting(service, &agent_id)
            && service.store.live_runs_of(agent_id.clone()).await?.is_empty()
        {
            service.cluster.endings.lock().removed_agents.remove(&agent_id);
        }
    }
    Ok(())
}

/// Drops a removed agent from memory, unless its sidecar is still there.
fn stop_expecting(service: &MasterFollower, agent_id: &str) -> bool {
    let Some(agent) = service.live.by_id(agent_id) else { return true };
    let row = Some(agent.lock())
        .filter(|agent| agent.connection.is_none() && agent.is_silent(now_ms()))
        .map(|agent| agent.row);
    row.inspect(|row| service.live.remove(*row)).is_some()
}

async fn store(service: &MasterFollower, news: &[Arc<News>]) -> Result<(), StoreError> {
    if news.is_empty() {
        return Ok(());
    }
    let found = service.store.find_attempts(news.iter().map(|news| news.attempt.clone()).collect()).await?;
    let amend = |(news, found): (&Arc<News>, Option<Attempt>)| {
        Some(RunRecord { agent_id: news.attempt.agent_id.clone(), ..news.amendment(found?)? })
    };
    let records: Vec<RunRecord> = news.iter().zip(found).filter_map(amend).collect();
    service.store.amend_runs(records.clone()).await?;
    records.into_iter().for_each(|record| service.live.amend(record));
    Ok(())
}

/// Ends a removed agent's runs at their last readings, unless its sidecar is there to do it exactly.
async fn end_runs(service: &MasterFollower, agent_id: String) -> Result<(), StoreError> {
    if !stop_expecting(service, &agent_id) {
        return Ok(());
    }
    let end = |run: crate::model::run::Run| {
        let end = RunEnd { at_ms: run.tally.until_ms.max(run.record.started_at_ms), ..RunEnd::default() };
        RunRecord {
            container_id: run.record.container_id,
            agent_id: agent_id.clone(),
            end: Some(end),
            ..RunRecord::default()
        }
    };
    let records: Vec<RunRecord> =
        service.store.live_runs_of(agent_id.clone()).await?.into_iter().map(end).collect();
    service.store.amend_runs(records.clone()).await?;
    records.into_iter().for_each(|record| service.live.announce(Arc::new(record)));

    // Its tasks are no longer in doubt.
    let mut endings = service.cluster.endings.lock();
    endings.removed_agents.remove(&agent_id);
    endings
        .pending
        .iter_mut()
        .filter(|(news, _)| news.attempt.agent_id == agent_id)
        .for_each(|(_, was_tried)| *was_tried = false);
    Ok(())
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
        assert_eq!(endings.limit_finding(1 + FINDING_LIFE_MS), None);
    }
}
