//! Wakes the readers that a commit concerns, and no others.
//!
//! A reader watches a few ids. One task asks the store what each commit did to which runs, and
//! passes that on to the watchers of those runs' ids. It takes all from the store, so it makes no
//! difference which aggregator made the commit.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::RunRecord;
use sidelight_proto::v1::Selector;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{Notify, broadcast, watch};
use tokio_util::sync::CancellationToken;

use super::news::News;
use super::older_tasks::TopicCache;
use super::others::{self, Others};
use super::{Output, topics};
use crate::model::run::Run;
use crate::store::output_activity::Activity;
use crate::store::{Result, Store};

/// Runs that are remembered for matching. The cache starts again when it is full.
const MAX_CACHED_RUNS: usize = 20_000;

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
    generation: u64,
    slots: HashMap<u64, Slot>,
    by_topic: HashMap<u64, HashSet<u64>>,
}

#[derive(Default)]
struct Slot {
    bell: Arc<Notify>,
    output: Option<News>,
    run_changed: bool,
    /// The count of `generation` when it was last told.
    told: u64,
}

#[derive(Default)]
struct Cache {
    runs: HashMap<u64, Arc<Run>>,
    /// Rises with every change, so that a load which a change overtook is not kept.
    generation: u64,
}

/// Hears of what is committed after it was made.
pub(crate) struct Watcher {
    id: u64,
    topics: Vec<u64>,
    bell: Arc<Notify>,
    registry: Arc<Mutex<Registry>>,
}

/// What happened since a watcher last asked.
pub(crate) struct Changes {
    /// All its output up to `head`.
    pub(crate) output: Option<News>,
    pub(crate) head: i64,
    pub(crate) run_changed: bool,
}

impl Feed {
    pub(crate) fn new(last_sequence: i64) -> Self {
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
        self.registry.lock().tell(topics::of_run(record), |slot| slot.run_changed = true);
    }

    /// Has these runs loaded anew when they are next needed.
    pub(crate) fn forget(&self, keys: impl IntoIterator<Item = u64>) {
        let mut cache = self.cache.lock();
        for key in keys {
            cache.runs.remove(&key);
            cache.generation += 1;
        }
    }

    /// Watches the runs that a selector may pick, by its most telling field.
    pub(crate) fn watch(&self, selector: &Selector) -> Watcher {
        self.watch_topics(topics::of_selector(selector))
    }

    pub(crate) fn watch_run(&self, key: u64) -> Watcher {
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
    pub(crate) async fn runs(&self, store: &Store, keys: HashSet<u64>) -> Result<HashMap<u64, Arc<Run>>> {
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

    async fn dispatch(&self, store: &Store, until: i64, older: &mut TopicCache) {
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
                for (run, news) in runs {
                    let of_older = older.get(&run).map(|topics| registry.watched(topics)).unwrap_or_default();
                    let topics = topics::of_run(&run.record).chain([run_key(&run.hostname)]).chain(of_older);
                    registry.tell(topics, |slot| slot.hear(&news));
                }
            }
            // Each reader then finds out for itself.
            Ok(None) | Err(_) => registry.tell_all(|slot| slot.hear(&News::between(after + 1, until))),
        }
        registry.head = until;
    }

    async fn concerned(
        &self,
        store: &Store,
        after: i64,
        until: i64,
        older: &mut TopicCache,
    ) -> Result<Option<Vec<(Arc<Run>, News)>>> {
        let Some(activity) = store.output_activity(after, until).await? else { return Ok(None) };
        // The news of the task may be yet to come.
        self.forget(activity.iter().filter(|run| run.has_new_task).map(|run| run.run_key));
        let runs = self.runs(store, activity.iter().map(|run| run.run_key).collect()).await?;
        older.load(store, runs.values().map(Arc::as_ref).collect()).await?;
        let with_run = |activity: Activity| {
            let run = runs.get(&activity.run_key)?;
            Some((run.clone(), News::of(run, activity)))
        };
        Ok(Some(activity.into_iter().filter_map(with_run).collect()))
    }
}

/// Passes commits and news of runs on to the watchers.
pub(crate) async fn run(
    output: Arc<Output>,
    store: Store,
    shutdown: CancellationToken,
    mut news: broadcast::Receiver<Arc<RunRecord>>,
) {
    let feed = &output.feed;
    let mut committed = feed.committed.subscribe();
    committed.mark_changed();
    // A new task can take sequence numbers, of which its commit says nothing.
    let mut has_task_news = false;
    let mut others = store.is_shared().then(Others::default);
    let mut older = TopicCache::default();
    loop {
        tokio::select! {
            // News goes first, so that output is matched against the tasks known before it.
            biased;
            () = shutdown.cancelled() => return,
            record = news.recv() => match record {
                Ok(record) => {
                    has_task_news |= !record.tasks.is_empty();
                    older.update(&record);
                    feed.run_changed(&record);
                }
                Err(RecvError::Lagged(_)) => {
                    has_task_news = true;
                    older = TopicCache::default();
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
                if std::mem::take(&mut has_task_news) && let Ok(state) = store.output_state().await {
                    feed.committed(state.last_sequence);
                }
                let mut until = *committed.borrow_and_update();
                if let Some(others) = &mut others {
                    let Ok(newest) = others.look(&store, &output).await else { continue };
                    until = newest;
                }
                feed.dispatch(&store, until, &mut older).await;
            }
        }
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
    fn tell(&mut self, topics: impl Iterator<Item = u64>, change: impl Fn(&mut Slot)) {
        self.generation += 1;
        for id in topics.filter_map(|topic| self.by_topic.get(&topic)).flatten() {
            if let Some(slot) = self.slots.get_mut(id).filter(|slot| slot.told != self.generation) {
                slot.told = self.generation;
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
    fn hear(&mut self, news: &News) {
        match &mut self.output {
            Some(known) => known.add(news),
            None => self.output = Some(news.clone()),
        }
    }
}

impl Watcher {
    /// Returns when there may be changes to take.
    pub(crate) async fn notified(&self) {
        self.bell.notified().await;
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
