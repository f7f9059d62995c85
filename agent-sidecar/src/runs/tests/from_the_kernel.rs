use std::time::SystemTime;

use sidelight_proto::ingest::v1::UsageWelcome;
use sidelight_proto::v1::SampleSource;

use super::*;
use crate::kernel::testing::{ticks_in_nanos, write_files, write_process};

impl Harness {
    pub(super) fn write(&self, files: &[(&str, &str)]) {
        write_files(self.dir.path(), files);
    }

    /// Writes what the agent does for a container at `path` in the runtime directory, and starts its helper.
    fn launch(&self, path: &str, pid: i32) {
        write_process(&self.path("proc"), pid, 1, 'S', 1);
        let id = path.rsplit('/').next().unwrap();
        self.write(&[(&format!("proc/{pid}/cgroup"), &format!("6:freezer:/mesos/{id}\n"))]);
        self.write(&[(&format!("run/containers/{path}/pid"), &pid.to_string())]);
    }

    fn set_cgroup(&self, path: &str, cpu_ms: u64, pids: &str) {
        self.write(&[
            (&format!("cgroup/cpuacct/{path}/cpuacct.usage"), &(cpu_ms * 1_000_000).to_string()),
            (&format!("cgroup/cpuacct/{path}/cgroup.procs"), pids),
            (&format!("cgroup/memory/{path}/memory.stat"), "total_rss 4096\n"),
        ]);
    }

    /// Gives a process a network of its own, in which two interfaces each have this traffic.
    pub(super) fn set_traffic(&self, pid: i32, received: u64, sent: u64) {
        let line = |name| format!("{name:>6}:{received:>8} 1 0 0 0 0 0 0 {sent} 1 0 0 0 0 0 0\n");
        let text = format!("Inter-|\n face |\n{}", ["lo", "eth0", "eth1"].map(line).concat());
        self.write(&[(&format!("proc/{pid}/net/dev"), &text)]);
    }

    pub(super) fn join_network(&self, pid: i32, other: i32) {
        let network = |pid| self.path(&format!("proc/{pid}/net"));
        std::os::unix::fs::symlink(network(other), network(pid)).unwrap();
    }

    pub(super) fn traffic(&self, id: &str) -> Option<(u64, u64)> {
        let (_, sample) = self.samples(id).pop().unwrap();
        sample.network_rx_bytes.zip(sample.network_tx_bytes)
    }

    pub(super) fn is_watched(&self, id: &str) -> bool {
        self.tracker.runs.get(&run_key(id)).is_some_and(|run| run.watched)
    }

    /// A sandbox that was last touched some time ago.
    pub(super) fn make_old_sandbox(&self, executor: &str, container: &str, age_seconds: u64) {
        let sandbox = fs::File::open(self.make_sandbox(executor, container)).unwrap();
        sandbox.set_modified(SystemTime::now() - Duration::from_secs(age_seconds)).unwrap();
    }
}

#[test]
fn a_run_between_two_samples_is_found_by_file_events_and_counted_exactly() {
    let mut harness = Harness::new(CGROUPS);
    harness.poll(&[], &[]);
    harness.make_sandbox("ct:1:0:Läufe 100%:", "c");
    harness.set_cgroup("mesos/c", 1, "10\n");
    harness.until(|harness| !harness.ids().is_empty());
    harness.launch("c", 10);
    harness.until(|harness| harness.is_watched("c"));

    harness.write(&[
        ("cgroup/memory/mesos/c/memory.max_usage_in_bytes", "134217728"),
        ("cgroup/memory/mesos/c/memory.oom_control", "oom_kill 1\n"),
    ]);
    harness.set_cgroup("mesos/c", 320, "");
    harness.write(&[("run/containers/c/status", "9")]);
    write_process(&harness.path("proc"), 10, 1, 'Z', 1);
    harness.until(|harness| !harness.is_watched("c"));
    harness.advance(2);

    let (run, end) = (harness.record("c"), harness.record("c").end.unwrap());
    assert_eq!((&run.framework_id[..], &run.executor_id[..]), ("f", "ct:1:0:Läufe 100%:"));
    assert_eq!((end.cpu_nanos, end.cpu_exact, end.exit_code), (Some(320_000_000), true, Some(137)));
    assert_eq!(
        (run.source(), run.peak_total_bytes, run.oom_killed),
        (SampleSource::CgroupV1, Some(128 << 20), true)
    );
    assert_eq!((harness.cpu_ms("c"), harness.samples("c")[0].0), (vec![0, 320], run.started_at_ms));
    assert_eq!(harness.notices.last().unwrap().record.end, Some(end));
}

#[test]
fn the_first_run_is_watched_although_the_runtime_directory_comes_only_with_it() {
    let mut harness = Harness::new("posix/cpu,posix/mem");
    std::fs::remove_dir(harness.path("run")).unwrap();
    harness.poll(&[], &[]);
    harness.make_sandbox("job", "c");
    harness.until(|harness| !harness.ids().is_empty());
    harness.launch("c", 10);
    harness.until(|harness| harness.is_watched("c"));
}

#[test]
fn a_low_limit_on_descriptors_is_reported_with_one_that_is_enough() {
    let mut harness = Harness::new(CGROUPS);
    let ids: Vec<_> = (10..30).map(|pid| format!("c{pid}")).collect();
    for (pid, id) in (10..).zip(&ids) {
        harness.set_cgroup(&format!("mesos/{id}"), 100, &format!("{pid}\n"));
        harness.launch(id, pid);
    }
    harness.poll(&ids.iter().map(|id| command(id, id)).collect::<Vec<_>>(), &[]);
    for (limit, cost) in [(256, "samples may be missed"), (400, "more CPU")] {
        harness.tracker.descriptor_limit = limit;
        harness.round();
        let finding = harness.finding("few-descriptors").unwrap();
        assert!(finding.contains(cost) && finding.contains("to 536 or more"), "{finding}");
    }
    assert!(ids.iter().all(|id| harness.cpu_ms(id).ends_with(&[100, 100])));
    harness.tracker.descriptor_limit = 536;
    assert_eq!(harness.finding("few-descriptors"), None);
}

#[test]
fn a_missed_window_leaves_a_lower_bound() {
    let mut harness = Harness::new(CGROUPS);
    harness.set_cgroup("mesos/c", 100, "10\n");
    harness.launch("c", 10);
    harness.poll(&[command("job", "c")], &[]);
    harness.round();
    fs::rename(harness.path("cgroup"), harness.path("removed")).unwrap();
    fs::remove_dir_all(harness.path("proc/10")).unwrap();
    harness.poll(&[failed_command("job", "c", 1.0)], &[]);
    harness.until(|harness| harness.has_ended("c"));
    let end = harness.record("c").end.unwrap();
    assert_eq!((end.cpu_nanos, end.cpu_exact), (Some(100_000_000), false));
}

#[test]
fn links_and_what_a_task_makes_in_its_sandbox_are_not_runs_and_a_reused_executor_id_is() {
    let mut harness = Harness::new(CGROUPS);
    harness.poll(&[], &[]);
    let sandbox = harness.make_sandbox("latest", "first");
    std::os::unix::fs::symlink(&sandbox, sandbox.with_file_name("latest")).unwrap();
    fs::create_dir_all(sandbox.join("containers/forged")).unwrap();
    fs::create_dir_all(harness.path("work/slaves/S0/docker/links/first")).unwrap();
    harness.until(|harness| !harness.ids().is_empty());
    harness.make_sandbox("latest", "second");
    harness.until(|harness| harness.ids().len() > 1);
    assert_eq!(harness.ids(), ["first", "second"]);
}

#[test]
fn without_file_events_runs_are_found_by_looking() {
    let mut harness = Harness::with(CGROUPS, FileEvents::switched_off());
    harness.make_old_sandbox("short", "came-and-went", 20);
    harness.poll(&[], &[]);
    harness.launch("c", 10);
    harness.round();
    assert!(harness.tracker.wants_state && harness.tracker.unmatched_dirs.contains("c"));
    assert!(harness.has_ended("came-and-went"));
    assert!(harness.finding("no-file-events").unwrap().contains("max_user_instances"));
}

#[test]
fn a_stale_pid_is_not_used_and_the_agents_figures_are() {
    let mut harness = Harness::new(POSIX);
    write_process(&harness.path("proc"), 10, 1, 'S', 99_999);
    harness.write(&[("run/containers/c/pid", "10")]);
    // The made-up process started at boot, which is long before this on any machine.
    let later = SystemTime::now() + Duration::from_secs(60);
    fs::File::open(harness.path("run/containers/c/pid")).unwrap().set_modified(later).unwrap();
    harness.poll(&[command("web", "c")], &[container("web", "c", 1.0, 2.0)]);
    harness.round();
    assert_eq!((harness.cpu_ms("c"), harness.record("c").source()), (vec![2000], SampleSource::AgentApi));
    assert!(harness.finding("wrong-pid-namespace").unwrap().contains("--pid=host"));
}

#[test]
fn the_kernel_is_preferred_and_the_agent_adds_disk_and_takes_over_when_it_fails() {
    let mut harness = Harness::new(CGROUPS);
    harness.set_cgroup("mesos/c", 5004, "10\n");
    harness.launch("c", 10);
    let now = || now_ms() as f64 / 1000.0 - T0;
    let listed = |seconds, cpu| {
        [with(container("web", "c", seconds, cpu), json!({ "statistics": { "disk_used_bytes": 77 } }))]
    };
    harness.poll(&[command("web", "c")], &listed(now(), 5.0));
    harness.round();
    assert_eq!(
        (harness.samples("c")[0].1.disk_bytes, harness.samples("c")[0].1.rss_bytes),
        (Some(77), Some(4096))
    );

    fs::remove_file(harness.path("cgroup/cpuacct/mesos/c/cpuacct.usage")).unwrap();
    harness.round();
    harness.poll(&[command("web", "c")], &listed(now() + 1.0, 5.0));
    harness.poll(&[command("web", "c")], &listed(now() + 2.0, 5.5));
    assert_eq!(
        (harness.cpu_ms("c"), harness.record("c").source()),
        (vec![5004, 5004, 5504], SampleSource::AgentApi)
    );
    assert!(harness.finding("cgroups-not-found").unwrap().contains("--cgroup-root"));
}

#[test]
fn on_version_2_a_nested_container_with_a_bare_cgroup_has_no_samples() {
    let mut harness = Harness::new(CGROUPS);
    harness.write(&[
        ("cgroup/cgroup.controllers", "cpu memory"),
        ("cgroup/mesos/top/mesos/sharing/cpu.stat", "usage_usec 1000"),
    ]);
    for (path, micros) in [("top", "9000"), ("top/mesos/own", "2000")] {
        harness.write(&[
            (&format!("cgroup/mesos/{path}/cpu.stat"), &format!("usage_usec {micros}")),
            (&format!("cgroup/mesos/{path}/memory.current"), "1"),
        ]);
    }
    let tasks = ["own", "sharing"].map(|id| nested_task(id, "pod", id, "top"));
    harness.poll(&[with(executor("pod", "top", &tasks), json!({ "type": "DEFAULT" }))], &[]);
    harness.round();
    assert_eq!(["top", "own", "sharing"].map(|id| harness.cpu_ms(id)), [vec![9], vec![2], vec![]]);
    assert_eq!(harness.record("own").source(), SampleSource::CgroupV2);
}

#[test]
fn without_cgroups_a_parents_figures_include_its_nested_containers() {
    let mut harness = Harness::new(POSIX);
    harness.launch("top", 10);
    harness.launch("top/containers/nested", 20);
    write_process(&harness.path("proc"), 21, 20, 'S', 10);
    harness.poll(
        &[with(
            executor("pod", "top", &[nested_task("t", "pod", "nested", "top")]),
            json!({ "type": "DEFAULT" }),
        )],
        &[],
    );
    harness.round();
    let page = rustix::param::page_size() as u64;
    let figures = |id| {
        harness.samples(id).last().map(|(_, sample)| (sample.cpu_nanos.unwrap(), sample.rss_bytes.unwrap()))
    };
    assert_eq!(figures("nested"), Some((ticks_in_nanos(44), 20 * page)));
    assert_eq!(figures("top"), Some((ticks_in_nanos(48), 30 * page)));
}

#[test]
fn limits_are_those_of_the_cgroup_now_but_not_the_quota_that_is_left_after_a_command() {
    let mut harness = Harness::new(CGROUPS);
    harness.set_cgroup("mesos/c", 100, "10\n");
    harness.write(&[("cgroup/cpu/mesos/c/cpu.cfs_period_us", "100000")]);
    harness.launch("c", 10);
    harness.restart(|_| {});
    for (quota, megabytes, cpu_limit) in [("60000", 160, 0.6), ("200000", 512, 2.0), ("10000", 512, 2.0)] {
        harness.write(&[
            ("cgroup/cpu/mesos/c/cpu.cfs_quota_us", quota),
            ("cgroup/memory/mesos/c/memory.limit_in_bytes", &(megabytes << 20).to_string()),
        ]);
        harness.poll(&[command("web", "c")], &[]);
        (0..10).for_each(|_| harness.round());
        harness.poll(&[command("web", "c")], &[]);
        let allocation = harness.record("c").allocation.unwrap();
        assert_eq!((allocation.cpu_limit, allocation.cpu_unlimited), (Some(cpu_limit), false));
        assert_eq!(allocation.memory_limit_bytes, Some(f64::from(megabytes) * MB));
        assert_eq!((allocation.cpus, allocation.memory_bytes), (Some(0.5), Some(128.0 * MB)));
    }
}

#[test]
fn a_container_has_the_traffic_of_its_own_network_and_none_of_the_agents() {
    let mut harness = Harness::new(CGROUPS);
    harness.set_traffic(1, 9000, 9000);
    for (id, pid) in [("own", 10), ("shared", 20), ("x", 30), ("y", 31), ("z", 32)] {
        harness.set_cgroup(&format!("mesos/{id}"), 100, &format!("{pid}\n"));
        harness.launch(id, pid);
    }
    harness.set_traffic(10, 300, 40);
    harness.join_network(20, 1);
    // These share the network of an agent that has one of its own, and is no longer their parent.
    harness.set_traffic(30, 5000, 5000);
    [31, 32].into_iter().for_each(|pid| harness.join_network(pid, 30));
    let ids = ["own", "shared", "x", "y", "z"];
    harness.poll(&ids.map(|id| command(id, id)), &[]);
    harness.round();
    assert_eq!(ids.map(|id| harness.traffic(id)), [Some((600, 80)), None, None, None, None]);
}

#[test]
fn a_logger_that_is_not_mesos_own_is_named_and_the_output_half_is_told() {
    for (logger, is_foreign) in [("org_apache_mesos_LogrotateContainerLogger", false), ("com_Journald", true)]
    {
        let mut harness = Harness::new(CGROUPS);
        harness.flags = harness.flags.take().map(|flags| with(flags, json!({ "container_logger": logger })));
        harness.poll(&[failed_command("job", "c", 1.0)], &[]);
        assert_eq!(harness.notices[0].record.has_foreign_logger, is_foreign);
        assert_eq!(harness.finding("container-logger").is_some_and(|text| text.contains(logger)), is_foreign);
    }
}

#[test]
fn finished_sandboxes_are_reported_after_live_runs_from_where_the_store_stands_and_not_kept() {
    let mut harness = Harness::new(CGROUPS);
    harness.make_old_sandbox("known", "known", 9000);
    (0..300).for_each(|number| harness.make_old_sandbox(&format!("e{number}"), &format!("c{number}"), 5000));
    harness.poll(&[command("web", "live")], &[]);
    harness.tracker.apply_welcome(
        UsageWelcome { newest_time_ms: now_ms() - 7_000_000, ..UsageWelcome::default() },
        true,
    );
    harness.settle();
    harness.until(|harness| !harness.tracker.history.is_scanning());

    assert_eq!(
        (harness.ids().len(), &harness.ids()[0][..], harness.has_ended("known")),
        (301, "live", false)
    );
    let end = harness.record("c7").end.unwrap();
    assert!((now_ms() - 5_600_000..=now_ms() - 5_000_000).contains(&end.at_ms) && end.cpu_nanos.is_none());
    assert_eq!(
        (harness.tracker.runs.len(), harness.tracker.finished.len(), harness.tracker.ended.len()),
        (1, 0, 0)
    );
}

#[test]
fn runs_that_ended_or_came_and_went_while_the_sidecar_was_down_are_reported_and_noticed() {
    let mut harness = Harness::new(CGROUPS);
    harness.set_cgroup("mesos/was-live", 100, "10\n");
    harness.launch("was-live", 10);
    let just_now = now_ms() as f64 / 1000.0 - T0;
    harness.poll(&[failed_command("a", "had-ended", just_now), command("b", "was-live")], &[]);
    harness.round();
    harness.restart(|harness| {
        for gone in ["run/containers/was-live", "cgroup/cpuacct/mesos", "cgroup/memory/mesos", "proc/10"] {
            fs::remove_dir_all(harness.path(gone)).unwrap();
        }
        harness.make_old_sandbox("c", "unseen", 20);
    });
    harness.poll(&[failed_command("a", "had-ended", just_now)], &[]);
    harness.advance(3);

    let mut noticed: Vec<_> = harness
        .notices
        .iter()
        .filter(|notice| notice.record.end.is_some())
        .map(|notice| &notice.record.container_id[..])
        .collect();
    noticed.sort();
    assert_eq!(noticed, ["had-ended", "unseen", "was-live"]);
    let end = harness.record("was-live").end.unwrap();
    assert_eq!((end.cpu_nanos, end.cpu_exact), (Some(100_000_000), false));
    assert_eq!(harness.records().filter(|record| record.container_id == "had-ended").count(), 1);
}

#[test]
fn a_task_group_that_ran_unseen_before_a_reboot_is_reported_with_its_tasks_and_nothing_else() {
    let mut harness = Harness::new(CGROUPS);
    let sandbox = harness.make_sandbox("pod", "top");
    for directory in ["tasks", "containers/nested", "containers/debugging"] {
        fs::create_dir_all(sandbox.join(directory)).unwrap();
    }
    for (link, target) in
        [("tasks/t", "containers/nested"), ("tasks/u", "containers/link"), ("containers/link", "tasks")]
    {
        std::os::unix::fs::symlink(sandbox.join(target), sandbox.join(link)).unwrap();
    }
    harness.make_old_sandbox("pod", "top", 5000);
    harness.poll(&[], &[]);
    harness.tracker.apply_welcome(UsageWelcome::default(), true);
    harness.settle();
    harness.advance(3);

    let (top, nested) = (harness.record("top"), harness.record("nested"));
    assert_eq!(harness.ids().len(), 2);
    assert_eq!((&nested.parent_container_id[..], nested.start_is_unknown), ("top", true));
    assert!(harness.records().all(|record| record.end.is_some()), "it was first sent as live");
    // An earlier time would replace the start of a run that the store has.
    assert_eq!(nested.started_at_ms, nested.end.unwrap().at_ms);
    assert_eq!(nested.end.unwrap().at_ms, top.end.unwrap().at_ms);
    assert!(harness.notices.iter().any(|notice| notice.sandbox.ends_with("top/containers/nested")));
    assert!(harness.tracker.runs.is_empty());
}

#[test]
fn a_run_that_ended_before_the_agent_named_its_task_holds_back_the_described_time() {
    let mut harness = Harness::new(CGROUPS);
    harness.write(&[("run/containers/earlier/pid", "")]);
    harness.poll(&[command("other", "earlier")], &[]);
    // The last poll was long ago, and since then a run has come and gone.
    let long_ago = Some(now_ms() - 600_000);
    (harness.tracker.host.state_at_ms, harness.tracker.host.listing_at_ms) = (long_ago, long_ago);
    harness.tracker.described_until_ms = 0;
    let key = harness.tracker.track(Sandbox::new("S0", "f", "looper", "c").unwrap()).unwrap();
    harness.tracker.note_exit(key, Some(now_ms() - 60_000), Some(1));
    harness.advance(3);
    let started_at_ms = harness.record("c").started_at_ms;
    assert!(harness.has_ended("c"));
    assert_eq!(harness.sent.last().unwrap().described_until_ms, started_at_ms);

    let crashed = executor("looper", "c", &[task("t", "looper", "TASK_FAILED", 1.0)]);
    harness.poll(&[command("other", "earlier"), with(crashed, json!({ "completed": true }))], &[]);
    assert!(harness.sent.last().unwrap().described_until_ms > started_at_ms);
    assert_eq!(harness.record("c").tasks[0].task_id, "t");
}

/// An agent whose launches all show as file events, and that was last asked long ago.
fn harness_without_polls() -> Harness {
    let mut harness = Harness::new(CGROUPS);
    harness.write(&[("run/containers/earlier/pid", "")]);
    harness.poll(&[command("other", "earlier")], &[]);
    (harness.tracker.host.state_at_ms, harness.tracker.described_until_ms) = (Some(1), 0);
    harness
}

#[test]
fn the_described_time_passes_no_file_event_that_is_still_on_its_way() {
    let mut harness = harness_without_polls();
    let before = now_ms();
    harness.settle();
    assert!(harness.sent.last().unwrap().described_until_ms >= before);

    harness.make_sandbox("looper", "c");
    let (launched, events_until) = (now_ms(), harness.tracker.events_until_ms);
    assert_eq!(harness.tracker.take_batches(9)[0].described_until_ms, events_until);
    harness.write(&[("run/containers/c/pid", "")]);
    harness.advance(100);
    assert!(harness.sent.last().unwrap().described_until_ms <= launched);
}

#[test]
fn the_described_time_waits_for_a_run_that_left_no_runtime_directory() {
    let mut harness = harness_without_polls();
    harness.tracker.inspect_runtime(&["gone".to_owned()]);
    harness.tracker.drain_events(&harness.events);
    assert_eq!(harness.tracker.take_batches(9)[0].described_until_ms, 1);
}

#[test]
fn the_described_time_waits_for_a_restarting_agent_to_name_a_run() {
    let mut harness = harness_without_polls();
    harness.tracker.track(Sandbox::new("S0", "f", "looper", "c").unwrap());
    harness.poll_with(Err(Problem::Status(404)), Ok(json!([])));
    harness.advance(3);
    assert!(harness.sent.last().unwrap().described_until_ms <= harness.record("c").started_at_ms);
}

#[test]
fn the_described_time_steps_back_with_the_clock() {
    let mut harness = harness_without_polls();
    let ahead = now_ms() + 3_600_000;
    (harness.tracker.host.state_at_ms, harness.tracker.described_until_ms) = (Some(ahead), ahead);
    harness.settle();
    assert!(harness.sent.last().unwrap().described_until_ms <= now_ms());
}

#[test]
fn a_new_sidecar_does_not_report_for_a_restarting_agent_under_a_guessed_host_name() {
    let mut harness = Harness::new(CGROUPS);
    harness.write(&[("work/meta/slaves/S0/slave.info", "")]);
    std::os::unix::fs::symlink(harness.path("work/meta/slaves/S0"), harness.path("work/meta/slaves/latest"))
        .unwrap();
    harness.poll_with(Err(Problem::Unavailable), Ok(json!([])));
    harness.round();
    assert_eq!(harness.tracker.identity().agent_id, "");
    harness.tracker.host.state_failing_since = Instant::now().checked_sub(Duration::from_secs(31));
    harness.round();
    assert_eq!(harness.tracker.identity().agent_id, "S0");
}

#[test]
fn the_host_name_comes_from_the_checkpoint_while_the_agent_gives_no_state() {
    for problem in [Problem::Unavailable, Problem::Status(404), Problem::Forbidden] {
        let mut harness = Harness::new(CGROUPS);
        harness.write(&[("work/meta/slaves/S0/slave.info", "\x09\0\0\0\x0a\x07agent-7")]);
        let (target, link) = (harness.path("work/meta/slaves/S0"), harness.path("work/meta/slaves/latest"));
        std::os::unix::fs::symlink(target, link).unwrap();
        harness.poll_with(Err(problem), Ok(json!([])));
        harness.round();
        let identity = harness.tracker.identity();
        assert_eq!((&*identity.agent_id, &*identity.hostname), ("S0", "agent-7"));
    }
}
