//! The HTTP routes.

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::Uri;
use axum::routing::{MethodRouter, get};
use futures_util::TryStreamExt;
use sidelight_proto::v1::{
    AdviseRequest, DiagnoseRequest, ForecastRequest, GetClusterRequest, GetHistoryRequest, GetUsageRequest,
    ListRunsRequest, WatchUsageRequest,
};

use tonic::Status;

use super::MAX_REQUEST_BYTES;
use super::query::Params;
use super::reply::{self, HttpResult};
use crate::access::Caller;
use crate::{Shared, cluster, diagnosis, history, planning, run_list, usage};

pub(crate) type App = State<Arc<Shared>>;

fn table() -> Vec<(&'static str, MethodRouter<Arc<Shared>>)> {
    vec![
        ("/v1/usage", get(get_usage)),
        ("/v1/usage/events", get(watch_usage)),
        ("/v1/cluster", get(get_cluster)),
        ("/v1/runs", get(list_runs)),
        ("/v1/history", get(get_history)),
        ("/v1/diagnosis", get(diagnose)),
        ("/v1/forecast", get(forecast).post(forecast_posted)),
        ("/v1/advice", get(advise)),
        ("/metrics", get(crate::exports::metrics)),
        ("/v1/output", get(super::output::raw)),
        ("/v1/output/read", get(super::output::read)),
        ("/v1/output/events", get(super::output::subscribe)),
        ("/v1/files", get(super::output::files)),
        ("/", get(super::page::index)),
        ("/ui/{*file}", get(super::page::file)),
        ("/healthz", get("ok\n")),
        ("/readyz", get(crate::fleet::readiness::readyz)),
    ]
}

pub(super) fn routes(shared: &Arc<Shared>) -> Router {
    (table().into_iter())
        .fold(Router::new(), |router, (path, handler)| router.route(path, handler))
        .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES))
        .with_state(shared.clone())
}

async fn get_usage(
    State(shared): App,
    caller: Caller,
    Params(request): Params<GetUsageRequest>,
) -> HttpResult {
    reply::json(&usage::get(&shared, &caller, request).await?)
}

async fn watch_usage(
    State(shared): App,
    caller: Caller,
    Params(request): Params<WatchUsageRequest>,
) -> HttpResult {
    Ok(reply::events(usage::watch(shared, caller, request).await?.map_ok(|usage| (None, usage))))
}

async fn get_cluster(
    State(shared): App,
    caller: Caller,
    Params(request): Params<GetClusterRequest>,
) -> HttpResult {
    reply::json(&cluster::get(&shared, &caller, request).await?)
}

async fn list_runs(
    State(shared): App,
    caller: Caller,
    Params(request): Params<ListRunsRequest>,
) -> HttpResult {
    reply::json(&run_list::list(&shared, &caller, request).await?)
}

async fn get_history(
    State(shared): App,
    caller: Caller,
    Params(request): Params<GetHistoryRequest>,
) -> HttpResult {
    reply::json(&history::get(&shared, &caller, request).await?)
}

async fn diagnose(State(shared): App, Params(request): Params<DiagnoseRequest>) -> HttpResult {
    reply::json(&diagnosis::diagnose(&shared, request).await?)
}

async fn forecast(
    State(shared): App,
    caller: Caller,
    Params(request): Params<ForecastRequest>,
) -> HttpResult {
    reply::json(&planning::forecast(&shared, &caller, request).await?)
}

async fn forecast_posted(State(shared): App, caller: Caller, uri: Uri, body: Bytes) -> HttpResult {
    let request = match uri.query().filter(|query| !query.is_empty()) {
        query if body.is_empty() => super::query::parse(query.unwrap_or_default(), &[])?,
        Some(_) => {
            Err(Status::invalid_argument("give the request in the body or in the query, not in both"))?
        }
        None => planning::request_from_json(&body)?,
    };
    reply::json(&planning::forecast(&shared, &caller, request).await?)
}

async fn advise(State(shared): App, caller: Caller, Params(request): Params<AdviseRequest>) -> HttpResult {
    reply::json(&planning::advise(&shared, &caller, request).await?)
}

pub(crate) fn paths() -> Vec<&'static str> {
    table().into_iter().map(|(path, _)| path).collect()
}
