//! Tasks under the Docker containerizer.

use sidelight_proto::json::from_value;
use sidelight_proto::v1::{CpuAccuracy, ListRunsResponse, Run, SampleSource, UnmeasuredReason, UsageRow};

use super::harness::{
    Agent, Daemon, Docker, Host, Isolation, MIB, Master, Scheduler, Sidelight, Task, assert_within,
    eventually, tool,
};

const CRASHES: usize = 50;
const AT_ONCE: usize = 2;

/// They stop in the order of the fields.
struct DockerStack {
    scheduler: Scheduler,
    agent: Agent,
    _master: Master,
    docker: Docker,
    host: Host,
}

impl DockerStack {
    async fn start(isolation: Isolation) -> Self {
        let host = Host::claim().await;
        let docker = Docker::claim(&host);
        let master = Master::start(&host, &["--registry=in_memory"]).await;
        let flags = Docker::flags(&host);
        let agent =
            Agent::start(&host, &master.address, isolation, &flags.each_ref().map(String::as_str)).await;
        let scheduler = Scheduler::register(&master, "docker", false).await;
        Self { scheduler, agent, _master: master, docker, host }
    }

    /// Gives the name of the task's container once it runs.
    async fn start_service(&mut self, id: &str, task: Task) -> String {
        self.scheduler.launch(&self.agent, &task).await;
        format!("mesos-{}", self.scheduler.wait_until_running(id).await.container_id().unwrap())
    }
}

fn is_from_a_cgroup(run: &Run) -> bool {
    matches!(run.source(), SampleSource::CgroupV1 | SampleSource::CgroupV2)
}

fn burn(loops: usize) -> String {
    format!("i=0; while [ $i -lt {loops} ]; do i=$((i + 1)); done")
}

#[tokio::test]
#[ignore = "needs Mesos and Docker"]
async fn fifty_crashing_containers_are_all_measured_and_each_has_its_own_output() {
    let mut stack = DockerStack::start(Isolation::Posix).await;
    let sidelight = Sidelight::start_as_shipped(&stack.host, &stack.agent).await;
    let ids: Vec<_> = (0..CRASHES).map(|number| format!("crash:{number}")).collect();
    // Some exit at once, and some leave much for `docker run` to copy. All clear their environment.
    let lines = |number: usize| if number.is_multiple_of(10) { 20_000 } else { 0 };
    for (batch, ids) in ids.chunks(AT_ONCE).enumerate() {
        for (place, id) in ids.iter().enumerate() {
            let number = batch * AT_ONCE + place;
            let (work, lines) = (burn(number % 3 * 5000), lines(number));
            let script = format!("exec env -i /bin/sh -c '{work}; echo {id}; seq {lines}; exit 1'");
            stack.scheduler.launch(&stack.agent, &stack.docker.counted_task(Task::shell(id, &script))).await;
        }
        for id in ids {
            let status = stack.scheduler.wait_for_end(id).await;
            assert_eq!(status.0["message"], "Container exited with status 1", "{}", status.0);
        }
    }
    stack.agent.wait_until_idle().await;

    let (runs, truth) = (sidelight.ended_runs(CRASHES).await.runs, stack.docker.parent_cpu_seconds());
    let measured: f64 = runs.iter().filter_map(|run| run.cpu_seconds).sum();
    let exact = runs.iter().filter(|run| run.cpu_accuracy() == CpuAccuracy::Exact).count();
    println!(
        "{measured:.3} of {truth:.3} CPU seconds, or {:.3}%; {exact} runs are exact",
        100.0 * measured / truth
    );
    for run in &runs {
        assert!(is_from_a_cgroup(run) && run.cpu_seconds > Some(0.0) && !run.oom_killed, "{run:#?}");
    }
    assert!(measured >= truth * 0.999, "{measured} is less than 99.9% of {truth}");
    assert!(measured <= truth + CRASHES as f64 * 1e-6, "{measured} is more than the true {truth}");
    for (number, id) in ids.iter().enumerate() {
        let numbers: String = (1..=lines(number)).map(|line| format!("{line}\n")).collect();
        let output = sidelight.stdout(&["logs", "-f", id]).await;
        assert!(output == format!("{id}\n{numbers}").as_bytes(), "{id} gave {} bytes", output.len());
    }
    // The agent has no cgroup isolators and no runtime directory, and neither concerns Docker.
    sidelight.wait_for_finding("No problems found").await;
}

#[tokio::test]
#[ignore = "needs Mesos and Docker"]
async fn nginx_and_redis_keep_their_cgroups_and_networks_through_a_restart_of_the_sidecar() {
    let mut stack = DockerStack::start(Isolation::Posix).await;
    let mut sidelight = Sidelight::start_as_shipped(&stack.host, &stack.agent).await;
    let nginx = Task::program("nginx", &["nginx", "-g", "daemon off;"]);
    let nginx = stack.start_service("nginx", stack.docker.task(nginx, "BRIDGE")).await;
    let redis = Task::program("redis", &["redis-server", "--port", "0", "--unixsocket", "/tmp/redis"]);
    let redis = stack.start_service("redis", stack.docker.task(redis, "HOST")).await;
    // A container that is not Mesos's, with all the mounts of one that is.
    let image = tool("docker", &["inspect", "--format", "{{.Config.Image}}", &redis]);
    let options = [
        "run",
        "-d",
        "--rm",
        "--network",
        "none",
        "--label",
        &stack.docker.label,
        "--volumes-from",
        &redis,
        &image,
    ];
    let stranger = tool(
        "docker",
        &[&options[..], &["timeout", "600", "sh", "-c", "while :; do sleep 1; done"]].concat(),
    );

    sidelight.restart_sidecar();
    tool("docker", &["update", "--cpu-quota", "150000", "--memory", "300m", "--memory-swap", "600m", &redis]);
    let address = tool("docker", &["inspect", "--format", "{{.NetworkSettings.IPAddress}}", &nginx]);
    let rows = eventually("the new limits and nginx's traffic", async || {
        let _ = Daemon::command("curl").args(["-s", &format!("http://{address}/")]).output();
        let mut rows = sidelight.usage(&["--group-by", "task"]).await.rows;
        rows.sort_by(|a, b| a.name.cmp(&b.name));
        let is_current = matches!(&rows[..], [nginx, redis]
            if nginx.network_rx_bytes_per_second > Some(0.0) && limits(redis) == (Some(1.5), Some(300.0 * MIB)));
        if is_current { Ok(rows) } else { Err(format!("{rows:#?}")) }
    })
    .await;
    assert_eq!(limits(&rows[0]), (Some(0.5), Some(128.0 * MIB)));
    assert_eq!((rows[1].network_rx_bytes_per_second, rows[1].network_tx_bytes_per_second), (None, None));
    let live: ListRunsResponse = from_value(sidelight.json("runs", &[]).await).unwrap();
    assert!(live.runs.len() == 2 && live.runs.iter().all(is_from_a_cgroup), "{live:#?}");
    sidelight.wait_for_finding("No problems found").await;

    // Had the stranger been taken for Redis, that run would not end while it lives.
    for id in ["nginx", "redis"] {
        stack.scheduler.kill(id).await;
    }
    let runs = sidelight.ended_runs(2).await.runs;
    tool("docker", &["rm", "-f", &stranger]);
    assert!(runs.iter().all(|run| is_from_a_cgroup(run) && run.rejected_readings == 0), "{runs:#?}");
    stack.agent.daemon.assert_running();
}

fn limits(row: &UsageRow) -> (Option<f64>, Option<f64>) {
    (row.cpu.unwrap().limit, row.memory.unwrap().limit)
}

#[tokio::test]
#[ignore = "needs Mesos and Docker"]
async fn a_memory_kill_is_told_from_another_137_and_a_failed_launch_from_both() {
    let mut stack = DockerStack::start(Isolation::Posix).await;
    let sidelight = Sidelight::start_as_shipped(&stack.host, &stack.agent).await;
    let greedy = Task::shell("greedy", "x=x; while :; do x=$x$x; done").resources(0.5, 64.0);
    let tasks = [
        ("greedy", stack.docker.task(greedy, "HOST").parameter("memory-swap", "64m")),
        ("plain", stack.docker.task(Task::shell("plain", "exit 137"), "HOST")),
        (
            "refused",
            stack.docker.task(Task::shell("refused", "true"), "HOST").parameter("no-such-option", "1"),
        ),
    ];
    for (id, task) in &tasks {
        stack.scheduler.launch(&stack.agent, task).await;
        stack.scheduler.wait_for_end(id).await;
    }
    let runs = sidelight.ended_runs(3).await.runs;
    let [refused, plain, greedy] = &runs[..] else { unreachable!() };
    assert_eq!((greedy.oom_killed, greedy.tasks[0].exit_code), (true, Some(137)), "{greedy:#?}");
    assert_within(1.0, "the peak", greedy.peak_total_bytes, 64.0 * MIB);
    assert_eq!((plain.oom_killed, plain.tasks[0].exit_code), (false, Some(137)), "{plain:#?}");
    assert_eq!(refused.unmeasured_reason(), UnmeasuredReason::NeverStarted, "{refused:#?}");
    println!("{}", String::from_utf8_lossy(&sidelight.stdout(&["runs"]).await));
}

#[tokio::test]
#[ignore = "needs Mesos and Docker"]
async fn a_sidecar_in_the_image_measures_its_hosts_tasks_under_both_containerizers() {
    let image = sidelight_tests::required("SIDELIGHT_IMAGE");
    let mut stack = DockerStack::start(Isolation::Cgroups).await;
    let sidelight = Sidelight::start(&stack.host, &[]).await;
    stack.docker.run_sidecar(&image, &stack.host, &stack.agent, &sidelight.url);
    sidelight.wait_for_sidecar().await;
    let task = |id: &str| Task::shell(id, &format!("{}; echo {id}", burn(100_000)));
    for (id, task) in [("docker", stack.docker.counted_task(task("docker"))), ("mesos", task("mesos"))] {
        stack.scheduler.launch(&stack.agent, &task).await;
        assert_eq!(sidelight.stdout(&["logs", "-f", id]).await, format!("{id}\n").as_bytes());
    }
    stack.agent.wait_until_idle().await;

    let runs = sidelight.ended_runs(2).await.runs;
    assert_within(
        0.1,
        "the Mesos container's CPU time",
        runs[0].cpu_seconds,
        stack.agent.cgroup_cpu_seconds(),
    );
    assert_within(0.1, "Docker's CPU time", runs[1].cpu_seconds, stack.docker.parent_cpu_seconds());
    sidelight.wait_for_finding("No problems found").await;
}
