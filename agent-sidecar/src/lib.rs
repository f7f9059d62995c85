//! Finds an agent's runs, samples them, tails their files and pushes both.

mod agent_poll;
mod backoff;
mod config;
mod delivery;
mod file_events;
mod finding;
#[cfg(test)]
#[path = "../../tests/src/fuzz.rs"]
mod fuzz;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz_checks;
mod handoff;
mod kernel;
mod limits;
mod link;
mod output;
mod runs;
mod state_dir;

use std::time::Duration;

pub use config::Config;
pub use output::{FilePattern, FilePatternError, OutputConfig};
use sidelight_mesos::address::{Address, Daemon};
use sidelight_mesos::agent::{Agent, LIMITS};
pub use sidelight_mesos::credentials::Credentials as MesosCredentials;
use sidelight_proto::v1::{Finding, Severity};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::agent_poll::Poller;
use crate::delivery::{Outlook, Pusher};
use crate::file_events::FileEvents;
use crate::handoff::{NOTICE_QUEUE, OutputLinks};
use crate::link::Link;
use crate::runs::{Event, Inbox, Outlets, Service};
use crate::state_dir::{StateDir, StateError};

/// How long a sidecar that is stopping tries to deliver its usage. The rest waits in the spool.
const DRAIN_TIME: Duration = Duration::from_secs(5);

/// Why a sidecar could not start, or had to stop. The message names the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn new(cause: impl ToString) -> Self {
        Self(cause.to_string())
    }
}

/// Runs a sidecar until `shutdown` is cancelled, and then delivers what it can for a few seconds.
///
/// It fails only for settings or a state directory that cannot be used. An agent or an aggregator
/// that cannot be reached is logged, reported where possible, and tried again.
pub async fn run(config: Config, shutdown: CancellationToken) -> Result<(), Error> {
    config.check().map_err(Error)?;
    let address = Address::parse(&config.agent, Daemon::Agent).map_err(Error::new)?;
    let poller = Poller::new(agent(address, &config).await?, Some(&config.state_dir));
    let link = Link::new(&config.aggregator, config.credentials.clone()).map_err(Error::new)?;
    let (interval, output_config) = (config.interval, config.output.clone());
    let service = spawn_blocking(move || open(config)).await.map_err(Error::new)?.map_err(Error::new)?;
    let (spool, first_sequence) = (service.spool.clone(), service.first_sequence);

    let (inbox, events) = runs::inbox();
    let (polls, poll_requests) = mpsc::channel(1);
    let (appended, appended_seen) = watch::channel(0);
    let (outlook, outlook_seen) = watch::channel(Outlook::default());
    let (host, host_seen) = watch::channel(None);
    let (notices, notices_seen) = mpsc::channel(NOTICE_QUEUE);
    let (findings, output_findings) = watch::channel(Vec::new());
    let outlets = Outlets { polls, appended, outlook, host, notices, output_findings };
    let output_links = OutputLinks { host: host_seen, notices: notices_seen, findings };
    let pusher = Pusher {
        link: link.clone(),
        spool: spool.clone(),
        outlook: outlook_seen,
        appended: appended_seen,
        tracker: inbox.clone(),
        interval,
        first_sequence,
    };

    // Either half's failure stops the other, as does dropping this future.
    let stop = shutdown.child_token();
    let _stop_on_drop = stop.drop_guard_ref();
    let file_events = FileEvents::start();
    tokio::spawn(poll_agent(poller, poll_requests, inbox.clone(), stop.clone()));
    let pushing = AbortOnDropHandle::new(tokio::spawn(pusher.run()));
    let watched = file_events.clone();
    let tracking = spawn_blocking(move || service.run(inbox, &events, watched, outlets));

    let usage = async {
        let state = tracking.await;
        stop.cancel();
        let _ = timeout(DRAIN_TIME, pushing).await;
        spawn_blocking(move || spool.lock().close()).await.map_err(Error::new)?;
        state.map_err(Error::new)?.map_err(|error| Error(format!("cannot watch for exits: {error}")))
    };
    let output = async {
        let result = output::run(output_config, link, file_events, output_links, stop.clone()).await;
        stop.cancel();
        result.map_err(|error| Error(format!("cannot follow output: {error}")))
    };
    let (state, output) = tokio::join!(usage, output);
    state.and(output)
}

/// Checks one host, with no aggregator. The gravest findings come first.
///
/// The state directory is used only for its list of withheld requests, and may be an empty path.
pub async fn diagnose(config: Config) -> Vec<Finding> {
    let failure = |code: &str, error: Error| {
        let (problem, remedy) = error.0.split_once("; ").unwrap_or((&error.0, "try again"));
        let (code, problem, remedy) = (code.to_owned(), problem.to_owned(), remedy.to_owned());
        vec![Finding { severity: Severity::Error.into(), code, problem, remedy, ..Finding::default() }]
    };
    let address = match Address::parse(&config.agent, Daemon::Agent) {
        Ok(address) => address,
        Err(error) => return failure("wrong-agent-address", Error::new(error)),
    };
    let poll = match agent(address, &config).await {
        Ok(agent) => {
            Poller::new(agent, Some(&*config.state_dir).filter(|path| !path.as_os_str().is_empty()))
                .poll(true)
                .await
        }
        Err(error) => return failure("unusable-credentials", error),
    };
    let findings = spawn_blocking(move || runs::examine(config, poll)).await;
    findings.unwrap_or_else(|error| failure("check-failed", Error::new(error)))
}

async fn agent(address: Address, config: &Config) -> Result<Agent, Error> {
    let credentials = config.agent_credentials.clone();
    let agent = spawn_blocking(|| Agent::new(address, LIMITS, credentials)).await.map_err(Error::new)?;
    agent.map_err(Error::new)
}

fn descriptor_limit() -> usize {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

fn open(config: Config) -> Result<Service, StateError> {
    let path = config.state_dir.clone();
    Service::open(config, StateDir::open(&path)?).map_err(|error| StateError::Io(path, error))
}

/// Polls whenever the tracker asks, and tells it when to stop.
async fn poll_agent(
    mut poller: Poller,
    mut requests: mpsc::Receiver<bool>,
    tracker: Inbox,
    stop: CancellationToken,
) {
    let tracker = StopOnDrop(tracker);
    let serve = async {
        while let Some(with_containers) = requests.recv().await {
            tracker.0.send(Event::Poll(Box::new(poller.poll(with_containers).await)));
        }
    };
    stop.run_until_cancelled(serve).await;
}

/// Stops the tracker's thread even when the runtime is shut down under it.
struct StopOnDrop(Inbox);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.send(Event::Stop);
    }
}
