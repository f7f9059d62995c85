//! What becomes of a run's output when the run gains a task, or is deleted.

use super::sql::{Connection, List};
use crate::model::Result;

/// Rows that `output_forgotten` keeps.
const MAX_FORGOTTEN: i64 = 10_000;

/// Gives each stream that the run had begun a naming for the task that has just been stored.
pub(super) fn note_late_task(db: &Connection, run_key: i64, task: i64) -> Result<()> {
    let late_tasks = db.execute(
        "INSERT INTO output_namings
         SELECT o.last_sequence + row_number() OVER (ORDER BY s.id), s.id, ?, s.size,
             CASE WHEN s.end_sequence IS NULL THEN 0 ELSE 1 END
         FROM output_streams s, output_state o
         WHERE s.run_key = ? AND (s.size > 0 OR s.end_sequence IS NOT NULL)",
        [task, run_key],
    )?;
    if late_tasks > 0 {
        db.execute("UPDATE output_state SET last_sequence = last_sequence + ?", [late_tasks as i64])?;
    }
    Ok(())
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
