//! A thin, blocking layer over SQLite and PostgreSQL, so that each query is written once.
//!
//! # The dialect
//!
//! SQLite runs a query as it is written. For PostgreSQL these, and only these, are rewritten:
//!
//! | Written | Meaning |
//! |---|---|
//! | `?`, `?1` | A parameter. It has the type of its value, so only a lone `? IS NULL` needs a `CAST`. |
//! | `max(a, b)`, `min(a, b)` | The greater and the lesser. Neither may be NULL. |
//! | `instr(text, part)`, `char(code)` | As in SQLite. |
//! | `x IN (SELECT value FROM json_each(?))` | `x` is in a list, which is bound as a [`List`]. |
//! | `x IN ()`, `x''` | False, and the empty blob. |
//! | `CROSS JOIN … ON`, `INDEXED BY i`, `NOT INDEXED` | Hints for SQLite's planner. A `CROSS JOIN` needs its `ON`. |
//! | `INTEGER`, `REAL`, `BLOB`, `TEXT` | 64-bit numbers, bytes, and text that compares byte by byte. |
//! | `id INTEGER PRIMARY KEY`, `AUTOINCREMENT` | Numbered if left out. No other primary key is. |
//! | `STRICT`, `WITHOUT ROWID` | Nothing. |
//!
//! All else must be valid on both:
//!
//! - A truth is stored and bound as 0 or 1. Test it with `failed = 1`, and store or add up a
//!   condition with `CASE WHEN … THEN 1 ELSE 0 END`. Either reads as a `bool` or a number.
//! - An upsert is `ON CONFLICT (columns) DO UPDATE`, and names the old row's columns with its table.
//!   There is no `REPLACE`, `OR IGNORE`, `rowid`, `iif` or trigger.
//! - A subquery in `FROM` has a name, a column's name follows `AS`, and `GROUP BY` lists every plain
//!   column. Rows have no order without `ORDER BY`, where NULL sorts differently on the two.
//! - A subquery that stands for one value needs `LIMIT 1` if there could be more.
//! - Text may hold any character, NUL too. An index entry must stay under 2,700 bytes.
//! - `sum` of integers reads as an `i64`, and fails past that. `CAST(x AS REAL)` avoids it.
//!
//! # What PostgreSQL costs
//!
//! Each statement is a round trip, so a loop over many values belongs in
//! [`Connection::execute_set`] or a [`List`]. [`Connection::execute_each`] and [`Connection::query_each`] take
//! one round trip too, but several times the server's CPU. A query's whole result
//! is fetched at once, so give it a `LIMIT`, or use [`Connection::stream`] if it is large or may be
//! left early. A failed statement spoils the rest of its job: pass its error on.

pub(super) mod postgres;
mod sqlite;
mod transaction;
mod value;

use std::sync::Arc;

use self::postgres::Session;
use self::postgres::server::Server;
pub(super) use self::value::{List, Params, Row, ToSql, Value};
use crate::model::{Result, StoreError};

pub(crate) enum Connection {
    Sqlite(rusqlite::Connection),
    Postgres(Box<Session>),
}

impl Connection {
    /// It connects when it is first used.
    pub(super) fn postgres(server: &Arc<Server>) -> Result<Self> {
        Ok(Self::Postgres(Box::new(Session::new(server.clone())?)))
    }

    /// For what only the embedded store does.
    pub(super) fn as_sqlite(&self) -> Option<&rusqlite::Connection> {
        match self {
            Self::Sqlite(db) => Some(db),
            Self::Postgres(_) => None,
        }
    }

    /// Runs statements that take no values.
    pub(super) fn run_script(&self, script: &str) -> Result<()> {
        match self {
            Self::Sqlite(db) => Ok(db.execute_batch(script)?),
            Self::Postgres(session) => session.run_script(script),
        }
    }

    /// Gives the number of rows that changed.
    pub(super) fn execute(&self, sql: &str, values: impl Params) -> Result<usize> {
        Ok(self.execute_each(sql, [values])?[0])
    }

    /// The first row, if there is one.
    pub(super) fn query_optional<T>(
        &self,
        sql: &str,
        values: impl Params,
        map: impl FnOnce(&Row) -> Result<T>,
    ) -> Result<Option<T>> {
        let (mut map, mut found) = (Some(map), None);
        self.query_while(sql, [values], &mut |_, row| {
            found = map.take().map(|map| map(row)).transpose()?;
            Ok(false)
        })?;
        Ok(found)
    }

    /// The first row, which must exist.
    pub(super) fn query_row<T>(
        &self,
        sql: &str,
        values: impl Params,
        map: impl FnOnce(&Row) -> Result<T>,
    ) -> Result<T> {
        let lacking = || StoreError::Failed("the database lacks a row that it should have".into());
        self.query_optional(sql, values, map)?.ok_or_else(lacking)
    }

    pub(super) fn query_all<T>(
        &self,
        sql: &str,
        values: impl Params,
        mut map: impl FnMut(&Row) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut all = Vec::new();
        self.for_each(sql, values, |row| map(row).map(|item| all.push(item)))?;
        Ok(all)
    }

    pub(super) fn for_each(
        &self,
        sql: &str,
        values: impl Params,
        mut take: impl FnMut(&Row) -> Result<()>,
    ) -> Result<()> {
        self.query_each(sql, [values], |_, row| take(row))
    }

    /// Gives `take` the rows of a `SELECT` for as long as it returns true. Only a few rows are held at a
    /// time, and none is fetched far past the last that is taken.
    pub(super) fn stream(
        &self,
        sql: &str,
        values: impl Params,
        mut take: impl FnMut(&Row) -> Result<bool>,
    ) -> Result<()> {
        match self {
            Self::Sqlite(_) => self.query_while(sql, [values], &mut |_, row| take(row)),
            Self::Postgres(session) => session.stream(sql, values.values().collect(), &mut |row| take(row)),
        }
    }

    pub(super) fn exists(&self, sql: &str, values: impl Params) -> Result<bool> {
        Ok(self.query_optional(sql, values, |_| Ok(()))?.is_some())
    }

    pub(super) fn has_table(&self, name: &str) -> Result<bool> {
        let sql = match self {
            Self::Sqlite(_) => "SELECT 1 FROM sqlite_schema WHERE name = ?",
            Self::Postgres(_) => {
                "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = ?"
            }
        };
        self.exists(sql, [name])
    }

    /// Runs a statement for each set of values in order, all in one round trip. Gives the number of
    /// rows that each changed.
    pub(super) fn execute_each(
        &self,
        sql: &str,
        each: impl IntoIterator<Item: Params>,
    ) -> Result<Vec<usize>> {
        match self {
            Self::Sqlite(db) => {
                let mut statement = db.prepare_cached(sql)?;
                each.into_iter()
                    .map(|values| Ok(sqlite::bind(&mut statement, &values)?.raw_execute()?))
                    .collect()
            }
            Self::Postgres(session) => {
                Ok(pipeline(session, sql, each)?.iter().map(|reply| reply.changed).collect())
            }
        }
    }

    /// Runs an `INSERT … VALUES (…)` or an `UPDATE … WHERE …` for each set of values, as one statement on PostgreSQL.
    /// So no two may be for the same row or depend on one another, and `ON CONFLICT` takes its values from
    /// `excluded`. Gives the number of rows that changed.
    pub(super) fn execute_set(&self, sql: &str, rows: impl IntoIterator<Item: Params>) -> Result<usize> {
        match self {
            Self::Sqlite(_) => Ok(self.execute_each(sql, rows)?.into_iter().sum()),
            Self::Postgres(session) => Ok(as_set(session, sql, rows)?.map_or(0, |reply| reply.changed)),
        }
    }

    /// Like [`Self::execute_set`], with `RETURNING`. The rows come back in any order.
    pub(super) fn query_set(
        &self,
        sql: &str,
        rows: impl IntoIterator<Item: Params>,
        mut take: impl FnMut(&Row) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::Sqlite(_) => self.query_each(sql, rows, |_, row| take(row)),
            Self::Postgres(session) => {
                as_set(session, sql, rows)?.iter().flat_map(|reply| &reply.rows).try_for_each(|row| take(row))
            }
        }
    }

    /// Runs a query for each set of values in order, all in one round trip. `take` gets each row
    /// with the position of the values that found it.
    pub(super) fn query_each(
        &self,
        sql: &str,
        each: impl IntoIterator<Item: Params>,
        mut take: impl FnMut(usize, &Row) -> Result<()>,
    ) -> Result<()> {
        self.query_while(sql, each, &mut |position, row| take(position, row).map(|()| true))
    }

    fn query_while(
        &self,
        sql: &str,
        each: impl IntoIterator<Item: Params>,
        take: &mut dyn FnMut(usize, &Row) -> Result<bool>,
    ) -> Result<()> {
        match self {
            Self::Sqlite(db) => {
                let mut statement = db.prepare_cached(sql)?;
                for (position, values) in each.into_iter().enumerate() {
                    let mut rows = sqlite::bind(&mut statement, &values)?.raw_query();
                    while rows.next()?.map_or(Ok(false), |row| take(position, row))? {}
                }
            }
            Self::Postgres(session) => {
                for (position, reply) in pipeline(session, sql, each)?.iter().enumerate() {
                    let mut rows = reply.rows.iter();
                    while rows.next().map_or(Ok(false), |row| take(position, row))? {}
                }
            }
        }
        Ok(())
    }
}

fn pipeline(
    session: &Session,
    sql: &str,
    each: impl IntoIterator<Item: Params>,
) -> Result<Vec<postgres::Reply>> {
    let each: Vec<_> = each.into_iter().collect();
    session.run(sql, &each.iter().map(|values| values.values().collect()).collect::<Vec<_>>())
}

fn as_set(
    session: &Session,
    sql: &str,
    rows: impl IntoIterator<Item: Params>,
) -> Result<Option<postgres::Reply>> {
    let rows: Vec<_> = rows.into_iter().collect();
    session.run_set(sql, &rows.iter().map(|values| values.values().collect()).collect::<Vec<_>>())
}
