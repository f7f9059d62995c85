//! What ingest, compaction and readers of task output share: the feed of commits, the sidecars' links, and counts.

pub(crate) mod archive;
pub(crate) mod counters;
mod damage;
pub(crate) mod feed;
pub(crate) mod links;
pub(crate) mod notification;
pub(crate) mod older_tasks;
pub(crate) mod paths;
pub(crate) mod relay;
mod topics;

use std::sync::Arc;

use sidelight_proto::ingest::v1::sandbox_reply::Result as Answer;
use sidelight_proto::ingest::v1::sandbox_request::Action;
use sidelight_proto::ingest::v1::{RunRecord, SandboxRequest};
use tokio::sync::{Mutex, Semaphore};

use super::permits::{Permit, Permits};
use crate::model::{CallError, Caller, OutputConfig, StoreError};
use crate::store::Store;

const MAX_SEARCHES: usize = 32;
const MAX_LARGE_PAGES: usize = 8;

/// What ingest, compaction and readers share.
pub(crate) struct Output {
    pub(crate) feed: feed::Feed,
    pub(crate) links: links::Links,
    pub(crate) relay: relay::Relay,
    pub(crate) damage: damage::Damage,
    pub(crate) refused_paths: paths::Refusals,
    pub(crate) counters: parking_lot::Mutex<counters::OutputCounters>,
    reader_permits: Permits,
    pub(crate) search_permits: Permits,
    /// Searches take turns on half of the cores.
    pub(crate) search_turns: Arc<Semaphore>,
    /// For subscribers that catch up through a compacted block.
    pub(crate) large_pages: Arc<Semaphore>,
    /// Held while blocks are added or deleted, so that a new one is never taken for a stray.
    pub(crate) compaction: Mutex<()>,
}

impl Output {
    /// Asks an agent's sidecar about a path in a run's sandbox. A refusal is an error, and there is no
    /// answer if it is not connected or its connection is lost first.
    pub(crate) async fn ask(
        &self,
        store: &Store,
        agent: i64,
        run: &RunRecord,
        path: &str,
        action: Action,
    ) -> Result<Option<Answer>, CallError> {
        let run = Some(RunRecord { tasks: Vec::new(), ..run.clone() });
        let request = SandboxRequest { request_id: 0, run, path: path.into(), action: Some(action) };
        let exchange = async {
            match self.links.here(agent) {
                Some(link) => Ok(link.exchange(request).await),
                None => self.relay.ask(&self.links, store, agent, request).await,
            }
        };
        match links::in_time(exchange).await? {
            Some(Answer::Refusal(refusal)) => Err(CallError::from_code(refusal.code, refusal.message)),
            answer => Ok(answer),
        }
    }

    pub(crate) async fn new(store: &Store, config: &OutputConfig) -> Result<Self, StoreError> {
        Ok(Self {
            feed: feed::Feed::new(store.output_state().await?.last_sequence),
            links: Default::default(),
            relay: Default::default(),
            damage: Default::default(),
            refused_paths: Default::default(),
            counters: Default::default(),
            reader_permits: Permits::new(
                config.max_readers as usize,
                "reads of output",
                "close some, or raise --output-max-readers",
            ),
            search_permits: Permits::new(MAX_SEARCHES, "searches", "try again shortly"),
            search_turns: Arc::new(Semaphore::new(
                std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)),
            )),
            large_pages: Arc::new(Semaphore::new(MAX_LARGE_PAGES)),
            compaction: Mutex::default(),
        })
    }

    pub(crate) fn archive<'a>(&'a self, store: &'a Store) -> archive::Archive<'a> {
        archive::Archive { store, damage: &self.damage }
    }

    pub(crate) fn readers(&self, config: &OutputConfig) -> u64 {
        u64::from(config.max_readers) - self.reader_permits.free() as u64
    }

    pub(crate) fn admit(&self, caller: &Caller) -> Result<Permit, CallError> {
        self.reader_permits.try_acquire(caller)
    }
}
