//! Keeps this aggregator's row in the database alive, and with it the duties that it holds.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::model::config::Config;
use crate::state::cluster::Cluster;
use crate::state::findings::{self, Findings};
use crate::state::fleet::{Fleet, FleetState, LIFE, Membership, no_answer};
use crate::state::output::Output;
use crate::store::duties::Duty;
use crate::store::members::Beat;
use crate::store::{Result, Store};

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
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) output: Arc<Output>,
    pub(crate) findings: Arc<Findings>,
    pub(crate) shutdown: CancellationToken,
    pub(crate) tasks: TaskTracker,
}

/// Returns once the first try to join has come to something.
pub(crate) async fn start(service: &Arc<Heartbeat>, address: SocketAddr) {
    if !service.store.is_shared() {
        return;
    }
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let mut heart = Heart { service: service.clone(), name: format!("{host}:{}", address.port()), id: None };
    service.tasks.spawn(async move {
        heart.service.shutdown.clone().run_until_cancelled(heart.run()).await;
        // The others need not wait for its life to run out.
        if let Some(id) = heart.id {
            let _ = timeout(LEAVE_TIMEOUT, heart.service.store.leave(id)).await;
        }
    });
    let mut state = service.fleet.0.subscribe();
    let _ = timeout(LIFE, state.wait_for(|state| !matches!(state, FleetState::Joining))).await;
}

struct Heart {
    service: Arc<Heartbeat>,
    name: String,
    id: Option<i64>,
}

impl Heart {
    async fn run(&mut self) {
        loop {
            let (ended, settings) = (CancellationToken::new(), findings::settings_hash(&self.service.config));
            let cause = match self.service.store.join(self.name.clone(), settings, LIFE, self.id).await {
                Ok(id) => {
                    self.id = Some(id);
                    self.keep_alive(id, &ended).await
                }
                Err(error) => error.to_string(),
            };
            if !matches!(
                self.service.fleet.0.send_replace(FleetState::Away(cause.clone())),
                FleetState::Away(_)
            ) {
                tracing::error!(%cause, "cannot use the shared database; sidecars turn elsewhere or hold their data");
            }
            ended.cancel();
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Goes on until the membership is over, and says why it is.
    async fn keep_alive(&self, id: i64, ended: &CancellationToken) -> String {
        let until = Mutex::new(Instant::now() + LIFE);
        tokio::select! {
            cause = self.prolong(id, &until) => cause,
            cause = self.beat(id, &until, ended) => cause,
        }
    }

    async fn prolong(&self, id: i64, until: &Mutex<Instant>) -> String {
        let pulse = match self.service.store.pulse() {
            Ok(pulse) => pulse,
            Err(error) => return error.to_string(),
        };
        loop {
            let (sent, deadline) = (Instant::now(), *until.lock());
            match timeout_at(deadline, retry(|| pulse.prolong(id, LIFE))).await {
                Ok(Ok(true)) => *until.lock() = sent + LIFE,
                Ok(Ok(false)) => return TAKEN_FOR_DEAD.into(),
                Ok(Err(error)) => return error.to_string(),
                Err(_) => return no_answer(),
            }
            self.service.fleet.0.send_modify(|state| {
                if let FleetState::Member(membership) = state {
                    membership.until = sent + LIFE;
                }
            });
            sleep(BEAT_EVERY).await;
        }
    }

    /// Settles the duties, and exchanges news with the others.
    async fn beat(&self, id: i64, until: &Mutex<Instant>, ended: &CancellationToken) -> String {
        let Heartbeat { store, fleet, output, .. } = &*self.service;
        let mut published = None;
        loop {
            let findings = findings::to_publish(&self.service.findings);
            let has_news = published.as_ref() != Some(&findings);
            let beat = || {
                store.beat(Beat {
                    member: id,
                    offers: Duty::ALL.into_iter().filter(|duty| self.can_do(*duty)).collect(),
                    findings: has_news.then(|| findings.clone()),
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
            if !matches!(fleet.0.send_replace(FleetState::Member(membership)), FleetState::Member(before) if before.roster.duties == duties)
            {
                tracing::info!(members, ?duties, "at work on the shared store");
            }
            sleep(BEAT_EVERY).await;
        }
    }

    fn can_do(&self, duty: Duty) -> bool {
        match duty {
            Duty::History | Duty::Output => self.service.store.blocks().failure().is_none(),
            Duty::Sums => true,
            Duty::Endings => self.service.cluster.is_connected(),
            Duty::Graphite => self.service.config.graphite.is_some(),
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
