//! Opens output streams and commits their chunks.

use bytes::Bytes;
use prost::Message;
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{Identity, OpenStream, OpenedStream, RunRecord, TaskRecord};
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::GapReason;

use super::agents::{Lease, StreamKind, check_lease, take_lease};
use super::runs::{self, message};
use super::sql::{Connection, Row, params};
use super::{Result, Store};
use crate::output::entry::Entry;
use crate::output::{OutputConfig, OutputPolicy, STANDARD_FILES};

/// Unfinished streams that a welcome names.
const MAX_UNFINISHED: u32 = 1000;
/// What a row and its index are taken to cost on disk, beside the payload.
pub(super) const ROW_BYTES: u64 = 64;

/// `stdout` and `stderr` are each sure of this fraction of their run's cap.
const STANDARD_SHARE_DIVISOR: u64 = 16;

/// Selects what [`Stream::from_row`] reads.
pub(super) const SELECT_STREAMS: &str = "
    SELECT id, run_key, size, line_start, gap_until, expired_until, end_sequence IS NOT NULL FROM output_streams";

/// How far one archived file has come.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stream {
    pub(crate) id: i64,
    run_key: i64,
    pub(crate) size: u64,
    pub(crate) line_start: u64,
    gap_until: u64,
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
    pub(crate) change: Change,
}

pub(crate) enum Change {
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

impl Store {
    /// Fences any older output stream of this agent, and names the files that it left unfinished.
    pub(crate) async fn start_output(&self, identity: Identity) -> Result<(Lease, Vec<OpenStream>)> {
        let lease = self.write(move |db| take_lease(db, &identity, StreamKind::Output)).await?;
        self.read(move |db| {
            // The agent's own runs lead, so that the cost does not grow with the cluster.
            let mut statement = db.prepare_cached(
                "SELECT r.record, s.file FROM runs r CROSS JOIN output_streams s ON s.run_key = r.key
                 WHERE r.agent = ? AND r.ended_at IS NOT NULL AND +s.end_sequence IS NULL LIMIT ?",
            )?;
            let unfinished = statement.query_map(params![lease.agent, MAX_UNFINISHED], |row| {
                Ok(OpenStream { run: Some(message(row, 0)?), file: row.get(1)?, old: false })
            })?;
            Ok((lease, unfinished.collect::<Result<_>>()?))
        })
        .await
    }

    /// Answers each request in order, and gives the newest sequence number.
    pub(crate) async fn open_streams(
        &self,
        lease: Lease,
        requests: Vec<OpenStream>,
        config: OutputConfig,
    ) -> Result<(Vec<OpenedStream>, i64)> {
        self.write(move |db| {
            check_lease(db, lease, StreamKind::Output)?;
            let opened = requests.into_iter().map(|request| open(db, lease, request, &config));
            Ok((opened.collect::<Result<_>>()?, Log::begin(db)?.sequence))
        })
        .await
    }

    /// Commits all the chunks with their checkpoints, or none, and gives the newest sequence number.
    pub(crate) async fn commit_output(
        &self,
        lease: Lease,
        appends: Vec<Append>,
        run_cap_bytes: Option<u64>,
    ) -> Result<Result<i64, Misplaced>> {
        self.write(move |db| {
            check_lease(db, lease, StreamKind::Output)?;
            if let Some(misplaced) = find_misplaced(db, &appends)? {
                return Ok(Err(misplaced));
            }
            let mut log = Log::begin(db)?;
            for append in appends {
                // A stream goes with its run, and what is still on its way goes too.
                let Some(mut stream) = load(db, append.stream)? else { continue };
                match append.change {
                    Change::Entry(entry, line_start) => {
                        log.append_capped(&mut stream, entry, line_start, run_cap_bytes)?;
                    }
                    Change::End => log.end(&stream)?,
                    Change::CheckpointOnly => {}
                }
                db.prepare_cached("UPDATE output_streams SET checkpoint = ? WHERE id = ?")?
                    .execute(params![&append.checkpoint[..], stream.id])?;
            }
            log.finish().map(Ok)
        })
        .await
    }
}

pub(super) fn load(db: &Connection, id: i64) -> Result<Option<Stream>> {
    let mut statement = db.prepare_cached(&format!("{SELECT_STREAMS} WHERE id = ?"))?;
    statement.query_optional([id], Stream::from_row)
}

pub(super) fn find(db: &Connection, run_key: u64, file: &str) -> Result<Option<Stream>> {
    let mut statement = db.prepare_cached(&format!("{SELECT_STREAMS} WHERE run_key = ? AND file = ?"))?;
    statement.query_optional(params![run_key as i64, file], Stream::from_row)
}

pub(super) fn unsigned(row: &Row, column: usize) -> Result<u64> {
    row.get::<i64>(column).map(|number| number as u64)
}

fn find_misplaced(db: &Connection, appends: &[Append]) -> Result<Option<Misplaced>> {
    let mut streams = std::collections::HashMap::new();
    for append in appends {
        let known =
            streams.remove(&append.stream).map_or_else(|| load(db, append.stream), |s| Ok(Some(s)))?;
        let Some(mut stream) = known else { continue };
        if stream.ended || stream.size != append.offset {
            return Ok(Some(Misplaced { stream, offset: append.offset }));
        }
        match &append.change {
            Change::Entry(entry, _) => stream.size = entry.end(),
            Change::End => stream.ended = true,
            Change::CheckpointOnly => {}
        }
        streams.insert(stream.id, stream);
    }
    Ok(None)
}

fn open(db: &Connection, lease: Lease, request: OpenStream, config: &OutputConfig) -> Result<OpenedStream> {
    let OpenStream { run, file, old } = request;
    let record = RunRecord { end: None, ..run.unwrap_or_default() };
    let key = run_key(&record.container_id);
    let mut opened =
        OpenedStream { container_id: record.container_id.clone(), file, closed: true, ..Default::default() };
    let is_wanted = |record: &RunRecord| config.policy(record) == OutputPolicy::Archive;

    let mut run = runs::load(db, key)?;
    if run.is_none() && !old && is_wanted(&record) {
        runs::merge(db, lease.agent, &record, None)?;
        run = runs::load(db, key)?;
    }
    let Some(mut run) = run else { return Ok(opened) };
    let missing = missing_names(&run.record, &record);
    if !run.merge(&record) || !is_reported_by(db, key, lease.agent)? {
        return Ok(opened);
    }
    if let Some(missing) = missing {
        runs::merge(db, lease.agent, &missing, None)?;
    }
    if !old && is_wanted(&run.record) && find(db, key, &opened.file)?.is_none() {
        db.prepare_cached("INSERT INTO output_streams (run_key, file) VALUES (?, ?)")?
            .execute(params![key as i64, opened.file])?;
    }
    let Some(mut stream) = find(db, key, &opened.file)? else { return Ok(opened) };
    if !stream.ended && !is_wanted(&run.record) {
        // The policy has changed, and readers must not wait for the rest.
        let gap = Entry::gap(stream.size, GapReason::NotArchived, None);
        let mut log = Log::begin(db)?;
        log.append(&mut stream, gap, None)?;
        log.end(&stream)?;
        log.finish()?;
        stream.ended = true;
    }
    let checkpoint: Vec<u8> = db
        .prepare_cached("SELECT checkpoint FROM output_streams WHERE id = ?")?
        .query_row([stream.id], |row| row.get(0))?;
    opened.cap = room(db, &stream, config.run_cap_bytes)?.map(|room| stream.size.saturating_add(room));
    (opened.stream_id, opened.offset) = (stream.id as u64, stream.size);
    (opened.checkpoint, opened.closed) = (checkpoint.into(), stream.ended);
    Ok(opened)
}

/// What subscribers select by and the usage stream has yet to bring, so that first bytes are matched.
fn missing_names(stored: &RunRecord, offered: &RunRecord) -> Option<RunRecord> {
    let if_missing = |stored: &str, offered: &str| if stored.is_empty() { offered } else { "" }.to_owned();
    let is_missing = |task: &&TaskRecord| stored.tasks.iter().all(|known| known.task_id != task.task_id);
    let missing = RunRecord {
        framework_name: if_missing(&stored.framework_name, &offered.framework_name),
        principal: if_missing(&stored.principal, &offered.principal),
        role: if_missing(&stored.role, &offered.role),
        tasks: offered.tasks.iter().filter(is_missing).cloned().collect(),
        ..RunRecord::default()
    };
    (missing != RunRecord::default())
        .then(|| RunRecord { container_id: stored.container_id.clone(), ..missing })
}

/// Whether the run is this agent's. After a change of id, output can arrive before the usage stream
/// has folded the old row into the new one, so the host's name counts here as it does there.
fn is_reported_by(db: &Connection, key: u64, agent: i64) -> Result<bool> {
    let mut statement = db.prepare_cached(
        "SELECT 1 FROM runs r JOIN agents owner ON owner.id = r.agent JOIN agents writer ON writer.id = ?2
         WHERE r.key = ?1 AND (owner.id = writer.id OR (owner.hostname = writer.hostname AND owner.id < writer.id))",
    )?;
    statement.exists([key as i64, agent])
}

/// The bytes that a stream may still add: its run's, less what is set aside for the run's other files.
fn room(db: &Connection, stream: &Stream, run_cap_bytes: Option<u64>) -> Result<Option<u64>> {
    let Some(cap) = run_cap_bytes else { return Ok(None) };
    let mut statement =
        db.prepare_cached("SELECT id, file, kept_bytes FROM output_streams WHERE run_key = ?")?;
    let (mut rows, share) = (statement.query([stream.run_key])?, cap / STANDARD_SHARE_DIVISOR);
    let mut taken = share * STANDARD_FILES.len() as u64;
    while let Some(row) = rows.next()? {
        let ((id, file), kept) = ((row.get::<i64>(0)?, row.get::<String>(1)?), unsigned(row, 2)?);
        taken += kept;
        if STANDARD_FILES.contains(&&*file) {
            taken -= if id == stream.id { share } else { share.min(kept) };
        }
    }
    Ok(Some(cap.saturating_sub(taken)))
}

/// Hands out sequence numbers within one write. No task may be stored meanwhile, as that takes some too.
struct Log<'a> {
    db: &'a Connection,
    now_ms: i64,
    sequence: i64,
    added_bytes: u64,
}

impl<'a> Log<'a> {
    fn begin(db: &'a Connection) -> Result<Self> {
        let sequence =
            db.prepare_cached("SELECT last_sequence FROM output_state")?.query_row([], |row| row.get(0))?;
        Ok(Self { db, now_ms: now_ms(), sequence, added_bytes: 0 })
    }

    fn finish(self) -> Result<i64> {
        self.db
            .prepare_cached("UPDATE output_state SET last_sequence = ?, recent_bytes = recent_bytes + ?")?
            .execute([self.sequence, self.added_bytes as i64])?;
        Ok(self.sequence)
    }

    /// A sidecar knows each file's cap, but not what the run's other files take from it meanwhile.
    fn append_capped(
        &mut self,
        stream: &mut Stream,
        entry: Entry,
        line_start: Option<u64>,
        run_cap_bytes: Option<u64>,
    ) -> Result<()> {
        let room = room(self.db, stream, run_cap_bytes)?;
        let Some(room) = room.filter(|room| entry.is_data() && *room < entry.span) else {
            return self.append(stream, entry, line_start);
        };
        if room > 0
            && let Some(bytes) = entry.unpack()
        {
            let kept = bytes.slice(..room as usize);
            let line_start = memchr::memrchr(b'\n', &kept).map(|at| entry.offset + at as u64 + 1);
            self.append(stream, Entry::plain(entry.offset, kept), line_start)?;
        }
        self.append(stream, Entry::gap(stream.size, GapReason::Capped, Some(entry.end() - stream.size)), None)
    }

    fn append(&mut self, stream: &mut Stream, mut entry: Entry, line_start: Option<u64>) -> Result<()> {
        self.sequence += 1;
        (entry.sequence, entry.archived_ms, entry.line_start) =
            (self.sequence, self.now_ms, stream.line_start);
        stream.size = entry.end();
        if entry.is_data() {
            stream.line_start = line_start.unwrap_or(stream.line_start);
        } else {
            (stream.line_start, stream.gap_until) = (stream.size, stream.size);
        }
        let encoded = entry.encode_to_vec();
        self.added_bytes += encoded.len() as u64 + ROW_BYTES;
        self.db.prepare_cached("INSERT INTO output_chunks VALUES (?, ?, ?, ?, ?)")?.execute(params![
            self.sequence,
            stream.id,
            stream.size as i64,
            self.now_ms,
            encoded
        ])?;
        let kept = if entry.is_data() { entry.span } else { 0 };
        let [size, line_start, gap_until, kept] =
            [stream.size, stream.line_start, stream.gap_until, kept].map(|number| number as i64);
        self.db
            .prepare_cached(
                "UPDATE output_streams SET size = ?1, line_start = ?2, gap_until = ?3, kept_bytes = kept_bytes + ?4,
                     first_sequence = coalesce(first_sequence, ?5), last_sequence = ?5 WHERE id = ?6",
            )?
            .execute([size, line_start, gap_until, kept, self.sequence, stream.id])?;
        Ok(())
    }

    fn end(&mut self, stream: &Stream) -> Result<()> {
        self.sequence += 1;
        self.db
            .prepare_cached("UPDATE output_streams SET end_sequence = ? WHERE id = ?")?
            .execute([self.sequence, stream.id])?;
        Ok(())
    }
}
