//! What the aggregators of a shared store tell one another of usage. `jobs/follow.rs` reads it.

use prost::Message;

use super::Store;
use super::sql::Connection;
use crate::codec::packing::{pack, unpack};
use crate::codec::usage_change::Changes;
use crate::model::Result;

/// One read takes no further row once it has this many, or this many packed bytes.
const PAGE_ROWS: usize = 1000;
const PAGE_BYTES: usize = 2 << 20;

#[derive(Default)]
pub(crate) struct ChangePage {
    /// In order, each with its number. Our own are empty.
    pub(crate) changes: Vec<(i64, Changes)>,
    pub(crate) has_more: bool,
}

impl Store {
    pub(crate) async fn newest_change(&self) -> Result<i64> {
        let newest =
            |db: &Connection| db.query_row("SELECT max(id) FROM usage_changes", [], |row| row.get(0));
        if let Some(number) = self.read(newest).await? {
            return Ok(number);
        }
        // PostgreSQL does not log the table, so a crash or a promotion empties it.
        let sql = "INSERT INTO usage_changes (origin, changes) VALUES (0, x'') RETURNING id";
        self.write(move |db| db.query_row(sql, [], |row| row.get(0))).await
    }

    /// Nothing if some of them have been dropped.
    pub(crate) async fn changes_after(&self, number: i64) -> Result<Option<ChangePage>> {
        let origin = self.origin();
        self.read(move |db| {
            // The change that was read last comes first, unless it has been dropped.
            let sql =
                "SELECT id, CASE WHEN id = ?1 OR origin = ?2 THEN x'' ELSE changes END FROM usage_changes
                WHERE id >= ?1 ORDER BY id LIMIT ?3";
            let (mut found, mut bytes) = (None::<ChangePage>, 0);
            db.stream(sql, [number, origin, 1 + PAGE_ROWS as i64], |row| {
                let (id, packed) = (row.get(0)?, row.blob(1)?);
                let changes = if packed.is_empty() { Ok(Changes::default()) } else { unpack(packed) };
                match (&mut found, changes) {
                    (None, _) if id == number => found = Some(ChangePage::default()),
                    (Some(page), Ok(changes)) => {
                        page.changes.push((id, changes));
                        bytes += packed.len();
                        page.has_more = page.changes.len() == PAGE_ROWS || bytes >= PAGE_BYTES;
                    }
                    _ => found = None,
                }
                Ok(found.as_ref().is_some_and(|page| !page.has_more))
            })?;
            Ok(found)
        })
        .await
    }

    pub(crate) async fn drop_changes_before(&self, number: i64) -> Result<()> {
        self.write(move |db| db.execute("DELETE FROM usage_changes WHERE id < ?", [number]).map(drop)).await
    }
}

pub(super) fn publish(db: &Connection, origin: i64, changes: &Changes) -> Result<()> {
    if db.as_sqlite().is_none() && changes.encoded_len() > 0 {
        db.execute("INSERT INTO usage_changes (origin, changes) VALUES (?, ?)", (origin, pack(changes)?))?;
    }
    Ok(())
}
