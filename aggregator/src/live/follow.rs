//! Keeps memory up with the agents that are connected to other aggregators of a shared store.
//!
//! Each commit also writes its [`Changes`], numbered in the order of commit. Nothing is ever stored
//! from an agent that was followed: a sidecar that connects here has its agent loaded from the store.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::change::Changes;
use super::{Agent, MAX_WINDOW_MS};
use crate::Shared;
use crate::store::Result;

const POLL: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_millis(500);
/// Changes are kept for one to two times this long. An aggregator that falls further behind loads
/// all agents anew.
const KEEP: Duration = Duration::from_secs(60);

/// An agent whose memory comes from others' commits.
#[derive(Clone, Copy)]
pub(crate) struct Followed {
    /// Memory was loaded with the changes up to this one.
    pub(super) loaded: i64,
    /// When the newest change came, on our clock.
    pub(super) changed_ms: i64,
}

pub(crate) async fn follow(shared: Arc<Shared>) {
    let mut position = shared.live.restored_change;
    let mut to_drop = (Instant::now(), position);
    let forever = async {
        loop {
            let wait = match catch_up(&shared, &mut position).await {
                Ok(()) => POLL,
                Err(error) => {
                    tracing::debug!(%error, "cannot follow the other aggregators");
                    RETRY
                }
            };
            if to_drop.0.elapsed() > KEEP && shared.store.drop_changes_before(to_drop.1).await.is_ok() {
                to_drop = (Instant::now(), position);
            }
            tokio::time::sleep(wait).await;
        }
    };
    shared.shutdown.run_until_cancelled(forever).await;
}

async fn catch_up(shared: &Shared, position: &mut i64) -> Result<()> {
    loop {
        let Some(page) = shared.store.changes_after(*position).await? else {
            tracing::warn!("this aggregator has fallen behind the others, and loads all agents anew");
            *position = shared.live.load_all(&shared.store).await?;
            shared.live.agents().iter().for_each(|agent| shared.live.announce_runs(&agent.lock()));
            continue;
        };
        for (number, changes) in page.changes {
            apply(shared, number, changes).await?;
            *position = number;
            tokio::task::yield_now().await;
        }
        if !page.has_more {
            return Ok(());
        }
    }
}

/// All that can fail comes first, so that it can be tried again.
async fn apply(shared: &Shared, number: i64, changes: Changes) -> Result<()> {
    let live = &shared.live;
    changes.dropped_agents.iter().for_each(|row| live.remove_unless_connected_here(*row));
    for change in &changes.commits {
        let is_usable = |agent: &Agent| agent.followed.is_some() || agent.epoch > change.epoch;
        if !live.by_row(change.agent).is_some_and(|agent| is_usable(&agent.lock()))
            && let Some(stored) = shared.store.load_agent(change.agent, MAX_WINDOW_MS).await?
        {
            live.insert_followed(stored);
        }
    }
    for change in changes.commits {
        if let Some(agent) = live.by_row(change.agent) {
            let mut agent = agent.lock();
            agent.follow(number, &change);
            shared.overview.note(&agent);
        }
        change.news.into_iter().for_each(|record| live.announce(Arc::new(record)));
    }
    changes.amendments.into_iter().for_each(|record| live.amend(record));
    Ok(())
}
