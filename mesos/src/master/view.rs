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
    tasks: HashMap<String, HashMap<String, Box<Held>>>,
    /// The number of the snapshot that comes next. Tasks are updated in place, so no snapshot is held beside the view.
    listing: u64,
}

#[derive(Debug)]
struct Held {
    task: Task,
    /// The newest snapshot that has listed it.
    listing: Option<u64>,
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
        self.tasks.get(framework_id)?.get(task_id).map(|held| &held.task)
    }

    /// Replaces everything, except what was known of agents that a new leader still waits for: their
    /// tasks go on running, and the leader knows nothing of them yet.
    pub fn replace(&mut self, snapshot: Snapshot) -> Changes {
        let changes = self.take_listed(snapshot.tasks);
        let (tasks, listing) = (std::mem::take(&mut self.tasks), self.listing);
        let old = std::mem::replace(self, Self { listing: listing + 1, ..Self::default() });
        self.cluster_name = snapshot.cluster_name.unwrap_or_else(|| old.cluster_name.clone());
        self.frameworks = snapshot.frameworks.into_iter().map(|entry| (entry.id.clone(), entry)).collect();
        for mut agent in snapshot.agents {
            if let Some(known) = old.agents.get(&agent.id).filter(|_| agent.awaited) {
                agent = Agent { active: false, awaited: true, ..known.clone() };
            }
            self.agents.insert(agent.id.clone(), agent);
        }
        for (framework_id, mut of_framework) in tasks {
            let mut is_partly_known = false;
            of_framework.retain(|_, held| {
                let is_awaited = held.listing != Some(listing) && self.is_awaited(&held.task.agent_id);
                is_partly_known |= is_awaited;
                is_awaited || held.listing == Some(listing)
            });
            if let Some(known) = old.frameworks.get(&framework_id).filter(|_| is_partly_known) {
                let framework = self.frameworks.entry(known.id.clone());
                framework.or_insert_with(|| Framework { active: false, ..known.clone() }).allocated =
                    known.allocated;
            }
            if !of_framework.is_empty() {
                self.tasks.insert(framework_id, of_framework);
            }
        }
        changes
    }

    /// Takes some of a snapshot's tasks. The snapshot brings the allocations.
    fn take_listed(&mut self, tasks: Vec<Task>) -> Changes {
        let (mut changes, listing) = (Changes::default(), Some(self.listing));
        for task in tasks {
            let of_framework = self.tasks.get_mut(&task.framework_id);
            let known = of_framework.and_then(|tasks| tasks.get_mut(&task.id));
            if known.as_ref().is_none_or(|known| known.task.state != task.state) {
                changes.tasks.push(task.clone());
            }
            match known {
                _ if !holds_resources(&task) => {}
                Some(known) if known.task == task => known.listing = listing,
                _ => self.insert_task(task, listing),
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
                .is_some_and(|tasks| tasks.values().any(|held| self.is_awaited(&held.task.agent_id)))
        };
        // Only a new leader awaits agents, and looking goes through every task.
        let awaits_any = self.agents.values().any(|agent| agent.awaited);
        let partly_known: HashSet<String> =
            self.frameworks.keys().filter(|id| awaits_any && has_awaited_tasks(id)).cloned().collect();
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
            Event::Listed { tasks, is_first } => {
                // An earlier snapshot may have been cut short.
                self.listing += u64::from(is_first);
                return self.take_listed(tasks);
            }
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
                for held in self.tasks.remove(&id).into_iter().flat_map(HashMap::into_values) {
                    self.update_allocations(&held.task, |total| total - held.task.resources);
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

    fn insert_task(&mut self, task: Task, listing: Option<u64>) {
        let of_framework = self.tasks.entry(task.framework_id.clone()).or_default();
        of_framework.insert(task.id.clone(), Box::new(Held { task, listing }));
    }

    fn allocate(&mut self, task: Task) -> Task {
        if holds_resources(&task) {
            self.update_allocations(&task, |total| total + task.resources);
            self.insert_task(task.clone(), None);
        }
        task
    }

    fn release(&mut self, framework_id: &str, task_id: &str) -> Option<Task> {
        let task = self.tasks.get_mut(framework_id)?.remove(task_id)?.task;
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
