//! Finds the output that a search must read, newest first, and what it cannot.

use std::collections::BTreeMap;
use std::sync::Arc;

use sidelight_proto::v1::GapReason;

use super::Store;
use super::columns::{message, unsigned};
use super::output_blocks::state;
use super::output_read::{SEGMENT_COLUMNS, loss_reason, segment_from_row};
use super::sql::{Connection, List, Row};
use crate::codec::output_filter::Need;
use crate::codec::{Entry, Segment};
use crate::model::{Result, Span};

/// What one step takes of the output that is not sealed.
const RECENT_ROWS: usize = 5000;
const RECENT_BYTES: usize = 1 << 20;
/// What [`Candidate::new`] reads.
const STREAM_COLUMNS: &str = "s.id, s.run_key, s.file, s.size, s.last_sequence";

pub(crate) struct Scope {
    pub(crate) files: Vec<String>,
    pub(crate) span: Span,
    pub(crate) need: Need,
}

/// One block, or some recent output.
#[derive(Default)]
pub(crate) struct Stretch {
    /// The newest first.
    pub(crate) candidates: Vec<Candidate>,
    /// The number and the time of the newest output before it, if the search must go on.
    pub(crate) earlier: Option<(i64, i64)>,
}

/// Consecutive output of one stream that may have a match.
pub(crate) struct Candidate {
    pub(crate) run_key: u64,
    pub(crate) file: String,
    pub(crate) stream_size: u64,
    pub(crate) stream_sequence: i64,
    /// It has no block if the output is in `recent`.
    pub(crate) segment: Segment,
    pub(crate) recent: Vec<Entry>,
    /// It holds the start of its first line.
    pub(crate) is_compact: bool,
}

/// How much of a run's file is archived.
pub(crate) struct ArchivedFile {
    pub(crate) run_key: u64,
    pub(crate) file: String,
    pub(crate) has_gap: bool,
    pub(crate) has_ended: bool,
    /// Why its start has gone, and the time up to which it has.
    pub(crate) lost: Option<(GapReason, i64)>,
}

impl Store {
    /// The stretch that holds a sequence number.
    pub(crate) async fn output_to_search(&self, scope: Arc<Scope>, newest: i64) -> Result<Stretch> {
        self.read(move |db| {
            let sql = "SELECT min(last_sequence) FROM output_blocks WHERE newest_ms >= ?";
            let by_time: Option<i64> = db.query_row(sql, [scope.span.end], |row| row.get(0))?;
            let (newest, sealed) = (newest.min(by_time.unwrap_or(newest)), state(db)?.sealed_sequence);
            let stretch =
                if newest > sealed { recent(db, &scope, newest, sealed) } else { block(db, &scope, newest) };
            let Stretch { mut candidates, earlier } = stretch?;
            candidates.retain(|it| scope.files.contains(&it.file) && it.segment.first_sequence <= newest);
            candidates.sort_unstable_by_key(|it| -it.segment.last_sequence);
            Ok(Stretch { candidates, earlier: earlier.filter(|(_, time_ms)| *time_ms >= scope.span.start) })
        })
        .await
    }

    pub(crate) async fn archived_files(&self, run_keys: Vec<u64>) -> Result<Vec<ArchivedFile>> {
        self.read(move |db| {
            let sql = "SELECT run_key, file, gap_until > expired_until, end_sequence IS NOT NULL, expired_sequence, expired_ms
                 FROM output_streams WHERE run_key IN (SELECT value FROM json_each(?))";
            let (keys, expired) = (run_keys.into_iter().map(|key| key as i64).collect::<Vec<_>>(), state(db)?.expired_sequence);
            db.query_all(sql, [List(keys)], |row| {
                let lost = row.get::<Option<i64>>(4)?.map(|sequence| loss_reason(sequence, expired)).zip(row.get(5)?);
                Ok(ArchivedFile { run_key: unsigned(row, 0)?, file: row.get(1)?, has_gap: row.get(2)?, has_ended: row.get(3)?, lost })
            })
        })
        .await
    }
}

impl Candidate {
    fn new(row: &Row, segment: Segment, is_compact: bool) -> Result<Self> {
        let (run_key, file, stream_size) = (unsigned(row, 1)?, row.get(2)?, unsigned(row, 3)?);
        Ok(Self {
            run_key,
            file,
            stream_size,
            stream_sequence: row.get(4)?,
            segment,
            recent: Vec::new(),
            is_compact,
        })
    }
}

fn recent(db: &Connection, scope: &Scope, newest: i64, sealed: i64) -> Result<Stretch> {
    let sql = format!(
        "SELECT {STREAM_COLUMNS}, entry FROM output_chunks c CROSS JOIN output_streams s ON s.id = c.stream
         WHERE sequence <= ? AND archived_ms < ? ORDER BY sequence DESC LIMIT {RECENT_ROWS}"
    );
    let (mut by_stream, mut earlier) = (BTreeMap::<i64, Candidate>::new(), (sealed, scope.span.end));
    let (mut rows, mut bytes) = (0, 0);
    db.stream(&sql, [newest, scope.span.end], |row| {
        let (stream, entry): (i64, Entry) = (row.get(0)?, message(row, 5)?);
        (rows, bytes) = (rows + 1, bytes + entry.bytes.len());
        let has_room = rows < RECENT_ROWS && bytes < RECENT_BYTES;
        earlier = (if has_room { sealed } else { entry.sequence - 1 }, entry.archived_ms);
        let mut candidate = match by_stream.remove(&stream) {
            Some(candidate) => candidate,
            None => {
                let segment = Segment {
                    stream,
                    last_sequence: entry.sequence,
                    end_offset: entry.end(),
                    ..Segment::default()
                };
                Candidate::new(row, segment, false)?
            }
        };
        let segment = &mut candidate.segment;
        (segment.first_sequence, segment.start_offset, segment.line_start) =
            (entry.sequence, entry.offset, entry.line_start);
        segment.length += entry.bytes.len() as u32;
        candidate.recent.push(entry);
        by_stream.insert(stream, candidate);
        Ok(has_room)
    })?;
    by_stream.values_mut().for_each(|candidate| candidate.recent.reverse());
    Ok(Stretch { candidates: by_stream.into_values().collect(), earlier: Some(earlier) })
}

fn block(db: &Connection, scope: &Scope, newest: i64) -> Result<Stretch> {
    let sql = "SELECT last_sequence, newest_ms FROM output_blocks WHERE last_sequence < ? ORDER BY last_sequence DESC LIMIT 1";
    let earlier: Option<(i64, i64)> = db.query_optional(sql, [newest], |row| row.try_into())?;
    let sql = "SELECT coalesce(min(last_sequence), 0) FROM output_blocks WHERE last_sequence >= ?";
    let last: i64 = db.query_row(sql, [newest], |row| row.get(0))?;
    let sql = "SELECT g.last_sequence, f.last_sequence IS NOT NULL, coalesce(f.grams, x'') FROM output_segments g
         LEFT JOIN output_filters f ON f.last_sequence = g.last_sequence
         WHERE g.last_sequence > ? AND g.last_sequence <= ? AND (f.last_sequence IS NULL OR f.newest_ms >= ? AND f.oldest_ms < ?)";
    let mut passed = BTreeMap::<i64, bool>::new();
    db.for_each(sql, [earlier.map_or(0, |it| it.0), last, scope.span.start, scope.span.end], |row| {
        if scope.need.may_be_met(row.blob(2)?) {
            passed.insert(row.get(0)?, row.get(1)?);
        }
        Ok(())
    })?;
    let sql = format!(
        "SELECT {STREAM_COLUMNS}, {SEGMENT_COLUMNS} FROM output_segments g CROSS JOIN output_streams s ON s.id = g.stream
         WHERE g.last_sequence IN (SELECT value FROM json_each(?))"
    );
    let candidates = db.query_all(&sql, [List(Vec::from_iter(passed.keys().copied()))], |row| {
        let segment = segment_from_row(row, 5)?;
        let is_compact = passed[&segment.last_sequence];
        Candidate::new(row, segment, is_compact)
    })?;
    Ok(Stretch { candidates, earlier })
}
