//! The size of the database, and the return of its free space.

use super::history::Snapshot;
use super::{Result, Store};

/// One write gives back at most this many pages.
const PAGES_AT_ONCE: i64 = 2000;
/// Free pages are left for reuse while they are less than this share of the file.
const FREE_SHARE: f64 = 0.05;

impl Store {
    /// Shortens the database file by some of its free pages. True if more remain.
    pub(crate) async fn give_space_back(&self, needed_soon_bytes: i64) -> Result<bool> {
        self.write(move |db| {
            let Some(db) = db.as_sqlite() else { return Ok(false) };
            let free = pragma(db, "freelist_count")?;
            let spare = free - needed_soon_bytes / pragma(db, "page_size")?;
            if spare as f64 <= FREE_SHARE * pragma(db, "page_count")? as f64 {
                return Ok(false);
            }
            // It frees one page for each row that is fetched.
            let mut vacuum = db.prepare(&format!("PRAGMA incremental_vacuum({PAGES_AT_ONCE})"))?;
            let mut rows = vacuum.query([])?;
            while rows.next()?.is_some() {}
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

fn pragma(db: &rusqlite::Connection, name: &str) -> Result<i64> {
    Ok(db.pragma_query_value(None, name, |row| row.get(0))?)
}
