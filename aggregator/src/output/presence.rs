//! Waits for agents, and gives up on those that have fallen silent.

use std::sync::Arc;
use std::time::Duration;

use sidelight_proto::ingest::v1::RunRecord;
use sidelight_proto::ingest::v1::sandbox_reply::Result as Answer;
use sidelight_proto::ingest::v1::sandbox_request::Action;
use sidelight_proto::time::{from_ms, now_ms};
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

use super::attempt::Attempt;
use crate::Shared;
use crate::selection::Selection;
use crate::store::output_read::Reporter;

/// How often memory is looked at while a sidecar's next report or connection is awaited.
const POLL: Duration = Duration::from_millis(25);
/// When no agent is named, the task may have been tried again on any. All get this long to report.
const OTHERS_WAIT: Duration = Duration::from_secs(3);

/// Waits until the agents that can have run the task have reported past `at_ms`. It says whether the
/// selector named them all, so that no other run can turn up.
pub(super) async fn await_reports(
    shared: &Shared,
    selection: &Selection,
    newest: Option<&Attempt>,
    at_ms: i64,
    deadline: Instant,
) -> Result<bool, Status> {
    let names = &selection.selector.agent;
    let mut needed = Vec::new();
    for name in names {
        needed.extend(shared.store.reporter_named(name.clone()).await?);
    }
    let all_known = !names.is_empty() && needed.len() == names.len();
    if let Some(attempt) = newest.filter(|attempt| !names.is_empty() || attempt.ended_ms().is_none()) {
        needed.extend(shared.store.reporter_of(attempt.run.key()).await?);
    }
    for reporter in needed.iter().filter(|reporter| reporter.described_until_ms <= at_ms) {
        if !await_report(shared, reporter, at_ms, deadline).await {
            let known =
                newest.map(|attempt| format!(", or select the newest that is known: {}", attempt.describe()));
            return Err(Status::unavailable(format!(
                "the sidecar on {:?} has not reported up to {}, so the right run cannot be told; try again{}",
                reporter.hostname,
                from_ms(at_ms),
                known.unwrap_or_default()
            )));
        }
    }
    if names.is_empty() {
        let (mut behind, until) = (shared.live.agents(), Instant::now() + OTHERS_WAIT);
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

async fn await_report(shared: &Shared, reporter: &Reporter, at_ms: i64, deadline: Instant) -> bool {
    let patience = shared.config.output.agent_patience;
    let (began, mut heard) = (Instant::now(), Instant::now());
    loop {
        if let Some(agent) = shared.live.by_row(reporter.row) {
            let agent = agent.lock();
            if agent.described_until_ms > at_ms {
                return true;
            }
            if agent.is_reporting(now_ms()) {
                heard = Instant::now();
            }
        }
        if heard.elapsed() > patience || (began.elapsed() > patience && Instant::now() > deadline) {
            return false;
        }
        sleep(POLL).await;
    }
}

/// The agent of a run that is being read.
pub(super) struct Presence {
    shared: Arc<Shared>,
    run_key: u64,
    reporter: Reporter,
    heard: Instant,
}

impl Presence {
    pub(super) async fn new(shared: &Arc<Shared>, run_key: u64) -> Result<Self, Status> {
        let reporter = shared.store.reporter_of(run_key).await?.ok_or_else(super::run_deleted)?;
        Ok(Self { shared: shared.clone(), run_key, reporter, heard: Instant::now() })
    }

    pub(super) fn is_connected(&self) -> bool {
        self.shared.output.links.is_connected(self.reporter.row)
    }

    /// How long ago a time on the agent's clock was.
    pub(super) fn age(&self, time_ms: i64) -> Duration {
        let skew_ms = self.shared.live.by_row(self.reporter.row).map_or(0, |agent| agent.lock().skew_ms);
        Duration::from_millis((now_ms() - skew_ms - time_ms).max(0) as u64)
    }

    /// Output has come, so the agent is there.
    pub(super) fn heard(&mut self) {
        self.heard = Instant::now();
    }

    /// Fails once the sidecar has been away, or blind to its agent, for too long.
    pub(super) async fn check(&mut self) -> Result<(), Status> {
        let agent = self.shared.live.by_row(self.reporter.row);
        if self.is_connected() && agent.is_some_and(|agent| agent.lock().is_reporting(now_ms())) {
            self.heard();
            return Ok(());
        }
        self.check_patience().await
    }

    async fn check_patience(&mut self) -> Result<(), Status> {
        // The agent may have come back under a new id.
        self.reporter = self.shared.store.reporter_of(self.run_key).await?.ok_or_else(super::run_deleted)?;
        if self.heard.elapsed() <= self.shared.config.output.agent_patience {
            return Ok(());
        }
        Err(Status::unavailable(format!(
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
    ) -> Result<Option<Answer>, Status> {
        super::links::ask(&self.shared, self.reporter.row, run, path, action).await
    }

    /// Asks the sidecar, and bears with it while it reconnects or is busy.
    pub(super) async fn ask(
        &mut self,
        run: &RunRecord,
        path: &str,
        action: Action,
    ) -> Result<Answer, Status> {
        self.heard();
        loop {
            match self.try_ask(run, path, action.clone()).await {
                Ok(Some(answer)) => return Ok(answer),
                Ok(None) => self.check_patience().await?,
                Err(busy) if busy.code() == Code::ResourceExhausted => {
                    self.check_patience().await.or(Err(busy))?
                }
                Err(refusal) => return Err(refusal),
            }
            sleep(POLL * 8).await;
        }
    }
}
