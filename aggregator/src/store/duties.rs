//! Work that one aggregator does for all, and the check that keeps a former holder from committing.

use super::sql::Connection;
use super::writer::Job;
use crate::model::{Result, StoreError};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Duty {
    /// Sealing, rolling up and expiring history.
    History,
    /// Moving ingest's sums to their series, which needs no S3.
    Sums,
    /// Sealing and expiring output.
    Output,
    /// Storing the master's updates of tasks and agents.
    Endings,
    Graphite,
    /// Keeping the log of events.
    Events,
    Webhooks,
}

impl Duty {
    pub(crate) const ALL: [Self; 7] = [
        Self::History,
        Self::Sums,
        Self::Output,
        Self::Endings,
        Self::Graphite,
        Self::Events,
        Self::Webhooks,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::History => "history",
            Self::Sums => "sums",
            Self::Output => "output",
            Self::Endings => "endings",
            Self::Graphite => "graphite",
            Self::Events => "events",
            Self::Webhooks => "webhooks",
        }
    }
}

/// One member's hold on a duty.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Term {
    pub(crate) duty: Duty,
    pub(crate) member: i64,
}

tokio::task_local! {
    static TERM: Term;
}

impl Term {
    /// Runs `work` so that each of its writes commits only if the term still lasts. That does not
    /// reach into tasks or threads that it starts.
    pub(crate) async fn bind<T>(self, work: impl Future<Output = T>) -> T {
        TERM.scope(self, work).await
    }

    fn check(self, db: &Connection) -> Result<()> {
        let sql = "SELECT 1 FROM duties WHERE name = ? AND member = ?";
        if db.exists(sql, (self.duty.name(), self.member))? {
            return Ok(());
        }
        Err(StoreError::Failed(format!("another aggregator has taken over the {} duty", self.duty.name())))
    }
}

/// Opens a write with the check of the calling task's term, if it has one.
pub(super) fn within_term(job: Job) -> Job {
    let Ok(term) = TERM.try_get() else { return job };
    Box::new(move |db| term.check(db).and_then(|()| job(db)))
}

/// Whether the calling task works under a term.
pub(super) fn has_term() -> bool {
    TERM.try_get().is_ok()
}
