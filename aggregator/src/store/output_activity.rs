//! What a range of commits did to each run's output, read once for all who follow it.

use std::collections::BTreeMap;

use super::Store;
use super::columns::{message, unsigned};
use super::output_blocks::state;
use super::sql::Connection;
use crate::codec::{Entry, SMALL_BYTES};
use crate::model::Result;

/// The chunks of a longer range are left for readers to fetch. With [`SMALL_BYTES`], it bounds a result.
const MAX_CHUNKS: i64 = 1000;

/// The sequence numbers between which a run's output changed.
pub(crate) struct Activity {
    pub(crate) run_key: u64,
    pub(crate) first: i64,
    pub(crate) last: i64,
    pub(crate) has_new_task: bool,
    /// In order, if small chunks are all that happened.
    pub(crate) chunks: Option<Vec<SmallChunk>>,
}

pub(crate) struct SmallChunk {
    pub(crate) stream: i64,
    pub(crate) file: String,
    pub(crate) entry: Entry,
}

impl Store {
    /// The runs with output after `after` and up to `until`, unless some of that has expired.
    pub(crate) async fn output_activity(&self, after: i64, until: i64) -> Result<Option<Vec<Activity>>> {
        self.read(move |db| {
            let small =
                if until - after <= MAX_CHUNKS { small_chunks(db, after, until)? } else { BTreeMap::new() };
            if small.values().map(Vec::len).sum::<usize>() as i64 == until - after {
                return Ok(small.into_iter().map(of_chunks_alone).collect());
            }
            if state(db)?.expired_sequence > after
                || db.exists("SELECT 1 FROM output_streams WHERE expired_sequence > ? LIMIT 1", [after])?
            {
                return Ok(None);
            }
            of_all_kinds(db, after, until, small).map(Some)
        })
        .await
    }
}

/// By run.
fn small_chunks(db: &Connection, after: i64, until: i64) -> Result<BTreeMap<u64, Vec<SmallChunk>>> {
    let sql = "SELECT run_key, s.id, file, entry FROM output_chunks c CROSS JOIN output_streams s ON s.id = c.stream
        WHERE sequence > ? AND sequence <= ? AND length(entry) <= ? ORDER BY sequence";
    let mut by_run = BTreeMap::<_, Vec<_>>::new();
    db.for_each(sql, [after, until, SMALL_BYTES as i64], |row| {
        let chunk = SmallChunk { stream: row.get(1)?, file: row.get(2)?, entry: message(row, 3)? };
        unsigned(row, 0).map(|run_key| by_run.entry(run_key).or_default().push(chunk))
    })?;
    Ok(by_run)
}

fn of_chunks_alone((run_key, chunks): (u64, Vec<SmallChunk>)) -> Option<Activity> {
    let (first, last) = (chunks.first()?.entry.sequence, chunks.last()?.entry.sequence);
    Some(Activity { run_key, first, last, has_new_task: false, chunks: Some(chunks) })
}

fn of_all_kinds(
    db: &Connection,
    after: i64,
    until: i64,
    mut small: BTreeMap<u64, Vec<SmallChunk>>,
) -> Result<Vec<Activity>> {
    let sql = "SELECT run_key, max(min(first), ?1 + 1), min(max(last), ?2), max(naming), count(*) FROM (
             SELECT stream, sequence AS first, sequence AS last, 0 AS naming FROM output_chunks
                 WHERE sequence > ?1 AND sequence <= ?2
             UNION ALL SELECT stream, first_sequence, last_sequence, 0 FROM output_segments
                 WHERE last_sequence > ?1 AND first_sequence <= ?2
             UNION ALL SELECT stream, sequence, sequence, 1 FROM output_namings
                 WHERE sequence > ?1 AND sequence <= ?2
             UNION ALL SELECT id, end_sequence, end_sequence, 0 FROM output_streams
                 WHERE end_sequence > ?1 AND end_sequence <= ?2
         ) changes CROSS JOIN output_streams s ON s.id = stream GROUP BY run_key ORDER BY run_key";
    db.query_all(sql, [after, until], |row| {
        let (run_key, changes) = (unsigned(row, 0)?, unsigned(row, 4)?);
        let chunks = small.remove(&run_key).filter(|chunks| chunks.len() as u64 == changes);
        Ok(Activity { run_key, first: row.get(1)?, last: row.get(2)?, has_new_task: row.get(3)?, chunks })
    })
}
