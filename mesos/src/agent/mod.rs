//! A Mesos agent's HTTP API.

mod containers;
mod flags;
mod state;

use std::time::Duration;

pub use containers::{Container, Statistics, parse_containers};
pub use flags::{Flags, Settings};
pub use state::{Executor, ExecutorKind, Framework, State, parse_tasks};

use crate::address::Address;
use crate::credentials::Credentials;
use crate::http::{Client, Error, Limits, OPERATOR_API, SetupError};
use crate::task::Task;

/// An agent waits for its slowest container, and a retry only lengthens its queue, so the timeout
/// is long. The size allows for thousands of completed executors.
pub const LIMITS: Limits = Limits { timeout: Duration::from_secs(15), max_reply_bytes: 64 << 20 };

/// The ways to list containers with their statistics, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Listing {
    /// It has nested containers from Mesos 1.5, but needs read-write credentials.
    ///
    /// It can abort a Clusterd agent that has the Docker containerizer, and Clusterd calls itself Mesos
    /// 1.11.0. Send it only to an agent whose flags have just shown that containerizer to be off.
    GetContainers,
    /// `/containers`: top-level containers, from Mesos 1.0.
    Containers,
    /// `/monitor/statistics`: has no container ids, and all clients share two requests a second.
    Statistics,
}

/// A client for one agent.
#[derive(Clone, Debug)]
pub struct Agent {
    client: Client,
    address: Address,
}

impl Agent {
    /// Reads the files of the credentials, and makes no request yet.
    pub fn new(address: Address, limits: Limits, credentials: Credentials) -> Result<Self, SetupError> {
        credentials.check(address.daemon(), std::slice::from_ref(&address))?;
        Ok(Self { client: Client::new(limits, credentials)?, address })
    }

    /// Where the agent is.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// `/flags`. It is the cheap way to find out that the address is a master's.
    pub async fn flags(&self) -> Result<Flags, Error> {
        self.client.request(&self.address, "/flags", None, Flags::parse).await
    }

    /// `/flags`, with those that [`Flags`] leaves out.
    pub async fn settings(&self) -> Result<Settings, Error> {
        self.client.request(&self.address, "/flags", None, Settings::parse).await
    }

    /// `/state`.
    pub async fn state(&self) -> Result<State, Error> {
        self.client.request(&self.address, "/state", None, State::parse).await
    }

    /// The tasks of `GET_STATE`, whose statuses have reasons and messages.
    pub async fn tasks(&self) -> Result<Vec<Task>, Error> {
        self.client.request(&self.address, OPERATOR_API, Some(r#"{"type":"GET_STATE"}"#), parse_tasks).await
    }

    /// The running containers. The list can be partial while the agent recovers, or under ACLs.
    pub async fn containers(&self, listing: Listing) -> Result<Vec<Container>, Error> {
        let call = r#"{"type":"GET_CONTAINERS","get_containers":{"show_nested":true}}"#;
        let (route, body) = match listing {
            Listing::GetContainers => (OPERATOR_API, Some(call)),
            Listing::Containers => ("/containers", None),
            Listing::Statistics => ("/monitor/statistics", None),
        };
        self.client.request(&self.address, route, body, parse_containers).await
    }
}
