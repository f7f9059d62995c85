//! A Mesos that asks for HTTP credentials.

use std::fs;
use std::path::Path;

use serde_json::json;

use super::harness::{Agent, Host, Isolation, Master, Scheduler, Sidelight, Task, eventually};

const PASSWORD: &str = "password-4e1f";
/// `monitor:` and the password, as they are in the header.
const ENCODED: &str = "bW9uaXRvcjpwYXNzd29yZC00ZTFm";
const TASK_SECRET: &str = "environment-9c2b";

pub(super) fn write_login(path: &Path, secret: &str) -> String {
    fs::write(path, json!({"credentials": [{"principal": "monitor", "secret": secret}]}).to_string())
        .unwrap();
    path.display().to_string()
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn all_works_once_the_credentials_are_right_and_no_secret_is_shown() {
    let host = Host::claim().await;
    let files = host.new_directory("credentials");
    let accepted = write_login(&files.join("accepted"), PASSWORD);
    let ours = write_login(&files.join("ours"), "out-of-date");
    let realms = ["--authenticate_http_readonly", "--authenticate_http_readwrite"];
    let (for_master, for_agent) =
        (format!("--credentials={accepted}"), format!("--http_credentials={accepted}"));
    let master = Master::start(&host, &["--registry=in_memory", realms[0], realms[1], &for_master]).await;
    let agent =
        Agent::start(&host, &master.address, Isolation::Cgroups, &[realms[0], realms[1], &for_agent]).await;
    let flags = ["--master", &master.url, "--master-credentials", &ours, "--log-level", "trace"];
    let mut sidelight = Sidelight::start(&host, &flags).await;

    let mut shown = String::new();
    for (flags, remedy) in
        [(&[][..], "give --agent-credentials"), (&["--agent-credentials", &ours], "--http_credentials")]
    {
        let output = sidelight.run(&[&["doctor", "--agent", &agent.url], flags].concat()).await;
        let report = String::from_utf8(output.stdout).unwrap();
        assert_eq!(output.status.code(), Some(7), "{report}");
        assert!(report.contains("refused-credentials") && report.contains(remedy), "{report}");
        shown += &report;
    }
    shown += &sidelight.wait_for_finding("against the master's --credentials").await;

    write_login(Path::new(&ours), PASSWORD);
    sidelight.add_sidecar(&host, &agent, &["--agent-credentials", &ours, "--log-level", "trace"]).await;
    let mut scheduler = Scheduler::register(&master, "guarded", false).await;
    let task = Task::shell("job", "echo done; sleep 1; exit 3").environment(&[("KEY", TASK_SECRET)]);
    scheduler.launch(&agent, &task).await;
    assert_eq!(sidelight.stdout(&["logs", "-f", "job"]).await, b"done\n");
    // Only the read-write realm tells of exit codes.
    let run = eventually("the task's exit code", async || {
        let run = sidelight.ended_runs(1).await.runs.remove(0);
        if run.tasks[0].exit_code == Some(3) { Ok(run) } else { Err(format!("{run:?}")) }
    })
    .await;
    assert!(run.framework_name == "guarded" && run.cpu_seconds > Some(0.0), "{run:#?}");
    shown += &sidelight.wait_for_finding("No problems found").await;
    assert_eq!(sidelight.json("cluster", &[]).await["cpu"]["capacity"], 8.0);

    for command in ["usage", "runs", "cluster", "history"] {
        shown += &sidelight.json(command, &[]).await.to_string();
    }
    shown += &sidelight.logs();
    for secret in [PASSWORD, ENCODED, "out-of-date", TASK_SECRET] {
        assert_eq!(shown.lines().find(|line| line.contains(secret)), None);
    }
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn with_the_read_only_realm_alone_a_run_is_measured_and_what_is_missing_is_said() {
    let host = Host::claim().await;
    let accepted = write_login(&host.new_directory("credentials").join("accepted"), PASSWORD);
    let master = Master::start(&host, &["--registry=in_memory"]).await;
    let flags = ["--authenticate_http_readwrite", &format!("--http_credentials={accepted}")];
    let agent = Agent::start(&host, &master.address, Isolation::Cgroups, &flags).await;
    let mut sidelight = Sidelight::start(&host, &[]).await;
    sidelight.add_sidecar(&host, &agent, &[]).await;
    let mut scheduler = Scheduler::register(&master, "guarded", false).await;
    scheduler.launch(&agent, &Task::shell("job", "echo done; sleep 1; exit 3")).await;

    assert_eq!(sidelight.stdout(&["logs", "-f", "job"]).await, b"done\n");
    let run = sidelight.ended_runs(1).await.runs.remove(0);
    assert!(run.tasks[0].state == "TASK_FAILED" && run.cpu_seconds > Some(0.0), "{run:#?}");
    sidelight.wait_for_finding("why tasks ended").await;
}
