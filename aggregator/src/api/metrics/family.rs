//! A metric with its series, before it is written in any format.

use std::sync::Arc;

/// Series of one metric. Of more, those that use the most CPU are given, and the rest counted.
pub(crate) const MAX_SERIES: usize = 20_000;

/// Task ids never repeat on most clusters, so their series pile up in the receiver.
pub(crate) const MAX_TASK_SERIES: usize = 2000;

pub(crate) type Labels = Vec<(&'static str, String)>;

/// All series of one metric. An unknown figure has no series.
pub(crate) struct MetricFamily {
    /// What the series are of, such as `framework`. Empty for the cluster or the aggregator.
    pub(crate) scope: &'static str,
    /// A name that ends in `_total` is a counter's.
    pub(crate) name: &'static str,
    pub(crate) help: &'static str,
    pub(crate) series: Vec<(Arc<Labels>, f64)>,
}

impl MetricFamily {
    pub(crate) fn single(
        scope: &'static str,
        name: &'static str,
        help: &'static str,
        value: Option<f64>,
    ) -> Self {
        Self { scope, name, help, series: Vec::from_iter(value.map(|value| (Arc::default(), value))) }
    }
}
