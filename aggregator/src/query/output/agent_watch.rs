//! Waits for agents, and gives up on those that have fallen silent.

use std::sync::Arc;
use std::time::Duration;

use sidelight_proto::ingest::v1::RunRecord;
use sidelight_proto::ingest::v1::sandbox_reply::Result as Answer;
use sidelight_proto::ingest::v1::sandbox_request::Action;
use sidelight_proto::time::{from_ms, now_ms};
use tokio::time::{Instant, sleep};

use super::OutputQueries;
use super::attempt::Attempt;
use crate::model::{CallError, ErrorKind, Selection};
use crate::store::output_read::ReportingAgent;

/// How often memory is looked at while a sidecar's next report or connection is awaited.
const POLL: Duration = Duration::from_millis(25);
/// When no agent is named, the task may have been tried again on any. All get this long to report.
const OTHERS_WAIT: Duration = Duration::from_secs(3);

/// Waits until the agents that can have run the task have reported past `at_ms`. It says whether the
/// selector named them all, so that no other run can turn up.
pub(super) async fn await_reports(
    service: &OutputQueries,
    selection: &Selection,
    newest: Option<&Attempt>,
    at_ms: i64,
    deadline: Instant,
) -> Result<bool, CallError> {
    let names = &selection.selector.agent;
    let mut needed = Vec::new();
    for name in names {
        needed.extend(service.store.reporter_named(name.clone()).await?);
    }
    let all_known = !names.is_empty() && needed.len() == names.len();
    if let Some(attempt) = newest.filter(|attempt| !names.is_empty() || attempt.ended_ms().is_none()) {
        needed.extend(service.store.reporter_of(attempt.run.key()).await?);
    }
    for reporter in needed.iter().filter(|reporter| reporter.described_until_ms <= at_ms) {
        if !await_report(service, reporter, at_ms, deadline).await {
            let known =
                newest.map(|attempt| format!(", or select the newest that is known: {}", attempt.describe()));
            return Err(CallError::unavailable(format!(
                "the sidecar on {:?} has not reported up to {}, so the right run cannot be told; try again{}",
                reporter.hostname,
                from_ms(at_ms),
                known.unwrap_or_default()
            )));
        }
    }
    if names.is_empty() {
        let (mut behind, until) = (service.live.agents(), Instant::now() + OTHERS_WAIT);
        loop {
            let now = now_ms();
            behind.retain(|agent| {
                Some(agent.lock()).is_some_and(|a| a.is_reporting(now) && a.described_until_ms <= at_ms)
            });
            if behind.is_empty() || Instant::now() >= until {
                break;
            }
            sleep(POLL).await;
        }
    }
    Ok(all_known)
}

async fn await_report(
    service: &OutputQueries,
    reporter: &ReportingAgent,
    at_ms: i64,
    deadline: Instant,
) -> bool {
    let max_wait = service.config.output.agent_patience;
    let (began, mut heard) = (Instant::now(), Instant::now());
    loop {
        if let Some(agent) = service.live.by_row(reporter.row) {
            let agent = agent.lock();
            if agent.described_until_ms > at_ms {
                return true;
            }
            if agent.is_reporting(now_ms()) {
                heard = Instant::now();
            }
        }
        if heard.elapsed() > max_wait || (began.elapsed() > max_wait && Instant::now() > deadline) {
            return false;
        }
        sleep(POLL).await;
    }
}

/// The agent of a run that is being read.
pub(super) struct AgentWatch {
    service: Arc<OutputQueries>,
    run_key: u64,
    reporter: ReportingAgent,
    heard: Instant,
}

impl AgentWatch {
    pub(crate) async fn new(service: &Arc<OutputQueries>, run_key: u64) -> Result<Self, CallError> {
        let reporter = service.store.reporter_of(run_key).await?.ok_or_else(super::run_deleted)?;
        Ok(Self { service: service.clone(), run_key, reporter, heard: Instant::now() })
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.service.output.links.is_connected(self.reporter.row)
    }

    /// How long ago a time on the agent's clock was.
    pub(crate) fn age(&self, time_ms: i64) -> Duration {
        let skew_ms = self.service.live.by_row(self.reporter.row).map_or(0, |agent| agent.lock().skew_ms);
        Duration::from_millis((now_ms() - skew_ms - time_ms).max(0) as u64)
    }

    /// Output has come, so the agent is there.
    pub(super) fn heard(&mut self) {
        self.heard = Instant::now();
    }

    /// Fails once the sidecar has been away, or blind to its agent, for too long.
    pub(super) async fn check(&mut self) -> Result<(), CallError> {
        let agent = self.service.live.by_row(self.reporter.row);
        if self.is_connected() && agent.is_some_and(|agent| agent.lock().is_reporting(now_ms())) {
            self.heard();
            return Ok(());
        }
        self.check_timeout().await
    }

    async fn check_timeout(&mut self) -> Result<(), CallError> {
        // The agent may have come back under a new id.
        self.reporter = self.service.store.reporter_of(self.run_key).await?.ok_or_else(super::run_deleted)?;
        if self.heard.elapsed() <= self.service.config.output.agent_patience {
            return Ok(());
        }
        Err(CallError::unavailable(format!(
            "the agent {:?} has fallen silent, so the rest cannot be read now; try again from the same offset, \
             or see `sidelight doctor`",
            self.reporter.hostname
        )))
    }

    /// Asks the sidecar once, if it is connected.
    pub(super) async fn try_ask(
        &self,
        run: &RunRecord,
        path: &str,
        action: Action,
    ) -> Result<Option<Answer>, CallError> {
        self.service.output.ask(&self.service.store, self.reporter.row, run, path, action).await
    }

    /// Asks the sidecar, and bears with it while it reconnects or is busy.
    pub(crate) async fn ask(
        &mut self,
        run: &RunRecord,
        path: &str,
        action: Action,
    ) -> Result<Answer, CallError> {
        self.heard();
        loop {
            match self.try_ask(run, path, action.clone()).await {
                Ok(Some(answer)) => return Ok(answer),
                Ok(None) => self.check_timeout().await?,
                Err(busy) if busy.kind() == ErrorKind::ResourceExhausted => {
                    self.check_timeout().await.or(Err(busy))?
                }
                Err(refusal) => return Err(refusal),
            }
            sleep(POLL * 8).await;
        }
    }
}
