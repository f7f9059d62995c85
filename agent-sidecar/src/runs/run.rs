//! All that the sidecar knows of one run.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::Instant;

use sidelight_mesos::agent::{ExecutorKind, Framework};
use sidelight_mesos::resources::COMMAND_ALLOWANCE;
use sidelight_mesos::task::Task;
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{Allocation, Label, RunEnd, RunKind, RunRecord, Sample, TaskRecord};
use sidelight_proto::text::{MAX_LABELS, MAX_TEXT_BYTES, shorten};
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::SampleSource;

use super::allocation::with_enforced;
use super::counter::{CpuCounter, Reading};
use crate::kernel::{KeptFiles, Limits, Probe, Reader};
use crate::limits::{Limit, Reached};

/// The most tasks that are kept of one run. Ended ones are forgotten first.
pub(super) const MAX_TASKS: usize = 10_000;

/// The most ended ones among them. An agent lists 200.
const MAX_ENDED_TASKS: usize = 1000;

/// From so many tasks on, they are looked up in an index.
const INDEXED_TASKS: usize = 32;

/// The most that the keys and values of one task's labels may take.
const MAX_LABEL_BYTES: usize = 64 << 10;

/// The aggregator stores no label with a longer key.
const MAX_KEY_BYTES: usize = 1024;

const MANY_LABELS: Limit = Limit {
    problem: "some of a task's labels were left out, so they cannot select or group it",
    remedy: "give the task fewer or shorter labels; they are kept in the order of their keys",
};

/// A cgroup's total is approximate, and is not read at the same moment as its parts. So a part is
/// rejected only when it is more than twice the total and this much.
const MEMORY_SLACK_BYTES: u64 = 64 << 20;

const OUT_OF_MEMORY: &str = "REASON_CONTAINER_LIMITATION_MEMORY";

/// What is known of an end that has not been reported yet.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ending {
    pub(super) noticed: Instant,
    /// `None` if nobody saw the moment.
    pub(super) at_ms: Option<i64>,
    pub(super) exit_code: Option<i32>,
    pub(super) exact: bool,
}

pub(super) struct Run {
    pub(super) key: u64,
    /// The ids of the containers around it, outermost first, and last its own.
    pub(super) chain: Vec<String>,
    /// Has `end` once that has been reported.
    pub(super) record: RunRecord,
    /// Relative to the work directory.
    pub(super) sandbox: Option<PathBuf>,
    pub(super) discovered: Instant,
    /// It has a made-up id, since the agent gave none.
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
    pub(super) kept_files: KeptFiles,
    /// What the kernel enforced at the last look. It overrides what follows from the task.
    enforced: Limits,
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
    /// Not sent yet, each with its time.
    pub(super) samples: Vec<(i64, Sample)>,

    /// The agent has listed it at some time.
    pub(super) listed: bool,
    /// Since when complete replies have lacked it.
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
    /// The place of each task in the record, by its id. It is made only for an executor with many.
    task_places: HashMap<String, usize>,
    /// It has had more live tasks than are kept.
    pub(super) has_too_many_tasks: bool,
    pub(super) limits: Reached,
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
        Self {
            key: run_key(&record.container_id),
            chain,
            record,
            sandbox,
            discovered: Instant::now(),
            anonymous: false,
            docker: false,
            was_seen_live: false,
            is_checkpointed: false,
            is_history: false,
            probe: Probe::default(),
            kept_files: KeptFiles::default(),
            enforced: Limits::default(),
            has_oom_count: false,
            watched: false,
            unreadable: false,
            pid_unconfirmed: false,
            has_runtime_dir: false,
            has_launch: false,
            counter: CpuCounter::default(),
            baseline_ms: None,
            last_sample_ms: None,
            last_rss_bytes: None,
            agent_figures: Sample::default(),
            samples: Vec::new(),
            listed: false,
            absent_since: None,
            completed: false,
            ending: None,
            end_sequence: None,
            allocation_is_full: false,
            allocation_changed: true,
            changed_tasks: HashSet::new(),
            task_places: HashMap::new(),
            has_too_many_tasks: false,
            limits: Reached::default(),
            changed: true,
            notice_due: true,
        }
    }

    pub(super) fn is_live(&self) -> bool {
        self.ending.is_none()
    }

    /// The key of its top-level run, if it is nested.
    pub(super) fn parent_key(&self) -> Option<u64> {
        (self.chain.len() > 1).then(|| run_key(&self.chain[0]))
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

    /// Notes that the run had used nothing at this time.
    pub(super) fn began_after(&mut self, time_ms: i64) {
        self.was_seen_live = true;
        if self.baseline_ms.is_none() && self.counter.total().is_none() {
            (self.baseline_ms, self.counter) = (Some(time_ms), CpuCounter::starting_at(time_ms));
        }
    }

    /// Notes that the run had still used nothing at this time, as when its image was being pulled.
    pub(super) fn idled_until(&mut self, time_ms: i64) {
        if let Some(baseline) = self.baseline_ms.take_if(|baseline| *baseline < time_ms) {
            self.samples.push((baseline, Sample { cpu_nanos: Some(0), ..Sample::default() }));
        }
        self.began_after(time_ms);
    }

    /// Whether Mesos is still fetching its files or its image, or has yet to see its container start.
    pub(super) fn is_launching(&self) -> bool {
        let is_early = |task: &TaskRecord| matches!(&task.state[..], "" | "TASK_STAGING" | "TASK_STARTING");
        !self.record.tasks.is_empty() && self.record.tasks.iter().all(is_early)
    }

    pub(super) fn set_probe(&mut self, probe: Probe, reader: &mut Reader) {
        (self.probe, self.kept_files) = (probe, KeptFiles::default());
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
        self.enforced = Limits {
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

    /// Adds a task, or what is new about it.
    pub(super) fn merge_task(&mut self, task: &Task) {
        let mut new = task_record(task);
        if new.labels.len() < task.labels.len() {
            let detail = format!(
                "task {:?} has over {MAX_LABELS} labels or {} KiB of them",
                task.id,
                MAX_LABEL_BYTES >> 10
            );
            self.limits.note(MANY_LABELS, detail);
        }
        if let Some(time_ms) = task.first_status_ms() {
            self.changed |= std::mem::take(&mut self.record.start_is_unknown);
            self.existed_at(time_ms);
        }
        let index = self.place_of(&new.task_id);
        let tasks = &mut self.record.tasks;
        if let Some(known) = index.map(|index| &tasks[index]) {
            let is_stale =
                new.ended_at_ms == 0 && known.ended_at_ms != 0 && new.started_at_ms <= known.ended_at_ms;
            if is_stale || (new.state.is_empty() && !known.state.is_empty()) {
                return;
            }
            if new.state == known.state && new.reason.is_empty() && new.message.is_empty() {
                (new.reason, new.message, new.exit_code) =
                    (known.reason.clone(), known.message.clone(), known.exit_code);
            }
            if known.ended_at_ms != 0
                && task.has_ended()
                && task.ending().is_none_or(|status| status.time_ms.is_none())
            {
                new.ended_at_ms = known.ended_at_ms;
            }
            if new == *known {
                return;
            }
        }
        if index.is_none() && tasks.len() >= MAX_ENDED_TASKS {
            let is_reported =
                |task: &TaskRecord| task.ended_at_ms != 0 && !self.changed_tasks.contains(&task.task_id);
            let mut ended = (0..tasks.len()).filter(|index| is_reported(&tasks[*index]));
            let (oldest, others) = (ended.next(), ended.count());
            if let Some(oldest) = oldest.filter(|_| others + 1 >= MAX_ENDED_TASKS || tasks.len() >= MAX_TASKS)
            {
                tasks.remove(oldest);
                self.task_places.clear();
            }
        }
        if index.is_none() && tasks.len() >= MAX_TASKS {
            self.has_too_many_tasks = true;
            return;
        }
        self.record.oom_killed |= new.reason == OUT_OF_MEMORY;
        self.changed_tasks.insert(new.task_id.clone());
        match index {
            Some(index) => tasks[index] = new,
            None => tasks.push(new),
        }
        self.touch();
    }

    fn place_of(&mut self, task_id: &str) -> Option<usize> {
        let tasks = &self.record.tasks;
        if tasks.len() < INDEXED_TASKS {
            return tasks.iter().position(|known| known.task_id == task_id);
        }
        let unindexed = tasks.iter().zip(0..).skip(self.task_places.len());
        self.task_places.extend(unindexed.map(|(task, place)| (task.task_id.clone(), place)));
        self.task_places.get(task_id).copied()
    }

    /// Makes all that is known of it news again.
    pub(super) fn repeat(&mut self) {
        self.changed_tasks = self.record.tasks.iter().map(|task| task.task_id.clone()).collect();
        (self.changed, self.allocation_changed) = (true, true);
    }

    /// Queues a sample, less the figures that cannot be true. Its raw CPU counter, if it has one,
    /// is described by `reading`. Returns how much the run's CPU total rose.
    pub(super) fn add_sample(
        &mut self,
        mut sample: Sample,
        reading: Reading,
        source: SampleSource,
        max_memory_bytes: u64,
    ) -> u64 {
        let before = self.counter.total();
        // A reading from before the supposed beginning shows that the run was there all along.
        if self.baseline_ms.take_if(|baseline| *baseline > reading.time_ms).is_some() {
            self.counter = CpuCounter::default();
        }
        let mut rejected = drop_impossible_memory(&mut sample, max_memory_bytes);
        sample.cpu_nanos = sample.cpu_nanos.and_then(|nanos| {
            let is_possible = self.counter.advance(Reading { nanos, ..reading }, self.record.started_at_ms);
            rejected += u32::from(!is_possible);
            self.counter.total().filter(|_| is_possible)
        });
        self.reject(rejected);
        if sample == Sample::default() {
            return 0;
        }
        if sample.cpu_nanos.is_some() {
            if let Some(baseline) = self.baseline_ms.take() {
                self.samples.push((
                    baseline.min(reading.time_ms - 1),
                    Sample { cpu_nanos: Some(0), ..Sample::default() },
                ));
            }
            self.changed |= self.record.source() != source;
            self.record.set_source(source);
        }
        self.existed_at(reading.time_ms);
        (self.last_sample_ms, self.last_rss_bytes) = (Some(reading.time_ms), sample.rss_bytes);
        self.samples.push((reading.time_ms, sample));
        self.counter.total().unwrap_or(0) - before.unwrap_or(0)
    }

    pub(super) fn reject(&mut self, readings: u32) {
        if readings > 0 {
            self.record.rejected_readings = self.record.rejected_readings.saturating_add(readings);
            self.changed = true;
        }
    }

    /// Notes a sign that the run is over. Each sign adds what the earlier ones lacked.
    pub(super) fn end(&mut self, at_ms: Option<i64>, exit_code: Option<i32>) -> &mut Ending {
        let ending =
            self.ending.get_or_insert(Ending { noticed: Instant::now(), at_ms, exit_code, exact: false });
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
        (self.probe, self.kept_files, self.watched) = Default::default();
        self.touch();
    }

    /// The record with only the tasks and allocation that are news, if anything is.
    pub(super) fn take_news(&mut self) -> Option<RunRecord> {
        if !std::mem::take(&mut self.changed) {
            return None;
        }
        let tasks = std::mem::take(&mut self.record.tasks);
        let mut news = self.record.clone();
        news.tasks =
            tasks.iter().filter(|task| self.changed_tasks.contains(&task.task_id)).cloned().collect();
        self.record.tasks = tasks;
        self.changed_tasks = HashSet::new();
        news.allocation = news.allocation.filter(|_| std::mem::take(&mut self.allocation_changed));
        Some(news)
    }
}

/// Returns how many figures it took out.
fn drop_impossible_memory(sample: &mut Sample, max_bytes: u64) -> u32 {
    let drop_above =
        |gauge: &mut Option<u64>, most| u32::from(gauge.take_if(|bytes| *bytes > most).is_some());
    let dropped = drop_above(&mut sample.total_bytes, max_bytes);
    let max_part =
        sample.total_bytes.map_or(max_bytes, |total| max_bytes.min(2 * total + MEMORY_SLACK_BYTES));
    dropped + drop_above(&mut sample.rss_bytes, max_part) + drop_above(&mut sample.cache_bytes, max_part)
}

fn task_record(task: &Task) -> TaskRecord {
    let status = task.ending();
    let text = |text: &str| shorten(text, MAX_TEXT_BYTES).into_owned();
    let mut label_bytes = 0;
    let has_room = |label: &Label| {
        label_bytes += label.key.len() + label.value.len();
        label_bytes <= MAX_LABEL_BYTES
    };
    TaskRecord {
        task_id: task.id.clone(),
        name: text(&task.name),
        app: text(&task.app()),
        labels: task
            .labels
            .iter()
            .take(MAX_LABELS)
            .map(|(key, value)| Label::new(shorten(key, MAX_KEY_BYTES).into_owned(), text(value)))
            .take_while(has_room)
            .collect(),
        state: text(&task.state),
        reason: status.map(|status| text(&status.reason)).unwrap_or_default(),
        message: status.map(|status| text(&status.message)).unwrap_or_default(),
        exit_code: status.and_then(|status| status.exit_code()),
        started_at_ms: task.first_status_ms().unwrap_or(0),
        ended_at_ms: if task.has_ended() {
            status.and_then(|status| status.time_ms).unwrap_or_else(now_ms)
        } else {
            0
        },
    }
}
