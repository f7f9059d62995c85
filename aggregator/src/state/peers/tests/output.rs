//! Output and sandboxes of a sidecar that is connected to another aggregator.

use sidelight_proto::v1::subscribe_output_response::Event;
use sidelight_proto::v1::{FileInfo, ListFilesRequest, SubscribeOutputRequest, SubscribeOutputResponse};

use super::*;

async fn subscribe(server: &TestServer, task_id: &str, cursor: String) -> Streaming<SubscribeOutputResponse> {
    let request =
        SubscribeOutputRequest { selector: Some(task_selector(task_id)), cursor, ..Default::default() };
    let mut responses = client(server).await.subscribe_output(request).await.unwrap().into_inner();
    assert_eq!(next(&mut responses).await.unwrap().event, None);
    responses
}

/// The next data, and the cursor after it.
async fn next_data(responses: &mut Streaming<SubscribeOutputResponse>) -> (String, String) {
    loop {
        let response = next(responses).await.unwrap();
        if let Some(Event::Data(data)) = response.event {
            return (String::from_utf8(data.data.into()).unwrap(), response.cursor);
        }
    }
}

fn listing(page_token: String) -> ListFilesRequest {
    ListFilesRequest { selector: Some(task_selector("web")), page_token, ..Default::default() }
}

fn one_file(name: String) -> Answer {
    Answer::Listing(Listing { files: vec![FileInfo { path: name, ..Default::default() }], more: true })
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn a_read_waits_for_a_run_elsewhere_and_follows_it_to_its_end() {
    let [a, b] = aggregators(|_| {}).await;
    let mut call = Call::begin(&b, following("web")).await.unwrap();
    let (mut sidecar, run) = (Sidecar::connect(&a, "a").await, running("web", "c1"));
    let mut file = sidecar.start(&run, "one\n").await;
    call.expect("one\n").await;
    sidecar.output.write(&mut file, "two\n").await;
    call.expect("one\ntwo\n").await;
    sidecar.report(&[&ended(run, now_ms(), "TASK_FAILED")]).await;
    sidecar.output.end(&file).await;
    let call = call.finish().await.unwrap();
    assert_eq!(call.outcome(), ("one\ntwo\n", EndReason::RunEnded, true));
    assert_eq!(call.end.task.unwrap().state, "TASK_FAILED");
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn a_cursor_from_one_aggregator_resumes_exactly_at_another() {
    let [a, b, c] = aggregators(|_| {}).await;
    let mut responses = subscribe(&b, "web", String::new()).await;
    let mut sidecar = Sidecar::connect(&a, "a").await;
    let mut file = sidecar.start(&running("web", "c1"), "0").await;
    for (turn, server) in [&c, &a, &b, &c].into_iter().enumerate() {
        let (text, cursor) = next_data(&mut responses).await;
        assert_eq!(text, turn.to_string());
        sidecar.output.write(&mut file, (turn + 1).to_string()).await;
        responses = subscribe(server, "web", cursor).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn a_subscriber_gets_a_task_that_joined_a_run_it_had_passed_over() {
    let [a, b] = aggregators(|_| {}).await;
    let (mut of_first, mut of_second) =
        (subscribe(&b, "first", String::new()).await, subscribe(&b, "second", String::new()).await);
    let (mut sidecar, mut run) = (Sidecar::connect(&a, "a").await, running("first", "c1"));
    let mut stdout = sidecar.start(&run, "").await;
    assert!(next_is_quiet(&mut of_first).await);
    run.tasks.push(task("second", now_ms()));
    sidecar.report(&[&run]).await;
    sidecar.output.write(&mut stdout, "for both\n").await;
    assert_eq!(next_data(&mut of_second).await.0, "for both\n");
    assert_eq!(next_data(&mut of_first).await.0, "for both\n");
}

async fn next_is_quiet(responses: &mut Streaming<SubscribeOutputResponse>) -> bool {
    tokio::time::timeout(Duration::from_millis(300), next_data(responses)).await.is_err()
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn listings_and_refusals_are_relayed_and_leave_no_rows() {
    let [a, b, c] = aggregators(|_| {}).await;
    let mut sidecar = Sidecar::connect(&a, "a").await;
    sidecar.report(&[&running("web", "c1")]).await;
    let answer = |request: &SandboxRequest| match &request.action {
        Some(Action::List(list)) if list.after.len() < 2 => one_file(format!("{}x", list.after)),
        _ => Answer::Refusal(Refusal { code: Code::PermissionDenied.into(), message: "switched off".into() }),
    };
    let pages = async {
        let mut token = String::new();
        for (server, name) in [(&b, "x"), (&c, "xx")] {
            let page = client(server).await.list_files(listing(token)).await.unwrap().into_inner();
            assert_eq!(page.files[0].path, name);
            token = page.next_page_token;
        }
        client(&b).await.list_files(listing(token)).await
    };
    assert_refused(sidecar.output.serving(answer, pages).await, Code::PermissionDenied, "switched off");
    eventually(async || (a.store().count_rows("relays").await == 0).then_some(())).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn a_request_follows_a_sidecar_that_moves_and_its_older_stream_is_closed() {
    let [a, b, c] = aggregators(|_| {}).await;
    let mut older = Sidecar::connect(&a, "a").await;
    older.report(&[&running("web", "c1")]).await;
    let mut asker = client(&c).await;
    let page = tokio::spawn(async move { asker.list_files(listing(String::new())).await });
    older.output.request().await;

    let mut newer = OutputStream::connect(&b, identity("a")).await;
    let page = newer.serving(|_| one_file("found".into()), page).await.unwrap().unwrap();
    assert_eq!(page.get_ref().files[0].path, "found");
    assert_refused(older.output.next().await, Code::Aborted, "another sidecar");

    drop(newer);
    eventually(async || (!c.compactor().output.links.is_connected(1)).then_some(())).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn an_older_stream_commits_nothing_once_a_newer_one_has_begun_elsewhere() {
    let [a, b] = aggregators(|_| {}).await;
    let (mut older, run) = (Sidecar::connect(&a, "a").await, running("web", "c1"));
    let mut file = older.start(&run, "once\n").await;
    let mut newer = Sidecar::connect(&b, "a").await;
    assert_refused(older.output.commit(vec![file.data("stale\n")]).await, Code::Aborted, "another sidecar");
    assert_refused(
        older.usage.send_batch(batch(now_ms(), vec![], vec![])).await,
        Code::Aborted,
        "another sidecar",
    );
    assert_eq!(newer.output.open(&run, "stdout").await.offset, 5);
}
