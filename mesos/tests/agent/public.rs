//! Replies of Mesos 0.19 to 1.10 from other projects, in the folder `SIDELIGHT_PUBLIC_DATA`.

use std::path::Path;

use sidelight_mesos::agent::{ExecutorKind, State, parse_containers, parse_tasks};
use sidelight_mesos::http::Problem;
use sidelight_mesos::json::Document;
use sidelight_mesos::resources::MEGABYTE;

fn reply(path: &str) -> Document {
    let folder = sidelight_test_support::required("SIDELIGHT_PUBLIC_DATA");
    crate::read(&Path::new(&folder).join("replies").join(format!("{path}.json")))
}

#[test]
#[ignore = "needs other projects' replies in SIDELIGHT_PUBLIC_DATA"]
fn statistics_of_0_19_join_its_state() {
    let state = reply("mesosphere-backup-mesos-cli/slave_state");
    let state = State::parse(&state).unwrap();
    let containers = parse_containers(&reply("mesosphere-backup-mesos-cli/slave_statistics")).unwrap();
    let (framework, executor) =
        state.executors().find(|(_, run)| run.id == containers[0].executor_id).unwrap();
    assert_eq!((&framework.id, &framework.role[..]), (&containers[0].framework_id, "*"));
    assert_eq!((executor.kind, executor.tasks[0].app()), (ExecutorKind::Command, "/app-215".into()));
    assert_eq!(executor.container_id, "3db4a3e8-52c7-4b3f-8a30-f9cb0dc3d6ba");
    let statistics = containers[0].statistics;
    assert_eq!((statistics.cpu_nanos, statistics.rss_bytes), (Some(82_240_000_000), Some(10_964_992)));
    assert_eq!((statistics.request.cpus, statistics.total_bytes), (Some(0.1), None));
}

#[test]
#[ignore = "needs other projects' replies in SIDELIGHT_PUBLIC_DATA"]
fn the_diamond_pair_is_a_quarter_of_a_core_each() {
    let name = "python-diamond-Diamond/slave_monitor_statistics_cpus_utilisation";
    let first = reply(name);
    let next = parse_containers(&reply(&format!("{name}_next"))).unwrap();
    let steps = parse_containers(&first).unwrap().into_iter().zip(next).map(|(first, next)| {
        let (first, next) = (first.statistics, next.statistics);
        (
            next.cpu_nanos.unwrap() - first.cpu_nanos.unwrap(),
            next.time_ms.unwrap() - first.time_ms.unwrap(),
            next.limits.cpus,
        )
    });
    assert_eq!(
        steps.collect::<Vec<_>>(),
        [(5_000_000_000, 20_000, Some(0.6)), (5_000_000_000, 20_000, Some(1.1))]
    );
}

#[test]
#[ignore = "needs other projects' replies in SIDELIGHT_PUBLIC_DATA"]
fn an_aurora_executor_is_custom_and_its_job_is_the_app() {
    let state = reply("python-diamond-Diamond/mesos_cgroup-state");
    let state = State::parse(&state).unwrap();
    let (_, executor) = state.executors().next().unwrap();
    assert_eq!((executor.kind, executor.resources.cpus), (ExecutorKind::Custom, Some(0.5)));
    assert_eq!(executor.tasks[0].app(), "ROLE/ENVIRONMENT/TASK");
    assert!(state.flags.unwrap().has_cgroup_isolator("cpu"));
}

#[test]
#[ignore = "needs other projects' replies in SIDELIGHT_PUBLIC_DATA"]
fn a_command_executor_of_0_22_holds_its_task_and_the_allowance() {
    let state = reply("DataDog-dd-agent/agent-state");
    let state = State::parse(&state).unwrap();
    let (_, executor) = state.executors().next().unwrap();
    let allowance = executor.resources - executor.tasks[0].resources;
    assert_eq!((allowance.cpus, allowance.memory_bytes), (Some(0.1), Some(32.0 * MEGABYTE)));
    for master in ["DataDog-dd-agent/master-state", "mesosphere-backup-mesos-cli/master_state"] {
        assert_eq!(State::parse(&reply(master)), Err(Problem::WrongDaemon));
    }
}

#[test]
#[ignore = "needs other projects' replies in SIDELIGHT_PUBLIC_DATA"]
fn a_container_without_statistics_or_a_timestamp_keeps_the_rest_of_the_reply() {
    let reply = reply("dcos-dcos-metrics/container-metrics-no-statistics");
    let [first, second] = &parse_containers(&reply).unwrap()[..] else { panic!("two containers") };
    let statistics = first.statistics;
    assert_eq!((statistics.time_ms, statistics.cpu_nanos), (None, Some(530_000_000)));
    assert_eq!((statistics.rss_bytes, statistics.total_bytes), (None, Some(4_476_928)));
    assert_eq!(second.id.as_ref().unwrap().value, "623cd286-0b5e-4d1b-895b-8ca30d1fbe05");
    assert_eq!(second.statistics, Default::default());
}

#[test]
#[ignore = "needs other projects' replies in SIDELIGHT_PUBLIC_DATA"]
fn block_io_is_summed_over_devices_without_the_total() {
    let reply = reply("dcos-dcos-metrics/container-metrics-blkio");
    let statistics = parse_containers(&reply).unwrap()[0].statistics;
    assert_eq!((statistics.io_read_bytes, statistics.io_write_bytes), (Some(567_891), Some(567_892)));
    assert_eq!((statistics.rss_bytes, statistics.cpu_throttled_periods), (Some(435_118_080), Some(2126)));
}

#[test]
#[ignore = "needs other projects' replies in SIDELIGHT_PUBLIC_DATA"]
fn v1_replies_give_requests_limits_and_parents() {
    let empty = reply("dcos-telegraf/get_containers-empty");
    assert_eq!(parse_containers(&empty), Ok(Vec::new()));
    let containers = parse_containers(&reply("dcos-telegraf/get_containers-blkio_throttling")).unwrap();
    let statistics = containers[0].statistics;
    assert_eq!((statistics.request.cpus, statistics.limits.cpus), (Some(4.25), Some(8.25)));
    assert_eq!((statistics.time_ms, statistics.io_read_bytes), (Some(1_388_534_400_000), None));

    let task = parse_tasks(&reply("dcos-telegraf/get_state-nested")).unwrap().remove(0);
    let container = task.container().unwrap();
    assert_eq!((&container.value[..], &container.ancestors[..]), ("abc123", &["xyz123".to_owned()][..]));
    assert_eq!(
        (task.app(), &task.role[..], task.resources.cpus),
        ("/task".into(), "slave_public", Some(0.1))
    );
}
