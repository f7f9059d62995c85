//! What history's queries and its compaction share: their locks, and the damage that they have met.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use sidelight_proto::v1::Finding;
use tokio::sync::{RwLock, Semaphore};
use tokio::time::Instant;

use crate::model::{finding, limit_reached, time};

/// Queries that run at once. Further ones wait, which leaves ingest some of the store's readers.
const QUERIES: usize = 4;
/// Damaged blocks and records that are remembered for `Diagnose`.
const MAX_DAMAGE: usize = 100;

/// What queries and compaction share.
pub(crate) struct History {
    pub(crate) started: Instant,
    /// Unsealed batches that queries have read, which is most of what a query of recent times costs.
    pub(crate) batches_read: AtomicU64,
    pub(crate) query_permits: Arc<Semaphore>,
    /// Queries share it and expiry takes it whole, so that nothing is deleted under a query.
    pub(crate) expiry: Arc<RwLock<()>>,
    /// What was found damaged since the start, and a sentence about it.
    pub(crate) damage: Mutex<BTreeMap<String, String>>,
    /// Held for a round of compaction.
    pub(crate) compaction: tokio::sync::Mutex<()>,
    /// What the last round of compaction had to say.
    pub(crate) compaction_findings: Mutex<Vec<Finding>>,
}

impl Default for History {
    fn default() -> Self {
        Self {
            started: Instant::now(),
            batches_read: AtomicU64::new(0),
            query_permits: Arc::new(Semaphore::new(QUERIES)),
            expiry: Arc::default(),
            damage: Mutex::default(),
            compaction: Default::default(),
            compaction_findings: Mutex::default(),
        }
    }
}

impl History {
    pub(crate) fn findings(&self) -> Vec<Finding> {
        let remedy = "Check the data directory's disk, and restore what is damaged from a backup if you \
                      have one. The rest of history is intact.";
        let damaged = |problem: &String| finding::error("history-damaged", problem.clone(), remedy);
        let damage = self.damage.lock();
        let more = (damage.len() >= MAX_DAMAGE).then(|| {
            limit_reached(format!("Only {MAX_DAMAGE} damaged parts of history are listed."), remedy)
        });
        damage.values().map(damaged).chain(more).collect()
    }

    pub(crate) fn compaction_findings(&self) -> Vec<Finding> {
        self.compaction_findings.lock().clone()
    }

    pub(crate) fn is_damaged(&self, what: &str) -> bool {
        self.damage.lock().contains_key(what)
    }

    /// Remembers that `what` cannot be read, and gives the sentence that says so.
    pub(crate) fn note_damage(&self, what: &str, span: &time::Span) -> String {
        let (from, to) = (time::show(span.start), time::show(span.end));
        let problem = format!("{what} is damaged or missing, so some usage from {from} to {to} is left out.");
        let mut damage = self.damage.lock();
        if damage.len() < MAX_DAMAGE && damage.insert(what.to_owned(), problem.clone()).is_none() {
            tracing::error!("{problem}");
        }
        problem
    }
}
