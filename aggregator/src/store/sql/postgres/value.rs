//! Values, to and from PostgreSQL.
//!
//! Its text cannot hold NUL. So NUL is stored as the bytes 1, 1 and the byte 1 as 1, 2, which keeps
//! the order of texts and their prefixes.

use std::borrow::Cow;
use std::error::Error;

use bytes::BytesMut;
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};

use crate::model::{Result, StoreError};
use crate::store::sql::value::{Columns, Value};
use crate::store::url::root_cause;

type Coded<T> = Result<T, Box<dyn Error + Sync + Send>>;

/// NULL has no type, and fits any.
pub(super) fn type_of(value: &Value) -> Option<Type> {
    match value {
        Value::Null => None,
        Value::Integer(_) => Some(Type::INT8),
        Value::Real(_) => Some(Type::FLOAT8),
        Value::Text(_) => Some(Type::TEXT),
        Value::Blob(_) => Some(Type::BYTEA),
        Value::Integers(_) => Some(Type::INT8_ARRAY),
        Value::Texts(_) => Some(Type::TEXT_ARRAY),
    }
}

impl ToSql for Value<'_> {
    fn to_sql(&self, kind: &Type, out: &mut BytesMut) -> Coded<IsNull> {
        match self {
            Value::Null => Ok(IsNull::Yes),
            Value::Integer(integer) => integer.to_sql_checked(kind, out),
            Value::Real(real) => real.to_sql_checked(kind, out),
            Value::Text(text) => escape(text).to_sql_checked(kind, out),
            Value::Blob(bytes) => bytes.to_sql_checked(kind, out),
            Value::Integers(list) => list.to_sql_checked(kind, out),
            Value::Texts(list) => {
                list.iter().map(|text| escape(text)).collect::<Vec<_>>().to_sql_checked(kind, out)
            }
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl<'a> FromSql<'a> for Value<'a> {
    fn from_sql(kind: &Type, raw: &'a [u8]) -> Coded<Self> {
        Ok(match *kind {
            Type::INT8 => Value::Integer(i64::from_sql(kind, raw)?),
            Type::INT4 => Value::Integer(i32::from_sql(kind, raw)?.into()),
            Type::BOOL => Value::Integer(bool::from_sql(kind, raw)?.into()),
            Type::FLOAT8 => Value::Real(f64::from_sql(kind, raw)?),
            Type::NUMERIC => Value::Integer(whole_number(raw).ok_or("it is no 64-bit integer")?),
            Type::TEXT | Type::NAME | Type::VARCHAR => Value::Text(unescape(str::from_utf8(raw)?)),
            Type::BYTEA => Value::Blob(raw),
            _ => return Err(format!("it has the type {kind}").into()),
        })
    }

    fn from_sql_null(_: &Type) -> Coded<Self> {
        Ok(Value::Null)
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

impl Columns for tokio_postgres::Row {
    fn value(&self, column: usize) -> Result<Value<'_>> {
        self.try_get(column).map_err(|error| {
            StoreError::Failed(format!("cannot read column {column}: {}", root_cause(&error)))
        })
    }
}

fn escape(text: &str) -> Cow<'_, str> {
    match memchr::memchr2(0, 1, text.as_bytes()) {
        None => text.into(),
        Some(_) => text.replace('\x01', "\x01\x02").replace('\0', "\x01\x01").into(),
    }
}

fn unescape(text: &str) -> Cow<'_, str> {
    match memchr::memchr(1, text.as_bytes()) {
        None => text.into(),
        Some(_) => text.replace("\x01\x01", "\0").replace("\x01\x02", "\x01").into(),
    }
}

/// A `numeric` is 16-bit words: a count of digits, the first one's power of 10,000, a sign, a scale,
/// and the digits, less any zeros at the end.
fn whole_number(raw: &[u8]) -> Option<i64> {
    let words: Vec<_> = raw.as_chunks().0.iter().map(|pair| i16::from_be_bytes(*pair)).collect();
    let [count, power, sign @ (0 | 0x4000), _, digits @ ..] = &words[..] else { return None };
    if *count > power.saturating_add(1) {
        return None;
    }
    let sign = if *sign == 0 { 1 } else { -1 };
    (0..=*power).try_fold(0i64, |sum, at| {
        sum.checked_mul(10_000)?.checked_add(sign * i64::from(*digits.get(at as usize).unwrap_or(&0)))
    })
}
