use std::sync::atomic::{AtomicU16, Ordering};

use axum::http::{HeaderMap, StatusCode};
use serde_json::Value;
use sidelight_proto::v1::{Cause, EventType, Outcome, Task};
use tempfile::NamedTempFile;
use tokio::sync::mpsc;

use super::*;
use crate::testing::*;

fn file_with(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

/// Answers with `status`, and passes on each request's signature and body.
struct Receiver {
    url: String,
    status: Arc<AtomicU16>,
    requests: mpsc::UnboundedReceiver<(String, String)>,
}

impl Receiver {
    async fn start(status: u16) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, (sender, requests)) =
            (format!("http://{}/s3cret", listener.local_addr().unwrap()), mpsc::unbounded_channel());
        let status = Arc::new(AtomicU16::new(status));
        let answer = status.clone();
        let receive = async move |headers: HeaderMap, body: String| {
            let status = StatusCode::from_u16(answer.load(Ordering::Relaxed)).unwrap();
            let _ = sender.send((headers["sidelight-signature"].to_str().unwrap().to_owned(), body));
            (status, [("location", "/elsewhere")])
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(receive)).into_future());
        Self { url, status, requests }
    }

    /// The id and the task of each event in the next request, whose signature must be right.
    async fn next(&mut self) -> Vec<(String, String)> {
        let (signature, body) =
            tokio::time::timeout(Duration::from_secs(60), self.requests.recv()).await.unwrap().unwrap();
        let seconds = signature[2..].split(',').next().unwrap().parse().unwrap();
        assert_eq!(signature, payload::signature("key", seconds, &body));
        let body: Value = serde_json::from_str(&body).unwrap();
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        body["events"]
            .as_array()
            .unwrap()
            .iter()
            .map(|event| (text(&event["id"]), text(&event["task"]["task_id"])))
            .collect()
    }
}

#[tokio::test]
async fn a_failing_webhook_is_reported_holds_up_no_other_and_gets_its_events_after_a_restart() {
    let (mut good, mut bad) = (Receiver::start(204).await, Receiver::start(307).await);
    let table = |name: &str, url: &str| {
        format!(
            "[{name}]\nurl = \"{url}\"\nsecret = \"key\"\nframework = \"batch\"\nmax_requests_per_minute = 6000\n"
        )
    };
    let file = file_with(&(table("good", &good.url) + &table("bad", &bad.url)));
    let server = TestServer::with(|config| config.webhooks_file = Some(file.path().into())).await;
    eventually(async || (server.store().count_rows("webhook_positions").await == 2).then_some(())).await;
    let end = |framework, id, state| ended(command_run("s0", framework, id, id, now_ms()), now_ms(), state);
    let runs = vec![
        end("batch", "fine", "TASK_FINISHED"),
        end("shop", "other", "TASK_ERROR"),
        end("batch", "a", "TASK_ERROR"),
    ];
    server.sidecar("s0").await.send(now_ms(), runs, vec![]).await;
    let first = good.next().await;
    assert_eq!((first.len(), &*first[0].1), (1, "a"));
    assert_eq!(bad.next().await, first);
    let findings = eventually(async || {
        Some(server.json("/v1/diagnosis").await["findings"].to_string())
            .filter(|text| text.contains("webhook-failing"))
    })
    .await;
    assert!(findings.contains("redirects are not followed") && !findings.contains("s3cret"), "{findings}");
    server.sidecar("s0").await.send(now_ms(), vec![end("batch", "b", "TASK_ERROR")], vec![]).await;
    let second = good.next().await;
    assert_eq!((second.len(), &*second[0].1), (1, "b"));

    let _server = server.restart().await;
    bad.status.store(200, Ordering::Relaxed);
    while bad.next().await != [first[0].clone(), second[0].clone()] {}
}

#[test]
fn the_signature_is_hmac_sha256_of_the_time_and_the_body() {
    // From `printf '1700000000.{}' | openssl dgst -sha256 -hmac key`.
    assert_eq!(
        payload::signature("key", 1_700_000_000, "{}"),
        "t=1700000000,sha256=9d713ed406bb7076d4123f0dc2c39d2df5c654ed4b0cd56b52c8b4c940bd63ae"
    );
}

#[test]
fn a_burst_is_one_message_for_slack_in_which_a_task_s_text_stays_text() {
    let hooks =
        load(file_with("[chat]\nurl = \"https://example.org/x\"\nformat = \"Slack\"").path()).unwrap();
    let event = RunEvent {
        r#type: EventType::RunEnded.into(),
        task: Some(Task { task_id: "<!channel>\nb".into(), ..Task::default() }),
        outcome: Some(Outcome {
            cause: Cause::ExitCode.into(),
            failed: true,
            summary: "<http://x|a&b>".into(),
            signal: None,
        }),
        ..RunEvent::default()
    };
    let (body, taken) = payload::body(&hooks[0], &vec![event; 500]).unwrap();
    let body: Value = serde_json::from_str(&body).unwrap();
    let lines: Vec<_> = body["text"].as_str().unwrap().lines().collect();
    assert_eq!((taken, lines.len(), &body["mrkdwn"], hooks[0].pause.as_secs()), (500, 11, &false.into(), 10));
    assert_eq!(lines[0], "Task &lt;!channel&gt; b (, on ) failed. &lt;http://x|a&amp;b&gt;");
    assert!(lines[10].starts_with("And 490 more: 490 exit_code."), "{}", lines[10]);
}

#[test]
fn a_mistake_in_the_file_names_its_line_and_no_secret() {
    let head = "[a]\nurl = \"https://example.org/s3cret\"\n";
    for (text, expected) in [
        ("url = \"https://example.org/s3cret\"".to_owned(), "line 1: expected a table such as"),
        ("[a]\nurl = \"example.org/s3cret\"".to_owned(), "line 2: url must be a URL"),
        ("# none yet".to_owned(), "it has 0 webhooks"),
        (head.to_owned(), "line 1: this webhook has no secret"),
        (format!("{head}secret = s3cret"), "line 3"),
        (
            format!("{head}secret = \"s3cret\"\ncause = [\"signal\", \"oom\"]"),
            "line 4: cause: \"oom\" is not known; the choices are succeeded,",
        ),
        (format!("{head}secret = \"s3cret\"\napps = \"web\""), "line 4: unknown field `apps`"),
        (format!("{head}secret = \"s3cret\"\napp = \"\""), "app is empty"),
    ] {
        let message = load(file_with(&text).path()).err().unwrap().to_string();
        assert!(message.contains(expected) && !message.contains("s3cret"), "{message}");
    }
}
