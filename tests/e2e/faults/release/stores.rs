//! Opens each release's stores and state directories, and goes on from them.

use std::fs;
use std::path::Path;

use serde_json::Value;
use sidelight_tests::until;

use super::answers::{self, assert_kept};
use super::{aggregator_on, copy_folder, objects, releases};
use crate::faults::daemon::Daemon;
use crate::faults::rig::{PLAIN, Rig, start_cluster};
use crate::faults::servers;

/// A fixture grows older each day.
const KEEP_FOR_EVER: [&str; 4] = ["--keep-samples", "36500d", "--output-retention", "36500d"];

#[tokio::test]
async fn a_data_directory_and_a_spool_of_each_release_are_carried_on_from() {
    for folder in releases().into_iter().map(|release| release.join("embedded")) {
        let aggregator = Daemon::aggregator();
        copy_folder(&folder.join("data"), &aggregator.dir);
        carry_on(aggregator, &folder).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL, MinIO and curl"]
async fn a_shared_store_and_a_spool_of_each_release_are_carried_on_from() {
    for folder in releases().into_iter().map(|release| release.join("shared")) {
        let (postgres, s3) = servers::start().await;
        postgres.restore(&folder.join("postgres.sql"));
        objects(&postgres).iter().for_each(|name| s3.upload(name, &folder.join("objects")));
        carry_on(aggregator_on(&postgres, &s3), &folder).await;
    }
}

async fn carry_on(mut aggregator: Daemon, folder: &Path) {
    let recorded: Value = serde_json::from_slice(&fs::read(folder.join("answers.json")).unwrap()).unwrap();
    let [period, cursor] = ["period", "cursor"].map(|name| recorded[name].as_str().unwrap());
    aggregator.command.extend(KEEP_FOR_EVER.map(str::to_owned));
    let mut rig = Rig::beside(start_cluster(1).await, aggregator).await;
    let url = rig.front.url.clone();
    rig.start_aggregator().await;

    let runs = answers::runs(&url, period).await;
    assert_kept(&recorded["runs"], &runs, "runs");
    assert!(runs[recorded["in_spool"]["container_id"].as_str().unwrap()].is_null());
    assert_eq!(answers::history(&url, &format!("{period}&step=10s")).await, recorded["cluster"]);
    assert_eq!(answers::subscription(&url, "").await.0, recorded["output"]);
    assert_eq!(answers::subscription(&url, cursor).await.0, recorded["output_after_cursor"]);

    // The host is the same, and its agent has a new id.
    copy_folder(&folder.join("state"), &rig.hosts[PLAIN].sidecar.dir);
    rig.mend().await;
    let new = rig.workload.finish_job(PLAIN, 1).await;
    let has_all_ends = |runs: &Value| {
        !runs[&new].is_null() && runs.as_object().unwrap().values().all(|it| !it["run"]["ended_at"].is_null())
    };
    let runs = until(async || answers::runs(&url, period).await, has_all_ends).await;
    let in_spool = &recorded["in_spool"];
    assert_kept(in_spool, &runs[in_spool["container_id"].as_str().unwrap()]["run"], "the run in the spool");
    for (id, before) in recorded["runs"].as_object().unwrap() {
        if before["run"]["ended_at"].is_null() {
            assert!(runs[id]["run"]["cpu_seconds"].as_f64() >= before["run"]["cpu_seconds"].as_f64());
        } else {
            assert_kept(before, &runs[id], id);
        }
    }
    assert_eq!(rig.client.output(&new).await.complete_text().lines().count(), 1);
}
