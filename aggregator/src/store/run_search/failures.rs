//! Finds crash loops.

use sidelight_proto::time::{from_ms, now_ms};
use sidelight_proto::v1::CrashLoop;

use crate::model::Result;
use crate::store::Store;
use crate::store::run_sums::class;

/// Crash loops that are known at once: those with the most failures.
pub(crate) const MAX_CRASH_LOOPS: usize = 10_000;
pub(crate) const CRASH_LOOP_SPAN_MS: i64 = 600_000;
const LEAST_FAILURES: u32 = 3;
/// A restart can begin before the failed run's executor has exited, or on an agent whose clock is behind.
const OVERLAP_MS: i64 = 3000;

/// Lately failed runs that share an executor id or an app.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Failures {
    pub(crate) framework_id: String,
    pub(crate) executor_id: String,
    pub(crate) app: String,
    pub(crate) count: u32,
    pub(crate) last_ms: i64,
    /// The row of the run that was stored last.
    pub(crate) newest_row: i64,
}

impl Failures {
    pub(crate) fn to_api(&self) -> CrashLoop {
        let Self { framework_id, executor_id, app, count, last_ms, .. } = self.clone();
        CrashLoop { framework_id, executor_id, app, failures: count, last_failure_at: Some(from_ms(last_ms)) }
    }
}

impl Store {
    /// The crash loops that are going on now, the worst first.
    ///
    /// An executor id, or an app under changing ones, is in a loop if one failed run lies between two others, and
    /// its failures are at least as many as its other new runs. Neither holds for a batch with a few bad tasks.
    pub(crate) async fn crash_loops(&self) -> Result<Vec<Failures>> {
        let sql = format!(
            "WITH failed_run AS (
                 SELECT id, framework_id, executor_id, coalesce(parent_key, key) AS family, started_at, ended_at,
                     max(ended_at - {OVERLAP_MS}, (started_at + ended_at) / 2) AS over_at
                 FROM runs INDEXED BY runs_by_failure WHERE failed = 1 AND ended_at >= ?1
             ), failure AS (
                 SELECT r.*, executor_id AS executor, '' AS app FROM failed_run r
                 UNION
                 SELECT r.*, '', t.app FROM failed_run r CROSS JOIN tasks t INDEXED BY tasks_by_run ON t.run = r.id
                 WHERE t.app <> ''
             ), placed AS (
                 SELECT failure.*, min(over_at) OVER same AS first_over_at, max(started_at) OVER same AS last_start
                 FROM failure WINDOW same AS (PARTITION BY framework_id, executor, app)
             ), repeated AS (
                 SELECT framework_id, executor, app, count(*) AS failures, max(ended_at) AS last_ms, max(id) AS newest
                 FROM placed GROUP BY framework_id, executor, app
                 HAVING CASE WHEN app = '' THEN count(DISTINCT family) ELSE count(DISTINCT executor_id) END >= ?2
                     AND max(CASE WHEN started_at >= first_over_at AND over_at <= last_start THEN 1 ELSE 0 END) = 1
             )
             SELECT * FROM repeated WHERE failures >= CASE WHEN app = '' THEN (
                 SELECT count(*) FROM runs r INDEXED BY runs_by_executor
                 WHERE r.executor_id = repeated.executor AND r.started_at >= ?1 AND r.framework_id = repeated.framework_id
                     AND r.parent_key IS NULL AND r.key NOT IN (SELECT family FROM failed_run)
             ) ELSE (
                 SELECT count(*) FROM tasks t INDEXED BY tasks_by_app CROSS JOIN runs r ON r.id = t.run
                 WHERE t.app = repeated.app AND t.run_class IN ({}) AND t.run_started_at >= ?1
                     AND r.framework_id = repeated.framework_id AND r.failed = 0
             ) END ORDER BY failures DESC LIMIT {MAX_CRASH_LOOPS}",
            class::list(class::LIVE..class::ENDED.end)
        );
        self.read(move |db| {
            db.query_all(&sql, (now_ms() - CRASH_LOOP_SPAN_MS, LEAST_FAILURES), |row| {
                let (framework_id, executor_id, app, count, last_ms, newest_row) = row.try_into()?;
                Ok(Failures { framework_id, executor_id, app, count, last_ms, newest_row })
            })
        })
        .await
    }
}
