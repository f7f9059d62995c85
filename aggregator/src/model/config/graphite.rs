//! Where metrics are pushed.

use std::time::Duration;

/// Where and how to push metrics to Graphite. [`GraphiteConfig::new`] fills in the defaults.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GraphiteConfig {
    /// `host` or `host:port` of carbon's plaintext listener. The default port is 2003.
    pub address: String,
    /// What every path begins with. Default `sidelight`.
    pub prefix: String,
    /// Default one minute, and at least one second.
    pub interval: Duration,
}

impl GraphiteConfig {
    pub fn new(address: impl Into<String>) -> Self {
        Self { address: address.into(), prefix: "sidelight".into(), interval: Duration::from_secs(60) }
    }
}
