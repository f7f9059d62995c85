//! What is new in output, for an aggregator that did not commit it.

use super::Store;
use crate::model::Result;

/// New streams in one answer. The rest come with the next.
const MAX_STREAMS: i64 = 10_000;

pub(crate) struct NewStreams {
    pub(crate) last_sequence: i64,
    pub(crate) last_stream: i64,
    /// The runs that have new streams.
    pub(crate) run_keys: Vec<u64>,
}

impl Store {
    /// With no stream to go on from, none counts as new.
    pub(crate) async fn new_streams(&self, after_stream: Option<i64>) -> Result<NewStreams> {
        self.read(move |db| {
            let sql =
                "SELECT last_sequence, (SELECT coalesce(max(id), 0) FROM output_streams) FROM output_state";
            let mut found = db.query_row(sql, [], |row| {
                Ok(NewStreams { last_sequence: row.get(0)?, last_stream: row.get(1)?, run_keys: Vec::new() })
            })?;
            if let Some(after) = after_stream.filter(|after| *after < found.last_stream) {
                let sql = "SELECT id, run_key FROM output_streams WHERE id > ? ORDER BY id LIMIT ?";
                db.for_each(sql, [after, MAX_STREAMS], |row| {
                    found.run_keys.push(row.get::<i64>(1)? as u64);
                    row.get(0).map(|id| found.last_stream = id)
                })?;
                found.run_keys.dedup();
            }
            Ok(found)
        })
        .await
    }
}
