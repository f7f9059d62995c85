//! Adds chunks to streams within one write. It works in memory, so a commit takes the same few
//! statements however many chunks it has.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use bytes::Bytes;
use prost::Message;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::GapReason;

use super::columns::unsigned;
use super::output_streams::{Append, AppendKind, Committed, Misplaced, ROW_BYTES, STREAM_COLUMNS, Stream};
use super::sql::{Connection, List};
use crate::codec::Entry;
use crate::model::{Result, STANDARD_FILES};

/// `stdout` and `stderr` are each sure of this fraction of their run's cap.
const STANDARD_SHARE_DIVISOR: u64 = 16;

/// Hands out sequence numbers. No task may be stored before it is finished, as that takes some too.
pub(super) struct Log {
    now_ms: i64,
    sequence: i64,
    recent_bytes: u64,
    run_cap_bytes: Option<u64>,
    /// The streams that it may write to and the others of their runs, by id.
    files: BTreeMap<i64, File>,
    by_run: HashMap<i64, Vec<i64>>,
    /// Rows of `output_chunks`.
    chunks: Vec<(i64, i64, i64, i64, Vec<u8>)>,
    /// Each end's sequence number and stream.
    ends: Vec<[i64; 2]>,
}

struct File {
    stream: Stream,
    is_standard: bool,
    kept_bytes: u64,
    first_sequence: Option<i64>,
    last_sequence: Option<i64>,
    checkpoint: Bytes,
    is_changed: bool,
}

impl Log {
    pub(super) fn begin(
        db: &Connection,
        streams: impl IntoIterator<Item = i64>,
        run_cap_bytes: Option<u64>,
    ) -> Result<Self> {
        let sql = "SELECT last_sequence, recent_bytes FROM output_state";
        let (sequence, recent_bytes) = db.query_row(sql, [], |row| Ok((row.get(0)?, unsigned(row, 1)?)))?;
        let (mut files, mut by_run) = (BTreeMap::new(), HashMap::<_, Vec<_>>::new());
        let sql = format!(
            "SELECT {STREAM_COLUMNS}, file, kept_bytes, first_sequence, last_sequence, checkpoint FROM output_streams
             WHERE run_key IN (SELECT run_key FROM output_streams WHERE id IN (SELECT value FROM json_each(?)))"
        );
        db.for_each(&sql, [List(Vec::from_iter(BTreeSet::from_iter(streams)))], |row| {
            let file = File {
                stream: Stream::from_row(row)?,
                is_standard: STANDARD_FILES.contains(&&*row.get::<String>(7)?),
                kept_bytes: unsigned(row, 8)?,
                first_sequence: row.get(9)?,
                last_sequence: row.get(10)?,
                checkpoint: Bytes::copy_from_slice(row.blob(11)?),
                is_changed: false,
            };
            let Stream { id, run_key, .. } = file.stream;
            if files.insert(id, file).is_none() {
                by_run.entry(run_key).or_default().push(id);
            }
            Ok(())
        })?;
        let (chunks, ends) = Default::default();
        Ok(Self { now_ms: now_ms(), sequence, recent_bytes, run_cap_bytes, files, by_run, chunks, ends })
    }

    /// The bytes that a stream may still add: its run's, less what is set aside for the run's other files.
    pub(super) fn room(&self, id: i64) -> Option<u64> {
        let (cap, run_key) = (self.run_cap_bytes?, self.files.get(&id)?.stream.run_key);
        let share = cap / STANDARD_SHARE_DIVISOR;
        let mut taken = share * STANDARD_FILES.len() as u64;
        for file in self.by_run[&run_key].iter().map(|id| &self.files[id]) {
            taken += file.kept_bytes;
            if file.is_standard {
                taken -= if file.stream.id == id { share } else { share.min(file.kept_bytes) };
            }
        }
        Some(cap.saturating_sub(taken))
    }

    /// The stream as it stands, with its sidecar's checkpoint.
    pub(super) fn position(&self, id: i64) -> Option<(Stream, Bytes)> {
        self.files.get(&id).map(|file| (file.stream, file.checkpoint.clone()))
    }

    /// Takes all the chunks, or none.
    pub(super) fn take(&mut self, appends: &[Append]) -> Result<(), Misplaced> {
        self.check(appends)?;
        for Append { stream: id, checkpoint, change, .. } in appends {
            // A stream goes with its run, and what is still on its way goes too.
            let Some(file) = self.files.get_mut(id) else { continue };
            (file.checkpoint, file.is_changed) = (checkpoint.clone(), true);
            match change {
                AppendKind::Entry(entry, line_start) => self.append_capped(*id, entry.clone(), *line_start),
                AppendKind::End => self.end(*id),
                AppendKind::CheckpointOnly => {}
            }
        }
        Ok(())
    }

    /// Whether each chunk begins where its stream will then end.
    fn check(&self, appends: &[Append]) -> Result<(), Misplaced> {
        let mut streams = BTreeMap::new();
        for Append { stream: id, offset, change, .. } in appends {
            let Some(file) = self.files.get(id) else { continue };
            let stream = streams.entry(id).or_insert(file.stream);
            match change {
                _ if stream.ended || stream.size != *offset => {
                    return Err(Misplaced { stream: *stream, offset: *offset });
                }
                AppendKind::Entry(entry, _) => stream.size = entry.end(),
                AppendKind::End => stream.ended = true,
                AppendKind::CheckpointOnly => {}
            }
        }
        Ok(())
    }

    /// Ends a stream with a gap of unknown length, unless it has ended.
    pub(super) fn cut_off(&mut self, id: i64, reason: GapReason) {
        if let Some(file) = self.files.get(&id).filter(|file| !file.stream.ended) {
            self.append(id, Entry::gap(file.stream.size, reason, None), None);
            self.end(id);
        }
    }

    /// A sidecar knows each file's cap, but not what the run's other files take from it meanwhile.
    fn append_capped(&mut self, id: i64, entry: Entry, line_start: Option<u64>) {
        let Some(room) = self.room(id).filter(|room| entry.is_data() && *room < entry.span) else {
            return self.append(id, entry, line_start);
        };
        let mut offset = entry.offset;
        if room > 0
            && let Some(bytes) = entry.unpack()
        {
            let kept = bytes.slice(..room as usize);
            let line_start = memchr::memrchr(b'\n', &kept).map(|at| offset + at as u64 + 1);
            self.append(id, Entry::plain(offset, kept), line_start);
            offset += room;
        }
        self.append(id, Entry::gap(offset, GapReason::Capped, Some(entry.end() - offset)), None);
    }

    fn append(&mut self, id: i64, mut entry: Entry, line_start: Option<u64>) {
        let Some(file) = self.files.get_mut(&id) else { return };
        let stream = &mut file.stream;
        self.sequence += 1;
        (entry.sequence, entry.archived_ms, entry.line_start) =
            (self.sequence, self.now_ms, stream.line_start);
        stream.size = entry.end();
        if entry.is_data() {
            stream.line_start = line_start.unwrap_or(stream.line_start);
            file.kept_bytes += entry.span;
        } else {
            (stream.line_start, stream.gap_until) = (stream.size, stream.size);
        }
        file.first_sequence.get_or_insert(self.sequence);
        (file.last_sequence, file.is_changed) = (Some(self.sequence), true);
        let encoded = entry.encode_to_vec();
        self.recent_bytes += encoded.len() as u64 + ROW_BYTES;
        self.chunks.push((self.sequence, id, stream.size as i64, self.now_ms, encoded));
    }

    fn end(&mut self, id: i64) {
        self.sequence += 1;
        self.files.entry(id).and_modify(|file| file.stream.ended = true);
        self.ends.push([self.sequence, id]);
    }

    pub(super) fn finish(self, db: &Connection) -> Result<Committed> {
        db.execute_set("INSERT INTO output_chunks VALUES (?, ?, ?, ?, ?)", self.chunks)?;
        let changed = self.files.into_values().filter(|file| file.is_changed).map(|file| {
            let Stream { id, size, line_start, gap_until, .. } = file.stream;
            let [size, line_start, gap_until, kept] =
                [size, line_start, gap_until, file.kept_bytes].map(|number| number as i64);
            (size, line_start, gap_until, kept, file.first_sequence, file.last_sequence, file.checkpoint, id)
        });
        db.execute_set(
            "UPDATE output_streams SET size = ?, line_start = ?, gap_until = ?, kept_bytes = ?, first_sequence = ?,
                 last_sequence = ?, checkpoint = ? WHERE id = ?",
            changed,
        )?;
        db.execute_set("UPDATE output_streams SET end_sequence = ? WHERE id = ?", self.ends)?;
        db.execute(
            "UPDATE output_state SET last_sequence = ?, recent_bytes = ?",
            [self.sequence, self.recent_bytes as i64],
        )?;
        Ok(Committed { last_sequence: self.sequence, recent_bytes: self.recent_bytes })
    }
}
