//! Chooses where to look for a search's runs, and whether the sums can answer for them.

use super::condition::Sql;
use super::search::RunSearch;
use crate::model::Result;
use crate::store::run_sums::SumKind;
use crate::store::sql::{Connection, Row};

/// Runs that are looked up by their ids and then sorted. Past this, an index in order of time is used.
pub(super) const MAX_ROWS: usize = 10_000;
/// Frameworks, agents or apps whose indexes are merged. Past this, all runs are gone through.
const MAX_NAMES: usize = 200;

/// It holds every match, and may hold other runs.
pub(super) enum Source {
    Rows(Vec<i64>),
    Executors(Vec<String>),
    Failures,
    Index {
        kind: SumKind,
        names: Vec<String>,
        /// The names' sums, for the selected owners, hold just the summed runs that match.
        has_sums: bool,
    },
}

impl Source {
    pub(super) fn choose(db: &Connection, search: &RunSearch) -> Result<Self> {
        let (selection, is_exact) = (&search.selection, !search.prefixes);
        let (selector, token_scope) = (&selection.selector, selection.token_scope.as_deref());
        if let Some(rows) = rows(db, search)? {
            return Ok(Self::Rows(rows));
        }
        let are_few = |names: &[String]| is_exact && (1..=MAX_NAMES).contains(&names.len());
        if are_few(&selector.executor) {
            return Ok(Self::Executors(selector.executor.clone()));
        }
        // The values that are not of a run's owner.
        let others = selection.value_count() - selector.framework.len() - selector.role.len();
        if are_few(&selector.app) {
            // A run can be in the sums of two apps.
            return Ok(Self::Index {
                kind: SumKind::App,
                names: selector.app.clone(),
                has_sums: others == 1,
            });
        }
        if let Some(agents) = agent_ids(db, search)? {
            let has_sums = selection.value_count() == selector.agent.len()
                && token_scope.is_none()
                && agents.iter().all(|(_, is_whole)| *is_whole);
            let names = agents.into_iter().map(|(id, _)| id).collect();
            return Ok(Self::Index { kind: SumKind::Agent, names, has_sums });
        }
        if search.is_for_failures() {
            return Ok(Self::Failures);
        }
        if let Some(names) = framework_ids(db, search)? {
            return Ok(Self::Index { kind: SumKind::Framework, names, has_sums: others == 0 });
        }
        let has_sums = selection.value_count() == selector.role.len()
            && token_scope.is_none_or(|token_scope| {
                token_scope.framework_ids.is_empty() && token_scope.principals.is_empty()
            });
        Ok(Self::Index { kind: SumKind::All, names: vec![String::new()], has_sums })
    }
}

/// The runs with the selected ids, if they are few.
fn rows(db: &Connection, search: &RunSearch) -> Result<Option<Vec<i64>>> {
    let selector = &search.selection.selector;
    let mut queries = Vec::new();
    if !selector.run.is_empty() {
        let mut sql = Sql::new(search);
        queries.push((format!("SELECT id FROM runs r WHERE {}", sql.run("r")), sql));
    }
    for (select, column, values, is_wanted) in [
        ("SELECT run FROM tasks", "task_id", &selector.task, true),
        ("SELECT id FROM runs", "executor_id", &selector.executor, search.prefixes),
        ("SELECT run FROM tasks", "app", &selector.app, search.prefixes),
    ] {
        if is_wanted && !values.is_empty() {
            let mut sql = Sql::new(search);
            queries.push((format!("{select} WHERE {}", sql.any(column, values)), sql));
        }
    }
    queries
        .iter()
        .find_map(|(query, sql)| at_most(db, query, sql, MAX_ROWS, |row| row.get(0)).transpose())
        .transpose()
}

/// The agent ids of the selected hosts' runs, each with whether all runs under that id are selected.
fn agent_ids(db: &Connection, search: &RunSearch) -> Result<Option<Vec<(String, bool)>>> {
    if search.selection.selector.agent.is_empty() {
        return Ok(None);
    }
    let mut sql = Sql::new(search);
    let is_selected = sql.agent("i");
    let query = format!(
        "SELECT agent_id, min(CASE WHEN {is_selected} THEN 1 ELSE 0 END) FROM agent_ids i
         WHERE agent_id IN (SELECT agent_id FROM agent_ids i WHERE {is_selected}) GROUP BY agent_id"
    );
    at_most(db, &query, &sql, MAX_NAMES, |row| row.try_into())
}

/// The frameworks that the selector names, or else that the caller is limited to.
fn framework_ids(db: &Connection, search: &RunSearch) -> Result<Option<Vec<String>>> {
    let selection = &search.selection;
    if !selection.selector.framework.is_empty() {
        let mut sql = Sql::new(search);
        return at_most(db, &sql.select_frameworks(), &sql, MAX_NAMES, |row| row.get(0));
    }
    let reached = &selection.visible_frameworks;
    let is_limited = selection.token_scope.is_some() && !selection.is_limited_by_role();
    Ok((is_limited && reached.len() <= MAX_NAMES).then(|| reached.iter().cloned().collect()))
}

fn at_most<T>(
    db: &Connection,
    query: &str,
    sql: &Sql,
    most: usize,
    read: impl FnMut(&Row) -> Result<T>,
) -> Result<Option<Vec<T>>> {
    let found: Vec<_> = db.query_all(&format!("{query} LIMIT {}", most + 1), sql.values.as_slice(), read)?;
    Ok((found.len() <= most).then_some(found))
}
