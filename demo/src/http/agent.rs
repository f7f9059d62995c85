//! An agent's routes.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::time::{Interval, MissedTickBehavior};

use super::{Reply, agent_replies as replies, endpoint, not_found, ok, read_call, unknown_call};
use crate::config::Clusterd;
use crate::host::processes::ProcessTable;
use crate::messages::v1;
use crate::model::{AgentState, Phase, Stage};
use crate::state::Context;

/// Mesos spaces all clients' requests for `/monitor/statistics` this far apart.
const STATISTICS_SPACING: Duration = Duration::from_millis(500);

struct Server {
    context: Arc<Context>,
    index: usize,
    limiter: tokio::sync::Mutex<Interval>,
}

pub(crate) fn router(context: Arc<Context>, index: usize) -> Router {
    let mut limiter = tokio::time::interval(STATISTICS_SPACING);
    limiter.set_missed_tick_behavior(MissedTickBehavior::Delay);
    Router::new().fallback(handle).with_state(Arc::new(Server { context, index, limiter: limiter.into() }))
}

async fn handle(State(server): State<Arc<Server>>, request: Parts, body: Bytes) -> Reply {
    let (phase, config) = (server.read(|agent| agent.phase), &server.context.config.agents[server.index]);
    let endpoint = endpoint(request.uri.path(), "/slave(1)");
    if phase == Phase::Starting || (config.old && !matches!(endpoint, "/state" | "/monitor/statistics")) {
        return Err(not_found());
    }
    if let Some(challenge) =
        config.credentials.as_ref().and_then(|login| challenge(endpoint, &request.headers, login))
    {
        return Ok(challenge);
    }
    let call = serde_json::from_slice(&body).unwrap_or_default();
    if phase == Phase::Up && server.read(|agent| is_fatal(agent, endpoint, &call)) {
        return Ok(server.abort());
    }
    match endpoint {
        "/state" | "/api/v1" if phase == Phase::Recovering => {
            Err((StatusCode::SERVICE_UNAVAILABLE, "Agent has not finished recovery".to_owned()))
        }
        "/health" => Ok(StatusCode::OK.into_response()),
        "/version" => ok(server.read(replies::version_info)),
        "/flags" => ok(json!({ "flags": server.read(replies::flags) })),
        "/state" => ok(server.read(replies::state)),
        "/metrics/snapshot" => ok(server.read(replies::metrics)),
        "/containers" => ok(server.sample(replies::containers).await),
        "/monitor/statistics" => {
            server.limiter.lock().await.tick().await;
            ok(server.sample(replies::monitor_statistics).await)
        }
        "/api/v1" => server.call(&read_call(&request, &body)?).await,
        _ => Err(not_found()),
    }
}

fn is_fatal(agent: &AgentState, endpoint: &str, call: &Value) -> bool {
    let request = call["type"].as_str().unwrap_or(endpoint);
    let lists_a_container =
        request == "GET_CONTAINERS" && agent.runs.iter().any(|run| run.stage == Stage::Live);
    let is_known_fault = match agent.config.clusterd {
        Some(Clusterd::WithoutTimestamps) => lists_a_container,
        Some(Clusterd::WithExecSession) => lists_a_container && call["get_containers"]["show_nested"] == true,
        None => false,
    };
    is_known_fault || agent.fatal_requests.iter().any(|fatal| fatal == request)
}

/// The 401 for a request that needs the credentials and lacks them.
fn challenge(endpoint: &str, headers: &HeaderMap, credentials: &str) -> Option<Response> {
    let realm = match endpoint {
        "/api/v1" => "readwrite",
        "/flags" | "/state" | "/containers" | "/monitor/statistics" | "/metrics/snapshot" => "readonly",
        _ => return None,
    };
    let expected = format!("Basic {}", BASE64_STANDARD.encode(credentials));
    headers.get(header::AUTHORIZATION).is_none_or(|given| *given != *expected).then(|| {
        let challenge = [(header::WWW_AUTHENTICATE, format!("Basic realm=\"mesos-agent-{realm}\""))];
        (StatusCode::UNAUTHORIZED, challenge, "401 Unauthorized.").into_response()
    })
}

impl Server {
    fn read<T>(&self, view: impl FnOnce(&AgentState) -> T) -> T {
        view(&self.context.state.lock().agents[self.index])
    }

    /// Restarts the agent, and gives a reply that breaks its connection.
    fn abort(&self) -> Response {
        let mut state = self.context.state.lock();
        state.restart_agent(self.index);
        let agent = &mut state.agents[self.index];
        (agent.phase, agent.aborts) = (Phase::Up, agent.aborts + 1);
        let broken = futures_util::stream::iter([Err::<Bytes, _>("the agent has aborted")]);
        Body::from_stream(broken).into_response()
    }

    async fn sample(&self, view: impl FnOnce(&AgentState, &ProcessTable) -> Value) -> Value {
        let table = tokio::task::spawn_blocking(ProcessTable::read).await.unwrap_or_default();
        self.read(|agent| view(agent, &table))
    }

    async fn call(&self, call: &Value) -> Reply {
        match call["type"].as_str() {
            Some(kind @ "GET_STATE") => ok(v1::tagged(kind, self.read(replies::get_state))),
            Some(kind @ "GET_CONTAINERS") => {
                let nested = call["get_containers"]["show_nested"] == true;
                let containers = self.sample(|agent, table| replies::get_containers(agent, table, nested));
                ok(v1::tagged(kind, containers.await))
            }
            _ => Err(unknown_call(call)),
        }
    }
}
