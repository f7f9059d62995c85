use std::fs;
use std::path::PathBuf;

use sidelight_demo::{Executor, FrameworkInfo, Rotation, Task};

use crate::support::{cluster_with, get, sandbox, soon, until};

#[tokio::test]
async fn a_command_task_reports_its_exit_while_its_executor_lingers() {
    let (cluster, framework) = cluster_with(|_| {}).await;
    let agent = &cluster.agents()[0];
    framework.launch(agent, Task::new("a b:ü", "printf '%s\\n' \"it's\" ü\necho two; exit 3"));
    let status = soon(framework.wait_for_end("a b:ü")).await;
    assert_eq!(
        (status.state, status.message.as_deref()),
        ("TASK_FAILED", Some("Command exited with status 3"))
    );
    assert_eq!(
        fs::read_to_string(sandbox(agent, &framework, &status).join("stdout")).unwrap(),
        "it's\nü\ntwo\n"
    );
    until(|| !cluster.ended_runs().is_empty()).await;
    assert!(std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() >= status.timestamp + 1.0);
    assert_eq!(Some(&cluster.ended_runs()[0].container_id), status.container_id.as_ref());
}

#[tokio::test]
async fn the_agent_adds_the_allowance_and_the_master_does_not() {
    let (cluster, framework) = cluster_with(|_| {}).await;
    framework.launch(&cluster.agents()[0], Task::new("web", "sleep 600").resources(1.0, 128.0));
    soon(framework.wait_for_running("web")).await;
    let statistics = &get(cluster.agents()[0].url(), "/containers").await[0]["statistics"];
    assert_eq!(
        (&statistics["cpus_soft_limit"], &statistics["mem_limit_bytes"]),
        (&1.1.into(), &(160 << 20).into())
    );
    assert_eq!(get(cluster.master_url(), "/state-summary").await["slaves"][0]["used_resources"]["cpus"], 1.0);
    framework.kill("web");
    let status = soon(framework.wait_for_end("web")).await;
    assert_eq!(
        (status.state, status.message.as_deref()),
        ("TASK_KILLED", Some("Command terminated with signal Terminated"))
    );
}

#[tokio::test]
async fn a_crash_fails_the_executors_tasks_and_its_cpu_time_is_known() {
    let (cluster, framework) = cluster_with(|agent| agent.max_completed_executors = 1).await;
    let agent = &cluster.agents()[0];
    // A child works until the kernel has charged it 5 clock ticks.
    let burn = "(while read -r _ _ _ _ _ _ _ _ _ _ _ _ _ user system _ </proc/self/stat; [ $((user + system)) -lt 5 ]; do :; done)";
    for task in ["first", "second"] {
        framework.launch_in(
            agent,
            &Executor::new("looper", &format!("{burn}; exit 1")),
            Task::new(task, "true"),
        );
        let status = soon(framework.wait_for_end(task)).await;
        assert_eq!((status.reason, status.container_id), (Some("REASON_EXECUTOR_TERMINATED"), None));
    }
    let runs = cluster.ended_runs();
    assert_eq!(runs.len(), 2);
    assert!(runs.iter().all(|run| (0.04..0.2).contains(&run.cpu_seconds)), "{runs:?}");
    let remembered = &get(agent.url(), "/state").await["completed_frameworks"][0]["completed_executors"];
    assert_eq!(remembered.as_array().unwrap().len(), 1);
    assert_eq!(remembered[0]["container"], runs[1].container_id);

    agent.collect_sandboxes();
    let frameworks = agent.work_dir().join("slaves").join(agent.id()).join("frameworks");
    assert_eq!(fs::read_dir(frameworks).unwrap().count(), 0);
}

#[tokio::test]
async fn tasks_of_a_custom_executor_share_its_container_and_output() {
    let (cluster, framework) = cluster_with(|_| {}).await;
    let (agent, executor) = (&cluster.agents()[0], Executor::new("worker", "echo ready"));
    let mut statuses = Vec::new();
    for task in ["one", "two"] {
        framework.launch_in(agent, &executor, Task::new(task, &format!("echo {task}")));
        statuses.push(soon(framework.wait_for_end(task)).await);
    }
    assert_eq!(statuses[0].container_id, statuses[1].container_id);
    let stdout = sandbox(agent, &framework, &statuses[0]).join("stdout");
    assert_eq!(fs::read_to_string(stdout).unwrap(), "ready\none\ntwo\n");
}

#[tokio::test]
async fn a_failure_in_a_task_group_kills_the_rest() {
    let (cluster, framework) = cluster_with(|_| {}).await;
    let agent = &cluster.agents()[0];
    framework.launch_group(
        agent,
        "pod",
        vec![Task::new("app", "sleep 600"), Task::new("init", "echo no; exit 2")],
    );
    let (init, app) = (soon(framework.wait_for_end("init")).await, soon(framework.wait_for_end("app")).await);
    assert_eq!((init.state, app.state), ("TASK_FAILED", "TASK_KILLED"));
    assert_eq!(
        fs::read_to_string(sandbox(agent, &framework, &init).join("tasks/init/stdout")).unwrap(),
        "no\n"
    );
    until(|| {
        cluster.ended_runs().iter().any(|run| Some(&run.container_id) == app.parent_container_id.as_ref())
    })
    .await;
}

#[tokio::test]
async fn rotation_keeps_the_newest_output() {
    let rotation = Some(Rotation { max_bytes: 16_384, old_files: 2 });
    let (cluster, framework) = cluster_with(|agent| agent.rotation = rotation).await;
    framework.launch(&cluster.agents()[0], Task::new("seq", "seq 1 20000"));
    let sandbox = sandbox(&cluster.agents()[0], &framework, &soon(framework.wait_for_end("seq")).await);
    let read = |name| fs::read_to_string(sandbox.join(name)).unwrap_or_default();
    until(|| read("stdout").ends_with("20000\n")).await;
    let kept = ["stdout.2", "stdout.1", "stdout"].map(read);
    assert!(kept.iter().all(|file| (1..=16_384).contains(&file.len())) && !sandbox.join("stdout.3").exists());
    assert!((1..=20_000).map(|line| format!("{line}\n")).collect::<String>().ends_with(&kept.concat()));
}

#[tokio::test]
async fn launches_that_mesos_would_refuse_get_task_error_and_no_sandbox() {
    let (cluster, framework) = cluster_with(|_| {}).await;
    let agent = &cluster.agents()[0];
    for (id, cpus) in [("huge", 64.0), ("../out", 0.1), ("..", 0.1)] {
        framework.launch(agent, Task::new(id, "true").resources(cpus, 32.0));
        assert_eq!(soon(framework.wait_for_end(id)).await.state, "TASK_ERROR");
    }
    assert!(!agent.work_dir().join("slaves").exists());
}

#[tokio::test]
async fn a_host_that_has_lost_power_starts_no_more_of_a_task_group() {
    let (cluster, _) = cluster_with(|_| {}).await;
    let (agent, framework) =
        (&cluster.agents()[0], cluster.register(FrameworkInfo::new("pods").checkpoint()));
    let task = |number| Task::new(&format!("t{number}"), "sleep 600").resources(0.01, 1.0);
    framework.launch_group(agent, "pod", (0..50).map(task).collect());
    let status = soon(framework.wait_for_running("t0")).await;
    let sandbox = sandbox(agent, &framework, &status).canonicalize().unwrap();
    let _down = agent.lose_power();
    until(|| cluster.ended_runs().iter().any(|run| sandbox.ends_with(&run.container_id))).await;

    let in_work_dir = sandbox.strip_prefix(agent.work_dir().canonicalize().unwrap()).unwrap();
    let entries = |path: PathBuf| fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
    let tasks = entries(agent.work_dir().join("meta").join(in_work_dir).join("tasks"));
    let checkpointed = tasks.filter(|task| task.join("task.updates").exists());
    assert_eq!(entries(sandbox.join("containers")).count(), checkpointed.count());
}
