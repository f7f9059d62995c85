//! The agent's flags that say where things are and what is enforced.

use std::path::PathBuf;

use crate::http::Problem;
use crate::json::{Document, Object};

/// An agent's flags. Others are not kept, since they can hold secrets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Flags {
    pub work_dir: Option<PathBuf>,
    pub runtime_dir: Option<PathBuf>,
    /// Where cgroups are mounted.
    pub cgroups_hierarchy: Option<PathBuf>,
    /// The name of the cgroup that holds the containers.
    pub cgroups_root: Option<String>,
    pub cgroups_enable_cfs: bool,
    pub isolation: Vec<String>,
    pub containerizers: Vec<String>,
    pub enforce_container_disk_quota: bool,
    /// It has ACLs or an authorizer module, which can leave things out of a successful reply.
    pub filters_replies: bool,
}

impl Flags {
    /// Reads the reply of `/flags`.
    pub fn parse(reply: &Document) -> Result<Self, Problem> {
        let flags = reply.root().object().get("flags");
        if !flags.is_object() {
            return Err(Problem::NotMesos);
        }
        let flags = flags.object();
        if flags.any(&["allocation_interval", "registry"]).exists() {
            return Err(Problem::WrongDaemon);
        }
        Ok(Self::from_json(&flags))
    }

    pub(super) fn from_json(flags: &Object<'_>) -> Self {
        let text = |key| Some(flags.text(key)).filter(|text| !text.is_empty());
        let list = |key| text(key).map(|text| text.split(',').map(|item| item.trim().to_owned()).collect());
        let is_on = |key| flags.get(key).boolean() == Some(true);
        Self {
            work_dir: text("work_dir").map(PathBuf::from),
            runtime_dir: text("runtime_dir").map(PathBuf::from),
            cgroups_hierarchy: text("cgroups_hierarchy").map(PathBuf::from),
            cgroups_root: text("cgroups_root"),
            cgroups_enable_cfs: is_on("cgroups_enable_cfs"),
            isolation: list("isolation").unwrap_or_default(),
            containerizers: list("containerizers").unwrap_or_default(),
            enforce_container_disk_quota: is_on("enforce_container_disk_quota"),
            filters_replies: text("acls").is_some() || text("authorizer").is_some_and(|name| name != "local"),
        }
    }

    /// Whether the Mesos containerizer gives containers a cgroup for `cpu` or for `mem`.
    pub fn has_cgroup_isolator(&self, subsystem: &str) -> bool {
        self.isolation.iter().any(|isolator| {
            isolator == "cgroups"
                || isolator.strip_prefix("cgroups/").is_some_and(|name| name == "all" || name == subsystem)
        })
    }

    /// Whether the agent measures disk or network use.
    pub fn measures_disk_or_network(&self) -> bool {
        let is_one =
            |name: &String| name.starts_with("disk/") || name.starts_with("network/") || name == "posix/disk";
        self.isolation.iter().any(is_one)
    }

    /// Whether the Docker containerizer is on.
    pub fn has_docker(&self) -> bool {
        self.containerizers.iter().any(|name| name == "docker")
    }
}

/// An agent's [`Flags`], and what it does with sandboxes and output.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    pub flags: Flags,
    /// Where a Docker container sees its sandbox.
    pub sandbox_directory: Option<PathBuf>,
    /// The module that takes containers' `stdout` and `stderr`, in place of the sandbox's files.
    pub container_logger: Option<String>,
}

impl Settings {
    /// Reads the reply of `/flags`.
    pub fn parse(reply: &Document) -> Result<Self, Problem> {
        let flags = reply.root().object().object("flags");
        let text = |key| Some(flags.text(key)).filter(|text| !text.is_empty());
        Ok(Self {
            flags: Flags::parse(reply)?,
            sandbox_directory: text("sandbox_directory").map(PathBuf::from),
            container_logger: text("container_logger"),
        })
    }
}

impl From<Flags> for Settings {
    fn from(flags: Flags) -> Self {
        Self { flags, ..Self::default() }
    }
}
