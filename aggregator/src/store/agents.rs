//! Agents, with their epochs and positions.

use sidelight_proto::ingest::v1::Identity;

use super::agent_state::{StoredAgent, load_agent};
use super::columns::message;
use super::sql::{Connection, List, Row};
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

impl Store {
    /// Fences any older usage stream of this agent, and says where to resume. Its earlier ids may be stored
    /// under its host name, or under the one that its sidecar assumed before it knew that.
    pub(crate) async fn start_usage(
        &self,
        identity: Identity,
        previous_ids: Vec<String>,
        assumed_hostname: Option<String>,
    ) -> Result<UsageStart> {
        let origin = self.origin();
        self.write(move |db| {
            let fence = take_fence(db, &identity, StreamKind::Usage)?;
            let mut replaced_agents = Vec::new();
            let hostnames = [&identity.hostname, assumed_hostname.as_ref().unwrap_or(&identity.hostname)];
            for previous in previous_ids.iter().filter(|previous| **previous != identity.agent_id) {
                replaced_agents.extend(fold_into(db, fence.agent, previous, hostnames)?);
            }
            if !replaced_agents.is_empty() {
                let dropped_agents = [&replaced_agents[..], &[fence.agent]].concat();
                changes::publish(db, origin, &Changes { dropped_agents, ..Changes::default() })?;
            }
            let sql = "SELECT sequence FROM positions WHERE agent = ? AND state_id = ?";
            let committed: Option<i64> =
                db.query_optional(sql, (fence.agent, &identity.state_id), |row| row.get(0))?;
            let sql = "SELECT container_id FROM runs WHERE agent = ? AND ended_at IS NULL";
            let live_container_ids = db.query_all(sql, [fence.agent], |row| row.get(0))?;
            Ok(UsageStart {
                fence,
                committed: committed.unwrap_or(0) as u64,
                live_container_ids,
                replaced_agents,
            })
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

    /// Loads an agent with its intervals that are not yet in the lifetime totals or less than `recent_ms` old.
    pub(crate) async fn load_agent(&self, row: i64, recent_ms: i64) -> Result<Option<StoredAgent>> {
        self.read(move |db| load_agent(db, row, recent_ms)).await
    }
}

/// Gives a stream of this agent a new epoch, and so fences the one before.
pub(super) fn take_fence(db: &Connection, identity: &Identity, kind: StreamKind) -> Result<FencingToken> {
    let epoch = kind.column();
    // The usage stream holds runs in memory under the agent's name, so only it may change that.
    let rename = if matches!(kind, StreamKind::Usage) { "hostname = ?2," } else { "" };
    let sql = format!(
        "INSERT INTO agents (agent_id, hostname, {epoch}) VALUES (?1, ?2, 1)
         ON CONFLICT (agent_id) DO UPDATE SET {rename} {epoch} = agents.{epoch} + 1 RETURNING id, {epoch}"
    );
    let fence = |row: &Row| Ok(FencingToken { agent: row.get(0)?, epoch: row.get(1)? });
    db.query_row(&sql, [&identity.agent_id, &identity.hostname], fence)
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
