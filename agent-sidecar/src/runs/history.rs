//! Records the runs that came and went unseen, from the sandboxes that they left.
//!
//! A scan goes a few sandboxes at a time between the work on live runs, and keeps nothing of those
//! that it has passed.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use sidelight_mesos::agent::Listing;
use sidelight_mesos::layout::{Sandbox, nest};
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{RunRecord, UsageWelcome};
use sidelight_proto::time::now_ms;

use super::Tracker;
use super::discovery::{changed_at_ms, made_at_ms};
use super::watches::all_sandboxes;

/// The sandboxes that one step looks at.
const STEP: usize = 128;

/// The least time from one scan's end to the start of one for lost events.
const RESCAN_PAUSE: Duration = Duration::from_secs(30);

/// Allows for file times that lag the clock, and for runs that were ending when a time was noted.
const SLACK_MS: i64 = 5000;

struct Scan {
    sandboxes: Box<dyn Iterator<Item = Sandbox>>,
    since_ms: i64,
    began_ms: i64,
}

#[derive(Default)]
pub(super) struct History {
    /// Every sandbox that last changed before this time has been reported.
    pub(super) reported_until_ms: Option<i64>,
    /// A scan is wanted for sandboxes that changed after this time.
    wanted_since_ms: Option<i64>,
    rescan_wanted: bool,
    scan: Option<Scan>,
    last_scan_end: Option<Instant>,
    /// The store takes these runs to be live, and we do not know them.
    orphans: HashSet<String>,
    /// A run that is tracked now is found by a scan.
    pub(super) is_scanning_now: bool,
}

impl History {
    /// Asks for a scan of what changed after a time.
    pub(super) fn want(&mut self, since_ms: i64) {
        if self.scan.as_ref().is_none_or(|scan| since_ms < scan.since_ms) {
            self.wanted_since_ms = Some(self.wanted_since_ms.map_or(since_ms, |wanted| wanted.min(since_ms)));
        }
    }

    /// Asks for a scan because events may have been missed.
    pub(super) fn rescan(&mut self) {
        self.rescan_wanted = true;
    }

    pub(super) fn is_scanning(&self) -> bool {
        self.scan.is_some()
    }

    /// Whether no run can have come and gone without our knowing.
    pub(super) fn is_up_to_date(&self) -> bool {
        self.scan.is_none() && self.wanted_since_ms.is_none() && !self.rescan_wanted
    }

    /// Notes that file events have told of everything up to now.
    pub(super) fn keep_up(&mut self) {
        if self.is_up_to_date() {
            self.reported_until_ms = self.reported_until_ms.map(|_| now_ms());
        }
    }
}

impl Tracker {
    pub(super) fn apply_welcome(&mut self, welcome: UsageWelcome, may_lack_runs: bool) {
        for id in welcome.live_container_ids {
            if !self.runs.contains_key(&run_key(&id)) {
                self.history.orphans.insert(id);
            }
        }
        self.note_unsaved_tasks(welcome.committed.saturating_add(1)..self.spooled_from);
        if may_lack_runs && self.hello_was_cut {
            self.repeat_records();
        }
        let since_ms = welcome.newest_time_ms;
        if may_lack_runs && self.history.reported_until_ms.is_none_or(|until| since_ms < until) {
            self.history.reported_until_ms = Some(since_ms);
            self.history.want(since_ms);
            self.must_save = true;
            if welcome.committed == 0 {
                // The hello gave it those whose records we have. The agent still knows of others.
                let kept: HashSet<_> = self.ended.iter().map(|run| run.key).collect();
                self.finished.retain(|key, _| kept.contains(key));
            }
        }
    }

    /// Whether a sandbox that is not a tracked run's can be taken for an ended one's.
    fn knows_all_live_runs(&self) -> bool {
        self.host.has_state()
            || (self.host.polled && (self.host.runtime_dir_shows_all() || self.has_whole_listing()))
    }

    fn has_whole_listing(&self) -> bool {
        self.host.has_containers
            && !self.host.is_recovering()
            && self.host.listing != Some(Listing::Statistics)
    }

    /// Does a little of the scan, if one is wanted and possible.
    pub(super) fn scan_history(&mut self) {
        if !self.knows_all_live_runs() {
            return;
        }
        self.begin_scan();
        let Some(mut scan) = self.history.scan.take() else { return self.end_orphans() };
        let sandboxes: Vec<_> = scan.sandboxes.by_ref().take(STEP).collect();
        let is_done = sandboxes.len() < STEP;
        for sandbox in sandboxes {
            self.consider(sandbox, scan.since_ms);
        }
        if !is_done {
            self.history.scan = Some(scan);
            return;
        }
        self.history.last_scan_end = Some(Instant::now());
        if self.history.wanted_since_ms.is_none() {
            self.history.reported_until_ms = self.history.reported_until_ms.map(|_| scan.began_ms);
        }
    }

    fn begin_scan(&mut self) {
        let history = &mut self.history;
        let Some(work_dir) = self.places.work_dir.as_deref().filter(|_| history.scan.is_none()) else {
            return;
        };
        let is_rested = history.last_scan_end.is_none_or(|end| end.elapsed() > RESCAN_PAUSE);
        if (history.rescan_wanted || self.watches.failure.is_some()) && is_rested {
            history.rescan_wanted = false;
            let lately = now_ms() - 2 * RESCAN_PAUSE.as_millis() as i64;
            history.want(history.reported_until_ms.map_or(lately, |until| until.min(lately)));
        }
        if let Some(since_ms) = history.wanted_since_ms.take() {
            history.scan = Some(Scan { sandboxes: all_sandboxes(work_dir), since_ms, began_ms: now_ms() });
        }
    }

    fn consider(&mut self, sandbox: Sandbox, since_ms: i64) {
        let key = run_key(&sandbox.container_id);
        let Some(path) = self.sandbox_path(Some(&sandbox.path)) else { return };
        if self.runs.contains_key(&key) || self.finished.contains_key(&key) {
            return;
        }
        let is_orphan = self.history.orphans.remove(&sandbox.container_id);
        if !is_orphan
            && changed_at_ms(&path).is_none_or(|changed| changed < since_ms.saturating_sub(SLACK_MS))
        {
            return;
        }
        let chain = [sandbox.container_id.clone()];
        let has_runtime_dir =
            self.places.runtime_dir.as_ref().is_some_and(|root| nest(root, &chain).exists());
        let last_look_ms = self.host.state_at_ms.filter(|_| self.host.has_state()).unwrap_or_else(now_ms);
        let may_be_live = has_runtime_dir
            || made_at_ms(&path).is_some_and(|made| made > last_look_ms - SLACK_MS)
            || (self.host.may_hide_runs() && self.docker.has_container(key));

        self.history.is_scanning_now = !may_be_live;
        self.track(sandbox);
        self.history.is_scanning_now = false;
        if has_runtime_dir {
            self.inspect_runtime(&chain);
        } else if !may_be_live && let Some(run) = self.runs.get_mut(&key) {
            (run.completed, run.is_history) = (true, true);
            run.end(None, None);
            self.read_checkpoints(key);
        }
    }

    /// Reports the end of runs that left nothing behind, not even a sandbox.
    fn end_orphans(&mut self) {
        for container_id in std::mem::take(&mut self.history.orphans) {
            let key = run_key(&container_id);
            if self.runs.contains_key(&key) {
                continue;
            }
            // Its end is waiting in the spool, or was lost there.
            if self.ended.iter().any(|run| run.key == key) {
                self.ends_to_repeat.insert(key);
                continue;
            }
            self.finished.remove(&key);
            self.track_record(Vec::new(), RunRecord { container_id, ..RunRecord::default() }, None);
            self.note_completed(key);
        }
    }
}
