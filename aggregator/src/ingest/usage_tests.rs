use std::time::Duration;

use sidelight_proto::ingest::v1::ingest_service_client::IngestServiceClient;
use sidelight_proto::ingest::v1::{
    AgentStatus, Identity, RunEnd, RunRecord, TroubleReport, UsageBatch, UsageHello,
};
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{self, DiagnoseRequest, GetUsageRequest, ListRunsRequest, Severity};
use tonic::Code;

use crate::model::{CallError, finding};
use crate::testing::*;

async fn runs(server: &TestServer) -> Vec<v1::Run> {
    server.usage().await.list_runs(ListRunsRequest::default()).await.unwrap().into_inner().runs
}

async fn usage(server: &TestServer) -> v1::GetUsageResponse {
    server.usage().await.get_usage(GetUsageRequest::default()).await.unwrap().into_inner()
}

async fn finding_codes(server: &TestServer) -> Vec<String> {
    let findings =
        server.usage().await.diagnose(DiagnoseRequest::default()).await.unwrap().into_inner().findings;
    assert!(findings.iter().all(|finding| !finding.problem.is_empty() && !finding.remedy.is_empty()));
    findings.into_iter().map(|finding| finding.code).collect()
}

fn from_another_directory(agent_id: &str) -> UsageHello {
    UsageHello {
        identity: Some(Identity { state_id: "other".into(), ..identity(agent_id) }),
        ..hello(agent_id)
    }
}

/// The batch of some second of run `c`, which uses half a core and one more MiB every second.
fn second(start_ms: i64, n: i64) -> UsageBatch {
    let time = start_ms + n * 1000;
    match n {
        0 => batch(time, vec![command_run("s0", "web", "t", "c", time)], vec![start_sample("c", time)]),
        _ => batch(time, vec![], vec![sample("c", time, 0.5 * n as f64, n as u64)]),
    }
}

/// What twenty such seconds must add up to, however they arrived.
async fn assert_twenty_seconds(server: &TestServer) {
    let runs = runs(server).await;
    assert_eq!(runs.len(), 1);
    assert_near(runs[0].cpu_seconds, 10.0);
    assert_near(runs[0].mean_rss_bytes, 10.5 * MIB as f64);
    assert_near(usage(server).await.rows[0].cpu.unwrap().used, 0.5);
}

#[tokio::test]
async fn crashes_and_repeated_batches_lose_nothing_and_add_nothing() {
    for seed in 0..4 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut server = TestServer::start().await;
        let (start, mut acknowledged) = (now_ms() - 20_000, 0);
        while acknowledged <= 20 {
            let mut sidecar = server.sidecar("s0").await;
            assert_eq!(sidecar.welcome.committed, acknowledged, "seed {seed}");
            sidecar.sequence = acknowledged.saturating_sub(random.u64(0..3));
            for n in sidecar.sequence..(acknowledged + random.u64(3..9)).min(21) {
                sidecar.send_batch(second(start, n as i64)).await.unwrap();
            }
            acknowledged = sidecar.sequence;
            server = if random.bool() { server.crash().await } else { server.restart().await };
        }
        assert_twenty_seconds(&server).await;
    }
}

#[tokio::test]
async fn a_second_sidecar_fences_the_first_and_its_backlog_counts_once() {
    let server = TestServer::start().await;
    let start = now_ms() - 20_000;
    let mut first = server.sidecar("s0").await;
    for n in 0..=12 {
        first.send_batch(second(start, n)).await.unwrap();
    }
    let mut other = server.sidecar_with(from_another_directory("s0")).await;
    assert_eq!((other.welcome.committed, &other.welcome.live_container_ids), (0, &strings(&["c"])));
    assert_eq!(first.send_batch(second(start, 13)).await.unwrap_err().code(), Code::Aborted);
    for n in 0..=20 {
        other.send_batch(second(start, n)).await.unwrap();
    }
    assert_twenty_seconds(&server).await;
    assert_eq!(finding_codes(&server).await, ["two-sidecars"]);
}

#[tokio::test]
async fn a_new_store_takes_the_runs_of_the_hello_and_a_restored_one_their_ends() {
    let server = TestServer::start().await;
    let now = now_ms();
    let run = command_run("s0", "web", "t", "c", now);
    let with = |run: &RunRecord| UsageHello { runs: vec![run.clone()], ..hello("s0") };
    server.sidecar_with(with(&run)).await.send(now, vec![], vec![sample("c", now, 3.0, 1)]).await;
    for (at_ms, cpu_nanos) in [(now + 1, 4_000_000_000), (now + 2, 5_000_000_000)] {
        let end = Some(RunEnd { at_ms, cpu_nanos: Some(cpu_nanos), ..Default::default() });
        server.sidecar_with(with(&RunRecord { end, ..run.clone() })).await;
    }
    let first_end = Some(sidelight_proto::time::from_ms(now + 1));
    let runs = runs(&server).await;
    assert_eq!((runs.len(), runs[0].cpu_seconds, runs[0].ended_at), (1, Some(4.0), first_end));
}

#[tokio::test]
async fn an_agent_with_a_new_id_is_expected_once_and_ends_its_old_runs() {
    let server = TestServer::start().await;
    let start = now_ms() - 20_000;
    let mut before = server.sidecar("s0").await;
    for n in 0..=20 {
        before.send_batch(second(start, n)).await.unwrap();
    }
    let identity = Some(Identity { agent_id: "s9".into(), ..identity("s0") });
    let mut after = server
        .sidecar_with(UsageHello { identity, previous_agent_ids: strings(&["s0"]), ..hello("s0") })
        .await;
    assert_eq!((after.welcome.committed, &after.welcome.live_container_ids), (21, &strings(&["c"])));
    assert_twenty_seconds(&server).await;

    let end = Some(RunEnd { at_ms: now_ms(), ..Default::default() });
    after
        .send(now_ms(), vec![RunRecord { container_id: "c".into(), end, ..Default::default() }], vec![])
        .await;
    let coverage = usage(&server).await.coverage.unwrap();
    assert_eq!((coverage.agents_expected, coverage.containers_running), (1, 0));
    let run = runs(&server).await.remove(0);
    assert_eq!((run.agent_id.as_str(), run.cpu_seconds, run.ended_at.is_some()), ("s0", Some(10.0), true));
}

#[tokio::test]
async fn an_odd_record_costs_only_itself() {
    let server = TestServer::start().await;
    let now = now_ms();
    let good = command_run("s0", "web", "t", "c", now);
    let mut absurd = command_run("s0", "web", "u", "d", i64::MIN);
    absurd.allocation = Some(allocation(f64::NAN, 1));
    absurd.tasks[0].message = "é".repeat(10_000);
    let impostor = ended(command_run("s0", "other", "v", "c", now), now, "TASK_FAILED");
    let samples =
        vec![sample("d", i64::MAX, 1.0, 1), sample("unknown", now, 1.0, 1), sample("c", now, 2.0, 1)];
    server.sidecar("s0").await.send(now, vec![RunRecord::default(), absurd, good, impostor], samples).await;

    let runs = runs(&server).await;
    assert_eq!(runs.len(), 2);
    assert_eq!(
        (runs[0].framework_name.as_str(), runs[0].cpu_seconds, runs[0].ended_at),
        ("web", Some(2.0), None)
    );
    assert_eq!((runs[1].allocated_cpus, runs[1].tasks[0].message.len()), (None, 4095));
}

#[tokio::test]
async fn a_silent_agent_is_reported_and_then_forgotten_and_its_runs_stay() {
    let server = TestServer::with(|config| config.forget_agents_after = Duration::from_secs(100)).await;
    for (agent, silent_ms) in [("s0", 50_000), ("s1", 200_000)] {
        let then = now_ms() - silent_ms;
        server
            .sidecar(agent)
            .await
            .send(then, vec![command_run(agent, "web", agent, agent, then)], vec![])
            .await;
    }
    let server = server.restart().await;
    assert_eq!(usage(&server).await.coverage.unwrap().agents_expected, 1);
    assert_eq!(finding_codes(&server).await, ["sidecar-away"]);
    let runs = runs(&server).await;
    assert!(runs.len() == 2 && runs.iter().all(|run| run.agent_silent && run.ended_at.is_none()), "{runs:?}");
}

#[tokio::test]
async fn doubtful_figures_are_explained() {
    let server = TestServer::start().await;
    assert_eq!(finding_codes(&server).await, ["no-agents"]);

    let refused = finding::error("refused", "No.", "Ask nicely.");
    let report = TroubleReport { identity: Some(identity("s0")), findings: vec![refused] };
    IngestServiceClient::new(server.channel().await).report_trouble(report).await.unwrap();
    assert_eq!(finding_codes(&server).await, ["refused"]);

    let late = now_ms() - 60_000;
    let mut sidecar = server.sidecar_with(UsageHello { time_ms: late, ..hello("s0") }).await;
    let own = finding::new(Severity::Info, "own", "Something.", "Nothing.");
    let status = Some(AgentStatus { findings: vec![own], dropped_runs: 2, ..Default::default() });
    let unmeasured = command_run("s0", "web", "t", "c", late - 60_000);
    sidecar.send_batch(UsageBatch { status, ..batch(late, vec![unmeasured], vec![]) }).await.unwrap();
    assert_eq!(
        finding_codes(&server).await,
        ["containers-unmeasured", "clock-skew", "spool-overflowed", "own"]
    );

    let same = finding::error("containers-unmeasured", "1 running.", "Look.");
    let status = Some(AgentStatus { findings: vec![same], ..Default::default() });
    sidecar.send_batch(UsageBatch { status, ..batch(late, vec![], vec![]) }).await.unwrap();
    assert_eq!(finding_codes(&server).await, ["containers-unmeasured", "clock-skew"]);
}

#[tokio::test]
async fn an_end_is_no_earlier_than_the_last_sample() {
    for end_after_ms in [0, 3] {
        let (server, start_ms) = (TestServer::start().await, now_ms() - 60_000);
        let mut sidecar = server.sidecar("s0").await;
        for n in 0..=5 {
            sidecar.send_batch(second(start_ms, n)).await.unwrap();
        }
        drop(sidecar);
        let server = server.crash().await;
        let end = Some(RunEnd { at_ms: start_ms + end_after_ms, ..RunEnd::default() });
        let orphan = RunRecord { container_id: "c".into(), end, ..RunRecord::default() };
        server.sidecar("s0").await.send(now_ms(), vec![orphan], vec![]).await;
        let run = runs(&server).await.remove(0);
        assert_eq!(run.ended_at, Some(sidelight_proto::time::from_ms(start_ms + 5000)));
        assert_near(run.cpu_percent_of_allocated, 50.0);
    }
}

#[tokio::test]
async fn runs_that_another_host_reported_first_are_counted_and_named() {
    let (server, now) = (TestServer::start().await, now_ms());
    let of = |agent_id| {
        ["c", "d"].map(|id| ended(command_run(agent_id, "web", id, id, now), now, "TASK_FINISHED"))
    };
    let (mut first, mut second) = (server.sidecar("s0").await, server.sidecar("s1").await);
    first.send(now, of("s0").into(), vec![]).await;
    for _ in 0..2 {
        second.send(now, of("s1").into(), vec![]).await;
    }
    let diagnosis = server.usage().await.diagnose(DiagnoseRequest::default()).await.unwrap().into_inner();
    let [found] = &diagnosis.findings[..] else { panic!("{diagnosis:?}") };
    assert_eq!((&*found.code, &*found.hostname), ("runs-of-another-host", "host-s1"));
    assert!(found.problem.contains("2 runs") && found.problem.contains("of host-s0"), "{}", found.problem);
    assert!(runs(&server).await.iter().all(|run| run.hostname == "host-s0"));
}

#[tokio::test]
async fn runs_that_were_reported_under_an_assumed_host_name_follow_their_agent() {
    let (server, start) = (TestServer::start().await, now_ms() - 20_000);
    let assumed = Some(Identity { hostname: "machine".into(), ..identity("s0") });
    let mut before = server.sidecar_with(UsageHello { identity: assumed, ..hello("s0") }).await;
    for n in 0..=20 {
        before.send_batch(second(start, n)).await.unwrap();
    }
    let named = |agent_id: &str, assumed_hostname: &str| UsageHello {
        identity: Some(Identity { agent_id: agent_id.into(), ..identity("s0") }),
        previous_agent_ids: strings(&["s0"]),
        assumed_hostname: assumed_hostname.into(),
        ..hello("s0")
    };
    assert_eq!(server.sidecar_with(named("s8", "another")).await.welcome.live_container_ids, strings(&[]));
    assert_eq!(server.sidecar_with(named("s9", "machine")).await.welcome.live_container_ids, strings(&["c"]));
    assert_twenty_seconds(&server).await;
    assert_eq!(runs(&server).await[0].hostname, "host-s0");
}

#[tokio::test]
async fn an_agent_that_returns_under_its_old_id_takes_back_nothing_of_a_run_that_has_ended() {
    let (server, start) = (TestServer::start().await, now_ms() - 20_000);
    let mut old = server.sidecar("s0").await;
    for n in 0..=2 {
        old.send_batch(second(start, n)).await.unwrap();
    }
    drop(old);
    let identity = Some(Identity { agent_id: "s9".into(), state_id: "other".into(), ..identity("s0") });
    let mut new = server.sidecar_with(UsageHello { identity, ..hello("s0") }).await;
    let run = command_run("s0", "web", "t", "c", start);
    new.send(start + 2500, vec![run.clone()], vec![]).await;
    for n in 3..=20 {
        new.send_batch(second(start, n)).await.unwrap();
    }
    let end = ended(run, start + 20_000, "TASK_FINISHED");
    new.send(start + 20_000, vec![end.clone()], vec![]).await;
    let before = runs(&server).await;
    assert_near(before[0].cpu_seconds, 10.0);

    let mut old = server.sidecar("s0").await;
    old.send(now_ms(), vec![end], vec![sample("c", start + 3000, 1.5, 3)]).await;
    assert_eq!(runs(&server).await, before);
    let history = server.json("/v1/history?since=1h&step_seconds=3600").await;
    let points = history["series"][0]["points"].as_array().unwrap();
    assert_near(Some(points.iter().filter_map(|point| point["cpu_seconds"].as_f64()).sum()), 10.0);
}

#[tokio::test]
async fn an_agent_that_learns_its_name_is_selected_by_it_with_all_its_runs() {
    let (server, start) = (TestServer::start().await, now_ms() - 2000);
    let assumed = Some(Identity { hostname: "machine".into(), ..identity("s0") });
    let mut before = server.sidecar_with(UsageHello { identity: assumed, ..hello("s0") }).await;
    before.send_batch(second(start, 0)).await.unwrap();
    server.sidecar("s0").await.send_batch(second(start, 1)).await.unwrap();
    assert_eq!(server.json("/v1/usage?agent=host-s0").await["total"]["containers"], 1);
}

#[tokio::test]
async fn a_stream_s_failure_is_not_lost_behind_replies_that_wait() {
    let server = TestServer::start().await;
    let (replies, outbound) = tokio::sync::mpsc::channel(super::REPLY_QUEUE);
    (0..super::REPLY_QUEUE).for_each(|reply| replies.try_send(Ok(reply)).unwrap());
    let session =
        async move { Err(CallError::invalid_argument(format!("{} places left", replies.capacity()))) };
    let all: Vec<_> =
        futures_util::StreamExt::collect(server.services().ingest.replies_of(session, outbound)).await;
    assert_eq!((all.len(), all.last().unwrap().is_err()), (super::REPLY_QUEUE + 1, true));
}
