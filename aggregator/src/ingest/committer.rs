//! Gathers the usage commits that wait together into one write, which takes a few statements
//! however many agents it is for.

use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use crate::model::{Result, Span, StoreError};
use crate::store::{Store, UsageCommit};

/// Commits that may wait. Further streams wait for room.
const QUEUE: usize = 4096;
const MAX_GROUP: usize = 1500;
/// How long a commit that has waited for its slot waits for the rest of its cohort.
const LINGER: Duration = Duration::from_millis(4);

struct Waiting {
    commit: Box<UsageCommit>,
    waited_for_slot: bool,
    reply: oneshot::Sender<Result<Option<Span>>>,
}

pub(crate) struct Committer {
    store: Store,
    queue: mpsc::Sender<Waiting>,
}

impl Committer {
    /// Its task ends when it is dropped.
    pub(crate) fn start(store: Store) -> Self {
        let (queue, waiting) = mpsc::channel(QUEUE);
        tokio::spawn(work(store.clone(), waiting));
        Self { store, queue }
    }

    /// Gives the stored span of reports that the commit has extended, if it has.
    pub(super) async fn commit(
        &self,
        commit: Box<UsageCommit>,
        waited_for_slot: bool,
    ) -> Result<Option<Span>> {
        // Merging run updates reads stored records. If one is damaged, that must stop no other agent.
        if !commit.runs.is_empty() {
            return self.store.commit_usage(vec![*commit]).await?.remove(0);
        }
        let (reply, outcome) = oneshot::channel();
        self.queue.send(Waiting { commit, waited_for_slot, reply }).await.map_err(|_| StoreError::Closed)?;
        outcome.await.unwrap_or(Err(StoreError::Closed))
    }
}

async fn work(store: Store, mut waiting: mpsc::Receiver<Waiting>) {
    let mut group = Vec::new();
    while waiting.recv_many(&mut group, MAX_GROUP).await > 0 {
        if group.len() < MAX_GROUP && group.iter().all(|it| it.waited_for_slot) {
            tokio::time::sleep(LINGER).await;
            let more = std::iter::from_fn(|| waiting.try_recv().ok()).take(MAX_GROUP - group.len());
            group.extend(more);
        }
        let (commits, replies): (Vec<_>, Vec<_>) = group.drain(..).map(|it| (*it.commit, it.reply)).unzip();
        let outcomes = match store.commit_usage(commits).await {
            Ok(outcomes) => outcomes,
            Err(error) => vec![Err(error); replies.len()],
        };
        for (reply, outcome) in replies.into_iter().zip(outcomes) {
            let _ = reply.send(outcome);
        }
    }
}
