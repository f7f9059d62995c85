//! Usage added up by account and hour, for chargeback over any number of runs.
//!
//! An account is all the tasks that have the same framework, role, app and labels. Any selection and grouping by
//! those can be answered from accounts, and there are few of them beside the runs.

use std::ops::AddAssign;

use prost::Message;
use sha2::{Digest, Sha256};
use sidelight_proto::ingest::v1::{Allocation, Label, RunKind, RunRecord, TaskRecord};

use super::amounts::{Amounts, RunUse, StepSums};
use super::family::{Family, Routes};
use super::hash::HashMap;
use super::interval::ByRun;
use super::run::Run;
use super::time::{HOUR_MS, SLOT_MS, Span, round_down};

/// Stands for a label's value that would give each run an account of its own.
pub(crate) const VARYING_VALUE: &str = "(varies)";
const MAX_VALUE_BYTES: usize = 128;

/// It is stored.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Account {
    #[prost(string, tag = "1")]
    pub(crate) framework_id: String,
    #[prost(string, tag = "2")]
    role: String,
    #[prost(string, tag = "3")]
    app: String,
    #[prost(message, repeated, tag = "4")]
    labels: Vec<Label>,
}

impl Account {
    /// With no `kept_labels`, it has every label.
    fn of(run: &Run, task: Option<&TaskRecord>, kept_labels: &[String]) -> Self {
        let keep = |label: &Label| match kept_labels {
            [] if is_unique(&label.value) => Some(Label::new(label.key.clone(), VARYING_VALUE)),
            _ => (kept_labels.is_empty() || kept_labels.contains(&label.key)).then(|| label.clone()),
        };
        Self {
            framework_id: run.record.framework_id.clone(),
            role: run.record.role.clone(),
            app: task.map(|task| task.app.clone()).unwrap_or_default(),
            labels: task.into_iter().flat_map(|task| &task.labels).filter_map(keep).collect(),
        }
    }

    /// A hash that no tenant can steer, so that none can book to another's account.
    fn id(&self) -> i64 {
        i64::from_le_bytes(Sha256::digest(self.encode_to_vec()).as_chunks().0[0])
    }

    /// A run that selections and groupings treat as they do every run of this account.
    pub(crate) fn placeholder(self, framework_name: String) -> Run {
        let Self { framework_id, role, app, labels } = self;
        let (tasks, kind) =
            (vec![TaskRecord { app, labels, ..TaskRecord::default() }], RunKind::Command.into());
        let record = RunRecord { framework_id, framework_name, role, tasks, kind, ..RunRecord::default() };
        Run { record, ..Run::default() }
    }
}

/// Whether a value has as many digits as only an id, a hash or a time has, or is a text.
pub(crate) fn is_unique(value: &str) -> bool {
    value.len() > MAX_VALUE_BYTES || value.bytes().filter(u8::is_ascii_digit).count() >= 10
}

/// Usage and allocations, in the order of the stored columns.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Charges(pub(crate) [f64; Self::COLUMNS.len()]);

impl Charges {
    pub(crate) const COLUMNS: [&str; 11] = [
        "present_ms",
        "cpu_ms",
        "rss_ms",
        "cpu_nanos",
        "rss_byte_seconds",
        "measured_core_seconds",
        "measured_byte_seconds",
        "core_seconds",
        "byte_seconds",
        "disk_byte_seconds",
        "gpu_seconds",
    ];

    /// History has no allocations of disk and GPUs, so the run's last one stands for its whole life.
    fn new(used: &Amounts, allocation: Allocation) -> Self {
        let seconds = used.present_ms as f64 / 1e3;
        Self([
            used.present_ms as f64,
            used.cpu_ms as f64,
            used.rss_ms as f64,
            used.cpu_nanos as f64,
            used.rss_byte_seconds,
            used.measured_core_seconds,
            used.measured_byte_seconds,
            used.allocated_core_seconds,
            used.allocated_byte_seconds,
            allocation.disk_bytes() * seconds,
            allocation.gpus() * seconds,
        ])
    }

    /// It has no throttling, and no disk or GPUs.
    pub(crate) fn amounts(&self) -> Amounts {
        let [
            present,
            cpu,
            rss,
            nanos,
            rss_byte_seconds,
            measured_core_seconds,
            measured_byte_seconds,
            cores,
            bytes,
            ..,
        ] = self.0;
        Amounts {
            present_ms: present.round() as u64,
            cpu_ms: cpu.round() as u64,
            rss_ms: rss.round() as u64,
            cpu_nanos: nanos.round() as u64,
            rss_byte_seconds,
            allocated_core_seconds: cores,
            allocated_byte_seconds: bytes,
            measured_core_seconds,
            measured_byte_seconds,
            ..Amounts::default()
        }
    }

    /// In core-seconds and byte-seconds: what was used, and what was allocated while that was known.
    pub(crate) fn used_and_measured(&self) -> [[Option<f64>; 2]; 2] {
        let [present_ms, cpu_ms, rss_ms, nanos, rss, cores, bytes, ..] = self.0;
        let known = |ms: f64, amount: f64| (ms > 0.0 || present_ms == 0.0).then_some(amount);
        [[known(cpu_ms, nanos / 1e9), known(rss_ms, rss)], [known(cpu_ms, cores), known(rss_ms, bytes)]]
    }

    /// Of CPU, memory, disk and GPUs, each times seconds.
    pub(crate) fn allocated(&self) -> [f64; 4] {
        let [.., cores, bytes, disk, gpus] = self.0;
        [cores, bytes, disk, gpus]
    }
}

impl AddAssign for Charges {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, more)| *sum += more);
    }
}

#[derive(Default)]
pub(crate) struct CostSums {
    pub(crate) accounts: HashMap<i64, Account>,
    /// By the start of the hour, and the account's id.
    pub(crate) hours: HashMap<(i64, i64), Charges>,
}

impl CostSums {
    /// Adds a family's `intervals`, which are by run key, as far as they lie `within` a span.
    pub(crate) fn add_intervals(
        &mut self,
        family: &Family,
        intervals: &ByRun,
        within: &Span,
        kept_labels: &[String],
    ) {
        let (step_ms, mut routes) = (if family.is_steady() { HOUR_MS } else { SLOT_MS }, Routes::default());
        let mut take = |start_ms, used: RunUse| {
            self.add(family, &mut routes, &(start_ms..start_ms + step_ms), &used.amounts, kept_labels);
        };
        let mut sums = StepSums::new(step_ms);
        for interval in intervals.get(&family.runs[0].key()).into_iter().flatten() {
            sums.add(interval, within, &mut take);
        }
        sums.flush(take);
    }

    /// Adds what a family's top-level run used in a span of one hour. It is split evenly between the tasks that ran then.
    pub(crate) fn add(
        &mut self,
        family: &Family,
        routes: &mut Routes<i64>,
        span: &Span,
        used: &Amounts,
        kept_labels: &[String],
    ) {
        // Its parent's figures include it.
        if used.present_ms == 0 || family.runs[0].is_nested() {
            return;
        }
        let ids = family.route(routes, span, |runs| {
            let tasks = runs.iter().flat_map(|run| &run.record.tasks);
            let mut accounts: Vec<_> =
                tasks.map(|task| Account::of(runs[0], Some(task), kept_labels)).collect();
            if accounts.is_empty() {
                accounts.push(Account::of(runs[0], None, kept_labels));
            }
            let open = |account: Account| {
                let id = account.id();
                self.accounts.entry(id).or_insert(account);
                id
            };
            accounts.into_iter().map(open).collect()
        });
        let whole = Charges::new(used, family.runs[0].record.allocation.unwrap_or_default());
        let share = Charges(whole.0.map(|amount| amount / ids.len() as f64));
        for id in ids {
            *self.hours.entry((round_down(span.start, HOUR_MS), *id)).or_default() += share;
        }
    }
}
