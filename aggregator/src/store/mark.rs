//! A file that says how far the database has come, which shows when the database has gone back.
//!
//! SQLite takes a log that is damaged or missing for one that ends early, and reports nothing. The
//! mark is never ahead of what was synced, and one that is missing or unreadable counts for nothing.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::model::Result;
use crate::store::sql::Connection;

const MARK: &str = "mark";

#[derive(PartialEq)]
pub(super) struct Mark {
    store_id: String,
    /// A sum of counters that only ever rise.
    progress: i64,
}

impl Mark {
    pub(super) fn read(database: &Path) -> Option<Self> {
        let text = fs::read_to_string(database.with_file_name(MARK)).ok()?;
        let (store_id, progress) = text.lines().next()?.split_once(' ')?;
        Some(Self { store_id: store_id.to_owned(), progress: progress.parse().ok()? })
    }

    fn of(db: &Connection) -> Result<Self> {
        let sql = "SELECT id, last_sequence + (SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'usage_batches')
                   FROM store, output_state";
        db.query_row(sql, [], |row| Ok(Self { store_id: row.get(0)?, progress: row.get(1)? }))
    }

    pub(super) fn is_ahead_of(&self, db: &Connection) -> Result<bool> {
        let now = Self::of(db)?;
        Ok(self.store_id == now.store_id && self.progress > now.progress)
    }

    /// Brings the mark up to date, if it can be written.
    pub(super) fn update(db: &Connection, database: &Path, store_id: &str) -> Result<()> {
        let mut mark = Self::of(db)?;
        if mark.store_id != store_id {
            // There was no room to store the new id, so the next start must take another.
            mark.progress = i64::MAX;
        }
        if Self::read(database).as_ref() != Some(&mark) {
            let _ = mark.write(database);
        }
        Ok(())
    }

    /// It is overwritten in place, which takes no room and leaves no moment without a mark.
    fn write(&self, database: &Path) -> std::io::Result<()> {
        let file =
            File::options().create(true).write(true).truncate(false).open(database.with_file_name(MARK))?;
        file.write_all_at(format!("{} {:019}\n", self.store_id, self.progress).as_bytes(), 0)
    }
}
