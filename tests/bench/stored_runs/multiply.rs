//! Copies a stopped store's ended runs to earlier days, far faster than they could be reported.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use prost::Message;
use rusqlite::types::Value;
use rusqlite::{Connection, Statement, ToSql};
use sidelight_proto::ingest::run_key;

use super::seed::{DAY_MS, Seed};

/// The widest buckets of `run_sums`.
const WIDEST_MS: i64 = 32 * DAY_MS;

/// Leaves the seed's ended runs on each of so many days.
pub(super) fn multiply(database: &Path, seed: &Seed, days: i64) -> Result<()> {
    let db = Connection::open(database)?;
    db.execute_batch(
        "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -262144; PRAGMA threads = 2;
         BEGIN",
    )?;
    let set_aside: Vec<(String, String)> = db
        .prepare(
            "SELECT format('DROP %s %s', type, name), sql FROM sqlite_schema
             WHERE tbl_name IN ('runs', 'tasks') AND type IN ('index', 'trigger') AND sql IS NOT NULL",
        )?
        .query_map([], |row| row.try_into())?
        .collect::<Result<_, _>>()?;
    set_aside.iter().try_for_each(|(drop, _)| db.execute_batch(drop))?;
    copy_runs(&db, seed, days)?;
    copy_sums(&db, days)?;
    set_aside.iter().try_for_each(|(_, create)| db.execute_batch(create))?;
    db.execute_batch("COMMIT; PRAGMA journal_mode = WAL")?;
    // Otherwise the kernel would write it out during the measurements.
    Ok(std::fs::File::open(database)?.sync_all()?)
}

fn copy_runs(db: &Connection, seed: &Seed, days: i64) -> Result<()> {
    let mut runs = Copier::new(db, "runs", "container_id")?;
    let mut tasks = Copier::new(db, "tasks", "task_id")?;
    let ended = seed.runs.iter().rev().filter(|run| run.ended_ms.is_some());
    let ended: Vec<_> = ended.map(|run| (run, run.container_id(0), run.task_id(0))).collect();
    for days_back in (1..days).rev() {
        for (run, container_id, task_id) in &ended {
            let mut record = run.record(days_back);
            let task = record.tasks.remove(0);
            runs.copy(
                container_id,
                &[
                    ("key", &(run_key(&record.container_id) as i64)),
                    ("container_id", &record.container_id),
                    ("executor_id", &record.executor_id),
                    ("started_at", &record.started_at_ms),
                    ("ended_at", &task.ended_at_ms),
                    ("record", &record.encode_to_vec()),
                ],
            )?;
            tasks.copy(
                task_id,
                &[
                    ("run", &db.last_insert_rowid()),
                    ("task_id", &task.task_id),
                    ("run_started_at", &record.started_at_ms),
                    ("record", &task.encode_to_vec()),
                ],
            )?;
        }
    }
    Ok(())
}

/// Buckets of up to a day move with their runs. The widest are added up from the days.
fn copy_sums(db: &Connection, days: i64) -> Result<()> {
    let counts = ["runs", "failed", "oom_killed", "counted", "measured", "exact", "cpu_seconds", "cpu_nanos"];
    let mut figures = counts.map(|column| (column, "sum")).to_vec();
    figures.extend([("peak_rss_bytes", "max"), ("peak_total_bytes", "max")]);
    let names = figures.iter().map(|(column, _)| *column).collect::<Vec<_>>().join(", ");
    let sums = figures.iter().map(|(column, how)| format!("{how}({column})")).collect::<Vec<_>>().join(", ");
    let insert =
        format!("INSERT INTO run_sums (kind, name, width_ms, start_ms, framework_id, role, {names})");
    Ok(db.execute_batch(&format!(
        "CREATE TEMP TABLE seed_sums AS SELECT * FROM run_sums WHERE width_ms <= {DAY_MS};
         DELETE FROM run_sums;
         WITH RECURSIVE days (back) AS (SELECT 0 UNION ALL SELECT back + 1 FROM days WHERE back + 1 < {days})
         {insert} SELECT kind, name, width_ms, start_ms - back * {DAY_MS}, framework_id, role, {sums}
             FROM seed_sums, days GROUP BY 1, 2, 3, 4, 5, 6;
         {insert} SELECT kind, name, {WIDEST_MS}, start_ms - start_ms % {WIDEST_MS}, framework_id, role, {sums}
             FROM run_sums WHERE width_ms = {DAY_MS} GROUP BY 1, 2, 3, 4, 5, 6;"
    ))?)
}

/// Adds rows to a table that differ in a few columns from those that it began with.
struct Copier<'a> {
    insert: Statement<'a>,
    columns: Vec<String>,
    originals: HashMap<String, Vec<Value>>,
}

impl<'a> Copier<'a> {
    fn new(db: &'a Connection, table: &str, named_by: &str) -> Result<Self> {
        let columns: Vec<String> = db
            .prepare("SELECT name FROM pragma_table_info(?) WHERE name <> 'id'")?
            .query_map([table], |row| row.get(0))?
            .collect::<Result<_, _>>()?;
        let (names, marks) = (columns.join(", "), vec!["?"; columns.len()].join(", "));
        let originals = db
            .prepare(&format!("SELECT {named_by}, {names} FROM {table}"))?
            .query_map([], |row| {
                Ok((row.get(0)?, (1..=columns.len()).map(|index| row.get(index)).collect::<Result<_, _>>()?))
            })?
            .collect::<Result<_, _>>()?;
        let insert = db.prepare(&format!("INSERT INTO {table} ({names}) VALUES ({marks})"))?;
        Ok(Self { insert, columns, originals })
    }

    fn copy(&mut self, original: &str, changes: &[(&str, &dyn ToSql)]) -> Result<()> {
        let values = self.originals.get(original).with_context(|| format!("{original} was not stored"))?;
        let values = self.columns.iter().zip(values).map(|(column, value)| {
            changes
                .iter()
                .find(|(changed, _)| changed == column)
                .map_or(value as &dyn ToSql, |change| change.1)
        });
        self.insert.execute(rusqlite::params_from_iter(values))?;
        Ok(())
    }
}
