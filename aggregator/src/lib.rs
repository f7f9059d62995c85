//! Ingests what the sidecars push, stores it, and answers questions about usage and output.

mod api;
mod codec;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz_checks;
mod ingest;
mod jobs;
mod model;
mod query;
mod state;
mod store;
#[cfg(test)]
mod testing;
mod wiring;

use std::net::SocketAddr;
use std::sync::Arc;

pub use sidelight_mesos::credentials::Credentials as MesosCredentials;
use tokio::net::TcpListener;
use tokio_util::sync::DropGuard;

use crate::api::access::Access;
pub use crate::api::access::{NewToken, add_token, list_tokens, revoke_token};
use crate::api::metrics::RoutingLabels;
use crate::api::services::Services;
pub use crate::model::caller::Right;
pub use crate::model::config::Config;
pub use crate::model::config::access::AccessConfig;
pub use crate::model::config::advice::AdviceConfig;
pub use crate::model::config::graphite::GraphiteConfig;
pub use crate::model::config::history::HistoryConfig;
pub use crate::model::config::output::{OutputConfig, OutputPolicy};
pub use crate::model::config::shared_store::SharedStore;
pub use crate::model::error::Error;
use crate::model::{AppRules, Prices};
pub use crate::store::backup::{Backup, backup};
pub use crate::store::shared::moving::{MoveProgress, Moved, move_store};
use crate::wiring::Handles;

/// A running aggregator. Dropping it stops it without waiting.
pub struct Aggregator {
    address: SocketAddr,
    services: Arc<Services>,
    #[cfg(test)]
    compactor: Arc<jobs::Compactor>,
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
        let access = Access::load(&config.access, config.listen)?;
        let routing = RoutingLabels::parse(&config.metrics_labels).map_err(Error)?;
        let webhooks = config.webhooks_file.as_deref().map(api::webhooks::load).transpose()?;
        let apps = config.apps_file.as_deref().map(AppRules::load).transpose()?.unwrap_or_default();
        let prices = config.prices_file.as_deref().map(Prices::load).transpose()?.unwrap_or_default();
        let follower = jobs::master::follower(&config).await?;
        let cannot_listen = |error| {
            Error(format!(
                "cannot listen on {}: {error}; choose another address with --listen",
                config.listen
            ))
        };
        let listener = TcpListener::bind(config.listen).await.map_err(cannot_listen)?;
        // Until it can serve, a closed port sends clients on to the other aggregators at once.
        let listener = Some(listener).filter(|_| config.shared_store.is_none());
        let handles = Handles::open(config.clone(), apps, prices).await?;
        let listener = match listener {
            Some(listener) => listener,
            None => TcpListener::bind(config.listen).await.map_err(cannot_listen)?,
        };
        let address = listener.local_addr().map_err(cannot_listen)?;
        let services = handles.services(access, routing);
        let compactor = handles.compactor();
        handles.join_peers(services.diagnosis.findings.clone(), address.port()).await;
        handles.spawn_followers(follower, &services);
        handles.spawn_compaction(&compactor);
        handles.spawn_events(&services, webhooks.unwrap_or_default());
        handles.spawn_exports(&services.exporter, graphite);

        let routes = api::routes(&services).await;
        services.tasks.spawn(api::serve(listener, routes, services.clone()));
        let data_dir =
            (!services.store.is_shared()).then(|| tracing::field::display(config.data_dir.display()));
        tracing::info!(%address, data_dir, "aggregator is serving");
        Ok(Self {
            address,
            _stop_on_drop: services.shutdown.clone().drop_guard(),
            services,
            #[cfg(test)]
            compactor,
        })
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Ends open streams, finishes the commits under way and lets go of the data directory.
    pub async fn shutdown(self) {
        self.services.shutdown.cancel();
        self.services.tasks.close();
        self.services.tasks.wait().await;
        self.services.store.close().await;
    }
}
