//! A cluster that is large enough for long flush intervals, admission, and usage that is added up in advance.

use std::ops::RangeInclusive;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use sidelight_proto::ingest::v1::{
    RunKind, RunRecord, UsageBatch, UsageDown, UsageFlush, UsageUp, usage_down, usage_up,
};
use sidelight_proto::time::{from_ms, now_ms};
use sidelight_proto::v1::{
    GetClusterRequest, GetHistoryRequest, GetUsageRequest, GetUsageResponse, ListRunsRequest, Selector,
};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::{pause, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::Messages;
use super::admission::AT_ONCE;
use crate::model::{CallError, Caller, Grouping};
use crate::state::live::LARGE_CLUSTER;
use crate::testing::*;

/// Each agent runs one task, in one of three frameworks, at a hundredth of a core for each place in
/// the row. Every fifth is an executor that serves a second app too.
async fn report(server: &TestServer, start_ms: i64) -> Vec<TestSidecar> {
    let ids: Vec<_> = (0..LARGE_CLUSTER).map(|index| format!("s{index}")).collect();
    let mut sidecars = Vec::new();
    for id in &ids {
        sidecars.push(server.sidecar(id).await);
    }
    let send = async |(index, sidecar): (usize, &mut TestSidecar)| {
        let id = &ids[index];
        let mut run =
            command_run(id, ["a", "b", "c"][index % 3], &format!("app-{}.{id}", index % 7), id, start_ms);
        if index % 5 == 0 {
            run.kind = RunKind::Custom.into();
            run.tasks.push(task(&format!("guest.{id}"), start_ms));
        }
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
async fn what_a_group_commit_acknowledges_survives_a_crash() {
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
    let all = Selector::default;
    let questions = [
        (all(), "framework"),
        (of_b.clone(), "role"),
        (all(), "app"),
        (of_b, "framework,app"),
        (all(), "agent"),
    ];
    for (selector, group_by) in questions {
        let grouping = Grouping::parse(&strings(&group_by.split(',').collect::<Vec<_>>())).unwrap();
        let ask = async |selector: Selector| {
            let request = GetUsageRequest {
                selector: Some(selector),
                group_by: group_by.split(',').map(String::from).collect(),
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
                .answering(&Default::default(), &grouping, crate::model::DEFAULT_WINDOW_MS)
                .is_some();
            let (in_advance, visited) = (ask(selector.clone()).await, ask(every_run.clone()).await);
            (is_ready && figures(&in_advance) == figures(&visited)).then_some(in_advance)
        })
        .await;
        assert!(in_advance.total.unwrap().cpu.unwrap().used > Some(60.0));
    }

    eventually(async || {
        server.usage().await.get_cluster(GetClusterRequest::default()).await.unwrap();
        server.queries().cluster_cache.ask()
    })
    .await;
    let (mut request, mut used) = (GetClusterRequest { page_size: 70, ..Default::default() }, Vec::new());
    for has_more in [true, true, false] {
        let page = server.usage().await.get_cluster(request.clone()).await.unwrap().into_inner();
        assert_eq!(
            (page.frameworks.len(), page.next_page_token.is_empty()),
            (if used.is_empty() { 3 } else { 0 }, !has_more)
        );
        used.extend(page.agents.iter().map(|agent| agent.cpu.unwrap().used.unwrap()));
        request.page_token = page.next_page_token;
    }
    assert_eq!(used.len(), LARGE_CLUSTER);
    assert_near(Some(used.iter().sum()), CPU_SECONDS / 30.0);
}

fn figures(answer: &GetUsageResponse) -> (Vec<String>, [u32; 3]) {
    let rows = answer.rows.iter().chain(&answer.total).map(|row| {
        let (cpu, memory) = (row.cpu.unwrap(), row.memory.unwrap());
        format!("{} {:?} {} {} {:.4?} {memory:.4?}", row.name, row.key, row.shared, row.containers, cpu)
    });
    let coverage = answer.coverage.unwrap();
    (rows.collect(), [coverage.agents_expected, coverage.containers_running, coverage.containers_measured])
}

/// A usage stream with no socket in between.
struct Direct(UnboundedSender<Result<UsageUp, CallError>>, Messages<UsageDown>);

impl Direct {
    fn open(server: &TestServer, agent_id: &str) -> Self {
        let (up, inbound) = unbounded_channel();
        let inbound = UnboundedReceiverStream::new(inbound).boxed();
        let stream = Self(up, server.services().ingest.push_usage(Caller::unlimited(), inbound).unwrap());
        stream.send(usage_up::Message::Hello(hello(agent_id)));
        stream
    }

    fn send(&self, message: usage_up::Message) {
        self.0.send(Ok(UsageUp { message: Some(message) })).unwrap();
    }

    fn flush(&self, sequences: RangeInclusive<u64>, runs: Vec<RunRecord>) {
        let batches =
            sequences.map(|sequence| UsageBatch { sequence, ..batch(now_ms(), runs.clone(), vec![]) });
        self.send(usage_up::Message::Flush(UsageFlush::pack(batches.collect())));
    }

    /// What the next reply acknowledges, and how long it asks to hold.
    async fn acknowledgement(&mut self) -> (u64, u32) {
        match self.1.next().await.unwrap().unwrap() {
            UsageDown { message: Some(usage_down::Message::Committed(sequence)), hold_ms } => {
                (sequence, hold_ms)
            }
            other => panic!("{other:?}"),
        }
    }
}

#[tokio::test]
async fn a_flush_is_committed_whole_and_answered_with_the_time_of_the_next() {
    let server = TestServer::with(|config| config.flush_interval = Some(Duration::from_secs(1))).await;
    let mut stream = Direct::open(&server, "s0");
    stream.1.next().await.unwrap().unwrap();
    // A scheduler may be waiting for the agent to report past a start or an end.
    stream.flush(1..=2, vec![command_run("s0", "web", "t", "c", now_ms())]);
    assert_eq!(stream.acknowledgement().await, (2, 0));
    let mut sent = 2;
    let hold_ms = eventually(async || {
        stream.flush(sent + 1..=sent + 4, vec![]);
        sent += 4;
        let (committed, hold_ms) = stream.acknowledgement().await;
        assert_eq!(committed, sent);
        (hold_ms > 0).then_some(hold_ms)
    });
    assert!(hold_ms.await <= 1000);

    // A backlog goes on at once, in pieces.
    stream.flush(sent + 1..=sent + 1100, vec![]);
    assert_eq!(
        [stream.acknowledgement().await, stream.acknowledgement().await],
        [(sent + 1024, 0), (sent + 1100, 0)]
    );
}

#[tokio::test]
async fn a_sidecar_waits_for_admission_while_others_catch_up() {
    let server = TestServer::start().await;
    let admission = &server.services().ingest.writers.admission;
    let mut others: Vec<_> = join_all((0..AT_ONCE).map(|_| admission.enter())).await;
    let mut stream = Direct::open(&server, "s0");
    assert!(timeout(Duration::from_millis(200), stream.1.next()).await.is_err());
    // A hello whose sidecar has gone meanwhile takes no epoch.
    drop(Direct::open(&server, "s0"));
    others.pop();
    stream.1.next().await.unwrap().unwrap();
    // Neither a sidecar that has caught up nor one that sends nothing keeps its place.
    stream.flush(1..=1, vec![]);
    stream.acknowledgement().await;
    let mut silent = Direct::open(&server, "s1");
    silent.1.next().await.unwrap().unwrap();
    stream.flush(2..=2, vec![]);
    assert_eq!(stream.acknowledgement().await.0, 2);
    others.push(Ok(admission.enter().await.unwrap()));

    pause();
    assert!(admission.enter().await.unwrap_err().message().contains("still taking in"));
}
