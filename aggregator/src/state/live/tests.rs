//! Memory on the aggregators that an agent is not connected to.

use sidelight_proto::ingest::v1::Sample;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{GetUsageRequest, ListRunsRequest, Run, UsageRow};

use crate::testing::*;

async fn view(server: &TestServer) -> (Vec<UsageRow>, Vec<Run>, u32) {
    let mut client = server.usage().await;
    let request = GetUsageRequest { group_by: strings(&["task"]), ..Default::default() };
    let usage = client.get_usage(request).await.unwrap().into_inner();
    let runs = client.list_runs(ListRunsRequest::default()).await.unwrap().into_inner().runs;
    (usage.rows, runs, usage.coverage.unwrap().agents_reporting)
}

/// Waits until `other` answers as the aggregator that the agent is connected to does.
async fn assert_follows(other: &TestServer, connected: &TestServer, cpu_seconds: f64) {
    let (rows, runs, _) = eventually(async || {
        let expected = view(connected).await;
        (view(other).await == expected).then_some(expected)
    })
    .await;
    assert_near(Some(runs.iter().filter_map(|run| run.cpu_seconds).sum()), cpu_seconds);
    assert!(rows.iter().any(|row| row.cpu.unwrap().used > Some(0.0)));
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn every_aggregator_has_an_agents_figures_wherever_it_connects() {
    let first = TestServer::on_shared_store(|_| {}).await;
    let second = first.another(|_| {}).await;
    let start = now_ms() - 5000;
    let at = |id, second: i64| Sample {
        cache_bytes: Some(MIB * second as u64),
        ..sample(id, start + second * 1000, 0.5 * second as f64, 10)
    };
    let [long, short] = ["long", "short"].map(|id| command_run("s0", "web", id, id, start));

    let mut sidecar = first.sidecar("s0").await;
    let starts = vec![start_sample("long", start), start_sample("short", start)];
    sidecar.send(start, vec![long, short.clone()], starts).await;
    sidecar.send(start + 1000, vec![], vec![at("long", 1), at("short", 1)]).await;
    assert_follows(&second, &first, 1.0).await;

    let mut sidecar = second.sidecar("s0").await;
    let end = ended(short, start + 2000, "TASK_FAILED");
    sidecar.send(start + 2000, vec![end], vec![at("long", 2), at("short", 2)]).await;
    assert_follows(&first, &second, 2.0).await;

    let late = first.another(|_| {}).await;
    let mut sidecar = first.sidecar("s0").await;
    sidecar.send(start + 3000, vec![], vec![at("long", 3)]).await;
    assert_follows(&second, &first, 2.5).await;
    assert_follows(&late, &first, 2.5).await;

    for server in [&first, &second] {
        let metrics = server.get("/metrics").await.text().await.unwrap();
        let counter = metrics.lines().find(|line| line.starts_with("sidelight_framework_cpu_seconds_total{"));
        assert!(counter.unwrap().ends_with(" 2.5"), "{counter:?}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn an_aggregator_that_has_missed_changes_is_told_so() {
    let first = TestServer::on_shared_store(|_| {}).await;
    let store = first.store();
    let mut sidecar = first.sidecar("s0").await;
    let before = store.newest_change().await.unwrap();
    for _ in 0..2 {
        sidecar.send(now_ms(), vec![], vec![]).await;
    }
    assert_eq!(store.changes_after(before).await.unwrap().unwrap().changes.len(), 2);
    store.drop_changes_before(store.newest_change().await.unwrap()).await.unwrap();
    assert!(store.changes_after(before).await.unwrap().is_none());
}

#[tokio::test]
async fn an_agent_with_no_room_for_more_runs_has_a_finding() {
    let server = TestServer::start().await;
    let mut sidecar = server.sidecar("s0").await;
    sidecar.send(now_ms(), vec![], vec![]).await;
    let agent = server.queries().live.by_id("s0").unwrap();
    let mut agent = agent.lock();
    assert_eq!(agent.limit_finding(), None);
    let blank = |key| (key, super::live_run::LiveRun::new(crate::model::run::Run::default()));
    agent.runs.extend((0..super::agent::MAX_RUNS as u64).map(blank));
    assert_eq!(agent.limit_finding().unwrap().code, "limit-reached");
    agent.runs.clear();
}
