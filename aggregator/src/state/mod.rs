//! What memory holds: live runs, the feed of output, the other aggregators and the master's view.

pub(crate) mod block_costs;
pub(crate) mod cluster;
pub(crate) mod disk;
pub(crate) mod events;
pub(crate) mod families;
pub(crate) mod findings;
pub(crate) mod flush;
pub(crate) mod foreign_runs;
pub(crate) mod history;
pub(crate) mod live;
pub(crate) mod output;
pub(crate) mod peers;
pub(crate) mod permits;
pub(crate) mod trouble_reports;
pub(crate) mod usage_cache;
pub(crate) mod usage_sums;

pub(crate) use self::cluster::Cluster;
pub(crate) use self::disk::Disk;
pub(crate) use self::events::EventFeed;
pub(crate) use self::findings::Findings;
pub(crate) use self::foreign_runs::ForeignRuns;
pub(crate) use self::history::History;
pub(crate) use self::live::{Agent, Live, LiveRun, SharedAgent};
pub(crate) use self::output::Output;
pub(crate) use self::output::feed::Watcher;
pub(crate) use self::output::notification::Origin;
pub(crate) use self::peers::Peers;
pub(crate) use self::trouble_reports::TroubleReports;
pub(crate) use self::usage_cache::UsageCache;
pub(crate) use self::usage_sums::Sums;
