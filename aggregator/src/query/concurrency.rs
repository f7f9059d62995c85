//! Limits how many costly calls of one kind are worked on at once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::model::{CallError, Caller};

/// So that no kind of call can starve ingest, or take memory in proportion to its callers.
const AT_ONCE: usize = 4;
const MAX_WAIT: Duration = Duration::from_secs(30);

/// A call may take a permit of a later kind while it holds one of an earlier kind.
pub(crate) struct ConcurrencyLimits {
    pub(crate) planning: ConcurrencyLimit,
    pub(crate) cluster: ConcurrencyLimit,
    /// For current usage that visits every live run.
    pub(crate) scans: ConcurrencyLimit,
}

impl Default for ConcurrencyLimits {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            planning: ConcurrencyLimit::new(AT_ONCE, "forecasts or advice"),
            cluster: ConcurrencyLimit::new(AT_ONCE, "the whole cluster"),
            scans: ConcurrencyLimit::new(AT_ONCE.max(cores), "current usage"),
        }
    }
}

pub(crate) struct ConcurrencyLimit {
    all: Arc<Semaphore>,
    /// A token's further requests wait among themselves, so they are not ahead of another token's.
    by_token: Mutex<HashMap<Arc<str>, Arc<Semaphore>>>,
    per_token: usize,
    subject: &'static str,
}

type Permits = (Option<OwnedSemaphorePermit>, OwnedSemaphorePermit);

impl ConcurrencyLimit {
    fn new(count: usize, subject: &'static str) -> Self {
        Self {
            all: Arc::new(Semaphore::new(count)),
            by_token: Mutex::default(),
            per_token: count - 1,
            subject,
        }
    }

    pub(crate) async fn acquire(&self, caller: &Caller) -> Result<Permits, CallError> {
        let new = || Arc::new(Semaphore::new(self.per_token));
        let of_token =
            caller.token().map(|token| self.by_token.lock().entry(token).or_insert_with(new).clone());
        let wait = async {
            let own = match of_token {
                Some(limit) => Some(limit.acquire_owned().await.ok()?),
                None => None,
            };
            Some((own, self.all.clone().acquire_owned().await.ok()?))
        };
        tokio::time::timeout(MAX_WAIT, wait).await.ok().flatten().ok_or_else(|| {
            let subject = self.subject;
            CallError::resource_exhausted(format!(
                "too many requests for {subject} are under way; try again later"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn one_token_cannot_take_every_turn() {
        let (limit, greedy) = (ConcurrencyLimits::default().planning, Caller::limited_to("a"));
        let held: Vec<_> = std::iter::from_fn(|| limit.acquire(&greedy).now_or_never()).collect();
        assert_eq!(held.len(), 3);
        assert!(limit.acquire(&Caller::limited_to("b")).now_or_never().unwrap().is_ok());
    }
}
