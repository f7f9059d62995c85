//! What single answers say, before sealing and after.

use sidelight_proto::ingest::v1::{RunKind, Sample, TaskRecord};
use sidelight_proto::v1::GetUsageRequest;

use super::*;
use crate::model::Selection;

const STEP_MS: i64 = 10 * SECOND_MS;

/// Checks a server as it is, and again with everything sealed.
async fn before_and_after_sealing(server: TestServer, check: impl AsyncFn(&TestServer)) {
    check(&server).await;
    check(&sealed(server).await).await;
}

#[tokio::test]
async fn idle_is_zero_and_unreported_is_a_hole() {
    let (server, start) = (TestServer::start().await, hours_ago(2));
    let web = Life(command_run("a", "shop", "web.1", "c1", start + STEP_MS), vec![(0.5, 100)]);
    report(&server, "a", start..start + 3 * STEP_MS, STEP_MS, &[web]).await;
    report(&server, "a", start + 7 * STEP_MS..start + 8 * STEP_MS, STEP_MS, &[]).await;
    before_and_after_sealing(server, async |server| {
        for select in ["", "app=web", "role=role-of-shop", "run=c1"] {
            let found = points(server, select, &(start - STEP_MS..start + 9 * STEP_MS), STEP_MS).await;
            let (zero, hole) = (Some(0.0), None);
            assert_eq!(
                cores(&found),
                [hole, zero, Some(0.5), zero, hole, hole, hole, hole, zero, hole],
                "{select}"
            );
            assert_eq!(mib(&found)[..5], [None, Some(0), Some(100), Some(0), None]);
            let agents =
                |index: usize| found[index].coverage.map(|it| (it.agents_reporting, it.agents_expected));
            assert_eq!([0, 2, 5].map(agents), [Some((0, 0)), Some((1, 1)), Some((0, 1))]);
            // Forty seconds of the hour are known, and the rest does not dilute them.
            let hour = points(server, select, &(start..start + HOUR_MS), HOUR_MS).await;
            assert_eq!((cores(&hour), mib(&hour)), (vec![Some(0.125)], vec![Some(25)]), "{select}");
            assert_near(hour[0].cpu.unwrap().allocated, 0.25);
        }
    })
    .await;
}

#[tokio::test]
async fn a_sidecars_absence_keeps_its_cpu_seconds_and_leaves_a_hole_in_memory() {
    let (server, start) = (TestServer::start().await, hours_ago(2));
    let mut sidecar = sidecar(&server, "a", STEP_MS).await;
    let runs = ["c1", "c2"].map(|id| command_run("a", "shop", &format!("web.{id}"), id, start));
    sidecar.send(start, runs.into(), vec![start_sample("c1", start), start_sample("c2", start)]).await;
    for seconds in [30, 90, 120] {
        let time_ms = start + seconds * SECOND_MS;
        sidecar
            .send(time_ms, vec![], ["c1", "c2"].map(|id| sample(id, time_ms, seconds as f64, 100)).into())
            .await;
    }
    before_and_after_sealing(server, async |server| {
        let span = start..start + 2 * MINUTE_MS;
        for (select, runs) in [("", 2), ("role=role-of-shop", 2), ("run=c1", 1)] {
            let found = points(server, select, &span, 30 * SECOND_MS).await;
            assert_eq!(cores(&found), [Some(runs as f64); 4], "{select}");
            assert_eq!(mib(&found), [Some(100 * runs), None, None, Some(100 * runs)], "{select}");
            assert_eq!(found[1].coverage.unwrap().agents_reporting, 0);
            assert_eq!(
                mib(&points(server, select, &span, 2 * MINUTE_MS).await),
                [Some(100 * runs)],
                "{select}"
            );
        }
    })
    .await;
}

#[tokio::test]
async fn what_ran_on_a_silent_agent_is_unmeasured_and_not_idle() {
    let (server, start) = (TestServer::start().await, hours_ago(2));
    let web = Life(command_run("lost", "shop", "web.1", "c1", start), vec![(0.5, 100); 9]);
    report(&server, "lost", start..start + STEP_MS, STEP_MS, &[web]).await;
    report(&server, "well", start..start + 2 * STEP_MS, STEP_MS, &[]).await;
    before_and_after_sealing(server, async |server| {
        for select in ["app=web", "task=web.1"] {
            let found = points(server, select, &(start..start + 2 * STEP_MS), STEP_MS).await;
            assert_eq!(cores(&found), [Some(0.5), None], "{select}");
            let coverage = found[1].coverage.unwrap();
            assert_eq!((coverage.agents_reporting, coverage.agents_expected), (1, 2));
            assert_eq!((coverage.containers_measured, coverage.containers_running), (0, 1));
        }
    })
    .await;
}

#[tokio::test]
async fn a_peak_is_that_of_the_sum_even_when_part_of_it_comes_late() {
    let (mut server, start) = (TestServer::start().await, hours_ago(3));
    let span = start..start + 20 * STEP_MS;
    for (agent, busy_step) in [("a", 3), ("b", 12)] {
        let mut levels = vec![(1.0, 100); 20];
        levels[busy_step] = (4.0, 300);
        // Two frameworks of one name, as Spark's are.
        let run = RunRecord {
            framework_id: format!("spark-{agent}"),
            ..command_run(agent, "spark", "job.1", agent, start)
        };
        server = sealed(server).await;
        report(&server, agent, span.clone(), STEP_MS, &[Life(run, levels)]).await;
    }
    before_and_after_sealing(server, async |server| {
        for step_ms in [10 * MINUTE_MS, HOUR_MS] {
            for (select, peak, median) in [
                ("", 5.0, 2.0),
                ("framework=spark", 5.0, 2.0),
                ("app=job", 5.0, 2.0),
                ("agent=a", 4.0, 1.0),
                ("run=b", 4.0, 1.0),
            ] {
                let point = points(server, select, &span, step_ms).await[0];
                let cpu = point.cpu.unwrap();
                assert_eq!(cpu.peak, Some(peak), "{select}");
                assert_eq!(
                    point.memory.unwrap().peak,
                    Some((200.0 + 100.0 * median) * MIB as f64),
                    "{select}"
                );
                for (found, expected) in [(cpu.p50, median), (cpu.p99, peak)] {
                    assert!((found.unwrap() / expected - 1.0).abs() < 0.016, "{select}: {cpu:?}");
                }
            }
            let of_role = points(server, "role=role-of-spark", &span, step_ms).await[0].cpu.unwrap();
            assert_near(of_role.used, 2.3);
            assert_eq!((of_role.peak, of_role.p95), (None, None));
        }
    })
    .await;
}

#[tokio::test]
async fn nested_and_shared_containers_count_once() {
    let (server, start) = (TestServer::start().await, hours_ago(2));
    let run = |id: &str, kind: RunKind, tasks| RunRecord {
        kind: kind.into(),
        tasks,
        ..command_run("a", "shop", "x", id, start)
    };
    let nested = |id: &str| RunRecord {
        parent_container_id: "pod".into(),
        ..run(id, RunKind::Nested, vec![task(id, start)])
    };
    let early = TaskRecord {
        state: "TASK_FINISHED".into(),
        ended_at_ms: start + 3 * STEP_MS,
        ..task("early.1", start)
    };
    let lives = [
        Life(run("pod", RunKind::TaskGroup, vec![]), vec![(3.5, 10); 6]),
        Life(nested("web.1"), vec![(1.0, 10); 6]),
        Life(nested("db.1"), vec![(2.0, 10); 6]),
        Life(run("custom", RunKind::Custom, vec![early, task("long.1", start)]), vec![(10.0, 10); 6]),
    ];
    report(&server, "a", start..start + MINUTE_MS, STEP_MS, &lives).await;
    before_and_after_sealing(server, async |server| {
        let span = start..start + MINUTE_MS;
        // The first of each pair is answered from series and the second from single runs.
        for select in ["", "role=role-of-shop"] {
            assert_eq!(cores(&points(server, select, &span, MINUTE_MS).await), [Some(13.5)]);
            let apps = history(server, select, &["app"], &span, 3 * STEP_MS).await;
            let apps: Vec<_> = apps
                .iter()
                .map(|app| (&*app.name, app.shared, total_nanos(&app.points) / 1_000_000_000))
                .collect();
            assert_eq!(
                apps,
                [("db", false, 120), ("early", true, 300), ("long", true, 600), ("web", false, 60)]
            );
        }
        assert_eq!(cores(&points(server, "app=early app=long", &span, MINUTE_MS).await), [Some(10.0)]);
        assert_eq!(cores(&points(server, "run=web.1", &span, MINUTE_MS).await), [Some(1.0)]);
    })
    .await;
}

#[tokio::test]
async fn the_newest_point_waits_for_every_agent_that_is_reporting() {
    let (server, start) = (TestServer::start().await, now_ms() - 3 * MINUTE_MS);
    let mut sidecars = Vec::new();
    for (agent, seconds) in [("fast", 170), ("slow", 100)] {
        let (mut sidecar, end) = (sidecar(&server, agent, 10 * MINUTE_MS).await, start + seconds * SECOND_MS);
        sidecar
            .send(
                start,
                vec![command_run(agent, "shop", agent, agent, start)],
                vec![start_sample(agent, start)],
            )
            .await;
        sidecar.send(end, vec![], vec![sample(agent, end, seconds as f64, 100)]).await;
        sidecars.push(sidecar);
    }
    let found = cores(&points(&server, "", &(start + STEP_MS..now_ms()), STEP_MS).await);
    assert_eq!(found[..9], [Some(2.0); 9]);
    assert!(found.iter().flatten().all(|cores| *cores == 2.0), "{found:?}");

    let request = GetUsageRequest { window_seconds: Some(90.0), ..Default::default() };
    let usage =
        crate::query::usage::get(server.queries(), &crate::model::caller::Caller::unlimited(), request)
            .await
            .unwrap();
    assert_near(usage.total.unwrap().cpu.unwrap().used, 2.0);
}

#[tokio::test]
async fn a_period_gives_hours_used_against_hours_allocated() {
    let (server, start) = (TestServer::start().await, hours_ago(3));
    let web = Life(command_run("a", "shop", "web.1", "c1", start), vec![(0.25, 64); 4]);
    report(&server, "a", start..start + 2 * HOUR_MS, 15 * MINUTE_MS, &[web]).await;
    before_and_after_sealing(server, async |server| {
        let path =
            format!("/v1/usage?group_by=framework&since={}&until={}", start / 1000, start / 1000 + 7200);
        let usage: serde_json::Value = server.get(&path).await.json().await.unwrap();
        let row = &usage["rows"][0];
        for (pointer, expected) in [
            ("/consumption/core_hours_used", 0.25),
            ("/consumption/core_hours_allocated", 1.0),
            ("/consumption/gib_hours_used", 0.0625),
            ("/consumption/gib_hours_allocated", 0.125),
            ("/cpu/used", 0.125),
            ("/memory/percent_of_allocated", 50.0),
            ("/containers", 1.0),
        ] {
            assert_near(row.pointer(pointer).and_then(|value| value.as_f64()), expected);
        }
        assert_eq!(row["name"], "shop");
    })
    .await;
}

#[tokio::test]
async fn a_period_says_how_much_of_it_has_data_and_its_means_are_of_that_time() {
    let (server, start) = (TestServer::start().await, hours_ago(2));
    let web = Life(command_run("a", "shop", "web.1", "c1", start), vec![(0.25, 64); 24]);
    report(&server, "a", start..start + 4 * MINUTE_MS, STEP_MS, &[web]).await;
    before_and_after_sealing(server, async |server| {
        let month = server.json("/v1/usage?since=30d").await;
        assert_eq!(month["warnings"].as_array().unwrap().len(), 1, "{month}");
        assert!(month["warnings"][0].as_str().unwrap().contains("data for 4 min of the period"), "{month}");
        assert_near(month["coverage"]["seconds_with_data"].as_f64(), 240.0);
        assert_near(month["total"]["cpu"]["used"].as_f64(), 0.25);
        assert_near(month["total"]["cpu"]["allocated"].as_f64(), 1.0);

        let whole =
            server.json(&format!("/v1/usage?since={}&until={}", start / 1000, start / 1000 + 240)).await;
        assert_eq!(whole["warnings"], serde_json::json!([]));
        assert_near(whole["coverage"]["percent_with_data"].as_f64(), 100.0);
    })
    .await;
}

#[tokio::test]
async fn a_periods_percent_and_waste_are_of_the_allocation_that_was_measured() {
    let (server, start) = (TestServer::start().await, hours_ago(2));
    let web = Life(command_run("lost", "shop", "web.1", "c1", start), vec![(0.29, 64); 9]);
    report(&server, "lost", start..start + 2 * STEP_MS, STEP_MS, &[web]).await;
    // A large run beside it is listed, and never sampled.
    let large = RunRecord {
        allocation: Some(allocation(10.0, 4096)),
        ..command_run("b", "shop", "db.1", "c2", start)
    };
    let end = start + 2 * STEP_MS;
    sidecar(&server, "b", STEP_MS).await.send(end, vec![ended(large, end, "TASK_FINISHED")], vec![]).await;
    before_and_after_sealing(server, async |server| {
        for select in ["app=web", "framework=shop"] {
            let usage = server.json(&format!("/v1/usage?since=4h&{select}")).await;
            assert_near(usage["total"]["cpu"]["percent_of_allocated"].as_f64(), 29.0);
            assert_near(usage["total"]["memory"]["percent_of_allocated"].as_f64(), 50.0);
            assert_near(usage["total"]["cpu"]["waste"].as_f64(), 0.71);
            assert!(usage["warnings"].to_string().contains("CPU use is known for"), "{usage}");
        }
    })
    .await;
}

#[tokio::test]
async fn an_apps_statistics_are_those_of_its_single_instances() {
    let (server, start) = (TestServer::start().await, hours_ago(3));
    let life =
        |id: &str, level| Life(command_run("a", "shop", &format!("web.{id}"), id, start), vec![level; 6]);
    let lives = [life("1", (0.1, 10)), life("2", (0.1, 10)), life("3", (0.9, 70))];
    report(&server, "a", start..start + MINUTE_MS, STEP_MS, &lives).await;
    let mut sidecar = sidecar(&server, "b", STEP_MS).await;
    let counted = |ms, periods| Sample {
        cpu_periods: Some(4 * periods),
        cpu_throttled_periods: Some(periods),
        ..sample("4", ms, 0.0, 1)
    };
    let db = ended(command_run("b", "shop", "db.4", "4", start), start + STEP_MS, "TASK_FINISHED");
    sidecar.send(start + STEP_MS, vec![db], vec![counted(start, 0), counted(start + STEP_MS, 25)]).await;
    before_and_after_sealing(server, async |server| {
        let (all, names) = (Selection::default(), ["db", "web"].map(String::from));
        let apps =
            crate::query::history::apps(server.queries(), &all, names.clone().into(), start).await.unwrap();
        assert_eq!(apps.len(), 2);
        let [db, web] = names.map(|name| &apps[&("id-of-shop".to_owned(), name)]);
        assert_eq!((db.amounts.cpu_throttled_periods, db.amounts.cpu_periods), (25, 100));
        assert_eq!((web.amounts.present_ms, web.amounts.cpu_ms, web.busy_ms), (180_000, 180_000, 60_000));
        assert!((web.levels.cpu.quantile(0.5).unwrap() - 0.1).abs() < 0.002);
        assert_near(web.levels.cpu.max(), 0.9);
        assert_near(Some(web.amounts.allocated_core_seconds), 180.0);
        assert_near(web.levels.memory.max(), 70.0 * MIB as f64);
        let trace = crate::query::history::trace(
            server.queries(),
            Selection::default(),
            start - MINUTE_MS,
            start + MINUTE_MS,
            MINUTE_MS,
        );
        assert_eq!(cores(&trace.await.unwrap()), [None, Some(1.1)]);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs several seconds of CPU"]
async fn a_refusal_names_a_step_that_works() {
    let (server, start) = (TestServer::start().await, hours_ago(2));
    let life = |index| {
        Life(command_run("a", "shop", &format!("app{index}.1"), &format!("c{index}"), start), vec![(1.0, 1)])
    };
    report(&server, "a", start..start + STEP_MS, STEP_MS, &(0..1001).map(life).collect::<Vec<_>>()).await;
    let some: String = (0..100).map(|index| format!("app=app{index} ")).collect();
    let last = |ms: i64| now_ms() - ms..now_ms();
    for (select, by, span, step_ms, problem) in [
        ("", &[][..], last(DAY_MS), SECOND_MS, "points a series"),
        ("", &[], last(7 * HOUR_MS), STEP_MS, "kept in whole minutes"),
        ("", &[], last(16 * DAY_MS), 90 * MINUTE_MS, "kept in whole hours"),
        (&some, &["app"], last(4 * HOUR_MS), STEP_MS, "100 series of"),
        (&some, &["run"], last(30 * DAY_MS), SECOND_MS, "points a series"),
    ] {
        let refusal = try_history(&server, select, by, &span, Some(step_ms)).await.unwrap_err();
        assert!(
            refusal.code() == tonic::Code::InvalidArgument && refusal.message().contains(problem),
            "{refusal}"
        );
        let better =
            sidelight_proto::time::parse_duration(refusal.message().rsplit_once("step=").unwrap().1).unwrap();
        history(&server, select, by, &span, better.as_millis() as i64).await;
        try_history(&server, select, by, &span, None).await.unwrap();
    }
    for (span, step_ms) in
        [(last(6 * HOUR_MS), SECOND_MS), (last(14 * DAY_MS), MINUTE_MS), (last(400 * DAY_MS), HOUR_MS)]
    {
        assert_eq!(total_nanos(&points(&server, "app=app7", &span, step_ms).await), 10_000_000_000);
    }
    for (query, problem) in [
        ("group_by=run&since=4h", "1001 series, and the limit is 1000"),
        ("since=500d", "over the limit of 400d; ask with since="),
        ("since=1h&until=2h", "must be before until"),
        ("step=1.5", "such as 2"),
        ("step=0", "must be from 1"),
    ] {
        let reply = server.get(&format!("/v1/history?{query}")).await;
        let (status, text) = (reply.status(), reply.text().await.unwrap());
        assert!(status == 400 && text.contains(problem), "{query}: {text}");
    }
}

#[tokio::test]
#[ignore = "needs several seconds of CPU"]
async fn a_clock_that_jumps_by_years_costs_no_cpu_seconds() {
    let (server, end) = (TestServer::start().await, hours_ago(2));
    let mut sidecar = sidecar(&server, "a", STEP_MS).await;
    sidecar
        .send(1000, vec![command_run("a", "shop", "web.1", "c1", 1000)], vec![start_sample("c1", 1000)])
        .await;
    sidecar.send(end, vec![], vec![sample("c1", end, 7.0, 1)]).await;
    let server = sealed(server).await;
    for select in ["", "run=c1"] {
        assert_eq!(
            total_nanos(&points(&server, select, &(end - 30 * DAY_MS..end), DAY_MS).await),
            7_000_000_000
        );
    }
}
