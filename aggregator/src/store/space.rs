//! The size of the database and of its disk, and the return of its free space.

use std::time::Duration;

use super::background::blocking;
use super::mark::Mark;
use super::open::CHECKPOINT_PAGES;
use super::{Database, Snapshot, Store};
use crate::model::{Result, StoreError};

/// One write gives back at most this many pages.
const PAGES_AT_ONCE: i64 = 2000;
/// Free pages are left for reuse while they are less than this share of the file.
const FREE_SHARE: f64 = 0.05;
/// Fewer free pages than this are not worth a write, even when room is short.
const FEW_PAGES: i64 = 256;
/// Commits wait while the log is emptied, so that waits only this long for readers.
const EMPTY_LOG_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) struct Space {
    /// All of SQLite's files, with free pages and the log.
    pub(crate) database_bytes: u64,
    pub(crate) log_bytes: u64,
    pub(crate) disk_bytes: u64,
    pub(crate) free_bytes: u64,
}

impl Store {
    /// Notes how far the database has come. A shared store has no mark.
    pub(crate) async fn leave_mark(&self) {
        let Database::Sqlite(path) = &self.0.database else { return };
        let (path, id) = (path.clone(), self.0.id.clone());
        let _ = self.read(move |db| Mark::update(db, &path, &id)).await;
    }

    /// A shared store has none.
    pub(crate) async fn space(&self) -> Result<Option<Space>> {
        let Database::Sqlite(path) = &self.0.database else { return Ok(None) };
        let path = path.clone();
        blocking(move || {
            let disk = rustix::fs::statvfs(&path).map_err(|error| {
                StoreError::Failed(format!("cannot measure the disk of {}: {error}", path.display()))
            })?;
            // A file system without a limit, such as ramfs, gives its size as 0.
            let [disk_bytes, free_bytes] = match disk.f_blocks {
                0 => [u64::MAX / 2; 2],
                blocks => [blocks, disk.f_bavail].map(|blocks| blocks * disk.f_frsize),
            };
            let [main, log_bytes, index] = ["db", "db-wal", "db-shm"]
                .map(|extension| path.with_extension(extension).metadata().map_or(0, |file| file.len()));
            Ok(Some(Space { database_bytes: main + log_bytes + index, log_bytes, disk_bytes, free_bytes }))
        })
        .await
    }

    pub(crate) async fn history_block_bytes(&self) -> Result<u64> {
        let sql = "SELECT coalesce(sum(bytes), 0) FROM history_blocks";
        self.read(|db| db.query_row(sql, [], |row| Ok(row.get::<i64>(0)? as u64))).await
    }

    /// Has SQLite start its log again before it reaches this size, and cut it back if it does.
    pub(crate) async fn limit_log(&self, bytes: u64) -> Result<()> {
        self.write(move |db| {
            let Some(db) = db.as_sqlite() else { return Ok(()) };
            let pages = CHECKPOINT_PAGES.min(bytes as i64 * 3 / 4 / pragma(db, "page_size")?);
            Ok(db.execute_batch(&format!(
                "PRAGMA wal_autocheckpoint = {pages}; PRAGMA journal_size_limit = {bytes};"
            ))?)
        })
        .await
    }

    /// Moves the log into the database and cuts it to nothing, unless a reader still needs it.
    pub(crate) async fn empty_log(&self) -> Result<()> {
        let Database::Sqlite(path) = &self.0.database else { return Ok(()) };
        let path = path.clone();
        // The writer's own connection is always within a transaction, where no checkpoint can run.
        let checkpoint = move || {
            let db = rusqlite::Connection::open(path)?;
            db.busy_timeout(EMPTY_LOG_TIMEOUT)?;
            db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))
        };
        // A reader's permit keeps the store from closing meanwhile.
        self.read(move |_| Ok(checkpoint()?)).await
    }

    /// Shortens the database file by nearly all of its free pages.
    pub(crate) async fn drop_free_pages(&self) -> Result<()> {
        let free_pages = self.read(|db| db.as_sqlite().map_or(Ok(0), |db| pragma(db, "freelist_count")));
        // A small step needs little room in the log.
        let steps = free_pages.await? / FEW_PAGES;
        for _ in 0..steps {
            self.write(|db| db.as_sqlite().map_or(Ok(()), |db| vacuum(db, FEW_PAGES))).await?;
        }
        if steps > 0 { self.empty_log().await } else { Ok(()) }
    }

    /// Shortens the database file by some of its free pages. True if more remain.
    pub(crate) async fn reclaim_space(&self, needed_soon_bytes: i64) -> Result<bool> {
        self.write(move |db| {
            let Some(db) = db.as_sqlite() else { return Ok(false) };
            let free = pragma(db, "freelist_count")?;
            let spare = free - needed_soon_bytes / pragma(db, "page_size")?;
            if spare as f64 <= FREE_SHARE * pragma(db, "page_count")? as f64 {
                return Ok(false);
            }
            vacuum(db, PAGES_AT_ONCE)?;
            Ok(pragma(db, "freelist_count")? < free)
        })
        .await
    }
}

impl Snapshot<'_> {
    /// The size of the database without its free pages. PostgreSQL keeps the space of deleted rows for
    /// reuse, so no cut would lower its size, and it counts as nothing.
    pub(crate) fn database_bytes(self) -> Result<i64> {
        let Some(db) = self.0.as_sqlite() else { return Ok(0) };
        Ok((pragma(db, "page_count")? - pragma(db, "freelist_count")?) * pragma(db, "page_size")?)
    }
}

fn vacuum(db: &rusqlite::Connection, pages: i64) -> Result<()> {
    // It frees one page for each row that is fetched.
    let mut vacuum = db.prepare(&format!("PRAGMA incremental_vacuum({pages})"))?;
    let mut rows = vacuum.query([])?;
    while rows.next()?.is_some() {}
    Ok(())
}

fn pragma(db: &rusqlite::Connection, name: &str) -> Result<i64> {
    Ok(db.pragma_query_value(None, name, |row| row.get(0))?)
}
