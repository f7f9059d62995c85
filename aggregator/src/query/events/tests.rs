use futures_util::StreamExt;
use sidelight_proto::v1::task_service_client::TaskServiceClient;
use sidelight_proto::v1::{Cause, RunEvent};

use super::*;
use crate::model::Right;
use crate::query::output::tests::script::*;

type Events = Streaming<WatchRunsResponse>;

async fn open(server: &TestServer, request: WatchRunsRequest) -> Result<Events, Status> {
    Ok(TaskServiceClient::new(server.channel().await).watch_runs(request).await?.into_inner())
}

fn from_the_start() -> WatchRunsRequest {
    WatchRunsRequest { since: Some(from_ms(1)), ..Default::default() }
}

async fn next_event(events: &mut Events) -> (String, RunEvent) {
    loop {
        if let WatchRunsResponse { cursor, event: Some(event) } = next(events).await.unwrap() {
            return (cursor, event);
        }
    }
}

/// The next events, each as its type, its run and its task.
async fn take(events: &mut Events, count: usize) -> Vec<String> {
    let mut taken = Vec::new();
    while taken.len() < count {
        let (_, event) = next_event(events).await;
        let (kind, task) = (event.r#type(), event.task.unwrap_or_default().task_id);
        taken.push(format!("{kind:?} {} {task}", event.run.unwrap().container_id).trim_end().to_owned());
    }
    taken
}

fn job(name: &str) -> RunRecord {
    command_run("s0", "batch", name, &format!("c-{name}"), now_ms() - 1000)
}

#[tokio::test]
async fn a_run_ends_once_though_its_task_and_its_executor_end_apart_and_a_cursor_outlasts_a_crash() {
    let server = TestServer::start().await;
    let (mut sidecar, mut events) =
        (Sidecar::connect(&server, "s0").await, open(&server, from_the_start()).await.unwrap());
    let over = ended(job("a"), now_ms(), "TASK_FINISHED");
    sidecar.report(&[&job("a")]).await;
    sidecar.report(&[&RunRecord { end: None, ..over.clone() }]).await;
    assert_eq!(take(&mut events, 1).await, ["RunStarted c-a a"]);
    let (cursor, end) = next_event(&mut events).await;
    assert_eq!((end.r#type(), end.outcome.unwrap().cause()), (EventType::RunEnded, Cause::Succeeded));

    sidecar.report(&[&over, &over, &ended(job("b"), now_ms(), "TASK_KILLED")]).await;
    let server = server.crash().await;
    let mut events = open(&server, WatchRunsRequest { cursor, ..from_the_start() }).await.unwrap();
    assert_eq!(take(&mut events, 2).await, ["RunStarted c-b b", "RunEnded c-b b"]);
}

#[tokio::test]
async fn a_shared_executor_s_tasks_end_one_by_one_and_a_selector_picks_among_them() {
    let server = TestServer::start().await;
    let (mut sidecar, now) = (Sidecar::connect(&server, "s0").await, now_ms());
    let tasks = vec![task("x.1", now), task("y.1", now)];
    let shared = RunRecord { kind: RunKind::Custom.into(), tasks, ..job("pool") };
    sidecar.report(&[&shared]).await;
    sidecar.report(&[&ended(shared, now + 1, "TASK_FINISHED")]).await;
    let mut all = open(&server, from_the_start()).await.unwrap();
    let expected = ["RunStarted c-pool", "TaskEnded c-pool x.1", "TaskEnded c-pool y.1", "RunEnded c-pool"];
    assert_eq!(take(&mut all, 4).await, expected);
    let selector = Some(Selector { app: strings(&["y"]), ..Default::default() });
    let request =
        WatchRunsRequest { selector, r#type: vec![EventType::TaskEnded.into()], ..from_the_start() };
    assert_eq!(take(&mut open(&server, request).await.unwrap(), 1).await, ["TaskEnded c-pool y.1"]);
}

#[tokio::test]
async fn an_executor_s_crash_is_one_failure_for_its_task() {
    let server = TestServer::start().await;
    let mut crashed =
        failed(RunRecord { kind: RunKind::Custom.into(), ..job("a") }, now_ms(), "Executor terminated");
    (crashed.tasks[0].reason, crashed.end.as_mut().unwrap().exit_code) =
        ("REASON_EXECUTOR_TERMINATED".into(), Some(1));
    let mut sidecar = server.sidecar("s0").await;
    sidecar.send(now_ms(), vec![crashed], vec![]).await;
    take(&mut open(&server, from_the_start()).await.unwrap(), 3).await;
    sidecar.send(now_ms(), vec![ended(job("b"), now_ms(), "TASK_ERROR")], vec![]).await;
    let mut failures = open(&server, WatchRunsRequest { failed: true, ..from_the_start() }).await.unwrap();
    assert_eq!(take(&mut failures, 2).await, ["TaskEnded c-a a", "RunEnded c-b b"]);
}

#[tokio::test]
async fn exit_code_137_waits_for_the_kernel_s_word_on_memory() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "s0").await;
    let request = WatchRunsRequest { r#type: vec![EventType::RunEnded.into()], ..from_the_start() };
    let mut events = open(&server, request).await.unwrap();
    let killed = failed(job("big"), now_ms(), "Container exited with status 137");
    sidecar
        .report(&[
            &RunRecord { end: None, ..killed.clone() },
            &ended(job("other"), now_ms(), "TASK_FINISHED"),
        ])
        .await;
    assert_eq!(take(&mut events, 1).await, ["RunEnded c-other other"]);
    sidecar.report(&[&RunRecord { oom_killed: true, ..killed }]).await;
    assert_eq!(next_event(&mut events).await.1.outcome.unwrap().cause(), Cause::OutOfMemory);
}

#[tokio::test]
async fn stderr_is_quoted_only_to_those_who_may_read_it_and_a_limited_token_sees_only_its_own() {
    let server = TestServer::start().await;
    let (mut sidecar, run) = (Sidecar::connect(&server, "s0").await, job("etl"));
    sidecar.report(&[&run]).await;
    let mut file = sidecar.output.open(&run, "stderr").await;
    sidecar.output.write(&mut file, "no such table\n").await;
    sidecar.output.end(&file).await;
    sidecar.report(&[&failed(run, now_ms(), "Command exited with status 3")]).await;
    let first_failure = async |caller| {
        let request = WatchRunsRequest { failed: true, ..from_the_start() };
        let responses = watch(server.queries().clone(), caller, request).await.unwrap();
        responses.filter_map(|response| std::future::ready(response.unwrap().event)).next().await.unwrap()
    };
    let quoting = "It exited with code 3; its last line on stderr was \"no such table\".";
    assert_eq!(first_failure(Caller::unlimited()).await.outcome.unwrap().summary, quoting);
    assert_eq!(server.json("/v1/runs").await["runs"][0]["tasks"][0]["outcome"]["summary"], quoting);
    let without_output = Caller { rights: vec![Right::Usage], ..Caller::unlimited() };
    assert!(!format!("{:?}", first_failure(without_output.clone()).await).contains("table"));
    let listed =
        crate::query::runs::list(server.queries(), &without_output, Default::default()).await.unwrap();
    assert!(!format!("{listed:?}").contains("table"));

    sidecar
        .report(&[&ended(command_run("s0", "shop", "own", "c-own", now_ms()), now_ms(), "TASK_DROPPED")])
        .await;
    assert_eq!(first_failure(Caller::limited_to("id-of-shop")).await.task.unwrap().task_id, "own");
}

#[tokio::test]
async fn a_crash_loop_has_one_event() {
    let server = TestServer::start().await;
    let (mut sidecar, now) = (Sidecar::connect(&server, "s0").await, now_ms());
    let attempt = |app: &str, n: i64| {
        let (id, at_ms) = (format!("{app}.{n}"), now - 60_000 + n * 10_000);
        ended(command_run("s0", "shop", &id, &id, at_ms), at_ms + 1000, "TASK_DROPPED")
    };
    let request = WatchRunsRequest { r#type: vec![EventType::CrashLoop.into()], ..from_the_start() };
    let mut events = open(&server, request).await.unwrap();
    sidecar.report(&[&attempt("web", 1), &attempt("web", 2), &attempt("web", 3)]).await;
    let found = next_event(&mut events).await.1.crash_loop.unwrap();
    assert_eq!((&*found.app, found.failures), ("web", 3));
    sidecar.report(&[&attempt("web", 4), &attempt("db", 1), &attempt("db", 2), &attempt("db", 3)]).await;
    assert_eq!(next_event(&mut events).await.1.crash_loop.unwrap().app, "db");
}

#[tokio::test]
async fn a_cursor_that_cannot_be_followed_is_refused() {
    let server = TestServer::start().await;
    let mut events = open(&server, WatchRunsRequest::default()).await.unwrap();
    let cursor = next(&mut events).await.unwrap().cursor;
    Sidecar::connect(&server, "s0").await.report(&[&ended(job("a"), now_ms(), "TASK_FINISHED")]).await;
    take(&mut events, 2).await;
    assert!(!server.store().expire_events(0, 1).await.unwrap());
    for (cursor, code) in [
        (cursor, Code::OutOfRange),
        (paging::token(&("another store", 0)), Code::OutOfRange),
        (paging::token(&(server.store().id(), 99)), Code::OutOfRange),
        ("nonsense".into(), Code::InvalidArgument),
    ] {
        let first = async {
            next(&mut open(&server, WatchRunsRequest { cursor, ..Default::default() }).await?).await
        };
        assert_eq!(first.await.unwrap_err().code(), code);
    }
    assert_eq!(take(&mut open(&server, from_the_start()).await.unwrap(), 1).await, ["RunEnded c-a a"]);
}

#[tokio::test]
async fn metrics_count_failures_by_cause_and_recall_the_last_through_a_restart() {
    let server = TestServer::with(|config| config.metrics_labels = strings(&["role", "label:on-call"])).await;
    let mut run = ended(job("nightly"), now_ms(), "TASK_ERROR");
    run.tasks[0].labels = vec![Label::new("on-call", "data \"team\"")];
    Sidecar::connect(&server, "s0")
        .await
        .report(&[&run, &ended(job("fine"), now_ms(), "TASK_FINISHED")])
        .await;
    let labels = r#"{framework="batch",framework_id="id-of-batch",app="nightly",cause="rejected",role="role-of-batch",label_on_call="data \"team\""}"#;
    let counted = format!("sidelight_app_failures_total{labels} 1\n");
    eventually(async || server.get("/metrics").await.text().await.unwrap().contains(&counted).then_some(()))
        .await;
    assert_eq!(server.metric_sum("app_failures_total").await, 1.0);

    let server = server.restart().await;
    assert_eq!(server.metric_sum("app_failures_total").await, 0.0);
    assert_near(
        Some(server.metric_sum("app_last_failure_timestamp_seconds").await),
        run.tasks[0].ended_at_ms as f64 / 1e3,
    );
}

#[tokio::test]
async fn runs_that_format_1_ended_get_their_causes_and_those_after_the_upgrade_their_events() {
    let server = TestServer::start().await;
    let mut events = open(&server, from_the_start()).await.unwrap();
    let old = ended(command_run("s0", "batch", "old", "c-old", 1000), 2000, "TASK_LOST");
    Sidecar::connect(&server, "s0")
        .await
        .report(&[&old, &ended(job("new"), now_ms() + 1, "TASK_FINISHED")])
        .await;
    take(&mut events, 4).await;
    server.store().run_sql("UPDATE runs SET cause = 0, judged_failed = -1").await;
    server.store().run_sql("DELETE FROM run_events").await;
    while server.store().add_missing_causes().await.unwrap() {}
    let answer = server.json("/v1/runs?cause=agent_lost").await;
    assert_eq!(
        (&answer["runs"][0]["container_id"], &answer["totals"]["partial"]),
        (&"c-old".into(), &false.into())
    );
    assert_eq!(server.json("/v1/runs").await["totals"]["failed_runs"], 1);
    assert_eq!(take(&mut events, 1).await, ["RunEnded c-new new"]);
}
