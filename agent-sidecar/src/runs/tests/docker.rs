use sidelight_proto::v1::{SampleSource, UnmeasuredReason};

use super::*;
use crate::kernel::testing::write_process;

const SANDBOX_MOUNT: &str = "/mnt/mesos/sandbox";

/// A made-up container, whose first process's id also makes Docker's id for it.
struct Container {
    cgroup: String,
    pid: i32,
}

fn docker_id(pid: i32) -> String {
    format!("{pid:064x}")
}

fn sandbox_mount(run: &str, target: &str) -> String {
    format!(
        "9 8 8:1 /var/lib/mesos/slaves/S0/frameworks/f/executors/a\\040b/runs/{run} {target} rw - ext4 /dev/sda rw\n"
    )
}

fn docker_task(id: &str, state: &str) -> Value {
    with(task(id, "", state, 0.0), json!({ "container": { "type": "DOCKER" } }))
}

fn docker_run(id: &str, state: &str) -> Value {
    executor(id, id, &[docker_task(id, state)])
}

fn ended_with(id: &str, status: Value) -> Value {
    let mut task = docker_task(id, "TASK_FAILED");
    task["statuses"][0] = with(task["statuses"][0].take(), status);
    with(executor(id, id, &[task]), json!({ "completed": true }))
}

fn exited(id: &str, code: i32) -> Value {
    ended_with(id, json!({ "message": format!("Container exited with status {code}") }))
}

impl Harness {
    /// An agent with both containerizers, on cgroups v2.
    fn with_docker() -> Self {
        let mut harness = Self::new(POSIX);
        harness.flags =
            harness.flags.take().map(|flags| with(flags, json!({ "containerizers": "docker,mesos" })));
        harness.write(&[("cgroup/cgroup.controllers", "cpu memory")]);
        harness
    }

    /// Starts a container in the cgroup `path`, where `ID` stands for Docker's id.
    fn start_container(&self, path: &str, pid: i32, cpu_ms: u64, mounts: &str) -> Container {
        let container = Container { cgroup: format!("cgroup/{}", path.replace("ID", &docker_id(pid))), pid };
        write_process(&self.path("proc"), pid, 1, 'S', 1);
        let hostname = format!("9 8 8:1 /docker/containers/{}/hostname /etc/hostname rw\n", docker_id(pid));
        self.write(&[(&format!("proc/{pid}/mountinfo"), &(hostname + mounts))]);
        self.set_files(&container, &[("memory.current", "1"), ("cgroup.events", "populated 1")]);
        self.use_cpu(&container, cpu_ms);
        self.set_files(&container, &[("cgroup.procs", &format!("{pid}\n"))]);
        container
    }

    fn start_run(&self, run: &str, pid: i32, cpu_ms: u64) -> Container {
        self.start_container("system.slice/docker-ID.scope", pid, cpu_ms, &sandbox_mount(run, SANDBOX_MOUNT))
    }

    fn set_files(&self, container: &Container, files: &[(&str, &str)]) {
        files.iter().for_each(|(name, text)| self.write(&[(&format!("{}/{name}", container.cgroup), text)]));
    }

    fn use_cpu(&self, container: &Container, cpu_ms: u64) {
        let (micros, nanos) = (format!("usage_usec {}", cpu_ms * 1000), (cpu_ms * 1_000_000).to_string());
        self.set_files(container, &[("cpu.stat", &micros), ("cpuacct.usage", &nanos)]);
    }

    fn exit(&self, container: &Container) {
        self.set_files(container, &[("cgroup.events", "populated 0"), ("cgroup.procs", "")]);
        fs::remove_dir_all(self.path(&format!("proc/{}", container.pid))).unwrap();
    }

    fn until_exited(&mut self, run: &str) {
        self.until(|harness| !harness.tracker.runs[&run_key(run)].is_live());
    }

    /// Those of the findings that neither this machine nor the made-up agent's clock and sandboxes cause.
    fn codes(&self) -> Vec<String> {
        let unrelated = ["no-pidfd", "no-priority", "clock-skew", "unreadable-work-dir"];
        let codes = self.tracker.findings(Duration::ZERO).into_iter().map(|finding| finding.code);
        codes.filter(|code| !unrelated.contains(&code.as_str())).collect()
    }
}

#[test]
fn a_container_is_found_under_any_parent_and_driver_before_and_after_a_restart() {
    let paths = [
        "docker/ID",
        "system.slice/docker-ID.scope",
        "team/batch/ID",
        "team.slice/team-batch.slice/docker-ID.scope",
        "machine.slice/libpod-ID.scope",
        "mesos/ID",
    ];
    for hierarchy in ["", "cpuacct/"] {
        let mut harness = Harness::with_docker();
        if !hierarchy.is_empty() {
            fs::remove_file(harness.path("cgroup/cgroup.controllers")).unwrap();
        }
        let ids: Vec<_> = (0..paths.len()).map(|number| format!("c{number}")).collect();
        let runs: Vec<_> = ids.iter().map(|id| docker_run(id, "TASK_RUNNING")).collect();
        harness.poll(&runs, &[]);
        for ((pid, path), id) in (10..).zip(paths).zip(&ids) {
            harness.start_container(
                &format!("{hierarchy}{path}"),
                pid,
                pid as u64,
                &sandbox_mount(id, SANDBOX_MOUNT),
            );
        }
        harness.until(|harness| ids.iter().all(|id| harness.is_watched(id)));
        harness.round();
        harness.restart(|_| {});
        harness.poll(&runs, &[]);
        harness.round();
        for (cpu_ms, id) in (10..).zip(&ids) {
            assert_eq!(
                (harness.cpu_ms(id), harness.is_watched(id)),
                (vec![0, cpu_ms, cpu_ms], true),
                "{hierarchy} {id}"
            );
        }
        assert_eq!(harness.codes(), [""; 0]);
    }
}

#[test]
fn a_short_run_after_a_long_pull_is_exact_and_ends_only_when_its_output_has_been_copied() {
    let mut harness = Harness::with_docker();
    harness.poll(&[], &[]);
    harness.make_sandbox("c", "c");
    harness.poll(&[docker_run("c", "TASK_STAGING")], &[]);
    harness.advance(3600);
    assert_eq!(harness.codes(), [""; 0]);

    let container = harness.start_run("c", 10, 1);
    harness.until(|harness| harness.is_watched("c"));
    harness.use_cpu(&container, 700);
    harness.set_files(&container, &[("memory.peak", "4096"), ("memory.events", "oom_kill 1")]);
    harness.exit(&container);
    harness.until_exited("c");
    harness.advance(120);
    harness.poll(&[docker_run("c", "TASK_RUNNING")], &[]);
    harness.poll_with(Err(Problem::Unavailable), Err(Problem::Unavailable));
    assert!(!harness.has_ended("c") && harness.notices.iter().all(|notice| notice.record.end.is_none()));

    harness.poll(&[exited("c", 137)], &[]);
    let (run, end) = (harness.record("c"), harness.record("c").end.unwrap());
    assert_eq!(
        (end.cpu_nanos, end.cpu_exact, run.source()),
        (Some(700_000_000), true, SampleSource::CgroupV2)
    );
    assert_eq!((run.peak_total_bytes, run.oom_killed, run.oom_unknown), (Some(4096), true, false));
    assert_eq!(harness.cpu_ms("c").last(), Some(&700));
}

#[test]
fn without_the_kernels_count_a_memory_kill_is_unknown_and_a_missed_last_sample_is_a_lower_bound() {
    let mut harness = Harness::with_docker();
    let container = harness.start_run("c", 10, 500);
    harness.poll(&[docker_run("c", "TASK_RUNNING")], &[]);
    harness.use_cpu(&container, 600);
    harness.round();
    fs::rename(harness.path(&container.cgroup), harness.path("removed")).unwrap();
    fs::remove_dir_all(harness.path("proc/10")).unwrap();
    harness.until_exited("c");
    harness.poll(&[exited("c", 137)], &[]);
    let (run, end) = (harness.record("c"), harness.record("c").end.unwrap());
    assert_eq!((end.cpu_nanos, end.cpu_exact, run.rejected_readings), (Some(600_000_000), false, 0));
    assert_eq!((run.oom_killed, run.oom_unknown), (false, true));
}

#[test]
fn no_other_container_that_mounts_the_sandbox_is_taken_for_the_runs() {
    let mut harness = Harness::with_docker();
    let own = sandbox_mount("c", SANDBOX_MOUNT);
    // The executor under `--docker_mesos_image`, a log shipper, and the container of the engine itself.
    harness.start_container("docker/ID", 5, 5, &(sandbox_mount("c", "/work/runs/c") + &own));
    harness.start_container("docker/ID", 6, 6, &sandbox_mount("c", "/logs"));
    harness.start_container("docker/ID", 7, 7, "");
    harness.write(&[("proc/7/mountinfo", "")]);
    // The task's own, which also mounts another run's sandbox, and one that it started with `--volumes-from`.
    let inner = format!("docker/{}/docker/ID", docker_id(7));
    let container =
        harness.start_container(&inner, 10, 10, &(own.clone() + &sandbox_mount("other", "/data")));
    harness.start_container("a/ID", 11, 11, &own);
    harness.poll(&[docker_run("c", "TASK_RUNNING"), docker_run("other", "TASK_STAGING")], &[]);
    harness.round();
    assert_eq!([harness.cpu_ms("c"), harness.cpu_ms("other")], [vec![10], vec![]]);

    harness.exit(&container);
    harness.until_exited("c");
    harness.poll(&[exited("c", 1)], &[]);
    assert_eq!(harness.record("c").end.unwrap().cpu_nanos, Some(10_000_000));
}

#[test]
fn the_agents_own_mount_point_is_used_and_a_first_process_that_called_chroot_is_passed_over() {
    let mut harness = Harness::with_docker();
    harness.flags = harness.flags.take().map(|flags| with(flags, json!({ "sandbox_directory": "/my box/" })));
    let container = harness.start_container("docker/ID", 11, 5, &sandbox_mount("c", "/my\\040box"));
    write_process(&harness.path("proc"), 10, 1, 'S', 1);
    harness.write(&[("proc/10/mountinfo", "")]);
    harness.set_files(&container, &[("cgroup.procs", "10\n11\n")]);
    harness.poll(&[docker_run("c", "TASK_RUNNING")], &[]);
    harness.round();
    assert_eq!(harness.cpu_ms("c"), [5]);
}

#[test]
fn only_a_container_with_a_network_of_its_own_has_traffic() {
    let mut harness = Harness::with_docker();
    harness.set_traffic(1, 9000, 9000);
    let ids = ["bridge", "host", "joined"];
    (10..).zip(ids).for_each(|(pid, id)| drop(harness.start_run(id, pid, 1)));
    harness.set_traffic(10, 300, 40);
    harness.join_network(11, 1);
    harness.join_network(12, 10);
    let hostname = format!("9 8 8:1 /containers/{}/hostname /etc/hostname rw\n", docker_id(10));
    harness.write(&[("proc/12/mountinfo", &(hostname + &sandbox_mount("joined", SANDBOX_MOUNT)))]);
    harness.poll(&ids.map(|id| docker_run(id, "TASK_RUNNING")), &[]);
    harness.round();
    assert_eq!(ids.map(|id| harness.traffic(id)), [Some((600, 80)), None, None]);
}

#[test]
fn a_custom_executor_in_docker_is_never_called_unlimited() {
    let limits = |harness: &Harness| {
        let allocation = harness.record("c").allocation.unwrap();
        (allocation.memory_limit_bytes, allocation.memory_unlimited)
    };
    let mut harness = Harness::with_docker();
    let thermos = [executor("thermos", "c", &[task("t", "thermos", "TASK_RUNNING", 0.0)])];
    harness.poll(&thermos, &[]);
    assert_eq!(limits(&harness), (None, false));
    harness.start_run("c", 10, 1);
    harness.until(|harness| harness.is_watched("c"));
    harness.poll(&thermos, &[]);
    assert_eq!(limits(&harness), (Some(160.0 * MB), false));
}

#[test]
fn a_container_that_cannot_be_matched_has_the_true_reason_live_and_ended() {
    type Fault = fn(&Harness);
    let cases: [(Fault, _, _); 3] = [
        (|_| {}, "cgroups-not-found", UnmeasuredReason::CgroupsHidden),
        (
            |harness| {
                harness.set_files(
                    &harness.start_run("live", 10, 5),
                    &[("cgroup.procs", ""), ("memory.stat", "anon 4096")],
                )
            },
            "wrong-pid-namespace",
            UnmeasuredReason::ProcessesHidden,
        ),
        (
            |harness| {
                harness.start_container("docker/ID", 10, 5, "");
                harness.exit(&harness.start_container("docker/ID", 11, 5, ""));
            },
            "docker-unmatched",
            UnmeasuredReason::NotMatched,
        ),
    ];
    for (fault, code, reason) in cases {
        let mut harness = Harness::with_docker();
        fault(&harness);
        let runs =
            [docker_run("live", "TASK_RUNNING"), docker_run("short", "TASK_STARTING"), docker_run("bad", "")];
        harness.poll(&runs, &[container("live", "live", 1.0, 2.0)]);
        harness.round();
        assert_eq!(
            (harness.codes(), harness.record("live").source()),
            (vec![code.to_owned()], SampleSource::AgentApi)
        );

        let unpulled = ended_with("bad", json!({ "reason": "REASON_CONTAINER_LAUNCH_FAILED" }));
        harness.poll(&[exited("short", 1), unpulled, exited("earlier", 1)], &[]);
        assert_eq!(
            ["short", "bad", "earlier"].map(|id| harness.record(id).unmeasured_reason()),
            [reason, UnmeasuredReason::NeverStarted, UnmeasuredReason::NotSeen]
        );
    }
}

#[test]
fn a_container_that_went_just_before_the_sidecar_started_was_not_seen_and_nothing_is_blamed() {
    let mut harness = Harness::with_docker();
    harness.poll(&[docker_run("c", "TASK_RUNNING")], &[]);
    harness.poll(&[exited("c", 1)], &[]);
    assert_eq!(harness.record("c").unmeasured_reason(), UnmeasuredReason::NotSeen);
}

#[test]
fn a_mount_point_that_a_link_in_the_image_has_moved_is_found() {
    let mut harness = Harness::with_docker();
    harness.start_container("docker/ID", 10, 5, &sandbox_mount("c", "/var/mnt/mesos/sandbox"));
    harness.start_run("c", 11, 77);
    harness.poll(&[docker_run("c", "TASK_RUNNING")], &[]);
    harness.round();
    assert_eq!(harness.cpu_ms("c"), [5]);
}

#[test]
fn the_isolators_are_mentioned_only_once_the_mesos_containerizer_is_used() {
    let mut harness = Harness::with_docker();
    harness.start_run("c", 10, 1);
    let custom = executor("thermos", "pulling", &[]);
    harness.poll(&[docker_run("c", "TASK_RUNNING"), custom], &[]);
    harness.round();
    assert_eq!(harness.codes(), ["containers-unmeasured"]);
    harness.poll(&[docker_run("c", "TASK_RUNNING"), command("plain", "plain")], &[]);
    assert!(harness.finding("no-cgroup-isolators").is_some());
}

#[test]
fn a_task_that_is_queued_while_its_image_is_pulled_is_no_problem() {
    let mut harness = Harness::new("posix/cpu,posix/mem");
    harness.flags.as_mut().unwrap()["containerizers"] = json!("docker,mesos");
    // An agent does not say which containerizer a queued task is for.
    let mut queued = executor("t", "c", &[]);
    queued["queued_tasks"] = json!([{ "id": "t", "name": "t", "resources": { "cpus": 0.5, "mem": 128 } }]);
    harness.poll(&[queued], &[]);
    assert_eq!(harness.records().last().unwrap().tasks[0].name, "t");
    for code in ["containers-unmeasured", "no-cgroup-isolators", "unreadable-runtime-dir"] {
        assert_eq!(harness.finding(code), None);
    }
}
