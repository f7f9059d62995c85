//! The sidecars' open output connections, here and at other aggregators. Sandboxes are read over them.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use sidelight_proto::ingest::v1::sandbox_reply::Result as Answer;
use sidelight_proto::ingest::v1::sandbox_request::Action;
use sidelight_proto::ingest::v1::{OutputDown, SandboxReply, SandboxRequest, output_down};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::model::CallError;
use crate::store::FencingToken;
use crate::store::relays::LinkLocation;

/// Reads and listings that one sidecar is asked for at once. Further ones queue.
const MAX_READS: usize = 8;
/// The timeout of a request, its time in the queue included.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// Changes of links that one write tells the other aggregators.
const MAX_PUBLISHED: usize = 500;

type Outbound = mpsc::Sender<Result<OutputDown, CallError>>;

/// By the agent's row.
#[derive(Default)]
pub(crate) struct Links(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    here: HashMap<i64, Arc<Link>>,
    /// The member that has the stream, and its epoch.
    elsewhere: HashMap<i64, (i64, i64)>,
    /// The members, when the store was last asked.
    members: Vec<i64>,
    /// The epoch of each agent's newest stream here, until the store has been told how it stands.
    unpublished: HashMap<i64, i64>,
}

pub(crate) struct Link {
    fence: FencingToken,
    /// Weak, so that a reader who still holds the link cannot keep the stream open.
    outbound: mpsc::WeakSender<Result<OutputDown, CallError>>,
    last_request: AtomicU64,
    waiting: Mutex<HashMap<u64, oneshot::Sender<Answer>>>,
    read_permits: Semaphore,
    closed: CancellationToken,
}

/// Keeps a link listed.
pub(crate) struct Connected<'a> {
    links: &'a Links,
    link: Arc<Link>,
}

impl Links {
    /// Lists a connection in place of the agent's older one. It fails if there is a newer one.
    pub(crate) fn connect(&self, fence: FencingToken, outbound: &Outbound) -> Option<Connected<'_>> {
        let mut links = self.0.lock();
        let here = links.here.get(&fence.agent).map(|known| known.fence.epoch);
        if here.max(links.elsewhere.get(&fence.agent).map(|(_, epoch)| *epoch)) > Some(fence.epoch) {
            return None;
        }
        let link = Arc::new(Link {
            fence,
            outbound: outbound.downgrade(),
            last_request: AtomicU64::new(0),
            waiting: Mutex::default(),
            read_permits: Semaphore::new(MAX_READS),
            closed: CancellationToken::new(),
        });
        links.elsewhere.remove(&fence.agent);
        links.unpublished.insert(fence.agent, fence.epoch);
        if let Some(older) = links.here.insert(fence.agent, link.clone()) {
            older.closed.cancel();
        }
        Some(Connected { links: self, link })
    }

    pub(crate) fn here(&self, agent: i64) -> Option<Arc<Link>> {
        self.0.lock().here.get(&agent).cloned()
    }

    pub(super) fn elsewhere(&self, agent: i64) -> Option<(i64, i64)> {
        self.0.lock().elsewhere.get(&agent).copied()
    }

    pub(crate) fn is_connected(&self, agent: i64) -> bool {
        let links = self.0.lock();
        links.here.contains_key(&agent) || links.elsewhere.contains_key(&agent)
    }

    /// The changes that the other aggregators have yet to be told, by this one as `member`.
    pub(crate) fn unpublished(&self, member: i64) -> Vec<LinkLocation> {
        let links = self.0.lock();
        let change = |(&agent, &epoch)| LinkLocation {
            fence: FencingToken { agent, epoch },
            member: links.here.contains_key(&agent).then_some(member),
        };
        links.unpublished.iter().take(MAX_PUBLISHED).map(change).collect()
    }

    pub(crate) fn published(&self, changes: &[LinkLocation]) {
        let mut links = self.0.lock();
        for LinkLocation { fence, member } in changes {
            let still_holds = links.unpublished.get(&fence.agent) == Some(&fence.epoch)
                && links.here.contains_key(&fence.agent) == member.is_some();
            if still_holds {
                links.unpublished.remove(&fence.agent);
            }
        }
    }

    /// Takes in what the store says, and closes streams that a newer one elsewhere has fenced.
    pub(crate) fn learn(&self, own: i64, members: Vec<i64>, changes: Vec<LinkLocation>) {
        let mut links = self.0.lock();
        for LinkLocation { fence, member } in changes {
            match links.here.get(&fence.agent) {
                Some(link) if link.fence.epoch >= fence.epoch => continue,
                Some(link) => link.closed.cancel(),
                None => {}
            }
            match member.filter(|member| *member != own && members.contains(member)) {
                Some(member) => links.elsewhere.insert(fence.agent, (member, fence.epoch)),
                None => links.elsewhere.remove(&fence.agent),
            };
        }
        if links.members != members {
            links.elsewhere.retain(|_, (member, _)| members.contains(member));
            links.members = members;
        }
    }
}

pub(crate) async fn in_time<T>(exchange: impl Future<Output = Result<T, CallError>>) -> Result<T, CallError> {
    tokio::time::timeout(ANSWER_TIMEOUT, exchange).await.unwrap_or_else(|_| {
        Err(CallError::unavailable(format!(
            "the agent's sidecar did not answer within {} s; try again, or see `sidelight doctor`",
            ANSWER_TIMEOUT.as_secs()
        )))
    })
}

impl Deref for Connected<'_> {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.link
    }
}

impl Drop for Connected<'_> {
    fn drop(&mut self) {
        let mut links = self.links.0.lock();
        if links.here.get(&self.fence.agent).is_some_and(|known| known.fence == self.fence) {
            links.here.remove(&self.fence.agent);
            links.unpublished.insert(self.fence.agent, self.fence.epoch);
        }
        self.closed.cancel();
    }
}

impl Link {
    /// Returns when a newer connection has taken its place.
    pub(crate) async fn replaced(&self) {
        self.closed.cancelled().await;
    }

    pub(crate) fn deliver(&self, reply: SandboxReply) {
        if let Some((asker, answer)) = self.waiting.lock().remove(&reply.request_id).zip(reply.result) {
            let _ = asker.send(answer);
        }
    }

    /// There is no answer if the connection is lost first.
    pub(crate) async fn exchange(&self, request: SandboxRequest) -> Option<Answer> {
        let request_id = self.last_request.fetch_add(1, Ordering::Relaxed) + 1;
        let (asker, answer) = oneshot::channel();
        self.waiting.lock().insert(request_id, asker);
        scopeguard::defer! { self.waiting.lock().remove(&request_id); }
        let exchange = async {
            // A flush only waits, so it costs the sidecar nothing.
            let _permit = match request.action {
                Some(Action::Flush(_)) => None,
                _ => self.read_permits.acquire().await.ok(),
            };
            let request = SandboxRequest { request_id, ..request };
            let message = Some(output_down::Message::Request(request));
            self.outbound.upgrade()?.send(Ok(OutputDown { message, ..OutputDown::default() })).await.ok()?;
            answer.await.ok()
        };
        self.closed.run_until_cancelled(exchange).await.flatten()
    }
}
