//! Holds the aggregator's source to the layers of docs/architecture.md.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

/// From the bottom up. A layer may import those of earlier lines, and none of its own line.
const LAYERS: [&[&str]; 7] =
    [&["model"], &["codec"], &["store"], &["state"], &["query", "ingest", "jobs"], &["api"], &["wiring"]];
/// How the names of some crates begin, each with the layers that may use them.
const CRATES: [(&str, &[&str]); 5] = [
    ("axum", &["api"]),
    ("tonic", &["api"]),
    ("rusqlite", &["store"]),
    ("tokio_postgres", &["store"]),
    ("tokio", &["store", "state", "query", "ingest", "jobs", "api", "wiring"]),
];

static CRATE_NAMES: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[^\w:]([a-z_]+)::").unwrap());
static PATHS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?-u:\b)((?:crate|super)(?:::\w+)*)(?:::\{([^}]*)\})?").unwrap());

type ModulePath = Vec<String>;

fn height(layer: &str) -> Option<usize> {
    LAYERS.iter().position(|line| line.contains(&layer))
}

/// The product's files below a folder, each with its text up to its tests and without its comments.
fn read(folder: &Path, parent: &[String], files: &mut BTreeMap<ModulePath, String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        if name.ends_with("tests") || ["testing", "fuzz_checks", "lib"].contains(&name.as_str()) {
            continue;
        }
        let module = if name == "mod" { parent.to_vec() } else { [parent, &[name]].concat() };
        if path.is_dir() {
            read(&path, &module, files);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
            files.insert(module, code.filter(|line| !line.trim_start().starts_with("//")).collect());
        }
    }
}

/// Every path in the crate that a module's code names, from the crate's root.
fn imports(module: &[String], code: &str) -> Vec<ModulePath> {
    let mut found = Vec::new();
    for path in PATHS.captures_iter(code) {
        assert!(path[0].matches('{').count() < 2, "unnest {}", &path[0]);
        for last in path.get(2).map_or("", |list| list.as_str()).split(',') {
            let mut target = module.to_vec();
            for name in path[1].split("::").chain(last.trim().split("::")) {
                match name {
                    "crate" => target.clear(),
                    "super" => drop(target.pop()),
                    "" | "self" => {}
                    name => target.push(name.to_owned()),
                }
            }
            found.push(target);
        }
    }
    found.retain(|target| !target.is_empty());
    found
}

/// Within a layer, a module is one of its files or folders. The layer's own `mod.rs` is none.
fn violations(files: &BTreeMap<ModulePath, String>) -> BTreeSet<String> {
    let (mut found, mut edges) = (BTreeSet::new(), BTreeSet::new());
    for (module, code) in files {
        let (name, own) = (module.join("::"), height(&module[0]).expect("every file is in a layer"));
        for used in CRATE_NAMES.captures_iter(code) {
            let rule = CRATES.iter().find(|(library, _)| used[1].starts_with(library));
            if rule.is_some_and(|(_, layers)| !layers.contains(&module[0].as_str())) {
                found.insert(format!("{name} uses {}", &used[1]));
            }
        }
        for target in imports(module, code) {
            if target[0] != module[0] && height(&target[0]).is_none_or(|other| other >= own) {
                found.insert(format!("{name} imports {}", target.join("::")));
            } else if let (Some(from), Some(to)) = (module.get(..2), target.get(..2))
                && from != to
                && files.contains_key(to)
            {
                edges.insert((from.join("::"), to.join("::")));
            }
        }
    }
    let in_cycles = edges.iter().filter(|(from, to)| reachable(&edges, to).contains(from));
    found.extend(in_cycles.map(|(from, to)| format!("{from} imports {to} in a cycle")));
    found
}

fn reachable<'a>(edges: &'a BTreeSet<(String, String)>, start: &'a String) -> BTreeSet<&'a String> {
    let (mut seen, mut pending) = (BTreeSet::new(), vec![start]);
    while let Some(module) = pending.pop() {
        if seen.insert(module) {
            pending.extend(edges.iter().filter(|(from, _)| from == module).map(|(_, to)| to));
        }
    }
    seen
}

#[test]
fn no_module_of_the_aggregator_imports_upwards_or_in_a_cycle() {
    let mut files = BTreeMap::new();
    read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../aggregator/src"), &[], &mut files);
    assert!(files.len() > 100, "only {} files were found", files.len());
    let found = violations(&files);
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn each_kind_of_violation_is_found() {
    let files = [
        ("model::run", "use crate::store::Store; use tonic_health::Status;"),
        ("query::usage", "use crate::{model::run, jobs}; crate::Config::new(); rusqlite::version();"),
        ("state::live", "use super::{overview, run};"),
        ("state::overview", "use crate::state::live::Live; use crate::model::run::Run;"),
    ];
    let files = files.map(|(name, code)| (name.split("::").map(str::to_owned).collect(), code.to_owned()));
    let expected = [
        "model::run imports store::Store",
        "model::run uses tonic_health",
        "query::usage imports Config::new",
        "query::usage imports jobs",
        "query::usage uses rusqlite",
        "state::live imports state::overview in a cycle",
        "state::overview imports state::live in a cycle",
    ];
    assert_eq!(Vec::from_iter(violations(&files.into())), expected);
}
