//! The models that the older endpoints of masters and agents share.

use serde_json::{Value, json};

use super::{list, merged, non_null, v1};
use crate::model::{AgentState, DISK_MB, Identity, PORTS, TaskState};
use crate::task::Resources;

pub(crate) fn resources(resources: Resources) -> Value {
    json!({ "disk": 0.0, "mem": resources.mem, "gpus": 0.0, "cpus": resources.cpus })
}

pub(crate) fn capacity(agent: &AgentState) -> Value {
    merged(
        resources(agent.capacity()),
        json!({ "disk": DISK_MB, "ports": format!("[{}-{}]", PORTS.0, PORTS.1) }),
    )
}

pub(crate) fn labels(labels: &[(String, String)]) -> Option<Value> {
    v1::labels(labels).map(|mut wrapped| wrapped["labels"].take())
}

/// Old versions give a framework one `role`.
pub(crate) fn roles(framework: &Identity, old: bool) -> Value {
    if old { json!({ "role": framework.info.role }) } else { json!({ "roles": [framework.info.role] }) }
}

/// Old versions have no role on a task, and no container id in its statuses.
pub(crate) fn task(task: &TaskState, old: bool) -> Value {
    let statuses = list(&task.statuses, |status| {
        let container = v1::container_status(status).filter(|_| !old);
        non_null(
            json!({ "state": status.state, "timestamp": status.timestamp, "container_status": container }),
        )
    });
    non_null(json!({
        "id": task.task.id,
        "name": task.task.name,
        "framework_id": task.framework.id,
        "executor_id": task.executor_id.as_deref().unwrap_or_default(),
        "slave_id": task.agent_id,
        "state": task.state(),
        "resources": resources(task.task.resources),
        "role": (!old).then_some(&task.framework.info.role),
        "statuses": statuses,
        "labels": labels(&task.task.labels),
    }))
}
