//! Made-up days before the demo's start, so that charts, forecasts, advice and costs have something to go by.
//!
//! They are pushed as a sidecar would push them, for the demo's own agents, frameworks and apps. They also
//! hold what needs cgroups, which the stand-in has no right to: a throttled task, and a kill at a memory limit.

use std::f64::consts::TAU;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use sidelight_demo::{Agent, Cluster, Workload};
use sidelight_proto::dial::Credentials;
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::ingest_service_client::IngestServiceClient;
use sidelight_proto::ingest::v1::usage_up::Message;
use sidelight_proto::ingest::v1::{
    Allocation, Identity, Label, RunEnd, RunKind, RunRecord, Sample, TaskRecord, UsageBatch, UsageHello,
    UsageUp,
};
use sidelight_proto::time::now_ms;

use crate::error::{Error, Result};

pub(super) const DAYS: i64 = 3;
const MINUTE_MS: i64 = 60_000;
const HOUR_MS: i64 = 60 * MINUTE_MS;
const DAY_MS: i64 = 24 * HOUR_MS;
/// Samples are a minute apart in the last hours, which charts show closely, and sparse before.
const DENSE_MS: i64 = 7 * HOUR_MS;
const SPARSE_STEP_MS: i64 = 5 * MINUTE_MS;
/// How long before the end of the past each deployment began and ended. Between them nothing reports, which
/// leaves a hole.
const DEPLOYMENTS: [(i64, i64); 2] = [(DAYS * DAY_MS, 16 * HOUR_MS), (15 * HOUR_MS, 0)];
/// The daily peak comes this long after the start, so that the forecast has a rise to show.
const PEAK_AFTER_MS: i64 = 3 * HOUR_MS;
/// The past ends this long before the start, so that none of it is in the first figures of current use.
pub(super) const ENDS_BEFORE_MS: i64 = 15_000;
const MEGABYTE: f64 = (1 << 20) as f64;

/// One instance of an app of the workload. Each pair is what it is allocated, and what it uses on average.
struct Instance {
    app: &'static str,
    agent: usize,
    cores: (f64, f64),
    megabytes: (f64, f64),
}

const INSTANCES: [Instance; 7] = [
    Instance { app: "/shop/web", agent: 0, cores: (0.1, 0.026), megabytes: (96.0, 28.0) },
    Instance { app: "/shop/web", agent: 1, cores: (0.1, 0.026), megabytes: (96.0, 28.0) },
    Instance { app: "/shop/web", agent: 2, cores: (0.1, 0.026), megabytes: (96.0, 28.0) },
    Instance { app: "/shop/search", agent: 1, cores: (2.0, 0.008), megabytes: (2048.0, 19.0) },
    Instance { app: "/tools/chatty", agent: 2, cores: (0.1, 0.002), megabytes: (32.0, 4.5) },
    Instance { app: "/shop/checkout", agent: 0, cores: (0.3, 0.014), megabytes: (96.0, 20.0) },
    Instance { app: "report", agent: 1, cores: (0.25, 0.025), megabytes: (64.0, 12.0) },
];

/// A short run in the last hours, which has trouble.
struct Incident {
    id: &'static str,
    instance: Instance,
    /// How long before the end of the past it began and ended.
    ago_ms: (i64, i64),
    trouble: Trouble,
}

#[derive(Clone, Copy, PartialEq)]
enum Trouble {
    Throttled,
    OutOfMemory,
}

const INCIDENTS: [Incident; 2] = [
    Incident {
        id: "made-up-thumbnails",
        instance: Instance { app: "thumbnails", agent: 0, cores: (0.1, 0.1), megabytes: (64.0, 30.0) },
        ago_ms: (50 * MINUTE_MS, 10 * MINUTE_MS),
        trouble: Trouble::Throttled,
    },
    Incident {
        id: "made-up-export",
        instance: Instance { app: "export", agent: 2, cores: (0.2, 0.03), megabytes: (128.0, 128.0) },
        ago_ms: (3 * HOUR_MS, 3 * HOUR_MS - 20 * MINUTE_MS),
        trouble: Trouble::OutOfMemory,
    },
];
const QUOTA_PERIOD_MS: i64 = 100;

/// Returns once it is all stored. The real sidecars must start later, or they would be displaced.
pub(super) async fn push(
    cluster: &Cluster,
    workload: &Workload<'_>,
    server: &str,
    credentials: &Credentials,
    until_ms: i64,
) -> Result {
    let (endpoint, bearer) = credentials.load(server).map_err(Error::failure)?;
    let client = IngestServiceClient::with_interceptor(endpoint.connect_lazy(), bearer);
    let pushes = cluster.agents().iter().enumerate().map(|(number, agent)| {
        let messages: Vec<_> = [Message::Hello(hello(agent))]
            .into_iter()
            .chain(batches(workload, agent, number, until_ms).into_iter().map(Message::Batch))
            .map(|message| UsageUp { message: Some(message) })
            .collect();
        let mut client = client.clone();
        async move {
            let mut replies = client.push_usage(stream::iter(messages)).await?.into_inner();
            while replies.next().await.transpose()?.is_some() {}
            Ok::<_, tonic::Status>(())
        }
    });
    let cannot_store = |status: tonic::Status| format!("cannot store the made-up past: {}", status.message());
    try_join_all(pushes).await.map(drop).map_err(|status| Error::failure(cannot_store(status)))
}

fn hello(agent: &Agent) -> UsageHello {
    let identity = Identity {
        agent_id: agent.id(),
        hostname: agent.hostname().to_owned(),
        state_id: format!("made-up-{}", agent.hostname()),
        sidecar_version: env!("CARGO_PKG_VERSION").to_owned(),
    };
    let interval_ms = SPARSE_STEP_MS as u32;
    UsageHello { identity: Some(identity), time_ms: now_ms(), interval_ms, ..UsageHello::default() }
}

fn batches(workload: &Workload, agent: &Agent, agent_number: usize, until_ms: i64) -> Vec<UsageBatch> {
    let mut batches = Vec::new();
    for (deployment, (first_ago_ms, last_ago_ms)) in DEPLOYMENTS.into_iter().enumerate() {
        let step_ms = |ago_ms: i64| if ago_ms > DENSE_MS { SPARSE_STEP_MS } else { MINUTE_MS };
        let next = |ago_ms: &i64| Some(ago_ms - step_ms(*ago_ms)).filter(|ago_ms| *ago_ms >= last_ago_ms);
        let empty_batch = |ago_ms| UsageBatch {
            time_ms: until_ms - ago_ms,
            described_until_ms: until_ms - ago_ms,
            ..UsageBatch::default()
        };
        let mut steps: Vec<_> = std::iter::successors(Some(first_ago_ms), next).map(empty_batch).collect();
        for (index, instance) in INSTANCES.iter().enumerate().filter(|(_, of)| of.agent == agent_number) {
            let id = format!("made-up-{}", deployment * INSTANCES.len() + index + 1);
            instance.simulate(&mut steps, instance.run(&id, workload, agent), until_ms);
        }
        batches.append(&mut steps);
    }
    for incident in INCIDENTS.iter().filter(|incident| incident.instance.agent == agent_number) {
        let after = |ago_ms| batches.partition_point(|batch| batch.time_ms <= until_ms - ago_ms);
        let life = after(incident.ago_ms.0) - 1..after(incident.ago_ms.1);
        incident.simulate(&mut batches[life], incident.instance.run(incident.id, workload, agent), until_ms);
    }
    batches.iter_mut().zip(1..).for_each(|(batch, sequence)| batch.sequence = sequence);
    batches
}

impl Incident {
    /// Writes a healthy run, and then its trouble over that.
    fn simulate(&self, batches: &mut [UsageBatch], mut run: RunRecord, until_ms: i64) {
        let (cores, limit_bytes) = (self.instance.cores, self.instance.megabytes.0 * MEGABYTE);
        let allocation = run.allocation.get_or_insert_default();
        (allocation.cpu_limit, allocation.memory_limit_bytes) = (Some(cores.0), Some(limit_bytes));
        self.instance.simulate(batches, run, until_ms);

        let (started_ms, life_ms) = (until_ms - self.ago_ms.0, self.ago_ms.0 - self.ago_ms.1);
        let cpu_nanos = |age_ms: i64| Some((cores.1 * age_ms as f64 * 1e6) as u64);
        for batch in batches.iter_mut() {
            let (Some(sample), age_ms) = (batch.samples.last_mut(), batch.time_ms - started_ms) else {
                continue;
            };
            sample.cpu_nanos = cpu_nanos(age_ms);
            match self.trouble {
                Trouble::Throttled => {
                    let periods = (age_ms / QUOTA_PERIOD_MS) as u64;
                    (sample.cpu_periods, sample.cpu_throttled_periods) =
                        (Some(periods), Some(periods * 4 / 5));
                }
                Trouble::OutOfMemory => {
                    sample.rss_bytes =
                        Some((limit_bytes * (0.2 + 0.8 * age_ms as f64 / life_ms as f64)) as u64);
                }
            }
        }

        let Some(run) = batches.last_mut().and_then(|batch| batch.runs.last_mut()) else { return };
        run.end.get_or_insert_default().cpu_nanos = cpu_nanos(life_ms);
        run.oom_killed = self.trouble == Trouble::OutOfMemory;
        let (state, reason, exit_code) = match self.trouble {
            Trouble::Throttled => ("TASK_FINISHED", "", 0),
            Trouble::OutOfMemory => ("TASK_FAILED", "REASON_CONTAINER_LIMITATION_MEMORY", 137),
        };
        for task in &mut run.tasks {
            (task.state, task.reason, task.exit_code) = (state.into(), reason.into(), Some(exit_code));
        }
    }
}

impl Instance {
    fn run(&self, id: &str, workload: &Workload, agent: &Agent) -> RunRecord {
        let (framework, name, role) = match self.app.starts_with('/') {
            true => (&workload.marathon, "marathon", "web"),
            false => (&workload.batch, "batch", "analytics"),
        };
        let team = self.app.split('/').nth(1).unwrap_or("data");
        let task = TaskRecord {
            labels: vec![Label { key: "team".to_owned(), value: team.to_owned() }],
            task_id: id.to_owned(),
            name: format!("made-up past of {}", self.app),
            app: self.app.to_owned(),
            state: "TASK_RUNNING".to_owned(),
            ..TaskRecord::default()
        };
        RunRecord {
            container_id: id.to_owned(),
            agent_id: agent.id(),
            framework_id: framework.id().to_owned(),
            framework_name: name.to_owned(),
            role: role.to_owned(),
            executor_id: id.to_owned(),
            kind: RunKind::Command.into(),
            allocation: Some(Allocation {
                cpus: Some(self.cores.0),
                memory_bytes: Some(self.megabytes.0 * MEGABYTE),
                ..Allocation::default()
            }),
            tasks: vec![task],
            ..RunRecord::default()
        }
    }

    /// Starts the run in the first batch, samples it in each, and ends it in the last.
    fn simulate(&self, batches: &mut [UsageBatch], mut run: RunRecord, until_ms: i64) {
        let Some(first) = batches.first_mut() else { return };
        run.started_at_ms = first.time_ms;
        run.tasks.iter_mut().for_each(|task| task.started_at_ms = first.time_ms);
        first.runs.push(run.clone());

        let run_key = run_key(&run.container_id);
        let mut random = fastrand::Rng::with_seed(run_key);
        let (mut cpu_nanos, mut drift, mut before_ms) = (0, 0.0, run.started_at_ms);
        for batch in batches.iter_mut() {
            let daily_cycle = (TAU * (batch.time_ms - until_ms - PEAK_AFTER_MS) as f64 / DAY_MS as f64).cos();
            drift = 0.85 * drift + 0.3 * (random.f64() - 0.5);
            let cores = self.cores.1 * (1.0 + 0.45 * daily_cycle) * (1.0 + drift);
            let megabytes = self.megabytes.1 * (1.0 + 0.08 * daily_cycle + 0.1 * drift);
            cpu_nanos += (cores * (batch.time_ms - before_ms) as f64 * 1e6) as u64;
            before_ms = batch.time_ms;
            batch.samples.push(Sample {
                run_key,
                cpu_nanos: Some(cpu_nanos),
                rss_bytes: Some((megabytes * MEGABYTE) as u64),
                ..Sample::default()
            });
        }

        let Some(last) = batches.last_mut() else { return };
        for task in &mut run.tasks {
            (task.state, task.ended_at_ms) = ("TASK_KILLED".to_owned(), last.time_ms);
            task.message = "Made up for the demo".to_owned();
        }
        run.end = Some(RunEnd { at_ms: last.time_ms, cpu_nanos: Some(cpu_nanos), ..RunEnd::default() });
        last.runs.push(run);
    }
}
