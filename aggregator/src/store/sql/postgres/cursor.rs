//! Fetches a large result a few rows at a time.

use tokio_postgres::Row;

use super::{QUERY_TIMEOUT, Session, State, reply};
use crate::store::Result;
use crate::store::sql::value::Value;

/// The first fetch takes this many rows, and each later one up to four times as many as the last.
const FIRST_ROWS: usize = 16;
const MAX_ROWS: usize = 4096;
/// About the most that a later fetch takes.
const MAX_BYTES: usize = 4 << 20;

pub(in crate::store::sql) struct Cursor<'s> {
    session: &'s Session,
    number: u32,
    /// For the next fetch. It is 0 at the end.
    rows: usize,
}

impl<'s> Cursor<'s> {
    /// Gives the first rows too.
    pub(in crate::store::sql) fn open(
        session: &'s Session,
        sql: &str,
        values: Vec<Value>,
    ) -> Result<(Self, Vec<Row>)> {
        let (number, each) = (session.cursors.get().trailing_ones(), [values]);
        let declare = session.prepare(&format!("DECLARE c{number} NO SCROLL CURSOR FOR {sql}"), &each)?;
        session.cursors.update(|open| open | 1 << number);
        let mut cursor = Self { session, number, rows: FIRST_ROWS };
        let fetch = cursor.command();
        let rows = session.wait(QUERY_TIMEOUT, async |client| {
            let declared = reply(client, &declare, &each[0]);
            let (declared, rows) =
                futures_util::future::join(declared, client.query_typed(&fetch, &[])).await;
            declared.and(rows)
        })?;
        cursor.note(&rows);
        Ok((cursor, rows))
    }

    /// No rows mean the end.
    pub(in crate::store::sql) fn fetch(&mut self) -> Result<Vec<Row>> {
        if self.rows == 0 {
            return Ok(Vec::new());
        }
        let rows = self
            .session
            .wait(QUERY_TIMEOUT, async |client| client.query_typed(&self.command(), &[]).await)?;
        self.note(&rows);
        Ok(rows)
    }

    fn command(&self) -> String {
        format!("FETCH {} FROM c{}", self.rows, self.number)
    }

    fn note(&mut self, rows: &[Row]) {
        let bytes = rows.iter().map(Row::raw_size_bytes).sum::<usize>().max(1);
        let next = (rows.len() * MAX_BYTES / bytes).clamp(1, MAX_ROWS.min(4 * self.rows));
        self.rows = if rows.len() < self.rows { 0 } else { next };
    }
}

impl Drop for Cursor<'_> {
    fn drop(&mut self) {
        self.session.cursors.update(|open| open & !(1 << self.number));
        // A rollback closes it otherwise.
        if self.session.state.get() == State::InTransaction {
            self.session.defer(&format!("CLOSE c{}", self.number));
        }
    }
}
