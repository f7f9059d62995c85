use std::time::Duration;

use super::script::*;

fn status(task_id: &str, state: &str, at_ms: i64) -> ReadOutputRequest {
    let selector = Selector { agent: strings(&["a"]), ..task_selector(task_id) };
    ReadOutputRequest {
        selector: Some(selector),
        at: Some(from_ms(at_ms)),
        state: state.into(),
        ..following(task_id)
    }
}

fn attempt(container_id: &str, started_ms: i64, ended_ms: i64, state: &str) -> RunRecord {
    ended(command_run("a", "batch", "retried", container_id, started_ms), ended_ms, state)
}

fn selecting(selector: Selector) -> ReadOutputRequest {
    ReadOutputRequest { selector: Some(selector), ..Default::default() }
}

#[tokio::test]
async fn each_attempt_of_a_reused_task_id_has_its_own_output() {
    let server = TestServer::start().await;
    let (mut sidecar, t) = (Sidecar::connect(&server, "a").await, now_ms() - 60_000);
    sidecar.archive(&attempt("c1", t, t + 1000, "TASK_FAILED"), "first try").await;
    sidecar.archive(&attempt("c2", t + 1500, t + 2000, "TASK_FINISHED"), "second try").await;

    let by_run = selecting(Selector { run: strings(&["c1"]), ..task_selector("retried") });
    let after = |ms| ReadOutputRequest { started_after: Some(from_ms(ms)), ..of_task("retried") };
    for (request, text) in [
        (of_task("retried"), "second try"),
        (by_run, "first try"),
        (status("retried", "TASK_RUNNING", t + 10), "first try"),
        (status("retried", "TASK_FAILED", t + 1000), "first try"),
        // As for a crashed executor, whose status the agent makes after the run has ended.
        (status("retried", "TASK_FAILED", t + 1400), "first try"),
        (status("retried", "TASK_STAGING", t + 1400), "second try"),
        (status("retried", "TASK_FINISHED", t + 2000), "second try"),
        (after(t - 1), "first try"),
        (after(t), "second try"),
    ] {
        assert_eq!(read(&server, request.clone()).await.text(), text, "{request:?}");
    }
}

#[tokio::test]
async fn a_call_that_outruns_the_sidecar_waits_for_the_right_attempt() {
    let server = TestServer::start().await;
    let (mut sidecar, t) = (Sidecar::connect(&server, "a").await, now_ms());
    sidecar.archive(&attempt("c1", t - 100, t, "TASK_FAILED"), "first try").await;
    sidecar.usage.send(t + 1, vec![], vec![]).await;
    let named = status("retried", "TASK_FAILED", t + 900);
    let next = ReadOutputRequest { started_after: Some(from_ms(t)), ..following("retried") };
    let calls = [Call::begin(&server, named).await.unwrap(), Call::begin(&server, next).await.unwrap()];

    // A call that did not wait would have answered within these round trips.
    for _ in 0..5 {
        assert_eq!(read(&server, of_task("retried")).await.text(), "first try");
    }
    let second = attempt("c2", t + 500, t + 800, "TASK_FAILED");
    let mut file = sidecar.output.open(&second, "stdout").await;
    sidecar.output.commit(vec![file.data("second try"), file.end()]).await.unwrap();
    sidecar.usage.send(t + 1000, vec![second], vec![]).await;
    for call in calls {
        assert_eq!(call.finish().await.unwrap().outcome(), ("second try", EndReason::RunEnded, true));
    }
}

#[tokio::test]
async fn a_crash_known_only_by_its_last_status_is_found_however_its_time_is_rounded() {
    let server = TestServer::start().await;
    let (mut sidecar, t) = (Sidecar::connect(&server, "a").await, now_ms() - 60_000);
    for (id, ended_ms) in [("c1", t + 1000), ("c2", t + 2000), ("c3", t + 3000)] {
        let mut run = attempt(id, ended_ms - 500, ended_ms, "TASK_FAILED");
        (run.kind, run.tasks[0].started_at_ms) = (RunKind::Custom.into(), ended_ms);
        sidecar.archive(&run, id).await;
    }
    for at_ms in t + 1999..=t + 2001 {
        assert_eq!(read(&server, status("retried", "TASK_FAILED", at_ms)).await.text(), "c2");
    }
}

#[tokio::test]
async fn a_run_that_ended_long_before_the_status_is_never_picked() {
    let server = TestServer::start().await;
    let (mut sidecar, t) = (Sidecar::connect(&server, "a").await, now_ms() - 60_000);
    sidecar.archive(&attempt("c1", t, t + 1000, "TASK_FAILED"), "long ago").await;
    for (state, at_ms) in
        [("TASK_FINISHED", t + 30_000), ("TASK_LOST", t + 30_000), ("TASK_FINISHED", t + 1200)]
    {
        assert_refused(
            try_read(&server, status("retried", state, at_ms)).await,
            Code::NotFound,
            "run \"c1\"",
        );
    }
    let failed_early = read(&server, status("retried", "TASK_FAILED", t + 30_000)).await;
    assert_eq!(failed_early.outcome(), ("", EndReason::NeverLaunched, true));
}

#[tokio::test]
async fn a_task_without_a_run_is_said_to_have_never_launched_only_when_that_is_known() {
    let server = TestServer::start().await;
    let refused = read(&server, ReadOutputRequest { state: "TASK_ERROR".into(), ..following("t") }).await;
    assert_eq!(refused.outcome(), ("", EndReason::NeverLaunched, true));
    assert_eq!(refused.end.task.unwrap().state, "TASK_ERROR");

    let (mut sidecar, t) = (Sidecar::connect(&server, "a").await, now_ms() - 1000);
    sidecar.report(&[]).await;
    for (request, reason) in [
        (status("t", "TASK_KILLED", t), EndReason::NeverLaunched),
        (status("t", "TASK_KILLED", t - 3_600_000), EndReason::NeverSeen),
        (status("t", "TASK_FINISHED", t), EndReason::NeverSeen),
        (status("t", "TASK_LOST", t), EndReason::NeverSeen),
        (of_task("t"), EndReason::NeverSeen),
        (ReadOutputRequest { wait_seconds: Some(0.05), ..following("t") }, EndReason::NeverSeen),
    ] {
        let expected = ("", reason, reason == EndReason::NeverLaunched);
        assert_eq!(read(&server, request.clone()).await.outcome(), expected, "{request:?}");
    }
}

#[tokio::test]
async fn a_lost_agent_s_output_stays_readable_but_no_later_attempt_is_guessed() {
    let server = TestServer::with(|config| config.output.agent_patience = Duration::from_millis(50)).await;
    let t = now_ms() - 1000;
    Sidecar::connect(&server, "a").await.archive(&attempt("c1", t - 10, t, "TASK_FAILED"), "kept").await;
    let server = server.restart().await;
    assert_eq!(read(&server, status("retried", "TASK_FAILED", t)).await.text(), "kept");
    assert_eq!(read(&server, status("retried", "TASK_FAILED", t + 200)).await.text(), "kept");
    let later = status("retried", "TASK_FAILED", now_ms() + 1);
    assert_refused(try_read(&server, later).await, Code::Unavailable, "run \"c1\"");
}

#[tokio::test]
async fn an_ambiguous_selector_lists_the_candidates() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let odd_id = "ct:1474181880000:0:Tägliche Läufe 100%:";
    sidecar.archive(&finished(odd_id, "c1"), "of batch").await;
    sidecar
        .archive(&ended(command_run("a", "web", odd_id, "c2", now_ms()), now_ms(), "TASK_FAILED"), "of web")
        .await;

    let error = try_read(&server, selecting(Selector { task: strings(&[odd_id]), ..Default::default() }))
        .await
        .unwrap_err();
    assert_eq!(error.code(), Code::InvalidArgument);
    assert!(
        ["id-of-batch", "id-of-web", "\"c1\"", "\"c2\""].iter().all(|id| error.message().contains(id)),
        "{error}"
    );
    assert_eq!(read(&server, of_task(odd_id)).await.text(), "of batch");
    let by_name = Selector { framework: strings(&["web"]), ..Default::default() };
    assert_eq!(read(&server, selecting(by_name)).await.text(), "of web");
}

#[tokio::test]
async fn a_task_group_s_task_has_its_nested_file_and_its_executor_the_top_one() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let pod = RunRecord { kind: RunKind::TaskGroup.into(), tasks: vec![], ..finished("pod", "top") };
    sidecar.archive(&pod, "executor's log").await;
    for name in ["app", "init"] {
        let (parent_container_id, executor_id, kind) = ("top".into(), "pod".into(), RunKind::Nested.into());
        let nested =
            RunRecord { parent_container_id, executor_id, kind, ..finished(name, &format!("{name}-run")) };
        sidecar.archive(&nested, name).await;
    }
    for (selector, text) in [
        (task_selector("init"), "init"),
        (Selector { run: strings(&["app-run"]), ..task_selector("app") }, "app"),
        (Selector { run: strings(&["top"]), ..task_selector("app") }, "app"),
        (Selector { run: strings(&["app-run"]), ..Default::default() }, "app"),
        (Selector { run: strings(&["top"]), ..Default::default() }, "executor's log"),
        (Selector { executor: strings(&["pod"]), ..Default::default() }, "executor's log"),
    ] {
        let call = read(&server, selecting(selector.clone())).await;
        assert_eq!((call.text(), call.start.source.as_ref().unwrap().shared), (text, false), "{selector:?}");
    }
}

#[tokio::test]
async fn bad_requests_name_their_remedy() {
    let server = TestServer::start().await;
    let at = Some(from_ms(1));
    for (request, words) in [
        (ReadOutputRequest::default(), "name a task"),
        (ReadOutputRequest { state: "FINISHED".into(), ..of_task("t") }, "TASK_FINISHED"),
        (ReadOutputRequest { file: "a/../../x".into(), ..of_task("t") }, "within a sandbox"),
        (ReadOutputRequest { file: "/etc/passwd".into(), ..of_task("t") }, "within a sandbox"),
        (ReadOutputRequest { wait_seconds: Some(f64::NAN), ..of_task("t") }, "wait_seconds"),
        (ReadOutputRequest { at, started_after: at, ..of_task("t") }, "only one"),
    ] {
        assert_refused(try_read(&server, request).await, Code::InvalidArgument, words);
    }
}
