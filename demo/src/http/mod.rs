//! The HTTP endpoints of masters and agents.

pub(crate) mod agent;
mod agent_replies;
pub(crate) mod master;
mod master_replies;
mod scheduler;

use std::convert::Infallible;

use axum::Json;
use axum::body::Body;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::model::version;
use crate::state::Context;

/// This many events may wait for one subscriber. One that falls further behind is disconnected.
const MAX_QUEUED_EVENTS: usize = 4096;

/// A status and its plain-text body.
type ApiError = (StatusCode, String);
type Reply = Result<Response, ApiError>;

fn bad_request(text: &str) -> ApiError {
    (StatusCode::BAD_REQUEST, text.to_owned())
}

fn not_found() -> ApiError {
    (StatusCode::NOT_FOUND, "404 Not Found.".to_owned())
}

fn not_implemented(limitation: &str) -> ApiError {
    (StatusCode::NOT_IMPLEMENTED, format!("The stand-in for Mesos {limitation}"))
}

fn unknown_call(call: &Value) -> ApiError {
    not_implemented(&format!("does not implement {}", call["type"]))
}

fn ok(body: Value) -> Reply {
    Ok(Json(body).into_response())
}

/// The endpoint for a path. Routes answer with or without the name of their process, and
/// `/metrics/snapshot` answers for any path below it.
fn endpoint<'a>(path: &'a str, process: &str) -> &'a str {
    if path.starts_with("/metrics/snapshot/") {
        return "/metrics/snapshot";
    }
    path.strip_prefix(process).unwrap_or(path)
}

/// Reads a v1 call. Mesos compares the content type as a string, so a `charset` is refused.
fn read_call(request: &Parts, body: &[u8]) -> Result<Value, ApiError> {
    if request.method != Method::POST {
        let text = format!("Expecting one of {{ 'POST' }}, but received '{}'", request.method);
        return Err((StatusCode::METHOD_NOT_ALLOWED, text));
    }
    match request.headers.get(header::CONTENT_TYPE).map(|value| value.as_bytes()) {
        None => Err(bad_request("Expecting 'Content-Type' to be present")),
        Some(b"application/json") => serde_json::from_slice(body)
            .map_err(|error| bad_request(&format!("Failed to parse body into JSON: {error}"))),
        Some(b"application/x-protobuf") => Err(not_implemented("speaks only application/json")),
        Some(_) => Err((
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "Expecting 'Content-Type' of application/json or application/x-protobuf or application/recordio"
                .to_owned(),
        )),
    }
}

/// An endless RecordIO reply: the first event, a heartbeat, and then both as they come.
fn event_stream(context: &Context, events: mpsc::Receiver<Value>) -> Response {
    let start = (events, tokio::time::interval(context.config.heartbeat), context.stopping.clone());
    let records = futures_util::stream::unfold(start, async |(mut events, mut heartbeats, stopping)| {
        let event = tokio::select! {
            biased;
            () = stopping.cancelled() => return None,
            event = events.recv() => event?,
            _ = heartbeats.tick() => json!({ "type": "HEARTBEAT" }),
        };
        let record = event.to_string();
        Some((Ok::<_, Infallible>(format!("{}\n{record}", record.len())), (events, heartbeats, stopping)))
    });
    ([(header::CONTENT_TYPE, "application/json")], Body::from_stream(records)).into_response()
}

fn build_info(old: bool) -> Value {
    json!({ "version": version(old), "build_date": "1970-01-01 00:00:00", "build_time": 0.0, "build_user": "stand-in" })
}
