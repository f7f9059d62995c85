//! Chooses consecutive blocks of output to be written again as one, and lists that one in their place.

use super::Store;
use super::output_blocks::list_segments;
use super::output_read::{ItemKind, segments};
use super::output_streams::ROW_BYTES;
use super::sql::Connection;
use crate::codec::{PAGE_BYTES, Segment};
use crate::model::Result;

/// Segments that one compaction replaces. It bounds the transaction.
const MAX_SEGMENTS: i64 = 50_000;
/// The output in one block. A search and a subscriber may have to go through all of it in one step.
const MAX_TEXT_BYTES: i64 = 512 << 20;
const IN_RANGE: &str = "last_sequence > ? AND last_sequence <= ?";

/// What a compacted block may be.
pub(crate) struct CompactionLimits {
    /// Blocks with newer output wait.
    pub(crate) newest_ms: i64,
    pub(crate) bytes: i64,
    /// From its oldest output to its newest.
    pub(crate) length_ms: i64,
}

/// Blocks that follow a sequence number.
#[derive(Clone, Default)]
pub(crate) struct BlockRun {
    after: i64,
    last_sequence: i64,
    pub(crate) names: Vec<String>,
    bytes: i64,
    segment_count: i64,
    text_bytes: i64,
    oldest_ms: i64,
    newest_ms: i64,
}

/// A segment's row in `output_filters`, without its key.
pub(crate) struct Filter {
    pub(crate) oldest_ms: i64,
    pub(crate) newest_ms: i64,
    pub(crate) grams: Vec<u8>,
}

impl BlockRun {
    /// The first block after a sequence number.
    fn first_after(db: &Connection, after: i64) -> Result<Option<Self>> {
        let sql = "SELECT last_sequence, name, bytes, newest_ms FROM output_blocks WHERE last_sequence > ? ORDER BY last_sequence LIMIT 1";
        let found: Option<(i64, String, i64, i64)> = db.query_optional(sql, [after], |row| row.try_into())?;
        let Some((last_sequence, name, bytes, newest_ms)) = found else { return Ok(None) };
        let sql = format!(
            "SELECT count(*), coalesce(sum(min(end_offset - start_offset, {MAX_TEXT_BYTES})), 0) FROM output_segments WHERE {IN_RANGE}"
        );
        let (segment_count, text_bytes) = db.query_row(&sql, [after, last_sequence], |row| row.try_into())?;
        let sql = format!("SELECT min(oldest_ms) FROM output_filters WHERE {IN_RANGE}");
        let oldest_ms =
            db.query_row(&sql, [after, last_sequence], |row| row.get::<Option<i64>>(0))?.unwrap_or(newest_ms);
        Ok(Some(Self {
            after,
            last_sequence,
            names: vec![name],
            bytes,
            segment_count,
            text_bytes,
            oldest_ms,
            newest_ms,
        }))
    }

    fn is_unchanged(&self, db: &Connection) -> Result<bool> {
        let range = [self.after, self.last_sequence];
        let sql = format!("SELECT name FROM output_blocks WHERE {IN_RANGE} ORDER BY last_sequence");
        let names: Vec<String> = db.query_all(&sql, range, |row| row.get(0))?;
        let sql = format!("SELECT count(*) FROM output_segments WHERE {IN_RANGE}");
        Ok(names == self.names && db.query_row(&sql, range, |row| row.get::<i64>(0))? == self.segment_count)
    }

    /// These and the next, unless that passes a limit.
    fn and(&self, next: &Self, limits: &CompactionLimits) -> Option<Self> {
        let both = Self {
            after: self.after,
            last_sequence: next.last_sequence,
            names: [&self.names[..], &next.names].concat(),
            bytes: self.bytes + next.bytes,
            segment_count: self.segment_count + next.segment_count,
            text_bytes: self.text_bytes + next.text_bytes,
            oldest_ms: self.oldest_ms.min(next.oldest_ms),
            newest_ms: self.newest_ms.max(next.newest_ms),
        };
        let fits = both.bytes <= limits.bytes
            && both.text_bytes <= MAX_TEXT_BYTES
            && both.segment_count <= MAX_SEGMENTS;
        (fits && both.newest_ms - both.oldest_ms <= limits.length_ms).then_some(both)
    }
}

impl Store {
    /// The oldest blocks that are not compact, with their segments. Compact ones before them are added while their
    /// segments are small and they are not much larger, so that no output is written more than a few times.
    pub(crate) async fn output_to_compact(
        &self,
        limits: CompactionLimits,
    ) -> Result<Option<(BlockRun, Vec<Segment>)>> {
        self.read(move |db| {
            let due = |after| Result::<_>::Ok(BlockRun::first_after(db, after)?.filter(|it| it.newest_ms <= limits.newest_ms));
            let compacted = db.query_row("SELECT compacted_sequence FROM output_compaction", [], |row| row.get(0))?;
            let Some(mut run) = due(compacted)? else { return Ok(None) };
            let has_room = |run: &BlockRun| 2 * run.bytes < limits.bytes && 5 * run.segment_count < 4 * MAX_SEGMENTS;
            while has_room(&run)
                && let Some(longer) = due(run.last_sequence)?.and_then(|next| run.and(&next, &limits))
            {
                run = longer;
            }
            let has_filters = format!("SELECT 1 FROM output_filters WHERE {IN_RANGE} LIMIT 1");
            while run.after > 0 {
                let sql = "SELECT last_sequence FROM output_blocks WHERE last_sequence <= ? ORDER BY last_sequence DESC LIMIT 1 OFFSET 1";
                let after = db.query_optional(sql, [run.after], |row| row.get(0))?.unwrap_or(0);
                let earlier = BlockRun::first_after(db, after)?.filter(|it| {
                    let is_scattered = it.text_bytes < it.segment_count * PAGE_BYTES as i64 / 2;
                    it.last_sequence <= run.after && is_scattered && it.bytes <= 2 * run.bytes
                });
                match earlier.and_then(|earlier| earlier.and(&run, &limits)) {
                    Some(longer) if db.exists(&has_filters, [after, run.after])? => run = longer,
                    _ => break,
                }
            }
            let sealed = segments(db, run.after, run.last_sequence)?.into_iter().filter_map(|item| match item.kind {
                ItemKind::Sealed(segment) => Some(segment),
                _ => None,
            });
            Ok(Some((run, sealed.collect())))
        })
        .await
    }

    /// Leaves blocks as they are for good, unless some have gone meanwhile, which would explain why they could not be read.
    pub(crate) async fn pass_over_output(&self, run: BlockRun) -> Result<()> {
        self.write(move |db| if run.is_unchanged(db)? { pass(db, &run) } else { Ok(()) }).await
    }

    /// Lists a block that has been written in the place of these. False if any of their output has gone meanwhile.
    pub(crate) async fn replace_output_blocks(
        &self,
        run: BlockRun,
        name: String,
        file_bytes: usize,
        written: Vec<(Segment, Filter)>,
    ) -> Result<bool> {
        self.write(move |db| {
            let range = [run.after, run.last_sequence];
            if !run.is_unchanged(db)? {
                return Ok(false);
            }
            for table in ["output_segments", "output_filters", "output_blocks"] {
                db.execute(&format!("DELETE FROM {table} WHERE {IN_RANGE}"), range)?;
            }
            let (segments, filters): (Vec<_>, Vec<_>) = written.into_iter().unzip();
            let of_rows: u64 = filters.iter().map(|filter| filter.grams.len() as u64 + ROW_BYTES).sum();
            let bytes = (file_bytes as u64 + of_rows) as i64;
            db.execute(
                "INSERT INTO output_blocks VALUES (?, ?, ?, ?)",
                (run.last_sequence, name, bytes, run.newest_ms),
            )?;
            list_segments(db, &segments)?;
            let rows = segments
                .iter()
                .zip(filters)
                .map(|(it, filter)| (it.last_sequence, filter.oldest_ms, filter.newest_ms, filter.grams));
            db.execute_set("INSERT INTO output_filters VALUES (?, ?, ?, ?)", rows)?;
            db.execute("UPDATE output_state SET sealed_bytes = sealed_bytes + ?", [bytes - run.bytes])?;
            pass(db, &run).map(|()| true)
        })
        .await
    }
}

fn pass(db: &Connection, run: &BlockRun) -> Result<()> {
    db.execute("UPDATE output_compaction SET compacted_sequence = ?", [run.last_sequence]).map(drop)
}
