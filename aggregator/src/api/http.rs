//! The HTTP routes.

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, RawQuery, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, Uri};
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, get};
use futures_util::TryStreamExt;
use sidelight_proto::v1::{DiagnoseRequest, WatchRunsRequest, WatchUsageRequest};
use tonic::Status;

use super::metrics::prometheus;
use super::protocol::{MAX_REQUEST_BYTES, is_grpc};
use super::query::Params;
use super::reply::{self, HttpResult};
use super::services::{App, Services};
use crate::model::{CallError, Caller};
use crate::query::{bottlenecks, cluster, diagnosis, events, history, output, planning, runs, usage};
use crate::store::offload;

/// A route that answers a query string with JSON.
macro_rules! get_json {
    ($answer:path, $service:ident) => {
        get(async |State(services): App, caller: Caller, Params(request)| -> HttpResult {
            reply::json_of_any_size($answer(&services.$service, &caller, request).await?).await
        })
    };
}

fn table() -> Vec<(&'static str, MethodRouter<Arc<Services>>)> {
    vec![
        ("/v1/usage", get_json!(usage::get, queries)),
        ("/v1/usage/events", get(watch_usage)),
        ("/v1/cluster", get_json!(cluster::get, queries)),
        ("/v1/runs", get_json!(runs::list, queries)),
        ("/v1/runs/events", get(watch_runs)),
        ("/v1/result", get_json!(output::result::get, output)),
        ("/v1/bottlenecks", get_json!(bottlenecks::get, queries)),
        ("/v1/costs", get_json!(usage::costs::get, queries)),
        ("/v1/history", get_json!(history::get, queries)),
        ("/v1/diagnosis", get(diagnose)),
        ("/v1/forecast", get_json!(planning::forecast, queries).post(forecast_posted)),
        ("/v1/advice", get_json!(planning::advise, queries)),
        ("/metrics", get(metrics)),
        ("/v1/output", get(super::output::raw)),
        ("/v1/output/read", get(super::output::read)),
        ("/v1/output/events", get(super::output::subscribe)),
        ("/v1/output/search", get_json!(output::search::get, output)),
        ("/v1/files", get_json!(output::list_files, output)),
        ("/", get(super::page::index)),
        ("/ui/{*file}", get(super::page::file)),
        ("/healthz", get("ok\n")),
        ("/readyz", get(super::readiness::readyz)),
    ]
}

pub(super) fn routes(service: &Arc<Services>) -> Router {
    (table().into_iter())
        .fold(Router::new(), |router, (path, handler)| router.route(path, handler))
        .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES))
        .with_state(service.clone())
}

async fn watch_usage(
    State(service): App,
    caller: Caller,
    Params(request): Params<WatchUsageRequest>,
) -> HttpResult {
    Ok(reply::events(
        usage::watch(service.queries.clone(), caller, request).await?.map_ok(|usage| (None, usage)),
    ))
}

async fn watch_runs(
    State(service): App,
    caller: Caller,
    headers: HeaderMap,
    Params(mut request): Params<WatchRunsRequest>,
) -> HttpResult {
    request.cursor = super::output::last_event_id(&headers).unwrap_or(request.cursor);
    let responses = events::watch(service.queries.clone(), caller, request).await?;
    Ok(reply::events(responses.map_ok(|response| (Some(response.cursor.clone()), response))))
}

async fn diagnose(State(service): App, Params(request): Params<DiagnoseRequest>) -> HttpResult {
    reply::json(&diagnosis::diagnose(&service.diagnosis, request).await?)
}

async fn forecast_posted(State(service): App, caller: Caller, uri: Uri, body: Bytes) -> HttpResult {
    let request = match uri.query().filter(|query| !query.is_empty()) {
        query if body.is_empty() => super::query::parse(query.unwrap_or_default(), &[])?,
        Some(_) => {
            Err(Status::invalid_argument("give the request in the body or in the query, not in both"))?
        }
        None => planning::request_from_json(&body)?,
    };
    reply::json(&planning::forecast(&service.queries, &caller, request).await?)
}

pub(crate) fn paths() -> Vec<&'static str> {
    table().into_iter().map(|(path, _)| path).collect()
}

/// `GET /metrics`, with a series for each task on `?tasks=true`.
pub(crate) async fn metrics(State(service): App, RawQuery(query): RawQuery) -> HttpResult {
    let with_tasks = match query.as_deref().unwrap_or("") {
        "" | "tasks=false" => false,
        "tasks" | "tasks=true" => true,
        _ => return Err(Status::invalid_argument("the only parameter is tasks=true").into()),
    };
    let families = service.exporter.gather(with_tasks).await?;
    let text = offload(move || prometheus::render(&families)).await.map_err(CallError::from)?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}

pub(crate) fn no_such_route(request: &Request) -> Status {
    let path = request.uri().path();
    if is_grpc(request) {
        return Status::unimplemented(format!("Sidelight has no call {path}"));
    }
    Status::not_found(format!("Sidelight has no route {path}; the routes are {}", paths().join(", ")))
}
