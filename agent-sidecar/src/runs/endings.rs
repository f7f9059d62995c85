//! Decides when a run has ended, and when all has been said about it.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use sidelight_proto::ingest::v1::TaskRecord;
use sidelight_proto::v1::UnmeasuredReason;

use super::discovery::changed_at_ms;
use super::host::Containerizer;
use super::ledger::EndedRun;
use super::{Run, Tracker};

/// How long an end waits for the last sample, after the agent has called the run complete.
const LAST_SAMPLE_TIMEOUT: Duration = Duration::from_secs(3);

/// How long an end waits for the agent to say how the run's tasks ended.
const OUTCOME_TIMEOUT: Duration = Duration::from_secs(2);

/// A Docker run waits this long instead. `docker run` goes on copying its output after the container has
/// exited, and only the agent can tell that it has finished.
const DOCKER_OUTCOME_TIMEOUT: Duration = Duration::from_secs(600);

/// What `docker run` exits with when it could not start the container.
const DOCKER_RUN_FAILED: i32 = 125;

/// How long a run is kept after its end for the agent to say so after all.
const LATE_OUTCOME_TIMEOUT: Duration = Duration::from_secs(60);

/// How long a run must be missing from the agent's replies when it has no runtime directory either.
const CONFIRMED_ABSENCE: Duration = Duration::from_secs(5);

/// How long it must be missing when nothing else can tell.
const UNCONFIRMED_ABSENCE: Duration = Duration::from_secs(60);

/// How long when ACLs may be hiding it. This only bounds the runs that are kept.
const HIDDEN_ABSENCE: Duration = Duration::from_secs(86_400);

/// How long a finished run is remembered after the agent last listed it.
const FINISHED_TTL: Duration = Duration::from_secs(600);

/// The most finished runs that are remembered. An agent lists 7,500 at most by default.
const MAX_FINISHED: usize = 20_000;

/// The most ended runs whose whole record is kept, for a store that is new or restored.
const MAX_ENDED: usize = 1000;

/// The steps of a deferred history scan that are made at shutdown. The next start does the rest.
const SHUTDOWN_SCAN_STEPS: usize = 8;

impl Tracker {
    /// The runtime directory or the cgroup says that a run's container is over.
    pub(super) fn note_exit(&mut self, key: u64, at_ms: Option<i64>, exit_code: Option<i32>) {
        let Some(run) = self.runs.get_mut(&key).filter(|run| run.record.end.is_none()) else { return };
        self.wants_state |= run.is_live();
        run.end(at_ms, exit_code);
        // A watch with a pidfd sees the exit itself, and would otherwise read the process too early.
        let lacks_pidfd = run.watched && (run.probe.process.is_none() || !self.proc.has_pidfd);
        if let Some(exits) = self.exits.as_ref().filter(|_| lacks_pidfd) {
            exits.exited(key);
        }
    }

    /// The agent says that a run is over.
    pub(super) fn note_completed(&mut self, key: u64) {
        let wanted_state = self.wants_state;
        self.note_exit(key, None, None);
        self.wants_state = wanted_state;
        self.runs.entry(key).and_modify(|run| run.completed = true);
    }

    /// Takes note of the runs that a whole reply, asked for at `began`, did and did not list.
    pub(super) fn note_absences(
        &mut self,
        listed: &HashSet<u64>,
        began: Instant,
        has_restarted: bool,
        lists_nested: bool,
    ) {
        for key in listed {
            self.finished.entry(*key).and_modify(|listed_at| *listed_at = began);
        }
        let (may_hide, agent_id) = (self.host.may_hide_runs(), &self.host.info.agent_id);
        let mut gone = self.superseded_runs(listed, began);
        for run in self.runs.values_mut().filter(|run| run.record.end.is_none() && run.discovered.0 < began) {
            let could_be_listed = !run.is_nested() || lists_nested || self.host.has_state();
            if listed.contains(&run.key) {
                run.absent_since = None;
            } else if could_be_listed {
                run.absent_since.get_or_insert(began);
                let may_have_survived = may_hide && run.is_checkpointed && run.record.agent_id == *agent_id;
                // A restarted agent has recovered all that still runs, and a real id replaces a synthetic
                // one.
                let is_explained =
                    (has_restarted && !may_have_survived) || (run.anonymous && self.host.has_state());
                if is_explained && !run.watched {
                    gone.push(run.key);
                }
            }
        }
        for key in gone {
            self.note_completed(key);
        }
    }

    /// The missing runs whose executor is listed with a later container. It has one at a time.
    fn superseded_runs(&self, listed: &HashSet<u64>, began: Instant) -> Vec<u64> {
        let (present, missing): (Vec<_>, Vec<_>) = (self.runs.values())
            .filter(|run| run.is_live() && !run.is_nested() && !run.anonymous)
            .partition(|run| listed.contains(&run.key));
        let is_superseded = |old: &&Run| {
            present.iter().any(|new| {
                (&new.record.framework_id, &new.record.executor_id)
                    == (&old.record.framework_id, &old.record.executor_id)
                    && new.record.started_at_ms > old.record.started_at_ms
            })
        };
        let missing = missing.into_iter().filter(|run| run.discovered.0 < began && !run.watched);
        missing.filter(is_superseded).map(|run| run.key).collect()
    }

    /// Whether a run that shows no sign of life has lacked one for long enough.
    fn has_vanished(&self, run: &Run) -> bool {
        if run.has_runtime_dir || run.watched || run.is_read_from_kernel() {
            return false;
        }
        let is_confirmed = self.host.runtime_dir_shows_all();

        match run.absent_since {
            Some(since) if self.host.may_hide_runs() => since.elapsed() > HIDDEN_ABSENCE,
            Some(since) if self.host.is_answering() => {
                since.elapsed() > if is_confirmed { CONFIRMED_ABSENCE } else { UNCONFIRMED_ABSENCE }
            }
            _ => is_confirmed && !run.listed && run.age() > UNCONFIRMED_ABSENCE,
        }
    }

    /// Finds the runs that ended unseen, if `may_scan`, and closes those that are due.
    pub(super) fn report_ends(&mut self, may_scan: bool) {
        self.work_dir_lock.try_lock(self.paths.work_dir.as_deref());
        // The scan waits as a whole, or it would have to keep every run that it finds.
        if may_scan && !self.work_dir_lock.is_deferring() {
            self.scan_history();
        }
        self.close_runs(false);
    }

    /// Closes every run that is over, since the sidecar is stopping.
    pub(super) fn report_ends_at_shutdown(&mut self) {
        if self.work_dir_lock.is_deferring() {
            (0..SHUTDOWN_SCAN_STEPS).for_each(|_| self.scan_history());
        }
        self.close_runs(true);
    }

    /// Puts an end into the record of each run that is over, once it has waited enough, or at once
    /// with `force`. Nested runs go first, since their parent's total includes theirs.
    fn close_runs(&mut self, force: bool) {
        for key in self.keys_where(|run| run.is_live() && self.has_vanished(run)) {
            self.note_completed(key);
        }
        let is_over = |parent| self.runs.get(&parent).is_none_or(|parent| !parent.is_live());
        let is_orphaned = |run: &Run| run.is_live() && !run.watched && run.parent_key().is_some_and(is_over);
        for key in self.keys_where(is_orphaned) {
            self.note_exit(key, None, None);
        }
        for is_nested in [true, false] {
            let open = self.runs.values().filter(|run| run.record.end.is_none());
            let waited_for: HashSet<_> = open.filter_map(Run::parent_key).collect();
            let is_due = |run: &Run| {
                let Some(ending) = run.ending.filter(|_| run.record.end.is_none()) else { return false };
                let waited = ending.detected_at.elapsed();
                let lacks_sample = run.watched && (!run.completed || waited < LAST_SAMPLE_TIMEOUT);
                let lacks_nested = waited_for.contains(&run.key) && waited < LAST_SAMPLE_TIMEOUT;
                let may_get_outcome = if run.docker {
                    waited < DOCKER_OUTCOME_TIMEOUT
                        && (run.absent_since.is_none() || waited < OUTCOME_TIMEOUT)
                } else {
                    waited < OUTCOME_TIMEOUT && (self.host.has_state() || !self.host.polled)
                };
                let lacks_outcome = !run.has_outcome() && !run.completed && may_get_outcome;
                let must_wait =
                    lacks_sample || lacks_nested || lacks_outcome || self.work_dir_lock.defers(&run.record);
                run.is_nested() == is_nested && (force || !must_wait)
            };
            for key in self.keys_where(is_due) {
                self.close(key);
            }
        }
    }

    pub(super) fn close(&mut self, key: u64) {
        if self.runs.get(&key).is_some_and(|run| !run.has_outcome()) {
            self.read_checkpoints(key);
        }
        let top_level = self.runs.get(&key).filter(|run| !run.is_nested());
        let sandbox = top_level.and_then(|run| run.sandbox.as_deref());
        let parent = self.runs.get(&key).and_then(|run| self.runs.get(&run.parent_key()?));
        let parents_end = parent.and_then(|parent| parent.record.end).filter(|end| !end.time_is_unknown);
        let parents_end_ms = parents_end.map(|end| end.at_ms);
        let last_change_ms = self.sandbox_path(sandbox).as_deref().and_then(changed_at_ms).or(parents_end_ms);
        let reason = self.runs.get(&key).map(|run| self.unmeasured_reason(run)).unwrap_or_default();
        let Some(run) = self.runs.get_mut(&key) else { return };
        run.record.set_unmeasured_reason(reason);
        run.record.oom_unknown = self.host.containerizer(run) == Some(Containerizer::Docker)
            && !run.has_oom_count
            && reason != UnmeasuredReason::NeverStarted;
        run.record.has_foreign_logger = self.host.foreign_logger.is_some();
        if let Some(exits) = self.exits.as_ref().filter(|_| run.watched) {
            exits.forget(key);
        }
        // What its nested runs used after its own last sample.
        if let Some(time_ms) = run.last_sample_ms.filter(|_| run.counter.has_nested()) {
            run.push_cpu_total(time_ms + 1, run.counter.total());
            run.last_sample_ms = Some(time_ms + 1);
        }
        run.close(last_change_ms);
        self.track_unseen_tasks(key);
    }

    fn unmeasured_reason(&self, run: &Run) -> UnmeasuredReason {
        let is_docker = self.host.containerizer(run) == Some(Containerizer::Docker);
        let never_started = |task: &TaskRecord| {
            matches!(&task.reason[..], "REASON_CONTAINER_LAUNCH_FAILED" | "REASON_TASK_KILLED_DURING_LAUNCH")
                || (is_docker && task.exit_code == Some(DOCKER_RUN_FAILED))
        };
        let (parent, tasks) = (run.parent_key().and_then(|parent| self.runs.get(&parent)), &run.record.tasks);
        if run.counter.total().is_some() || run.probe.cpu_source().is_some() {
            UnmeasuredReason::Unspecified
        } else if !tasks.is_empty() && tasks.iter().all(never_started) {
            UnmeasuredReason::NeverStarted
        } else if let Some(parent) = parent {
            parent.counter.total().map_or(UnmeasuredReason::Unspecified, |_| UnmeasuredReason::InParent)
        } else if !run.was_seen_live {
            UnmeasuredReason::NotSeen
        } else if is_docker && tasks.iter().any(|task| task.exit_code.is_some()) {
            self.docker.unmeasured_reason()
        } else {
            UnmeasuredReason::Unspecified
        }
    }

    /// Lets go of the runs that have been reported in full.
    pub(super) fn retire_runs(&mut self) {
        let now = Instant::now();
        let expects_outcome = self.host.polled && !self.host.is_stateless();
        let parents: HashSet<_> =
            self.runs.values().filter(|run| run.end_sequence.is_none()).filter_map(Run::parent_key).collect();
        let retired = self.runs.extract_if(|key, run| {
            let is_late = run.ending.is_some_and(|ending| now - ending.detected_at > LATE_OUTCOME_TIMEOUT);
            let is_final = run.completed || run.has_outcome() || is_late || !expects_outcome;
            run.end_sequence.is_some()
                && !run.changed
                && !run.notice_due
                && is_final
                && !parents.contains(key)
        });
        for (key, run) in retired {
            self.limits.merge(&run.limits);
            if !run.is_history {
                self.finished.insert(key, now);
                // A run that is found a second time is ended again, without its figures.
                if !self.ended.iter().any(|known| known.key == key) {
                    self.ended.push_back(EndedRun::from(&run));
                }
            }
        }
        self.ended.drain(..self.ended.len().saturating_sub(MAX_ENDED));
    }

    /// Forgets the finished runs that nothing will mention again.
    pub(super) fn forget_finished(&mut self) {
        if self.host.has_state() || self.finished.len() > MAX_FINISHED {
            let memory = if self.finished.len() > MAX_FINISHED { LATE_OUTCOME_TIMEOUT } else { FINISHED_TTL };
            self.finished.retain(|_, listed_at| listed_at.elapsed() < memory);
        }
    }
}
