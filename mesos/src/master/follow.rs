//! Finds the leader and follows it, for as long as anyone listens.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::locate::{Masters, redirect_target};
use super::session::{MAX_REPLY_BYTES, Pace, Session};
use super::{Trouble, Update};
use crate::address::{Address, Daemon};
use crate::credentials::Credentials;
use crate::http::{Client, Limits, Problem, SetupError, TlsProblem};

/// A master sends a client straight to the leader, so more hops than this are a loop.
const MAX_REDIRECTS: usize = 3;

/// Follows whichever master leads.
pub struct Follower {
    masters: Masters,
    pace: Pace,
    has_bare_tasks: bool,
    /// ZooKeeper does not say whether a master speaks TLS, so this decides.
    has_tls_files: bool,
    anonymous: Client,
    authenticated: Option<Client>,
}

/// Why one attempt to follow a leader ended.
struct Failure {
    trouble: Trouble,
    /// Among several masters, one that is down says less than one that refuses.
    was_reachable: bool,
    found_leader: bool,
}

impl Follower {
    /// The credentials are sent only to the `masters` listed, or to the leader that ZooKeeper names.
    pub fn new(masters: Masters, credentials: Credentials, pace: Pace) -> Result<Self, SetupError> {
        credentials.check(Daemon::Master, masters.listed())?;
        let limits = Limits { timeout: pace.timeout, max_reply_bytes: MAX_REPLY_BYTES };
        let (anonymous, has_tls_files) =
            (Client::new(limits, credentials.anonymous())?, credentials.has_tls_files());
        let has_secrets = credentials != credentials.anonymous();
        let authenticated = has_secrets.then(|| Client::new(limits, credentials)).transpose()?;
        Ok(Self { masters, pace, has_bare_tasks: false, has_tls_files, anonymous, authenticated })
    }

    /// Lets the event stream give running tasks with only their ids, name, role, state, resources and statuses.
    /// A snapshot's tasks then come ahead of it, in events that only a [`super::View`] should read.
    #[doc(hidden)]
    pub fn with_bare_tasks(self) -> Self {
        Self { has_bare_tasks: true, ..self }
    }

    /// Sends updates until their receiver is dropped.
    pub async fn run(self, updates: mpsc::Sender<Update>) {
        tokio::select! {
            () = updates.closed() => {}
            () = self.follow_with_retries(&updates) => {}
        }
    }

    async fn follow_with_retries(&self, updates: &mpsc::Sender<Update>) {
        let (mut backoff, max_backoff) = (self.pace.retry, 20 * self.pace.retry);
        loop {
            let started = Instant::now();
            let error = match self.masters.candidates(self.has_tls_files).await {
                Ok(candidates) => self.follow_any(&candidates, updates).await,
                Err(error) => Some(error),
            };
            if let Some(error) = error {
                let _ = updates.send(Update::Lost(error)).await;
            }
            // A master that accepts and then drops each subscription must not be asked ever faster.
            backoff =
                if started.elapsed() > max_backoff { self.pace.retry } else { max_backoff.min(2 * backoff) };
            sleep(backoff).await;
        }
    }

    /// Tries each master, until one that led is lost.
    async fn follow_any(&self, candidates: &[Address], updates: &mpsc::Sender<Update>) -> Option<Trouble> {
        let mut best: Option<Failure> = None;
        for candidate in candidates {
            let failure = self.follow_from(candidate.clone(), candidates, updates).await;
            if failure.found_leader {
                return Some(failure.trouble);
            }
            best = best.filter(|best| best.was_reachable || !failure.was_reachable).or(Some(failure));
        }
        best.map(|failure| failure.trouble)
    }

    /// Follows the master at `address`, or the one that it redirects to.
    async fn follow_from(
        &self,
        mut address: Address,
        trusted: &[Address],
        updates: &mpsc::Sender<Update>,
    ) -> Failure {
        let (mut hops, found_leader) = (0, &AtomicBool::new(false));
        let error = loop {
            let authenticated = self.authenticated.as_ref().filter(|_| trusted.contains(&address));
            let client = authenticated.unwrap_or(&self.anonymous);
            let error = Session {
                client,
                leader: &address,
                pace: self.pace,
                has_bare_tasks: self.has_bare_tasks,
                updates,
                found_leader,
            }
            .follow()
            .await;
            match error.problem() {
                Problem::Redirected(location)
                    if hops < MAX_REDIRECTS
                        && let Some(target) = redirect_target(&address, location) =>
                {
                    (address, hops) = (target, hops + 1);
                }
                _ => break error,
            }
        };
        let mut trouble = Trouble::from(&error);
        let wants_credentials = matches!(
            error.problem(),
            Problem::Unauthenticated | Problem::Tls(TlsProblem::ClientCertificateRefused, _)
        );
        if wants_credentials && self.authenticated.is_some() && !trusted.contains(&address) {
            trouble.remedy =
                "add this address to --master: credentials go only to the masters listed there".into();
        }
        let was_reachable = !matches!(error.problem(), Problem::Unreachable(_));
        Failure { trouble, was_reachable, found_leader: found_leader.load(Ordering::Relaxed) }
    }
}
