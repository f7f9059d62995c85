//! Agents, with their epochs and positions.

use std::sync::Arc;

use sidelight_proto::ingest::v1::Identity;

use super::agent_state::{StoredAgent, load_agents};
use super::columns::message;
use super::sql::{Connection, List};
use super::{Store, changes, lifetimes};
use crate::codec::Progress;
use crate::codec::usage_change::Changes;
use crate::model::{HashMap, Result, StoreError};

#[derive(Clone, Copy, Debug)]
pub(crate) enum StreamKind {
    Usage,
    Output,
}

/// The right to commit one kind of stream for one agent, until a newer connection takes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct FencingToken {
    /// The agent's row.
    pub(crate) agent: i64,
    pub(crate) epoch: i64,
}

pub(crate) struct UsageStart {
    pub(crate) fence: FencingToken,
    pub(crate) committed: u64,
    pub(crate) live_container_ids: Vec<String>,
    /// Rows of the agent's earlier ids that were folded into its row.
    pub(crate) replaced_agents: Vec<i64>,
}

/// What a usage stream says of its agent.
pub(crate) struct UsageOpening {
    pub(crate) identity: Identity,
    pub(crate) previous_ids: Vec<String>,
    /// Its earlier ids may be stored under this name, which its sidecar assumed before it knew the host's.
    pub(crate) assumed_hostname: Option<String>,
}

impl Store {
    /// Fences any older usage stream of each agent, and says where to resume. It takes the same few statements for
    /// any number of agents that have kept their ids.
    pub(crate) async fn start_usage(&self, openings: Vec<Arc<UsageOpening>>) -> Result<Vec<UsageStart>> {
        let origin = self.origin();
        self.write_first(move |db| {
            let fences = take_fences(db, openings.iter().map(|it| &it.identity), StreamKind::Usage)?;
            let mut starts = Vec::new();
            for (opening, fence) in openings.iter().zip(&fences) {
                let replaced_agents = fold_previous_ids(db, origin, fence.agent, opening)?;
                starts.push(UsageStart {
                    fence: *fence,
                    committed: 0,
                    live_container_ids: Vec::new(),
                    replaced_agents,
                });
            }
            db.query_each(
                "SELECT sequence FROM positions WHERE agent = ? AND state_id = ?",
                fences.iter().zip(&openings).map(|(fence, it)| (fence.agent, &it.identity.state_id)),
                |index, row| row.get::<i64>(0).map(|sequence| starts[index].committed = sequence as u64),
            )?;
            db.query_each(
                "SELECT container_id FROM runs WHERE agent = ? AND ended_at IS NULL",
                fences.iter().map(|fence| [fence.agent]),
                |index, row| row.get(0).map(|id| starts[index].live_container_ids.push(id)),
            )?;
            Ok(starts)
        })
        .await
    }

    pub(crate) async fn hostname_of(&self, agent_id: String) -> Result<Option<String>> {
        let sql = "SELECT hostname FROM agents WHERE agent_id = ?";
        self.read(move |db| db.query_optional(sql, [agent_id], |row| row.get(0))).await
    }

    /// Every agent's row and progress.
    pub(crate) async fn agent_progress(&self) -> Result<Vec<(i64, Progress)>> {
        let sql = "SELECT id, progress FROM agents WHERE usage_epoch > 0";
        self.read(move |db| db.query_all(sql, [], |row| Ok((row.get(0)?, message(row, 1)?)))).await
    }

    /// Loads agents with their intervals that are not yet in the lifetime totals or less than `recent_ms` old.
    pub(crate) async fn load_agents(&self, rows: Vec<i64>, recent_ms: i64) -> Result<Vec<StoredAgent>> {
        self.read(move |db| load_agents(db, &rows, recent_ms)).await
    }
}

/// Gives a stream of each agent a new epoch, and so fences the one before.
pub(super) fn take_fences<'a>(
    db: &Connection,
    identities: impl IntoIterator<Item = &'a Identity>,
    kind: StreamKind,
) -> Result<Vec<FencingToken>> {
    let epoch = kind.column();
    // The usage stream holds runs in memory under the agent's name, so only it may change that.
    let rename = if matches!(kind, StreamKind::Usage) { "hostname = ?2," } else { "" };
    let sql = format!(
        "INSERT INTO agents (agent_id, hostname, {epoch}) VALUES (?1, ?2, 1)
         ON CONFLICT (agent_id) DO UPDATE SET {rename} {epoch} = agents.{epoch} + 1 RETURNING id, {epoch}"
    );
    let mut fences = Vec::new();
    db.query_each(&sql, identities.into_iter().map(|it| [&it.agent_id, &it.hostname]), |_, row| {
        row.try_into().map(|(agent, epoch)| fences.push(FencingToken { agent, epoch }))
    })?;
    Ok(fences)
}

/// Must open every write of a stream.
pub(super) fn check_fence(db: &Connection, fence: FencingToken, kind: StreamKind) -> Result<()> {
    let sql = format!("SELECT 1 FROM agents WHERE id = ? AND {} = ?", kind.column());
    if db.exists(&sql, [fence.agent, fence.epoch])? { Ok(()) } else { Err(StoreError::Fenced) }
}

/// Opens a write for many streams: says for each whether it is still its agent's newest.
pub(super) fn check_fences(db: &Connection, fences: &[FencingToken], kind: StreamKind) -> Result<Vec<bool>> {
    let sql =
        format!("SELECT id, {} FROM agents WHERE id IN (SELECT value FROM json_each(?))", kind.column());
    let agents = List(fences.iter().map(|fence| fence.agent).collect::<Vec<_>>());
    let epochs: HashMap<i64, i64> = db.query_all(&sql, [agents], |row| row.try_into())?.into_iter().collect();
    Ok(fences.iter().map(|fence| epochs.get(&fence.agent) == Some(&fence.epoch)).collect())
}

impl StreamKind {
    fn column(self) -> &'static str {
        match self {
            Self::Usage => "usage_epoch",
            Self::Output => "output_epoch",
        }
    }
}

/// Gives the rows that it has folded into the agent's.
fn fold_previous_ids(db: &Connection, origin: i64, agent: i64, opening: &UsageOpening) -> Result<Vec<i64>> {
    let UsageOpening { identity, previous_ids, assumed_hostname } = opening;
    let hostnames = [&identity.hostname, assumed_hostname.as_ref().unwrap_or(&identity.hostname)];
    let mut replaced = Vec::new();
    for previous in previous_ids.iter().filter(|previous| **previous != identity.agent_id) {
        replaced.extend(fold_into(db, agent, previous, hostnames)?);
    }
    if !replaced.is_empty() {
        let dropped_agents = [&replaced[..], &[agent]].concat();
        changes::publish(db, origin, &Changes { dropped_agents, ..Changes::default() })?;
    }
    Ok(replaced)
}

/// Hands all that was reported under an earlier id of the same host to the agent's present row.
fn fold_into(
    db: &Connection,
    agent: i64,
    previous_id: &String,
    [hostname, assumed]: [&String; 2],
) -> Result<Option<i64>> {
    // The host name must agree, as a work directory can be copied with a machine's image.
    let sql = "SELECT id FROM agents WHERE agent_id = ? AND hostname IN (?, ?)";
    let previous: Option<i64> = db.query_optional(sql, [previous_id, hostname, assumed], |row| row.get(0))?;
    let Some(previous) = previous else { return Ok(None) };
    lifetimes::flush(db, previous)?;
    lifetimes::flush(db, agent)?;
    db.execute(
        "DELETE FROM positions WHERE agent = ? AND state_id IN (SELECT state_id FROM positions WHERE agent = ?)",
        [previous, agent],
    )?;
    db.execute(
        "DELETE FROM agent_ids WHERE agent = ? AND agent_id IN (SELECT agent_id FROM agent_ids WHERE agent = ?)",
        [previous, agent],
    )?;
    for row in [previous, agent] {
        db.execute(
            "DELETE FROM usage_batches WHERE agent = ?1 AND id <= (SELECT sealed_batch FROM agents a WHERE a.id = ?1)",
            [row],
        )?;
    }
    db.execute("UPDATE agents SET sealed_batch = 0 WHERE id = ?", [agent])?;
    for table in ["runs", "agent_ids", "usage_batches", "positions"] {
        db.execute(&format!("UPDATE {table} SET agent = ? WHERE agent = ?"), [agent, previous])?;
    }
    db.execute(
        "UPDATE agents SET (progress, status) = (SELECT progress, status FROM agents WHERE id = ?)
         WHERE id = ? AND progress = x''",
        [previous, agent],
    )?;
    db.execute("DELETE FROM agents WHERE id = ?", [previous])?;
    lifetimes::mark_batches_summed(db, [agent])?;
    Ok(Some(previous))
}
