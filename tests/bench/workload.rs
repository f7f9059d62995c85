//! A made-up agent: seeded containers whose counters move as real ones do.

use fastrand::Rng;
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{
    AgentStatus, Allocation, DetailSample, Identity, Label, RunEnd, RunKind, RunRecord, Sample, TaskRecord,
    UsageBatch, UsageHello,
};
use sidelight_proto::time::now_ms;

pub(crate) const CONTAINERS_PER_AGENT: usize = 30;
pub(crate) const AGENT_CPUS: f64 = 64.0;
pub(crate) const AGENT_MEMORY_MB: f64 = 65_536.0;
pub(crate) const FRAMEWORKS: usize = 50;
const APPS: usize = 3000;
/// The chance that a container is replaced in one second: 1% a minute.
const CHURN: f64 = 0.01 / 60.0;
const DETAILS_EVERY_MS: i64 = 10_000;
const PAGE: u64 = 4096;

/// What an agent has made, for checking what was stored.
#[derive(Clone, Default)]
pub(crate) struct Ledger {
    pub(crate) agent_id: String,
    /// The time of its first batch.
    pub(crate) first_ms: i64,
    pub(crate) runs: u64,
    pub(crate) samples: u64,
    pub(crate) cpu_nanos: u64,
}

pub(crate) struct Agent {
    name: String,
    random: Rng,
    containers: Vec<Container>,
    /// Of its newest batch.
    pub(crate) sequence: u64,
    /// Made ahead of its sidecar's start.
    pub(crate) first_batch: Option<UsageBatch>,
    time_ms: i64,
    /// When it last sent details.
    details_ms: i64,
    /// The first batch from this time on replaces a container.
    replacement_ms: i64,
    pub(crate) ledger: Ledger,
}

struct Container {
    record: RunRecord,
    framework: usize,
    /// Its usual use. Each second's lies between half of it and half as much again.
    cores: f64,
    counters: Sample,
    /// The bytes that it had read and written at its last details.
    io_before: [u64; 2],
}

pub(crate) fn framework_name(index: usize) -> String {
    format!("framework-{index}")
}

pub(crate) fn framework_id(index: usize) -> String {
    format!("5f0c1de2-77aa-4a0e-8d55-3c6f1b7e9a10-{index:04}")
}

pub(crate) fn role(framework: usize) -> String {
    format!("role-{}", framework % 10)
}

pub(crate) fn app_name(index: usize) -> String {
    format!("/team/app-{index}")
}

impl Agent {
    pub(crate) fn new(name: String, seed: u64) -> Self {
        let random = Rng::with_seed(seed);
        let ledger =
            Ledger { agent_id: format!("5f0c1de2-77aa-4a0e-8d55-3c6f1b7e9a10-{name}"), ..Ledger::default() };
        Self {
            name,
            random,
            containers: Vec::new(),
            sequence: 0,
            first_batch: None,
            time_ms: 0,
            details_ms: 0,
            replacement_ms: 0,
            ledger,
        }
    }

    pub(crate) fn identity(&self) -> Identity {
        Identity {
            agent_id: self.agent_id(),
            hostname: format!("{}.example.org", self.name),
            state_id: format!("state-of-{}", self.name),
            sidecar_version: "benchmark".into(),
        }
    }

    pub(crate) fn status() -> AgentStatus {
        let memory_bytes = Some(AGENT_MEMORY_MB * f64::from(1 << 20));
        let capacity = Some(Allocation { cpus: Some(AGENT_CPUS), memory_bytes, ..Default::default() });
        AgentStatus { mesos_version: "1.11.0".into(), capacity, ..Default::default() }
    }

    /// The live ones, the oldest first.
    pub(crate) fn runs(&self) -> impl Iterator<Item = &RunRecord> {
        self.containers.iter().map(|container| &container.record)
    }

    pub(crate) fn runs_by_framework(&self) -> impl Iterator<Item = (usize, &RunRecord)> {
        self.containers.iter().map(|container| (container.framework, &container.record))
    }

    pub(crate) fn hello(&self, interval_ms: u32) -> UsageHello {
        let runs = self.runs().cloned().collect();
        UsageHello {
            identity: Some(self.identity()),
            time_ms: now_ms(),
            interval_ms,
            runs,
            ..Default::default()
        }
    }

    /// Moves on to a moment, and gives the batch that a sidecar would send then.
    pub(crate) fn batch(&mut self, time_ms: i64) -> UsageBatch {
        if self.sequence == 0 {
            self.ledger.first_ms = time_ms;
        }
        self.sequence += 1;
        let mut batch = UsageBatch {
            sequence: self.sequence,
            time_ms,
            described_until_ms: time_ms,
            samples: Vec::with_capacity(CONTAINERS_PER_AGENT),
            ..Default::default()
        };
        let seconds = (time_ms - std::mem::replace(&mut self.time_ms, time_ms)) as f64 / 1e3;
        let count = self.containers.len();
        for (index, container) in self.containers.iter_mut().enumerate() {
            self.ledger.cpu_nanos += container.advance(seconds, &mut self.random);
            // A pass over the cgroups takes a millisecond or two.
            batch.samples.push(Sample {
                time_offset_ms: -2 * (count - index) as i64 / count as i64,
                ..container.counters
            });
        }
        self.ledger.samples += count as u64;
        if count == 0 {
            self.details_ms = time_ms;
        } else if time_ms / DETAILS_EVERY_MS != self.details_ms / DETAILS_EVERY_MS {
            let covered_ms = (time_ms - std::mem::replace(&mut self.details_ms, time_ms)) as u32;
            batch.details =
                self.containers.iter_mut().map(|it| it.details(covered_ms, &mut self.random)).collect();
            let all_cpu_ms = AGENT_CPUS as u64 * u64::from(covered_ms);
            let (busy_cpu_ms, all_cpu_ms) = (Some(self.random.u64(..=all_cpu_ms)), Some(all_cpu_ms));
            batch.details.push(DetailSample { run_key: 0, busy_cpu_ms, all_cpu_ms, ..batch.details[0] });
        }
        if time_ms >= self.replacement_ms {
            let wait_seconds = -(1.0 - self.random.f64()).ln() / (CHURN * CONTAINERS_PER_AGENT as f64);
            self.replacement_ms = time_ms + (wait_seconds * 1e3) as i64;
            if count > 0 {
                batch.runs.push(self.containers.remove(self.random.usize(..count)).end(time_ms));
            }
        }
        while self.containers.len() < CONTAINERS_PER_AGENT {
            let container = self.launch(time_ms);
            batch.runs.push(container.record.clone());
            batch.samples.push(Sample {
                run_key: container.counters.run_key,
                cpu_nanos: Some(0),
                ..Default::default()
            });
            self.containers.push(container);
        }
        batch
    }

    /// The batch that ends every run, just after the last one that was made.
    pub(crate) fn last_batch(&mut self) -> UsageBatch {
        self.sequence += 1;
        let time_ms = self.time_ms + 1;
        let runs = self.containers.drain(..).map(|container| container.end(time_ms)).collect();
        UsageBatch {
            sequence: self.sequence,
            time_ms,
            described_until_ms: time_ms,
            runs,
            ..Default::default()
        }
    }

    fn agent_id(&self) -> String {
        self.ledger.agent_id.clone()
    }

    fn launch(&mut self, time_ms: i64) -> Container {
        self.ledger.runs += 1;
        let mut uuid = || uuid::Uuid::from_u128(self.random.u128(..)).to_string();
        let (container_id, instance) = (uuid(), uuid());
        let app = self.random.usize(..APPS);
        let (framework, task_id) = (app % FRAMEWORKS, format!("team_app-{app}.{instance}"));
        let (cpus, memory_bytes) = ((1 + app % 8) as f64 / 4.0, (128 + 128 * (app as u64 % 16)) << 20);
        let task = TaskRecord {
            task_id: task_id.clone(),
            name: format!("app-{app}.team"),
            app: app_name(app),
            labels: vec![Label::new("team", format!("team-{}", app % 40))],
            state: "TASK_RUNNING".into(),
            started_at_ms: time_ms,
            ..Default::default()
        };
        let counters = Sample {
            run_key: run_key(&container_id),
            cpu_nanos: Some(0),
            rss_bytes: Some(self.random.u64(memory_bytes / 8..memory_bytes) / PAGE * PAGE),
            cache_bytes: Some(self.random.u64(..8192) * PAGE),
            ..Default::default()
        };
        let record = RunRecord {
            container_id,
            agent_id: self.agent_id(),
            framework_id: framework_id(framework),
            framework_name: framework_name(framework),
            role: role(framework),
            executor_id: task_id,
            kind: RunKind::Command.into(),
            started_at_ms: time_ms,
            allocation: Some(Allocation {
                cpus: Some(cpus),
                memory_bytes: Some(memory_bytes as f64),
                ..Default::default()
            }),
            tasks: vec![task],
            ..Default::default()
        };
        Container { record, framework, cores: cpus * self.random.f64().powi(3), counters, io_before: [0; 2] }
    }
}

impl Container {
    /// Gives the CPU time that it spent.
    fn advance(&mut self, seconds: f64, random: &mut Rng) -> u64 {
        let spent = (self.cores * seconds * (0.5 + random.f64()) * 1e9) as u64;
        let counters = &mut self.counters;
        let add = |counter: &mut Option<u64>, more: i64| {
            *counter = Some(counter.unwrap_or(0).saturating_add_signed(more))
        };
        let mut sometimes = |chance, range| if random.f64() < chance { random.i64(range) } else { 0 };
        add(&mut counters.cpu_nanos, spent as i64);
        add(&mut counters.rss_bytes, sometimes(0.3, -64..65) * PAGE as i64);
        add(&mut counters.cache_bytes, sometimes(0.1, 0..16) * PAGE as i64);
        add(&mut counters.cpu_periods, (seconds * 10.0).round() as i64);
        add(&mut counters.cpu_throttled_periods, sometimes(0.02, 1..4));
        add(&mut counters.io_read_bytes, sometimes(0.02, 1..64) * PAGE as i64);
        add(&mut counters.io_write_bytes, sometimes(0.1, 1..64) * PAGE as i64);
        counters.total_bytes = counters.rss_bytes.zip(counters.cache_bytes).map(|(rss, cache)| rss + cache);
        spent
    }

    /// It waits for a CPU for up to a twentieth of the time that it runs, and now and then for I/O.
    fn details(&mut self, covered_ms: u32, random: &mut Rng) -> DetailSample {
        let (counters, io) =
            (&self.counters, [self.counters.io_read_bytes(), self.counters.io_write_bytes()]);
        let before = std::mem::replace(&mut self.io_before, io);
        DetailSample {
            run_key: counters.run_key,
            covered_ms,
            unreclaimable_bytes: counters.rss_bytes,
            working_set_bytes: Some(counters.rss_bytes() + counters.cache_bytes() / 4),
            swap_bytes: Some(0),
            cpu_wait_ms: Some((self.cores * f64::from(covered_ms) * random.f64() / 20.0) as u64),
            memory_wait_ms: Some(0),
            io_wait_ms: Some(if io[0] > before[0] { random.u64(1..20) } else { 0 }),
            refaults: Some(0),
            memory_limit_hits: Some(0),
            io_read_bytes: Some(io[0] - before[0]),
            io_write_bytes: Some(io[1] - before[1]),
            ..DetailSample::default()
        }
    }

    fn end(mut self, at_ms: i64) -> RunRecord {
        for task in &mut self.record.tasks {
            (task.state, task.ended_at_ms) = ("TASK_FINISHED".into(), at_ms);
        }
        let end = RunEnd {
            at_ms,
            cpu_nanos: self.counters.cpu_nanos,
            cpu_exact: true,
            exit_code: Some(0),
            ..RunEnd::default()
        };
        RunRecord { end: Some(end), ..self.record }
    }
}
