//! Usage over time.
//!
//! Ingest commits intervals as batches. [`upkeep`] seals them in two forms:
//!
//! - [`block`]s hold each run's own figures, as samples, then minutes, then hours. They answer any
//!   selection, at a cost that grows with the number of runs.
//! - [`series`] hold the sums for the cluster and for each framework, app and agent. They answer
//!   at a cost that does not, and they have the peaks of the sums.
//!
//! The first two kinds of series do not wait for sealing: each commit brings its [`framework_sums`].
//!
//! All figures are [`amounts`] that add up, so late data is only more of the same. A [`query`]
//! reads one of the two forms, and the batches that are not sealed yet.

mod amounts;
mod answer;
pub(crate) mod block;
mod config;
mod distribution;
mod family;
pub(crate) mod framework_sums;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz_checks;
pub(crate) mod packing;
mod period;
mod planning;
mod point;
mod query;
pub(crate) mod series;
#[cfg(test)]
mod tests;
pub(crate) mod time;
mod upkeep;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use sidelight_proto::v1::{Finding, Severity};
use tokio::sync::{RwLock, Semaphore};
use tokio::time::Instant;

pub(crate) use self::answer::get;
pub use self::config::HistoryConfig;
pub(crate) use self::period::usage_between;
pub(crate) use self::planning::{App, AppUsage, app_traces, apps, of_apps, trace};
pub(crate) use self::upkeep::{cut_to_budget, keep_up, take_sums_between_rounds};
use crate::diagnosis::{finding, limit_reached};

/// Queries that run at once. Further ones wait, which leaves ingest some of the store's readers.
const QUERIES: usize = 4;
/// Damaged blocks and records that are remembered for `Diagnose`.
const MAX_DAMAGE: usize = 100;

/// What queries and upkeep share.
pub(crate) struct History {
    started: Instant,
    /// Unsealed batches that queries have read, which is most of what a query of recent times costs.
    pub(crate) batches_read: AtomicU64,
    turns: Arc<Semaphore>,
    /// Queries share it and expiry takes it whole, so that nothing is deleted under a query.
    expiry: Arc<RwLock<()>>,
    /// What was found damaged since the start, and a sentence about it.
    damage: Mutex<BTreeMap<String, String>>,
    /// Held for a round of upkeep.
    upkeep: tokio::sync::Mutex<()>,
    /// What the last round of upkeep had to say.
    upkeep_findings: Mutex<Vec<Finding>>,
}

impl Default for History {
    fn default() -> Self {
        Self {
            started: Instant::now(),
            batches_read: AtomicU64::new(0),
            turns: Arc::new(Semaphore::new(QUERIES)),
            expiry: Arc::default(),
            damage: Mutex::default(),
            upkeep: Default::default(),
            upkeep_findings: Mutex::default(),
        }
    }
}

impl History {
    pub(crate) fn findings(&self) -> Vec<Finding> {
        let remedy = "Check the data directory's disk, and restore what is damaged from a backup if you \
                      have one. The rest of history is intact.";
        let damaged = |problem: &String| finding(Severity::Error, "history-damaged", problem.clone(), remedy);
        let damage = self.damage.lock();
        let more = (damage.len() >= MAX_DAMAGE).then(|| {
            limit_reached(format!("Only {MAX_DAMAGE} damaged parts of history are listed."), remedy)
        });
        damage.values().map(damaged).chain(more).collect()
    }

    pub(crate) fn upkeep_findings(&self) -> Vec<Finding> {
        self.upkeep_findings.lock().clone()
    }

    fn is_damaged(&self, what: &str) -> bool {
        self.damage.lock().contains_key(what)
    }

    /// Remembers that `what` cannot be read, and gives the sentence that says so.
    fn note_damage(&self, what: &str, span: &time::Span) -> String {
        let (from, to) = (time::show(span.start), time::show(span.end));
        let problem = format!("{what} is damaged or missing, so some usage from {from} to {to} is left out.");
        let mut damage = self.damage.lock();
        if damage.len() < MAX_DAMAGE && damage.insert(what.to_owned(), problem.clone()).is_none() {
            tracing::error!("{problem}");
        }
        problem
    }
}
