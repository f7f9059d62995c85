//! Every run and its CPU time, against the kernel's own account.

use sidelight_demo::{Executor, Task};
use sidelight_proto::v1::{CpuAccuracy, ListRunsResponse};
use sidelight_tests::{Gate, Scene, assert_near, until};

/// The kernel rounds each of a process's four times down to a tick of 10 ms.
const ROUNDING: f64 = 0.04;

/// Shell code for a child that works until the kernel has charged it this many ticks.
fn burn(ticks: u32) -> String {
    format!(
        "(while read -r _ _ _ _ _ _ _ _ _ _ _ _ _ u s _ </proc/self/stat; [ $((u + s)) -lt {ticks} ]; do :; done)"
    )
}

/// Runs the executor `looper` once for each number of ticks.
async fn crash(scene: &Scene, first_attempt: usize, ticks: impl IntoIterator<Item = u32>) {
    for (attempt, ticks) in (first_attempt..).zip(ticks) {
        let task = format!("crash-{attempt}");
        let looper = Executor::new("looper", &format!("echo attempt {attempt}; {}; exit 7", burn(ticks)));
        scene.framework.launch_in(scene.agent(), &looper, Task::new(&task, "true"));
        scene.end_of(&task).await;
    }
}

/// The runs of `looper`, once `count` of them have ended and have their task.
async fn ended_attempts(scene: &Scene, count: usize) -> ListRunsResponse {
    let is_whole = |list: &ListRunsResponse| {
        list.runs.len() == count
            && list
                .runs
                .iter()
                .all(|run| run.ended_at.is_some() && run.tasks.iter().any(|task| task.state == "TASK_FAILED"))
    };
    until(async || scene.sidelight.runs(&[("framework", "jobs"), ("executor", "looper")]).await, is_whole)
        .await
}

#[tokio::test]
#[ignore = "needs several seconds of CPU"]
async fn every_run_of_a_crash_loop_is_recorded_and_no_total_exceeds_the_kernels() {
    let scene = Scene::start().await;
    crash(&scene, 0, [0, 5].repeat(15)).await;
    let list = ended_attempts(&scene, 30).await;
    let truth = scene.cluster.ended_runs();
    for (attempt, (run, kernel)) in list.runs.iter().rev().zip(&truth).enumerate() {
        assert_eq!(run.container_id, kernel.container_id);
        assert_eq!((run.tasks.len(), &run.tasks[0].task_id), (1, &format!("crash-{attempt}")));
        assert!(run.cpu_seconds <= Some(kernel.cpu_seconds + 1e-9), "{run:?} exceeds {kernel:?}");
        // Without cgroups nothing is exact.
        let accuracy =
            if run.cpu_seconds.is_some() { CpuAccuracy::LowerBound } else { CpuAccuracy::Unmeasured };
        assert_eq!(run.cpu_accuracy(), accuracy);
        assert!(matches!(run.executor_exit_code, None | Some(7)), "{run:?}");
    }
    let totals = list.totals.unwrap();
    assert_eq!((totals.runs, totals.failed_runs, totals.cpu_accuracy()), (30, 30, CpuAccuracy::LowerBound));
    assert_near(totals.cpu_seconds, list.runs.iter().filter_map(|run| run.cpu_seconds).sum(), 1e-6);
    // A loaded machine can miss a last sample now and then, but polling alone would miss nearly all.
    let true_total: f64 = truth.iter().map(|run| run.cpu_seconds).sum();
    println!("recorded {:?} of {true_total} CPU seconds", totals.cpu_seconds);
    assert!(totals.cpu_seconds > Some(true_total / 2.0));
    assert_eq!((list.crash_loops.len(), list.crash_loops[0].executor_id.as_str()), (1, "looper"));
    assert!(
        scene.sidelight.usage(&[("framework", "jobs")], &[]).await.total.unwrap().cpu.unwrap().used
            > Some(0.0)
    );
}

#[tokio::test]
async fn runs_that_came_and_went_while_the_sidecar_was_down_are_recorded_as_unmeasured() {
    let mut scene = Scene::start().await;
    crash(&scene, 0, [0]).await;
    ended_attempts(&scene, 1).await;
    scene.sidecar.stop().await;
    crash(&scene, 1, [2, 2]).await;
    scene.sidecar.resume();
    for run in &ended_attempts(&scene, 3).await.runs[..2] {
        assert_eq!((run.cpu_seconds, run.cpu_accuracy()), (None, CpuAccuracy::Unmeasured));
    }
    assert_eq!(scene.sidelight.follow(&[("task", "crash-1")]).await.complete_text(), "attempt 1\n");
}

#[tokio::test]
async fn runs_that_end_while_the_aggregator_is_down_arrive_once() {
    let mut scene = Scene::start().await;
    crash(&scene, 0, [3, 3]).await;
    let before = ended_attempts(&scene, 2).await;
    scene.sidelight.stop().await;
    crash(&scene, 2, [3, 3, 3]).await;
    scene.sidelight.resume().await;
    let after = ended_attempts(&scene, 5).await;
    let figures =
        |runs: &[sidelight_proto::v1::Run]| runs.iter().map(|run| run.cpu_seconds).collect::<Vec<_>>();
    assert_eq!(figures(&after.runs[3..]), figures(&before.runs));
    assert!(after.runs[..3].iter().any(|run| run.cpu_seconds > Some(0.0)), "{after:?}");
}

#[tokio::test]
async fn the_time_of_children_that_have_exited_is_kept_and_the_allowance_left_out() {
    let (scene, gate) = (Scene::start().await, Gate::closed());
    scene.launch("parent", &format!("for child in 1 2 3; do {}; done; {}; exit 3", burn(10), gate.wait()));
    let ask = async || scene.sidelight.runs(&[("task", "parent")]).await.runs;
    until(ask, |runs| runs.iter().any(|run| run.cpu_seconds >= Some(0.29))).await;
    gate.open();
    let run =
        until(ask, |runs| runs[0].ended_at.is_some() && runs[0].tasks[0].exit_code.is_some()).await.remove(0);
    scene.until_destroyed(1).await;
    assert_near(
        run.cpu_seconds,
        scene.cluster.ended_runs()[0].cpu_seconds - ROUNDING / 2.0,
        ROUNDING / 2.0 + 1e-9,
    );
    assert_eq!((run.tasks[0].state.as_str(), run.tasks[0].exit_code), ("TASK_FAILED", Some(3)));
    assert_near(run.allocated_cpus, 0.5, 1e-6);
    assert_near(run.allocated_memory_bytes, 128.0 * 1_048_576.0, 1.0);
}

#[tokio::test]
async fn a_task_groups_time_is_counted_once_although_mesos_does_not_measure_it() {
    let (scene, gate) = (Scene::start().await, Gate::closed());
    let member = |id| Task::new(id, &format!("{}; {}", burn(20), gate.wait()));
    scene.framework.launch_group(scene.agent(), "pod", vec![member("a"), member("b")]);
    let ask = async || scene.sidelight.runs(&[("executor", "pod")]).await.totals.unwrap();
    until(ask, |totals| totals.cpu_seconds >= Some(0.38)).await;
    assert_near(scene.sidelight.usage(&[], &[]).await.total.unwrap().cpu.unwrap().allocated, 1.1, 1e-9);
    gate.open();
    scene.until_destroyed(3).await;
    let totals = until(ask, |totals| (totals.runs, totals.live_runs) == (3, 0)).await;
    let true_total: f64 = scene.cluster.ended_runs().iter().map(|run| run.cpu_seconds).sum();
    assert!(
        (0.38..=true_total + 1e-9).contains(&totals.cpu_seconds.unwrap()),
        "{totals:?} against {true_total}"
    );
}
