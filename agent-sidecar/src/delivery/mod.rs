//! Gets usage to the aggregator: a bounded spool on disk, and the stream that empties it.

mod push;
#[cfg(test)]
mod push_tests;
mod spool;
#[cfg(test)]
mod tests;
mod thinning;

pub(crate) use push::{AgentSnapshot, MAX_HOLD, Pusher};
pub(crate) use spool::{Losses, Spool};
