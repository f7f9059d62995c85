//! The life of one run, from its sandbox to its last update. Each run has a thread.
//!
//! An executor is a shell that runs the lines that this thread sends it, and reports on descriptor 4.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use uuid::Uuid;

use super::container::{Container, wait_status};
use super::{layout, processes, records};
use crate::model::{ExecutorInfo, Identity, Kind, NestedContainer, RunInfo, Stage, TaskState};
use crate::state::Context;
use crate::task::{Status, Task, now};

/// Mesos looks for exited processes this often.
const REAP_INTERVAL_SECONDS: f64 = 0.1;
/// How long the command executor outlives its task.
const LINGER: Duration = Duration::from_secs(1);
/// The time from SIGTERM to SIGKILL.
const KILL_GRACE: Duration = Duration::from_secs(3);

const BEFORE_STARTUP: &str = "exec 4<&0 </dev/null; export EXECUTOR_PID=$$";
const AFTER_STARTUP: &str =
    "newline='\n'; echo registered >&4; while read -r order <&4; do eval \"$order\"; done";

/// Hands tasks to their executor, and starts it if need be.
pub(crate) fn launch(
    context: &Arc<Context>,
    framework: &Arc<Identity>,
    agent: usize,
    executor: ExecutorInfo,
    tasks: Vec<Task>,
) {
    let mut threads = context.threads.lock();
    if context.stopping.is_cancelled() {
        return;
    }
    let Some(run) = context.state.lock().admit(framework, agent, executor, tasks) else { return };
    let context = context.clone();
    threads.retain(|thread| !thread.is_finished());
    threads.push(std::thread::spawn(move || supervise(&context, &run)));
}

fn supervise(context: &Arc<Context>, run: &Arc<RunInfo>) {
    let result = Supervisor::start(context, run).and_then(Supervisor::run_until_exit);
    let _ = std::fs::remove_dir_all(&run.paths.runtime);
    let mut state = context.state.lock();
    let keys: Vec<_> = state.run_mut(run).iter().flat_map(|run| &run.tasks).map(|task| task.key).collect();
    for key in keys {
        let status = match &result {
            Ok(()) => Status::from_agent("TASK_FAILED", "REASON_EXECUTOR_TERMINATED", "Executor terminated"),
            Err(error) => {
                let message = format!("Failed to launch container: {error}");
                Status::from_agent("TASK_FAILED", "REASON_CONTAINER_LAUNCH_FAILED", &message)
            }
        };
        if let Some(status) = state.update(run, key, status) {
            let _ = run.paths.checkpoint_update(&run.framework.id, &status);
        }
    }
    if state.agents[run.agent].has_power {
        let _ = run.paths.mark_ended();
    }
    state.end_run(run);
}

/// A task that the executor has been given and that has not ended.
struct ActiveTask {
    key: u64,
    /// Its first process, unless it has a container of its own.
    pid: Option<u32>,
    nested: Option<Container>,
    terminated_at: Option<Instant>,
}

struct Supervisor<'a> {
    context: &'a Arc<Context>,
    run: &'a RunInfo,
    /// They are declared before the container, so that nested containers go first.
    active: Vec<ActiveTask>,
    container: Container,
    /// What the executor has reported and this thread has yet to handle.
    reports: String,
    registered: bool,
    /// When a built-in executor with nothing left to do exits.
    exit_at: Option<Instant>,
}

impl<'a> Supervisor<'a> {
    fn start(context: &'a Arc<Context>, run: &'a RunInfo) -> io::Result<Self> {
        let disk = context.disk.lock();
        layout::create_run(run)?;
        drop(disk);
        let tasks = context.with_run(run, |run| {
            run.stage = Stage::Live;
            run.tasks.clone()
        });
        tasks.iter().try_for_each(|task| run.paths.checkpoint_task(task))?;
        let script = format!("{BEFORE_STARTUP}\n{}\n{AFTER_STARTUP}", run.executor.startup);
        let config = records::config(run, &tasks);
        let container = Container::launch(context, run, &run.container_id, &run.paths, &config, &script)?;
        context.with_run(run, |run| run.helper_pid = Some(container.pid()));
        Ok(Self {
            context,
            run,
            active: Vec::new(),
            container,
            reports: String::new(),
            registered: false,
            exit_at: None,
        })
    }

    /// Returns when the container is to be destroyed.
    fn run_until_exit(mut self) -> io::Result<()> {
        loop {
            let next_poll = Instant::now()
                + Duration::from_secs_f64(REAP_INTERVAL_SECONDS - now() % REAP_INTERVAL_SECONDS);
            while let Some(left) = next_poll.checked_duration_since(Instant::now()) {
                self.poll_reports(left)?;
            }
            let has_forked = self.active.iter().any(|task| task.pid.is_some());
            while has_forked && self.context.config.leaves_runs_alone && !self.context.stopping.is_cancelled()
            {
                std::thread::park();
            }
            let must_destroy = self.context.state.lock().run_mut(self.run).is_none_or(|run| run.must_destroy);
            if must_destroy || self.context.stopping.is_cancelled() {
                return Ok(());
            }
            if self.agent_is_up() {
                if self.container.has_exited() {
                    return self.poll_reports(Duration::ZERO);
                }
                self.reap_nested()?;
                self.kill_tasks()?;
                self.exit_if_done();
            }
        }
    }

    fn agent_is_up(&self) -> bool {
        self.context.state.lock().agents[self.run.agent].is_up()
    }

    /// Waits up to `timeout` for reports, handles them, and passes on the tasks that are queued.
    fn poll_reports(&mut self, timeout: Duration) -> io::Result<()> {
        let mut buffer = [0; 4096];
        self.container.channel.set_read_timeout(Some(timeout.max(Duration::from_micros(1))))?;
        match self.container.channel.read(&mut buffer) {
            Ok(length @ 1..) => self.reports.push_str(&String::from_utf8_lossy(&buffer[..length])),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => std::thread::sleep(timeout),
        }
        if !self.agent_is_up() {
            return Ok(());
        }
        while let Some(end) = self.reports.find('\n') {
            let line: String = self.reports.drain(..=end).collect();
            self.handle(&line)?;
        }
        if self.registered { self.start_queued_tasks() } else { Ok(()) }
    }

    fn handle(&mut self, report: &str) -> io::Result<()> {
        let mut words = report.split_whitespace();
        let event = words.next();
        let numbers: Vec<u64> = words.filter_map(|word| word.parse().ok()).collect();
        match (event, &numbers[..]) {
            (Some("registered"), []) => {
                self.registered = true;
                self.log(&format!("Executor registered on agent {}", self.run.agent_id));
            }
            (Some("forked"), &[key, pid]) => {
                self.log(&format!("Forked command at {pid}"));
                self.active
                    .iter_mut()
                    .filter(|task| task.key == key)
                    .for_each(|task| task.pid = Some(pid as u32));
                self.report(key, self.status("TASK_RUNNING", None))?;
            }
            (Some("exited"), &[key, code]) => {
                if let Some(position) = self.active.iter().position(|task| task.key == key) {
                    let killed = self.active.remove(position).terminated_at.is_some();
                    let (state, message) = terminal_state(wait_status(code as u32), killed);
                    self.log(&message);
                    self.report(key, self.status(state, Some(message)))?;
                    self.exit_at = (self.run.executor.kind == Kind::Command).then(|| Instant::now() + LINGER);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn start_queued_tasks(&mut self) -> io::Result<()> {
        let mut queued = Vec::new();
        for task in self.context.state.lock().run_mut(self.run).into_iter().flat_map(|run| &mut run.tasks) {
            if std::mem::take(&mut task.queued) && task.is_live() {
                queued.push(task.clone());
            }
        }
        for task in queued {
            self.run.paths.checkpoint_task(&task)?;
            self.log(&format!("Starting task {}", task.task.id));
            let nested = match self.run.executor.kind {
                Kind::Default => {
                    let id = Uuid::new_v4().to_string();
                    // The agent launches a nested container, so none starts once it has lost the task.
                    if !self.report(task.key, self.nested_status(&id, "TASK_STARTING", None))? {
                        continue;
                    }
                    Some(self.start_nested(&task, id)?)
                }
                _ => self.start_child(&task).map(|()| None)?,
            };
            self.active.push(ActiveTask { key: task.key, pid: None, nested, terminated_at: None });
        }
        Ok(())
    }

    fn start_child(&mut self, task: &TaskState) -> io::Result<()> {
        let command = task.task.command.replace('\'', r"'\''").replace('\n', "'\"$newline\"'");
        let key = task.key;
        let line = format!(
            "/bin/sh -c '{command}' 4>&- & echo forked {key} $! >&4; wait $! 2>/dev/null; echo exited {key} $? >&4"
        );
        if self.run.executor.kind == Kind::Custom {
            self.send_command(&format!("({line}) &"));
        } else {
            self.report(key, self.status("TASK_STARTING", None))?;
            self.send_command(&line);
        }
        Ok(())
    }

    fn start_nested(&mut self, task: &TaskState, id: String) -> io::Result<Container> {
        let paths = self.run.paths.nested(&id);
        paths.create_sandbox()?;
        let config = records::nested_config(self.run, &paths.sandbox, &task.task);
        let script = format!("exec </dev/null\n{}", task.task.command);
        let container = Container::launch(self.context, self.run, &id, &paths, &config, &script)?;
        let nested =
            NestedContainer { id: id.clone(), helper_pid: container.pid(), resources: task.task.resources };
        self.context.with_run(self.run, |run| run.nested.push(nested));
        layout::replace_link(&paths.sandbox, &self.run.paths.sandbox.join("tasks").join(&task.task.id))?;
        let running = self.nested_status(&id, "TASK_RUNNING", None);
        self.report(task.key, Status { executor_pid: Some(container.pid()), ..running })?;
        Ok(container)
    }

    fn reap_nested(&mut self) -> io::Result<()> {
        let exited = |task: &mut ActiveTask| task.nested.as_ref().is_some_and(Container::has_exited);
        for task in self.active.extract_if(.., exited).collect::<Vec<_>>() {
            let Some(container) = task.nested else { continue };
            let id = container.id.clone();
            let (state, message) = terminal_state(container.terminate()?, task.terminated_at.is_some());
            if let Some(run) = self.context.state.lock().run_mut(self.run) {
                run.nested.retain(|nested| nested.id != id);
                // A task group stands or falls together.
                if state != "TASK_FINISHED" {
                    run.kills.extend(self.active.iter().map(|other| other.key));
                }
            }
            self.report(task.key, self.nested_status(&id, state, Some(message)))?;
        }
        Ok(())
    }

    fn kill_tasks(&mut self) -> io::Result<()> {
        for key in self.context.with_run(self.run, |run| std::mem::take(&mut run.kills)) {
            if let Some(task) = self.active.iter_mut().find(|task| task.key == key) {
                task.terminated_at.get_or_insert_with(Instant::now);
                signal(&self.container, task, Signal::TERM);
            } else {
                let message = "Killed before delivery to the executor";
                let killed = Status::from_agent("TASK_KILLED", "REASON_TASK_KILLED_DURING_LAUNCH", message);
                self.report(key, killed)?;
            }
        }
        for task in
            self.active.iter().filter(|task| task.terminated_at.is_some_and(|at| at.elapsed() > KILL_GRACE))
        {
            signal(&self.container, task, Signal::KILL);
        }
        Ok(())
    }

    fn exit_if_done(&mut self) {
        let idle = self.registered && self.active.is_empty() && self.run.executor.kind != Kind::Custom;
        if idle && self.exit_at.is_none_or(|at| at <= Instant::now()) {
            self.registered = false;
            self.log("Stopped the socket accept loop");
            self.send_command("exit 0");
        }
    }

    fn send_command(&mut self, line: &str) {
        // An executor that has died is noticed at the next poll.
        let _ = self.container.channel.write_all(format!("{line}\n").as_bytes());
    }

    /// Mesos's own executors log to the container's stderr.
    fn log(&mut self, message: &str) {
        if self.run.executor.kind != Kind::Custom {
            let time = jiff::Timestamp::now().strftime("%m%d %H:%M:%S%.6f");
            let line = format!("I{time} {:5} executor.cpp:190] {message}\n", self.container.pid());
            let _ = self.container.stderr.write_all(line.as_bytes());
        }
    }

    fn status(&self, state: &'static str, message: Option<String>) -> Status {
        let container_id = Some(self.container.id.clone());
        Status { container_id, executor_pid: Some(self.container.pid()), ..Status::new(state, message) }
    }

    fn nested_status(&self, id: &str, state: &'static str, message: Option<String>) -> Status {
        let parent_container_id = Some(self.container.id.clone());
        Status { container_id: Some(id.to_owned()), parent_container_id, ..Status::new(state, message) }
    }

    /// Says whether the agent took the status.
    fn report(&self, key: u64, status: Status) -> io::Result<bool> {
        let Some(status) = self.context.state.lock().update(self.run, key, status) else { return Ok(false) };
        self.run.paths.checkpoint_update(&self.run.framework.id, &status).map(|()| true)
    }
}

fn signal(executor: &Container, task: &ActiveTask, signal: Signal) {
    match (&task.nested, task.pid) {
        (Some(nested), _) => processes::signal_below(nested.pid(), signal),
        (None, Some(pid)) => processes::signal_tree(executor.pid(), pid, signal),
        (None, None) => {}
    }
}

/// The terminal state and its message, in Mesos's words.
fn terminal_state(wait_status: u32, killed: bool) -> (&'static str, String) {
    let state = match wait_status {
        _ if killed => "TASK_KILLED",
        0 => "TASK_FINISHED",
        _ => "TASK_FAILED",
    };
    let signal = match wait_status & 0x7f {
        0 => return (state, format!("Command exited with status {}", wait_status >> 8)),
        1 => "Hangup".to_owned(),
        2 => "Interrupt".to_owned(),
        6 => "Aborted".to_owned(),
        9 => "Killed".to_owned(),
        11 => "Segmentation fault".to_owned(),
        13 => "Broken pipe".to_owned(),
        15 => "Terminated".to_owned(),
        other => format!("Unknown signal {other}"),
    };
    (state, format!("Command terminated with signal {signal}"))
}
