//! What becomes of a run's output when the run gains a task, or is deleted.

use super::sql::{Connection, List};
use crate::model::Result;

/// Rows that `output_forgotten` keeps.
const MAX_FORGOTTEN: i64 = 10_000;

/// Gives each stream that a run had begun a naming for each task that has just been stored. A task is
/// given as its run's row and its id.
pub(super) fn note_late_tasks<'a>(
    db: &Connection,
    tasks: impl IntoIterator<Item = (i64, &'a str)>,
) -> Result<()> {
    let sql = "SELECT t.id, s.id, s.size, s.end_sequence IS NOT NULL
         FROM tasks t CROSS JOIN runs r ON r.id = t.run CROSS JOIN output_streams s ON s.run_key = r.key
         WHERE t.run = ? AND t.task_id = ? AND (s.size > 0 OR s.end_sequence IS NOT NULL)";
    let mut namings: Vec<(i64, i64, i64, bool)> = Vec::new();
    db.query_each(sql, tasks, |_, row| row.try_into().map(|naming| namings.push(naming)))?;
    if namings.is_empty() {
        return Ok(());
    }
    namings.sort_unstable();
    let (sql, count) = (
        "UPDATE output_state SET last_sequence = last_sequence + ? RETURNING last_sequence",
        namings.len() as i64,
    );
    let first = db.query_row(sql, [count], |row| row.get::<i64>(0))? - count + 1;
    let rows = (first..)
        .zip(namings)
        .map(|(sequence, (task, stream, size, ended))| (sequence, stream, task, size, ended));
    db.execute_set("INSERT INTO output_namings VALUES (?, ?, ?, ?, ?)", rows).map(drop)
}

/// Deletes the streams of runs that are about to be deleted, and notes whose they were. Sealing and
/// expiry drop the chunks and segments that this leaves without a stream.
pub(super) fn forget(db: &Connection, runs: &List<i64>) -> Result<()> {
    let of_runs = "runs r CROSS JOIN output_streams s ON s.run_key = r.key";
    let chosen = "r.id IN (SELECT value FROM json_each(?))";
    let note = format!(
        "INSERT INTO output_forgotten
         SELECT max(s.last_sequence), r.framework_id, coalesce(f.name, ''), coalesce(f.principal, ''), r.role
         FROM {of_runs} LEFT JOIN frameworks f ON f.framework_id = r.framework_id
         WHERE {chosen} AND s.last_sequence IS NOT NULL GROUP BY r.framework_id, f.name, f.principal, r.role
         ON CONFLICT (framework_id, role) DO UPDATE SET sequence = max(output_forgotten.sequence, excluded.sequence)"
    );
    if db.execute(&note, [runs])? > 0 {
        db.execute(
            "UPDATE output_state SET forgotten_sequence = max(forgotten_sequence,
                 coalesce((SELECT sequence FROM output_forgotten ORDER BY sequence DESC LIMIT 1 OFFSET ?), 0))",
            [MAX_FORGOTTEN],
        )?;
        db.execute(
            "DELETE FROM output_forgotten WHERE sequence <= (SELECT forgotten_sequence FROM output_state)",
            [],
        )?;
    }
    for (table, stream) in [("output_namings", "stream"), ("output_streams", "id")] {
        let sql =
            format!("DELETE FROM {table} WHERE {stream} IN (SELECT s.id FROM {of_runs} WHERE {chosen})");
        db.execute(&sql, [runs])?;
    }
    Ok(())
}
