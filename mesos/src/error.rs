//! Why a request to Mesos failed or could not be set up, and the likely fix.

use std::time::Duration;

use crate::address::{Address, Daemon};
use crate::tls::TlsProblem;

/// What went wrong with a request.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Problem {
    /// No connection could be made, or it broke. The text is the cause.
    Unreachable(String),
    /// The TLS handshake failed. The text is the cause.
    Tls(TlsProblem, String),
    TimedOut(Duration),
    /// 401.
    Unauthenticated,
    /// 403.
    Forbidden,
    /// 503: an agent is recovering, or no master leads.
    Unavailable,
    /// The reply is a redirect to this `Location`, which may lack a scheme.
    Redirected(String),
    /// Any other status but success.
    Status(u16),
    /// The reply is longer than this many bytes.
    TooLarge(usize),
    /// The reply is not what this route gives.
    NotMesos,
    /// A master answered in place of an agent, or the reverse.
    WrongDaemon,
    /// The request was not sent, because the daemon has dropped the connection on it before.
    Withheld,
}

/// A failed request. Its message names the URL, the problem and the likely fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}; {}", self.cause(), self.remedy())]
pub struct Error {
    pub(crate) url: String,
    pub(crate) daemon: Daemon,
    pub(crate) problem: Problem,
    pub(crate) sent_credentials: bool,
    pub(crate) was_dropped: bool,
}

impl Error {
    /// An error for a request to `route` at `address`.
    pub fn new(address: &Address, route: &str, problem: Problem) -> Self {
        let (url, daemon) = (address.url(route), address.daemon());
        Self { url, daemon, problem, sent_credentials: false, was_dropped: false }
    }

    /// Whether the connection broke after it was made, as it does when a request aborts the daemon.
    pub fn was_dropped(&self) -> bool {
        self.was_dropped
    }

    /// What went wrong.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// The URL and what went wrong, for people.
    pub fn cause(&self) -> String {
        let what = match (&self.problem, self.daemon) {
            (Problem::Unreachable(cause), _) => format!("cannot be reached ({cause})"),
            (Problem::Tls(_, cause), _) => format!("failed the TLS handshake ({cause})"),
            (Problem::TimedOut(timeout), _) => format!("did not answer within {timeout:?}"),
            (Problem::Unauthenticated, _) => "answered 401 Unauthorized".into(),
            (Problem::Forbidden, _) => "answered 403 Forbidden".into(),
            (Problem::Unavailable, _) => "answered 503 Service Unavailable".into(),
            (Problem::Redirected(_), _) => {
                "answered with a redirect, as a master that does not lead does".into()
            }
            (Problem::Status(status), _) => format!("answered with status {status}"),
            (Problem::TooLarge(limit), _) => format!("sent a reply of more than {limit} bytes"),
            (Problem::Withheld, daemon) => {
                format!("is not asked, since the {daemon} once dropped that request")
            }
            (Problem::NotMesos, daemon) => format!("did not answer as a Mesos {daemon} does"),
            (Problem::WrongDaemon, Daemon::Agent) => "belongs to a Mesos master, not an agent".into(),
            (Problem::WrongDaemon, Daemon::Master) => "belongs to a Mesos agent, not a master".into(),
        };
        format!("{} {what}", self.url)
    }

    /// The likely fix, for people.
    pub fn remedy(&self) -> String {
        let (daemon, port) = (self.daemon, self.daemon.default_port());
        match (&self.problem, daemon) {
            (Problem::Unreachable(_), _) => format!(
                "check that the Mesos {daemon} is running, and give the address in its --ip and --port \
                 (usually {port}), which need not be localhost, with https:// if it speaks TLS"
            ),
            (Problem::Tls(problem, _), _) => problem.remedy(daemon),
            (Problem::TimedOut(_), _) => format!("check whether the {daemon} is overloaded or stuck"),
            (Problem::Unauthenticated, _) if !self.sent_credentials => format!(
                "give --{daemon}-credentials a file with a principal and secret that the {daemon} accepts, \
                 or use --{daemon}-authorization"
            ),
            (Problem::Unauthenticated, Daemon::Agent) => {
                "check the principal and secret against the agent's --http_credentials, or renew the token"
                    .into()
            }
            (Problem::Unauthenticated, Daemon::Master) => {
                "check the principal and secret against the master's --credentials, or renew the token".into()
            }
            (Problem::Forbidden, _) => format!("allow this route in the {daemon}'s --acls"),
            (Problem::Unavailable, Daemon::Agent) => "wait for the agent to finish recovering".into(),
            (Problem::Unavailable, Daemon::Master) => "wait for a master to be elected and to recover".into(),
            (Problem::Withheld, _) => format!("look for a crash in the {daemon}'s log"),
            (Problem::TooLarge(_), _) => format!("lower the {daemon}'s --max_completed_* flags"),
            (Problem::Redirected(_), Daemon::Master) => "give the addresses of all masters".into(),
            _ => format!("give the {daemon}'s own host and port (usually {port}), with no path"),
        }
    }
}

/// Credentials or TLS files that cannot be used. The message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SetupError(pub(crate) String);

pub(crate) fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
