//! Merges the agent's tasks into a run's record, within limits.

use sidelight_mesos::task::Task;
use sidelight_proto::ingest::v1::{Label, TaskRecord};
use sidelight_proto::text::{MAX_LABELS, MAX_TEXT_BYTES, shorten};
use sidelight_proto::time::now_ms;

use super::Run;
use crate::limits::Limit;

/// The most tasks that are kept of one run. Ended ones are forgotten first.
pub(crate) const MAX_TASKS: usize = 10_000;

/// The most ended ones among them. An agent lists 200.
const MAX_ENDED_TASKS: usize = 1000;

/// The most that the keys and values of one task's labels may take.
const MAX_LABEL_BYTES: usize = 64 << 10;

/// The aggregator stores no label with a longer key.
const MAX_KEY_BYTES: usize = 1024;

const MANY_LABELS: Limit = Limit {
    problem: "some of a task's labels were left out, so they cannot select or group it",
    remedy: "give the task fewer or shorter labels; they are kept in the order of their keys",
};

const OUT_OF_MEMORY: &str = "REASON_CONTAINER_LIMITATION_MEMORY";

impl Run {
    /// Adds a task, or what is new about it.
    pub(crate) fn merge_task(&mut self, task: &Task) {
        let mut new = task_record(task);
        if new.labels.len() < task.labels.len() {
            let kibibytes = MAX_LABEL_BYTES >> 10;
            let detail =
                format!("task {:?} has over {MAX_LABELS} labels or {kibibytes} KiB of them", task.id);
            self.limits.record(MANY_LABELS, detail);
        }
        if let Some(time_ms) = task.first_status_ms() {
            self.changed |= std::mem::take(&mut self.record.start_is_unknown);
            self.existed_at(time_ms);
        }
        let index = self.index_of(&new.task_id);
        let tasks = &mut self.record.tasks;
        if let Some(known) = index.map(|index| &tasks[index]) {
            let is_stale =
                new.ended_at_ms == 0 && known.ended_at_ms != 0 && new.started_at_ms <= known.ended_at_ms;
            if is_stale || (new.state.is_empty() && !known.state.is_empty()) {
                return;
            }
            if new.state == known.state && new.message.is_empty() {
                (new.message, new.exit_code) = (known.message.clone(), known.exit_code);
                if new.reason.is_empty() {
                    new.reason.clone_from(&known.reason);
                }
            }
            let lacks_end_time =
                task.has_ended() && task.ending().is_none_or(|status| status.time_ms.is_none());
            if known.ended_at_ms != 0 && lacks_end_time {
                new.ended_at_ms = known.ended_at_ms;
            }
            if new == *known {
                return;
            }
        }
        if index.is_none() && self.has_ended_task && tasks.len() >= MAX_ENDED_TASKS {
            let is_reported =
                |task: &TaskRecord| task.ended_at_ms != 0 && !self.changed_tasks.contains(&task.task_id);
            let mut ended = (0..tasks.len()).filter(|index| is_reported(&tasks[*index]));
            let (oldest, others) = (ended.next(), ended.count());
            if let Some(oldest) = oldest.filter(|_| others + 1 >= MAX_ENDED_TASKS || tasks.len() >= MAX_TASKS)
            {
                tasks.remove(oldest);
                self.task_index.clear();
            }
        }
        if index.is_none() && tasks.len() >= MAX_TASKS {
            self.has_too_many_tasks = true;
            return;
        }
        self.record.oom_killed |= new.reason == OUT_OF_MEMORY;
        self.has_ended_task |= new.ended_at_ms != 0;
        self.changed_tasks.insert(new.task_id.clone());
        match index {
            Some(index) => tasks[index] = new,
            None => tasks.push(new),
        }
        self.touch();
    }

    fn index_of(&mut self, task_id: &str) -> Option<usize> {
        let tasks = &self.record.tasks;

        let unindexed = tasks.iter().zip(0..).skip(self.task_index.len());
        self.task_index.extend(unindexed.map(|(task, index)| (task.task_id.clone(), index)));
        self.task_index.get(task_id).copied()
    }
}

fn task_record(task: &Task) -> TaskRecord {
    let status = task.ending();
    let text = |text: &str| shorten(text, MAX_TEXT_BYTES).into_owned();
    let mut label_bytes = 0;
    let has_room = |label: &Label| {
        label_bytes += label.key.len() + label.value.len();
        label_bytes <= MAX_LABEL_BYTES
    };
    let label =
        |(key, value): (&String, &String)| Label::new(shorten(key, MAX_KEY_BYTES).into_owned(), text(value));
    let labels = task.labels.iter().map(label);
    let ended_at_ms =
        task.has_ended().then(|| status.and_then(|status| status.time_ms).unwrap_or_else(now_ms));
    TaskRecord {
        task_id: task.id.clone(),
        name: text(&task.name),
        app: text(&task.app()),
        labels: labels.take(MAX_LABELS).take_while(has_room).collect(),
        state: text(&task.state),
        reason: status.map(|status| text(&status.reason)).unwrap_or_default(),
        message: status.map(|status| text(&status.message)).unwrap_or_default(),
        exit_code: status.and_then(|status| status.exit_code()),
        started_at_ms: task.first_status_ms().unwrap_or(0),
        ended_at_ms: ended_at_ms.unwrap_or(0),
        ..TaskRecord::default()
    }
}
