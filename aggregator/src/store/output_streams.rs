//! A stream's row, and the changes that a commit makes to it.

use bytes::Bytes;

use super::agents::FencingToken;
use super::columns::unsigned;
use super::sql::{Connection, Row};
use crate::codec::Entry;
use crate::model::Result;

/// What a row and its index are taken to cost on disk, beside the payload.
pub(super) const ROW_BYTES: u64 = 64;

/// What [`Stream::from_row`] reads.
pub(super) const STREAM_COLUMNS: &str =
    "id, run_key, size, line_start, gap_until, expired_until, end_sequence IS NOT NULL";

/// How far one archived file has come.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stream {
    pub(crate) id: i64,
    pub(super) run_key: i64,
    pub(crate) size: u64,
    pub(crate) line_start: u64,
    pub(crate) gap_until: u64,
    pub(super) expired_until: u64,
    pub(crate) ended: bool,
}

impl Stream {
    pub(super) fn from_row(row: &Row) -> Result<Self> {
        Ok(Self {
            id: row.get(0)?,
            run_key: row.get(1)?,
            size: unsigned(row, 2)?,
            line_start: unsigned(row, 3)?,
            gap_until: unsigned(row, 4)?,
            expired_until: unsigned(row, 5)?,
            ended: row.get(6)?,
        })
    }

    /// The offset after the last gap. Damage is not known before it is met.
    pub(crate) fn whole_from(&self) -> u64 {
        self.gap_until.max(self.expired_until)
    }
}

/// A sidecar's chunk that has been checked.
pub(crate) struct Append {
    pub(crate) stream: i64,
    pub(crate) offset: u64,
    pub(crate) checkpoint: Bytes,
    pub(crate) change: AppendKind,
}

pub(crate) enum AppendKind {
    /// Data or a gap. With data, the position after its last newline, if it has one.
    Entry(Entry, Option<u64>),
    End,
    CheckpointOnly,
}

/// A chunk that does not continue its stream. Nothing of its commit is stored.
pub(crate) struct Misplaced {
    pub(crate) stream: Stream,
    pub(crate) offset: u64,
}

/// What an output stream commits in one piece.
pub(crate) struct OutputCommit {
    pub(crate) fence: FencingToken,
    pub(crate) appends: Vec<Append>,
}

/// How the store stands after a commit.
#[derive(Clone, Copy)]
pub(crate) struct Committed {
    pub(crate) last_sequence: i64,
    /// What waits to be sealed.
    pub(crate) recent_bytes: u64,
}

pub(super) fn load(db: &Connection, id: i64) -> Result<Option<Stream>> {
    let sql = format!("SELECT {STREAM_COLUMNS} FROM output_streams WHERE id = ?");
    db.query_optional(&sql, [id], Stream::from_row)
}

pub(super) fn find(db: &Connection, run_key: u64, file: &str) -> Result<Option<Stream>> {
    let sql = format!("SELECT {STREAM_COLUMNS} FROM output_streams WHERE run_key = ? AND file = ?");
    db.query_optional(&sql, (run_key as i64, file), Stream::from_row)
}
