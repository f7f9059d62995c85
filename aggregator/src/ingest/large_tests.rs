//! A cluster that is large enough for paced commits and for usage that is added up in advance.

use futures_util::future::join_all;
use sidelight_proto::time::{from_ms, now_ms};
use sidelight_proto::v1::{GetHistoryRequest, GetUsageRequest, GetUsageResponse, ListRunsRequest, Selector};

use crate::state::live::LARGE_CLUSTER;
use crate::testing::*;

/// Each agent runs one task, in one of three frameworks, at a hundredth of a core for each place in
/// the row. Its news is committed at once, and its last sample when its turn comes.
async fn report(server: &TestServer, start_ms: i64) -> Vec<TestSidecar> {
    let ids: Vec<_> = (0..LARGE_CLUSTER).map(|index| format!("s{index}")).collect();
    let mut sidecars = Vec::new();
    for id in &ids {
        sidecars.push(server.sidecar(id).await);
    }
    let send = async |(index, sidecar): (usize, &mut TestSidecar)| {
        let id = &ids[index];
        let run = command_run(id, ["a", "b", "c"][index % 3], id, id, start_ms);
        sidecar.send(start_ms, vec![run], vec![start_sample(id, start_ms)]).await;
        let end_ms = start_ms + 30_000;
        sidecar.send(end_ms, vec![], vec![sample(id, end_ms, 0.3 * index as f64, 10)]).await;
    };
    join_all(sidecars.iter_mut().enumerate().map(send)).await;
    sidecars
}

const CPU_SECONDS: f64 = 0.3 * (LARGE_CLUSTER * (LARGE_CLUSTER - 1) / 2) as f64;

#[tokio::test]
async fn what_a_paced_commit_acknowledges_survives_a_crash() {
    let server = TestServer::start().await;
    let start_ms = now_ms() - 60_000;
    let _sidecars = report(&server, start_ms).await;
    let server = server.crash().await;

    let mut client = server.usage().await;
    let totals = client.list_runs(ListRunsRequest::default()).await.unwrap().into_inner().totals.unwrap();
    assert_near(totals.cpu_seconds, CPU_SECONDS);
    let request = GetHistoryRequest { since: Some(from_ms(start_ms - 3_600_000)), ..Default::default() };
    let series = client.get_history(request).await.unwrap().into_inner().series;
    assert_near(Some(series[0].points.iter().filter_map(|point| point.cpu_seconds).sum()), CPU_SECONDS);
}

#[tokio::test]
async fn usage_that_is_added_up_in_advance_is_that_of_the_runs() {
    let server = TestServer::start().await;
    let _sidecars = report(&server, now_ms() - 30_000).await;
    let of_b = Selector { framework: strings(&["b"]), ..Default::default() };
    for (selector, group_by) in [(Selector::default(), "framework"), (of_b, "role")] {
        let ask = async |selector: Selector| {
            let request = GetUsageRequest {
                selector: Some(selector),
                group_by: strings(&[group_by]),
                ..Default::default()
            };
            server.usage().await.get_usage(request).await.unwrap().into_inner()
        };
        // Naming the agents selects the same runs, and makes it visit each.
        let agent = (0..LARGE_CLUSTER).map(|index| format!("s{index}")).collect();
        let every_run = Selector { agent, ..selector.clone() };
        // The first round may have begun before the last samples came.
        let in_advance = eventually(async || {
            let is_ready = server.queries().overview.is_ready();
            let (in_advance, visited) = (ask(selector.clone()).await, ask(every_run.clone()).await);
            (is_ready && figures(&in_advance) == figures(&visited)).then_some(in_advance)
        })
        .await;
        assert!(in_advance.total.unwrap().cpu.unwrap().used > Some(60.0));
    }
}

fn figures(answer: &GetUsageResponse) -> (Vec<String>, [u32; 3]) {
    let rows = answer.rows.iter().chain(&answer.total).map(|row| {
        let (cpu, memory) = (row.cpu.unwrap(), row.memory.unwrap());
        format!("{} {:?} {} {:.4?} {memory:.4?}", row.name, row.key, row.containers, cpu)
    });
    let coverage = answer.coverage.unwrap();
    (rows.collect(), [coverage.agents_expected, coverage.containers_running, coverage.containers_measured])
}
