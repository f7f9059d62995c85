//! The tracker, given made-up replies and directories, and judged by the batches that it sends.

mod allocations;
mod docker;
mod fixture;
mod from_the_agent;
mod from_the_kernel;
mod limits;
mod service;
mod two_sidecars;

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use sidelight_mesos::address::{Address, Daemon};
use sidelight_mesos::agent::{Listing, Settings, State, parse_containers};
use sidelight_mesos::http::{Error, Problem};
use sidelight_mesos::json::Document;
use sidelight_mesos::layout::Sandbox;
use sidelight_mesos::task::Task;
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{RunRecord, Sample, UsageBatch};
use sidelight_proto::time::now_ms;
use tempfile::TempDir;

use super::inbox::Events;
use super::ledger::Ledger;
use super::*;
use crate::delivery::Losses;
use crate::handoff::RunNotice;
use crate::kernel::ExitWatch;
use crate::kernel::testing::EMPTY_TIMEOUT;

const MB: f64 = 1_048_576.0;
const CGROUPS: &str = "cgroups/cpu,cgroups/mem";
const POSIX: &str = "posix/cpu,posix/mem";

/// The time, in seconds, from which the made-up agent's statistics count.
const T0: f64 = 1_700_000_000.0;

type Reply = Result<Value, Problem>;

struct Harness {
    dir: TempDir,
    tracker: Tracker,
    events: Events,
    /// `None` makes the agent refuse to show them.
    flags: Option<Value>,
    listing: Listing,
    sent: Vec<UsageBatch>,
    notices: Vec<RunNotice>,
}

impl Harness {
    fn new(isolation: &str) -> Self {
        Self::with(isolation, FileEvents::start())
    }

    fn with(isolation: &str, file_events: FileEvents) -> Self {
        let dir = tempfile::tempdir().unwrap();
        for name in ["work", "run", "cgroup/cpuacct", "cgroup/memory", "proc"] {
            fs::create_dir_all(dir.path().join(name)).unwrap();
        }
        let flags = json!({
            "work_dir": dir.path().join("work"),
            "runtime_dir": dir.path().join("run"),
            "cgroups_hierarchy": dir.path().join("cgroup"),
            "isolation": isolation,
            "containerizers": "mesos",
        });
        let (tracker, events) = Self::tracker(&dir, file_events);
        Self {
            dir,
            tracker,
            events,
            flags: Some(flags),
            listing: Listing::GetContainers,
            sent: Vec::new(),
            notices: Vec::new(),
        }
    }

    fn tracker(dir: &TempDir, file_events: FileEvents) -> (Tracker, Events) {
        let (inbox, events) = inbox();
        let (proc, exits) = (Proc::old_kernel(&dir.path().join("proc")), inbox.clone());
        let exits = ExitWatch::start(proc.clone(), EMPTY_TIMEOUT, move |last| {
            exits.send(Event::LastSample(Box::new(last)))
        });
        let config = Config { cgroup_root: Some(dir.path().join("cgroup")), ..Config::new("", "", "") };
        (
            Tracker::new(config, "state-id", proc, Watches::new(file_events, inbox), Some(exits.unwrap())),
            events,
        )
    }

    /// Stops the sidecar, lets `meanwhile` happen, and starts it from its ledger.
    fn restart(&mut self, meanwhile: impl FnOnce(&Self)) {
        self.tracker.ledger(Losses::default()).save(&self.path("ledger")).unwrap();
        (self.tracker, self.events) = Self::tracker(&self.dir, FileEvents::start());
        meanwhile(self);
        self.notices = self.tracker.restore(Ledger::load(&self.path("ledger")).unwrap(), 3_600_000);
        self.tracker.update_paths();
    }

    fn path(&self, path: &str) -> PathBuf {
        self.dir.path().join(path)
    }

    fn make_sandbox(&self, executor: &str, container: &str) -> PathBuf {
        let path = self.path("work").join(Sandbox::new("S0", "f", executor, container).unwrap().path);
        fs::create_dir_all(&path).unwrap();
        path
    }

    fn poll(&mut self, executors: &[Value], containers: &[Value]) {
        self.poll_with(Ok(state(executors)), Ok(json!(containers)));
    }

    fn poll_with(&mut self, state: Reply, containers: Reply) {
        self.poll_for(state, Some(containers));
    }

    fn poll_for(&mut self, state: Reply, containers: Option<Reply>) {
        self.poll_parsed(state.and_then(|value| State::parse(&document(value))), containers);
    }

    /// Lists one executor with many tasks. They are copied after parsing, which is far quicker.
    fn poll_tasks(&mut self, count: usize, task_state: &str) {
        let listed = state(&[executor("big", "c", &[task("t", "big", task_state, 0.0)])]);
        let mut state = State::parse(&document(listed)).unwrap();
        let tasks = &mut state.frameworks[0].executors[0].tasks;
        *tasks = (0..count).map(|number| Task { id: format!("t{number}"), ..tasks[0].clone() }).collect();
        self.poll_parsed(Ok(state), Some(Ok(json!([]))));
    }

    fn poll_parsed(&mut self, state: Result<State, Problem>, containers: Option<Reply>) {
        self.tracker.apply_poll(self.make_poll(state, containers));
        self.settle();
    }

    fn make_poll(&self, state: Result<State, Problem>, containers: Option<Reply>) -> Poll {
        let error = |problem| Error::new(&Address::parse("box", Daemon::Agent).unwrap(), "/route", problem);
        Poll {
            began: Instant::now(),
            began_ms: now_ms(),
            settings: self
                .flags
                .as_ref()
                .map(|flags| Settings::parse(&document(json!({ "flags": flags }))).unwrap()),
            containers: containers
                .map(|reply| reply.and_then(|value| parse_containers(&document(value))).map_err(error)),
            listing: self.listing,
            state: state.map_err(error),
            v1_refusal: None,
            withheld: None,
        }
    }

    fn round(&mut self) {
        self.tracker.poll_directories();
        self.tracker.sample();
        self.settle();
    }

    /// Takes in the waiting events and sends what follows from them.
    fn settle(&mut self) {
        for event in self.tracker.drain_events(&self.events) {
            match event {
                Event::LastSample(last) => self.tracker.apply_last_sample(*last),
                Event::Docker(container) => self.tracker.apply_docker_container(*container),
                _ => unreachable!(),
            }
        }
        self.tracker.report_ends(true);
        self.sent.extend(self.tracker.take_batches(self.sent.len() as u64 + 1));
        self.notices.extend(self.tracker.take_notices());
        self.tracker.retire_runs();
    }

    fn until(&mut self, condition: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !condition(self) {
            assert!(Instant::now() < deadline, "gave up; sent {:#?}", self.records().collect::<Vec<_>>());
            std::thread::sleep(Duration::from_millis(5));
            self.settle();
        }
    }

    /// Makes every wait of the tracker's this much older.
    fn advance(&mut self, seconds: u64) {
        let age =
            |time: &mut Instant| *time = time.checked_sub(Duration::from_secs(seconds)).unwrap_or(*time);
        for run in self.tracker.runs.values_mut() {
            age(&mut run.discovered.0);
            run.absent_since.iter_mut().for_each(age);
            run.ending.iter_mut().for_each(|ending| age(&mut ending.detected_at));
        }
        self.settle();
    }

    fn records(&self) -> impl DoubleEndedIterator<Item = &RunRecord> {
        self.sent.iter().flat_map(|batch| &batch.runs)
    }

    /// The ids of the runs that were described, in the order of their first record.
    fn ids(&self) -> Vec<String> {
        let mut seen = HashSet::new();
        self.records()
            .map(|record| record.container_id.clone())
            .filter(|id| seen.insert(id.clone()))
            .collect()
    }

    /// The newest record of a run, with the newest allocation and tasks that were sent.
    fn record(&self, id: &str) -> RunRecord {
        let records = || self.records().rev().filter(|record| record.container_id == id);
        RunRecord {
            allocation: records().find_map(|record| record.allocation),
            tasks: records()
                .map(|record| record.tasks.clone())
                .find(|tasks| !tasks.is_empty())
                .unwrap_or_default(),
            ..records().next().cloned().unwrap_or_default()
        }
    }

    fn has_ended(&self, id: &str) -> bool {
        self.record(id).end.is_some()
    }

    fn samples(&self, id: &str) -> Vec<(i64, Sample)> {
        let timed = self.sent.iter().flat_map(|batch| {
            batch.samples.iter().map(|sample| (batch.time_ms + sample.time_offset_ms, *sample))
        });
        timed.filter(|(_, sample)| sample.run_key == run_key(id)).collect()
    }

    fn cpu_ms(&self, id: &str) -> Vec<u64> {
        self.samples(id).iter().filter_map(|(_, sample)| Some(sample.cpu_nanos? / 1_000_000)).collect()
    }

    fn finding(&self, code: &str) -> Option<String> {
        let finding =
            self.tracker.findings(Duration::ZERO).into_iter().find(|finding| finding.code == code)?;
        Some(format!("{}; {}", finding.problem, finding.remedy))
    }
}

fn document(value: Value) -> Document {
    Document::parse(value.to_string()).unwrap()
}

/// An agent's state. An executor counts as completed if it has that key.
fn state(executors: &[Value]) -> Value {
    let (completed, live): (Vec<_>, Vec<_>) =
        executors.iter().partition(|executor| executor["completed"] == true);
    let framework = json!({ "id": "f", "name": "batch", "role": "etl", "executors": live, "completed_executors": completed });
    json!({ "id": "S0", "version": "1.11.0", "start_time": T0, "resources": { "cpus": 4 }, "frameworks": [framework] })
}

/// A task of 0.5 cpus and 128 MB whose one status came `seconds` after `T0`.
fn task(id: &str, executor: &str, state: &str, seconds: f64) -> Value {
    let statuses = json!([{ "state": state, "timestamp": T0 + seconds }]);
    json!({ "id": id, "name": id, "executor_id": executor, "state": state, "resources": { "cpus": 0.5, "mem": 128 }, "statuses": statuses })
}

/// An executor that needs 0.1 cpus and 32 MB itself.
fn executor(id: &str, container: &str, tasks: &[Value]) -> Value {
    let live = tasks.iter().filter(|task| task["state"] == "TASK_RUNNING").count() as f64;
    json!({ "id": id, "container": container, "resources": { "cpus": 0.1 + 0.5 * live, "mem": 32.0 + 128.0 * live }, "tasks": tasks })
}

fn command(id: &str, container: &str) -> Value {
    executor(id, container, &[task(id, "", "TASK_RUNNING", 0.0)])
}

fn failed_command(id: &str, container: &str, seconds: f64) -> Value {
    with(executor(id, container, &[task(id, "", "TASK_FAILED", seconds)]), json!({ "completed": true }))
}

fn nested_task(id: &str, executor: &str, container: &str, parent: &str) -> Value {
    let mut task = task(id, executor, "TASK_RUNNING", 0.0);
    task["statuses"][0]["container_status"] =
        json!({ "container_id": { "value": container, "parent": { "value": parent } } });
    task
}

fn container(executor: &str, id: &str, seconds: f64, cpu_seconds: f64) -> Value {
    let statistics =
        json!({ "timestamp": T0 + seconds, "cpus_user_time_secs": cpu_seconds, "cpus_system_time_secs": 0 });
    json!({ "framework_id": "f", "executor_id": executor, "container_id": id, "statistics": statistics })
}

/// Adds fields, at any depth.
fn with(mut value: Value, more: Value) -> Value {
    let Value::Object(fields) = more else { return more };
    for (key, field) in fields {
        value[&key] = with(value[&key].take(), field);
    }
    value
}
