//! A data directory that is lost, or restored from a backup.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use sidelight_proto::v1::{CpuAccuracy, GapReason};
use sidelight_tests::{soon, until};
use tokio::process::Command;
use tonic::Code;

use crate::faults::audit::{assert_all_in_history, audit, measured_service, settle_service};
use crate::faults::daemon::{BINARY, Daemon};
use crate::faults::rig::{PLAIN, Rig};
use crate::faults::witness::Witness;
use sidelight_test_support::relay::Network;

/// Runs a job until the store has all of it, and gives its container's id.
async fn archived_job(rig: &mut Rig, witness: &Witness) -> String {
    let id = rig.workload.finish_job(PLAIN, 3).await;
    witness.until_ended(&[&id]).await;
    until(async || rig.client.runs().await, |runs| runs[&id].ended_at.is_some()).await;
    id
}

/// Empties the spool of what was acknowledged, so that only the sidecar's memory of runs is left.
async fn restart_sidecar(rig: &mut Rig) {
    rig.hosts[PLAIN].sidecar.terminate().await;
    rig.mend().await;
}

/// It must succeed and miss no block.
async fn back_up(from: &Path, to: &Path) {
    let made =
        soon(Command::new(BINARY).args(["backup", "--data-dir"]).args([from, to]).output()).await.unwrap();
    assert!(made.status.success() && made.stderr.is_empty(), "{made:?}");
}

async fn assert_cursor_refused(witness: &Witness) {
    let refusal = async || witness.heard.lock().unwrap().refusal.clone();
    assert_eq!(until(refusal, Option::is_some).await.unwrap().code(), Code::FailedPrecondition);
}

#[tokio::test]
#[ignore = "takes ten seconds"]
async fn a_lost_data_directory_is_refilled_with_runs_totals_and_output() {
    let mut rig = Rig::start(1).await;
    let (witness, service) = (Witness::start(&rig), measured_service(&rig, PLAIN).await);
    let early = archived_job(&mut rig, &witness).await;
    restart_sidecar(&mut rig).await;
    let late = archived_job(&mut rig, &witness).await;
    let before = rig.client.runs().await;

    rig.kill_aggregator();
    rig.aggregator.lose_directory();
    rig.mend().await;
    assert_cursor_refused(&witness).await;
    settle_service(&rig, &service).await;
    audit(&rig, [&mut Witness::start(&rig)]).await;
    let after = rig.client.runs().await;
    for id in [&early, &late] {
        assert_eq!((after[id].cpu_seconds, &after[id].tasks), (before[id].cpu_seconds, &before[id].tasks));
    }
    assert_eq!(
        rig.client.history(&[("run", &early)]).await,
        0.0,
        "when it used its CPU time is no longer known"
    );
}

#[tokio::test]
#[ignore = "takes ten seconds"]
async fn what_no_sidecar_still_has_shows_as_missing() {
    let mut rig = Rig::start(1).await;
    let witness = Witness::start(&rig);
    let id = archived_job(&mut rig, &witness).await;
    rig.kill_aggregator();
    rig.daemons().for_each(|daemon| daemon.lose_directory());
    rig.mend().await;
    audit(&rig, [&mut Witness::start(&rig)]).await;
    assert_eq!(rig.client.runs().await[&id].cpu_accuracy(), CpuAccuracy::Unmeasured);

    rig.mend().await;
    let witness = Witness::start(&rig);
    let id = archived_job(&mut rig, &witness).await;
    rig.cluster.agents()[PLAIN].collect_sandboxes();
    rig.kill_aggregator();
    rig.aggregator.lose_directory();
    rig.mend().await;
    Witness::start(&rig).until_ended(&[&id]).await;
    let output = rig.client.output(&id).await;
    assert_eq!((output.gaps[0].1.reason(), output.end.unwrap().complete), (GapReason::Deleted, false));
}

#[tokio::test]
#[ignore = "takes ten seconds"]
async fn a_restored_backup_is_brought_up_to_date_and_voids_cursors() {
    let mut rig = Rig::start(1).await;
    let (witness, service) = (Witness::start(&rig), measured_service(&rig, PLAIN).await);
    archived_job(&mut rig, &witness).await;
    let backup = rig.aggregator.path("backup");
    back_up(&rig.aggregator.dir, &backup).await;

    settle_service(&rig, &service).await;
    until(async || rig.client.runs().await, |runs| runs[&service].ended_at.is_some()).await;
    restart_sidecar(&mut rig).await;
    archived_job(&mut rig, &witness).await;
    let before = rig.client.runs().await;

    rig.kill_aggregator();
    rig.set_network(Network::Cut);
    rig.aggregator.lose_directory();
    fs::rename(backup, &rig.aggregator.dir).unwrap();
    rig.start_aggregator().await;
    let restored = rig.client.runs().await;
    assert_eq!((restored.len(), restored[&service].ended_at), (2, None));
    assert_cursor_refused(&witness).await;

    rig.mend().await;
    audit(&rig, [&mut Witness::start(&rig)]).await;
    for (id, run) in rig.client.runs().await {
        assert_eq!((run.ended_at, run.cpu_seconds), (before[&id].ended_at, before[&id].cpu_seconds));
    }
    assert_all_in_history(&rig, &service).await;
}

#[tokio::test]
async fn backups_are_whole_while_output_is_sealed_and_expired() {
    let mut aggregator = Daemon::aggregator();
    aggregator.command.extend(["--output-retention".into(), "2s".into()]);
    let rig = Rig::start_with(1, aggregator).await;
    rig.workload.service(PLAIN).await;
    let mut ever_held = HashSet::new();
    let have_gone = async || {
        let [backup, again] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        back_up(&rig.aggregator.dir, backup.path()).await;
        // This one would name any block that the first lists and lacks.
        back_up(backup.path(), again.path()).await;
        let blocks = fs::read_dir(backup.path().join("blocks/output")).into_iter().flatten();
        let held: HashSet<_> = blocks.map(|block| block.unwrap().file_name()).collect();
        ever_held.extend(held.clone());
        ever_held.len() - held.len()
    };
    until(have_gone, |blocks| *blocks >= 3).await;
}
