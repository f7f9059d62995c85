//! Compares replies and directories with the recording of a real cluster, in both directions.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use sidelight_demo::{Cluster, Executor, FrameworkInfo, Task};

use crate::support::{Events, cluster_with, get, post, soon, take_record, until};

/// Keys of the recording that come from features the stand-in lacks, or from calls that this test does not make.
const ONLY_REAL: [&str; 10] = [
    "limits",
    "limitation",
    "tasks[].container",
    "task.container",
    "attributes.rack",
    "attributes.zone",
    "agent_info.attributes",
    "offers",
    "offered_resources.ports",
    "offered_resources[]",
];

/// A name, our replies, the real ones, and the paths that may differ.
type Case = (&'static str, Vec<Value>, Vec<Value>, &'static [&'static str]);

/// The JSON types seen at each path, such as `.frameworks[].id`.
#[derive(Default)]
struct Shape(BTreeMap<String, BTreeSet<&'static str>>);

impl Shape {
    fn of<'a>(values: impl IntoIterator<Item = &'a Value>) -> Self {
        let mut shape = Self::default();
        values.into_iter().for_each(|value| shape.add(String::new(), value));
        shape
    }

    fn add(&mut self, path: String, value: &Value) {
        let kind = match value {
            Value::Null => "null",
            Value::Bool(_) => "bool",
            Value::Number(number) if number.is_f64() => "double",
            Value::Number(_) => "integer",
            Value::String(_) => "string",
            Value::Array(items) => {
                items.iter().for_each(|item| self.add(format!("{path}[]"), item));
                "array"
            }
            Value::Object(fields) => {
                // A live task and a completed one share a model, as do executors and frameworks.
                let model = |key: &str| key.replace("completed_", "").replace("launched_", "");
                fields.iter().for_each(|(key, field)| self.add(format!("{path}.{}", model(key)), field));
                "object"
            }
        };
        self.0.entry(path).or_default().insert(kind);
    }

    fn differences(&self, real: &Self, ignored: &[&str]) -> Vec<String> {
        let paths: BTreeSet<_> = self.0.keys().chain(real.0.keys()).collect();
        let differing = paths.into_iter().filter(|path| self.0.get(*path) != real.0.get(*path));
        let is_ignored = |path: &str| {
            ignored.iter().any(|part| path.contains(part))
                || (!self.0.contains_key(path) && ONLY_REAL.iter().any(|part| path.contains(part)))
        };
        let describe =
            |path: &String| format!("{path}: stand-in {:?}, real {:?}", self.0.get(path), real.0.get(path));
        differing.filter(|path| !is_ignored(path)).map(describe).collect()
    }
}

fn unpack(archive: &Path, into: &Path) {
    tar::Archive::new(flate2::read::GzDecoder::new(fs::File::open(archive).unwrap())).unpack(into).unwrap();
}

fn recording() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    unpack(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/recording.tar.gz"), directory.path());
    directory
}

/// Runs one of everything that ran in the recording, and returns with some of it still running.
async fn populate(cluster: &Cluster) {
    let agent = &cluster.agents()[0];
    let services = cluster.register(FrameworkInfo::new("services").role("web").checkpoint());
    services.launch(agent, Task::new("web", "sleep 600").label("team", "shop"));
    services.launch(agent, Task::new("short", "true"));
    services.launch_group(agent, "pod", vec![Task::new("app", "sleep 600"), Task::new("init", "true")]);
    let batch = cluster.register(FrameworkInfo::new("batch jobs").role("analytics"));
    batch.launch_in(agent, &Executor::new("looper", "exit 1"), Task::new("crash", "true"));
    soon(async {
        services.wait_for_running("web").await;
        services.wait_for_running("app").await;
        services.wait_for_end("init").await;
        batch.wait_for_end("crash").await;
    })
    .await;
    until(|| file_kinds(agent.work_dir()).iter().any(|kind| kind.contains("executor.sentinel"))).await;
}

#[tokio::test]
async fn replies_have_the_keys_and_types_of_real_ones() {
    let recording = recording();
    let read = |path: &str| -> Value {
        serde_json::from_slice(&fs::read(recording.path().join(path)).unwrap()).unwrap()
    };
    let frames =
        |path: &str| (0..15).map(|frame| read(&format!("frames/{frame:02}/{path}"))).collect::<Vec<_>>();
    let (cluster, framework) = cluster_with(|agent| agent.cpus = 8.0).await;
    let (agent, master) = (cluster.agents()[0].url(), cluster.master_url());
    let call =
        async |base: &str, call: Value| post(base, "/api/v1", &call).await.json::<Value>().await.unwrap();

    let mut events = Events::new(post(master, "/api/v1", &json!({ "type": "SUBSCRIBE" })).await);
    assert_eq!(events.next().await["type"], "SUBSCRIBED");
    let no_containers = call(agent, json!({ "type": "GET_CONTAINERS" })).await;
    assert_eq!(no_containers, read("frames/14/agent-posix/get-containers.json"));
    populate(&cluster).await;
    framework.launch(&cluster.agents()[0], Task::new("last", "sleep 600").resources(0.1, 32.0));
    let mut stream = vec![events.next().await];
    while stream.last().unwrap()["task_updated"]["status"]["task_id"]["value"] != "last" {
        stream.push(events.next().await);
    }
    let mut recorded_stream = fs::read(recording.path().join("master/subscribe.recordio")).unwrap();
    let recorded_events = std::iter::from_fn(|| take_record(&mut recorded_stream)).skip(1).collect();

    let both_agents =
        |read: &dyn Fn(&str) -> Vec<Value>| [read("agent-posix"), read("agent-cgroups")].concat();
    let nested = json!({ "type": "GET_CONTAINERS", "get_containers": { "show_nested": true } });
    let mut real_containers = frames("agent-posix/get-containers.json");
    let mut with_nested = read("frames/04/agent-cgroups/get-containers.json");
    for container in with_nested["get_containers"]["containers"].as_array_mut().unwrap() {
        container["resource_statistics"] = json!({});
    }
    real_containers.push(with_nested);
    let get_state = || json!({ "type": "GET_STATE" });
    let cases: [Case; 11] = [
        ("containers", vec![get(agent, "/containers").await], frames("agent-posix/containers.json"), &[]),
        (
            "statistics",
            vec![get(agent, "/monitor/statistics").await],
            frames("agent-posix/monitor-statistics.json"),
            &[],
        ),
        ("GET_CONTAINERS", vec![call(agent, nested).await], real_containers, &[]),
        (
            "agent state",
            vec![get(agent, "/state").await],
            both_agents(&|name| frames(&format!("{name}/state.json"))),
            &[".flags.", "queued_tasks[]"],
        ),
        (
            "agent GET_STATE",
            vec![call(agent, get_state()).await],
            both_agents(&|name| vec![read(&format!("{name}/get-state.json"))]),
            // The only one of the recording was taken before its executor first crashed.
            &["statuses[].reason"],
        ),
        ("master state", vec![get(master, "/state").await], vec![read("master/state.json")], &[".flags."]),
        ("summary", vec![get(master, "/state-summary").await], frames("master/state-summary.json"), &[]),
        ("frameworks", vec![get(master, "/frameworks").await], vec![read("master/frameworks.json")], &[]),
        ("slaves", vec![get(master, "/slaves").await], vec![read("master/slaves.json")], &[]),
        (
            "master GET_STATE",
            vec![call(master, get_state()).await],
            vec![read("master/get-state.json")],
            &["statuses[].reason", "offered_resources"],
        ),
        ("events", stream, recorded_events, &[]),
    ];
    let mut differences = Vec::new();
    for (name, ours, real, ignored) in &cases {
        differences.extend(
            Shape::of(ours)
                .differences(&Shape::of(real), ignored)
                .iter()
                .map(|line| format!("{name} {line}")),
        );
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));

    let real_flags = read("agent-posix/flags.json");
    for (name, value) in get(agent, "/flags").await["flags"].as_object().unwrap() {
        assert!(value.is_string() && real_flags["flags"][name].is_string(), "{name}");
    }
}

#[test]
fn the_comparison_notices_a_missing_key_an_extra_key_and_a_changed_type() {
    let real = Shape::of([&json!({ "tasks": [{ "id": "a", "cpus": 1.0 }] })]);
    let differences = |task| Shape::of([&json!({ "tasks": [task] })]).differences(&real, &[]).len();
    assert_eq!(differences(json!({ "id": "b", "cpus": 0.5 })), 0);
    assert_eq!(differences(json!({ "id": "b" })), 1);
    assert_eq!(differences(json!({ "id": "b", "cpus": 0.5, "container": "c" })), 1);
    assert_eq!(differences(json!({ "id": "b", "cpus": 1 })), 1);
}

/// Every file and link below `root`, with ids replaced by `*`.
fn file_kinds(root: &Path) -> BTreeSet<String> {
    const LISTS: [&str; 6] = ["slaves", "frameworks", "executors", "runs", "tasks", "containers"];
    let mut kinds = BTreeSet::new();
    for entry in fs::read_dir(root).into_iter().flatten().flatten() {
        let name = entry.file_name().into_string().unwrap();
        let is_id = name != "latest" && LISTS.iter().any(|list| root.ends_with(list));
        let name = if is_id { "*" } else { &name };
        match entry.file_type().unwrap() {
            kind if kind.is_dir() => {
                kinds.extend(file_kinds(&entry.path()).iter().map(|below| format!("{name}/{below}")))
            }
            kind if kind.is_symlink() => {
                kinds.insert(format!(
                    "{name} -> absolute: {}",
                    fs::read_link(entry.path()).unwrap().is_absolute()
                ));
            }
            _ => drop(kinds.insert(name.to_owned())),
        }
    }
    kinds
}

#[tokio::test]
async fn directories_hold_the_same_kinds_of_file_as_real_ones() {
    let recording = recording();
    let tree = recording.path().join("tree");
    unpack(&recording.path().join("tree-end.tar.gz"), &tree);
    let (cluster, _) = cluster_with(|_| {}).await;
    populate(&cluster).await;
    let agent = &cluster.agents()[0];
    let flags = get(agent.url(), "/flags").await;

    let mut real_work = file_kinds(&tree.join("var/lib/mesos/agent-cgroups"));
    real_work.retain(|kind| !kind.contains("resource_provider_registry"));
    assert_eq!(file_kinds(agent.work_dir()), real_work);
    let runtime = Path::new(flags["flags"]["runtime_dir"].as_str().unwrap());
    assert_eq!(file_kinds(runtime), file_kinds(&tree.join("run/mesos/agent-cgroups")));
}
