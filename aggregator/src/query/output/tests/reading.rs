use std::time::Duration;

use super::script::*;

fn from(from: From) -> ReadOutputRequest {
    ReadOutputRequest { from: Some(from), ..of_task("t") }
}

fn custom_executor(tasks: Vec<TaskRecord>) -> RunRecord {
    RunRecord {
        kind: RunKind::Custom.into(),
        tasks,
        ..command_run("a", "batch", "worker", "c", now_ms() - 60_000)
    }
}

fn finished_task(task_id: &str, at_ms: i64) -> TaskRecord {
    TaskRecord { state: "TASK_FINISHED".into(), ended_at_ms: at_ms, ..task(task_id, at_ms - 1) }
}

#[tokio::test]
async fn a_follower_from_before_the_launch_gets_the_bytes_after_the_status_and_then_the_state() {
    let server = TestServer::start().await;
    let mut call = Call::begin(&server, following("t")).await.unwrap();
    let (mut sidecar, run) = (Sidecar::connect(&server, "a").await, running("t", "c"));
    let mut file = sidecar.start(&run, "hello\n").await;
    call.expect("hello\n").await;

    let mut done = ended(run, now_ms(), "TASK_FAILED");
    done.tasks[0].exit_code = Some(3);
    sidecar.report(&[&done]).await;
    assert_eq!(read(&server, of_task("t")).await.outcome(), ("hello\n", EndReason::MoreMayFollow, false));
    sidecar.output.commit(vec![file.data("after the status\n"), file.end()]).await.unwrap();
    let call = call.finish().await.unwrap();
    assert_eq!(call.outcome(), ("hello\nafter the status\n", EndReason::RunEnded, true));
    let task = call.end.task.unwrap();
    assert_eq!((&*task.state, task.exit_code), ("TASK_FAILED", Some(3)));
}

#[tokio::test]
async fn the_end_waits_for_a_state_that_comes_after_the_last_byte() {
    let server = TestServer::start().await;
    let (mut sidecar, run) = (Sidecar::connect(&server, "a").await, running("t", "c"));
    sidecar.archive(&run, "all").await;
    let mut call = Call::begin(&server, following("t")).await.unwrap();
    call.expect("all").await;
    sidecar.report(&[&ended(run, now_ms(), "TASK_FINISHED")]).await;
    assert_eq!(call.finish().await.unwrap().end.task.unwrap().state, "TASK_FINISHED");
}

#[tokio::test]
async fn a_finished_run_whose_first_bytes_are_on_their_way_says_so() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    sidecar.report(&[&finished("t", "c")]).await;
    assert_eq!(read(&server, of_task("t")).await.outcome(), ("", EndReason::MoreMayFollow, false));
}

#[tokio::test]
async fn history_joins_the_live_stream_with_no_gap_or_repeat() {
    let server = TestServer::start().await;
    let (mut sidecar, run) = (Sidecar::connect(&server, "a").await, finished("t", "c"));
    let mut file = sidecar.start(&run, "0\n").await;
    let (mut calls, mut text) = (Vec::new(), "0\n".to_owned());
    for line in 1..=30 {
        // More followers than any small limit would allow, each joining at another point.
        calls.push(Call::begin(&server, following("t")).await.unwrap());
        sidecar.output.write(&mut file, format!("{line}\n")).await;
        text += &format!("{line}\n");
        if line % 7 == 0 {
            seal(&server).await;
        }
    }
    sidecar.output.end(&file).await;
    for call in calls {
        assert_eq!(call.finish().await.unwrap().outcome(), (&*text, EndReason::RunEnded, true));
    }
}

#[tokio::test]
async fn a_silent_agent_or_a_shutdown_is_an_error_and_never_an_end() {
    let server = TestServer::with(|config| config.output.agent_patience = Duration::from_millis(100)).await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    sidecar.start(&running("t", "c"), "so far").await;
    let mut call = Call::begin(&server, following("t")).await.unwrap();
    call.expect("so far").await;
    drop(sidecar);
    assert_refused(call.finish().await, Code::Unavailable, "\"host-a\" has fallen silent");

    let waiting = Call::begin(&server, following("unborn")).await.unwrap();
    let (_server, outcome) = tokio::join!(server.restart(), waiting.finish());
    assert_refused(outcome, Code::Unavailable, "shutting down");
}

#[tokio::test]
async fn reading_starts_at_an_offset_or_the_last_lines_or_bytes() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut file = sidecar.start(&finished("t", "c"), "one\ntw").await;
    seal(&server).await;
    let chunks = vec![
        file.compressed(b"o\n\n"),
        file.gap(GapReason::Rotated, Some(1 << 40)),
        file.data("x\n€\n"),
        file.end(),
    ];
    sidecar.output.commit(chunks).await.unwrap();
    let size = file.offset;
    for (start, bytes, gap_length) in [
        (From::Offset(5), "wo\n\nx\n€\n".as_bytes(), Some(1 << 40)),
        (From::Offset(size - 8), "x\n€\n".as_bytes(), Some(2)),
        (From::Offset(size), b"", None),
        (From::TailBytes(3), b"\x82\xac\n", None),
        (From::TailBytes(u64::MAX), "one\ntwo\n\nx\n€\n".as_bytes(), Some(1 << 40)),
        (From::TailLines(0), b"", None),
        (From::TailLines(1), "€\n".as_bytes(), None),
        (From::TailLines(2), "x\n€\n".as_bytes(), Some(1 << 40)),
        (From::TailLines(4), "two\n\nx\n€\n".as_bytes(), Some(1 << 40)),
        (From::TailLines(99), "one\ntwo\n\nx\n€\n".as_bytes(), Some(1 << 40)),
    ] {
        let call = read(&server, from(start)).await;
        assert_eq!(
            (&call.bytes[..], call.gaps.first().and_then(|gap| gap.length)),
            (bytes, gap_length),
            "{start:?}"
        );
        assert_eq!((call.end.offset, call.end.complete), (size, gap_length.is_none()));
    }
    assert_refused(try_read(&server, from(From::Offset(size + 1))).await, Code::OutOfRange, "past the end");
}

#[tokio::test]
async fn the_last_line_is_found_however_long_it_is() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut file = sidecar.start(&finished("t", "c"), "first\n").await;
    let mut chunks: Vec<_> = (0..5).map(|_| file.compressed(&[b'x'; 1 << 20])).collect();
    chunks.push(file.end());
    sidecar.output.commit(chunks).await.unwrap();
    let call = read(&server, from(From::TailLines(1))).await;
    assert_eq!((call.start.offset, call.bytes.len()), (6, 5 << 20));
}

#[tokio::test]
async fn a_shared_file_ends_once_the_sidecar_finds_it_quiet_after_the_task() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut file =
        sidecar.start(&custom_executor(vec![task("t", now_ms()), task("other", now_ms())]), "both ").await;
    let mut call = Call::begin(&server, following("t")).await.unwrap();
    call.expect("both ").await;
    assert!(call.start.source.as_ref().unwrap().shared);
    sidecar.report(&[&custom_executor(vec![finished_task("t", now_ms())])]).await;

    // However long the sidecar takes to ship what is in the file, the end waits for it.
    let flush = sidecar.output.request().await;
    assert_eq!((&*flush.path, &flush.action), ("stdout", &Some(Action::Flush(true))));
    sidecar.output.write(&mut file, "and the rest").await;
    sidecar.output.answer(&flush, Answer::Flushed(file.offset)).await;
    let call = sidecar.output.serving(|_| Answer::Flushed(file.offset), call.finish()).await.unwrap();
    assert_eq!(call.outcome(), ("both and the rest", EndReason::TaskEnded, true));
    assert_eq!(call.end.task.unwrap().state, "TASK_FINISHED");
    assert_eq!(read(&server, of_task("other")).await.end.reason(), EndReason::MoreMayFollow);
}

#[tokio::test]
async fn a_task_that_ended_hundreds_of_tasks_ago_is_still_found_in_its_executor() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let tasks = (0..300).map(|number| finished_task(&format!("t{number}"), now_ms() - 50_000)).collect();
    sidecar.start(&custom_executor(tasks), "log").await;
    for request in [of_task("t0"), following("t0")] {
        let call = sidecar.output.serving(|_| Answer::Flushed(3), read(&server, request)).await;
        assert_eq!(call.outcome(), ("log", EndReason::TaskEnded, true));
        assert_eq!(call.end.task.unwrap().task_id, "t0");
    }
}

#[tokio::test]
async fn readers_past_the_limit_are_refused_until_one_leaves() {
    let server = TestServer::with(|config| config.output.max_readers = 1).await;
    let waiting = Call::begin(&server, following("t")).await.unwrap();
    assert_refused(try_read(&server, of_task("t")).await, Code::ResourceExhausted, "--output-max-readers");
    drop(waiting);
    eventually(async || try_read(&server, of_task("t")).await.ok()).await;
}
