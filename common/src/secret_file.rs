//! Reads tokens, keys and certificates as people save them. No error quotes what a file holds.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// This is room for a token for each of 50,000 agents.
const MAX_BYTES: u64 = 16 << 20;

/// A file that cannot be used, with the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}{}: {problem}", path.display(), line.map(|line| format!(", line {line}")).unwrap_or_default())]
pub struct FileError {
    path: PathBuf,
    line: Option<usize>,
    problem: String,
}

impl FileError {
    pub fn new(path: &Path, line: Option<usize>, problem: impl Into<String>) -> Self {
        Self { path: path.to_owned(), line, problem: problem.into() }
    }
}

/// A file's text, with no byte-order mark, with `\n` ending each line, and with no spaces at line ends.
pub fn text(path: &Path) -> Result<String, FileError> {
    let fail = |problem: String| FileError::new(path, None, problem);
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| fail(format!("{error}; check the path, and that this user may read it")))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(fail(format!("it is over {MAX_BYTES} bytes long; check the path")));
    }
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if (is_malformed && encoding == encoding_rs::UTF_8) || text.contains('\0') {
        return Err(fail("it is not text; save it as UTF-8".into()));
    }
    // `echo >>` leaves half a character at the end of UTF-16.
    let text = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
    Ok(text.replace("\r\n", "\n").split(['\n', '\r']).flat_map(|line| [line.trim_end(), "\n"]).collect())
}

/// A secret that travels in a header, and so must be ASCII. It is found as a [`password`] is.
pub fn one_line(path: &Path, what: &str) -> Result<String, FileError> {
    let (number, line) = secret_line(path, what)?;
    if !line.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ') {
        return Err(FileError::new(path, Some(number), format!("{what} must be plain ASCII; copy it again")));
    }
    Ok(line)
}

/// A file's only line that is not blank, whatever it holds. Of several, those that begin with `#` are comments.
pub fn password(path: &Path) -> Result<String, FileError> {
    secret_line(path, "the password").map(|(_, line)| line)
}

fn secret_line(path: &Path, what: &str) -> Result<(usize, String), FileError> {
    let text = text(path)?;
    let lines = (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty());
    let has_comments = lines.clone().any(|(_, line)| !line.starts_with('#'));
    let mut lines = lines.filter(|(_, line)| !(has_comments && line.starts_with('#')));
    match (lines.next(), lines.next()) {
        (None, _) => Err(FileError::new(path, None, format!("it is empty; put {what} in it"))),
        (_, Some((number, _))) => {
            Err(FileError::new(path, Some(number), format!("it must hold only {what}, on one line")))
        }
        (Some((number, line)), None) => Ok((number, line.to_owned())),
    }
}

/// The certificates of a PEM file. There is at least one.
pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, FileError> {
    let found: Option<Vec<_>> =
        CertificateDer::pem_slice_iter(text(path)?.as_bytes()).map(Result::ok).collect();
    found.filter(|found| !found.is_empty()).ok_or_else(|| {
        FileError::new(
            path,
            None,
            "it holds no whole certificate; give a PEM file with BEGIN CERTIFICATE in it",
        )
    })
}

/// The certificate authorities of a PEM file.
pub fn authorities(path: &Path) -> Result<RootCertStore, FileError> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(path)? {
        let unusable =
            |error| FileError::new(path, None, format!("{error}; give an X.509 v3 CA certificate"));
        roots.add(certificate).map_err(unusable)?;
    }
    Ok(roots)
}

/// The certificate authorities that this machine trusts.
pub fn system_authorities() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
}

/// The first private key of a PEM file.
pub fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, FileError> {
    PrivateKeyDer::from_pem_slice(text(path)?.as_bytes()).map_err(|_| {
        FileError::new(
            path,
            None,
            "it holds no usable key; give a PEM file with a private key that has no passphrase",
        )
    })
}

/// The cryptography behind every TLS connection.
pub fn crypto() -> rustls::crypto::CryptoProvider {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but aws-lc is a far heavier build")]
    rustls::crypto::ring::default_provider()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        one_line(file.path(), "the token").map_err(|error| error.to_string())
    }

    #[test]
    fn a_line_is_read_however_it_was_saved() {
        let saved: [&[u8]; 6] = [
            b"\xff\xfea\0b\0c\0\n",
            b"abc",
            b"abc \t\r\n\r\n",
            b"\xef\xbb\xbfabc\n",
            b"# mine\r abc\r",
            b"\xff\xfea\0b\0c\0\r\0\n\0",
        ];
        for bytes in saved {
            assert_eq!(read(bytes).as_deref(), Ok("abc"), "{bytes:?}");
        }
    }

    #[test]
    fn a_secret_may_begin_with_a_hash_and_a_password_may_hold_any_letter() {
        assert_eq!(read(b"\n#abc\r\n").as_deref(), Ok("#abc"));
        let file = tempfile::NamedTempFile::new().unwrap();
        for (saved, meant) in
            [("\u{feff}#caf\u{e9} 1\r\n", "#caf\u{e9} 1"), ("# ours\n\u{5bc6}#\n", "\u{5bc6}#")]
        {
            std::fs::write(&file, saved).unwrap();
            assert_eq!(password(file.path()).unwrap(), meant);
        }
    }

    #[test]
    fn a_mistake_names_the_line_and_not_the_secret() {
        for (bytes, hint) in [
            (&b"\n"[..], "it is empty"),
            (b"secret\r\n\r\nsecret", "line 3"),
            ("\nsecret\u{201d}".as_bytes(), "line 2"),
            (b"# ours\n#secret", "line 2: it must hold only the token"),
            (b"secret\xff", "UTF-8"),
            (b"s\0e\0c\0", "UTF-8"),
        ] {
            let message = read(bytes).unwrap_err();
            assert!(message.contains(hint) && !message.contains("secret"), "{message}");
        }
    }
}
