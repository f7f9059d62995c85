use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use sidelight_demo::{Cluster, Config, Task, Workload};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::{TIMEOUT, cluster_with, get, soon, until};

/// Makes this test binary play the process that is killed.
const CHILD_VARIABLE: &str = "SIDELIGHT_TEST_VICTIM";

/// The names of the processes whose current directory is below `directory`.
fn processes_in(directory: &Path) -> Vec<String> {
    let processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let inside = processes
        .filter(|process| fs::read_link(process.join("cwd")).is_ok_and(|cwd| cwd.starts_with(directory)));
    inside.filter_map(|process| fs::read_to_string(process.join("comm")).ok()).collect()
}

/// A cluster with four sleeping processes, of which one is an orphan and one is in a nested container.
async fn busy_cluster() -> (Cluster, PathBuf) {
    let (cluster, framework) = cluster_with(|_| {}).await;
    let agent = &cluster.agents()[0];
    framework.launch(agent, Task::new("stubborn", "trap '' TERM; (sleep 600 &); sleep 600 & sleep 600"));
    framework.launch_group(agent, "pod", vec![Task::new("nested", "sleep 600")]);
    let work_dir = agent.work_dir().canonicalize().unwrap();
    until(|| processes_in(&work_dir).iter().filter(|name| *name == "sleep\n").count() == 4).await;
    (cluster, work_dir)
}

#[tokio::test]
async fn dropping_the_cluster_leaves_nothing() {
    let (cluster, work_dir) = busy_cluster().await;
    drop(cluster);
    assert!(!work_dir.exists());
    until(|| processes_in(&work_dir).is_empty()).await;
}

#[tokio::test]
async fn sigkill_leaves_nothing() {
    if std::env::var_os(CHILD_VARIABLE).is_some() {
        let (_cluster, work_dir) = busy_cluster().await;
        println!("\nwork_dir={}", work_dir.display());
        return tokio::time::sleep(TIMEOUT).await;
    }
    let mut command = tokio::process::Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "cleanup::sigkill_leaves_nothing", "--nocapture"]).env(CHILD_VARIABLE, "1");
    let mut child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let work_dir = loop {
        if let Some(path) = soon(lines.next_line()).await.unwrap().unwrap().strip_prefix("work_dir=") {
            break PathBuf::from(path);
        }
    };
    assert!(!processes_in(&work_dir).is_empty());
    child.kill().await.unwrap();
    until(|| processes_in(&work_dir).is_empty() && !work_dir.exists()).await;
}

#[tokio::test]
async fn the_workload_runs_its_services_finishes_a_job_and_crashes() {
    let cluster = Cluster::start(Config::demo()).await.unwrap();
    let has_ended = |executor| cluster.ended_runs().iter().any(|run| run.executor_id == executor);
    tokio::select! {
        never = Workload::register(&cluster).speed(10.try_into().unwrap()).run() => match never {},
        () = until(|| has_ended("report-1") && has_ended("looper")) => {}
    }
    let frameworks = &get(cluster.master_url(), "/state-summary").await["frameworks"];
    assert_eq!(frameworks[0]["TASK_RUNNING"], 7);
    assert!(
        frameworks[1]["TASK_FINISHED"].as_u64() > Some(0) && frameworks[1]["TASK_FAILED"].as_u64() > Some(0)
    );
}
