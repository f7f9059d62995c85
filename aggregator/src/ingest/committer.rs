//! Group commit: gathers the commits that wait together into one write, which takes a few statements
//! however many agents it is for.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use crate::model::{Result, StoreError};

/// Commits that may wait. Further streams wait for room.
const QUEUE: usize = 4096;
/// A group takes no further commit once it is expected to take this long, so that other writes get their turn.
const MAX_GROUP_COST: Duration = Duration::from_millis(150);

struct Waiting<C, R> {
    commit: Arc<C>,
    cost: Duration,
    reply: oneshot::Sender<Result<R>>,
}

/// Takes commits `C`, and answers each with an `R`.
pub(crate) struct Committer<C, R>(mpsc::Sender<Waiting<C, R>>);

impl<C: Send + Sync + 'static, R: Send + 'static> Committer<C, R> {
    /// A group that is not full begins no sooner than `spacing` after the one before. `write` answers each
    /// commit in order. The task ends when the committer is dropped.
    pub(crate) fn start<F: Future<Output = Result<Vec<Result<R>>>> + Send>(
        spacing: impl Fn() -> Duration + Send + 'static,
        write: impl Fn(Vec<Arc<C>>) -> F + Send + Sync + 'static,
    ) -> Self {
        let (queue, mut waiting) = mpsc::channel::<Waiting<C, R>>(QUEUE);
        tokio::spawn(async move {
            let mut due = Instant::now();
            while let Some(first) = waiting.recv().await {
                let (mut cost, mut group) = (first.cost, vec![first]);
                while cost < MAX_GROUP_COST
                    && let Some(next) = next_until(&mut waiting, due).await
                {
                    cost += next.cost;
                    group.push(next);
                }
                due = Instant::now() + spacing();
                write_group(&write, group).await;
            }
        });
        Self(queue)
    }

    /// `cost` is roughly the time that the store takes over the commit.
    pub(super) async fn commit(&self, commit: C, cost: Duration) -> Result<R> {
        let (reply, outcome) = oneshot::channel();
        self.0
            .send(Waiting { commit: Arc::new(commit), cost, reply })
            .await
            .map_err(|_| StoreError::Closed)?;
        outcome.await.unwrap_or(Err(StoreError::Closed))
    }
}

async fn next_until<T>(waiting: &mut mpsc::Receiver<T>, due: Instant) -> Option<T> {
    match waiting.try_recv() {
        Ok(next) => Some(next),
        // A timer would round even a time that has passed up to its next tick.
        Err(_) if due <= Instant::now() => None,
        Err(_) => timeout_at(due, waiting.recv()).await.ok().flatten(),
    }
}

async fn write_group<C, R, F: Future<Output = Result<Vec<Result<R>>>>>(
    write: &impl Fn(Vec<Arc<C>>) -> F,
    group: Vec<Waiting<C, R>>,
) {
    let mut groups = vec![group];
    while let Some(mut group) = groups.pop() {
        match write(group.iter().map(|it| it.commit.clone()).collect()).await {
            Ok(outcomes) => {
                group.into_iter().zip(outcomes).for_each(|(it, outcome)| _ = it.reply.send(outcome))
            }
            // One agent's damaged record must stop no other agent.
            Err(StoreError::Damaged(_) | StoreError::Failed(_)) if group.len() > 1 => {
                groups.extend([group.split_off(group.len() / 2), group])
            }
            Err(error) => group.into_iter().for_each(|it| _ = it.reply.send(Err(error.clone()))),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use parking_lot::Mutex;

    use super::*;

    type Groups = Arc<Mutex<Vec<Vec<u32>>>>;

    /// It fails any group that has 13 in it, and notes the groups that it stores.
    fn committer(spacing: Duration) -> (Committer<u32, u32>, Groups) {
        let stored = Arc::<Mutex<Vec<_>>>::default();
        let noted = stored.clone();
        let write = move |group: Vec<Arc<u32>>| {
            let numbers: Vec<u32> = group.iter().map(|number| **number).collect();
            if numbers.contains(&13) {
                return std::future::ready(Err(StoreError::Damaged("a run".into())));
            }
            noted.lock().push(numbers.clone());
            std::future::ready(Ok(numbers.into_iter().map(Ok).collect()))
        };
        (Committer::start(move || spacing, write), stored)
    }

    #[tokio::test(start_paused = true)]
    async fn commits_share_a_write_until_the_spacing_has_passed_or_the_group_is_full() {
        let (committer, stored) = committer(Duration::from_millis(200));
        let began = Instant::now();
        let after = async |(ms, number, cost)| {
            tokio::time::sleep(Duration::from_millis(ms)).await;
            assert_eq!(committer.commit(number, cost).await.unwrap(), number);
            began.elapsed().as_millis()
        };
        let small = Duration::from_micros(10);
        let commits =
            [(0, 0, small), (50, 1, small), (150, 2, small), (210, 3, small), (220, 4, MAX_GROUP_COST)];
        assert_eq!(join_all(commits.map(after)).await, [0, 200, 200, 220, 220]);
        assert_eq!(*stored.lock(), [vec![0], vec![1, 2], vec![3, 4]]);
    }

    #[tokio::test]
    async fn a_commit_that_fails_its_group_fails_alone() {
        let (committer, stored) = committer(Duration::ZERO);
        let outcomes = join_all((10..20).map(|number| committer.commit(number, Duration::ZERO))).await;
        let failed: Vec<_> =
            (10..).zip(&outcomes).filter(|(_, outcome)| outcome.is_err()).map(|(number, _)| number).collect();
        assert_eq!((failed, stored.lock().concat()), (vec![13], vec![10, 11, 12, 14, 15, 16, 17, 18, 19]));
    }
}
