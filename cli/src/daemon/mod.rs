//! The commands that keep running, and what they share: logs, limits and an orderly stop.

mod access;
pub(crate) mod aggregator;
pub(crate) mod demo;
mod graphite;
pub(crate) mod mesos;
mod output;
pub(crate) mod sidecar;
pub(crate) mod store;

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use clap::ValueEnum;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sidelight_proto::address::DEFAULT_PORT;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;

use crate::error::{Error, Exit, Result};

/// Linux's default ceiling, for when the hard limit is infinite.
const MAX_DESCRIPTORS: u64 = 1 << 20;
/// After the drain, a thread that is stuck in a read or a name lookup is waited for this long.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(next_help_heading = "Logging (to stderr)")]
pub(crate) struct LogArgs {
    /// error, warn, info, debug or trace, or a list such as warn,sidelight_sidecar=debug
    #[arg(long, value_name = "LEVEL", value_parser = parse_log_level, default_value = "info")]
    log_level: String,
    /// Lines for people, or a JSON object on each line
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

fn parse_log_level(text: &str) -> std::result::Result<String, String> {
    // The filter would take a misspelt level for a module's name, and log nothing.
    for directive in text.split(',') {
        let level = directive.rsplit('=').next().unwrap_or(directive);
        level
            .parse::<tracing::level_filters::LevelFilter>()
            .map_err(|_| format!("{level:?} is not one of error, warn, info, debug and trace"))?;
    }
    EnvFilter::try_new(text).map(|_| text.to_owned()).map_err(|error| error.to_string())
}

impl LogArgs {
    fn start(&self) {
        let logs = tracing_subscriber::fmt()
            .with_env_filter(&self.log_level)
            .with_writer(io::stderr)
            .log_internal_errors(false);
        let colored = anstream::AutoStream::choice(&io::stderr()) != anstream::ColorChoice::Never;
        match self.log_format {
            LogFormat::Text => logs.with_ansi(colored).with_target(false).init(),
            LogFormat::Json => logs.json().flatten_event(true).init(),
        }
    }
}

fn run(log: &LogArgs, mut runtime: Builder, daemon: impl Future<Output = Result>) -> Result {
    log.start();
    raise_descriptor_limit();
    let runtime = runtime.enable_all().build()?;
    let result = runtime.block_on(daemon);
    runtime.shutdown_timeout(SHUTDOWN_TIMEOUT);
    if let (Err(error), LogFormat::Json) = (&result, log.log_format) {
        // Whatever collects these logs must find the reason among them.
        tracing::error!("{}", error.message);
        return Err(Error::silent(error.exit));
    }
    result
}

/// A token that SIGTERM or SIGINT cancels. A second signal ends the process at once.
fn stop_signal() -> io::Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signals, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                if stop.is_cancelled() {
                    std::process::exit(Exit::Failure as i32);
                }
                tracing::info!("stopping; a second signal stops at once");
                stop.cancel();
            }
        });
    }
    Ok(stop)
}

/// The usual soft limit of 1,024 is fewer than a large cluster's connections or a busy agent's files.
fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(MAX_DESCRIPTORS).min(MAX_DESCRIPTORS);
    if limit.current.is_some_and(|current| current < wanted)
        && let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit })
    {
        tracing::warn!(%error, limit = limit.current, "cannot raise the limit on open files");
    }
}

/// Parses `HOST:PORT`, a host alone, or a port alone, which is then on loopback.
fn parse_listen_address(text: &str) -> std::result::Result<SocketAddr, &'static str> {
    let text = text.trim().trim_start_matches("http://").trim_end_matches('/');
    let addresses = match text.parse::<u16>() {
        Ok(port) => ("127.0.0.1", port).to_socket_addrs(),
        Err(_) => text.to_socket_addrs().or_else(|_| (text, DEFAULT_PORT).to_socket_addrs()),
    };
    // Clients default to 127.0.0.1, so `localhost` must not come out as ::1.
    let address = addresses.into_iter().flatten().min_by_key(SocketAddr::is_ipv6);
    address.ok_or("write it like 127.0.0.1:7450, or 0.0.0.0:7450 for every interface")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listen_address_may_leave_out_its_host_or_its_port() {
        for (text, address) in
            [("9000", "127.0.0.1:9000"), ("0.0.0.0", "0.0.0.0:7450"), ("http://[::1]:80/", "[::1]:80")]
        {
            assert_eq!(parse_listen_address(text).unwrap().to_string(), address);
        }
    }

    #[test]
    fn a_misspelt_log_level_is_refused() {
        assert!(parse_log_level("warn,sidelight_sidecar=debug").is_ok());
        assert!(parse_log_level("verbose").unwrap_err().contains("debug"));
    }
}
