//! Mesos's messages in the JSON of its v1 APIs.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{list, merged, non_null};
use crate::model::{
    AGENT_CAPABILITIES, AgentState, DISK_MB, FrameworkState, Identity, Kind, LAUNCHER_DIR, Offer, PORTS,
    RunInfo, TaskState, USER, version,
};
use crate::task::{Resources, Status};

/// A reply or an event: its type, and its body under the type's name.
pub(crate) fn tagged(kind: &str, body: Value) -> Value {
    non_null(json!({ "type": kind, kind.to_lowercase(): body }))
}

pub(crate) fn id(value: &str) -> Value {
    json!({ "value": value })
}

pub(crate) fn time(seconds: f64) -> Value {
    json!({ "nanoseconds": (seconds * 1e9) as i64 })
}

/// A list of resources, each with the `extra` fields.
fn resource_list(resources: Resources, extra: &Value) -> Vec<Value> {
    let amounts = [("cpus", resources.cpus), ("mem", resources.mem)];
    amounts
        .into_iter()
        .filter(|(_, value)| *value > 0.0)
        .map(|(name, value)| scalar(name, value, extra))
        .collect()
}

fn scalar(name: &str, value: f64, extra: &Value) -> Value {
    merged(json!({ "name": name, "type": "SCALAR", "scalar": { "value": value } }), extra.clone())
}

fn allocated(resources: Resources, role: &str) -> Vec<Value> {
    resource_list(resources, &json!({ "allocation_info": { "role": role } }))
}

/// The form in the master's totals, which also has the older `role`.
pub(crate) fn totals<'a>(parts: impl Iterator<Item = (&'a str, Resources)>) -> Vec<Value> {
    let mut by_role = std::collections::BTreeMap::<_, Vec<_>>::new();
    parts.for_each(|(role, part)| by_role.entry(role).or_default().push(part));
    let total = |(role, parts): (&str, Vec<Resources>)| {
        resource_list(parts.into_iter().sum(), &json!({ "role": "*", "allocation_info": { "role": role } }))
    };
    by_role.into_iter().flat_map(total).collect()
}

pub(crate) fn capacity(agent: &AgentState, extra: &Value) -> Vec<Value> {
    let ports = json!({ "name": "ports", "type": "RANGES", "ranges": { "range": [{ "begin": PORTS.0, "end": PORTS.1 }] } });
    let mut all = resource_list(agent.capacity(), extra);
    all.extend([scalar("disk", DISK_MB, extra), merged(ports, extra.clone())]);
    all
}

pub(super) fn labels(labels: &[(String, String)]) -> Option<Value> {
    let label = |(key, value): &(String, String)| json!({ "key": key, "value": value });
    (!labels.is_empty()).then(|| json!({ "labels": list(labels, label) }))
}

pub(crate) fn container_id(value: &str, parent: Option<&str>) -> Value {
    non_null(json!({ "value": value, "parent": parent.map(id) }))
}

pub(crate) fn container_status(status: &Status) -> Option<Value> {
    let addresses = json!([{ "ip_addresses": [{ "protocol": "IPv4", "ip_address": "127.0.0.1" }] }]);
    Some(non_null(json!({
        "container_id": container_id(status.container_id.as_ref()?, status.parent_container_id.as_deref()),
        "network_infos": status.executor_pid.map(|_| addresses),
    })))
}

pub(crate) fn status(status: &Status) -> Value {
    let pid = json!({ "executor_pid": status.executor_pid });
    non_null(json!({
        "task_id": id(&status.task_id),
        "state": status.state,
        "message": status.message,
        "source": status.source,
        "reason": status.reason,
        "agent_id": id(&status.agent_id),
        "executor_id": status.executor_id.as_deref().map(id),
        "timestamp": status.timestamp,
        "uuid": status.uuid.map(|uuid| BASE64_STANDARD.encode(uuid)),
        "container_status": container_status(status).map(|container| merged(container, pid)),
    }))
}

pub(crate) fn task(task: &TaskState) -> Value {
    let last = task.statuses.last();
    non_null(json!({
        "name": task.task.name,
        "task_id": id(&task.task.id),
        "framework_id": id(&task.framework.id),
        "executor_id": task.executor_id.as_deref().map(id),
        "agent_id": id(&task.agent_id),
        "state": task.state(),
        "resources": allocated(task.task.resources, &task.framework.info.role),
        "statuses": last.map(|_| list(&task.statuses, status)),
        "status_update_state": last.map(|status| status.state),
        "status_update_uuid": last.and_then(|status| status.uuid).map(|uuid| BASE64_STANDARD.encode(uuid)),
        "labels": labels(&task.task.labels),
    }))
}

pub(crate) fn executor_info(run: &RunInfo) -> Value {
    let executor = &run.executor;
    let common = json!({
        "executor_id": id(&executor.id),
        "framework_id": id(&run.framework.id),
        "resources": allocated(executor.resources, &run.framework.info.role),
        "labels": labels(&executor.labels),
    });
    let own = match executor.kind {
        Kind::Command => json!({
            "command": { "shell": false, "value": format!("{LAUNCHER_DIR}/mesos-executor"), "arguments": ["mesos-executor"] },
            "name": executor.name,
            "source": executor.id,
        }),
        Kind::Custom => json!({ "command": { "value": executor.startup }, "name": executor.name }),
        Kind::Default => json!({ "type": "DEFAULT" }),
    };
    merged(common, own)
}

pub(crate) fn framework_info(framework: &Identity) -> Value {
    json!({
        "user": USER,
        "name": framework.info.name,
        "id": id(&framework.id),
        "failover_timeout": 0.0,
        "checkpoint": framework.info.checkpoint,
        "roles": [framework.info.role],
        "capabilities": [{ "type": "MULTI_ROLE" }],
    })
}

pub(crate) fn framework(framework: &FrameworkState) -> Value {
    non_null(json!({
        "framework_info": framework_info(&framework.identity),
        "active": framework.removed_at.is_none(),
        "connected": framework.removed_at.is_none(),
        "recovered": false,
        "registered_time": time(framework.registered_at),
        "reregistered_time": time(framework.registered_at),
        "unregistered_time": framework.removed_at.map(time),
    }))
}

pub(crate) fn allocated_on(agent: &AgentState) -> Vec<Value> {
    totals(agent.runs.iter().map(|run| (run.info.framework.info.role.as_str(), run.charged())))
}

pub(crate) fn offered<'a>(offers: impl Iterator<Item = &'a Offer>) -> Vec<Value> {
    totals(offers.map(|offer| (offer.role.as_str(), offer.resources)))
}

/// Protobuf has no empty lists.
pub(crate) fn unless_empty(items: Vec<Value>) -> Option<Vec<Value>> {
    (!items.is_empty()).then_some(items)
}

pub(crate) fn agent<'a>(agent: &AgentState, offers: impl Iterator<Item = &'a Offer>) -> Value {
    non_null(json!({
        "agent_info": {
            "hostname": agent.config.hostname,
            "port": agent.port,
            "resources": capacity(agent, &json!({})),
            "id": id(&agent.id),
            "checkpoint": true,
        },
        "active": agent.is_up(),
        "deactivated": false,
        "version": version(agent.config.old),
        "pid": agent.pid(),
        "registered_time": time(agent.started_at),
        "total_resources": capacity(agent, &json!({ "role": "*" })),
        "allocated_resources": unless_empty(allocated_on(agent)),
        "offered_resources": unless_empty(offered(offers)),
        "capabilities": list(AGENT_CAPABILITIES, |kind| json!({ "type": kind })),
    }))
}

pub(crate) fn offer(offer: &Offer, agent: &AgentState) -> Value {
    let address = json!({ "hostname": agent.config.hostname, "ip": "127.0.0.1", "port": agent.port });
    json!({
        "id": id(&offer.id),
        "framework_id": id(&offer.framework_id),
        "agent_id": id(&agent.id),
        "hostname": agent.config.hostname,
        "url": { "scheme": "http", "address": address, "path": "/slave(1)" },
        "resources": allocated(offer.resources, &offer.role),
        "allocation_info": { "role": offer.role },
    })
}
