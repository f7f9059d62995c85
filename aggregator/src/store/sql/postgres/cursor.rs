//! Fetches a large result a few rows at a time.

use tokio_postgres::Row;

use super::{Session, State, reply};
use crate::model::Result;
use crate::store::sql::value::Value;

/// The first fetch takes this many rows, and each later one up to four times as many as the last.
const FIRST_ROWS: usize = 16;
const MAX_ROWS: usize = 4096;
/// About the most that a later fetch takes.
const MAX_BYTES: usize = 4 << 20;

type Take<'a> = &'a mut dyn FnMut(&Row) -> Result<bool>;

impl Session {
    /// Gives `take` a query's rows for as long as it returns true. It may open further cursors meanwhile.
    pub(crate) fn stream(&self, sql: &str, values: Vec<Value>, take: Take) -> Result<()> {
        let name = format!("c{}", self.open_cursors.replace(self.open_cursors.get() + 1));
        let outcome = self.read_cursor(&name, sql, values, take);
        self.open_cursors.update(|open| open - 1);
        // A rollback closes it otherwise.
        if self.state.get() == State::InTransaction {
            self.defer(&format!("CLOSE {name}"));
        }
        outcome
    }

    fn read_cursor(&self, name: &str, sql: &str, values: Vec<Value>, take: Take) -> Result<()> {
        let (each, mut wanted) = ([values], FIRST_ROWS);
        let declare = self.prepare(&format!("DECLARE {name} NO SCROLL CURSOR FOR {sql}"), &each)?;
        let fetch = |rows: usize| format!("FETCH {rows} FROM {name}");
        let mut rows = self.query(async |client| {
            let (declared, first) = (reply(client, &declare, &each[0]), fetch(wanted));
            let (declared, rows) =
                futures_util::future::join(declared, client.query_typed(&first, &[])).await;
            declared.and(rows)
        })?;
        loop {
            for row in &rows {
                if !take(row)? {
                    return Ok(());
                }
            }
            if rows.len() < wanted {
                return Ok(());
            }
            let bytes = rows.iter().map(Row::raw_size_bytes).sum::<usize>().max(1);
            wanted = (rows.len() * MAX_BYTES / bytes).clamp(1, MAX_ROWS.min(4 * wanted));
            rows = self.query(async |client| client.query_typed(&fetch(wanted), &[]).await)?;
        }
    }
}
