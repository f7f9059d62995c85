//! The connection to an aggregator, and the messages for its failures.

mod balancer;
pub(crate) mod retry;

use std::error::Error as _;
use std::io;
use std::time::Duration;

use sidelight_proto::dial::Credentials;
use sidelight_proto::servers::Servers;
use sidelight_proto::v1::output_service_client::OutputServiceClient;
use sidelight_proto::v1::planning_service_client::PlanningServiceClient;
use sidelight_proto::v1::task_service_client::TaskServiceClient;
use sidelight_proto::v1::usage_service_client::UsageServiceClient;
use tonic::{Code, Response, Status};

use self::balancer::{BalancedChannel, Balancer};
use crate::credentials::CredentialArgs;
use crate::error::{Error, Exit, Result};

pub(crate) const DEFAULT_SERVER: &str = "http://127.0.0.1:7450";
/// The longest wait for one answer, or for a stream to open.
const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// This is far above the largest page or history that an aggregator sends.
const MAX_REPLY_BYTES: usize = 256 << 20;

#[derive(clap::Args)]
pub(crate) struct ServerArgs {
    /// The aggregator, as a URL or HOST:PORT, or several between commas
    #[arg(long, short, value_name = "URL", default_value = DEFAULT_SERVER, display_order = 800)]
    server: String,
    #[command(flatten)]
    credentials: CredentialArgs,
}

impl ServerArgs {
    pub(crate) fn client(&self) -> Result<Client> {
        Client::new(&self.server, &self.credentials.credentials())
    }
}

/// Connects on first use, and again after the connection is lost.
#[derive(Clone)]
pub(crate) struct Client {
    url: String,
    channel: BalancedChannel,
}

impl Client {
    pub(crate) fn new(server: &str, credentials: &Credentials) -> Result<Self> {
        let servers = Servers::parse(server).map_err(Error::bad_request)?;
        let url = servers.to_string();
        Ok(Self { url, channel: Balancer::channel(servers, credentials).map_err(Error::bad_request)? })
    }

    pub(crate) fn url(&self) -> &str {
        &self.url
    }

    pub(crate) fn usage(&self) -> UsageServiceClient<BalancedChannel> {
        UsageServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    pub(crate) fn output(&self) -> OutputServiceClient<BalancedChannel> {
        OutputServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    pub(crate) fn tasks(&self) -> TaskServiceClient<BalancedChannel> {
        TaskServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    pub(crate) fn planning(&self) -> PlanningServiceClient<BalancedChannel> {
        PlanningServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    /// Waits for the answer to a call.
    pub(crate) async fn call<T>(
        &self,
        request: impl Future<Output = tonic::Result<Response<T>>>,
    ) -> Result<T> {
        match tokio::time::timeout(CALL_TIMEOUT, request).await {
            Ok(answer) => answer.map(Response::into_inner).map_err(|status| self.error_for(&status)),
            Err(_) => Err(Error::new(
                Exit::Unavailable,
                format!(
                    "{} gave no answer in {} s; try again, or ask for less",
                    self.url,
                    CALL_TIMEOUT.as_secs()
                ),
            )),
        }
    }

    pub(crate) fn error_for(&self, status: &Status) -> Error {
        if let Some(cause) = transport_failure(status) {
            return self.connection_error(cause);
        }
        let exit = match status.code() {
            Code::InvalidArgument | Code::OutOfRange => Exit::BadRequest,
            Code::NotFound => Exit::NotFound,
            Code::Unavailable | Code::DeadlineExceeded => Exit::Unavailable,
            Code::Unimplemented => {
                return Error::failure(format!(
                    "{} does not offer this call; check that it is a Sidelight aggregator, and as new as this command",
                    self.url
                ));
            }
            _ => Exit::Failure,
        };
        match status.message() {
            "" => Error::new(exit, format!("{} answered: {}", self.url, status.code())),
            message => Error::new(exit, message),
        }
    }

    fn connection_error(&self, cause: &(dyn std::error::Error + 'static)) -> Error {
        let url = &self.url;
        let message = match cause.downcast_ref::<io::Error>().map(io::Error::kind) {
            Some(io::ErrorKind::ConnectionRefused) => format!(
                "nothing is listening at {url}\n\
                 Name your aggregator with --server or SIDELIGHT_SERVER, or start one with `sidelight aggregator` \
                 or `sidelight demo`."
            ),
            _ if cause.to_string().contains("not valid for name") => {
                format!("TLS to {url} failed: {cause}\nGive --server one of the names in its certificate.")
            }
            _ if cause.to_string().to_lowercase().contains("certificate") => format!(
                "TLS to {url} failed: {cause}\n\
                 Give the authority behind its certificate with --ca-file and, if it asks for one, yours with --client-cert."
            ),
            _ => format!(
                "no answer from an aggregator at {url}: {cause}\n\
                 Check that --server names a running Sidelight aggregator (port 7450 by default), not a Mesos \
                 master or agent, and that it begins with https:// exactly if that has --tls-cert."
            ),
        };
        Error::new(Exit::Unavailable, message)
    }
}

/// The root cause, if it was the connection that failed. A status that the server sent has none.
pub(crate) fn transport_failure(status: &Status) -> Option<&(dyn std::error::Error + 'static)> {
    std::iter::successors(status.source(), |&error| error.source()).last()
}
