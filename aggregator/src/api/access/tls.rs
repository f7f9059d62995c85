//! The server's TLS settings.

use std::path::Path;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::server::WebPkiClientVerifier;
use sidelight_common::reload::Reloaded;
use sidelight_common::secret_file::{self, FileError};
use tokio_rustls::TlsAcceptor;

use crate::model::AccessConfig;

pub(super) fn load(config: &AccessConfig) -> Result<Option<Reloaded<TlsAcceptor>>, FileError> {
    let Some(cert) = config.tls_cert.clone() else { return Ok(None) };
    let (key, client_ca) = (config.tls_key.clone().unwrap_or(cert.clone()), config.tls_client_ca.clone());
    let paths = [cert.clone(), key.clone()].into_iter().chain(client_ca.clone()).collect();
    Reloaded::load(paths, Box::new(move || acceptor(&cert, &key, client_ca.as_deref()))).map(Some)
}

fn acceptor(cert: &Path, key: &Path, client_ca: Option<&Path>) -> Result<TlsAcceptor, FileError> {
    let crypto = Arc::new(secret_file::crypto());
    let clients = match client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(path) => WebPkiClientVerifier::builder_with_provider(
            secret_file::authorities(path)?.into(),
            crypto.clone(),
        )
        .build()
        .map_err(|error| FileError::new(path, None, error.to_string()))?,
    };
    let (chain, private_key) = (secret_file::certificates(cert)?, secret_file::private_key(key)?);
    let mut config = ServerConfig::builder_with_provider(crypto)
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_client_cert_verifier(clients).with_single_cert(chain, private_key))
        .map_err(|error| {
            let problem =
                format!("it does not go with {} ({error}); give that certificate's key", cert.display());
            FileError::new(key, None, problem)
        })?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(TlsAcceptor::from(Arc::new(config)))
}
