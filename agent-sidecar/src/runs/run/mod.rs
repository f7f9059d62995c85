//! All that the sidecar knows of one run.

mod samples;
mod tasks;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use sidelight_mesos::agent::{ExecutorKind, Framework};
use sidelight_mesos::resources::COMMAND_ALLOWANCE;

use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{Allocation, RunEnd, RunKind, RunRecord, Sample, TaskRecord};
use sidelight_proto::text::{MAX_TEXT_BYTES, shorten};
use sidelight_proto::time::now_ms;
pub(super) use tasks::MAX_TASKS;

use super::allocation::with_enforced;
use super::counter::CpuCounter;
use super::details::RunDetails;
use crate::kernel::{CgroupLimits, FdCache, Probe, Reader};
use crate::limits::LimitLog;

/// What is known of an end that has not been reported yet.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ending {
    pub(super) detected_at: Instant,
    /// This is `None` if nobody saw the moment.
    pub(super) at_ms: Option<i64>,
    pub(super) exit_code: Option<i32>,
    pub(super) exact: bool,
}

/// The moment at which its owner was created.
#[derive(Clone, Copy)]
pub(super) struct CreatedAt(pub(super) Instant);

impl Default for CreatedAt {
    fn default() -> Self {
        Self(Instant::now())
    }
}

#[derive(Default)]
pub(super) struct Run {
    pub(super) key: u64,
    /// The ids of the containers around it, outermost first, and last its own.
    pub(super) chain: Vec<String>,
    /// It has `end` once that has been reported.
    pub(super) record: RunRecord,
    /// The path is relative to the work directory.
    pub(super) sandbox: Option<PathBuf>,
    pub(super) discovered: CreatedAt,
    /// It has a synthetic id, since the agent gave none.
    pub(super) anonymous: bool,
    /// Its task or its cgroup shows that it is the Docker containerizer's.
    pub(super) docker: bool,
    /// This sidecar saw it begin, or listed while its container cannot have been over.
    pub(super) was_seen_live: bool,
    /// Its framework checkpoints, so it outlives a restart of the agent.
    pub(super) is_checkpointed: bool,
    /// It is known only by the sandbox that it left, and is forgotten once it has been reported.
    pub(super) is_history: bool,

    pub(super) probe: Probe,
    pub(super) fd_cache: FdCache,
    pub(super) details: RunDetails,
    /// What the kernel enforced at the last reading. It overrides what follows from the task.
    enforced: CgroupLimits,
    /// The kernel's count of out-of-memory kills was read after its exit.
    pub(super) has_oom_count: bool,
    /// The last sample will come from the exit watch.
    pub(super) watched: bool,
    /// The last attempt to read its CPU time from the kernel failed.
    pub(super) unreadable: bool,
    /// Its pid file names no process that we can confirm.
    pub(super) pid_unconfirmed: bool,
    pub(super) has_runtime_dir: bool,
    pub(super) has_launch: bool,

    pub(super) counter: CpuCounter,
    /// A time at which it had used nothing, if we saw it begin. It becomes the first sample.
    pub(super) baseline_ms: Option<i64>,
    pub(super) last_sample_ms: Option<i64>,
    pub(super) last_rss_bytes: Option<u64>,
    /// Disk and network figures, which only the agent has.
    pub(super) agent_figures: Sample,
    /// The samples that have not been sent yet, each with its time.
    pub(super) samples: Vec<(i64, Sample)>,

    /// The agent has listed it at some time.
    pub(super) listed: bool,
    /// The time since which complete replies have lacked it.
    pub(super) absent_since: Option<Instant>,
    /// The agent says that it is over.
    pub(super) completed: bool,
    pub(super) ending: Option<Ending>,
    /// The batch that reported its end.
    pub(super) end_sequence: Option<u64>,

    /// The allocation covers its tasks, so it is not changed once the run is ending.
    pub(super) allocation_is_full: bool,
    allocation_changed: bool,
    changed_tasks: HashSet<String>,
    /// The index of each task in the record, by its id. It is brought up to date at each look-up.
    task_index: HashMap<String, usize>,
    /// Until one of its tasks has ended, there is none to forget.
    has_ended_task: bool,
    /// It has had more live tasks than are kept.
    pub(super) has_too_many_tasks: bool,
    pub(super) limits: LimitLog,
    pub(super) changed: bool,
    /// The output half has yet to hear of the last change.
    pub(super) notice_due: bool,
}

impl Run {
    /// `record` has at least the container's id.
    pub(super) fn new(mut chain: Vec<String>, mut record: RunRecord, sandbox: Option<PathBuf>) -> Self {
        if let Some(top) = chain.first() {
            record.parent_container_id = top.clone();
            record.set_kind(RunKind::Nested);
        }
        chain.push(record.container_id.clone());
        let mut run = Self { key: run_key(&record.container_id), chain, record, sandbox, ..Self::default() };
        (run.changed, run.allocation_changed, run.notice_due) = (true, true, true);
        run.has_ended_task = run.record.tasks.iter().any(|task| task.ended_at_ms != 0);
        run
    }

    /// The time since this sidecar discovered it.
    pub(super) fn age(&self) -> Duration {
        self.discovered.0.elapsed()
    }

    pub(super) fn is_nested(&self) -> bool {
        self.chain.len() > 1
    }

    pub(super) fn is_live(&self) -> bool {
        self.ending.is_none()
    }

    /// The key of its top-level run, if it is nested.
    pub(super) fn parent_key(&self) -> Option<u64> {
        self.is_nested().then(|| run_key(&self.chain[0]))
    }

    pub(super) fn is_read_from_kernel(&self) -> bool {
        self.probe.cpu_source().is_some() && !self.unreadable
    }

    /// Whether its framework and tasks have been named.
    pub(super) fn is_described(&self) -> bool {
        let has_tasks = !self.record.tasks.is_empty() || self.record.kind() == RunKind::TaskGroup;
        has_tasks && (self.listed || !self.record.framework_name.is_empty())
    }

    /// Whether the agent has said all that it will about how the run ended.
    pub(super) fn has_outcome(&self) -> bool {
        let tasks = &self.record.tasks;
        let is_single = matches!(self.record.kind(), RunKind::Command | RunKind::Nested) && !tasks.is_empty();
        (self.completed || is_single) && tasks.iter().all(|task| task.ended_at_ms != 0)
    }

    pub(super) fn touch(&mut self) {
        (self.changed, self.notice_due) = (true, true);
    }

    /// Sets a text of the record, unless the new one is empty.
    pub(super) fn set(&mut self, field: fn(&mut RunRecord) -> &mut String, text: &str) {
        let text = shorten(text, MAX_TEXT_BYTES);
        if !text.is_empty() && field(&mut self.record).as_str() != &*text {
            *field(&mut self.record) = text.into_owned();
            self.touch();
        }
    }

    pub(super) fn set_framework(&mut self, framework: &Framework) {
        self.is_checkpointed |= framework.checkpoints;
        self.set(|record| &mut record.framework_name, &framework.name);
        self.set(|record| &mut record.principal, &framework.principal);
        if self.record.role.is_empty() {
            self.set(|record| &mut record.role, &framework.role);
        }
    }

    pub(super) fn set_kind(&mut self, kind: ExecutorKind) {
        let kind = match kind {
            ExecutorKind::Command => RunKind::Command,
            ExecutorKind::TaskGroup => RunKind::TaskGroup,
            ExecutorKind::Custom => RunKind::Custom,
        };
        if self.record.kind() != kind {
            self.record.set_kind(kind);
            self.touch();
        }
    }

    /// Moves the start back to a time at which the run existed.
    pub(super) fn existed_at(&mut self, time_ms: i64) {
        if time_ms < self.record.started_at_ms {
            self.record.started_at_ms = time_ms;
            self.touch();
        }
    }

    /// Whether Mesos is still fetching its files or its image, or has yet to see its container start.
    pub(super) fn is_launching(&self) -> bool {
        let is_early = |task: &TaskRecord| matches!(&task.state[..], "" | "TASK_STAGING" | "TASK_STARTING");
        !self.record.tasks.is_empty() && self.record.tasks.iter().all(is_early)
    }

    pub(super) fn set_probe(&mut self, probe: Probe, reader: &mut Reader) {
        (self.probe, self.fd_cache) = (probe, FdCache::default());
        // Mesos sets the limits before it starts the first process.
        if self.probe.process.is_some() {
            self.read_limits(reader);
        }
    }

    pub(super) fn read_limits(&mut self, reader: &mut Reader) {
        let Some(mut limits) = self.probe.cgroup.as_ref().map(|cgroup| cgroup.limits(reader)) else { return };
        // When a command task has ended, the agent cuts the quota to the executor's allowance.
        let is_command = !self.docker && self.record.kind() == RunKind::Command;
        limits.cpus.take_if(|cpus| is_command && Some(*cpus) <= COMMAND_ALLOWANCE.cpus);
        self.enforced = CgroupLimits {
            cpus: limits.cpus.or(self.enforced.cpus),
            memory_bytes: limits.memory_bytes.or(self.enforced.memory_bytes),
        };
        if let Some(allocation) = self.record.allocation {
            self.allocate(allocation, false);
        }
    }

    pub(super) fn allocate(&mut self, allocation: Allocation, is_full: bool) {
        if !self.is_live() && self.allocation_is_full {
            return;
        }
        let allocation = with_enforced(allocation, self.enforced);
        self.allocation_is_full |= is_full;
        if self.record.allocation != Some(allocation) {
            self.record.allocation = Some(allocation);
            (self.allocation_changed, self.changed) = (true, true);
        }
    }

    /// Marks all that is known of it to be sent again.
    pub(super) fn resend(&mut self) {
        self.changed_tasks = self.record.tasks.iter().map(|task| task.task_id.clone()).collect();
        (self.changed, self.allocation_changed) = (true, true);
    }

    /// Notes a sign that the run is over. Each sign adds what the earlier ones lacked.
    pub(super) fn end(&mut self, at_ms: Option<i64>, exit_code: Option<i32>) -> &mut Ending {
        let ending =
            self.ending.get_or_insert(Ending { detected_at: Instant::now(), at_ms, exit_code, exact: false });
        (ending.at_ms, ending.exit_code) = (ending.at_ms.or(at_ms), ending.exit_code.or(exit_code));
        ending
    }

    /// Puts the end into the record. `last_change_ms` is when its sandbox last changed.
    pub(super) fn close(&mut self, last_change_ms: Option<i64>) {
        let ending = *self.end(None, None);
        let last_task_ms = self.record.tasks.iter().map(|task| task.ended_at_ms).max().filter(|ms| *ms != 0);
        let last_task_ms = last_task_ms.filter(|_| self.has_outcome());
        let known_ms = ending.at_ms.or(last_task_ms).or(last_change_ms.max(self.last_sample_ms));
        let at_ms = known_ms.unwrap_or_else(now_ms);
        self.existed_at(at_ms);
        self.record.end = Some(RunEnd {
            at_ms: at_ms.max(self.last_sample_ms.unwrap_or(0)),
            cpu_nanos: self.counter.total(),
            cpu_exact: ending.exact,
            exit_code: ending.exit_code,
            time_is_unknown: known_ms.is_none(),
        });
        self.publish_peak(true);
        (self.probe, self.fd_cache, self.watched, self.details) = Default::default();
        self.touch();
    }

    /// Returns the record with only the tasks and allocation that have changed, if anything has.
    pub(super) fn take_update(&mut self) -> Option<RunRecord> {
        if !std::mem::take(&mut self.changed) {
            return None;
        }
        let tasks = std::mem::take(&mut self.record.tasks);
        let mut update = self.record.clone();
        update.tasks =
            tasks.iter().filter(|task| self.changed_tasks.contains(&task.task_id)).cloned().collect();
        self.record.tasks = tasks;
        self.changed_tasks = HashSet::new();
        update.allocation = update.allocation.filter(|_| std::mem::take(&mut self.allocation_changed));
        Some(update)
    }
}
