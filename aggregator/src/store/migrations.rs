//! The store's format version, and the steps from one version to the next.
//!
//! A store has two numbers. Its *format* is the number of steps that it has been through. Its *oldest
//! writer* is the least format that a Sidelight must know in order to use it. The second is kept in
//! SQLite's `user_version` or in `shared_store.format`, which is where every release looks. The first is in
//! the table `store_format`, which a store gets with its first migration.

#[cfg(test)]
mod tests;

use sidelight_proto::time::now_ms;

use super::blocks::Blocks;
use super::sql::Connection;
use crate::model::{Result, StoreError};

/// The tables of format 1. They never change: a new column or table is a migration.
pub(super) const FIRST_SCHEMA: &str = concat!(
    include_str!("schema/usage.sql"),
    include_str!("schema/history.sql"),
    include_str!("schema/output.sql"),
    include_str!("schema/fleet.sql"),
);

/// The steps to format 2 and onwards. A released step never changes.
pub(super) const MIGRATIONS: &[Migration] = &[
    Migration::Additive(add_outcomes),
    Migration::Additive(stop_logging_changes),
    // Each locks one table that older aggregators use, so that it cannot deadlock with them.
    Migration::Additive(|db| {
        db.run_script("ALTER TABLE usage_batches ADD COLUMN details BLOB NOT NULL DEFAULT x''")
    }),
    Migration::Additive(|db| db.run_script(include_str!("schema/costs.sql"))),
    Migration::Additive(|db| db.run_script(include_str!("schema/search.sql"))),
];

fn add_outcomes(db: &Connection) -> Result<()> {
    db.run_script(include_str!("schema/outcomes.sql"))?;
    db.execute("INSERT INTO event_log VALUES (?, 0)", [now_ms()]).map(drop)
}

/// `usage_changes` repeats each commit for the other aggregators, who can do without it after a crash.
fn stop_logging_changes(db: &Connection) -> Result<()> {
    if db.as_sqlite().is_some() {
        return Ok(());
    }
    db.run_script("ALTER TABLE usage_changes SET UNLOGGED")?;
    // From version 15 its sequence follows it, and a crash would then hand the same numbers out again.
    if db.exists("SELECT 1 WHERE CAST(current_setting('server_version_num') AS INTEGER) >= 150000", [])? {
        db.run_script("ALTER SEQUENCE usage_changes_id_seq SET LOGGED")?;
    }
    Ok(())
}

/// A step runs SQL or any other code, in one transaction and with no time limit. It is run again if it
/// fails or is killed.
pub(super) enum Migration {
    /// Older aggregators go on writing. It cannot add blocks, as they would delete them as strays.
    Additive(fn(&Connection) -> Result<()>),
    /// Older aggregators are shut out. It must leave the blocks that it replaces to the sweep.
    #[allow(dead_code, reason = "no release has needed such a step yet")]
    Breaking(fn(&Connection, &Blocks) -> Result<()>),
}

/// Refuses a store that a Sidelight with these migrations must not write to.
pub(super) fn check_writable(oldest_writer: u32, migrations: &[Migration]) -> Result<()> {
    let known = migrations.len() + 1;
    if oldest_writer as usize <= known {
        return Ok(());
    }
    Err(StoreError::Failed(format!(
        "the store has format version {oldest_writer}, and this Sidelight knows versions up to {known}; upgrade Sidelight"
    )))
}

/// Applies the steps that the store lacks. It blocks, and writes nothing if there are none.
pub(super) fn migrate(db: &Connection, blocks: &Blocks, migrations: &[Migration]) -> Result<()> {
    for (target, migration) in (2..).zip(migrations) {
        if db.in_snapshot(format)? >= target {
            continue;
        }
        tracing::info!(format = target, "migrating the store");
        db.in_write(|db| begin_step(db, migration, target))?;
        db.in_migration(|db| {
            // Another aggregator may have got there first.
            if format(db)? >= target {
                return Ok(());
            }
            match migration {
                Migration::Additive(apply) => apply(db)?,
                Migration::Breaking(apply) => {
                    apply(db, blocks)?;
                    db.as_sqlite().map_or(Ok(()), |db| db.pragma_update(None, "user_version", target))?;
                }
            }
            db.execute("UPDATE store_format SET format = ?", [target]).map(drop)
        })?;
    }
    Ok(())
}

fn begin_step(db: &Connection, migration: &Migration, target: u32) -> Result<()> {
    if !db.has_table("store_format")? {
        db.run_script("CREATE TABLE store_format (format INTEGER NOT NULL)")?;
        db.run_script("INSERT INTO store_format VALUES (1)")?;
    }
    // Older aggregators of a shared store must not write in the old way while the step runs.
    if matches!(migration, Migration::Breaking(_)) && db.as_sqlite().is_none() {
        db.execute("UPDATE shared_store SET format = max(format, ?)", [target])?;
    }
    Ok(())
}

pub(super) fn format(db: &Connection) -> Result<u32> {
    if !db.has_table("store_format")? {
        return Ok(1);
    }
    db.query_row("SELECT format FROM store_format", [], |row| row.get(0))
}
