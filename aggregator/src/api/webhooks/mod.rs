//! Posts events to the operator's webhooks, each at least once.
//!
//! A webhook reads the log of events from a position of its own, which moves only when its receiver has
//! answered. So one that is dead or slow holds up nothing else, and needs no queue.

mod file;
mod payload;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::error::Error as _;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{Finding, RunEvent};
use tokio::time::sleep;

pub(crate) use self::file::{Webhook, load};
use crate::model::{CallError, Caller, EventFilter, Selection, finding};
use crate::query::Queries;

const EVENTS_AT_ONCE: usize = 500;
/// The pause after a failure doubles from the first to the second.
const BACKOFF: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];
/// While no event matches, the position is saved this often.
const SAVE_EVERY: Duration = Duration::from_secs(60);
/// A webhook that has not caught up for this long is reported.
const MAX_LAG: Duration = Duration::from_secs(300);

pub(crate) struct Poster {
    pub(crate) queries: Arc<Queries>,
    pub(crate) troubles: Arc<Troubles>,
    pub(crate) hooks: Vec<Webhook>,
}

/// What is wrong with each webhook, by its name and the finding's code.
#[derive(Default)]
pub(crate) struct Troubles(Mutex<BTreeMap<(String, &'static str), Finding>>);

impl Troubles {
    pub(crate) fn findings(&self) -> Vec<Finding> {
        self.0.lock().values().cloned().collect()
    }

    fn set(&self, hook: &Webhook, code: &'static str, problem: Option<String>, remedy: &str) {
        let key = (hook.name.clone(), code);
        let Some(problem) = problem.map(|problem| format!("The webhook {:?} {problem}.", hook.name)) else {
            return drop(self.0.lock().remove(&key));
        };
        if self.0.lock().insert(key, finding::warning(code, &problem, remedy)).is_none() {
            tracing::warn!("{problem}");
        }
    }
}

pub(crate) async fn post_all(service: Arc<Poster>) {
    let keep_posting = async |hook: &Webhook| {
        // The store's failure shows in Diagnose.
        while let Err(error) = post_events(&service, hook).await {
            tracing::debug!(webhook = hook.name, error = error.message(), "cannot read events");
            sleep(BACKOFF[0]).await;
        }
    };
    service.queries.shutdown.run_until_cancelled(join_all(service.hooks.iter().map(keep_posting))).await;
}

async fn post_events(service: &Poster, hook: &Webhook) -> Result<(), CallError> {
    let (queries, store, caller) = (&service.queries, &service.queries.store, Caller::unlimited());
    let mut position = store.webhook_position(hook.name.clone()).await?;
    let (mut saved_at, mut caught_up_at) = (Instant::now(), Instant::now());
    loop {
        let selection = Selection::new(Some(hook.filter.selection.selector.clone()), &caller, store).await?;
        let page = store
            .read_events(EventFilter { selection, ..hook.filter.clone() }, position, EVENTS_AT_ONCE)
            .await?;
        if page.follows_gap {
            let problem = "was so far behind that events passed retention before they were posted".to_owned();
            let remedy = "List that time's runs with `sidelight runs`. A restart clears this finding.";
            service.troubles.set(hook, "webhook-missed-events", Some(problem), remedy);
        }
        let shown = page.events.iter().map(|event| {
            event.to_api(store.id(), hook.quotes_stderr && queries.may_quote_stderr(&caller, &event.run))
        });
        let shown: Vec<RunEvent> = shown.collect();
        let (body, taken) = payload::body(hook, &shown)?;
        position = if taken < shown.len() { page.events[taken - 1].sequence } else { page.position };
        if taken > 0 {
            deliver(hook, &body, &service.troubles).await;
        }
        if taken > 0 || saved_at.elapsed() > SAVE_EVERY {
            store.save_webhook_position(hook.name.clone(), position).await?;
            saved_at = Instant::now();
        }
        if taken > 0 {
            sleep(hook.pause).await;
        }
        let is_behind = position < page.newest;
        let lag = (is_behind && caught_up_at.elapsed() > MAX_LAG).then(|| {
            format!("has not caught up with the events for {} minutes", caught_up_at.elapsed().as_secs() / 60)
        });
        let remedy = "Make its receiver faster, raise its max_requests_per_minute, or select fewer events.";
        service.troubles.set(hook, "webhook-behind", lag, remedy);
        queries.events.logged(page.newest);
        queries.events.await_after(position).await;
        if !is_behind {
            caught_up_at = Instant::now();
        }
    }
}

/// Returns once the receiver has taken the body.
async fn deliver(hook: &Webhook, body: &str, troubles: &Troubles) {
    let mut backoff = BACKOFF[0];
    loop {
        let failure = post(hook, body).await.err();
        let has_failed = failure.is_some();
        let remedy = "Check its URL and its receiver. Its events are kept, and posted once it answers.";
        troubles.set(hook, "webhook-failing", failure, remedy);
        if !has_failed {
            return;
        }
        sleep(backoff.max(hook.pause)).await;
        backoff = BACKOFF[1].min(2 * backoff);
    }
}

/// A failure is the rest of a sentence about the webhook. It never has the URL, which can be a secret.
async fn post(hook: &Webhook, body: &str) -> Result<(), String> {
    let mut request = hook.client.post(hook.url.clone()).header("content-type", "application/json");
    if let Some(secret) = &hook.secret {
        request = request.header("sidelight-signature", payload::signature(secret, now_ms() / 1000, body));
    }
    match request.body(body.to_owned()).send().await.map_err(reqwest::Error::without_url) {
        Ok(reply) if reply.status().is_success() => Ok(()),
        Ok(reply) if reply.status().is_redirection() => {
            Err(format!("answers {}, and redirects are not followed", reply.status()))
        }
        Ok(reply) => Err(format!("answers {}", reply.status())),
        Err(error) if error.is_timeout() => Err(format!("gives no answer in {} s", file::TIMEOUT.as_secs())),
        Err(error) => {
            let cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
            Err(format!("cannot be reached: {}", cause.unwrap_or(&error)))
        }
    }
}
