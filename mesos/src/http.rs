//! The HTTP client for agents and masters. Every request goes through [`Client::open`].

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderValue, LOCATION};
use reqwest::{ClientBuilder, Response, redirect};
use sidelight_common::reload::Reloaded;
use sidelight_common::secret_file;

use crate::address::Address;
use crate::credentials::Credentials;
use crate::error::root_cause;
pub use crate::error::{Error, Problem, SetupError};
use crate::json::Document;
pub use crate::tls::TlsProblem;

pub(crate) const OPERATOR_API: &str = "/api/v1";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Mesos refuses this type with a `charset` added.
const JSON: &str = "application/json";

/// What one request may cost.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// It runs from connecting to the reply's last byte.
    pub timeout: Duration,
    pub max_reply_bytes: usize,
}

/// A client that uses no proxy and follows no redirect, so it talks only to the address given.
#[derive(Clone)]
pub struct Client {
    limits: Limits,
    files: Arc<Reloaded<Transport>>,
    has_files: bool,
}

/// What is made from the files of the credentials.
struct Transport {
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
            Ok(Transport {
                authorization: credentials.authorization()?,
                http: credentials.build_client(builder)?,
            })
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
        self.fetch(address, OPERATOR_API, Some(call)).await
    }

    /// Sends a GET, or a POST if there is a body, and returns a successful reply unread.
    /// The timeout covers only the headers, so this suits a stream.
    pub async fn open(&self, address: &Address, route: &str, body: Option<&str>) -> Result<Response, Error> {
        let Transport { http, authorization } = &*self.transport().await;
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
            .map_err(|error| connection_error(&error, fail))?;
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

    /// Sends a GET, or a POST if there is a body, and parses the reply on a blocking thread.
    pub(crate) async fn request<T: Send + 'static>(
        &self,
        address: &Address,
        route: &str,
        body: Option<&str>,
        parse: fn(&Document) -> Result<T, Problem>,
    ) -> Result<T, Error> {
        let reply = self.fetch(address, route, body).await?;
        let parsed = run_blocking(move || Some(parse(&reply))).await.unwrap_or(Err(Problem::NotMesos));
        parsed.map_err(|problem| Error::new(address, route, problem))
    }

    async fn transport(&self) -> Arc<Transport> {
        if self.has_files {
            let files = self.files.clone();
            run_blocking(move || files.reload()).await;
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
        let document = run_blocking(|| Document::parse(bytes).ok()).await;
        document.ok_or_else(|| fail(Problem::NotMesos))
    }
}

/// Decodes away from the async threads, since a reply can be many megabytes.
pub(crate) async fn run_blocking<T: Send + 'static>(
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
    let broken = |error| Error { was_dropped: true, ..fail(Problem::Unreachable(root_cause(&error))) };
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

fn connection_error(error: &reqwest::Error, fail: impl Fn(Problem) -> Error) -> Error {
    match TlsProblem::find(error) {
        Some(problem) => fail(Problem::Tls(problem, root_cause(error))),
        None => Error { was_dropped: !error.is_connect(), ..fail(Problem::Unreachable(root_cause(error))) },
    }
}
