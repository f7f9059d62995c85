//! The thread that owns every stream and gives each its turns.

mod runs;

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use runs::{MAX_REMEMBERED, MAX_WAITING, Run};
use sidelight_proto::ingest::v1::sandbox_reply::Result as Answer;
use sidelight_proto::ingest::v1::{OpenedStream, OutputWelcome};
use sidelight_proto::v1::Finding;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tonic::Code;
use zstd::zstd_safe::CParameter;

use super::backlog::Backlog;
use super::config::OutputConfig;
use super::findings::{self, Findings, Subject};
use super::on_demand::refuse;
use super::outbox::{Outbox, Uplink};
use super::schedule::{Key, Lane, Schedule};
use super::stream::{Outcome, Phase, Stream, Tools};
use crate::file_events::FileEvents;
use crate::handoff::RunNotice;

const ZSTD_LEVEL: i32 = 1;
/// Longer matches from a smaller table pack logs about as well, and sooner.
const ZSTD_TUNING: [CParameter; 2] = [CParameter::MinMatch(7), CParameter::HashLog(12)];

/// A batch that is not full is sent after this much work, and the mailbox is looked at.
const ROUND_TIME: Duration = Duration::from_millis(2);
const MESSAGES_PER_ROUND: usize = 256;

/// While the aggregator is away, deleted files are closed this often.
pub(super) const SWEEP_INTERVAL: Duration = Duration::from_secs(30);
const SWEEP: Key = 0;

/// Requests to flush that may wait for one stream.
const MAX_FLUSHES: usize = 1024;

pub(super) enum Message {
    Notice { notice: Box<RunNotice>, work_dir: PathBuf, _permit: OwnedSemaphorePermit },
    Connected { uplink: Uplink, welcome: OutputWelcome, work_dir: PathBuf },
    Disconnected { trouble: Option<String> },
    Opened(Vec<OpenedStream>),
    Committed(u64),
    Flush { request_id: u64, container_id: String, file: String },
    Wake(Key),
    Stop,
}

/// What is done once a batch is committed.
enum Promise {
    Close(Key),
    Flushed { request_id: u64, offset: u64 },
}

pub(super) struct Tailer {
    config: Arc<OutputConfig>,
    tools: Tools,
    mailbox: mpsc::Sender<Message>,
    findings: Findings,
    work_dir: PathBuf,
    schedule: Schedule,
    last_key: Key,

    /// By container id.
    runs: HashMap<String, Run>,
    /// How many of them are over.
    ended_runs: usize,
    /// Finished runs whose turn has not come.
    waiting: Backlog,
    /// Runs that are done with, kept for a store that is new.
    remembered: Backlog,
    streams: HashMap<Key, Stream>,
    /// The run of each search.
    searches: HashMap<Key, String>,
    /// Streams that hold a file open.
    holding: HashSet<Key>,
    max_open_files: usize,

    store_id: Option<String>,
    /// `None` while there is no connection.
    outbox: Option<Outbox>,
    /// Streams that the store has yet to be asked about.
    unoffered: VecDeque<Key>,
    /// With their sequence numbers, in order.
    promises: VecDeque<(u64, Promise)>,
}

impl Tailer {
    pub(super) fn new(
        config: Arc<OutputConfig>,
        events: FileEvents,
        mailbox: mpsc::Sender<Message>,
        findings: watch::Sender<Vec<Finding>>,
    ) -> io::Result<Self> {
        let mut compressor = zstd::bulk::Compressor::new(ZSTD_LEVEL)?;
        ZSTD_TUNING.into_iter().try_for_each(|parameter| compressor.set_parameter(parameter))?;
        Ok(Self {
            tools: Tools { events, compressor, quiet_period: config.quiet_period, watch_trouble: None },
            max_open_files: config.open_files_within(crate::descriptor_limit()),
            config,
            mailbox,
            findings: Findings::new(findings),
            work_dir: PathBuf::new(),
            schedule: Schedule::default(),
            last_key: SWEEP,
            runs: HashMap::new(),
            ended_runs: 0,
            waiting: Backlog::new(MAX_WAITING),
            remembered: Backlog::new(MAX_REMEMBERED),
            streams: HashMap::new(),
            searches: HashMap::new(),
            holding: HashSet::new(),
            store_id: None,
            outbox: None,
            unoffered: VecDeque::new(),
            promises: VecDeque::new(),
        })
    }

    pub(super) fn run(mut self, messages: &mpsc::Receiver<Message>) {
        loop {
            let worked = self.work(Instant::now());
            let first = match self.schedule.next_timer() {
                _ if worked => None,
                Some(due) => messages.recv_timeout(due.saturating_duration_since(Instant::now())).ok(),
                None => messages.recv().ok(),
            };
            for message in first.into_iter().chain(messages.try_iter()).take(MESSAGES_PER_ROUND) {
                if matches!(message, Message::Stop) {
                    return;
                }
                self.handle(message, Instant::now());
            }
        }
    }

    pub(super) fn handle(&mut self, message: Message, now: Instant) {
        match message {
            Message::Notice { notice, work_dir, .. } => {
                self.work_dir = work_dir;
                self.notice(*notice, now);
            }
            Message::Connected { uplink, welcome, work_dir } => {
                self.work_dir = work_dir;
                self.outbox = Some(Outbox::new(uplink));
                self.schedule.set_timer(SWEEP, None);
                self.welcome(welcome, now);
            }
            Message::Disconnected { trouble } => self.disconnect(trouble, now),
            Message::Opened(streams) => streams.iter().for_each(|opened| self.opened(opened)),
            Message::Committed(sequence) => {
                self.outbox.iter_mut().for_each(|outbox| outbox.acknowledge(sequence, now));
                self.findings.set(Subject::Link, None);
            }
            Message::Flush { request_id, container_id, file } => self.flush(request_id, &container_id, &file),
            Message::Wake(key) => self.wake(key),
            Message::Stop => {}
        }
    }

    /// Does one round of work, and says whether there was any.
    pub(super) fn work(&mut self, now: Instant) -> bool {
        while let Some(key) = self.schedule.pop_due(now) {
            if key == SWEEP { self.sweep(now) } else { self.wake(key) }
        }
        let (started, mut worked) = (Instant::now(), false);
        while let Some(outbox) = self.outbox.as_ref().filter(|outbox| outbox.has_room_for_quiet())
            && let Some(key) = self.schedule.next(!outbox.has_room_for_busy())
        {
            worked = true;
            if self.searches.contains_key(&key) {
                self.search(key, now)
            } else {
                self.take_turn(key, now)
            }
            if started.elapsed() > ROUND_TIME || self.outbox.as_ref().is_some_and(Outbox::batch_is_full) {
                break;
            }
        }
        self.outbox.iter_mut().for_each(|outbox| outbox.send_batch(now));
        worked |= self.keep_promises();
        worked |= self.admit(now);
        self.offer();
        self.findings.set(Subject::Watches, self.tools.watch_trouble.as_deref().map(findings::polling));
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

    fn take_turn(&mut self, key: Key, now: Instant) {
        let (Some(stream), Some(outbox)) = (self.streams.get_mut(&key), &mut self.outbox) else { return };
        if !matches!(stream.phase, Phase::Open { .. }) {
            return;
        }
        let before = stream.follower.checkpoint().offset;
        let outcome = stream.take_turn(&mut self.tools, outbox, now);
        let (offset, sequence) = (stream.follower.checkpoint().offset, outbox.covering_sequence());
        let drained = matches!(outcome, Outcome::Drained(_) | Outcome::Ended);

        let flushed =
            stream.flushes.extract_if(.., |(_, target)| drained || target.is_some_and(|at| offset >= at));
        self.promises
            .extend(flushed.map(|(request_id, _)| (sequence, Promise::Flushed { request_id, offset })));
        self.findings.set(Subject::File(key), findings::of_stream(stream));

        self.holding.remove(&key);
        let over_limit = self.holding.len() >= self.max_open_files;
        if over_limit && (drained || (offset > before && stream.follower.is_cheap_to_reopen())) {
            stream.let_go();
        }
        self.holding.extend(stream.follower.holds_a_file().then_some(key));

        match outcome {
            Outcome::Busy => self.enqueue(key, Lane::Busy),
            Outcome::Paused(until) => self.schedule.set_timer(key, Some(until)),
            Outcome::Drained(due) => self.schedule.set_timer(key, due),
            Outcome::Ended => {
                stream.phase = Phase::Ending;
                self.promises.push_back((sequence, Promise::Close(key)));
            }
        }
    }

    fn keep_promises(&mut self) -> bool {
        let mut kept = false;
        while let Some(outbox) = &self.outbox
            && let Some((_, promise)) =
                self.promises.pop_front_if(|(sequence, _)| outbox.is_committed(*sequence))
        {
            kept = true;
            match promise {
                Promise::Close(key) => self.close(key),
                Promise::Flushed { request_id, offset } => {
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
                let flushed = Promise::Flushed { request_id, offset: stream.follower.checkpoint().offset };
                return self.promises.push_back((outbox.covering_sequence(), flushed));
            }
            Some((key, stream)) if stream.phase != Phase::Closed => {
                let target =
                    (stream.phase != Phase::Unopened).then(|| stream.follower.reach().ok()).flatten();
                stream.flushes.push((request_id, target));
                return self.wake(key);
            }
            _ => not_followed(),
        };
        outbox.uplink.reply(request_id, refusal, None);
    }

    fn disconnect(&mut self, trouble: Option<String>, now: Instant) {
        self.findings.set(Subject::Link, trouble.map(findings::link_fails));
        if self.outbox.take().is_none() {
            return;
        }
        self.promises.clear();
        for stream in self.streams.values_mut() {
            stream.phase = Phase::Unopened;
            stream.flushes.clear();
        }
        self.schedule.set_timer(SWEEP, Some(now + SWEEP_INTERVAL));
    }

    fn sweep(&mut self, now: Instant) {
        for (key, stream) in &mut self.streams {
            if stream.follower.holds_a_deleted_file() {
                stream.let_go();
                self.holding.remove(key);
            }
        }
        self.schedule.set_timer(SWEEP, Some(now + SWEEP_INTERVAL));
    }

    #[cfg(test)]
    pub(super) fn next_timer(&self) -> Option<Instant> {
        self.schedule.next_timer()
    }
}

fn not_followed() -> Answer {
    refuse(Code::NotFound, "the sidecar is not following this file")
}
