//! Finds stored output: by stream and offset for readers, and by sequence number for subscribers.

use sidelight_proto::ingest::v1::{RunRecord, TaskRecord};
use sidelight_proto::v1::GapReason;

use super::Store;
use super::columns::{message, unsigned};
use super::output_blocks::{OutputState, state};
use super::output_streams::{Stream, find, load};
use super::sql::{Connection, Row};
use crate::codec::{Entry, PAGE_BYTES, Progress, Segment};
use crate::model::{Result, Selection};

/// Rows that one page is made from.
const PAGE_ROWS: usize = 1000;

/// What [`segment_from_row`] reads. The segments' table is `g`.
pub(super) const SEGMENT_COLUMNS: &str = "
    g.stream, g.first_sequence, g.last_sequence, g.start_offset, g.end_offset, g.line_start, g.position, g.length,
    g.checksum,
    (SELECT name FROM output_blocks b WHERE b.last_sequence >= g.last_sequence ORDER BY b.last_sequence LIMIT 1)";

/// Where a stream's bytes from some offset on are.
pub(crate) enum Extent {
    Expired {
        until: u64,
        reason: GapReason,
    },
    Sealed(Segment),
    /// Empty at the stream's present end.
    Recent(Vec<Entry>),
}

/// All that happened after one sequence number and up to `until`, with no payloads.
pub(crate) struct Index {
    pub(crate) items: Vec<Item>,
    pub(crate) until: i64,
    /// The sequence number at which the last loss of anything that was asked for is told, if that is later.
    pub(crate) last_loss: Option<i64>,
    /// The newest chunks of deleted runs in this range, each with its framework and role if those are kept.
    pub(crate) forgotten: Vec<(i64, Option<RunRecord>)>,
}

pub(crate) struct Item {
    pub(crate) stream: i64,
    pub(crate) run_key: u64,
    pub(crate) file: String,
    /// Of a segment, its first.
    pub(crate) sequence: i64,
    pub(crate) kind: ItemKind,
}

pub(crate) enum ItemKind {
    /// The stream has lost all from its start, which had `first_sequence`, up to an offset.
    Expired {
        first_sequence: i64,
        until: u64,
        reason: GapReason,
    },
    Sealed(Segment),
    Recent {
        bytes: usize,
    },
    End,
    LateTask(LateTask),
}

/// How far a stream had come when one more task of its run became known.
#[derive(Clone, Copy)]
pub(crate) struct LateTask {
    pub(crate) size: u64,
    pub(crate) ended: bool,
}

/// Where the output that was archived at some time is.
pub(crate) enum TimePosition {
    After(i64),
    /// In the block that holds these segments and follows this sequence number.
    InBlock(i64, Vec<Segment>),
}

/// An agent as it was last committed.
#[derive(Clone)]
pub(crate) struct ReportingAgent {
    pub(crate) row: i64,
    pub(crate) hostname: String,
    pub(crate) described_until_ms: i64,
}

impl Store {
    pub(crate) async fn output_stream(&self, run_key: u64, file: String) -> Result<Option<Stream>> {
        self.read(move |db| find(db, run_key, &file)).await
    }

    /// A stream and the next stretch of it, unless it has been deleted.
    pub(crate) async fn output_extent(&self, id: i64, offset: u64) -> Result<Option<(Stream, Extent)>> {
        self.read(move |db| load(db, id)?.map(|found| Ok((found, extent(db, &found, offset)?))).transpose())
            .await
    }

    /// The segments that hold this one's output by now, or why it has gone.
    pub(crate) async fn output_successors(&self, old: Segment) -> Result<Result<Vec<Segment>, GapReason>> {
        self.read(move |db| {
            let (mut found, mut offset) = (Vec::new(), old.start_offset);
            while offset < old.end_offset {
                let Some(next) =
                    segment_at(db, old.stream, offset)?.filter(|next| next.start_offset <= offset)
                else {
                    return Ok(Err(loss_reason(old.last_sequence, state(db)?.expired_sequence)));
                };
                offset = next.end_offset;
                found.push(next);
            }
            Ok(Ok(found))
        })
        .await
    }

    /// The index from just after `after`. It may stop short of `until`, but it always gets further.
    pub(crate) async fn output_index(&self, after: i64, until: i64) -> Result<Index> {
        self.read(move |db| index(db, after, until)).await
    }

    /// These recent chunks in the same order, unless one has been sealed meanwhile.
    pub(crate) async fn recent_output(&self, sequences: Vec<i64>) -> Result<Option<Vec<Entry>>> {
        if sequences.is_empty() {
            return Ok(Some(Vec::new()));
        }
        self.read(move |db| {
            let sql = "SELECT entry FROM output_chunks WHERE sequence = ?";
            let load = |sequence| db.query_optional(sql, [sequence], |row| message(row, 0));
            sequences.into_iter().map(load).collect()
        })
        .await
    }

    pub(crate) async fn output_position(&self, time_ms: i64) -> Result<TimePosition> {
        self.read(move |db| moment(db, time_ms)).await
    }

    /// The sequence number at which the first selected task of a stream's run became known. It is 0
    /// if that was before the stream began.
    pub(crate) async fn first_late_task(&self, stream: i64, selection: Selection) -> Result<i64> {
        self.read(move |db| {
            let sql = "SELECT t.record, coalesce(n.sequence, 0) FROM output_streams s
                CROSS JOIN runs r ON r.key = s.run_key CROSS JOIN tasks t ON t.run = r.id
                LEFT JOIN output_namings n ON n.stream = s.id AND n.task = t.id WHERE s.id = ? ORDER BY t.id";
            let mut first = None;
            db.stream(sql, [stream], |row| {
                first = selection.matches_task(&message(row, 0)?).then_some(row.get(1)?);
                Ok(first.is_none())
            })?;
            Ok(first.unwrap_or(0))
        })
        .await
    }

    /// One task of a run, however many have ended there since.
    pub(crate) async fn task_of_run(&self, run_key: u64, task_id: String) -> Result<Option<TaskRecord>> {
        let sql = "SELECT t.record FROM runs r JOIN tasks t ON t.run = r.id WHERE r.key = ? AND task_id = ?";
        self.read(move |db| db.query_optional(sql, (run_key as i64, task_id), |row| message(row, 0))).await
    }

    /// The agent that a run belongs to now.
    pub(crate) async fn reporter_of(&self, run_key: u64) -> Result<Option<ReportingAgent>> {
        let sql = "SELECT a.id, hostname, progress FROM runs r JOIN agents a ON a.id = r.agent WHERE key = ?";
        self.read(move |db| db.query_optional(sql, [run_key as i64], reporter_from_row)).await
    }

    /// The agent with this id, or else the newest with this host name.
    pub(crate) async fn reporter_named(&self, name: String) -> Result<Option<ReportingAgent>> {
        let sql = "SELECT id, hostname, progress FROM agents WHERE id = coalesce(
                     (SELECT id FROM agents WHERE agent_id = ?1), (SELECT max(id) FROM agents WHERE hostname = ?1))";
        self.read(move |db| db.query_optional(sql, [name], reporter_from_row)).await
    }
}

fn reporter_from_row(row: &Row) -> Result<ReportingAgent> {
    let described_until_ms = message::<Progress>(row, 2)?.described_until_ms;
    Ok(ReportingAgent { row: row.get(0)?, hostname: row.get(1)?, described_until_ms })
}

pub(super) fn segment_from_row(row: &Row, first: usize) -> Result<Segment> {
    Ok(Segment {
        stream: row.get(first)?,
        first_sequence: row.get(first + 1)?,
        last_sequence: row.get(first + 2)?,
        start_offset: unsigned(row, first + 3)?,
        end_offset: unsigned(row, first + 4)?,
        line_start: unsigned(row, first + 5)?,
        position: row.get(first + 6)?,
        length: row.get(first + 7)?,
        checksum: row.get(first + 8)?,
        block: row.get(first + 9)?,
    })
}

/// Only retention moves the store's `expired_sequence`, so what is lost beyond it gave way for space.
pub(super) fn loss_reason(sequence: i64, expired_sequence: i64) -> GapReason {
    if sequence > expired_sequence { GapReason::Evicted } else { GapReason::Expired }
}

/// The first of a stream's segments that reaches past an offset.
fn segment_at(db: &Connection, stream: i64, offset: u64) -> Result<Option<Segment>> {
    let sql = format!(
        "SELECT {SEGMENT_COLUMNS} FROM output_segments g WHERE stream = ? AND end_offset > ? ORDER BY end_offset LIMIT 1"
    );
    db.query_optional(&sql, [stream, offset as i64], |row| segment_from_row(row, 0))
}

fn extent(db: &Connection, stream: &Stream, offset: u64) -> Result<Extent> {
    if offset >= stream.size {
        return Ok(Extent::Recent(Vec::new()));
    }
    if offset < stream.expired_until {
        let sql = "SELECT coalesce(s.expired_sequence, 0), o.expired_sequence
                   FROM output_streams s, output_state o WHERE s.id = ?";
        let reason = db.query_row(sql, [stream.id], |row| Ok(loss_reason(row.get(0)?, row.get(1)?)))?;
        return Ok(Extent::Expired { until: stream.expired_until, reason });
    }
    if let Some(segment) = segment_at(db, stream.id, offset)? {
        return Ok(Extent::Sealed(segment));
    }
    let sql = "SELECT entry FROM output_chunks WHERE stream = ? AND end_offset > ? ORDER BY end_offset";
    let (mut entries, mut bytes) = (Vec::new(), 0);
    db.stream(sql, [stream.id, offset as i64], |row| {
        let entry: Entry = message(row, 0)?;
        bytes += entry.bytes.len();
        entries.push(entry);
        Ok(bytes < PAGE_BYTES && entries.len() < PAGE_ROWS)
    })?;
    Ok(Extent::Recent(entries))
}

fn index(db: &Connection, after: i64, until: i64) -> Result<Index> {
    let OutputState { expired_sequence, sealed_sequence, forgotten_sequence, .. } = state(db)?;
    let mut index = Index { items: Vec::new(), until, last_loss: None, forgotten: Vec::new() };
    if after < expired_sequence {
        index.until = until.min(expired_sequence);
    } else if after < sealed_sequence {
        let sql = "SELECT min(last_sequence) FROM output_blocks WHERE last_sequence > ?";
        let block_end =
            db.query_row(sql, [after], |row| row.get::<Option<i64>>(0))?.unwrap_or(sealed_sequence);
        index.until = until.min(block_end);
        index.items = segments(db, after, block_end)?;
    } else {
        let query = "SELECT s.id, run_key, file, sequence, length(entry)
                     FROM output_chunks c CROSS JOIN output_streams s ON s.id = c.stream
                     WHERE sequence > ? AND sequence <= ? ORDER BY sequence";
        index.add(db, after, query, |row| Ok(ItemKind::Recent { bytes: unsigned(row, 4)? as usize }))?;
    }
    if after < sealed_sequence {
        let query =
            "SELECT id, run_key, file, expired_sequence, first_sequence, expired_until FROM output_streams
                     WHERE expired_sequence > ? AND expired_sequence <= ? ORDER BY expired_sequence";
        index.add(db, after, query, |row| {
            let reason = loss_reason(row.get(3)?, expired_sequence);
            Ok(ItemKind::Expired { first_sequence: row.get(4)?, until: unsigned(row, 5)?, reason })
        })?;
        let query = "SELECT max(expired_sequence) FROM output_streams WHERE expired_sequence > ?1 AND first_sequence <= ?1";
        index.last_loss = db.query_row(query, [until], |row| row.get(0))?;
    }
    let query = "SELECT id, run_key, file, end_sequence FROM output_streams
                 WHERE end_sequence > ? AND end_sequence <= ? ORDER BY end_sequence";
    index.add(db, after, query, |_| Ok(ItemKind::End))?;
    let query = "SELECT s.id, run_key, file, sequence, n.size, ended
                 FROM output_namings n CROSS JOIN output_streams s ON s.id = n.stream
                 WHERE sequence > ? AND sequence <= ? ORDER BY sequence";
    index.add(db, after, query, |row| {
        Ok(ItemKind::LateTask(LateTask { size: unsigned(row, 4)?, ended: row.get(5)? }))
    })?;
    index.items.retain(|item| item.sequence <= index.until);
    index.items.sort_by_key(|item| item.sequence);
    index.forgotten = forgotten(db, after, index.until)?;
    if (after + 1..=index.until).contains(&forgotten_sequence) {
        index.forgotten.push((forgotten_sequence, None));
    }
    Ok(index)
}

fn forgotten(db: &Connection, after: i64, until: i64) -> Result<Vec<(i64, Option<RunRecord>)>> {
    let sql = "SELECT sequence, framework_id, framework_name, principal, role FROM output_forgotten
         WHERE sequence > ? AND sequence <= ? ORDER BY sequence";
    db.query_all(sql, [after, until], |row| {
        let (sequence, framework_id, framework_name, principal, role) = row.try_into()?;
        let owner = RunRecord { framework_id, framework_name, principal, role, ..RunRecord::default() };
        Ok((sequence, Some(owner)))
    })
}

impl Index {
    /// Adds a page of a query's rows, and stops the index where that page does.
    fn add(
        &mut self,
        db: &Connection,
        after: i64,
        query: &str,
        kind: impl Fn(&Row) -> Result<ItemKind>,
    ) -> Result<()> {
        let sql = format!("{query} LIMIT {PAGE_ROWS}");
        let items = db.query_all(&sql, [after, self.until], |row| item(row, kind(row)?))?;
        self.until = items.get(PAGE_ROWS - 1).map_or(self.until, |last| last.sequence);
        self.items.extend(items);
        Ok(())
    }
}

fn item(row: &Row, kind: ItemKind) -> Result<Item> {
    Ok(Item {
        stream: row.get(0)?,
        run_key: unsigned(row, 1)?,
        file: row.get(2)?,
        sequence: row.get(3)?,
        kind,
    })
}

/// The segments of one block that reach past `after`.
pub(super) fn segments(db: &Connection, after: i64, block_end: i64) -> Result<Vec<Item>> {
    let sql = format!(
        "SELECT s.id, run_key, file, g.first_sequence, {SEGMENT_COLUMNS}
         FROM output_segments g CROSS JOIN output_streams s ON s.id = g.stream
         WHERE g.last_sequence > ? AND g.last_sequence <= ? ORDER BY g.last_sequence"
    );
    db.query_all(&sql, [after, block_end], |row| item(row, ItemKind::Sealed(segment_from_row(row, 4)?)))
}

fn moment(db: &Connection, time_ms: i64) -> Result<TimePosition> {
    let first = |query: &str, value: i64| {
        db.query_optional(&format!("{query} LIMIT 1"), [value], |row| row.get::<i64>(0))
    };
    let state = state(db)?;
    let of_expired = "FROM output_streams WHERE expired_sequence IS NOT NULL";
    let query =
        format!("SELECT expired_sequence {of_expired} AND expired_ms < ? ORDER BY expired_sequence DESC");
    let last_older_loss = first(&query, time_ms)?.unwrap_or(0);
    let query =
        format!("SELECT expired_sequence {of_expired} AND expired_sequence > ? ORDER BY expired_sequence");
    let first_newer_loss = first(&query, last_older_loss)?;
    if first_newer_loss.is_some_and(|sequence| sequence <= state.expired_sequence) {
        return Ok(TimePosition::After(last_older_loss));
    }
    // Blocks that gave way for space are gone from between the others.
    let start_of = |block_end: i64| -> Result<i64> {
        let query =
            "SELECT last_sequence FROM output_blocks WHERE last_sequence < ? ORDER BY last_sequence DESC";
        Ok(first(query, block_end)?.unwrap_or(state.expired_sequence).max(last_older_loss))
    };
    let query = "SELECT last_sequence FROM output_blocks WHERE newest_ms >= ? ORDER BY last_sequence";
    if let Some(block_end) = first(query, time_ms)? {
        let after = start_of(block_end)?;
        let segments = segments(db, after, block_end)?.into_iter().filter_map(|item| match item.kind {
            ItemKind::Sealed(segment) => Some(segment),
            _ => None,
        });
        return Ok(TimePosition::InBlock(after, segments.collect()));
    }
    if first_newer_loss.is_some() {
        return Ok(TimePosition::After(start_of(i64::MAX)?));
    }
    let recent =
        first("SELECT sequence - 1 FROM output_chunks WHERE archived_ms >= ? ORDER BY sequence", time_ms)?;
    Ok(TimePosition::After(recent.unwrap_or(state.last_sequence)))
}
