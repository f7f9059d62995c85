//! Turns what the tracker has learnt into batches, hellos and notices.

use std::time::Duration;

use prost::Message;
use sidelight_proto::ingest::v1::{Identity, RunKind, RunRecord, Sample, UsageBatch};
use sidelight_proto::time::now_ms;

use super::inbox::{Event, Events, MAX_FILE_EVENTS};
use super::{Run, Tracker};
use crate::handoff::RunNotice;

/// The size at which a batch is closed and another begun.
const BATCH_BYTES: usize = 256 << 10;

/// With the most labels that are kept, so many tasks take 9 MB.
const TASKS_PER_RECORD: usize = 100;

/// What a hello's runs may take of the largest message.
const HELLO_BYTES: usize = 8 << 20;

/// How long a run's first notice waits for its tasks to be named.
const NAMING_TIMEOUT: Duration = Duration::from_secs(2);

impl Tracker {
    pub(super) fn has_updates(&self) -> bool {
        self.runs.values().any(|run| run.changed || !run.samples.is_empty())
    }

    /// Describes every known run again in the next batches, in place of some that were lost.
    pub(super) fn resend_records(&mut self) {
        self.runs.values_mut().for_each(Run::resend);
        self.ends_to_resend.extend(self.ended.iter().map(|run| run.key));
        self.note_unsaved_tasks(0..u64::MAX);
    }

    /// Returns all that is new, in at least one batch, numbered from `sequence`.
    pub(super) fn take_batches(&mut self, sequence: u64) -> Vec<UsageBatch> {
        let (time_ms, blind) = (now_ms(), self.is_blind());
        let described_until_ms = self.described_until_ms;
        let blank =
            |sequence| UsageBatch { sequence, time_ms, blind, described_until_ms, ..UsageBatch::default() };
        let (mut batches, mut batch, mut bytes) = (Vec::new(), blank(sequence), 0);
        let mut make_room = |batch: &mut UsageBatch, bytes: &mut usize| {
            if *bytes > BATCH_BYTES {
                let next = blank(batch.sequence + 1);
                batches.push(std::mem::replace(batch, next));
                *bytes = 0;
            }
        };
        let repeated = std::mem::take(&mut self.ends_to_resend);
        let repeated = self.ended.iter().filter(|run| repeated.contains(&run.key));
        for record in repeated.filter_map(|run| run.record()) {
            make_room(&mut batch, &mut bytes);
            bytes += record.encoded_len();
            batch.runs.push(record);
        }
        let mut runs: Vec<_> =
            self.runs.values_mut().filter(|run| run.changed || !run.samples.is_empty()).collect();
        runs.sort_unstable_by_key(|run| (run.chain.len(), run.record.started_at_ms));
        for run in runs {
            make_room(&mut batch, &mut bytes);
            for update in run.take_update().into_iter().flat_map(split_by_tasks) {
                make_room(&mut batch, &mut bytes);
                if update.end.is_some() {
                    run.end_sequence.get_or_insert(batch.sequence);
                }
                bytes += update.encoded_len();
                batch.runs.push(update);
            }
            for (read_ms, sample) in run.samples.drain(..) {
                bytes += sample.encoded_len();
                batch.samples.push(Sample { run_key: run.key, time_offset_ms: read_ms - time_ms, ..sample });
            }
        }
        self.described_until_ms = self.described_until(time_ms);
        let details = std::mem::take(&mut self.round.samples);
        batches.push(UsageBatch { described_until_ms: self.described_until_ms, details, ..batch });
        batches
    }

    fn sees_launches(&self) -> bool {
        self.host.runtime_dir_shows_all()
            && (self.watches.sees_runtime_dir() || self.watches.failure.is_some())
    }

    fn is_blind(&self) -> bool {
        let live = || self.runs.values().filter(|run| run.is_live() && !run.is_nested());
        let sees_kernel =
            live().any(Run::is_read_from_kernel) || (self.sees_launches() && live().next().is_none());
        !self.host.is_answering() && !sees_kernel
    }

    /// The time up to which every run and task is known. A scheduler that asks with a later status
    /// waits, so a time that is too early costs a moment, and one too late gives it another attempt's output.
    fn described_until(&self, now_ms: i64) -> i64 {
        // A listing lacks ended runs and custom executors' tasks, so it is only better than nothing.
        let listed = self.host.listing_at_ms.filter(|_| self.host.is_stateless());
        let times = [self.host.state_at_ms, listed, self.described_by_files(), Some(self.described_until_ms)];
        // A time in the future is from before the clock stepped back.
        times.into_iter().flatten().filter(|ms| *ms <= now_ms).max().unwrap_or(0)
    }

    /// Returns that time from file events alone, if they cover every launch.
    fn described_by_files(&self) -> Option<i64> {
        let has_all_events = self.sees_launches()
            && self.watches.failure.is_none()
            && self.unmatched_dirs.is_empty()
            && self.history.is_up_to_date()
            && !self.is_blind();
        let expects_state = !self.host.is_stateless();
        let unnamed =
            self.runs.values().filter(|run| !run.completed).filter_map(|run| match run.record.kind() {
                // Only the agent knows when a custom executor was given a task, even one that has since
                // exited, or that a group had tasks which never got a container.
                RunKind::Custom if expects_state => Some(0),
                RunKind::TaskGroup if expects_state && !run.is_live() => Some(0),
                _ if run.is_described() || !expects_state && run.age() > NAMING_TIMEOUT => None,
                _ => Some(run.record.started_at_ms),
            });
        has_all_events.then(|| unnamed.fold(self.events_until_ms, i64::min))
    }

    /// Takes in every file event so far, whether it is still in the kernel or in the inbox, and notes
    /// the time. Under a flood it gives up, and the time stands still. Other events are handed back.
    pub(super) fn drain_events(&mut self, events: &Events) -> Vec<Event> {
        let (began_ms, mut others) = (now_ms(), Vec::new());
        self.watches.flush();
        for _ in 0..MAX_FILE_EVENTS {
            match events.next(Duration::ZERO) {
                Some(Event::File(update)) => self.apply_watch_event(update),
                Some(event) => others.push(event),
                None => {
                    self.events_until_ms = began_ms;
                    break;
                }
            }
        }
        others
    }

    /// The live runs, and the ended ones that were reported before the spool's oldest batch.
    pub(super) fn hello_runs(&mut self, spooled_from: u64) -> Vec<RunRecord> {
        let is_spooled = |run: &Run| run.end_sequence.is_some_and(|sequence| sequence >= spooled_from);
        let mut known: Vec<_> = self.runs.values().filter(|run| !is_spooled(run)).collect();
        known.sort_unstable_by_key(|run| run.chain.len());
        // An end that has not been sent yet must follow the run's last samples.
        let known = known.into_iter().map(|run| RunRecord {
            end: run.record.end.filter(|_| run.end_sequence.is_some()),
            ..run.record.clone()
        });
        let ended =
            self.ended.iter().rev().filter(|run| run.sequence < spooled_from).filter_map(|run| run.record());
        let mut bytes = 0;
        let fits = |record: &RunRecord| {
            bytes += record.encoded_len();
            bytes < HELLO_BYTES
        };
        let runs = known.chain(ended).take_while(fits).collect();
        (self.hello_was_cut, self.spooled_from) = (bytes >= HELLO_BYTES, spooled_from);
        runs
    }

    /// Notices of the runs that changed, in the order of their starts.
    pub(super) fn take_notices(&mut self) -> Vec<RunNotice> {
        let can_be_named = self.host.has_state() || !self.host.polled;
        let is_ready = |run: &Run| {
            run.is_described()
                || run.record.end.is_some()
                || run.age() > NAMING_TIMEOUT
                || (!can_be_named && run.has_launch)
        };
        let mut notices = Vec::new();
        for run in self.runs.values_mut().filter(|run| run.notice_due && is_ready(run)) {
            run.notice_due = false;
            notices
                .extend(run.sandbox.clone().map(|sandbox| RunNotice { record: run.record.clone(), sandbox }));
        }
        notices.sort_by_key(|notice| notice.record.started_at_ms);
        notices
    }

    /// Its agent id is empty until that is known.
    pub(super) fn identity(&self) -> Identity {
        Identity {
            agent_id: self.host.info.agent_id.clone(),
            hostname: self.host.hostname(),
            state_id: self.state_id.clone(),
            sidecar_version: env!("CARGO_PKG_VERSION").to_owned(),
        }
    }
}

/// Records of a few tasks each, so that no executor's make a message too large. Only the last has the end.
fn split_by_tasks(mut update: RunRecord) -> Vec<RunRecord> {
    let mut records = Vec::new();
    while update.tasks.len() > TASKS_PER_RECORD {
        let mut tasks = std::mem::take(&mut update.tasks);
        let rest = tasks.split_off(TASKS_PER_RECORD);
        records.push(RunRecord { tasks, end: None, ..update.clone() });
        update.tasks = rest;
    }
    records.push(update);
    records
}
