//! The tailer between real files and a store in memory, on one thread and a clock that tests move.

use std::collections::VecDeque;
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use sidelight_proto::ingest::v1::{
    OpenStream, OutputBatch, OutputUp, OutputWelcome, RunEnd, RunRecord, SandboxReply, output_up,
};
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::Finding;
use tempfile::TempDir;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use super::store::{Piece, Store, Stored};
use crate::file_events::{FileEvents, Watch, WatchFlags};
use crate::handoff::RunNotice;
use crate::output::OutputConfig;
use crate::output::message::Message;
use crate::output::outbox::Uplink;
use crate::output::tailer::Tailer;
use crate::sandbox;

/// The run of tests that need only one.
pub(super) const RUN: &str = "run";

pub(super) fn record(container_id: &str) -> RunRecord {
    let (parent, container_id) = container_id.split_once('/').unwrap_or(("", container_id));
    RunRecord {
        container_id: container_id.into(),
        parent_container_id: parent.into(),
        agent_id: "agent".into(),
        framework_id: "framework".into(),
        executor_id: "ct:1474181880000:0:JOB *NAME% ü:".into(),
        ..RunRecord::default()
    }
}

struct Sidecar {
    tailer: Tailer,
    messages: mpsc::Receiver<Message>,
    findings: watch::Receiver<Vec<Finding>>,
    uplink: Option<UnboundedReceiver<(OutputUp, Option<OwnedSemaphorePermit>)>>,
}

pub(super) struct Rig {
    pub(super) work_dir: TempDir,
    pub(super) config: OutputConfig,
    pub(super) store: Store,
    /// Sent, and not yet committed.
    pub(super) in_flight: VecDeque<OutputBatch>,
    pub(super) replies: Vec<SandboxReply>,
    /// What the store states with each acknowledgement.
    pub(super) flush_interval: Duration,
    events: FileEvents,
    barrier: Option<Watch>,
    sidecar: Option<Sidecar>,
    /// What the usage half would tell a sidecar that starts.
    pub(super) notices: Vec<RunNotice>,
    now: Instant,
}

impl Rig {
    pub(super) fn new() -> Self {
        Self::with_events(FileEvents::start())
    }

    pub(super) fn with_events(events: FileEvents) -> Self {
        let work_dir = tempfile::tempdir().unwrap();
        Self {
            barrier: events.watch(work_dir.path(), WatchFlags::MOVE_SELF, |_| ()).ok(),
            work_dir,
            config: OutputConfig::default(),
            store: Store::default(),
            in_flight: VecDeque::new(),
            replies: Vec::new(),
            flush_interval: Duration::ZERO,
            events,
            sidecar: None,
            notices: Vec::new(),
            now: Instant::now(),
        }
    }

    /// Makes a run's sandbox and tells of it. `PARENT/CHILD` is a nested run.
    pub(super) fn launch(&mut self, run: &str) -> PathBuf {
        let record = record(run);
        let sandbox = sandbox::locate(self.work_dir.path(), &record).unwrap();
        let path = self.work_dir.path().join(&sandbox);
        fs::create_dir_all(&path).unwrap();
        self.notices.push(RunNotice { record, sandbox });
        self.send_notice(self.notices.len() - 1);
        path
    }

    pub(super) fn end_ago(&mut self, run: &str, ago: Duration) {
        let index = self.notices.iter().position(|notice| notice.record.container_id == run).unwrap();
        let at_ms = now_ms() - ago.as_millis() as i64;
        self.notices[index].record.end = Some(RunEnd { at_ms, ..RunEnd::default() });
        self.send_notice(index);
    }

    fn send_notice(&mut self, index: usize) {
        let _permit = Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap();
        let notice = Box::new(self.notices[index].clone());
        self.send(Message::Notice { notice, work_dir: self.work_dir.path().into(), _permit });
    }

    pub(super) fn send(&mut self, message: Message) {
        self.sidecar.iter_mut().zip([message]).for_each(|(sidecar, it)| sidecar.tailer.handle(it, self.now));
    }

    /// Starts the sidecar and connects it, as far as that is needed.
    pub(super) fn connect(&mut self) {
        self.connect_with(Vec::new());
    }

    pub(super) fn connect_with(&mut self, unfinished: Vec<OpenStream>) {
        if self.sidecar.is_none() {
            let ((mailbox, messages), (published, findings)) = (mpsc::channel(), watch::channel(Vec::new()));
            let tailer = Tailer::new(Arc::new(self.config.clone()), self.events.clone(), mailbox, published);
            let mut tailer = tailer.unwrap();
            // On a loaded machine, real time would end slices at random and make quiet files busy ones.
            tailer.shared.slice_time = Duration::MAX;
            self.sidecar = Some(Sidecar { tailer, messages, findings, uplink: None });
            (0..self.notices.len()).for_each(|index| self.send_notice(index));
        }
        if let Some(sidecar) = self.sidecar.as_mut().filter(|sidecar| sidecar.uplink.is_none()) {
            let (sender, receiver) = unbounded_channel();
            sidecar.uplink = Some(receiver);
            let welcome = OutputWelcome { store_id: self.store.id.clone(), unfinished };
            self.send(Message::Connected {
                uplink: Uplink(sender),
                welcome,
                work_dir: self.work_dir.path().into(),
            });
        }
    }

    /// What was in flight is lost.
    pub(super) fn disconnect(&mut self) {
        self.in_flight.clear();
        self.sidecar.iter_mut().for_each(|sidecar| sidecar.uplink = None);
        self.send(Message::Disconnected { error: None });
    }

    pub(super) fn kill_sidecar(&mut self) {
        self.in_flight.clear();
        self.sidecar = None;
    }

    /// One round of the tailer. Says whether anything happened.
    pub(super) fn work(&mut self) -> bool {
        let Some(sidecar) = &mut self.sidecar else { return false };
        self.barrier.iter().for_each(Watch::flush);
        sidecar.messages.try_iter().for_each(|message| sidecar.tailer.handle(message, self.now));
        let mut worked = sidecar.tailer.work(self.now);
        while let Some((up, _)) = sidecar.uplink.as_mut().and_then(|uplink| uplink.try_recv().ok()) {
            worked = true;
            match up.message.unwrap() {
                output_up::Message::Open(open) => {
                    assert!(open.streams.len() <= 1000);
                    let opened = open.streams.into_iter().map(|stream| self.store.open(stream)).collect();
                    sidecar.tailer.handle(Message::Opened(opened), self.now);
                }
                output_up::Message::Batch(batch) => self.in_flight.push_back(batch),
                output_up::Message::Reply(reply) => self.replies.push(reply),
                output_up::Message::Hello(_) => unreachable!(),
            }
        }
        worked
    }

    /// Lets the tailer do all that it can while nothing is acknowledged.
    pub(super) fn work_unacknowledged(&mut self) {
        while self.work() {}
    }

    pub(super) fn commit_one(&mut self) -> bool {
        let Some(batch) = self.in_flight.pop_front() else { return false };
        self.store.commit(batch.chunks);
        self.send(Message::Committed { sequence: batch.sequence, flush_interval: self.flush_interval });
        true
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        self.sidecar.as_ref()?.tailer.schedule.next_timer()
    }

    /// Runs both sides while this much time passes.
    pub(super) fn advance(&mut self, time: Duration) {
        let until = self.now + time;
        loop {
            while self.work() | self.commit_one() {}
            if self.now == until {
                return;
            }
            self.now = self.next_timer().map_or(until, |due| due.clamp(self.now, until));
        }
    }

    /// Connects, and delivers all that there is.
    pub(super) fn settle(&mut self) {
        self.connect();
        self.advance(Duration::from_millis(300));
    }

    /// Ends [`RUN`] and gives its whole stdout.
    pub(super) fn finish(&mut self) -> Vec<Piece> {
        self.connect();
        self.end_ago(RUN, Duration::ZERO);
        self.advance(Duration::from_secs(40));
        assert!(self.stdout().ended, "{:?}", self.stdout().pieces);
        self.stdout().pieces.clone()
    }

    pub(super) fn stdout(&self) -> &Stored {
        self.store.find(RUN, "stdout").unwrap()
    }

    pub(super) fn finding_codes(&self) -> Vec<String> {
        self.sidecar.as_ref().unwrap().findings.borrow().iter().map(|finding| finding.code.clone()).collect()
    }

    /// How many descriptors of this process are on files in the work directory.
    pub(super) fn open_files(&self) -> usize {
        let targets =
            fs::read_dir("/proc/self/fd").unwrap().flatten().flat_map(|fd| fs::read_link(fd.path()));
        let work_dir = self.work_dir.path().canonicalize().unwrap();
        targets.filter(|target| target.starts_with(&work_dir)).count()
    }
}
