//! A search as SQL. Users' text only ever goes into bound values.

use sidelight_proto::ingest::run_key;

use super::search::RunSearch;
use crate::store::runs::label_term;
use crate::store::sql::{ToSql, Value};

/// The values of one statement, gathered while its conditions are built.
pub(in crate::store) struct Sql<'a> {
    pub(super) search: &'a RunSearch,
    pub(in crate::store) values: Vec<Value<'a>>,
}

impl<'a> Sql<'a> {
    pub(in crate::store) fn new(search: &'a RunSearch) -> Self {
        Self { search, values: Vec::new() }
    }

    /// Names the parameters that will follow those bound so far.
    pub(super) fn later<const N: usize>(&self) -> [String; N] {
        std::array::from_fn(|index| format!("?{}", self.values.len() + 1 + index))
    }

    pub(in crate::store) fn bind(&mut self, value: Value<'a>) -> String {
        self.values.push(value);
        format!("?{}", self.values.len())
    }

    fn bind_all(&mut self, values: &'a [String]) -> Vec<String> {
        values.iter().map(|value| self.bind(value.to_sql())).collect()
    }

    /// What [`crate::model::selection::Selection::matches`] says, and the search's bounds, for the runs table
    /// called `r`.
    pub(in crate::store) fn matches(&mut self, r: &str) -> String {
        let search = self.search;
        let selector = &search.selection.selector;
        let mut all = vec![self.owner(r)];
        if !selector.agent.is_empty() {
            all.push(self.agent(r));
        }
        if !selector.executor.is_empty() {
            all.push(self.any(&format!("{r}.executor_id"), &selector.executor));
        }
        if !selector.run.is_empty() {
            all.push(self.run(r));
        }
        if search.selection.needs_task() {
            let index =
                if selector.task.is_empty() || search.prefixes { "tasks_by_run" } else { "tasks_by_id" };
            // PostgreSQL may answer an EXISTS by reading every such task of every run.
            all.push(format!(
                "(SELECT 1 FROM tasks t INDEXED BY {index} WHERE t.run = {r}.id AND {} LIMIT 1) IS NOT NULL",
                self.task()
            ));
        }
        if let Some(since) = search.since_ms {
            // A start that is learnt late can lie after the end.
            let since = self.bind(Value::Integer(since));
            all.push(format!(
                "({r}.ended_at IS NULL OR {r}.ended_at >= {since} OR {r}.started_at >= {since})"
            ));
        }
        if let Some(until) = search.until_ms {
            all.push(format!("{r}.started_at < {}", self.bind(Value::Integer(until))));
        }
        if let Some(live) = search.live {
            all.push(format!("{r}.ended_at IS {}", if live { "NULL" } else { "NOT NULL" }));
        }
        all.extend(search.failed.map(|failed| format!("{r}.failed = {}", i32::from(failed))));
        all.extend(Self::one_of(&format!("{r}.cause"), search.causes.iter().map(|cause| *cause as i32)));
        all.join(" AND ")
    }

    /// The column holds one of the numbers, if any are given.
    pub(in crate::store) fn one_of(column: &str, numbers: impl Iterator<Item = i32>) -> Option<String> {
        let list: Vec<_> = numbers.map(|number| number.to_string()).collect();
        (!list.is_empty()).then(|| format!("{column} IN ({})", list.join(", ")))
    }

    /// The framework, the role and the caller's token scope, for a table with `framework_id` and `role`.
    pub(super) fn owner(&mut self, r: &str) -> String {
        let selection = &self.search.selection;
        let mut all = vec!["TRUE".to_owned()];
        if !selection.selector.framework.is_empty() {
            all.push(format!("{r}.framework_id IN ({})", self.select_frameworks()));
        }
        if let Some(token_scope) = &selection.token_scope {
            let [ids, principals, roles] =
                [&token_scope.framework_ids, &token_scope.principals, &token_scope.roles]
                    .map(|values| self.bind_all(values).join(", "));
            all.push(format!(
                "({r}.framework_id IN ({ids}) OR {r}.role IN ({roles})
                  OR {r}.framework_id IN (SELECT framework_id FROM frameworks WHERE principal IN ({principals})))"
            ));
        }
        if !selection.selector.role.is_empty() {
            all.push(self.any(&format!("{r}.role"), &selection.selector.role));
        }
        all.join(" AND ")
    }

    /// A query for the ids of the frameworks that the selector names.
    pub(super) fn select_frameworks(&mut self) -> String {
        let selection = &self.search.selection;
        let by_id = self.any("framework_id", &selection.selector.framework);
        let by_name = self.any("name", &selection.framework_names);
        format!(
            "SELECT framework_id FROM frameworks WHERE {by_id} UNION SELECT framework_id FROM frameworks WHERE {by_name}"
        )
    }

    /// For a table with `agent_id` and `agent`.
    pub(super) fn agent(&mut self, r: &str) -> String {
        let agents = &self.search.selection.selector.agent;
        let (by_id, by_name) = (self.any(&format!("{r}.agent_id"), agents), self.any("hostname", agents));
        format!("({by_id} OR {r}.agent IN (SELECT id FROM agents WHERE {by_name}))")
    }

    pub(super) fn run(&mut self, r: &str) -> String {
        let ids = &self.search.selection.selector.run;
        if self.search.prefixes {
            return self.any(&format!("{r}.container_id"), ids);
        }
        let keys: Vec<_> = ids.iter().map(|id| self.bind(Value::Integer(run_key(id) as i64))).collect();
        format!("({r}.key IN ({keys}) OR {r}.parent_key IN ({keys}))", keys = keys.join(", "))
    }

    /// For the tasks table called `t`.
    fn task(&mut self) -> String {
        let selector = &self.search.selection.selector;
        let mut all = Vec::new();
        for (column, values) in [("t.task_id", &selector.task), ("t.app", &selector.app)] {
            if !values.is_empty() {
                all.push(self.any(column, values));
            }
        }
        if !selector.label.is_empty() {
            let has = |label: &String| {
                format!("instr(t.labels, {}) > 0", self.bind(Value::Text(label_term(label).into())))
            };
            all.push(format!("({})", selector.label.iter().map(has).collect::<Vec<_>>().join(" OR ")));
        }
        all.join(" AND ")
    }

    /// The column holds one of the values, or begins with one.
    pub(super) fn any(&mut self, column: &str, values: &'a [String]) -> String {
        let bound = self.bind_all(values);
        if !self.search.prefixes || bound.is_empty() {
            return format!("{column} IN ({})", bound.join(", "));
        }
        let ranges: Vec<_> =
            bound.iter().map(|p| format!("{column} BETWEEN {p} AND {p} || char(1114111)")).collect();
        format!("({})", ranges.join(" OR "))
    }
}
