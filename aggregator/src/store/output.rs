//! Opens output streams and commits their chunks.

use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{Identity, OpenStream, OpenedStream, RunRecord, TaskRecord};
use sidelight_proto::v1::GapReason;

use super::agents::{Lease, StreamKind, check_lease, take_lease};
use super::output_blocks::state;
use super::output_log::Log;
use super::output_streams::{Append, Committed, Misplaced, find};
use super::runs::{self, message};
use super::sql::{Connection, params};
use super::{Result, Store, run_merge};
use crate::model::config::output::{OutputConfig, OutputPolicy};

/// Unfinished streams that a welcome names.
const MAX_UNFINISHED: u32 = 1000;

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
            Ok((opened.collect::<Result<_>>()?, state(db)?.last_sequence))
        })
        .await
    }

    /// Commits all the chunks with their checkpoints, or none.
    pub(crate) async fn commit_output(
        &self,
        lease: Lease,
        appends: Vec<Append>,
        run_cap_bytes: Option<u64>,
    ) -> Result<Result<Committed, Misplaced>> {
        self.write(move |db| {
            check_lease(db, lease, StreamKind::Output)?;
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

fn open(db: &Connection, lease: Lease, request: OpenStream, config: &OutputConfig) -> Result<OpenedStream> {
    let OpenStream { run, file, old } = request;
    let record = RunRecord { end: None, ..run.unwrap_or_default() };
    let key = run_key(&record.container_id);
    let mut opened =
        OpenedStream { container_id: record.container_id.clone(), file, closed: true, ..Default::default() };
    let is_wanted = |record: &RunRecord| config.policy(record) == OutputPolicy::Archive;

    let mut run = runs::load(db, key)?;
    if run.is_none() && !old && is_wanted(&record) {
        run_merge::merge(db, lease.agent, &record, None)?;
        run = runs::load(db, key)?;
    }
    let Some(mut run) = run else { return Ok(opened) };
    let missing = missing_names(&run.record, &record);
    if !run.merge(&record) || !is_reported_by(db, key, lease.agent)? {
        return Ok(opened);
    }
    if let Some(missing) = missing {
        run_merge::merge(db, lease.agent, &missing, None)?;
    }
    if !old && is_wanted(&run.record) && find(db, key, &opened.file)?.is_none() {
        db.prepare_cached("INSERT INTO output_streams (run_key, file) VALUES (?, ?)")?
            .execute(params![key as i64, opened.file])?;
    }
    let Some(mut stream) = find(db, key, &opened.file)? else { return Ok(opened) };
    let checkpoint: Vec<u8> = db
        .prepare_cached("SELECT checkpoint FROM output_streams WHERE id = ?")?
        .query_row([stream.id], |row| row.get(0))?;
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
    let mut statement = db.prepare_cached(
        "SELECT 1 FROM runs r JOIN agents owner ON owner.id = r.agent JOIN agents writer ON writer.id = ?2
         WHERE r.key = ?1 AND (owner.id = writer.id OR (owner.hostname = writer.hostname AND owner.id < writer.id))",
    )?;
    statement.exists([key as i64, agent])
}
