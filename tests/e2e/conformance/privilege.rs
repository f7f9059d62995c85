//! The sidecar with no more than its systemd unit grants.

use std::fs;

use sidelight_proto::v1::CpuAccuracy;

use super::harness::{
    Agent, Host, Isolation, Master, Scheduler, Sidelight, Task, assert_within, eventually, repository_file,
};

#[tokio::test]
#[ignore = "needs Mesos"]
async fn the_units_capabilities_are_enough_for_an_ordinary_user() {
    let host = Host::claim().await;
    let unit = fs::read_to_string(repository_file("deploy/systemd/sidelight-sidecar.service")).unwrap();
    let granted = unit.lines().find_map(|line| line.strip_prefix("AmbientCapabilities=")).unwrap();
    let granted = granted.to_lowercase().replace("cap_", ",+").replace(' ', "");
    let master = Master::start(&host, &["--registry=in_memory"]).await;
    let agent = Agent::start(&host, &master.address, Isolation::Cgroups, &[]).await;
    let mut sidelight = Sidelight::start(&host, &[]).await;
    sidelight.add_unprivileged_sidecar(&host, &agent, &format!("-all{granted}")).await;

    let mut scheduler = Scheduler::register(&master, "private", false).await;
    let script = "chmod 700 .; chmod 600 stdout; echo private; until [ -e go ]; do sleep 0.1; done; exit 3";
    scheduler.launch(&agent, &Task::shell("job", script)).await;
    eventually("the task's output", async || {
        let output = sidelight.run(&["logs", "job"]).await;
        (output.stdout == b"private\n").then_some(()).ok_or(format!("{output:?}"))
    })
    .await;
    let report = String::from_utf8(sidelight.stdout(&["doctor"]).await).unwrap();
    assert!(report.contains("No problems found"), "{report}");
    fs::write(agent.runs_dir(&scheduler.framework_id, "job").join("latest/go"), "").unwrap();
    scheduler.wait_for_end("job").await;
    agent.wait_until_idle().await;

    let run = sidelight.ended_runs(1).await.runs.remove(0);
    assert_eq!(run.cpu_accuracy(), CpuAccuracy::Exact, "{run:#?}");
    assert_within(0.1, "the CPU time", run.cpu_seconds, agent.cgroup_cpu_seconds());
}
