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
use super::history::Scan;
use super::watches::all_sandboxes;

/// The sandboxes that one step looks at.
const SANDBOXES_PER_STEP: usize = 128;

/// The least time from one scan's end to the start of one for lost events.
const RESCAN_INTERVAL: Duration = Duration::from_secs(30);

/// This allows for file times that lag the clock, and for runs that were ending when a time was noted.
const SLACK_MS: i64 = 5000;

impl Tracker {
    pub(super) fn apply_welcome(&mut self, welcome: UsageWelcome, may_lack_runs: bool) {
        let is_unknown = |id: &String| !self.runs.contains_key(&run_key(id));
        self.history.orphans.extend(welcome.live_container_ids.into_iter().filter(is_unknown));
        self.note_unsaved_tasks(welcome.committed.saturating_add(1)..self.spooled_from);
        if may_lack_runs && self.hello_was_cut {
            self.resend_records();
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
        let host = &self.host;
        let has_whole_listing = host.has_listing() && host.listing != Some(Listing::Statistics);
        host.has_state() || (host.polled && (host.runtime_dir_shows_all() || has_whole_listing))
    }

    /// Does a little of the scan, if one is wanted and possible.
    pub(super) fn scan_history(&mut self) {
        if !self.knows_all_live_runs() {
            return;
        }
        self.begin_scan();
        let Some(mut scan) = self.history.scan.take() else { return self.end_orphans() };
        let sandboxes: Vec<_> = scan.sandboxes.by_ref().take(SANDBOXES_PER_STEP).collect();
        let is_done = sandboxes.len() < SANDBOXES_PER_STEP;
        for sandbox in sandboxes {
            self.scan_sandbox(sandbox, scan.since_ms);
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
        let Some(work_dir) = self.paths.work_dir.as_deref().filter(|_| history.scan.is_none()) else {
            return;
        };
        let may_rescan = history.last_scan_end.is_none_or(|end| end.elapsed() > RESCAN_INTERVAL);
        if (history.rescan_wanted || self.watches.failure.is_some()) && may_rescan {
            history.rescan_wanted = false;
            let lately = now_ms() - 2 * RESCAN_INTERVAL.as_millis() as i64;
            history.want(history.reported_until_ms.map_or(lately, |until| until.min(lately)));
        }
        if let Some(since_ms) = history.wanted_since_ms.take() {
            history.scan = Some(Scan { sandboxes: all_sandboxes(work_dir), since_ms, began_ms: now_ms() });
        }
    }

    fn scan_sandbox(&mut self, sandbox: Sandbox, since_ms: i64) {
        let key = run_key(&sandbox.container_id);
        let Some(path) = self.sandbox_path(Some(&sandbox.path)) else { return };
        if self.runs.contains_key(&key) || self.finished.contains_key(&key) {
            return;
        }
        let is_orphan = self.history.orphans.remove(&sandbox.container_id);
        let is_recent = |changed_ms| changed_ms >= since_ms.saturating_sub(SLACK_MS);
        if !is_orphan && !changed_at_ms(&path).is_some_and(is_recent) {
            return;
        }
        let chain = [sandbox.container_id.clone()];
        let has_runtime_dir = self.paths.runtime_dir.as_ref().is_some_and(|root| nest(root, &chain).exists());
        let last_poll_ms = self.host.state_at_ms.filter(|_| self.host.has_state()).unwrap_or_else(now_ms);
        let may_be_live = has_runtime_dir
            || made_at_ms(&path).is_some_and(|made| made > last_poll_ms - SLACK_MS)
            || (self.host.may_hide_runs() && self.docker.unclaimed.contains_key(&key));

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
            self.history.has_ended_orphan = true;
            // Its end is waiting in the spool, or was lost there.
            if self.ended.iter().any(|run| run.key == key) {
                self.ends_to_resend.insert(key);
                continue;
            }
            self.finished.remove(&key);
            self.track_record(Vec::new(), RunRecord { container_id, ..RunRecord::default() }, None);
            self.note_completed(key);
        }
    }
}
