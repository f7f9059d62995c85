//! The whole cluster's state, behind one lock, and the changes that can be made to it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::config::Config;
use crate::host::janitor::Janitor;
use crate::messages::v1;
use crate::model::{
    AgentState, EndedRun, ExecutorInfo, FrameworkState, Identity, Kind, Offer, Phase, Run, RunInfo, RunPaths,
    Stage, Subscription, TaskState,
};
use crate::task::{FrameworkInfo, Resources, Status, Task, is_valid_id, now};

// These three are Mesos's defaults.
const MAX_COMPLETED_FRAMEWORKS: usize = 50;
const MAX_COMPLETED_TASKS_PER_FRAMEWORK: usize = 1000;
const MAX_COMPLETED_TASKS_PER_EXECUTOR: usize = 200;
/// This many updates are kept for a scheduler that does not take them. The oldest go first.
const MAX_QUEUED_UPDATES: usize = 4096;
/// The true CPU time of this many ended runs is remembered. The oldest go first.
const MAX_ENDED_RUNS: usize = 4096;

/// What the cluster's handles, servers and threads all hold.
pub(crate) struct Context {
    pub(crate) config: Config,
    pub(crate) state: Mutex<State>,
    /// It is held while directories that runs share are made or collected.
    pub(crate) disk: Mutex<()>,
    pub(crate) janitor: Janitor,
    pub(crate) stopping: CancellationToken,
    /// Each run that may be live has one.
    pub(crate) threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Context {
    /// Changes a run under the lock. For a run that the agent has forgotten it gives the default.
    pub(crate) fn with_run<T: Default>(&self, info: &RunInfo, change: impl FnOnce(&mut Run) -> T) -> T {
        self.state.lock().run_mut(info).map(change).unwrap_or_default()
    }
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) master_id: String,
    pub(crate) started_at: f64,
    pub(crate) master_ports: [u16; 2],
    /// Which of `master_ports` leads.
    pub(crate) leader: usize,
    pub(crate) agents: Vec<AgentState>,
    pub(crate) frameworks: Vec<FrameworkState>,
    pub(crate) offers: Vec<Offer>,
    pub(crate) subscribers: Vec<mpsc::Sender<Value>>,
    /// The type of an event that the master is to leave out once.
    pub(crate) event_to_drop: Option<String>,
    pub(crate) status_notifier: watch::Sender<()>,
    pub(crate) ended_runs: VecDeque<EndedRun>,
    pub(crate) agents_registered: usize,
    pub(crate) frameworks_registered: usize,
    pub(crate) tasks_launched: u64,
}

impl State {
    pub(crate) fn next_agent_id(&mut self) -> String {
        self.agents_registered += 1;
        format!("{}-S{}", self.master_id, self.agents_registered - 1)
    }

    pub(crate) fn framework_mut(&mut self, id: &str) -> Option<&mut FrameworkState> {
        self.frameworks.iter_mut().find(|framework| framework.identity.id == id)
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = &Run> {
        self.agents.iter().flat_map(|agent| &agent.runs)
    }

    pub(crate) fn offers_on(&self, agent: usize) -> impl Iterator<Item = &Offer> {
        self.offers.iter().filter(move |offer| offer.agent == agent)
    }

    pub(crate) fn offers_to(&self, framework_id: &str) -> impl Iterator<Item = &Offer> {
        self.offers.iter().filter(move |offer| offer.framework_id == framework_id)
    }

    pub(crate) fn run_mut(&mut self, info: &RunInfo) -> Option<&mut Run> {
        self.agents[info.agent].runs.iter_mut().find(|run| run.info.container_id == info.container_id)
    }

    /// Sends an event to the master's subscribers, and hangs up on those that are far behind.
    pub(crate) fn publish(&mut self, kind: &str, body: Value) {
        if self.event_to_drop.take_if(|dropped| dropped == kind).is_none() {
            let event = v1::tagged(kind, body);
            self.subscribers.retain(|subscriber| subscriber.try_send(event.clone()).is_ok());
        }
    }

    pub(crate) fn add_framework(&mut self, info: FrameworkInfo) -> Arc<Identity> {
        let id = format!("{}-{:04}", self.master_id, self.frameworks_registered);
        self.frameworks_registered += 1;
        let identity = Arc::new(Identity { id, info });
        let framework = FrameworkState {
            identity: identity.clone(),
            registered_at: now(),
            removed_at: None,
            tasks: Vec::new(),
            updates: VecDeque::new(),
            subscription: None,
        };
        let mut added = v1::framework(&framework);
        added["unregistered_time"] = v1::time(0.0);
        self.publish("FRAMEWORK_ADDED", json!({ "framework": added }));
        self.frameworks.push(framework);
        identity
    }

    pub(crate) fn remove_framework(&mut self, id: &str) {
        let Some(framework) = self.framework_mut(id) else { return };
        framework.removed_at = Some(now());
        framework.subscription = None;
        let info = v1::framework_info(&framework.identity);
        let message = format!("Framework {id} removed");
        let killed = Status::from_master("TASK_KILLED", "REASON_FRAMEWORK_REMOVED", &message);
        self.abandon_runs(|run| run.framework.id == id, &killed);
        self.offers.retain(|offer| offer.framework_id != id);
        self.publish("FRAMEWORK_REMOVED", json!({ "framework_info": info }));
        keep_newest(&mut self.frameworks, MAX_COMPLETED_FRAMEWORKS, |framework| {
            framework.removed_at.is_some()
        });
    }

    /// Leaves the agent starting, with only the executors of frameworks that checkpoint.
    pub(crate) fn restart_agent(&mut self, index: usize) {
        let message = format!("Agent {} disconnected", self.agents[index].config.hostname);
        let lost = Status::from_master("TASK_LOST", "REASON_AGENT_DISCONNECTED", &message);
        self.abandon_runs(|run| run.agent == index && !run.framework.info.checkpoint, &lost);
        let agent = &mut self.agents[index];
        agent.phase = Phase::Starting;
        agent.started_at = now();
        agent.runs.retain(|run| run.info.framework.info.checkpoint);
        agent.runs.iter_mut().for_each(|run| run.limits_known = false);
    }

    /// The master gives up on the tasks of some runs at once. Their processes end a moment later.
    pub(crate) fn abandon_runs(&mut self, chosen: impl Fn(&RunInfo) -> bool, status: &Status) {
        let mut abandoned = Vec::new();
        for run in self.agents.iter_mut().flat_map(|agent| &mut agent.runs).filter(|run| chosen(&run.info)) {
            run.must_destroy = true;
            abandoned.extend(run.tasks.iter().map(|task| (run.info.clone(), task.key)));
        }
        for (run, key) in abandoned {
            self.update(&run, key, status.clone());
        }
    }

    /// Takes tasks on, or refuses them all. Returns the run if they need a new one.
    pub(crate) fn admit(
        &mut self,
        framework: &Arc<Identity>,
        agent: usize,
        executor: ExecutorInfo,
        tasks: Vec<Task>,
    ) -> Option<Arc<RunInfo>> {
        let agent_id = self.agents[agent].id.clone();
        let running = self.agents[agent].runs.iter().position(|run| {
            run.stage != Stage::Ended
                && executor.kind != Kind::Command
                && (run.info.executor.kind, &run.info.executor.id) == (executor.kind, &executor.id)
                && run.info.framework.id == framework.id
        });
        if let Some(error) = self.validate(framework, agent, &executor, running.is_none(), &tasks) {
            let error =
                Status { agent_id, ..Status::from_master("TASK_ERROR", "REASON_TASK_INVALID", &error) };
            for task in tasks {
                self.deliver(&framework.id, Status { task_id: task.id, ..error.clone() });
            }
            return None;
        }
        let tasks: Vec<_> =
            tasks.into_iter().map(|task| self.add_task(framework, &agent_id, &executor, task)).collect();
        let host = &mut self.agents[agent];
        if let Some(position) = running {
            host.runs[position].tasks.extend(tasks);
            return None;
        }
        let container_id = Uuid::new_v4().to_string();
        let paths = RunPaths::new(host, framework, &executor.id, &container_id);
        let info = Arc::new(RunInfo {
            container_id,
            agent,
            agent_id,
            framework: framework.clone(),
            executor,
            paths,
        });
        host.runs.push(Run {
            info: info.clone(),
            stage: Stage::Pending,
            helper_pid: None,
            tasks,
            nested: Vec::new(),
            limits_known: true,
            kills: Vec::new(),
            must_destroy: false,
        });
        Some(info)
    }

    /// Why Mesos would refuse the launch, if it would.
    fn validate(
        &self,
        framework: &Identity,
        agent: usize,
        executor: &ExecutorInfo,
        executor_is_new: bool,
        tasks: &[Task],
    ) -> Option<String> {
        if let Some(id) = tasks.iter().map(|task| &task.id).chain([&executor.id]).find(|id| !is_valid_id(id))
        {
            return Some(format!("ID '{id}' is invalid"));
        }
        let live = self.runs().flat_map(|run| &run.tasks).filter(|task| task.is_live());
        let mut duplicates = live.filter(|live| live.framework.id == framework.id).map(|live| &live.task.id);
        if let Some(id) = duplicates.find(|id| tasks.iter().any(|task| task.id == **id)) {
            return Some(format!("Task has duplicate ID: {id}"));
        }
        if tasks.iter().any(|task| task.resources.cpus <= 0.0 && task.resources.mem <= 0.0) {
            return Some("Task uses no resources".to_owned());
        }
        let own = (executor_is_new && executor.kind != Kind::Command).then_some(executor.resources);
        let needed: Resources = tasks.iter().map(|task| task.resources).chain(own).sum();
        let free = self.agents[agent].capacity().without(self.agents[agent].charged());
        (!free.covers(needed)).then(|| {
            format!(
                "Total resources cpus:{}; mem:{} required by task and its executor is more than available \
                 cpus:{}; mem:{}",
                needed.cpus, needed.mem, free.cpus, free.mem
            )
        })
    }

    fn add_task(
        &mut self,
        framework: &Arc<Identity>,
        agent_id: &str,
        executor: &ExecutorInfo,
        task: Task,
    ) -> TaskState {
        self.tasks_launched += 1;
        let task = TaskState {
            key: self.tasks_launched,
            task: Arc::new(task),
            framework: framework.clone(),
            agent_id: agent_id.to_owned(),
            executor_id: (executor.kind != Kind::Command).then(|| executor.id.clone()),
            queued: true,
            statuses: Vec::new(),
        };
        self.publish("TASK_ADDED", json!({ "task": v1::task(&task) }));
        if let Some(framework) = self.framework_mut(&framework.id) {
            framework.tasks.push(task.clone());
        }
        task
    }

    pub(crate) fn kill(&mut self, framework_id: &str, task_id: &str) {
        let runs = self.agents.iter_mut().flat_map(|agent| &mut agent.runs);
        for run in runs.filter(|run| run.info.framework.id == framework_id) {
            if let Some(task) = run.tasks.iter().find(|task| task.task.id == task_id && task.is_live()) {
                run.kills.push(task.key);
            }
        }
    }

    /// Passes a live task's update from its agent through the master to its scheduler.
    pub(crate) fn update(&mut self, info: &RunInfo, key: u64, mut status: Status) -> Option<Status> {
        let run = self.run_mut(info)?;
        let task = run.tasks.iter_mut().find(|task| task.key == key && task.is_live())?;
        status.task_id = task.task.id.clone();
        status.agent_id = info.agent_id.clone();
        status.executor_id = match status.source {
            "SOURCE_MASTER" => task.executor_id.clone(),
            _ => Some(info.executor.id.clone()),
        };
        task.statuses.push(status.clone());
        run.limits_known |= status.is_terminal();
        keep_newest(&mut run.tasks, MAX_COMPLETED_TASKS_PER_EXECUTOR, |task| !task.is_live());

        let framework_id = &info.framework.id;
        if let Some(framework) = self.framework_mut(framework_id) {
            for task in framework.tasks.iter_mut().filter(|task| task.key == key) {
                task.statuses.push(status.clone());
            }
            keep_newest(&mut framework.tasks, MAX_COMPLETED_TASKS_PER_FRAMEWORK, |task| !task.is_live());
        }
        let event = json!({ "framework_id": v1::id(framework_id), "status": v1::status(&status), "state": status.state });
        self.publish("TASK_UPDATED", event);
        self.deliver(framework_id, status.clone());
        Some(status)
    }

    pub(crate) fn deliver(&mut self, framework_id: &str, status: Status) {
        if let Some(framework) = self.framework_mut(framework_id) {
            if framework.updates.len() == MAX_QUEUED_UPDATES {
                framework.updates.pop_front();
            }
            framework.queue_update(status);
            self.status_notifier.send_replace(());
        }
    }

    pub(crate) fn record_cpu(&mut self, ended: EndedRun) {
        if self.ended_runs.len() == MAX_ENDED_RUNS {
            self.ended_runs.pop_front();
        }
        self.ended_runs.push_back(ended);
    }

    pub(crate) fn end_run(&mut self, info: &Arc<RunInfo>) {
        if let Some(run) = self.run_mut(info) {
            run.stage = Stage::Ended;
        }
        let known: Vec<_> = self.frameworks.iter().map(|framework| framework.identity.id.clone()).collect();
        let agent = &mut self.agents[info.agent];
        agent.garbage.push((Instant::now(), info.clone()));
        agent.runs.retain(|run| run.stage != Stage::Ended || known.contains(&run.info.framework.id));
        keep_newest(&mut agent.runs, agent.config.max_completed_executors, |run| {
            run.stage == Stage::Ended && run.info.framework.id == info.framework.id
        });
    }
}

impl Subscription {
    pub(crate) fn send(&self, kind: &str, body: Value) {
        // `allocate` removes a framework whose queue is closed or full.
        let _ = self.events.try_send(v1::tagged(kind, body));
    }
}

impl FrameworkState {
    /// Over HTTP, a task's update is held back until its previous one is acknowledged.
    fn queue_update(&mut self, status: Status) {
        if let Some(subscription) = &self.subscription {
            if status.uuid.is_none() || self.updates.iter().all(|held| held.task_id != status.task_id) {
                subscription.send("UPDATE", json!({ "status": v1::status(&status) }));
            }
            if status.uuid.is_none() {
                return;
            }
        }
        self.updates.push_back(status);
    }

    pub(crate) fn acknowledge(&mut self, uuid: Uuid) {
        let position = self.updates.iter().position(|held| held.uuid == Some(uuid));
        let Some(done) = position.and_then(|position| self.updates.remove(position)) else { return };
        if let (Some(subscription), Some(next)) =
            (&self.subscription, self.updates.iter().find(|held| held.task_id == done.task_id))
        {
            subscription.send("UPDATE", json!({ "status": v1::status(next) }));
        }
    }
}

/// Removes the first items that are `counted`, until `limit` of them remain.
fn keep_newest<T>(items: &mut Vec<T>, limit: usize, counted: impl Fn(&T) -> bool) {
    let mut excess = items.iter().filter(|item| counted(item)).count().saturating_sub(limit);
    items.retain(|item| {
        let remove = excess > 0 && counted(item);
        excess -= usize::from(remove);
        !remove
    });
}
