//! JSON as Mesos writes it, read so that one odd value never costs the rest.
//!
//! A value is decoded only when it is asked for, so a large reply needs little more memory than
//! its text. A value that is missing or of the wrong type reads as unknown or empty.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// Words that some builds of Mesos write where JSON needs a number.
const NON_FINITE_LITERALS: [&str; 6] = ["-Infinity", "Infinity", "NaN", "-inf", "inf", "nan"];

/// A whole reply.
#[derive(Debug)]
pub struct Document(Box<RawValue>);

impl Document {
    /// Accepts invalid UTF-8, raw control characters in strings, and bare `Infinity` and `NaN`.
    pub fn parse(bytes: impl Into<Vec<u8>>) -> Result<Self, serde_json::Error> {
        let text = String::from_utf8(bytes.into())
            .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned());
        let is_valid = serde_json::from_str::<&RawValue>(&text).is_ok();
        RawValue::from_string(if is_valid { text } else { repair(&text) }).map(Self)
    }

    /// The outermost value.
    pub fn root(&self) -> Json<'_> {
        Json(Some(&self.0))
    }
}

fn repair(text: &str) -> String {
    let mut repaired = String::with_capacity(text.len() + 16);
    let mut rest = text.trim_start_matches('\u{feff}');
    let (mut in_string, mut escaped) = (false, false);
    while let Some(next) = rest.chars().next() {
        if !in_string && let Some(word) = NON_FINITE_LITERALS.iter().find(|word| rest.starts_with(**word)) {
            repaired.extend(["\"", word, "\""]);
            rest = &rest[word.len()..];
            continue;
        }
        if in_string && next < ' ' {
            repaired.push_str(&format!("\\u{:04x}", u32::from(next)));
        } else {
            repaired.push(next);
        }
        in_string ^= next == '"' && !escaped;
        escaped = in_string && next == '\\' && !escaped;
        rest = &rest[next.len_utf8()..];
    }
    repaired
}

/// A value of any type, or none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Json<'a>(Option<&'a RawValue>);

impl<'a> Json<'a> {
    fn source(self) -> &'a str {
        self.0.map_or("null", RawValue::get)
    }

    /// Whether there is a value other than `null`.
    pub fn exists(self) -> bool {
        self.source() != "null"
    }

    /// Whether the value is an array.
    pub fn is_list(self) -> bool {
        self.source().starts_with('[')
    }

    /// Whether the value is a string.
    pub fn is_text(self) -> bool {
        self.source().starts_with('"')
    }

    /// Whether the value is an object.
    pub fn is_object(self) -> bool {
        self.source().starts_with('{')
    }

    /// The object's fields; none for any other value.
    pub fn object(self) -> Object<'a> {
        if !self.is_object() {
            return Object::default();
        }
        serde_json::from_str(self.source()).unwrap_or_default()
    }

    /// The array's items; none for any other value.
    pub fn list(self) -> impl Iterator<Item = Json<'a>> + use<'a> {
        let items: Option<Vec<&RawValue>> =
            self.is_list().then(|| serde_json::from_str(self.source()).unwrap_or_default());
        items.into_iter().flatten().map(|item| Json(Some(item)))
    }

    /// A string, or a number or Boolean as it was written; empty for anything else.
    pub fn text(self) -> String {
        let source = self.source();
        match source.as_bytes().first() {
            Some(b'"') => unquote(source).into_owned(),
            Some(b'{' | b'[' | b'n') | None => String::new(),
            Some(_) => source.to_owned(),
        }
    }

    /// A number, quoted or not. It can be infinite, but is never NaN.
    pub fn number(self) -> Option<f64> {
        self.source().trim_matches('"').parse().ok().filter(|number: &f64| !number.is_nan())
    }

    /// A Boolean, quoted or not.
    pub fn boolean(self) -> Option<bool> {
        self.source().trim_matches('"').parse().ok()
    }
}

/// A string with half a surrogate pair cannot be decoded, and is kept as it was written.
fn unquote(source: &str) -> Cow<'_, str> {
    let inner = source.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(source);
    if !inner.contains('\\') {
        return Cow::Borrowed(inner);
    }
    serde_json::from_str(source).map_or(Cow::Borrowed(inner), Cow::Owned)
}

/// The fields of an object.
#[derive(Debug, Default)]
pub struct Object<'a>(Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'a> Object<'a> {
    /// One field's value.
    pub fn get(&self, key: &str) -> Json<'a> {
        Json(self.0.iter().find(|(name, _)| name == key).map(|(_, value)| *value))
    }

    /// The value of the first of `keys` that has one, for fields that were renamed.
    pub fn any(&self, keys: &[&str]) -> Json<'a> {
        keys.iter().map(|key| self.get(key)).find(|value| value.exists()).unwrap_or_default()
    }

    /// All fields, in the order written.
    pub fn fields(&self) -> impl Iterator<Item = (&str, Json<'a>)> {
        self.0.iter().map(|(name, value)| (name.as_ref(), Json(Some(value))))
    }

    /// See [`Json::text`].
    pub fn text(&self, key: &str) -> String {
        self.get(key).text()
    }

    /// See [`Json::number`].
    pub fn number(&self, key: &str) -> Option<f64> {
        self.get(key).number()
    }

    /// See [`Json::object`].
    pub fn object(&self, key: &str) -> Object<'a> {
        self.get(key).object()
    }

    /// The objects in an array.
    pub fn objects(&self, key: &str) -> impl Iterator<Item = Object<'a>> + use<'a> {
        self.get(key).list().filter(|item| item.is_object()).map(Json::object)
    }

    /// An id, written as a string or as `{"value": …}`, under the first of `keys` that is there.
    pub fn id(&self, keys: &[&str]) -> String {
        let id = self.any(keys);
        if id.is_object() { id.object().text("value") } else { id.text() }
    }

    /// A time in seconds since the Unix epoch, as milliseconds. Zero counts as unknown.
    pub fn time_ms(&self, key: &str) -> Option<i64> {
        self.number(key).and_then(seconds_to_ms)
    }
}

pub(crate) fn seconds_to_ms(seconds: f64) -> Option<i64> {
    const YEAR_10000: f64 = 253_402_300_800.0;
    (1.0..YEAR_10000).contains(&seconds).then(|| (seconds * 1000.0).round() as i64)
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Fields;

        impl<'de> Visitor<'de> for Fields {
            type Value = Object<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Object<'de>, M::Error> {
                let mut fields = Vec::new();
                while let Some((name, value)) = map.next_entry::<&RawValue, &RawValue>()? {
                    fields.push((unquote(name.get()), value));
                }
                Ok(Object(fields))
            }
        }

        deserializer.deserialize_map(Fields)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_values_cost_only_themselves() {
        let reply = b"{\"a\":Infinity,\"b\":\"Infinity\",\"c\":NaN,\"d\":\"x\xff\\\" NaN\x01\",\"e\":1e999,\
                      \"\\ud800\":\"\\ud800\",\"f\":[1,{\"n\":2},null],\"g\":{\"value\":\"id\"},\"h\":7}";
        let document = Document::parse(reply.as_slice()).unwrap();
        let object = document.root().object();
        for key in ["a", "b", "e"] {
            assert_eq!(object.number(key), Some(f64::INFINITY));
        }
        assert_eq!(object.number("c"), None);
        assert_eq!(object.text("d"), "x\u{fffd}\" NaN\u{1}");
        assert_eq!(object.text("\\ud800"), "\\ud800");
        assert_eq!(object.objects("f").map(|item| item.number("n")).collect::<Vec<_>>(), [Some(2.0)]);
        assert_eq!((object.id(&["x", "g"]), object.id(&["h"])), ("id".into(), "7".into()));
        assert_eq!((object.number("g"), object.text("f"), object.objects("h").count()), (None, "".into(), 0));
    }

    #[test]
    fn a_reply_that_was_cut_short_is_an_error() {
        assert!(Document::parse(r#"[{"a":1},{"a""#).is_err());
    }
}
