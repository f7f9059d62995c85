//! The sidecars' open output connections, here and at other aggregators. Sandboxes are read over them.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use sidelight_proto::ingest::v1::sandbox_reply::Result as Answer;
use sidelight_proto::ingest::v1::sandbox_request::Action;
use sidelight_proto::ingest::v1::{OutputDown, RunRecord, SandboxReply, SandboxRequest, output_down};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::Output;
use crate::model::error::CallError;
use crate::store::Store;
use crate::store::agents::Lease;
use crate::store::relays::Whereabouts;

/// Reads and listings that one sidecar is asked for at once. Further ones wait their turn.
const MAX_LOOKS: usize = 8;
/// For a request's turn and its answer together.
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
    lease: Lease,
    /// Weak, so that a reader who still holds the link cannot keep the stream open.
    outbound: mpsc::WeakSender<Result<OutputDown, CallError>>,
    last_request: AtomicU64,
    waiting: Mutex<HashMap<u64, oneshot::Sender<Answer>>>,
    looks: Semaphore,
    closed: CancellationToken,
}

/// Keeps a link listed.
pub(crate) struct Connected<'a> {
    links: &'a Links,
    link: Arc<Link>,
}

impl Links {
    /// Lists a connection in place of the agent's older one. It fails if there is a newer one.
    pub(crate) fn connect(&self, lease: Lease, outbound: &Outbound) -> Option<Connected<'_>> {
        let mut links = self.0.lock();
        let here = links.here.get(&lease.agent).map(|known| known.lease.epoch);
        if here.max(links.elsewhere.get(&lease.agent).map(|(_, epoch)| *epoch)) > Some(lease.epoch) {
            return None;
        }
        let link = Arc::new(Link {
            lease,
            outbound: outbound.downgrade(),
            last_request: AtomicU64::new(0),
            waiting: Mutex::default(),
            looks: Semaphore::new(MAX_LOOKS),
            closed: CancellationToken::new(),
        });
        links.elsewhere.remove(&lease.agent);
        links.unpublished.insert(lease.agent, lease.epoch);
        if let Some(older) = links.here.insert(lease.agent, link.clone()) {
            older.closed.cancel();
        }
        Some(Connected { links: self, link })
    }

    pub(super) fn here(&self, agent: i64) -> Option<Arc<Link>> {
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
    pub(super) fn unpublished(&self, member: i64) -> Vec<Whereabouts> {
        let links = self.0.lock();
        let change = |(&agent, &epoch)| Whereabouts {
            lease: Lease { agent, epoch },
            member: links.here.contains_key(&agent).then_some(member),
        };
        links.unpublished.iter().take(MAX_PUBLISHED).map(change).collect()
    }

    pub(super) fn published(&self, changes: &[Whereabouts]) {
        let mut links = self.0.lock();
        for Whereabouts { lease, member } in changes {
            let still_holds = links.unpublished.get(&lease.agent) == Some(&lease.epoch)
                && links.here.contains_key(&lease.agent) == member.is_some();
            if still_holds {
                links.unpublished.remove(&lease.agent);
            }
        }
    }

    /// Takes in what the store says, and closes streams that a newer one elsewhere has fenced.
    pub(super) fn learn(&self, own: i64, members: Vec<i64>, changes: Vec<Whereabouts>) {
        let mut links = self.0.lock();
        for Whereabouts { lease, member } in changes {
            match links.here.get(&lease.agent) {
                Some(link) if link.lease.epoch >= lease.epoch => continue,
                Some(link) => link.closed.cancel(),
                None => {}
            }
            match member.filter(|member| *member != own && members.contains(member)) {
                Some(member) => links.elsewhere.insert(lease.agent, (member, lease.epoch)),
                None => links.elsewhere.remove(&lease.agent),
            };
        }
        if links.members != members {
            links.elsewhere.retain(|_, (member, _)| members.contains(member));
            links.members = members;
        }
    }
}

/// Asks an agent's sidecar about a path in a run's sandbox. A refusal is an error, and there is no
/// answer if it is not connected or its connection is lost first.
pub(crate) async fn ask(
    output: &Output,
    store: &Store,
    agent: i64,
    run: &RunRecord,
    path: &str,
    action: Action,
) -> Result<Option<Answer>, CallError> {
    let run = Some(RunRecord { tasks: Vec::new(), ..run.clone() });
    let request = SandboxRequest { request_id: 0, run, path: path.into(), action: Some(action) };
    let exchange = async {
        match output.links.here(agent) {
            Some(link) => Ok(link.exchange(request).await),
            None => super::relay::ask(output, store, agent, request).await,
        }
    };
    match in_time(exchange).await? {
        Some(Answer::Refusal(refusal)) => Err(CallError::from_code(refusal.code, refusal.message)),
        answer => Ok(answer),
    }
}

pub(super) async fn in_time<T>(exchange: impl Future<Output = Result<T, CallError>>) -> Result<T, CallError> {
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
        if links.here.get(&self.lease.agent).is_some_and(|known| known.lease == self.lease) {
            links.here.remove(&self.lease.agent);
            links.unpublished.insert(self.lease.agent, self.lease.epoch);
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
    pub(super) async fn exchange(&self, request: SandboxRequest) -> Option<Answer> {
        let request_id = self.last_request.fetch_add(1, Ordering::Relaxed) + 1;
        let (asker, answer) = oneshot::channel();
        self.waiting.lock().insert(request_id, asker);
        let _waiting = Waiting { link: self, request_id };
        let exchange = async {
            // A flush only waits, so it costs the sidecar nothing.
            let _turn = match request.action {
                Some(Action::Flush(_)) => None,
                _ => self.looks.acquire().await.ok(),
            };
            let request = SandboxRequest { request_id, ..request };
            self.outbound
                .upgrade()?
                .send(Ok(OutputDown { message: Some(output_down::Message::Request(request)) }))
                .await
                .ok()?;
            answer.await.ok()
        };
        self.closed.run_until_cancelled(exchange).await.flatten()
    }
}

/// Forgets a request whose asker has gone.
struct Waiting<'a> {
    link: &'a Link,
    request_id: u64,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.link.waiting.lock().remove(&self.request_id);
    }
}
