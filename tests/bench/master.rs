//! A master that describes the made-up agents: its event stream and its summary, in the shapes of Mesos 1.11.

use std::convert::Infallible;
use std::fmt::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::routing::{get, post};
use futures_util::{StreamExt, stream};
use sidelight_proto::ingest::v1::RunRecord;
use tokio::net::TcpListener;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::fleet::Agents;
use crate::workload::{AGENT_CPUS, AGENT_MEMORY_MB, FRAMEWORKS, framework_id, framework_name, role};

const HEARTBEAT: Duration = Duration::from_secs(15);

pub(crate) struct Master {
    pub(crate) address: SocketAddr,
    _serving: AbortOnDropHandle<std::io::Result<()>>,
}

impl Master {
    pub(crate) async fn start(agents: Arc<Agents>) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let routes =
            Router::new().route("/api/v1", post(subscribe)).route("/master/state-summary", get(summary));
        let (address, serving) = (listener.local_addr()?, axum::serve(listener, routes.with_state(agents)));
        Ok(Self { address, _serving: AbortOnDropHandle::new(tokio::spawn(serving.into_future())) })
    }
}

async fn subscribe(State(agents): State<Arc<Agents>>) -> Body {
    let events = agents.events.subscribe();
    let snapshot = spawn_blocking(move || subscribed(&agents)).await.unwrap_or_default();
    let later = stream::unfold(events, async |mut events| {
        let records = match timeout(HEARTBEAT, events.recv()).await {
            Ok(run) => events_of(&run.ok()?),
            Err(_) => vec![r#"{"type":"HEARTBEAT"}"#.to_owned()],
        };
        Some((stream::iter(records), events))
    });
    let records = stream::iter([snapshot]).chain(later.flatten());
    Body::from_stream(
        records
            .flat_map(|record| stream::iter([format!("{}\n", record.len()), record]))
            .map(Ok::<_, Infallible>),
    )
}

fn subscribed(agents: &Agents) -> String {
    let mut text = r#"{"type":"SUBSCRIBED","subscribed":{"heartbeat_interval_seconds":15.0,"get_state":{"get_tasks":{"tasks":["#.to_owned();
    let mut listed = Vec::new();
    for agent in &agents.all {
        let agent = agent.lock();
        for run in agent.runs() {
            let statuses =
                ["TASK_STARTING", "TASK_RUNNING"].map(|state| status(run, state, run.started_at_ms));
            let _ = write!(text, r#"{{{},"statuses":[{}]}},"#, task(run, "TASK_RUNNING"), statuses.join(","));
        }
        let (identity, capacity) = (agent.identity(), resources(AGENT_CPUS, AGENT_MEMORY_MB, "*"));
        listed.push(format!(
            r#"{{"agent_info":{{"hostname":"{}","port":5051,"resources":{capacity},"id":{{"value":"{}"}}}},"active":true,"version":"1.11.0","total_resources":{capacity}}}"#,
            identity.hostname, identity.agent_id
        ));
    }
    text.pop();
    let framework = |index| {
        let (id, name, role) = (framework_id(index), framework_name(index), role(index));
        format!(
            r#"{{"framework_info":{{"id":{{"value":"{id}"}},"name":"{name}","roles":["{role}"]}},"active":true}}"#
        )
    };
    let (agents, frameworks) =
        (listed.join(","), (0..FRAMEWORKS).map(framework).collect::<Vec<_>>().join(","));
    text + &format!(
        r#"]}},"get_frameworks":{{"frameworks":[{frameworks}]}},"get_agents":{{"agents":[{agents}]}}}}}}}}"#
    )
}

fn events_of(run: &RunRecord) -> Vec<String> {
    let updated = |state: &str, at_ms| {
        let (framework, status) = (&run.framework_id, status(run, state, at_ms));
        format!(
            r#"{{"type":"TASK_UPDATED","task_updated":{{"framework_id":{{"value":"{framework}"}},"status":{status},"state":"{state}"}}}}"#
        )
    };
    match run.end {
        Some(end) => vec![updated("TASK_FINISHED", end.at_ms)],
        None => vec![
            format!(r#"{{"type":"TASK_ADDED","task_added":{{"task":{{{}}}}}}}"#, task(run, "TASK_STAGING")),
            updated("TASK_STARTING", run.started_at_ms),
            updated("TASK_RUNNING", run.started_at_ms),
        ],
    }
}

/// A task's fields, without the braces.
fn task(run: &RunRecord, state: &str) -> String {
    let (task, (cpus, memory_mb)) = (&run.tasks[0], held(run));
    let (label, resources) = (&task.labels[0], resources(cpus, memory_mb, &run.role));
    format!(
        r#""name":"{}","task_id":{{"value":"{}"}},"framework_id":{{"value":"{}"}},"agent_id":{{"value":"{}"}},"state":"{state}","resources":{resources},"labels":{{"labels":[{{"key":"{}","value":"{}"}}]}}"#,
        task.name, task.task_id, run.framework_id, run.agent_id, label.key, label.value
    )
}

fn status(run: &RunRecord, state: &str, at_ms: i64) -> String {
    let RunRecord { executor_id: id, agent_id, container_id, .. } = run;
    format!(
        r#"{{"task_id":{{"value":"{id}"}},"state":"{state}","source":"SOURCE_EXECUTOR","agent_id":{{"value":"{agent_id}"}},"executor_id":{{"value":"{id}"}},"timestamp":{}.{:03},"uuid":"AAAAAAAAAAAAAAAAAAAAAA==","container_status":{{"container_id":{{"value":"{container_id}"}},"network_infos":[{{"ip_addresses":[{{"protocol":"IPv4","ip_address":"127.0.0.1"}}]}}],"executor_pid":125}}}}"#,
        at_ms / 1000,
        at_ms % 1000
    )
}

fn resources(cpus: f64, memory_mb: f64, role: &str) -> String {
    let scalar = |(name, value): (&str, f64)| {
        format!(
            r#"{{"name":"{name}","type":"SCALAR","scalar":{{"value":{value}}},"allocation_info":{{"role":"{role}"}}}}"#
        )
    };
    format!("[{}]", [("cpus", cpus), ("mem", memory_mb)].map(scalar).join(","))
}

/// Cores and MB.
fn held(run: &RunRecord) -> (f64, f64) {
    let allocation = run.allocation.unwrap_or_default();
    (allocation.cpus(), allocation.memory_bytes() / f64::from(1 << 20))
}

async fn summary(State(agents): State<Arc<Agents>>) -> String {
    let describe = move || {
        let (mut listed, mut by_framework) = (Vec::new(), [(0.0, 0.0); FRAMEWORKS]);
        for agent in &agents.all {
            let (agent, mut used) = (agent.lock(), (0.0, 0.0));
            for (framework, run) in agent.runs_by_framework() {
                for sum in [&mut used, &mut by_framework[framework]] {
                    *sum = (sum.0 + held(run).0, sum.1 + held(run).1);
                }
            }
            let identity = agent.identity();
            listed.push(format!(
                r#"{{"id":"{}","hostname":"{}","port":5051,"attributes":{{}},"resources":{{"cpus":{AGENT_CPUS},"mem":{AGENT_MEMORY_MB}}},"used_resources":{{"cpus":{},"mem":{}}},"active":true,"version":"1.11.0"}}"#,
                identity.agent_id, identity.hostname, used.0, used.1
            ));
        }
        let framework = |(index, (cpus, memory_mb)): (usize, (f64, f64))| {
            let (id, name) = (framework_id(index), framework_name(index));
            format!(
                r#"{{"id":"{id}","name":"{name}","used_resources":{{"cpus":{cpus},"mem":{memory_mb}}},"active":true}}"#
            )
        };
        let frameworks: Vec<_> = by_framework.into_iter().enumerate().map(framework).collect();
        format!(
            r#"{{"cluster":"benchmark","slaves":[{}],"frameworks":[{}]}}"#,
            listed.join(","),
            frameworks.join(",")
        )
    };
    spawn_blocking(describe).await.unwrap_or_default()
}
