//! The test's own calls to one aggregator.

use std::collections::BTreeMap;

use sidelight_proto::time::{from_ms, now_ms};
use sidelight_proto::v1::output_service_client::OutputServiceClient;
use sidelight_proto::v1::usage_service_client::UsageServiceClient;
use sidelight_proto::v1::{
    DiagnoseRequest, GetHistoryRequest, GetUsageRequest, ListRunsRequest, ReadOutputRequest, Run,
};
use sidelight_tests::{Output, Reader, select, soon, until};
use tonic::Status;
use tonic::transport::{Channel, Endpoint};

/// Further than any clock is moved.
const HISTORY_REACH_MS: i64 = 48 * 3_600_000;

pub(crate) struct Client {
    pub(crate) url: String,
}

impl Client {
    pub(crate) fn new(url: &str) -> Self {
        Self { url: url.into() }
    }

    pub(crate) fn usage(&self) -> UsageServiceClient<Channel> {
        UsageServiceClient::new(channel(&self.url))
    }

    pub(crate) async fn until_reporting(&self, agents: usize) {
        let usage = async || self.usage().get_usage(GetUsageRequest::default()).await.unwrap().into_inner();
        until(usage, |usage| usage.coverage.as_ref().unwrap().agents_reporting as usize == agents).await;
    }

    /// Every run in the store, by container id.
    pub(crate) async fn runs(&self) -> BTreeMap<String, Run> {
        let mut request = ListRunsRequest { page_size: 1000, ..Default::default() };
        let (mut client, mut runs) = (self.usage(), BTreeMap::new());
        loop {
            let page = soon(client.list_runs(request.clone())).await.unwrap().into_inner();
            runs.extend(page.runs.into_iter().map(|run| (run.container_id.clone(), run)));
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                return runs;
            }
        }
    }

    /// The CPU seconds in all of history.
    pub(crate) async fn history(&self, pairs: &[(&str, &str)]) -> f64 {
        self.try_history(pairs).await.unwrap()
    }

    pub(crate) async fn try_history(&self, pairs: &[(&str, &str)]) -> Result<f64, Status> {
        Ok(self.history_with_damage(pairs).await?.0)
    }

    /// The same, and whether the answer warns of damage.
    pub(crate) async fn history_with_damage(&self, pairs: &[(&str, &str)]) -> Result<(f64, bool), Status> {
        let request = GetHistoryRequest {
            selector: select(pairs),
            since: Some(from_ms(now_ms() - HISTORY_REACH_MS)),
            until: Some(from_ms(now_ms() + HISTORY_REACH_MS)),
            step_seconds: Some(3600.0),
            ..Default::default()
        };
        let answer = soon(self.usage().get_history(request)).await?.into_inner();
        let points = answer.series.iter().flat_map(|series| &series.points);
        let is_damaged = answer.warnings.iter().any(|warning| warning.contains("damaged"));
        Ok((points.filter_map(|point| point.cpu_seconds).sum(), is_damaged))
    }

    /// Whether `doctor` would tell of a damaged block.
    pub(crate) async fn reports_damage(&self) -> bool {
        let findings =
            soon(self.usage().diagnose(DiagnoseRequest::default())).await.unwrap().into_inner().findings;
        findings.iter().any(|finding| finding.hostname.is_empty() && finding.code.contains("damaged"))
    }

    /// Follows a run's `stdout` to its end.
    pub(crate) async fn output(&self, container_id: &str) -> Output {
        let selector = select(&[("run", container_id)]);
        let request = ReadOutputRequest { selector, follow: true, ..Default::default() };
        Reader::start(OutputServiceClient::new(channel(&self.url)), request).finish().await
    }
}

pub(crate) fn channel(url: &str) -> Channel {
    Endpoint::from_shared(url.to_owned()).unwrap().connect_lazy()
}
