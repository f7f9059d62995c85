//! TLS to PostgreSQL, with the checks that libpq makes for each `sslmode`.

use std::path::PathBuf;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use sidelight_common::secret_file::{self, FileError};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

pub(super) struct Tls {
    pub(super) mode: Mode,
    /// A file of authorities, or `system`.
    pub(super) roots: Option<PathBuf>,
    pub(super) cert_file: Option<PathBuf>,
    pub(super) key_file: Option<PathBuf>,
}

impl Tls {
    /// The way to try first, and the one to try if the server refuses that.
    pub(super) fn attempts(&self, host: &str) -> (SslMode, Option<SslMode>) {
        match self.mode {
            _ if host.starts_with('/') => (SslMode::Disable, None),
            Mode::Disable => (SslMode::Disable, None),
            Mode::Allow => (SslMode::Disable, Some(SslMode::Require)),
            Mode::Prefer => (SslMode::Prefer, Some(SslMode::Disable)),
            Mode::Require | Mode::VerifyCa | Mode::VerifyFull => (SslMode::Require, None),
        }
    }

    /// With the files as they are now.
    pub(super) fn connector(&self) -> Result<MakeRustlsConnect, FileError> {
        let roots = match &self.roots {
            None => None,
            Some(path) if path.as_os_str() == "system" => Some(secret_file::system_authorities()),
            Some(path) => Some(secret_file::authorities(path)?),
        };
        let crypto = Arc::new(secret_file::crypto());
        let algorithms = crypto.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(crypto)
            .with_safe_default_protocol_versions()
            .expect("ring has the default versions")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier { mode: self.mode, roots, algorithms }));
        let config = match &self.cert_file {
            None => builder.with_no_client_auth(),
            Some(cert_file) => {
                let key_file = self.key_file.as_ref().unwrap_or(cert_file);
                builder
                    .with_client_auth_cert(
                        secret_file::certificates(cert_file)?,
                        secret_file::private_key(key_file)?,
                    )
                    .map_err(|error| {
                        FileError::new(key_file, None, format!("{error}; give the certificate's own key"))
                    })?
            }
        };
        Ok(MakeRustlsConnect::new(config))
    }
}

#[derive(Debug)]
struct Verifier {
    mode: Mode,
    roots: Option<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let certificate = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(
                &certificate,
                roots,
                intermediates,
                now,
                self.algorithms.all,
            )?;
            if self.mode == Mode::VerifyFull {
                verify_server_name(&certificate, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
