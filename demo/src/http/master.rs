//! A master's routes.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{ConnectInfo, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{
    MAX_QUEUED_EVENTS, Reply, build_info, endpoint, event_stream, master_replies as replies, not_found, ok,
    read_call, scheduler, unknown_call,
};
use crate::messages::v1;
use crate::state::Context;

/// Mesos's default. Beyond it the oldest subscriber is closed.
const MAX_SUBSCRIBERS: usize = 1000;
/// A standby redirects these to the leader.
const LEADER_ROUTES: [&str; 6] =
    ["/state", "/state-summary", "/frameworks", "/slaves", "/api/v1", "/api/v1/scheduler"];

pub(crate) fn router(context: Arc<Context>, index: usize) -> Router {
    Router::new().fallback(handle).with_state((context, index))
}

async fn handle(
    State((context, index)): State<(Arc<Context>, usize)>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Parts,
    body: Bytes,
) -> Reply {
    let (is_leader, leader_port) = {
        let state = context.state.lock();
        (state.leader == index, state.master_ports[state.leader])
    };
    let old = context.config.old_masters;
    match endpoint(request.uri.path(), "/master") {
        "/health" => Ok(StatusCode::OK.into_response()),
        "/version" => ok(build_info(old)),
        "/metrics/snapshot" => ok(json!({ "master/elected": f64::from(is_leader) })),
        "/redirect" => redirect(leader_port, ""),
        "/api/v1" | "/api/v1/scheduler" if old => Err(not_found()),
        path if !is_leader && LEADER_ROUTES.contains(&path) => {
            let query = request.uri.query().map_or_else(String::new, |query| format!("?{query}"));
            redirect(leader_port, &format!("/master{path}{query}"))
        }
        "/state" => ok(replies::state(&context.state.lock(), old)),
        "/state-summary" => ok(replies::state_summary(&context.state.lock())),
        "/frameworks" => ok(replies::frameworks(&context.state.lock(), old)),
        "/slaves" => ok(replies::slaves(&context.state.lock())),
        "/api/v1" => operator_call(&context, &read_call(&request, &body)?),
        "/api/v1/scheduler" => {
            scheduler::check_caller(peer, leader_port, &request.headers).await?;
            scheduler::call(&context, &request.headers, &read_call(&request, &body)?)
        }
        _ => Err(not_found()),
    }
}

/// The location has no scheme.
fn redirect(port: u16, path: &str) -> Reply {
    Ok((StatusCode::TEMPORARY_REDIRECT, [(header::LOCATION, format!("//127.0.0.1:{port}{path}"))])
        .into_response())
}

fn operator_call(context: &Context, call: &Value) -> Reply {
    let mut state = context.state.lock();
    match call["type"].as_str() {
        Some(kind @ "GET_STATE") => ok(v1::tagged(kind, replies::get_state(&state))),
        Some("SUBSCRIBE") => {
            let (subscriber, events) = mpsc::channel(MAX_QUEUED_EVENTS);
            let subscribed = json!({
                "get_state": replies::get_state(&state),
                "heartbeat_interval_seconds": context.config.heartbeat.as_secs_f64(),
            });
            // A new queue has room.
            let _ = subscriber.try_send(v1::tagged("SUBSCRIBED", subscribed));
            if state.subscribers.len() == MAX_SUBSCRIBERS {
                state.subscribers.remove(0);
            }
            state.subscribers.push(subscriber);
            Ok(event_stream(context, events))
        }
        _ => Err(unknown_call(call)),
    }
}
