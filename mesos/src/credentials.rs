//! What we prove ourselves to Mesos with, and check its certificate against.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::header::HeaderValue;
use reqwest::{Certificate, ClientBuilder, Identity};
use serde_json::Value;
use sidelight_common::secret_file::{self, FileError};

use crate::address::{Address, Daemon};
use crate::error::{SetupError, root_cause};

/// The files for an agent or for the masters. All are optional, and are read again when they change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Credentials {
    /// A login for HTTP Basic authentication, in one of Mesos's own formats: `{"principal": …, "secret": …}`,
    /// the first entry of `{"credentials": […]}`, or the line `PRINCIPAL SECRET` of older versions.
    pub basic_file: Option<PathBuf>,
    /// It holds a whole `Authorization` value, for any other scheme.
    pub authorization_file: Option<PathBuf>,
    /// The authorities to trust, as PEM. Default: the system's.
    pub ca_file: Option<PathBuf>,
    /// A client certificate, as PEM.
    pub cert_file: Option<PathBuf>,
    /// Its key, as PEM. Default: the key is in `cert_file`.
    pub key_file: Option<PathBuf>,
}

/// A line's number, where one is to blame, and what is wrong. It never quotes the file.
type LoginError = (Option<usize>, String);

impl Credentials {
    /// The same without secrets, for an address that the operator did not name.
    pub(crate) fn anonymous(&self) -> Self {
        Self { ca_file: self.ca_file.clone(), ..Self::default() }
    }

    pub(crate) fn paths(&self) -> Vec<PathBuf> {
        let Self { basic_file, authorization_file, ca_file, cert_file, key_file } = self.clone();
        [basic_file, authorization_file, ca_file, cert_file, key_file].into_iter().flatten().collect()
    }

    pub(crate) fn has_tls_files(&self) -> bool {
        self.ca_file.is_some() || self.cert_file.is_some()
    }

    /// Refuses files that would be ignored, and so pass for a protection that is not there.
    pub(crate) fn check(&self, daemon: Daemon, addresses: &[Address]) -> Result<(), SetupError> {
        let plain = addresses.iter().find(|address| self.has_tls_files() && !address.is_https());
        Err(SetupError(if let Some(address) = plain {
            format!("TLS files are given, but {address} is not encrypted; write it with https://")
        } else if self.basic_file.is_some() && self.authorization_file.is_some() {
            format!("--{daemon}-credentials and --{daemon}-authorization fill the same header; give only one")
        } else if self.key_file.is_some() && self.cert_file.is_none() {
            format!("--{daemon}-key needs its certificate; add --{daemon}-cert")
        } else {
            return Ok(());
        }))
    }

    pub(crate) fn authorization(&self) -> Result<Option<HeaderValue>, FileError> {
        let (path, text) = match (&self.basic_file, &self.authorization_file) {
            (Some(path), _) => (path, format!("Basic {}", STANDARD.encode(read_login(path)?))),
            (None, Some(path)) => (path, read_authorization(path)?),
            (None, None) => return Ok(None),
        };
        let unusable = |_| FileError::new(path, None, "it cannot be sent as a header; copy it again");
        let mut value = HeaderValue::try_from(text).map_err(unusable)?;
        value.set_sensitive(true);
        Ok(Some(value))
    }

    /// Builds a client with the TLS files as they are now.
    pub(crate) fn build_client(
        &self,
        new_builder: fn() -> ClientBuilder,
    ) -> Result<reqwest::Client, FileError> {
        let authorities = self.ca_file.as_deref().map(read_authorities).transpose()?;
        let key_file = self.key_file.as_ref().or(self.cert_file.as_ref());
        let identity =
            self.cert_file.as_ref().zip(key_file).map(|(cert, key)| read_identity(cert, key)).transpose()?;
        let builder = || identity.clone().into_iter().fold(new_builder(), ClientBuilder::identity);
        let client = match authorities {
            Some(authorities) => builder().tls_certs_only(authorities).build(),
            // A host with no CA certificates can still speak plain HTTP.
            None => builder().build().or_else(|_| builder().tls_certs_only([]).build()),
        };
        client.map_err(|error| {
            let cause = root_cause(&error);
            let problem = format!("TLS cannot be set up ({cause}); give the certificate's own key");
            FileError::new(key_file.map_or(Path::new("the key"), PathBuf::as_path), None, problem)
        })
    }
}

fn read_authorities(path: &Path) -> Result<Vec<Certificate>, FileError> {
    // The file is parsed here first, so that an error names it.
    secret_file::authorities(path)?;
    Ok(secret_file::certificates(path)?.iter().flat_map(|der| Certificate::from_der(der)).collect())
}

fn read_identity(cert: &Path, key: &Path) -> Result<Identity, FileError> {
    secret_file::certificates(cert)?;
    secret_file::private_key(key)?;
    let pem = secret_file::text(cert)? + &if key == cert { String::new() } else { secret_file::text(key)? };
    Identity::from_pem(pem.as_bytes()).map_err(|_| {
        FileError::new(cert, None, "it must hold only certificates and their key; remove the rest")
    })
}

fn read_authorization(path: &Path) -> Result<String, FileError> {
    let line = secret_file::one_line(path, "the Authorization value")?;
    Ok(match line.split_once(':') {
        Some((name, value)) if name.eq_ignore_ascii_case("authorization") => value.trim().to_owned(),
        _ => line,
    })
}

fn read_login(path: &Path) -> Result<String, FileError> {
    parse_login(&secret_file::text(path)?).map_err(|(line, problem)| {
        let example = r#"{"principal": "NAME", "secret": "PASSWORD"}"#;
        FileError::new(path, line, format!("{problem}; write Mesos credentials like {example}"))
    })
}

/// Gives `PRINCIPAL:SECRET`.
pub(crate) fn parse_login(text: &str) -> Result<String, LoginError> {
    let is_content = |line: &str| !line.is_empty() && !line.starts_with('#');
    let first = (1..).zip(text.lines().map(str::trim)).find(|(_, line)| is_content(line));
    let (number, line) = first.ok_or((None, "it is empty".to_owned()))?;
    if !line.starts_with(['{', '[', '"', '/']) {
        return match line.split_whitespace().collect::<Vec<_>>()[..] {
            [principal, secret] => Ok(format!("{principal}:{secret}")),
            _ => Err((Some(number), "it is neither JSON nor a principal and a secret".into())),
        };
    }
    let root: Value = serde_json::from_str(text)
        .map_err(|error| (Some(error.line()), "it is not valid JSON".to_owned()))?;
    let entry = root.pointer("/credentials/0").unwrap_or(&root);
    let field = |key: &str| {
        let quoted = format!("{key:?}");
        match entry.get(key) {
            Some(Value::String(value)) if !value.is_empty() => Ok(value),
            Some(_) => {
                let line = text.lines().position(|line| line.contains(&quoted)).map(|index| index + 1);
                Err((line, format!("{quoted} must be text in quotes, and not empty")))
            }
            None => Err((Some(number), format!("{quoted} is missing"))),
        }
    };
    Ok(format!("{}:{}", field("principal")?, field("secret")?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(
        text: &str,
        adjust: fn(&mut Credentials) -> &mut Option<PathBuf>,
    ) -> Result<HeaderValue, String> {
        let (file, mut credentials) = (tempfile::NamedTempFile::new().unwrap(), Credentials::default());
        std::fs::write(&file, text).unwrap();
        *adjust(&mut credentials) = Some(file.path().into());
        credentials.authorization().map(Option::unwrap).map_err(|error| error.to_string())
    }

    #[test]
    fn every_format_is_read_as_editors_save_it() {
        for text in [
            "\u{feff}{\"principal\": \"ops\",\r\n \"secret\": \"hunter2\"} \r\n",
            r#"{"credentials": [{"principal": "ops", "secret": "hunter2"}, {"principal": "b", "secret": "c"}]}"#,
            "# for monitoring\r\nops  hunter2 \r\nb c\r\n",
        ] {
            let value = header(text, |files| &mut files.basic_file).unwrap();
            assert!(value == "Basic b3BzOmh1bnRlcjI=" && value.is_sensitive(), "{text}");
        }
        for text in ["\u{feff}token=a:b \r\n", "authorization: token=a:b"] {
            assert_eq!(header(text, |files| &mut files.authorization_file).unwrap(), "token=a:b");
        }
    }

    #[test]
    fn a_secret_may_begin_with_a_hash_and_hold_any_letter() {
        for text in ["ops #café", r##"{"principal": "ops", "secret": "#café"}"##] {
            let value = header(text, |files| &mut files.basic_file).unwrap();
            assert_eq!(value, format!("Basic {}", STANDARD.encode("ops:#café")));
        }
    }

    #[test]
    fn a_mistake_is_named_without_the_secret() {
        for (text, problem) in [
            ("\nops:hunter2", "line 2: it is neither"),
            ("", "it is empty"),
            ("{\n\"secret\": hunter2}", "line 2: it is not valid JSON"),
            ("{\"principal\": \"ops\",\n\"secret\": [\"hunter2\"]}", r#"line 2: "secret" must be text"#),
            (r#"{"principal": "ops", "password": "hunter2"}"#, r#"line 1: "secret" is missing"#),
        ] {
            let message = header(text, |files| &mut files.basic_file).unwrap_err();
            assert!(message.contains(problem) && !message.contains("hunter2"), "{message}");
        }
    }
}
