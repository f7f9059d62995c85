mod files;
mod shares;
mod tls;
mod walk;

use std::path::PathBuf;

use sidelight_proto::ingest::v1::ingest_service_client::IngestServiceClient;
use sidelight_proto::ingest::v1::{Identity, UsageHello, UsageUp, usage_up};
use tempfile::TempDir;
use tonic::Code;

use super::{NewToken, add_token};
use crate::Aggregator;
use crate::model::{Config, Right};
use crate::testing::*;

/// A token file in a folder of its own.
struct TokenFile(TempDir);

impl TokenFile {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("tokens.toml")
    }

    fn add(&self, rights: &[Right], limit: impl FnOnce(&mut NewToken)) -> String {
        let mut token =
            NewToken { name: uuid::Uuid::new_v4().to_string(), rights: rights.into(), ..Default::default() };
        limit(&mut token);
        add_token(&self.path(), &token).unwrap()
    }

    async fn serve(&self) -> TestServer {
        TestServer::with(|config| config.access.token_file = Some(self.path())).await
    }
}

async fn status(server: &TestServer, path: &str, headers: &[(&str, &str)]) -> u16 {
    let request = http_client().build().unwrap().get(server.url() + path);
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    request.send().await.unwrap().status().as_u16()
}

#[tokio::test]
async fn listening_beyond_loopback_needs_authentication_or_consent() {
    let dir = TempDir::new().unwrap();
    let mut config = Config::new(dir.path().join("data"));
    config.listen = "0.0.0.0:0".parse().unwrap();
    let error = Aggregator::start(config.clone()).await.err().unwrap().to_string();
    assert!(error.contains("--insecure") && error.contains("--tokens"), "{error}");
    assert!(!config.data_dir.exists());

    config.access.insecure = true;
    assert!(super::Access::load(&config.access, config.listen).is_ok());
}

#[tokio::test]
async fn another_sites_page_cannot_read_a_loopback_aggregator() {
    let server = TestServer::with(|config| config.access.allowed_hosts = strings(&["monitor"])).await;
    let own = server.url();
    for (headers, expected) in [
        (&[("host", "rebound.example:7450")][..], 403),
        (&[("host", "localhost.rebound.example")], 403),
        (&[("origin", "https://other.example")], 403),
        (&[("origin", "null")], 403),
        (&[("sec-fetch-site", "cross-site"), ("sec-fetch-dest", "script")], 403),
        (&[("sec-fetch-site", "same-site"), ("sec-fetch-dest", "iframe")], 403),
        (&[("sec-fetch-site", "cross-site"), ("sec-fetch-dest", "document")], 200),
        (&[("sec-fetch-site", "same-origin")], 200),
        (&[("origin", own.as_str())], 200),
        (&[("host", "LocalHost:1")], 200),
        (&[("host", "[::1]:7450")], 200),
        (&[("host", "monitor:7450")], 200),
    ] {
        assert_eq!(status(&server, "/v1/usage", headers).await, expected, "{headers:?}");
    }
    let reply = server.get("/v1/usage").await;
    assert_eq!(reply.headers()["x-content-type-options"], "nosniff");
    assert!(!reply.headers().contains_key("access-control-allow-origin"));
}

#[tokio::test]
async fn too_frequent_and_oversized_requests_are_refused_and_probes_are_not() {
    let server = TestServer::with(|config| config.access.max_requests_per_second = 1).await;
    let long = "x".repeat(200_000);
    let oversized =
        http_client().build().unwrap().get(server.url() + "/healthz").header("x", long).send().await;
    assert!(oversized.is_err() || oversized.is_ok_and(|reply| reply.status() == 431));
    let refusal =
        eventually(async || Some(server.get("/v1/usage").await).filter(|reply| reply.status() == 429)).await;
    assert!(refusal.text().await.unwrap().contains("--max-requests-per-second"));
    assert_eq!(status(&server, "/readyz", &[]).await, 200);
    server.sidecar("s0").await.send(1, vec![], vec![]).await;
}

#[tokio::test]
async fn a_new_token_works_and_one_taken_back_ends_its_streams() {
    let file = TokenFile::new();
    let kept = format!("Bearer {}", file.add(&[Right::Usage], |_| {}));
    let server = file.serve().await;
    let before = std::fs::read(file.path()).unwrap();
    let added = format!("bearer {}", file.add(&[Right::Usage], |_| {}));
    let watch = || {
        http_client().build().unwrap().get(server.url() + "/v1/usage/events").header("authorization", &added)
    };
    let stream = eventually(async || watch().send().await.unwrap().error_for_status().ok()).await;

    std::fs::write(file.path(), "[broken").unwrap();
    let diagnosis =
        || http_client().build().unwrap().get(server.url() + "/v1/diagnosis").header("authorization", &kept);
    eventually(async || diagnosis().send().await.unwrap().text().await.unwrap().find("tokens.toml, line 1"))
        .await;
    assert_eq!(status(&server, "/v1/usage", &[("authorization", &added)]).await, 200);

    std::fs::write(file.path(), before).unwrap();
    assert!(stream.bytes().await.is_err());
    assert_eq!(status(&server, "/v1/usage", &[("authorization", &added)]).await, 401);
    assert_eq!(status(&server, "/v1/usage", &[("authorization", &kept)]).await, 200);
}

#[tokio::test]
async fn a_hosts_token_pushes_for_no_other_host() {
    let file = TokenFile::new();
    let [first, second] =
        ["host-s0", "host-s1"].map(|host| file.add(&[Right::Push], |token| token.host = Some(host.into())));
    let server = file.serve().await;
    let push = async |token: &str, identity| {
        let hello = usage_up::Message::Hello(UsageHello { identity: Some(identity), ..hello("") });
        let mut request = tonic::Request::new(tokio_stream::once(UsageUp { message: Some(hello) }));
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        let mut replies =
            IngestServiceClient::new(server.channel().await).push_usage(request).await?.into_inner();
        replies.message().await.map(drop)
    };
    push(&first, identity("s0")).await.unwrap();
    push(&second, identity("s1")).await.unwrap();
    for stolen in [identity("s0"), Identity { agent_id: "s0".into(), ..identity("s1") }] {
        assert_eq!(push(&second, stolen).await.unwrap_err().code(), Code::PermissionDenied);
    }
}

#[tokio::test]
async fn one_host_cannot_end_anothers_run() {
    let server = TestServer::start().await;
    let run = command_run("s0", "web", "t", "c", 1000);
    server.sidecar("s0").await.send(1000, vec![run.clone()], vec![]).await;
    server.sidecar("s1").await.send(2000, vec![ended(run, 2000, "TASK_FAILED")], vec![]).await;
    let runs: serde_json::Value = server.get("/v1/runs").await.json().await.unwrap();
    assert_eq!((&runs["totals"]["runs"], &runs["totals"]["live_runs"]), (&1.into(), &1.into()));
}

#[tokio::test]
async fn one_host_cannot_hand_a_framework_to_another_principal() {
    let server = TestServer::start().await;
    let mut framework_id = String::new();
    for (agent, principal) in [("s0", ""), ("s1", "owner"), ("s2", "other")] {
        let mut run = command_run(agent, "web", "t", agent, 1000);
        (run.principal, framework_id) = (principal.into(), run.framework_id.clone());
        server.sidecar(agent).await.send(1000, vec![run], vec![]).await;
    }
    assert_eq!(server.store().frameworks_of(strings(&["owner"])).await.unwrap(), [framework_id]);
}
