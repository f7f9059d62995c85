//! A large cluster's `GetCluster` answer. It is made once for each round of usage, for as long as callers ask.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sidelight_proto::v1::GetClusterResponse;
use tokio::time::Instant;

/// It is kept up for this long after the last call.
const KEEP_UP_FOR: Duration = Duration::from_secs(60);

/// With the time when it was made.
pub(super) type Answer = (Arc<GetClusterResponse>, Instant);

#[derive(Default)]
pub(crate) struct ClusterCache {
    answer: Mutex<Option<Answer>>,
    asked_at: Mutex<Option<Instant>>,
}

impl ClusterCache {
    pub(crate) fn ask(&self) -> Option<Answer> {
        *self.asked_at.lock() = Some(Instant::now());
        self.answer.lock().clone()
    }

    pub(super) fn is_wanted(&self) -> bool {
        self.asked_at.lock().is_some_and(|at| at.elapsed() < KEEP_UP_FOR)
    }

    /// Gives the answer before, so that it is not freed under the lock.
    pub(super) fn replace(&self, answer: Option<GetClusterResponse>) -> Option<Answer> {
        std::mem::replace(&mut self.answer.lock(), answer.map(|answer| (Arc::new(answer), Instant::now())))
    }
}
