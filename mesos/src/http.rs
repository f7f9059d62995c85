//! The HTTP client for agents and masters. Every request goes through [`Client::open`].

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderValue, LOCATION};
use reqwest::{ClientBuilder, Response, redirect};
use sidelight_proto::reload::Reloaded;
use sidelight_proto::secret_file;

use crate::address::{Address, Daemon};
use crate::credentials::Credentials;
use crate::json::Document;
pub use crate::tls::TlsProblem;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Mesos refuses this type with a `charset` added.
const JSON: &str = "application/json";

/// What one request may cost.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// From connecting to the reply's last byte.
    pub timeout: Duration,
    pub max_reply_bytes: usize,
}

/// What went wrong with a request.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Problem {
    /// No connection could be made, or it broke. Holds the cause.
    Unreachable(String),
    /// Holds the cause too.
    Tls(TlsProblem, String),
    TimedOut(Duration),
    /// 401.
    Unauthenticated,
    /// 403.
    Forbidden,
    /// 503: an agent is recovering, or no master leads.
    Unavailable,
    /// Holds the `Location` header, which may lack a scheme.
    Redirected(String),
    /// Any other status but success.
    Status(u16),
    /// Holds the limit in bytes.
    TooLarge(usize),
    /// The reply is not what this route gives.
    NotMesos,
    /// A master answered in place of an agent, or the reverse.
    WrongDaemon,
    /// The request was not sent, because the daemon has dropped the connection on it before.
    Withheld,
}

/// A failed request. Its message names the URL, the problem and the likely fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    url: String,
    daemon: Daemon,
    problem: Problem,
    sent_credentials: bool,
    was_dropped: bool,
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

    fn broken(self, error: &reqwest::Error) -> Self {
        let was_dropped = !error.is_connect() && matches!(self.problem, Problem::Unreachable(_));
        Self { was_dropped, ..self }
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

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause(), self.remedy())
    }
}

impl std::error::Error for Error {}

/// Credentials or TLS files that cannot be used. The message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SetupError(pub(crate) String);

/// A client that uses no proxy and follows no redirect, so it talks only to the address given.
#[derive(Clone)]
pub struct Client {
    limits: Limits,
    files: Arc<Reloaded<Loaded>>,
    has_files: bool,
}

/// What is made from the files of the credentials.
struct Loaded {
    http: reqwest::Client,
    authorization: Option<HeaderValue>,
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("limits", &self.limits).finish_non_exhaustive()
    }
}

impl Client {
    /// A client whose `get` and `call` keep to `limits`. It blocks to read files.
    ///
    /// It sends the credentials with every request, so use it only for addresses that may have them.
    pub fn new(limits: Limits, credentials: Credentials) -> Result<Self, SetupError> {
        // It fails only when a provider is installed already.
        let _ = secret_file::crypto().install_default();
        let paths = credentials.paths();
        let has_files = !paths.is_empty();
        let read = move || {
            Ok(Loaded { authorization: credentials.authorization()?, http: credentials.secure(builder)? })
        };
        let files = Reloaded::load(paths, Box::new(read)).map_err(|error| SetupError(error.to_string()))?;
        Ok(Self { limits, files: Arc::new(files), has_files })
    }

    /// GETs a route.
    pub async fn get(&self, address: &Address, route: &str) -> Result<Document, Error> {
        self.fetch(address, route, None).await
    }

    /// POSTs a call, given as JSON, to the v1 operator API.
    pub async fn call(&self, address: &Address, call: &str) -> Result<Document, Error> {
        self.fetch(address, "/api/v1", Some(call)).await
    }

    /// Sends a GET, or a POST if there is a body, and returns a successful reply unread.
    /// The timeout covers only the headers, so this suits a stream.
    pub async fn open(&self, address: &Address, route: &str, body: Option<&str>) -> Result<Response, Error> {
        let Loaded { http, authorization } = &*self.loaded().await;
        let sent_credentials = authorization.is_some();
        let fail = |problem| Error { sent_credentials, ..Error::new(address, route, problem) };
        let mut request = match body {
            Some(body) => http.post(address.url(route)).header(CONTENT_TYPE, JSON).body(body.to_owned()),
            None => http.get(address.url(route)),
        };
        if let Some(value) = authorization {
            request = request.header(AUTHORIZATION, value);
        }
        let response = tokio::time::timeout(self.limits.timeout, request.header(ACCEPT, JSON).send())
            .await
            .map_err(|_| fail(Problem::TimedOut(self.limits.timeout)))?
            .map_err(|error| fail(connection_problem(&error)).broken(&error))?;
        Err(fail(match response.status().as_u16() {
            200..=299 => return Ok(response),
            301 | 302 | 303 | 307 | 308 => {
                let location = response.headers().get(LOCATION).and_then(|value| value.to_str().ok());
                Problem::Redirected(location.unwrap_or_default().to_owned())
            }
            401 => Problem::Unauthenticated,
            403 => Problem::Forbidden,
            503 => Problem::Unavailable,
            status => Problem::Status(status),
        }))
    }

    async fn loaded(&self) -> Arc<Loaded> {
        if self.has_files {
            let files = self.files.clone();
            off_thread(move || files.reload()).await;
        }
        self.files.current()
    }

    async fn fetch(&self, address: &Address, route: &str, body: Option<&str>) -> Result<Document, Error> {
        let fail = |problem| Error::new(address, route, problem);
        let Limits { timeout, max_reply_bytes } = self.limits;
        let read = async {
            let response = self.open(address, route, body).await?;
            read_body(response, max_reply_bytes, fail).await
        };
        let bytes =
            tokio::time::timeout(timeout, read).await.map_err(|_| fail(Problem::TimedOut(timeout)))??;
        let document = off_thread(|| Document::parse(bytes).ok()).await;
        document.ok_or_else(|| fail(Problem::NotMesos))
    }
}

/// Decodes away from the async threads, since a reply can be many megabytes.
pub(crate) async fn off_thread<T: Send + 'static>(
    decode: impl FnOnce() -> Option<T> + Send + 'static,
) -> Option<T> {
    tokio::task::spawn_blocking(decode).await.ok().flatten()
}

async fn read_body(
    mut response: Response,
    limit: usize,
    fail: impl Fn(Problem) -> Error,
) -> Result<Vec<u8>, Error> {
    let announced = usize::try_from(response.content_length().unwrap_or(0)).unwrap_or(usize::MAX);
    if announced > limit {
        return Err(fail(Problem::TooLarge(limit)));
    }
    let mut bytes = Vec::with_capacity(announced);
    let broken = |error| fail(Problem::Unreachable(root_cause(&error))).broken(&error);
    while let Some(chunk) = response.chunk().await.map_err(broken)? {
        if bytes.len() + chunk.len() > limit {
            return Err(fail(Problem::TooLarge(limit)));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

fn builder() -> ClientBuilder {
    reqwest::Client::builder()
        .no_proxy()
        .redirect(redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .user_agent(concat!("sidelight/", env!("CARGO_PKG_VERSION")))
}

fn connection_problem(error: &reqwest::Error) -> Problem {
    match TlsProblem::find(error) {
        Some(problem) => Problem::Tls(problem, root_cause(error)),
        None => Problem::Unreachable(root_cause(error)),
    }
}

pub(crate) fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
