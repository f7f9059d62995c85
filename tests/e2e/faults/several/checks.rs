//! What must hold during a fault, and soon after it.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use sidelight_proto::v1::output_service_client::OutputServiceClient;
use sidelight_proto::v1::read_output_response::Event;
use sidelight_proto::v1::{GetUsageRequest, ListRunsRequest, Outage, ReadOutputRequest};
use sidelight_tests::{http_get, select, until};
use tokio::time::sleep;
use tonic::Status;

use super::rig::{AGENTS, Rig};
use crate::faults::client::{Client, channel};
use crate::faults::witness::Witness;

/// Between costly questions, so that asking does not slow what it waits for.
const POLL: Duration = Duration::from_millis(250);

/// Launches a task on each agent, and gives the time from `since` until every running aggregator has
/// them in all its answers, and every subscriber has their output. Nothing cached can pass for that.
pub(super) async fn time_until_whole(rig: &mut Rig, witnesses: &[Witness], since: Instant) -> Duration {
    let probes: Vec<_> = (0..AGENTS).map(|agent| rig.workload.probe(agent)).collect();
    let all_on = async |client| {
        let mut container_ids = Vec::new();
        for probe in &probes {
            let ask = async || {
                let shown = shows(client, probe).await;
                if shown.is_err() {
                    sleep(POLL).await;
                }
                shown
            };
            container_ids.extend(until(ask, Result::is_ok).await);
        }
        container_ids
    };
    for container_id in join_all(rig.survivors().map(all_on)).await.concat() {
        for witness in witnesses {
            let has_heard = async || {
                let heard = witness.heard.lock().unwrap();
                (heard.outputs.contains_key(&container_id), heard.source, heard.refusal.clone())
            };
            until(has_heard, |(has_heard, ..)| *has_heard).await;
        }
    }
    let time = since.elapsed();
    probes.iter().for_each(|probe| rig.workload.end_probe(probe));
    time
}

/// Gives the container's id if a task is in the runs, usage, history and output, or else what is lacking.
async fn shows(client: &Client, task_id: &str) -> Result<String, Status> {
    let (selector, lacking) = (select(&[("task", task_id)]), |what: String| Status::not_found(what));
    let request = ListRunsRequest { selector: selector.clone(), ..Default::default() };
    let run = client.usage().list_runs(request).await?.into_inner().runs.pop();
    let run =
        run.filter(|run| !run.agent_silent && run.cpu_seconds.is_some()).ok_or(lacking("the run".into()))?;

    let request = GetUsageRequest { selector: selector.clone(), ..Default::default() };
    let coverage = client.usage().get_usage(request).await?.into_inner().coverage.unwrap();
    let counts = [coverage.agents_expected, coverage.agents_reporting, coverage.containers_measured];
    if counts != [AGENTS as u32, AGENTS as u32, 1] || coverage.outage.is_some() {
        return Err(lacking(format!("{coverage:?}")));
    }
    if client.try_history(&[("task", task_id)]).await? == 0.0 {
        return Err(lacking("history".into()));
    }

    let request = ReadOutputRequest { selector, follow: true, ..Default::default() };
    let mut output = OutputServiceClient::new(channel(&client.url)).read_output(request).await?.into_inner();
    while let Some(response) = output.message().await? {
        if matches!(response.event, Some(Event::Data(_))) {
            return Ok(run.container_id);
        }
    }
    Err(lacking("output".into()))
}

/// Waits until every running aggregator says, in `/readyz` and in its coverage, that a server is away.
pub(super) async fn until_outage_is_told(rig: &Rig, outage: Outage) {
    let word = if outage == Outage::DatabaseAway { "PostgreSQL" } else { "S3" };
    for client in rig.survivors() {
        let readiness = async || http_get(&format!("{}/readyz", client.url)).await;
        until(readiness, |answer| matches!(answer, Some((503, why)) if why.contains(word))).await;
        let coverage = async || {
            let usage = client.usage().get_usage(GetUsageRequest::default()).await.ok()?;
            Some(usage.into_inner().coverage?.outage())
        };
        until(coverage, |said| *said == Some(outage)).await;
    }
}

pub(super) async fn until_ready(rig: &Rig) {
    for client in rig.survivors() {
        let readiness = async || http_get(&format!("{}/readyz", client.url)).await;
        until(readiness, |answer| matches!(answer, Some((200, _)))).await;
    }
}

/// Work that one aggregator does for all.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Duty {
    History,
    Output,
}

impl Duty {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::History => "history",
            Self::Output => "output",
        }
    }

    /// Of history's blocks, those of minutes count: each is made by sealing samples and rolling them up.
    pub(super) fn blocks(self, rig: &Rig) -> usize {
        let table = match self {
            Self::History => "history_blocks WHERE tier = 1",
            Self::Output => "output_blocks",
        };
        rig.postgres.query(&format!("SELECT count(*) FROM {table}"))[0].parse().unwrap()
    }

    /// Output waits five minutes for its block to fill, so this backdates the oldest that waits.
    pub(super) fn make_due(self, rig: &Rig) {
        if self == Self::Output {
            rig.postgres.query(
                "UPDATE output_chunks SET archived_ms = archived_ms - 300000
                 WHERE sequence = (SELECT min(sequence) FROM output_chunks)",
            );
        }
    }

    /// Waits until it has written so many blocks.
    pub(super) async fn until_written(self, rig: &Rig, least: usize) {
        let poll = async || {
            self.make_due(rig);
            sleep(POLL).await;
            self.blocks(rig)
        };
        until(poll, |blocks| *blocks >= least).await;
    }
}
