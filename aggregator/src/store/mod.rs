//! A database and blocks: SQLite and files in the data directory, or PostgreSQL and S3.
//!
//! All SQL lives in this module's files, behind methods of [`Store`] that take and return plain
//! values. A write has been synced to disk by the time that it returns.

pub(crate) mod agent_state;
pub(crate) mod agents;
pub(crate) mod amendments;
pub(crate) mod background;
pub(crate) mod backup;
pub(crate) mod blocks;
mod changes;
mod columns;
pub(crate) mod costs;
pub(crate) mod duties;
pub(crate) mod events;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz_checks;
pub(crate) mod history;
pub(crate) mod history_blocks;
mod history_expiry;
pub(crate) mod history_series;
mod lifetimes;
mod mark;
pub(crate) mod members;
mod migrations;
mod new_streams;
mod open;
pub(crate) mod output;
pub(crate) mod output_activity;
mod output_blocks;
pub(crate) mod output_compaction;
mod output_eviction;
mod output_log;
pub(crate) mod output_read;
mod output_runs;
pub(crate) mod output_search;
pub(crate) mod output_streams;
pub(crate) mod relays;
mod run_merge;
mod run_outcomes;
pub(crate) mod run_search;
pub(crate) mod run_sums;
mod run_tasks;
pub(crate) mod runs;
pub(crate) mod shared;
mod space;
mod sql;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod url;
pub(crate) mod usage_commit;
mod writer;

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub(crate) use self::agent_state::StoredAgent;
pub(crate) use self::agents::FencingToken;
pub(crate) use self::amendments::Attempt;
use self::background::{Erased, restore};
pub(crate) use self::background::{blocking, offload};
use self::blocks::Blocks;
pub(crate) use self::duties::Duty;
use self::migrations::{MIGRATIONS, Migration};
pub(crate) use self::output_activity::Activity;
pub(crate) use self::output_read::LateTask;
pub(crate) use self::output_streams::Stream;
pub(crate) use self::run_search::search::RunSearch;
use self::sql::Connection;
use self::sql::postgres::Server;
pub(crate) use self::usage_commit::UsageCommit;
use self::writer::{Job, Writer, erase};
use crate::model::{Result, StoreError};

/// Reads that run at once. Further ones queue.
const READERS: u32 = 8;

#[derive(Clone)]
pub(crate) struct Store(Arc<Inner>);

struct Inner {
    id: String,
    origin: i64,
    database: Database,
    writer: Writer,
    idle_readers: Mutex<Vec<Connection>>,
    reader_permits: Arc<Semaphore>,
    blocks: Blocks,
    lock: Mutex<Option<File>>,
    is_rolled_back: AtomicBool,
}

pub(super) enum Database {
    Sqlite(PathBuf),
    Postgres(Arc<Server>),
}

impl Store {
    pub(crate) async fn open(dir: PathBuf) -> Result<Self> {
        Self::open_with(dir, MIGRATIONS).await
    }

    async fn open_with(dir: PathBuf, migrations: &'static [Migration]) -> Result<Self> {
        blocking(move || {
            let open::Opened { lock, database, connection, blocks, id, is_rolled_back } =
                open::open(&dir, migrations)?;
            let store = Self::new(id, Database::Sqlite(database), connection, blocks, Some(lock))?;
            if is_rolled_back {
                tracing::error!("the database has lost its newest commits; see `sidelight doctor`");
                store.0.is_rolled_back.store(true, Ordering::Relaxed);
            }
            Ok(store)
        })
        .await
    }

    pub(super) fn new(
        id: String,
        database: Database,
        writer: Connection,
        blocks: Blocks,
        lock: Option<File>,
    ) -> Result<Self> {
        Ok(Self(Arc::new(Inner {
            id,
            origin: fastrand::i64(1..),
            database,
            writer: Writer::start(writer)?,
            idle_readers: Mutex::default(),
            reader_permits: Arc::new(Semaphore::new(READERS as usize)),
            blocks,
            lock: Mutex::new(lock),
            is_rolled_back: AtomicBool::new(false),
        })))
    }

    /// A random id, made with the database and again each time that it is restored from a backup.
    pub(crate) fn id(&self) -> &str {
        &self.0.id
    }

    /// Whether the database was found to have lost commits when it was opened.
    pub(crate) fn is_rolled_back(&self) -> bool {
        self.0.is_rolled_back.load(Ordering::Relaxed)
    }

    /// Whether other aggregators may be using this store too.
    pub(crate) fn is_shared(&self) -> bool {
        matches!(self.0.database, Database::Postgres(_))
    }

    /// A random number that tells this aggregator's writes from those of others.
    fn origin(&self) -> i64 {
        self.0.origin
    }

    pub(crate) fn blocks(&self) -> &Blocks {
        &self.0.blocks
    }

    /// Why the newest commit failed, if it did. A shared store tries one every few seconds.
    pub(crate) fn write_failure(&self) -> Option<StoreError> {
        self.0.writer.failure()
    }

    /// Finishes the work under way and lets go of the directory.
    pub(crate) async fn close(&self) {
        let _all_permits = self.0.reader_permits.acquire_many(READERS).await;
        self.0.reader_permits.close();
        self.0.idle_readers.lock().clear();
        self.0.writer.stop().await;
        if let (Some(_lock), Database::Sqlite(path)) = (self.0.lock.lock().take(), &self.0.database) {
            open::leave_reserve(path);
        }
    }

    /// Runs `job` in a transaction that it shares with other waiting writes. If it fails, only its
    /// own changes are undone.
    async fn write<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.0.writer.run(duties::within_term(erase(job))).await.map(restore)
    }

    /// Like [`Self::write`], but ahead of the writes that are waiting, and outside any duty.
    async fn write_first<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.0.writer.run_first(erase(job)).await.map(restore)
    }

    /// Runs `job` on one snapshot of the committed data.
    async fn read<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.read_erased(erase(job)).await.map(restore)
    }

    async fn read_erased(&self, job: Job) -> Result<Erased> {
        blocking(self.read_with_permit(job).await?).await
    }

    /// Waits for a reader's permit, and gives the blocking work that runs `job` under it.
    async fn read_with_permit(&self, job: Job) -> Result<impl FnOnce() -> Result<Erased> + use<>> {
        self.0.writer.await_unanswered_commit().await?;
        let permit = self.0.reader_permits.clone().acquire_owned().await.map_err(|_| StoreError::Closed)?;
        let inner = self.0.clone();
        Ok(move || {
            let idle = inner.idle_readers.lock().pop();
            let connection = idle.map_or_else(|| inner.database.reader(), Ok)?;
            let result = connection.in_snapshot(job);
            inner.idle_readers.lock().push(connection);
            drop(permit);
            result
        })
    }
}

impl Database {
    fn reader(&self) -> Result<Connection> {
        match self {
            Self::Sqlite(path) => open::reader(path).map(Connection::Sqlite),
            Self::Postgres(server) => Connection::postgres(server),
        }
    }
}

/// One state of the database, for work that reads many things which must agree.
#[derive(Clone, Copy)]
pub(crate) struct Snapshot<'a>(&'a Connection);
