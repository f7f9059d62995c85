//! A run's way through the tailer: noticed, offered to the store, followed, and done with.

use std::sync::Arc;
use std::time::{Duration, Instant};

use prost::Message as _;
use sidelight_proto::ingest::v1::{
    OpenStream, OpenStreams, OpenedStream, OutputWelcome, RunRecord, output_up,
};
use sidelight_proto::time::now_ms;

use super::{MAX_WAITING, Search, TailedRun, Tailer, not_followed};
use crate::handoff::RunNotice;
use crate::output::backlog::ended_at_ms;
use crate::output::config::STANDARD_FILES;
use crate::output::findings::{self, Subject};
use crate::output::schedule::Key;
use crate::output::search::{self, MAX_FILES};
use crate::output::stream::{POLL_INTERVAL, Phase, Stream};
use crate::output::waker::Waker;
use crate::sandbox::{self, SandboxFile};

/// A run that ended within this time may have someone waiting, and is served like a live one.
const RECENT_MS: i64 = 60_000;

/// Waiting runs are taken up while fewer finished runs than this are being followed.
const MAX_RECENT_RUNS: usize = 2048;
const MAX_BACKLOG_RUNS: usize = 128;

const MAX_STREAMS_PER_OFFER: usize = 1000;
const MAX_OFFERED_TASKS: usize = 100;
const FULL_OFFER_BYTES: usize = 1 << 20;

/// A sandbox is searched for archived files this often at most.
const MIN_SEARCH_INTERVAL: Duration = Duration::from_millis(100);

impl Tailer {
    pub(super) fn handle_notice(&mut self, notice: RunNotice, now: Instant) {
        let container_id = notice.record.container_id.clone();
        let idle = |run: &TailedRun| {
            self.outbox.is_none() && !run.streams.iter().any(|key| self.with_open_file.contains(key))
        };
        if notice.record.end.is_none() || self.runs.get(&container_id).is_some_and(|run| !idle(run)) {
            return self.follow(notice, now);
        }
        self.remove(&container_id);
        self.add_to_backlog(notice);
    }

    fn add_to_backlog(&mut self, notice: RunNotice) {
        if self.waiting.push(notice).is_some_and(|dropped_end_ms| dropped_end_ms >= self.backfill_from_ms()) {
            self.findings.set(Subject::Backlog, Some(findings::backlog_overflowed(MAX_WAITING)));
        }
    }

    fn backfill_from_ms(&self) -> i64 {
        now_ms().saturating_sub(self.config.backfill_ms())
    }

    /// Takes up waiting runs, newest first, and says whether there were any.
    pub(super) fn admit(&mut self, now: Instant) -> bool {
        let mut admitted = false;
        while let Some(end_ms) = self.waiting.newest_end_ms().filter(|_| self.outbox.is_some())
            && self.ended_runs < if is_recent(end_ms) { MAX_RECENT_RUNS } else { MAX_BACKLOG_RUNS }
            && let Some(notice) = self.waiting.pop_newest()
        {
            self.follow(notice, now);
            admitted = true;
        }
        if self.waiting.newest_end_ms().is_none() {
            self.findings.keep_as_past(&Subject::Backlog);
        }
        admitted
    }

    /// Begins to follow a run, or takes in what has changed.
    fn follow(&mut self, mut notice: RunNotice, now: Instant) {
        let container_id = notice.record.container_id.clone();
        let ends = notice.record.end.is_some();
        let Some(run) = self.runs.get_mut(&container_id) else {
            let is_backlog = ended_at_ms(&notice.record).is_some_and(|end_ms| !is_recent(end_ms));
            let searched = !self.config.archive.is_empty() && !self.is_old(&notice.record);
            let search = searched.then(|| self.new_search(&container_id, now));
            let search_key = search.as_ref().map(|search| search.key);
            self.runs
                .insert(container_id.clone(), TailedRun { notice, is_backlog, streams: Vec::new(), search });
            self.ended_runs += usize::from(ends);
            STANDARD_FILES.iter().for_each(|file| self.add_stream(&container_id, file, now));
            return search_key.into_iter().for_each(|key| self.wake(key));
        };
        let was_over = run.is_over();
        notice.record.end = notice.record.end.or(run.notice.record.end.take());
        run.notice = notice;
        if ends && !was_over {
            self.ended_runs += 1;
            let record = run.notice.record.clone();
            for key in run.keys() {
                self.streams.entry(key).and_modify(|stream| stream.end_run(&record, now));
                self.wake(key);
            }
            self.retire_if_done(&container_id);
        }
    }

    fn is_old(&self, record: &RunRecord) -> bool {
        ended_at_ms(record).is_some_and(|end_ms| end_ms < self.backfill_from_ms())
    }

    fn new_waker(&mut self) -> (Key, Arc<Waker>) {
        self.last_key += 1;
        (self.last_key, Waker::new(self.last_key, self.mailbox.clone()))
    }

    fn new_search(&mut self, container_id: &str, now: Instant) -> Search {
        let (key, waker) = self.new_waker();
        self.searches.insert(key, container_id.to_owned());
        Search { key, waker, watches: Vec::new(), not_before: now }
    }

    pub(super) fn key_of(&self, container_id: &str, file: &str) -> Option<Key> {
        let is_it = |key: &Key| self.streams.get(key).is_some_and(|stream| stream.file == file);
        self.runs.get(container_id)?.streams.iter().copied().find(is_it)
    }

    fn add_stream(&mut self, container_id: &str, file: &str, now: Instant) {
        if self.key_of(container_id, file).is_some() {
            return;
        }
        let (key, waker) = self.new_waker();
        let Some(run) = self.runs.get_mut(container_id) else { return };
        let location = SandboxFile::new(&self.work_dir, &run.notice.sandbox, file);
        let mut stream = Stream::new(container_id, file, location, waker, now);
        if run.is_over() {
            stream.end_run(&run.notice.record, now);
        }
        run.streams.push(key);
        self.streams.insert(key, stream);
        self.unoffered.extend(self.outbox.is_some().then_some(key));
    }

    pub(super) fn search(&mut self, key: Key, now: Instant) {
        let Some(container_id) = self.searches.get(&key).cloned() else { return };
        let Some(run) = self.runs.get_mut(&container_id) else { return };
        let Some(state) = &mut run.search else { return };
        if now < state.not_before {
            return self.schedule.set_timer(key, Some(state.not_before));
        }
        state.waker.rearm();
        let found =
            search::search(&self.config, &mut self.shared, &self.work_dir, &run.notice.sandbox, &state.waker);
        (state.watches, state.not_before) = (found.watches, now + MIN_SEARCH_INTERVAL);
        self.schedule.set_timer(key, found.needs_polling.then_some(now + POLL_INTERVAL));
        if run.is_over() {
            run.search = None;
            self.searches.remove(&key);
        }
        let room = (STANDARD_FILES.len() + MAX_FILES).saturating_sub(run.streams.len());
        let new: Vec<_> =
            found.files.iter().filter(|file| self.key_of(&container_id, file).is_none()).collect();
        let cut_short = found.cut_short || new.len() > room;
        let finding = cut_short.then(|| findings::search_cut_short(&container_id));
        self.findings.set(Subject::Search(container_id.clone()), finding);
        new.iter().take(room).for_each(|file| self.add_stream(&container_id, file, now));
        self.retire_if_done(&container_id);
    }

    pub(super) fn welcome(&mut self, welcome: OutputWelcome, now: Instant) {
        let mut keys: Vec<_> = self.streams.keys().copied().collect();
        keys.sort_unstable_by_key(|key| {
            (self.runs.get(&self.streams[key].container_id).is_some_and(|run| run.is_backlog), *key)
        });
        self.unoffered = keys.into();
        if self.store_id.replace(welcome.store_id.clone()).is_some_and(|known| known != welcome.store_id) {
            while let Some(notice) = self.retained.pop_newest() {
                self.add_to_backlog(notice);
            }
        }
        for OpenStream { run, file, .. } in welcome.unfinished {
            let Some(mut record) = run else { continue };
            let container_id = record.container_id.clone();
            if !self.runs.contains_key(&container_id)
                && let Ok(sandbox) = sandbox::locate(&self.work_dir, &record)
            {
                record.end.get_or_insert_default();
                self.follow(RunNotice { record, sandbox }, now);
            }
            // The store cannot have files archived that the operator has not chosen.
            if self.config.archives(&file) {
                self.add_stream(&container_id, &file, now);
            }
        }
    }

    /// Asks the store where new streams stand.
    pub(super) fn offer(&mut self) {
        let Some(outbox) = &self.outbox else { return };
        while !self.unoffered.is_empty() {
            let (mut streams, mut bytes) = (Vec::new(), 0);
            while streams.len() < MAX_STREAMS_PER_OFFER
                && bytes < FULL_OFFER_BYTES
                && let Some(key) = self.unoffered.pop_front()
            {
                let Some(stream) = self.streams.get(&key) else { continue };
                let Some(TailedRun { notice, .. }) = self.runs.get(&stream.container_id) else { continue };
                let mut run = RunRecord { end: None, ..notice.record.clone() };
                // The usage stream brings all its tasks. Here they would not fit a message.
                run.tasks.drain(..run.tasks.len().saturating_sub(MAX_OFFERED_TASKS));
                let run = Some(run);
                let offer = OpenStream { run, file: stream.file.clone(), old: self.is_old(&notice.record) };
                bytes += offer.encoded_len();
                streams.push(offer);
            }
            outbox.uplink.send(output_up::Message::Open(OpenStreams { streams }));
        }
    }

    pub(super) fn opened(&mut self, opened: &OpenedStream) {
        self.findings.set(Subject::Link, None);
        let Some(key) = self.key_of(&opened.container_id, &opened.file) else { return };
        let Some(stream) = self.streams.get_mut(&key).filter(|stream| stream.phase == Phase::Unopened) else {
            return;
        };
        if opened.closed {
            return self.close(key);
        }
        stream.open(opened);
        self.wake(key);
    }

    /// The store wants nothing more of this stream.
    pub(super) fn close(&mut self, key: Key) {
        let Some(stream) = self.streams.get_mut(&key) else { return };
        stream.close();
        if let Some(outbox) = &self.outbox {
            for (request_id, _) in stream.flushes.drain(..) {
                outbox.uplink.reply(request_id, not_followed(), None);
            }
        }
        let container_id = stream.container_id.clone();
        self.forget(key);
        self.retire_if_done(&container_id);
    }

    fn retire_if_done(&mut self, container_id: &str) {
        let closed = |key: &Key| self.streams.get(key).is_none_or(|stream| stream.phase == Phase::Closed);
        let done = |run: &TailedRun| run.is_over() && run.search.is_none() && run.streams.iter().all(closed);
        if self.runs.get(container_id).is_some_and(done)
            && let Some(run) = self.remove(container_id)
        {
            self.retained.push(run.notice);
            self.retained.forget_before(self.backfill_from_ms());
        }
    }

    fn remove(&mut self, container_id: &str) -> Option<TailedRun> {
        let run = self.runs.remove(container_id)?;
        self.ended_runs -= usize::from(run.is_over());
        for key in run.keys() {
            self.streams.remove(&key);
            self.searches.remove(&key);
            self.forget(key);
        }
        self.findings.keep_as_past(&Subject::Search(container_id.to_owned()));
        Some(run)
    }

    fn forget(&mut self, key: Key) {
        self.with_open_file.remove(&key);
        self.schedule.set_timer(key, None);
        self.findings.set(Subject::File(key), None);
    }
}

fn is_recent(end_ms: i64) -> bool {
    end_ms >= now_ms() - RECENT_MS
}
