//! Wakes the readers that a commit concerns, and no others.
//!
//! A reader watches a few ids. One task asks the store what each commit did to which runs, and
//! passes that on to the watchers of those runs' ids. It takes all from the store, so it makes no
//! difference which aggregator made the commit.

use std::collections::{HashMap, HashSet};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::RunRecord;
use sidelight_proto::v1::Selector;
use tokio::sync::{Notify, watch};

use super::notification::Notification;
use super::older_tasks::TopicCache;
use super::topics;
use crate::model::{Result, Run};
use crate::store::{Activity, Store};

/// Runs that are remembered for matching.
const MAX_CACHED_RUNS: NonZeroUsize = NonZeroUsize::new(20_000).unwrap();

pub(crate) struct Feed {
    pub(crate) committed: watch::Sender<i64>,
    registry: Arc<Mutex<Registry>>,
    cache: Mutex<Cache>,
    new_watcher: Notify,
}

#[derive(Default)]
struct Registry {
    /// Watchers have been told of all commits up to this sequence number.
    head: i64,
    next_id: u64,
    generation: u64,
    slots: HashMap<u64, Slot>,
    by_topic: HashMap<u64, HashSet<u64>>,
}

#[derive(Default)]
struct Slot {
    notify: Arc<Notify>,
    output: Option<Notification>,
    run_changed: bool,
    /// The count of `generation` when it was last told.
    notified_in: u64,
}

struct Cache {
    runs: LruCache<u64, Arc<Run>>,
    /// Rises with every change, so that a load which a change overtook is not kept.
    generation: u64,
}

/// Hears of what is committed after it was made.
pub(crate) struct Watcher {
    id: u64,
    topics: Vec<u64>,
    notify: Arc<Notify>,
    registry: Arc<Mutex<Registry>>,
}

/// What happened since a watcher last asked.
pub(crate) struct Changes {
    /// All its output up to `head`.
    pub(crate) output: Option<Notification>,
    pub(crate) head: i64,
    pub(crate) run_changed: bool,
}

impl Feed {
    pub(crate) fn new(last_sequence: i64) -> Self {
        let registry = Arc::new(Mutex::new(Registry { head: last_sequence, ..Registry::default() }));
        let cache = Mutex::new(Cache { runs: LruCache::sparse(MAX_CACHED_RUNS), generation: 0 });
        Self { committed: watch::Sender::new(last_sequence), registry, cache, new_watcher: Notify::new() }
    }

    /// Output up to this sequence number is on disk.
    pub(crate) fn committed(&self, sequence: i64) {
        self.committed.send_if_modified(|known| std::mem::replace(known, sequence.max(*known)) < sequence);
    }

    /// The store has an update of this run, or a new stream of it.
    pub(crate) fn run_changed(&self, record: &RunRecord) {
        self.forget([run_key(&record.container_id)]);
        self.registry.lock().notify_topics(topics::of_run(record), |slot| slot.run_changed = true);
    }

    /// Has these runs loaded anew when they are next needed.
    pub(crate) fn forget(&self, keys: impl IntoIterator<Item = u64>) {
        let mut cache = self.cache.lock();
        for key in keys {
            cache.runs.pop(&key);
            cache.generation += 1;
        }
    }

    /// Watches the runs that a selector may pick, by its most telling field.
    pub(crate) fn watch(&self, selector: &Selector) -> Watcher {
        self.watch_topics(topics::of_selector(selector))
    }

    /// Returns once there is a watcher, or after so long.
    pub(crate) async fn until_watched(&self, longest: Duration) {
        if self.registry.lock().slots.is_empty() {
            let _ = tokio::time::timeout(longest, self.new_watcher.notified()).await;
        }
    }

    pub(crate) fn watch_run(&self, key: u64) -> Watcher {
        self.watch_topics(vec![key])
    }

    fn watch_topics(&self, topics: Vec<u64>) -> Watcher {
        let mut registry = self.registry.lock();
        registry.next_id += 1;
        self.new_watcher.notify_one();
        let id = registry.next_id;
        for topic in &topics {
            registry.by_topic.entry(*topic).or_default().insert(id);
        }
        let notify = registry.slots.entry(id).or_default().notify.clone();
        Watcher { id, topics, notify, registry: self.registry.clone() }
    }

    /// Those of these runs that are stored.
    pub(crate) async fn runs(&self, store: &Store, keys: HashSet<u64>) -> Result<HashMap<u64, Arc<Run>>> {
        let (mut found, generation): (HashMap<_, _>, _) = {
            let mut cache = self.cache.lock();
            (
                keys.iter().filter_map(|key| Some((*key, cache.runs.get(key)?.clone()))).collect(),
                cache.generation,
            )
        };
        let loaded =
            store.runs_by_key(keys.into_iter().filter(|key| !found.contains_key(key)).collect()).await?;
        let mut cache = self.cache.lock();
        for run in loaded.into_iter().map(Arc::new) {
            // Notice of a change by another aggregator may come later than output that depends on it.
            if cache.generation == generation && !store.is_shared() {
                cache.runs.put(run.key(), run.clone());
            }
            found.insert(run.key(), run);
        }
        Ok(found)
    }

    pub(crate) fn lost_updates(&self) {
        let mut cache = self.cache.lock();
        cache.runs.clear();
        cache.generation += 1;
        drop(cache);
        self.registry.lock().notify_all(|slot| slot.run_changed = true);
    }

    pub(crate) async fn dispatch(&self, store: &Store, until: i64, older: &mut TopicCache) {
        let after = {
            let mut registry = self.registry.lock();
            if registry.slots.is_empty() || registry.head == until {
                registry.head = until;
                return;
            }
            registry.head
        };
        let concerned = self.concerned(store, after, until, older).await;
        // One lock for it all, so that no watcher learns of later output before earlier.
        let mut registry = self.registry.lock();
        match concerned {
            Ok(Some(runs)) => {
                for (run, notification) in runs {
                    let of_older = older.get(&run).map(|topics| registry.watched(topics)).unwrap_or_default();
                    let topics = topics::of_run(&run.record).chain([run_key(&run.hostname)]).chain(of_older);
                    registry.notify_topics(topics, |slot| slot.receive(&notification));
                }
            }
            // Each reader then finds out for itself.
            Ok(None) | Err(_) => {
                registry.notify_all(|slot| slot.receive(&Notification::between(after + 1, until)))
            }
        }
        registry.head = until;
    }

    async fn concerned(
        &self,
        store: &Store,
        after: i64,
        until: i64,
        older: &mut TopicCache,
    ) -> Result<Option<Vec<(Arc<Run>, Notification)>>> {
        let Some(activity) = store.output_activity(after, until).await? else { return Ok(None) };
        // The update with the task may be yet to come.
        self.forget(activity.iter().filter(|run| run.has_new_task).map(|run| run.run_key));
        let runs = self.runs(store, activity.iter().map(|run| run.run_key).collect()).await?;
        older.load(store, runs.values().map(Arc::as_ref).collect()).await?;
        let with_run = |activity: Activity| {
            let run = runs.get(&activity.run_key)?;
            Some((run.clone(), Notification::of(run, activity)))
        };
        Ok(Some(activity.into_iter().filter_map(with_run).collect()))
    }
}

impl Registry {
    /// Those of the topics that have a watcher. It walks the smaller of the two sets.
    fn watched(&self, topics: &HashSet<u64>) -> Vec<u64> {
        if topics.len() < self.by_topic.len() {
            return topics.iter().copied().filter(|topic| self.by_topic.contains_key(topic)).collect();
        }
        self.by_topic.keys().copied().filter(|topic| topics.contains(topic)).collect()
    }

    /// Tells each watcher once, however many of the topics it has.
    fn notify_topics(&mut self, topics: impl Iterator<Item = u64>, change: impl Fn(&mut Slot)) {
        self.generation += 1;
        for id in topics.filter_map(|topic| self.by_topic.get(&topic)).flatten() {
            if let Some(slot) = self.slots.get_mut(id).filter(|slot| slot.notified_in != self.generation) {
                slot.notified_in = self.generation;
                change(slot);
                slot.notify.notify_one();
            }
        }
    }

    fn notify_all(&mut self, change: impl Fn(&mut Slot)) {
        for slot in self.slots.values_mut() {
            change(slot);
            slot.notify.notify_one();
        }
    }
}

impl Slot {
    fn receive(&mut self, notification: &Notification) {
        match &mut self.output {
            Some(known) => known.add(notification),
            None => self.output = Some(notification.clone()),
        }
    }
}

impl Watcher {
    /// Returns when there may be changes to take.
    pub(crate) async fn notified(&self) {
        self.notify.notified().await;
    }

    pub(crate) fn take(&self) -> Changes {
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
