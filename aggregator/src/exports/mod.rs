//! Usage and health as metrics, for Prometheus to scrape and for pushing to Graphite.

mod capacity;
mod counters;
mod families;
pub(crate) mod graphite;
mod health;
mod prometheus;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use axum::extract::{RawQuery, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use tonic::Status;

pub(crate) use self::counters::{Counters, collect_regularly};
use crate::Shared;
use crate::server::http::App;
use crate::server::reply::HttpResult;

/// Series of one metric. Of more, those that use the most CPU are given, and the rest counted.
const MAX_SERIES: usize = 20_000;
/// Task ids never repeat on most clusters, so their series pile up in the receiver.
const MAX_TASK_SERIES: usize = 2000;

type Labels = Vec<(&'static str, String)>;

/// All series of one metric. An unknown figure has no series.
struct Family {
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

/// `GET /metrics`, with a series for each task on `?tasks=true`.
pub(crate) async fn metrics(State(shared): App, RawQuery(query): RawQuery) -> HttpResult {
    let with_tasks = match query.as_deref().unwrap_or("") {
        "" | "tasks=false" => false,
        "tasks" | "tasks=true" => true,
        _ => return Err(Status::invalid_argument("the only parameter is tasks=true").into()),
    };
    let text = prometheus::render(&gather(&shared, with_tasks).await?);
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}

async fn gather(shared: &Arc<Shared>, with_tasks: bool) -> Result<Vec<Family>, Status> {
    let mut all = families::usage(shared, with_tasks).await?;
    all.extend(capacity::families(shared).await?);
    all.extend(counters::families(shared).await?);
    all.extend(health::families(shared).await?);
    Ok(all)
}
