//! Splits the URLs of `--store` and `--blocks`. They may hold passwords, so no error quotes one.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;

/// `SCHEME://USER:PASSWORD@HOSTS/PATH?NAME=VALUE&…`. Unlike a web address, it may name several hosts.
#[derive(Default)]
pub(super) struct Url {
    pub(super) user: Option<String>,
    pub(super) password: Option<String>,
    /// Still percent-encoded.
    pub(super) hosts: String,
    pub(super) path: String,
    parameters: HashMap<String, String>,
}

impl Url {
    /// Splits what follows `SCHEME://`, and refuses parameters that are not `known`.
    pub(super) fn split(rest: &str, known: &[&str]) -> Result<Self, String> {
        let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (login, location) = location.rsplit_once('@').unwrap_or(("", location));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (hosts, path) = location.split_once('/').unwrap_or((location, ""));
        let mut parameters = HashMap::new();
        for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
            let Some((name, value)) = parameter.split_once('=').filter(|(name, _)| known.contains(name))
            else {
                return Err(format!(
                    "it has a parameter that is none of {}; in a password, write ? as %3F",
                    known.join(", ")
                ));
            };
            if let Some(value) = decode(value)? {
                parameters.insert(name.to_owned(), value);
            }
        }
        let path = decode(path)?.unwrap_or_default();
        Ok(Self { user: decode(user)?, password: decode(password)?, hosts: hosts.into(), path, parameters })
    }

    pub(super) fn take(&mut self, parameter: &str) -> Option<String> {
        self.parameters.remove(parameter)
    }
}

/// Empty text counts as none.
pub(super) fn decode(text: &str) -> Result<Option<String>, String> {
    let text = percent_decode_str(text).decode_utf8().ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or("it has a % that stands for no character; write % itself as %25")?;
    Ok((!text.is_empty()).then(|| text.into_owned()))
}

/// Looks up a variable of the environment.
pub(super) type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Deployment templates set the variables that they have no value for to nothing.
pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The innermost cause of an error, which is the one that says what to mend.
pub(super) fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
