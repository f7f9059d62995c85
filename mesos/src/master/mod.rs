//! The leading master's view of the cluster: finding the leader, following it, and its replies.

mod follow;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz_checks;
mod locate;
mod recordio;
mod reply;
mod session;
mod task_splitter;
#[cfg(test)]
mod tests;
mod view;
mod zookeeper;

pub use follow::Follower;
pub use locate::{Masters, MastersError};
pub use reply::{Agent, Event, Framework, Snapshot};
pub use session::Pace;
pub use view::{Changes, View};

use crate::address::Address;

/// What a [`Follower`] has learnt.
#[derive(Debug)]
pub enum Update {
    /// The whole cluster, from the leader.
    Snapshot { leader: Address, snapshot: Snapshot },
    /// Agents, frameworks and allocations, without tasks.
    Summary(Snapshot),
    /// A change since the snapshot.
    Event(Event),
    /// The master has an event stream but refuses it, so it is polled.
    StreamRefused(Trouble),
    /// No leader can be followed for now.
    Lost(Trouble),
}

/// A problem and its likely fix, for people.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trouble {
    pub cause: String,
    pub remedy: String,
}

impl From<&crate::http::Error> for Trouble {
    fn from(error: &crate::http::Error) -> Self {
        Self { cause: error.cause(), remedy: error.remedy() }
    }
}
