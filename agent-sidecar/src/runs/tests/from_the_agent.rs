use sidelight_proto::ingest::v1::{RunKind, UsageWelcome};
use sidelight_proto::v1::SampleSource;

use super::*;

#[test]
fn a_reused_task_id_is_a_new_run_whose_counter_is_never_joined_to_the_old() {
    let mut harness = Harness::new(CGROUPS);
    harness.poll(&[command("job", "first")], &[container("job", "first", 1.0, 1.0)]);
    let executors = [failed_command("job", "first", 2.0), command("job", "second")];
    harness.poll(&executors, &[container("job", "second", 3.0, 3.0)]);
    harness.poll(&executors, &[container("job", "second", 3.0, 3.0)]);

    assert_eq!((harness.cpu_ms("first"), harness.cpu_ms("second")), (vec![1000], vec![0, 3000]));
    assert_eq!(harness.samples("first")[0].0, (T0 as i64 + 1) * 1000, "the agent's own timestamp");
    let (first, end) = (harness.record("first"), harness.record("first").end.unwrap());
    assert_eq!((first.source(), &first.tasks[0].state[..]), (SampleSource::AgentApi, "TASK_FAILED"));
    assert_eq!(
        (end.at_ms, end.cpu_nanos, end.cpu_exact),
        ((T0 as i64 + 2) * 1000, Some(1_000_000_000), false)
    );
    assert_eq!(harness.records().filter(|record| record.end.is_some()).count(), 1);
    assert!(!harness.has_ended("second") && !first.start_is_unknown);
}

#[test]
fn a_run_that_was_never_sampled_is_recorded_as_unmeasured() {
    let mut harness = Harness::new(CGROUPS);
    let crashed = with(
        executor("looper", "c", &[task("crash-0", "looper", "TASK_FAILED", 1.0)]),
        json!({ "completed": true }),
    );
    harness.poll(&[crashed], &[]);
    let run = harness.record("c");
    assert_eq!(
        (run.kind(), &run.framework_name[..], &run.tasks[0].task_id[..]),
        (RunKind::Custom, "batch", "crash-0")
    );
    assert_eq!((run.end.unwrap().cpu_nanos, run.allocation.unwrap().cpus), (None, Some(0.6)));
    assert_eq!(harness.notices[0].sandbox, PathBuf::from("slaves/S0/frameworks/f/executors/looper/runs/c"));
}

#[test]
fn a_failed_empty_or_partial_reply_never_ends_a_run() {
    let mut harness = Harness::new(CGROUPS);
    harness.poll(&[command("web", "c")], &[container("web", "c", 1.0, 1.0)]);
    for (state, containers) in [
        (Err(Problem::Unavailable), Ok(json!([]))),
        (Err(Problem::Status(404)), Err(Problem::Status(404))),
        (Err(Problem::TimedOut(Duration::ZERO)), Err(Problem::TimedOut(Duration::ZERO))),
    ] {
        harness.poll_with(state, containers);
        let described_until = harness.sent.last().unwrap().described_until_ms;
        harness.advance(100);
        let batch = harness.sent.last().unwrap();
        assert_eq!((batch.blind, batch.described_until_ms), (true, described_until));
    }
    harness.poll(&[], &[]);
    harness.advance(30);
    harness.poll(&[command("web", "c")], &[container("web", "c", 400.0, 2.0)]);
    harness.advance(100);
    assert!(!harness.has_ended("c") && !harness.sent.last().unwrap().blind);
    assert_eq!(harness.cpu_ms("c"), [1000, 2000]);
}

#[test]
fn cpu_time_from_before_a_run_was_first_listed_is_kept_and_is_no_spike() {
    let first_samples = |state_before: Reply, executor: Value, cpu_seconds| {
        let mut harness = Harness::new(CGROUPS);
        harness.poll_with(state_before, Ok(json!([container("other", "other", 100.0, 1.0)])));
        harness.poll(&[executor], &[container("web", "c", 101.0, cpu_seconds)]);
        harness.cpu_ms("c")
    };
    let (nameless, whole) = (|| executor("web", "c", &[]), || Ok(state(&[])));
    assert_eq!(first_samples(whole(), nameless(), 5.0), [0, 5000], "it has just begun");
    assert_eq!(first_samples(Err(Problem::Unavailable), nameless(), 5.0), [5000], "the agent was recovering");
    assert_eq!(first_samples(whole(), command("web", "c"), 5.0), [5000], "its task is older");
    assert_eq!(first_samples(whole(), nameless(), 9000.0), [9_000_000], "its counter is older");
}

#[test]
fn the_404s_of_an_agent_that_has_just_started_are_not_blamed_on_the_address() {
    let mut harness = Harness::new(CGROUPS);
    harness.poll_with(Err(Problem::Status(404)), Err(Problem::Status(404)));
    let early = harness.tracker.findings(Duration::from_secs(3600));
    assert!(early.iter().all(|finding| finding.code != "wrong-agent-address"));
    assert!(harness.finding("wrong-agent-address").is_some(), "they are once they have lasted");
}

#[test]
fn a_run_ends_when_it_stays_away_or_the_agent_comes_back_without_it() {
    let mut harness = Harness::new(CGROUPS);
    harness.poll(&[command("a", "stays-away"), command("b", "lost")], &[]);
    harness.poll(&[command("b", "lost")], &[]);
    harness.advance(61);
    assert!(harness.has_ended("stays-away") && !harness.has_ended("lost"));
    harness.poll_with(Ok(with(state(&[]), json!({ "id": "S1", "start_time": T0 + 99.0 }))), Ok(json!([])));
    assert!(harness.has_ended("lost"));
    assert_eq!(
        (&harness.tracker.identity().agent_id[..], &harness.tracker.host.info.previous_agent_ids[..]),
        ("S1", &["S0".into()][..])
    );
}

#[test]
fn a_run_that_acls_hide_stays_live_and_is_reported_even_across_a_restart_of_the_agent() {
    let mut harness = Harness::new(CGROUPS);
    let mut shown = state(&[command("web", "c")]);
    shown["frameworks"][0]["checkpoint"] = true.into();
    harness.poll_with(Ok(shown.clone()), Ok(json!([container("web", "c", 1.0, 1.0)])));
    harness.restart(|_| ());

    harness.flags = harness.flags.take().map(|flags| with(flags, json!({ "acls": "permissive: false" })));
    let restarted = json!({ "start_time": T0 + 9.0 });
    harness.poll_with(Ok(with(state(&[]), restarted.clone())), Ok(json!([])));
    harness.advance(3600);
    assert!(!harness.has_ended("c"));
    assert!(harness.finding("hidden-containers").unwrap().contains("--acls"));

    harness.poll_with(Ok(with(shown, restarted)), Ok(json!([container("web", "c", 3600.0, 2.0)])));
    assert_eq!((harness.cpu_ms("c"), harness.finding("hidden-containers")), (vec![1000, 2000], None));
}

#[test]
fn under_acls_a_missing_run_ends_when_something_else_shows_that_it_has() {
    let mut harness = Harness::new(CGROUPS);
    harness.flags = None;
    harness.poll(&[command("a", "replaced"), command("b", "not-checkpointed")], &[]);
    harness.poll(&[executor("a", "later", &[task("a", "", "TASK_RUNNING", 5.0)])], &[]);
    harness.advance(61);
    assert!(harness.has_ended("replaced") && !harness.has_ended("not-checkpointed"));
    harness.poll_with(Ok(with(state(&[]), json!({ "start_time": T0 + 99.0 }))), Ok(json!([])));
    assert!(harness.has_ended("not-checkpointed"));
}

#[test]
fn a_missing_figure_is_unknown_and_an_impossible_one_is_counted() {
    let mut harness = Harness::new(CGROUPS);
    let bare = json!({ "framework_id": "f", "executor_id": "web", "container_id": "c", "statistics": { "timestamp": T0 + 2.0 } });
    let absurd = with(
        container("web", "c", 3.0, 1e6),
        json!({ "statistics": { "mem_rss_bytes": 1e18, "mem_total_bytes": 7 } }),
    );
    for entry in [container("web", "c", 1.0, 5.0), bare, absurd, container("web", "c", 4.0, 6.0)] {
        harness.poll(&[command("web", "c")], &[entry]);
    }
    assert_eq!(harness.cpu_ms("c"), [5000, 6000]);
    let memory: Vec<_> =
        harness.samples("c").iter().map(|(_, sample)| (sample.rss_bytes, sample.total_bytes)).collect();
    assert_eq!(memory, [(None, None), (None, Some(7)), (None, None)]);
    assert_eq!(harness.record("c").rejected_readings, 2);
    assert!(harness.finding("rejected-readings").unwrap().starts_with("2 readings"));
}

#[test]
fn rss_far_above_the_total_or_the_machines_memory_is_left_out_and_counted() {
    let mut harness = Harness::new(CGROUPS);
    fs::write(harness.path("proc/meminfo"), "MemTotal:  8388608 kB\n").unwrap();
    harness.restart(|_| ());
    let offering = with(state(&[command("web", "c")]), json!({ "resources": { "mem": 1024 } }));
    let megabytes = [(101.0, Some(100.0)), (400.0, Some(4.0)), (6000.0, None), (20_000.0, None)];
    for (second, (rss, total)) in megabytes.into_iter().enumerate() {
        let memory = json!({ "mem_rss_bytes": rss * MB, "mem_total_bytes": total.map(|total| total * MB) });
        let entry = with(container("web", "c", second as f64, 1.0), json!({ "statistics": memory }));
        harness.poll_with(Ok(offering.clone()), Ok(json!([entry])));
    }
    let rss: Vec<_> = harness.samples("c").iter().map(|(_, sample)| sample.rss_bytes).collect();
    assert_eq!(rss, [Some(101 << 20), None, Some(6000 << 20), None]);
    assert_eq!(harness.record("c").rejected_readings, 2);
}

#[test]
fn statistics_without_a_timestamp_get_ours_and_a_finding() {
    let mut harness = Harness::new(CGROUPS);
    let before = now_ms();
    harness.poll(
        &[command("web", "c")],
        &[with(container("web", "c", 0.0, 1.0), json!({ "statistics": { "timestamp": null } }))],
    );
    assert!((before..=now_ms()).contains(&harness.samples("c")[0].0));
    assert!(harness.finding("no-timestamps").is_some() && harness.finding("clock-skew").is_none());
}

#[test]
fn a_clock_that_steps_back_loses_no_cpu_time_and_skew_is_reported() {
    let mut harness = Harness::new(CGROUPS);
    for (seconds, cpu) in [(3600.0, 1.0), (1.0, 2.0), (2.0, 3.0)] {
        harness.poll(&[command("web", "c")], &[container("web", "c", seconds, cpu)]);
    }
    assert_eq!(harness.cpu_ms("c"), [1000, 2000, 3000]);
    assert!(harness.finding("clock-skew").unwrap().contains("days behind"));
}

#[test]
fn a_falling_posix_counter_carries_on_across_a_restart_of_the_sidecar() {
    let mut harness = Harness::new(POSIX);
    for (seconds, cpu) in [(1.0, 1.2), (2.0, 0.2)] {
        harness.poll(&[command("job", "c")], &[container("job", "c", seconds, cpu)]);
    }
    assert!(harness.tracker.must_save);
    harness.restart(|_| ());
    harness.poll(&[command("job", "c")], &[container("job", "c", 3.0, 0.5)]);
    assert_eq!(harness.cpu_ms("c"), [1200, 1200, 1500]);
    assert!(harness.finding("no-cgroup-isolators").unwrap().contains("--isolation=cgroups/cpu,cgroups/mem"));
}

#[test]
fn running_containers_with_no_figures_are_counted_in_a_finding() {
    let mut harness = Harness::new(CGROUPS);
    let executors: Vec<_> =
        (0..10).map(|number| command(&format!("t{number}"), &format!("c{number}"))).collect();
    harness.poll(&executors, &[]);
    let finding = harness.finding("containers-unmeasured").unwrap();
    assert!(finding.starts_with("10 running, 0 measured") && finding.contains("pid namespace"), "{finding}");
    assert!(harness.finding("unreadable-work-dir").is_some(), "no sandbox is where the agent says");
}

#[test]
fn a_custom_executors_tasks_share_one_run_and_only_news_is_sent() {
    let mut harness = Harness::new(CGROUPS);
    let running = |id| task(id, "shared", "TASK_RUNNING", 0.0);
    for tasks in
        [vec![running("a"), running("b")], vec![task("a", "shared", "TASK_FINISHED", 5.0), running("b")]]
    {
        harness.poll(&[executor("shared", "c", &tasks)], &[]);
        harness.poll(&[executor("shared", "c", &tasks)], &[]);
    }
    let sent: Vec<_> =
        harness.records().map(|record| (record.tasks.len(), record.allocation.unwrap().cpus)).collect();
    assert_eq!(sent, [(2, Some(1.1)), (1, Some(0.6))]);
    assert_eq!(harness.notices.last().unwrap().record.tasks.len(), 2);
}

#[test]
fn a_task_groups_tasks_are_nested_runs_and_only_those_with_cgroups_have_samples() {
    let mut harness = Harness::new(CGROUPS);
    let own = with(
        nested_task("own", "pod", "n1", "top"),
        json!({ "container": { "linux_info": { "share_cgroups": false } } }),
    );
    let pod = with(
        executor("pod", "top", &[own, nested_task("sharing", "pod", "n2", "top")]),
        json!({ "type": "DEFAULT" }),
    );
    let nested = |id, statistics| json!({ "container_status": { "container_id": { "value": id, "parent": { "value": "top" } } }, "statistics": statistics });
    let containers = [
        nested("n1", container("", "", 1.0, 2.0)["statistics"].clone()),
        nested("n2", json!({ "timestamp": T0 + 1.0, "cpus_limit": 0.5 })),
        nested("check-1", json!({})),
        container("pod", "top", 1.0, 3.0),
    ];
    harness.poll(std::slice::from_ref(&pod), &containers);

    assert_eq!(
        (harness.cpu_ms("top"), harness.cpu_ms("n1"), harness.samples("n2")),
        (vec![3000], vec![2000], vec![])
    );
    assert_eq!((harness.ids().len(), harness.record("top").tasks.len()), (3, 0));
    let run = harness.record("n1");
    assert_eq!(
        (&run.parent_container_id[..], &run.framework_id[..], &run.tasks[0].task_id[..]),
        ("top", "f", "own")
    );
    let limit = |id| harness.record(id).allocation.unwrap().memory_limit_bytes;
    assert_eq!((limit("n1"), limit("n2")), (Some(128.0 * MB), None));
    assert!(harness.notices.iter().any(|notice| notice.sandbox.ends_with("runs/top/containers/n2")));

    harness.poll(&[with(pod, json!({ "completed": true }))], &[]);
    harness.advance(3);
    assert!(["top", "n1", "n2"].iter().all(|id| harness.has_ended(id)));
}

fn without_id(executor: &str, seconds: f64, cpu_seconds: f64) -> Value {
    let statistics = json!({ "cpus_limit": 0.6, "mem_limit_bytes": 160.0 * MB });
    let more = json!({ "container_id": null, "executor_name": "Command Executor (Task: web)", "statistics": statistics });
    with(container(executor, "", seconds, cpu_seconds), more)
}

#[test]
fn statistics_alone_give_runs_that_last_until_their_counter_restarts() {
    let mut harness = Harness::new("");
    (harness.flags, harness.listing) = (None, Listing::Statistics);
    let poll = |harness: &mut Harness, seconds, cpu| {
        harness.poll_with(Err(Problem::Status(404)), Ok(json!([without_id("web", seconds, cpu)])))
    };
    poll(&mut harness, 0.0, 100.0);
    harness.restart(|_| ());
    poll(&mut harness, 20.0, 105.0);
    poll(&mut harness, 40.0, 2.0);

    let [first, second] = &harness.ids()[..] else { panic!("{:?}", harness.ids()) };
    assert_eq!((harness.cpu_ms(first), harness.cpu_ms(second)), (vec![100_000, 105_000], vec![0, 2000]));
    assert!(harness.has_ended(first) && !harness.has_ended(second));
    assert!(harness.record(first).start_is_unknown);
    assert_eq!(harness.record(first).agent_id, "unidentified-state");
    let (run, allocation) = (harness.record(first), harness.record(first).allocation.unwrap());
    assert_eq!(
        (&run.tasks[0].task_id[..], allocation.cpus, allocation.cpu_limit),
        ("web", Some(0.5), Some(0.6))
    );
    assert_eq!(harness.tracker.identity().agent_id, "unidentified-state");
    assert!(harness.finding("no-agent-state").is_some() && harness.finding("statistics-only").is_some());
}

#[test]
fn every_record_names_its_agent_even_if_the_state_is_late_or_refused() {
    for (problem, agent_id) in [(Problem::Unavailable, "S0"), (Problem::Forbidden, "unidentified-state")] {
        let mut harness = Harness::new(CGROUPS);
        harness.poll_with(Err(problem), Ok(json!([container("web", "c", 1.0, 1.0)])));
        harness.poll(&[command("web", "c")], &[container("web", "c", 2.0, 2.0)]);
        let named: HashSet<_> = harness.records().map(|record| &record.agent_id[..]).collect();
        assert_eq!(named, [agent_id].into());
    }
}

#[test]
fn statistics_that_could_be_either_of_two_runs_are_left_out() {
    let mut harness = Harness::new(CGROUPS);
    harness.listing = Listing::Statistics;
    harness.poll(&[command("web", "old")], &[without_id("web", 1.0, 1.0)]);
    let both = [failed_command("web", "old", 2.0), command("web", "new")];
    harness.poll(&both, &[without_id("web", 2.0, 1.5)]);
    harness.poll(&both, &[without_id("web", 3.0, 3.0)]);
    assert_eq!(
        (harness.ids().len(), harness.cpu_ms("old"), harness.cpu_ms("new")),
        (2, vec![1000], vec![3000])
    );
}

#[test]
fn runs_that_the_store_takes_for_live_are_ended_if_they_are_gone() {
    let mut harness = Harness::new(CGROUPS);
    let live_container_ids = vec!["gone".into(), "here".into()];
    harness.tracker.apply_welcome(UsageWelcome { live_container_ids, ..UsageWelcome::default() }, true);
    harness.poll_with(Err(Problem::Unavailable), Ok(json!([])));
    assert!(harness.ids().is_empty(), "a recovering agent cannot tell");
    harness.poll(&[command("web", "here")], &[]);
    harness.settle();
    assert!(harness.has_ended("gone") && !harness.has_ended("here"));
}

#[test]
fn output_reconnects_too_for_a_run_whose_end_the_store_has_yet_to_get() {
    let mut harness = Harness::new(CGROUPS);
    harness.poll(&[failed_command("job", "ended", 1.0)], &[]);
    let live_container_ids = vec!["ended".into()];
    harness.tracker.apply_welcome(UsageWelcome { live_container_ids, ..UsageWelcome::default() }, true);
    harness.poll(&[], &[]);
    harness.until(|harness| harness.tracker.history.orphans.is_empty());
    assert!(harness.tracker.history.has_ended_orphan);
}

#[test]
fn a_hello_has_live_runs_and_only_the_ended_ones_that_have_left_the_spool() {
    let mut harness = Harness::new(CGROUPS);
    harness.poll(&[failed_command("job", "ended", 1.0), command("web", "live")], &[]);
    let mut ids = |spooled_from| {
        harness.tracker.hello_runs(spooled_from).into_iter().map(|run| run.container_id).collect::<Vec<_>>()
    };
    assert_eq!(ids(1), ["live"]);
    assert_eq!(ids(2), ["live", "ended"]);
}

#[test]
fn a_run_whose_real_id_turns_up_is_not_charged_twice() {
    let mut harness = Harness::new("");
    (harness.flags, harness.listing) = (None, Listing::Statistics);
    for (seconds, cpu) in [(10.0, 100.0), (20.0, 105.0)] {
        harness.poll_with(Err(Problem::Status(404)), Ok(json!([without_id("web", seconds, cpu)])));
    }
    for (seconds, cpu) in [(30.0, 107.0), (40.0, 110.0), (50.0, 111.0)] {
        harness.poll(&[command("web", "c")], &[without_id("web", seconds, cpu)]);
    }
    let [made_up, real] = &harness.ids()[..] else { panic!("{:?}", harness.ids()) };
    assert!(harness.has_ended(made_up) && real == "c");
    assert_eq!((harness.cpu_ms(made_up), harness.cpu_ms(real)), (vec![100_000, 105_000], vec![5000, 6000]));
}

#[test]
fn an_agent_that_is_back_is_not_called_unreachable_until_its_containers_are_next_asked_for() {
    let mut harness = Harness::new(CGROUPS);
    let away = || Err(Problem::Unreachable("refused".into()));
    harness.poll_with(away(), away());
    assert!(harness.finding("agent-unreachable").is_some());
    harness.poll_for(Ok(state(&[])), None);
    assert_eq!(harness.finding("agent-unreachable"), None);
}

#[test]
fn every_task_of_a_large_executor_is_reported_and_a_finding_tells_of_any_beyond_the_limit() {
    let mut harness = Harness::new(CGROUPS);
    for (count, reported) in [(1500, 1500), (10_001, 10_000)] {
        harness.poll_tasks(count, "TASK_RUNNING");
        assert_eq!(harness.records().map(|record| record.tasks.len()).sum::<usize>(), reported);
        assert_eq!(harness.finding("too-many-tasks").is_some(), count > reported);
    }
    assert!(harness.records().all(|record| record.tasks.len() <= 1000));
}

#[test]
fn no_ended_task_is_forgotten_before_it_has_been_reported() {
    let mut harness = Harness::new(CGROUPS);
    harness.poll_tasks(1500, "TASK_FINISHED");
    assert_eq!(harness.records().map(|record| record.tasks.len()).sum::<usize>(), 1500);
}

#[test]
fn reported_tasks_that_have_ended_make_room_for_new_ones() {
    let mut harness = Harness::new(CGROUPS);
    harness.poll_tasks(1000, "TASK_FINISHED");
    harness.poll(&[executor("big", "c", &[task("new", "big", "TASK_RUNNING", 5.0)])], &[]);
    let tasks = &harness.tracker.runs[&run_key("c")].record.tasks;
    assert_eq!((tasks.len(), &tasks[0].task_id[..], &tasks[999].task_id[..]), (1000, "t1", "new"));
}

#[test]
fn the_ledger_is_saved_as_soon_as_a_nested_run_is_found() {
    let mut harness = Harness::new(CGROUPS);
    let pod = |tasks: &[Value]| [with(executor("pod", "top", tasks), json!({ "type": "DEFAULT" }))];
    harness.poll(&pod(&[]), &[]);
    assert!(!harness.tracker.must_save, "a scan can find a top-level run again");
    harness.poll(&pod(&[nested_task("t", "pod", "nested", "top")]), &[]);
    assert!(harness.tracker.must_save);

    // After a reboot, neither the agent nor the runtime directory knows of it.
    harness.restart(|_| ());
    harness.poll_with(Ok(with(state(&[]), json!({ "start_time": T0 + 99.0 }))), Ok(json!([])));
    let is_its_end = |notice: &RunNotice| {
        notice.sandbox.ends_with("runs/top/containers/nested") && notice.record.end.is_some()
    };
    assert!(harness.notices.iter().any(is_its_end));
}

#[test]
fn a_host_name_that_was_assumed_is_remembered_once_the_agent_gives_its_own() {
    let named = || Ok(with(state(&[]), json!({ "hostname": "agent-7" })));
    let mut harness = Harness::new(CGROUPS);
    harness.poll_with(named(), Ok(json!([])));
    assert_eq!(harness.tracker.host.assumed_hostname(), "");

    let mut harness = Harness::new(CGROUPS);
    harness.poll_with(Err(Problem::Forbidden), Ok(json!([container("web", "c", 1.0, 1.0)])));
    let assumed = harness.tracker.identity().hostname;
    harness.restart(|_| {});
    harness.poll_with(named(), Ok(json!([])));
    assert_eq!(harness.tracker.identity().hostname, "agent-7");
    assert_eq!(harness.tracker.host.assumed_hostname(), assumed);
    harness.tracker.host.info.assumed_hostname = "the-machine-of-the-image".into();
    assert_eq!(harness.tracker.host.assumed_hostname(), "");
}
