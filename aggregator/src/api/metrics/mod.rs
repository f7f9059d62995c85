//! Usage and health as metrics, for Prometheus to scrape and for pushing to Graphite.

mod capacity;
mod counters;
mod families;
pub(crate) mod graphite;
mod health;
pub(super) mod prometheus;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub(crate) use self::counters::{Counters, collect_regularly};
use self::graphite::PushFailure;
use crate::model::error::CallError;
use crate::query::queries::Queries;
use crate::state::output::Output;

/// Series of one metric. Of more, those that use the most CPU are given, and the rest counted.
const MAX_SERIES: usize = 20_000;
/// Task ids never repeat on most clusters, so their series pile up in the receiver.
const MAX_TASK_SERIES: usize = 2000;

type Labels = Vec<(&'static str, String)>;

/// All series of one metric. An unknown figure has no series.
pub(super) struct Family {
    /// What the series are of, such as `framework`. Empty for the cluster or the aggregator.
    scope: &'static str,
    /// A name that ends in `_total` is a counter's.
    name: &'static str,
    help: &'static str,
    series: Vec<(Arc<Labels>, f64)>,
}

impl Family {
    fn single(name: &'static str, help: &'static str, value: Option<f64>) -> Self {
        Self {
            scope: "",
            name,
            help,
            series: value.map(|value| (Arc::default(), value)).into_iter().collect(),
        }
    }
}

/// What metrics are gathered from.
pub(crate) struct Exporter {
    pub(crate) queries: Arc<Queries>,
    pub(crate) output: Arc<Output>,
    pub(crate) counters: Arc<Counters>,
    pub(crate) graphite_failure: Arc<PushFailure>,
}

pub(super) async fn gather(service: &Arc<Exporter>, with_tasks: bool) -> Result<Vec<Family>, CallError> {
    let mut all = families::usage(service, with_tasks).await?;
    all.extend(capacity::families(service).await?);
    all.extend(counters::families(service).await?);
    all.extend(health::families(service).await?);
    Ok(all)
}
