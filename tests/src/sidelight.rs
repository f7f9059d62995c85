//! The real aggregator and sidecars, and a client for them.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use sidelight_aggregator::{Aggregator, SharedStore};
use sidelight_proto::v1::output_service_client::OutputServiceClient;
use sidelight_proto::v1::usage_service_client::UsageServiceClient;
use sidelight_proto::v1::{
    DiagnoseRequest, Finding, GetUsageRequest, GetUsageResponse, ListRunsRequest, ListRunsResponse,
    ReadOutputRequest, Selector,
};
use tempfile::TempDir;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::transport::{Channel, Endpoint};

use crate::{Output, Reader, servers, soon, until};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(200);

/// A selector from pairs such as `("framework", "services")`.
pub fn select(pairs: &[(&str, &str)]) -> Option<Selector> {
    let mut selector = Selector::default();
    for &(field, value) in pairs {
        let values = match field {
            "framework" => &mut selector.framework,
            "role" => &mut selector.role,
            "app" => &mut selector.app,
            "executor" => &mut selector.executor,
            "task" => &mut selector.task,
            "run" => &mut selector.run,
            "agent" => &mut selector.agent,
            "label" => &mut selector.label,
            _ => panic!("a selector has no field {field}"),
        };
        values.push(value.to_owned());
    }
    Some(selector)
}

/// The status and body, if the server answers.
pub async fn http_get(url: &str) -> Option<(u16, String)> {
    // reqwest wants a TLS provider even for plain HTTP.
    let _ = sidelight_common::secret_file::crypto().install_default();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let response = soon(client.get(url).send()).await.ok()?;
    Some((response.status().as_u16(), response.text().await.ok()?))
}

/// An aggregator with a data directory of its own.
pub struct Sidelight {
    aggregator: Option<Aggregator>,
    config: sidelight_aggregator::Config,
    _data: TempDir,
}

impl Sidelight {
    pub async fn start() -> Self {
        Self::start_with(|_| {}).await
    }

    pub async fn start_with(edit: impl FnOnce(&mut sidelight_aggregator::Config)) -> Self {
        let data = tempfile::tempdir().unwrap();
        let mut config = sidelight_aggregator::Config::new(data.path());
        config.listen = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        config.shared_store =
            servers::store_for_every_test().map(|(store, blocks)| SharedStore::new(store, blocks));
        // The default budget would be a finding on a machine with a smaller disk.
        config.history.disk_budget_bytes = 4 << 30;
        edit(&mut config);
        let aggregator = Aggregator::start(config.clone()).await.unwrap();
        config.listen = aggregator.address();
        Self { aggregator: Some(aggregator), config, _data: data }
    }

    pub async fn stop(&mut self) {
        soon(self.aggregator.take().unwrap().shutdown()).await;
    }

    /// Starts again on the same port and data. Another test's connection may hold the port for a moment.
    pub async fn resume(&mut self) {
        let start = async || {
            Aggregator::start(self.config.clone()).await.map(|started| self.aggregator = Some(started))
        };
        until(start, Result::is_ok).await.unwrap();
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.config.listen)
    }

    /// Starts a sidecar for an agent, with a state directory of its own.
    pub fn sidecar(&self, agent: &str) -> Sidecar {
        self.sidecar_with(agent, |_| {})
    }

    pub fn sidecar_with(&self, agent: &str, edit: impl FnOnce(&mut sidelight_sidecar::Config)) -> Sidecar {
        let state = tempfile::tempdir().unwrap();
        let mut config = sidelight_sidecar::Config::new(agent, &self.url(), state.path());
        config.interval = SAMPLE_INTERVAL;
        edit(&mut config);
        let mut sidecar = Sidecar { running: None, config, _state: state };
        sidecar.resume();
        sidecar
    }

    pub fn channel(&self) -> Channel {
        Endpoint::from_shared(self.url()).unwrap().connect_lazy()
    }

    pub async fn usage(&self, pairs: &[(&str, &str)], group_by: &[&str]) -> GetUsageResponse {
        let group_by = group_by.iter().map(ToString::to_string).collect();
        let request = GetUsageRequest { selector: select(pairs), group_by, ..Default::default() };
        UsageServiceClient::new(self.channel()).get_usage(request).await.unwrap().into_inner()
    }

    pub async fn runs(&self, pairs: &[(&str, &str)]) -> ListRunsResponse {
        let request = ListRunsRequest { selector: select(pairs), page_size: 1000, ..Default::default() };
        UsageServiceClient::new(self.channel()).list_runs(request).await.unwrap().into_inner()
    }

    pub async fn findings(&self) -> Vec<Finding> {
        UsageServiceClient::new(self.channel())
            .diagnose(DiagnoseRequest::default())
            .await
            .unwrap()
            .into_inner()
            .findings
    }

    /// The status and body of an HTTP request.
    pub async fn get(&self, path: &str) -> (u16, String) {
        http_get(&(self.url() + path)).await.unwrap()
    }

    /// Waits until exactly this many agents have fresh data.
    pub async fn until_reporting(&self, agents: u32) {
        let coverage = async || self.usage(&[], &[]).await.coverage.unwrap();
        until(coverage, |coverage| coverage.agents_reporting == agents).await;
    }

    /// Sends the request. What it gives is read from the result.
    pub fn reader(&self, request: ReadOutputRequest) -> Reader {
        Reader::start(OutputServiceClient::new(self.channel()), request)
    }

    /// Follows the `stdout` of one run to its end.
    pub async fn follow(&self, pairs: &[(&str, &str)]) -> Output {
        self.reader(ReadOutputRequest { selector: select(pairs), follow: true, ..Default::default() })
            .finish()
            .await
    }
}

/// A sidecar, which stops when this is dropped.
pub struct Sidecar {
    running: Option<(DropGuard, JoinHandle<()>)>,
    config: sidelight_sidecar::Config,
    _state: TempDir,
}

impl Sidecar {
    pub fn state_dir(&self) -> &std::path::Path {
        &self.config.state_dir
    }

    pub async fn stop(&mut self) {
        let (stop, task) = self.running.take().unwrap();
        drop(stop);
        soon(task).await.unwrap();
    }

    /// Starts again with the same state directory.
    pub fn resume(&mut self) {
        let stop = CancellationToken::new();
        let run = sidelight_sidecar::run(self.config.clone(), stop.clone());
        self.running = Some((stop.drop_guard(), tokio::spawn(async { run.await.unwrap() })));
    }
}
