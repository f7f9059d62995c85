//! An upgrade from the last release while tasks come, print and go: first the aggregator, then each sidecar.

use std::time::Duration;

use sidelight_tests::required;

use super::aggregator_on;
use crate::faults::audit::{assert_all_in_history, audit, measured_service, settle_service};
use crate::faults::daemon::{BINARY, Daemon};
use crate::faults::rig::{PLAIN, ROTATING, Rig, start_cluster};
use crate::faults::servers;
use crate::faults::witness::Witness;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs the last release's binary"]
async fn a_data_directory_is_upgraded_under_load() {
    upgrade(Daemon::aggregator()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs the last release's binary, PostgreSQL and MinIO"]
async fn a_shared_store_is_upgraded_under_load_beside_an_old_aggregator() {
    let (postgres, s3) = servers::start().await;
    // It comes first, so it keeps the duties, and seals what the new one stores.
    let mut old = aggregator_on(&postgres, &s3);
    old.use_binary(&required("SIDELIGHT_RELEASE"));
    old.serve().await;
    upgrade(aggregator_on(&postgres, &s3)).await;
    old.assert_alive();
}

async fn upgrade(aggregator: Daemon) {
    let mut rig = Rig::beside(start_cluster(2).await, aggregator).await;
    rig.began_on_first_release = true;
    rig.daemons().for_each(|daemon| daemon.use_binary(&required("SIDELIGHT_RELEASE")));
    let mut rig = rig.connect().await;
    let (mut witness, service) = (Witness::start(&rig), measured_service(&rig, PLAIN).await);

    work(&mut rig, &mut witness).await;
    rig.aggregator.terminate().await;
    rig.aggregator.use_binary(BINARY);
    rig.aggregator = rig.aggregator.flushing();
    rig.mend().await;
    for agent in [PLAIN, ROTATING] {
        work(&mut rig, &mut witness).await;
        rig.hosts[agent].sidecar.terminate().await;
        rig.hosts[agent].sidecar.use_binary(BINARY);
        rig.mend().await;
    }
    work(&mut rig, &mut witness).await;

    settle_service(&rig, &service).await;
    let totals = audit(&rig, [&mut witness]).await;
    assert_eq!((totals.runs, totals.nested_runs), (1 + 4 * 2 * 5, 4 * 2 * 2));
    assert_all_in_history(&rig, &service).await;
    println!("{totals:.2?}");
}

/// Launches work on both agents, some of which goes on through the next step of the upgrade.
async fn work(rig: &mut Rig, witness: &mut Witness) {
    for agent in [PLAIN, ROTATING] {
        rig.workload.job(agent, 30);
        rig.workload.group(agent, 20);
        rig.workload.finish_job(agent, 3).await;
    }
    // So that a released sidecar is asked to hold its samples.
    tokio::time::sleep(Duration::from_secs(1)).await;
    witness.look(&rig.client).await;
}
