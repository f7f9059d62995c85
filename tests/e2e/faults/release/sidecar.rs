//! The last release's sidecar beside today's aggregator.

use sidelight_tests::required;

use crate::faults::audit::{assert_all_in_history, audit, measured_service, settle_service};
use crate::faults::daemon::Daemon;
use crate::faults::rig::{PLAIN, ROTATING, Rig, start_cluster};
use crate::faults::witness::Witness;

#[tokio::test]
#[ignore = "needs the last release's binary"]
async fn the_last_release_s_sidecar_loses_nothing_through_a_restart_of_each_side() {
    let mut rig = Rig::beside(start_cluster(2).await, Daemon::aggregator()).await;
    rig.hosts.iter_mut().for_each(|host| host.sidecar.use_binary(&required("SIDELIGHT_RELEASE")));
    let mut rig = rig.connect().await;
    let (mut witness, service) = (Witness::start(&rig), measured_service(&rig, PLAIN).await);
    rig.workload.group(PLAIN, 3);
    rig.workload.crash(PLAIN, 2);
    rig.workload.finish_job(ROTATING, 5).await;
    witness.look(&rig.client).await;

    rig.kill_aggregator();
    rig.workload.finish_job(PLAIN, 5).await;
    rig.hosts[PLAIN].sidecar.kill();
    rig.mend().await;
    settle_service(&rig, &service).await;
    let totals = audit(&rig, [&mut witness]).await;
    assert_eq!((totals.runs, totals.nested_runs), (7, 2));
    assert_all_in_history(&rig, &service).await;
}
