//! Finds runs in the work directory and the runtime directory.

use std::fs;
use std::path::{Path, PathBuf};

use sidelight_mesos::agent::ExecutorKind;
use sidelight_mesos::checkpoint::{self, Launch};
use sidelight_mesos::layout::{self, CONTAINERS, Sandbox, is_check, is_file_name, nest};
use sidelight_mesos::resources::COMMAND_ALLOWANCE;
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{RunKind, RunRecord};
use sidelight_proto::time::now_ms;

use super::allocation::charged;
use super::inbox::FileNews;
use super::{Run, Tracker, epoch_ms};
use crate::kernel::Cgroups;
use crate::limits::Limit;

const UNREAD_CHECKPOINTS: Limit = Limit {
    problem: "not all of a run's checkpointed tasks were read, so some cannot be selected by their ids",
    remedy: "select by executor for their usage and output",
};

/// A run that is first seen later than this after its start is not taken to have just begun.
const JUST_BEGUN_MS: i64 = 10_000;

impl Tracker {
    pub(super) fn apply_file_news(&mut self, news: FileNews) {
        match news {
            FileNews::Directory(path) => {
                let Some(work_dir) = self.places.work_dir.clone() else { return };
                let mut found = Vec::new();
                self.watches.descend(&work_dir, &path, &mut found);
                for sandbox in found {
                    self.track(sandbox);
                }
            }
            FileNews::Runtime(chain) if chain.is_empty() => self.list_runtime(&[]),
            FileNews::Runtime(chain) => self.inspect_runtime(&chain),
            FileNews::Overflow => {
                self.history.rescan();
                self.look_again();
            }
        }
    }

    /// Takes up the places that the agent has named, if they are new.
    pub(super) fn update_places(&mut self) {
        let places = self.host.places(&self.config);
        if places != self.places || !self.has_looked {
            self.cgroups = Cgroups::at(&places.cgroup_mount);
            self.places = places;
            self.host.runtime_dir_proven = false;
            self.has_looked = false;
            self.look_again();
            self.has_looked = true;
        }
    }

    /// Sets every watch anew, and looks at all that they would have told of.
    fn look_again(&mut self) {
        self.watches.clear();
        self.wants_state = true;
        self.look_around();
        for key in self.keys_where(|_| true) {
            self.watch_beside(key);
        }
    }

    /// Makes up for the watches that are missing, since their directory was or inotify is.
    pub(super) fn look_around(&mut self) {
        if let Some(work_dir) = self.places.work_dir.clone() {
            if !self.watches.sees_work_dir() && self.watches.failure.is_none() && work_dir.is_dir() {
                self.watches.watch_work_dir(&work_dir);
                if self.has_looked && self.watches.sees_work_dir() {
                    self.history.rescan();
                }
            }
            if !self.host.has_state()
                && !self.host.awaits_hostname()
                && let Some(agent_id) = layout::current_agent_id(&work_dir)
            {
                self.host.learn_agent_id(&agent_id);
            }
        }
        if !self.watches.sees_runtime_dir() || self.watches.failure.is_some() {
            self.list_runtime(&[]);
            // What is not listed any more has gone.
            let is_unwatched = |run: &Run| !self.watches.is_watching_container(&run.chain);
            for key in self.keys_where(|run| run.has_runtime_dir && run.is_live() && is_unwatched(run)) {
                if let Some(chain) = self.runs.get(&key).map(|run| run.chain.clone()) {
                    self.inspect_runtime(&chain);
                }
            }
        }
    }

    fn list_runtime(&mut self, parent: &[String]) {
        let Some(runtime_dir) = self.places.runtime_dir.clone() else { return };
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

    /// The same for a nested run, whose top-level run must be tracked. Checks are not runs.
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
        // A task can replace a nested sandbox, so that run's age is its runtime directory's.
        let directory = match &self.places.runtime_dir {
            _ if ancestors.is_empty() => self.sandbox_path(sandbox.as_deref()),
            Some(runtime_dir) => {
                Some(nest(runtime_dir, &ancestors).join(CONTAINERS).join(&record.container_id))
            }
            None => None,
        };
        let (made_at_ms, now) = (directory.as_deref().and_then(made_at_ms), now_ms());
        record.started_at_ms = made_at_ms.map_or(now, |made| made.min(now));
        record.start_is_unknown = made_at_ms.is_none();

        // No scan finds a nested run, so after a reboot only the ledger can lead to the rest of its output.
        self.must_save |= !ancestors.is_empty();
        let mut run = Run::new(ancestors, record, sandbox);
        if let Some(made) = made_at_ms.filter(|made| self.has_looked && now - made < JUST_BEGUN_MS) {
            run.began_after(made.min(now));
        }
        if let Some(framework) = self.host.frameworks.get(&run.record.framework_id) {
            run.set_framework(framework);
        }
        self.runs.insert(key, run);
        self.watch_beside(key);
        Some(key)
    }

    fn watch_beside(&mut self, key: u64) {
        let run =
            self.runs.get(&key).filter(|run| run.parent_key().is_none() && !self.history.is_scanning_now);
        if let Some((work_dir, sandbox)) =
            self.places.work_dir.as_deref().zip(run.and_then(|run| run.sandbox.as_deref()))
        {
            self.watches.watch_beside(work_dir, sandbox);
        }
    }

    pub(super) fn sandbox_path(&self, sandbox: Option<&Path>) -> Option<PathBuf> {
        Some(self.places.work_dir.as_ref()?.join(sandbox?))
    }

    /// Looks at the runtime directory of a container that has, or had, one.
    pub(super) fn inspect_runtime(&mut self, chain: &[String]) {
        let (Some(runtime_dir), Some((id, ancestors))) =
            (self.places.runtime_dir.clone(), chain.split_last())
        else {
            return;
        };
        let (directory, key) = (nest(&runtime_dir, chain), run_key(id));
        if is_check(id) {
            return;
        }
        // Before the files are read, so that no change falls between.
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
                self.wants_state |= self.strays.insert(id.clone());
                return;
            }
            // Its configuration, which says whether it is a task, comes before its pid.
            None if !directory.join("pid").exists() => None,
            _ => self.track_nested(ancestors, id),
        };
        self.strays.remove(id);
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
        self.strays.remove(id);
        match self.runs.get(&run_key(id)) {
            // A process that still runs outweighs a missing directory.
            Some(run)
                if run
                    .probe
                    .process
                    .is_some_and(|process| !self.proc.has_exited(&process, &mut self.reader)) => {}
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
        if let Some(kind) = launch.kind.filter(|_| run.parent_key().is_none()) {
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
        let Some((work_dir, sandbox)) = self.places.work_dir.as_deref().zip(sandbox) else { return };
        let Some(framework) = checkpoint::framework(work_dir, &sandbox) else { return };
        let tasks = checkpoint::tasks(work_dir, &sandbox);
        let Some(run) = self.runs.get_mut(&key) else { return };
        run.set_framework(&framework);
        if run.listed && self.host.has_state() {
            return;
        }
        if tasks.len() >= checkpoint::MAX_TASKS {
            let detail = format!("executor {:?} has {} or more", sandbox.executor_id, checkpoint::MAX_TASKS);
            run.limits.note(UNREAD_CHECKPOINTS, detail);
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
