//! No token can take the places that others need.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::*;

fn tenant(file: &TokenFile, framework_id: &str) -> String {
    file.add(&[Right::Usage, Right::Output], |token| token.framework_ids = strings(&[framework_id]))
}

async fn get(server: &TestServer, path: &str, token: &str) -> reqwest::Response {
    http_client().build().unwrap().get(server.url() + path).bearer_auth(token).send().await.unwrap()
}

/// Subscribes until that is refused, and gives the subscriptions and the refusal.
async fn subscribe_greedily(server: &TestServer, token: &str) -> (Vec<reqwest::Response>, String) {
    let mut open = Vec::new();
    loop {
        let reply = get(server, "/v1/output/events", token).await;
        if reply.status() == 429 {
            return (open, reply.text().await.unwrap());
        }
        open.push(reply.error_for_status().unwrap());
    }
}

#[tokio::test]
async fn greedy_tokens_leave_reader_places_for_each_other_and_for_the_operator() {
    let file = TokenFile::new();
    let tenants = ["a", "b", "c", "d", "e"].map(|framework_id| tenant(&file, framework_id));
    let operator = file.add(&[Right::Output], |_| {});
    let server = TestServer::with(|config| {
        (config.access.token_file, config.output.max_readers) = (Some(file.path()), 20);
    })
    .await;
    let mut held = Vec::new();
    for token in tenants.iter().chain([&operator]) {
        held.push(subscribe_greedily(&server, token).await);
    }
    assert_eq!(held.iter().map(|(open, _)| open.len()).collect::<Vec<_>>(), [10, 5, 3, 0, 0, 2]);
    let (_, refusal) = held.remove(0);
    assert!(refusal.contains("this token has 10") && refusal.contains("--output-max-readers"), "{refusal}");
    eventually(async || get(&server, "/v1/output/events", &tenants[0]).await.error_for_status().ok()).await;
}

/// Sends the head of a forecast request and half of its body.
async fn send_half(server: &TestServer, token: &str) -> TcpStream {
    let mut socket = TcpStream::connect(server.url().trim_start_matches("http://")).await.unwrap();
    let request = format!(
        "POST /v1/forecast HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {token}\r\ncontent-length: 2\r\n\r\n{{"
    );
    socket.write_all(request.as_bytes()).await.unwrap();
    socket
}

#[tokio::test]
#[ignore = "takes ten seconds, and 700 open files"]
async fn half_sent_requests_take_only_their_tokens_share_and_are_ended_with_the_reason() {
    let file = TokenFile::new();
    let (greedy, other, operator) =
        (tenant(&file, "a"), tenant(&file, "b"), file.add(&[Right::Usage], |_| {}));
    let server = file.serve().await;
    let mut sockets = Vec::new();
    for _ in 0..300 {
        sockets.push(send_half(&server, &greedy).await);
    }
    eventually(async || (get(&server, "/v1/usage", &greedy).await.status() == 429).then_some(())).await;
    for token in [&operator, &other] {
        assert_eq!(get(&server, "/v1/usage", token).await.status(), 200);
    }
    for mut socket in sockets {
        let mut reply = String::new();
        let closed =
            tokio::time::timeout(std::time::Duration::from_secs(60), socket.read_to_string(&mut reply));
        closed.await.expect("the connection stayed open").unwrap();
        assert!(reply.contains("this token has") || reply.contains("body stopped after 1 bytes"), "{reply}");
    }
    assert_eq!(get(&server, "/v1/usage", &greedy).await.status(), 200);
}
