//! Where sidecars' output streams are connected, and requests for them from other aggregators.

use std::time::Duration;

use prost::Message;
use sidelight_proto::ingest::v1::{SandboxReply, SandboxRequest};

use super::Store;
use super::agents::FencingToken;
use super::columns::message;
use super::members::NOW;
use super::sql::List;
use crate::model::Result;

/// An output stream, and the member that has it while it is open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LinkLocation {
    pub(crate) fence: FencingToken,
    pub(crate) member: Option<i64>,
}

/// The last link and request that a member has seen.
#[derive(Clone, Copy, Default)]
pub(crate) struct InboxCursor {
    link: i64,
    request: i64,
}

pub(crate) struct Relayed {
    pub(crate) id: i64,
    pub(crate) agent: i64,
    pub(crate) request: SandboxRequest,
}

/// What has come for one member.
#[derive(Default)]
pub(crate) struct RelayInbox {
    pub(crate) seen: InboxCursor,
    pub(crate) members: Vec<i64>,
    pub(crate) links: Vec<LinkLocation>,
    pub(crate) requests: Vec<Relayed>,
    pub(crate) replies: Vec<(i64, SandboxReply)>,
}

impl Store {
    /// Records each stream, unless a newer one of its agent is recorded.
    pub(crate) async fn note_links(&self, links: Vec<LinkLocation>) -> Result<()> {
        self.write(move |db| {
            db.execute_each(
                "DELETE FROM links WHERE agent = ? AND epoch <= ?",
                links.iter().map(|link| [link.fence.agent, link.fence.epoch]),
            )?;
            db.execute_each(
                "INSERT INTO links (agent, epoch, member) VALUES (?, ?, ?) ON CONFLICT (agent) DO NOTHING",
                links.iter().map(|link| [Some(link.fence.agent), Some(link.fence.epoch), link.member]),
            )?;
            Ok(())
        })
        .await
    }

    /// Leaves a request with the member that has the agent's stream, and gives its id.
    pub(crate) async fn post_request(
        &self,
        member: i64,
        agent: i64,
        request: SandboxRequest,
        life: Duration,
    ) -> Result<i64> {
        let sql = format!(
            "INSERT INTO relays (member, agent, request, expires_at) VALUES (?, ?, ?, {NOW} + ?) RETURNING id"
        );
        let (request, life_ms) = (request.encode_to_vec(), life.as_millis() as i64);
        self.write(move |db| db.query_row(&sql, (member, agent, request, life_ms), |row| row.get(0))).await
    }

    pub(crate) async fn post_reply(&self, id: i64, reply: SandboxReply) -> Result<()> {
        let reply = reply.encode_to_vec();
        self.write(move |db| db.execute("UPDATE relays SET reply = ? WHERE id = ?", (reply, id)).map(drop))
            .await
    }

    /// What is new since `seen`, with the replies that have come to the `awaited` requests.
    pub(crate) async fn inbox(
        &self,
        member: i64,
        seen: InboxCursor,
        awaited: Vec<i64>,
    ) -> Result<RelayInbox> {
        self.read(move |db| {
            let members = db.query_all("SELECT id FROM members", [], |row| row.get(0))?;
            let mut inbox = RelayInbox { seen, members, ..RelayInbox::default() };
            let sql = "SELECT id, agent, epoch, member FROM links WHERE id > ? ORDER BY id";
            inbox.links = db.query_all(sql, [seen.link], |row| {
                inbox.seen.link = row.get(0)?;
                Ok(LinkLocation {
                    fence: FencingToken { agent: row.get(1)?, epoch: row.get(2)? },
                    member: row.get(3)?,
                })
            })?;
            let sql = "SELECT id, agent, request FROM relays WHERE id > ? AND member = ? ORDER BY id";
            inbox.requests = db.query_all(sql, [seen.request, member], |row| {
                inbox.seen.request = row.get(0)?;
                Ok(Relayed { id: inbox.seen.request, agent: row.get(1)?, request: message(row, 2)? })
            })?;
            if !awaited.is_empty() {
                let sql = "SELECT id, reply FROM relays
                    WHERE id IN (SELECT value FROM json_each(?)) AND reply IS NOT NULL";
                inbox.replies =
                    db.query_all(sql, [List(awaited)], |row| Ok((row.get(0)?, message(row, 1)?)))?;
            }
            Ok(inbox)
        })
        .await
    }
}
