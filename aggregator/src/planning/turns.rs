//! Limits how many forecasts and pieces of advice are worked on at once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tonic::Status;

use crate::access::Caller;

/// Requests that are worked on at once, so that planning cannot starve ingest.
const MAX_AT_ONCE: usize = 4;
/// A token's further requests wait among themselves, so they are not ahead of another token's.
const MAX_PER_TOKEN: usize = MAX_AT_ONCE - 1;
const MAX_WAIT: Duration = Duration::from_secs(30);

pub(crate) struct Turns {
    all: Semaphore,
    by_token: Mutex<HashMap<Arc<str>, Arc<Semaphore>>>,
}

type Turn<'a> = (Option<OwnedSemaphorePermit>, SemaphorePermit<'a>);

impl Default for Turns {
    fn default() -> Self {
        Self { all: Semaphore::new(MAX_AT_ONCE), by_token: Mutex::default() }
    }
}

impl Turns {
    pub(super) async fn take(&self, caller: &Caller) -> Result<Turn<'_>, Status> {
        let new = || Arc::new(Semaphore::new(MAX_PER_TOKEN));
        let of_token =
            caller.token().map(|token| self.by_token.lock().entry(token).or_insert_with(new).clone());
        let wait = async {
            let own = match of_token {
                Some(turns) => Some(turns.acquire_owned().await.ok()?),
                None => None,
            };
            Some((own, self.all.acquire().await.ok()?))
        };
        tokio::time::timeout(MAX_WAIT, wait).await.ok().flatten().ok_or_else(|| {
            Status::resource_exhausted(
                "too many requests for forecasts or advice are under way; try again later",
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn one_token_cannot_take_every_turn() {
        let (turns, greedy) = (Turns::default(), Caller::limited_to("a"));
        let held: Vec<_> = std::iter::from_fn(|| turns.take(&greedy).now_or_never()).collect();
        assert_eq!(held.len(), 3);
        assert!(turns.take(&Caller::limited_to("b")).now_or_never().unwrap().is_ok());
    }
}
