use std::time::Duration;

use sidelight_proto::time::now_ms;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;

use super::family::MAX_TASK_SERIES;
use crate::model::GraphiteConfig;
use crate::state::live::CounterDelta;
use crate::testing::*;

async fn scrape(server: &TestServer, query: &str) -> String {
    server.get(&format!("/metrics{query}")).await.error_for_status().unwrap().text().await.unwrap()
}

/// The value of the first series whose line begins so.
fn value(text: &str, start: &str) -> Option<f64> {
    text.lines().find(|line| line.starts_with(start))?.rsplit(' ').next()?.parse().ok()
}

#[tokio::test]
async fn counters_keep_what_ended_runs_used_and_skip_what_came_before() {
    let server = TestServer::start().await;
    let mut sidecar = server.sidecar("s0").await;
    let now = now_ms();
    let old = command_run("s0", "web", "shop.1", "old", now - 900_000);
    let samples = vec![sample("old", now - 4000, 500.0, 1), sample("old", now - 2000, 501.0, 1)];
    sidecar.send(now, vec![old.clone()], samples).await;
    let totals = async |expected| {
        let text = scrape(&server, "").await;
        for scope in ["framework", "app", "agent"] {
            assert_near(value(&text, &format!("sidelight_{scope}_cpu_seconds_total{{")), expected);
        }
        text
    };
    assert_near(value(&totals(1.0).await, "sidelight_app_cpu_used_cores{"), 0.5);

    // One run ends, and another from a backlog is over before it is heard of.
    let then = now - 300_000;
    let short = ended(command_run("s0", "web", "shop.2", "short", then), then + 500, "TASK_FAILED");
    let samples = vec![start_sample("short", then), sample("short", then + 500, 0.25, 1)];
    sidecar.send(now, vec![short, ended(old, now, "TASK_KILLED")], samples).await;
    totals(1.25).await;
    let text = totals(1.25).await;
    assert_eq!(value(&text, "sidelight_framework_runs_ended_total{"), Some(2.0));
    assert_eq!(value(&text, "sidelight_sidecar_reporting{hostname=\"host-s0\""), Some(1.0));
}

#[tokio::test]
async fn counters_go_on_past_the_range_of_one_runs_figures() {
    let server = TestServer::start().await;
    server
        .sidecar("s0")
        .await
        .send(now_ms(), vec![command_run("s0", "web", "t", "c", now_ms())], vec![])
        .await;
    let most =
        CounterDelta { ends: u32::MAX, oom_kills: u32::MAX, cpu_nanos: u64::MAX, ..CounterDelta::default() };
    for _ in 0..2 {
        let agent = server.queries().live.by_id("s0").unwrap();
        agent.lock().runs.values_mut().for_each(|live| live.counter_delta = most);
        scrape(&server, "").await;
    }
    assert_eq!(server.metric_sum("app_runs_ended_total").await, 2.0 * f64::from(u32::MAX));
    assert_eq!(server.metric_sum("app_oom_kills_total").await, 2.0 * f64::from(u32::MAX));
    assert_near(Some(server.metric_sum("app_cpu_seconds_total").await), 2.0 * u64::MAX as f64 / 1e9);
}

#[tokio::test]
async fn an_out_of_memory_kill_that_is_learnt_after_the_end_counts_once() {
    let (server, now) = (TestServer::start().await, now_ms());
    let mut sidecar = server.sidecar("s0").await;
    let mut run = ended(command_run("s0", "web", "t", "c", now - 1000), now, "TASK_FAILED");
    for oom_killed in [false, true, true] {
        run.oom_killed = oom_killed;
        sidecar.send(now, vec![run.clone()], vec![]).await;
        assert_eq!(server.metric_sum("app_oom_kills_total").await, f64::from(oom_killed));
    }
    assert_eq!(server.metric_sum("app_runs_ended_total").await, 1.0);
}

#[tokio::test]
async fn names_stay_text_and_unknown_figures_have_no_series() {
    let server = TestServer::start().await;
    let run = command_run("s0", "a\"} 1\nevil\\", "t", "c", now_ms());
    server.sidecar("s0").await.send(now_ms(), vec![run], vec![]).await;
    let text = scrape(&server, "").await;
    assert_eq!(value(&text, r#"sidelight_framework_containers{framework="a\"} 1\nevil\\","#), Some(1.0));
    assert!(text.lines().all(|line| line.starts_with("sidelight_") || line.starts_with("# ")), "{text}");
    assert_eq!(value(&text, "sidelight_framework_cpu_used_cores"), None);
}

#[tokio::test]
async fn tasks_are_exported_only_on_request_and_capped() {
    let server = TestServer::start().await;
    let run = |n| command_run("s0", "web", &format!("shop.{n}"), &format!("c{n}"), now_ms());
    server.sidecar("s0").await.send(now_ms(), (0..MAX_TASK_SERIES + 7).map(run).collect(), vec![]).await;
    assert!(!scrape(&server, "").await.contains("sidelight_task_"));
    let text = scrape(&server, "?tasks=true").await;
    assert_eq!(text.matches("\nsidelight_task_containers{").count(), MAX_TASK_SERIES);
    assert_eq!(value(&text, "sidelight_groups_left_out{scope=\"task\"}"), Some(7.0));
    assert_eq!(server.get("/metrics?runs=true").await.status(), 400);
}

#[tokio::test]
async fn graphite_gets_sums_by_name_and_its_absence_is_a_finding() {
    let carbon = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = carbon.local_addr().unwrap().to_string();
    let graphite = GraphiteConfig { interval: Duration::from_secs(1), ..GraphiteConfig::new(address) };
    let server = TestServer::with(|config| config.graphite = Some(graphite)).await;
    let mut runs = ["c1", "c2"].map(|id| command_run("s0", "batch jobs\n1.x", "/etl/daily", id, now_ms()));
    runs[1].framework_id = "another".into();
    server.sidecar("s0").await.send(now_ms(), runs.into(), vec![]).await;

    let line = eventually(async || {
        let mut text = String::new();
        carbon.accept().await.unwrap().0.read_to_string(&mut text).await.unwrap();
        assert!(text.lines().all(|line| line.split(' ').count() == 3), "{text}");
        text.lines().find(|line| line.contains(".etl_daily.cpu_allocated_cores")).map(str::to_owned)
    });
    assert!(line.await.starts_with("sidelight.app.batch_jobs_1_x.etl_daily.cpu_allocated_cores 2 "));

    drop(carbon);
    eventually(async || server.get("/v1/diagnosis").await.text().await.unwrap().find("graphite-failing"))
        .await;
}

#[test]
fn graphite_settings_are_checked() {
    assert_eq!(GraphiteConfig::new("carbon").check().unwrap(), "carbon:2003");
    assert_eq!(GraphiteConfig::new("tcp://[::1]:9/").check().unwrap(), "[::1]:9");
    assert!(GraphiteConfig::new("http://carbon/render").check().unwrap_err().contains("HOST:PORT"));
    let spaced = GraphiteConfig { prefix: "my cluster".into(), ..GraphiteConfig::new("carbon") };
    assert!(spaced.check().unwrap_err().contains("--graphite-prefix"));
}

#[test]
fn agents_that_have_no_series_are_reported() {
    let counters = super::Counters::default();
    assert_eq!(counters.limit_finding(super::family::MAX_SERIES), None);
    assert_eq!(counters.limit_finding(super::family::MAX_SERIES + 1).unwrap().code, "limit-reached");
}

#[test]
fn graphite_gets_the_latest_of_an_app_s_times_and_not_their_sum() {
    let of =
        |cause: &str| std::sync::Arc::new(vec![("framework", "f".to_owned()), ("cause", cause.to_owned())]);
    let series = vec![(of("signal"), 9.0), (of("exit_code"), 7.0)];
    let family =
        super::MetricFamily { scope: "app", name: "last_failure_timestamp_seconds", help: "", series };
    assert_eq!(super::graphite::render(&[family], "s", 1), "s.app.f.last_failure_timestamp_seconds 9 1\n");
}
