//! Other projects' replies from Mesos agents, 0.19 to 1.10, through the real sidecar and aggregator.
//!
//! Each file holds one endpoint. The test makes up the least that the agent's others would have said.

use serde_json::{Value, json};
use sidelight_proto::v1::{CpuAccuracy, Run, UsageRow};
use sidelight_tests::{FakeAgent, Replies, Sidecar, Sidelight, assert_near, until};

const MB: f64 = 1_048_576.0;

/// Reads a file below `$SIDELIGHT_PUBLIC_DATA/replies`.
fn public(path: &str) -> Value {
    let path = format!("{}/replies/{path}", sidelight_tests::required("SIDELIGHT_PUBLIC_DATA"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// A `/state` that lists these executors, given as framework id, executor id and container id.
fn state<'a>(version: &str, executors: impl IntoIterator<Item = [&'a str; 3]>) -> Value {
    let mut frameworks: Vec<Value> = Vec::new();
    for [framework, executor, container] in executors {
        if frameworks.last().is_none_or(|last| last["id"] != framework) {
            frameworks.push(json!({ "id": framework, "name": "made up", "executors": [] }));
        }
        let executors = frameworks.last_mut().unwrap()["executors"].as_array_mut().unwrap();
        executors.push(json!({ "id": executor, "container": container, "tasks": [] }));
    }
    let flags = json!({ "work_dir": "/work" });
    json!({ "id": "S0", "pid": "slave(1)@127.0.0.1:0", "hostname": "host", "version": version, "flags": flags, "frameworks": frameworks })
}

/// The `/state` that goes with a list of statistics.
fn state_for(version: &str, entries: &Value) -> Value {
    let executors = entries.as_array().unwrap().iter().zip(["first", "second"]).map(|(entry, container)| {
        let text = |key| entry[key].as_str();
        [
            text("framework_id").unwrap(),
            text("executor_id").unwrap(),
            text("container_id").unwrap_or(container),
        ]
    });
    state(version, executors)
}

struct Served {
    sidelight: Sidelight,
    agent: FakeAgent,
    _sidecar: Sidecar,
}

impl Served {
    async fn start(replies: Replies) -> Self {
        let (sidelight, agent) = (Sidelight::start().await, FakeAgent::start(replies).await);
        Self { _sidecar: agent.sidecar(&sidelight), sidelight, agent }
    }

    /// The one run that is selected, once it is `ready`.
    async fn run(&self, pair: (&str, &str), ready: fn(&Run) -> bool) -> Run {
        until(async || self.sidelight.runs(&[pair]).await.runs, |runs| runs.len() == 1 && ready(&runs[0]))
            .await
            .remove(0)
    }

    /// The total, once it has an allocation. That need not come with the first sample.
    async fn total(&self) -> UsageRow {
        let ask = async || self.sidelight.usage(&[], &[]).await.total.unwrap();
        until(ask, |total| total.cpu.unwrap().allocated.is_some()).await
    }
}

fn is_measured(run: &Run) -> bool {
    run.cpu_seconds.is_some()
}

#[tokio::test]
#[ignore = "needs SIDELIGHT_PUBLIC_DATA"]
async fn the_diamond_pair_gives_half_a_core() {
    let first = public("python-diamond-Diamond/slave_monitor_statistics_cpus_utilisation.json");
    let next = public("python-diamond-Diamond/slave_monitor_statistics_cpus_utilisation_next.json");
    let state = state_for("0.21.0", &first);
    let served = Served::start(vec![("/state", state.clone()), ("/monitor/statistics", first)]).await;
    served.run(("run", "first"), is_measured).await;
    assert_eq!(served.total().await.cpu.unwrap().used, None, "one sample gives no rate");

    served.agent.show(vec![("/state", state), ("/monitor/statistics", next)]);
    let ask = async || served.sidelight.usage(&[("framework", "105146")], &["executor"]).await;
    let usage = until(ask, |usage| usage.coverage.unwrap().containers_measured == 2).await;
    assert_near(usage.total.unwrap().cpu.unwrap().used, 0.5, 1e-6);
    for row in usage.rows {
        assert_near(row.cpu.unwrap().used, 0.25, 1e-6);
    }
}

#[tokio::test]
#[ignore = "needs SIDELIGHT_PUBLIC_DATA"]
async fn the_diamond_pair_needs_no_state() {
    let first = public("python-diamond-Diamond/slave_monitor_statistics_cpus_utilisation.json");
    let next = public("python-diamond-Diamond/slave_monitor_statistics_cpus_utilisation_next.json");
    let served = Served::start(vec![("/monitor/statistics", first)]).await;
    let runs = async || served.sidelight.runs(&[]).await.runs;
    until(runs, |runs| runs.len() == 2 && runs.iter().all(is_measured)).await;

    served.agent.show(vec![("/monitor/statistics", next)]);
    let total = until(async || served.total().await, |total| total.containers_measured == 2).await;
    assert_near(total.cpu.unwrap().used, 0.5, 1e-6);
    assert!(runs().await.iter().all(|run| run.cpu_percent_of_allocated.is_none()), "their age is unknown");
}

#[tokio::test]
#[ignore = "needs SIDELIGHT_PUBLIC_DATA"]
async fn mesos_0_19_statistics_join_their_state() {
    let state = public("mesosphere-backup-mesos-cli/slave_state.json");
    let statistics = public("mesosphere-backup-mesos-cli/slave_statistics.json");
    let served = Served::start(vec![("/state", state), ("/monitor/statistics", statistics)]).await;
    let run = served.run(("task", "app-215.3e6a099c-fcba-11e3-8b67-b6f6cc110ef2"), is_measured).await;
    assert_eq!(run.container_id, "3db4a3e8-52c7-4b3f-8a30-f9cb0dc3d6ba");
    assert_near(run.cpu_seconds, 82.24, 1e-6);
    let total = served.total().await;
    assert_near(total.memory.unwrap().used, 10_964_992.0 + 10_973_184.0, 0.0);
    // This version added no allowance, so none may be taken off.
    assert_near(total.cpu.unwrap().allocated, 0.2, 1e-9);
    assert_near(total.memory.unwrap().allocated, 32.0 * MB, 0.0);
}

#[tokio::test]
#[ignore = "needs SIDELIGHT_PUBLIC_DATA"]
async fn mesos_0_22_allocation_leaves_out_the_allowance() {
    let state = public("DataDog-dd-agent/agent-state.json");
    let served = Served::start(vec![("/state", state), ("/monitor/statistics", json!([]))]).await;
    let run = served.run(("task", "hello.dc130e23-df88-11e4-b9ec-080027fc1312"), |_| true).await;
    assert_eq!((run.framework_name.as_str(), run.cpu_accuracy()), ("marathon", CpuAccuracy::Unmeasured));
    let total = served.total().await;
    assert_eq!((total.cpu.unwrap().allocated, total.cpu.unwrap().used), (Some(1.0), None));
    assert_near(total.memory.unwrap().allocated, 100.0 * MB, 0.0);
}

#[tokio::test]
#[ignore = "needs SIDELIGHT_PUBLIC_DATA"]
async fn an_aurora_task_is_joined_to_its_executor_and_job() {
    let state = public("python-diamond-Diamond/mesos_cgroup-state.json");
    let served = Served::start(vec![("/state", state), ("/monitor/statistics", json!([]))]).await;
    let run = served.run(("app", "ROLE/ENVIRONMENT/TASK"), |_| true).await;
    assert_eq!(run.container_id, "b0d5971e-915c-414b-aa25-0da46e64ff4e");
    assert_eq!(run.executor_id, format!("thermos-{}", run.tasks[0].task_id));
    assert_near(served.total().await.cpu.unwrap().allocated, 0.5, 1e-9);
}

#[tokio::test]
#[ignore = "needs SIDELIGHT_PUBLIC_DATA"]
async fn a_container_without_statistics_costs_only_its_own_figures() {
    let containers = public("dcos-dcos-metrics/container-metrics-no-statistics.json");
    let served =
        Served::start(vec![("/state", state_for("1.3.0", &containers)), ("/containers", containers)]).await;
    let measured = served.run(("run", "e4faacb2-f69f-4ea1-9d96-eb06fea75eef"), is_measured).await;
    assert_near(measured.cpu_seconds, 0.53, 1e-6);
    assert_eq!(measured.peak_rss_bytes, None);
    let bare = served.run(("run", "623cd286-0b5e-4d1b-895b-8ca30d1fbe05"), |_| true).await;
    assert_eq!((bare.cpu_seconds, bare.cpu_accuracy()), (None, CpuAccuracy::Unmeasured));
    assert_near(served.total().await.memory_total_bytes, 4_476_928.0, 0.0);
}

#[tokio::test]
#[ignore = "needs SIDELIGHT_PUBLIC_DATA"]
async fn statistics_without_a_timestamp_are_timed_by_the_sidecar() {
    let containers = public("dcos-dcos-metrics/container-metrics-blkio.json");
    let served =
        Served::start(vec![("/state", state_for("1.4.0", &containers)), ("/containers", containers)]).await;
    let total = until(async || served.total().await, |total| total.containers_measured == 1).await;
    assert_eq!(total.cpu.unwrap().used, Some(0.0));
    assert_eq!(total.memory.unwrap().used, None, "its RSS is a hundred times its total");
    assert_near(total.memory_cache_bytes, 15_962_112.0, 0.0);
}

#[tokio::test]
#[ignore = "needs SIDELIGHT_PUBLIC_DATA"]
async fn get_containers_gives_request_and_limit_apart() {
    let containers = public("dcos-telegraf/get_containers-blkio_throttling.json");
    let mut state = state("1.10.0", [["framework.id", "executor.id", "abc123"]]);
    // Flags that name no isolator would mean that no limit is enforced.
    state.as_object_mut().unwrap().remove("flags");
    let served = Served::start(vec![("/state", state), ("GET_CONTAINERS", containers)]).await;
    assert_near(served.run(("run", "abc123"), is_measured).await.cpu_seconds, 130_850.29, 1e-3);
    let total = served.total().await;
    assert_eq!((total.cpu.unwrap().allocated, total.cpu.unwrap().limit), (Some(4.25), Some(8.25)));
    assert_near(total.memory.unwrap().used, 5_105_614_848.0, 0.0);
}

#[tokio::test]
#[ignore = "needs SIDELIGHT_PUBLIC_DATA"]
async fn get_containers_without_a_list_is_an_idle_agent() {
    let containers = public("dcos-telegraf/get_containers-empty.json");
    let served = Served::start(vec![("/state", state("1.5.0", [])), ("GET_CONTAINERS", containers)]).await;
    served.sidelight.until_reporting(1).await;
    let total = served.total().await;
    assert_eq!((total.containers, total.cpu.unwrap().used), (0, Some(0.0)));
}

#[tokio::test]
#[ignore = "needs SIDELIGHT_PUBLIC_DATA"]
async fn get_state_names_the_task_of_a_nested_container() {
    let get_state = public("dcos-telegraf/get_state-nested.json");
    let containers = json!({ "type": "GET_CONTAINERS", "get_containers": { "containers": [
        { "container_id": { "value": "xyz123" }, "framework_id": { "value": "framework.id" }, "executor_id": { "value": "executor.id" } },
        { "container_id": { "value": "abc123" }, "container_status": { "container_id": { "value": "abc123", "parent": { "value": "xyz123" } } } },
    ] } });
    let mut state = state("1.6.0", [["framework.id", "executor.id", "xyz123"]]);
    let statuses = &get_state["get_state"]["get_tasks"]["launched_tasks"][0]["statuses"];
    state["frameworks"][0]["executors"][0]["tasks"] = json!([{ "id": "task.id", "executor_id": "executor.id", "state": "TASK_RUNNING", "statuses": statuses }]);
    let served =
        Served::start(vec![("/state", state), ("GET_STATE", get_state), ("GET_CONTAINERS", containers)])
            .await;
    let run = served.run(("task", "task.id"), |run| !run.parent_container_id.is_empty()).await;
    assert_eq!((run.container_id.as_str(), run.parent_container_id.as_str()), ("abc123", "xyz123"));
}
