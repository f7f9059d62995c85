//! An executor that crashes 200 times, measured by Sidelight, by polling and by the kernel.

use std::collections::{BTreeSet, HashMap};
use std::sync::LazyLock;
use std::time::Duration;

use serde_json::Value;
use sidelight_proto::v1::{CpuAccuracy, ListRunsResponse, SampleSource};

use super::harness::{Agent, Isolation, Options, Scheduler, Stack, Task, is_version_2};

/// `SIDELIGHT_CRASHES` gives another number, for a slow host.
static RUNS: LazyLock<usize> =
    LazyLock::new(|| std::env::var("SIDELIGHT_CRASHES").map_or(200, |number| number.parse().unwrap()));
const EXECUTOR: &str = "looper";
const CHILD_CPU_SECONDS: f64 = 0.1;
const EXIT_CODE: i32 = 7;
/// The Mesos web UI polls every 3 s.
const POLL_SECONDS: [usize; 3] = [15, 3, 1];

#[tokio::test]
#[ignore = "needs Mesos"]
async fn under_cgroups_every_run_and_all_cpu_time_are_recorded() {
    let mut stack = Stack::start(Options::default()).await;
    let (answer, truth) = measure(&mut stack, "cgroups", Agent::cgroup_cpu_seconds).await;

    let totals = answer.totals.unwrap();
    let measured = totals.cpu_seconds.unwrap();
    // Figures may be stored in microseconds.
    let rounding = *RUNS as f64 * 1e-6;
    assert!(measured >= truth * 0.999, "{measured} is less than 99.9% of {truth}");
    assert!(measured <= truth + rounding, "{measured} is more than the true {truth}");
    if totals.cpu_accuracy() == CpuAccuracy::Exact {
        assert!(measured >= truth - rounding, "{measured} is called exact, but the truth is {truth}");
    }
    let source = if is_version_2() { SampleSource::CgroupV2 } else { SampleSource::CgroupV1 };
    assert!(answer.runs.iter().all(|run| run.source() == source));
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn under_posix_isolation_every_run_and_all_waited_for_cpu_time_are_recorded() {
    let options = Options { isolation: Isolation::Posix, ..Options::default() };
    let mut stack = Stack::start(options).await;
    let (answer, truth) = measure(&mut stack, "posix", Agent::reaped_cpu_seconds).await;

    // /proc rounds each of a process's four times down to a clock tick. The truth is made of two such times.
    let tick = 1.0 / rustix::param::clock_ticks_per_second() as f64;
    let measured = answer.totals.unwrap().cpu_seconds.unwrap();
    assert!(measured >= truth - *RUNS as f64 * 4.0 * tick, "{measured} is too far below {truth}");
    assert!(measured <= truth + 2.0 * tick, "{measured} is more than the true {truth}");
    for run in &answer.runs {
        assert_eq!((run.cpu_accuracy(), run.source()), (CpuAccuracy::LowerBound, SampleSource::ProcessTree));
        assert!(run.cpu_seconds.unwrap() >= CHILD_CPU_SECONDS, "the child is missing from {run:#?}");
    }
}

/// Runs the loop, prints the table and checks all but the CPU time. Returns the runs and the true time.
async fn measure(stack: &mut Stack, title: &str, kernel_total: fn(&Agent) -> f64) -> (ListRunsResponse, f64) {
    let before = kernel_total(&stack.agent);
    let mut polls = Vec::new();
    let task_ids = tokio::select! {
        task_ids = crash_repeatedly(&mut stack.scheduler, &stack.agent) => task_ids,
        () = poll_every_second(&stack.agent, &mut polls) => unreachable!(),
    };
    stack.agent.wait_until_idle().await;
    let truth = kernel_total(&stack.agent) - before;
    let answer = stack.sidelight.ended_runs(*RUNS).await;
    print_table(title, truth, &polls, &answer);

    let recorded: BTreeSet<_> = answer.runs.iter().map(|run| run.container_id.clone()).collect();
    assert_eq!(recorded, stack.agent.container_ids(&stack.scheduler.framework_id, EXECUTOR));
    for (run, task_id) in answer.runs.iter().rev().zip(&task_ids) {
        let tasks: Vec<_> = run.tasks.iter().map(|task| (&*task.task_id, &*task.state)).collect();
        assert_eq!(tasks, [(task_id.as_str(), "TASK_FAILED")], "{run:#?}");
        assert_eq!((&*run.executor_id, run.executor_exit_code), (EXECUTOR, Some(EXIT_CODE)), "{run:#?}");
    }
    let selected = stack.sidelight.json("runs", &["--executor", EXECUTOR, "--limit", "1"]).await;
    assert_eq!(selected["totals"]["failed_runs"], *RUNS);
    assert_eq!(selected["crash_loops"][0]["executor_id"], EXECUTOR);
    (answer, truth)
}

/// Returns the id of each run's task, oldest first.
async fn crash_repeatedly(scheduler: &mut Scheduler, agent: &Agent) -> Vec<String> {
    let mut crashed = Vec::new();
    for attempt in 0..2 * *RUNS {
        let id = format!("attempt-{attempt}");
        scheduler.launch(agent, &Task::crashing(&id, EXECUTOR, CHILD_CPU_SECONDS, EXIT_CODE)).await;
        let status = scheduler.wait_for_end(&id).await;
        match status.state() {
            "TASK_FAILED" => crashed.push(id),
            // The agent turns a task away while it is still clearing up the executor's last run.
            state => assert_eq!(state, "TASK_LOST", "{}", status.0),
        }
        if crashed.len() == *RUNS {
            return crashed;
        }
    }
    panic!("the agent turned most tasks away");
}

async fn poll_every_second(agent: &Agent, polls: &mut Vec<Value>) {
    let mut seconds = tokio::time::interval(Duration::from_secs(1));
    loop {
        seconds.tick().await;
        polls.push(agent.get("/containers").await);
    }
}

/// The best that a poller can do: the highest counter that it saw of each container.
fn highest_counters<'a>(polls: impl Iterator<Item = &'a Value>) -> HashMap<&'a str, f64> {
    let mut highest = HashMap::new();
    for container in polls.flat_map(|poll| poll.as_array().unwrap()) {
        let counter = |name: &str| container["statistics"][name].as_f64().unwrap_or(0.0);
        let seen: &mut f64 = highest.entry(container["container_id"].as_str().unwrap()).or_default();
        *seen = seen.max(counter("cpus_user_time_secs") + counter("cpus_system_time_secs"));
    }
    highest
}

fn print_table(title: &str, truth: f64, polls: &[Value], answer: &ListRunsResponse) {
    let row = |method: &str, runs: usize, seconds: f64| {
        println!("| {method} | {runs} | {seconds:.3} | {:.2}% |", 100.0 * seconds / truth);
    };
    println!("\n| {title} | Runs seen | CPU seconds | Share of the truth |\n|---|--:|--:|--:|");
    row("The kernel's own total", *RUNS, truth);
    for seconds in POLL_SECONDS {
        let seen = highest_counters(polls.iter().step_by(seconds));
        row(&format!("Polling every {seconds} s"), seen.len(), seen.values().sum());
    }
    row("Sidelight", answer.runs.len(), answer.runs.iter().filter_map(|run| run.cpu_seconds).sum());
    let exact = answer.runs.iter().filter(|run| run.cpu_accuracy() == CpuAccuracy::Exact).count();
    println!("\nThe loop took {} s. {exact} runs are marked exact.", polls.len());
}
