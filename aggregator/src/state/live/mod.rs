//! What every agent is running now. It is held in memory and rebuilt from the store.

mod agent;
mod change;
mod commit;
mod counter_delta;
mod live_run;
mod pending;
mod pending_intervals;
mod readings;
mod run_filter;
#[cfg(test)]
mod tests;
mod window;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use parking_lot::{Mutex, RwLock};
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::RunRecord;
use sidelight_proto::time::now_ms;
use tokio::sync::broadcast;

pub(crate) use self::agent::Agent;
use self::agent::Replica;
pub(crate) use self::counter_delta::CounterDelta;
pub(crate) use self::live_run::{LiveRun, SampleInterval};
pub(crate) use self::pending::Pending;
pub(crate) use self::readings::{Counter, Size};
pub(crate) use self::run_filter::Wanted;
pub(crate) use self::window::CpuUse;
use crate::model::{HashMap, MAX_WINDOW_MS, StoreError};
use crate::store::{Store, StoredAgent};

/// Events that a slow listener may fall behind by before it is told that it lagged.
const UPDATE_QUEUE: usize = 4096;
/// From this many agents on, some work is put off or done in advance, and some answers are seconds older.
pub(crate) const LARGE_CLUSTER: usize = 200;
/// Reads of agents that are under way at a time, and the agents in each.
const LOADS_AT_ONCE: usize = 2;
const AGENTS_PER_LOAD: usize = 32;
const MAX_UNNOTICED_STEP_MS: i64 = 1000;

pub(crate) type SharedAgent = Arc<Mutex<Agent>>;

pub(crate) struct Live {
    agents: RwLock<Agents>,
    forget_after_ms: i64,
    updates: broadcast::Sender<Arc<RunRecord>>,
    /// Memory began with the store's changes up to this one.
    pub(crate) restored_change: i64,
}

#[derive(Default)]
struct Agents {
    by_row: HashMap<i64, SharedAgent>,
    rows_by_id: HashMap<String, i64>,
}

impl Live {
    pub(crate) async fn restore(store: &Store, forget_after: Duration) -> Result<Self, StoreError> {
        let mut live = Self {
            agents: RwLock::default(),
            forget_after_ms: forget_after.as_millis().try_into().unwrap_or(i64::MAX),
            updates: broadcast::Sender::new(UPDATE_QUEUE),
            restored_change: 0,
        };
        // A full disk must not stop the aggregator from starting and making room.
        if let Err(error) = store.flush_silent_agents(live.forget_before_ms()).await {
            tracing::warn!(%error, "cannot save the figures of live runs");
        }
        live.restored_change = live.load_all(store).await?;
        Ok(live)
    }

    /// Loads the agents that are expected to report. Gives a change that all of them include.
    pub(crate) async fn load_all(&self, store: &Store) -> Result<i64, StoreError> {
        let change = store.newest_change().await?;
        let mut agents = store.agent_progress().await?;
        agents.retain(|(_, progress)| progress.heard_ms >= self.forget_before_ms());
        self.load_replicas(store, agents.into_iter().map(|(row, _)| row).collect()).await?;
        Ok(change)
    }

    /// Adds agents as they are stored, except those whose newest stream is one of ours.
    pub(crate) async fn load_replicas(&self, store: &Store, rows: Vec<i64>) -> Result<(), StoreError> {
        let parts: Vec<_> = rows.chunks(AGENTS_PER_LOAD).map(<[_]>::to_vec).collect();
        let loads = stream::iter(parts).map(|rows| store.load_agents(rows, MAX_WINDOW_MS));
        let mut loads = loads.buffer_unordered(LOADS_AT_ONCE);
        while let Some(stored) = loads.next().await {
            stored?.into_iter().for_each(|stored| self.insert_replica(stored));
        }
        Ok(())
    }

    /// Adds an agent whose sidecar has connected here, in place of any with the same row. It fails
    /// if a newer stream has come meanwhile.
    pub(crate) fn insert(&self, agent: Agent) -> Option<SharedAgent> {
        let epoch = agent.epoch;
        self.insert_unless(agent, |known| known.epoch > epoch)
    }

    fn insert_replica(&self, stored: StoredAgent) {
        let (epoch, replica) = (stored.epoch, Some(Replica { loaded: stored.change, changed_ms: now_ms() }));
        let is_ours = |known: &Agent| known.replica.is_none() && known.epoch >= epoch;
        self.insert_unless(Agent { replica, ..Agent::restore(stored) }, is_ours);
    }

    fn insert_unless(&self, mut agent: Agent, is_kept: impl Fn(&Agent) -> bool) -> Option<SharedAgent> {
        let mut agents = self.agents.write();
        if let Some(known) = agents.by_row.get(&agent.row) {
            let mut before = known.lock();
            if is_kept(&before) {
                return None;
            }
            before.connection = None;
            for (key, live) in &mut before.runs {
                let counter_delta = std::mem::take(&mut live.counter_delta);
                agent.runs.entry(*key).and_modify(|live| live.counter_delta = counter_delta);
            }
            // A commit whose reply was lost may have been stored, with updates that no listener has seen.
            if before.uncommitted {
                self.announce_runs(&agent);
            }
        }
        let row = agent.row;
        agents.rows_by_id.insert(agent.agent_id.clone(), row);
        let agent = Arc::new(Mutex::new(agent));
        agents.by_row.insert(row, agent.clone());
        Some(agent)
    }

    pub(crate) fn remove(&self, row: i64) {
        self.remove_if(row, |_| true);
    }

    pub(crate) fn remove_unless_connected_here(&self, row: i64) {
        self.remove_if(row, |agent| agent.replica.is_some() || agent.connection.is_none());
    }

    fn remove_if(&self, row: i64, should_remove: impl Fn(&Agent) -> bool) {
        let mut agents = self.agents.write();
        if agents.by_row.get(&row).is_some_and(|agent| should_remove(&agent.lock()))
            && let Some(agent) = agents.by_row.remove(&row)
        {
            agents.rows_by_id.remove(&agent.lock().agent_id);
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.agents.read().by_row.len()
    }

    pub(crate) fn is_large(&self) -> bool {
        self.count() >= LARGE_CLUSTER
    }

    pub(crate) fn by_row(&self, row: i64) -> Option<SharedAgent> {
        self.agents.read().by_row.get(&row).cloned()
    }

    /// Gives a stored run the totals that memory has of it, which are newer while it runs.
    pub(crate) fn freshen(&self, run: &mut crate::model::Run) {
        let fresh = self
            .by_id(&run.record.agent_id)
            .and_then(|it| Some(it.lock().runs.get(&run.key())?.run.lifetime));
        run.lifetime = fresh.unwrap_or(run.lifetime);
    }

    pub(crate) fn by_id(&self, agent_id: &str) -> Option<SharedAgent> {
        let agents = self.agents.read();
        agents.by_row.get(agents.rows_by_id.get(agent_id)?).cloned()
    }

    /// The agents that are expected to report.
    pub(crate) fn agents(&self) -> Vec<SharedAgent> {
        self.agents.read().by_row.values().cloned().collect()
    }

    fn forget_before_ms(&self) -> i64 {
        now_ms().saturating_sub(self.forget_after_ms)
    }

    /// Stops expecting agents that have been silent for too long. Their runs stay in the store.
    async fn forget_silent(&self, store: &Store) {
        let (now, before_ms) = (now_ms(), self.forget_before_ms());
        let is_lost = |agent: &Agent| agent.connection.is_none() && agent.progress.heard_ms < before_ms;
        let mut lost = Vec::new();
        for agent in self.agents() {
            let mut agent = agent.lock();
            // An aggregator that dies says nothing of its connections.
            if agent.replica.is_some_and(|replica| now - replica.changed_ms > agent.stale_after_ms()) {
                agent.connection = None;
            }
            lost.extend(is_lost(&agent).then_some(agent.row));
        }
        if !lost.is_empty() && store.flush_silent_agents(before_ms).await.is_ok() {
            lost.into_iter().for_each(|row| self.remove_if(row, is_lost));
        }
    }

    /// Hears of every run record from now on, once it is committed. A record may be partial.
    pub(crate) fn subscribe(&self) -> broadcast::Receiver<Arc<RunRecord>> {
        self.updates.subscribe()
    }

    pub(crate) fn announce(&self, record: Arc<RunRecord>) {
        let _ = self.updates.send(record);
    }

    /// Applies the master's update of a run, once that is committed.
    pub(crate) fn amend(&self, record: RunRecord) {
        if let Some(agent) = self.by_id(&record.agent_id) {
            let mut agent = agent.lock();
            agent.filter.take();
            if let Some(live) = agent.runs.get_mut(&run_key(&record.container_id)) {
                live.counter_delta +=
                    CounterDelta::of_late_oom_kill(&live.run.record, &record).unwrap_or_default();
                live.run.merge(&record);
                live.note_description();
            }
        }
        self.announce(Arc::new(record));
    }

    pub(crate) fn announce_runs(&self, agent: &Agent) {
        agent.runs.values().for_each(|live| self.announce(Arc::new(live.run.record.clone())));
    }
}

/// Follows steps of this machine's clock, and forgets silent agents as time passes.
pub(crate) async fn maintain(live: Arc<Live>, store: Store) {
    let mut ticks = tokio::time::interval(Duration::from_secs(2));
    let mut before = (Instant::now(), now_ms());
    loop {
        ticks.tick().await;
        let now = (Instant::now(), now_ms());
        let step_ms = now.1 - before.1 - (now.0 - before.0).as_millis() as i64;
        before = now;
        // A step back mends itself, as no batch can seem to come from the future.
        if step_ms > MAX_UNNOTICED_STEP_MS {
            live.agents().iter().for_each(|agent| agent.lock().follow_our_clock(step_ms, now.1));
        }
        live.forget_silent(&store).await;
    }
}
