use sidelight_proto::ingest::v1::Allocation;

use super::*;

const NONE: f64 = f64::INFINITY;

/// Allocated cpus and MB, then their limits, where `NONE` is known to be unlimited.
fn figures(allocation: Allocation) -> [Option<f64>; 4] {
    let limit = |limit: Option<f64>, unlimited: bool| limit.or(unlimited.then_some(NONE));
    let memory_limit = limit(allocation.memory_limit_bytes, allocation.memory_unlimited);
    let cpu_limit = limit(allocation.cpu_limit, allocation.cpu_unlimited);
    [
        allocation.cpus,
        allocation.memory_bytes.map(|bytes| bytes / MB),
        cpu_limit,
        memory_limit.map(|bytes| bytes / MB),
    ]
}

#[test]
fn a_command_task_is_charged_without_the_allowance_and_limited_as_the_agent_enforces() {
    let (cfs, docker) =
        (json!({ "cgroups_enable_cfs": "true" }), json!({ "container": { "type": "DOCKER" } }));
    let limits = |cpus: Value, mem: Value| json!({ "limits": { "cpus": cpus, "mem": mem } });
    for (isolation, flags, version, more, cpu_limit, memory_limit) in [
        (POSIX, json!({}), "1.11.0", json!({}), NONE, NONE),
        (CGROUPS, json!({}), "1.9.0", json!({}), NONE, 160.0),
        (CGROUPS, cfs.clone(), "1.9.0", json!({}), 0.6, 160.0),
        ("cgroups/all", cfs.clone(), "1.11.0", json!({}), 0.6, 160.0),
        (CGROUPS, json!({}), "1.11.0", limits(json!(2), json!(256)), 2.1, 288.0),
        (CGROUPS, cfs.clone(), "1.11.0", limits(json!("Infinity"), json!("Infinity")), NONE, NONE),
        (POSIX, cfs.clone(), "1.9.0", docker.clone(), 0.6, 160.0),
        (POSIX, cfs.clone(), "1.10.0", docker.clone(), 0.5, 128.0),
    ] {
        let mut harness = Harness::new(isolation);
        harness.flags = harness.flags.take().map(|known| with(known, flags));
        let executor = executor("web", "c", &[with(task("web", "", "TASK_RUNNING", 0.0), more.clone())]);
        harness.poll_with(Ok(with(state(&[executor]), json!({ "version": version }))), Ok(json!([])));
        let expected = [0.5, 128.0, cpu_limit, memory_limit].map(Some);
        assert_eq!(
            figures(harness.record("c").allocation.unwrap()),
            expected,
            "{isolation} {version} {more}"
        );
    }
}

fn stating(statistics: Value) -> Value {
    with(
        container("web", "c", 1.0, 1.0),
        json!({ "executor_name": "Command Executor (Task: web)", "statistics": statistics }),
    )
}

#[test]
fn statistics_alone_give_the_request_before_and_after_1_10() {
    let new =
        json!({ "cpus_soft_limit": 0.6, "mem_soft_limit_bytes": 160.0 * MB, "mem_limit_bytes": 288.0 * MB });
    for (statistics, expected) in [
        (
            json!({ "cpus_limit": 0.6, "mem_limit_bytes": 160.0 * MB }),
            [Some(0.5), Some(128.0), Some(0.6), Some(160.0)],
        ),
        (new, [Some(0.5), Some(128.0), None, Some(288.0)]),
        (json!({ "cpus_limit": 0.1, "mem_limit_bytes": 16.0 * MB }), [0.1, 16.0, 0.1, 16.0].map(Some)),
    ] {
        let mut harness = Harness::new("");
        harness.flags = None;
        harness.poll_with(Err(Problem::Forbidden), Ok(json!([stating(statistics)])));
        assert_eq!(figures(harness.record("c").allocation.unwrap()), expected);
    }
}

#[test]
fn a_command_task_keeps_its_allocation_in_its_last_second() {
    for (has_state, has_flags) in [(true, true), (true, false), (false, false)] {
        let mut harness = Harness::new(CGROUPS);
        harness.flags = harness
            .flags
            .take()
            .filter(|_| has_flags)
            .map(|flags| with(flags, json!({ "cgroups_enable_cfs": "true" })));
        let shrunk = executor("web", "c", &[task("web", "", "TASK_FINISHED", 5.0)]);
        for (executor, cpus, megabytes) in [(command("web", "c"), 0.6, 160.0), (shrunk, 0.1, 32.0)] {
            let state = if has_state { Ok(state(&[executor])) } else { Err(Problem::Forbidden) };
            harness.poll_with(
                state,
                Ok(json!([stating(json!({ "cpus_limit": cpus, "mem_limit_bytes": megabytes * MB }))])),
            );
        }
        let sent: Vec<_> = harness.records().filter_map(|record| record.allocation).map(figures).collect();
        assert_eq!(sent, [[0.5, 128.0, 0.6, 160.0].map(Some)], "state {has_state}, flags {has_flags}");
    }
}

#[test]
fn a_custom_executor_that_crashes_keeps_the_allocation_of_its_last_tasks() {
    let mut harness = Harness::new(CGROUPS);
    let earlier = task("earlier", "e", "TASK_FINISHED", 1.0);
    let crashed = |id| {
        with(
            executor("e", id, &[earlier.clone(), task("t", "e", "TASK_FAILED", 9.0)]),
            json!({ "completed": true }),
        )
    };
    harness.poll(&[executor("e", "seen", &[task("t", "e", "TASK_RUNNING", 5.0)])], &[]);
    harness.poll(&[crashed("seen"), crashed("unseen")], &[]);
    let sent: Vec<_> = harness
        .records()
        .filter_map(|record| Some((&record.container_id[..], record.allocation?.cpus?)))
        .collect();
    assert_eq!(sent, [("seen", 0.6), ("unseen", 0.6)]);
}
