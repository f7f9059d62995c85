use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::{Value, json};
use sidelight_proto::ingest::v1::{AgentStatus, RunRecord, UsageBatch};
use sidelight_proto::v1::*;
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{Mutex, now_ms};
use crate::Aggregator;
use crate::model::Config;
use crate::testing::*;

/// Serves one subscription, with agents `a` and `b` and frameworks `shop`, `idle` and `dark`.
/// Dropping it ends the stream, and from then on it answers 503.
struct ScriptedMaster {
    address: String,
    events: mpsc::UnboundedSender<Value>,
    requests: Arc<AtomicUsize>,
}

fn id(value: &str) -> Value {
    json!({"value": value})
}

fn resources(cpus: f64, megabytes: f64) -> Value {
    json!([{"name": "cpus", "scalar": {"value": cpus}}, {"name": "mem", "scalar": {"value": megabytes}}])
}

fn master_task(framework: &str, task_id: &str, agent: &str) -> Value {
    json!({"task_id": id(task_id), "framework_id": id(&format!("id-of-{framework}")), "agent_id": id(agent),
           "state": "TASK_RUNNING", "resources": resources(1.0, 128.0)})
}

impl ScriptedMaster {
    async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (events, receiver) = mpsc::unbounded_channel::<Value>();
        let master =
            Self { address: listener.local_addr().unwrap().to_string(), events, requests: Arc::default() };
        let (receiver, requests) = (Arc::new(Mutex::new(Some(receiver))), master.requests.clone());
        let subscribe = async move || {
            requests.fetch_add(1, Ordering::Relaxed);
            let Some(receiver) = receiver.lock().take() else {
                return StatusCode::SERVICE_UNAVAILABLE.into_response();
            };
            let frame = |event: Value| Ok::<_, Infallible>(format!("{}\n{event}", event.to_string().len()));
            Body::from_stream(UnboundedReceiverStream::new(receiver).map(frame)).into_response()
        };
        let routes = axum::Router::new().route("/api/v1", axum::routing::post(subscribe));
        tokio::spawn(axum::serve(listener, routes).into_future());

        let agents = ["a", "b"].map(|name| {
            let rack = json!([{"name": "rack", "type": "TEXT", "text": id(name)}]);
            json!({"agent_info": {"id": id(name), "hostname": format!("host-{name}"), "attributes": rack},
                   "total_resources": resources(4.0, 1024.0), "active": true})
        });
        let frameworks = ["shop", "idle", "dark"].map(|name| {
            json!({"framework_info": {"id": id(&format!("id-of-{name}")), "name": name, "roles": [name]}, "active": true})
        });
        let tasks = [master_task("shop", "web", "a"), master_task("dark", "job", "b")];
        let state = json!({"get_agents": {"agents": agents}, "get_frameworks": {"frameworks": frameworks}, "get_tasks": {"tasks": tasks}});
        master.send("SUBSCRIBED", json!({"get_state": state}));
        master
    }

    fn send(&self, kind: &str, body: Value) {
        self.events.send(json!({"type": kind, kind.to_lowercase(): body})).unwrap();
    }

    fn update(&self, task_id: &str, state: &str, reason: &str, at_ms: i64) {
        let status = json!({"task_id": id(task_id), "agent_id": id("a"), "state": state, "reason": reason,
                            "timestamp": at_ms as f64 / 1e3});
        self.send(
            "TASK_UPDATED",
            json!({"framework_id": id("id-of-shop"), "state": state, "status": status}),
        );
    }

    async fn aggregator(&self) -> TestServer {
        let server = TestServer::with(|config| config.masters = vec![self.address.clone()]).await;
        eventually(async || cluster(&server).await.master.filter(|master| master.connected)).await;
        server
    }
}

async fn cluster(server: &TestServer) -> GetClusterResponse {
    server.usage().await.get_cluster(GetClusterRequest::default()).await.unwrap().into_inner()
}

async fn runs(server: &TestServer) -> Vec<Run> {
    server.usage().await.list_runs(ListRunsRequest::default()).await.unwrap().into_inner().runs
}

async fn findings(server: &TestServer) -> Vec<(String, String)> {
    let findings =
        server.usage().await.diagnose(DiagnoseRequest::default()).await.unwrap().into_inner().findings;
    findings.into_iter().map(|finding| (finding.code, finding.agent_id)).collect()
}

/// Agent `a` has 2 cpus by its own account, and its task `web` has used half a core until `now`.
async fn report_web(server: &TestServer, now: i64) -> TestSidecar {
    let mut sidecar = server.sidecar("a").await;
    let run = command_run("a", "shop", "web", "c1", now - 20_000);
    let samples = (0..=20).map(|second| sample("c1", now - 20_000 + second * 1000, second as f64 / 2.0, 32));
    let status = AgentStatus { capacity: Some(allocation(2.0, 512)), ..AgentStatus::default() };
    sidecar
        .send_batch(UsageBatch { status: Some(status), ..batch(now, vec![run], samples.collect()) })
        .await
        .unwrap();
    sidecar
}

fn figures(capacity: Option<Capacity>) -> [Option<f64>; 4] {
    let Capacity { capacity, allocated, unallocated, used, .. } = capacity.unwrap();
    [capacity, allocated, unallocated, used]
}

#[tokio::test]
async fn without_a_master_the_cluster_is_the_agents_that_report() {
    let server = TestServer::start().await;
    assert_eq!(figures(cluster(&server).await.cpu), [None; 4]);
    let _sidecar = report_web(&server, now_ms()).await;
    let answer = cluster(&server).await;
    assert_eq!(figures(answer.cpu), [2.0, 1.0, 1.0, 0.5].map(Some));
    assert_eq!(figures(answer.memory), [512, 128, 384, 32].map(|mib| Some((mib * MIB) as f64)));
    assert_eq!((answer.master, answer.agents[0].active, answer.agents[0].containers), (None, None, 1));
    assert_eq!((answer.frameworks[0].name.as_str(), answer.frameworks[0].tasks), ("shop", 1));
}

#[tokio::test]
async fn an_idle_agent_does_not_make_unmeasured_disk_zero() {
    let server = TestServer::start().await;
    let (_busy, mut idle) = (report_web(&server, now_ms()).await, server.sidecar("b").await);
    idle.send(now_ms(), vec![], vec![]).await;
    let answer = cluster(&server).await;
    assert_eq!((answer.agents[1].cpu.unwrap().used, answer.disk.unwrap().used), (Some(0.0), None));
}

#[tokio::test]
async fn an_agent_without_a_sidecar_is_capacity_that_lowers_the_coverage() {
    let master = ScriptedMaster::start().await;
    let server = master.aggregator().await;
    let _sidecar = report_web(&server, now_ms()).await;
    let answer = cluster(&server).await;
    assert_eq!(figures(answer.cpu), [8.0, 2.0, 6.0, 0.5].map(Some));
    assert_eq!(figures(answer.agents[1].cpu), [Some(4.0), Some(1.0), Some(3.0), None]);
    assert_eq!(answer.agents[1].attributes["rack"], "b");
    let coverage = answer.coverage.unwrap();
    assert_eq!((coverage.agents_expected, coverage.agents_reporting), (2, 1));
    assert_eq!(findings(&server).await, [("no-sidecar".into(), "b".into())]);
    let listed: Vec<_> = answer.frameworks.iter().map(|entry| (entry.name.as_str(), entry.tasks)).collect();
    assert_eq!(listed, [("dark", 1), ("idle", 0), ("shop", 1)]);

    let page = async |token: &str| -> Value {
        server.get(&format!("/v1/cluster?page_size=1&page_token={token}")).await.json().await.unwrap()
    };
    let second = page(page("").await["next_page_token"].as_str().unwrap()).await;
    assert_eq!((&second["agents"][0]["agent_id"], &second["next_page_token"]), (&json!("b"), &json!("")));
    assert_eq!(master.requests.load(Ordering::Relaxed), 1, "users' queries must not reach the master");
}

#[tokio::test]
async fn an_idle_framework_uses_nothing_and_an_unmeasured_one_is_unknown() {
    let master = ScriptedMaster::start().await;
    let server = master.aggregator().await;
    let _sidecar = report_web(&server, now_ms()).await;
    let rows = async |query: &str| {
        let answer: Value =
            server.get(&format!("/v1/usage?group_by=framework{query}")).await.json().await.unwrap();
        let rows = answer["rows"].as_array().unwrap().iter();
        rows.map(|row| json!([row["name"], row["cpu"]["used"], row["cpu"]["allocated"]])).collect::<Value>()
    };
    assert_eq!(rows("").await, json!([["dark", null, 1.0], ["idle", 0.0, 0.0], ["shop", 0.5, 1.0]]));
    assert_eq!(rows("&framework=idle").await, json!([["idle", 0.0, 0.0]]));
    assert_eq!(rows("&role=idle").await, json!([["idle", 0.0, 0.0]]));
    assert_eq!(rows("&agent=a").await, json!([["shop", 0.5, 1.0]]));
}

#[tokio::test]
async fn capacity_and_allocation_are_the_same_on_every_route_and_their_parts_add_up() {
    let master = ScriptedMaster::start().await;
    let server = master.aggregator().await;
    let _sidecar = report_web(&server, now_ms()).await;
    master.send("TASK_ADDED", json!({"task": master_task("shop", "unseen", "b")}));
    eventually(async || (cluster(&server).await.cpu?.allocated == Some(3.0)).then_some(())).await;

    for (metric, expected) in [
        ("agent_cpu_capacity_cores", 8.0),
        ("cluster_cpu_capacity_cores", 8.0),
        ("agent_memory_capacity_bytes", (2048 * MIB) as f64),
        ("cluster_cpu_allocated_cores", 3.0),
        ("agent_cpu_allocated_cores", 3.0),
        ("framework_cpu_allocated_cores", 3.0),
        ("cluster_cpu_unmeasured_cores", 2.0),
        ("framework_cpu_waste_cores", 0.5),
    ] {
        assert_eq!(server.metric_sum(metric).await, expected, "{metric}");
    }
    for (query, allocated, has_every_part) in [
        ("", 3.0, true),
        ("group_by=framework", 3.0, true),
        ("group_by=role", 3.0, true),
        ("group_by=agent", 3.0, true),
        ("group_by=task", 3.0, false),
        ("framework=shop", 2.0, true),
        ("agent=b", 2.0, true),
        ("task=web", 1.0, true),
    ] {
        let usage = server.json(&format!("/v1/usage?{query}")).await;
        assert_eq!(usage["total"]["cpu"]["allocated"], allocated, "{query}");
        let parts =
            usage["rows"].as_array().unwrap().iter().filter_map(|row| row["cpu"]["allocated"].as_f64());
        assert_eq!(parts.sum::<f64>() == allocated, has_every_part, "{query}");
    }
    assert_eq!(server.json("/v1/usage?agent=b").await["total"]["cpu"]["used"], Value::Null);
    let warnings = server.json("/v1/usage?since=1h").await["warnings"].to_string();
    assert!(warnings.contains("No sidecar reports for 1 of the agents"), "{warnings}");
    let cpu = &server.json("/v1/cluster").await["cpu"];
    assert_eq!((&cpu["percent_of_allocated"], &cpu["percent_of_capacity"]), (&json!(50.0), &json!(12.5)));
}

#[tokio::test]
async fn an_inactive_id_beside_its_hosts_new_one_was_replaced() {
    for had_sidecar in [false, true] {
        let master = ScriptedMaster::start().await;
        let server = master.aggregator().await;
        if had_sidecar {
            server.sidecar("old").await.send(now_ms() - 60_000, vec![], vec![]).await;
        }
        let (_a, mut b) = (report_web(&server, now_ms()).await, server.sidecar("b").await);
        for (agent_id, hostname) in [("old", "host-a"), ("lone", "host-c")] {
            let agent = json!({"agent_info": {"id": id(agent_id), "hostname": hostname},
                               "total_resources": resources(4.0, 1024.0), "active": false});
            master.send("AGENT_ADDED", json!({"agent": agent}));
        }
        eventually(async || (cluster(&server).await.agents.len() == 4).then_some(())).await;
        b.send(now_ms(), vec![], vec![]).await;
        let expected = [("no-sidecar", "lone"), ("agent-replaced", "old")].map(|(a, b)| (a.into(), b.into()));
        assert_eq!(findings(&server).await, expected);

        master.send("AGENT_REMOVED", json!({"agent_id": id("lone")}));
        eventually(async || (cluster(&server).await.agents.len() == 3).then_some(())).await;
        let answer = cluster(&server).await;
        let coverage = answer.coverage.unwrap();
        assert_eq!((coverage.agents_reporting, coverage.agents_expected), (2, 2));
        assert_eq!(answer.cpu.unwrap().capacity, Some(8.0));
        assert_eq!(server.json("/v1/cluster").await["agents"][1]["replaced_by"], "a");
        assert!(!server.json("/v1/advice").await.to_string().contains("Coverage is too poor"));
    }
}

#[tokio::test]
async fn an_out_of_memory_kill_that_only_the_master_tells_of_is_counted() {
    let (master, now) = (ScriptedMaster::start().await, now_ms());
    let server = master.aggregator().await;
    let mut sidecar = report_web(&server, now).await;
    sidecar
        .send(now, vec![ended(command_run("a", "shop", "web", "c1", now), now, "TASK_FAILED")], vec![])
        .await;
    master.update("web", "TASK_FAILED", "REASON_CONTAINER_LIMITATION_MEMORY", now - 1);
    eventually(async || (server.metric_sum("app_oom_kills_total").await == 1.0).then_some(())).await;
    assert_eq!(server.metric_sum("app_runs_ended_total").await, 1.0);
}

#[tokio::test]
async fn usage_and_the_last_capacities_outlast_the_master() {
    let server = ScriptedMaster::start().await;
    let (server, master) = (server.aggregator().await, server);
    drop(master);
    eventually(async || cluster(&server).await.master.filter(|master| !master.connected)).await;
    let _sidecar = report_web(&server, now_ms()).await;
    assert_eq!(figures(cluster(&server).await.cpu), [8.0, 2.0, 6.0, 0.5].map(Some));
    assert!(findings(&server).await.contains(&("master-away".into(), String::new())));
    assert_eq!(runs(&server).await[0].ended_at, None);
}

#[tokio::test]
async fn a_reason_from_the_master_reaches_the_right_attempt_even_one_described_later() {
    let (master, now) = (ScriptedMaster::start().await, now_ms());
    let server = master.aggregator().await;
    let mut sidecar = server.sidecar("a").await;
    let attempt = |container: &str, at_ms: i64| -> RunRecord {
        ended(command_run("a", "shop", "web", container, at_ms), at_ms + 500, "TASK_FAILED")
    };
    sidecar.send(now - 3000, vec![attempt("first", now - 9000)], vec![]).await;
    master.update("web", "TASK_FAILED", "REASON_CONTAINER_LIMITATION_MEMORY", now - 1500);
    eventually(async || server.queries().cluster.ended_task("id-of-shop", "web")).await;
    sidecar.send(now, vec![attempt("second", now - 2000)], vec![]).await;

    let runs = eventually(async || Some(runs(&server).await).filter(|runs| runs[0].oom_killed)).await;
    let reasons: Vec<_> =
        runs.iter().map(|run| (run.container_id.as_str(), run.tasks[0].reason.as_str())).collect();
    assert_eq!(reasons, [("second", "REASON_CONTAINER_LIMITATION_MEMORY"), ("first", "")]);
}

#[tokio::test]
async fn a_task_that_never_launched_is_known_until_it_is_tried_again() {
    let master = ScriptedMaster::start().await;
    let server = master.aggregator().await;
    let ending = || server.queries().cluster.ended_task("id-of-shop", "new");
    master.update("new", "TASK_DROPPED", "REASON_AGENT_RESTARTED", now_ms());
    assert_eq!(eventually(async || ending()).await.reason, "REASON_AGENT_RESTARTED");
    master.send("TASK_ADDED", json!({"task": master_task("shop", "new", "a")}));
    eventually(async || ending().is_none().then_some(())).await;
    let recorded = eventually(async || Some(runs(&server).await).filter(|runs| !runs.is_empty())).await;
    assert_eq!((recorded.len(), recorded[0].unmeasured_reason()), (1, UnmeasuredReason::NeverStarted));
}

#[tokio::test]
async fn runs_outlive_an_unreachable_agent_but_not_a_removed_one() {
    let (master, last_ms) = (ScriptedMaster::start().await, now_ms() - 60_000);
    let server = master.aggregator().await;
    drop(report_web(&server, last_ms).await);
    let run_in = async |state: &str| {
        eventually(async || runs(&server).await.pop().filter(|run| run.tasks[0].state == state)).await
    };
    master.update("web", "TASK_LOST", "REASON_AGENT_REMOVED", last_ms + 1000);
    assert_eq!(run_in("TASK_UNREACHABLE").await.ended_at, None);
    master.update("web", "TASK_RUNNING", "", last_ms - 5000);
    run_in("TASK_RUNNING").await;

    master.update("web", "TASK_LOST", "REASON_AGENT_REMOVED", last_ms + 2000);
    master.send("AGENT_REMOVED", json!({"agent_id": id("a")}));
    let run = run_in("TASK_LOST").await;
    assert_eq!(run.ended_at, Some(sidelight_proto::time::from_ms(last_ms)));
    assert_eq!((run.cpu_seconds, run.cpu_accuracy()), (Some(10.0), CpuAccuracy::LowerBound));
    assert_eq!(cluster(&server).await.coverage.unwrap().agents_expected, 1);
}

#[tokio::test]
async fn mistaken_master_settings_stop_the_start() {
    let dir = tempfile::tempdir().unwrap();
    for (masters, file, problem) in [
        (&["zk://localhost"][..], None, "lacks the path"),
        (&["localhost"], Some("absent"), "absent: No such file"),
        (&[], Some("absent"), "without --master"),
    ] {
        let mut config = Config::new(dir.path());
        (config.masters, config.master_credentials.basic_file) =
            (strings(masters), file.map(|name| dir.path().join(name)));
        let error = Aggregator::start(config).await.err().unwrap().to_string();
        assert!(error.contains(problem), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn the_masters_updates_are_stored_by_one_aggregator_and_by_the_next_after_it() {
    let [plain] = crate::state::peers::tests::aggregators(|_| {}).await;
    let (masters, last_ms) =
        ([ScriptedMaster::start().await, ScriptedMaster::start().await], now_ms() - 60_000);
    let first = plain.another(|config| config.masters = vec![masters[0].address.clone()]).await;
    eventually(async || first.queries().peers.holds(crate::store::duties::Duty::Endings).then_some(())).await;
    let second = plain.another(|config| config.masters = vec![masters[1].address.clone()]).await;
    drop(report_web(&plain, last_ms).await);

    // The holder never hears of this, as if it had died first.
    masters[1].update("web", "TASK_LOST", "REASON_AGENT_REMOVED", last_ms + 1000);
    masters[1].send("AGENT_REMOVED", json!({"agent_id": id("a")}));
    eventually(async || (cluster(&second).await.coverage?.agents_expected == 1).then_some(())).await;
    assert_eq!(runs(&plain).await[0].tasks[0].state, "TASK_RUNNING");

    drop(first);
    let is_lost = |run: &Run| run.tasks[0].state == "TASK_LOST" && run.ended_at.is_some();
    eventually(async || runs(&plain).await.pop().filter(is_lost)).await;
}

#[tokio::test]
async fn a_task_that_an_agent_drops_is_recorded_once_with_its_app() {
    let master = ScriptedMaster::start().await;
    let server = master.aggregator().await;
    let mut task = master_task("shop", "etl.1", "a");
    (task["state"], task["name"]) = ("TASK_STAGING".into(), "etl".into());
    master.send("TASK_ADDED", json!({"task": task}));
    master.update("etl.1", "TASK_DROPPED", "REASON_GC_ERROR", now_ms());
    let found = eventually(async || runs(&server).await.pop()).await;
    assert_eq!((&*found.framework_name, &*found.tasks[0].app), ("shop", "etl"));
    assert_eq!(found.outcome.unwrap().cause(), Cause::Rejected);
    let result = server.json("/v1/result?task=etl.1").await;
    assert_eq!(
        (&result["run"]["container_id"], &result["complete"]),
        (&found.container_id.into(), &true.into())
    );

    // The update is tried again when the agent's sidecar comes.
    let mut sidecar = report_web(&server, now_ms()).await;
    master.update("web", "TASK_FINISHED", "", now_ms() - 1000);
    eventually(async || runs(&server).await.iter().all(|run| run.outcome.is_some()).then_some(())).await;
    assert_eq!(server.json("/v1/runs?failed=true").await["totals"]["runs"], 1);
    assert_eq!(cluster(&server).await.agents.len(), 2);

    // A retry under the same id is a run of its own.
    master.update("etl.1", "TASK_DROPPED", "REASON_GC_ERROR", now_ms() + 2000);
    sidecar.send(now_ms() + 3000, vec![], vec![]).await;
    eventually(async || (server.json("/v1/runs?failed=true").await["totals"]["runs"] == 2).then_some(()))
        .await;
}
