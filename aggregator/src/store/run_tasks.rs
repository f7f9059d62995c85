//! Reads the tasks of one run, of which there can be far more than are loaded with it.

use sidelight_proto::ingest::v1::TaskRecord;

use super::Store;
use super::columns::message;
use super::runs::label_term;
use super::sql::Value;
use crate::model::{Result, Selection};

const PAGE_ROWS: usize = 5000;
const TASKS_OF_RUN: &str = "FROM runs r CROSS JOIN tasks t ON t.run = r.id WHERE r.key = ?";

impl Store {
    /// The next page of a run's tasks, each with its row, in the order in which they were stored.
    pub(crate) async fn tasks_after(&self, run_key: u64, row: i64) -> Result<Vec<(i64, TaskRecord)>> {
        self.read(move |db| {
            // With `ended` given, the run's index leads straight to the newer rows.
            let sql = format!(
                "SELECT t.id, t.record {TASKS_OF_RUN} AND t.ended IN (0, 1) AND t.id > ? ORDER BY t.id LIMIT {PAGE_ROWS}"
            );
            db.query_all(&sql, (run_key as i64, row), |row| Ok((row.get(0)?, message(row, 1)?)))
        })
        .await
    }

    /// Up to `limit` of the run's tasks that are selected.
    pub(crate) async fn selected_tasks(
        &self,
        run_key: u64,
        selection: Selection,
        limit: usize,
    ) -> Result<Vec<TaskRecord>> {
        self.read(move |db| {
            let selector = &selection.selector;
            let mut sql = format!("SELECT t.record {TASKS_OF_RUN}");
            let mut values = vec![Value::Integer(run_key as i64)];
            for (column, wanted) in [("task_id", &selector.task), ("app", &selector.app)] {
                if !wanted.is_empty() {
                    sql += &format!(" AND t.{column} IN (SELECT value FROM json_each(?))");
                    values.push(Value::Texts(wanted));
                }
            }
            // Several labels are left to the check of each record below.
            if let [label] = &selector.label[..] {
                sql += " AND instr(t.labels, ?) > 0";
                values.push(Value::Text(label_term(label).into()));
            }
            let mut found = Vec::new();
            db.stream(&sql, &values[..], |row| {
                found.extend(Some(message(row, 0)?).filter(|task| selection.matches_task(task)));
                Ok(found.len() < limit)
            })?;
            found.truncate(limit);
            Ok(found)
        })
        .await
    }
}
