//! What aggregators say and do while PostgreSQL or S3 is away, and what they tell of each other.

use sidelight_proto::v1::{DiagnoseRequest, DiagnoseResponse, Finding, Outage};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::*;

async fn diagnosis(server: &TestServer) -> DiagnoseResponse {
    server.usage().await.diagnose(DiagnoseRequest::default()).await.unwrap().into_inner()
}

async fn await_finding(server: &TestServer, code: &str) -> Finding {
    eventually(async || diagnosis(server).await.findings.into_iter().find(|finding| finding.code == code))
        .await
}

/// Waits until `/readyz` holds these words, and gRPC health agrees with it.
async fn await_readiness(server: &TestServer, words: &str) {
    let (code, status) =
        if words == "ready" { (200, ServingStatus::Serving) } else { (503, ServingStatus::NotServing) };
    eventually(async || {
        let response = server.get("/readyz").await;
        let health =
            HealthClient::new(server.channel().await).check(HealthCheckRequest::default()).await.unwrap();
        let agree = response.status() == code && health.get_ref().status() == status;
        (agree && response.text().await.unwrap().contains(words)).then_some(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn without_its_database_an_aggregator_says_so_sends_clients_away_and_recovers() {
    for network in [Network::Cut, Network::Stalled] {
        let (a, cable) = behind_cable(Engine::Database).await;
        let (mut sidecar, run) = (Sidecar::connect(&a, "a").await, running("web", "c1"));
        sidecar.start(&run, "before\n").await;
        let mut call = Call::begin(&a, following("web")).await.unwrap();
        call.expect("before\n").await;

        cable.set(network);
        await_readiness(&a, "PostgreSQL is out of reach").await;
        assert_refused(sidecar.output.next().await, Code::Unavailable, "try another aggregator");
        assert_eq!(call.finish().await.unwrap_err().code(), Code::Unavailable);
        let DiagnoseResponse { findings, coverage, .. } = diagnosis(&a).await;
        assert_eq!(findings.iter().map(|finding| &*finding.code).collect::<Vec<_>>(), ["database-away"]);
        assert_eq!(coverage.unwrap().outage(), Outage::DatabaseAway);

        cable.set(Network::Open);
        await_readiness(&a, "ready").await;
        let mut sidecar = Sidecar::connect(&a, "a").await;
        let mut file = sidecar.output.open(&run, "stdout").await;
        sidecar.output.write(&mut file, "after\n").await;
        assert_eq!(read(&a, of_task("web")).await.text(), "before\nafter\n");
        assert_eq!(diagnosis(&a).await.coverage.unwrap().outage, None);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn without_blocks_new_output_is_stored_and_sealed_output_is_no_gap() {
    let (a, cable) = behind_cable(Engine::Blocks).await;
    let mut sidecar = Sidecar::connect(&a, "a").await;
    sidecar.archive(&finished("old", "c1"), "sealed\n").await;
    seal(&a).await;
    let b = cable.neighbour(&a).await;

    cable.set(Network::Cut);
    await_readiness(&a, "S3 is out of reach").await;
    assert_eq!(a.get("/readyz?exclude=blocks").await.status(), 200);
    assert_eq!(diagnosis(&a).await.coverage.unwrap().outage(), Outage::BlocksAway);
    assert_eq!(try_read(&a, of_task("old")).await.unwrap_err().code(), Code::Unavailable);
    sidecar.archive(&finished("new", "c2"), "recent\n").await;
    assert_eq!(read(&a, of_task("new")).await.text(), "recent\n");
    // An aggregator that still has the blocks takes over, and tells of the other's trouble.
    eventually(async || b.queries().peers.holds(Duty::Output).then_some(())).await;
    let port = a.url().rsplit(':').next().unwrap().to_owned();
    assert!(await_finding(&b, "blocks-away").await.problem.contains(&port));

    cable.set(Network::Open);
    await_readiness(&a, "ready").await;
    assert_eq!(read(&a, of_task("old")).await.outcome(), ("sealed\n", EndReason::RunEnded, true));
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn an_aggregator_that_starts_during_an_outage_waits_for_its_end() {
    for engine in [Engine::Database, Engine::Blocks] {
        let (a, cable) = behind_cable(engine).await;
        cable.set(Network::Cut);
        let mend = async {
            tokio::time::sleep(Duration::from_secs(2)).await;
            cable.set(Network::Open);
        };
        let (late, ()) = tokio::join!(a.another(|_| {}), mend);
        await_readiness(&late, "ready").await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn doctor_tells_of_trouble_reported_elsewhere_and_of_settings_that_differ() {
    let [a, b] = aggregators(|_| {}).await;
    let findings = vec![Finding { code: "wrong-agent-address".into(), ..Finding::default() }];
    let report = TroubleReport { identity: Some(identity("a")), findings };
    ingest_service_client::IngestServiceClient::new(a.channel().await).report_trouble(report).await.unwrap();
    assert_eq!(await_finding(&b, "wrong-agent-address").await.hostname, "host-a");
    assert_eq!(diagnosis(&a).await.findings, diagnosis(&b).await.findings);
    assert_eq!(diagnosis(&b).await.findings.len(), 1);

    let _c = a.another(|config| config.output.retention /= 2).await;
    await_finding(&b, "aggregators-differ").await;
}
