//! The figures that runs leave behind, in their totals and in periods.

use super::*;

#[tokio::test]
async fn a_run_that_vanished_ends_at_its_last_sample_and_one_without_samples_is_a_hole() {
    let (server, now) = (TestServer::start().await, now_ms());
    let (mut sidecar, start) = (server.sidecar("s0").await, now - 600_000);
    let run = |id| command_run("s0", "web", id, id, start);
    let samples = vec![start_sample("gone", start), sample("gone", start + 5000, 2.5, 64)];
    sidecar.send(start + 5000, vec![run("gone")], samples).await;
    let vanished = RunEnd { at_ms: now, time_is_unknown: true, ..RunEnd::default() };
    let unsampled = RunEnd { at_ms: start + 36_000, cpu_nanos: Some(3_000_000_000), ..RunEnd::default() };
    let ends =
        [("gone", vanished), ("brief", unsampled)].map(|(id, end)| RunRecord { end: Some(end), ..run(id) });
    sidecar.send(now, ends.into(), vec![]).await;

    let gone = &server.json("/v1/runs?run=gone").await["runs"][0];
    assert_near(gone["cpu_percent_of_allocated"].as_f64(), 50.0);
    assert_near(gone["cpu_seconds_outside_history"].as_f64(), 0.0);
    assert_near(
        server.json("/v1/runs?run=brief").await["runs"][0]["cpu_seconds_outside_history"].as_f64(),
        3.0,
    );
    let hours = &server.json("/v1/usage?run=brief&since=1h").await["total"]["consumption"];
    assert_near(hours["core_hours_allocated"].as_f64(), 0.01);
    assert!(hours["core_hours_used"].is_null(), "{hours}");
}

#[tokio::test]
async fn a_periods_mean_memory_leaves_out_the_time_that_only_cpu_is_known_for() {
    let (server, now) = (TestServer::start().await, now_ms());
    let (mut sidecar, start) = (server.sidecar("s0").await, now - 120_000);
    let at = |seconds: i64| sample("c", start + seconds * 1000, seconds as f64, 64);
    sidecar
        .send(start + 60_000, vec![command_run("s0", "web", "t", "c", start)], (0..=60).map(at).collect())
        .await;
    sidecar.send(now, vec![], vec![at(120)]).await;
    let memory = &server.json("/v1/usage?since=1h").await["total"]["memory"];
    for figure in ["used", "waste"] {
        assert!((memory[figure].as_f64().unwrap() / MIB as f64 - 64.0).abs() < 4.0, "{memory}");
    }
}

#[tokio::test]
async fn a_run_keeps_its_figures_when_a_new_sidecar_ends_it_under_its_hosts_new_id() {
    for crashes_before_the_end in [false, true] {
        let (mut server, now) = (TestServer::start().await, now_ms());
        let run = command_run("s0", "web", "t", "c", now - 5000);
        let mut before = server.sidecar("s0").await;
        before.send(now - 4000, vec![run.clone()], vec![]).await;
        before.send(now, vec![], vec![start_sample("c", now - 5000), sample("c", now, 2.5, 64)]).await;
        let mut greeting = hello("s1");
        greeting.identity.as_mut().unwrap().hostname = "host-s0".into();
        if crashes_before_the_end {
            server.sidecar_with(greeting.clone()).await.send(now, vec![run.clone()], vec![]).await;
            server = server.crash().await;
        }
        server.sidecar_with(greeting).await.send(now, vec![ended(run, now, "TASK_LOST")], vec![]).await;
        assert_near(server.json("/v1/runs").await["runs"][0]["cpu_seconds"].as_f64(), 2.5);
    }
}

#[tokio::test]
async fn a_run_that_is_sampled_under_two_ids_of_its_host_is_counted_once_through_a_crash() {
    let (server, now) = (TestServer::start().await, now_ms());
    let run = command_run("s0", "web", "t", "c", now - 5000);
    let first = vec![start_sample("c", now - 5000), sample("c", now - 4000, 1.0, 64)];
    server.sidecar("s0").await.send(now - 4000, vec![run.clone()], first).await;
    let mut greeting = hello("s1");
    greeting.identity.as_mut().unwrap().hostname = "host-s0".into();
    let second = vec![sample("c", now - 2000, 2.5, 64)];
    server.sidecar_with(greeting.clone()).await.send(now - 2000, vec![run.clone()], second).await;

    let server = server.crash().await;
    server.sidecar_with(greeting).await.send(now, vec![ended(run, now, "TASK_LOST")], vec![]).await;
    assert_near(server.json("/v1/runs").await["runs"][0]["cpu_seconds"].as_f64(), 2.5);
}
