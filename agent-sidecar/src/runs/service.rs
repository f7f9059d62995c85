//! The tracker's thread: feeds it events, keeps its time, and passes on what it learns.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sidelight_proto::ingest::v1::AgentStatus;
use sidelight_proto::v1::{Finding, Severity};
use tokio::sync::{mpsc, watch};

use super::allocation::charged;

use super::inbox::{Event, Events, Inbox};
use super::ledger::Ledger;
use super::schedule::Schedule;
use super::{Tracker, Watches};
use crate::Config;
use crate::delivery::{Outlook, Spool};
use crate::file_events::FileEvents;
use crate::finding::finding;
use crate::handoff::{Host, RunNotice};
use crate::kernel::{ExitWatch, Proc};
use crate::limits::{Limit, Reached};
use crate::state_dir::StateDir;

/// Events are gathered for this long before their consequences are worked out and sent.
const GATHER: Duration = Duration::from_millis(10);

/// The longest that a flood of events can put off a look.
const MAX_LOOK_DELAY: Duration = Duration::from_millis(500);

/// The pause between looks while a run is starting or ending, or a scan is under way.
const BUSY_PAUSE: Duration = Duration::from_millis(50);

/// The pause between looks for new runs where there are no file events.
const BLIND_PAUSE: Duration = Duration::from_millis(100);

/// How long after a run was found it counts as starting.
const STARTING: Duration = Duration::from_secs(3);

/// How long after its exit a run counts as ending.
const ENDING: Duration = Duration::from_secs(5);

/// A run this new is not held against the host in findings.
const FINDINGS_GRACE: Duration = Duration::from_secs(3);

/// The most findings in the agent's status.
const MAX_FINDINGS: usize = 100;

/// The pause between saves of the ledger, unless a counter has shifted.
const SAVE_PAUSE: Duration = Duration::from_secs(10);

/// Notices that may wait for the output half, beyond which those of the oldest ended runs go.
pub(super) const MAX_WAITING_NOTICES: usize = 8192;

const MANY_NOTICES: Limit = Limit {
    problem: "runs ended faster than their output could be taken up, and the oldest were not archived",
    remedy: "read their output while their sandboxes last; it is fetched on demand",
};

/// A scan rests while this many are waiting.
const SCAN_WAITING_NOTICES: usize = 1024;

/// Where the tracker's news goes.
pub(crate) struct Outlets {
    /// Asks for a poll, with containers or without.
    pub(crate) polls: mpsc::Sender<bool>,
    pub(crate) appended: watch::Sender<u64>,
    pub(crate) outlook: watch::Sender<Outlook>,
    pub(crate) host: watch::Sender<Option<Host>>,
    pub(crate) notices: mpsc::Sender<RunNotice>,
    pub(crate) output_findings: watch::Receiver<Vec<Finding>>,
}

/// All that the tracker's thread starts from.
pub(crate) struct Service {
    config: Config,
    state: StateDir,
    /// `None` if it was damaged.
    ledger: Option<Ledger>,
    pub(crate) spool: Arc<Mutex<Spool>>,
    pub(crate) first_sequence: u64,
}

impl Service {
    /// Reads the state directory. It blocks.
    pub(crate) fn open(config: Config, state: StateDir) -> io::Result<Self> {
        let ledger = Ledger::load(&ledger_path(&state.path));
        let losses = ledger.as_ref().map(Ledger::losses).unwrap_or_default();
        let mut spool = Spool::open(&state.path.join("spool"), config.spool_bytes, losses)?;
        spool.expect(ledger.iter().flat_map(Ledger::end_sequences));
        let first_sequence = state.first_sequence.max(spool.last_sequence() + 1);
        Ok(Self { config, state, ledger, spool: Arc::new(Mutex::new(spool)), first_sequence })
    }

    /// Blocks until told to stop, and gives back the state directory, still locked.
    pub(crate) fn run(
        self,
        inbox: Inbox,
        events: &Events,
        file_events: FileEvents,
        outlets: Outlets,
    ) -> io::Result<StateDir> {
        let Self { config, state, ledger, spool, first_sequence } = self;
        let damaged = [(state.was_damaged, "its identity"), (ledger.is_none(), "its list of runs")];
        let proc = Proc::of_this_host();
        let exits = inbox.clone();
        let exits =
            ExitWatch::start(proc.clone(), move |last| exits.send(Event::LastSample(Box::new(last))))?;
        let backfill_ms = i64::try_from(config.output.backfill.as_millis()).unwrap_or(i64::MAX);
        let mut tracker =
            Tracker::new(config, &state.id, proc, Watches::new(file_events, inbox), Some(exits));
        let waiting_notices = tracker.restore(ledger.unwrap_or_default(), backfill_ms).into();
        tracker.update_places();

        let last_sequence = spool.lock().last_sequence();
        outlets.appended.send_replace(last_sequence);
        let now = Instant::now();
        let mut running = Running {
            next_sequence: first_sequence,
            damaged_files: damaged
                .into_iter()
                .filter_map(|(is_damaged, name)| is_damaged.then_some(name))
                .collect(),
            damaged_batches: 0,
            ledger_path: ledger_path(&state.path),
            tracker,
            outlets,
            spool,
            waiting_notices,
            schedule: Schedule::default(),
            next_round: now,
            next_save: now,
            save_error: None,
            logged: HashSet::new(),
        };
        running.serve(events);
        Ok(state)
    }
}

fn ledger_path(state_dir: &Path) -> PathBuf {
    state_dir.join("runs")
}

struct Running {
    tracker: Tracker,
    outlets: Outlets,
    spool: Arc<Mutex<Spool>>,
    ledger_path: PathBuf,
    next_sequence: u64,
    /// What was found damaged at the start.
    damaged_files: Vec<&'static str>,
    /// The damage in the spool that has been made up for.
    damaged_batches: u64,
    waiting_notices: VecDeque<RunNotice>,
    schedule: Schedule,
    next_round: Instant,
    next_save: Instant,
    save_error: Option<String>,
    /// The codes of the findings that are in the log and still hold.
    logged: HashSet<String>,
}

impl Running {
    fn serve(&mut self, events: &Events) {
        let mut next_look = Instant::now();
        let mut is_stopping = false;
        while !is_stopping {
            match events.next(next_look.saturating_duration_since(Instant::now())) {
                Some(Event::Stop) => break,
                Some(event) => {
                    self.handle(event);
                    next_look = next_look.min(Instant::now() + GATHER);
                    if next_look.elapsed() < MAX_LOOK_DELAY {
                        continue;
                    }
                }
                None => {}
            }
            for event in self.tracker.catch_up(events) {
                is_stopping |= matches!(event, Event::Stop);
                self.handle(event);
            }
            next_look = self.look();
        }
        while let Some(event) = events.next(Duration::ZERO) {
            self.handle(event);
        }
        self.tracker.sample();
        self.tracker.close_runs(true);
        self.send_batches();
        self.send_notices();
        self.save();
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::File(news) => self.tracker.apply_file_news(news),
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

    /// Does all that is due, and gives the time at which more will be.
    fn look(&mut self) -> Instant {
        let now = Instant::now();
        let (is_round, is_blind) = (now >= self.next_round, self.tracker.watches.failure.is_some());
        if is_round || is_blind {
            self.tracker.look_around();
        }
        if is_round {
            // Rounds that were missed are not made up for.
            self.next_round = Some(self.next_round + self.tracker.config.interval)
                .filter(|next| *next > now)
                .unwrap_or(now + self.tracker.config.interval);
            self.tracker.sample();
        } else {
            self.tracker.attach_rest(true);
        }
        let may_scan = self.waiting_notices.len() < SCAN_WAITING_NOTICES && !self.spool.lock().is_filling();
        if may_scan {
            self.tracker.scan_history();
        }
        self.tracker.close_runs(false);
        if is_round {
            self.publish();
        }
        if is_round || self.tracker.has_news() {
            self.send_batches();
        }
        self.send_notices();
        self.tracker.retire_runs();
        if self.tracker.must_save || now >= self.next_save {
            self.save();
        }

        let is_busy = |run: &super::Run| {
            if run.is_live() {
                run.discovered.elapsed() < STARTING && (!run.watched || run.notice_due)
            } else {
                run.record.end.is_none() && run.ending.is_some_and(|ending| ending.noticed.elapsed() < ENDING)
            }
        };
        let is_busy =
            (may_scan && self.tracker.history.is_scanning()) || self.tracker.runs.values().any(is_busy);
        let again =
            [self.poll_if_due(), is_busy.then(|| now + BUSY_PAUSE), is_blind.then(|| now + BLIND_PAUSE)];
        again.into_iter().flatten().fold(self.next_round, Instant::min)
    }

    /// Gives the time of the next poll, unless one is on its way.
    fn poll_if_due(&mut self) -> Option<Instant> {
        let (needs, now) = (self.tracker.needs(), Instant::now());
        let due = self.schedule.due(&needs, self.tracker.wants_state, now)?;
        if due > now {
            return Some(due);
        }
        self.tracker.wants_state = false;
        // It fails only at shutdown: there is never more than one request.
        let _ = self.outlets.polls.try_send(self.schedule.begin(&needs, now));
        None
    }

    fn send_batches(&mut self) {
        // It is held throughout, since the stream can move the numbers on.
        let mut spool = self.spool.lock();
        if std::mem::replace(&mut self.damaged_batches, spool.damaged_batches()) < self.damaged_batches {
            self.tracker.repeat_records();
        }
        for batch in self.tracker.take_batches(self.next_sequence.max(spool.last_sequence() + 1)) {
            self.next_sequence = batch.sequence + 1;
            spool.append(batch);
        }
        self.outlets.appended.send_replace(self.next_sequence - 1);
    }

    fn send_notices(&mut self) {
        let waiting = &mut self.waiting_notices;
        let fresh = self.tracker.take_notices();
        if !fresh.is_empty() {
            enqueue(waiting, fresh, &mut self.tracker.limits);
        }
        while let Ok(permit) = self.outlets.notices.try_reserve()
            && let Some(notice) = waiting.pop_front()
        {
            permit.send(notice);
        }
    }

    fn save(&mut self) {
        if self.tracker.watches.sees_work_dir() && self.tracker.watches.failure.is_none() {
            self.tracker.history.keep_up();
        }
        self.tracker.forget_finished();
        let losses = self.spool.lock().losses;
        self.save_error =
            self.tracker.ledger(losses).save(&self.ledger_path).err().map(|error| error.to_string());
        (self.tracker.must_save, self.next_save) = (false, Instant::now() + SAVE_PAUSE);
    }

    /// Tells the usage stream and the output half who the agent is and how it fares.
    fn publish(&mut self) {
        let (tracker, identity) = (&self.tracker, self.tracker.identity());
        // A saved id may be out of date, so the agent is asked before it is used.
        if !tracker.host.polled {
            return;
        }
        let mut findings = tracker.findings(FINDINGS_GRACE);
        findings.extend(self.storage_findings());
        findings.extend(self.damage_finding());
        log_new(&findings, &mut self.logged);
        findings.extend(self.outlets.output_findings.borrow().iter().cloned());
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
        let work_dir = tracker.places.work_dir.clone().filter(|_| !identity.agent_id.is_empty());
        update(&self.outlets.host, work_dir.map(|work_dir| Host { identity: identity.clone(), work_dir }));
        update(
            &self.outlets.outlook,
            Outlook { identity, previous_agent_ids: tracker.host.facts.previous_agent_ids.clone(), status },
        );
    }

    fn damage_finding(&self) -> Option<Finding> {
        let batches = format!("{} of its undelivered batches", self.damaged_batches);
        let mut parts: Vec<&str> = self.damaged_files.clone();
        parts.extend((self.damaged_batches > 0).then_some(batches.as_str()));
        parts.first()?;
        Some(finding(
            Severity::Warning,
            "state-dir-damaged",
            format!(
                "the state directory {} has lost {} to damage; the runs that the sidecar still knew were reported again, and some samples may be missing",
                self.tracker.config.state_dir.display(),
                parts.join(" and ")
            ),
            "check its disk, and restart the sidecar to clear this finding",
        ))
    }

    fn storage_findings(&self) -> Option<Finding> {
        let error = self.spool.lock().write_error.clone().or(self.save_error.clone())?;
        Some(finding(
            Severity::Warning,
            "state-dir-unwritable",
            format!(
                "the state directory {} cannot be written ({error}), so undelivered usage waits in memory",
                self.tracker.config.state_dir.display()
            ),
            "free some space on its disk",
        ))
    }
}

/// Puts notices in line, in place of earlier ones of the same runs.
pub(super) fn enqueue(waiting: &mut VecDeque<RunNotice>, fresh: Vec<RunNotice>, limits: &mut Reached) {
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
        limits.note(MANY_NOTICES, format!("over {MAX_WAITING_NOTICES} were waiting"));
    }
    // Live runs go first.
    let (ended, live): (Vec<_>, Vec<_>) = fresh.into_iter().partition(|notice| notice.record.end.is_some());
    waiting.extend(ended);
    live.into_iter().rev().for_each(|notice| waiting.push_front(notice));
}

fn update<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    sender.send_if_modified(|held| {
        let is_new = *held != value;
        *held = value;
        is_new
    });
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
