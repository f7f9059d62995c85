//! Runs that end badly, or whose agent does.

use std::fs;

use super::harness::{MIB, Options, Stack, Task, assert_within, eventually, finish};

#[tokio::test]
#[ignore = "needs Mesos"]
async fn a_kill_at_the_memory_limit_has_its_reason_and_its_peak() {
    let mut stack = Stack::start(Options::default()).await;
    stack.launch(&Task::steady("greedy", 0.0, 400, 60).resources(0.5, 96.0)).await;
    let status = stack.scheduler.wait_for_end("greedy").await;
    assert_eq!(status.0["reason"], "REASON_CONTAINER_LIMITATION_MEMORY", "{}", status.0);
    stack.agent.wait_until_idle().await;

    let answer = stack.sidelight.ended_runs(1).await;
    let (run, totals) = (&answer.runs[0], answer.totals.unwrap());
    assert!(run.oom_killed, "{run:#?}");
    assert_eq!(totals.oom_killed_runs, 1);
    assert_eq!(
        (&*run.tasks[0].state, &*run.tasks[0].reason),
        ("TASK_FAILED", "REASON_CONTAINER_LIMITATION_MEMORY")
    );
    // The limit includes the 32 MB that Mesos adds for the command executor.
    assert_within(1.0, "the peak", run.peak_total_bytes, (96.0 + 32.0) * MIB);
    assert_within(0.1, "the CPU time", run.cpu_seconds, stack.agent.cgroup_cpu_seconds());
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn a_run_and_its_output_go_on_through_a_restart_of_the_agent() {
    let mut stack = Stack::start(Options { checkpoint: true, ..Options::default() }).await;
    let script =
        "echo before; for step in during after; do until [ -e $step ]; do sleep 0.1; done; echo $step; done";
    stack.launch(&Task::shell("survivor", script)).await;
    let container_id = stack.scheduler.wait_until_running("survivor").await.container_id().unwrap();
    let sandbox = stack.agent.runs_dir(&stack.scheduler.framework_id, "survivor").join(&container_id);
    let follower = stack.sidelight.spawn(&["logs", "-f", "survivor"]);
    wait_for_output(&stack, "before\n").await;

    stack.agent.daemon.kill();
    fs::write(sandbox.join("during"), "").unwrap();
    wait_for_output(&stack, "before\nduring\n").await;
    assert_eq!(stack.sidelight.json("runs", &[]).await["totals"]["live_runs"], 1);

    stack.agent.start_again().await;
    fs::write(sandbox.join("after"), "").unwrap();
    assert_eq!(stack.scheduler.wait_for_end("survivor").await.state(), "TASK_FINISHED");
    stack.agent.wait_until_idle().await;

    let run = stack.sidelight.ended_runs(1).await.runs.remove(0);
    assert_eq!((&run.container_id, &*run.tasks[0].state), (&container_id, "TASK_FINISHED"));
    assert_within(0.1, "the CPU time", run.cpu_seconds, stack.agent.cgroup_cpu_seconds());
    assert_eq!(finish(follower).await, b"before\nduring\nafter\n");
}

async fn wait_for_output(stack: &Stack, expected: &str) {
    eventually(&format!("the output {expected:?}"), async || {
        let output = stack.sidelight.run(&["logs", "survivor"]).await;
        (output.stdout == expected.as_bytes()).then_some(()).ok_or(format!("{output:?}"))
    })
    .await;
}
