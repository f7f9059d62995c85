use serde_json::Value;

use super::script::*;

/// The ids and data of the next server-sent events.
async fn events(response: &mut reqwest::Response, count: usize) -> Vec<(String, Value)> {
    let mut text = String::new();
    while text.matches("\n\n").count() < count {
        text += str::from_utf8(&response.chunk().await.unwrap().unwrap()).unwrap();
    }
    let field =
        |event: &str, name| event.lines().find_map(|line| line.strip_prefix(name)).unwrap().to_owned();
    let parse = |event| (field(event, "id: "), serde_json::from_str(&field(event, "data: ")).unwrap());
    text.split("\n\n").take(count).map(parse).collect()
}

async fn resume(server: &TestServer, path: &str, id: &str) -> reqwest::Response {
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    client.get(server.url() + path).header("Last-Event-ID", id).send().await.unwrap()
}

#[tokio::test]
async fn the_raw_route_gives_bytes_that_no_browser_runs_under_safe_headers() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut file = sidecar.start(&finished("Lä u:\r\nx", "c"), "<html>").await;
    sidecar
        .output
        .commit(vec![file.data(b"\xe2"), file.data(b"\x82\xac\xff\x00"), file.end()])
        .await
        .unwrap();
    let response = server.get("/v1/output?framework=batch&task=L%C3%A4%20u%3A%0D%0Ax&offset=1").await;
    for (name, value) in [
        ("content-type", "application/octet-stream"),
        ("x-content-type-options", "nosniff"),
        ("sidelight-run", "c"),
        ("sidelight-task", "L%C3%A4%20u%3A%0D%0Ax"),
        ("sidelight-offset", "1"),
        ("sidelight-final", "true"),
    ] {
        assert_eq!(response.headers()[name], value);
    }
    assert_eq!(response.bytes().await.unwrap(), &b"html>\xe2\x82\xac\xff\x00"[..]);

    for (query, status) in [("task=other", 404), ("task=t&gaps=maybe", 400), ("task=t&state=TASK_ERROR", 200)]
    {
        assert_eq!(server.get(&format!("/v1/output?{query}")).await.status(), status, "{query}");
    }
    assert_eq!(server.get("/v1/files?task=other").await.status(), 404);
}

#[tokio::test]
async fn a_gap_never_passes_silently_on_the_raw_route() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut file = sidecar.start(&finished("t", "c"), "before ").await;
    let (strict, lenient) = (
        server.get("/v1/output?task=t&follow=true").await,
        server.get("/v1/output?task=t&follow=true&gaps=skip").await,
    );
    assert_eq!(
        (strict.status().as_u16(), strict.headers()["sidelight-final"].as_bytes()),
        (200, &b"false"[..])
    );
    sidecar
        .output
        .commit(vec![file.gap(GapReason::Rotated, Some(3)), file.data("after"), file.end()])
        .await
        .unwrap();
    assert!(strict.bytes().await.is_err());
    assert_eq!(lenient.text().await.unwrap(), "before after");

    let known = server.get("/v1/output?task=t").await;
    assert_eq!(known.status(), 409);
    assert!(known.text().await.unwrap().contains("gaps=skip"));
    assert_eq!(server.get("/v1/output?task=t&offset=10").await.text().await.unwrap(), "after");
}

#[tokio::test]
async fn both_kinds_of_events_resume_after_their_last_id() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let (subscription, one_file) =
        ("/v1/output/events?task=t&lines=true", "/v1/output/read?task=t&follow=true");
    let (mut subscribed, mut reading) = (server.get(subscription).await, server.get(one_file).await);
    let mut file = sidecar.start(&running("t", "c"), "a\nb\n").await;
    let (line_id, line) = events(&mut subscribed, 2).await.remove(1);
    assert_eq!((&line["data"]["data"], &line["source"]["task_id"]), (&"YQo=".into(), &"t".into()));
    let (data_id, _) = events(&mut reading, 2).await.remove(1);

    sidecar.output.commit(vec![file.gap(GapReason::Truncated, None)]).await.unwrap();
    sidecar.start(&running("t", "retry"), "another run").await;
    let resumed = events(&mut resume(&server, subscription, &line_id).await, 2).await;
    assert_eq!(resumed[1].1["data"]["data"], "Ygo=");
    let resumed = events(&mut resume(&server, one_file, &data_id).await, 2).await;
    assert_eq!(
        (&resumed[0].1["start"]["source"]["container_id"], &resumed[1].1["gap"]["reason"]),
        (&"c".into(), &"TRUNCATED".into())
    );
    assert_eq!(resume(&server, one_file, "junk").await.status(), 400);
}

#[tokio::test]
async fn metrics_tell_what_came_in_what_was_lost_and_who_reads() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut file = sidecar.start(&running("t", "c"), "text").await;
    sidecar
        .output
        .commit(vec![file.compressed(&[0; 996]), file.gap(GapReason::Rotated, None)])
        .await
        .unwrap();
    let _reader = Call::begin(&server, following("t")).await.unwrap();
    let text = server.get("/metrics").await.text().await.unwrap();
    let stored = format!("stored_bytes {}", server.store().output_state().await.unwrap().bytes());
    for line in ["received_bytes_total 1000", "gaps_total{reason=\"rotated\"} 1", "readers 1", &stored] {
        assert!(text.contains(&format!("\nsidelight_output_{line}\n")), "{line} is not in {text}");
    }
}
