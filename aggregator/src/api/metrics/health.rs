//! The health of the aggregator and the sidecars.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use sidelight_common::process;
use sidelight_proto::ingest::v1::SidecarHealth;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{GapReason, Severity};

use super::family::{MAX_SERIES, MetricFamily};
use crate::model::CallError;
use crate::query::{Queries, runs};
use crate::state::{Agent, Output};

type Figure = (&'static str, &'static str, &'static str, fn(&Agent, i64) -> Option<f64>);

const OF_AGENTS: [Figure; 11] = [
    ("sidecar", "reporting", "1 if it is connected and its data is fresh.", |agent, now| {
        Some(agent.is_reporting(now).into())
    }),
    ("sidecar", "data_age_seconds", "The age of its newest data.", |agent, now| {
        (agent.progress.heard_ms > 0).then(|| (now - agent.progress.heard_ms).max(0) as f64 / 1e3)
    }),
    ("sidecar", "clock_behind_seconds", "How far its clock is behind the aggregator's.", |agent, _| {
        agent.connection.map(|_| agent.skew_ms as f64 / 1e3)
    }),
    ("sidecar", "errors", "Its findings of severity ERROR.", |agent, _| {
        Some(findings(agent, Severity::Error))
    }),
    ("sidecar", "warnings", "Its findings of severity WARNING.", |agent, _| {
        Some(findings(agent, Severity::Warning))
    }),
    ("sidecar", "thinned_samples_total", "Samples that a full spool cost.", |agent, _| {
        Some(agent.status.thinned_samples as f64)
    }),
    ("sidecar", "dropped_runs_total", "Runs that a full spool cost.", |agent, _| {
        Some(agent.status.dropped_runs as f64)
    }),
    ("sidecar", "cpu_seconds_total", "Its own CPU time.", |agent, _| Some(health(agent)?.cpu_seconds)),
    ("sidecar", "resident_bytes", "Its own resident memory.", |agent, _| {
        Some(health(agent)?.resident_bytes? as f64)
    }),
    ("sidecar", "spool_bytes", "Usage that awaits acknowledgement.", |agent, _| {
        Some(health(agent)?.spool_bytes as f64)
    }),
    ("sidecar", "spool_limit_bytes", "What its spool may hold.", |agent, _| {
        Some(health(agent)?.spool_limit_bytes as f64)
    }),
];

pub(super) async fn families(queries: &Queries, output: &Output) -> Result<Vec<MetricFamily>, CallError> {
    let mut families =
        OF_AGENTS.map(|(scope, name, help, _)| MetricFamily { scope, name, help, series: Vec::new() });
    let now = now_ms();
    for agent in queries.live.agents().into_iter().take(MAX_SERIES) {
        let agent = agent.lock();
        let labels =
            Arc::new(vec![("hostname", agent.hostname.clone()), ("agent_id", agent.agent_id.clone())]);
        for (family, (.., figure)) in families.iter_mut().zip(OF_AGENTS) {
            family.series.extend(figure(&agent, now).map(|value| (labels.clone(), value)));
        }
    }

    let crash_loops = runs::crash_loops(queries).await?.into_iter().map(|found| {
        let labels = vec![
            ("framework_id", found.framework_id),
            ("executor_id", found.executor_id),
            ("app", found.app),
        ];
        (Arc::new(labels), found.failures.into())
    });
    let help = "Failures within the last ten minutes of each crash loop.";
    let crash_loops =
        MetricFamily { scope: "", name: "crash_loop_failures", help, series: crash_loops.collect() };

    let version = Arc::new(vec![("version", env!("CARGO_PKG_VERSION").to_owned())]);
    let Queries { store, peers, history, .. } = queries;
    let is_failing = store.write_failure().is_some() || peers.database_error().is_some();
    let batches_read = history.batches_read.load(Ordering::Relaxed) as f64;
    let own = [
        ("store_failing", "1 while commits fail.", Some(is_failing.into())),
        ("blocks_failing", "1 while S3 is out of reach.", Some(store.blocks().failure().is_some().into())),
        ("members", "Aggregators at work on the store.", peers.size().map(|size| size as f64)),
        (
            "batches_read_total",
            "Unsealed batches of usage that queries of history have read.",
            Some(batches_read),
        ),
        ("cpu_seconds_total", "Its own CPU time.", Some(process::cpu_seconds())),
        ("resident_bytes", "Its own resident memory.", process::resident_bytes().map(|n| n as f64)),
    ];
    let info =
        MetricFamily { scope: "aggregator", name: "info", help: "Always 1.", series: vec![(version, 1.0)] };
    let own = own.map(|(name, help, value)| MetricFamily::single("aggregator", name, help, value));
    Ok(families
        .into_iter()
        .chain([crash_loops, info])
        .chain(own)
        .chain(of_output(queries, output).await)
        .collect())
}

async fn of_output(queries: &Queries, output: &Output) -> Vec<MetricFamily> {
    let Queries { config, store, .. } = queries;
    let stored = store.output_state().await.ok().map(|state| state.bytes());
    let counters = *output.counters.lock();
    let figures = [
        ("stored_bytes", "The disk that the archive takes.", stored),
        ("stored_limit_bytes", "The disk that it may take.", Some(config.output_bytes_allowed())),
        ("readers", "Open reads and subscriptions.", Some(output.readers(&config.output))),
        ("readers_limit", "How many may be open.", Some(config.output.max_readers.into())),
        ("damaged_blocks", "Blocks that were found damaged or missing.", Some(output.damage.count())),
        ("received_bytes_total", "Bytes from sidecars, uncompressed.", Some(counters.bytes)),
    ];
    let single = |(name, help, figure): (_, _, Option<u64>)| {
        MetricFamily::single("output", name, help, figure.map(|n| n as f64))
    };
    let by_reason = |(reason, count): (GapReason, u64)| {
        (Arc::new(vec![("reason", reason.as_str_name().to_lowercase())]), count as f64)
    };
    let series = counters.gaps().map(by_reason).collect();
    let help = "Gaps that sidecars reported, or that were made for space.";
    let gaps = MetricFamily { scope: "output", name: "gaps_total", help, series };
    figures.into_iter().map(single).chain([gaps]).collect()
}

/// A sidecar that has gone has no present figures.
fn health(agent: &Agent) -> Option<SidecarHealth> {
    agent.connection.and(agent.health)
}

fn findings(agent: &Agent, severity: Severity) -> f64 {
    agent.status.findings.iter().filter(|finding| finding.severity() == severity).count() as f64
}
