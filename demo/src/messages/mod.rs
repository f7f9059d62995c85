//! Mesos's messages as JSON, for both replies and events.

pub(crate) mod v0;
pub(crate) mod v1;

use serde_json::Value;

/// The fields of both objects, without those that are null.
pub(crate) fn merged(mut first: Value, second: Value) -> Value {
    if let (Value::Object(first), Value::Object(second)) = (&mut first, second) {
        first.extend(second);
    }
    non_null(first)
}

/// Mesos leaves out a field that is not set.
pub(crate) fn non_null(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

pub(crate) fn list<T>(items: impl IntoIterator<Item = T>, model: impl FnMut(T) -> Value) -> Value {
    items.into_iter().map(model).collect()
}
