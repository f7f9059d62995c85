//! Finds crash loops.

use crate::model::Result;
use crate::store::Store;

/// Crash loops that are known at once: those with the most failures.
pub(crate) const MAX_CRASH_LOOPS: usize = 10_000;

/// Lately failed runs that share an executor id or an app.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Failures {
    pub(crate) framework_id: String,
    pub(crate) executor_id: String,
    pub(crate) app: String,
    pub(crate) count: u32,
    pub(crate) last_ms: i64,
}

impl Store {
    /// Executor ids, and apps under changing executor ids, with `least` failures since a time.
    pub(crate) async fn repeated_failures(&self, since_ms: i64, least: u32) -> Result<Vec<Failures>> {
        self.read(move |db| {
            let sql = format!(
                "SELECT framework_id, executor_id, '', count(*), max(ended_at) FROM runs INDEXED BY runs_by_failure
                 WHERE failed = 1 AND ended_at >= ?1 GROUP BY framework_id, executor_id
                 HAVING count(DISTINCT coalesce(parent_key, key)) >= ?2
                 UNION ALL
                 SELECT framework_id, '', app, count(DISTINCT r.id), max(ended_at)
                 FROM runs r INDEXED BY runs_by_failure CROSS JOIN tasks t ON t.run = r.id
                 WHERE failed = 1 AND ended_at >= ?1 AND app <> '' GROUP BY framework_id, app
                 HAVING count(DISTINCT executor_id) >= ?2
                 ORDER BY 4 DESC LIMIT {MAX_CRASH_LOOPS}"
            );
            db.query_all(&sql, (since_ms, least), |row| {
                let (framework_id, executor_id, app, count, last_ms) = row.try_into()?;
                Ok(Failures { framework_id, executor_id, app, count, last_ms })
            })
        })
        .await
    }
}
