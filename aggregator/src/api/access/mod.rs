//! Who may do what. Every request, over gRPC or HTTP, passes [`gate::check`].

mod browser;
pub(crate) mod gate;
mod rate;
mod rules;
#[cfg(test)]
mod tests;
mod tls;
pub(crate) mod token_file;
mod tokens;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use sidelight_common::reload::Reloaded;
use sidelight_proto::v1::Finding;
use tokio_rustls::TlsAcceptor;

use self::rate::RateLimit;
pub use self::token_file::{NewToken, add_token, list_tokens, revoke_token};
use self::tokens::Tokens;
use crate::model::{AccessConfig, Error, finding};
use crate::state::permits::Permits;
use crate::store::offload;

/// How often the token file and the certificates are looked at for changes.
const RELOAD_EVERY: Duration = Duration::from_secs(1);
/// Calls that are being answered at once, other than output's, which has limits of its own.
const MAX_CALLS: usize = 256;

pub(crate) struct Access {
    tokens: Option<Tokens>,
    tls: Option<Reloaded<TlsAcceptor>>,
    /// Set when nothing but the network keeps others out.
    allowed_hosts: Option<Vec<String>>,
    rate: RateLimit,
    calls: Permits,
}

impl Access {
    /// Reads the files, and refuses settings that would leave task output open by accident.
    pub(crate) fn load(config: &AccessConfig, listen: SocketAddr) -> Result<Self, Error> {
        if config.tls_cert.is_none() && (config.tls_key.is_some() || config.tls_client_ca.is_some()) {
            return Err(Error(
                "--tls-key and --tls-client-ca need the server's certificate; add --tls-cert".into(),
            ));
        }
        let is_loopback = listen.ip().to_canonical().is_loopback();
        let authenticates = config.token_file.is_some() || config.tls_client_ca.is_some();
        if !is_loopback && !authenticates && !config.insecure {
            return Err(Error(format!(
                "on {listen} anyone who can reach this machine could read all task output; \
                 add --tokens FILE (see `sidelight token --help`) or --tls-client-ca FILE, or else --insecure"
            )));
        }
        if !is_loopback && config.token_file.is_some() && config.tls_cert.is_none() {
            tracing::warn!(
                "tokens and task output cross the network unencrypted; add --tls-cert, or a TLS proxy"
            );
        }
        let checks_host = !authenticates && (is_loopback || !config.allowed_hosts.is_empty());
        Ok(Self {
            tokens: config.token_file.clone().map(Tokens::load).transpose()?,
            tls: tls::load(config)?,
            allowed_hosts: checks_host.then(|| config.allowed_hosts.clone()),
            rate: RateLimit::new(config.max_requests_per_second),
            calls: Permits::new(MAX_CALLS, "calls", "try again shortly"),
        })
    }

    pub(crate) fn tls(&self) -> Option<Arc<TlsAcceptor>> {
        self.tls.as_ref().map(Reloaded::current)
    }

    /// Changed files that could not be taken into use.
    pub(crate) fn findings(&self) -> impl Iterator<Item = Finding> {
        let failures =
            [self.tokens.as_ref().and_then(Tokens::failure), self.tls.as_ref().and_then(Reloaded::failure)];
        failures.into_iter().flatten().map(|error| {
            let problem =
                format!("A changed file cannot be used, so what it held before still holds: {error}.");
            finding::warning("reload-failed", problem, "Mend the file. It is read again when it changes.")
        })
    }
}

pub(crate) async fn reload_regularly(access: Arc<Access>) {
    loop {
        tokio::time::sleep(RELOAD_EVERY).await;
        let access = access.clone();
        let reload = move || {
            access.tokens.iter().for_each(Tokens::reload);
            access.tls.iter().for_each(|tls| drop(tls.reload()));
        };
        let _ = offload(reload).await;
    }
}
