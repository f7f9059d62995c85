//! Usage over time.
//!
//! Ingest commits intervals as batches, and `jobs::history` seals them in two forms:
//!
//! - Blocks hold each run's own figures, as samples, then minutes, then hours. They answer any
//!   selection, at a cost that grows with the number of runs.
//! - Series hold the sums for the cluster and for each framework, app and agent. They answer
//!   at a cost that does not, and they have the peaks of the sums.
//!
//! The first two kinds of series do not wait for sealing, as each commit brings its sums by framework.
//!
//! All figures are amounts that add up, so late data is only more of the same. A [`query`]
//! reads one of the two forms, and the batches that are not sealed yet.

pub(crate) mod aggregation;
pub(crate) mod answer;
pub(crate) mod period;
mod planning;
pub(crate) mod point;
#[cfg(test)]
mod tests;

pub(crate) use self::answer::get;
pub(crate) use self::planning::{App, AppUsage, app_traces, apps, apps_summed_until_ms, trace};
