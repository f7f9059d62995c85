//! Opens output streams and commits their chunks.

use std::sync::Arc;

use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{Identity, OpenStream, OpenedStream, RunRecord, TaskRecord};
use sidelight_proto::v1::GapReason;

use super::agents::{FencingToken, StreamKind, check_fence, check_fences, take_fences};
use super::columns::message;
use super::output_log::Log;
use super::output_streams::{Committed, Misplaced, OutputCommit};
use super::run_merge::RunUpdate;
use super::sql::{Connection, List};
use super::{Store, run_merge, runs};
use crate::model::{HashMap, HashSet, OutputConfig, OutputPolicy, Result, Run, StoreError};

/// Unfinished streams that a welcome names.
const MAX_UNFINISHED: u32 = 1000;

impl Store {
    /// Fences any older output stream of this agent, and names the files that it left unfinished.
    pub(crate) async fn start_output(&self, identity: Identity) -> Result<(FencingToken, Vec<OpenStream>)> {
        let fence = self.write(move |db| take_fences(db, [&identity], StreamKind::Output)).await?[0];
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
            open(db, fence.agent, requests, &config)
        })
        .await
    }

    /// Stores all of each commit's chunks with their checkpoints, or none of them.
    pub(crate) async fn commit_output(
        &self,
        commits: Vec<Arc<OutputCommit>>,
        run_cap_bytes: Option<u64>,
    ) -> Result<Vec<Result<Result<Committed, Misplaced>>>> {
        self.write(move |db| {
            let fences: Vec<_> = commits.iter().map(|commit| commit.fence).collect();
            let are_newest = check_fences(db, &fences, StreamKind::Output)?;
            let streams = commits.iter().flat_map(|commit| &commit.appends).map(|append| append.stream);
            let mut log = Log::begin(db, streams, run_cap_bytes)?;
            let take = |(commit, is_newest): (&Arc<OutputCommit>, bool)| {
                is_newest.then(|| log.take(&commit.appends)).ok_or(StoreError::Fenced)
            };
            let outcomes: Vec<_> = commits.iter().zip(are_newest).map(take).collect();
            let committed = log.finish(db)?;
            Ok(outcomes.into_iter().map(|outcome| Ok(outcome?.map(|()| committed))).collect())
        })
        .await
    }
}

/// A request to open a file of a run that is stored, and is the agent's.
struct Accepted<'a> {
    position: usize,
    /// The run's key and the file.
    name: (i64, &'a String),
    is_old: bool,
    is_wanted: bool,
}

fn open(
    db: &Connection,
    agent: i64,
    requests: Vec<OpenStream>,
    config: &OutputConfig,
) -> Result<(Vec<OpenedStream>, i64)> {
    let split =
        |OpenStream { run, file, old }| (RunRecord { end: None, ..run.unwrap_or_default() }, file, old);
    let requests: Vec<_> = requests.into_iter().map(split).collect();
    let accepted = store_runs(db, agent, &requests, config)?;

    let keys = List(accepted.iter().map(|request| request.name.0).collect::<Vec<_>>());
    let sql =
        "SELECT run_key, file, id FROM output_streams WHERE run_key IN (SELECT value FROM json_each(?))";
    let mut ids = HashMap::<(i64, String), i64>::default();
    db.for_each(sql, [keys], |row| row.try_into().map(|(key, file, id)| _ = ids.insert((key, file), id)))?;
    let id_of = |ids: &HashMap<_, i64>, (key, file): (i64, &String)| ids.get(&(key, file.clone())).copied();
    let new = accepted.iter().filter(|it| !it.is_old && it.is_wanted && id_of(&ids, it.name).is_none());
    db.query_set(
        "INSERT INTO output_streams (run_key, file) VALUES (?, ?) ON CONFLICT DO NOTHING RETURNING run_key, file, id",
        new.map(|request| request.name).collect::<Vec<_>>(),
        |row| row.try_into().map(|(key, file, id)| _ = ids.insert((key, file), id)),
    )?;

    let closed = |(record, file, _): &(RunRecord, String, bool)| OpenedStream {
        container_id: record.container_id.clone(),
        file: file.clone(),
        closed: true,
        ..Default::default()
    };
    let mut answers: Vec<_> = requests.iter().map(closed).collect();
    let streams = || accepted.iter().filter_map(|request| Some((request, id_of(&ids, request.name)?)));
    let mut log = Log::begin(db, streams().map(|(_, id)| id), config.run_cap_bytes)?;
    for (request, id) in streams() {
        let opened = &mut answers[request.position];
        opened.cap =
            log.room(id).zip(log.position(id)).map(|(room, (stream, _))| stream.size.saturating_add(room));
        if !request.is_wanted {
            // The policy has changed, and readers must not wait for the rest.
            log.cut_off(id, GapReason::NotArchived);
        }
        if let Some((stream, checkpoint)) = log.position(id) {
            (opened.stream_id, opened.offset) = (id as u64, stream.size);
            (opened.checkpoint, opened.closed) = (checkpoint, stream.ended);
        }
    }
    Ok((answers, log.finish(db)?.last_sequence))
}

/// Stores what the requests tell of their runs that the usage stream has not, and gives those that may go on.
fn store_runs<'a>(
    db: &Connection,
    agent: i64,
    requests: &'a [(RunRecord, String, bool)],
    config: &OutputConfig,
) -> Result<Vec<Accepted<'a>>> {
    let is_wanted = |record: &RunRecord| config.policy(record) == OutputPolicy::Archive;
    let key_of = |record: &RunRecord| run_key(&record.container_id);
    let merge = |records: Vec<&RunRecord>| {
        let updates: Vec<_> =
            records.into_iter().map(|record| RunUpdate { agent, record, lifetime: None }).collect();
        run_merge::merge(db, &updates)
    };
    let by_key = |runs: Vec<Run>| runs.into_iter().map(|run| (run.key(), run));
    let keys: Vec<u64> = requests.iter().map(|(record, ..)| key_of(record)).collect();
    let mut stored: HashMap<_, _> = by_key(runs::load_each(db, keys.iter().copied())?).collect();
    let new = requests
        .iter()
        .filter(|(record, _, old)| !old && is_wanted(record) && !stored.contains_key(&key_of(record)));
    let new: Vec<_> = new.map(|(record, ..)| record).collect();
    merge(new.clone())?;
    stored.extend(by_key(runs::load_each(db, new.into_iter().map(key_of))?));

    let (own, mut accepted, mut names) = (reported_by(db, &keys, agent)?, Vec::new(), Vec::new());
    for (position, ((record, file, old), key)) in requests.iter().zip(keys).enumerate() {
        let Some(run) = stored.get_mut(&key).filter(|_| own.contains(&key)) else { continue };
        let missing = missing_names(&run.record, record);
        if run.merge(record) {
            names.extend(missing);
            accepted.push(Accepted {
                position,
                name: (key as i64, file),
                is_old: *old,
                is_wanted: is_wanted(&run.record),
            });
        }
    }
    merge(names.iter().collect())?;
    Ok(accepted)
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

/// Those of the runs that are this agent's. After a change of id, output can arrive before the usage stream
/// has folded the old row into the new one, so the host's name counts here as it does there.
fn reported_by(db: &Connection, keys: &[u64], agent: i64) -> Result<HashSet<u64>> {
    let sql = "SELECT r.key FROM runs r CROSS JOIN agents owner ON owner.id = r.agent CROSS JOIN agents writer ON writer.id = ?2
         WHERE r.key IN (SELECT value FROM json_each(?1))
             AND (owner.id = writer.id OR (owner.hostname = writer.hostname AND owner.id < writer.id))";
    let keys = List(keys.iter().map(|key| *key as i64).collect::<Vec<_>>());
    Ok(db.query_all(sql, (keys, agent), |row| Ok(row.get::<i64>(0)? as u64))?.into_iter().collect())
}
