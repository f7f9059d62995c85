//! One archived file of one run: when it is read, what is sent, and when it ends.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sidelight_proto::ingest::v1::chunk::Body;
use sidelight_proto::ingest::v1::{Chunk, OpenedStream, Payload, RunRecord};
use sidelight_proto::v1::{Gap, GapReason};
use zstd::bulk::Compressor;
use zstd::zstd_safe::CParameter;

use super::checkpoint::Checkpoint;
use super::config::STANDARD_FILES;
use super::follower::{Follower, ReadMode, Step, StepContext};
use super::outbox::Outbox;
use super::waker::{NameWatch, Waker};
use crate::file_events::{FileEvents, InotifyFailure, WatchError};
use crate::sandbox::SandboxFile;

const ZSTD_LEVEL: i32 = 1;
/// Longer matches from a smaller table pack logs about as well, and sooner.
const ZSTD_TUNING: [CParameter; 2] = [CParameter::MinMatch(7), CParameter::HashLog(12)];

/// A time slice ends after this many bytes or this much time, whichever comes first.
pub(super) const SLICE_BYTES: usize = 256 << 10;
pub(super) const SLICE_TIME: Duration = Duration::from_millis(5);

/// Less than this is not worth compressing.
const COMPRESS_FROM: usize = 512;

/// How often a file is polled when there are no file events for it.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(250);

const UNSETTLED_RETRY: Duration = Duration::from_millis(5);
const ERROR_RETRY: Duration = Duration::from_secs(1);

/// How long an error that may pass, such as a lack of descriptors, delays a finished run's end.
const ERROR_TIMEOUT: Duration = Duration::from_secs(60);

/// A deleted file that has not grown for this long is closed.
pub(super) const DELETED_GRACE: Duration = Duration::from_secs(5);

/// Past the cap, a gap is sent this often at most.
const CAPPED_INTERVAL: Duration = Duration::from_millis(250);

/// Where a stream stands on the present connection.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// The store has yet to say where it has got to.
    Unopened,
    Open {
        id: u64,
        cap: u64,
    },
    /// Its end awaits acknowledgement.
    Ending,
    Closed,
}

/// What came of a time slice.
pub(super) enum SliceOutcome {
    /// There is more to do at once.
    Busy,
    /// Nothing can be done before this time.
    Paused(Instant),
    /// All that can be read has been sent. The next slice is due at this time, or at a file event.
    Drained(Option<Instant>),
    Ended,
}

/// What all streams share.
pub(super) struct SharedState {
    pub(super) events: FileEvents,
    pub(super) compressor: Compressor<'static>,
    pub(super) quiet_period: Duration,
    pub(super) slice_time: Duration,
    /// Why the last attempt at a watch failed, if inotify was at fault.
    pub(super) watch_error: Option<InotifyFailure>,
}

impl SharedState {
    pub(super) fn record_watch<T>(&mut self, attempt: Result<T, WatchError>) -> Option<T> {
        match &attempt {
            Ok(_) => self.watch_error = None,
            Err(WatchError::Path) => {}
            Err(WatchError::Inotify(failure)) => self.watch_error = Some(failure.clone()),
        }
        attempt.ok()
    }
}

pub(super) struct Stream {
    pub(super) container_id: String,
    pub(super) file: String,
    pub(super) phase: Phase,
    pub(super) follower: Follower,
    /// Requests to flush, each with the offset that will do if the file never pauses.
    pub(super) flushes: Vec<(u64, Option<u64>)>,
    /// What keeps the file from being read, and since when.
    pub(super) error: Option<(io::Error, Instant)>,
    waker: Arc<Waker>,
    watch: Option<NameWatch>,
    /// The checkpoint that the store has or will have.
    sent: Checkpoint,
    run_is_over: bool,
    /// What the task printed may have gone elsewhere, so an empty file proves nothing.
    is_diverted: bool,
    last_change: Instant,
    not_before: Option<Instant>,
}

impl Stream {
    pub(super) fn new(
        container_id: &str,
        file: &str,
        location: SandboxFile,
        waker: Arc<Waker>,
        now: Instant,
    ) -> Self {
        Self {
            container_id: container_id.to_owned(),
            file: file.to_owned(),
            phase: Phase::Unopened,
            follower: Follower::new(location),
            flushes: Vec::new(),
            error: None,
            waker,
            watch: None,
            sent: Checkpoint::default(),
            run_is_over: false,
            is_diverted: false,
            last_change: now,
            not_before: None,
        }
    }

    pub(super) fn open(&mut self, opened: &OpenedStream) {
        self.follower.resume(opened.offset, &opened.checkpoint);
        self.sent = self.follower.checkpoint();
        self.phase = Phase::Open { id: opened.stream_id, cap: opened.cap.unwrap_or(u64::MAX) };
    }

    pub(super) fn close(&mut self) {
        self.follower = Follower::new(self.follower.location.clone());
        (self.phase, self.watch, self.error) = (Phase::Closed, None, None);
    }

    pub(super) fn end_run(&mut self, run: &RunRecord, now: Instant) {
        self.is_diverted = run.has_foreign_logger && STANDARD_FILES.contains(&self.file.as_str());
        if !self.run_is_over {
            (self.run_is_over, self.last_change) = (true, now);
        }
    }

    pub(super) fn release(&mut self) {
        self.follower.release(self.run_is_over);
    }

    pub(super) fn run_slice(
        &mut self,
        shared: &mut SharedState,
        outbox: &mut Outbox,
        now: Instant,
    ) -> SliceOutcome {
        let Phase::Open { id, cap } = self.phase else { return SliceOutcome::Drained(None) };
        if let Some(until) = self.not_before.filter(|until| now < *until) {
            return SliceOutcome::Paused(until);
        }
        if self.waker.rearm() {
            self.last_change = now;
        }
        let watched = self.ensure_watch(shared);
        let (started, mut room, mut capped) = (Instant::now(), SLICE_BYTES, false);
        loop {
            let offset = self.follower.checkpoint().offset;
            let mode = match cap.saturating_sub(offset) {
                0 => ReadMode::Skip(u64::MAX),
                below_cap => ReadMode::Read(below_cap.min(room as u64) as usize),
            };
            let ending = self.end_due(shared, now).is_some_and(|due| due <= now);
            let body = match self.step(mode, ending, now) {
                None => return SliceOutcome::Drained(Some(now + ERROR_RETRY)),
                Some(Step::Unsettled) => return SliceOutcome::Paused(now + UNSETTLED_RETRY),
                Some(Step::Idle) if ending => {
                    self.send(outbox, id, offset, Some(Body::End(true)));
                    return SliceOutcome::Ended;
                }
                Some(Step::Idle) if self.release_deleted_file(now) => None,
                Some(Step::Idle) => {
                    self.not_before = capped.then_some(now + CAPPED_INTERVAL);
                    self.pin_empty_file(outbox, id);
                    let poll = (!watched || self.follower.is_displaced()).then_some(now + POLL_INTERVAL);
                    return SliceOutcome::Drained(poll.into_iter().chain(self.end_due(shared, now)).min());
                }
                Some(Step::Again) => None,
                Some(Step::Data(bytes)) => {
                    (room, self.last_change) = (room - bytes.len(), now);
                    Some(Body::Data(compress(bytes, &mut shared.compressor)))
                }
                Some(Step::Skipped(length)) => {
                    (capped, self.last_change) = (true, now);
                    Some(Body::Gap(Gap { offset, reason: GapReason::Capped.into(), length: Some(length) }))
                }
                Some(Step::Gap(reason, length)) => {
                    Some(Body::Gap(Gap { offset, reason: reason.into(), length }))
                }
            };
            if body.is_some() {
                self.send(outbox, id, offset, body);
            }
            if room == 0 || started.elapsed() > shared.slice_time {
                return SliceOutcome::Busy;
            }
        }
    }

    /// Returns `None` for an error that is worth retrying.
    fn step(&mut self, mode: ReadMode, ending: bool, now: Instant) -> Option<Step> {
        let arrivals = || self.watch.as_ref().map(NameWatch::arrivals);
        let error = match self.follower.step(&StepContext { mode, ending, now, arrivals: &arrivals }) {
            Ok(Step::Idle) if ending && self.is_diverted && self.follower.checkpoint().offset == 0 => {
                return Some(self.follower.unknown_gap(GapReason::ContainerLogger));
            }
            Ok(step) => {
                self.error = None;
                return Some(step);
            }
            Err(error) => error,
        };
        let since = self.error.as_ref().map_or(now, |(_, since)| *since);
        let is_permanent = error.kind() == io::ErrorKind::PermissionDenied || now >= since + ERROR_TIMEOUT;
        self.error = Some((error, since));
        (ending && is_permanent).then(|| self.follower.give_up())
    }

    /// When the stream ends unless something changes first.
    fn end_due(&self, shared: &SharedState, now: Instant) -> Option<Instant> {
        let after = |periods| self.last_change.checked_add(shared.quiet_period.saturating_mul(periods));
        let earliest = after(1).filter(|_| self.run_is_over)?;
        if now < earliest { Some(earliest) } else { after(self.follower.quiet_periods()) }
    }

    fn release_deleted_file(&mut self, now: Instant) -> bool {
        let due = self.follower.is_displaced()
            && now >= self.last_change + DELETED_GRACE
            && self.follower.has_deleted_file();
        if due {
            self.release();
        }
        due
    }

    /// Commits the identity of a file that is still empty, which proves later that it was the first.
    fn pin_empty_file(&mut self, outbox: &mut Outbox, id: u64) {
        let at = self.follower.checkpoint();
        if self.sent.current.is_none() && at.current.is_some() {
            self.send(outbox, id, at.offset, None);
        }
    }

    /// Returns whether changes will cause file events.
    fn ensure_watch(&mut self, shared: &mut SharedState) -> bool {
        let location = &self.follower.location;
        let Ok(directory) = location.directory() else { return false };
        if !self.watch.as_ref().is_some_and(|watch| watch.is_on(&directory)) {
            self.watch = shared.record_watch(NameWatch::new(
                &shared.events,
                &directory,
                &location.name,
                self.waker.clone(),
            ));
        }
        self.watch.is_some()
    }

    fn send(&mut self, outbox: &mut Outbox, stream_id: u64, offset: u64, body: Option<Body>) {
        self.sent = self.follower.checkpoint();
        outbox.push(Chunk { stream_id, offset, checkpoint: self.sent.to_bytes(), body });
    }
}

pub(super) fn compress(bytes: Vec<u8>, compressor: &mut Compressor) -> Payload {
    let length = bytes.len() as u32;
    let compressed = (bytes.len() >= COMPRESS_FROM).then(|| compressor.compress(&bytes).ok()).flatten();
    match compressed.filter(|compressed| compressed.len() < bytes.len()) {
        Some(mut compressed) => {
            compressed.shrink_to_fit();
            Payload { bytes: compressed.into(), compressed: true, length }
        }
        None => uncompressed(bytes),
    }
}

pub(super) fn uncompressed(bytes: Vec<u8>) -> Payload {
    Payload { length: bytes.len() as u32, bytes: bytes.into(), compressed: false }
}

pub(super) fn compressor() -> io::Result<Compressor<'static>> {
    let mut compressor = Compressor::new(ZSTD_LEVEL)?;
    ZSTD_TUNING.into_iter().try_for_each(|parameter| compressor.set_parameter(parameter))?;
    Ok(compressor)
}
