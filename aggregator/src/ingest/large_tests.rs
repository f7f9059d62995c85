//! A cluster that is large enough for paced commits and for usage that is added up in advance.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use sidelight_proto::ingest::v1::{UsageBatch, UsageUp, usage_down, usage_up};
use sidelight_proto::time::{from_ms, now_ms};
use sidelight_proto::v1::{GetHistoryRequest, GetUsageRequest, GetUsageResponse, ListRunsRequest, Selector};
use tokio::time::{advance, pause, resume, sleep};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::model::Caller;
use crate::state::live::LARGE_CLUSTER;
use crate::testing::*;

/// Each agent runs one task, in one of three frameworks, at a hundredth of a core for each place in
/// the row. Its run is committed at once, and its last sample when its slot comes.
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
#[ignore = "needs several seconds of CPU"]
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
#[ignore = "needs several seconds of CPU"]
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
            let is_ready = server
                .queries()
                .usage_cache
                .answering(&Default::default(), &Default::default(), crate::model::DEFAULT_WINDOW_MS)
                .is_some();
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

#[tokio::test]
async fn held_batches_that_arrive_in_parts_are_committed_together() {
    let server = TestServer::start().await;
    let _sidecars =
        join_all((0..LARGE_CLUSTER).map(async |index| server.sidecar(&format!("s{index}")).await)).await;
    // With no socket in between, a paused clock decides when each message arrives.
    let (up, inbound) = tokio::sync::mpsc::unbounded_channel();
    let inbound = UnboundedReceiverStream::new(inbound).boxed();
    let mut down = server.services().ingest.push_usage(Caller::unlimited(), inbound).unwrap();
    let send = |message| up.send(Ok(UsageUp { message: Some(message) })).unwrap();
    let send_batch = |sequence, age_ms| {
        send(usage_up::Message::Batch(UsageBatch { sequence, ..batch(now_ms() - age_ms, vec![], vec![]) }));
    };
    send(usage_up::Message::Hello(hello("held")));
    down.next().await.unwrap().unwrap();

    // Just after its hello, a sidecar is not asked to hold batches.
    pause();
    advance(Duration::from_secs(6)).await;
    resume();
    let (mut sequence, mut hold_ms) = (0, 0);
    while hold_ms == 0 {
        sequence += 1;
        send_batch(sequence, 5000);
        hold_ms = down.next().await.unwrap().unwrap().hold_ms;
    }

    pause();
    sleep(Duration::from_millis(u64::from(hold_ms) + 2)).await;
    send_batch(sequence + 1, 4000);
    sleep(Duration::from_millis(50)).await;
    send_batch(sequence + 2, 0);
    resume();
    assert_eq!(
        down.next().await.unwrap().unwrap().message,
        Some(usage_down::Message::Committed(sequence + 2))
    );
}
