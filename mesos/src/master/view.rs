//! The cluster as the master last described it, kept current by its events.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::reply::{Agent, Event, Framework, Snapshot, holds_resources};
use crate::resources::Resources;
use crate::task::Task;

/// Agents, frameworks, and the tasks that hold resources.
#[derive(Debug, Default)]
pub struct View {
    cluster_name: String,
    agents: BTreeMap<String, Agent>,
    frameworks: BTreeMap<String, Framework>,
    /// They are keyed by framework id, then task id.
    tasks: HashMap<String, HashMap<String, Task>>,
}

/// What an update says of tasks and agents that others keep records of.
#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    /// Tasks that are new or in a new state. A snapshot repeats those that have ended.
    pub tasks: Vec<Task>,
    /// Agents that are gone for good. One that is only unreachable is not among them.
    pub removed_agents: Vec<String>,
}

impl View {
    /// The master's `--cluster`, or empty.
    pub fn cluster_name(&self) -> &str {
        &self.cluster_name
    }

    /// They are keyed by id.
    pub fn agents(&self) -> &BTreeMap<String, Agent> {
        &self.agents
    }

    /// They are keyed by id.
    pub fn frameworks(&self) -> &BTreeMap<String, Framework> {
        &self.frameworks
    }

    /// How many of a framework's tasks hold resources.
    pub fn task_count(&self, framework_id: &str) -> usize {
        self.tasks.get(framework_id).map_or(0, HashMap::len)
    }

    /// A task that holds resources.
    pub fn task(&self, framework_id: &str, task_id: &str) -> Option<&Task> {
        self.tasks.get(framework_id)?.get(task_id)
    }

    /// Replaces everything, except what was known of agents that a new leader still waits for: their
    /// tasks go on running, and the leader knows nothing of them yet.
    pub fn replace(&mut self, snapshot: Snapshot) -> Changes {
        let old = std::mem::take(self);
        self.cluster_name = snapshot.cluster_name.unwrap_or_else(|| old.cluster_name.clone());
        self.frameworks = snapshot.frameworks.into_iter().map(|entry| (entry.id.clone(), entry)).collect();
        for mut agent in snapshot.agents {
            if let Some(known) = old.agents.get(&agent.id).filter(|_| agent.awaited) {
                agent = Agent { active: false, awaited: true, ..known.clone() };
            }
            self.agents.insert(agent.id.clone(), agent);
        }
        let mut changes = Changes::default();
        for task in snapshot.tasks {
            if old.task(&task.framework_id, &task.id).is_none_or(|known| known.state != task.state) {
                changes.tasks.push(task.clone());
            }
            if holds_resources(&task) {
                self.insert_task(task);
            }
        }
        for task in old.tasks.into_values().flat_map(HashMap::into_values) {
            if self.is_awaited(&task.agent_id) {
                if let Some(known) = old.frameworks.get(&task.framework_id) {
                    let framework = self.frameworks.entry(known.id.clone());
                    framework.or_insert_with(|| Framework { active: false, ..known.clone() }).allocated =
                        known.allocated;
                }
                self.insert_task(task);
            }
        }
        changes
    }

    /// Takes agents, frameworks and allocations from `/state-summary`. No event tells of executors,
    /// or of an agent or framework losing its connection.
    pub fn correct(&mut self, summary: Snapshot) {
        self.cluster_name = summary.cluster_name.unwrap_or_default();
        self.agents.retain(|_, agent| agent.awaited);
        self.agents.extend(summary.agents.into_iter().map(|agent| (agent.id.clone(), agent)));
        let has_awaited_tasks = |id: &&String| {
            self.tasks
                .get(*id)
                .is_some_and(|tasks| tasks.values().any(|task| self.is_awaited(&task.agent_id)))
        };
        let partly_known: HashSet<String> =
            self.frameworks.keys().filter(has_awaited_tasks).cloned().collect();
        let mut old = std::mem::take(&mut self.frameworks);
        for mut framework in summary.frameworks {
            if let Some(known) = old.remove(&framework.id) {
                framework.roles = known.roles;
                if partly_known.contains(&framework.id) {
                    framework.allocated = known.allocated;
                }
            }
            self.frameworks.insert(framework.id.clone(), framework);
        }
        self.frameworks.extend(old.into_iter().filter(|(id, _)| partly_known.contains(id)));
    }

    /// Applies one record of the event stream.
    pub fn apply(&mut self, event: Event) -> Changes {
        let mut changes = Changes::default();
        match event {
            Event::Subscribed { snapshot, .. } => return self.replace(snapshot),
            Event::TaskAdded(task) => {
                self.release(&task.framework_id, &task.id);
                changes.tasks.push(self.allocate(*task));
            }
            Event::TaskUpdated(update) => {
                let task = match self.release(&update.framework_id, &update.id) {
                    Some(task) => merge_update(task, *update),
                    None => *update,
                };
                // Marking an agent as gone shows in nothing but its tasks.
                if task.state == "TASK_GONE_BY_OPERATOR" {
                    self.agents.remove(&task.agent_id);
                    changes.removed_agents.push(task.agent_id.clone());
                }
                changes.tasks.push(self.allocate(task));
            }
            Event::AgentAdded(agent) => drop(self.agents.insert(agent.id.clone(), agent)),
            Event::AgentRemoved(id) => {
                self.agents.remove(&id);
                changes.removed_agents.push(id);
            }
            Event::FrameworkChanged(mut framework) => {
                // Tasks that are known from before a failover are already counted.
                if let Some(known) = self.frameworks.get(&framework.id) {
                    framework.allocated = known.allocated;
                }
                self.frameworks.insert(framework.id.clone(), framework);
            }
            Event::FrameworkRemoved(id) => {
                for task in self.tasks.remove(&id).into_iter().flat_map(HashMap::into_values) {
                    self.update_allocations(&task, |total| total - task.resources);
                }
                self.frameworks.remove(&id);
            }
            Event::Other => {}
        }
        changes
    }

    fn is_awaited(&self, agent_id: &str) -> bool {
        self.agents.get(agent_id).is_some_and(|agent| agent.awaited)
    }

    fn insert_task(&mut self, task: Task) {
        self.tasks.entry(task.framework_id.clone()).or_default().insert(task.id.clone(), task);
    }

    fn allocate(&mut self, task: Task) -> Task {
        if holds_resources(&task) {
            self.update_allocations(&task, |total| total + task.resources);
            self.insert_task(task.clone());
        }
        task
    }

    fn release(&mut self, framework_id: &str, task_id: &str) -> Option<Task> {
        let task = self.tasks.get_mut(framework_id)?.remove(task_id)?;
        self.update_allocations(&task, |total| total - task.resources);
        Some(task)
    }

    fn update_allocations(&mut self, task: &Task, change: impl Fn(Resources) -> Resources) {
        let agent = self.agents.get_mut(&task.agent_id).map(|agent| &mut agent.allocated);
        let framework = self.frameworks.get_mut(&task.framework_id).map(|entry| &mut entry.allocated);
        for total in [agent, framework].into_iter().flatten() {
            *total = change(*total);
        }
    }
}

fn merge_update(mut task: Task, update: Task) -> Task {
    for status in update.statuses {
        // Health checks repeat a state without end.
        task.statuses.retain(|earlier| earlier.state != status.state);
        task.statuses.push(status);
    }
    Task { state: update.state, ..task }
}
