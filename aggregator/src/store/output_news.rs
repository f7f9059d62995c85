//! What is new in output, for an aggregator that did not commit it.

use super::{Result, Store};

/// New streams in one answer. The rest come with the next.
const MAX_STREAMS: i64 = 10_000;

pub(crate) struct OutputNews {
    pub(crate) last_sequence: i64,
    pub(crate) last_stream: i64,
    /// The runs that have new streams.
    pub(crate) run_keys: Vec<u64>,
}

impl Store {
    /// With no stream to go on from, none counts as new.
    pub(crate) async fn output_news(&self, after_stream: Option<i64>) -> Result<OutputNews> {
        self.read(move |db| {
            let mut news = db
                .prepare_cached(
                    "SELECT last_sequence, (SELECT coalesce(max(id), 0) FROM output_streams) FROM output_state",
                )?
                .query_row([], |row| {
                    Ok(OutputNews { last_sequence: row.get(0)?, last_stream: row.get(1)?, run_keys: Vec::new() })
                })?;
            if let Some(after) = after_stream.filter(|after| *after < news.last_stream) {
                let mut new = db.prepare_cached("SELECT id, run_key FROM output_streams WHERE id > ? ORDER BY id LIMIT ?")?;
                let mut rows = new.query([after, MAX_STREAMS])?;
                while let Some(row) = rows.next()? {
                    news.last_stream = row.get(0)?;
                    news.run_keys.push(row.get::<i64>(1)? as u64);
                }
                news.run_keys.dedup();
            }
            Ok(news)
        })
        .await
    }
}
