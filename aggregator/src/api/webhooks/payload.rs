//! What a webhook is sent, and its signature.

use std::collections::BTreeMap;

use ring::hmac;
use serde_json::json;
use sidelight_proto::text::shorten;
use sidelight_proto::v1::{EventType, RunEvent};

use super::file::{Format, Webhook};
use crate::model::{CallError, outcome};

/// Many servers refuse a larger body.
const MAX_BODY_BYTES: usize = 1_000_000;
/// A message for Slack spells out this many events, and counts the rest.
const MAX_LINES: usize = 10;
const MAX_NAME_BYTES: usize = 100;

/// The body for the first of the events, and how many it stands for. That is at least one, if there is any.
pub(super) fn body(hook: &Webhook, events: &[RunEvent]) -> Result<(String, usize), CallError> {
    if hook.format == Format::Slack {
        let text = slack_text(events).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        return Ok((json!({"text": text, "mrkdwn": false, "unfurl_links": false}).to_string(), events.len()));
    }
    let (mut taken, mut bytes) = (Vec::new(), 0);
    for event in events {
        let value =
            sidelight_proto::json::to_value(event).map_err(|error| CallError::internal(error.to_string()))?;
        bytes += value.to_string().len() + 1;
        if bytes > MAX_BODY_BYTES && !taken.is_empty() {
            break;
        }
        taken.push(value);
    }
    Ok((json!({"webhook": hook.name, "events": taken}).to_string(), taken.len()))
}

/// The time is signed too, so that a receiver can refuse a request that is replayed later.
pub(super) fn signature(secret: &str, seconds: i64, body: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
    let tag = hmac::sign(&key, format!("{seconds}.{body}").as_bytes());
    format!(
        "t={seconds},sha256={}",
        tag.as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>()
    )
}

fn slack_text(events: &[RunEvent]) -> String {
    let (spelt, counted) = events.split_at(events.len().min(MAX_LINES));
    let mut lines: Vec<_> = spelt.iter().map(line).collect();
    let mut counts = BTreeMap::<String, usize>::new();
    for event in counted {
        let kind = match (&event.outcome, &event.crash_loop) {
            (_, Some(_)) => "crash_loop".to_owned(),
            (Some(outcome), None) => outcome::cause_name(outcome.cause()),
            (None, None) => "started".to_owned(),
        };
        *counts.entry(kind).or_default() += 1;
    }
    if !counts.is_empty() {
        let counts: Vec<_> = counts.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
        lines.push(format!(
            "And {} more: {}. `sidelight runs` lists them.",
            counted.len(),
            counts.join(", ")
        ));
    }
    lines.join("\n")
}

fn line(event: &RunEvent) -> String {
    let run = event.run.clone().unwrap_or_default();
    let name = |name: &str, id: &str| {
        shorten(if name.is_empty() { id } else { name }, MAX_NAME_BYTES).replace(char::is_control, " ")
    };
    let who = match (&event.crash_loop, &event.task) {
        (Some(found), _) => name(&found.app, &found.executor_id),
        (None, Some(task)) => format!("Task {}", name(&task.task_id, "")),
        (None, None) => format!("Executor {}", name(&run.executor_id, "")),
    };
    let outcome = event.outcome.clone().unwrap_or_default();
    let what = match (event.r#type(), &event.crash_loop) {
        (_, Some(found)) => format!("is in a crash loop, with {} failures in ten minutes", found.failures),
        (EventType::RunStarted, _) => "started".to_owned(),
        (EventType::TaskUnreachable, _) => "is unreachable".to_owned(),
        _ => if outcome.failed { "failed" } else { "ended" }.to_owned(),
    };
    let (framework, host) =
        (name(&run.framework_name, &run.framework_id), name(&run.hostname, &run.agent_id));
    format!("{who} ({framework}, on {host}) {what}. {}", outcome.summary).trim_end().to_owned()
}
