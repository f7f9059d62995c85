//! Usage and health as metrics, for Prometheus to scrape and for pushing to Graphite.

mod capacity;
mod counters;
mod failures;
mod families;
mod family;
pub(crate) mod graphite;
mod health;
pub(super) mod prometheus;
mod routing;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub(crate) use self::counters::Counters;
pub(crate) use self::failures::FailureCounts;
use self::family::MetricFamily;
pub(crate) use self::routing::RoutingLabels;
use crate::model::CallError;
use crate::query::Queries;
use crate::state::Output;

/// What metrics are gathered from.
pub(crate) struct Exporter {
    pub(crate) queries: Arc<Queries>,
    pub(crate) output: Arc<Output>,
    pub(crate) counters: Arc<Counters>,
    pub(crate) failures: FailureCounts,
    pub(crate) routing: RoutingLabels,
}

impl Exporter {
    pub(super) async fn gather(&self, with_tasks: bool) -> Result<Vec<MetricFamily>, CallError> {
        let mut all = families::usage(&self.queries, with_tasks).await?;
        all.extend(capacity::families(&self.queries).await?);
        all.extend(self.counters.families(&self.queries.live).await?);
        all.extend(self.failures.families(&self.queries.store, &self.routing).await?);
        all.extend(health::families(&self.queries, &self.output).await?);
        Ok(all)
    }
}
