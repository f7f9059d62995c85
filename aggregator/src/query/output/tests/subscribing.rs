use sidelight_proto::ingest::v1::Label;
use sidelight_proto::v1::subscribe_output_response::Event;
use sidelight_proto::v1::{SubscribeOutputRequest, SubscribeOutputResponse};

use super::script::*;
use crate::jobs::output;

#[derive(Debug)]
pub(super) struct Subscriber {
    /// With the newest cursor.
    pub(super) request: SubscribeOutputRequest,
    stream: Streaming<SubscribeOutputResponse>,
}

impl Subscriber {
    pub(super) async fn begin(
        server: &TestServer,
        mut request: SubscribeOutputRequest,
    ) -> Result<Self, Status> {
        let mut stream = client(server).await.subscribe_output(request.clone()).await?.into_inner();
        let first = next(&mut stream).await?;
        assert_eq!(first.event, None);
        request.cursor = first.cursor;
        Ok(Self { request, stream })
    }

    /// The next event, with its task.
    pub(super) async fn next(&mut self) -> (String, Event) {
        for _heartbeat in 0..6 {
            let response = next(&mut self.stream).await.unwrap();
            self.request.cursor = response.cursor;
            if let Some(event) = response.event {
                return (response.source.unwrap_or_default().task_id, event);
            }
        }
        panic!("no event came");
    }

    pub(super) async fn expect(&mut self, events: &[&str]) {
        for expected in events {
            let found = match self.next().await {
                (task, Event::Data(data)) => format!("{task} {}", String::from_utf8_lossy(&data.data)),
                (task, Event::Gap(gap)) => {
                    format!("{task} {} {} {:?}", gap.reason().as_str_name(), gap.offset, gap.length)
                }
                (task, Event::End(end)) => format!("{task} end {}", end.complete),
            };
            assert_eq!(found, *expected);
        }
    }
}

pub(super) fn everything() -> SubscribeOutputRequest {
    SubscribeOutputRequest::default()
}

fn selecting(selector: Selector) -> SubscribeOutputRequest {
    SubscribeOutputRequest { selector: Some(selector), ..everything() }
}

#[tokio::test]
async fn every_kind_of_selector_hears_of_future_tasks_and_of_no_others() {
    let server = TestServer::start().await;
    let one = |value: &str| strings(&[value]);
    let mut subscribers = Vec::new();
    for selector in [
        Selector { framework: one("web"), ..Default::default() },
        Selector { framework: one("id-of-web"), ..Default::default() },
        Selector { role: one("role-of-web"), ..Default::default() },
        Selector { app: one("shop"), ..Default::default() },
        Selector { task: one("shop.1"), ..Default::default() },
        Selector { executor: one("shop.1"), ..Default::default() },
        Selector { run: one("c2"), ..Default::default() },
        Selector { agent: one("host-b"), ..Default::default() },
        Selector { label: one("team=x"), ..Default::default() },
    ] {
        subscribers.push(Subscriber::begin(&server, selecting(selector)).await.unwrap());
    }
    // It takes the other's id for its name.
    let impostor = RunRecord { framework_name: "id-of-web".into(), ..running("t", "c1") };
    let mut run = command_run("b", "web", "shop.1", "c2", now_ms());
    let (mut a, mut b) = (Sidecar::connect(&server, "a").await, Sidecar::connect(&server, "b").await);
    // The usage stream has named the run, but not yet its task.
    b.report(&[&RunRecord { tasks: vec![], role: String::new(), ..run.clone() }]).await;
    run.tasks[0].labels.push(Label::new("team", "x"));
    let (mut stderr, mut other) = (b.output.open(&run, "stderr").await, b.output.open(&run, "app.log").await);
    b.output.write(&mut stderr, "first").await;
    for subscriber in &mut subscribers {
        subscriber.expect(&["shop.1 first"]).await;
    }
    a.start(&impostor, "not theirs").await;
    b.output.commit(vec![other.data("not asked for"), stderr.data("second"), stderr.end()]).await.unwrap();
    for subscriber in &mut subscribers {
        subscriber.expect(&["shop.1 second", "shop.1 end true"]).await;
    }
}

#[tokio::test]
async fn a_filter_sees_whole_lines_however_they_were_cut_and_whenever_it_joined() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut file = sidecar.start(&running("t", "c"), "progress 1%\nprog").await;
    let request = SubscribeOutputRequest { filter: r"^progress \d+%$".into(), ..everything() };
    let mut subscriber = Subscriber::begin(&server, request).await.unwrap();
    seal(&server).await;
    let mut chunks =
        ["ress 2", "0%\r\nno progress 3%\nprogress 40%\nprogress 5"].map(|text| file.data(text)).to_vec();
    chunks.extend([file.gap(GapReason::Rotated, None), file.data("%\nprogress 100%"), file.end()]);
    sidecar.output.commit(chunks).await.unwrap();
    subscriber.expect(&["t progress 20%\r\n"]).await;
    let mut resumed = Subscriber::begin(&server, subscriber.request).await.unwrap();
    resumed.expect(&["t progress 40%\n", "t ROTATED 64 None", "t progress 100%", "t end false"]).await;
}

#[tokio::test]
async fn an_endless_line_comes_in_pieces_that_resume_exactly() {
    let server = TestServer::start().await;
    let mut request = Subscriber::begin(&server, SubscribeOutputRequest { lines: true, ..everything() })
        .await
        .unwrap()
        .request;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut file = sidecar.start(&running("t", "c"), "a\n").await;
    let mut chunks = [100_000, 1000, 300_000].map(|length| file.compressed(&vec![b'x'; length])).to_vec();
    chunks.push(file.data("\n"));
    sidecar.output.commit(chunks).await.unwrap();
    let piece = 128 << 10;
    for expected in
        [(0, 2), (2, piece), (2 + piece, piece), (2 + 2 * piece, piece), (2 + 3 * piece, 401_001 - 3 * piece)]
    {
        let mut subscriber = Subscriber::begin(&server, request).await.unwrap();
        let (_, Event::Data(data)) = subscriber.next().await else { panic!("not data") };
        assert_eq!((data.offset as usize, data.data.len()), expected);
        request = subscriber.request;
    }
}

#[tokio::test]
async fn a_large_chunk_comes_in_parts_that_resume_exactly() {
    let server = TestServer::start().await;
    let mut request = Subscriber::begin(&server, everything()).await.unwrap().request;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    sidecar.start(&running("t", "c"), &"x".repeat(150_000)).await;
    for expected in [(0, 65_536), (65_536, 65_536), (131_072, 18_928)] {
        let mut subscriber = Subscriber::begin(&server, request).await.unwrap();
        let (_, Event::Data(data)) = subscriber.next().await else { panic!("not data") };
        assert_eq!((data.offset, data.data.len()), expected);
        request = subscriber.request;
        seal(&server).await;
    }
}

#[tokio::test]
async fn since_starts_at_the_first_chunk_of_that_time_wherever_it_is_stored() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut file = sidecar.start(&running("t", "c"), "older").await;
    let older_ms = now_ms();
    let since = Some(from_ms(eventually(async || Some(now_ms()).filter(|now| *now > older_ms)).await));
    sidecar.output.write(&mut file, "newer").await;
    let request = SubscribeOutputRequest { since, ..everything() };
    Subscriber::begin(&server, request.clone()).await.unwrap().expect(&["t newer"]).await;
    seal(&server).await;
    Subscriber::begin(&server, request.clone()).await.unwrap().expect(&["t newer"]).await;
    output::expire_oldest(server.compactor()).await.unwrap();
    Subscriber::begin(&server, request).await.unwrap().expect(&["t EXPIRED 0 Some(10)"]).await;
}

#[tokio::test]
async fn a_search_of_a_live_file_ends_when_it_has_caught_up() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    sidecar.start(&running("t", "c"), "hay\nneedle\nhay\n").await;
    let (since, filter) = (Some(from_ms(0)), "needle".into());
    let request = SubscribeOutputRequest { since, filter, catch_up_only: true, ..everything() };
    let mut subscriber = Subscriber::begin(&server, request).await.unwrap();
    subscriber.expect(&["t needle\n"]).await;
    assert_eq!(next(&mut subscriber.stream).await.unwrap().event, None);
    assert_eq!(subscriber.stream.message().await.unwrap(), None);
}

#[tokio::test]
async fn a_reader_that_never_reads_holds_up_no_one_and_loses_nothing() {
    let server = TestServer::start().await;
    let mut slow = Subscriber::begin(&server, everything()).await.unwrap();
    let mut quick = Subscriber::begin(&server, selecting(task_selector("quiet"))).await.unwrap();
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut flood = sidecar.start(&running("flood", "c1"), "").await;
    // Far more than the connection's buffers hold.
    sidecar.output.commit((0..32).map(|_| flood.compressed(&[b'x'; 1 << 20])).collect()).await.unwrap();
    sidecar.output.commit((0..2500).map(|_| flood.data("y")).collect()).await.unwrap();
    sidecar.start(&running("quiet", "c2"), "heard").await;
    quick.expect(&["quiet heard"]).await;
    let mut offset = 0;
    while offset < flood.offset {
        let (_, Event::Data(data)) = slow.next().await else { panic!("not data") };
        assert_eq!(data.offset, offset);
        offset += data.data.len() as u64;
    }
    slow.expect(&["quiet heard"]).await;
}

#[tokio::test]
async fn a_cursor_or_filter_that_cannot_be_used_is_refused() {
    let (server, other) = (TestServer::start().await, TestServer::start().await);
    let foreign = Subscriber::begin(&other, everything()).await.unwrap().request.cursor;
    for (cursor, code, words) in [
        ("junk".into(), Code::InvalidArgument, "not a cursor"),
        (foreign, Code::FailedPrecondition, "another data directory"),
        (format!("{}.7", server.store().id()), Code::OutOfRange, "restored"),
    ] {
        assert_refused(
            Subscriber::begin(&server, SubscribeOutputRequest { cursor, ..everything() }).await,
            code,
            words,
        );
    }
    for filter in ["(".into(), "(a{1000}){1000}".into(), "a".repeat(5000)] {
        let outcome = Subscriber::begin(&server, SubscribeOutputRequest { filter, ..everything() }).await;
        assert_refused(outcome, Code::InvalidArgument, "the filter");
    }
}

/// A custom executor that has been given these tasks.
fn executor(task_ids: &[&str]) -> RunRecord {
    let tasks = task_ids.iter().flat_map(|id| running(id, "c").tasks).collect();
    RunRecord { kind: RunKind::Custom.into(), tasks, ..running("executor", "c") }
}

#[tokio::test]
async fn what_came_before_a_task_was_named_is_given_once_from_any_cursor() {
    let server = TestServer::start().await;
    let by_task = selecting(task_selector("late"));
    let mut cases = Vec::new();
    for (request, events) in [
        (
            by_task.clone(),
            &["late a\nb\nc", "late ROTATED 5 None", "late d\ne", "late f\n", "late end false"][..],
        ),
        (
            SubscribeOutputRequest { lines: true, ..by_task },
            &[
                "late a\n",
                "late b\n",
                "late c",
                "late ROTATED 5 None",
                "late d\n",
                "late ef\n",
                "late end false",
            ],
        ),
    ] {
        let subscriber = Subscriber::begin(&server, request).await.unwrap();
        cases.push((subscriber.request.clone(), subscriber, events));
    }
    let mut witness = Subscriber::begin(&server, everything()).await.unwrap();
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut file = sidecar.start(&executor(&["first"]), "a\nb\nc").await;
    sidecar.output.commit(vec![file.gap(GapReason::Rotated, None), file.data("d\ne")]).await.unwrap();
    witness.expect(&["first a\nb\nc", "first ROTATED 5 None", "first d\ne"]).await;
    sidecar.report(&[&executor(&["late", "later"])]).await;
    for (_, subscriber, events) in &mut cases {
        subscriber.expect(&events[..events.len() - 2]).await;
    }
    sidecar.report(&[&ended(executor(&["late"]), now_ms(), "TASK_FINISHED")]).await;
    sidecar.output.commit(vec![file.data("f\n"), file.end()]).await.unwrap();
    witness.expect(&[" f\n"]).await;
    seal(&server).await;
    for (mut request, mut subscriber, events) in cases {
        subscriber.expect(&events[events.len() - 2..]).await;
        for event in events {
            let mut resumed = Subscriber::begin(&server, request).await.unwrap();
            resumed.expect(&[event]).await;
            request = resumed.request;
        }
    }
}

#[tokio::test]
async fn a_task_that_is_named_after_its_executor_crashed_has_its_output_and_its_end() {
    let server = TestServer::start().await;
    let mut subscriber = Subscriber::begin(&server, selecting(task_selector("late"))).await.unwrap();
    let mut sidecar = Sidecar::connect(&server, "a").await;
    sidecar.archive(&executor(&[]), "last words").await;
    sidecar.report(&[&ended(executor(&["late"]), now_ms(), "TASK_FAILED")]).await;
    subscriber.expect(&["late last words", "late end true"]).await;
}

#[tokio::test]
async fn an_end_waits_for_the_state_that_its_task_ended_in() {
    let server = TestServer::start().await;
    let mut subscriber = Subscriber::begin(&server, everything()).await.unwrap();
    let (mut sidecar, run) = (Sidecar::connect(&server, "a").await, running("t", "c"));
    let mut file = sidecar.start(&run, "").await;
    sidecar.output.commit(vec![file.data("text"), file.end()]).await.unwrap();
    subscriber.expect(&["t text"]).await;
    sidecar.report(&[&ended(run, now_ms(), "TASK_FAILED")]).await;
    let (_, Event::End(end)) = subscriber.next().await else { panic!("not an end") };
    assert_eq!(end.task.unwrap().state, "TASK_FAILED");
}

#[tokio::test]
async fn a_task_is_heard_of_however_many_of_its_executors_tasks_ended_after_it() {
    let server = TestServer::start().await;
    let mut subscribers = Vec::new();
    for selector in [
        task_selector("first.1"),
        Selector { app: strings(&["first"]), ..Default::default() },
        Selector { label: strings(&["team=x"]), ..Default::default() },
    ] {
        let subscriber = Subscriber::begin(&server, selecting(selector)).await.unwrap();
        subscribers.push((subscriber.request.clone(), subscriber));
    }
    let mut stranger = Subscriber::begin(&server, selecting(task_selector("stranger"))).await.unwrap();
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut file = sidecar.start(&executor(&[]), "before").await;
    let later: Vec<_> = (0..150).map(|index| format!("later.{index}")).collect();
    let ids: Vec<_> = ["first.1"].into_iter().chain(later.iter().map(String::as_str)).collect();
    let mut run = ended(executor(&ids), now_ms(), "TASK_FINISHED");
    run.tasks[0].labels.push(Label::new("team", "x"));
    sidecar.report(&[&RunRecord { end: None, ..run.clone() }]).await;
    for (_, subscriber) in &mut subscribers {
        subscriber.expect(&["first.1 before"]).await;
    }
    sidecar.output.write(&mut file, "after").await;
    for (_, subscriber) in &mut subscribers {
        subscriber.expect(&["first.1 after"]).await;
    }
    sidecar.report(&[&run]).await;
    sidecar.output.end(&file).await;
    for (from_start, mut subscriber) in subscribers {
        let (_, Event::End(end)) = subscriber.next().await else { panic!("not an end") };
        assert_eq!(end.task.unwrap().task_id, "first.1");
        let mut catching_up = Subscriber::begin(&server, from_start).await.unwrap();
        catching_up.expect(&["first.1 before", "first.1 after", "first.1 end true"]).await;
    }
    sidecar.start(&running("stranger", "c2"), "its own").await;
    stranger.expect(&["stranger its own"]).await;
}

#[tokio::test]
async fn a_path_too_long_to_archive_is_reported_and_cannot_be_subscribed_to() {
    let server = TestServer::start().await;
    let (mut sidecar, run) = (Sidecar::connect(&server, "a").await, running("t", "c"));
    let path = "folder/".repeat(300) + "app.log";
    assert!(sidecar.output.ask_to_open(&run, &path, false).await.closed);
    let findings = crate::query::diagnosis::diagnose(&server.services().diagnosis, Default::default())
        .await
        .unwrap()
        .findings;
    let finding = findings.iter().find(|finding| finding.code == "output-path-refused").unwrap();
    assert_eq!(finding.hostname, "host-a");
    assert!(finding.problem.contains("2107 bytes") && finding.problem.contains("app.log"), "{finding:?}");
    let request = SubscribeOutputRequest { file: vec![path], ..everything() };
    assert_refused(Subscriber::begin(&server, request).await, Code::InvalidArgument, "2048");
}
