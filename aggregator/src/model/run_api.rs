//! Runs and tasks as the API shows them.

use sidelight_proto::ingest::v1::TaskRecord;
use sidelight_proto::time::from_ms;
use sidelight_proto::v1;

use super::outcome;
use super::run::{Run, TASKS_PER_RUN};

impl Run {
    /// The run as the API shows it, to a caller who may read its output or to one who may not.
    pub(crate) fn to_api(&self, quotes_stderr: bool) -> v1::Run {
        let record = &self.record;
        let allocation = record.allocation.unwrap_or_default();
        let allocated_cpus = self.lifetime.allocated_cpus.get().or(allocation.cpus);
        let allocated_memory_bytes = self.lifetime.allocated_memory_bytes.get().or(allocation.memory_bytes);
        let cpu_seconds = self.cpu_nanos().map(|nanos| nanos as f64 / 1e9);
        let peak_rss_bytes = self.lifetime.peak_rss_bytes.map(|bytes| bytes as f64);
        let mean_rss_bytes = self.lifetime.rss_bytes.get().or(peak_rss_bytes);
        let life_seconds = (record.started_at_ms > 0 && !record.start_is_unknown).then(|| {
            (self.ended_at_ms().unwrap_or(0).max(self.lifetime.sampled_until_ms()) - record.started_at_ms)
                as f64
                / 1e3
        });
        v1::Run {
            container_id: record.container_id.clone(),
            parent_container_id: record.parent_container_id.clone(),
            framework_id: record.framework_id.clone(),
            framework_name: record.framework_name.clone(),
            role: record.role.clone(),
            executor_id: record.executor_id.clone(),
            agent_id: record.agent_id.clone(),
            hostname: self.hostname.clone(),
            started_at: known_time(record.started_at_ms),
            ended_at: self.ended_at_ms().map(from_ms),
            executor_exit_code: record.end.and_then(|end| end.exit_code),
            tasks: record.tasks[record.tasks.len().saturating_sub(TASKS_PER_RUN)..]
                .iter()
                .map(|task| task_to_api(task, self, quotes_stderr))
                .collect(),
            cpu_seconds,
            cpu_seconds_outside_history: (self.cpu_nanos().zip(self.lifetime.cpu_nanos_in_history()))
                .map(|(all, in_history)| all.saturating_sub(in_history) as f64 / 1e9),
            cpu_accuracy: self.cpu_accuracy().into(),
            mean_rss_bytes,
            peak_rss_bytes,
            peak_total_bytes: record.peak_total_bytes.map(|bytes| bytes as f64),
            peak_working_set_bytes: record.peak_working_set_bytes.map(|bytes| bytes as f64),
            peak_is_lower_bound: record
                .peak_working_set_bytes
                .map_or(peak_rss_bytes.is_some(), |_| record.peak_is_sampled),
            short_of_memory_seconds: self.lifetime.short_of_memory_ms.map(|ms| ms as f64 / 1e3),
            allocated_cpus,
            allocated_memory_bytes,
            cpu_percent_of_allocated: percent(
                cpu_seconds,
                allocated_cpus.zip(life_seconds).map(|(a, s)| a * s),
            ),
            memory_percent_of_allocated: percent(mean_rss_bytes, allocated_memory_bytes),
            cpu_throttled_percent: percent(
                Some(self.lifetime.cpu_throttled_periods as f64),
                Some(self.lifetime.cpu_periods as f64),
            ),
            oom_killed: record.oom_killed,
            oom_unknown: record.oom_unknown && !record.oom_killed,
            unmeasured_reason: if cpu_seconds.is_none() { record.unmeasured_reason } else { 0 },
            source: record.source,
            rejected_readings: record.rejected_readings,
            crash_looping: false,
            agent_silent: false,
            outcome: outcome::of_run(self, &record.tasks)
                .map(|(outcome, task)| with_stderr(outcome, task.filter(|_| quotes_stderr))),
        }
    }
}

pub(crate) fn task_to_api(task: &TaskRecord, run: &Run, quotes_stderr: bool) -> v1::Task {
    v1::Task {
        task_id: task.task_id.clone(),
        state: task.state.clone(),
        reason: task.reason.clone(),
        message: task.message.clone(),
        exit_code: task.exit_code,
        name: task.name.clone(),
        app: task.app.clone(),
        labels: task.labels.iter().map(|label| (label.key.clone(), label.value.clone())).collect(),
        started_at: known_time(task.started_at_ms),
        ended_at: known_time(task.ended_at_ms),
        outcome: outcome::of_task(task, run)
            .map(|outcome| with_stderr(outcome, quotes_stderr.then_some(task))),
    }
}

fn with_stderr(mut outcome: v1::Outcome, task: Option<&TaskRecord>) -> v1::Outcome {
    outcome::stderr::quote(&mut outcome, task.map_or("", |task| &task.stderr_line));
    outcome
}

/// `part` as a percentage of `whole`, if both are known and `whole` is above zero.
pub(crate) fn percent(part: Option<f64>, whole: Option<f64>) -> Option<f64> {
    Some(100.0 * part? / whole.filter(|whole| *whole > 0.0)?)
}

fn known_time(ms: i64) -> Option<prost_types::Timestamp> {
    (ms != 0).then(|| from_ms(ms))
}
