//! Chooses an aggregator and dials it. Everything about the transport is settled here.
//!
//! The usage stream chooses, since its traffic shows at no cost whether an aggregator is alive. The
//! output stream, which may be idle for days, goes wherever that one goes.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sidelight_proto::dial::{Bearer, Credentials, DialError};
use sidelight_proto::ingest::MAX_MESSAGE_BYTES;
use sidelight_proto::ingest::v1::ingest_service_client::IngestServiceClient;
use sidelight_proto::servers::{Servers, Target};
use tokio::sync::watch;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Code, Status};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// This applies to the reply to a call, and to the first message of a stream.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

/// A silent connection is pinged this often, and given up when a ping goes unanswered as long.
const KEEP_ALIVE: Duration = Duration::from_secs(20);

/// This replaces the usage stream's keep-alive and the connect timeout when there are other aggregators.
/// Acknowledgements count as signs of life, so a stream that gets them this often sends no pings.
const FAILOVER_TIMEOUT: Duration = Duration::from_secs(2);

/// For this long after a failure, an aggregator comes after the others.
const FAILURE_PENALTY: Duration = Duration::from_secs(30);

pub(crate) type Client = IngestServiceClient<InterceptedService<Channel, Bearer>>;

/// A connection that could not be made or has ended, in words for the operator.
#[derive(Debug, thiserror::Error)]
#[error("aggregator {url}: {problem}; {remedy}")]
pub(crate) struct LinkError {
    url: String,
    problem: String,
    remedy: &'static str,
    /// Another sidecar has taken over this agent's stream.
    pub(crate) fenced: bool,
    /// How many aggregators there are to choose from.
    pub(crate) candidates: u32,
}

/// The way to the aggregators. Its clones agree on which one is in use.
#[derive(Clone, Debug)]
pub(crate) struct Link {
    servers: Servers,
    credentials: Credentials,
    chosen: watch::Sender<Option<Choice>>,
    failures: Arc<Mutex<HashMap<Target, Instant>>>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Choice {
    target: Target,
    candidates: u32,
}

impl Link {
    pub(crate) fn new(addresses: &str, credentials: Credentials) -> Result<Self, DialError> {
        let servers = Servers::parse(addresses)?;
        servers.urls().iter().try_for_each(|url| credentials.load(url).map(drop))?;
        Ok(Self { servers, credentials, chosen: watch::Sender::new(None), failures: Arc::default() })
    }

    /// Chooses an aggregator anew, and connects to it.
    pub(crate) async fn connect(&self) -> Result<Client, LinkError> {
        let choice = self.choose().await;
        let keep_alive = if choice.candidates > 1 { FAILOVER_TIMEOUT } else { KEEP_ALIVE };
        self.dial(choice, keep_alive).await
    }

    /// The aggregator in use has failed, so the next choice is another one if there is any.
    pub(crate) fn mark_failed(&self) {
        let chosen = self.chosen.borrow().clone();
        self.failures.lock().extend(chosen.map(|choice| (choice.target, Instant::now())));
    }

    /// The aggregator in use.
    pub(crate) async fn current(&self) -> Choice {
        let chosen = self.chosen.borrow().clone();
        match chosen {
            Some(choice) => choice,
            None => self.choose().await,
        }
    }

    /// Makes a second connection to the aggregator in use.
    pub(crate) async fn connect_to(&self, choice: &Choice) -> Result<Client, LinkError> {
        self.dial(choice.clone(), KEEP_ALIVE).await
    }

    /// Returns when another aggregator has been chosen.
    pub(crate) async fn changed_from(&self, choice: &Choice) {
        let is_other = |now: &Option<Choice>| now.as_ref().is_some_and(|now| now.target != choice.target);
        let _ = self.chosen.subscribe().wait_for(is_other).await;
    }

    async fn choose(&self) -> Choice {
        let mut targets = self.servers.targets().await;
        let mut failures = self.failures.lock();
        failures.retain(|_, at| at.elapsed() < FAILURE_PENALTY);
        targets.sort_by_key(|target| failures.get(target).copied());
        let choice = Choice { candidates: targets.len() as u32, target: targets.swap_remove(0) };
        self.chosen.send_replace(Some(choice.clone()));
        choice
    }

    /// Makes a connection that is shared with nothing, so one stream cannot hold up another.
    async fn dial(&self, choice: Choice, keep_alive: Duration) -> Result<Client, LinkError> {
        let unreachable = |error: &(dyn Error + 'static)| {
            self.error(
                format!("cannot connect: {}", root_cause(error)),
                "check --aggregator, and that `sidelight aggregator` runs there with a --listen address \
                 that this host can reach; for https://, check --ca-file and --client-cert",
            )
        };
        // They are read anew each time, so that renewed tokens and certificates need no restart.
        let credentials = self.credentials.clone();
        let loading = tokio::task::spawn_blocking(move || credentials.load_target(&choice.target));
        let loaded = loading.await.map_err(|_| self.closed())?;
        let (endpoint, bearer) =
            loaded.map_err(|error| self.error(error.to_string(), "it is read again at the next try"))?;
        let endpoint = endpoint
            .tcp_nodelay(true)
            .http2_keep_alive_interval(keep_alive)
            .keep_alive_timeout(keep_alive)
            .keep_alive_while_idle(true);
        let timeout = if choice.candidates > 1 { FAILOVER_TIMEOUT } else { CONNECT_TIMEOUT };
        let channel = tokio::time::timeout(timeout, endpoint.connect())
            .await
            .map_err(|late| unreachable(&late))?
            .map_err(|error| unreachable(&error))?;
        Ok(IngestServiceClient::with_interceptor(channel, bearer)
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
            .max_encoding_message_size(MAX_MESSAGE_BYTES))
    }

    /// Waits a limited time for a call's reply, or for a stream's first message.
    pub(crate) async fn with_timeout<T>(
        &self,
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, LinkError> {
        let late = || Status::deadline_exceeded(format!("no answer in {} s", REPLY_TIMEOUT.as_secs()));
        let answer = tokio::time::timeout(REPLY_TIMEOUT, call).await;
        answer.unwrap_or_else(|_| Err(late())).map_err(|status| self.status_error(&status))
    }

    /// Puts a failed call or stream into words.
    pub(crate) fn status_error(&self, status: &Status) -> LinkError {
        let remedy = match status.code() {
            Code::Aborted => "run only one sidecar for each agent",
            Code::Unauthenticated | Code::PermissionDenied => {
                "the sidecar needs the right push, and takes its token from --token-file, else SIDELIGHT_TOKEN_FILE, else --config"
            }
            Code::Unimplemented => "check that --aggregator names Sidelight's port, 7450 by default",
            _ if status.source().is_some() => {
                "if this lasts, check that --aggregator names Sidelight's port (7450 by default) and not \
                 one of Mesos's, that it begins with https:// exactly if that has --tls-cert, and that any proxy between \
                 passes HTTP/2"
            }
            _ => "if this lasts, see the aggregator's log",
        };
        let problem = match status.source() {
            Some(source) => format!("the connection failed: {}", root_cause(source)),
            None if status.message().is_empty() => status.code().description().to_lowercase(),
            None => status.message().to_owned(),
        };
        LinkError { fenced: status.code() == Code::Aborted, ..self.error(problem, remedy) }
    }

    /// Returns the error for a stream that the aggregator ended without one.
    pub(crate) fn closed(&self) -> LinkError {
        self.status_error(&Status::unavailable("it closed the stream"))
    }

    fn error(&self, problem: String, remedy: &'static str) -> LinkError {
        let (url, candidates) = match &*self.chosen.borrow() {
            Some(choice) => (choice.target.to_string(), choice.candidates),
            None => (self.servers.to_string(), 1),
        };
        LinkError { url, problem, remedy, fenced: false, candidates }
    }
}

/// The outer layers say only "transport error".
fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error.source().map_or(error, root_cause)
}

#[cfg(test)]
mod tests {
    use sidelight_proto::ingest::v1::TroubleReport;
    use tokio::io::AsyncWriteExt;
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;

    async fn failure(address: &str) -> String {
        let link = Link::new(address, Credentials::default()).unwrap();
        let call =
            async { link.with_timeout(link.connect().await?.report_trouble(TroubleReport::default())).await };
        call.await.unwrap_err().to_string()
    }

    #[tokio::test]
    async fn nothing_listening_is_reported_with_the_url_and_the_flag() {
        let unheard = TcpSocket::new_v4().unwrap();
        unheard.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = unheard.local_addr().unwrap().to_string();
        let message = failure(&address).await;
        for part in [&format!("http://{address}"), "refused", "--aggregator"] {
            assert!(message.contains(part), "{message}");
        }
    }

    #[tokio::test]
    async fn a_plain_http_server_is_reported_with_the_url_and_the_flag() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        tokio::spawn(async move {
            while let Ok((mut socket, _)) = listener.accept().await {
                let _ = socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await;
            }
        });
        let message = failure(&address).await;
        assert!(message.contains(&address) && message.contains("--aggregator"), "{message}");
    }

    #[tokio::test]
    async fn a_silent_aggregator_is_left_after_four_seconds_if_there_is_another() {
        // The kernel accepts connections for them, and nothing ever answers.
        let listeners = [(); 2].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        let addresses = listeners.each_ref().map(|listener| listener.local_addr().unwrap().to_string());
        let link = Link::new(&addresses.join(","), Credentials::default()).unwrap();
        let dialled = tokio::time::Instant::now();
        let mut client = link.connect().await.unwrap();

        tokio::time::pause();
        let connected = tokio::time::Instant::now();
        link.with_timeout(client.report_trouble(TroubleReport::default())).await.unwrap_err();
        assert!(dialled.elapsed() >= Duration::from_secs(4), "{:?}", dialled.elapsed());
        assert!(connected.elapsed() < Duration::from_millis(4100), "{:?}", connected.elapsed());
    }

    #[tokio::test]
    async fn each_failure_leads_to_the_aggregator_that_failed_longest_ago_and_output_follows() {
        let link = Link::new("127.0.0.1:1,127.0.0.1:2,127.0.0.1:3", Credentials::default()).unwrap();
        let mut chosen = vec![link.current().await];
        assert_eq!(link.choose().await, chosen[0]);
        for _ in 0..5 {
            link.mark_failed();
            chosen.push(link.choose().await);
        }
        assert!(chosen[0] != chosen[1] && chosen[1] != chosen[2] && chosen[2] != chosen[0]);
        assert_eq!(chosen[..3], chosen[3..]);
        assert!(tokio::time::timeout(Duration::ZERO, link.changed_from(&chosen[0])).await.is_ok());
        assert!(tokio::time::timeout(Duration::ZERO, link.changed_from(&chosen[5])).await.is_err());
    }

    #[test]
    fn only_an_aborted_stream_counts_as_fenced() {
        let link = Link::new("box", Credentials::default()).unwrap();
        assert!(link.status_error(&Status::aborted("a newer stream took over")).fenced);
        assert!(!link.closed().fenced);
    }
}
