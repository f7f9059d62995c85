//! One day of made-up runs. A store holds that day and copies of it on the days before.

use std::net::SocketAddr;

use anyhow::Result;
use fastrand::Rng;
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{
    Allocation, Identity, Label, RunEnd, RunKind, RunRecord, Sample, TaskRecord, UsageBatch, UsageHello,
};
use sidelight_proto::time::now_ms;

use crate::stream::Stream;
use crate::workload::framework_name;

pub(super) const DAY_MS: i64 = 86_400_000;
const AGENTS: usize = 500;
const FRAMEWORKS: usize = 50;
const APPS: usize = 1000;
const LIVE_RUNS: usize = 1000;
const MASTER_ID: &str = "5f0c1de2-77aa-4a0e-8d55-3c6f1b7e9a10";

pub(super) struct Seed {
    /// Newest first. No two start at the same time.
    pub(super) runs: Vec<SeedRun>,
    /// Every run starts within the day before this time.
    pub(super) until_ms: i64,
}

pub(super) struct SeedRun {
    id: u128,
    pub(super) agent: usize,
    pub(super) app: usize,
    pub(super) started_ms: i64,
    /// A live run is not copied.
    pub(super) ended_ms: Option<i64>,
    pub(super) failed: bool,
    pub(super) cpu_nanos: u64,
    pub(super) rss_bytes: u64,
}

impl Seed {
    pub(super) fn new(ended_runs: usize) -> Self {
        let (mut random, count) = (Rng::with_seed(1), ended_runs + LIVE_RUNS);
        // So long ago that every run has had time to end.
        let until_ms = now_ms() - DAY_MS / 2;
        let mut is_live: Vec<_> = (0..count).map(|index| index < LIVE_RUNS).collect();
        random.shuffle(&mut is_live);
        let run = |(index, is_live): (i64, bool)| {
            let started_ms = until_ms - index * (DAY_MS / count as i64);
            // From a second to nine hours, with as many in each doubling.
            let length_ms = (1e3 * (15.0 * random.f64()).exp2()) as i64;
            SeedRun {
                id: random.u128(..),
                agent: random.usize(..AGENTS),
                app: random.usize(..APPS),
                started_ms,
                ended_ms: (!is_live).then_some(started_ms + length_ms),
                failed: !is_live && random.u8(..20) == 0,
                cpu_nanos: random.u64(..length_ms as u64 * 1_000_000),
                rss_bytes: random.u64(1 << 20..1 << 30),
            }
        };
        Self { runs: (1..).zip(is_live).map(run).collect(), until_ms }
    }

    /// Reports the runs, each with one sample, as their agents' sidecars would.
    pub(super) async fn report(&self, address: SocketAddr) -> Result<()> {
        self.send(address, now_ms(), false).await
    }

    /// Each has a sample at its start too, so that it leaves history.
    pub(super) async fn report_lives(&self, address: SocketAddr) -> Result<()> {
        self.send(address, self.until_ms + DAY_MS / 24, true).await
    }

    async fn send(&self, address: SocketAddr, time_ms: i64, with_starts: bool) -> Result<()> {
        for agent in 0..AGENTS {
            let identity = Identity {
                agent_id: agent_id(agent),
                hostname: hostname(agent),
                state_id: format!("state-{agent}"),
                sidecar_version: "benchmark".into(),
            };
            let hello = UsageHello {
                identity: Some(identity),
                time_ms: now_ms(),
                interval_ms: 1000,
                ..Default::default()
            };
            let mut batch = UsageBatch { sequence: 1, time_ms, ..Default::default() };
            for run in self.runs.iter().filter(|run| run.agent == agent) {
                batch.runs.push(run.record(0));
                let sample = |at_ms: i64, cpu_nanos| Sample {
                    run_key: run_key(&run.container_id(0)),
                    time_offset_ms: at_ms - time_ms,
                    cpu_nanos: Some(cpu_nanos),
                    rss_bytes: Some(run.rss_bytes),
                    ..Default::default()
                };
                batch.samples.extend(with_starts.then(|| sample(run.started_ms, 0)));
                batch.samples.push(sample(run.ended_ms.unwrap_or(time_ms), run.cpu_nanos));
            }
            let mut stream = Stream::open(address, hello).await?;
            stream.send(batch)?;
            while stream.committed().await? < 1 {}
        }
        Ok(())
    }
}

impl SeedRun {
    pub(super) fn framework(&self) -> usize {
        self.app % FRAMEWORKS
    }

    pub(super) fn app_name(&self) -> String {
        format!("/team/app-{}", self.app)
    }

    pub(super) fn container_id(&self, days_back: i64) -> String {
        self.uuid(2 * days_back)
    }

    pub(super) fn task_id(&self, days_back: i64) -> String {
        format!("team_app-{}.{}", self.app, self.uuid(2 * days_back + 1))
    }

    /// Copies' ids are spread as widely as random ones, so that they share no pages of an index.
    fn uuid(&self, number: i64) -> String {
        let spread = (number as u128).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
        uuid::Uuid::from_u128(self.id ^ spread).to_string()
    }

    pub(super) fn record(&self, days_back: i64) -> RunRecord {
        let started_at_ms = self.started_ms - days_back * DAY_MS;
        let ended_ms = self.ended_ms.map(|ended_ms| ended_ms - days_back * DAY_MS);
        let state = match ended_ms {
            None => "TASK_RUNNING",
            Some(_) if self.failed => "TASK_FAILED",
            Some(_) => "TASK_FINISHED",
        };
        let task = TaskRecord {
            task_id: self.task_id(days_back),
            name: format!("app-{}.team", self.app),
            app: self.app_name(),
            labels: vec![Label::new("team", format!("team-{}", self.app % 40))],
            state: state.into(),
            started_at_ms,
            ended_at_ms: ended_ms.unwrap_or(0),
            ..Default::default()
        };
        let end = |at_ms| RunEnd {
            at_ms,
            cpu_nanos: Some(self.cpu_nanos),
            cpu_exact: true,
            exit_code: Some(0),
            ..RunEnd::default()
        };
        RunRecord {
            container_id: self.container_id(days_back),
            agent_id: agent_id(self.agent),
            framework_id: framework_id(self.framework()),
            framework_name: framework_name(self.framework()),
            role: format!("role-{}", self.framework() % 10),
            executor_id: task.task_id.clone(),
            kind: RunKind::Command.into(),
            started_at_ms,
            allocation: Some(Allocation { cpus: Some(1.0), memory_bytes: Some(2e9), ..Default::default() }),
            end: ended_ms.map(end),
            tasks: vec![task],
            ..Default::default()
        }
    }
}

pub(super) fn framework_id(framework: usize) -> String {
    format!("{MASTER_ID}-{framework:04}")
}

pub(super) fn hostname(agent: usize) -> String {
    format!("agent-{agent}.example.org")
}

fn agent_id(agent: usize) -> String {
    format!("{MASTER_ID}-S{agent}")
}
