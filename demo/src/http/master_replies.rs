//! The bodies of the leading master's replies.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::build_info;
use crate::messages::{list, merged, non_null, v0, v1};
use crate::model::{AGENT_CAPABILITIES, FrameworkState, Kind, Offer, Run, Stage, TaskState, USER, version};
use crate::state::State;
use crate::task::Resources;

const HOSTNAME: &str = "127.0.0.1";
const CLUSTER: &str = "stand-in";
const COUNTED_STATES: [&str; 10] = [
    "TASK_STAGING",
    "TASK_STARTING",
    "TASK_RUNNING",
    "TASK_KILLING",
    "TASK_FINISHED",
    "TASK_KILLED",
    "TASK_FAILED",
    "TASK_LOST",
    "TASK_ERROR",
    "TASK_UNREACHABLE",
];

fn registered(state: &State) -> impl Iterator<Item = &FrameworkState> {
    state.frameworks.iter().filter(|framework| framework.removed_at.is_none())
}

fn removed(state: &State) -> impl Iterator<Item = &FrameworkState> {
    state.frameworks.iter().filter(|framework| framework.removed_at.is_some())
}

fn runs<'a>(state: &'a State, framework: &'a FrameworkState) -> impl Iterator<Item = &'a Run> {
    state.runs().filter(|run| run.info.framework.id == framework.identity.id)
}

/// The master knows nothing of command executors.
fn is_known_executor(run: &&Run) -> bool {
    run.stage != Stage::Ended && run.info.executor.kind != Kind::Command
}

fn offered<'a>(offers: impl Iterator<Item = &'a Offer>) -> Resources {
    offers.map(|offer| offer.resources).sum()
}

fn agent(state: &State, index: usize) -> Value {
    let agent = &state.agents[index];
    json!({
        "id": agent.id,
        "hostname": agent.config.hostname,
        "port": agent.port,
        "attributes": {},
        "pid": agent.pid(),
        "registered_time": agent.started_at,
        "resources": v0::capacity(agent),
        "used_resources": v0::resources(agent.charged()),
        "offered_resources": v0::resources(offered(state.offers_on(index))),
        "reserved_resources": {},
        "unreserved_resources": v0::capacity(agent),
        "active": agent.is_up(),
        "deactivated": false,
        "version": version(agent.config.old),
        "capabilities": AGENT_CAPABILITIES,
    })
}

fn framework_summary(state: &State, framework: &FrameworkState) -> Value {
    let id = &framework.identity.id;
    json!({
        "id": id,
        "name": framework.identity.info.name,
        "used_resources": v0::resources(runs(state, framework).map(Run::charged).sum()),
        "offered_resources": v0::resources(offered(state.offers_to(id))),
        "capabilities": ["MULTI_ROLE"],
        "hostname": "",
        "webui_url": "",
        "active": framework.removed_at.is_none(),
        "connected": framework.removed_at.is_none(),
        "recovered": false,
    })
}

fn framework(state: &State, framework: &FrameworkState, old: bool) -> Value {
    let id = &framework.identity.id;
    let tasks =
        |live| list(framework.tasks.iter().filter(|task| task.is_live() == live), |task| v0::task(task, old));
    let held = runs(state, framework).map(Run::charged).chain([offered(state.offers_to(id))]);
    let offers = list(state.offers_to(id), |offer| {
        let (agent_id, resources) = (&state.agents[offer.agent].id, v0::resources(offer.resources));
        json!({ "id": offer.id, "framework_id": id, "slave_id": agent_id, "resources": resources })
    });
    let details = json!({
        "user": USER,
        "failover_timeout": 0.0,
        "checkpoint": framework.identity.info.checkpoint,
        "registered_time": framework.registered_at,
        "unregistered_time": framework.removed_at.unwrap_or_default(),
        "resources": v0::resources(held.sum()),
        "tasks": tasks(true),
        "unreachable_tasks": [],
        "completed_tasks": tasks(false),
        "offers": offers,
        "executors": list(runs(state, framework).filter(is_known_executor), executor),
        "offer_constraints": {},
    });
    merged(merged(framework_summary(state, framework), details), v0::roles(&framework.identity, old))
}

fn executor(run: &Run) -> Value {
    let (info, executor) = (&run.info, &run.info.executor);
    let command = (executor.kind == Kind::Custom).then_some(&executor.startup);
    non_null(json!({
        "executor_id": executor.id,
        "name": executor.name,
        "framework_id": info.framework.id,
        "command": non_null(json!({ "value": command, "argv": [], "uris": [] })),
        "resources": v0::resources(executor.resources),
        "role": info.framework.info.role,
        "type": (executor.kind == Kind::Default).then_some("DEFAULT"),
        "slave_id": info.agent_id,
    }))
}

pub(super) fn frameworks(state: &State, old: bool) -> Value {
    json!({
        "frameworks": list(registered(state), |each| framework(state, each, old)),
        "completed_frameworks": list(removed(state), |each| framework(state, each, old)),
        "unregistered_frameworks": [],
    })
}

pub(super) fn slaves(state: &State) -> Value {
    let agents = list(state.agents.iter().enumerate(), |(index, each)| {
        let full = json!({
            "reserved_resources_full": {},
            "unreserved_resources_full": v1::capacity(each, &json!({ "role": "*" })),
            "used_resources_full": v1::allocated_on(each),
            "offered_resources_full": v1::offered(state.offers_on(index)),
        });
        merged(agent(state, index), full)
    });
    json!({ "slaves": agents, "recovered_slaves": [] })
}

pub(super) fn state(state: &State, old: bool) -> Value {
    let port = state.master_ports[state.leader];
    let pid = format!("master@{HOSTNAME}:{port}");
    let active = state.agents.iter().filter(|agent| agent.is_up()).count();
    let own = json!({
        "start_time": state.started_at,
        "elected_time": state.started_at,
        "id": state.master_id,
        "pid": pid,
        "hostname": HOSTNAME,
        "capabilities": ["AGENT_UPDATE"],
        "activated_slaves": active as f64,
        "deactivated_slaves": (state.agents.len() - active) as f64,
        "unreachable_slaves": 0.0,
        "leader": pid,
        "leader_info": (!old).then(|| json!({ "id": state.master_id, "pid": pid, "port": port, "hostname": HOSTNAME })),
        "cluster": CLUSTER,
        "flags": { "cluster": CLUSTER, "hostname": HOSTNAME, "port": port.to_string() },
        "slaves": list(0..state.agents.len(), |index| agent(state, index)),
        "recovered_slaves": [],
        "orphan_tasks": [],
    });
    merged(merged(build_info(old), own), frameworks(state, old))
}

/// How many of the tasks are in each state, and under `key` the ids that `owner` gives for them.
fn task_summary<'a>(tasks: Vec<&'a TaskState>, key: &str, owner: fn(&'a TaskState) -> &'a String) -> Value {
    let count = |state| (state, tasks.iter().filter(|task| task.state() == state).count());
    let owners: BTreeSet<_> = tasks.iter().copied().map(owner).collect();
    merged(COUNTED_STATES.map(count).into_iter().collect(), json!({ key: owners }))
}

pub(super) fn state_summary(state: &State) -> Value {
    let agents = list(state.agents.iter().enumerate(), |(index, each)| {
        let tasks =
            registered(state).flat_map(|framework| &framework.tasks).filter(|task| task.agent_id == each.id);
        merged(agent(state, index), task_summary(tasks.collect(), "framework_ids", |task| &task.framework.id))
    });
    let frameworks = list(registered(state), |each| {
        merged(
            framework_summary(state, each),
            task_summary(each.tasks.iter().collect(), "slave_ids", |task| &task.agent_id),
        )
    });
    json!({ "hostname": HOSTNAME, "cluster": CLUSTER, "slaves": agents, "frameworks": frameworks })
}

fn v1_framework(state: &State, framework: &FrameworkState) -> Value {
    let identity = &framework.identity;
    let offers = state.offers_to(&identity.id).map(|offer| v1::offer(offer, &state.agents[offer.agent]));
    let allocated =
        v1::totals(runs(state, framework).map(|run| (identity.info.role.as_str(), run.charged())));
    let resources = json!({
        "offers": v1::unless_empty(offers.collect()),
        "allocated_resources": v1::unless_empty(allocated),
        "offered_resources": v1::unless_empty(v1::offered(state.offers_to(&identity.id))),
        "offer_constraints": {},
    });
    merged(v1::framework(framework), resources)
}

pub(super) fn get_state(state: &State) -> Value {
    let all_tasks = state.frameworks.iter().flat_map(|framework| &framework.tasks);
    let tasks = |live| list(all_tasks.clone().filter(|task| task.is_live() == live), v1::task);
    let executors = list(
        state.runs().filter(is_known_executor),
        |run| json!({ "executor_info": v1::executor_info(&run.info), "agent_id": v1::id(&run.info.agent_id) }),
    );
    let agents = list(state.agents.iter().zip(0..), |(each, index)| v1::agent(each, state.offers_on(index)));
    json!({
        "get_tasks": { "tasks": tasks(true), "unreachable_tasks": [], "completed_tasks": tasks(false) },
        "get_executors": { "executors": executors },
        "get_frameworks": {
            "frameworks": list(registered(state), |each| v1_framework(state, each)),
            "completed_frameworks": list(removed(state), |each| v1_framework(state, each)),
        },
        "get_agents": { "agents": agents, "recovered_agents": [] },
    })
}
