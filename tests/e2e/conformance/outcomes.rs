//! A task for each cause, and how soon a subscriber hears of an end.

use std::time::Duration;

use serde_json::json;
use sidelight_proto::time::{from_ms, now_ms, to_ms};
use sidelight_proto::v1::task_service_client::TaskServiceClient;
use sidelight_proto::v1::{
    Cause, EventType, GetResultRequest, GetResultResponse, Selector, WatchRunsRequest,
};
use tokio::time::timeout;

use super::harness::{
    Agent, Docker, Host, Isolation, Master, PATIENCE, Scheduler, Sidelight, Status, Task, eventually,
};
use crate::faults::client::channel;

const TIMED_ENDS: usize = 100;
const SLEEP: &str = "sleep 300";

/// They stop in the order of the fields.
struct Cluster {
    scheduler: Scheduler,
    sidelight: Sidelight,
    agent: Agent,
    _master: Master,
}

impl Cluster {
    async fn start(host: &Host, isolation: Isolation, agent_flags: &[&str], follows_master: bool) -> Self {
        let quick_loss =
            ["--registry=in_memory", "--agent_ping_timeout=5secs", "--max_agent_ping_timeouts=3"];
        let master =
            Master::start(host, &quick_loss[..if isolation == Isolation::CgroupsAndDisk { 3 } else { 1 }])
                .await;
        let agent = Agent::start(host, &master.address, isolation, agent_flags).await;
        let mut sidelight =
            Sidelight::start(host, &["--master", &master.address][..2 * usize::from(follows_master)]).await;
        sidelight.add_sidecar(host, &agent, &[]).await;
        Self {
            scheduler: Scheduler::register(&master, "outcomes", false).await,
            sidelight,
            agent,
            _master: master,
        }
    }

    /// What a scheduler gets for a status. It keeps the status's own explanation back, unless `tells_all`.
    async fn result(&self, status: &Status, tells_all: bool) -> GetResultResponse {
        let selector = Selector {
            framework: vec![self.scheduler.framework_id.clone()],
            task: Vec::from_iter(status.text("/task_id/value")),
            agent: Vec::from_iter(status.text("/agent_id/value")),
            run: Vec::from_iter(status.container_id()),
            ..Default::default()
        };
        let told = |pointer| status.text(pointer).filter(|_| tells_all).unwrap_or_default();
        let request = GetResultRequest {
            selector: Some(selector),
            at: Some(from_ms((status.0["timestamp"].as_f64().unwrap() * 1e3) as i64)),
            state: status.state().into(),
            reason: told("/reason"),
            message: told("/message"),
            wait_seconds: Some(PATIENCE.as_secs_f64()),
            ..Default::default()
        };
        TaskServiceClient::new(channel(&self.sidelight.url)).get_result(request).await.unwrap().into_inner()
    }

    /// Launches a task, and holds its result, its stored run and its event to a cause and some evidence.
    async fn check(&mut self, id: &str, task: Task, cause: Cause, evidence: &str) {
        let selector = Some(Selector { task: vec![id.into()], ..Default::default() });
        let kind = if cause == Cause::AgentLost { EventType::TaskUnreachable } else { EventType::RunEnded };
        let request = WatchRunsRequest { selector, r#type: vec![kind.into()], ..Default::default() };
        let mut events =
            TaskServiceClient::new(channel(&self.sidelight.url)).watch_runs(request).await.unwrap();
        self.scheduler.launch(&self.agent, &task).await;
        if matches!(cause, Cause::Killed | Cause::AgentLost) {
            self.scheduler.wait_until_running(id).await;
            self.sidelight.stdout(&["explain", id, "--wait", "2s"]).await;
        }
        match cause {
            Cause::Killed => self.scheduler.kill(id).await,
            Cause::AgentLost => {
                self.sidelight.kill_sidecars();
                self.agent.daemon.kill();
            }
            _ => {}
        }
        let status = self.scheduler.wait_for_end(id).await;
        let result = self.result(&status, false).await;
        let outcome = result.outcome.clone().unwrap();
        println!("{id}: {:?}: {}", outcome.cause(), outcome.summary);
        assert_eq!(outcome.cause(), cause, "{}\n{result:#?}", status.0);
        assert_eq!(outcome.failed, !matches!(cause, Cause::Succeeded | Cause::Killed));
        assert!(outcome.summary.contains(evidence), "{result:#?}");
        assert_eq!(result.complete, cause != Cause::AgentLost, "{result:#?}");

        let event = loop {
            let response = timeout(PATIENCE, events.get_mut().message()).await.unwrap().unwrap().unwrap();
            if let Some(event) = response.event {
                break event.outcome.unwrap();
            }
        };
        assert!(event.cause() == cause && event.summary.contains(evidence), "{id}: {event:?}");
        let listed = self.sidelight.json("runs", &["--task", id, "--cause", cause.as_str_name()]).await;
        assert_eq!(listed["totals"]["runs"], 1, "{id}: {listed}");
    }

    /// The causes that both containerizers have.
    async fn check_common(&mut self, place: impl Fn(Task) -> Task) {
        let check = json!({"type": "COMMAND", "command": {"value": "exit 7"}, "delay_seconds": 0, "timeout_seconds": 60,
                           "interval_seconds": 0.5, "grace_period_seconds": 0, "consecutive_failures": 2});
        let missing = json!([{"value": "/nowhere/app.tgz"}]);
        let greedy = "s=xxxxxxxxxxxxxxxx; sleep 1; while :; do s=$s$s; done";
        for (id, task, cause, evidence) in [
            ("good", Task::shell("good", "echo 42"), Cause::Succeeded, "finished"),
            (
                "bad",
                Task::shell("bad", "echo no such table >&2; exit 3"),
                Cause::ExitCode,
                "code 3; its last line on stderr was \"no such table\".",
            ),
            ("mute", Task::shell("mute", "exit 4"), Cause::ExitCode, "It exited with code 4."),
            ("139", Task::shell("139", "exit 139"), Cause::ExitCode, "code 139"),
            ("137", Task::shell("137", "sleep 2; exit 137"), Cause::ExitCode, "code 137"),
            (
                "greedy",
                Task::shell("greedy", greedy).resources(0.5, 96.0),
                Cause::OutOfMemory,
                "with a peak of",
            ),
            (
                "sick",
                Task::shell("sick", SLEEP).with("/health_check", check),
                Cause::HealthCheck,
                "check for task 'sick' failed.",
            ),
            ("stopped", Task::shell("stopped", SLEEP), Cause::Killed, "on request"),
            (
                "unfetched",
                Task::shell("unfetched", "true").with("/command/uris", missing),
                Cause::FetchFailed,
                "'/nowhere/app.tgz'",
            ),
        ] {
            self.check(id, place(task), cause, evidence).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn each_cause_is_told_under_the_mesos_containerizer() {
    let host = Host::claim().await;
    let flags = ["--enforce_container_disk_quota", "--container_disk_watch_interval=500ms"];
    let mut cluster = Cluster::start(&host, Isolation::CgroupsAndDisk, &flags, true).await;
    cluster.check_common(|task| task).await;
    let filler = Task::shell("filler", &format!("head -c 9000000 /dev/zero > big; {SLEEP}")).disk(2.0);
    let no_image = json!({"type": "MESOS", "volumes": [{"mode": "RO", "container_path": "x", "host_path": "/nowhere"}],
                          "network_infos": [{"name": "no-such-network"}]});
    for (id, task, cause, evidence) in [
        ("segfault", Task::shell("segfault", "kill -SEGV $$"), Cause::Signal, "signal 11 (SIGSEGV)"),
        ("filler", filler, Cause::DiskLimit, "exceeds quota (2MB)"),
        (
            "unlaunched",
            Task::shell("unlaunched", "true").with("/container", no_image),
            Cause::LaunchFailed,
            "could not be started",
        ),
    ] {
        cluster.check(id, task, cause, evidence).await;
    }

    // The master tells only the scheduler of a task that it finds invalid.
    cluster.scheduler.launch(&cluster.agent, &Task::shell("invalid", "true").resources(1e6, 128.0)).await;
    let outcome =
        cluster.result(&cluster.scheduler.wait_for_end("invalid").await, true).await.outcome.unwrap();
    assert!(outcome.cause() == Cause::Rejected && outcome.summary.contains("resources"), "{outcome:?}");

    // An executor that exits well before its task has started leaves no evidence.
    cluster.scheduler.launch(&cluster.agent, &Task::in_executor("abandoned", "sleep 1")).await;
    let result = cluster.result(&cluster.scheduler.wait_for_end("abandoned").await, false).await;
    assert_eq!(
        result.outcome.as_ref().map(|it| (it.cause(), it.failed)),
        Some((Cause::Unknown, true)),
        "{result:#?}"
    );

    cluster.check("lost", Task::shell("lost", SLEEP), Cause::AgentLost, "agent").await;
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn a_failed_health_check_is_told_with_no_master_followed() {
    let host = Host::claim().await;
    let mut cluster = Cluster::start(&host, Isolation::Cgroups, &[], false).await;
    cluster.check_common(|task| task).await;
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn a_task_that_is_lost_with_an_agent_that_has_no_sidecar_is_recorded() {
    let host = Host::claim().await;
    let mut cluster = Cluster::start(&host, Isolation::CgroupsAndDisk, &[], true).await;
    cluster.sidelight.kill_sidecars();
    cluster.scheduler.launch(&cluster.agent, &Task::shell("unseen", SLEEP)).await;
    cluster.scheduler.wait_until_running("unseen").await;
    cluster.agent.daemon.kill();
    cluster.scheduler.wait_for_end("unseen").await;
    eventually("the lost task's run", async || {
        let answer = cluster.sidelight.json("runs", &["--cause", "agent_lost"]).await;
        (answer["runs"][0]["tasks"][0]["task_id"] == "unseen").then_some(()).ok_or(answer.to_string())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn every_end_reaches_a_subscriber_and_the_delay_is_printed() {
    let host = Host::claim().await;
    let mut cluster = Cluster::start(&host, Isolation::Cgroups, &[], true).await;
    let request = WatchRunsRequest { r#type: vec![EventType::RunEnded.into()], ..Default::default() };
    let mut events =
        TaskServiceClient::new(channel(&cluster.sidelight.url)).watch_runs(request).await.unwrap();
    let mut delays = Vec::new();
    for number in 0..TIMED_ENDS {
        let id = format!("timed-{number}");
        let script = format!("sleep 0.{}; echo last words >&2; exit {}", number % 10, number % 2);
        cluster.scheduler.launch(&cluster.agent, &Task::shell(&id, &script)).await;
        let event = loop {
            let response = timeout(PATIENCE, events.get_mut().message()).await.unwrap().unwrap().unwrap();
            if let Some(event) = response.event {
                break event;
            }
        };
        let (heard_ms, status) = (now_ms(), cluster.scheduler.wait_for_end(&id).await);
        let stamped_ms = (status.0["timestamp"].as_f64().unwrap() * 1e3) as i64;
        assert!(event.task.unwrap().task_id == id && (to_ms(event.time.unwrap()) - stamped_ms).abs() <= 1);
        assert_eq!(event.outcome.unwrap().summary.contains("last words"), number % 2 == 1, "{id}");
        delays.push(Duration::from_millis((heard_ms - stamped_ms) as u64));
    }
    delays.sort();
    let [median, p99, most] = [50, 99, 100].map(|percent| delays[TIMED_ENDS * percent / 100 - 1]);
    println!("from the terminal status to the subscriber: median {median:?}, p99 {p99:?}, at most {most:?}");
}

mod docker {
    use super::*;

    #[tokio::test]
    #[ignore = "needs Mesos and Docker"]
    async fn each_cause_is_told_under_docker() {
        let host = Host::claim().await;
        let (docker, flags) = (Docker::claim(&host), Docker::flags(&host));
        let mut cluster =
            Cluster::start(&host, Isolation::Posix, &flags.each_ref().map(String::as_str), true).await;
        cluster.check_common(|task| docker.task(task, "HOST")).await;
        let unstarted =
            docker.task(Task::shell("unstarted", "true"), "HOST").parameter("runtime", "no-such-runtime");
        cluster.check("unstarted", unstarted, Cause::LaunchFailed, "Docker could not start it").await;
    }
}
