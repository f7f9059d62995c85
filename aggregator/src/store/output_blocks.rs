//! Lists blocks of output as they are sealed, and drops them as they expire.

use super::Store;
use super::columns::{message, unsigned};
use super::output_streams::ROW_BYTES;
use super::sql::Connection;
use crate::codec::{Entry, Segment};
use crate::model::{Result, StoreError};

/// Chunks in one block. It bounds the transaction that seals it, and the one that expires it.
const MAX_BLOCK_CHUNKS: usize = 20_000;

pub(crate) struct OutputState {
    pub(crate) last_sequence: i64,
    pub(super) sealed_sequence: i64,
    pub(super) expired_sequence: i64,
    pub(super) forgotten_sequence: i64,
    pub(crate) recent_bytes: u64,
    pub(crate) sealed_bytes: u64,
    /// When the oldest chunk that is not sealed was archived.
    pub(crate) oldest_recent_ms: Option<i64>,
    /// When the newest chunk of the oldest block was archived.
    pub(crate) oldest_block_ms: Option<i64>,
}

impl OutputState {
    /// What output takes on disk, in the database and in blocks.
    pub(crate) fn bytes(&self) -> u64 {
        self.recent_bytes + self.sealed_bytes
    }
}

/// The oldest recent chunks, on their way into a block.
#[derive(Default)]
pub(crate) struct Unsealed {
    /// Each with its stream. Those of deleted streams are left out.
    pub(crate) entries: Vec<(i64, Entry)>,
    pub(crate) range: SealedRange,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct SealedRange {
    first_sequence: Option<i64>,
    last_sequence: i64,
    newest_ms: i64,
    recent_bytes: u64,
}

impl Store {
    pub(crate) async fn output_state(&self) -> Result<OutputState> {
        self.read(state).await
    }

    /// About `bytes` of the oldest recent chunks, if there are any.
    pub(crate) async fn unsealed_output(&self, bytes: u64) -> Result<Option<Unsealed>> {
        self.read(move |db| {
            let sql = "SELECT s.id, entry, length(entry)
                FROM output_chunks c LEFT JOIN output_streams s ON s.id = c.stream ORDER BY sequence LIMIT ?";
            let Unsealed { mut entries, mut range } = Unsealed::default();
            db.stream(sql, [MAX_BLOCK_CHUNKS as i64], |row| {
                let entry: Entry = message(row, 1)?;
                range.first_sequence.get_or_insert(entry.sequence);
                range.last_sequence = entry.sequence;
                range.newest_ms = range.newest_ms.max(entry.archived_ms);
                range.recent_bytes += unsigned(row, 2)? + ROW_BYTES;
                entries.extend(row.get::<Option<i64>>(0)?.map(|stream| (stream, entry)));
                Ok(range.recent_bytes < bytes)
            })?;
            Ok((range.recent_bytes > 0).then_some(Unsealed { entries, range }))
        })
        .await
    }

    /// Puts a block that has been written in the place of the chunks that it holds.
    pub(crate) async fn seal_output(
        &self,
        range: SealedRange,
        name: String,
        bytes: u64,
        segments: Vec<Segment>,
    ) -> Result<()> {
        self.write(move |db| {
            if !db.exists("SELECT 1 FROM output_chunks WHERE sequence = ?", [range.first_sequence])? {
                return Err(StoreError::Failed("some output was sealed while it was being sealed again".into()));
            }
            let bytes = (bytes + ROW_BYTES * segments.len() as u64) as i64;
            let sql = "INSERT INTO output_blocks VALUES (?, ?, ?, ?)";
            db.execute(sql, (range.last_sequence, name, bytes, range.newest_ms))?;
            list_segments(db, &segments)?;
            db.execute("DELETE FROM output_chunks WHERE sequence <= ?", [range.last_sequence])?;
            let sql = "UPDATE output_state SET sealed_sequence = ?, recent_bytes = recent_bytes - ?, sealed_bytes = sealed_bytes + ?";
            db.execute(sql, [range.last_sequence, range.recent_bytes as i64, bytes])?;
            Ok(())
        })
        .await
    }

    /// Drops the oldest block from the index, and gives its name for it to be deleted.
    pub(crate) async fn expire_output_block(&self) -> Result<Option<String>> {
        self.write(|db| {
            let sql = "SELECT last_sequence, name, bytes, newest_ms FROM output_blocks ORDER BY last_sequence LIMIT 1";
            let oldest: Option<(i64, String, i64, i64)> = db.query_optional(sql, [], |row| row.try_into())?;
            let Some((last_sequence, name, bytes, newest_ms)) = oldest else { return Ok(None) };
            let sql = "UPDATE output_streams SET expired_until = lost.until, expired_sequence = lost.sequence, expired_ms = ?2
                 FROM (SELECT stream, max(end_offset) AS until, max(last_sequence) AS sequence
                       FROM output_segments NOT INDEXED WHERE last_sequence <= ?1 GROUP BY stream) lost
                 WHERE id = lost.stream";
            db.execute(sql, [last_sequence, newest_ms])?;
            for table in ["output_segments", "output_filters", "output_blocks"] {
                db.execute(&format!("DELETE FROM {table} WHERE last_sequence <= ?"), [last_sequence])?;
            }
            let sql = "UPDATE output_state SET expired_sequence = ?, sealed_bytes = sealed_bytes - ?";
            db.execute(sql, [last_sequence, bytes])?;
            Ok(Some(name))
        })
        .await
    }

    pub(crate) async fn output_block_names(&self) -> Result<Vec<String>> {
        self.read(|db| db.query_all("SELECT name FROM output_blocks", [], |row| row.get(0))).await
    }

    /// Each block's name, size and newest time, the oldest first.
    pub(crate) async fn output_blocks_by_age(&self) -> Result<Vec<(String, i64, i64)>> {
        let sql = "SELECT name, bytes, newest_ms FROM output_blocks ORDER BY last_sequence";
        self.read(|db| db.query_all(sql, [], |row| row.try_into())).await
    }
}

pub(super) fn list_segments(db: &Connection, segments: &[Segment]) -> Result<()> {
    let rows = segments.iter().map(|segment| {
        [
            segment.last_sequence,
            segment.first_sequence,
            segment.stream,
            segment.start_offset as i64,
            segment.end_offset as i64,
            segment.line_start as i64,
            segment.position.into(),
            segment.length.into(),
            segment.checksum.into(),
        ]
    });
    db.execute_set("INSERT INTO output_segments VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows).map(drop)
}

pub(super) fn state(db: &Connection) -> Result<OutputState> {
    let sql = "SELECT last_sequence, sealed_sequence, expired_sequence, forgotten_sequence, recent_bytes, sealed_bytes,
             (SELECT archived_ms FROM output_chunks ORDER BY sequence LIMIT 1),
             (SELECT newest_ms FROM output_blocks b ORDER BY b.last_sequence LIMIT 1)
         FROM output_state";
    db.query_row(sql, [], |row| {
        Ok(OutputState {
            last_sequence: row.get(0)?,
            sealed_sequence: row.get(1)?,
            expired_sequence: row.get(2)?,
            forgotten_sequence: row.get(3)?,
            recent_bytes: unsigned(row, 4)?,
            sealed_bytes: unsigned(row, 5)?,
            oldest_recent_ms: row.get(6)?,
            oldest_block_ms: row.get(7)?,
        })
    })
}
