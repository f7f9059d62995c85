//! Expiry, the disk budget, and damage.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use sidelight_proto::v1::ListRunsRequest;

use super::*;

const STEP_MS: i64 = 10 * MINUTE_MS;
const HOUR_NANOS: u64 = 3_600_000_000_000;

/// One core for an hour, on an agent and in a framework and a container that are all called `id`.
async fn report_hour(server: &TestServer, id: &str, start: i64) {
    let life = Life(command_run(id, id, "web.1", id, start), vec![(1.0, 100); 6]);
    report(server, id, start..start + HOUR_MS, STEP_MS, &[life]).await;
}

fn block_files(server: &TestServer) -> Vec<PathBuf> {
    let entries = fs::read_dir(server.dir.path().join("blocks/history")).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

async fn block_names(server: &TestServer) -> HashSet<String> {
    HashSet::from_iter(server.store().blocks().list("history").await.unwrap())
}

async fn count(server: &TestServer, rows: &str) -> i64 {
    server.store().count_rows(rows).await
}

#[tokio::test]
async fn each_resolution_goes_in_its_turn_and_at_last_nothing_is_left() {
    let (server, start) = (TestServer::start().await, hours_ago(2));
    let span = start..start + HOUR_MS;
    report_hour(&server, "old", start).await;
    let server = sealed(server).await;
    for (ahead_ms, gone_ms, kept_ms) in
        [(7 * HOUR_MS, 30 * SECOND_MS, MINUTE_MS), (15 * DAY_MS, MINUTE_MS, HOUR_MS)]
    {
        run_compaction(&server, ahead_ms).await;
        for select in ["", "run=old"] {
            try_history(&server, select, &[], &span, Some(gone_ms)).await.unwrap_err();
            let found = points(&server, select, &span, kept_ms).await;
            assert_eq!(
                (total_nanos(&found), found[0].cpu.unwrap().peak),
                (HOUR_NANOS, Some(1.0)),
                "{select}"
            );
        }
        assert_eq!(block_names(&server).await.len(), 1);
    }
    assert_eq!(count(&server, "series_slots").await, 0);
    assert_eq!(points(&server, "run=old", &span, HOUR_MS).await[0].cpu.unwrap().p95, None);

    // Data for an hour whose slots are gone adds to it, but the peak of the sum cannot be known.
    report_hour(&server, "late", start).await;
    let server = sealed(server).await;
    let found = points(&server, "", &span, HOUR_MS).await;
    assert_eq!((total_nanos(&found), found[0].cpu.unwrap().peak), (2 * HOUR_NANOS, None));

    run_compaction(&server, 401 * DAY_MS).await;
    let response = try_history(&server, "", &[], &span, Some(HOUR_MS)).await.unwrap();
    assert_eq!(cores(&response.series[0].points), [None]);
    assert!(response.warnings[0].contains("is not kept"));
    assert_eq!(block_names(&server).await.len(), 0);
    for table in
        ["runs", "tasks", "frameworks", "agents", "positions", "series", "series_hours", "reporting_spans"]
    {
        assert_eq!(count(&server, table).await, 0, "{table}");
    }
}

#[tokio::test]
async fn a_run_that_is_still_live_outlasts_retention() {
    let server = TestServer::start().await;
    let (start, now) = (hours_ago(500 * 24), now_ms());
    report_hour(&server, "a", start).await;
    sidecar(&server, "a", STEP_MS)
        .await
        .send(now, vec![command_run("a", "shop", "db.1", "live", start)], vec![])
        .await;
    let server = server.restart().await;
    run_compaction(&server, 0).await;
    let runs = crate::query::runs::list(
        server.queries(),
        &crate::model::caller::Caller::unlimited(),
        ListRunsRequest::default(),
    )
    .await
    .unwrap()
    .runs;
    assert_eq!(runs.iter().map(|run| &run.container_id).collect::<Vec<_>>(), ["live"]);
}

#[tokio::test]
async fn a_run_stays_for_as_long_as_its_output_may() {
    let server = TestServer::with(|config| {
        let history = &mut config.history;
        [history.keep_samples, history.keep_minutes, history.keep_hours] = [Duration::from_hours(1); 3];
    })
    .await;
    report_hour(&server, "a", hours_ago(5)).await;
    let server = sealed(server).await;
    assert_eq!((count(&server, "runs").await, count(&server, "series").await), (1, 0));
    run_compaction(&server, 8 * DAY_MS).await;
    assert_eq!(count(&server, "runs").await, 0);
}

#[tokio::test]
async fn the_budget_takes_the_finest_and_oldest_first_and_says_so() {
    let mut server = TestServer::embedded(|_| {}).await;
    let mut random = fastrand::Rng::with_seed(1);
    for start in [hours_ago(5), hours_ago(2)] {
        let mut sidecar = sidecar(&server, "a", SECOND_MS).await;
        let (id, end, mut seconds) = (start.to_string(), start + 20_000 * 100, 0.0);
        let next = |index: i64| {
            seconds += random.f64();
            sample(&id, start + index * 100, seconds, random.u64(1..1000))
        };
        let run = ended(command_run("a", "shop", "web.1", &id, start), end, "TASK_FINISHED");
        sidecar.send(end, vec![run], (0..=20_000).map(next).collect()).await;
        server = sealed(server).await;
    }
    let (all, newer) = (hours_ago(5)..hours_ago(1), hours_ago(2)..hours_ago(1));
    let nanos = total_nanos(&points(&server, "role=role-of-shop", &all, SECOND_MS).await);
    let blocks: u64 = block_files(&server).iter().map(|path| path.metadata().unwrap().len()).sum();
    let database = server.store().snapshot(|db| db.database_bytes()).await.unwrap() as u64;

    let server =
        server.restart_with(|config| config.history.disk_budget_bytes = database + blocks * 3 / 4).await;
    run_compaction(&server, 0).await;
    try_history(&server, "", &[], &all, Some(SECOND_MS)).await.unwrap_err();
    assert!(total_nanos(&points(&server, "role=role-of-shop", &newer, SECOND_MS).await) > 0);
    assert_eq!(total_nanos(&points(&server, "role=role-of-shop", &all, MINUTE_MS).await), nanos);
    assert!(finding_codes(&server).await.contains(&"history-cut-short".into()));

    let server = server.restart_with(|config| config.history.disk_budget_bytes = 1).await;
    run_compaction(&server, 0).await;
    assert_eq!(total_nanos(&points(&server, "role=role-of-shop", &all, HOUR_MS).await), nanos);
    assert!(finding_codes(&server).await.contains(&"over-disk-budget".into()));
    let too_much_free =
        count(&server, "pragma_page_count, pragma_freelist_count WHERE freelist_count * 10 > page_count")
            .await;
    assert_eq!(too_much_free, 0, "the space of the sealed batches was not given back");
}

#[tokio::test]
async fn a_disk_too_full_to_roll_up_loses_what_is_rolled_and_keeps_the_rest() {
    let (server, start) = (TestServer::embedded(|_| {}).await, hours_ago(2));
    report_hour(&server, "a", start - 2 * HOUR_MS).await;
    let server = sealed(server).await;
    let rolled = block_files(&server).remove(0);
    run_compaction(&server, HOUR_MS).await;
    report_hour(&server, "b", start).await;
    let server = sealed(server).await;
    assert!(rolled.exists());
    // SQLite reports a table that has run out of ids as it does a full disk.
    for sql in [
        "CREATE TABLE brim (id INTEGER PRIMARY KEY AUTOINCREMENT)",
        "INSERT INTO brim VALUES (9223372036854775807)",
        "CREATE TRIGGER no_room BEFORE UPDATE ON history_blocks BEGIN INSERT INTO brim VALUES (NULL); END",
    ] {
        server.store().run_sql(sql).await;
    }
    let round = CompactionRound { service: server.compactor().clone(), now_ms: now_ms() + 7 * HOUR_MS };
    assert!(matches!(round.run(true).await, Err(crate::model::error::StoreError::Full)));
    assert!(!rolled.exists());
    let span = start..start + HOUR_MS;
    assert_eq!(total_nanos(&points(&server, "run=b", &span, 30 * SECOND_MS).await), HOUR_NANOS);

    server.store().run_sql("DROP TRIGGER no_room").await;
    run_compaction(&server, 7 * HOUR_MS).await;
    assert_eq!(count(&server, "history_blocks WHERE tier = 0").await, 0);
    assert_eq!(total_nanos(&points(&server, "run=b", &span, MINUTE_MS).await), HOUR_NANOS);
}

#[tokio::test]
async fn a_damaged_block_costs_only_itself_and_is_named() {
    let damages: [fn(&PathBuf); 3] = [
        |path| fs::remove_file(path).unwrap(),
        |path| fs::write(path, &fs::read(path).unwrap()[..20]).unwrap(),
        |path| {
            let mut bytes = fs::read(path).unwrap();
            bytes[30] ^= 1;
            fs::write(path, bytes).unwrap();
        },
    ];
    for damage in damages {
        let (server, start) = (TestServer::embedded(|_| {}).await, hours_ago(2));
        let span = start..start + HOUR_MS;
        report_hour(&server, "a", start).await;
        let server = sealed(server).await;
        let path = block_files(&server).remove(0);
        report_hour(&server, "b", start).await;
        let server = sealed(server).await;
        damage(&path);
        for ahead_ms in [0, DAY_MS, 20 * DAY_MS] {
            run_compaction(&server, ahead_ms).await;
            let response = try_history(&server, "", &["run"], &span, Some(HOUR_MS)).await.unwrap();
            assert_eq!(
                response.series.iter().map(|series| total_nanos(&series.points)).sum::<u64>(),
                HOUR_NANOS
            );
            assert!(response.warnings[0].contains(path.file_name().unwrap().to_str().unwrap()));
            assert_eq!(total_nanos(&points(&server, "", &span, HOUR_MS).await), 2 * HOUR_NANOS);
            assert!(finding_codes(&server).await.contains(&"history-damaged".into()));
            // What is lost is a hole, although the agent was reporting.
            let lost = try_history(&server, "run=a", &[], &span, Some(HOUR_MS)).await.unwrap();
            assert_eq!(cores(&lost.series[0].points), [None]);
        }
    }
}

#[tokio::test]
async fn a_damaged_hour_of_a_series_is_a_hole_and_a_stray_block_is_deleted() {
    let (server, start) = (TestServer::start().await, hours_ago(4));
    report_hour(&server, "a", start).await;
    report_hour(&server, "b", start + HOUR_MS).await;
    let server = sealed(server).await;
    server.store().run_sql(&format!("UPDATE series_slots SET slots = x'00' WHERE hour_ms = {start}")).await;
    let response =
        try_history(&server, "", &[], &(start..start + 2 * HOUR_MS), Some(30 * MINUTE_MS)).await.unwrap();
    assert_eq!(cores(&response.series[0].points), [None, None, Some(1.0), Some(1.0)]);
    assert!(response.warnings.iter().any(|warning| warning.contains("damaged")));

    let listed = block_names(&server).await;
    server.store().blocks().put("history", vec![1]).await.unwrap();
    run_compaction(&server, 0).await;
    assert_eq!(block_names(&server).await, listed);
}

#[tokio::test]
#[ignore = "needs several seconds of CPU"]
async fn too_many_runs_or_series_are_refused_before_the_runs_are_loaded() {
    let (server, start) = (TestServer::start().await, hours_ago(2));
    let life = |index| Life(command_run("a", "shop", "web.1", &format!("c{index}"), start), vec![(1.0, 1)]);
    report(&server, "a", start..start + STEP_MS, STEP_MS, &(0..2001).map(life).collect::<Vec<_>>()).await;
    let span = start..start + HOUR_MS;
    let by_role = history(&server, "", &["role"], &span, HOUR_MS).await;
    assert_eq!(total_nanos(&by_role[0].points), 2001 * HOUR_NANOS / 6);

    // These are the oldest, and loading one would fail.
    for (ids, words) in [([10_000, 10_001], "at least 2000 series"), ([20_000, 120_000], "more runs than")] {
        let add = "WITH RECURSIVE n(i) AS (SELECT ?1 UNION ALL SELECT i + 1 FROM n WHERE i < ?2)
            INSERT INTO runs (key, agent, container_id, agent_id, framework_id, role, executor_id, started_at,
                cpu_exact, oom_killed, failed, record, tally)
            SELECT i, 1, '', '', '', '', '', 0, 0, 0, 0, x'ff', x'' FROM n";
        server.store().run_sql_with(add, ids.into()).await;
        let refusal = try_history(&server, "", &["run"], &span, Some(HOUR_MS)).await.unwrap_err();
        assert!(refusal.message().contains(words), "{refusal}");
    }
}

#[tokio::test]
async fn batches_that_a_crash_leaves_sealed_and_undeleted_count_once() {
    let server = TestServer::start().await;
    let span = hours_ago(1)..hours_ago(1) + MINUTE_MS;
    let life = Life(command_run("a", "web", "shop.1", "c1", span.start), vec![(1.0, 10); 6]);
    report(&server, "a", span.clone(), 10 * SECOND_MS, &[life]).await;
    let server = server.restart().await;
    let round = CompactionRound { service: server.compactor().clone(), now_ms: now_ms() + HOUR_MS };
    assert!(round.seal().await.unwrap() > 0);
    drop(round);

    let mut server = server.crash().await;
    for are_left in [true, false] {
        let oldest_ms = server.store().snapshot(|db| db.oldest_batch_ms()).await.unwrap();
        assert_eq!(oldest_ms.is_some(), are_left);
        for select in ["run=c1", "app=shop"] {
            assert_eq!(total_nanos(&points(&server, select, &span, 10 * SECOND_MS).await), 60_000_000_000);
        }
        server = sealed(server).await;
    }
}
