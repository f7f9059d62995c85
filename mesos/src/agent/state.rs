//! The agent's frameworks, executors and tasks.

use std::collections::BTreeMap;

use super::Flags;
use crate::http::Problem;
use crate::json::{Document, Object};
use crate::resources::{Resources, attributes};
use crate::task::Task;

/// The reply of `/state`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    /// It is empty until the agent has registered.
    pub agent_id: String,
    pub hostname: String,
    pub version: String,
    /// When the agent's process started.
    pub started_at_ms: Option<i64>,
    pub resources: Resources,
    pub attributes: BTreeMap<String, String>,
    /// ACLs can hide the flags.
    pub flags: Option<Flags>,
    /// This includes frameworks that have nothing left on the agent.
    pub frameworks: Vec<Framework>,
}

/// A framework, with what it runs or ran on this agent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Framework {
    pub id: String,
    pub name: String,
    pub principal: String,
    /// It is empty if the framework has several.
    pub role: String,
    /// Its executors outlive a restart of the agent.
    pub checkpoints: bool,
    pub executors: Vec<Executor>,
}

/// Whose program an executor is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExecutorKind {
    /// Mesos's command or Docker executor, with one task that has the executor's id.
    Command,
    /// Mesos's default executor, whose tasks are nested containers.
    TaskGroup,
    /// The framework's own.
    Custom,
}

impl ExecutorKind {
    /// Tells a command executor by the name that the agent gives it.
    pub fn from_name(executor_name: &str) -> Option<Self> {
        executor_name.starts_with("Command Executor ").then_some(Self::Command)
    }
}

/// One run of an executor.
#[derive(Clone, Debug, PartialEq)]
pub struct Executor {
    pub id: String,
    pub name: String,
    pub container_id: String,
    pub kind: ExecutorKind,
    /// It is empty before Mesos 1.2.
    pub role: String,
    /// Its own resources, and those of its tasks that have not ended.
    pub resources: Resources,
    /// Ended tasks come first, from the oldest, and then launched and queued ones.
    pub tasks: Vec<Task>,
    /// Its container is gone.
    pub completed: bool,
}

impl State {
    /// Reads the reply of `/state`.
    pub fn parse(reply: &Document) -> Result<Self, Problem> {
        let state = reply.root().object();
        if state.text("pid").starts_with("master@") || state.get("slaves").is_list() {
            return Err(Problem::WrongDaemon);
        }
        if !state.get("frameworks").is_list() && !state.text("pid").starts_with("slave") {
            return Err(Problem::NotMesos);
        }
        let frameworks = state.objects("completed_frameworks").chain(state.objects("frameworks"));
        Ok(Self {
            agent_id: state.text("id"),
            hostname: state.text("hostname"),
            version: state.text("version"),
            started_at_ms: state.time_ms("start_time"),
            resources: Resources::from_json(state.get("resources")),
            attributes: attributes(state.get("attributes")),
            flags: state.get("flags").is_object().then(|| Flags::from_json(&state.object("flags"))),
            frameworks: frameworks.filter_map(|entry| framework(&entry)).collect(),
        })
    }

    /// Every executor, with its framework.
    pub fn executors(&self) -> impl Iterator<Item = (&Framework, &Executor)> {
        self.frameworks
            .iter()
            .flat_map(|framework| framework.executors.iter().map(move |run| (framework, run)))
    }
}

fn framework(entry: &Object<'_>) -> Option<Framework> {
    let id = Some(entry.text("id")).filter(|id| !id.is_empty())?;
    let roles: Vec<_> = entry.get("roles").list().collect();
    let completed = entry.objects("completed_executors").filter_map(|entry| executor(&entry, true));
    let live = entry.objects("executors").filter_map(|entry| executor(&entry, false));
    Some(Framework {
        id,
        name: entry.text("name"),
        principal: entry.text("principal"),
        role: if let [role] = roles[..] { role.text() } else { entry.text("role") },
        checkpoints: entry.get("checkpoint").boolean() == Some(true),
        executors: completed.chain(live).collect(),
    })
}

fn executor(entry: &Object<'_>, completed: bool) -> Option<Executor> {
    let (id, container_id, name) = (entry.text("id"), entry.text("container"), entry.text("name"));
    if id.is_empty() || container_id.is_empty() {
        return None;
    }
    let lists = ["completed_tasks", "tasks", "queued_tasks"].into_iter();
    let tasks: Vec<_> =
        lists.flat_map(|list| entry.objects(list)).filter_map(|task| Task::from_json(&task)).collect();
    let kind = match &tasks[..] {
        _ if entry.text("type") == "DEFAULT" => ExecutorKind::TaskGroup,
        [task] if task.id == id && task.executor_id.is_empty() && !task.state.is_empty() => {
            ExecutorKind::Command
        }
        _ => ExecutorKind::from_name(&name).unwrap_or(ExecutorKind::Custom),
    };
    let resources = Resources::from_json(entry.get("resources"));
    Some(Executor { id, name, container_id, kind, role: entry.text("role"), resources, tasks, completed })
}

/// Reads the tasks in the reply of `GET_STATE`.
pub fn parse_tasks(reply: &Document) -> Result<Vec<Task>, Problem> {
    let state = reply.root().object().get("get_state");
    if !state.is_object() {
        return Err(Problem::NotMesos);
    }
    let lists = state.object().object("get_tasks");
    let tasks = lists.fields().flat_map(|(_, list)| list.list());
    Ok(tasks.filter_map(|task| Task::from_json(&task.object())).collect())
}
