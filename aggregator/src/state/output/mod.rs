//! What ingest, compaction and readers of task output share: the feed of commits, the sidecars' links, and counts.

mod damage;
pub(crate) mod feed;
pub(crate) mod intake;
pub(crate) mod links;
pub(crate) mod news;
pub(crate) mod older_tasks;
pub(crate) mod others;
pub(crate) mod paths;
pub(crate) mod relay;
mod topics;

use tokio::sync::Mutex;

use super::permits::{Permit, Permits};
use crate::model::caller::Caller;
use crate::model::config::output::OutputConfig;
use crate::model::error::{CallError, StoreError};
use crate::store::Store;

/// What ingest, compaction and readers share.
pub(crate) struct Output {
    pub(crate) feed: feed::Feed,
    pub(crate) links: links::Links,
    pub(crate) relay: relay::Relay,
    pub(crate) damage: damage::Damage,
    pub(crate) refused_paths: paths::Refusals,
    pub(crate) intake: parking_lot::Mutex<intake::Intake>,
    reader_permits: Permits,
    /// Held while blocks are added or deleted, so that a new one is never taken for a stray.
    pub(crate) compaction: Mutex<()>,
}

impl Output {
    pub(crate) async fn new(store: &Store, config: &OutputConfig) -> Result<Self, StoreError> {
        Ok(Self {
            feed: feed::Feed::new(store.output_state().await?.last_sequence),
            links: Default::default(),
            relay: Default::default(),
            damage: Default::default(),
            refused_paths: Default::default(),
            intake: Default::default(),
            reader_permits: Permits::new(
                config.max_readers as usize,
                "reads of output",
                "close some, or raise --output-max-readers",
            ),
            compaction: Mutex::default(),
        })
    }

    pub(crate) fn readers(&self, config: &OutputConfig) -> u64 {
        u64::from(config.max_readers) - self.reader_permits.free() as u64
    }

    pub(crate) fn admit(&self, caller: &Caller) -> Result<Permit, CallError> {
        self.reader_permits.try_acquire(caller)
    }
}
