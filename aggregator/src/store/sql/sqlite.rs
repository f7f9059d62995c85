//! Values and errors, to and from SQLite.

use rusqlite::ffi::SQLITE_IOERR_SHMSIZE;
use rusqlite::types::ValueRef;

use super::value::{Columns, Params, Value, unexpected};
use crate::model::{Result, StoreError};

pub(super) fn bind<'s, 'c>(
    statement: &'s mut rusqlite::Statement<'c>,
    values: &impl Params,
) -> Result<&'s mut rusqlite::Statement<'c>> {
    let values = values.values();
    if values.len() != statement.parameter_count() {
        return Err(rusqlite::Error::InvalidParameterCount(values.len(), statement.parameter_count()).into());
    }
    for (number, value) in (1usize..).zip(values) {
        match value {
            Value::Null => statement.raw_bind_parameter(number, ValueRef::Null),
            Value::Integer(integer) => statement.raw_bind_parameter(number, integer),
            Value::Real(real) => statement.raw_bind_parameter(number, real),
            Value::Text(text) => statement.raw_bind_parameter(number, &*text),
            Value::Blob(bytes) => statement.raw_bind_parameter(number, bytes),
            Value::Integers(list) => {
                statement.raw_bind_parameter(number, serde_json::json!(list).to_string())
            }
            Value::Texts(list) => statement.raw_bind_parameter(number, serde_json::json!(list).to_string()),
        }?;
    }
    Ok(statement)
}

impl Columns for rusqlite::Row<'_> {
    fn value(&self, column: usize) -> Result<Value<'_>> {
        Ok(match self.get_ref(column)? {
            ValueRef::Null => Value::Null,
            ValueRef::Integer(integer) => Value::Integer(integer),
            ValueRef::Real(real) => Value::Real(real),
            ValueRef::Text(text) => {
                Value::Text(str::from_utf8(text).map_err(|_| unexpected::<str>(column))?.into())
            }
            ValueRef::Blob(bytes) => Value::Blob(bytes),
        })
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(rusqlite::ErrorCode::DiskFull) => Self::Full,
            // This is how SQLite reports that the index of its log cannot grow.
            _ if error
                .sqlite_error()
                .is_some_and(|error| error.extended_code.get() == SQLITE_IOERR_SHMSIZE) =>
            {
                Self::Full
            }
            Some(rusqlite::ErrorCode::DatabaseCorrupt | rusqlite::ErrorCode::NotADatabase) => {
                Self::Damaged(format!("the database is damaged ({error}); restore it from a backup"))
            }
            _ => Self::Failed(format!("the database failed: {error}")),
        }
    }
}
