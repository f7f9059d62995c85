//! Ingests what the sidecars push, stores it, and answers questions about usage and output.

mod access;
mod background;
mod cluster;
mod config;
mod diagnosis;
mod disk;
mod exports;
mod fleet;
#[cfg(test)]
#[path = "../../tests/src/fuzz.rs"]
mod fuzz;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz_checks;
mod grouping;
mod hash;
mod history;
mod ingest;
mod interval;
mod interval_log;
mod live;
mod output;
mod paging;
mod planning;
mod run;
mod run_list;
mod selection;
mod server;
#[cfg(test)]
#[path = "../../tests/src/servers.rs"]
#[allow(unreachable_pub)]
mod servers;
mod store;
mod tally;
#[cfg(test)]
mod testing;
mod usage;
mod varint;

use std::net::SocketAddr;
use std::sync::Arc;

pub use sidelight_mesos::credentials::Credentials as MesosCredentials;
use tokio::net::TcpListener;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

pub use crate::access::{AccessConfig, NewToken, Right, add_token};
pub use crate::config::Config;
pub use crate::exports::graphite::GraphiteConfig;
use crate::fleet::{Duty, Fleet};
pub use crate::history::HistoryConfig;
use crate::live::Live;
pub use crate::output::{OutputConfig, OutputPolicy};
pub use crate::store::backup::{Backup, backup};
pub use crate::store::shared::SharedStore;
pub use crate::store::shared::moving::{MoveProgress, Moved, move_store};
use crate::store::{Store, StoreError};

/// Why an aggregator could not start, or a backup failed. The message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self(error.to_string())
    }
}

impl From<sidelight_proto::secret_file::FileError> for Error {
    fn from(error: sidelight_proto::secret_file::FileError) -> Self {
        Self(error.to_string())
    }
}

/// What every part of a running aggregator shares.
pub(crate) struct Shared {
    pub(crate) config: Config,
    pub(crate) access: access::Access,
    pub(crate) places: server::descriptors::Places,
    pub(crate) store: Store,
    pub(crate) disk: disk::Disk,
    pub(crate) fleet: Fleet,
    pub(crate) live: Live,
    pub(crate) committer: ingest::Committer,
    pub(crate) overview: usage::overview::Overview,
    pub(crate) cluster: cluster::Cluster,
    pub(crate) output: output::Output,
    pub(crate) history: history::History,
    pub(crate) turns: access::CostlyCalls,
    pub(crate) troubles: diagnosis::Troubles,
    pub(crate) foreign_runs: ingest::ForeignRuns,
    pub(crate) counters: exports::Counters,
    pub(crate) graphite_failure: exports::graphite::PushFailure,
    /// Cancelled when the aggregator is to stop.
    pub(crate) shutdown: CancellationToken,
    /// Work that must finish before the store is closed.
    pub(crate) tasks: TaskTracker,
}

/// A running aggregator. Dropping it stops it without waiting.
pub struct Aggregator {
    address: SocketAddr,
    shared: Arc<Shared>,
    _stop_on_drop: DropGuard,
}

impl Aggregator {
    /// Opens the store and starts to serve. It waits for as long as a shared store is out of reach.
    pub async fn start(config: Config) -> Result<Self, Error> {
        config.check_limits().map_err(Error)?;
        let graphite = config
            .graphite
            .clone()
            .map(|to| to.check().map(|address| (to, address)))
            .transpose()
            .map_err(Error)?;
        let access = access::Access::load(&config.access, config.listen)?;
        let follower = cluster::follower(&config).await?;
        let cannot_listen = |error| {
            Error(format!(
                "cannot listen on {}: {error}; choose another address with --listen",
                config.listen
            ))
        };
        let listener = TcpListener::bind(config.listen).await.map_err(cannot_listen)?;
        // Until it can serve, a closed port sends clients on to the other aggregators at once.
        let listener = Some(listener).filter(|_| config.shared_store.is_none());
        let (store, live, output) = fleet::open(&config).await?;
        let listener = match listener {
            Some(listener) => listener,
            None => TcpListener::bind(config.listen).await.map_err(cannot_listen)?,
        };
        let address = listener.local_addr().map_err(cannot_listen)?;
        let shared = Arc::new(Shared {
            config,
            access,
            places: server::descriptors::Places::of_this_process(),
            fleet: Fleet::new(store.is_shared()),
            committer: ingest::Committer::start(store.clone()),
            store,
            disk: Default::default(),
            live,
            overview: Default::default(),
            output,
            cluster: Default::default(),
            history: Default::default(),
            turns: Default::default(),
            troubles: Default::default(),
            foreign_runs: Default::default(),
            counters: Default::default(),
            graphite_failure: Default::default(),
            shutdown: CancellationToken::new(),
            tasks: TaskTracker::new(),
        });
        fleet::start(&shared, address).await;
        shared.tasks.spawn(access::reload_regularly(shared.clone()));
        shared.tasks.spawn(live::tidy(shared.clone()));
        if shared.store.is_shared() {
            shared.tasks.spawn(live::follow(shared.clone()));
        }
        shared.tasks.spawn(usage::overview::keep_up(shared.clone()));
        output::start(&shared);
        fleet::spawn_duty(&shared, Duty::History, history::keep_up);
        fleet::spawn_duty(&shared, Duty::Sums, history::take_sums_between_rounds);
        shared.tasks.spawn(exports::collect_regularly(shared.clone()));
        if let Some((to, address)) = graphite {
            let push = move |shared| exports::graphite::push_regularly(shared, to.clone(), address.clone());
            fleet::spawn_duty(&shared, Duty::Graphite, push);
        }
        if let Some(follower) = follower {
            shared.tasks.spawn(cluster::follow(shared.clone(), follower));
        }
        let routes = server::routes(&shared).await;
        shared.tasks.spawn(server::serve(listener, routes, shared.clone()));
        let data_dir =
            (!shared.store.is_shared()).then(|| tracing::field::display(shared.config.data_dir.display()));
        tracing::info!(%address, data_dir, "aggregator is serving");
        Ok(Self { address, _stop_on_drop: shared.shutdown.clone().drop_guard(), shared })
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Ends open streams, finishes the commits under way and lets go of the data directory.
    pub async fn shutdown(self) {
        self.shared.shutdown.cancel();
        self.shared.tasks.close();
        self.shared.tasks.wait().await;
        self.shared.store.close().await;
    }
}
