//! Finds runs in the work directory and the runtime directory.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use sidelight_mesos::agent::ExecutorKind;
use sidelight_mesos::checkpoint::{self, Launch};
use sidelight_mesos::layout::{CONTAINERS, Sandbox, is_check, is_file_name, nest};
use sidelight_mesos::resources::COMMAND_ALLOWANCE;
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{RunKind, RunRecord};
use sidelight_proto::time::now_ms;

use super::allocation::charged;
use super::inbox::WatchEvent;
use super::{Run, Tracker};
use crate::kernel::{Cgroups, DockerContainer, DockerScope};
use crate::limits::Limit;
use crate::sandbox::task_containers;

const UNREAD_CHECKPOINTS: Limit = Limit {
    problem: "not all of a run's checkpointed tasks were read, so some cannot be selected by their ids",
    remedy: "select by executor for their usage and output",
};

/// Of one task group. A task can make up any number, which must not crowd out other runs' reports.
const MAX_UNSEEN_TASKS: usize = 200;

const UNREAD_TASK_LINKS: Limit = Limit {
    problem: "not all links to a task group's tasks were read, so tasks that ran unseen may not be recorded",
    remedy: "look for their output in the executor's sandbox",
};

/// A run that is first seen later than this after its start is not taken to have just begun.
const JUST_BEGUN_MS: i64 = 10_000;

/// The default of the agent's `--sandbox_directory`.
const DEFAULT_SANDBOX_MOUNT: &str = "/mnt/mesos/sandbox";

impl Tracker {
    pub(super) fn apply_watch_event(&mut self, event: WatchEvent) {
        match event {
            WatchEvent::Directory(path) => {
                let Some(work_dir) = self.paths.work_dir.clone() else { return };
                let mut found = Vec::new();
                self.watches.descend(&work_dir, &path, &mut found);
                for sandbox in found {
                    self.track(sandbox);
                }
            }
            WatchEvent::Runtime(chain) if chain.is_empty() => self.list_runtime(&[]),
            WatchEvent::Runtime(chain) => self.inspect_runtime(&chain),
            WatchEvent::Overflow => {
                self.history.rescan();
                self.reset_watches();
            }
        }
    }

    /// Adopts the paths that the agent has named, if they are new.
    pub(super) fn update_paths(&mut self) {
        let paths = self.host.paths(&self.config);
        if paths != self.paths || !self.is_past_first_scan {
            self.cgroups = Cgroups::at(&paths.cgroup_mount);
            self.paths = paths;
            self.host.runtime_dir_proven = false;
            self.is_past_first_scan = false;
            self.reset_watches();
            self.is_past_first_scan = true;
        }
    }

    /// Searches for Docker containers if, and where, the agent's flags call for it.
    pub(super) fn update_docker_search(&mut self) {
        let is_wanted = self.host.flags.as_ref().is_none_or(|flags| flags.has_docker())
            || self.runs.values().any(|run| run.docker);
        let scope = is_wanted.then(|| DockerScope {
            cgroup_mount: self.paths.cgroup_mount.clone(),
            mesos_parent: self.paths.cgroup_parent.trim_start_matches('/').into(),
            sandbox_mount: self.host.sandbox_mount.clone().unwrap_or(DEFAULT_SANDBOX_MOUNT.into()),
        });
        self.docker.search_in(scope, &self.proc, &self.watches, self.exits.clone());
    }

    pub(super) fn apply_docker_container(&mut self, container: DockerContainer) {
        // Its sandbox may have been made in a directory that is not watched.
        let is_ours =
            |sandbox: &Sandbox| self.sandbox_path(Some(&sandbox.path)).is_some_and(|path| path.exists());
        if let Some(sandbox) = Sandbox::from_path(&container.sandbox).filter(is_ours) {
            self.track(sandbox);
        }
        let key = run_key(&container.container_id);
        self.docker.unclaimed.insert(key, container);
        self.attach(key);
    }

    /// Sets every watch anew, and scans for all that they would have reported.
    fn reset_watches(&mut self) {
        self.watches.clear();
        self.wants_state = true;
        self.poll_directories();
        for key in self.keys_where(|_| true) {
            self.watch_siblings(key);
        }
    }

    /// Makes up for the watches that are missing, since their directory was or inotify is.
    pub(super) fn poll_directories(&mut self) {
        if let Some(work_dir) = self.paths.work_dir.clone() {
            if !self.watches.sees_work_dir() && self.watches.failure.is_none() && work_dir.is_dir() {
                self.watches.watch_work_dir(&work_dir);
                if self.is_past_first_scan && self.watches.sees_work_dir() {
                    self.history.rescan();
                }
            }
            if !self.host.has_state() {
                self.host.learn_from_checkpoint(&work_dir);
            }
        }
        if !self.watches.sees_runtime_dir() || self.watches.failure.is_some() {
            self.list_runtime(&[]);
            // What is not listed any more has gone.
            let live = self.runs.values().filter(|run| run.has_runtime_dir && run.is_live());
            let unwatched = live.filter(|run| !self.watches.is_watching_container(&run.chain));
            for chain in unwatched.map(|run| run.chain.clone()).collect::<Vec<_>>() {
                self.inspect_runtime(&chain);
            }
        }
    }

    fn list_runtime(&mut self, parent: &[String]) {
        let Some(runtime_dir) = self.paths.runtime_dir.clone() else { return };
        if parent.is_empty() {
            self.watches.watch_container(&runtime_dir, parent);
        }
        for chain in self.watches.list_runtime(&runtime_dir, parent).unwrap_or_default() {
            if !self.watches.is_watching_container(&chain) {
                self.inspect_runtime(&chain);
            }
        }
    }

    /// Starts to track a top-level run, unless it is known. Returns its key unless it is finished.
    pub(super) fn track(&mut self, sandbox: Sandbox) -> Option<u64> {
        let Sandbox { agent_id, framework_id, executor_id, container_id, path } = sandbox;
        let record = RunRecord { container_id, agent_id, framework_id, executor_id, ..RunRecord::default() };
        self.track_record(Vec::new(), record, Some(path))
    }

    /// Tracks a nested run, whose top-level run must be tracked. Health checks are not runs.
    pub(super) fn track_nested(&mut self, ancestors: &[String], container_id: &str) -> Option<u64> {
        let top = self.runs.get(&run_key(ancestors.first()?))?;
        let below = [&ancestors[1..], &[container_id.to_owned()]].concat();
        if below.iter().any(|id| is_check(id) || !is_file_name(id)) {
            return None;
        }
        let record = RunRecord {
            container_id: container_id.to_owned(),
            agent_id: top.record.agent_id.clone(),
            framework_id: top.record.framework_id.clone(),
            framework_name: top.record.framework_name.clone(),
            principal: top.record.principal.clone(),
            role: top.record.role.clone(),
            executor_id: top.record.executor_id.clone(),
            ..RunRecord::default()
        };
        let sandbox = top.sandbox.as_deref().map(|sandbox| nest(sandbox, &below));
        self.track_record(ancestors.to_vec(), record, sandbox)
    }

    /// Tracks the nested runs of an ended task group that nothing but its sandbox tells of, as after a reboot.
    pub(super) fn track_unseen_tasks(&mut self, key: u64) {
        let may_be_group =
            |run: &&Run| matches!(run.record.kind(), RunKind::TaskGroup | RunKind::Unspecified);
        let Some(top) = self.runs.get(&key).filter(may_be_group) else { return };
        let Some((work_dir, sandbox)) = self.paths.work_dir.as_deref().zip(top.sandbox.as_deref()) else {
            return;
        };
        let Ok(links) = task_containers(work_dir, sandbox) else { return };
        let (chain, mut found) = (top.chain.clone(), 0);
        for (index, id) in links.enumerate() {
            if index == checkpoint::MAX_TASKS || found == MAX_UNSEEN_TASKS {
                return self.limits.record(UNREAD_TASK_LINKS, format!("run {:?}", chain[0]));
            }
            if let Some(id) = id.filter(|id| !self.runs.contains_key(&run_key(id)))
                && let Some(nested) = self.track_nested(&chain, &id)
                && let Some(run) = self.runs.get_mut(&nested)
            {
                (run.completed, run.is_history, found) = (true, true, found + 1);
                self.close(nested);
            }
        }
    }

    pub(super) fn track_record(
        &mut self,
        ancestors: Vec<String>,
        mut record: RunRecord,
        sandbox: Option<PathBuf>,
    ) -> Option<u64> {
        let key = run_key(&record.container_id);
        if self.finished.contains_key(&key) {
            return None;
        }
        if let Some(run) = self.runs.get_mut(&key) {
            if run.sandbox.is_none() && sandbox.is_some() {
                run.sandbox = sandbox;
                run.touch();
            }
            return Some(key);
        }
        let in_runtime_dir =
            |root: &PathBuf| nest(root, &ancestors).join(CONTAINERS).join(&record.container_id);
        // A task can replace a nested sandbox, so that run's age is its runtime directory's.
        let directory = match &ancestors[..] {
            [] => self.sandbox_path(sandbox.as_deref()),
            _ => self.paths.runtime_dir.as_ref().map(in_runtime_dir),
        };
        let (made_at_ms, now) = (directory.as_deref().and_then(made_at_ms), now_ms());
        record.started_at_ms = made_at_ms.map_or(now, |made| made.min(now));
        record.start_is_unknown = made_at_ms.is_none();

        // After a reboot only the ledger knows what a nested run was, and where it lay if it was no task.
        self.must_save |= !ancestors.is_empty();
        let mut run = Run::new(ancestors, record, sandbox);
        if let Some(made) = made_at_ms.filter(|made| self.is_past_first_scan && now - made < JUST_BEGUN_MS) {
            run.began_after(made.min(now));
        }
        if let Some(framework) = self.host.frameworks.get(&run.record.framework_id) {
            run.set_framework(framework);
        }
        self.runs.insert(key, run);
        self.watch_siblings(key);
        Some(key)
    }

    fn watch_siblings(&mut self, key: u64) {
        let run = self.runs.get(&key).filter(|run| !run.is_nested() && !self.history.is_scanning_now);
        let sandbox = run.and_then(|run| run.sandbox.as_deref());
        if let Some((work_dir, sandbox)) = self.paths.work_dir.as_deref().zip(sandbox) {
            self.watches.watch_siblings(work_dir, sandbox);
        }
    }

    pub(super) fn sandbox_path(&self, sandbox: Option<&Path>) -> Option<PathBuf> {
        Some(self.paths.work_dir.as_ref()?.join(sandbox?))
    }

    /// Looks at the runtime directory of a container that has, or had, one.
    pub(super) fn inspect_runtime(&mut self, chain: &[String]) {
        let Some(runtime_dir) = self.paths.runtime_dir.clone() else { return };
        let Some((id, ancestors)) = chain.split_last().filter(|(id, _)| !is_check(id)) else { return };
        let (directory, key) = (nest(&runtime_dir, chain), run_key(id));

        // The watch is set before the files are read, so that no change falls between.
        self.watches.watch_container(&runtime_dir, chain);
        match directory.try_exists() {
            Ok(true) => {}
            Ok(false) => return self.lose_runtime_dir(chain, runtime_dir.is_dir()),
            Err(_) => return,
        }
        if self.finished.contains_key(&key) {
            return;
        }
        let is_new = self.runs.get(&key).is_none_or(|run| !run.has_launch);
        let launch = is_new.then(|| checkpoint::launch(&directory)).flatten();
        let tracked = match &launch {
            _ if self.runs.contains_key(&key) => Some(key),
            Some(launch) if launch.debug => None,
            Some(launch) if ancestors.is_empty() => Sandbox::from_path(&launch.directory)
                .filter(|sandbox| sandbox.container_id == *id)
                .and_then(|sandbox| self.track(sandbox)),
            None if ancestors.is_empty() => {
                self.wants_state |= self.unmatched_dirs.insert(id.clone());
                return;
            }
            // Its configuration, which says whether it is a task, comes before its pid.
            None if !directory.join("pid").exists() => None,
            _ => self.track_nested(ancestors, id),
        };
        self.unmatched_dirs.remove(id);
        let Some(run) = tracked.and_then(|key| self.runs.get_mut(&key)) else { return };
        (run.has_runtime_dir, run.docker, self.host.runtime_dir_proven) = (true, false, true);
        self.attach(key);
        if let Some(launch) = launch {
            self.apply_launch(key, &launch);
        }
        if let Some(exit) = checkpoint::exit(&directory) {
            self.note_exit(key, Some(epoch_ms(exit.at)), exit.code);
        }
        if directory.join(CONTAINERS).exists() {
            self.list_runtime(chain);
        }
    }

    fn lose_runtime_dir(&mut self, chain: &[String], is_credible: bool) {
        let was_watched = self.watches.is_watching_container(chain);
        self.watches.forget_container(chain);
        let Some(id) = chain.last() else { return };
        self.unmatched_dirs.remove(id);
        let mut is_running = |process| !self.proc.has_exited(&process, &mut self.reader);
        match self.runs.get(&run_key(id)) {
            // A process that still runs outweighs a missing directory.
            Some(run) if run.probe.process.is_some_and(&mut is_running) => {}
            Some(run) if is_credible => self.note_exit(run.key, was_watched.then(now_ms), None),
            None if chain.len() == 1 && !self.finished.contains_key(&run_key(id)) => {
                self.wants_state = true;
                self.history.rescan();
            }
            _ => {}
        }
    }

    fn apply_launch(&mut self, key: u64, launch: &Launch) {
        let Some(run) = self.runs.get_mut(&key) else { return };
        run.has_launch = true;
        run.set(|record| &mut record.role, &launch.role);
        if let Some(kind) = launch.kind.filter(|_| !run.is_nested()) {
            run.set_kind(kind);
            run.set(|record| &mut record.executor_name, &launch.executor_name);
        }
        if let Some(task) = launch.task.as_ref().filter(|_| run.record.tasks.is_empty()) {
            run.merge_task(task);
        }
        if run.record.allocation.is_none() {
            let rules = self.host.rules();
            match &launch.task {
                Some(task) => run.allocate(rules.command(task, COMMAND_ALLOWANCE), true),
                None if run.record.kind() == RunKind::Nested => {
                    run.allocate(charged(launch.resources), false)
                }
                None => run.allocate(rules.launched(launch.resources, launch.limits), false),
            }
        }
        if run.record.framework_name.is_empty() {
            self.read_checkpoints(key);
        }
    }

    /// Learns what a checkpointing framework's files say of a run, for when the agent does not.
    pub(super) fn read_checkpoints(&mut self, key: u64) {
        let sandbox = self.runs.get(&key).and_then(|run| Sandbox::from_path(run.sandbox.as_deref()?));
        let Some((work_dir, sandbox)) = self.paths.work_dir.as_deref().zip(sandbox) else { return };
        let Some(framework) = checkpoint::framework(work_dir, &sandbox) else { return };
        let tasks = checkpoint::tasks(work_dir, &sandbox);
        let Some(run) = self.runs.get_mut(&key) else { return };
        run.set_framework(&framework);
        if run.listed && self.host.has_state() {
            return;
        }
        if tasks.len() >= checkpoint::MAX_TASKS {
            let detail = format!("executor {:?} has {} or more", sandbox.executor_id, checkpoint::MAX_TASKS);
            run.limits.record(UNREAD_CHECKPOINTS, detail);
        }
        if let [task] = &tasks[..]
            && task.id == sandbox.executor_id
            && task.executor_id.is_empty()
        {
            run.set_kind(ExecutorKind::Command);
            run.set(|record| &mut record.role, &task.role);
            run.allocate(self.host.rules().command(task, COMMAND_ALLOWANCE), true);
        }
        self.merge_tasks(key, &tasks, false);
    }
}

/// Not every file system knows when a directory was made, and one that was copied was made late.
pub(super) fn made_at_ms(directory: &Path) -> Option<i64> {
    let metadata = fs::symlink_metadata(directory).ok()?;
    [metadata.created(), metadata.modified()].into_iter().flatten().min().map(epoch_ms)
}

/// The agent touches a sandbox when its run has ended.
pub(super) fn changed_at_ms(directory: &Path) -> Option<i64> {
    fs::symlink_metadata(directory).ok()?.modified().ok().map(epoch_ms)
}

fn epoch_ms(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}
