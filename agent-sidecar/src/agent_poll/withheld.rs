//! Keeps back the requests on which the agent has dropped the connection, since they may have aborted it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use sidelight_mesos::address::Address;
use sidelight_mesos::agent::Listing;
use sidelight_mesos::http::{Error, Problem};
use sidelight_proto::v1::Finding;
use tokio::task::spawn_blocking;

use super::errors::aborts_poll;
use crate::finding::warning;
use crate::state_dir::replace;

/// This file of the state directory has the name of one request on each line.
const FILE: &str = "withheld-requests";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Request {
    Containers(Listing),
    State,
    Tasks,
}

impl Request {
    const ALL: [Self; 5] = [
        Self::Containers(Listing::GetContainers),
        Self::Containers(Listing::Containers),
        Self::Containers(Listing::Statistics),
        Self::State,
        Self::Tasks,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Containers(Listing::GetContainers) => "GET_CONTAINERS",
            Self::Containers(Listing::Containers) => "/containers",
            Self::Containers(Listing::Statistics) => "/monitor/statistics",
            Self::State => "/state",
            Self::Tasks => "GET_STATE",
        }
    }

    fn route(self) -> &'static str {
        Some(self.name()).filter(|name| name.starts_with('/')).unwrap_or("/api/v1")
    }
}

pub(super) struct Withheld {
    address: Address,
    requests: BTreeSet<Request>,
    file: Option<PathBuf>,
    /// The file has all of `requests`, so that deleting it releases them.
    is_saved: bool,
    /// The agent answered the request before this one. A proxy in front of an agent that is down
    /// drops every connection, which says nothing about the requests.
    is_answering: bool,
    /// The last request for the state was dropped.
    dropped_state: bool,
}

impl Withheld {
    pub(super) fn new(address: Address, state_dir: Option<&Path>) -> Self {
        let file = state_dir.map(|state_dir| state_dir.join(FILE));
        let requests = BTreeSet::new();
        Self { address, requests, file, is_saved: true, is_answering: false, dropped_state: false }
    }

    /// Notes that the agent has just answered, and takes up any change to the file.
    pub(super) async fn begin_poll(&mut self) {
        self.is_answering = true;
        let Some(file) = &self.file else { return };
        if !self.is_saved {
            return self.save().await;
        }
        match tokio::fs::read(file).await {
            Ok(bytes) => {
                let text = String::from_utf8_lossy(&bytes);
                let is_listed =
                    |request: &Request| text.split_whitespace().any(|name| name == request.name());
                self.requests = Request::ALL.into_iter().filter(is_listed).collect();
            }
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => self.requests.clear(),
            Err(_) => {}
        }
    }

    /// Awaits `reply`, which sends the request, unless that is withheld.
    pub(super) async fn send<T>(
        &mut self,
        request: Request,
        reply: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        if self.requests.contains(&request) {
            return Err(Error::new(&self.address, request.route(), Problem::Withheld));
        }
        let reply = reply.await;
        let error = reply.as_ref().err();
        if std::mem::replace(&mut self.is_answering, !error.is_some_and(aborts_poll)) {
            let was_dropped = error.is_some_and(Error::was_dropped);
            // Nothing else names an agent's tasks, and an agent that is restarted by hand drops whatever
            // it was answering. So the state alone has to be dropped twice in a row.
            let is_settled = was_dropped || reply.is_ok();
            let is_first_for_state = request == Request::State
                && is_settled
                && !std::mem::replace(&mut self.dropped_state, was_dropped);
            if was_dropped && !is_first_for_state {
                self.requests.insert(request);
                self.save().await;
            }
        }
        reply
    }

    async fn save(&mut self) {
        let Some(file) = self.file.clone() else { return };
        let text: String = self.requests.iter().flat_map(|request| [request.name(), "\n"]).collect();
        self.is_saved =
            matches!(spawn_blocking(move || replace(&file, text.as_bytes(), true)).await, Ok(Ok(())));
    }

    pub(super) fn finding(&self) -> Option<Finding> {
        self.requests.first()?;
        let names: Vec<_> = self.requests.iter().map(|request| request.name()).collect();
        let cost = match self.requests.last()? {
            _ if self.requests.contains(&Request::State) => "tasks may lack their names and states",
            Request::Tasks => "tasks may lack their reasons and exit codes",
            _ => "containers that the kernel does not show may lack figures",
        };
        let release = match &self.file {
            Some(file) => format!("delete {}", file.display()),
            None => "try again".to_owned(),
        };
        Some(warning(
            "request-withheld",
            format!(
                "the agent dropped the connection on {}, which may have crashed it and is no longer sent, so {cost}",
                names.join(" and ")
            ),
            format!("look for a crash in the agent's log, and if there was none or it is mended, {release}"),
        ))
    }
}
