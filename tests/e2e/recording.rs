//! The recording of a real cluster, through the real sidecar and aggregator. `README.md` has the answers.

use sidelight_proto::v1::{CpuAccuracy, GetUsageResponse, UsageRow};
use sidelight_tests::{FakeAgent, Recording, Sidecar, Sidelight, assert_near, until};

const MB: f64 = 1_048_576.0;
const THREE_PLACES: f64 = 0.0005;
const SERVICES: (&str, &str) = ("framework", "services");
const BATCH: (&str, &str) = ("framework", "batch jobs");

/// Plays an agent's frames from the first to `last`, with only the `routes` that are wanted.
async fn replay(name: &str, last: usize, routes: impl Fn(&str) -> bool) -> (Sidelight, FakeAgent, Sidecar) {
    let recording = Recording::unpack();
    let frame =
        |number| recording.frame(name, number).into_iter().filter(|(route, _)| routes(route)).collect();
    let (sidelight, agent) = (Sidelight::start().await, FakeAgent::start(frame(0)).await);
    let sidecar = agent.sidecar(&sidelight);
    for number in 0..=last {
        agent.show(frame(number));
        agent.until_sampled().await;
    }
    (sidelight, agent, sidecar)
}

/// The agent as it was at the end, with its sandboxes.
async fn aftermath(name: &str) -> (Sidelight, FakeAgent, Sidecar) {
    let recording = Recording::unpack();
    let (sidelight, agent) = (Sidelight::start().await, FakeAgent::start(recording.frame(name, 14)).await);
    recording.restore_work_dir(&agent);
    let sidecar = agent.sidecar(&sidelight);
    (sidelight, agent, sidecar)
}

/// The usage of `services`, once the aggregator has frame 09.
async fn services_at_frame_9(sidelight: &Sidelight) -> UsageRow {
    let busiest = &Recording::unpack().read("frames/09/agent-cgroups/containers.json")[6];
    let counter = |key: &str| busiest["statistics"][key].as_f64().unwrap();
    let least = counter("cpus_user_time_secs") + counter("cpus_system_time_secs") - 1e-6;
    let ask = async || sidelight.runs(&[("run", busiest["container_id"].as_str().unwrap())]).await.runs;
    until(ask, |runs| runs.iter().any(|run| run.cpu_seconds >= Some(least))).await;
    let usage = sidelight.usage(&[SERVICES], &["framework"]).await;
    assert_eq!(usage.rows.len(), 1, "{usage:?}");
    usage.rows[0].clone()
}

fn cores(usage: &GetUsageResponse, executor: &str) -> Option<f64> {
    usage.rows.iter().find(|row| row.key.as_ref().unwrap().executor_id.starts_with(executor))?.cpu?.used
}

#[tokio::test]
async fn services_use_0_670_of_2_2_cores() {
    let (sidelight, _agent, _sidecar) = replay("agent-cgroups", 9, |route| route.starts_with('/')).await;
    let services = services_at_frame_9(&sidelight).await;
    let cpu = services.cpu.unwrap();
    assert_near(cpu.used, 0.670, THREE_PLACES);
    assert_near(cpu.allocated, 2.2, 1e-9);
    assert_near(cpu.percent_of_allocated, 30.5, 0.05);
    assert_near(services.memory.unwrap().allocated, 640.0 * MB, 0.0);
    assert!(cpu.unlimited && cpu.limit.is_none());

    let executors = sidelight.usage(&[SERVICES], &["executor"]).await;
    let right = [
        ("shop_web.3f2b", 0.254),
        ("shop_web.5a77", 0.1045),
        ("unlimited", 0.054),
        ("pod-shared", 0.104),
        ("pod-own", 0.153),
    ];
    assert_eq!(executors.rows.len(), right.len());
    for (executor, used) in right {
        assert_near(cores(&executors, executor), used, THREE_PLACES);
    }
    for selected in [("app", "/shop/web"), ("label", "team=shop")] {
        assert_near(
            sidelight.usage(&[selected], &[]).await.total.unwrap().cpu.unwrap().used,
            0.359,
            THREE_PLACES,
        );
    }
}

#[tokio::test]
async fn nested_containers_are_counted_once_in_every_grouping() {
    let (sidelight, _agent, _sidecar) = replay("agent-cgroups", 9, |_| true).await;
    assert_near(services_at_frame_9(&sidelight).await.cpu.unwrap().allocated, 2.2, 1e-9);
    for grouping in ["framework", "executor", "task", "run", "app", "role", "agent"] {
        let cpu = sidelight.usage(&[SERVICES], &[grouping]).await.total.unwrap().cpu.unwrap();
        assert_near(cpu.used, 0.672, THREE_PLACES);
    }
    assert!(sidelight.usage(&[("task", "pod-shared.app")], &["task"]).await.rows[0].shared);
    let own = sidelight.usage(&[("task", "pod-own.a")], &["task"]).await.rows.remove(0);
    assert!(!own.shared && (0.01..0.15).contains(&own.cpu.unwrap().used.unwrap()), "{own:?}");
}

#[tokio::test]
#[ignore = "takes twenty seconds"]
async fn state_and_monitor_statistics_are_enough() {
    let routes = |route: &str| matches!(route, "/state" | "/monitor/statistics");
    let (sidelight, _agent, _sidecar) = replay("agent-cgroups", 9, routes).await;
    let cpu = services_at_frame_9(&sidelight).await.cpu.unwrap();
    assert_near(cpu.used, 0.672, THREE_PLACES);
    assert_near(cpu.allocated, 2.2, 1e-9);
}

#[tokio::test]
async fn every_ended_run_is_listed_and_none_exceeds_the_kernels_total() {
    let (sidelight, _agent, _sidecar) = replay("agent-cgroups", 14, |_| true).await;
    let totals = Recording::unpack().read("kernel-totals.json");
    for (container, kernel) in totals.as_object().unwrap() {
        let ask = async || sidelight.runs(&[("run", container)]).await.runs;
        let run = until(ask, |runs| runs.iter().any(|run| run.ended_at.is_some())).await.remove(0);
        assert!(run.cpu_seconds <= kernel["cpu_seconds"].as_f64(), "{run:?}");
        let accuracy =
            if run.cpu_seconds.is_some() { CpuAccuracy::LowerBound } else { CpuAccuracy::Unmeasured };
        assert_eq!(run.cpu_accuracy(), accuracy, "{run:?}");
    }
    let looper = sidelight.runs(&[BATCH, ("executor", "looper")]).await;
    let mut tasks: Vec<_> =
        looper.runs.iter().flat_map(|run| &run.tasks).map(|task| task.task_id.as_str()).collect();
    tasks.sort_unstable();
    assert_eq!((looper.runs.len(), tasks), (5, vec!["crash-0", "crash-1", "crash-2", "crash-3", "crash-4"]));
}

#[tokio::test]
async fn a_posix_counter_that_falls_invents_no_cpu_time() {
    let (sidelight, _agent, _sidecar) = replay("agent-posix", 14, |_| true).await;
    let ask = async || sidelight.runs(&[("task", "children")]).await.runs;
    let run = until(ask, |runs| runs.iter().any(|run| run.ended_at.is_some())).await.remove(0);
    // Between the most that Mesos showed and what the task and its executor really used.
    assert!((1.1..=4.44).contains(&run.cpu_seconds.unwrap()), "{run:?}");
    assert_eq!(run.cpu_accuracy(), CpuAccuracy::LowerBound);
}

#[tokio::test]
async fn recorded_output_reads_back_byte_for_byte_and_run_by_run() {
    let (sidelight, _agent, _sidecar) = aftermath("agent-cgroups").await;
    let binary = sidelight.follow(&[BATCH, ("task", "ct:1798186000000:0:Tägliche Läufe 100%:")]).await;
    assert_eq!(binary.bytes, b"caf\xc3\xa9 \xe2\x82\xac \xff\x00 no newline");
    assert!(binary.end.unwrap().complete);

    let retried =
        until(async || sidelight.runs(&[BATCH, ("task", "retried")]).await.runs, |runs| runs.len() == 2)
            .await;
    for (run, (state, text)) in
        retried.iter().zip([("TASK_FINISHED", "second try\n"), ("TASK_FAILED", "first try\n")])
    {
        assert_eq!(run.tasks[0].state, state);
        assert_eq!(sidelight.follow(&[("run", &run.container_id)]).await.complete_text(), text);
    }
    for (framework, task, text) in [
        (BATCH, "retried", "second try\n"),
        (BATCH, "late-writer", "before\nafter the status\n"),
        (BATCH, "crash-3", "attempt 3\ndone: 0.200 cpu seconds\n"),
        (SERVICES, "pod-shared.init", "init done\n"),
    ] {
        assert_eq!(sidelight.follow(&[framework, ("task", task)]).await.complete_text(), text);
    }
}

#[tokio::test]
async fn output_that_logrotate_deleted_is_a_gap_before_the_rest() {
    let (sidelight, _agent, _sidecar) = aftermath("agent-posix").await;
    let output = sidelight.follow(&[BATCH, ("task", "rotating")]).await;
    let printed: String = (1..=20_000).map(|line| format!("{line}\n")).collect();
    assert!(
        output.bytes.len() > 3 * 12_288 && printed.as_bytes().ends_with(&output.bytes),
        "{}",
        output.bytes.len()
    );
    assert_eq!(output.gaps.iter().map(|(after, _)| *after).collect::<Vec<_>>(), [0]);
    assert!(!output.end.unwrap().complete);
}
