//! Random clusters, delivered late and sealed at random, against plain arithmetic on their samples.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use sidelight_proto::ingest::v1::{Sample, UsageBatch};
use sidelight_proto::v1::GetUsageRequest;

use super::*;

const INTERVAL_MS: i64 = 200 * SECOND_MS;
const AGENTS: [&str; 3] = ["a0", "a1", "a2"];

/// A run, and each of its readings: the time, the CPU counter and the RSS.
struct Truth {
    record: RunRecord,
    readings: Vec<(i64, u64, u64)>,
}

impl Truth {
    fn name(&self, dimension: &str) -> &str {
        match dimension {
            "framework" | "framework_name" => &self.record.framework_name,
            "role" => &self.record.role,
            "app" => &self.record.tasks[0].app,
            "run" => &self.record.container_id,
            "agent" => &self.record.agent_id,
            other => panic!("no dimension {other}"),
        }
    }

    fn is_selected(&self, select: &str) -> bool {
        select.split_whitespace().all(|pair| pair.split_once('=').is_some_and(|(by, id)| self.name(by) == id))
    }

    /// CPU seconds and RSS byte-seconds within a span.
    fn used(&self, span: &Span) -> (f64, f64) {
        let (mut cpu, mut rss) = (0.0, 0.0);
        for pair in self.readings.windows(2) {
            let ((from, before, _), (to, after, bytes)) = (pair[0], pair[1]);
            let within = (to.min(span.end) - from.max(span.start)).max(0) as f64;
            cpu += (after - before) as f64 / 1e9 * within / (to - from) as f64;
            rss += if to - from > 3 * INTERVAL_MS { 0.0 } else { bytes as f64 * within / 1e3 };
        }
        (cpu, rss)
    }
}

/// Makes up an agent's batches, with an outage now and then.
fn make_agent(random: &mut Rng, agent: &str, span: &Span, truths: &mut Vec<Truth>) -> VecDeque<UsageBatch> {
    let (mut batches, mut live, mut time_ms) = (VecDeque::new(), Vec::<Truth>::new(), span.start);
    while time_ms < span.end || !live.is_empty() {
        let (mut runs, mut samples) = (Vec::new(), Vec::new());
        for mut truth in std::mem::take(&mut live) {
            let (at_ms, nanos) =
                (time_ms - random.i64(0..50), truth.readings.last().unwrap().1 + random.u64(..1 << 38));
            let rss_bytes = random.u64(MIB..900 * MIB);
            truth.readings.push((at_ms, nanos, rss_bytes));
            let start = start_sample(&truth.record.container_id, at_ms);
            samples.push(Sample { cpu_nanos: Some(nanos), rss_bytes: Some(rss_bytes), ..start });
            if time_ms >= span.end || random.u8(..12) == 0 {
                runs.push(ended(truth.record.clone(), at_ms, "TASK_FINISHED"));
                truths.push(truth);
            } else {
                live.push(truth);
            }
        }
        if time_ms < span.end && (batches.is_empty() || random.u8(..4) == 0) {
            let id = format!("{agent}-{}", batches.len());
            let (framework, app) =
                (["red", "blue"][random.usize(..2)], ["web", "db", "cron"][random.usize(..3)]);
            let record = command_run(agent, framework, &format!("{app}.{id}"), &id, time_ms);
            runs.push(record.clone());
            samples.push(start_sample(&id, time_ms));
            live.push(Truth { record, readings: vec![(time_ms, 0, 0)] });
        }
        batches.push_back(batch(time_ms, runs, samples));
        time_ms += if random.u8(..15) == 0 { 7 * INTERVAL_MS } else { random.i64(100..2 * INTERVAL_MS) };
    }
    batches
}

#[tokio::test]
async fn every_resolution_agrees_with_the_samples_whenever_they_arrive_and_are_sealed() {
    for seed in sidelight_test_support::seeds(1) {
        let (mut random, mut truths) = (Rng::with_seed(seed), Vec::new());
        let span = hours_ago(8)..hours_ago(5);
        let mut scripts = AGENTS.map(|agent| make_agent(&mut random, agent, &span, &mut truths));
        let mut server =
            TestServer::with(|config| config.history.keep_samples = Duration::from_hours(2400)).await;
        let mut ahead_ms = 0;
        while scripts.iter().any(|script| !script.is_empty()) {
            let agent = random.usize(..AGENTS.len());
            let mut sidecar = sidecar(&server, AGENTS[agent], INTERVAL_MS).await;
            let count = random.usize(1..20).min(scripts[agent].len());
            for batch in scripts[agent].drain(..count) {
                sidecar.send_batch(batch).await.unwrap();
            }
            drop(sidecar);
            server = match random.u8(..3) {
                0 => server.crash().await,
                1 => server.restart().await,
                _ => server,
            };
            if random.bool() {
                ahead_ms += [MINUTE_MS, HOUR_MS, 13 * HOUR_MS][random.usize(..3)];
                run_compaction(&server, ahead_ms).await;
            }
        }
        let span = span.start..span.end + HOUR_MS;
        check(&server, &truths, &span, &mut random).await;
        server = server.restart().await;
        for _ in 0..3 {
            ahead_ms += 13 * HOUR_MS;
            run_compaction(&server, ahead_ms).await;
        }
        check(&server, &truths, &span, &mut random).await;
    }
}

async fn check(server: &TestServer, truths: &[Truth], span: &Span, random: &mut Rng) {
    let questions = [
        ("", ""),
        ("", "agent"),
        ("framework=red", "app"),
        ("app=web", ""),
        ("", "role"),
        ("agent=a1 app=db", "run"),
    ];
    for (select, by) in questions {
        let group_by: Vec<_> = by.split_whitespace().collect();
        let selected = || truths.iter().filter(|truth| truth.is_selected(select));
        let group_of = |truth: &Truth| if by.is_empty() { String::new() } else { truth.name(by).to_owned() };
        let members = |name: &str| {
            let name = name.trim_start_matches("host-").to_owned();
            selected().filter(move |truth| group_of(truth) == name)
        };
        for step_ms in [45 * SECOND_MS, 50 * SECOND_MS, 3 * MINUTE_MS, HOUR_MS, DAY_MS] {
            let all = history(server, select, &group_by, span, step_ms).await;
            assert_eq!(
                all.len(),
                selected().map(group_of).collect::<BTreeSet<_>>().len(),
                "{select} by {by}"
            );
            for series in all {
                let case = format!("{select} by {by}: {} in steps of {step_ms}", series.name);
                let nanos: u64 = members(&series.name).map(|truth| truth.readings.last().unwrap().1).sum();
                assert_eq!(total_nanos(&series.points), nanos, "{case}");
                for point in series.points {
                    let start_ms = sidelight_proto::time::to_ms(point.time.unwrap());
                    let step = start_ms..start_ms + step_ms;
                    let seconds: f64 = members(&series.name).map(|truth| truth.used(&step).0).sum();
                    assert!(
                        (point.cpu_seconds.unwrap_or(0.0) - seconds).abs() < 1e-6,
                        "{case} at {start_ms}"
                    );
                    let has_rss = members(&series.name).any(|truth| truth.used(&step).1 > 0.0);
                    assert_eq!(point.memory.unwrap().used > Some(0.0), has_rss, "{case} at {start_ms}");
                }
            }
        }

        let period = span.start + random.i64(0..HOUR_MS)..span.end - random.i64(0..2 * HOUR_MS);
        let (since, until) = (Some(from_ms(period.start)), Some(from_ms(period.end)));
        let request = GetUsageRequest {
            selector: selector(select),
            group_by: strings(&group_by),
            since,
            until,
            ..Default::default()
        };
        let usage =
            crate::query::usage::get(server.queries(), &crate::model::caller::Caller::unlimited(), request)
                .await
                .unwrap();
        let total = usage.total.unwrap().consumption.unwrap();
        assert_near(
            total.core_hours_used.or(Some(0.0)),
            selected().map(|it| it.used(&period).0).sum::<f64>() / 3600.0,
        );
        for row in usage.rows {
            let byte_seconds: f64 = members(&row.name).map(|truth| truth.used(&period).1).sum();
            let gib_hours = row.consumption.unwrap().gib_hours_used.or(Some(0.0));
            assert_near(gib_hours, byte_seconds / 3600.0 / (1024 * MIB) as f64);
            assert_eq!(
                row.containers as usize,
                members(&row.name).filter(|it| it.used(&period).0 > 0.0).count()
            );
        }
    }
}
