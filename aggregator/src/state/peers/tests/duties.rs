//! Each duty is done by one aggregator, and passes on when that one is gone.

use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;

use super::*;
use crate::model::GraphiteConfig;
use crate::store::duties::Term;

fn holds(server: &TestServer, duty: Duty) -> bool {
    server.queries().peers.holds(duty)
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn sealing_and_expiry_pass_on_when_their_aggregator_stops() {
    let [a, b] = aggregators(|config| config.output.block_bytes = 1).await;
    for duty in [Duty::History, Duty::Output] {
        assert_eq!([holds(&a, duty), holds(&b, duty)], [true, false]);
    }
    let mut sidecar = Sidecar::connect(&b, "a").await;
    let mut file = sidecar.start(&running("web", "c1"), "sealed by one\n").await;
    let await_blocks = async |count| {
        eventually(async || (b.store().count_rows("output_blocks").await == count).then_some(())).await;
    };
    await_blocks(1).await;

    a.queries().shutdown.cancel();
    sidecar.output.write(&mut file, "and the other\n").await;
    await_blocks(2).await;
    assert!(holds(&b, Duty::History));
    assert_eq!(read(&b, of_task("web")).await.text(), "sealed by one\nand the other\n");
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn a_holder_that_was_paused_commits_nothing_and_sweeps_nothing() {
    let (a, cable) = behind_cable(Engine::Database).await;
    let b = cable.neighbour(&a).await;
    let stale = Term { duty: Duty::Output, member: a.queries().peers.member().unwrap() };
    let store = a.store();
    stale.bind(store.confirm_term()).await.unwrap();

    cable.set(Network::Stalled);
    eventually(async || holds(&b, Duty::Output).then_some(())).await;
    assert!(!holds(&a, Duty::Output));
    cable.set(Network::Open);
    eventually(async || a.queries().peers.member()).await;

    // To the former holder, the new one's next block looks like a stray.
    let unlisted = b.store().blocks().put("test", b"soon listed".into()).await.unwrap();
    assert_eq!(store.blocks().list("test").await.unwrap(), [unlisted]);
    let refusal = stale.bind(store.blocks_to_sweep("test")).await.unwrap_err();
    assert!(refusal.to_string().contains("taken over"), "{refusal}");

    Sidecar::connect(&b, "a").await.archive(&finished("web", "c1"), "kept\n").await;
    assert!(stale.bind(crate::jobs::output::expire_oldest(a.compactor())).await.is_err());
    assert_eq!([holds(&a, Duty::Output), holds(&b, Duty::Output)], [false, true]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn one_aggregator_pushes_to_graphite_and_its_successor_counts_from_zero() {
    let [plain] = aggregators(|_| {}).await;
    let carbon = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let pusher = async |prefix: &str| {
        let to = GraphiteConfig::new(carbon.local_addr().unwrap().to_string());
        let to = GraphiteConfig { prefix: prefix.into(), interval: Duration::from_secs(1), ..to };
        plain.another(|config| config.graphite = Some(to)).await
    };
    let (a, b) = (pusher("a").await, pusher("b").await);
    let next_push = async || {
        let mut text = String::new();
        carbon.accept().await.unwrap().0.read_to_string(&mut text).await.unwrap();
        text
    };
    let mut sidecar = Sidecar::connect(&b, "a").await;
    let mut file = sidecar.start(&running("web", "c1"), "12345").await;
    for _ in 0..3 {
        assert!(next_push().await.starts_with("a."));
    }

    a.queries().shutdown.cancel();
    let first = eventually(async || Some(next_push().await).filter(|text| text.starts_with("b."))).await;
    assert!(first.contains("b.output.received_bytes_total 0 "), "{first}");
    sidecar.output.write(&mut file, "678").await;
    eventually(async || next_push().await.find("b.output.received_bytes_total 3 ")).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn a_commit_that_outlasts_a_members_life_costs_nobody_its_place() {
    let [a, b] = aggregators(|_| {}).await;
    let members = || [&a, &b].map(|server| server.queries().peers.member().unwrap());
    let before = members();
    b.store().run_sql("UPDATE output_state SET recent_bytes = 0 WHERE pg_sleep(8) IS NOT NULL").await;
    assert_eq!(members(), before);
    assert!(holds(&a, Duty::Output));
}
