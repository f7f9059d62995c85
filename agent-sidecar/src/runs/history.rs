//! Which finished sandboxes have been reported, and which scans are still needed.

use std::collections::HashSet;
use std::time::Instant;

use sidelight_mesos::layout::Sandbox;
use sidelight_proto::time::now_ms;

pub(super) struct Scan {
    pub(super) sandboxes: Box<dyn Iterator<Item = Sandbox> + Send>,
    pub(super) since_ms: i64,
    pub(super) began_ms: i64,
}

#[derive(Default)]
pub(super) struct History {
    /// Every sandbox that last changed before this time has been reported.
    pub(super) reported_until_ms: Option<i64>,
    /// A scan is wanted for sandboxes that changed after this time.
    pub(super) wanted_since_ms: Option<i64>,
    pub(super) rescan_wanted: bool,
    pub(super) scan: Option<Scan>,
    pub(super) last_scan_end: Option<Instant>,
    /// The store takes these runs to be live, and we do not know them.
    pub(super) orphans: HashSet<String>,
    /// The end of an orphan that has no sandbox goes into the next batches.
    pub(super) has_ended_orphan: bool,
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

    /// Notes that file events have covered everything up to now.
    pub(super) fn mark_reported_until_now(&mut self) {
        if self.is_up_to_date() {
            self.reported_until_ms = self.reported_until_ms.map(|_| now_ms());
        }
    }
}
