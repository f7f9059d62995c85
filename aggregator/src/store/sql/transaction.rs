//! Snapshots for reads, and transactions for writes with a savepoint for each job.

use super::Connection;
use crate::model::{Result, StoreError};

impl Connection {
    /// Runs `job` on one snapshot of the committed data.
    pub(crate) fn in_snapshot<T>(&self, job: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        match self {
            Self::Sqlite(_) => self.command("BEGIN")?,
            Self::Postgres(session) => session.begin_read()?,
        }
        let result = job(self);
        self.roll_back();
        result
    }

    /// Runs `job` in a write transaction of its own.
    pub(crate) fn in_write<T>(&self, job: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        self.begin_write()?;
        let result = job(self).and_then(|value| self.commit().map(|()| value));
        self.roll_back();
        result
    }

    /// Like [`Self::in_write`], with no time limit. On PostgreSQL it shuts out other migrations, but no other writes.
    pub(crate) fn in_migration(&self, job: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let Self::Postgres(session) = self else { return self.in_write(job) };
        let result = session.as_migration(|| job(self).and_then(|()| self.commit()));
        self.roll_back();
        result
    }

    /// From now on a write begins only if `query`, which gives one text, still gives `answer`. Nobody
    /// else can change an embedded store.
    pub(crate) fn guard_writes(&self, query: &str, answer: String) {
        if let Self::Postgres(session) = self {
            session.guard_writes(query, answer);
        }
    }

    /// Waits until no other connection is writing.
    pub(crate) fn begin_write(&self) -> Result<()> {
        match self {
            Self::Sqlite(_) => self.command("BEGIN IMMEDIATE"),
            Self::Postgres(session) => session.begin_write(),
        }
    }

    /// Undoes the changes of `job` alone if it fails. Some failures end the whole transaction.
    pub(crate) fn in_savepoint<T>(&self, is_first: bool, job: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        if !self.is_in_transaction() {
            return Err(StoreError::Failed("the database could not begin a transaction".into()));
        }
        match self {
            // A savepoint copies each page before it is changed, and the first job needs none.
            Self::Sqlite(_) if is_first => return self.as_first_job(job),
            Self::Sqlite(_) => self.command("SAVEPOINT job")?,
            Self::Postgres(session) => session.begin_job(),
        }
        let result = job(self);
        match self {
            _ if !self.is_in_transaction() => {
                return result.and(Err(StoreError::Failed("the database gave a transaction up".into())));
            }
            Self::Sqlite(_) => {
                if result.is_err() {
                    self.command("ROLLBACK TO job")?;
                }
                self.command("RELEASE job")?;
            }
            Self::Postgres(session) => session.end_job(result.is_ok())?,
        }
        result
    }

    fn as_first_job<T>(&self, job: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let result = job(self);
        if result.is_err() && self.is_in_transaction() {
            self.command("ROLLBACK")?;
            self.begin_write()?;
        }
        result
    }

    pub(crate) fn commit(&self) -> Result<()> {
        match self {
            Self::Sqlite(_) => self.command("COMMIT"),
            Self::Postgres(session) => session.commit(),
        }
    }

    /// Ends the transaction, if one is open.
    pub(crate) fn roll_back(&self) {
        match self {
            Self::Sqlite(db) if db.is_autocommit() => {}
            Self::Sqlite(_) => drop(self.command("ROLLBACK")),
            Self::Postgres(session) => session.roll_back(),
        }
    }

    pub(crate) fn is_in_transaction(&self) -> bool {
        match self {
            Self::Sqlite(db) => !db.is_autocommit(),
            Self::Postgres(session) => session.is_in_transaction(),
        }
    }

    fn command(&self, sql: &str) -> Result<()> {
        self.execute(sql, []).map(drop)
    }
}
