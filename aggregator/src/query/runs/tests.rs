use serde_json::{Value, json};
use sidelight_proto::ingest::v1::{RunEnd, RunKind, RunRecord};
use sidelight_proto::time::now_ms;

use crate::testing::*;

async fn list(server: &TestServer, query: &str) -> Value {
    server.get(&format!("/v1/runs?{query}")).await.error_for_status().unwrap().json().await.unwrap()
}

fn column<'a>(answer: &'a Value, field: &str) -> Vec<&'a Value> {
    answer["runs"].as_array().unwrap().iter().map(|run| &run[field]).collect()
}

/// An attempt of executor `looper` that lived half a second and used 0.25 CPU seconds.
fn crash(n: i64, start_ms: i64) -> RunRecord {
    let run = command_run("s0", "batch", &format!("crash-{n}"), &format!("c{n}"), start_ms);
    let end = RunEnd {
        at_ms: start_ms + 500,
        cpu_nanos: Some(250_000_000),
        cpu_exact: true,
        exit_code: Some(1),
        ..RunEnd::default()
    };
    RunRecord {
        executor_id: "looper".into(),
        kind: RunKind::Custom.into(),
        end: Some(end),
        peak_total_bytes: Some(n as u64 * MIB),
        ..ended(run, start_ms + 500, "TASK_FAILED")
    }
}

#[tokio::test]
async fn a_crash_loop_lists_each_attempt_and_their_total() {
    let server = TestServer::start().await;
    let mut sidecar = server.sidecar("s0").await;
    let now = now_ms();
    sidecar.send(now, (1..=2).map(|n| crash(n, now - 9000 + n * 1000)).collect(), vec![]).await;
    assert_eq!(list(&server, "").await["crash_loops"], Value::Array(vec![]));
    sidecar.send(now, (3..=5).map(|n| crash(n, now - 9000 + n * 1000)).collect(), vec![]).await;

    let first = list(&server, "executor=looper&page_size=3").await;
    assert_eq!(column(&first, "container_id"), ["c5", "c4", "c3"]);
    assert_eq!(column(&first, "crash_looping"), [true; 3]);
    assert_eq!(first["crash_loops"][0]["failures"], 5);
    assert_near(first["runs"][0]["cpu_percent_of_allocated"].as_f64(), 50.0);
    let totals = &first["totals"];
    assert_eq!(
        (&totals["runs"], &totals["failed_runs"], &totals["cpu_accuracy"]),
        (&5.into(), &5.into(), &"EXACT".into())
    );
    assert_near(totals["cpu_seconds"].as_f64(), 1.25);
    assert_near(totals["peak_total_bytes"].as_f64(), 5.0 * MIB as f64);
    let second =
        list(&server, &format!("executor=looper&page_token={}", first["next_page_token"].as_str().unwrap()))
            .await;
    assert_eq!(
        (column(&second, "container_id") == ["c2", "c1"], &second["next_page_token"]),
        (true, &"".into())
    );

    // The executor id comes back, and is live again beside its archived runs.
    let again =
        RunRecord { executor_id: "looper".into(), ..command_run("s0", "batch", "crash-6", "c6", now) };
    sidecar.send(now, vec![again], vec![sample("c6", now, 0.1, 1)]).await;
    let totals = list(&server, "executor=looper").await["totals"].take();
    assert_eq!(
        (&totals["runs"], &totals["live_runs"], &totals["cpu_accuracy"]),
        (&6.into(), &1.into(), &"LOWER_BOUND".into())
    );
    assert_near(totals["cpu_seconds"].as_f64(), 1.35);
    assert_eq!(column(&list(&server, "live=true").await, "container_id"), ["c6"]);
    let period = format!("since={}&until={}", (now - 6800) as f64 / 1e3, (now - 5500) as f64 / 1e3);
    assert_eq!(column(&list(&server, &period).await, "container_id"), ["c3", "c2"]);
}

#[tokio::test]
async fn an_app_that_fails_under_changing_ids_is_a_crash_loop_and_killed_tasks_are_not() {
    let server = TestServer::start().await;
    let now = now_ms();
    let attempt = |app: &str, n: i64, state| {
        let id = format!("{app}.{n}");
        let started_ms = now - 30_000 + n * 10_000;
        let mut run = ended(command_run("s0", "web", &id, &id, started_ms), started_ms + 1000, state);
        run.end.as_mut().unwrap().exit_code = Some(if state == "TASK_KILLED" { 137 } else { 0 });
        run
    };
    let runs = (0..3).flat_map(|n| [attempt("shop", n, "TASK_FAILED"), attempt("old", n, "TASK_KILLED")]);
    server.sidecar("s0").await.send(now, runs.collect(), vec![]).await;
    let answer = list(&server, "").await;
    assert_eq!(answer["crash_loops"].as_array().unwrap().len(), 1);
    assert_eq!(
        (&answer["crash_loops"][0]["app"], &answer["totals"]["failed_runs"]),
        (&"shop".into(), &3.into())
    );
}

#[tokio::test]
async fn kills_after_failed_health_checks_are_a_crash_loop_and_a_batch_s_few_failures_are_none() {
    let server = TestServer::start().await;
    let now = now_ms();
    let attempt = |app: &str, n: i64, seconds_ago: i64, state| {
        let (id, started_ms) = (format!("{app}.{n}"), now - seconds_ago * 1000);
        ended(command_run("s0", "web", &id, &id, started_ms), started_ms + 8000, state)
    };
    let mut runs: Vec<_> = (1..=4).map(|n| attempt("sick", n, n * 20, "TASK_KILLED")).collect();
    runs.iter_mut().for_each(|run| run.tasks[0].reason = sidelight_mesos::task::HEALTH_CHECK_REASON.into());
    runs.extend((1..=5).map(|n| attempt("at-once", n, 60, "TASK_FAILED")));
    runs.extend(
        (1..=5).map(|n| RunRecord { executor_id: "same".into(), ..attempt("spread", n, 60, "TASK_FAILED") }),
    );
    runs.extend(
        (1..=40)
            .map(|n| attempt("large", n, n * 10, if n % 10 == 0 { "TASK_FAILED" } else { "TASK_FINISHED" })),
    );
    server.sidecar("s0").await.send(now, runs, vec![]).await;
    let loops = list(&server, "").await["crash_loops"].take();
    assert_eq!(
        (loops.as_array().unwrap().len(), &loops[0]["app"], &loops[0]["failures"]),
        (1, &"sick".into(), &4.into())
    );
}

#[tokio::test]
async fn a_shared_executor_s_failure_is_found_behind_any_number_of_later_tasks() {
    let server = TestServer::start().await;
    let now = now_ms();
    let tasks = (0..150).map(|n| task(&format!("t{n}"), now - 1000)).collect();
    let pool = RunRecord {
        kind: RunKind::Custom.into(),
        tasks,
        ..command_run("s0", "web", "pool", "pool", now - 1000)
    };
    let mut pool = ended(pool, now, "TASK_FINISHED");
    pool.tasks[0].state = "TASK_ERROR".into();
    server.sidecar("s0").await.send(now, vec![pool], vec![]).await;
    assert_eq!(list(&server, "failed=true").await["runs"][0]["outcome"]["cause"], "CAUSE_REJECTED");
}

#[tokio::test]
async fn failures_are_filtered_counted_grouped_and_sorted() {
    let server = TestServer::start().await;
    let now = now_ms();
    let run = |id: &str, cpu_seconds: u64, message: &str| {
        let mut run = failed(command_run("s0", "web", id, id, now - 1000), now, message);
        run.end.as_mut().unwrap().cpu_nanos = Some(cpu_seconds * 1_000_000_000);
        run
    };
    let (exit, signal) = ("Command exited with status 1", "Command terminated with signal Aborted");
    let good = ended(command_run("s0", "web", "a.0", "a.0", now - 1000), now, "TASK_FINISHED");
    let runs =
        vec![run("a.1", 2, exit), run("a.2", 9, exit), run("a.3", 1, signal), run("b.1", 5, exit), good];
    server.sidecar("s0").await.send(now, runs, vec![]).await;

    let failures = list(&server, "failed=true&group_by=app,cause").await;
    assert_eq!(
        failures["causes"],
        json!([{"cause": "CAUSE_EXIT_CODE", "runs": 3}, {"cause": "CAUSE_SIGNAL", "runs": 1}])
    );
    let groups = failures["groups"].as_array().unwrap().iter();
    let groups: Vec<_> =
        groups.map(|group| format!("{} {} {}", group["key"]["app"], group["cause"], group["runs"])).collect();
    assert_eq!(
        groups,
        [r#""a" "CAUSE_EXIT_CODE" 2"#, r#""a" "CAUSE_SIGNAL" 1"#, r#""b" "CAUSE_EXIT_CODE" 1"#]
    );
    for (query, expected) in
        [("cause=Signal", 1), ("cause=CAUSE_SIGNAL,succeeded", 2), ("failed=false", 1), ("failed&app=a", 3)]
    {
        assert_eq!(list(&server, query).await["totals"]["runs"], expected, "{query}");
    }
    let first = list(&server, "cause=exit-code&order_by=cpu&page_size=2").await;
    assert_eq!(column(&first, "container_id"), ["a.2", "b.1"]);
    let rest =
        format!("cause=exit-code&order_by=cpu&page_token={}", first["next_page_token"].as_str().unwrap());
    assert_eq!(column(&list(&server, &rest).await, "container_id"), ["a.1"]);
    for (query, choice) in
        [("cause=oom", "out_of_memory"), ("group_by=why", "cause, framework"), ("order_by=size", "duration")]
    {
        let refusal = server.get(&format!("/v1/runs?{query}")).await;
        assert!(refusal.status() == 400 && refusal.text().await.unwrap().contains(choice), "{query}");
    }
}

#[tokio::test]
async fn a_nested_run_counts_only_if_its_parent_did_not_match() {
    let server = TestServer::start().await;
    let now = now_ms();
    let parent = RunRecord { tasks: vec![], ..command_run("s0", "web", "pod", "p", now) };
    let child = RunRecord { parent_container_id: "p".into(), ..command_run("s0", "web", "pod.a", "a", now) };
    let samples = vec![sample("p", now, 3.0, 9), sample("a", now, 2.0, 5)];
    server.sidecar("s0").await.send(now, vec![parent, child], samples).await;
    for (query, runs, cpu_seconds) in [("framework=web", 2, 3.0), ("run=p", 2, 3.0), ("task=pod.a", 1, 2.0)] {
        let totals = list(&server, query).await["totals"].take();
        assert_eq!((&totals["runs"], &totals["cpu_seconds"]), (&runs.into(), &cpu_seconds.into()), "{query}");
    }
}

#[tokio::test]
async fn a_changed_allocation_is_weighted_by_time() {
    let server = TestServer::start().await;
    let mut sidecar = server.sidecar("s0").await;
    let start = now_ms() - 8000;
    let run = command_run("s0", "web", "t", "c", start);
    sidecar
        .send(
            start + 6000,
            vec![run.clone()],
            vec![start_sample("c", start), sample("c", start + 6000, 3.0, 64)],
        )
        .await;
    let larger =
        RunRecord { allocation: Some(allocation(3.0, 640)), ..ended(run, start + 8000, "TASK_FINISHED") };
    sidecar.send(start + 8000, vec![larger], vec![sample("c", start + 8000, 6.0, 320)]).await;
    let run = list(&server, "").await["runs"][0].take();
    assert_near(run["allocated_cpus"].as_f64(), 1.5);
    assert_near(run["cpu_percent_of_allocated"].as_f64(), 50.0);
    assert_near(run["memory_percent_of_allocated"].as_f64(), 50.0);
    assert_eq!(run["cpu_accuracy"], "LOWER_BOUND");
}

#[tokio::test]
async fn a_whole_lifes_cpu_time_is_set_against_the_allocation_only_once_the_start_is_known() {
    let server = TestServer::start().await;
    let mut sidecar = server.sidecar("s0").await;
    let now = now_ms();
    let started = |ago| command_run("s0", "web", "t", "c", now - ago);
    let percent = async || list(&server, "").await["runs"][0]["cpu_percent_of_allocated"].as_f64();
    let just_seen = RunRecord { start_is_unknown: true, ..started(1000) };
    sidecar.send(now, vec![just_seen], vec![sample("c", now, 500.0, 1)]).await;
    assert_eq!(percent().await, None);
    sidecar.send(now, vec![started(1_000_000)], vec![]).await;
    assert_near(percent().await, 50.0);
}

#[tokio::test]
async fn a_run_that_was_never_sampled_says_so_and_learns_its_task_late() {
    let server = TestServer::start().await;
    let now = now_ms();
    let whole = ended(command_run("s0", "web", "ct:1:0:A B%_:", "c", now - 20), now, "TASK_FAILED");
    let bare = RunRecord { tasks: vec![], framework_name: String::new(), ..whole.clone() };
    server.sidecar("s0").await.send(now, vec![bare], vec![]).await;
    let server = server.restart().await;
    let running_again = command_run("s0", "web", "ct:1:0:A B%_:", "c", now - 20);
    server.sidecar("s0").await.send(now, vec![RunRecord { end: None, ..whole }, running_again], vec![]).await;

    let answer = list(&server, "framework=web&task=ct:1:0:A+B%25_:").await;
    let run = &answer["runs"][0];
    assert_eq!((&run["cpu_accuracy"], run.get("cpu_seconds")), (&"UNMEASURED".into(), None));
    assert_eq!((&run["tasks"][0]["state"], run["ended_at"].is_string()), (&"TASK_FAILED".into(), true));
    assert_eq!(
        (&answer["totals"]["unmeasured_runs"], answer["totals"].get("cpu_seconds")),
        (&1.into(), None)
    );
    for (query, runs) in
        [("task=ct:1", 0), ("task=ct:1&match_prefixes", 1), ("task=ct:%25&match_prefixes", 0)]
    {
        assert_eq!(list(&server, query).await["totals"]["runs"], runs, "{query}");
    }
}
