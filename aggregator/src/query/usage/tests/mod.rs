mod costs;
mod past_runs;

use sidelight_proto::ingest::v1::{Allocation, Label, RunEnd, RunKind, RunRecord, Sample, UsageBatch};
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{GetUsageRequest, GetUsageResponse, Selector, UsageRow, WatchUsageRequest};
use tonic::Code;

use crate::testing::*;

async fn usage(server: &TestServer, selector: Selector, group_by: &[&str]) -> GetUsageResponse {
    let request =
        GetUsageRequest { selector: Some(selector), group_by: strings(group_by), ..Default::default() };
    server.usage().await.get_usage(request).await.unwrap().into_inner()
}

async fn total(server: &TestServer) -> UsageRow {
    usage(server, Selector::default(), &[]).await.total.unwrap()
}

/// Each row's name, its cores in thousandths, and whether it is shared.
fn cores(answer: &GetUsageResponse) -> Vec<(&str, i64, bool)> {
    let millis = |row: &UsageRow| (row.cpu.unwrap().used.unwrap() * 1000.0).round() as i64;
    answer.rows.iter().map(|row| (row.name.as_str(), millis(row), row.shared)).collect()
}

/// Sends runs, and two samples 10 s apart of those that are given a number of cores.
async fn send_steady(sidecar: &mut TestSidecar, runs: Vec<RunRecord>, rates: &[(&str, f64)]) {
    let now = now_ms();
    let at = |seconds: i64| {
        rates
            .iter()
            .map(move |(id, cores)| sample(id, now + seconds * 1000, cores * (1000 + seconds) as f64, 64))
    };
    sidecar.send(now, runs, at(-10).chain(at(0)).collect()).await;
}

fn long_ago() -> i64 {
    now_ms() - 1_000_000
}

/// A task group `pod` of tasks `pod.a` and `pod.b`, in containers `p`, `a` and `b`.
fn pod() -> Vec<RunRecord> {
    let parent = RunRecord {
        kind: RunKind::TaskGroup.into(),
        tasks: vec![],
        allocation: Some(allocation(2.1, 288)),
        ..command_run("s0", "web", "pod", "p", long_ago())
    };
    let child = |task_id, container_id| RunRecord {
        kind: RunKind::Nested.into(),
        parent_container_id: "p".into(),
        executor_id: "pod".into(),
        ..command_run("s0", "web", task_id, container_id, long_ago())
    };
    vec![child("pod.a", "a"), parent, child("pod.b", "b")]
}

#[tokio::test]
async fn lifetime_cpu_is_no_rate_and_no_spike() {
    let server = TestServer::start().await;
    let mut sidecar = server.sidecar("s0").await;
    let now = now_ms();
    let run = command_run("s0", "web", "t", "c", long_ago());
    sidecar.send(now, vec![run], vec![sample("c", now - 2000, 96.65, 8)]).await;
    let row = total(&server).await;
    assert_eq!((row.cpu.unwrap().used, row.containers, row.containers_measured), (None, 1, 0));

    sidecar.send(now, vec![], vec![sample("c", now, 97.65, 8)]).await;
    assert_near(total(&server).await.cpu.unwrap().used, 0.5);
}

#[tokio::test]
async fn percent_of_allocation_and_of_limit_are_apart_and_may_pass_100() {
    let server = TestServer::start().await;
    let mut run = command_run("s0", "web", "t", "c", long_ago());
    run.allocation =
        Some(Allocation { cpu_limit: Some(2.0), memory_unlimited: true, ..allocation(1.0, 128) });
    let mut sidecar = server.sidecar("s0").await;
    send_steady(&mut sidecar, vec![run], &[("c", 1.5)]).await;
    let UsageRow { cpu: Some(cpu), memory: Some(memory), .. } = total(&server).await else { panic!() };
    assert_near(cpu.percent_of_allocated, 150.0);
    assert_near(cpu.percent_of_limit, 75.0);
    assert_near(memory.percent_of_allocated, 50.0);
    assert_eq!((memory.limit, memory.unlimited), (None, true));

    // One member with no limit leaves the group with none, and an unmeasured one dilutes nothing.
    sidecar.send(now_ms(), vec![command_run("s0", "web", "u", "d", long_ago())], vec![]).await;
    let cpu = total(&server).await.cpu.unwrap();
    assert_eq!((cpu.allocated, cpu.limit, cpu.percent_of_limit), (Some(2.0), None, None));
    assert_near(cpu.percent_of_allocated, 150.0);
}

#[tokio::test]
async fn missing_rss_is_unknown_and_cache_is_shown_apart() {
    let server = TestServer::start().await;
    let now = now_ms();
    let reading = Sample {
        rss_bytes: None,
        cache_bytes: Some(100),
        total_bytes: Some(150),
        ..sample("c", now, 1.0, 0)
    };
    server
        .sidecar("s0")
        .await
        .send(now, vec![command_run("s0", "web", "t", "c", long_ago())], vec![reading])
        .await;
    let row = total(&server).await;
    assert_eq!(row.memory.unwrap().used, None);
    assert_eq!((row.memory_cache_bytes, row.memory_total_bytes), (Some(100.0), Some(150.0)));
}

#[tokio::test]
async fn runs_between_two_samples_count_and_none_is_subtracted_from_another() {
    let server = TestServer::start().await;
    let mut sidecar = server.sidecar("s0").await;
    let now = now_ms();
    for (id, start, cpu_seconds) in
        [("old", now - 30_000, 0.4), ("c1", now - 6000, 0.1), ("c2", now - 3000, 0.3)]
    {
        let run = ended(command_run("s0", "batch", "same", id, start), start + 400, "TASK_FAILED");
        sidecar
            .send(now, vec![run], vec![start_sample(id, start), sample(id, start + 400, cpu_seconds, 1)])
            .await;
    }
    let answer = usage(&server, Selector::default(), &["framework"]).await;
    assert_eq!(cores(&answer), [("batch", 40, false)]);
    let row = &answer.rows[0];
    assert_eq!((row.containers, row.cpu.unwrap().allocated), (0, Some(0.0)));
    assert_near(row.cpu.unwrap().percent_of_allocated, 50.0);
}

#[tokio::test]
async fn counters_that_are_missing_or_fall_invent_nothing() {
    let server = TestServer::start().await;
    let now = now_ms();
    let blank = Sample { cpu_nanos: None, ..sample("c", now - 8000, 0.0, 1) };
    let at = |ago: i64, cpu_seconds| sample("c", now - ago, cpu_seconds, 1);
    let samples = vec![at(10_000, 500.0), blank, at(6000, 501.0), at(4000, 2.0), at(0, 502.0)];
    server.sidecar("s0").await.send(now, vec![command_run("s0", "web", "t", "c", long_ago())], samples).await;
    assert_near(total(&server).await.cpu.unwrap().used, 0.2);
}

#[tokio::test]
async fn a_figure_that_samples_go_on_lacking_becomes_unknown() {
    let server = TestServer::start().await;
    let now = now_ms();
    let runs = ["no-cpu", "no-rss"].map(|id| command_run("s0", "web", id, id, long_ago()));
    let mut samples: Vec<_> = ["no-cpu", "no-rss"]
        .into_iter()
        .flat_map(|id| [sample(id, now - 100_000, 10.0, 8), sample(id, now - 90_000, 20.0, 8)])
        .collect();
    samples.push(Sample { cpu_nanos: None, ..sample("no-cpu", now, 0.0, 16) });
    samples.push(Sample { rss_bytes: None, ..sample("no-rss", now, 65.0, 0) });
    server.sidecar("s0").await.send(now, runs.into(), samples).await;
    let row = total(&server).await;
    assert_near(row.cpu.unwrap().used, 0.5);
    assert_near(row.memory.unwrap().used, (16 * MIB) as f64);
    assert_eq!(row.containers_measured, 1);
}

#[tokio::test]
async fn an_agent_whose_clock_runs_slow_keeps_reporting() {
    let server = TestServer::start().await;
    let _sidecar = server.sidecar("s0").await;
    let agent = server.queries().live.by_id("s0").unwrap();
    let start = now_ms();
    // A day at 500 parts in a million, which is 43 s.
    for second in (0..86_400).step_by(2) {
        let (ours, its) = (start + second * 1000, start + second * 1000 - second / 2);
        agent.lock().apply(batch(its, vec![], vec![]), ours, &mut Default::default());
        assert!(agent.lock().is_reporting(ours), "after {second} s");
    }
    assert!(agent.lock().skew_ms > 40_000);
}

#[tokio::test]
async fn a_clock_that_steps_back_keeps_the_rate_and_the_agent_reporting() {
    let server = TestServer::start().await;
    let mut sidecar = server.sidecar("s0").await;
    let now = now_ms();
    sidecar.send(now - 4000, vec![command_run("s0", "web", "t", "c", long_ago())], vec![]).await;
    for (second, step_ms) in [(0, 0), (1, 0), (2, 3_600_000), (3, 3_600_000), (4, 3_600_000)] {
        let time = now - 4000 + second * 1000 - step_ms;
        sidecar.send(time, vec![], vec![sample("c", time, 10.0 + 0.5 * second as f64, 1)]).await;
    }
    let answer = usage(&server, Selector::default(), &[]).await;
    assert_eq!(cores(&answer), [("", 500, false)]);
    assert_eq!(answer.coverage.unwrap().agents_reporting, 1);
}

#[tokio::test]
async fn a_step_of_the_aggregators_own_clock_makes_no_agent_stale() {
    let server = TestServer::start().await;
    let mut sidecar = server.sidecar("s0").await;
    // As it looks from just after a step of five minutes.
    let then = now_ms() - 300_000;
    let samples = vec![sample("c", then - 2000, 5.0, 1), sample("c", then, 6.0, 1)];
    sidecar.send(then, vec![command_run("s0", "web", "t", "c", long_ago())], samples).await;
    server.queries().live.by_id("s0").unwrap().lock().follow_our_clock(300_000, now_ms());
    sidecar.send(then + 2, vec![], vec![]).await;
    let answer = usage(&server, Selector::default(), &[]).await;
    assert_eq!((cores(&answer), answer.coverage.unwrap().agents_reporting), (vec![("", 500, false)], 1));
}

#[tokio::test]
async fn nested_containers_with_their_own_counters_count_once() {
    let server = TestServer::start().await;
    let mut sidecar = server.sidecar("s0").await;
    send_steady(&mut sidecar, pod(), &[("p", 0.31), ("a", 0.2), ("b", 0.1)]).await;
    let all = Selector::default;
    assert_eq!(cores(&usage(&server, all(), &["framework"]).await), [("web", 310, false)]);
    assert_eq!(cores(&usage(&server, all(), &["run"]).await), [("p", 310, false)]);
    assert_eq!(cores(&usage(&server, all(), &["app"]).await), [("pod", 300, false)]);

    let by_task = usage(&server, all(), &["task"]).await;
    assert_eq!(cores(&by_task), [("pod.a", 200, false), ("pod.b", 100, false)]);
    assert_near(by_task.total.unwrap().cpu.unwrap().used, 0.31);
    for one in [Selector { task: strings(&["pod.b"]), ..all() }, Selector { run: strings(&["b"]), ..all() }] {
        assert_eq!(cores(&usage(&server, one, &["framework"]).await), [("web", 100, false)]);
    }
}

#[tokio::test]
async fn tasks_in_one_container_are_marked_shared_and_count_once() {
    let server = TestServer::start().await;
    let mut runs = pod();
    let tasks = vec![task("job.1", long_ago()), task("job.2", long_ago())];
    runs.push(RunRecord {
        kind: RunKind::Custom.into(),
        tasks,
        ..command_run("s0", "web", "worker", "w", long_ago())
    });
    let mut sidecar = server.sidecar("s0").await;
    send_steady(&mut sidecar, runs, &[("p", 0.3), ("w", 0.5)]).await;

    let by_task = usage(&server, Selector::default(), &["task"]).await;
    let rows = [("job.1", 500, true), ("job.2", 500, true), ("pod.a", 300, true), ("pod.b", 300, true)];
    assert_eq!(cores(&by_task), rows);
    assert_near(by_task.total.unwrap().cpu.unwrap().used, 0.8);
    let by_app = usage(&server, Selector::default(), &["app"]).await;
    assert_eq!(cores(&by_app), [("job", 500, false), ("pod", 300, false)]);
}

#[tokio::test]
async fn every_selector_and_grouping_works() {
    let server = TestServer::start().await;
    let mut first = command_run("s0", "web", "shop.1", "c1", long_ago());
    first.tasks[0].labels.push(Label::new("team", "a=b"));
    let (mut s0, mut s1) = (server.sidecar("s0").await, server.sidecar("s1").await);
    send_steady(&mut s0, vec![first], &[("c1", 0.1)]).await;
    // This framework has named itself after the other's id.
    send_steady(&mut s1, vec![command_run("s1", "id-of-web", "etl.1", "c2", long_ago())], &[("c2", 0.2)])
        .await;

    for query in [
        "framework=web",
        "framework=id-of-web",
        "role=role-of-web",
        "app=shop",
        "executor=shop.1",
        "task=shop.1&task=nothing",
        "run=c1",
        "agent=s0",
        "agent=host-s0",
        "label=team",
        "label=team%3Da%3Db",
    ] {
        let answer: serde_json::Value = server.get(&format!("/v1/usage?{query}")).await.json().await.unwrap();
        assert_near(answer["rows"][0]["cpu"]["used"].as_f64(), 0.1);
        let answer: serde_json::Value = server.get(&format!("/v1/runs?{query}")).await.json().await.unwrap();
        assert_eq!(
            (&answer["runs"][0]["container_id"], &answer["totals"]["runs"]),
            (&"c1".into(), &1.into()),
            "{query}"
        );
    }
    let neither = Selector { app: strings(&["shop"]), agent: strings(&["s1"]), ..Default::default() };
    assert_eq!(usage(&server, neither, &["task"]).await.rows, []);

    for (word, name) in [
        ("framework", "web"),
        ("framework_name", "web"),
        ("role", "role-of-web"),
        ("app", "shop"),
        ("executor", "shop.1"),
        ("task", "shop.1"),
        ("run", "c1"),
        ("agent", "host-s0"),
        ("label:team", "a=b"),
    ] {
        let answer = usage(&server, Selector::default(), &[word]).await;
        assert!(answer.rows.len() == 2 && cores(&answer).contains(&(name, 100, false)), "{word}: {answer:?}");
    }
    let key = usage(&server, Selector::default(), &["task"]).await.rows[1].key.clone().unwrap();
    assert_eq!((key.framework_id.as_str(), key.task_id.as_str()), ("id-of-web", "shop.1"));
}

#[tokio::test]
async fn pages_hold_every_row_once_in_the_asked_order() {
    let server = TestServer::start().await;
    let rates = [("c1", 0.2), ("c2", 0.5), ("c3", 0.2), ("c4", 0.9), ("c5", 0.1)];
    let runs = rates.iter().map(|(id, _)| command_run("s0", "web", id, id, long_ago())).collect();
    let mut sidecar = server.sidecar("s0").await;
    send_steady(&mut sidecar, runs, &rates).await;
    for (order, expected) in
        [("", "c1 c2 c3 c4 c5"), ("cpu", "c4 c2 c1 c3 c5"), ("cpu_waste", "c5 c1 c3 c2 c4")]
    {
        let mut request = GetUsageRequest {
            group_by: strings(&["run"]),
            page_size: 2,
            order_by: order.into(),
            ..Default::default()
        };
        let mut names = Vec::new();
        loop {
            let page = server.usage().await.get_usage(request.clone()).await.unwrap().into_inner();
            assert_eq!(page.row_count, 5);
            names.extend(page.rows.into_iter().map(|row| row.name));
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                break;
            }
        }
        assert_eq!(names.join(" "), expected);
    }
}

#[tokio::test]
async fn stale_data_shows_in_the_coverage_and_then_becomes_unknown() {
    for (age_ms, used) in [(30_000, Some(0.5)), (300_000, None)] {
        let server = TestServer::start().await;
        let mut sidecar = server.sidecar("s0").await;
        let then = now_ms() - age_ms;
        let samples = vec![sample("c", then - 2000, 5.0, 1), sample("c", then, 6.0, 1)];
        sidecar.send(then, vec![command_run("s0", "web", "t", "c", long_ago())], samples).await;
        sidecar.send_batch(UsageBatch { blind: true, ..batch(now_ms(), vec![], vec![]) }).await.unwrap();

        let answer = usage(&server, Selector::default(), &[]).await;
        let coverage = answer.coverage.unwrap();
        assert_eq!(answer.rows[0].cpu.unwrap().used, used);
        assert_eq!(
            (coverage.agents_expected, coverage.agents_reporting, coverage.containers_running),
            (1, 0, 1)
        );
        assert!(coverage.oldest_sample_age_seconds.unwrap() > age_ms as f64 / 1e3 - 10.0);
    }
}

#[tokio::test]
async fn waste_is_of_what_is_measured() {
    let server = TestServer::start().await;
    let (mut well, mut silent) = (server.sidecar("s0").await, server.sidecar("s1").await);
    let big = RunRecord {
        allocation: Some(allocation(5.0, 4096)),
        ..command_run("s1", "busy", "b", "b", long_ago())
    };
    let then = now_ms() - 100_000;
    silent
        .send(then, vec![big], vec![sample("b", then - 1000, 5.0, 4000), sample("b", then, 10.0, 4000)])
        .await;
    let runs = [("busy", "a"), ("lazy", "c")].map(|(name, id)| command_run("s0", name, id, id, long_ago()));
    send_steady(&mut well, runs.into(), &[("a", 0.8), ("c", 0.1)]).await;

    let answer = server.json("/v1/usage?group_by=framework&order_by=cpu_waste").await;
    let (first, second) = (&answer["rows"][0], &answer["rows"][1]);
    assert_eq!([&first["name"], &second["name"]], ["lazy", "busy"]);
    for (row, waste, unmeasured) in [(first, 0.9, 0.0), (second, 0.2, 5.0), (&answer["total"], 1.1, 5.0)] {
        assert_near(row["cpu"]["waste"].as_f64(), waste);
        assert_near(row["cpu"]["unmeasured_allocated"].as_f64(), unmeasured);
    }
    assert_near(second["memory"]["waste"].as_f64(), (64 * MIB) as f64);
    assert!(server.json("/v1/usage?run=b").await["total"]["cpu"]["waste"].is_null());
}

#[tokio::test]
async fn a_new_run_did_not_waste_the_time_before_its_start() {
    let (server, now) = (TestServer::start().await, now_ms());
    let samples = vec![start_sample("c", now - 2000), sample("c", now, 1.5, 1)];
    server.sidecar("s0").await.send(now, vec![command_run("s0", "web", "t", "c", now - 2000)], samples).await;
    assert_near(server.json("/v1/usage").await["total"]["cpu"]["waste"].as_f64(), 0.25);
}

#[tokio::test]
async fn a_run_with_no_reading_counts_as_starting_only_at_first() {
    let server = TestServer::start().await;
    let (mut sidecar, now) = (server.sidecar("s0").await, now_ms());
    for (age_ms, starting) in [(1000, 1), (3000, 0)] {
        sidecar.send(now - 3000 + age_ms, vec![command_run("s0", "web", "t", "c", now - 3000)], vec![]).await;
        let coverage = usage(&server, Selector::default(), &[]).await.coverage.unwrap();
        assert_eq!(
            (coverage.containers_running, coverage.containers_measured, coverage.containers_starting),
            (1, 0, starting)
        );
    }
}

#[tokio::test]
async fn nothing_running_is_zero_only_if_an_agent_says_so() {
    let server = TestServer::start().await;
    assert_eq!(total(&server).await.cpu.unwrap().used, None);
    let mut sidecar = server.sidecar("s0").await;
    sidecar.send(now_ms(), vec![], vec![]).await;
    assert_eq!(total(&server).await.cpu.unwrap().used, Some(0.0));
}

#[tokio::test]
async fn throttling_and_io_are_rates() {
    let server = TestServer::start().await;
    let now = now_ms();
    let at = |time, n: u64| Sample {
        cpu_periods: Some(1000 + 40 * n),
        cpu_throttled_periods: Some(900 + 10 * n),
        io_write_bytes: Some(5000 + 400 * n),
        ..sample("c", time, 1.0, 1)
    };
    let run = command_run("s0", "web", "t", "c", long_ago());
    server.sidecar("s0").await.send(now, vec![run], vec![at(now - 4000, 0), at(now, 1)]).await;
    let row = total(&server).await;
    assert_near(row.cpu_throttled_percent, 25.0);
    assert_eq!((row.io_write_bytes_per_second, row.network_rx_bytes_per_second), (Some(100.0), None));
}

#[tokio::test]
async fn a_watcher_sees_changes_and_is_told_of_shutdown() {
    let server = TestServer::start().await;
    let request = WatchUsageRequest { interval_seconds: Some(0.1), ..Default::default() };
    let mut answers = server.usage().await.watch_usage(request).await.unwrap().into_inner();
    assert_eq!(answers.message().await.unwrap().unwrap().rows, []);
    let mut sidecar = server.sidecar("s0").await;
    send_steady(&mut sidecar, vec![command_run("s0", "web", "t", "c", long_ago())], &[("c", 0.25)]).await;
    let answer =
        eventually(async || answers.message().await.unwrap().filter(|answer| !answer.rows.is_empty())).await;
    assert_eq!(cores(&answer), [("", 250, false)]);

    server.queries().shutdown.cancel();
    assert_eq!(eventually(async || answers.message().await.err()).await.code(), Code::Unavailable);
}

#[tokio::test]
async fn small_pages_give_the_rows_of_one_large_page_in_every_order() {
    let (server, mut random, mut sidecars) =
        (TestServer::start().await, fastrand::Rng::with_seed(1), Vec::new());
    // Each app has runs on both agents, some runs have no figures, and many have the same.
    for agent in ["s0", "s1"] {
        let ids: Vec<_> = (0..40).map(|number| format!("app{}.{agent}-{number}", random.u8(..25))).collect();
        let runs = ids.iter().map(|id| command_run(agent, "web", id, id, long_ago())).collect();
        let rates: Vec<_> =
            ids[10..].iter().map(|id| (id.as_str(), f64::from(random.u8(..4)) / 4.0)).collect();
        let mut sidecar = server.sidecar(agent).await;
        send_steady(&mut sidecar, runs, &rates).await;
        sidecars.push(sidecar);
    }
    let mut client = server.usage().await;
    for order in ["key", "cpu", "memory", "cpu_waste", "memory_waste"] {
        for by in ["app", "task"] {
            let mut request =
                GetUsageRequest { group_by: strings(&[by]), order_by: order.into(), ..Default::default() };
            let (whole, mut rows) =
                (client.get_usage(request.clone()).await.unwrap().into_inner(), Vec::new());
            request.page_size = 7;
            while rows.is_empty() || !request.page_token.is_empty() {
                let page = client.get_usage(request.clone()).await.unwrap().into_inner();
                assert_eq!((page.row_count as usize, &page.total), (whole.rows.len(), &whole.total));
                request.page_token = page.next_page_token;
                rows.extend(page.rows);
            }
            assert_eq!(rows, whole.rows, "{by} by {order}");
        }
    }
}

#[tokio::test]
async fn when_statistics_hang_the_findings_and_the_coverage_agree() {
    for (silent_ms, code, measured) in [(30_000, "stale-readings", 1), (90_000, "containers-unmeasured", 0)] {
        let (server, now) = (TestServer::start().await, now_ms());
        let (mut sidecar, last) = (server.sidecar("s0").await, now - silent_ms);
        let samples = vec![sample("c", last - 1000, 1.0, 64), sample("c", last, 2.0, 64)];
        sidecar.send(last, vec![command_run("s0", "web", "t", "c", long_ago())], samples).await;
        sidecar.send(now, vec![], vec![]).await;
        let diagnosis = server.json("/v1/diagnosis").await;
        assert_eq!(diagnosis["findings"][0]["code"], code, "{diagnosis}");
        assert_eq!(diagnosis["coverage"]["containers_measured"], measured, "{diagnosis}");
    }
}
