//! Lets subscribers select by the tasks that are too old to be loaded with their run.

use std::collections::{HashMap, HashSet};

use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::RunRecord;

use super::topics;
use crate::model::{Result, Run, Selection, TASKS_PER_RUN};
use crate::store::Store;

/// Topics that are cached over all runs. The cache starts again when it is full.
const MAX_CACHED_TOPICS: usize = 2_000_000;

fn may_have_older(run: &Run) -> bool {
    run.record.tasks.len() >= TASKS_PER_RUN
}

/// Whether only the store can tell if the run is selected.
pub(crate) fn may_be_selected(selection: &Selection, run: &Run) -> bool {
    may_have_older(run) && selection.matches_run_fields(run) && !selection.matches(run)
}

/// The run with older tasks added, if it is selected only by those.
pub(crate) async fn add_selected(store: &Store, selection: &Selection, run: &Run) -> Result<Option<Run>> {
    if !may_be_selected(selection, run) {
        return Ok(None);
    }
    // Two are enough to tell one selected task from several.
    let older = store.selected_tasks(run.key(), selection.clone(), 2).await?;
    Ok((!older.is_empty()).then(|| {
        let mut run = run.clone();
        run.record.tasks.splice(..0, older);
        run
    }))
}

/// The topics of all the tasks of runs that have many. Each task is read from the store once.
#[derive(Default)]
pub(crate) struct TopicCache(HashMap<u64, Cached>);

#[derive(Default)]
struct Cached {
    last_row: i64,
    topics: HashSet<u64>,
}

impl TopicCache {
    /// Brings the topics of these runs up to date.
    pub(crate) async fn load(&mut self, store: &Store, runs: Vec<&Run>) -> Result<()> {
        if self.0.values().map(|cached| cached.topics.len()).sum::<usize>() > MAX_CACHED_TOPICS {
            self.0.clear();
        }
        for run in runs.into_iter().filter(|run| may_have_older(run)) {
            let cached = self.0.entry(run.key()).or_default();
            loop {
                let page = store.tasks_after(run.key(), cached.last_row).await?;
                let Some((last_row, _)) = page.last() else { break };
                cached.last_row = *last_row;
                cached.topics.extend(page.iter().flat_map(|(_, task)| topics::of_task(task)));
            }
        }
        Ok(())
    }

    pub(crate) fn get(&self, run: &Run) -> Option<&HashSet<u64>> {
        self.0.get(&run.key()).map(|cached| &cached.topics)
    }

    /// Applies an update of a run, as a task's app and labels can be learnt after the task was read.
    pub(crate) fn update(&mut self, update: &RunRecord) {
        let key = run_key(&update.container_id);
        if update.end.is_some() {
            self.0.remove(&key);
        } else if let Some(cached) = self.0.get_mut(&key) {
            cached.topics.extend(update.tasks.iter().flat_map(topics::of_task));
        }
    }
}
