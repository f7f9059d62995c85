//! When to reopen a stream that broke, and when to give up.

use std::time::Duration;

use tokio::time::Instant;
use tonic::{Code, Status};

use super::{Client, transport_failure};
use crate::error::Result;
use crate::terminal::{self, text, units};

const INITIAL_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(3);

pub(crate) struct Retry {
    client: Client,
    timeout: Duration,
    /// Until the aggregator has answered once, a failure is more likely a wrong address.
    answered: bool,
    /// When the stream was last opened.
    opened_at: Instant,
    outage: Option<Outage>,
}

struct Outage {
    since: Instant,
    backoff: Duration,
    /// It was the connection that last failed, not the task's agent.
    is_transport: bool,
}

impl Retry {
    pub(crate) fn new(client: &Client, timeout: Duration) -> Self {
        Self { client: client.clone(), timeout, answered: false, opened_at: Instant::now(), outage: None }
    }

    /// Records a message. One without `progress` proves the connection but not the agent.
    pub(crate) fn on_message(&mut self, progress: bool) {
        self.answered = true;
        if self.outage.take_if(|outage| progress || outage.is_transport).is_some() {
            terminal::note("resumed with nothing lost or repeated");
        }
    }

    /// Passes a success on. After a failure it backs off and gives `None`, unless a retry would be of no use.
    pub(crate) async fn check<T>(&mut self, result: tonic::Result<T>) -> Result<Option<T>> {
        let status = &match result {
            Ok(value) => return Ok(Some(value)),
            Err(status) => status,
        };
        let mut error = self.client.error_for(status);
        let is_transport = transport_failure(status).is_some();
        let is_retryable = if is_transport { self.answered } else { status.code() == Code::Unavailable };
        if !is_retryable || self.timeout.is_zero() {
            return Err(error);
        }
        // A quiet stream that held this long had recovered, so this is another outage.
        if self.opened_at.elapsed() > self.timeout.max(Duration::from_secs(60)) {
            self.outage = None;
        }
        let timeout = units::duration(self.timeout.as_secs_f64());
        let outage = self.outage.get_or_insert_with(|| {
            let cause = if is_transport { "lost the aggregator" } else { text::first_line(&error.message) };
            terminal::warn(format!("{cause}; trying again for {timeout}"));
            Outage { since: Instant::now(), backoff: INITIAL_BACKOFF, is_transport }
        });
        if outage.since.elapsed() >= self.timeout {
            error.message = format!("gave up after {timeout}: {}", text::first_line(&error.message));
            return Err(error);
        }
        tokio::time::sleep(outage.backoff.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        outage.backoff = MAX_BACKOFF.min(outage.backoff * 2);
        outage.is_transport = is_transport;
        self.opened_at = Instant::now();
        Ok(None)
    }
}

/// The next message of a stream that must not just stop.
pub(crate) async fn next<T>(stream: &mut tonic::Streaming<T>) -> tonic::Result<T> {
    stream.message().await?.ok_or_else(|| Status::unavailable("the aggregator closed the stream early"))
}
