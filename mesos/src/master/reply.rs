//! A master's replies and events, from either API.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use crate::http::Problem;
use crate::json::{Document, Json, Object};
use crate::resources::{Resources, attributes};
use crate::task::{Status, Task, is_terminal};

/// To a master, a resource that is not named is one of which there is none.
const ZERO: Resources =
    Resources { cpus: Some(0.0), memory_bytes: Some(0.0), disk_bytes: Some(0.0), gpus: Some(0.0) };

/// An agent that the master lists.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Agent {
    pub id: String,
    pub hostname: String,
    pub version: String,
    pub attributes: BTreeMap<String, String>,
    /// The master makes offers from it.
    pub active: bool,
    /// A new leader has it from the registry, and waits for it to register again.
    pub awaited: bool,
    pub capacity: Resources,
    /// What tasks and executors hold. It is unknown for an awaited agent that was never seen registered.
    pub allocated: Resources,
}

/// A framework that has not been torn down.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Framework {
    pub id: String,
    pub name: String,
    /// A summary gives none.
    pub roles: Vec<String>,
    pub active: bool,
    /// What its tasks and executors hold.
    pub allocated: Resources,
}

/// The cluster at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    /// Only the older API gives it.
    pub cluster_name: Option<String>,
    pub agents: Vec<Agent>,
    pub frameworks: Vec<Framework>,
    /// Ended tasks come first.
    pub tasks: Vec<Task>,
}

/// A record of the event stream.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// There are no heartbeats before Mesos 1.5.
    Subscribed {
        snapshot: Snapshot,
        heartbeat: Option<Duration>,
    },
    TaskAdded(Box<Task>),
    /// It holds only ids, the newest state, and one status, which can be behind that state.
    TaskUpdated(Box<Task>),
    AgentAdded(Agent),
    AgentRemoved(String),
    /// The framework was added or updated.
    FrameworkChanged(Framework),
    FrameworkRemoved(String),
    /// Tasks of the snapshot that follows, which then lacks them. Only a follower
    /// [with bare tasks](super::Follower::with_bare_tasks) sends these.
    #[doc(hidden)]
    Listed {
        tasks: Vec<Task>,
        is_first: bool,
    },
    /// A heartbeat, or a record that is unknown or malformed.
    Other,
}

impl Event {
    /// Reads one record.
    pub fn parse(record: &Document) -> Self {
        Self::parse_with(record, Task::from_json, Holdings::default())
    }

    /// `held` is of the tasks that have been cut out of a snapshot.
    pub(super) fn parse_with(record: &Document, read_task: ReadTask, held: Holdings) -> Self {
        let record = record.root().object();
        let kind = record.text("type").to_ascii_lowercase();
        let body = record.object(&kind);
        let event = match kind.as_str() {
            "subscribed" => Some(Self::Subscribed {
                snapshot: Snapshot::from_v1(&body.object("get_state"), read_task, held),
                heartbeat: body
                    .number("heartbeat_interval_seconds")
                    .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
                    .filter(|interval| !interval.is_zero()),
            }),
            "task_added" => read_task(&body.object("task")).map(Box::new).map(Self::TaskAdded),
            "task_updated" => updated_task(&body).map(Box::new).map(Self::TaskUpdated),
            "agent_added" => agent(&body.object("agent"))
                .map(|agent| Self::AgentAdded(Agent { allocated: ZERO + agent.allocated, ..agent })),
            "agent_removed" => Some(Self::AgentRemoved(body.id(&["agent_id"]))),
            "framework_added" | "framework_updated" => framework(&body.object("framework"))
                .map(|new| Self::FrameworkChanged(Framework { allocated: ZERO + new.allocated, ..new })),
            "framework_removed" => Some(Self::FrameworkRemoved(body.object("framework_info").id(&["id"]))),
            _ => None,
        };
        event.unwrap_or(Self::Other)
    }
}

impl Snapshot {
    /// Reads the reply of `GET_STATE`, `/state`, `/state-summary`, `/slaves`, `/frameworks` or `/tasks`.
    pub fn parse(reply: &Document) -> Result<Self, Problem> {
        let root = reply.root().object();
        if root.get("get_state").is_object() {
            return Ok(Self::from_v1(&root.object("get_state"), Task::from_json, Holdings::default()));
        }
        let pid = root.text("pid");
        if pid.starts_with("slave") {
            return Err(Problem::WrongDaemon);
        }
        if !["slaves", "frameworks", "tasks"].iter().any(|key| root.get(key).is_list()) {
            return Err(Problem::NotMesos);
        }
        // Before Mesos 1.0 a master that does not lead answers with its own empty state.
        match root.text("leader") {
            leader if leader.is_empty() || pid.is_empty() || leader == pid => {}
            leader => return Err(Problem::Redirected(leader.replace("master@", "//"))),
        }
        if !pid.is_empty() && !root.get("leader").exists() && root.objects("slaves").next().is_none() {
            return Err(Problem::Unavailable);
        }
        Ok(Self::from_v0(&root))
    }

    fn from_v0(root: &Object<'_>) -> Self {
        let frameworks: Vec<_> = root.objects("frameworks").collect();
        let completed: Vec<_> = root.objects("completed_frameworks").collect();
        let mut held = Holdings::default();
        for entry in &frameworks {
            for executor in entry.objects("executors") {
                let resources = Resources::from_json(executor.get("resources"));
                held.add(&executor.id(&["slave_id"]), &entry.text("id"), resources);
            }
        }
        Self {
            cluster_name: Some(root.text("cluster")),
            agents: agents(root, "slaves", "recovered_slaves"),
            frameworks: frameworks.iter().filter_map(framework).collect(),
            tasks: completed
                .iter()
                .chain(&frameworks)
                .chain([root])
                .flat_map(|owner| tasks(owner, Task::from_json))
                .collect(),
        }
        .with_allocations(held)
    }

    fn from_v1(state: &Object<'_>, read_task: ReadTask, mut held: Holdings) -> Self {
        for executor in state.object("get_executors").objects("executors") {
            let info = executor.object("executor_info");
            let resources = Resources::from_json(info.get("resources"));
            held.add(&executor.id(&["agent_id"]), &info.id(&["framework_id"]), resources);
        }
        let frameworks = state.object("get_frameworks").objects("frameworks");
        Self {
            cluster_name: None,
            agents: agents(&state.object("get_agents"), "agents", "recovered_agents"),
            frameworks: frameworks.filter_map(|entry| framework(&entry)).collect(),
            tasks: tasks(&state.object("get_tasks"), read_task).collect(),
        }
        .with_allocations(held)
    }

    /// Where the master does not state an allocation, adds up the tasks and what else is `held`.
    fn with_allocations(mut self, mut held: Holdings) -> Self {
        held.add_tasks(&self.tasks);
        let Holdings { by_agent, by_framework } = held;
        let allocation = |stated: Resources, added: Option<&Resources>| match added {
            Some(added) if stated == Resources::default() => *added,
            _ => ZERO + stated,
        };
        for agent in self.agents.iter_mut().filter(|agent| !agent.awaited) {
            agent.allocated = allocation(agent.allocated, by_agent.get(&agent.id));
        }
        for framework in &mut self.frameworks {
            framework.allocated = allocation(framework.allocated, by_framework.get(&framework.id));
        }
        self
    }
}

/// What tasks and executors hold, by agent id and by framework id.
#[derive(Default)]
pub(super) struct Holdings {
    by_agent: HashMap<String, Resources>,
    by_framework: HashMap<String, Resources>,
}

impl Holdings {
    pub(super) fn add_tasks(&mut self, tasks: &[Task]) {
        for task in tasks.iter().filter(|task| holds_resources(task)) {
            self.add(&task.agent_id, &task.framework_id, task.resources);
        }
    }

    fn add(&mut self, agent_id: &str, framework_id: &str, resources: Resources) {
        for (totals, id) in [(&mut self.by_agent, agent_id), (&mut self.by_framework, framework_id)] {
            let total = totals.entry(id.to_owned()).or_insert(ZERO);
            *total = *total + resources;
        }
    }
}

/// Whether the master charges for the task.
pub(super) fn holds_resources(task: &Task) -> bool {
    !is_terminal(&task.state) && !matches!(task.state.as_str(), "TASK_UNREACHABLE" | "TASK_UNKNOWN")
}

fn tasks<'a>(owner: &Object<'a>, read_task: ReadTask) -> impl Iterator<Item = Task> + use<'a> {
    let lists = ["completed_tasks", "unreachable_tasks", "tasks"].map(|list| owner.objects(list));
    lists.into_iter().flatten().filter_map(move |task| read_task(&task))
}

pub(super) type ReadTask = fn(&Object<'_>) -> Option<Task>;

/// A running task with only its ids, name, role, state, resources and statuses, which takes less than half the memory.
/// Any other is whole, as no agent may ever describe it.
pub(super) fn bare_task(task: &Object<'_>) -> Option<Task> {
    let task = Task::from_json(task)?;
    if task.state != "TASK_RUNNING" {
        return Some(task);
    }
    let Task { id, name, role, framework_id, agent_id, state, resources, mut statuses, .. } = task;
    statuses.shrink_to_fit();
    Some(Task { id, name, role, framework_id, agent_id, state, resources, statuses, ..Task::default() })
}

fn updated_task(body: &Object<'_>) -> Option<Task> {
    let entry = body.object("status");
    let status = Status::from_json(&entry);
    Some(Task {
        id: Some(entry.id(&["task_id"])).filter(|id| !id.is_empty())?,
        framework_id: body.id(&["framework_id"]),
        agent_id: entry.id(&["agent_id"]),
        state: [body.text("state"), status.state.clone()].into_iter().find(|state| !state.is_empty())?,
        statuses: vec![status],
        ..Task::default()
    })
}

fn agents(owner: &Object<'_>, registered: &str, recovered: &str) -> Vec<Agent> {
    let awaited = owner.objects(recovered).filter_map(|info| agent(&info));
    awaited
        .map(|agent| Agent { active: false, awaited: true, ..agent })
        .chain(owner.objects(registered).filter_map(|entry| agent(&entry)))
        .collect()
}

fn agent(entry: &Object<'_>) -> Option<Agent> {
    let nested = entry.object("agent_info");
    let info = if entry.get("agent_info").exists() { &nested } else { entry };
    let total = entry.get("total_resources");
    Some(Agent {
        id: Some(info.id(&["id"])).filter(|id| !id.is_empty())?,
        hostname: info.text("hostname"),
        version: entry.text("version"),
        attributes: attributes(info.get("attributes")),
        active: entry.get("active").boolean() != Some(false)
            && entry.get("deactivated").boolean() != Some(true),
        awaited: false,
        capacity: ZERO + Resources::from_json(if total.exists() { total } else { info.get("resources") }),
        allocated: Resources::from_json(entry.any(&["allocated_resources", "used_resources"])),
    })
}

fn framework(entry: &Object<'_>) -> Option<Framework> {
    let nested = entry.object("framework_info");
    let info = if entry.get("framework_info").exists() { &nested } else { entry };
    let mut roles: Vec<String> = info.get("roles").list().map(Json::text).collect();
    if roles.is_empty() && info.get("role").exists() {
        roles.push(info.text("role"));
    }
    Some(Framework {
        id: Some(info.id(&["id"])).filter(|id| !id.is_empty())?,
        name: info.text("name"),
        roles,
        active: entry.get("active").boolean() != Some(false),
        allocated: Resources::from_json(entry.any(&["allocated_resources", "used_resources"])),
    })
}
