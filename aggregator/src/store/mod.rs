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
pub(crate) mod duties;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz_checks;
pub(crate) mod history;
pub(crate) mod history_blocks;
mod history_expiry;
pub(crate) mod history_series;
pub(crate) mod members;
mod open;
pub(crate) mod output;
pub(crate) mod output_activity;
mod output_blocks;
mod output_eviction;
mod output_log;
mod output_news;
pub(crate) mod output_read;
mod output_runs;
pub(crate) mod output_streams;
pub(crate) mod relays;
mod run_merge;
pub(crate) mod run_search;
pub(crate) mod run_sums;
mod run_tasks;
pub(crate) mod runs;
pub(crate) mod shared;
pub(crate) mod snapshot;
mod space;
mod sql;
mod tallies;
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

use self::blocks::folder::Folder;
use self::blocks::{Backend, Blocks};
#[cfg(test)]
pub(crate) use self::open::FORMAT;
use self::sql::Connection;
use self::sql::postgres::Server;
use self::writer::Writer;
use crate::model::error::StoreError;

/// Reads that run at once. Further ones wait their turn.
const READERS: u32 = 8;

pub(crate) type Result<T, E = StoreError> = std::result::Result<T, E>;

#[derive(Clone)]
pub(crate) struct Store(Arc<Inner>);

struct Inner {
    id: String,
    origin: i64,
    database: Database,
    writer: Writer,
    idle_readers: Mutex<Vec<Connection>>,
    reader_turns: Arc<Semaphore>,
    blocks: Blocks,
    lock: Mutex<Option<File>>,
    has_gone_back: AtomicBool,
}

pub(super) enum Database {
    Sqlite(PathBuf),
    Postgres(Arc<Server>),
}

impl Store {
    pub(crate) async fn open(dir: PathBuf) -> Result<Self> {
        blocking(move || {
            let open::Opened { lock, database, connection, id, has_gone_back } = open::open(&dir)?;
            let blocks = Blocks(Backend::Folder(Folder::new(dir.join("blocks"))?));
            let store = Self::new(id, Database::Sqlite(database), connection, blocks, Some(lock))?;
            if has_gone_back {
                tracing::error!("the database has lost its newest commits; see `sidelight doctor`");
                store.0.has_gone_back.store(true, Ordering::Relaxed);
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
            reader_turns: Arc::new(Semaphore::new(READERS as usize)),
            blocks,
            lock: Mutex::new(lock),
            has_gone_back: AtomicBool::new(false),
        })))
    }

    /// A random id, made with the database and again each time that it is restored from a backup.
    pub(crate) fn id(&self) -> &str {
        &self.0.id
    }

    /// Whether the database was found to have lost commits when it was opened.
    pub(crate) fn has_gone_back(&self) -> bool {
        self.0.has_gone_back.load(Ordering::Relaxed)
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
        let _all_turns = self.0.reader_turns.acquire_many(READERS).await;
        self.0.reader_turns.close();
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
        self.0.writer.run(duties::within_term(job)).await
    }

    /// Runs `job` on one snapshot of the committed data.
    async fn read<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        blocking(self.reading(job).await?).await
    }

    /// Waits for a turn, and gives the blocking work that [`Self::read`] does in it.
    async fn reading<T, F>(&self, job: F) -> Result<impl FnOnce() -> Result<T> + use<T, F>>
    where
        F: FnOnce(&Connection) -> Result<T>,
    {
        self.0.writer.settle().await?;
        let turn = self.0.reader_turns.clone().acquire_owned().await.map_err(|_| StoreError::Closed)?;
        let inner = self.0.clone();
        Ok(move || {
            let idle = inner.idle_readers.lock().pop();
            let connection = idle.map_or_else(|| inner.database.reader(), Ok)?;
            let result = connection.in_snapshot(job);
            inner.idle_readers.lock().push(connection);
            drop(turn);
            result
        })
    }
}

impl Database {
    fn reader(&self) -> Result<Connection> {
        match self {
            Self::Sqlite(path) => open::reader(path).map(Connection::Sqlite),
            Self::Postgres(server) => shared::connect(server),
        }
    }
}

/// Runs file or database work away from the async threads.
pub(crate) async fn blocking<T: Send + 'static>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(job)
        .await
        .map_err(|error| StoreError::Failed(format!("the store failed: {error}")))?
}
