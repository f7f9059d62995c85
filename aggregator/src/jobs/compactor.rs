//! The service that seals, rolls up and expires what is stored.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::model::config::Config;
use crate::state::disk::Disk;
use crate::state::history::History;
use crate::state::live::Live;
use crate::state::output::Output;
use crate::store::Store;

/// History and output share it, because they share the disk budget.
pub(crate) struct Compactor {
    pub(crate) config: Arc<Config>,
    pub(crate) store: Store,
    pub(crate) live: Arc<Live>,
    pub(crate) history: Arc<History>,
    pub(crate) output: Arc<Output>,
    pub(crate) disk: Arc<Disk>,
    pub(crate) shutdown: CancellationToken,
}
