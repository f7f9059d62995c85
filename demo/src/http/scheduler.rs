//! The part of Mesos's v1 scheduler API that launches shell commands.
//!
//! A framework ends with its subscription, as with Mesos's default failover timeout. Updates are not resent.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use uuid::Uuid;

use super::{ApiError, MAX_QUEUED_EVENTS, Reply, bad_request, event_stream, not_implemented, unknown_call};
use crate::host::executor;
use crate::messages::v1;
use crate::model::{ExecutorInfo, FrameworkState, Identity, Offer, Subscription};
use crate::state::{Context, State};
use crate::task::{FrameworkInfo, Status, Task};

const STREAM_ID: &str = "mesos-stream-id";
/// How long unused resources are withheld unless the call says otherwise, and the most that it may say.
const DEFAULT_REFUSE_SECONDS: f64 = 5.0;
const MAX_REFUSE_SECONDS: f64 = 365.0 * 86_400.0;

/// This API runs commands as our user, so it is closed to other users of the machine and to web pages.
pub(super) async fn check_caller(peer: SocketAddr, port: u16, headers: &HeaderMap) -> Result<(), ApiError> {
    let owner = tokio::task::spawn_blocking(move || socket_owner(peer.port(), port)).await.ok().flatten();
    let allowed = owner.is_some_and(|owner| owner == 0 || owner == rustix::process::geteuid().as_raw());
    if allowed && !headers.contains_key(header::ORIGIN) {
        return Ok(());
    }
    let text = "The stand-in for Mesos runs tasks only for programs of the user who started it";
    Err((StatusCode::FORBIDDEN, text.to_owned()))
}

/// The user who holds the open connection between two ports of this machine.
fn socket_owner(from: u16, to: u16) -> Option<u32> {
    const ESTABLISHED: &str = "01";
    let (from, to) = (format!(":{from:04X}"), format!(":{to:04X}"));
    let tables =
        ["/proc/net/tcp", "/proc/net/tcp6"].map(|table| std::fs::read_to_string(table).unwrap_or_default());
    tables.iter().flat_map(|table| table.lines()).find_map(|line| {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, local, remote, ESTABLISHED, _, _, _, owner, ..]
                if local.ends_with(&from) && remote.ends_with(&to) =>
            {
                owner.parse().ok()
            }
            _ => None,
        }
    })
}

pub(super) fn call(context: &Arc<Context>, headers: &HeaderMap, call: &Value) -> Reply {
    if call["type"] == "SUBSCRIBE" {
        return subscribe(context, headers, &call["subscribe"]["framework_info"]);
    }
    let mut state = context.state.lock();
    let framework = subscribed(&mut state, headers, call)?;
    let identity = framework.identity.clone();
    match call["type"].as_str().unwrap_or_default() {
        "ACCEPT" => {
            drop(state);
            accept(context, &identity, &call["accept"])?;
        }
        "DECLINE" => drop(take_offers(&mut state, &identity.id, &call["decline"])),
        "ACKNOWLEDGE" => {
            let bytes =
                BASE64_STANDARD.decode(required_text(&call["acknowledge"], "/uuid")?).unwrap_or_default();
            framework.acknowledge(Uuid::from_slice(&bytes).map_err(|_| invalid("Not a valid UUID"))?);
        }
        kind @ ("SUPPRESS" | "REVIVE") => {
            if let Some(subscription) = &mut framework.subscription {
                subscription.suppressed = kind == "SUPPRESS";
                subscription.declined_until.clear();
            }
        }
        "KILL" => state.kill(&identity.id, required_text(&call["kill"], "/task_id/value")?),
        "TEARDOWN" => state.remove_framework(&identity.id),
        _ => return Err(unknown_call(call)),
    }
    Ok(StatusCode::ACCEPTED.into_response())
}

fn subscribe(context: &Context, headers: &HeaderMap, info: &Value) -> Reply {
    if headers.contains_key(STREAM_ID) {
        return Err(bad_request("Subscribe calls should not include the 'Mesos-Stream-Id' header"));
    }
    if !info["id"].is_null() {
        return Err(not_implemented("does not implement failover"));
    }
    required_text(info, "/user")?;
    let role = info["roles"][0].as_str().or(info["role"].as_str()).unwrap_or("*");
    let info = FrameworkInfo {
        checkpoint: info["checkpoint"] == true,
        ..FrameworkInfo::new(required_text(info, "/name")?).role(role)
    };
    let (sender, events) = mpsc::channel(MAX_QUEUED_EVENTS);
    let stream_id = Uuid::new_v4().to_string();
    let subscription = Subscription {
        stream_id: stream_id.clone(),
        events: sender,
        suppressed: false,
        declined_until: Default::default(),
        last_offered: Instant::now(),
    };
    let mut state = context.state.lock();
    let id = &state.add_framework(info).id;
    subscription.send(
        "SUBSCRIBED",
        json!({ "framework_id": v1::id(id), "heartbeat_interval_seconds": context.config.heartbeat.as_secs_f64() }),
    );
    if let Some(framework) = state.framework_mut(id) {
        framework.subscription = Some(subscription);
    }
    Ok(([(STREAM_ID, stream_id)], event_stream(context, events)).into_response())
}

/// The caller's framework, if the call came with the id of its stream.
fn subscribed<'a>(
    state: &'a mut State,
    headers: &HeaderMap,
    call: &Value,
) -> Result<&'a mut FrameworkState, ApiError> {
    let id = required_text(call, "/framework_id/value")?;
    let framework = state.framework_mut(id).filter(|framework| framework.removed_at.is_none());
    let framework = framework.ok_or_else(|| bad_request("Framework cannot be found"))?;
    match (&framework.subscription, headers.get(STREAM_ID)) {
        (None, _) => Err((StatusCode::FORBIDDEN, "Framework is not connected via HTTP".to_owned())),
        (_, None) => Err(bad_request("All non-subscribe calls should include the 'Mesos-Stream-Id' header")),
        (Some(subscription), Some(given)) if *given == *subscription.stream_id => Ok(framework),
        _ => {
            Err(bad_request(&format!("The stream ID didn't match the one associated with framework ID {id}")))
        }
    }
}

/// Takes back the offers that a call names, and withholds their agents for as long as it asks.
fn take_offers(state: &mut State, framework_id: &str, call: &Value) -> Vec<Offer> {
    let named = |offer: &mut Offer| {
        offer.framework_id == framework_id && items(&call["offer_ids"]).any(|id| id["value"] == offer.id)
    };
    let offers: Vec<_> = state.offers.extract_if(.., named).collect();
    let seconds = call["filters"]["refuse_seconds"].as_f64().filter(|seconds| *seconds >= 0.0);
    let until = Instant::now()
        + Duration::from_secs_f64(seconds.unwrap_or(DEFAULT_REFUSE_SECONDS).min(MAX_REFUSE_SECONDS));
    if let Some(subscription) =
        state.framework_mut(framework_id).and_then(|framework| framework.subscription.as_mut())
    {
        subscription.declined_until.extend(offers.iter().map(|offer| (offer.agent, until)));
    }
    offers
}

fn accept(context: &Arc<Context>, framework: &Arc<Identity>, accept: &Value) -> Result<(), ApiError> {
    let mut tasks = Vec::new();
    for operation in items(&accept["operations"]) {
        if operation["type"] != "LAUNCH" {
            return Err(unknown_call(operation));
        }
        for info in items(&operation["launch"]["task_infos"]) {
            tasks.push((required_text(info, "/agent_id/value")?, task(info)?));
        }
    }
    let offers = take_offers(&mut context.state.lock(), &framework.id, accept);
    for (agent_id, task) in tasks {
        let mut state = context.state.lock();
        let error = match offers.first() {
            None => {
                Status::from_master("TASK_LOST", "REASON_INVALID_OFFERS", "Task launched with invalid offers")
            }
            Some(offer) if state.agents[offer.agent].id != agent_id => Status::from_master(
                "TASK_ERROR",
                "REASON_TASK_INVALID",
                &format!("Task uses invalid agent {agent_id}"),
            ),
            Some(offer) => {
                drop(state);
                executor::launch(context, framework, offer.agent, ExecutorInfo::command(&task), vec![task]);
                continue;
            }
        };
        state.deliver(&framework.id, Status { task_id: task.id, agent_id: agent_id.to_owned(), ..error });
    }
    Ok(())
}

fn task(info: &Value) -> Result<Task, ApiError> {
    if !info["executor"].is_null() || !info["container"].is_null() || info["command"]["shell"] == false {
        return Err(not_implemented("launches only shell commands"));
    }
    let mut command = String::new();
    for variable in items(&info["command"]["environment"]["variables"]) {
        let assignment =
            format!("{}={}", required_text(variable, "/name")?, required_text(variable, "/value")?);
        command += &format!("export '{}'; ", assignment.replace('\'', r"'\''"));
    }
    command += required_text(info, "/command/value")?;
    let amount = |name: &str| {
        let named = items(&info["resources"]).filter(|resource| resource["name"] == name);
        named.filter_map(|resource| resource["scalar"]["value"].as_f64()).sum::<f64>().max(0.0)
    };
    let task =
        Task::new(required_text(info, "/task_id/value")?, &command).name(required_text(info, "/name")?);
    items(&info["labels"]["labels"]).try_fold(task.resources(amount("cpus"), amount("mem")), |task, label| {
        Ok(task.label(required_text(label, "/key")?, label["value"].as_str().unwrap_or_default()))
    })
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn required_text<'a>(object: &'a Value, pointer: &str) -> Result<&'a str, ApiError> {
    let missing = || invalid(&format!("Missing required field {}", pointer[1..].replace('/', ".")));
    object.pointer(pointer).and_then(Value::as_str).ok_or_else(missing)
}

fn invalid(problem: &str) -> ApiError {
    bad_request(&format!("Failed to validate scheduler::Call: {problem}"))
}
