use std::collections::BTreeMap;

use serde_json::{Value, json};
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{
    AgentStatus, Allocation, DetailSample, RunKind, RunRecord, Sample, UsageBatch, UsageHello,
};
use sidelight_proto::time::{now_ms, to_ms};
use sidelight_proto::v1::planning_service_client::PlanningServiceClient;
use sidelight_proto::v1::*;
use tonic::Code;

use crate::testing::*;

const STEP_MS: i64 = 20_000;
const HISTORY_MS: i64 = 2 * 3_600_000;

async fn forecast(server: &TestServer, request: Value) -> Result<ForecastResponse, tonic::Status> {
    let request: ForecastRequest = sidelight_proto::json::from_value(request).unwrap();
    Ok(PlanningServiceClient::new(server.channel().await).forecast(request).await?.into_inner())
}

async fn advise(server: &TestServer, query: &str) -> AdviseResponse {
    let answer = server.get(&format!("/v1/advice?{query}")).await.json().await.unwrap();
    sidelight_proto::json::from_value(answer).unwrap()
}

/// An agent of 8 cpus whose tasks have 1 cpu and 128 MiB each, and have run steadily for two hours:
/// `web` has two instances of 0.2 cores and 40 MiB, and had a third for the first hour; `busy` has
/// one of 1 core that is throttled half the time, and one that was killed for memory; `new` has just begun.
async fn steady_agent(server: &TestServer) -> TestSidecar {
    let (now, hello) = (now_ms(), UsageHello { interval_ms: STEP_MS as u32, ..hello("a") });
    let (mut sidecar, start) = (server.sidecar_with(hello).await, now - HISTORY_MS);
    let run = |id: &str, at_ms: i64| command_run("a", "shop", id, id, at_ms);
    let mut samples = Vec::new();
    for (id, from, until, cores) in [
        ("web.1", start, now, 0.2),
        ("web.2", start, now, 0.2),
        ("web.3", start, start + HISTORY_MS / 2, 0.2),
        ("busy.1", start, now, 1.0),
        ("new.1", now - 3 * STEP_MS, now, 0.1),
    ] {
        samples.extend((from..=until).step_by(STEP_MS as usize).map(|ms| {
            let periods = (ms - from) as u64 / 100;
            Sample {
                cpu_periods: Some(periods),
                cpu_throttled_periods: Some(if id == "busy.1" { periods / 2 } else { 0 }),
                ..sample(id, ms, cores * (ms - from) as f64 / 1e3, 40)
            }
        }));
    }
    let runs = vec![
        run("web.1", start),
        run("web.2", start),
        ended(run("web.3", start), start + HISTORY_MS / 2, "TASK_KILLED"),
        run("busy.1", start),
        RunRecord { oom_killed: true, ..ended(run("busy.0", start - 1000), start, "TASK_FAILED") },
        run("new.1", now - 3 * STEP_MS),
    ];
    let status = AgentStatus { capacity: Some(allocation(8.0, 8192)), ..AgentStatus::default() };
    sidecar.send_batch(UsageBatch { status: Some(status), ..batch(now, runs, samples) }).await.unwrap();
    sidecar
}

#[tokio::test]
async fn the_callers_own_series_is_continued_over_http() {
    let server = TestServer::start().await;
    let mut values: Vec<Value> =
        (0..200).map(|index| json!(if index % 4 == 0 { 9.0 } else { 1.0 })).collect();
    (values[50], values[51]) = (json!("NaN"), Value::Null);
    let request = json!({"values": values, "step_seconds": 0.3, "horizon_seconds": 1.5});
    server.get("/healthz").await;
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let post =
        async |body: String| client.post(server.url() + "/v1/forecast").body(body).send().await.unwrap();
    let answer: Value = post(request.to_string()).await.json().await.unwrap();
    let rounded: Vec<_> = answer["points"]
        .as_array()
        .unwrap()
        .iter()
        .map(|point| point["value"].as_f64().unwrap().round())
        .collect();
    assert_eq!(rounded, [9.0, 1.0, 1.0, 1.0, 9.0]);
    assert!(answer["backtest"]["relative_error"].as_f64().unwrap() < 0.1, "{answer}");
    assert_eq!(answer["history_too_short"], false);

    for (body, problem) in [("{", "not JSON"), (r#"{"value": [1]}"#, "value")] {
        let reply = post(body.into()).await;
        assert_eq!(reply.status(), 400);
        assert!(reply.text().await.unwrap().contains(problem));
    }
}

#[tokio::test]
async fn a_short_history_says_so_and_how_much_is_needed() {
    let server = TestServer::start().await;
    let short = forecast(&server, json!({"values": [1, 2, 3], "step_seconds": 300})).await.unwrap();
    assert_eq!((short.history_too_short, short.backtest, short.points.len()), (true, None, 12));
    assert!(short.note.contains("it has 15 min and this horizon needs 6 h"), "{}", short.note);
    let none = forecast(&server, json!({})).await.unwrap();
    assert_eq!((none.history_too_short, none.points.len()), (true, 0));
}

#[tokio::test]
async fn requests_past_the_limits_are_refused_with_one_that_would_work() {
    let server = TestServer::start().await;
    for (request, remedy) in [
        (json!({"values": [1]}), "step_seconds"),
        (json!({"values": [1], "step_seconds": 0}), "from 0.001"),
        (json!({"values": [1], "step_seconds": "NaN"}), "step_seconds is NaN"),
        (json!({"values": [1, "Infinity"], "step_seconds": 1}), "values[1]"),
        (json!({"values": [1], "step_seconds": 1, "horizon_seconds": 86_400}), "step_seconds of at least 18"),
        (json!({"values": vec![0; 60_000], "step_seconds": 1}), "the mean of every 2"),
        (json!({"values": [1], "step_seconds": 1, "selector": {"app": ["web"]}}), "not both"),
        (json!({"resource": "disk"}), "cpu and memory"),
        (json!({"horizon_seconds": 1e9}), "604800"),
    ] {
        let status = forecast(&server, request).await.unwrap_err();
        assert!(status.code() == Code::InvalidArgument && status.message().contains(remedy), "{status}");
    }
    assert_eq!(server.get("/v1/advice?target_utilization_percent=0.7").await.status(), 400);
}

#[tokio::test]
async fn stored_history_is_continued_from_its_last_whole_step() {
    let server = TestServer::start().await;
    let _sidecar = steady_agent(&server).await;
    for (resource, level) in [("cpu", 1.0), ("memory", (40 * MIB) as f64)] {
        let request = json!({"selector": {"app": ["busy"]}, "resource": resource, "horizon_seconds": 600});
        let asked_ms = now_ms();
        let answer = forecast(&server, request).await.unwrap();
        assert_eq!((answer.step_seconds, answer.points.len(), answer.history_too_short), (60.0, 10, false));
        assert!((answer.history_seconds - 7_200.0).abs() <= 120.0, "{answer:?}");
        assert!((asked_ms - 62_000..now_ms()).contains(&to_ms(answer.points[0].time.unwrap())));
        assert!(
            answer.points.iter().all(|point| (point.value.unwrap() / level - 1.0).abs() < 0.02),
            "{answer:?}"
        );
    }
}

#[tokio::test]
async fn advice_sizes_apps_by_their_use_throttling_and_kills() {
    let server = TestServer::start().await;
    let _sidecar = steady_agent(&server).await;
    let answer = advise(&server, "horizon_seconds=600&target_utilization_percent=60").await;
    let figures = |resize: &Option<Resize>, unit: f64| {
        resize.as_ref().map(|resize| {
            [resize.current, resize.recommended, resize.freed].map(|figure| figure.unwrap() / unit)
        })
    };
    let sizes: Vec<_> = answer
        .sizes
        .iter()
        .map(|size| (size.app.as_str(), figures(&size.cpu, 1.0), figures(&size.memory, MIB as f64)))
        .collect();
    let expected = [
        ("web", Some([1.0, 0.23, 1.54]), Some([128.0, 46.0, 164.0])),
        ("busy", Some([1.0, 1.25, -0.25]), Some([128.0, 228.0, -100.0])),
    ];
    assert_eq!(sizes, expected, "{answer:#?}");
    let counts: Vec<_> = answer.instances.iter().map(|advice| (advice.current, advice.recommended)).collect();
    assert_eq!(counts, [(2, 1), (1, 2)], "{answer:#?}");
    let agents = answer.agents.unwrap();
    assert_eq!((agents.current, agents.recommended), (1, 1));
    assert!(agents.reason.contains("allocated 4 cores"), "{}", agents.reason);
    assert_eq!(answer.declined.len(), 1);
    assert!(answer.declined[0].app == "new" && answer.declined[0].reason.contains("too short"));

    let cautious = advise(&server, "horizon_seconds=600&target_utilization_percent=10").await;
    assert!(cautious.agents.unwrap().recommended >= 2);
    assert_eq!(advise(&server, "horizon_seconds=600&spare_agents=2").await.agents.unwrap().recommended, 3);
    let one = advise(&server, "app=busy").await;
    assert_eq!((one.sizes.len(), one.agents), (1, None));
}

#[tokio::test]
async fn a_silent_agent_holds_back_only_the_advice_that_depends_on_it() {
    let server = TestServer::start().await;
    let (_steady, mut mute, then) =
        (steady_agent(&server).await, server.sidecar("b").await, now_ms() - 600_000);
    let samples = vec![start_sample("away.1", now_ms() - HISTORY_MS), sample("away.1", then, 60.0, 40)];
    mute.send(then, vec![command_run("b", "shop", "away.1", "away.1", now_ms() - HISTORY_MS)], samples).await;
    let answer = advise(&server, "horizon_seconds=600&target_utilization_percent=60").await;
    let counts: Vec<_> = answer.instances.iter().map(|it| (&*it.app, it.recommended)).collect();
    assert_eq!(
        (counts, answer.sizes.len(), &answer.agents),
        (vec![("web", 1), ("busy", 2)], 2, &None),
        "{answer:#?}"
    );
    let reason = |app: &str| &answer.declined.iter().find(|it| it.app == app).unwrap().reason;
    assert!(reason("away").contains("0 of its 1") && reason("").contains("1 of 2 agents"), "{answer:#?}");
}

/// The MiB that are advised for a service of `size` MiB, which has shown an RSS of `rss` for two hours.
async fn advised_mib(
    size: u64,
    rss: u64,
    adjust: impl Fn(&mut RunRecord),
    details: DetailSample,
) -> (u64, String) {
    let (server, now) = (TestServer::start().await, now_ms());
    let mut sidecar = server.sidecar_with(UsageHello { interval_ms: STEP_MS as u32, ..hello("a") }).await;
    let mut run = command_run("a", "shop", "web.1", "web.1", now - HISTORY_MS);
    run.allocation =
        Some(Allocation { memory_limit_bytes: Some(((size + 32) * MIB) as f64), ..allocation(1.0, size) });
    adjust(&mut run);
    let samples = (now - HISTORY_MS..=now).step_by(STEP_MS as usize).map(|ms| sample("web.1", ms, 0.0, rss));
    sidecar.send(now, vec![run], samples.collect()).await;
    let details = vec![DetailSample { run_key: run_key("web.1"), covered_ms: 60_000, ..details }];
    sidecar.send_batch(UsageBatch { details, ..batch(now, vec![], vec![]) }).await.unwrap();
    let memory = advise(&server, "").await.sizes.remove(0).memory.unwrap();
    (memory.recommended() as u64 / MIB, memory.reason)
}

#[tokio::test]
async fn memory_advice_goes_by_the_worst_evidence() {
    let peaks = |working_set: Option<u64>, mark: Option<u64>, source: SampleSource| {
        move |run: &mut RunRecord| {
            (run.peak_working_set_bytes, run.peak_total_bytes) =
                (working_set.map(|it| it * MIB), mark.map(|it| it * MIB));
            (run.peak_is_sampled, run.source) = (mark.is_none(), source.into());
        }
    };
    let (cgroup, tree, calm) = (SampleSource::CgroupV1, SampleSource::ProcessTree, DetailSample::default());
    let writing = DetailSample { refaults: Some(0), memory_limit_hits: Some(90_000), ..calm };
    let thrashing = DetailSample { refaults: Some(1_000_000), ..writing };
    for (case, size, rss, adjust, details, expected) in [
        ("a spike that only the mark shows", 512, 20, peaks(None, Some(171), cgroup), calm, 197),
        ("shared memory", 2048, 100, peaks(Some(1600), Some(1610), cgroup), calm, 1840),
        ("large files", 1024, 100, peaks(Some(100), Some(1056), cgroup), writing, 115),
        ("thrashing", 64, 18, peaks(Some(60), Some(96), cgroup), thrashing, 164),
        ("a kernel with no mark", 512, 20, peaks(Some(20), None, cgroup), calm, 512),
        ("shared pages, counted once", 256, 420, peaks(Some(45), None, tree), calm, 52),
        ("shared pages, counted for each process", 256, 420, peaks(None, None, tree), calm, 256),
    ] {
        let (mib, reason) = advised_mib(size, rss, adjust, details).await;
        assert_eq!(mib, expected, "{case}: {reason}");
    }
}

#[tokio::test]
async fn a_pods_task_is_sized_by_the_cgroup_that_it_shares_and_not_by_a_namesakes() {
    let (server, now) = (TestServer::start().await, now_ms());
    let mut sidecar = server.sidecar_with(UsageHello { interval_ms: STEP_MS as u32, ..hello("a") }).await;
    let run = |id| RunRecord {
        allocation: Some(allocation(1.0, 2048)),
        ..command_run("a", "shop", "web.1", id, now - HISTORY_MS)
    };
    let with_peak = |mib, run| RunRecord {
        peak_working_set_bytes: Some(mib * MIB),
        peak_total_bytes: Some(mib * MIB),
        ..run
    };
    let runs = vec![
        RunRecord { tasks: Vec::new(), kind: RunKind::TaskGroup.into(), ..with_peak(1600, run("pod")) },
        RunRecord { parent_container_id: "pod".into(), kind: RunKind::Nested.into(), ..run("task") },
        RunRecord { framework_id: "staging".into(), ..with_peak(200, run("other")) },
    ];
    let times = (now - HISTORY_MS..=now).step_by(STEP_MS as usize);
    sidecar
        .send(now, runs, times.flat_map(|ms| ["pod", "other"].map(|id| sample(id, ms, 0.0, 100))).collect())
        .await;
    let answer = advise(&server, "").await;
    let mib = |it: &SizeAdvice| it.memory.as_ref().unwrap().recommended() as u64 / MIB;
    let sizes = BTreeMap::from_iter(answer.sizes.iter().map(|it| (&*it.framework_id, mib(it))));
    assert_eq!(sizes, [("id-of-shop", 1840), ("staging", 230)].into(), "{answer:#?}");
}

/// Ended runs of three seconds, each in a framework of its own that has the same name.
async fn short_runs(
    server: &TestServer,
    app: &str,
    sizes: &[u64],
    end: impl Fn(RunRecord, i64) -> RunRecord,
) {
    let (mut sidecar, now) = (server.sidecar(app).await, now_ms());
    for (number, size) in sizes.iter().enumerate() {
        let (id, start) = (format!("{app}.{number}"), now - 100_000 + 10_000 * number as i64);
        let run = RunRecord {
            framework_id: format!("{id}'s"),
            allocation: Some(Allocation {
                memory_limit_bytes: Some(((size + 32) * MIB) as f64),
                ..allocation(2.0, *size)
            }),
            peak_total_bytes: Some(100 * MIB),
            ..command_run(app, app, &id, &id, start)
        };
        let samples = vec![start_sample(&id, start), sample(&id, start + 3000, 3.0, 90)];
        sidecar.send(start + 3000, vec![end(run, start + 3000)], samples).await;
    }
}

#[tokio::test]
async fn batch_jobs_and_dead_apps_get_advice_across_their_frameworks() {
    let server = TestServer::start().await;
    let (done, killed) = (
        |run, ms| ended(run, ms, "TASK_FINISHED"),
        |run, ms| RunRecord { oom_killed: true, ..ended(run, ms, "TASK_FAILED") },
    );
    short_runs(&server, "report", &[1024; 3], done).await;
    short_runs(&server, "once", &[1024], done).await;
    short_runs(&server, "looper", &[128; 5], killed).await;
    short_runs(&server, "mended", &[128, 1024, 1024, 1024], |run, ms| {
        match run.allocation.unwrap().memory_bytes() < 2e8 {
            true => killed(run, ms),
            false => done(run, ms),
        }
    })
    .await;
    let sizes = async |query| {
        let figures = |it: &SizeAdvice| {
            (it.cpu.as_ref().map(Resize::recommended), it.memory.as_ref().unwrap().recommended() as u64 / MIB)
        };
        BTreeMap::from_iter(advise(&server, query).await.sizes.iter().map(|it| (it.app.clone(), figures(it))))
    };
    let expected = [("looper", (None, 228)), ("mended", (Some(1.15), 1024)), ("report", (Some(1.15), 115))];
    assert_eq!(sizes("").await, expected.map(|(app, size)| (app.to_owned(), size)).into());
    assert_eq!(sizes("app=report&headroom_percent=50&min_cpus=1.7").await["report"], (Some(1.7), 150));
    assert_eq!(server.get("/v1/advice?headroom_percent=-1").await.status(), 400);
}

#[tokio::test]
async fn what_an_apps_ended_instances_went_through_counts() {
    let server = TestServer::start().await;
    let (now, hello) = (now_ms(), UsageHello { interval_ms: STEP_MS as u32, ..hello("a") });
    let (mut sidecar, restart) = (server.sidecar_with(hello).await, now - 3 * STEP_MS);
    let (mut runs, mut samples) = (Vec::new(), Vec::new());
    for (id, from, until, cpus) in [
        ("same.1", now - HISTORY_MS, restart, 1.0),
        ("same.2", restart, now, 1.0),
        ("grown.1", now - HISTORY_MS, restart, 0.25),
        ("grown.2", restart, now, 1.0),
        ("unseen.1", now - HISTORY_MS, now, 1.0),
        ("unseen.2", now - HISTORY_MS, now, 1.0),
    ] {
        let run =
            RunRecord { allocation: Some(allocation(cpus, 128)), ..command_run("a", "shop", id, id, from) };
        runs.push(if until < now { ended(run, until, "TASK_KILLED") } else { run });
        samples.extend((from..=until).step_by(STEP_MS as usize).map(|ms| {
            let periods = (ms - from) as u64 / 100;
            let read = sample(id, ms, 0.2 * (ms - from) as f64 / 1e3, 40);
            Sample {
                cpu_nanos: read.cpu_nanos.filter(|_| !id.starts_with("unseen") || now - ms < HISTORY_MS / 5),
                cpu_periods: Some(periods),
                cpu_throttled_periods: Some(if until < now { periods / 10 } else { 0 }),
                ..read
            }
        }));
    }
    sidecar.send(now, runs, samples).await;
    let answer = advise(&server, "lookback_seconds=7000&app=same&app=grown").await;
    let cores: Vec<_> =
        answer.sizes.iter().map(|size| (&*size.app, size.cpu.as_ref().unwrap().recommended)).collect();
    assert_eq!(cores, [("grown", Some(0.23)), ("same", Some(1.0))], "{answer:#?}");
    let answer = advise(&server, "lookback_seconds=4000&app=unseen").await;
    assert!(answer.declined[0].reason.contains("% of its instances' time"), "{answer:#?}");
}

#[tokio::test]
async fn advice_reads_an_agents_batch_once_for_many_apps_and_gives_each_its_own_figures() {
    let (server, now) = (TestServer::start().await, now_ms());
    let mut sidecar = server.sidecar_with(UsageHello { interval_ms: STEP_MS as u32, ..hello("a") }).await;
    let (start, mut runs, mut samples) = (now - 600_000, Vec::new(), Vec::new());
    // Two frameworks have the same names for their apps.
    for (framework, cores_each) in [("shop", 1.0), ("mail", 2.0)] {
        for number in 1..=20 {
            let (id, cores) = (format!("{framework}{number}"), cores_each * f64::from(number) - 0.5);
            runs.push(command_run("a", framework, &format!("app{number}.1"), &id, start));
            let times = (start..=now).step_by(STEP_MS as usize);
            samples.extend(times.map(|ms| sample(&id, ms, cores * (ms - start) as f64 / 1e3, 40)));
        }
    }
    sidecar.send(now, runs, samples).await;
    let answer = advise(&server, "lookback_seconds=600&target_utilization_percent=100").await;
    assert_eq!(answer.instances.len(), 40, "{:?}", answer.declined);
    for advice in answer.instances {
        let cores_each = if advice.framework_name == "shop" { 1 } else { 2 };
        assert_eq!(advice.recommended, cores_each * advice.app[3..].parse::<u32>().unwrap(), "{advice:?}");
    }
    let reads = server.metric_sum("aggregator_batches_read_total").await;
    assert!((1.0..=5.0).contains(&reads), "{reads}");
}
