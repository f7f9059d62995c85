//! Publishes this aggregator's links to sidecars, and answers the requests that others send through it.

use std::sync::Arc;
use std::time::Duration;

use sidelight_proto::ingest::v1::sandbox_reply::Result as Answer;
use sidelight_proto::ingest::v1::{Refusal, SandboxReply};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::state::output::links::in_time;
use crate::state::output::relay::POLL;
use crate::state::{Output, Peers};
use crate::store::Store;
use crate::store::relays::{InboxCursor, Relayed};

/// One request is mostly followed by more, so for a while after it the polls come faster.
const BUSY_POLL: Duration = Duration::from_millis(15);

const BUSY_FOR: Duration = Duration::from_secs(1);

pub(crate) struct RelayWorker {
    pub(crate) store: Store,
    pub(crate) peers: Arc<Peers>,
    pub(crate) output: Arc<Output>,
    pub(crate) shutdown: CancellationToken,
    pub(crate) tasks: TaskTracker,
}

pub(crate) async fn run(service: Arc<RelayWorker>) {
    tokio::join!(publish_links(&service), poll(&service));
}

async fn publish_links(service: &RelayWorker) {
    let links = &service.output.links;
    loop {
        sleep(POLL).await;
        let changes = service.peers.member().map_or_else(Vec::new, |member| links.unpublished(member));
        if !changes.is_empty() && service.store.note_links(changes.clone()).await.is_ok() {
            links.published(&changes);
        }
    }
}

async fn poll(service: &Arc<RelayWorker>) {
    let (relay, links) = (&service.output.relay, &service.output.links);
    let (mut seen, mut busy_until) = (InboxCursor::default(), Instant::now());
    loop {
        sleep(if Instant::now() < busy_until { BUSY_POLL } else { POLL }).await;
        let Some(member) = service.peers.member() else { continue };
        let awaited = relay.awaited.lock().keys().copied().collect();
        // The heartbeat reports a database that is away.
        let Ok(inbox) = service.store.inbox(member, seen, awaited).await else { continue };
        seen = inbox.seen;
        if !inbox.requests.is_empty() || !inbox.replies.is_empty() {
            busy_until = Instant::now() + BUSY_FOR;
        }
        for (id, reply) in inbox.replies {
            if let Some(asker) = relay.awaited.lock().remove(&id) {
                let _ = asker.send(reply.result);
            }
        }
        links.learn(member, inbox.members, inbox.links);
        for request in inbox.requests {
            service.tasks.spawn(answer(service.clone(), request));
        }
    }
}

async fn answer(service: Arc<RelayWorker>, Relayed { id, agent, request }: Relayed) {
    let work = async {
        let outcome = match service.output.links.here(agent) {
            Some(link) => in_time(async { Ok(link.exchange(request).await) }).await,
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
