use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{DetailSample, Sample, UsageBatch};
use sidelight_proto::v1::BottleneckKind::{ShortOfMemory, Starved, Throttled, WaitingForDisk};

use super::*;
use crate::jobs::history::CompactionRound;
use crate::model::HOUR_MS;
use crate::testing::*;

const TASKS: [&str; 7] = ["healthy", "throttled", "starved", "thrashing", "writing", "syncing", "hog"];

/// Five minutes of a host with two cores. `hog` is of another framework.
async fn report(server: &TestServer, start_ms: i64) {
    let mut sidecar = server.sidecar("a").await;
    let runs = TASKS.map(|id| command_run("a", if id == "hog" { "other" } else { "shop" }, id, id, start_ms));
    let zero =
        |id| Sample { cpu_periods: Some(0), cpu_throttled_periods: Some(0), ..start_sample(id, start_ms) };
    sidecar.send(start_ms, runs.into(), TASKS.map(zero).into()).await;
    for step in 1..=30 {
        let time_ms = start_ms + step as i64 * SLOT_MS;
        let read = |id| Sample {
            cpu_periods: Some(100 * step),
            cpu_throttled_periods: Some(if id == "throttled" { 90 * step } else { step }),
            ..sample(id, time_ms, step as f64 * if id == "hog" { 12.0 } else { 0.4 }, 40)
        };
        let calm = DetailSample {
            covered_ms: SLOT_MS as u32,
            working_set_bytes: Some(50 * MIB),
            cpu_wait_ms: Some(100),
            io_wait_ms: Some(0),
            refaults: Some(0),
            memory_limit_hits: Some(0),
            io_write_bytes: Some(10_000),
            ..DetailSample::default()
        };
        let of_run = |id| match id {
            "throttled" | "starved" => DetailSample { cpu_wait_ms: Some(8000), ..calm },
            "thrashing" => DetailSample {
                refaults: Some(99_000),
                memory_limit_hits: Some(900),
                io_wait_ms: Some(9000),
                ..calm
            },
            "writing" => DetailSample { memory_limit_hits: Some(900), ..calm },
            "syncing" if step > 20 => DetailSample { io_wait_ms: Some(9000), ..calm },
            _ => calm,
        };
        let host = DetailSample { busy_cpu_ms: Some(19_400), all_cpu_ms: Some(20_000), ..calm };
        let details = TASKS
            .iter()
            .map(|id| DetailSample { run_key: run_key(id), ..of_run(id) })
            .chain([host])
            .collect();
        sidecar
            .send_batch(UsageBatch { details, ..batch(time_ms, vec![], TASKS.map(read).into()) })
            .await
            .unwrap();
    }
}

async fn explain(server: &TestServer, caller: &Caller, task: &str) -> GetBottlenecksResponse {
    let selector = Some(Selector { task: strings(&[task]), ..Selector::default() });
    let since = Some(from_ms(now_ms() - 3 * HOUR_MS));
    get(server.queries(), caller, GetBottlenecksRequest { selector, since, until: None }).await.unwrap()
}

#[tokio::test]
async fn each_slow_task_gets_its_own_reason_from_batches_samples_and_minutes() {
    let (server, start_ms) = (TestServer::start().await, round_down(now_ms() - 2 * HOUR_MS, HOUR_MS));
    report(&server, start_ms).await;
    let server = server.restart().await;
    for later_ms in [None, Some(0), Some(HOUR_MS)] {
        if let Some(later_ms) = later_ms {
            CompactionRound { service: server.compactor().clone(), now_ms: now_ms() + later_ms }
                .run(false)
                .await
                .unwrap();
        }
        let expected =
            [None, Some(Throttled), Some(Starved), Some(ShortOfMemory), None, Some(WaitingForDisk)];
        for (task, expected) in TASKS.into_iter().zip(expected) {
            let answer = explain(&server, &Caller::unlimited(), task).await;
            let kinds: Vec<_> = answer.bottlenecks.iter().map(|it| it.kind()).collect();
            assert_eq!(
                (kinds, answer.missing.len()),
                (Vec::from_iter(expected), 0),
                "{task}, {later_ms:?}: {answer:#?}"
            );
        }
        let (since, until) = (from_ms(start_ms), from_ms(start_ms + 5 * MINUTE_MS));
        let history =
            server.json(&format!("/v1/history?agent=a&details&step=1m&since={since}&until={until}")).await;
        let point = &history["series"][0]["points"][2];
        assert_near(point["details"]["memory_working_set_bytes"].as_f64(), (7 * 50 * MIB) as f64);
        assert_near(point["io_write_bytes_per_second"].as_f64(), 7000.0);
        assert_near(point["host"]["other_cores"].as_f64(), 0.5);
    }
}

#[tokio::test]
async fn a_starved_task_is_told_its_neighbours_if_the_caller_may_see_them() {
    let server = TestServer::start().await;
    report(&server, round_down(now_ms() - 5 * MINUTE_MS, SLOT_MS)).await;
    let whole = explain(&server, &Caller::unlimited(), "starved").await.bottlenecks.remove(0);
    assert!(
        whole.summary.ends_with("0.5 of them outside Mesos's tasks. Beside it ran hog (1.2 cores)."),
        "{whole:?}"
    );
    let limited = explain(&server, &Caller::limited_to("id-of-shop"), "starved").await;
    assert!(limited.bottlenecks.len() == 1 && !format!("{limited:?}").contains("hog"), "{limited:?}");

    assert!(limited.host.is_none() && !limited.bottlenecks[0].summary.contains("host"), "{limited:?}");
    assert_near(Some(server.metric_sum("cluster_memory_working_set_bytes").await), (7 * 50 * MIB) as f64);
    let usage = server.json("/v1/usage?task=starved").await;
    assert_near(usage["total"]["details"]["cpu_wait_percent"].as_f64(), 80.0);
}
