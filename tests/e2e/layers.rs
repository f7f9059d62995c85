//! Holds the source to the layers of ARCHITECTURE.md, and keeps every crate free of import cycles.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

const CRATES: [&str; 7] = ["agent-sidecar", "aggregator", "cli", "common", "demo", "mesos", "proto"];
/// The aggregator's, from the bottom up. A layer may import those of earlier lines, and none of its own line.
const LAYERS: [&[&str]; 7] =
    [&["model"], &["codec"], &["store"], &["state"], &["query", "ingest", "jobs"], &["api"], &["wiring"]];
/// How the names of some libraries begin, each with the layers that may use them.
const LIBRARIES: [(&str, &[&str]); 5] = [
    ("axum", &["api"]),
    ("tonic", &["api"]),
    ("rusqlite", &["store"]),
    ("tokio_postgres", &["store"]),
    ("tokio", &["store", "state", "query", "ingest", "jobs", "api", "wiring"]),
];

static NOT_CODE: LazyLock<Regex> = LazyLock::new(|| {
    let raw = r##"(?-u:\b)r(?:#"(?s:.*?)"#|"[^"]*")"##;
    Regex::new(&[raw, "//[^\n]*", r#""(?s:\\.|[^"\\])*""#, r"'(?:\\.|[^'\\])'"].join("|")).unwrap()
});
static TESTS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?ms)^#\[cfg\(test\)\]\n(?:[^\n{]*(?:\{[^\n]*\})?;$|.*?^\})").unwrap());
static USES: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?m)^ *(pub\S* )?use ([^;]*);").unwrap());
static PATHS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?-u)[\s(\[{<&!|*,=+-](?:\.\.)?(\w+(?:::\w+)*)").unwrap());

type ItemPath = Vec<String>;

/// One file of the product.
#[derive(Default)]
struct Module {
    /// What each name that a `use` brings in stands for.
    bindings: BTreeMap<String, ItemPath>,
    /// The paths that it names, as they are written.
    named: BTreeSet<ItemPath>,
}

impl Module {
    fn parse(text: &str) -> Self {
        let (code, mut module) = (NOT_CODE.replace_all(text, " "), Self::default());
        let code = TESTS.replace_all(&code, "");
        let split =
            |path: &str| -> ItemPath { path.split("::").map(|name| name.trim().to_owned()).collect() };
        for found in USES.captures_iter(&code) {
            assert!(found[2].matches('{').count() < 2, "unnest {}", &found[0]);
            let (prefix, list) = found[2].split_once('{').unwrap_or(("", &found[2]));
            for item in list.trim_end_matches('}').split(',').map(str::trim).filter(|item| !item.is_empty()) {
                let (item, alias) =
                    item.split_once(" as ").map_or((item, None), |(item, alias)| (item, Some(alias)));
                let path = split(format!("{prefix}{item}").trim_end_matches("::self"));
                module.bindings.insert(alias.unwrap_or(path.last().unwrap()).to_owned(), path.clone());
                // To export a child's item again is not to use it.
                let is_facade = found.get(1).is_some() && !["crate", "super"].contains(&&*path[0]);
                let is_library = LIBRARIES.iter().any(|(library, _)| path[0].starts_with(library));
                module.named.extend((!is_facade || is_library).then_some(path));
            }
        }
        module.named.extend(PATHS.captures_iter(&USES.replace_all(&code, "")).map(|found| split(&found[1])));
        module
    }
}

/// By the path from the crate's root.
#[derive(Default)]
struct Crate(BTreeMap<ItemPath, Module>);

impl Crate {
    fn load(name: &str) -> Self {
        let mut modules = Self::default();
        modules.read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src"), &[]);
        assert!(modules.0.len() > 3, "only {} files were found in {name}", modules.0.len());
        modules
    }

    fn read(&mut self, folder: &Path, parent: &[String]) {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
            if name.ends_with("tests") || ["testing", "fuzz_checks", "traces", "main"].contains(&&*name) {
                continue;
            }
            let module =
                if name == "mod" || name == "lib" { parent.to_vec() } else { [parent, &[name]].concat() };
            if path.is_dir() {
                self.read(&path, &module);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                self.0.insert(module, Module::parse(&fs::read_to_string(&path).unwrap()));
            }
        }
    }

    /// The module that defines what `path` names in `module`, however often that is exported again.
    fn resolve(&self, module: &[String], path: &[String]) -> Option<ItemPath> {
        let mut current = module.to_vec();
        for (index, name) in path.iter().enumerate() {
            let child = [&current[..], std::slice::from_ref(name)].concat();
            let binding = self.0.get(&current)?.bindings.get(name).filter(|bound| bound[0] != *name);
            match (name.as_str(), binding) {
                ("crate", _) => current.clear(),
                ("super", _) => drop(current.pop()),
                ("self", _) => {}
                _ if self.0.contains_key(&child) => current = child,
                (_, Some(bound)) => return self.resolve(&current, &[bound, &path[index + 1..]].concat()),
                _ => return (index > 0).then_some(current),
            }
        }
        None
    }

    /// For each module, the others whose items it uses.
    fn imports(&self) -> BTreeMap<&ItemPath, BTreeSet<ItemPath>> {
        let of = |(path, module): (&ItemPath, &Module)| -> BTreeSet<_> {
            module
                .named
                .iter()
                .filter_map(|named| self.resolve(path, named))
                .filter(|to| to != path)
                .collect()
        };
        self.0.keys().zip(self.0.iter().map(of)).collect()
    }

    fn cycles(&self) -> Vec<String> {
        let (imports, mut found) = (self.imports(), Vec::new());
        for (start, targets) in &imports {
            // Each module that is reached, with the import of `start` that leads there.
            let (mut seen, mut pending) = (BTreeSet::new(), Vec::from_iter(targets.iter().zip(targets)));
            while let Some((module, first)) = pending.pop() {
                if module == *start {
                    found.push(format!("{} imports {} in a cycle", show(start), show(first)));
                    break;
                } else if seen.insert(module) {
                    pending.extend(imports[module].iter().map(|next| (next, first)));
                }
            }
        }
        found
    }

    fn layer_violations(&self) -> Vec<String> {
        let height = |path: &[String]| match path.first() {
            Some(layer) => {
                LAYERS.iter().position(|line| line.contains(&&**layer)).expect("it is in no layer")
            }
            None => LAYERS.len(),
        };
        let mut found = Vec::new();
        for (path, targets) in self.imports().into_iter().filter(|(path, _)| !path.is_empty()) {
            let is_forbidden = |to: &&ItemPath| to.first() != path.first() && height(to) >= height(path);
            found.extend(
                targets.iter().filter(is_forbidden).map(|to| format!("{} imports {}", show(path), show(to))),
            );
            for named in self.0[path].named.iter().filter(|named| named.len() > 1) {
                let rule = LIBRARIES.iter().find(|(library, _)| named[0].starts_with(library));
                if rule.is_some_and(|(_, layers)| !layers.contains(&&*path[0])) {
                    found.push(format!("{} uses {}", show(path), named[0]));
                }
            }
        }
        found
    }
}

fn show(path: &[String]) -> String {
    if path.is_empty() { "lib".into() } else { path.join("::") }
}

#[test]
fn no_module_imports_upwards_or_in_a_cycle() {
    for name in CRATES {
        let modules = Crate::load(name);
        let mut found = modules.cycles();
        found.extend(if name == "aggregator" { modules.layer_violations() } else { Vec::new() });
        assert!(found.is_empty(), "in {name}: {found:#?}");
    }
}

#[test]
fn each_kind_of_violation_is_found() {
    let files = [
        ("", "pub struct Config;"),
        ("codec", "pub(crate) use tonic::Status;\npub(crate) use crate::store::Store;"),
        ("jobs", "fn run() {}"),
        ("model", "pub(crate) use self::run::Run;"),
        ("model::run", "use crate::store::Store;\nuse tonic_health::Status;"),
        (
            "query",
            "use crate::{jobs, model};\nfn f() { jobs::run(); crate::Config::new(); rusqlite::version(); }",
        ),
        ("state", "pub(crate) use self::live::Live;\nstruct Shared;"),
        ("state::live", "use super::overview as sums;\nfn f() { sums::add(); }"),
        ("state::overview", "use crate::state::Live;\nuse crate::model::Run;"),
        (
            "store",
            "// crate::jobs::run\nconst S: &str = \"crate::jobs::run\";\n#[cfg(test)]\nuse crate::jobs::run;",
        ),
    ];
    let path = |name: &str| name.split_terminator("::").map(str::to_owned).collect();
    let modules = Crate(files.map(|(name, code)| (path(name), Module::parse(code))).into());
    let upwards = [
        "codec imports store",
        "codec uses tonic",
        "model::run imports store",
        "model::run uses tonic_health",
        "query imports lib",
        "query imports jobs",
        "query uses rusqlite",
    ];
    assert_eq!(modules.layer_violations(), upwards);
    assert_eq!(
        modules.cycles(),
        ["state::live imports state::overview in a cycle", "state::overview imports state::live in a cycle"]
    );
}
