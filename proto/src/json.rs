//! The JSON form of the API: proto field names, with zeros and empty lists written out.

use std::sync::LazyLock;

use prost::{Message, Name};
use prost_reflect::{
    DescriptorPool, DynamicMessage, EnumDescriptor, Kind, MessageDescriptor, SerializeOptions,
};
use serde_json::Value;

static POOL: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(crate::DESCRIPTORS).expect("the build wrote valid descriptors"));

/// Describes the fields of one of this crate's messages.
#[doc(hidden)]
pub fn descriptor<M: Name>() -> MessageDescriptor {
    POOL.get_message_by_name(&M::full_name()).expect("the message is one of this crate's")
}

/// Reads an enum's value as people type it: in any case, with `-` or `_`, and with or without the prefix that
/// the values share. The first value stands for none, and is no choice.
#[doc(hidden)]
pub fn parse_enum(choices: &EnumDescriptor, text: &str) -> Result<i32, String> {
    let unset = choices.default_value();
    let prefix = unset.name().trim_end_matches("UNSPECIFIED");
    let short = |name: &str| name.strip_prefix(prefix).unwrap_or(name).to_ascii_lowercase();
    let (wanted, values) =
        (short(&text.trim().to_ascii_uppercase().replace(['-', ' '], "_")), || choices.values().skip(1));
    values().find(|value| short(value.name()) == wanted).map(|value| value.number()).ok_or_else(|| {
        let names: Vec<_> = values().map(|value| short(value.name())).collect();
        format!("{text:?} is not known; the choices are {}", names.join(", "))
    })
}

/// As [`parse_enum`], for the enum of a field of a message.
#[doc(hidden)]
pub fn parse_enum_field<M: Name>(field: &str, text: &str) -> Result<i32, String> {
    let kind = descriptor::<M>().get_field_by_name(field).map(|field| field.kind());
    parse_enum(kind.as_ref().and_then(Kind::as_enum).expect("the field holds an enum"), text)
}

/// Writes a message as JSON. It fails only for a timestamp outside the years 1 to 9999.
pub fn to_value<M: Message + Name>(message: &M) -> serde_json::Result<Value> {
    let mut dynamic = DynamicMessage::new(descriptor::<M>());
    dynamic.transcode_from(message).map_err(serde::ser::Error::custom)?;
    let options = SerializeOptions::new().use_proto_field_name(true).skip_default_fields(false);
    dynamic.serialize_with_options(serde_json::value::Serializer, &options)
}

/// Reads a message from JSON. An unknown field is an error.
pub fn from_value<M: Message + Name + Default>(value: Value) -> serde_json::Result<M> {
    DynamicMessage::deserialize(descriptor::<M>(), value)?.transcode_to().map_err(serde::de::Error::custom)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::v1::{ResourceUsage, Selector};

    #[test]
    fn unknown_is_absent_and_zero_is_written() {
        let usage = ResourceUsage { used: Some(0.0), ..Default::default() };
        assert_eq!(to_value(&usage).unwrap(), json!({"used": 0.0, "unlimited": false}));
        assert_eq!(to_value(&Selector::default()).unwrap()["task"], json!([]));
    }

    #[test]
    fn an_unknown_field_is_named() {
        let error = from_value::<Selector>(json!({"tusk": ["a"]})).unwrap_err();
        assert!(error.to_string().contains("tusk"), "{error}");
    }
}
