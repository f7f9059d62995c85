//! Live figures, held to what Mesos itself shows.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::{Value, json};
use sidelight_proto::v1::{GetUsageResponse, UsageRow};
use tokio::time::sleep;

use super::harness::{Agent, Isolation, MIB, Options, Stack, Task, assert_within, eventually};

/// Mesos counts in clock ticks, which over this time are far less than the 2% that is allowed.
const WINDOW: Duration = Duration::from_secs(20);
/// Keeps the start of the tasks out of the window, which ends at a sample up to a second old.
const SETTLING_TIME: Duration = Duration::from_secs(4);
/// Longer than any check.
const LIFE_SECONDS: u32 = 300;

#[tokio::test]
#[ignore = "needs Mesos"]
async fn steady_tasks_match_the_web_ui_under_cgroups() {
    steady_tasks_match_the_web_ui(Isolation::Cgroups).await;
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn steady_tasks_match_the_web_ui_under_posix_isolation() {
    steady_tasks_match_the_web_ui(Isolation::Posix).await;
}

async fn steady_tasks_match_the_web_ui(isolation: Isolation) {
    let mut stack = Stack::start(Options { isolation, ..Options::default() }).await;
    for (id, cores, megabytes) in [("light", 0.12, 20), ("heavy", 0.2, 50)] {
        stack.launch(&Task::steady(id, cores, megabytes, LIFE_SECONDS)).await;
        stack.scheduler.wait_until_running(id).await;
    }
    let web_ui = WebUi::watch(&stack.agent).await;
    let answer = usage_over_window(&stack, "task").await;

    for id in ["light", "heavy"] {
        let row = row(&answer, id);
        web_ui.assert_matches(id, row);
        let (cpu, memory) = (row.cpu.unwrap(), row.memory.unwrap());
        assert_eq!((cpu.allocated, memory.allocated), (Some(0.5), Some(128.0 * MIB)));
        assert_within(
            2.0,
            "the share of the allocation",
            cpu.percent_of_allocated,
            web_ui.cores(id) / 0.5 * 100.0,
        );
    }
    let total = answer.total.unwrap().cpu.unwrap();
    assert_within(2.0, "the total", total.used, web_ui.cores("light") + web_ui.cores("heavy"));
    let coverage = answer.coverage.unwrap();
    assert_eq!((coverage.containers_running, coverage.containers_measured), (2, 2));
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn task_groups_are_counted_once_with_shared_and_with_own_cgroups() {
    let mut stack = Stack::start(Options::default()).await;
    let task = |id, cores| Task::steady(id, cores, 10, LIFE_SECONDS).resources(0.3, 128.0);
    let shared = [task("shared.a", 0.08), task("shared.b", 0.04)];
    let own = [task("own.a", 0.18).own_cgroups(), task("own.b", 0.12).own_cgroups()];
    stack.scheduler.launch_group(&stack.agent, "shared", &shared).await;
    stack.scheduler.launch_group(&stack.agent, "own", &own).await;
    let ids = ["shared.a", "shared.b", "own.a", "own.b"];
    let mut container_ids = HashMap::new();
    for id in ids {
        container_ids.insert(id, stack.scheduler.wait_until_running(id).await.container_id().unwrap());
    }
    let web_ui = WebUi::watch(&stack.agent).await;
    let (by_executor, by_task) =
        tokio::join!(usage_over_window(&stack, "executor"), usage_over_window(&stack, "task"));

    for id in ["shared", "own"] {
        web_ui.assert_matches(id, row(&by_executor, id));
        assert_within(0.01, "the allocation", row(&by_executor, id).cpu.unwrap().allocated, 0.7);
    }
    for answer in [&by_executor, &by_task] {
        let total = answer.total.as_ref().unwrap().cpu.unwrap();
        assert_within(2.0, "the total", total.used, web_ui.cores("shared") + web_ui.cores("own"));
    }
    for id in ["shared.a", "shared.b"] {
        assert!(row(&by_task, id).shared, "{id}");
        assert_within(2.0, id, row(&by_task, id).cpu.unwrap().used, web_ui.cores("shared"));
    }
    for id in ["own.a", "own.b"] {
        assert!(!row(&by_task, id).shared, "{id}");
        web_ui.assert_matches(&container_ids[id], row(&by_task, id));
    }

    // Mesos kills the rest of a group with its first task.
    stack.scheduler.kill("shared.a").await;
    stack.scheduler.kill("own.a").await;
    stack.agent.wait_until_idle().await;
    let totals = stack.sidelight.ended_runs(6).await.totals.unwrap();
    assert_within(0.1, "the CPU time of all runs", totals.cpu_seconds, stack.agent.cgroup_cpu_seconds());
    for id in ids {
        assert_eq!(stack.sidelight.stdout(&["logs", "-f", id]).await, b"holding 10485760 bytes\n", "{id}");
    }
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn a_command_task_keeps_its_allocation_in_its_last_second() {
    let options = Options { sidecar_flags: &["--interval", "100ms"], ..Options::default() };
    let mut stack = Stack::start(options).await;
    stack.launch(&Task::steady("brief", 0.2, 40, 3)).await;
    stack.scheduler.wait_for_end("brief").await;

    // The executor lingers for a second, in a container that Mesos has shrunk to the executor's allowance.
    let mut answers_while_shrunk = 0;
    loop {
        // The task is older than this window, so the whole of it counts.
        let answer = stack.sidelight.usage(&["--group-by", "task", "--window", "3s"]).await;
        let containers = stack.agent.get("/containers").await;
        let Some(allowance) = containers[0]["statistics"]["cpus_soft_limit"].as_f64() else { break };
        let row = row(&answer, "brief");
        // Sidelight sees the executor's exit before Mesos does.
        if row.containers == 0 {
            break;
        }
        assert_eq!(allowance, 0.1);
        let (cpu, memory) = (row.cpu.unwrap(), row.memory.unwrap());
        for (usage, allocated) in [(cpu, 0.5), (memory, 128.0 * MIB)] {
            assert_eq!(usage.allocated, Some(allocated));
            assert_within(
                0.01,
                "the share",
                usage.percent_of_allocated,
                usage.used.unwrap() / allocated * 100.0,
            );
        }
        answers_while_shrunk += 1;
        sleep(Duration::from_millis(50)).await;
    }
    assert!(answers_while_shrunk > 0, "the last second was missed");

    let run = stack.sidelight.ended_runs(1).await.runs.remove(0);
    assert_within(0.01, "the mean CPU allocation", run.allocated_cpus, 0.5);
    assert_within(0.01, "the mean memory allocation", run.allocated_memory_bytes, 128.0 * MIB);
    let [start, end] = [run.started_at, run.ended_at].map(|time| sidelight_proto::time::to_ms(time.unwrap()));
    let allocated_seconds = 0.5 * (end - start) as f64 / 1000.0;
    let share = stack.agent.cgroup_cpu_seconds() / allocated_seconds * 100.0;
    assert_within(2.0, "the share of CPU over the task's life", run.cpu_percent_of_allocated, share);
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn doctor_names_the_isolation_flag_under_posix_isolation_only() {
    for isolation in [Isolation::Posix, Isolation::Cgroups] {
        let mut stack = Stack::start(Options { isolation, ..Options::default() }).await;
        stack.launch(&Task::shell("idle", "sleep 300")).await;
        eventually("the task to be measured", async || {
            let coverage = stack.sidelight.usage(&[]).await.coverage.unwrap();
            (coverage.containers_measured == 1).then_some(()).ok_or(format!("{coverage:?}"))
        })
        .await;

        for command in [&["doctor"][..], &["doctor", "--agent", &stack.agent.url]] {
            let report = String::from_utf8(stack.sidelight.stdout(command).await).unwrap();
            let names_flag =
                ["--isolation", "cgroups/cpu", "cgroups/mem"].iter().all(|word| report.contains(word));
            assert_eq!(names_flag, isolation == Isolation::Posix, "{command:?}:\n{report}");
            assert_eq!(report.contains("No problems found"), isolation == Isolation::Cgroups, "{report}");
        }
    }
}

async fn usage_over_window(stack: &Stack, grouping: &str) -> GetUsageResponse {
    stack.sidelight.usage(&["--group-by", grouping, "--window", &format!("{}s", WINDOW.as_secs())]).await
}

/// The row of a task, or in an answer by executor that of an executor.
#[track_caller]
fn row<'a>(answer: &'a GetUsageResponse, id: &str) -> &'a UsageRow {
    let is_wanted =
        |row: &&UsageRow| row.key.as_ref().is_some_and(|key| key.task_id == id || key.executor_id == id);
    answer.rows.iter().find(is_wanted).unwrap_or_else(|| panic!("{id} is not in {answer:#?}"))
}

/// Mesos's statistics at two moments, and the arithmetic that its web UI does on them.
struct WebUi([HashMap<String, Value>; 2]);

impl WebUi {
    async fn watch(agent: &Agent) -> Self {
        sleep(SETTLING_TIME).await;
        let first = Self::statistics(agent).await;
        sleep(WINDOW).await;
        Self([first, Self::statistics(agent).await])
    }

    /// The web UI's source by executor id, and by container id those that include nested containers.
    async fn statistics(agent: &Agent) -> HashMap<String, Value> {
        let executors = agent.get("/monitor/statistics").await;
        let executors = executors.as_array().unwrap().iter();
        let executors = executors.map(|entry| (&entry["executor_id"], &entry["statistics"]));
        let call = json!({"type": "GET_CONTAINERS", "get_containers": {"show_nested": true}});
        let containers = agent.call(&call).await;
        let containers = containers["get_containers"]["containers"].as_array().unwrap().iter();
        let containers =
            containers.map(|entry| (&entry["container_id"]["value"], &entry["resource_statistics"]));
        executors
            .chain(containers)
            .map(|(id, figures)| (id.as_str().unwrap().to_owned(), figures.clone()))
            .collect()
    }

    fn figures(&self, id: &str, name: &str) -> [f64; 2] {
        self.0.each_ref().map(|statistics| statistics[id][name].as_f64().unwrap())
    }

    fn cores(&self, id: &str) -> f64 {
        let change = |name| {
            let [first, last] = self.figures(id, name);
            last - first
        };
        (change("cpus_user_time_secs") + change("cpus_system_time_secs")) / change("timestamp")
    }

    fn assert_matches(&self, id: &str, row: &UsageRow) {
        let (cores, [_, rss]) = (self.cores(id), self.figures(id, "mem_rss_bytes"));
        let (used_cores, used_bytes) = (row.cpu.unwrap().used, row.memory.unwrap().used);
        println!(
            "{}: web UI {cores:.4} cores and {:.2} MiB, Sidelight {:.4} cores and {:.2} MiB",
            row.name,
            rss / MIB,
            used_cores.unwrap_or(f64::NAN),
            used_bytes.unwrap_or(f64::NAN) / MIB
        );
        assert_within(2.0, &format!("the CPU use of {id}"), used_cores, cores);
        assert_within(2.0, &format!("the memory use of {id}"), used_bytes, rss);
    }
}
