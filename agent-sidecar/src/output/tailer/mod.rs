//! The thread that owns every stream and gives each its time slices.

mod runs;

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use sidelight_proto::ingest::v1::sandbox_reply::Result as Answer;

use sidelight_proto::v1::Finding;
use tokio::sync::watch;
use tonic::Code;

use super::backlog::Backlog;
use super::config::OutputConfig;
use super::findings::{self, Findings, Subject};
use super::message::Message;
use super::on_demand::refuse;
use super::outbox::Outbox;
use super::schedule::{Key, Lane, Schedule};
use super::stream::{Phase, SLICE_TIME, SharedState, SliceOutcome, Stream, compressor};
use super::waker::Waker;
use crate::file_events::{FileEvents, Watch};
use crate::handoff::RunNotice;
use crate::limits::descriptor_limit;

/// A batch that is not full is sent after this much work, and the mailbox is read.
const MAX_WORK_TIME: Duration = Duration::from_millis(2);
const MAX_MESSAGES_AT_ONCE: usize = 256;

/// While the aggregator is away, deleted files are closed this often.
pub(super) const SWEEP_INTERVAL: Duration = Duration::from_secs(30);
const SWEEP: Key = 0;

/// Requests to flush that may wait for one stream.
const MAX_FLUSHES: usize = 1024;

/// The most finished runs that may wait to be followed, at about 500 bytes each.
const MAX_WAITING: usize = 20_000;

/// Runs that are done with, yet would be offered again to a new store.
const MAX_RETAINED: usize = 4096;

struct TailedRun {
    notice: RunNotice,
    is_backlog: bool,
    streams: Vec<Key>,
    /// It lasts until the sandbox has been searched once after the run's end.
    search: Option<Search>,
}

impl TailedRun {
    fn is_over(&self) -> bool {
        self.notice.record.end.is_some()
    }

    /// The keys of its streams and of its search.
    fn keys(&self) -> Vec<Key> {
        self.streams.iter().copied().chain(self.search.as_ref().map(|search| search.key)).collect()
    }
}

struct Search {
    key: Key,
    waker: Arc<Waker>,
    watches: Vec<Watch>,
    not_before: Instant,
}

/// What is done once a batch is committed.
enum AfterCommit {
    Close(Key),
    Flushed { request_id: u64, offset: u64 },
}

pub(super) struct Tailer {
    config: Arc<OutputConfig>,
    pub(super) shared: SharedState,
    mailbox: mpsc::Sender<Message>,
    findings: Findings,
    work_dir: PathBuf,
    pub(super) schedule: Schedule,
    last_key: Key,

    /// The key is the container id.
    runs: HashMap<String, TailedRun>,
    /// How many of them are over.
    ended_runs: usize,
    /// Finished runs that are not followed yet.
    waiting: Backlog,
    /// Runs that are done with, kept for a store that is new.
    retained: Backlog,
    streams: HashMap<Key, Stream>,
    /// The run of each search.
    searches: HashMap<Key, String>,
    /// Streams that hold a file open.
    with_open_file: HashSet<Key>,
    max_open_files: usize,

    store_id: Option<String>,
    /// This is `None` while there is no connection.
    outbox: Option<Outbox>,
    /// Streams that the store has yet to be asked about.
    unoffered: VecDeque<Key>,
    /// Each has its batch's sequence number, and they are in that order.
    after_commit: VecDeque<(u64, AfterCommit)>,
}

impl Tailer {
    pub(super) fn new(
        config: Arc<OutputConfig>,
        events: FileEvents,
        mailbox: mpsc::Sender<Message>,
        findings: watch::Sender<Vec<Finding>>,
    ) -> io::Result<Self> {
        let compressor = compressor()?;
        let quiet_period = config.quiet_period;
        Ok(Self {
            shared: SharedState {
                events,
                compressor,
                quiet_period,
                slice_time: SLICE_TIME,
                watch_error: None,
            },
            max_open_files: config.open_files_within(descriptor_limit()),
            config,
            mailbox,
            findings: Findings::new(findings),
            work_dir: PathBuf::new(),
            schedule: Schedule::default(),
            last_key: SWEEP,
            runs: HashMap::new(),
            ended_runs: 0,
            waiting: Backlog::new(MAX_WAITING),
            retained: Backlog::new(MAX_RETAINED),
            streams: HashMap::new(),
            searches: HashMap::new(),
            with_open_file: HashSet::new(),
            store_id: None,
            outbox: None,
            unoffered: VecDeque::new(),
            after_commit: VecDeque::new(),
        })
    }

    pub(super) fn run(mut self, messages: &mpsc::Receiver<Message>) {
        loop {
            let now = Instant::now();
            let worked = self.work(now);
            let pause = self.outbox.as_ref().and_then(|outbox| outbox.paused_until(now));
            let first = match self.schedule.next_timer().into_iter().chain(pause).min() {
                _ if worked => None,
                Some(due) => messages.recv_timeout(due.saturating_duration_since(Instant::now())).ok(),
                None => messages.recv().ok(),
            };
            for message in first.into_iter().chain(messages.try_iter()).take(MAX_MESSAGES_AT_ONCE) {
                if matches!(message, Message::Stop) {
                    return;
                }
                self.handle(message, Instant::now());
            }
        }
    }

    pub(super) fn handle(&mut self, message: Message, now: Instant) {
        // Somebody may be waiting for a run's first or last bytes, or for those that they asked for. A file that was
        // rotated may soon be deleted.
        if matches!(
            message,
            Message::Notice { .. } | Message::Opened(_) | Message::Flush { .. } | Message::Replaced
        ) {
            self.outbox.iter_mut().for_each(Outbox::resume);
        }
        match message {
            Message::Notice { notice, work_dir, .. } => {
                self.work_dir = work_dir;
                self.handle_notice(*notice, now);
            }
            Message::Connected { uplink, welcome, work_dir } => {
                self.work_dir = work_dir;
                self.outbox = Some(Outbox::new(uplink));
                self.schedule.set_timer(SWEEP, None);
                self.welcome(welcome, now);
            }
            Message::Disconnected { error } => self.disconnect(error, now),
            Message::Opened(streams) => streams.iter().for_each(|opened| self.opened(opened)),
            Message::Committed { sequence, flush_interval } => {
                if let Some(outbox) = &mut self.outbox {
                    outbox.acknowledge(sequence, now);
                    outbox.flush_interval = flush_interval;
                }
                self.findings.set(Subject::Link, None);
            }
            Message::Flush { request_id, container_id, file } => self.flush(request_id, &container_id, &file),
            Message::Wake(key) => self.wake(key),
            Message::Replaced | Message::Stop => {}
        }
    }

    /// Works for a moment, and returns whether there was anything to do.
    pub(super) fn work(&mut self, now: Instant) -> bool {
        while let Some(key) = self.schedule.pop_due(now) {
            if key == SWEEP { self.sweep(now) } else { self.wake(key) }
        }
        let (started, mut worked) = (Instant::now(), false);
        while let Some(outbox) = self.outbox.as_ref().filter(|outbox| outbox.has_room_for_quiet())
            && (self.ended_runs > 0 || outbox.paused_until(now).is_none())
            && let Some(key) = self.schedule.next(!outbox.has_room_for_busy())
        {
            worked = true;
            if self.searches.contains_key(&key) {
                self.search(key, now)
            } else {
                self.run_slice(key, now)
            }
            if started.elapsed() > MAX_WORK_TIME || self.outbox.as_ref().is_some_and(Outbox::batch_is_full) {
                break;
            }
        }
        if let Some(outbox) = &mut self.outbox {
            outbox.send_batch(now);
            if self.schedule.is_idle() {
                outbox.pause(now);
            }
        }
        worked |= self.run_after_commit();
        worked |= self.admit(now);
        self.offer();
        self.findings.set(Subject::Watches, self.shared.watch_error.as_ref().map(findings::polling));
        worked
    }

    fn wake(&mut self, key: Key) {
        self.enqueue(key, Lane::Quiet);
    }

    fn enqueue(&mut self, key: Key, lane: Lane) {
        let owner =
            self.streams.get(&key).map(|stream| &stream.container_id).or_else(|| self.searches.get(&key));
        if let Some(run) = owner.and_then(|container_id| self.runs.get(container_id)) {
            self.schedule.enqueue(key, if run.is_backlog { Lane::Backlog } else { lane });
        }
    }

    fn run_slice(&mut self, key: Key, now: Instant) {
        let (Some(stream), Some(outbox)) = (self.streams.get_mut(&key), &mut self.outbox) else { return };
        if !matches!(stream.phase, Phase::Open { .. }) {
            return;
        }
        let before = stream.follower.checkpoint().offset;
        let outcome = stream.run_slice(&mut self.shared, outbox, now);
        let (offset, sequence) = (stream.follower.checkpoint().offset, outbox.covering_sequence());
        let drained = matches!(outcome, SliceOutcome::Drained(_) | SliceOutcome::Ended);

        let flushed =
            stream.flushes.extract_if(.., |(_, target)| drained || target.is_some_and(|at| offset >= at));
        self.after_commit
            .extend(flushed.map(|(request_id, _)| (sequence, AfterCommit::Flushed { request_id, offset })));
        self.findings.set(Subject::File(key), findings::of_stream(stream));

        self.with_open_file.remove(&key);
        let over_limit = self.with_open_file.len() >= self.max_open_files;
        if over_limit && (drained || (offset > before && stream.follower.is_cheap_to_reopen())) {
            stream.release();
        }
        self.with_open_file.extend(stream.follower.has_open_file().then_some(key));

        match outcome {
            SliceOutcome::Busy => self.enqueue(key, Lane::Busy),
            SliceOutcome::Paused(until) => self.schedule.set_timer(key, Some(until)),
            SliceOutcome::Drained(due) => self.schedule.set_timer(key, due),
            SliceOutcome::Ended => {
                stream.phase = Phase::Ending;
                self.after_commit.push_back((sequence, AfterCommit::Close(key)));
            }
        }
    }

    fn run_after_commit(&mut self) -> bool {
        let mut kept = false;
        while let Some(outbox) = &self.outbox
            && let Some((_, action)) =
                self.after_commit.pop_front_if(|(sequence, _)| outbox.is_committed(*sequence))
        {
            kept = true;
            match action {
                AfterCommit::Close(key) => self.close(key),
                AfterCommit::Flushed { request_id, offset } => {
                    outbox.uplink.reply(request_id, Answer::Flushed(offset), None)
                }
            }
        }
        kept
    }

    fn flush(&mut self, request_id: u64, container_id: &str, file: &str) {
        let key = self.key_of(container_id, file);
        let Some(outbox) = &self.outbox else { return };
        let refusal = match key.and_then(|key| Some((key, self.streams.get_mut(&key)?))) {
            Some((_, stream)) if stream.flushes.len() >= MAX_FLUSHES => {
                refuse(Code::ResourceExhausted, "too many calls are waiting for this file; try again")
            }
            Some((_, stream)) if stream.phase == Phase::Ending => {
                let flushed =
                    AfterCommit::Flushed { request_id, offset: stream.follower.checkpoint().offset };
                return self.after_commit.push_back((outbox.covering_sequence(), flushed));
            }
            Some((key, stream)) if stream.phase != Phase::Closed => {
                let target =
                    (stream.phase != Phase::Unopened).then(|| stream.follower.estimated_end().ok()).flatten();
                stream.flushes.push((request_id, target));
                return self.wake(key);
            }
            _ => not_followed(),
        };
        outbox.uplink.reply(request_id, refusal, None);
    }

    fn disconnect(&mut self, error: Option<String>, now: Instant) {
        self.findings.set(Subject::Link, error.map(findings::link_failed));
        if self.outbox.take().is_none() {
            return;
        }
        self.after_commit.clear();
        for stream in self.streams.values_mut() {
            stream.phase = Phase::Unopened;
            stream.flushes.clear();
        }
        self.schedule.set_timer(SWEEP, Some(now + SWEEP_INTERVAL));
    }

    fn sweep(&mut self, now: Instant) {
        for (key, stream) in &mut self.streams {
            if stream.follower.has_deleted_file() {
                stream.release();
                self.with_open_file.remove(key);
            }
        }
        self.schedule.set_timer(SWEEP, Some(now + SWEEP_INTERVAL));
    }
}

fn not_followed() -> Answer {
    refuse(Code::NotFound, "the sidecar is not following this file")
}
