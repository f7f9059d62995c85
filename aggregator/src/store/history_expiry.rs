//! Deletes what history no longer keeps, and gives the space back.

use super::columns::message;
use super::run_sums::{SumContributions, class};
use super::sql::{Connection, List};
use super::{Snapshot, Store, output_runs};
use crate::codec::Progress;
use crate::model::{DAY_MS, HOUR_MS, Result, Tier};

/// One write deletes at most this many rows of a table, so that ingest never waits long.
const ROWS_AT_ONCE: usize = 2000;

impl Store {
    /// Says that a tier now begins at `floor_ms`, and unlists the blocks that this makes needless.
    pub(crate) async fn raise_floor(&self, tier: Tier, floor_ms: i64, blocks: Vec<String>) -> Result<()> {
        self.write(move |db| {
            let sql = "UPDATE history_floors SET floor_ms = max(floor_ms, ?) WHERE tier <= ?";
            db.execute(sql, [floor_ms, tier as i64])?;
            db.execute_each("DELETE FROM history_blocks WHERE name = ?", blocks.iter().map(|name| [name]))
                .map(drop)
        })
        .await
    }

    /// Deletes some rows that a tier no longer needs from before a whole hour. True if more remain.
    /// Runs and agents stay unless they are also from before `runs_floor_ms`.
    pub(crate) async fn delete_rows_before(
        &self,
        tier: Tier,
        floor_ms: i64,
        runs_floor_ms: i64,
    ) -> Result<bool> {
        self.write(move |db| match tier {
            Tier::Samples => Ok(false),
            Tier::Minutes => delete_some(db, "series_slots", "series, hour_ms", "hour_ms < ?1", floor_ms),
            Tier::Hours => {
                Ok(delete_records(db, floor_ms.min(runs_floor_ms))? || delete_hours(db, floor_ms)?)
            }
        })
        .await
    }
}

impl Snapshot<'_> {
    /// A time no later than the end of the oldest thing that raising a tier's floor would delete.
    pub(crate) fn oldest_ms(self, tier: Tier) -> Result<Option<i64>> {
        let of_class =
            |class| format!("UNION ALL SELECT min(started_at) FROM runs WHERE ?1 = 2 AND class = {class} ");
        let runs: String = class::ENDED.map(of_class).collect();
        let sql = format!(
            "SELECT min(ms) FROM (
             SELECT min(min(end_ms, written_ms)) AS ms FROM history_blocks WHERE tier = ?1
             UNION ALL SELECT min(hour_ms) FROM series_slots WHERE ?1 = 1
             UNION ALL SELECT min(hour_ms) FROM series_hours WHERE ?1 = 2
             UNION ALL SELECT min(end_ms) FROM reporting_spans WHERE ?1 = 2
             {runs}) oldest"
        );
        self.0.query_row(&sql, [tier as i64], |row| row.get(0))
    }
}

fn delete_records(db: &Connection, floor_ms: i64) -> Result<bool> {
    // An ended run stays while a run nested in it does, so that the two are never counted apart.
    let ended = format!(
        "class IN ({}) AND started_at < ?1 AND ended_at < ?1
         AND NOT EXISTS (SELECT 1 FROM runs n WHERE n.parent_key = runs.key AND n.ended_at >= ?1)",
        class::list(class::ENDED)
    );
    if delete_runs(db, &ended, floor_ms)? {
        return Ok(true);
    }
    for agent in silent_agents(db, floor_ms)? {
        if delete_runs(db, "agent = ?1", agent)? {
            return Ok(true);
        }
        db.execute("DELETE FROM agent_ids WHERE agent = ?", [agent])?;
        db.execute("DELETE FROM positions WHERE agent = ?", [agent])?;
        db.execute("DELETE FROM agents WHERE id = ?", [agent])?;
    }
    let unused = "DELETE FROM frameworks
         WHERE NOT EXISTS (SELECT 1 FROM runs r WHERE r.framework_id = frameworks.framework_id)";
    db.execute(unused, [])?;
    Ok(false)
}

fn delete_hours(db: &Connection, floor_ms: i64) -> Result<bool> {
    for (table, key) in
        [("series_additions", "id"), ("series_slots", "series, hour_ms"), ("series_hours", "series, hour_ms")]
    {
        if delete_some(db, table, key, "hour_ms < ?1", floor_ms)? {
            return Ok(true);
        }
    }
    let are_old =
        format!("width_ms IN ({HOUR_MS}, {DAY_MS}) AND start_ms < ?1 AND start_ms + width_ms <= ?1");
    if delete_some(db, "cost_sums", "width_ms, start_ms, account_id", &are_old, floor_ms)?
        || delete_some(db, "cost_accounts", "account_id", "end_ms <= ?1", floor_ms)?
    {
        return Ok(true);
    }
    db.execute("DELETE FROM reporting_spans WHERE end_ms < ?", [floor_ms])?;
    delete_some(db, "series", "id", "end_ms <= ?1", floor_ms)
}

/// Agents that were last heard before a time, and have nothing left that is newer or unsealed.
fn silent_agents(db: &Connection, floor_ms: i64) -> Result<Vec<i64>> {
    let sql = "SELECT id, progress FROM agents a
        WHERE NOT EXISTS (SELECT 1 FROM reporting_spans WHERE agent = a.id AND end_ms >= ?1)
            AND NOT EXISTS (SELECT 1 FROM runs WHERE agent = a.id AND ended_at >= ?1)
            AND NOT EXISTS (SELECT 1 FROM usage_batches WHERE agent = a.id)";
    let idle =
        db.query_all(sql, [floor_ms], |row| Ok((row.get(0)?, message::<Progress>(row, 1)?.heard_ms)))?;
    // One that has never been heard has only just connected.
    Ok(idle.into_iter().filter(|(_, heard_ms)| (1..floor_ms).contains(heard_ms)).map(|(id, _)| id).collect())
}

pub(super) fn delete_runs(db: &Connection, condition: &str, value: i64) -> Result<bool> {
    let sql = format!("SELECT id, key FROM runs WHERE {condition} LIMIT {ROWS_AT_ONCE}");
    let (ids, keys): (Vec<i64>, Vec<i64>) =
        db.query_all(&sql, [value], |row| <(i64, i64)>::try_from(row))?.into_iter().unzip();
    let (ids, contributions) = (List(ids), SumContributions::of(db, keys)?);
    output_runs::forget(db, &ids)?;
    db.execute("DELETE FROM tasks WHERE run IN (SELECT value FROM json_each(?))", [&ids])?;
    db.execute("DELETE FROM runs WHERE id IN (SELECT value FROM json_each(?))", [&ids])?;
    contributions.apply(db)?;
    Ok(ids.0.len() == ROWS_AT_ONCE)
}

fn delete_some(db: &Connection, table: &str, key: &str, condition: &str, value: i64) -> Result<bool> {
    let sql = format!(
        "DELETE FROM {table} WHERE ({key}) IN (SELECT {key} FROM {table} WHERE {condition} LIMIT {ROWS_AT_ONCE})"
    );
    Ok(db.execute(&sql, [value])? == ROWS_AT_ONCE)
}
