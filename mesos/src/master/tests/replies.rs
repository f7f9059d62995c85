use serde_json::json;

use super::*;
use crate::http::Problem;
use crate::master::recordio::Decoder;
use crate::master::zookeeper;

const RECORDED_AGENTS: [(&str, (f64, f64)); 2] =
    [("agent-cgroups", (2.2, 640.0)), ("agent-posix", (1.0, 256.0))];
const RECORDED_FRAMEWORKS: [(&str, usize, (f64, f64)); 2] =
    [("services", 6, (2.2, 640.0)), ("batch jobs", 2, (1.0, 256.0))];

fn public(path: &str) -> Vec<u8> {
    let folder = sidelight_test_support::required("SIDELIGHT_PUBLIC_DATA");
    std::fs::read(std::path::Path::new(&folder).join("replies").join(path)).unwrap()
}

fn recorded_events() -> impl Iterator<Item = Event> {
    let mut decoder = Decoder::new(1 << 20);
    decoder.push(recorded("master/subscribe.recordio"));
    std::iter::from_fn(move || decoder.next_record().unwrap()).map(|record| event(&record))
}

fn apply_lines(lines: &[u8]) -> View {
    let mut view = View::default();
    for line in lines.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()) {
        assert_ne!(event(line), Event::Other);
        view.apply(event(line));
    }
    view
}

fn apply(view: &mut View, record: serde_json::Value) -> crate::master::Changes {
    view.apply(event(record.to_string().as_bytes()))
}

#[test]
fn both_apis_describe_the_recorded_cluster_alike() {
    for path in ["master/state.json", "master/get-state.json"] {
        let view = view(snapshot(recorded(path)));
        assert_eq!(agents(&view), RECORDED_AGENTS);
        assert_eq!(frameworks(&view), RECORDED_FRAMEWORKS);
        let roles: Vec<_> = view.frameworks().values().map(|entry| entry.roles.join(",")).collect();
        assert_eq!(roles, ["web", "analytics/etl"]);
        let agent = view.agents().values().next().unwrap();
        assert_eq!(amounts(agent.capacity), (8.0, 8192.0));
        assert_eq!((agent.capacity.gpus, agent.allocated.disk_bytes), (Some(0.0), Some(64.0 * MEGABYTE)));
        assert_eq!(json!(agent.attributes), json!({"rack": "106", "zone": "eu-1"}));
        assert_eq!((agent.active, agent.version.as_str()), (true, "1.12.0"));
    }
}

#[test]
fn the_recorded_partial_replies_agree_with_the_whole_state() {
    assert_eq!(agents(&view(snapshot(recorded("master/slaves.json")))), RECORDED_AGENTS);
    assert_eq!(frameworks(&view(snapshot(recorded("master/frameworks.json")))), RECORDED_FRAMEWORKS);
    let tasks = snapshot(recorded("master/tasks.json")).tasks;
    assert_eq!((tasks.len(), tasks.iter().filter(|task| task.has_ended()).count()), (10, 2));
    let summary = view(snapshot(recorded("frames/02/master/state-summary.json")));
    assert_eq!((summary.cluster_name(), agents(&summary)), ("recorded", RECORDED_AGENTS.to_vec()));
}

#[test]
fn the_recorded_stream_gives_every_ending_and_the_summary_adds_the_executors() {
    let mut view = View::default();
    let changes: Vec<_> = recorded_events().flat_map(|event| view.apply(event).tasks).collect();
    let endings = |id: &str| -> Vec<_> {
        let tasks = changes.iter().filter(|task| task.id == id);
        tasks.filter_map(|task| task.ending().map(|end| (end, task.container().is_some()))).collect()
    };
    assert_eq!(changes.iter().filter(|task| task.ending().is_some()).count(), 17);
    assert_eq!(
        endings("retried").iter().map(|(end, _)| end.exit_code()).collect::<Vec<_>>(),
        [Some(3), Some(0)]
    );
    // The last status of a task that is killed at its limit names no container, but earlier ones do.
    let (oom, has_container) = endings("oom")[0];
    assert_eq!((oom.reason.as_str(), has_container), ("REASON_CONTAINER_LIMITATION_MEMORY", true));
    assert_eq!(frameworks(&view), [("services", 3, (1.3, 320.0)), ("batch jobs", 0, (0.0, 0.0))]);

    view.correct(snapshot(recorded("frames/14/master/state-summary.json")));
    assert_eq!(agents(&view), [("agent-cgroups", (1.4, 384.0)), ("agent-posix", (0.0, 0.0))]);
    assert_eq!(view.frameworks().values().next().unwrap().roles, ["web"]);
}

#[test]
fn the_lowest_recorded_zookeeper_node_leads() {
    let nodes = Document::parse(recorded("master/zookeeper-nodes.json")).unwrap();
    let nodes = nodes.root().object();
    let names = nodes.fields().map(|(name, _)| name.to_owned()).chain(["log_replicas".to_owned()]);
    let info = nodes.text(&zookeeper::leading_node(names).unwrap());
    let addresses: Vec<_> =
        zookeeper::leader_addresses(info.as_bytes()).unwrap().iter().map(|a| a.url("")).collect();
    assert_eq!(addresses, ["http://master-1:5050", "http://127.0.0.1:5050"]);
}

#[test]
#[ignore = "needs other projects' replies in SIDELIGHT_PUBLIC_DATA"]
fn old_masters_have_their_allocations_added_up_from_tasks() {
    let reply = public("mesosphere-backup-mesos-cli/master_state.json");
    assert_eq!(snapshot(&reply).tasks.iter().filter(|task| task.has_ended()).count(), 13);
    let old = view(snapshot(&reply));
    assert_eq!(agents(&old), [("10.141.141.10", (0.2, 32.0)), ("10.141.141.10", (0.0, 0.0))]);
    assert_eq!(frameworks(&old), [("marathon-0.6.0-SNAPSHOT", 2, (0.2, 32.0))]);
    assert!(old.agents().values().all(|agent| agent.active && amounts(agent.capacity) == (2.0, 1000.0)));

    let old = view(snapshot(&public("DataDog-dd-agent/master-state.json")));
    assert_eq!((old.cluster_name(), agents(&old)), ("datadog-test", vec![("localhost", (1.0, 100.0))]));
    assert_eq!(frameworks(&old), [("marathon", 1, (1.0, 100.0))]);
}

#[test]
#[ignore = "needs other projects' replies in SIDELIGHT_PUBLIC_DATA"]
fn replies_and_streams_of_dcos_masters_are_read() {
    let reply = public("dcos-dcos-net/unhealthy.json");
    let unhealthy = view(snapshot(&reply));
    assert_eq!(frameworks(&unhealthy), [("marathon", 1, (0.1, 128.0)), ("metronome", 0, (0.0, 0.0))]);
    let allocations = |view: &View| agents(view).into_iter().map(|(_, amounts)| amounts).collect::<Vec<_>>();
    assert_eq!(allocations(&unhealthy), [(0.1, 128.0)]);

    let overlay = apply_lines(&public("dcos-dcos-net/hello-overlay.json"));
    let expected =
        [("metronome", 0, (0.0, 0.0)), ("marathon", 1, (0.5, 1024.0)), ("hello-world", 3, (0.3, 756.0))];
    assert_eq!(frameworks(&overlay), expected);
    assert_eq!(allocations(&overlay), [(0.0, 0.0), (0.8, 1780.0)]);

    let pod = apply_lines(&public("dcos-dcos-net/pod-tasks.json"));
    assert_eq!(frameworks(&pod), [("marathon", 1, (0.1, 128.0)), ("metronome", 0, (0.0, 0.0))]);
}

#[test]
fn a_reply_that_is_not_a_leaders_state_is_not_taken_for_an_empty_cluster() {
    for (reply, problem) in [
        (json!({"pid": "slave(1)@a:5051", "frameworks": []}), Problem::WrongDaemon),
        (json!({"master/uptime_secs": 1}), Problem::NotMesos),
        (json!({"pid": "master@a:1", "slaves": []}), Problem::Unavailable),
        (
            json!({"pid": "master@a:1", "leader": "master@b:2", "slaves": []}),
            Problem::Redirected("//b:2".into()),
        ),
    ] {
        assert_eq!(Snapshot::parse(&Document::parse(reply.to_string()).unwrap()), Err(problem));
    }
}

#[test]
fn agents_that_a_new_leader_waits_for_keep_their_tasks() {
    let mut view = view(snapshot(recorded("master/get-state.json")));
    let infos: Vec<_> = view.agents().keys().map(|id| json!({"id": {"value": id}})).collect();
    let elected = json!({"type": "SUBSCRIBED", "subscribed": {"get_state": {"get_agents": {"recovered_agents": infos}}}});
    assert_eq!(apply(&mut view, elected), Default::default());
    view.correct(snapshot(br#"{"slaves": [], "frameworks": []}"#));
    assert_eq!((agents(&view), frameworks(&view)), (RECORDED_AGENTS.to_vec(), RECORDED_FRAMEWORKS.to_vec()));
    assert!(view.agents().values().all(|agent| !agent.active));

    apply(&mut view, json!({"type": "SUBSCRIBED"}));
    assert_eq!((agents(&view), frameworks(&view)), (vec![], vec![]));
}

#[test]
fn an_unreachable_task_frees_its_resources_but_only_removal_ends_an_agent() {
    let mut view = view(snapshot(recorded("master/get-state.json")));
    let (agent, framework) =
        (view.agents().keys().last().unwrap().clone(), view.frameworks().keys().last().unwrap().clone());
    let update = |task: &str, state: &str| {
        let status = json!({"task_id": {"value": task}, "agent_id": {"value": agent}, "state": state});
        json!({"type": "TASK_UPDATED", "task_updated": {"framework_id": {"value": framework}, "status": status, "state": state}})
    };
    for _ in 0..2 {
        assert_eq!(apply(&mut view, update("rotating", "TASK_UNREACHABLE")).removed_agents, [""; 0]);
        assert_eq!(agents(&view)[1], ("agent-posix", (0.5, 128.0)));
    }
    assert_eq!(
        apply(&mut view, update("children", "TASK_GONE_BY_OPERATOR")).removed_agents,
        [agent.as_str()]
    );
    assert_eq!(agents(&view), RECORDED_AGENTS[..1]);
}
