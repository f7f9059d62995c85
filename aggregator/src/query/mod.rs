//! Answers users' calls, from memory and from the store.

pub(crate) mod bottlenecks;
pub(crate) mod cluster;
pub(crate) mod cluster_cache;
pub(crate) mod concurrency;
pub(crate) mod diagnosis;
pub(crate) mod events;
pub(crate) mod history;
pub(crate) mod output;
pub(crate) mod planning;
pub(crate) mod runs;
pub(crate) mod selector;
pub(crate) mod usage;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use self::cluster_cache::ClusterCache;
use self::concurrency::ConcurrencyLimits;
pub(crate) use self::diagnosis::Diagnosis;
pub(crate) use self::output::OutputQueries;
use crate::model::{Caller, Config, OutputPolicy, Prices, Right, Run};
use crate::state::{Cluster, EventFeed, History, Live, Peers, UsageCache};
use crate::store::Store;

/// What answers about usage, runs, history and plans are made from.
pub(crate) struct Queries {
    pub(crate) config: Arc<Config>,
    pub(crate) prices: Arc<Prices>,
    pub(crate) store: Store,
    pub(crate) live: Arc<Live>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) usage_cache: Arc<UsageCache>,
    pub(crate) cluster_cache: ClusterCache,
    pub(crate) history: Arc<History>,
    pub(crate) events: Arc<EventFeed>,
    pub(crate) limits: ConcurrencyLimits,
    pub(crate) shutdown: CancellationToken,
}

impl Queries {
    /// Whether an outcome may quote a run's stderr to a caller.
    pub(crate) fn may_quote_stderr(&self, caller: &Caller, run: &Run) -> bool {
        caller.rights.contains(&Right::Output) && self.config.output.policy(&run.record) != OutputPolicy::Off
    }
}
