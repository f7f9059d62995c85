//! Finds an agent's runs, samples them, tails their files and pushes both.

mod agent_poll;
mod backoff;
mod config;
mod delivery;
mod file_events;
mod finding;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz_checks;
mod handoff;
mod kernel;
mod limits;
mod link;
mod output;
mod runs;
mod sandbox;
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub mod simulation;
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
use crate::delivery::{AgentSnapshot, MAX_HOLD, Pusher};
use crate::file_events::FileEvents;
use crate::finding::finding;
use crate::handoff::{NOTICE_QUEUE, OutputChannels};
use crate::link::Link;
use crate::runs::{Event, Inbox, Service, ServiceChannels, Watches};

/// How long a sidecar that is stopping tries to deliver its usage. The rest waits in the spool.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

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

    let (inbox, events) = runs::inbox();
    let (polls, poll_requests) = mpsc::channel(1);
    let (appended, appended_receiver) = watch::channel(0);
    let (snapshot, snapshot_receiver) = watch::channel(AgentSnapshot::default());
    let (host, host_receiver) = watch::channel(None);
    let (notices, notice_receiver) = mpsc::channel(NOTICE_QUEUE);
    let (findings, output_findings) = watch::channel(Vec::new());
    let channels = ServiceChannels { polls, appended, snapshot, host, notices, output_findings };
    let output_channels = OutputChannels { host: host_receiver, notices: notice_receiver, findings };
    let file_events = FileEvents::start();
    let watches = Watches::new(file_events.clone(), inbox.clone());
    let service = blocking(move || Service::open(config, watches, channels)).await?.map_err(Error::new)?;
    let spool = service.spool.clone();
    let pusher = Pusher {
        link: link.clone(),
        spool: spool.clone(),
        snapshot: snapshot_receiver,
        appended: appended_receiver,
        tracker: inbox.clone(),
        interval,
        first_sequence: service.next_sequence,
        max_hold: MAX_HOLD,
    };

    // Either half's failure stops the other, as does dropping this future.
    let stop = shutdown.child_token();
    let _stop_on_drop = stop.drop_guard_ref();
    tokio::spawn(poll_agent(poller, poll_requests, inbox, stop.clone()));
    let pushing = AbortOnDropHandle::new(tokio::spawn(pusher.run()));
    let tracking = spawn_blocking(move || service.run(&events));

    let usage = async {
        let locks = tracking.await;
        stop.cancel();
        let _ = timeout(DRAIN_TIMEOUT, pushing).await;
        blocking(move || spool.lock().close()).await?;
        locks.map(drop).map_err(Error::new)
    };
    let output = async {
        let result = output::run(output_config, link, file_events, output_channels, stop.clone()).await;
        stop.cancel();
        result.map_err(|error| Error(format!("cannot follow output: {error}")))
    };
    let (usage, output) = tokio::join!(usage, output);
    usage.and(output)
}

/// Checks one host, with no aggregator. The gravest findings come first.
///
/// The state directory is used only for its list of withheld requests, and may be an empty path.
pub async fn diagnose(config: Config) -> Vec<Finding> {
    let failure = |code: &str, error: Error| {
        let (problem, remedy) = error.0.split_once("; ").unwrap_or((&error.0, "try again"));
        vec![finding(Severity::Error, code, problem, remedy)]
    };
    let address = match Address::parse(&config.agent, Daemon::Agent) {
        Ok(address) => address,
        Err(error) => return failure("wrong-agent-address", Error::new(error)),
    };
    let state_dir = Some(config.state_dir.clone()).filter(|path| !path.as_os_str().is_empty());
    if let Some(Err(error)) = state_dir.as_deref().map(state_dir::refuse_newer) {
        return failure("check-failed", Error::new(error));
    }
    let poll = match agent(address, &config).await {
        Ok(agent) => Poller::new(agent, state_dir.as_deref()).poll(true).await,
        Err(error) => return failure("unusable-credentials", error),
    };
    blocking(move || runs::examine(config, poll)).await.unwrap_or_else(|error| failure("check-failed", error))
}

async fn agent(address: Address, config: &Config) -> Result<Agent, Error> {
    let credentials = config.agent_credentials.clone();
    blocking(|| Agent::new(address, LIMITS, credentials)).await?.map_err(Error::new)
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    spawn_blocking(work).await.map_err(Error::new)
}

/// Polls whenever the tracker asks, and tells it when to stop.
async fn poll_agent(
    mut poller: Poller,
    mut requests: mpsc::Receiver<bool>,
    tracker: Inbox,
    stop: CancellationToken,
) {
    // The tracker's thread must stop even when the runtime is shut down under it.
    scopeguard::defer!(tracker.send(Event::Stop));
    let serve = async {
        while let Some(with_containers) = requests.recv().await {
            tracker.send(Event::Poll(Box::new(poller.poll(with_containers).await)));
        }
    };
    stop.run_until_cancelled(serve).await;
}
