//! Who may reach an aggregator.

use std::path::PathBuf;

/// Who may reach an aggregator. The default asks for nothing, and so serves only loopback.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AccessConfig {
    /// The tokens that callers must present, as [`crate::add_token`] writes them.
    pub token_file: Option<PathBuf>,
    /// The server's certificate chain, as PEM. With it, the port speaks only TLS.
    pub tls_cert: Option<PathBuf>,
    /// Its key, as PEM. Default: the key is in `tls_cert`.
    pub tls_key: Option<PathBuf>,
    /// With it, every client must present a certificate from one of these authorities.
    pub tls_client_ca: Option<PathBuf>,
    /// Allows listening beyond loopback with neither tokens nor client certificates.
    pub insecure: bool,
    /// Host names that an aggregator without authentication answers to, besides `localhost`.
    pub allowed_hosts: Vec<String>,
    /// For each client address. Five seconds' worth may come at once. Default 1,000.
    pub max_requests_per_second: u32,
}

impl Default for AccessConfig {
    fn default() -> Self {
        Self {
            token_file: None,
            tls_cert: None,
            tls_key: None,
            tls_client_ca: None,
            insecure: false,
            allowed_hosts: Vec::new(),
            max_requests_per_second: 1000,
        }
    }
}
