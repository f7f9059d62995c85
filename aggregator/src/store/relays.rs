//! Where sidecars' output streams are connected, and requests for them from other aggregators.

use std::time::Duration;

use prost::Message;
use sidelight_proto::ingest::v1::{SandboxReply, SandboxRequest};

use super::agents::Lease;
use super::members::NOW;
use super::runs::message;
use super::sql::{List, params};
use super::{Result, Store};

/// An output stream, and the member that has it while it is open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Whereabouts {
    pub(crate) lease: Lease,
    pub(crate) member: Option<i64>,
}

/// The last link and request that a member has seen.
#[derive(Clone, Copy, Default)]
pub(crate) struct Seen {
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
pub(crate) struct Mail {
    pub(crate) seen: Seen,
    pub(crate) members: Vec<i64>,
    pub(crate) links: Vec<Whereabouts>,
    pub(crate) requests: Vec<Relayed>,
    pub(crate) replies: Vec<(i64, SandboxReply)>,
}

impl Store {
    /// Records each stream, unless a newer one of its agent is recorded.
    pub(crate) async fn note_links(&self, links: Vec<Whereabouts>) -> Result<()> {
        self.write(move |db| {
            db.execute_each(
                "DELETE FROM links WHERE agent = ? AND epoch <= ?",
                links.iter().map(|link| [link.lease.agent, link.lease.epoch]),
            )?;
            db.execute_each(
                "INSERT INTO links (agent, epoch, member) VALUES (?, ?, ?) ON CONFLICT (agent) DO NOTHING",
                links.iter().map(|link| [Some(link.lease.agent), Some(link.lease.epoch), link.member]),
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
        self.write(move |db| {
            db.prepare_cached(&sql)?.query_row(params![member, agent, request, life_ms], |row| row.get(0))
        })
        .await
    }

    pub(crate) async fn post_reply(&self, id: i64, reply: SandboxReply) -> Result<()> {
        let reply = reply.encode_to_vec();
        self.write(move |db| {
            db.execute("UPDATE relays SET reply = ? WHERE id = ?", params![reply, id]).map(drop)
        })
        .await
    }

    /// What is new since `seen`, with the replies that have come to the `awaited` requests.
    pub(crate) async fn mail(&self, member: i64, seen: Seen, awaited: Vec<i64>) -> Result<Mail> {
        self.read(move |db| {
            let members =
                db.prepare_cached("SELECT id FROM members")?.query_map([], |row| row.get(0))?.collect::<Result<_>>()?;
            let mut mail = Mail { seen, members, ..Mail::default() };

            let mut links = db.prepare_cached("SELECT id, agent, epoch, member FROM links WHERE id > ? ORDER BY id")?;
            let mut rows = links.query([seen.link])?;
            while let Some(row) = rows.next()? {
                mail.seen.link = row.get(0)?;
                let lease = Lease { agent: row.get(1)?, epoch: row.get(2)? };
                mail.links.push(Whereabouts { lease, member: row.get(3)? });
            }

            let mut requests =
                db.prepare_cached("SELECT id, agent, request FROM relays WHERE id > ? AND member = ? ORDER BY id")?;
            let mut rows = requests.query([seen.request, member])?;
            while let Some(row) = rows.next()? {
                mail.seen.request = row.get(0)?;
                mail.requests.push(Relayed { id: mail.seen.request, agent: row.get(1)?, request: message(row, 2)? });
            }

            if !awaited.is_empty() {
                mail.replies = db
                    .prepare_cached(
                        "SELECT id, reply FROM relays WHERE id IN (SELECT value FROM json_each(?)) AND reply IS NOT NULL",
                    )?
                    .query_map(params![List(awaited)], |row| Ok((row.get(0)?, message(row, 1)?)))?
                    .collect::<Result<_>>()?;
            }
            Ok(mail)
        })
        .await
    }
}
