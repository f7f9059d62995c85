//! How far an aggregator's upkeep has come, which only its database can say.

use std::path::Path;

use anyhow::Result;
use rusqlite::{Connection, OpenFlags};

pub(crate) struct Upkeep {
    /// The end of the oldest batch that has yet to be sealed and deleted.
    pub(crate) oldest_unsealed_ms: Option<i64>,
    pub(crate) sealed_blocks: i64,
    /// Blocks of samples that have been rolled up into minutes.
    pub(crate) rolled_blocks: i64,
}

pub(crate) fn upkeep(data_dir: &Path) -> Result<Upkeep> {
    let db = Connection::open_with_flags(data_dir.join("sidelight.db"), OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let sql = "SELECT (SELECT end_ms FROM usage_batches ORDER BY start_ms LIMIT 1), count(*), coalesce(sum(rolled), 0)
               FROM history_blocks WHERE tier = 0";
    let (oldest_unsealed_ms, sealed_blocks, rolled_blocks) = db.query_row(sql, [], |row| row.try_into())?;
    Ok(Upkeep { oldest_unsealed_ms, sealed_blocks, rolled_blocks })
}
