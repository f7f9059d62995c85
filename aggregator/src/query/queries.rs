//! The service that answers about usage, runs, history and plans.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::concurrency::ConcurrencyLimits;
use crate::model::config::Config;
use crate::state::cluster::Cluster;
use crate::state::fleet::Fleet;
use crate::state::history::History;
use crate::state::live::Live;
use crate::state::overview::Overview;
use crate::store::Store;

/// What those answers are made from.
pub(crate) struct Queries {
    pub(crate) config: Arc<Config>,
    pub(crate) store: Store,
    pub(crate) live: Arc<Live>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) overview: Arc<Overview>,
    pub(crate) history: Arc<History>,
    pub(crate) limits: ConcurrencyLimits,
    pub(crate) shutdown: CancellationToken,
}
