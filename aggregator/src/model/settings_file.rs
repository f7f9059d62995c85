//! TOML files of settings. A mistake is named with its file and line.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use serde::de::DeserializeOwned;
use sidelight_common::secret_file::{self, FileError};
use toml::{Spanned, Value};

use super::error::Error;

/// Where in the text it is, and what it is.
pub(crate) type Mistake = (Range<usize>, String);

pub(crate) type Table = BTreeMap<Spanned<String>, Spanned<Value>>;

pub(crate) fn load<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T, Mistake>) -> Result<T, Error> {
    let text = secret_file::text(path)?;
    parse(&text).map_err(|(span, problem)| {
        let line = text.bytes().take(span.start).filter(|byte| *byte == b'\n').count() + 1;
        FileError::new(path, Some(line), problem).into()
    })
}

/// For a file with no secrets. A mistake of syntax gets the key of its line, and an `example` of a good one.
pub(crate) fn from_toml<T: DeserializeOwned>(text: &str, example: &str) -> Result<T, Mistake> {
    toml::from_str(text).map_err(|error| {
        let span = error.span().unwrap_or_default();
        let line_start = text.get(..span.start).and_then(|before| before.rfind('\n')).map_or(0, |at| at + 1);
        let key = text[line_start..].lines().next().and_then(|line| line.split_once('='));
        let key = key.map(|(key, _)| format!("{}: ", key.trim().escape_debug())).unwrap_or_default();
        (span, format!("{key}{}; write lines such as {example}", error.message().trim_end_matches('.')))
    })
}

/// The value of each of `keys`, in any letter case. Any other key is a mistake.
pub(crate) fn values<const N: usize>(
    table: Table,
    keys: [&str; N],
) -> Result<[Option<Spanned<Value>>; N], Mistake> {
    let mut values = [const { None }; N];
    for (key, value) in table {
        let Some(index) = keys.iter().position(|known| known.eq_ignore_ascii_case(key.get_ref().trim()))
        else {
            return Err((
                key.span(),
                format!("{:?} is not a key; the keys are {}", key.get_ref(), keys.join(", ")),
            ));
        };
        if values[index].replace(value).is_some() {
            return Err((key.span(), format!("{} is given twice; remove one", keys[index])));
        }
    }
    Ok(values)
}

/// A value that must be a text with something in it.
pub(crate) fn text(key: &str, value: &Spanned<Value>) -> Result<String, Mistake> {
    let text = value.get_ref().as_str().filter(|text| !text.trim().is_empty());
    text.map(str::to_owned).ok_or_else(|| (value.span(), format!("{key}: give a text in quotes")))
}
