//! Several aggregators on one store: who is at work, and who does each duty.
//!
//! They never talk to each other, only to the database. With the embedded store there is one
//! aggregator, which has every duty and needs no heartbeat.

#[cfg(test)]
pub(crate) mod tests;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use sidelight_proto::v1::Outage;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::model::CallError;
use crate::store::duties::Term;
use crate::store::members::Roster;
use crate::store::{Duty, Store};

/// A member that is silent for this long is taken for dead, by the others and by itself.
pub(crate) const MEMBER_TTL: Duration = Duration::from_secs(6);

pub(crate) struct Peers(pub(super) watch::Sender<PeersState>);

pub(crate) enum PeersState {
    /// The store is embedded.
    Alone,
    Joining,
    Member(Membership),
    /// Out of touch with the database, and why.
    Away(String),
}

pub(crate) struct Membership {
    pub(crate) id: i64,
    /// Past this, the others may have taken it for dead.
    pub(crate) until: Instant,
    pub(crate) roster: Roster,
    pub(crate) ended: CancellationToken,
}

impl Peers {
    pub(crate) fn new(is_shared: bool) -> Self {
        Self(watch::Sender::new(if is_shared { PeersState::Joining } else { PeersState::Alone }))
    }

    /// Gives the state that it was in.
    pub(crate) fn set(&self, state: PeersState) -> PeersState {
        self.0.send_replace(state)
    }

    pub(crate) fn renew(&self, until: Instant) {
        self.0.send_modify(|state| {
            if let PeersState::Member(membership) = state {
                membership.until = until;
            }
        });
    }

    /// Returns once the first try to join has succeeded, failed or timed out.
    pub(crate) async fn await_joining(&self) {
        let mut state = self.0.subscribe();
        let _ =
            tokio::time::timeout(MEMBER_TTL, state.wait_for(|state| !matches!(state, PeersState::Joining)))
                .await;
    }

    /// This aggregator's id among the others, while it is in touch with them.
    pub(crate) fn member(&self) -> Option<i64> {
        self.0.borrow().membership().map(|membership| membership.id)
    }

    /// How many aggregators are at work, if that is known.
    pub(crate) fn size(&self) -> Option<usize> {
        match &*self.0.borrow() {
            PeersState::Alone => Some(1),
            state => state.membership().map(|membership| membership.roster.members.len()),
        }
    }

    /// Why the shared database is out of reach, if it is.
    pub(crate) fn database_error(&self) -> Option<String> {
        self.0.borrow().database_error()
    }

    pub(crate) fn holds(&self, duty: Duty) -> bool {
        let state = self.0.borrow();
        matches!(*state, PeersState::Alone) || state.term(duty).is_some()
    }

    /// Runs `work` as part of a duty, if that is this aggregator's just now.
    pub(crate) async fn if_holding<T>(&self, duty: Duty, work: impl Future<Output = T>) -> Option<T> {
        if matches!(*self.0.borrow(), PeersState::Alone) {
            return Some(work.await);
        }
        let term = self.0.borrow().term(duty)?;
        let mut state = self.0.subscribe();
        let lost = async { drop(state.wait_for(|state| state.term(duty) != Some(term)).await) };
        tokio::select! {
            biased;
            () = lost => None,
            outcome = term.bind(work) => Some(outcome),
        }
    }

    /// Starts `work` whenever the duty falls to this aggregator, and drops it when the duty is lost.
    pub(crate) async fn run_duty<F: Future<Output = ()>>(
        self: Arc<Self>,
        duty: Duty,
        shutdown: CancellationToken,
        work: impl Fn() -> F,
    ) {
        let mut state = self.0.subscribe();
        while self.if_holding(duty, work()).await.is_none() {
            let taken = async { drop(state.wait_for(|state| state.term(duty).is_some()).await) };
            if shutdown.run_until_cancelled(taken).await.is_none() {
                return;
            }
        }
    }

    /// The part of a shared store that is out of reach.
    pub(crate) fn outage(&self, store: &Store) -> Option<Outage> {
        let of_blocks = || store.blocks().failure().map(|_| Outage::BlocksAway);
        self.database_error().map(|_| Outage::DatabaseAway).or_else(of_blocks)
    }

    /// For a stream that is about to open. It is refused now, or failed later, if the database is out
    /// of reach, so that its client turns to another aggregator.
    pub(crate) fn stream_guard(&self) -> Result<StreamGuard, CallError> {
        let state = self.0.borrow();
        match state.database_error() {
            Some(trouble) => Err(away(&trouble)),
            None => Ok(StreamGuard(state.membership().map(|membership| membership.ended.clone()))),
        }
    }
}

impl PeersState {
    pub(crate) fn membership(&self) -> Option<&Membership> {
        match self {
            // A process that was stopped can get here before its heartbeat does.
            Self::Member(membership) if Instant::now() < membership.until => Some(membership),
            _ => None,
        }
    }

    fn term(&self, duty: Duty) -> Option<Term> {
        let membership = self.membership().filter(|membership| membership.roster.duties.contains(&duty))?;
        Some(Term { duty, member: membership.id })
    }

    pub(crate) fn database_error(&self) -> Option<String> {
        match self {
            Self::Alone => None,
            Self::Away(cause) => Some(cause.clone()),
            _ => self.membership().is_none().then(no_answer),
        }
    }
}

/// Ties a stream to the membership in which it opened.
pub(crate) struct StreamGuard(Option<CancellationToken>);

impl StreamGuard {
    pub(crate) fn hold<T: Send + 'static>(
        self,
        items: impl Stream<Item = Result<T, CallError>> + Send + 'static,
    ) -> BoxStream<'static, Result<T, CallError>> {
        let Some(ended) = self.0 else { return items.boxed() };
        let held = async_stream::try_stream! {
            let mut items = pin!(items);
            let lost = || away("it lost touch just now");
            while let Some(item) = ended.run_until_cancelled(items.next()).await.ok_or_else(lost)? {
                yield item?;
            }
        };
        held.boxed()
    }
}

fn away(cause: &str) -> CallError {
    CallError::unavailable(format!(
        "this aggregator cannot use the shared database ({cause}); try again, or try another aggregator"
    ))
}

pub(crate) fn no_answer() -> String {
    format!("there has been no answer for {} s", MEMBER_TTL.as_secs())
}
