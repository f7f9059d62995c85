//! The services behind the routes.

use std::sync::Arc;

use axum::extract::State;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::access::Access;
use super::connection_limit::ConnectionLimit;
use super::metrics::Exporter;
use crate::ingest::Ingest;
use crate::model::Config;
use crate::query::{Diagnosis, OutputQueries, Queries};
use crate::state::Peers;
use crate::store::Store;

pub(crate) type App = State<Arc<Services>>;

/// All that the port serves.
pub(crate) struct Services {
    pub(crate) config: Arc<Config>,
    pub(crate) store: Store,
    pub(crate) peers: Arc<Peers>,
    pub(crate) access: Arc<Access>,
    pub(crate) connection_limit: Arc<ConnectionLimit>,
    pub(crate) queries: Arc<Queries>,
    pub(crate) output: Arc<OutputQueries>,
    pub(crate) diagnosis: Diagnosis,
    pub(crate) exporter: Arc<Exporter>,
    pub(crate) ingest: Arc<Ingest>,
    pub(crate) shutdown: CancellationToken,
    pub(crate) tasks: TaskTracker,
}
