//! The aggregators that share the store, and the heartbeat that keeps each in its duties.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prost::Message;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{DiagnoseResponse, Finding};

use super::Store;
use super::background::blocking;
use super::columns::message;
use super::duties::{Duty, has_term};
use super::sql::{Connection, List};
use crate::model::Result;

/// PostgreSQL's clock in milliseconds. Aggregators' own clocks decide nothing here.
pub(super) const NOW: &str = "CAST(extract(epoch FROM clock_timestamp()) * 1000 AS INTEGER)";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Member {
    pub(crate) id: i64,
    pub(crate) name: String,
    pub(crate) settings: i64,
}

pub(crate) struct Beat {
    pub(crate) member: i64,
    /// The duties that it is able to do.
    pub(crate) offers: Vec<Duty>,
    /// Its findings, if they have changed.
    pub(crate) findings: Option<Vec<Finding>>,
    /// Relayed requests that it has done with.
    pub(crate) spent_relays: Vec<i64>,
}

/// What a heartbeat learns.
#[derive(Clone, Default)]
pub(crate) struct Roster {
    pub(crate) members: Vec<Member>,
    /// The duties that are this member's.
    pub(crate) duties: Vec<Duty>,
    /// Our clock less the database's, as far as the round trip's length does not explain it.
    pub(crate) clock_ahead_ms: i64,
}

/// Prolongs a member's life over a connection of its own. It does not queue behind the writes,
/// or slow commits would have every aggregator taken for dead.
pub(crate) struct LeaseRenewer(Arc<Mutex<Connection>>);

impl LeaseRenewer {
    /// Says whether the member was still there.
    pub(crate) async fn renew(&self, member: i64, life: Duration) -> Result<bool> {
        let db = self.0.clone();
        blocking(move || {
            let db = db.lock();
            if let Connection::Postgres(session) = &*db {
                session.begin_unlocked()?;
            }
            let sql = format!("UPDATE members SET alive_until = {NOW} + ? WHERE id = ?");
            Ok(db.execute(&sql, [life.as_millis() as i64, member])? > 0)
        })
        .await
    }
}

impl Store {
    /// Fails if the calling task's term is over.
    pub(crate) async fn confirm_term(&self) -> Result<()> {
        if has_term() { self.write(|_| Ok(())).await } else { Ok(()) }
    }

    /// The blocks of one kind, for a sweep. Any of them that the database does not list after this
    /// returns is a stray for good: its writer's term is over, and a later holder has yet to begin.
    pub(crate) async fn blocks_to_sweep(&self, kind: &'static str) -> Result<Vec<String>> {
        let names = self.blocks().list(kind).await?;
        self.confirm_term().await?;
        Ok(names)
    }

    pub(crate) fn lease_renewer(&self) -> Result<LeaseRenewer> {
        Ok(LeaseRenewer(Arc::new(Mutex::new(self.0.database.reader()?))))
    }

    /// Adds a member in place of its earlier self, and gives its id.
    pub(crate) async fn join(
        &self,
        name: String,
        settings: i64,
        life: Duration,
        earlier: Option<i64>,
    ) -> Result<i64> {
        self.write_first(move |db| {
            earlier.map_or(Ok(()), |id| remove(db, id))?;
            let sql = format!(
                "INSERT INTO members (name, settings, alive_until) VALUES (?, ?, {NOW} + ?) RETURNING id"
            );
            db.query_row(&sql, (name, settings, life.as_millis() as i64), |row| row.get(0))
        })
        .await
    }

    pub(crate) async fn leave(&self, member: i64) -> Result<()> {
        self.write_first(move |db| remove(db, member)).await
    }

    /// Removes the members whose life is over, and takes the duties that are free.
    /// There is no roster for a member that has been removed itself.
    pub(crate) async fn beat(&self, beat: Beat) -> Result<Option<Roster>> {
        let Beat { member, offers, findings, spent_relays } = beat;
        let findings =
            findings.map(|findings| DiagnoseResponse { findings, ..Default::default() }.encode_to_vec());
        self.write_first(move |db| {
            let before_ms = now_ms();
            let now: i64 = db.query_row(&format!("SELECT {NOW}"), [], |row| row.get(0))?;
            let clock_ahead_ms = now.clamp(before_ms, now_ms().max(before_ms)) - now;
            db.execute(
                "DELETE FROM relays WHERE expires_at < ? OR id IN (SELECT value FROM json_each(?))",
                (now, List(spent_relays)),
            )?;
            let members = living(db, now)?;
            if !members.iter().any(|living| living.id == member) {
                return Ok(None);
            }
            if let Some(findings) = findings {
                db.execute("UPDATE members SET findings = ? WHERE id = ?", (findings, member))?;
            }
            Ok(Some(Roster { members, duties: take_duties(db, member, offers)?, clock_ahead_ms }))
        })
        .await
    }

    /// What the other members have found.
    pub(crate) async fn findings_of_others(&self, member: i64) -> Result<Vec<Finding>> {
        self.read(move |db| {
            let sql = "SELECT findings FROM members WHERE id <> ? ORDER BY id";
            Ok(db.query_all(sql, [member], |row| Ok(message::<DiagnoseResponse>(row, 0)?.findings))?.concat())
        })
        .await
    }
}

fn living(db: &Connection, now: i64) -> Result<Vec<Member>> {
    let sql = "SELECT id, name, settings, alive_until FROM members ORDER BY id";
    let all: Vec<(Member, i64)> = db.query_all(sql, [], |row| {
        Ok((Member { id: row.get(0)?, name: row.get(1)?, settings: row.get(2)? }, row.get(3)?))
    })?;
    let mut members = Vec::new();
    for (member, alive_until) in all {
        if alive_until < now {
            remove(db, member.id)?;
        } else {
            members.push(member);
        }
    }
    Ok(members)
}

fn take_duties(db: &Connection, member: i64, mut offers: Vec<Duty>) -> Result<Vec<Duty>> {
    let sql = "SELECT name, member FROM duties";
    let holders: Vec<(String, i64)> = db.query_all(sql, [], |row| Ok((row.get(0)?, row.get(1)?)))?;
    for duty in Duty::ALL {
        let holder = holders.iter().find(|(name, _)| name == duty.name()).map(|(_, holder)| *holder);
        match (holder, offers.contains(&duty)) {
            (None, true) => _ = db.execute("INSERT INTO duties VALUES (?, ?)", (duty.name(), member))?,
            (Some(holder), false) if holder == member => {
                db.execute("DELETE FROM duties WHERE name = ?", [duty.name()])?;
            }
            (Some(holder), true) if holder != member => offers.retain(|offer| *offer != duty),
            _ => {}
        }
    }
    Ok(offers)
}

fn remove(db: &Connection, member: i64) -> Result<()> {
    db.execute("DELETE FROM members WHERE id = ?", [member])?;
    for table in ["duties", "links", "relays"] {
        db.execute(&format!("DELETE FROM {table} WHERE member = ?"), [member])?;
    }
    Ok(())
}
