//! Carries requests through the database to sidecars that are connected to another aggregator.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use sidelight_proto::ingest::v1::SandboxRequest;
use sidelight_proto::ingest::v1::sandbox_reply::Result as Answer;
use sidelight_proto::ingest::v1::sandbox_request::Action;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;

use super::links::{ANSWER_TIMEOUT, Links};
use crate::model::CallError;
use crate::store::Store;

/// Reads and listings that this aggregator has out at once, each for up to 1 MiB. Further ones wait.
const MAX_READS: usize = 32;
/// The same for flushes, which carry no data.
const MAX_FLUSHES: usize = 1000;
pub(crate) const POLL: Duration = Duration::from_millis(100);

pub(crate) struct Relay {
    read_permits: Semaphore,
    flushes: Semaphore,
    pub(crate) awaited: Mutex<HashMap<i64, oneshot::Sender<Option<Answer>>>>,
    spent: Mutex<Vec<i64>>,
}

impl Default for Relay {
    fn default() -> Self {
        let (read_permits, flushes) = (Semaphore::new(MAX_READS), Semaphore::new(MAX_FLUSHES));
        Self { read_permits, flushes, awaited: Mutex::default(), spent: Mutex::default() }
    }
}

impl Relay {
    /// Asks through the aggregator that has the agent's stream. There is no answer if none has, or if the
    /// stream moves or ends first.
    pub(super) async fn ask(
        &self,
        links: &Links,
        store: &Store,
        agent: i64,
        request: SandboxRequest,
    ) -> Result<Option<Answer>, CallError> {
        let permits =
            if matches!(request.action, Some(Action::Flush(_))) { &self.flushes } else { &self.read_permits };
        let _permit = permits.acquire().await;
        let Some(location @ (member, _)) = links.elsewhere(agent) else { return Ok(None) };
        let id = store.post_request(member, agent, request, ANSWER_TIMEOUT).await?;
        let (asker, mut answer) = oneshot::channel();
        self.awaited.lock().insert(id, asker);
        scopeguard::defer! {
            self.awaited.lock().remove(&id);
            self.spent.lock().push(id);
        }
        while links.elsewhere(agent) == Some(location) {
            if let Ok(answer) = timeout(POLL, &mut answer).await {
                return Ok(answer.ok().flatten());
            }
        }
        Ok(None)
    }

    /// The requests whose rows can go. One that is missed expires.
    pub(crate) fn take_spent(&self) -> Vec<i64> {
        std::mem::take(&mut self.spent.lock())
    }
}
