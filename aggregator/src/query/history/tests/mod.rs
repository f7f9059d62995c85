mod answers;
mod fixture;
mod model;
mod retention;
mod shared_store;

use sidelight_proto::ingest::v1::{RunRecord, UsageHello};
use sidelight_proto::time::{from_ms, now_ms};
use sidelight_proto::v1::{GetHistoryRequest, GetHistoryResponse, Point, Selector, Series};
use tonic::Status;

use crate::jobs::history::CompactionRound;
use crate::model::{DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, Span, round_down};
use crate::testing::*;

/// A whole hour, so many hours ago.
fn hours_ago(hours: i64) -> i64 {
    round_down(now_ms(), HOUR_MS) - hours * HOUR_MS
}

async fn sidecar(server: &TestServer, agent_id: &str, interval_ms: i64) -> TestSidecar {
    server.sidecar_with(UsageHello { interval_ms: interval_ms as u32, ..hello(agent_id) }).await
}

/// A run, and its cores and MiB in each interval from its start. It ends after the last.
struct Life(RunRecord, Vec<(f64, u64)>);

/// Reports after every interval of a span, with whatever of the runs has happened by then.
async fn report(server: &TestServer, agent_id: &str, span: Span, interval_ms: i64, lives: &[Life]) {
    let mut sidecar = sidecar(server, agent_id, interval_ms).await;
    for time_ms in (span.start..=span.end).step_by(interval_ms as usize) {
        let (mut runs, mut samples) = (Vec::new(), Vec::new());
        for Life(run, levels) in lives {
            let Ok(done) = usize::try_from((time_ms - run.started_at_ms) / interval_ms) else { continue };
            if done == 0 {
                runs.push(run.clone());
                samples.push(start_sample(&run.container_id, time_ms));
            } else if done <= levels.len() {
                let cores: f64 = levels[..done].iter().map(|(cores, _)| cores).sum();
                samples.push(sample(
                    &run.container_id,
                    time_ms,
                    cores * interval_ms as f64 / 1e3,
                    levels[done - 1].1,
                ));
                runs.extend((done == levels.len()).then(|| ended(run.clone(), time_ms, "TASK_FINISHED")));
            }
        }
        sidecar.send(time_ms, runs, samples).await;
    }
}

/// Runs compaction as if the clock were ahead by so much.
async fn run_compaction(server: &TestServer, ahead_ms: i64) {
    CompactionRound { service: server.compactor().clone(), now_ms: now_ms() + ahead_ms }
        .run(true)
        .await
        .unwrap();
}

/// Seals all that was reported. The restart saves the lifetime totals, which sealing waits for.
async fn sealed(server: TestServer) -> TestServer {
    let server = server.restart().await;
    run_compaction(&server, 0).await;
    assert!(server.store().snapshot(|db| db.agents_with_batches()).await.unwrap().is_empty());
    server
}

/// Reads `app=web role=a`.
fn selector(text: &str) -> Option<Selector> {
    let mut selector = Selector::default();
    for (field, value) in text.split_whitespace().map(|pair| pair.split_once('=').unwrap()) {
        match field {
            "framework" => &mut selector.framework,
            "role" => &mut selector.role,
            "app" => &mut selector.app,
            "task" => &mut selector.task,
            "run" => &mut selector.run,
            "agent" => &mut selector.agent,
            other => panic!("no field {other}"),
        }
        .push(value.into());
    }
    Some(selector)
}

async fn try_history(
    server: &TestServer,
    select: &str,
    group_by: &[&str],
    span: &Span,
    step_ms: Option<i64>,
) -> Result<GetHistoryResponse, Status> {
    let request = GetHistoryRequest {
        selector: selector(select),
        group_by: strings(group_by),
        since: Some(from_ms(span.start)),
        until: Some(from_ms(span.end)),
        step_seconds: step_ms.map(|ms| ms as f64 / 1e3),
        details: false,
    };
    super::get(server.queries(), &crate::model::caller::Caller::unlimited(), request)
        .await
        .map_err(Into::into)
}

async fn history(
    server: &TestServer,
    select: &str,
    group_by: &[&str],
    span: &Span,
    step_ms: i64,
) -> Vec<Series> {
    let response = try_history(server, select, group_by, span, Some(step_ms)).await.unwrap();
    assert_eq!(response.warnings, [""; 0]);
    response.series
}

async fn points(server: &TestServer, select: &str, span: &Span, step_ms: i64) -> Vec<Point> {
    history(server, select, &[], span, step_ms).await.remove(0).points
}

fn cores(points: &[Point]) -> Vec<Option<f64>> {
    points.iter().map(|point| point.cpu.unwrap().used.map(|cores| (cores * 1e6).round() / 1e6)).collect()
}

fn mib(points: &[Point]) -> Vec<Option<u64>> {
    points
        .iter()
        .map(|point| point.memory.unwrap().used.map(|bytes| (bytes / MIB as f64).round() as u64))
        .collect()
}

fn total_nanos(points: &[Point]) -> u64 {
    points.iter().filter_map(|point| point.cpu_seconds).map(|seconds| (seconds * 1e9).round() as u64).sum()
}

async fn finding_codes(server: &TestServer) -> Vec<String> {
    let diagnosis =
        crate::query::diagnosis::diagnose(&server.services().diagnosis, Default::default()).await.unwrap();
    diagnosis.findings.into_iter().map(|finding| finding.code).collect()
}
