//! Has a release's own binary write its fixtures.

use std::fs;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use sidelight_proto::time::{from_ms, now_ms};
use sidelight_test_support::relay::Network;
use sidelight_tests::{required, until};

use super::{aggregator_on, answers, copy_folder, fixtures, objects, surface};
use crate::faults::daemon::Daemon;
use crate::faults::rig::{PLAIN, Rig, start_cluster};
use crate::faults::servers;

/// Output is sealed five minutes after it came, and usage sooner.
const SEALING: Duration = Duration::from_secs(320);

#[tokio::test]
#[ignore = "it writes the fixtures of a new release, in six minutes"]
async fn write_fixtures() {
    let binary = required("SIDELIGHT_RELEASE");
    let folder = fixtures().join(format!("release-{}", required("SIDELIGHT_RELEASE_NAME")));
    fs::create_dir(&folder).expect("a release's fixtures never change");
    let offered = surface::of(&binary).await;
    fs::write(folder.join("surface.txt"), String::from_iter(offered.iter().flat_map(|line| [line, "\n"])))
        .unwrap();

    let (embedded, shared) = (folder.join("embedded"), folder.join("shared"));
    let save_directory = |aggregator: &Daemon| {
        copy_folder(&aggregator.dir, &embedded.join("data"));
        assert!(["history", "output"].iter().all(|kind| embedded.join("data/blocks").join(kind).exists()));
    };
    let (postgres, s3) = servers::start().await;
    let save_servers = |_: &Daemon| {
        let names = objects(&postgres);
        assert!(["history/", "output/"].iter().all(|kind| names.iter().any(|name| name.starts_with(kind))));
        names.iter().for_each(|name| s3.download(name, &shared.join("objects")));
        fs::write(shared.join("postgres.sql"), postgres.dump()).unwrap();
    };
    tokio::join!(
        record(&binary, Daemon::aggregator(), &embedded, save_directory),
        record(&binary, aggregator_on(&postgres, &s3), &shared, save_servers),
    );
}

/// It leaves two runs that are sealed, with a cursor between them, one that is not, one that is live, and one that
/// is only in the spool.
async fn record(binary: &str, aggregator: Daemon, folder: &Path, save_store: impl FnOnce(&Daemon)) {
    let mut rig = Rig::beside(start_cluster(1).await, aggregator).await;
    rig.daemons().for_each(|daemon| daemon.use_binary(binary));
    rig.mend().await;
    let (url, since_ms) = (rig.front.url.clone(), now_ms());
    let period = format!("since={}&until={}", from_ms(since_ms - 60_000), from_ms(since_ms + 600_000));

    finish_job(&mut rig).await;
    let (_, cursor) = answers::subscription(&url, "").await;
    finish_job(&mut rig).await;
    tokio::time::sleep(SEALING).await;
    let service = rig.workload.service(PLAIN).await;
    finish_job(&mut rig).await;
    rig.workload.rest_service(&service).await;
    // Its last output and CPU time must be stored before the cut.
    tokio::time::sleep(Duration::from_secs(3)).await;

    rig.set_network(Network::Cut);
    let undelivered = rig.workload.finish_job(PLAIN, 5).await;
    rig.hosts[PLAIN].sidecar.terminate().await;
    rig.client.until_reporting(0).await;
    let mut recorded = json!({
        "period": period,
        "runs": answers::runs(&url, &period).await,
        "cluster": answers::history(&url, &format!("{period}&step=10s")).await,
        "output": answers::subscription(&url, "").await.0,
        "cursor": cursor,
        "output_after_cursor": answers::subscription(&url, &cursor).await.0,
    });
    assert_eq!(recorded["runs"].as_object().unwrap().len(), 4);
    rig.target.send_replace(None);
    rig.aggregator.terminate().await;
    copy_folder(&rig.hosts[PLAIN].sidecar.dir, &folder.join("state"));
    save_store(&rig.aggregator);

    // The release itself shows what its spool holds.
    rig.mend().await;
    let delivered = async || answers::runs(&url, &period).await[&undelivered].clone();
    let answer: Value = until(delivered, |answer| !answer["run"]["ended_at"].is_null()).await;
    recorded["in_spool"] = answer["run"].clone();
    fs::write(folder.join("answers.json"), format!("{recorded:#}\n")).unwrap();
}

async fn finish_job(rig: &mut Rig) {
    let id = rig.workload.finish_job(PLAIN, 5).await;
    rig.client.output(&id).await.complete_text();
    until(async || rig.client.runs().await[&id].ended_at, Option::is_some).await;
}
