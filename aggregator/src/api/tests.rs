use futures_util::StreamExt;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::{HealthCheckRequest, health_check_response};
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

use crate::Aggregator;
use crate::model::Config;
use crate::testing::TestServer;

#[tokio::test]
async fn bad_requests_are_refused_with_the_valid_choices() {
    let server = TestServer::start().await;
    for (path, status, hint) in [
        ("/v1/usage?group_by=framework,team", 400, "\"team\"; the choices are framework, framework_name"),
        ("/v1/usage?framwork=x", 400, "\"framwork\"; the choices are framework, role, app"),
        ("/v1/usage?task=", 400, "task is empty"),
        ("/v1/usage?window=soon", 400, "write it like"),
        ("/v1/usage?window_seconds=0", 400, "must be from 0.1"),
        ("/v1/usage?order_by=size", 400, "key, cpu, memory"),
        ("/v1/usage?page_size=1&page_size=2", 400, "given twice"),
        ("/v1/usage/events?interval=0", 400, "must be from 0.1"),
        ("/v1/runs?page_token=x", 400, "next_page_token"),
        ("/v1/runs?since=01/02/2026", 400, "RFC 3339"),
        ("/v1/runs?since=1h&until=2h", 400, "swap them"),
        ("/v1/uses", 404, "/v1/usage"),
    ] {
        let reply = server.get(path).await;
        assert_eq!(reply.status(), status, "{path}");
        let message =
            reply.json::<Value>().await.unwrap()["error"]["message"].to_string().replace("\\\"", "\"");
        assert!(message.contains(hint), "{path}: {message}");
    }
    assert_eq!(server.get("/v1/runs?since=2026-03-01T12:00:00+01:00").await.status(), 200);
}

#[tokio::test]
async fn a_url_past_the_limit_is_refused_with_the_limit_and_the_remedy() {
    let server = TestServer::start().await;
    let mut socket = TcpStream::connect(server.url().trim_start_matches("http://")).await.unwrap();
    let head = |path: &str| format!("GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n");
    let longest = format!("/healthz?{}", "x".repeat(65_534 - 9));
    socket.write_all(head(&longest).as_bytes()).await.unwrap();
    let mut reply = Vec::new();
    while !reply.ends_with(b"ok\n") {
        reply.push(socket.read_u8().await.unwrap());
    }
    socket.write_all(head(&(longest + "x")).as_bytes()).await.unwrap();
    let mut reply = String::new();
    socket.read_to_string(&mut reply).await.unwrap();
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    assert!(head.starts_with("HTTP/1.1 414") && head.contains(&format!("content-length: {}", body.len())));
    let message = serde_json::from_str::<Value>(body).unwrap()["error"]["message"].to_string();
    assert!(message.contains("65534 bytes") && message.contains("gRPC"), "{message}");
}

#[tokio::test]
async fn usage_can_be_watched_as_server_sent_events() {
    let server = TestServer::start().await;
    let mut reply = server.get("/v1/usage/events?interval=100ms").await;
    assert_eq!(reply.headers()["content-type"], "text/event-stream");
    let mut text = String::new();
    while text.matches("\n\n").count() < 2 {
        text += std::str::from_utf8(&reply.chunk().await.unwrap().unwrap()).unwrap();
    }
    let second = text.split("\n\n").nth(1).unwrap().strip_prefix("data: ").unwrap();
    assert_eq!(serde_json::from_str::<Value>(second).unwrap()["coverage"]["agents_expected"], 0);
}

#[tokio::test]
async fn health_and_reflection_share_the_port() {
    let server = TestServer::start().await;
    assert_eq!(server.get("/healthz").await.status(), 200);
    assert_eq!(server.get("/readyz").await.status(), 200);
    let request = HealthCheckRequest { service: "sidelight.v1.UsageService".into() };
    let health = HealthClient::new(server.channel().await).check(request).await.unwrap().into_inner();
    assert_eq!(health.status(), health_check_response::ServingStatus::Serving);

    let request = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let mut client = ServerReflectionClient::new(server.channel().await);
    let mut replies = client.server_reflection_info(tokio_stream::once(request)).await.unwrap().into_inner();
    let Some(MessageResponse::ListServicesResponse(list)) =
        replies.next().await.unwrap().unwrap().message_response
    else {
        panic!("no list of services");
    };
    assert!(list.service.iter().any(|service| service.name == "sidelight.v1.UsageService"));
}

#[tokio::test]
async fn a_busy_directory_or_port_is_refused_with_the_remedy() {
    let server = TestServer::embedded(|_| {}).await;
    let mut config = server.config().clone();
    let error = Aggregator::start(config.clone()).await.err().unwrap().to_string();
    assert!(error.contains("another aggregator is using"), "{error}");

    config.listen = server.url().trim_start_matches("http://").parse().unwrap();
    let error = Aggregator::start(config).await.err().unwrap().to_string();
    assert!(error.contains("--listen"), "{error}");
    assert!(Config::new("unused").listen.ip().is_loopback());
}
