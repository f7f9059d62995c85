//! Checks what an aggregator has stored against the ledgers of the agents that sent it.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use sidelight_proto::time::{from_ms, now_ms};
use sidelight_proto::v1::output_service_client::OutputServiceClient;
use sidelight_proto::v1::subscribe_output_response::Event;
use sidelight_proto::v1::usage_service_client::UsageServiceClient;
use sidelight_proto::v1::{
    GetHistoryRequest, GetUsageRequest, ListRunsRequest, Selector, SubscribeOutputRequest,
};
use tonic::transport::Channel;

use crate::fleet::Printed;
use crate::process;
use crate::workload::Ledger;

/// About this many agents are checked one by one.
const AGENTS_CHECKED: usize = 40;
const OUTPUTS_CHECKED: usize = 5;
const HOUR_MS: i64 = 3_600_000;

/// Every run and every CPU second must be there: in the runs' totals, in the cluster's sums, and for
/// some agents in what sealing and rollups have made.
pub(crate) async fn check(address: SocketAddr, ledgers: &[Ledger]) -> Result<()> {
    let mut client = UsageServiceClient::new(process::channel(address).await?);
    // History stops where the slowest reporting agent is, so the streams must be seen to have ended.
    while client
        .get_usage(GetUsageRequest::default())
        .await?
        .into_inner()
        .coverage
        .is_some_and(|it| it.agents_reporting > 0)
    {
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    let runs: u64 = ledgers.iter().map(|ledger| ledger.runs).sum();
    let nanos = ledgers.iter().map(|ledger| ledger.cpu_nanos).sum();
    let totals = client.list_runs(ListRunsRequest::default()).await?.into_inner().totals.unwrap_or_default();
    ensure!(u64::from(totals.runs) == runs, "{} runs are stored and {runs} were sent", totals.runs);
    same("the runs' totals", totals.cpu_seconds.unwrap_or(0.0), nanos)?;
    same("the cluster's sums", history(&mut client, None, None, 48, None).await?, nanos)?;

    let recent = ledgers.iter().filter(|ledger| now_ms() - ledger.first_ms < 2 * HOUR_MS);
    for ledger in recent.step_by(ledgers.len().div_ceil(AGENTS_CHECKED)) {
        // Only single runs' rows can be grouped by role, and only samples tell 61 s apart.
        let forms = [("sums", None, 60), ("samples", Some("role"), 61), ("minutes", Some("role"), 60)];
        for (form, group_by, step_seconds) in forms {
            let found = history(&mut client, Some(&ledger.agent_id), group_by, 2, Some(step_seconds)).await?;
            same(&format!("the {form} of {}", ledger.agent_id), found, ledger.cpu_nanos)?;
        }
    }
    Ok(())
}

/// For some of the agents, every byte that their tasks printed must be there.
pub(crate) async fn check_output(address: SocketAddr, printed: &[Printed]) -> Result<()> {
    for Printed { agent_id, bytes } in printed.iter().step_by(printed.len().div_ceil(OUTPUTS_CHECKED)) {
        let stored =
            output_bytes(address, Selector { agent: vec![agent_id.clone()], ..Default::default() }, *bytes)
                .await?;
        ensure!(stored == *bytes, "{stored} bytes of {agent_id} are stored and {bytes} were printed");
    }
    Ok(())
}

/// Reads the selected `stdout` until it has the `expected` bytes or no more come, and counts them.
pub(crate) async fn output_bytes(address: SocketAddr, selector: Selector, expected: usize) -> Result<usize> {
    let (selector, since, file) = (Some(selector), Some(from_ms(1)), vec!["stdout".into()]);
    let mut client = OutputServiceClient::new(process::channel(address).await?);
    let request = SubscribeOutputRequest { selector, since, file, ..Default::default() };
    let (mut responses, mut bytes) = (client.subscribe_output(request).await?.into_inner(), 0);
    while bytes < expected
        && let Ok(response) = tokio::time::timeout(Duration::from_secs(10), responses.message()).await
    {
        match response?.and_then(|response| response.event) {
            Some(Event::Data(data)) => bytes += data.data.len(),
            Some(Event::Gap(gap)) => bail!("the stored output has a gap: {gap:?}"),
            _ => {}
        }
    }
    Ok(bytes)
}

/// The CPU seconds of the last hours.
async fn history(
    client: &mut UsageServiceClient<Channel>,
    agent: Option<&str>,
    group_by: Option<&str>,
    hours: i64,
    step_seconds: Option<u32>,
) -> Result<f64> {
    let request = GetHistoryRequest {
        selector: Some(Selector {
            agent: agent.map(String::from).into_iter().collect(),
            ..Default::default()
        }),
        group_by: group_by.map(String::from).into_iter().collect(),
        since: Some(from_ms(now_ms() - hours * HOUR_MS)),
        step_seconds: step_seconds.map(f64::from),
        ..Default::default()
    };
    let series = client.get_history(request).await?.into_inner().series;
    Ok(series.iter().flat_map(|series| &series.points).filter_map(|point| point.cpu_seconds).sum())
}

fn same(place: &str, stored_seconds: f64, sent_nanos: u64) -> Result<()> {
    let sent = sent_nanos as f64 / 1e9;
    ensure!(
        (stored_seconds - sent).abs() < 1e-3,
        "{place} hold {stored_seconds} CPU seconds and {sent} were sent"
    );
    Ok(())
}
