//! Several aggregators on one store: who is at work, and who does each duty.
//!
//! They never talk to each other, only to the database. With the embedded store there is one
//! aggregator, which has every duty and needs no heartbeat.

mod findings;
mod heartbeat;
mod opening;
pub(crate) mod readiness;
#[cfg(test)]
pub(crate) mod tests;

use std::pin::pin;
use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tonic::Status;

pub(crate) use self::findings::findings;
pub(crate) use self::heartbeat::start;
pub(crate) use self::opening::open;
use crate::Shared;
pub(crate) use crate::store::duties::Duty;
use crate::store::duties::Term;
use crate::store::members::Roster;

pub(crate) struct Fleet(watch::Sender<Standing>);

enum Standing {
    /// The store is embedded.
    Alone,
    Joining,
    Member(Membership),
    /// Out of touch with the database, and why.
    Away(String),
}

struct Membership {
    id: i64,
    /// Past this, the others may have taken it for dead.
    until: Instant,
    roster: Roster,
    ended: CancellationToken,
}

impl Fleet {
    pub(crate) fn new(is_shared: bool) -> Self {
        Self(watch::Sender::new(if is_shared { Standing::Joining } else { Standing::Alone }))
    }

    /// This aggregator's id among the others, while it is in touch with them.
    pub(crate) fn member(&self) -> Option<i64> {
        self.0.borrow().membership().map(|membership| membership.id)
    }

    /// How many aggregators are at work, if that is known.
    pub(crate) fn size(&self) -> Option<usize> {
        match &*self.0.borrow() {
            Standing::Alone => Some(1),
            standing => standing.membership().map(|membership| membership.roster.members.len()),
        }
    }

    /// Why the shared database is out of reach, if it is.
    pub(crate) fn trouble(&self) -> Option<String> {
        self.0.borrow().trouble()
    }

    pub(crate) fn holds(&self, duty: Duty) -> bool {
        let standing = self.0.borrow();
        matches!(*standing, Standing::Alone) || standing.term(duty).is_some()
    }

    /// Runs `work` as part of a duty, if that is this aggregator's just now.
    pub(crate) async fn if_holding<T>(&self, duty: Duty, work: impl Future<Output = T>) -> Option<T> {
        if matches!(*self.0.borrow(), Standing::Alone) {
            return Some(work.await);
        }
        let term = self.0.borrow().term(duty)?;
        let mut standing = self.0.subscribe();
        let lost = async { drop(standing.wait_for(|standing| standing.term(duty) != Some(term)).await) };
        tokio::select! {
            biased;
            () = lost => None,
            outcome = term.bind(work) => Some(outcome),
        }
    }

    /// For a stream that is about to open. It is refused now, or failed later, if the database is out
    /// of reach, so that its client turns to another aggregator.
    pub(crate) fn tether(&self) -> Result<Tether, Status> {
        let standing = self.0.borrow();
        match standing.trouble() {
            Some(trouble) => Err(away(&trouble)),
            None => Ok(Tether(standing.membership().map(|membership| membership.ended.clone()))),
        }
    }
}

impl Standing {
    fn membership(&self) -> Option<&Membership> {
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

    fn trouble(&self) -> Option<String> {
        match self {
            Self::Alone => None,
            Self::Away(cause) => Some(cause.clone()),
            _ => self.membership().is_none().then(heartbeat::no_answer),
        }
    }
}

/// Ties a stream to the membership in which it opened.
pub(crate) struct Tether(Option<CancellationToken>);

impl Tether {
    pub(crate) fn hold<T: Send + 'static>(
        self,
        items: impl Stream<Item = Result<T, Status>> + Send + 'static,
    ) -> BoxStream<'static, Result<T, Status>> {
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

fn away(cause: &str) -> Status {
    Status::unavailable(format!(
        "this aggregator cannot use the shared database ({cause}); try again, or try another aggregator"
    ))
}

/// Starts `work` whenever the duty falls to this aggregator, and drops it when the duty is lost.
pub(crate) fn spawn_duty<F: Future<Output = ()> + Send>(
    shared: &Arc<Shared>,
    duty: Duty,
    work: impl Fn(Arc<Shared>) -> F + Send + 'static,
) {
    let (tasks, shared) = (&shared.tasks, shared.clone());
    tasks.spawn(async move {
        let mut standing = shared.fleet.0.subscribe();
        while shared.fleet.if_holding(duty, work(shared.clone())).await.is_none() {
            let taken = async { drop(standing.wait_for(|standing| standing.term(duty).is_some()).await) };
            if shared.shutdown.run_until_cancelled(taken).await.is_none() {
                return;
            }
        }
    });
}
