//! A data directory of each format, which every later version must read.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use sidelight_proto::v1::{GapReason, ListRunsRequest};

use super::*;
use crate::model::Config;
use crate::query::output::tests::script;

/// The newest format. A migration raises it, and `write_fixture` then writes its fixture.
const FORMAT: usize = 1;

/// The whole hour at which the fixtures were written, as far as their history knows.
const WRITTEN_MS: i64 = 1_767_225_600_000;
const STEP_MS: i64 = 10 * MINUTE_MS;

/// Runs of an hour at half a core, each with its age and the finest step that is left of it.
const RUNS: [(&str, i64, i64); 4] = [
    ("hours", 20 * DAY_MS, HOUR_MS),
    ("minutes", 2 * DAY_MS, MINUTE_MS),
    ("samples", 3 * HOUR_MS, 30 * SECOND_MS),
    ("unsealed", 2 * HOUR_MS, 30 * SECOND_MS),
];

fn fixture(format: usize) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../tests/fixtures/store-{format}"))
}

fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-R").args([&from.join("."), to]).status().unwrap().success());
}

fn keep_for_ever(config: &mut Config) {
    let ever = Duration::from_hours(200 * 365 * 24);
    (config.history.keep_samples, config.output.retention) = (ever, ever);
}

#[tokio::test]
#[ignore = "it replaces the fixture of the present format"]
async fn write_fixture() {
    let mut server = TestServer::embedded(|_| {}).await;
    for (id, age_ms, _) in RUNS {
        let start = WRITTEN_MS - age_ms;
        let life = Life(command_run(id, "services", id, id, start), vec![(0.5, 100); 6]);
        report(&server, id, start..start + HOUR_MS, STEP_MS, &[life]).await;
        server = server.restart().await;
        if id != "unsealed" {
            run_compaction(&server, WRITTEN_MS - now_ms()).await;
        }
    }
    let mut sidecar = script::Sidecar::connect(&server, "a").await;
    let mut file = sidecar.start(&script::finished("printer", "c"), "sealed\n").await;
    sidecar
        .output
        .commit(vec![file.gap(GapReason::Rotated, Some(5)), file.compressed(b"packed\n")])
        .await
        .unwrap();
    script::seal(&server).await;
    sidecar.output.commit(vec![file.data("recent\n"), file.end()]).await.unwrap();

    let _ = fs::remove_dir_all(fixture(FORMAT));
    crate::store::backup::backup(server.dir.path(), &fixture(FORMAT)).unwrap();
}

#[tokio::test]
async fn the_fixture_of_every_format_is_read_and_takes_more() {
    for format in 1..=FORMAT {
        let mut server = TestServer::embedded(|config| {
            copy(&fixture(format), &config.data_dir);
            keep_for_ever(config);
        })
        .await;
        for _ in ["as it was written", "after this version's upkeep"] {
            assert_contents(&server).await;
            script::seal(&server).await;
            server = sealed(server).await;
        }
        script::Sidecar::connect(&server, "a").await.archive(&script::finished("new", "d"), "more").await;
        assert_eq!(script::read(&server, script::of_task("new")).await.text(), "more");
    }
}

async fn assert_contents(server: &TestServer) {
    for (id, age_ms, step_ms) in RUNS {
        let span = WRITTEN_MS - age_ms..WRITTEN_MS - age_ms + HOUR_MS;
        for select in [String::new(), format!("run={id}")] {
            let found = points(server, &select, &span, step_ms).await;
            assert_eq!(
                (total_nanos(&found), mib(&found)[0]),
                (1_800_000_000_000, Some(100)),
                "{id} {select}"
            );
        }
    }
    let runs = server.usage().await.list_runs(ListRunsRequest::default()).await.unwrap().into_inner();
    assert_eq!(runs.totals.map(|totals| (totals.runs, totals.cpu_seconds)), Some((5, Some(7200.0))));
    assert!(runs.runs.iter().all(|run| run.tasks[0].state == "TASK_FINISHED"));
    let output = script::read(server, script::of_task("printer")).await;
    assert_eq!(output.text(), "sealed\npacked\nrecent\n");
    assert_eq!(output.gaps, [script::gap(7, GapReason::Rotated, Some(5))]);
}
