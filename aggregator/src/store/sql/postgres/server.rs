//! Connects to whichever host is the primary, and says what PostgreSQL's errors mean for us.

use std::error::Error as _;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sidelight_common::secret_file;
use tokio_postgres::config::{ChannelBinding, TargetSessionAttrs};
use tokio_postgres::error::SqlState;
use tokio_postgres::tls::TlsStream;
use tokio_postgres::{Client, Config, Connection, Error, Socket};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use super::Address;
use crate::model::{Result, StoreError};
use crate::store::url::root_cause;

/// A host that acknowledges no packet for this long is given up.
const SILENCE: Duration = Duration::from_secs(5);
/// After a failure to connect, others fail at once for this long, so that queues drain.
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);

/// The schema has identity columns, which came with this version.
const OLDEST_VERSION: u32 = 10;

/// An acknowledgement promises a synced commit, so `synchronous_commit = off` is overridden. The
/// queries are all written for indexes, and a plan that was made while a table was empty is kept.
/// Settings that only some versions have are set through `pg_settings`.
const SETTINGS: &str = "
    SET enable_seqscan = off; SET max_parallel_workers_per_gather = 0;
    SET standard_conforming_strings = on;
    SELECT set_config(name, wanted, false) FROM pg_settings JOIN (VALUES
        ('synchronous_commit', 'on'), ('default_toast_compression', 'lz4'), ('idle_session_timeout', '0'),
        ('client_connection_check_interval', '1000'), ('tcp_keepalives_idle', '10'),
        ('tcp_keepalives_interval', '2'), ('tcp_keepalives_count', '5'), ('jit', 'off')
    ) settings (name, wanted) USING (name)
    WHERE (name <> 'synchronous_commit' OR setting = 'off') AND (enumvals IS NULL OR wanted = ANY (enumvals))";

/// A client, and the task of the calling runtime that drives its connection.
type Connected = (Client, AbortOnDropHandle<Result<(), Error>>);

pub(crate) struct Server {
    pub(crate) address: Address,
    /// The host that answered last, which is tried first.
    primary: AtomicUsize,
    failure: Mutex<Option<(Instant, StoreError)>>,
}

impl Server {
    pub(crate) fn new(address: Address) -> Self {
        Self { address, primary: AtomicUsize::new(0), failure: Mutex::default() }
    }

    pub(super) async fn connect(&self, settings: &str) -> Result<Connected> {
        if let Some((_, error)) = self.failure.lock().clone().filter(|(at, _)| at.elapsed() < RECONNECT_PAUSE)
        {
            return Err(error);
        }
        let connected = self.find_primary(settings).await;
        *self.failure.lock() = connected.as_ref().err().map(|error| (Instant::now(), error.clone()));
        connected
    }

    async fn find_primary(&self, settings: &str) -> Result<Connected> {
        let Address { hosts, connect_timeout, schema, .. } = &self.address;
        let unusable = |error: secret_file::FileError| StoreError::Failed(error.to_string());
        let (config, tls) =
            (self.config().map_err(unusable)?, self.address.tls.connector().map_err(unusable)?);
        let settings = format!("SET search_path = \"{schema}\"; {settings}; {SETTINGS}");
        let (first, mut problems, mut is_refused) = (self.primary.load(Ordering::Relaxed), Vec::new(), false);
        for position in (first..hosts.len()).chain(0..first) {
            let (host, port) = &hosts[position];
            let attempt = async {
                let (client, connection) = self.log_in(config.clone(), host, *port, &tls).await?;
                if let Err(too_old) = check_version(connection.parameter("server_version"), host, *port) {
                    return Ok(Err(too_old));
                }
                let connection = AbortOnDropHandle::new(tokio::spawn(connection));
                client.batch_execute(&settings).await.map(|()| Ok((client, connection)))
            };
            let problem = match tokio::time::timeout(*connect_timeout, attempt).await {
                Ok(Ok(connected)) => {
                    self.primary.store(position, Ordering::Relaxed);
                    return connected;
                }
                Ok(Err(error)) => {
                    is_refused |= !is_outage(&error);
                    describe(&error)
                }
                Err(_) => format!("no answer in {} s", connect_timeout.as_secs()),
            };
            problems.push(format!("{host}:{port}: {problem}"));
        }
        let problems = problems.join("; ");
        Err(if is_refused {
            StoreError::Failed(format!(
                "cannot log in to PostgreSQL ({problems}); check the user, password, database and TLS settings of --store"
            ))
        } else {
            StoreError::Unavailable(format!("PostgreSQL cannot be reached ({problems})"))
        })
    }

    /// With the password's file as it is now.
    fn config(&self) -> Result<Config, secret_file::FileError> {
        let address = &self.address;
        let mut config = Config::new();
        config.user(&address.user).dbname(&address.database).application_name(&address.application);
        config.target_session_attrs(TargetSessionAttrs::ReadWrite).tcp_user_timeout(SILENCE);
        config.keepalives_idle(SILENCE / 2).keepalives_interval(Duration::from_secs(1));
        // It would fail behind a proxy that passes logins on under a certificate of its own.
        config.channel_binding(ChannelBinding::Disable);
        let in_file = address.password_file.as_deref().map(secret_file::password);
        if let Some(password) = in_file.transpose()?.or_else(|| address.password.clone()) {
            config.password(password);
        }
        if let Some(options) = &address.options {
            config.options(options);
        }
        Ok(config)
    }

    async fn log_in(
        &self,
        mut config: Config,
        host: &str,
        port: u16,
        tls: &MakeRustlsConnect,
    ) -> Result<(Client, Connection<Socket, impl TlsStream + Send + Unpin + use<>>), Error> {
        let (first, second) = self.address.tls.attempts(host);
        let mut outcome = config.host(host).port(port).ssl_mode(first).connect(tls.clone()).await;
        if let (Err(error), Some(second)) = (&outcome, second)
            && !is_outage(error)
        {
            outcome = config.ssl_mode(second).connect(tls.clone()).await.or(outcome);
        }
        outcome
    }
}

/// The server gives its version as in `9.6.24` or `15.4 (Debian 15.4-1)`.
fn check_version(version: Option<&str>, host: &str, port: u16) -> Result<()> {
    let is_old = |version: &&str| {
        version
            .split('.')
            .next()
            .and_then(|major| major.parse().ok())
            .is_some_and(|major: u32| major < OLDEST_VERSION)
    };
    version.filter(is_old).map_or(Ok(()), |version| {
        Err(StoreError::Failed(format!(
            "{host}:{port} runs PostgreSQL {version}; give --store a server of version {OLDEST_VERSION} or later"
        )))
    })
}

/// Whether waiting may mend it, and the connection is of no further use.
pub(super) fn is_outage(error: &Error) -> bool {
    let Some(code) = error.code() else {
        let io = error.source().and_then(|source| source.downcast_ref::<io::Error>());
        let is_tls = |io: &io::Error| io.get_ref().is_some_and(|inner| inner.is::<rustls::Error>());
        return error.is_closed() || io.is_some_and(|io| !is_tls(io));
    };
    let others = [
        SqlState::TOO_MANY_CONNECTIONS,
        SqlState::READ_ONLY_SQL_TRANSACTION,
        SqlState::IDLE_IN_TRANSACTION_SESSION_TIMEOUT,
    ];
    // Connection exceptions, and the server's stops and starts.
    code.code().starts_with("08") || code.code().starts_with("57P") || others.contains(code)
}

pub(super) fn failure(error: &Error) -> StoreError {
    let problem = describe(error);
    match error.code() {
        _ if is_outage(error) => {
            StoreError::Unavailable(format!("the connection to PostgreSQL was lost ({problem})"))
        }
        Some(&SqlState::DATA_CORRUPTED | &SqlState::INDEX_CORRUPTED) => {
            StoreError::Damaged(format!("the database is damaged ({problem}); restore it from a backup"))
        }
        _ => StoreError::Failed(format!("PostgreSQL failed: {problem}")),
    }
}

/// Without the error's detail, which may quote a row.
fn describe(error: &Error) -> String {
    error.as_db_error().map_or_else(|| root_cause(error), |error| error.message().to_owned())
}
