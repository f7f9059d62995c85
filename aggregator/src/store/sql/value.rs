//! Values on their way into a statement and out of a row.

use std::borrow::Cow;

use crate::model::{Result, StoreError};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value<'a> {
    Null,
    Integer(i64),
    Real(f64),
    Text(Cow<'a, str>),
    Blob(&'a [u8]),
    Integers(&'a [i64]),
    Texts(&'a [String]),
}

pub(crate) trait ToSql {
    fn to_sql(&self) -> Value<'_>;
}

/// Many integers or texts in one parameter, for `IN (SELECT value FROM json_each(?))`.
pub(crate) struct List<T>(pub(crate) Vec<T>);

macro_rules! to_sql {
    ($($type:ty => |$it:ident| $value:expr,)*) => {$(
        impl ToSql for $type {
            fn to_sql(&self) -> Value<'_> {
                let $it = self;
                $value
            }
        }
    )*};
}

to_sql! {
    i64 => |number| Value::Integer(*number),
    i32 => |number| Value::Integer((*number).into()),
    u32 => |number| Value::Integer((*number).into()),
    bool => |truth| Value::Integer((*truth).into()),
    f64 => |number| Value::Real(*number),
    str => |text| Value::Text(text.into()),
    String => |text| Value::Text(text.into()),
    [u8] => |bytes| Value::Blob(bytes),
    Vec<u8> => |bytes| Value::Blob(bytes),
    bytes::Bytes => |bytes| Value::Blob(bytes),
    List<i64> => |list| Value::Integers(&list.0),
    List<String> => |list| Value::Texts(&list.0),
    Box<dyn ToSql> => |boxed| (**boxed).to_sql(),
}

impl ToSql for Value<'_> {
    fn to_sql(&self) -> Value<'_> {
        self.clone()
    }
}

impl<T: ToSql + ?Sized> ToSql for &T {
    fn to_sql(&self) -> Value<'_> {
        (**self).to_sql()
    }
}

impl<T: ToSql> ToSql for Option<T> {
    fn to_sql(&self) -> Value<'_> {
        self.as_ref().map_or(Value::Null, T::to_sql)
    }
}

/// A statement's parameters: a tuple, an array or a slice.
pub(crate) trait Params {
    fn values(&self) -> impl ExactSizeIterator<Item = Value<'_>>;
}

impl<T: ToSql> Params for &[T] {
    fn values(&self) -> impl ExactSizeIterator<Item = Value<'_>> {
        self.iter().map(T::to_sql)
    }
}

impl Params for [i64; 0] {
    fn values(&self) -> impl ExactSizeIterator<Item = Value<'_>> {
        std::iter::empty()
    }
}

/// One row of a result. Its columns count from 0.
pub(crate) type Row<'a> = dyn Columns + 'a;

pub(crate) trait Columns {
    fn value(&self, column: usize) -> Result<Value<'_>>;
}

impl Row<'_> {
    pub(crate) fn get<T: FromSql>(&self, column: usize) -> Result<T> {
        T::from_sql(self.value(column)?).ok_or_else(|| unexpected::<T>(column))
    }

    /// A blob, without a copy.
    pub(crate) fn blob(&self, column: usize) -> Result<&[u8]> {
        match self.value(column)? {
            Value::Blob(bytes) => Ok(bytes),
            _ => Err(unexpected::<[u8]>(column)),
        }
    }
}

pub(super) fn unexpected<T: ?Sized>(column: usize) -> StoreError {
    StoreError::Failed(format!("the database gave no {} in column {column}", std::any::type_name::<T>()))
}

pub(crate) trait FromSql: Sized {
    fn from_sql(value: Value) -> Option<Self>;
}

macro_rules! from_sql {
    ($($type:ty { $($pattern:pat => $value:expr),* })*) => {$(
        impl FromSql for $type {
            fn from_sql(value: Value) -> Option<Self> {
                match value {
                    $($pattern => $value,)*
                    _ => None,
                }
            }
        }
    )*};
}

from_sql! {
    i64 { Value::Integer(number) => Some(number) }
    i32 { Value::Integer(number) => number.try_into().ok() }
    u32 { Value::Integer(number) => number.try_into().ok() }
    bool { Value::Integer(number) => Some(number != 0) }
    f64 { Value::Real(number) => Some(number), Value::Integer(number) => Some(number as f64) }
    String { Value::Text(text) => Some(text.into_owned()) }
    Vec<u8> { Value::Blob(bytes) => Some(bytes.to_vec()) }
}

impl<T: FromSql> FromSql for Option<T> {
    fn from_sql(value: Value) -> Option<Self> {
        match value {
            Value::Null => Some(None),
            value => T::from_sql(value).map(Some),
        }
    }
}

/// For each length up to that of the list: arrays and tuples as parameters, and rows as tuples.
macro_rules! sequences {
    ([$($done:tt)*]) => {};
    ([$($type:ident $at:tt)*] $next:ident $next_at:tt $($rest:tt)*) => {
        impl<T: ToSql> Params for [T; $next_at + 1] {
            fn values(&self) -> impl ExactSizeIterator<Item = Value<'_>> {
                self.iter().map(T::to_sql)
            }
        }

        impl<$($type: ToSql,)* $next: ToSql> Params for ($($type,)* $next,) {
            fn values(&self) -> impl ExactSizeIterator<Item = Value<'_>> {
                [$(self.$at.to_sql(),)* self.$next_at.to_sql()].into_iter()
            }
        }

        impl<$($type: FromSql,)* $next: FromSql> TryFrom<&Row<'_>> for ($($type,)* $next,) {
            type Error = StoreError;

            fn try_from(row: &Row) -> Result<Self> {
                Ok(($(row.get($at)?,)* row.get($next_at)?,))
            }
        }

        sequences!([$($type $at)* $next $next_at] $($rest)*);
    };
}

sequences!([] A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7 I 8 J 9 K 10 L 11 M 12 N 13 O 14 P 15 Q 16 R 17);
