//! `sidelight logs` against scripted streams.

use rustix::process::Signal;
use sidelight_proto::v1::{
    read_output_request::From, read_output_response::Event,
    subscribe_output_response::Event as SubscribeEvent, *,
};
use tokio::io::{AsyncReadExt, BufReader};

use crate::commands::{
    mock::{Mock, MockServer, Script, listen, run_of},
    support::{finish, read_until, run, sidelight, signal, with_timeout},
};

fn source(task: &str, file: &str) -> Option<Source> {
    Some(Source {
        container_id: format!("run-of-{task}"),
        task_id: task.into(),
        file: file.into(),
        ..Default::default()
    })
}

fn start(offset: u64) -> Event {
    Event::Start(Start { source: source("web", "stdout"), offset, size: 0 })
}

fn data(offset: u64, bytes: &'static [u8]) -> Event {
    Event::Data(Data { offset, data: bytes.into() })
}

fn end(reason: EndReason) -> Event {
    Event::End(End { reason: reason.into(), complete: reason == EndReason::RunEnded, ..Default::default() })
}

async fn serve(calls: &[&[Event]]) -> MockServer {
    let call = |events: &&[Event]| {
        events.iter().map(|event| Ok(ReadOutputResponse { event: Some(event.clone()) })).collect()
    };
    let reads = Script::new(calls.iter().map(call).collect::<Vec<_>>());
    Mock { runs: ["web", "web-2", "worker-1", "worker-2"].map(run_of).into(), reads, ..Default::default() }
        .serve()
        .await
}

#[tokio::test]
async fn output_is_written_byte_for_byte() {
    let server =
        serve(&[&[start(0), data(0, b"\xff\0\x1b[31m"), data(7, b"\r"), end(EndReason::RunEnded)]]).await;
    let outcome = run(&server.address, "logs web").await.exited(0);
    assert_eq!((outcome.bytes.as_slice(), outcome.stderr.as_str()), (&b"\xff\0\x1b[31m\r"[..], ""));
}

#[tokio::test]
async fn a_cut_connection_resumes_the_same_run_after_the_last_byte_and_keeps_the_gap() {
    let gap = Event::Gap(Gap { offset: 2, reason: GapReason::Rotated.into(), length: Some(8) });
    let first = [start(0), data(0, b"a\n"), gap, data(10, b"b\n")];
    let server = serve(&[&first, &[start(12), data(12, b"c\n"), end(EndReason::RunEnded)]]).await;
    let mut child = sidelight(&server.address, "logs -f web --at 1m --tail 5").spawn().unwrap();
    let mut stdout = BufReader::new(child.stdout.take().unwrap());
    let mut text = read_until(&mut stdout, "b").await;
    server.cut_connections();
    with_timeout(stdout.read_to_string(&mut text)).await.unwrap();

    assert_eq!(text, "a\nb\nc\n");
    assert!(finish(child).await.exited(6).stderr.contains("8 bytes missing at offset 2: log rotation"));
    let resumed = &server.mock.reads.requests()[1];
    assert_eq!((resumed.from, resumed.at), (Some(From::Offset(12)), None));
    assert_eq!(resumed.selector.as_ref().unwrap().run, ["run-of-web"]);
}

#[tokio::test]
async fn a_silent_agent_ends_in_an_error_that_says_how_to_go_on() {
    let server = serve(&[&[start(0), data(0, b"a\n")]]).await;
    let mut child = sidelight(&server.address, "logs -f web --retry-for 300ms").spawn().unwrap();
    let mut stdout = BufReader::new(child.stdout.take().unwrap());
    read_until(&mut stdout, "a").await;
    server.cut_connections();
    assert!(finish(child).await.exited(3).stderr.contains("--run run-of-web --offset 2"));
}

#[tokio::test]
async fn a_task_that_never_appears_is_not_found() {
    let server = serve(&[&[end(EndReason::NeverSeen)]]).await;
    assert!(run(&server.address, "logs -f later --wait 2s").await.exited(4).stderr.contains("within 2s"));
    assert_eq!(server.mock.reads.requests()[0].selector.as_ref().unwrap().task, ["later"]);
}

#[tokio::test]
async fn an_exact_id_beats_a_prefix_and_a_unique_prefix_is_completed() {
    let events = [start(0), end(EndReason::RunEnded)];
    let server = serve(&[&events, &events, &events]).await;
    for args in ["logs web", "logs web-", "logs web- --exact"] {
        run(&server.address, args).await.exited(0);
    }
    let asked: Vec<_> =
        server.mock.reads.requests().into_iter().flat_map(|request| request.selector.unwrap().task).collect();
    assert_eq!(asked, ["web", "web-2", "web-"]);
}

#[tokio::test]
async fn an_ambiguous_prefix_lists_the_candidates() {
    let server = serve(&[]).await;
    let stderr = run(&server.address, "logs work").await.exited(5).stderr;
    assert!(
        stderr.contains("worker-1") && stderr.contains("worker-2") && !stderr.contains("web"),
        "{stderr}"
    );
}

#[tokio::test]
async fn following_ends_quietly_when_its_reader_leaves() {
    let server = serve(&[&[start(0), data(0, b"a\n")]]).await;
    let mut child = sidelight(&server.address, "logs -f web").spawn().unwrap();
    read_until(&mut BufReader::new(child.stdout.take().unwrap()), "a").await;
    assert_eq!(finish(child).await.exited(0).stderr, "");
}

#[tokio::test]
async fn many_tasks_are_prefixed_and_resume_at_the_cursor() {
    let message = |cursor: &str, source, event| {
        Ok(SubscribeOutputResponse { cursor: cursor.into(), source, event: Some(event), time: None })
    };
    let line = |text: &'static str| SubscribeEvent::Data(Data { offset: 0, data: text.into() });
    let subscriptions = Script::new([
        vec![message("c1", source("a", "stdout"), line("one\n"))],
        vec![
            message("c2", source("b", "stdout"), SubscribeEvent::Gap(Gap::default())),
            message("c3", source("b", "stderr"), line("two")),
        ],
    ]);
    let server = Mock { subscriptions, ..Default::default() }.serve().await;
    let mut child = sidelight(&server.address, "logs -f --framework f --grep o --since 1h").spawn().unwrap();
    let mut stdout = BufReader::new(child.stdout.take().unwrap());
    assert_eq!(read_until(&mut stdout, "one").await, "a | one\n");
    server.cut_connections();
    assert_eq!(read_until(&mut stdout, "two").await, "b stderr | two\n");
    signal(&child, Signal::INT);

    assert!(finish(child).await.exited(6).stderr.contains("b stdout: an unknown number of bytes missing"));
    let resumed = &server.mock.subscriptions.requests()[1];
    assert_eq!((resumed.cursor.as_str(), resumed.since, resumed.filter.as_str()), ("c1", None, "o"));
}

#[tokio::test]
async fn a_list_of_aggregators_is_tried_past_dead_and_paused_ones() {
    let server = serve(&[&[start(0), data(0, b"a\n"), end(EndReason::RunEnded)]]).await;
    let (paused, dead) = (listen().await, tokio::net::TcpSocket::new_v4().unwrap());
    dead.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let [paused, dead] = [paused.local_addr().unwrap(), dead.local_addr().unwrap()];
    assert_eq!(run(&format!("{dead},{paused},{}", server.address), "logs web").await.exited(0).stdout, "a\n");
    let stderr = run(&format!("{dead},{dead}"), "logs web").await.exited(3).stderr;
    assert!(stderr.contains(&format!("nothing is listening at http://{dead}, http://{dead}")), "{stderr}");
}
