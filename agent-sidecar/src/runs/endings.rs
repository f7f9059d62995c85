//! Decides when a run has ended, and when all has been said about it.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use sidelight_proto::ingest::v1::{Sample, TaskRecord};
use sidelight_proto::v1::UnmeasuredReason;

use super::discovery::changed_at_ms;
use super::host::Containerizer;
use super::ledger::EndedRun;
use super::{Run, Tracker};

/// How long an end waits for the last sample, after the agent has called the run complete.
const LAST_SAMPLE_WAIT: Duration = Duration::from_secs(3);

/// How long an end waits for the agent to say how the run's tasks ended.
const OUTCOME_WAIT: Duration = Duration::from_secs(2);

/// The same for a Docker run. `docker run` goes on copying its output after the container has exited,
/// and only the agent can tell that it has finished.
const DOCKER_OUTCOME_WAIT: Duration = Duration::from_secs(600);

/// What `docker run` exits with when it could not start the container.
const DOCKER_RUN_FAILED: i32 = 125;

/// How long a run is kept after its end for the agent to say so after all.
const LATE_OUTCOME_WAIT: Duration = Duration::from_secs(60);

/// How long a run must be missing from the agent's replies when it has no runtime directory either.
const CONFIRMED_ABSENCE: Duration = Duration::from_secs(5);

/// How long it must be missing when nothing else can tell.
const UNCONFIRMED_ABSENCE: Duration = Duration::from_secs(60);

/// How long when ACLs may be hiding it. This only bounds the runs that are kept.
const HIDDEN_ABSENCE: Duration = Duration::from_secs(86_400);

/// How long a finished run is remembered after the agent last listed it.
const FINISHED_MEMORY: Duration = Duration::from_secs(600);

/// The most finished runs that are remembered. An agent lists 7,500 at most by default.
const MAX_FINISHED: usize = 20_000;

/// The most ended runs whose whole record is kept, for a store that is new or restored.
const MAX_ENDED: usize = 1000;

impl Tracker {
    /// The runtime directory or the cgroup says that a run's container is over.
    pub(super) fn note_exit(&mut self, key: u64, at_ms: Option<i64>, exit_code: Option<i32>) {
        let Some(run) = self.runs.get_mut(&key).filter(|run| run.record.end.is_none()) else { return };
        self.wants_state |= run.is_live();
        run.end(at_ms, exit_code);
        // A watch on a process needs no telling, and would otherwise read it before it has exited.
        if let Some(exits) = self
            .exits
            .as_ref()
            .filter(|_| run.watched && (run.probe.process.is_none() || !self.proc.has_pidfd()))
        {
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
        let (may_hide, agent_id) = (self.host.may_hide_runs(), &self.host.facts.agent_id);
        let mut gone = self.superseded_runs(listed, began);
        for run in self.runs.values_mut().filter(|run| run.record.end.is_none() && run.discovered < began) {
            let could_be_listed = run.parent_key().is_none() || lists_nested || self.host.has_state();
            if listed.contains(&run.key) {
                run.absent_since = None;
            } else if could_be_listed {
                run.absent_since.get_or_insert(began);
                let may_have_survived = may_hide && run.is_checkpointed && run.record.agent_id == *agent_id;
                // A restarted agent has recovered all that still runs, and a real id replaces a made-up one.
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
            .filter(|run| run.is_live() && run.parent_key().is_none() && !run.anonymous)
            .partition(|run| listed.contains(&run.key));
        let is_superseded = |old: &&Run| {
            present.iter().any(|new| {
                (&new.record.framework_id, &new.record.executor_id)
                    == (&old.record.framework_id, &old.record.executor_id)
                    && new.record.started_at_ms > old.record.started_at_ms
            })
        };
        let missing = missing.into_iter().filter(|run| run.discovered < began && !run.watched);
        missing.filter(is_superseded).map(|run| run.key).collect()
    }

    /// Whether a run that shows no sign of life has lacked one for long enough.
    fn has_vanished(&self, run: &Run) -> bool {
        if run.has_runtime_dir || run.watched || run.is_read_from_kernel() {
            return false;
        }
        let is_confirmed = self.host.runtime_dir_shows_all();
        let is_answering = self.host.has_state() || (self.host.has_containers && !self.host.is_recovering());
        match run.absent_since {
            Some(since) if self.host.may_hide_runs() => since.elapsed() > HIDDEN_ABSENCE,
            Some(since) if is_answering => {
                since.elapsed() > if is_confirmed { CONFIRMED_ABSENCE } else { UNCONFIRMED_ABSENCE }
            }
            _ => is_confirmed && !run.listed && run.discovered.elapsed() > UNCONFIRMED_ABSENCE,
        }
    }

    /// Puts an end into the record of each run that is over, once it has waited enough, or at once
    /// with `hurry`. Nested runs go first, since their parent's total includes theirs.
    pub(super) fn close_runs(&mut self, hurry: bool) {
        for key in self.keys_where(|run| run.is_live() && self.has_vanished(run)) {
            self.note_completed(key);
        }
        let is_over = |parent| self.runs.get(&parent).is_none_or(|parent| !parent.is_live());
        for key in
            self.keys_where(|run| run.is_live() && !run.watched && run.parent_key().is_some_and(is_over))
        {
            self.note_exit(key, None, None);
        }
        for is_nested in [true, false] {
            let open = self.runs.values().filter(|run| run.record.end.is_none());
            let waited_for: HashSet<_> = open.filter_map(Run::parent_key).collect();
            let is_due = |run: &Run| {
                let Some(ending) = run.ending.filter(|_| run.record.end.is_none()) else { return false };
                let waited = ending.noticed.elapsed();
                let lacks_sample = run.watched && (!run.completed || waited < LAST_SAMPLE_WAIT);
                let lacks_nested = waited_for.contains(&run.key) && waited < LAST_SAMPLE_WAIT;
                let may_be_told = if run.docker {
                    waited < DOCKER_OUTCOME_WAIT && (run.absent_since.is_none() || waited < OUTCOME_WAIT)
                } else {
                    waited < OUTCOME_WAIT && (self.host.has_state() || !self.host.polled)
                };
                let lacks_outcome = !run.has_outcome() && !run.completed && may_be_told;
                run.parent_key().is_some() == is_nested
                    && (hurry || !(lacks_sample || lacks_nested || lacks_outcome))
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
        let sandbox = self
            .runs
            .get(&key)
            .filter(|run| run.parent_key().is_none())
            .and_then(|run| run.sandbox.as_deref());
        let last_change_ms = self.sandbox_path(sandbox).as_deref().and_then(changed_at_ms);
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
            run.samples.push((time_ms + 1, Sample { cpu_nanos: run.counter.total(), ..Sample::default() }));
            run.last_sample_ms = Some(time_ms + 1);
        }
        run.close(last_change_ms);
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
            if parent.counter.total().is_some() {
                UnmeasuredReason::InParent
            } else {
                UnmeasuredReason::Unspecified
            }
        } else if !run.was_seen_live {
            UnmeasuredReason::NotSeen
        } else if is_docker && tasks.iter().any(|task| task.exit_code.is_some()) {
            self.docker.obstacle()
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
            let is_late = run.ending.is_some_and(|ending| now - ending.noticed > LATE_OUTCOME_WAIT);
            let is_told = run.completed || run.has_outcome() || is_late || !expects_outcome;
            run.end_sequence.is_some() && !run.changed && !run.notice_due && is_told && !parents.contains(key)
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
            let memory = if self.finished.len() > MAX_FINISHED { LATE_OUTCOME_WAIT } else { FINISHED_MEMORY };
            self.finished.retain(|_, listed_at| listed_at.elapsed() < memory);
        }
    }
}
