//! Work that one aggregator does for all, and the check that keeps a former holder from committing.

use super::sql::{Connection, params};
use super::{Result, Store};
use crate::model::error::StoreError;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Duty {
    /// Sealing, rolling up and expiring history.
    History,
    /// Moving ingest's sums to their series, which needs no S3.
    Sums,
    /// Sealing and expiring output.
    Output,
    /// Storing the master's news of tasks and agents.
    Endings,
    Graphite,
}

impl Duty {
    pub(crate) const ALL: [Self; 5] =
        [Self::History, Self::Sums, Self::Output, Self::Endings, Self::Graphite];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::History => "history",
            Self::Sums => "sums",
            Self::Output => "output",
            Self::Endings => "endings",
            Self::Graphite => "graphite",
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
        let mut holds = db.prepare_cached("SELECT 1 FROM duties WHERE name = ? AND member = ?")?;
        if holds.exists(params![self.duty.name(), self.member])? {
            return Ok(());
        }
        Err(StoreError::Failed(format!("another aggregator has taken over the {} duty", self.duty.name())))
    }
}

/// Opens a write with the check of the calling task's term, if it has one.
pub(super) fn within_term<T>(
    job: impl FnOnce(&Connection) -> Result<T>,
) -> impl FnOnce(&Connection) -> Result<T> {
    let term = TERM.try_get().ok();
    move |db| {
        term.map_or(Ok(()), |term| term.check(db))?;
        job(db)
    }
}

impl Store {
    /// Fails if the calling task's term is over.
    pub(crate) async fn confirm_term(&self) -> Result<()> {
        if TERM.try_get().is_ok() { self.write(|_| Ok(())).await } else { Ok(()) }
    }

    /// The blocks of one kind, for a sweep. Any of them that the database does not list after this
    /// returns is a stray for good: its writer's term is over, and a later holder has yet to begin.
    pub(crate) async fn blocks_to_sweep(&self, kind: &'static str) -> Result<Vec<String>> {
        let names = self.blocks().list(kind).await?;
        self.confirm_term().await?;
        Ok(names)
    }
}
