//! For tests: a way past the store's methods, to see or spoil what it holds.

use super::{Store, history_expiry};

impl Store {
    pub(crate) async fn run_sql(&self, sql: &str) {
        self.run_sql_with(sql, Vec::new()).await;
    }

    pub(crate) async fn run_sql_with(&self, sql: &str, values: Vec<i64>) {
        let sql = sql.to_owned();
        self.write(move |db| db.execute(&sql, &values[..])).await.unwrap();
    }

    /// `rows` is what follows `FROM`.
    pub(crate) async fn count_rows(&self, rows: &str) -> i64 {
        let sql = format!("SELECT count(*) FROM {rows}");
        self.read(move |db| db.query_row(&sql, [], |row| row.get(0))).await.unwrap()
    }

    pub(crate) async fn delete_all_runs(&self) {
        self.write(|db| history_expiry::delete_runs(db, "id > ?1", 0)).await.unwrap();
    }
}

impl Store {
    /// Makes its history that of a store which has only just been migrated to have costs.
    pub(crate) async fn forget_costs(&self) {
        let script = "DELETE FROM cost_sums; DELETE FROM cost_accounts;
            UPDATE history_blocks SET costed = CASE WHEN rolled = 1 THEN 1 ELSE -1 END";
        self.write(move |db| db.run_script(script)).await.unwrap();
    }
}
