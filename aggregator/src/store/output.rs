//! Opens output streams and commits their chunks.

use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{Identity, OpenStream, OpenedStream, RunRecord, TaskRecord};
use sidelight_proto::v1::GapReason;

use super::agents::{FencingToken, StreamKind, check_fence, take_fence};
use super::columns::message;
use super::output_blocks::state;
use super::output_log::Log;
use super::output_streams::{Append, Committed, Misplaced, find};
use super::sql::Connection;
use super::{Store, run_merge, runs};
use crate::model::{OutputConfig, OutputPolicy, Result};

/// Unfinished streams that a welcome names.
const MAX_UNFINISHED: u32 = 1000;

impl Store {
    /// Fences any older output stream of this agent, and names the files that it left unfinished.
    pub(crate) async fn start_output(&self, identity: Identity) -> Result<(FencingToken, Vec<OpenStream>)> {
        let fence = self.write(move |db| take_fence(db, &identity, StreamKind::Output)).await?;
        self.read(move |db| {
            // The agent's own runs lead, so that the cost does not grow with the cluster.
            let sql = "SELECT r.record, s.file FROM runs r CROSS JOIN output_streams s ON s.run_key = r.key
                 WHERE r.agent = ? AND r.ended_at IS NOT NULL AND +s.end_sequence IS NULL LIMIT ?";
            let unfinished = db.query_all(sql, (fence.agent, MAX_UNFINISHED), |row| {
                Ok(OpenStream { run: Some(message(row, 0)?), file: row.get(1)?, old: false })
            })?;
            Ok((fence, unfinished))
        })
        .await
    }

    /// Answers each request in order, and gives the newest sequence number.
    pub(crate) async fn open_streams(
        &self,
        fence: FencingToken,
        requests: Vec<OpenStream>,
        config: OutputConfig,
    ) -> Result<(Vec<OpenedStream>, i64)> {
        self.write(move |db| {
            check_fence(db, fence, StreamKind::Output)?;
            let opened = requests.into_iter().map(|request| open(db, fence, request, &config));
            Ok((opened.collect::<Result<_>>()?, state(db)?.last_sequence))
        })
        .await
    }

    /// Commits all the chunks with their checkpoints, or none.
    pub(crate) async fn commit_output(
        &self,
        fence: FencingToken,
        appends: Vec<Append>,
        run_cap_bytes: Option<u64>,
    ) -> Result<Result<Committed, Misplaced>> {
        self.write(move |db| {
            check_fence(db, fence, StreamKind::Output)?;
            let mut log = Log::begin(db, appends.iter().map(|append| append.stream), run_cap_bytes)?;
            for append in appends {
                if let Err(misplaced) = log.take(append) {
                    return Ok(Err(misplaced));
                }
            }
            log.finish(db).map(Ok)
        })
        .await
    }
}

fn open(
    db: &Connection,
    fence: FencingToken,
    request: OpenStream,
    config: &OutputConfig,
) -> Result<OpenedStream> {
    let OpenStream { run, file, old } = request;
    let record = RunRecord { end: None, ..run.unwrap_or_default() };
    let key = run_key(&record.container_id);
    let mut opened =
        OpenedStream { container_id: record.container_id.clone(), file, closed: true, ..Default::default() };
    let is_wanted = |record: &RunRecord| config.policy(record) == OutputPolicy::Archive;

    let mut run = runs::load(db, key)?;
    if run.is_none() && !old && is_wanted(&record) {
        run_merge::merge(db, fence.agent, &record, None)?;
        run = runs::load(db, key)?;
    }
    let Some(mut run) = run else { return Ok(opened) };
    let missing = missing_names(&run.record, &record);
    if !run.merge(&record) || !is_reported_by(db, key, fence.agent)? {
        return Ok(opened);
    }
    if let Some(missing) = missing {
        run_merge::merge(db, fence.agent, &missing, None)?;
    }
    if !old && is_wanted(&run.record) && find(db, key, &opened.file)?.is_none() {
        let sql = "INSERT INTO output_streams (run_key, file) VALUES (?, ?)";
        db.execute(sql, (key as i64, &opened.file))?;
    }
    let Some(mut stream) = find(db, key, &opened.file)? else { return Ok(opened) };
    let sql = "SELECT checkpoint FROM output_streams WHERE id = ?";
    let checkpoint: Vec<u8> = db.query_row(sql, [stream.id], |row| row.get(0))?;
    let mut log = Log::begin(db, [stream.id], config.run_cap_bytes)?;
    opened.cap = log.room(stream.id).map(|room| stream.size.saturating_add(room));
    if !stream.ended && !is_wanted(&run.record) {
        // The policy has changed, and readers must not wait for the rest.
        stream = log.cut_off(stream.id, GapReason::NotArchived).unwrap_or(stream);
        log.finish(db)?;
    }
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
    let sql = "SELECT 1 FROM runs r JOIN agents owner ON owner.id = r.agent JOIN agents writer ON writer.id = ?2
         WHERE r.key = ?1 AND (owner.id = writer.id OR (owner.hostname = writer.hostname AND owner.id < writer.id))";
    db.exists(sql, [key as i64, agent])
}
