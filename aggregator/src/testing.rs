//! For tests: a real aggregator on a temporary folder, and a sidecar that follows a script.

use std::sync::Arc;
use std::time::Duration;

use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::ingest_service_client::IngestServiceClient;
use sidelight_proto::ingest::v1::*;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::usage_service_client::UsageServiceClient;
use tempfile::TempDir;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;
use tonic::{Status, Streaming};

use crate::Aggregator;
use crate::api::services::Services;
use crate::jobs::Compactor;
use crate::model::{Caller, Config, TokenScope};
use crate::query::Queries;
use crate::store::Store;

pub(crate) const MIB: u64 = 1 << 20;

pub(crate) struct TestServer {
    aggregator: Aggregator,
    pub(crate) dir: TempDir,
}

impl TestServer {
    pub(crate) async fn start() -> Self {
        Self::with(|_| {}).await
    }

    pub(crate) async fn with(adjust: impl FnOnce(&mut Config)) -> Self {
        Self::on(sidelight_test_support::servers::store_for_every_test(), adjust).await
    }

    /// For a test of the data directory itself.
    pub(crate) async fn embedded(adjust: impl FnOnce(&mut Config)) -> Self {
        Self::on(None, adjust).await
    }

    /// On a new store in PostgreSQL and S3.
    pub(crate) async fn on_shared_store(adjust: impl FnOnce(&mut Config)) -> Self {
        Self::on(Some(sidelight_test_support::servers::fresh_store()), adjust).await
    }

    /// One more aggregator on the same shared store.
    pub(crate) async fn another(&self, adjust: impl FnOnce(&mut Config)) -> Self {
        Self::embedded(|config| {
            *config = self.config().clone();
            config.listen.set_port(0);
            adjust(config);
        })
        .await
    }

    async fn on(urls: Option<(String, String)>, adjust: impl FnOnce(&mut Config)) -> Self {
        let dir = TempDir::new().unwrap();
        let mut config = Config::new(dir.path());
        config.shared_store =
            urls.map(|(store, blocks)| crate::model::config::shared_store::SharedStore::new(store, blocks));
        config.listen.set_port(0);
        // The default budget would be a finding on a machine with a smaller disk.
        config.history.disk_budget_bytes = 4 << 30;
        adjust(&mut config);
        Self { aggregator: Aggregator::start(config).await.unwrap(), dir }
    }

    /// Shuts down in good order, and starts again on the same folder.
    pub(crate) async fn restart(self) -> Self {
        self.restart_with(|_| {}).await
    }

    pub(crate) async fn restart_with(self, adjust: impl FnOnce(&mut Config)) -> Self {
        let mut config = self.config().clone();
        adjust(&mut config);
        self.aggregator.shutdown().await;
        Self { aggregator: Aggregator::start(config).await.unwrap(), dir: self.dir }
    }

    /// Starts again with only what had been committed, as after `kill -9`.
    pub(crate) async fn crash(self) -> Self {
        self.store().close().await;
        self.restart().await
    }

    pub(crate) fn config(&self) -> &Config {
        &self.aggregator.services.config
    }

    pub(crate) fn store(&self) -> &Store {
        &self.aggregator.services.store
    }

    pub(crate) fn services(&self) -> &Services {
        &self.aggregator.services
    }

    pub(crate) fn queries(&self) -> &Arc<Queries> {
        &self.aggregator.services.queries
    }

    pub(crate) fn compactor(&self) -> &Arc<Compactor> {
        &self.aggregator.compactor
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}", self.aggregator.address())
    }

    pub(crate) async fn channel(&self) -> Channel {
        Channel::from_shared(self.url()).unwrap().connect().await.unwrap()
    }

    pub(crate) async fn usage(&self) -> UsageServiceClient<Channel> {
        UsageServiceClient::new(self.channel().await)
    }

    /// Sends a GET request for a path with its query.
    pub(crate) async fn get(&self, path: &str) -> reqwest::Response {
        http_client().build().unwrap().get(self.url() + path).send().await.unwrap()
    }

    pub(crate) async fn json(&self, path: &str) -> serde_json::Value {
        self.get(path).await.error_for_status().unwrap().json().await.unwrap()
    }

    /// The sum of all series of a metric, which is named without `sidelight_`.
    pub(crate) async fn metric_sum(&self, name: &str) -> f64 {
        let text = self.get("/metrics").await.text().await.unwrap();
        let is_wanted = |line: &&str| line.split(['{', ' ']).next() == Some(&format!("sidelight_{name}"));
        text.lines()
            .filter(is_wanted)
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    pub(crate) async fn sidecar(&self, agent_id: &str) -> TestSidecar {
        self.sidecar_with(hello(agent_id)).await
    }

    pub(crate) async fn sidecar_with(&self, hello: UsageHello) -> TestSidecar {
        self.sidecar_as("none", hello).await
    }

    pub(crate) async fn sidecar_as(&self, token: &str, hello: UsageHello) -> TestSidecar {
        let (up, outbound) = mpsc::channel(16);
        up.send(UsageUp { message: Some(usage_up::Message::Hello(hello)) }).await.unwrap();
        let mut client = IngestServiceClient::new(self.channel().await);
        let mut request = tonic::Request::new(ReceiverStream::new(outbound));
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        let mut down = client.push_usage(request).await.unwrap().into_inner();
        let Some(usage_down::Message::Welcome(welcome)) = down.message().await.unwrap().unwrap().message
        else {
            panic!("the first reply is not a welcome");
        };
        TestSidecar { up, down, sequence: welcome.committed, welcome }
    }
}

pub(crate) fn http_client() -> reqwest::ClientBuilder {
    let _ = sidelight_common::secret_file::crypto().install_default();
    reqwest::Client::builder().no_proxy().tls_certs_only([])
}

/// An open usage stream.
pub(crate) struct TestSidecar {
    up: mpsc::Sender<UsageUp>,
    down: Streaming<UsageDown>,
    /// Of the batch that was sent last.
    pub(crate) sequence: u64,
    pub(crate) welcome: UsageWelcome,
}

impl TestSidecar {
    /// Sends a batch and waits until it is committed. The samples carry their own times.
    pub(crate) async fn send(&mut self, time_ms: i64, runs: Vec<RunRecord>, samples: Vec<Sample>) {
        self.send_batch(batch(time_ms, runs, samples)).await.unwrap();
    }

    pub(crate) async fn send_batch(&mut self, batch: UsageBatch) -> Result<(), Status> {
        self.sequence += 1;
        let batch = UsageBatch { sequence: self.sequence, ..batch };
        let _ = self.up.send(UsageUp { message: Some(usage_up::Message::Batch(batch)) }).await;
        match self.down.message().await?.and_then(|reply| reply.message) {
            Some(usage_down::Message::Committed(committed)) if committed >= self.sequence => Ok(()),
            other => panic!("batch {} was answered with {other:?}", self.sequence),
        }
    }
}

pub(crate) fn identity(agent_id: &str) -> Identity {
    let (hostname, state_id) = (format!("host-{agent_id}"), format!("state-{agent_id}"));
    Identity { agent_id: agent_id.into(), hostname, state_id, sidecar_version: "test".into() }
}

pub(crate) fn hello(agent_id: &str) -> UsageHello {
    UsageHello {
        identity: Some(identity(agent_id)),
        time_ms: now_ms(),
        interval_ms: 1000,
        ..Default::default()
    }
}

pub(crate) fn batch(time_ms: i64, runs: Vec<RunRecord>, mut samples: Vec<Sample>) -> UsageBatch {
    samples.iter_mut().for_each(|sample| sample.time_offset_ms -= time_ms);
    UsageBatch { time_ms, described_until_ms: time_ms, runs, samples, ..Default::default() }
}

/// A running command task with 1 cpu and 128 MiB. Its framework's id is `id-of-` and the name.
pub(crate) fn command_run(
    agent_id: &str,
    framework: &str,
    task_id: &str,
    container_id: &str,
    at_ms: i64,
) -> RunRecord {
    RunRecord {
        container_id: container_id.into(),
        agent_id: agent_id.into(),
        framework_id: format!("id-of-{framework}"),
        framework_name: framework.into(),
        role: format!("role-of-{framework}"),
        executor_id: task_id.into(),
        kind: RunKind::Command.into(),
        started_at_ms: at_ms,
        allocation: Some(allocation(1.0, 128)),
        tasks: vec![task(task_id, at_ms)],
        ..Default::default()
    }
}

/// A running task. Its app is its id up to the first dot.
pub(crate) fn task(task_id: &str, started_at_ms: i64) -> TaskRecord {
    TaskRecord {
        task_id: task_id.into(),
        name: task_id.into(),
        app: task_id.split('.').next().unwrap().into(),
        state: "TASK_RUNNING".into(),
        started_at_ms,
        ..Default::default()
    }
}

pub(crate) fn allocation(cpus: f64, mib: u64) -> Allocation {
    Allocation { cpus: Some(cpus), memory_bytes: Some((mib * MIB) as f64), ..Default::default() }
}

/// The run, ended with its tasks in some terminal state.
pub(crate) fn ended(mut run: RunRecord, at_ms: i64, state: &str) -> RunRecord {
    for task in &mut run.tasks {
        (task.state, task.ended_at_ms) = (state.into(), at_ms);
    }
    RunRecord { end: Some(RunEnd { at_ms, ..Default::default() }), ..run }
}

/// The run, with its tasks failed as an executor's message says.
pub(crate) fn failed(run: RunRecord, at_ms: i64, message: &str) -> RunRecord {
    let (mut run, status) = (
        ended(run, at_ms, "TASK_FAILED"),
        sidelight_mesos::task::Status { message: message.into(), ..Default::default() },
    );
    for task in &mut run.tasks {
        (task.message, task.exit_code) = (message.into(), status.exit_code());
    }
    run
}

/// A sample for [`batch`], which turns its time into an offset.
pub(crate) fn sample(container_id: &str, time_ms: i64, cpu_seconds: f64, rss_mib: u64) -> Sample {
    Sample {
        cpu_nanos: Some((cpu_seconds * 1e9).round() as u64),
        rss_bytes: Some(rss_mib * MIB),
        ..start_sample(container_id, time_ms)
    }
}

/// What a sidecar sends first for a run that it saw begin.
pub(crate) fn start_sample(container_id: &str, time_ms: i64) -> Sample {
    Sample {
        run_key: run_key(container_id),
        time_offset_ms: time_ms,
        cpu_nanos: Some(0),
        ..Default::default()
    }
}

pub(crate) fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|text| text.to_string()).collect()
}

#[track_caller]
pub(crate) fn assert_near(found: Option<f64>, expected: f64) {
    let is_near = found.is_some_and(|found| (found - expected).abs() <= 1e-6 * expected.abs().max(1.0));
    assert!(is_near, "found {found:?}, expected {expected}");
}

/// Asks until there is an answer, for at most a minute.
pub(crate) async fn eventually<T>(mut ask: impl AsyncFnMut() -> Option<T>) -> T {
    let poll = async {
        loop {
            match ask().await {
                Some(answer) => return answer,
                None => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(60), poll).await.expect("the condition never came true")
}

impl Caller {
    pub(crate) fn limited_to(framework_id: &str) -> Self {
        let token_scope = TokenScope { framework_ids: vec![framework_id.into()], ..TokenScope::default() };
        Self { token_scope: Some(token_scope.into()), token: Some(framework_id.into()), ..Self::unlimited() }
    }
}
