//! Two processes on one directory, and SIGTERM.

use std::fs;

use sidelight_tests::until;

use crate::faults::audit::{assert_all_in_history, audit, measured_service, settle_service};
use crate::faults::rig::{PLAIN, Rig};
use crate::faults::witness::Witness;
use sidelight_test_support::relay::Network;

#[tokio::test]
async fn a_second_process_on_a_directory_is_refused_and_the_first_goes_on() {
    let mut rig = Rig::start(1).await;
    for (daemon, flag) in rig.daemons().zip(["--state-dir", "--data-dir"]) {
        let mut twin = daemon.twin();
        twin.start();
        assert_eq!(twin.exit().await.code(), Some(1));
        assert!(twin.log().contains("is using") && twin.log().contains(flag), "{}", twin.log());
        daemon.assert_alive();
    }
    rig.workload.finish_job(PLAIN, 2).await;
    assert_eq!(audit(&rig, [&mut Witness::start(&rig)]).await.runs, 1);
}

#[tokio::test]
async fn a_sidecar_delivers_its_spool_on_sigterm() {
    let mut rig = Rig::start(1).await;
    rig.set_network(Network::Cut);
    let id = rig.workload.finish_job(PLAIN, 2).await;
    let spool = rig.hosts[PLAIN].sidecar.dir.join("spool");
    let spooled = async || {
        let files = fs::read_dir(&spool).unwrap().map(|file| fs::read(file.unwrap().path()).unwrap());
        String::from_utf8_lossy(&files.flatten().collect::<Vec<_>>()).contains("TASK_FINISHED")
    };
    until(spooled, |spooled| *spooled).await;
    assert!(rig.client.runs().await.is_empty());

    // By now it waits for seconds between tries, so it is the signal that makes it dial.
    rig.set_network(Network::Open);
    rig.hosts[PLAIN].sidecar.terminate().await;
    assert_eq!(rig.client.runs().await[&id].tasks[0].state, "TASK_FINISHED");
    assert_eq!(fs::read_dir(&spool).unwrap().count(), 0);
}

#[tokio::test]
#[ignore = "takes ten seconds"]
async fn an_aggregator_closes_its_store_on_sigterm_although_streams_are_open_and_stalled() {
    let mut rig = Rig::start(1).await;
    let (mut witness, service) = (Witness::start(&rig), measured_service(&rig, PLAIN).await);
    witness.look(&rig.client).await;
    rig.set_network(Network::OneWay);
    rig.target.send_replace(None);
    rig.aggregator.terminate().await;
    assert!(!rig.aggregator.dir.join("sidelight.db-wal").exists(), "the database was not closed");

    rig.mend().await;
    settle_service(&rig, &service).await;
    audit(&rig, [&mut witness]).await;
    assert_all_in_history(&rig, &service).await;
}
