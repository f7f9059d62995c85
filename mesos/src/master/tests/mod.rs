mod damaged_input;
mod following;
mod replies;

use std::collections::HashMap;
use std::io::Read;
use std::sync::LazyLock;

use super::{Event, Snapshot, View};
use crate::json::Document;
use crate::resources::{MEGABYTE, Resources};

/// The files of the recording of a real cluster, by path.
static RECORDING: LazyLock<HashMap<String, Vec<u8>>> = LazyLock::new(|| {
    let archive = std::fs::File::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/recording.tar.gz"));
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(archive.unwrap()));
    let entries = archive.entries().unwrap().map(|entry| {
        let (mut entry, mut bytes) = (entry.unwrap(), Vec::new());
        entry.read_to_end(&mut bytes).unwrap();
        (entry.path().unwrap().display().to_string(), bytes)
    });
    entries.collect()
});

fn recorded(path: &str) -> &'static [u8] {
    &RECORDING[path]
}

fn snapshot(bytes: &[u8]) -> Snapshot {
    Snapshot::parse(&Document::parse(bytes).unwrap()).unwrap()
}

fn event(bytes: &[u8]) -> Event {
    Event::parse(&Document::parse(bytes).unwrap())
}

fn view(snapshot: Snapshot) -> View {
    let mut view = View::default();
    view.replace(snapshot);
    view
}

/// Cores and megabytes.
fn amounts(resources: Resources) -> (f64, f64) {
    (resources.cpus.unwrap(), resources.memory_bytes.unwrap() / MEGABYTE)
}

/// Each agent's host name and allocation.
fn agents(view: &View) -> Vec<(&str, (f64, f64))> {
    view.agents().values().map(|agent| (agent.hostname.as_str(), amounts(agent.allocated))).collect()
}

/// Each framework's name, tasks and allocation.
fn frameworks(view: &View) -> Vec<(&str, usize, (f64, f64))> {
    let frameworks = view.frameworks().values();
    frameworks
        .map(|entry| (entry.name.as_str(), view.task_count(&entry.id), amounts(entry.allocated)))
        .collect()
}
