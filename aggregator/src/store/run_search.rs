//! Finds runs by selector, adds them up, and finds crash loops.

use sidelight_proto::ingest::run_key;

use super::runs::{self, SELECT_RUNS};
use super::sql::{Connection, ToSql};
use super::{Result, Store};
use crate::run::Run;
use crate::selection::Selection;

/// Where a page ends: a run's start time and row.
pub(crate) type RunPlace = (i64, i64);

#[derive(Clone, Default)]
pub(crate) struct RunSearch {
    pub(crate) selection: Selection,
    /// Selector values match as prefixes.
    pub(crate) prefixes: bool,
    /// Only runs that had not ended before this time.
    pub(crate) since_ms: Option<i64>,
    /// Only runs that started before this time.
    pub(crate) until_ms: Option<i64>,
    pub(crate) live: Option<bool>,
}

/// Sums over the ended runs that match. Memory has fresher figures of the live ones.
#[derive(Debug, Default)]
pub(crate) struct Matches {
    pub(crate) ended: u32,
    pub(crate) failed: u32,
    pub(crate) oom_killed: u32,
    /// Runs whose parent did not match. The three fields after it are about these.
    pub(crate) counted: u32,
    pub(crate) measured: u32,
    pub(crate) exact: u32,
    pub(crate) cpu_nanos: f64,
    pub(crate) peak_rss_bytes: Option<f64>,
    pub(crate) peak_total_bytes: Option<f64>,
    pub(crate) live: Vec<LiveMatch>,
}

#[derive(Debug)]
pub(crate) struct LiveMatch {
    pub(crate) agent: i64,
    pub(crate) key: u64,
    pub(crate) counted: bool,
    pub(crate) cpu_nanos: Option<u64>,
    pub(crate) peak_rss_bytes: Option<u64>,
}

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
    /// Matching runs, newest first, from just after `after`.
    pub(crate) async fn find_runs(
        &self,
        search: RunSearch,
        after: Option<RunPlace>,
        limit: usize,
    ) -> Result<Vec<(RunPlace, Run)>> {
        self.read(move |db| find(db, &search, after, limit)).await
    }

    /// A page of runs and the sums over all pages, from one snapshot.
    pub(crate) async fn list_runs(
        &self,
        search: RunSearch,
        after: Option<RunPlace>,
        limit: usize,
    ) -> Result<(Vec<(RunPlace, Run)>, Matches)> {
        self.read(move |db| Ok((find(db, &search, after, limit)?, add_up(db, &search)?))).await
    }

    /// Executor ids, and apps under changing executor ids, with `least` failures since a time.
    pub(crate) async fn repeated_failures(&self, since_ms: i64, least: u32) -> Result<Vec<Failures>> {
        self.read(move |db| {
            let mut statement = db.prepare_cached(
                "SELECT framework_id, executor_id, '', count(*), max(ended_at) FROM runs INDEXED BY runs_by_failure
                 WHERE failed = 1 AND ended_at >= ?1 GROUP BY framework_id, executor_id
                 HAVING count(DISTINCT coalesce(parent_key, key)) >= ?2
                 UNION ALL
                 SELECT framework_id, '', app, count(DISTINCT r.id), max(ended_at)
                 FROM runs r INDEXED BY runs_by_failure CROSS JOIN tasks t ON t.run = r.id
                 WHERE failed = 1 AND ended_at >= ?1 AND app <> '' GROUP BY framework_id, app
                 HAVING count(DISTINCT executor_id) >= ?2
                 ORDER BY 4 DESC LIMIT 1000",
            )?;
            let found = statement.query_map((since_ms, least), |row| {
                let (framework_id, executor_id, app, count, last_ms) = row.try_into()?;
                Ok(Failures { framework_id, executor_id, app, count, last_ms })
            })?;
            found.collect()
        })
        .await
    }
}

pub(super) fn find(
    db: &Connection,
    search: &RunSearch,
    after: Option<RunPlace>,
    limit: usize,
) -> Result<Vec<(RunPlace, Run)>> {
    let mut sql = Sql { values: Vec::new(), prefixes: search.prefixes };
    let mut condition = sql.condition(search, "r");
    if let Some((started_at, id)) = after {
        condition += &format!(" AND (r.started_at, r.id) < ({}, {})", sql.bind(started_at), sql.bind(id));
    }
    let limit = sql.bind(limit as i64);
    let query =
        format!("{SELECT_RUNS} WHERE {condition} ORDER BY r.started_at DESC, r.id DESC LIMIT {limit}");
    let found = runs::load_all(db, &query, &sql.values[..])?;
    Ok(found.into_iter().map(|(id, run)| ((run.record.started_at_ms, id), run)).collect())
}

/// Counts matching runs without loading them, and stops at `limit`.
pub(super) fn count(db: &Connection, search: &RunSearch, limit: usize) -> Result<usize> {
    let mut sql = Sql { values: Vec::new(), prefixes: search.prefixes };
    let (condition, limit) = (sql.condition(search, "r"), sql.bind(limit as i64));
    let query = format!("SELECT count(*) FROM (SELECT 1 FROM runs r WHERE {condition} LIMIT {limit}) found");
    let count: i64 = db.prepare_cached(&query)?.query_row(&sql.values[..], |row| row.get(0))?;
    Ok(count as usize)
}

fn add_up(db: &Connection, search: &RunSearch) -> Result<Matches> {
    let mut sql = Sql { values: Vec::new(), prefixes: search.prefixes };
    let (run_matches, parent_matches) = (sql.condition(search, "r"), sql.condition(search, "p"));
    let mut statement = db.prepare_cached(&format!(
        "SELECT r.ended_at IS NULL,
             r.parent_key IS NULL OR NOT EXISTS (SELECT 1 FROM runs p WHERE p.key = r.parent_key AND {parent_matches}),
             r.cpu_nanos, r.peak_rss_bytes, r.peak_total_bytes, r.cpu_exact, r.failed, r.oom_killed, r.agent, r.key
         FROM runs r WHERE {run_matches}"
    ))?;
    let mut rows = statement.stream(&sql.values[..])?;
    let mut sums = Matches::default();
    while let Some(row) = rows.next()? {
        let count = |column| row.get::<Option<i64>>(column).map(|count| count.map(|count| count as u64));
        let raise = |peak: Option<f64>, bytes: Option<u64>| {
            bytes.map(|bytes| peak.unwrap_or(0.0).max(bytes as f64)).or(peak)
        };
        let (is_live, counted, cpu_nanos): (bool, bool, _) = (row.get(0)?, row.get(1)?, count(2)?);
        sums.peak_total_bytes = raise(sums.peak_total_bytes, count(4)?);
        sums.peak_rss_bytes = raise(sums.peak_rss_bytes, count(3)?);
        sums.oom_killed += row.get::<u32>(7)?;
        if is_live {
            let (agent, key) = (row.get(8)?, row.get::<i64>(9)? as u64);
            sums.live.push(LiveMatch { agent, key, counted, cpu_nanos, peak_rss_bytes: count(3)? });
            continue;
        }
        sums.ended += 1;
        sums.failed += row.get::<u32>(6)?;
        if counted {
            sums.counted += 1;
            sums.measured += u32::from(cpu_nanos.is_some());
            sums.exact += row.get::<u32>(5)?;
            sums.cpu_nanos += cpu_nanos.unwrap_or(0) as f64;
        }
    }
    Ok(sums)
}

/// Builds conditions. Users' text only ever goes into bound values.
struct Sql {
    values: Vec<Box<dyn ToSql>>,
    prefixes: bool,
}

impl Sql {
    fn bind(&mut self, value: impl ToSql + 'static) -> String {
        self.values.push(Box::new(value));
        format!("?{}", self.values.len())
    }

    fn bind_all(&mut self, values: &[String]) -> Vec<String> {
        values.iter().map(|value| self.bind(value.clone())).collect()
    }

    /// What [`Selection::matches`] says, and the search's bounds, for the runs table called `r`.
    fn condition(&mut self, search: &RunSearch, r: &str) -> String {
        let selector = &search.selection.selector;
        let mut all = vec!["TRUE".to_owned()];
        if !selector.framework.is_empty() {
            let by_id = self.any("framework_id", &selector.framework);
            let by_name = self.any("name", &search.selection.framework_names);
            all.push(format!(
                "{r}.framework_id IN (SELECT framework_id FROM frameworks WHERE {by_id} OR {by_name})"
            ));
        }
        if let Some(reach) = &search.selection.reach {
            let [ids, principals, roles] = [&reach.framework_ids, &reach.principals, &reach.roles]
                .map(|values| self.bind_all(values).join(", "));
            all.push(format!("({r}.framework_id IN ({ids}) OR {r}.role IN ({roles})
                  OR {r}.framework_id IN (SELECT framework_id FROM frameworks WHERE principal IN ({principals})))"));
        }
        if !selector.agent.is_empty() {
            let by_id = self.any(&format!("{r}.agent_id"), &selector.agent);
            let by_name = self.any("hostname", &selector.agent);
            all.push(format!("({by_id} OR {r}.agent IN (SELECT id FROM agents WHERE {by_name}))"));
        }
        for (column, values) in [("role", &selector.role), ("executor_id", &selector.executor)] {
            if !values.is_empty() {
                all.push(self.any(&format!("{r}.{column}"), values));
            }
        }
        if !selector.run.is_empty() && self.prefixes {
            all.push(self.any(&format!("{r}.container_id"), &selector.run));
        } else if !selector.run.is_empty() {
            let keys: Vec<_> = selector.run.iter().map(|id| self.bind(run_key(id) as i64)).collect();
            all.push(format!("({r}.key IN ({keys}) OR {r}.parent_key IN ({keys}))", keys = keys.join(", ")));
        }
        if search.selection.needs_task() {
            all.push(format!("{r}.id IN (SELECT run FROM tasks WHERE {})", self.task_condition(search)));
        }
        if let Some(since) = search.since_ms {
            all.push(format!("({r}.ended_at IS NULL OR {r}.ended_at >= {})", self.bind(since)));
        }
        if let Some(until) = search.until_ms {
            all.push(format!("{r}.started_at < {}", self.bind(until)));
        }
        if let Some(live) = search.live {
            all.push(format!("{r}.ended_at IS {}", if live { "NULL" } else { "NOT NULL" }));
        }
        all.join(" AND ")
    }

    fn task_condition(&mut self, search: &RunSearch) -> String {
        let selector = &search.selection.selector;
        let mut all = Vec::new();
        for (column, values) in [("task_id", &selector.task), ("app", &selector.app)] {
            if !values.is_empty() {
                all.push(self.any(column, values));
            }
        }
        if !selector.label.is_empty() {
            let has = |label: &String| format!("instr(labels, {}) > 0", self.bind(runs::label_term(label)));
            all.push(format!("({})", selector.label.iter().map(has).collect::<Vec<_>>().join(" OR ")));
        }
        all.join(" AND ")
    }

    /// The column holds one of the values, or begins with one.
    fn any(&mut self, column: &str, values: &[String]) -> String {
        let bound = self.bind_all(values);
        if !self.prefixes || bound.is_empty() {
            return format!("{column} IN ({})", bound.join(", "));
        }
        let ranges: Vec<_> =
            bound.iter().map(|p| format!("{column} BETWEEN {p} AND {p} || char(1114111)")).collect();
        format!("({})", ranges.join(" OR "))
    }
}
