//! Wakes the readers that a commit concerns, and no others.
//!
//! A reader watches a few ids. One task asks the store which runs each commit touched, and tells
//! the watchers of those runs' ids between which sequence numbers to look. Ids of all kinds share
//! one hash, since a needless wake-up is harmless.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::RunRecord;
use sidelight_proto::v1::Selector;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{Notify, broadcast, watch};

use super::others::{self, Others};
use crate::Shared;
use crate::run::Run;
use crate::store::{Result, Store};

/// Runs that are remembered for matching. The cache starts again when it is full.
const MAX_CACHED_RUNS: usize = 20_000;
/// The id that every run has. No selector can hold it.
const EVERYTHING: &str = "";

pub(crate) struct Feed {
    committed: watch::Sender<i64>,
    registry: Arc<Mutex<Registry>>,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Registry {
    /// Watchers have been told of all commits up to this sequence number.
    head: i64,
    next_id: u64,
    slots: HashMap<u64, Slot>,
    by_topic: HashMap<u64, HashSet<u64>>,
}

#[derive(Default)]
struct Slot {
    bell: Arc<Notify>,
    output: Option<(i64, i64)>,
    run_changed: bool,
}

#[derive(Default)]
struct Cache {
    runs: HashMap<u64, Arc<Run>>,
    /// Rises with every change, so that a load which a change overtook is not kept.
    generation: u64,
}

/// Hears of what is committed after it was made.
pub(super) struct Watcher {
    id: u64,
    topics: Vec<u64>,
    bell: Arc<Notify>,
    registry: Arc<Mutex<Registry>>,
}

/// What happened since a watcher last asked.
pub(super) struct Changes {
    /// Up to `head`, its output is all between these sequence numbers, both included.
    pub(super) output: Option<(i64, i64)>,
    pub(super) head: i64,
    pub(super) run_changed: bool,
}

impl Feed {
    pub(super) fn new(last_sequence: i64) -> Self {
        let registry = Arc::new(Mutex::new(Registry { head: last_sequence, ..Registry::default() }));
        Self { committed: watch::Sender::new(last_sequence), registry, cache: Mutex::default() }
    }

    /// Output up to this sequence number is on disk.
    pub(crate) fn committed(&self, sequence: i64) {
        self.committed.send_if_modified(|known| std::mem::replace(known, sequence.max(*known)) < sequence);
    }

    /// The store has news of this run, or a new stream of it.
    pub(crate) fn run_changed(&self, record: &RunRecord) {
        self.forget([run_key(&record.container_id)]);
        self.registry.lock().tell(topics(record), |slot| slot.run_changed = true);
    }

    /// Has these runs loaded anew when they are next needed.
    pub(super) fn forget(&self, keys: impl IntoIterator<Item = u64>) {
        let mut cache = self.cache.lock();
        for key in keys {
            cache.runs.remove(&key);
            cache.generation += 1;
        }
    }

    /// Watches the runs that a selector may pick, by its most telling field.
    pub(super) fn watch(&self, selector: &Selector) -> Watcher {
        let Selector { run, task, executor, app, framework, agent, .. } = selector;
        match [run, task, executor, app, framework, agent].into_iter().find(|ids| !ids.is_empty()) {
            Some(ids) => self.watch_topics(ids.iter().map(|id| run_key(id)).collect()),
            None => self.watch_topics(vec![run_key(EVERYTHING)]),
        }
    }

    pub(super) fn watch_run(&self, key: u64) -> Watcher {
        self.watch_topics(vec![key])
    }

    fn watch_topics(&self, topics: Vec<u64>) -> Watcher {
        let mut registry = self.registry.lock();
        registry.next_id += 1;
        let id = registry.next_id;
        for topic in &topics {
            registry.by_topic.entry(*topic).or_default().insert(id);
        }
        let bell = registry.slots.entry(id).or_default().bell.clone();
        Watcher { id, topics, bell, registry: self.registry.clone() }
    }

    /// Those of these runs that are stored.
    pub(super) async fn runs(&self, store: &Store, keys: HashSet<u64>) -> Result<HashMap<u64, Arc<Run>>> {
        let (mut found, generation): (HashMap<_, _>, _) = {
            let cache = self.cache.lock();
            (
                keys.iter().filter_map(|key| Some((*key, cache.runs.get(key)?.clone()))).collect(),
                cache.generation,
            )
        };
        let loaded =
            store.runs_by_key(keys.into_iter().filter(|key| !found.contains_key(key)).collect()).await?;
        let mut cache = self.cache.lock();
        for run in loaded.into_iter().map(Arc::new) {
            if cache.runs.len() >= MAX_CACHED_RUNS {
                cache.runs.clear();
            }
            // News of a change by another aggregator may come later than output that depends on it.
            if cache.generation == generation && !store.is_shared() {
                cache.runs.insert(run.key(), run.clone());
            }
            found.insert(run.key(), run);
        }
        Ok(found)
    }

    fn lost_news(&self) {
        let mut cache = self.cache.lock();
        cache.runs.clear();
        cache.generation += 1;
        drop(cache);
        self.registry.lock().tell_all(|slot| slot.run_changed = true);
    }

    async fn spread(&self, store: &Store, until: i64) {
        let after = {
            let mut registry = self.registry.lock();
            if registry.slots.is_empty() || registry.head == until {
                registry.head = until;
                return;
            }
            registry.head
        };
        let concerned = self.concerned(store, after, until).await;
        // One lock for it all, so that no watcher learns of later output before earlier.
        let mut registry = self.registry.lock();
        match concerned {
            Ok(Some(runs)) => {
                for (run, range) in runs {
                    registry
                        .tell(topics(&run.record).chain([run_key(&run.hostname)]), |slot| slot.widen(range));
                }
            }
            // Each reader then finds out for itself.
            Ok(None) | Err(_) => registry.tell_all(|slot| slot.widen((after + 1, until))),
        }
        registry.head = until;
    }

    async fn concerned(
        &self,
        store: &Store,
        after: i64,
        until: i64,
    ) -> Result<Option<Vec<(Arc<Run>, (i64, i64))>>> {
        let Some(activity) = store.output_activity(after, until).await? else { return Ok(None) };
        // The news of the task may be yet to come.
        self.forget(activity.iter().filter(|run| run.has_new_task).map(|run| run.run_key));
        let runs = self.runs(store, activity.iter().map(|run| run.run_key).collect()).await?;
        let with_run =
            activity.iter().filter_map(|of| Some((runs.get(&of.run_key)?.clone(), (of.first, of.last))));
        Ok(Some(with_run.collect()))
    }
}

/// Passes commits and news of runs on to the watchers.
pub(super) async fn run(shared: Arc<Shared>, mut news: broadcast::Receiver<Arc<RunRecord>>) {
    let feed = &shared.output.feed;
    let mut committed = feed.committed.subscribe();
    committed.mark_changed();
    // A new task can take sequence numbers, of which its commit says nothing.
    let mut has_task_news = false;
    let mut others = shared.store.is_shared().then(Others::default);
    loop {
        tokio::select! {
            // News goes first, so that output is matched against the tasks known before it.
            biased;
            () = shared.shutdown.cancelled() => return,
            record = news.recv() => match record {
                Ok(record) => {
                    has_task_news |= !record.tasks.is_empty();
                    feed.run_changed(&record);
                }
                Err(RecvError::Lagged(_)) => {
                    has_task_news = true;
                    feed.lost_news();
                }
                Err(RecvError::Closed) => return,
            },
            () = async {
                match others {
                    _ if has_task_news => {}
                    Some(_) => _ = tokio::time::timeout(others::POLL, committed.changed()).await,
                    None => _ = committed.changed().await,
                }
            } => {
                if std::mem::take(&mut has_task_news) && let Ok(state) = shared.store.output_state().await {
                    feed.committed(state.last_sequence);
                }
                let mut until = *committed.borrow_and_update();
                if let Some(others) = &mut others {
                    let Ok(newest) = others.look(&shared).await else { continue };
                    until = newest;
                }
                feed.spread(&shared.store, until).await;
            }
        }
    }
}

fn topics(record: &RunRecord) -> impl Iterator<Item = u64> {
    let RunRecord {
        container_id,
        parent_container_id,
        executor_id,
        framework_id,
        framework_name,
        agent_id,
        ..
    } = record;
    let of_run = [container_id, parent_container_id, executor_id, framework_id, framework_name, agent_id];
    let of_tasks = record.tasks.iter().flat_map(|task| [&task.task_id, &task.app]);
    let ids = of_run.into_iter().chain(of_tasks).map(String::as_str).filter(|id| !id.is_empty());
    ids.chain([EVERYTHING]).map(run_key)
}

impl Registry {
    fn tell(&mut self, topics: impl Iterator<Item = u64>, change: impl Fn(&mut Slot)) {
        for id in topics.filter_map(|topic| self.by_topic.get(&topic)).flatten() {
            if let Some(slot) = self.slots.get_mut(id) {
                change(slot);
                slot.bell.notify_one();
            }
        }
    }

    fn tell_all(&mut self, change: impl Fn(&mut Slot)) {
        for slot in self.slots.values_mut() {
            change(slot);
            slot.bell.notify_one();
        }
    }
}

impl Slot {
    fn widen(&mut self, (first, last): (i64, i64)) {
        self.output =
            Some(self.output.map_or((first, last), |known| (known.0.min(first), known.1.max(last))));
    }
}

impl Watcher {
    /// Returns when there may be changes to take.
    pub(super) async fn rung(&self) {
        self.bell.notified().await;
    }

    pub(super) fn take(&self) -> Changes {
        let mut registry = self.registry.lock();
        let head = registry.head;
        let slot = registry.slots.entry(self.id).or_default();
        Changes { output: slot.output.take(), head, run_changed: std::mem::take(&mut slot.run_changed) }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let mut registry = self.registry.lock();
        registry.slots.remove(&self.id);
        for topic in &self.topics {
            if registry.by_topic.get_mut(topic).is_some_and(|ids| ids.remove(&self.id) && ids.is_empty()) {
                registry.by_topic.remove(topic);
            }
        }
    }
}
