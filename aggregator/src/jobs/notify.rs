//! Passes commits of output and updates of runs on to the watchers, whichever aggregator stored them.

use std::sync::Arc;
use std::time::Duration;

use sidelight_proto::ingest::v1::RunRecord;
use tokio::sync::broadcast;
use tokio::sync::broadcast::error::RecvError;

use crate::model::Result;
use crate::state::Output;
use crate::state::output::feed::Feed;
use crate::state::output::older_tasks::TopicCache;
use crate::store::Store;

/// How often a shared store is asked, and so the most that another aggregator's output is late.
pub(crate) const POLL: Duration = Duration::from_millis(50);

/// While nobody reads output here, it is asked only this often.
const IDLE_POLL: Duration = Duration::from_secs(2);

pub(crate) async fn run(output: Arc<Output>, store: Store, mut updates: broadcast::Receiver<Arc<RunRecord>>) {
    let feed = &output.feed;
    let mut committed = feed.committed.subscribe();
    committed.mark_changed();
    // A new task can take sequence numbers, of which its commit says nothing.
    let mut has_task_updates = false;
    let mut last_stream = None;
    let mut older = TopicCache::default();
    loop {
        tokio::select! {
            // Run updates go first, so that output is matched against the tasks known before it.
            biased;

            record = updates.recv() => match record {
                Ok(record) => {
                    has_task_updates |= !record.tasks.is_empty();
                    older.update(&record);
                    feed.run_changed(&record);
                }
                Err(RecvError::Lagged(_)) => {
                    has_task_updates = true;
                    older = TopicCache::default();
                    feed.lost_updates();
                }
                Err(RecvError::Closed) => return,
            },
            () = async {
                match store.is_shared() {
                    _ if has_task_updates => {}
                    true => {
                        feed.until_watched(IDLE_POLL).await;
                        _ = tokio::time::timeout(POLL, committed.changed()).await
                    }
                    false => _ = committed.changed().await,
                }
            } => {
                if std::mem::take(&mut has_task_updates) && let Ok(state) = store.output_state().await {
                    feed.committed(state.last_sequence);
                }
                let mut until = *committed.borrow_and_update();
                if store.is_shared() {
                    let Ok(newest) = poll_store(&store, feed, &mut last_stream).await else { continue };
                    until = newest;
                }
                feed.dispatch(&store, until, &mut older).await;
            }
        }
    }
}

/// Announces the runs of the streams after `last_stream`, and gives the sequence number up to which that is done.
async fn poll_store(store: &Store, feed: &Feed, last_stream: &mut Option<i64>) -> Result<i64> {
    let new = store.new_streams(*last_stream).await?;
    for run in store.runs_by_key(new.run_keys).await? {
        feed.run_changed(&run.record);
    }
    *last_stream = Some(new.last_stream);
    Ok(new.last_sequence)
}
