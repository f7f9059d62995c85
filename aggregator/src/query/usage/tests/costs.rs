use serde_json::Value;
use sidelight_proto::ingest::v1::{
    AgentStatus, Allocation, Label, RunKind, RunRecord, UsageBatch, UsageHello,
};
use sidelight_proto::time::{from_ms, now_ms};
use sidelight_proto::v1::{Charge, GetCostsResponse};

use crate::jobs::history::CompactionRound;
use crate::model::{DAY_MS, HOUR_MS, MINUTE_MS, round_down};
use crate::testing::*;

/// Two hours across midnight, on two agents of 8 cores, of which one stops reporting after the first.
/// Team `red` has 1 core and a GPU and uses half a core. An executor with 2 cores serves `red` and `blue`, and is idle.
async fn report(server: &TestServer) -> i64 {
    let start_ms = round_down(now_ms() - DAY_MS, DAY_MS) - HOUR_MS;
    let of_team = |id: &str, team: &str| {
        let labels = vec![Label::new("job", format!("{id}-20240102030001")), Label::new("team", team)];
        sidelight_proto::ingest::v1::TaskRecord { labels, ..task(id, start_ms) }
    };
    let own = RunRecord {
        tasks: vec![of_team("web", "red")],
        allocation: Some(Allocation { gpus: Some(1.0), ..allocation(1.0, 1024) }),
        ..command_run("a", "shop", "web", "web", start_ms)
    };
    let shared = RunRecord {
        tasks: vec![of_team("x", "red"), of_team("y", "blue")],
        kind: RunKind::Custom.into(),
        allocation: Some(allocation(2.0, 2048)),
        ..command_run("b", "mail", "pool", "pool", start_ms)
    };
    for (run, hours, cores) in [(own, 2, 0.5), (shared, 1, 0.0)] {
        let mut sidecar =
            server.sidecar_with(UsageHello { interval_ms: 600_000, ..hello(&run.agent_id) }).await;
        let status = Some(AgentStatus {
            capacity: Some(Allocation { gpus: Some(1.0), ..allocation(8.0, 8192) }),
            ..Default::default()
        });
        sidecar
            .send_batch(UsageBatch {
                status,
                ..batch(start_ms, vec![run.clone()], vec![start_sample(&run.container_id, start_ms)])
            })
            .await
            .unwrap();
        for minutes in (10..=60 * hours).step_by(10) {
            let time_ms = start_ms + minutes * MINUTE_MS;
            let ends =
                Vec::from_iter((minutes == 60 * hours).then(|| ended(run.clone(), time_ms, "TASK_FINISHED")));
            sidecar
                .send(
                    time_ms,
                    ends,
                    vec![sample(&run.container_id, time_ms, cores * 60.0 * minutes as f64, 512)],
                )
                .await;
        }
    }
    start_ms
}

async fn costs(server: &TestServer, query: &str, since_ms: i64, until_ms: i64) -> GetCostsResponse {
    let path = format!("/v1/costs?{query}&since={}&until={}", from_ms(since_ms), from_ms(until_ms));
    sidelight_proto::json::from_value(server.json(&path).await).unwrap()
}

async fn check(server: &TestServer, start_ms: i64) {
    let answer = costs(server, "group_by=label:team", start_ms, start_ms + 2 * HOUR_MS).await;
    let cores = |charge: Option<Charge>| charge.unwrap().core_hours;
    let ([blue, red], total) = (answer.rows.clone().try_into().unwrap(), answer.total.clone().unwrap());
    for (found, expected) in [
        (cores(red.allocated), 3.0),
        (cores(red.used), 1.0),
        (cores(red.idle), 2.0),
        (red.unmeasured.unwrap().gpu_hours, 2.0),
        (red.allocated.unwrap().money, 3.0 * 0.5 + 2.0 * 2.0),
        (cores(blue.allocated), 1.0),
        (cores(blue.unallocated), 5.0),
        (cores(total.unallocated), 20.0),
        (cores(answer.missing), 8.0),
        (cores(answer.capacity), 32.0),
    ] {
        assert_near(found, expected);
    }
    let money = |charge: Option<Charge>| charge.unwrap().money();
    assert_near(
        answer.capacity.unwrap().money,
        money(total.allocated) + money(total.unallocated) + money(answer.missing),
    );
    assert!(
        answer.warnings.concat().contains("did not report for 1 h in all, or 25%"),
        "{:?}",
        answer.warnings
    );

    let part =
        costs(server, "label=team=red&framework=shop", start_ms + 30 * MINUTE_MS, start_ms + 2 * HOUR_MS)
            .await;
    assert_near(cores(part.total.unwrap().used), 0.75);
    let days = costs(server, "group_by=role", start_ms - 3 * DAY_MS, now_ms()).await;
    assert_near(cores(days.total.unwrap().allocated), 4.0);
}

#[tokio::test]
async fn costs_add_up_to_the_capacity_before_and_after_sealing_and_for_a_store_that_had_none() {
    let prices = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&prices, "cpu = 0.5\ngpu = 2").unwrap();
    let server = TestServer::with(|config| config.prices_file = Some(prices.path().into())).await;
    let start_ms = report(&server).await;
    let compact = async || {
        CompactionRound { service: server.compactor().clone(), now_ms: now_ms() }.run(false).await.unwrap()
    };
    check(&server, start_ms).await;
    compact().await;
    check(&server, start_ms).await;
    server.store().forget_costs().await;
    check(&server, start_ms).await;
    compact().await;
    assert!(server.store().count_rows("cost_sums").await > 0);
    check(&server, start_ms).await;
}

#[tokio::test]
async fn what_costs_cannot_tell_is_said_and_not_billed_as_zero() {
    let server = TestServer::start().await;
    let start_ms = report(&server).await;
    let before = costs(&server, "", start_ms - 5 * HOUR_MS, start_ms - 4 * HOUR_MS).await;
    assert_eq!((before.total.unwrap().allocated, before.capacity), (None, None));
    assert!(before.warnings[0].contains("There is data for 0 s"), "{:?}", before.warnings);
    let by_job = costs(&server, "group_by=label:job", start_ms, start_ms + HOUR_MS).await;
    assert!(
        by_job.warnings.concat().contains("--cost-label")
            && by_job.rows[0].allocated.unwrap().money.is_none()
    );
    let refusal: Value = server.get("/v1/costs?group_by=task").await.json().await.unwrap();
    assert!(refusal["error"]["message"].as_str().unwrap().starts_with("costs go by framework"));
    assert_eq!(server.get("/v1/costs?label=job=web-20240102030001").await.status(), 400);

    // One agent comes back after more than a day, so all of the hours between are missing.
    server.sidecar("b").await.send(now_ms(), vec![], vec![]).await;
    let missing = costs(&server, "", start_ms, start_ms + 10 * HOUR_MS).await.missing.unwrap();
    assert!(missing.core_hours >= Some(8.0 * 9.0), "{missing:?}");
}
