//! Work in the background: sealing, rollups, expiry, and keeping in touch with other aggregators.

mod disk;
pub(crate) mod follow;
pub(crate) mod heartbeat;
pub(crate) mod history;
pub(crate) mod master;
pub(crate) mod notify;
pub(crate) mod output;
pub(crate) mod relay;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::model::Config;
use crate::state::{Disk, History, Live, Output};
use crate::store::Store;

/// Seals, rolls up and expires what is stored. History and output share it, as they share the disk budget.
pub(crate) struct Compactor {
    pub(crate) config: Arc<Config>,
    pub(crate) store: Store,
    pub(crate) live: Arc<Live>,
    pub(crate) history: Arc<History>,
    pub(crate) output: Arc<Output>,
    pub(crate) disk: Arc<Disk>,
    pub(crate) shutdown: CancellationToken,
}
