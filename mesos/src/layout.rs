//! Where an agent keeps things: sandboxes, checkpoints, runtime files and cgroups.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

/// The directories between the work directory and a sandbox. An id follows each.
pub const LEVELS: [&str; 4] = ["slaves", "frameworks", "executors", "runs"];

/// The link to the newest run, beside the runs themselves.
pub const LATEST: &str = "latest";

/// The directory that holds nested containers, in a sandbox and in a runtime directory.
pub const CONTAINERS: &str = "containers";

/// The ids in a top-level sandbox's path.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sandbox {
    pub agent_id: String,
    pub framework_id: String,
    pub executor_id: String,
    pub container_id: String,
    /// It is relative to the work directory, and keeps the bytes of an id that is not UTF-8.
    pub path: PathBuf,
}

impl Sandbox {
    /// The sandbox for these ids, if each can be a directory's name.
    pub fn new(agent_id: &str, framework_id: &str, executor_id: &str, container_id: &str) -> Option<Self> {
        let ids = [agent_id, framework_id, executor_id, container_id];
        let path: PathBuf = LEVELS.into_iter().zip(ids).flat_map(|(level, id)| [level, id]).collect();
        Self::from_path(&path).filter(|_| ids.into_iter().all(is_file_name))
    }

    /// Reads the end of a path, whatever work directory it starts with.
    pub fn from_path(path: &Path) -> Option<Self> {
        let parts: Vec<&OsStr> = path.iter().collect();
        let parts = parts.last_chunk::<8>()?;
        let id = |level: usize| {
            let id = parts[2 * level + 1].to_string_lossy();
            (parts[2 * level] == LEVELS[level] && is_file_name(&id)).then(|| id.into_owned())
        };
        Some(Self {
            agent_id: id(0)?,
            framework_id: id(1)?,
            executor_id: id(2)?,
            container_id: id(3).filter(|id| id != LATEST)?,
            path: parts.iter().collect(),
        })
    }

    /// The run's checkpoints, relative to the work directory. They exist only if its framework asks.
    pub fn checkpoints(&self) -> PathBuf {
        Path::new("meta").join(&self.path)
    }
}

/// Whether an id can be used as one component of a path.
pub fn is_file_name(id: &str) -> bool {
    !matches!(id, "" | "." | "..") && !id.contains(['/', '\0'])
}

/// Whether a nested container only runs a task's health check or check.
pub fn is_check(container_id: &str) -> bool {
    container_id.starts_with("check-")
}

/// `containers/A/containers/B` under `base`. With the whole chain of ids that is a container's
/// runtime directory; with those below the top level, a nested sandbox within the top-level one.
pub fn nest(base: &Path, ids: &[String]) -> PathBuf {
    ids.iter().fold(base.to_owned(), |path, id| path.join(CONTAINERS).join(id))
}

/// A container's cgroup within a hierarchy, from the agent's `--cgroups_root` and the chain of ids.
pub fn cgroup(root: &str, ids: &[String]) -> PathBuf {
    Path::new(root.trim_start_matches('/')).join(ids.join("/mesos/"))
}

/// The id that the agent last registered with.
pub fn current_agent_id(work_dir: &Path) -> Option<String> {
    let target = fs::read_link(work_dir.join("meta/slaves").join(LATEST)).ok()?;
    Some(target.file_name()?.to_string_lossy().into_owned())
}

/// The container id in the name that Mesos gives a Docker container.
pub fn docker_container_id(name: &str) -> Option<&str> {
    // Up to Mesos 1.3 the agent's id and a dot came first.
    name.strip_prefix("mesos-")?.rsplit('.').next().filter(|id| *id != "executor")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_opaque_in_paths() {
        let sandbox = Sandbox::new("S0", "latest", "ct:1:0:Läufe 100%*:", "c").unwrap();
        assert_eq!(
            sandbox.path,
            Path::new("slaves/S0/frameworks/latest/executors/ct:1:0:Läufe 100%*:/runs/c")
        );
        assert_eq!(Sandbox::from_path(&Path::new("/srv/slaves").join(&sandbox.path)), Some(sandbox));
    }

    #[test]
    fn links_and_ids_that_leave_the_tree_are_not_sandboxes() {
        assert_eq!(Sandbox::new("S0", "f", "e", "latest"), None);
        assert_eq!(Sandbox::new("S0", "f", "..", "c"), None);
        assert_eq!(Sandbox::new("S0", "f", "e", "/slaves/a/frameworks/b/executors/c/runs/d"), None);
        assert_eq!(Sandbox::from_path(Path::new("/work/slaves/S0/docker/links/c")), None);
    }

    #[test]
    fn nested_cgroups_lie_under_a_literal_mesos() {
        assert_eq!(cgroup("/tasks", &["a".into(), "b".into()]), Path::new("tasks/a/mesos/b"));
    }

    #[test]
    fn docker_names_of_every_version_give_the_container_id() {
        assert_eq!(docker_container_id("mesos-c1"), Some("c1"));
        assert_eq!(docker_container_id("mesos-a-S0.c1"), Some("c1"));
        assert_eq!(docker_container_id("mesos-c1.executor"), None);
    }
}
