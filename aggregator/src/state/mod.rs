//! What memory holds: live runs, the feed of output, the other aggregators and the master's view.

pub(crate) mod cluster;
pub(crate) mod disk;
pub(crate) mod families;
pub(crate) mod findings;
pub(crate) mod fleet;
pub(crate) mod foreign_runs;
pub(crate) mod history;
pub(crate) mod live;
pub(crate) mod output;
pub(crate) mod overview;
pub(crate) mod pace;
pub(crate) mod permits;
pub(crate) mod troubles;
pub(crate) mod usage_sums;
