//! Carries requests through the database to sidecars that are connected to another aggregator.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sidelight_proto::ingest::v1::sandbox_reply::Result as Answer;
use sidelight_proto::ingest::v1::sandbox_request::Action;
use sidelight_proto::ingest::v1::{Refusal, SandboxReply, SandboxRequest};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Output;
use super::links::ANSWER_TIMEOUT;
use crate::model::error::CallError;
use crate::state::fleet::Fleet;
use crate::store::Store;
use crate::store::relays::{Relayed, Seen};

/// Reads and listings that this aggregator has out at once, each for up to 1 MiB. Further ones wait.
const MAX_LOOKS: usize = 32;
/// The same for flushes, which carry no data.
const MAX_FLUSHES: usize = 1000;
const POLL: Duration = Duration::from_millis(100);
/// One request is mostly followed by more, so for a while after it the polls come faster.
const BUSY_POLL: Duration = Duration::from_millis(15);
const BUSY_FOR: Duration = Duration::from_secs(1);

pub(crate) struct Relay {
    looks: Semaphore,
    flushes: Semaphore,
    awaited: Mutex<HashMap<i64, oneshot::Sender<Option<Answer>>>>,
    spent: Mutex<Vec<i64>>,
}

impl Default for Relay {
    fn default() -> Self {
        let (looks, flushes) = (Semaphore::new(MAX_LOOKS), Semaphore::new(MAX_FLUSHES));
        Self { looks, flushes, awaited: Mutex::default(), spent: Mutex::default() }
    }
}

impl Relay {
    /// The requests whose rows can go. One that is missed expires.
    pub(crate) fn take_spent(&self) -> Vec<i64> {
        std::mem::take(&mut self.spent.lock())
    }
}

/// Asks through the aggregator that has the agent's stream. There is no answer if none has, or if the
/// stream moves or ends first.
pub(crate) async fn ask(
    output: &Output,
    store: &Store,
    agent: i64,
    request: SandboxRequest,
) -> Result<Option<Answer>, CallError> {
    let (relay, links) = (&output.relay, &output.links);
    let turns = if matches!(request.action, Some(Action::Flush(_))) { &relay.flushes } else { &relay.looks };
    let _turn = turns.acquire().await;
    let Some(place @ (member, _)) = links.elsewhere(agent) else { return Ok(None) };
    let id = store.post_request(member, agent, request, ANSWER_TIMEOUT).await?;
    let (asker, mut answer) = oneshot::channel();
    relay.awaited.lock().insert(id, asker);
    let _awaiting = Awaiting { relay, id };
    while links.elsewhere(agent) == Some(place) {
        if let Ok(answer) = timeout(POLL, &mut answer).await {
            return Ok(answer.ok().flatten());
        }
    }
    Ok(None)
}

struct Awaiting<'a> {
    relay: &'a Relay,
    id: i64,
}

impl Drop for Awaiting<'_> {
    fn drop(&mut self) {
        self.relay.awaited.lock().remove(&self.id);
        self.relay.spent.lock().push(self.id);
    }
}

/// Publishes this aggregator's links, and answers the requests that others send through it.
pub(crate) struct RelayWorker {
    pub(crate) store: Store,
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) output: Arc<Output>,
    pub(crate) shutdown: CancellationToken,
    pub(crate) tasks: TaskTracker,
}

pub(crate) async fn run(service: Arc<RelayWorker>) {
    service
        .shutdown
        .run_until_cancelled(async { tokio::join!(publish_links(&service), poll(&service)) })
        .await;
}

async fn publish_links(service: &RelayWorker) {
    let links = &service.output.links;
    loop {
        sleep(POLL).await;
        let changes = service.fleet.member().map_or_else(Vec::new, |member| links.unpublished(member));
        if !changes.is_empty() && service.store.note_links(changes.clone()).await.is_ok() {
            links.published(&changes);
        }
    }
}

async fn poll(service: &Arc<RelayWorker>) {
    let (relay, links) = (&service.output.relay, &service.output.links);
    let (mut seen, mut busy_until) = (Seen::default(), Instant::now());
    loop {
        sleep(if Instant::now() < busy_until { BUSY_POLL } else { POLL }).await;
        let Some(member) = service.fleet.member() else { continue };
        let awaited = relay.awaited.lock().keys().copied().collect();
        // The heartbeat reports a database that is away.
        let Ok(mail) = service.store.mail(member, seen, awaited).await else { continue };
        seen = mail.seen;
        if !mail.requests.is_empty() || !mail.replies.is_empty() {
            busy_until = Instant::now() + BUSY_FOR;
        }
        for (id, reply) in mail.replies {
            if let Some(asker) = relay.awaited.lock().remove(&id) {
                let _ = asker.send(reply.result);
            }
        }
        links.learn(member, mail.members, mail.links);
        for request in mail.requests {
            service.tasks.spawn(answer(service.clone(), request));
        }
    }
}

async fn answer(service: Arc<RelayWorker>, Relayed { id, agent, request }: Relayed) {
    let work = async {
        let outcome = match service.output.links.here(agent) {
            Some(link) => super::links::in_time(async { Ok(link.exchange(request).await) }).await,
            None => Ok(None),
        };
        let result = outcome.unwrap_or_else(|error| {
            Some(Answer::Refusal(Refusal { code: error.kind().into(), message: error.message().into() }))
        });
        // Without a reply, the asker gives up in its own time.
        let _ = service.store.post_reply(id, SandboxReply { request_id: 0, result }).await;
    };
    service.shutdown.run_until_cancelled(work).await;
}
