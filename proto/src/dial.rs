//! Reaching an aggregator that asks for TLS or a token.

use std::net::SocketAddr;
use std::path::PathBuf;

use sidelight_common::secret_file::{self, FileError};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::transport::{ClientTlsConfig, Endpoint, Identity};
use tonic::{Request, Status};

use crate::address::{AddressError, server_url};
use crate::servers::Target;

/// The files that a client proves itself with, and checks the server against. All are optional.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Credentials {
    /// It holds a bearer token.
    pub token_file: Option<PathBuf>,
    /// The authorities to trust, as PEM. Default: the system's.
    pub ca_file: Option<PathBuf>,
    /// A client certificate, as PEM.
    pub cert_file: Option<PathBuf>,
    /// Its key, as PEM. Default: the key is in `cert_file`.
    pub key_file: Option<PathBuf>,
}

/// An address or a file that cannot be used. The message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DialError(String);

impl From<FileError> for DialError {
    fn from(error: FileError) -> Self {
        Self(error.to_string())
    }
}

impl From<AddressError> for DialError {
    fn from(error: AddressError) -> Self {
        Self(error.to_string())
    }
}

/// Adds the token, if there is one, to every call. Give it to a client's `with_interceptor`.
#[derive(Clone, Default)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = &self.0 {
            request.metadata_mut().insert("authorization", value.clone());
        }
        Ok(request)
    }
}

impl Credentials {
    /// Reads the files as they are now, so calling it for each connection picks up renewed ones.
    pub fn load(&self, server: &str) -> Result<(Endpoint, Bearer), DialError> {
        self.endpoint(&server_url(server)?, None)
    }

    /// Like [`Self::load`], for one target of a list.
    pub fn load_target(&self, target: &Target) -> Result<(Endpoint, Bearer), DialError> {
        self.endpoint(&target.url, target.socket)
    }

    fn endpoint(&self, url: &str, socket: Option<SocketAddr>) -> Result<(Endpoint, Bearer), DialError> {
        let unusable = |error: tonic::transport::Error| {
            let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            DialError(format!(
                "cannot set up a connection to {url}: {cause}; check the address and the TLS files"
            ))
        };
        let mut endpoint = Endpoint::from_shared(url.to_owned()).map_err(unusable)?;
        let named = endpoint.uri().clone();
        if let Some(socket) = socket {
            let scheme = named.scheme_str().unwrap_or_default();
            endpoint = Endpoint::from_shared(format!("{scheme}://{socket}"))
                .map_err(unusable)?
                .origin(named.clone());
        }
        if url.starts_with("https:") {
            let mut tls = self.tls()?;
            // The certificate is for the name, whichever of its addresses is dialled.
            if let Some(name) = socket.and(named.host()) {
                tls = tls.domain_name(name);
            }
            endpoint = endpoint.tls_config(tls).map_err(unusable)?;
        } else if self.ca_file.is_some() || self.cert_file.is_some() {
            return Err(DialError(format!(
                "TLS files are given, but {url} is not encrypted; write it with https://"
            )));
        }
        Ok((endpoint, self.bearer()?))
    }

    fn bearer(&self) -> Result<Bearer, FileError> {
        let Some(path) = &self.token_file else { return Ok(Bearer(None)) };
        let line = secret_file::one_line(path, "the token")?;
        let value = AsciiMetadataValue::try_from(format!("Bearer {}", line.trim_start_matches("Bearer ")));
        let mut value = value.map_err(|_| FileError::new(path, None, "it holds no token; copy it again"))?;
        value.set_sensitive(true);
        Ok(Bearer(Some(value)))
    }

    fn tls(&self) -> Result<ClientTlsConfig, FileError> {
        let roots = match &self.ca_file {
            Some(path) => secret_file::authorities(path)?,
            None => secret_file::system_authorities(),
        };
        let tls = ClientTlsConfig::new().trust_anchors(roots.roots);
        let Some(cert_file) = &self.cert_file else { return Ok(tls) };
        let key_file = self.key_file.as_ref().unwrap_or(cert_file);
        // The files are parsed here first, so that an error names the file.
        secret_file::certificates(cert_file)?;
        secret_file::private_key(key_file)?;
        Ok(tls.identity(Identity::from_pem(secret_file::text(cert_file)?, secret_file::text(key_file)?)))
    }
}
