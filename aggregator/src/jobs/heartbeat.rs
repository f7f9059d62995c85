//! Keeps this aggregator's row in the database alive, and with it the duties that it holds.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::model::{Config, Result};
use crate::state::peers::{MEMBER_TTL, Membership, PeersState, no_answer};
use crate::state::{Cluster, Findings, Output, Peers, findings};
use crate::store::members::Beat;
use crate::store::{Duty, Store};

const BEAT_EVERY: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// So many failures in a row are an outage, and fewer a connection that broke.
const MAX_RETRIES: u32 = 3;
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);
const TAKEN_FOR_DEAD: &str = "the others took this aggregator for dead";

/// What an aggregator tells the others of, and offers to do.
pub(crate) struct Heartbeat {
    pub(crate) config: Arc<Config>,
    pub(crate) store: Store,
    pub(crate) peers: Arc<Peers>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) output: Arc<Output>,
    pub(crate) findings: Arc<Findings>,
    /// Its row in the database, once it has joined.
    pub(crate) member: Mutex<Option<i64>>,
}

impl Heartbeat {
    pub(crate) async fn run(self, port: u16, shutdown: CancellationToken) {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        shutdown.run_until_cancelled(self.stay_joined(format!("{host}:{port}"))).await;
        // The others need not wait for its membership to expire.
        if let Some(id) = self.member.into_inner() {
            let _ = timeout(LEAVE_TIMEOUT, self.store.leave(id)).await;
        }
    }

    async fn stay_joined(&self, name: String) {
        loop {
            let (ended, settings) = (CancellationToken::new(), findings::settings_hash(&self.config));
            let earlier = *self.member.lock();
            let cause = match self.store.join(name.clone(), settings, MEMBER_TTL, earlier).await {
                Ok(id) => {
                    *self.member.lock() = Some(id);
                    self.keep_alive(id, &ended).await
                }
                Err(error) => error.to_string(),
            };
            if !matches!(self.peers.set(PeersState::Away(cause.clone())), PeersState::Away(_)) {
                tracing::error!(%cause, "cannot use the shared database; sidecars turn elsewhere or hold their data");
            }
            ended.cancel();
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Goes on until the membership is over, and says why it is.
    async fn keep_alive(&self, id: i64, ended: &CancellationToken) -> String {
        let until = Mutex::new(Instant::now() + MEMBER_TTL);
        tokio::select! {
            cause = self.renew(id, &until) => cause,
            cause = self.beat(id, &until, ended) => cause,
        }
    }

    async fn renew(&self, id: i64, until: &Mutex<Instant>) -> String {
        let lease_renewer = match self.store.lease_renewer() {
            Ok(lease_renewer) => lease_renewer,
            Err(error) => return error.to_string(),
        };
        loop {
            let (sent, deadline) = (Instant::now(), *until.lock());
            match timeout_at(deadline, retry(|| lease_renewer.renew(id, MEMBER_TTL))).await {
                Ok(Ok(true)) => *until.lock() = sent + MEMBER_TTL,
                Ok(Ok(false)) => return TAKEN_FOR_DEAD.into(),
                Ok(Err(error)) => return error.to_string(),
                Err(_) => return no_answer(),
            }
            self.peers.renew(sent + MEMBER_TTL);
            sleep(BEAT_EVERY).await;
        }
    }

    /// Settles the duties, and exchanges notifications with the others.
    async fn beat(&self, id: i64, until: &Mutex<Instant>, ended: &CancellationToken) -> String {
        let Self { store, peers, output, .. } = self;
        let mut published = None;
        loop {
            let findings = findings::to_publish(&self.findings);
            let has_updates = published.as_ref() != Some(&findings);
            let beat = || {
                store.beat(Beat {
                    member: id,
                    offers: Duty::ALL.into_iter().filter(|duty| self.can_do(*duty)).collect(),
                    findings: has_updates.then(|| findings.clone()),
                    spent_relays: output.relay.take_spent(),
                })
            };
            let roster = match retry(beat).await {
                Ok(Some(roster)) => roster,
                Ok(None) => return TAKEN_FOR_DEAD.into(),
                Err(error) => return error.to_string(),
            };
            published = Some(findings);
            let (duties, members) = (roster.duties.clone(), roster.members.len());
            let membership = Membership { id, until: *until.lock(), roster, ended: ended.clone() };
            if !matches!(peers.set(PeersState::Member(membership)), PeersState::Member(before) if before.roster.duties == duties)
            {
                tracing::info!(members, ?duties, "at work on the shared store");
            }
            sleep(BEAT_EVERY).await;
        }
    }

    fn can_do(&self, duty: Duty) -> bool {
        match duty {
            Duty::History | Duty::Output => self.store.blocks().failure().is_none(),
            Duty::Sums | Duty::Events => true,
            Duty::Webhooks => self.config.webhooks_file.is_some(),
            Duty::Endings => self.cluster.is_connected(),
            Duty::Graphite => self.config.graphite.is_some(),
        }
    }
}

async fn retry<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    for _ in 0..MAX_RETRIES {
        if let Ok(outcome) = attempt().await {
            return Ok(outcome);
        }
        sleep(RETRY_PAUSE).await;
    }
    attempt().await
}
