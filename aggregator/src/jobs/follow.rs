//! Keeps memory up with the agents that are connected to other aggregators of a shared store.
//!
//! Each commit also writes its [`Changes`], numbered in the order of commit. Nothing is ever stored
//! from an agent that was followed: a sidecar that connects here has its agent loaded from the store.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::codec::usage_change::{Change, Changes};
use crate::model::{Config, Result};
use crate::state::{Agent, Live, UsageCache, flush};
use crate::store::Store;

const POLL: Duration = Duration::from_millis(100);
/// Samples that have waited for a flush interval can wait for a tenth of it more.
const POLLS_PER_FLUSH: u32 = 10;
const RETRY: Duration = Duration::from_millis(500);
/// Changes are kept for one to two times this long. An aggregator that falls further behind loads
/// all agents anew.
const KEEP: Duration = Duration::from_secs(60);

/// Applies other aggregators' commits to memory.
pub(crate) struct PeerFollower {
    pub(crate) config: Arc<Config>,
    pub(crate) store: Store,
    pub(crate) live: Arc<Live>,
    pub(crate) usage_cache: Arc<UsageCache>,
}

pub(crate) async fn follow(service: PeerFollower) {
    let mut position = service.live.restored_change;
    let mut to_drop = (Instant::now(), position);
    loop {
        let wait = match catch_up(&service, &mut position).await {
            Ok(()) => POLL
                .max(flush::interval(service.config.flush_interval, service.live.count()) / POLLS_PER_FLUSH),
            Err(error) => {
                tracing::debug!(%error, "cannot follow the other aggregators");
                RETRY
            }
        };
        if to_drop.0.elapsed() > KEEP && service.store.drop_changes_before(to_drop.1).await.is_ok() {
            to_drop = (Instant::now(), position);
        }
        tokio::time::sleep(wait).await;
    }
}

async fn catch_up(service: &PeerFollower, position: &mut i64) -> Result<()> {
    loop {
        let Some(page) = service.store.changes_after(*position).await? else {
            tracing::warn!(
                "this aggregator has fallen behind the others, or PostgreSQL has lost their newest changes; it loads all agents anew"
            );
            *position = service.live.load_all(&service.store).await?;
            service.live.agents().iter().for_each(|agent| service.live.announce_runs(&agent.lock()));
            continue;
        };
        for (number, changes) in page.changes {
            apply(service, number, changes).await?;
            *position = number;
            tokio::task::yield_now().await;
        }
        if !page.has_more {
            return Ok(());
        }
    }
}

/// All that can fail comes first, so that it can be tried again.
async fn apply(service: &PeerFollower, number: i64, changes: Changes) -> Result<()> {
    let live = &service.live;
    changes.dropped_agents.iter().for_each(|row| live.remove_unless_connected_here(*row));
    let is_usable = |change: &Change, agent: &Agent| agent.replica.is_some() || agent.epoch > change.epoch;
    let is_lacking =
        |change: &&Change| !live.by_row(change.agent).is_some_and(|it| is_usable(change, &it.lock()));
    let lacking = changes.commits.iter().filter(is_lacking).map(|change| change.agent).collect();
    live.load_replicas(&service.store, lacking).await?;
    for change in changes.commits {
        if let Some(agent) = live.by_row(change.agent) {
            let mut agent = agent.lock();
            agent.follow(number, &change);
            service.usage_cache.note(&agent);
        }
        change.updates.into_iter().for_each(|record| live.announce(Arc::new(record)));
    }
    changes.amendments.into_iter().for_each(|record| live.amend(record));
    Ok(())
}
