use std::path::PathBuf;
use std::time::Duration;

use serde_json::Value;
use sidelight_demo::{Agent, AgentConfig, Cluster, Config, Framework, FrameworkInfo, Status};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) async fn cluster_with(edit: impl FnOnce(&mut AgentConfig)) -> (Cluster, Framework) {
    let mut config = Config::default();
    edit(&mut config.agents[0]);
    let cluster = Cluster::start(config).await.unwrap();
    let framework = cluster.register(FrameworkInfo::new("jobs"));
    (cluster, framework)
}

pub(crate) fn client() -> reqwest::Client {
    // Ring is deprecated for lacking post-quantum key exchange. These tests use no TLS.
    #[allow(deprecated)]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    builder.tls_certs_only([]).timeout(TIMEOUT).build().unwrap()
}

pub(crate) async fn fetch(base: &str, path: &str) -> reqwest::Response {
    client().get(format!("{base}{path}")).send().await.unwrap()
}

pub(crate) async fn get(base: &str, path: &str) -> Value {
    fetch(base, path).await.json().await.unwrap()
}

pub(crate) async fn post(base: &str, path: &str, call: &Value) -> reqwest::Response {
    client().post(format!("{base}{path}")).json(call).send().await.unwrap()
}

pub(crate) async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(TIMEOUT, future).await.expect("timed out")
}

pub(crate) async fn until(mut condition: impl FnMut() -> bool) {
    soon(async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}

/// The sandbox of the newest run of the status's executor.
pub(crate) fn sandbox(agent: &Agent, framework: &Framework, status: &Status) -> PathBuf {
    let executor = status.executor_id.as_ref().unwrap();
    agent.work_dir().join(format!(
        "slaves/{}/frameworks/{}/executors/{executor}/runs/latest",
        status.agent_id,
        framework.id()
    ))
}

/// Takes the first whole RecordIO record off the front of `bytes`.
pub(crate) fn take_record(bytes: &mut Vec<u8>) -> Option<Value> {
    let start = bytes.iter().position(|byte| *byte == b'\n')? + 1;
    let end = start + str::from_utf8(&bytes[..start - 1]).unwrap().parse::<usize>().unwrap();
    let record = serde_json::from_slice(bytes.get(start..end)?).unwrap();
    bytes.drain(..end);
    Some(record)
}

pub(crate) struct Events(reqwest::Response, Vec<u8>);

impl Events {
    pub(crate) fn new(response: reqwest::Response) -> Self {
        assert_eq!(response.status(), 200);
        Self(response, Vec::new())
    }

    pub(crate) async fn next(&mut self) -> Value {
        loop {
            if let Some(record) = take_record(&mut self.1) {
                return record;
            }
            self.1.extend(self.0.chunk().await.unwrap().expect("the stream ended"));
        }
    }

    /// The body of the next event of this type.
    pub(crate) async fn next_of(&mut self, kind: &str) -> Value {
        loop {
            let event = self.next().await;
            if event["type"] == kind {
                return event[kind.to_lowercase()].clone();
            }
        }
    }
}
