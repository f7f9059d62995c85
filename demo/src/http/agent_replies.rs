//! The bodies of an agent's replies.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::build_info;
use crate::config::Clusterd;
use crate::host::processes::ProcessTable;
use crate::messages::{list, merged, non_null, v0, v1};
use crate::model::{
    AGENT_CAPABILITIES, AgentState, Kind, LAUNCHER_DIR, NestedContainer, Phase, Run, Stage, TaskState, USER,
};
use crate::task::{Resources, now};

pub(super) fn flags(agent: &AgentState) -> Value {
    let config = &agent.config;
    let (authenticate, cgroups) =
        (config.credentials.is_some().to_string(), config.cgroups_hierarchy.as_ref());
    non_null(json!({
        "authenticate_http_readonly": authenticate,
        "authenticate_http_readwrite": authenticate,
        "cgroups_enable_cfs": "false",
        "cgroups_hierarchy": cgroups.map_or("/sys/fs/cgroup".into(), |path| path.to_string_lossy()),
        "cgroups_root": "mesos",
        "container_logger": config.rotation.map(|_| "org_apache_mesos_LogrotateContainerLogger"),
        "containerizers": if config.clusterd.is_some() { "docker,mesos" } else { "mesos" },
        "gc_delay": format!("{}secs", config.gc_delay.as_secs_f64()),
        "hostname": config.hostname,
        "ip": "127.0.0.1",
        "isolation": if cgroups.is_some() { "cgroups/cpu,cgroups/mem" } else { "posix/cpu,posix/mem" },
        "launcher": if cgroups.is_some() { "linux" } else { "posix" },
        "launcher_dir": LAUNCHER_DIR,
        "max_completed_executors_per_framework": config.max_completed_executors.to_string(),
        "port": agent.port.to_string(),
        "runtime_dir": (!config.old).then(|| agent.runtime_dir.to_string_lossy()),
        "switch_user": "false",
        "work_dir": agent.work_dir.to_string_lossy(),
    }))
}

pub(super) fn version_info(agent: &AgentState) -> Value {
    let info = build_info(agent.config.old);
    if agent.config.clusterd.is_some() { merged(info, json!({ "version": "1.11.0" })) } else { info }
}

pub(super) fn metrics(agent: &AgentState) -> Value {
    json!({
        "slave/cpus_total": agent.config.cpus,
        "slave/cpus_used": agent.charged().cpus,
        "slave/executors_running": at_stage(&agent.runs, Stage::Live).count() as f64,
        "slave/mem_total": agent.config.memory_mb,
        "slave/mem_used": agent.charged().mem,
        "slave/registered": f64::from(agent.is_up()),
        "slave/uptime_secs": now() - agent.started_at,
    })
}

fn at_stage<'a>(runs: impl IntoIterator<Item = &'a Run>, stage: Stage) -> impl Iterator<Item = &'a Run> {
    runs.into_iter().filter(move |run| run.stage == stage)
}

/// The runs of each framework: first those that have an executor here, then those that have none left.
fn by_framework(agent: &AgentState) -> (Vec<Vec<&Run>>, Vec<Vec<&Run>>) {
    let mut frameworks = BTreeMap::<_, Vec<_>>::new();
    for run in agent.runs.iter().filter(|run| run.stage != Stage::Pending) {
        frameworks.entry(&run.info.framework.id).or_default().push(run);
    }
    frameworks.into_values().partition(|runs| runs.iter().any(|run| run.stage == Stage::Live))
}

pub(super) fn state(agent: &AgentState) -> Value {
    let old = agent.config.old;
    let (live, completed) = by_framework(agent);
    let state = json!({
        "start_time": agent.started_at,
        "id": agent.id,
        "pid": agent.pid(),
        "hostname": agent.config.hostname,
        "capabilities": (!old).then_some(AGENT_CAPABILITIES),
        "resources": v0::capacity(agent),
        "reserved_resources": {},
        "unreserved_resources": v0::capacity(agent),
        "reserved_resources_full": {},
        "unreserved_resources_full": v1::capacity(agent, &json!({ "role": "*" })),
        "reserved_resources_allocated": {},
        "unreserved_resources_allocated": v0::resources(at_stage(&agent.runs, Stage::Live).map(Run::resources).sum()),
        "resource_providers": [],
        "attributes": {},
        "master_hostname": "localhost",
        "flags": flags(agent),
        "frameworks": list(live, |runs| framework(&runs, old)),
        "completed_frameworks": list(completed, |runs| framework(&runs, old)),
    });
    merged(version_info(agent), state)
}

fn framework(runs: &[&Run], old: bool) -> Value {
    let framework = &runs[0].info.framework;
    let executors = |stage| list(at_stage(runs.iter().copied(), stage), |run| executor(run, old));
    let model = json!({
        "id": framework.id,
        "name": framework.info.name,
        "user": USER,
        "failover_timeout": 0.0,
        "checkpoint": framework.info.checkpoint,
        "hostname": "",
        "executors": executors(Stage::Live),
        "completed_executors": executors(Stage::Ended),
    });
    merged(model, v0::roles(framework, old))
}

fn executor(run: &Run, old: bool) -> Value {
    let executor = &run.info.executor;
    let tasks = |wanted: fn(&&TaskState) -> bool| run.tasks.iter().filter(wanted);
    non_null(json!({
        "id": executor.id,
        "name": executor.name,
        "source": executor.source(),
        "container": run.info.container_id,
        "directory": run.info.paths.sandbox.to_string_lossy(),
        "resources": v0::resources(run.resources()),
        "role": (!old).then_some(&run.info.framework.info.role),
        "labels": v0::labels(&executor.labels),
        "type": (executor.kind == Kind::Default).then_some("DEFAULT"),
        "tasks": list(tasks(is_launched), |task| v0::task(task, old)),
        "queued_tasks": list(tasks(is_queued), queued_task),
        "completed_tasks": list(tasks(is_completed), |task| v0::task(task, old)),
    }))
}

fn is_queued(task: &&TaskState) -> bool {
    task.is_live() && task.queued
}

fn is_launched(task: &&TaskState) -> bool {
    task.is_live() && !task.queued
}

fn is_completed(task: &&TaskState) -> bool {
    !task.is_live()
}

fn queued_task(task: &TaskState) -> Value {
    let command = json!({ "value": task.task.command, "argv": [], "uris": [] });
    non_null(json!({
        "id": task.task.id,
        "name": task.task.name,
        "slave_id": task.agent_id,
        "resources": v0::resources(task.task.resources),
        "role": task.framework.info.role,
        "command": task.executor_id.is_none().then_some(command),
        "executor_id": task.executor_id,
    }))
}

pub(super) fn get_state(agent: &AgentState) -> Value {
    let listed = agent.runs.iter().filter(|run| run.stage != Stage::Pending);
    let tasks = |wanted: fn(&&TaskState) -> bool| {
        list(listed.clone().flat_map(|run| &run.tasks).filter(wanted), v1::task)
    };
    let executors = |stage| {
        list(at_stage(&agent.runs, stage), |run| json!({ "executor_info": v1::executor_info(&run.info) }))
    };
    let framework =
        |runs: Vec<&Run>| json!({ "framework_info": v1::framework_info(&runs[0].info.framework) });
    let (live, completed) = by_framework(agent);
    json!({
        "get_tasks": {
            "pending_tasks": [],
            "queued_tasks": tasks(is_queued),
            "launched_tasks": tasks(is_launched),
            "terminated_tasks": [],
            "completed_tasks": tasks(is_completed),
        },
        "get_executors": { "executors": executors(Stage::Live), "completed_executors": executors(Stage::Ended) },
        "get_frameworks": { "frameworks": list(live, framework), "completed_frameworks": list(completed, framework) },
    })
}

/// The containers that the agent lists. While it recovers it has found only the first.
fn listed(agent: &AgentState) -> impl Iterator<Item = &Run> {
    at_stage(&agent.runs, Stage::Live).take(if agent.phase == Phase::Recovering { 1 } else { usize::MAX })
}

fn limits(resources: Resources, old: bool) -> Value {
    let bytes = (resources.mem * 1_048_576.0) as u64;
    match old {
        true => json!({ "cpus_limit": resources.cpus, "mem_limit_bytes": bytes }),
        false => {
            json!({ "cpus_soft_limit": resources.cpus, "mem_limit_bytes": bytes, "mem_soft_limit_bytes": bytes })
        }
    }
}

/// The posix isolators add up the processes that exist now, so a child's time goes when it does.
fn statistics(agent: &AgentState, run: &Run, table: &ProcessTable) -> Value {
    let has_timestamp = agent.config.clusterd != Some(Clusterd::WithoutTimestamps);
    let mut statistics = non_null(json!({ "timestamp": has_timestamp.then(now) }));
    let tree = run.helper_pid.filter(|_| agent.is_up()).map_or_else(Vec::new, |pid| table.tree(pid));
    if !tree.is_empty() {
        statistics["cpus_user_time_secs"] =
            tree.iter().map(|process| process.user_seconds).sum::<f64>().into();
        statistics["cpus_system_time_secs"] =
            tree.iter().map(|process| process.system_seconds).sum::<f64>().into();
        statistics["mem_rss_bytes"] = tree.iter().map(|process| process.rss_bytes).sum::<u64>().into();
    }
    if run.limits_known { merged(statistics, limits(run.resources(), agent.config.old)) } else { statistics }
}

fn statistics_entry(agent: &AgentState, run: &Run, table: &ProcessTable) -> Value {
    json!({
        "executor_id": run.info.executor.id,
        "executor_name": run.info.executor.name,
        "framework_id": run.info.framework.id,
        "source": run.info.executor.source(),
        "statistics": statistics(agent, run, table),
    })
}

fn container_status(run: &Run) -> Value {
    non_null(json!({ "container_id": v1::id(&run.info.container_id), "executor_pid": run.helper_pid }))
}

pub(super) fn monitor_statistics(agent: &AgentState, table: &ProcessTable) -> Value {
    list(listed(agent), |run| statistics_entry(agent, run, table))
}

pub(super) fn containers(agent: &AgentState, table: &ProcessTable) -> Value {
    list(listed(agent), |run| {
        let container = json!({ "container_id": run.info.container_id, "status": container_status(run) });
        merged(statistics_entry(agent, run, table), container)
    })
}

/// Null when there are none: Mesos then leaves the whole body out.
pub(super) fn get_containers(agent: &AgentState, table: &ProcessTable, show_nested: bool) -> Value {
    let top_level = listed(agent).map(|run| {
        json!({
            "framework_id": v1::id(&run.info.framework.id),
            "executor_id": v1::id(&run.info.executor.id),
            "executor_name": run.info.executor.name,
            "container_id": v1::id(&run.info.container_id),
            "container_status": container_status(run),
            "resource_statistics": statistics(agent, run, table),
        })
    });
    let parents = listed(agent).filter(|_| show_nested);
    let nested = parents.flat_map(|run| run.nested.iter().map(|nested| nested_container(run, nested)));
    v1::unless_empty(top_level.chain(nested).collect())
        .map_or(Value::Null, |all| json!({ "containers": all }))
}

/// The posix isolators do not measure nested containers.
fn nested_container(run: &Run, nested: &NestedContainer) -> Value {
    let id = v1::container_id(&nested.id, Some(&run.info.container_id));
    json!({
        "container_id": v1::id(&nested.id),
        "container_status": { "container_id": id, "executor_pid": nested.helper_pid },
        "resource_statistics": merged(json!({ "timestamp": now() }), limits(nested.resources, false)),
    })
}
