//! The token file: TOML with a table for each token. It holds hashes, never the tokens themselves.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sha2::{Digest as _, Sha256};
use sidelight_common::secret_file::{self, FileError};
use toml::de::{DeTable, DeValue};

use crate::model::{Caller, Error, Right, TokenScope};

const KEYS: [&str; 6] = ["sha256", "rights", "framework_ids", "principals", "roles", "host"];
/// Each becomes a value in every query of that token's.
const MAX_VALUES: usize = 1000;

/// In lower-case hexadecimal.
pub(super) type Digest = String;

pub(crate) struct Entry {
    name: String,
    pub(crate) caller: Caller,
}

/// What a token allows. With no framework id, principal or role, it reads every run.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct NewToken {
    /// Tells it from the others in the file.
    pub name: String,
    pub rights: Vec<Right>,
    pub framework_ids: Vec<String>,
    pub principals: Vec<String>,
    pub roles: Vec<String>,
    /// The only host that it may push for.
    pub host: Option<String>,
}

/// A mistake, and where in the text it is.
type SyntaxError = (Range<usize>, String);

/// Makes a token, adds its hash to the file, and returns it. A running aggregator takes it up.
pub fn add_token(path: &Path, token: &NewToken) -> Result<String, Error> {
    let unwritable = |error| unwritable(path, &error);
    let mut bytes = [0; 32];
    secret_file::crypto()
        .secure_random
        .fill(&mut bytes)
        .map_err(|_| Error("the system gave no random bytes".into()))?;
    let secret = format!("sdl_{}", URL_SAFE_NO_PAD.encode(bytes));
    let table = render(token, &digest(&secret));
    parse(&table).map_err(|(_, problem)| Error(problem))?;

    let mut file = File::options().create(true).append(true).mode(0o600).open(path).map_err(unwritable)?;
    file.lock().map_err(unwritable)?;
    if read(path)?.values().any(|entry| entry.name == token.name) {
        let (path, name) = (path.display(), &token.name);
        return Err(Error(format!(
            "{path} has a token named {name:?}; choose another name, or revoke that token first"
        )));
    }
    let parting = if editable_text(path)?.is_empty() { "" } else { "\n" };
    file.write_all(format!("{parting}{table}").as_bytes())
        .and_then(|()| file.sync_all())
        .map_err(unwritable)?;
    Ok(secret)
}

/// What each token in the file allows, in order of their names.
pub fn list_tokens(path: &Path) -> Result<Vec<NewToken>, Error> {
    let describe = |Entry { name, caller }| {
        let TokenScope { framework_ids, principals, roles } =
            caller.token_scope.as_deref().cloned().unwrap_or_default();
        let host = caller.host.as_deref().map(str::to_owned);
        NewToken { name, rights: caller.rights, framework_ids, principals, roles, host }
    };
    let mut tokens: Vec<_> = read(path)?.into_values().map(describe).collect();
    tokens.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(tokens)
}

/// Takes a token's table out of the file, and leaves the rest as it was written. A running aggregator
/// then refuses the token, and breaks off its streams.
pub fn revoke_token(path: &Path, name: &str) -> Result<(), Error> {
    let unwritable = |error| unwritable(path, &error);
    let file = File::options().write(true).open(path).map_err(unwritable)?;
    file.lock().map_err(unwritable)?;
    let (tokens, text) = (read(path)?, editable_text(path)?);
    if !tokens.values().any(|entry| entry.name == name) {
        return Err(Error(format!(
            "{} has no token named {name:?}; `sidelight token list` shows the names",
            path.display()
        )));
    }
    let keeps_the_others = |left: HashMap<Digest, Entry>| {
        let is_unchanged = |(digest, entry): (&Digest, &Entry)| {
            tokens.get(digest).is_some_and(|old| old.name != name && old.caller == entry.caller)
        };
        left.len() == tokens.len() - 1 && left.iter().all(is_unchanged)
    };
    let rest = without_table(&text, name).filter(|rest| parse(rest).is_ok_and(keeps_the_others));
    let rest = rest.ok_or_else(|| {
        Error(format!("the lines of {name:?} in {} are not together; delete them by hand", path.display()))
    })?;
    // In place, so that the file keeps its owner and a container's mount of it sees the change. The blank
    // lines keep it whole until it is cut.
    let padded = format!("{rest}{}", "\n".repeat(text.len() - rest.len()));
    file.write_all_at(padded.as_bytes(), 0)
        .and_then(|()| file.set_len(rest.len() as u64))
        .and_then(|()| file.sync_all())
        .map_err(unwritable)
}

/// Leaves out the lines from a table's heading to its last value.
fn without_table(text: &str, name: &str) -> Option<String> {
    let tables = DeTable::parse(text).ok()?;
    let (heading, table) = tables.get_ref().iter().find(|(key, _)| key.get_ref() == name)?;
    let last = table.get_ref().as_table()?.values().map(|value| value.span().end).max()?;
    let start = text[..heading.span().start].rfind('\n').map_or(0, |at| at + 1);
    let end = text[last..].find('\n').map_or(text.len(), |at| last + at);
    Some(format!("{}{}", &text[..start], text[end..].trim_start_matches(['\r', '\n'])))
}

fn editable_text(path: &Path) -> Result<String, Error> {
    let saved = String::from_utf8(std::fs::read(path).map_err(|error| unwritable(path, &error))?);
    saved.ok().filter(|text| !text.contains('\0')).ok_or_else(|| {
        Error(format!(
            "cannot change {}, which is UTF-16 or another encoding; save it as UTF-8",
            path.display()
        ))
    })
}

fn unwritable(path: &Path, error: &std::io::Error) -> Error {
    Error(format!("cannot write {}: {error}; check the path and its owner", path.display()))
}

pub(super) fn digest(secret: &str) -> Digest {
    Sha256::digest(secret).iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(super) fn read(path: &Path) -> Result<HashMap<Digest, Entry>, FileError> {
    let text = secret_file::text(path)?;
    parse(&text).map_err(|(span, problem)| {
        let line = text.bytes().take(span.start).filter(|byte| *byte == b'\n').count() + 1;
        FileError::new(path, Some(line), problem)
    })
}

/// JSON's strings and lists are TOML's too.
fn render(token: &NewToken, digest: &str) -> String {
    use serde_json::json;
    let rights: Vec<_> = token.rights.iter().map(|right| right.name()).collect();
    let mut table = format!("[{}]\nrights = {}\n", json!(token.name), json!(rights));
    let lists =
        [("framework_ids", &token.framework_ids), ("principals", &token.principals), ("roles", &token.roles)];
    for (key, values) in lists.into_iter().filter(|(_, values)| !values.is_empty()) {
        table += &format!("{key} = {}\n", json!(values));
    }
    table.extend(token.host.as_ref().map(|host| format!("host = {}\n", json!(host))));
    // Last, so that a file that is cut short cannot hold the token without its limits.
    table + &format!("sha256 = {}\n", json!(digest))
}

pub(crate) fn parse(text: &str) -> Result<HashMap<Digest, Entry>, SyntaxError> {
    let tables = DeTable::parse(text).map_err(|error| {
        let span = error.span().unwrap_or_default();
        // Only a key of ours is named, as anything else on the line may be a token.
        let line_start = text.bytes().take(span.start).rposition(|byte| byte == b'\n').map_or(0, |at| at + 1);
        let line = text[line_start..].trim_start_matches([' ', '\t']);
        let key =
            KEYS.iter().find(|key| line.starts_with(**key)).map(|key| format!("{key}: ")).unwrap_or_default();
        (
            span,
            format!(
                "{key}{}; write it as key = \"text\" or key = [\"text\"], under a [name]",
                error.message()
            ),
        )
    })?;
    let mut entries = HashMap::new();
    for (name, table) in tables.get_ref() {
        let in_token =
            |(span, problem): SyntaxError| (span, format!("token {:?}: {problem}", name.get_ref()));
        let DeValue::Table(table) = table.get_ref() else {
            return Err((name.span(), "each token is a table; begin it with a line like [scheduler]".into()));
        };
        let (digest, caller) = parse_token(table, name.span()).map_err(in_token)?;
        if entries.insert(digest, Entry { name: name.get_ref().to_string(), caller }).is_some() {
            return Err(in_token((name.span(), "another token has the same sha256; delete one".into())));
        }
    }
    Ok(entries)
}

fn parse_token(table: &DeTable, heading: Range<usize>) -> Result<(Digest, Caller), SyntaxError> {
    let (mut digest, mut rights, mut host, mut token_scope) = (None, Vec::new(), None, None::<TokenScope>);
    for (key, value) in table {
        let name: &str = key.get_ref();
        let mistake = |problem: &str| (key.span(), format!("{name}: {problem}"));
        let values =
            || texts(value.get_ref()).ok_or_else(|| mistake("give \"text\" or a list of 1 to 1,000 of them"));
        let one =
            || <[String; 1]>::try_from(values()?).map(|[text]| text).map_err(|_| mistake("give one value"));
        match name {
            "sha256" => {
                let hex = one()?.to_ascii_lowercase();
                if hex.len() != 64 || !hex.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                    return Err(mistake("give the token's SHA-256 in 64 hexadecimal digits, not the token"));
                }
                digest = Some(hex);
            }
            "rights" => {
                let parsed: Result<_, Error> = values()?.iter().map(|right| right.parse()).collect();
                rights = parsed.map_err(|error| mistake(&error.0))?;
            }
            "framework_ids" => token_scope.get_or_insert_default().framework_ids = values()?,
            "principals" => token_scope.get_or_insert_default().principals = values()?,
            "roles" => token_scope.get_or_insert_default().roles = values()?,
            "host" => host = Some(one()?.into()),
            _ => return Err(mistake(&format!("no such key; the keys are {}", KEYS.join(", ")))),
        }
    }
    let missing = |problem: &str| Err((heading.clone(), problem.to_owned()));
    let pushes = rights.contains(&Right::Push);
    match digest {
        None => missing("sha256 is missing; make tokens with `sidelight token`"),
        _ if rights.is_empty() => missing("rights is missing; give some of push, usage, output and files"),
        _ if host.is_some() && rights != [Right::Push] => {
            missing("host limits only pushing; give it the right push alone")
        }
        _ if token_scope.is_some() && pushes => {
            missing("pushing cannot be limited to frameworks; make a separate token for it")
        }
        Some(digest) => {
            let token = Some(digest.as_str().into());
            Ok((digest, Caller { rights, token_scope: token_scope.map(Arc::new), host, token }))
        }
    }
}

/// An empty list or text is refused, since it could be read as "all" or as "none".
fn texts(value: &DeValue) -> Option<Vec<String>> {
    let text =
        |value: &DeValue| value.as_str().map(str::trim).filter(|text| !text.is_empty()).map(str::to_owned);
    match value.as_array() {
        Some(list) if (1..=MAX_VALUES).contains(&list.len()) => {
            list.iter().map(|item| text(item.get_ref())).collect()
        }
        _ => Some(vec![text(value)?]),
    }
}
