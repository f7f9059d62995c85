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
//! [`Connection::execute_each`], [`Connection::query_each`] or a [`List`]. A query's whole result
//! is fetched at once, so give it a `LIMIT`, or use [`Statement::stream`] if it is large or may be
//! left early. A failed statement spoils the rest of its job: pass its error on.

pub(super) mod postgres;
mod sqlite;
mod transaction;
mod value;

use self::postgres::{Cursor, Session};
pub(super) use self::value::{List, Params, Row, ToSql, Value, params};
use super::Result;
use crate::model::error::StoreError;

/// Prepared statements that a connection keeps.
pub(super) const CACHED_STATEMENTS: usize = 256;

pub(crate) enum Connection {
    Sqlite(rusqlite::Connection),
    Postgres(Box<Session>),
}

pub(super) enum Statement<'c> {
    Sqlite(rusqlite::CachedStatement<'c>),
    /// It is prepared when its values' types are known.
    Postgres(&'c Session, String),
}

pub(super) struct Rows<'s>(Source<'s>);

enum Source<'s> {
    Sqlite(rusqlite::Rows<'s>),
    Postgres { fetched: Vec<tokio_postgres::Row>, taken: usize, rest: Option<Cursor<'s>> },
}

impl Connection {
    /// For what only the embedded store does.
    pub(super) fn as_sqlite(&self) -> Option<&rusqlite::Connection> {
        match self {
            Self::Sqlite(db) => Some(db),
            Self::Postgres(_) => None,
        }
    }

    pub(super) fn prepare_cached(&self, sql: &str) -> Result<Statement<'_>> {
        Ok(match self {
            Self::Sqlite(db) => Statement::Sqlite(db.prepare_cached(sql)?),
            Self::Postgres(session) => Statement::Postgres(session, sql.to_owned()),
        })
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
        self.prepare_cached(sql)?.execute(values)
    }

    /// Runs a statement for each set of values in order, all in one round trip. Gives the number of
    /// rows that each changed.
    pub(super) fn execute_each(
        &self,
        sql: &str,
        each: impl IntoIterator<Item: Params>,
    ) -> Result<Vec<usize>> {
        if let Self::Postgres(session) = self {
            return Ok(pipeline(session, sql, each)?.iter().map(|reply| reply.changed).collect());
        }
        let mut statement = self.prepare_cached(sql)?;
        each.into_iter().map(|values| statement.execute(values)).collect()
    }

    /// Runs a query for each set of values in order, all in one round trip. `take` gets each row
    /// with the position of the values that found it.
    pub(super) fn query_each(
        &self,
        sql: &str,
        each: impl IntoIterator<Item: Params>,
        mut take: impl FnMut(usize, &Row) -> Result<()>,
    ) -> Result<()> {
        if let Self::Postgres(session) = self {
            let mut replies = pipeline(session, sql, each)?.into_iter().enumerate();
            return replies
                .try_for_each(|(position, reply)| reply.rows.iter().try_for_each(|row| take(position, row)));
        }
        let mut statement = self.prepare_cached(sql)?;
        for (position, values) in each.into_iter().enumerate() {
            let mut rows = statement.query(values)?;
            while let Some(row) = rows.next()? {
                take(position, row)?;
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

impl Statement<'_> {
    /// Gives the number of rows that changed.
    pub(super) fn execute(&mut self, values: impl Params) -> Result<usize> {
        match self {
            Self::Sqlite(statement) => Ok(sqlite::bind(statement, &values)?.raw_execute()?),
            Self::Postgres(session, sql) => Ok(pipeline(session, sql, [values])?[0].changed),
        }
    }

    pub(super) fn query(&mut self, values: impl Params) -> Result<Rows<'_>> {
        Ok(Rows(match self {
            Self::Sqlite(statement) => Source::Sqlite(sqlite::bind(statement, &values)?.raw_query()),
            Self::Postgres(session, sql) => Source::Postgres {
                fetched: pipeline(session, sql, [values])?.remove(0).rows,
                taken: 0,
                rest: None,
            },
        }))
    }

    /// Like [`Self::query`] for a `SELECT`, but holds only a few rows at a time, and fetches none far
    /// past the last that is asked for.
    pub(super) fn stream(&mut self, values: impl Params) -> Result<Rows<'_>> {
        let Self::Postgres(session, sql) = self else { return self.query(values) };
        let (cursor, fetched) = Cursor::open(session, sql, values.values().collect())?;
        Ok(Rows(Source::Postgres { fetched, taken: 0, rest: Some(cursor) }))
    }

    pub(super) fn query_map<T, F: FnMut(&Row) -> Result<T>>(
        &mut self,
        values: impl Params,
        map: F,
    ) -> Result<Mapped<'_, F>> {
        Ok(Mapped { rows: self.query(values)?, map })
    }

    /// The first row, if there is one.
    pub(super) fn query_optional<T>(
        &mut self,
        values: impl Params,
        map: impl FnOnce(&Row) -> Result<T>,
    ) -> Result<Option<T>> {
        self.query(values)?.next()?.map(map).transpose()
    }

    /// The first row, which must exist.
    pub(super) fn query_row<T>(
        &mut self,
        values: impl Params,
        map: impl FnOnce(&Row) -> Result<T>,
    ) -> Result<T> {
        self.query_optional(values, map)?
            .ok_or_else(|| StoreError::Failed("the database lacks a row that it should have".into()))
    }

    pub(super) fn exists(&mut self, values: impl Params) -> Result<bool> {
        Ok(self.query(values)?.next()?.is_some())
    }
}

impl Rows<'_> {
    pub(super) fn next(&mut self) -> Result<Option<&Row<'_>>> {
        match &mut self.0 {
            Source::Sqlite(rows) => Ok(rows.next()?.map(|row| row as &Row)),
            Source::Postgres { fetched, taken, rest } => {
                if let Some(cursor) = rest.as_mut().filter(|_| *taken >= fetched.len()) {
                    (*fetched, *taken) = (cursor.fetch()?, 0);
                }
                *taken += 1;
                Ok(fetched.get(*taken - 1).map(|row| row as &Row))
            }
        }
    }
}

pub(super) struct Mapped<'s, F> {
    rows: Rows<'s>,
    map: F,
}

impl<T, F: FnMut(&Row) -> Result<T>> Iterator for Mapped<'_, F> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        self.rows.next().transpose().map(|row| (self.map)(row?))
    }
}
