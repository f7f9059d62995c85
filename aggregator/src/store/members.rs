//! The aggregators that share the store, and the heartbeat that keeps each in its duties.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prost::Message;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{DiagnoseResponse, Finding};

use super::duties::Duty;
use super::runs::message;
use super::sql::{Connection, List, params};
use super::{Result, Store, blocking};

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

/// Prolongs a member's life over a connection of its own. It does not wait its turn among the writes,
/// or slow commits would have every aggregator taken for dead.
pub(crate) struct Pulse(Arc<Mutex<Connection>>);

impl Pulse {
    /// Says whether the member was still there.
    pub(crate) async fn prolong(&self, member: i64, life: Duration) -> Result<bool> {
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
    pub(crate) fn pulse(&self) -> Result<Pulse> {
        Ok(Pulse(Arc::new(Mutex::new(self.0.database.reader()?))))
    }

    /// Adds a member in place of its earlier self, and gives its id.
    pub(crate) async fn join(
        &self,
        name: String,
        settings: i64,
        life: Duration,
        earlier: Option<i64>,
    ) -> Result<i64> {
        self.0
            .writer
            .run_first(move |db| {
                earlier.map_or(Ok(()), |id| remove(db, id))?;
                let sql = format!(
                    "INSERT INTO members (name, settings, alive_until) VALUES (?, ?, {NOW} + ?) RETURNING id"
                );
                db.prepare_cached(&sql)?
                    .query_row(params![name, settings, life.as_millis() as i64], |row| row.get(0))
            })
            .await
    }

    pub(crate) async fn leave(&self, member: i64) -> Result<()> {
        self.0.writer.run_first(move |db| remove(db, member)).await
    }

    /// Removes the members whose life is over, and takes the duties that are free.
    /// There is no roster for a member that has been removed itself.
    pub(crate) async fn beat(&self, beat: Beat) -> Result<Option<Roster>> {
        let Beat { member, offers, findings, spent_relays } = beat;
        let findings =
            findings.map(|findings| DiagnoseResponse { findings, ..Default::default() }.encode_to_vec());
        self.0
            .writer
            .run_first(move |db| {
                let before_ms = now_ms();
                let now: i64 =
                    db.prepare_cached(&format!("SELECT {NOW}"))?.query_row([], |row| row.get(0))?;
                let clock_ahead_ms = now.clamp(before_ms, now_ms().max(before_ms)) - now;
                db.execute(
                    "DELETE FROM relays WHERE expires_at < ? OR id IN (SELECT value FROM json_each(?))",
                    params![now, List(spent_relays)],
                )?;
                let members = living(db, now)?;
                if !members.iter().any(|living| living.id == member) {
                    return Ok(None);
                }
                if let Some(findings) = findings {
                    db.execute("UPDATE members SET findings = ? WHERE id = ?", params![findings, member])?;
                }
                Ok(Some(Roster { members, duties: take_duties(db, member, offers)?, clock_ahead_ms }))
            })
            .await
    }

    /// What the other members have found.
    pub(crate) async fn findings_of_others(&self, member: i64) -> Result<Vec<Finding>> {
        self.read(move |db| {
            let mut findings = Vec::new();
            let mut others = db.prepare_cached("SELECT findings FROM members WHERE id <> ? ORDER BY id")?;
            for report in others.query_map([member], |row| message::<DiagnoseResponse>(row, 0))? {
                findings.extend(report?.findings);
            }
            Ok(findings)
        })
        .await
    }
}

fn living(db: &Connection, now: i64) -> Result<Vec<Member>> {
    let all: Vec<(Member, i64)> = db
        .prepare_cached("SELECT id, name, settings, alive_until FROM members ORDER BY id")?
        .query_map([], |row| {
            Ok((Member { id: row.get(0)?, name: row.get(1)?, settings: row.get(2)? }, row.get(3)?))
        })?
        .collect::<Result<_>>()?;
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
    let holders: Vec<(String, i64)> = db
        .prepare_cached("SELECT name, member FROM duties")?
        .query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?
        .collect::<Result<_>>()?;
    for duty in Duty::ALL {
        let holder = holders.iter().find(|(name, _)| name == duty.name()).map(|(_, holder)| *holder);
        match (holder, offers.contains(&duty)) {
            (None, true) => {
                _ = db.execute("INSERT INTO duties VALUES (?, ?)", params![duty.name(), member])?
            }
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
