//! Chooses the output that gives way for space, and drops it from the index.
//!
//! A block is replaced by one with only the segments that are spared. They keep their sequence numbers,
//! so cursors stay valid. A stream always loses all from its start up to some offset, as it does to retention.

use std::collections::HashSet;

use super::Store;
use super::columns::unsigned;
use super::output_blocks::list_segments;
use super::output_read::{ItemKind, segments};
use super::output_streams::ROW_BYTES;
use super::sql::Connection;
use crate::codec::Segment;
use crate::model::{Result, StoreError};

/// What a file takes on disk however little it holds.
const LEAST_BLOCK_BYTES: u64 = 4096;

impl Store {
    /// The oldest blocks that must give way to free `wanted_bytes`, each with the segments that it keeps.
    /// Those are of the runs that hold least, as far as these fit into `spared_bytes` together.
    pub(crate) async fn output_to_evict(
        &self,
        mut wanted_bytes: u64,
        spared_bytes: u64,
    ) -> Result<Vec<(String, Vec<Segment>)>> {
        self.read(move |db| {
            let spared = smallest_runs(db, spared_bytes)?;
            let sql = "SELECT last_sequence, name, bytes FROM output_blocks ORDER BY last_sequence";
            let blocks: Vec<(i64, String, i64)> = db.query_all(sql, [], |row| row.try_into())?;
            let (mut chosen, mut after) = (Vec::new(), 0);
            for (last_sequence, name, bytes) in blocks {
                if wanted_bytes == 0 {
                    break;
                }
                let mut kept = Vec::new();
                for item in segments(db, after, last_sequence)? {
                    if let ItemKind::Sealed(segment) = item.kind
                        && spared.contains(&item.run_key)
                    {
                        kept.push(segment);
                    }
                }
                after = last_sequence;
                // A block is worth writing again only if that frees a quarter of it.
                let freed = (bytes as u64).saturating_sub(cost(&kept));
                if freed * 4 >= bytes as u64 {
                    wanted_bytes = wanted_bytes.saturating_sub(freed);
                    chosen.push((name, kept));
                }
            }
            Ok(chosen)
        })
        .await
    }

    /// Drops a block from the index, but for the segments that have been written into another.
    /// It gives the number of streams that lost output.
    pub(crate) async fn evict_output_block(
        &self,
        name: String,
        successor: Option<(String, Vec<Segment>)>,
    ) -> Result<u64> {
        self.write(move |db| {
            let sql = "SELECT last_sequence, bytes, newest_ms FROM output_blocks WHERE name = ?";
            let block = db.query_optional(sql, [&name], |row| <(i64, i64, i64)>::try_from(row))?;
            let Some((last_sequence, bytes, newest_ms)) = block else {
                return Err(StoreError::Failed("a block of output went while it was giving way".into()));
            };
            let sql = "SELECT coalesce(max(last_sequence), 0) FROM output_blocks WHERE last_sequence < ?";
            let after: i64 = db.query_row(sql, [last_sequence], |row| row.get(0))?;
            let (new_name, kept) = successor.unwrap_or_default();
            let moved = kept.iter().map(|segment| [segment.last_sequence]);
            db.execute_each("DELETE FROM output_segments WHERE last_sequence = ?", moved)?;
            let streams = db.execute(
                "UPDATE output_streams SET expired_until = lost.until, expired_sequence = lost.sequence, expired_ms = ?3
                 FROM (SELECT stream, max(end_offset) AS until, max(last_sequence) AS sequence
                       FROM output_segments NOT INDEXED WHERE last_sequence > ?1 AND last_sequence <= ?2
                       GROUP BY stream) lost
                 WHERE id = lost.stream",
                [after, last_sequence, newest_ms],
            )?;
            // These streams also lose what older blocks still hold of them.
            db.execute(
                "DELETE FROM output_segments WHERE last_sequence <= ?2 AND stream IN (
                     SELECT g.stream FROM output_segments g WHERE g.last_sequence > ?1 AND g.last_sequence <= ?2)",
                [after, last_sequence],
            )?;
            db.execute("DELETE FROM output_blocks WHERE last_sequence = ?", [last_sequence])?;
            list_segments(db, &kept)?;
            let in_block = "FROM output_filters WHERE last_sequence > ?1 AND last_sequence <= ?2";
            let sql = format!(
                "DELETE {in_block} AND last_sequence NOT IN (
                     SELECT g.last_sequence FROM output_segments g WHERE g.last_sequence > ?1 AND g.last_sequence <= ?2)"
            );
            db.execute(&sql, [after, last_sequence])?;
            let sql = format!("SELECT coalesce(sum(length(grams)), 0) {in_block}");
            let kept_bytes = cost(&kept) as i64 + db.query_row(&sql, [after, last_sequence], |row| row.get::<i64>(0))?;
            if !kept.is_empty() {
                db.execute(
                    "INSERT INTO output_blocks VALUES (?, ?, ?, ?)",
                    (last_sequence, new_name, kept_bytes, newest_ms),
                )?;
            }
            db.execute("UPDATE output_state SET sealed_bytes = sealed_bytes - ?", [bytes - kept_bytes])?;
            Ok(streams as u64)
        })
        .await
    }
}

/// What a block of just these segments takes, with its rows.
fn cost(kept: &[Segment]) -> u64 {
    if kept.is_empty() {
        return 0;
    }
    kept.iter().map(|segment| u64::from(segment.length) + ROW_BYTES).sum::<u64>().max(LEAST_BLOCK_BYTES)
}

/// The keys of the runs that hold least, sealed or not, and no more than `bytes` together.
fn smallest_runs(db: &Connection, mut bytes: u64) -> Result<HashSet<u64>> {
    let sql = format!(
        "SELECT s.run_key, sum(part.bytes + {ROW_BYTES}) AS held
         FROM (SELECT g.stream AS stream, g.length AS bytes FROM output_segments g
               UNION ALL SELECT c.stream, length(c.entry) FROM output_chunks c) part
         CROSS JOIN output_streams s ON s.id = part.stream
         GROUP BY s.run_key ORDER BY held, max(s.id) DESC"
    );
    let mut runs = HashSet::new();
    db.stream(&sql, [], |row| {
        let Some(left) = bytes.checked_sub(unsigned(row, 1)?) else { return Ok(false) };
        bytes = left;
        runs.insert(unsigned(row, 0)?);
        Ok(true)
    })?;
    Ok(runs)
}
