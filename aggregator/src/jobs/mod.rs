//! Work in the background: sealing, rollups, expiry, and keeping in touch with other aggregators.

pub(crate) mod compactor;
mod disk;
pub(crate) mod follow;
pub(crate) mod heartbeat;
pub(crate) mod history;
pub(crate) mod output;
