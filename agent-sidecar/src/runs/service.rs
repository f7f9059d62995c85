//! The tracker's thread: feeds it events, keeps its time, and passes on what it learns.

use std::collections::{HashSet, VecDeque};
use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sidelight_proto::ingest::v1::AgentStatus;
use sidelight_proto::v1::{Finding, Severity};
use tokio::sync::{mpsc, watch};

use super::allocation::charged;
use super::inbox::{Event, Events};
use super::ledger::Ledger;
use super::schedule::PollSchedule;
use super::{Run, Tracker, Watches, WorkDirLock};
use crate::Config;
use crate::delivery::{AgentSnapshot, Spool};

use crate::finding::warning;
use crate::handoff::{RunNotice, ServedAgent};
use crate::kernel::{EMPTY_CGROUP_TIMEOUT, ExitWatch, Proc};
use crate::limits::{Limit, LimitLog};
use crate::state_dir::{StateDir, StateError};

const LEDGER_FILE: &str = "runs";

/// Events are gathered for this long before their consequences are worked out and sent.
const DEBOUNCE: Duration = Duration::from_millis(10);

/// The longest that a flood of events can put off a tick.
const MAX_TICK_DELAY: Duration = Duration::from_millis(500);

/// The interval between ticks while a run is starting or ending, or a scan is under way.
const BUSY_INTERVAL: Duration = Duration::from_millis(50);

/// The interval between polls of the directories where there are no file events.
const NO_EVENTS_INTERVAL: Duration = Duration::from_millis(100);

/// How long after a run was found it counts as starting.
const STARTING_PERIOD: Duration = Duration::from_secs(3);

/// How long after its exit a run counts as ending.
const ENDING_PERIOD: Duration = Duration::from_secs(5);

/// A run this new is not held against the host in findings.
const FINDINGS_GRACE: Duration = Duration::from_secs(3);

/// The most findings in the agent's status.
const MAX_FINDINGS: usize = 100;

/// The interval between saves of the ledger, unless it must be saved at once.
const SAVE_INTERVAL: Duration = Duration::from_secs(10);

/// Notices that may wait for the output half, beyond which those of the oldest ended runs go.
pub(super) const MAX_WAITING_NOTICES: usize = 8192;

const MANY_NOTICES: Limit = Limit {
    problem: "runs ended faster than their output could be taken up, and the oldest were not archived",
    remedy: "read their output while their sandboxes last; it is fetched on demand",
};

/// A scan is suspended while this many are waiting.
const SCAN_BACKPRESSURE_NOTICES: usize = 1024;

/// The channels between the tracker's thread and the rest of the sidecar.
pub(crate) struct ServiceChannels {
    /// Each message requests a poll, and says whether it includes containers.
    pub(crate) polls: mpsc::Sender<bool>,
    pub(crate) appended: watch::Sender<u64>,
    pub(crate) snapshot: watch::Sender<AgentSnapshot>,
    pub(crate) host: watch::Sender<Option<ServedAgent>>,
    pub(crate) notices: mpsc::Sender<RunNotice>,
    pub(crate) output_findings: watch::Receiver<Vec<Finding>>,
}

pub(crate) struct Service {
    tracker: Tracker,
    channels: ServiceChannels,
    state: StateDir,
    pub(crate) spool: Arc<Mutex<Spool>>,
    pub(crate) next_sequence: u64,
    /// What was found damaged at the start.
    damaged_files: Vec<&'static str>,
    /// The damage in the spool that has been made up for.
    damaged_batches: u64,
    waiting_notices: VecDeque<RunNotice>,
    /// The last batch that ended an orphan. Only the store knows where such a run's output is, and it says so
    /// to a new connection once it has committed that batch.
    orphans_ended_in: Option<u64>,
    output_generation: u64,
    schedule: PollSchedule,
    next_round: Instant,
    next_save: Instant,
    save_error: Option<String>,
    /// The codes of the findings that are in the log and still hold.
    logged: HashSet<String>,
}

impl Service {
    /// Locks and reads the state directory. It blocks.
    pub(crate) fn open(
        config: Config,
        watches: Watches,
        channels: ServiceChannels,
    ) -> Result<Self, Box<dyn Error + Send + Sync>> {
        let state = StateDir::open(&config.state_dir)?;
        let ledger = Ledger::load(&state.path.join(LEDGER_FILE));
        let damaged =
            [state.was_damaged.then_some("its identity"), ledger.is_none().then_some("its list of runs")];
        let ledger = ledger.unwrap_or_default();
        let mut spool = Spool::open(&state.path.join("spool"), config.spool_bytes, ledger.losses())
            .map_err(|error| StateError::Io(state.path.clone(), error))?;
        spool.count_missing(ledger.end_sequences());
        channels.appended.send_replace(spool.last_sequence());

        let (proc, inbox) = (Proc::of_this_host(), watches.inbox.clone());
        let deliver = move |last| inbox.send(Event::LastSample(Box::new(last)));
        let exits = ExitWatch::start(proc.clone(), EMPTY_CGROUP_TIMEOUT, deliver)
            .map_err(|error| format!("cannot watch for exits: {error}"))?;
        let backfill_ms = config.output.backfill_ms();
        let mut tracker = Tracker::new(config, &state.id, proc, watches, Some(exits));
        Ok(Self {
            waiting_notices: tracker.restore(ledger, backfill_ms).into(),
            next_sequence: state.first_sequence.max(spool.last_sequence() + 1),
            tracker,
            channels,
            state,
            spool: Arc::new(Mutex::new(spool)),
            damaged_files: damaged.into_iter().flatten().collect(),
            damaged_batches: 0,
            orphans_ended_in: None,
            output_generation: 0,
            schedule: PollSchedule::default(),
            next_round: Instant::now(),
            next_save: Instant::now(),
            save_error: None,
            logged: HashSet::new(),
        })
    }

    /// Blocks until told to stop, and gives back its locks, which must outlast the last delivery.
    pub(crate) fn run(mut self, events: &Events) -> (StateDir, WorkDirLock) {
        self.tracker.update_paths();
        self.next_round = Instant::now();
        let mut next_tick = Instant::now();
        let mut is_stopping = false;
        while !is_stopping {
            match events.next(next_tick.saturating_duration_since(Instant::now())) {
                Some(Event::Stop) => break,
                Some(event) => {
                    self.handle(event);
                    next_tick = next_tick.min(Instant::now() + DEBOUNCE);
                    if next_tick.elapsed() < MAX_TICK_DELAY {
                        continue;
                    }
                }
                None => {}
            }
            for event in self.tracker.drain_events(events) {
                is_stopping |= matches!(event, Event::Stop);
                self.handle(event);
            }
            next_tick = self.tick();
        }
        while let Some(event) = events.next(Duration::ZERO) {
            self.handle(event);
        }
        self.tracker.sample();
        self.tracker.report_ends_at_shutdown();
        self.send_batches();
        self.send_notices();
        self.save();
        (self.state, self.tracker.work_dir_lock)
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::File(event) => self.tracker.apply_watch_event(event),
            Event::LastSample(last) => self.tracker.apply_last_sample(*last),
            Event::Docker(container) => self.tracker.apply_docker_container(*container),
            Event::Poll(poll) => {
                let was_answered = poll.state.is_ok() || matches!(poll.containers, Some(Ok(_)));
                self.schedule.end(was_answered, Instant::now());
                self.tracker.apply_poll(*poll);
                self.publish();
            }
            Event::Hello(reply) => {
                let spooled_from = self.spool.lock().first_sequence().unwrap_or(self.next_sequence);
                let _ = reply.send(self.tracker.hello_runs(spooled_from));
            }
            Event::Welcome { welcome, may_lack_runs } => self.tracker.apply_welcome(welcome, may_lack_runs),
            Event::Stop => {}
        }
    }

    /// Does all that is due, and returns the time at which more will be.
    fn tick(&mut self) -> Instant {
        let now = Instant::now();
        let (is_round, lacks_events) = (now >= self.next_round, self.tracker.watches.failure.is_some());
        if is_round || lacks_events {
            self.tracker.poll_directories();
        }
        if is_round {
            // Rounds that were missed are not made up for.
            let interval = self.tracker.config.interval;
            let next = self.next_round + interval;
            self.next_round = if next > now { next } else { now + interval };
            self.tracker.sample();
        } else {
            self.tracker.attach_remaining(true);
        }
        let may_scan =
            self.waiting_notices.len() < SCAN_BACKPRESSURE_NOTICES && !self.spool.lock().is_filling();
        self.tracker.report_ends(may_scan);
        if is_round {
            self.publish();
        }
        if is_round || self.tracker.has_updates() {
            self.send_batches();
        }
        self.send_notices();
        self.tracker.retire_runs();
        if self.tracker.must_save || now >= self.next_save {
            self.save();
        }

        let lock = &self.tracker.work_dir_lock;
        let is_busy = |run: &Run| match run.ending {
            None => run.age() < STARTING_PERIOD && (!run.watched || run.notice_due),
            Some(ending) => {
                run.record.end.is_none()
                    && ending.detected_at.elapsed() < ENDING_PERIOD
                    && !lock.defers(&run.record)
            }
        };
        let deferred_until = lock.is_deferring().then_some(lock.deadline);
        let is_scanning = may_scan && deferred_until.is_none() && self.tracker.history.is_scanning();
        let busy = (is_scanning || self.tracker.runs.values().any(is_busy)).then(|| now + BUSY_INTERVAL);
        let again =
            [self.poll_if_due(), deferred_until, busy, lacks_events.then(|| now + NO_EVENTS_INTERVAL)];
        again.into_iter().flatten().fold(self.next_round, Instant::min)
    }

    /// Returns the time of the next poll, unless one is on its way.
    fn poll_if_due(&mut self) -> Option<Instant> {
        let (needs, now) = (self.tracker.poll_needs(), Instant::now());
        let due = self.schedule.due(&needs, self.tracker.wants_state, now)?;
        if due > now {
            return Some(due);
        }
        self.tracker.wants_state = false;
        // It fails only at shutdown: there is never more than one request.
        let _ = self.channels.polls.try_send(self.schedule.begin(&needs, now));
        None
    }

    fn send_batches(&mut self) {
        // It is held throughout, since the stream can move the numbers on.
        let mut spool = self.spool.lock();
        if std::mem::replace(&mut self.damaged_batches, spool.damaged_batches()) < self.damaged_batches {
            self.tracker.resend_records();
        }
        for batch in self.tracker.take_batches(self.next_sequence.max(spool.last_sequence() + 1)) {
            self.next_sequence = batch.sequence + 1;
            spool.append(batch);
        }
        if std::mem::take(&mut self.tracker.history.has_ended_orphan) {
            self.orphans_ended_in = Some(self.next_sequence - 1);
        }
        self.channels.appended.send_replace(self.next_sequence - 1);
    }

    fn send_notices(&mut self) {
        let waiting = &mut self.waiting_notices;
        let fresh = self.tracker.take_notices();
        if !fresh.is_empty() {
            enqueue(waiting, fresh, &mut self.tracker.limits);
        }
        while let Ok(permit) = self.channels.notices.try_reserve()
            && let Some(notice) = waiting.pop_front()
        {
            permit.send(notice);
        }
    }

    fn save(&mut self) {
        if self.tracker.watches.sees_new_sandboxes() {
            self.tracker.history.mark_reported_until_now();
        }
        self.tracker.forget_finished();
        let losses = self.spool.lock().losses;
        let saved = self.tracker.ledger(losses).save(&self.state.path.join(LEDGER_FILE));
        self.save_error = saved.err().map(|error| error.to_string());
        (self.tracker.must_save, self.next_save) = (false, Instant::now() + SAVE_INTERVAL);
    }

    /// Tells the usage stream and the output half who the agent is and how it fares.
    fn publish(&mut self) {
        let (tracker, identity) = (&self.tracker, self.tracker.identity());
        // A saved id may be out of date, so the agent is asked before it is used.
        if !tracker.host.polled {
            return;
        }
        let mut findings = tracker.findings(FINDINGS_GRACE);
        findings.extend(self.storage_finding());
        findings.extend(self.damage_finding());
        log_new(&findings, &mut self.logged);
        findings.extend(self.channels.output_findings.borrow().iter().cloned());
        findings.truncate(MAX_FINDINGS);

        let losses = self.spool.lock().losses;
        let status = AgentStatus {
            mesos_version: tracker.host.version.clone(),
            capacity: tracker.host.capacity.map(charged),
            attributes: tracker.host.attributes.clone(),
            findings,
            thinned_samples: losses.thinned_samples,
            dropped_runs: losses.dropped_runs,
        };
        let work_dir = tracker.paths.work_dir.clone().filter(|_| !identity.agent_id.is_empty());
        let committed = self.orphans_ended_in.take_if(|batch| *batch <= self.spool.lock().acknowledged);
        self.output_generation += u64::from(committed.is_some());
        let generation = self.output_generation;
        let agent = work_dir.map(|work_dir| ServedAgent { identity: identity.clone(), work_dir, generation });
        send_if_changed(&self.channels.host, agent);
        let (previous_agent_ids, assumed_hostname) =
            (tracker.host.info.previous_agent_ids.clone(), tracker.host.assumed_hostname());
        let snapshot = AgentSnapshot { identity, previous_agent_ids, assumed_hostname, status };
        send_if_changed(&self.channels.snapshot, snapshot);
    }

    fn damage_finding(&self) -> Option<Finding> {
        let batches = format!("{} of its undelivered batches", self.damaged_batches);
        let mut parts: Vec<&str> = self.damaged_files.clone();
        parts.extend((self.damaged_batches > 0).then_some(batches.as_str()));
        parts.first()?;
        let (directory, lost) = (self.state.path.display(), parts.join(" and "));
        let problem = format!(
            "the state directory {directory} has lost {lost} to damage; the runs that the sidecar still knew were reported again, and some samples may be missing"
        );
        Some(warning(
            "state-dir-damaged",
            problem,
            "check its disk, and restart the sidecar to clear this finding",
        ))
    }

    fn storage_finding(&self) -> Option<Finding> {
        let error = self.spool.lock().write_error.clone().or(self.save_error.clone())?;
        let directory = self.state.path.display();
        let problem = format!(
            "the state directory {directory} cannot be written ({error}), so undelivered usage waits in memory"
        );
        Some(warning("state-dir-unwritable", problem, "free some space on its disk"))
    }
}

/// Puts notices in line, in place of earlier ones of the same runs.
pub(super) fn enqueue(waiting: &mut VecDeque<RunNotice>, fresh: Vec<RunNotice>, limits: &mut LimitLog) {
    let ids: HashSet<_> = fresh.iter().map(|notice| notice.record.container_id.as_str()).collect();
    waiting.retain(|notice| !ids.contains(notice.record.container_id.as_str()));
    let before = waiting.len();
    let mut surplus = (before + fresh.len()).saturating_sub(MAX_WAITING_NOTICES);
    waiting.retain(|notice| {
        let goes = surplus > 0 && notice.record.end.is_some();
        surplus -= usize::from(goes);
        !goes
    });
    if waiting.len() < before {
        limits.record(MANY_NOTICES, format!("over {MAX_WAITING_NOTICES} were waiting"));
    }
    // Live runs go first.
    let (ended, live): (Vec<_>, Vec<_>) = fresh.into_iter().partition(|notice| notice.record.end.is_some());
    waiting.extend(ended);
    live.into_iter().rev().for_each(|notice| waiting.push_front(notice));
}

fn send_if_changed<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    if *sender.borrow() != value {
        sender.send_replace(value);
    }
}

/// Logs each kind of trouble once, when it begins.
fn log_new(findings: &[Finding], logged: &mut HashSet<String>) {
    for finding in findings.iter().filter(|finding| !logged.contains(&finding.code)) {
        match finding.severity() {
            Severity::Error => tracing::error!("{}; {}", finding.problem, finding.remedy),
            Severity::Warning => tracing::warn!("{}; {}", finding.problem, finding.remedy),
            _ => tracing::info!("{}; {}", finding.problem, finding.remedy),
        }
    }
    *logged = findings.iter().map(|finding| finding.code.clone()).collect();
}
