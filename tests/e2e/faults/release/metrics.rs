//! Plays a sidecar that reports every figure there is, so that every metric has a series.

use regex::Regex;
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::ingest_service_client::IngestServiceClient;
use sidelight_proto::ingest::v1::usage_down::Message::Committed;
use sidelight_proto::ingest::v1::usage_up::Message::{Batch, Hello};
use sidelight_proto::ingest::v1::{
    AgentStatus, Allocation, Identity, RunEnd, RunKind, RunRecord, Sample, SidecarHealth, TaskRecord,
    UsageBatch, UsageHello, UsageUp,
};
use sidelight_proto::time::now_ms;
use sidelight_tests::{http_get, soon};
use tokio_stream::StreamExt;

use super::surface::Surface;
use crate::faults::client::channel;

/// Each metric with its type, and with each of its labels.
pub(super) async fn all(url: &str) -> Surface {
    let identity =
        Identity { agent_id: "a".into(), hostname: "h".into(), state_id: "s".into(), ..Default::default() };
    let hello =
        UsageHello { identity: Some(identity), time_ms: now_ms(), interval_ms: 60_000, ..Default::default() };
    let messages = [Hello(hello), Batch(batch(1)), Batch(batch(2))].map(|it| UsageUp { message: Some(it) });
    let requests = tokio_stream::iter(messages).chain(tokio_stream::pending());
    let mut replies =
        soon(IngestServiceClient::new(channel(url)).push_usage(requests)).await.unwrap().into_inner();
    while soon(replies.message()).await.unwrap().unwrap().message != Some(Committed(2)) {}

    let (_, text) = http_get(&format!("{url}/metrics?tasks=true")).await.unwrap();
    let label = Regex::new(r#"[{,](\w+)=""#).unwrap();
    let mut surface = Surface::new();
    for line in text.lines().filter(|line| !line.starts_with("# HELP")) {
        surface.extend(line.strip_prefix("# TYPE ").map(|metric| format!("metric {metric}")));
        let name = line.split('{').next().unwrap();
        surface.extend(
            label.captures_iter(line).map(|found| format!("metric {name} has the label {}", &found[1])),
        );
    }
    surface
}

/// One run is live, and three of one executor have crashed one after another.
fn batch(sequence: u64) -> UsageBatch {
    let (time_ms, figure) = (now_ms() - 2000 + 1000 * sequence as i64, Some(sequence << 20));
    let [cpus, memory_bytes, disk_bytes] = [Some(1.0), Some(1e9), Some(1e9)];
    let allocation = Some(Allocation { cpus, memory_bytes, disk_bytes, ..Default::default() });
    let run = |(id, ms_ago): (&str, i64)| RunRecord {
        container_id: id.into(),
        agent_id: "a".into(),
        framework_id: "f".into(),
        framework_name: "services".into(),
        executor_id: "e".into(),
        kind: RunKind::Command.into(),
        started_at_ms: time_ms - ms_ago - 5000,
        allocation,
        tasks: vec![TaskRecord { task_id: "t".into(), app: "web".into(), ..Default::default() }],
        end: (id != "live").then(|| RunEnd {
            at_ms: time_ms - ms_ago,
            exit_code: Some(1),
            ..Default::default()
        }),
        ..Default::default()
    };
    let sample = Sample {
        run_key: run_key("live"),
        cpu_nanos: figure,
        rss_bytes: figure,
        cache_bytes: figure,
        disk_bytes: figure,
        cpu_periods: figure,
        cpu_throttled_periods: figure,
        ..Default::default()
    };
    UsageBatch {
        sequence,
        time_ms,
        runs: [("live", 0), ("x", 30_000), ("y", 20_000), ("z", 10_000)].map(run).into(),
        samples: vec![sample],
        status: Some(AgentStatus { capacity: allocation, ..Default::default() }),
        health: Some(SidecarHealth { resident_bytes: figure, ..Default::default() }),
        ..Default::default()
    }
}
