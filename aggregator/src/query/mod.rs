//! Answers users' calls, from memory and from the store.

pub(crate) mod cluster;
pub(crate) mod cluster_cache;
pub(crate) mod concurrency;
pub(crate) mod diagnosis;
mod display;
pub(crate) mod history;
pub(crate) mod output;
pub(crate) mod planning;
pub(crate) mod runs;
mod selector;
pub(crate) mod usage;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use self::cluster_cache::ClusterCache;
use self::concurrency::ConcurrencyLimits;
pub(crate) use self::diagnosis::Diagnosis;
pub(crate) use self::output::OutputQueries;
use crate::model::Config;
use crate::state::{Cluster, History, Live, Peers, UsageCache};
use crate::store::Store;

/// What answers about usage, runs, history and plans are made from.
pub(crate) struct Queries {
    pub(crate) config: Arc<Config>,
    pub(crate) store: Store,
    pub(crate) live: Arc<Live>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) usage_cache: Arc<UsageCache>,
    pub(crate) cluster_cache: ClusterCache,
    pub(crate) history: Arc<History>,
    pub(crate) limits: ConcurrencyLimits,
    pub(crate) shutdown: CancellationToken,
}
