//! What is known of the agent and its machine, as opposed to its runs.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sidelight_mesos::agent::{Flags, Framework, Listing, Settings, State};
use sidelight_mesos::http::{Error, Problem};
use sidelight_mesos::resources::Resources;
use sidelight_mesos::{checkpoint, layout};
use sidelight_proto::ingest::v1::RunKind;
use sidelight_proto::v1::Finding;

use super::Run;
use super::allocation::Rules;
use crate::Config;

const DEFAULT_CGROUP_MOUNT: &str = "/sys/fs/cgroup";
const DEFAULT_CGROUP_PARENT: &str = "mesos";

/// The container logger that comes with Mesos. It writes to the sandbox.
const LOGROTATE_LOGGER: &str = "org_apache_mesos_LogrotateContainerLogger";

/// The most earlier ids of the agent that are remembered.
const MAX_PREVIOUS_IDS: usize = 16;

/// The least that is assumed of a machine's cores. The agent may be on another machine than ours.
const MIN_CORES: f64 = 8.0;

/// No machine has this much memory.
const MAX_MEMORY_BYTES: u64 = 1 << 46;

/// How long a restarting agent's state is waited for before the sidecar makes do without it.
pub(super) const RECOVERY_TIMEOUT: Duration = Duration::from_secs(30);

/// What the agent said of itself. It is saved, so that a sidecar can start while its agent is down.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct AgentInfo {
    #[prost(string, tag = "1")]
    pub(super) agent_id: String,
    #[prost(string, repeated, tag = "2")]
    pub(super) previous_agent_ids: Vec<String>,
    #[prost(string, tag = "3")]
    pub(super) hostname: String,
    #[prost(int64, optional, tag = "4")]
    pub(super) started_at_ms: Option<i64>,
    #[prost(string, optional, tag = "5")]
    work_dir: Option<String>,
    #[prost(string, optional, tag = "6")]
    runtime_dir: Option<String>,
    #[prost(string, optional, tag = "7")]
    cgroup_mount: Option<String>,
    #[prost(string, optional, tag = "8")]
    cgroup_parent: Option<String>,
    /// The machine's own name, if it has ever stood in for `hostname`.
    #[prost(string, tag = "9")]
    pub(super) assumed_hostname: String,
}

/// Where things are, as this process sees them.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct HostPaths {
    pub(super) work_dir: Option<PathBuf>,
    pub(super) runtime_dir: Option<PathBuf>,
    pub(super) cgroup_mount: PathBuf,
    pub(super) cgroup_parent: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Containerizer {
    Mesos,
    Docker,
}

#[derive(Default)]
pub(super) struct Host {
    pub(super) info: AgentInfo,
    pub(super) flags: Option<Flags>,
    /// Where a Docker container sees its sandbox.
    pub(super) sandbox_mount: Option<PathBuf>,
    /// The agent's container logger, unless it is known to write to the sandbox.
    pub(super) foreign_logger: Option<String>,
    pub(super) version: String,
    pub(super) capacity: Option<Resources>,
    pub(super) attributes: BTreeMap<String, String>,
    /// They are keyed by id, and lack their executors.
    pub(super) frameworks: HashMap<String, Framework>,
    pub(super) cpu_count: usize,
    /// The memory of the machine that the sidecar is on.
    pub(super) memory_bytes: u64,

    /// The agent has been asked at least once.
    pub(super) polled: bool,
    /// When the request for the newest state began.
    pub(super) state_at_ms: Option<i64>,
    pub(super) state_error: Option<Error>,
    /// The time since which it has been that same error.
    pub(super) state_failing_since: Option<Instant>,
    /// The last request for containers was answered.
    pub(super) has_containers: bool,
    pub(super) containers_error: Option<Error>,
    pub(super) listing: Option<Listing>,
    /// When the request for the newest whole listing began.
    pub(super) listing_at_ms: Option<i64>,
    pub(super) v1_refusal: Option<Error>,
    pub(super) withheld: Option<Finding>,
    /// The newest timestamp in the last statistics.
    pub(super) statistics_at_ms: Option<i64>,
    /// How far that lay outside the time of our request.
    pub(super) clock_skew_ms: i64,
    pub(super) lacks_timestamps: bool,
    /// Its flags name ACLs, or are themselves withheld.
    pub(super) has_acls: bool,
    /// A run's runtime directory has been seen, so the directory that we read is the agent's.
    pub(super) runtime_dir_proven: bool,
}

impl Host {
    pub(super) fn rules(&self) -> Rules<'_> {
        Rules { flags: self.flags.as_ref(), version: &self.version, docker: false }
    }

    /// The flags say nothing of a run's limits until it is known whose container it has.
    pub(super) fn rules_for(&self, run: &Run) -> Rules<'_> {
        let containerizer = self.containerizer(run);
        let docker = containerizer == Some(Containerizer::Docker);
        Rules { flags: containerizer.and(self.flags.as_ref()), docker, ..self.rules() }
    }

    /// Returns `None` if it could be either's. The agent's state does not say for a custom executor, nor for
    /// a task that is queued, as it is while its image is pulled.
    pub(super) fn containerizer(&self, run: &Run) -> Option<Containerizer> {
        let is_docker_only = self.flags.as_ref().is_some_and(|flags| flags.containerizers == ["docker"]);
        let is_described = match run.record.kind() {
            RunKind::Command => {
                run.record.tasks.iter().any(|task| !task.state.is_empty()) && run.listed && self.has_state()
            }
            kind => matches!(kind, RunKind::TaskGroup | RunKind::Nested),
        };
        if run.docker || is_docker_only {
            Some(Containerizer::Docker)
        } else {
            let is_found = run.has_runtime_dir || run.probe.cgroup.is_some();
            (is_found || is_described || !self.may_have_docker()).then_some(Containerizer::Mesos)
        }
    }

    /// Whether a run may still be waiting for Docker to pull its image and start its container.
    pub(super) fn awaits_docker(&self, run: &Run) -> bool {
        let is_yet_to_be_listed = !run.listed && run.absent_since.is_none() && self.has_state();
        self.containerizer(run) != Some(Containerizer::Mesos) && (run.is_launching() || is_yet_to_be_listed)
    }

    pub(super) fn has_state(&self) -> bool {
        self.state_at_ms.is_some() && self.state_error.is_none()
    }

    /// Whether the last list of containers came, and from an agent that is not recovering.
    pub(super) fn has_listing(&self) -> bool {
        self.has_containers && !self.is_recovering()
    }

    pub(super) fn is_answering(&self) -> bool {
        self.has_state() || self.has_listing()
    }

    /// Whether a run that the state lacks is more likely hidden than over, as ended runs are listed too.
    pub(super) fn may_hide_runs(&self) -> bool {
        self.has_state() && self.has_acls && !self.runtime_dir_shows_all()
    }

    /// Whether the agent refuses its state for good, and not just while it restarts.
    pub(super) fn is_stateless(&self) -> bool {
        let had_state = self.state_at_ms.or(self.info.started_at_ms).is_some();
        let is_lasting = |since: Instant| !had_state || since.elapsed() > RECOVERY_TIMEOUT;
        !self.is_recovering() && self.state_failing_since.is_some_and(is_lasting)
    }

    /// Whether the agent may yet say its host name. The store ties runs to that name, so to report
    /// under this machine's own in the meantime would cut the sidecar off from its runs.
    fn awaits_hostname(&self) -> bool {
        self.info.hostname.is_empty()
            && !self.has_listing()
            && self.state_failing_since.is_none_or(|since| since.elapsed() <= RECOVERY_TIMEOUT)
    }

    /// Whether the agent's state is missing only for the moment.
    pub(super) fn is_recovering(&self) -> bool {
        let problem = self.state_error.as_ref().map(|error| error.problem());
        matches!(problem, Some(Problem::Unavailable | Problem::TimedOut(_) | Problem::Unreachable(_)))
    }

    pub(super) fn may_have_docker(&self) -> bool {
        self.flags.as_ref().is_some_and(Flags::has_docker)
    }

    /// Whether a run without a runtime directory is certainly not running.
    pub(super) fn runtime_dir_shows_all(&self) -> bool {
        self.runtime_dir_proven && !self.may_have_docker()
    }

    /// Twice the cores that there are, so that only a reading far from the truth is rejected.
    pub(super) fn max_cores(&self) -> f64 {
        let declared = self.capacity.and_then(|capacity| capacity.cpus).unwrap_or(0.0);
        2.0 * MIN_CORES.max(declared).max(self.cpu_count as f64)
    }

    /// Twice the memory that there is. An agent may offer less than its machine has, and one that
    /// states none may be on any machine.
    pub(super) fn max_memory_bytes(&self) -> u64 {
        let declared = self.capacity.and_then(|capacity| capacity.memory_bytes).filter(|bytes| *bytes > 0.0);
        let bytes = declared.map_or(u64::MAX, |bytes| self.memory_bytes.max(bytes as u64));
        bytes.saturating_mul(2).min(MAX_MEMORY_BYTES)
    }

    pub(super) fn learn_settings(&mut self, settings: Settings) {
        let Settings { flags, sandbox_directory, container_logger, .. } = settings;
        self.sandbox_mount = sandbox_directory;
        self.foreign_logger = container_logger.filter(|name| name != LOGROTATE_LOGGER);
        let text = |path: &Option<PathBuf>| path.as_ref().map(|path| path.to_string_lossy().into_owned());
        self.info.work_dir = text(&flags.work_dir);
        self.info.runtime_dir = text(&flags.runtime_dir);
        self.info.cgroup_mount = text(&flags.cgroups_hierarchy);
        self.info.cgroup_parent = flags.cgroups_root.clone();
        self.flags = Some(flags);
    }

    pub(super) fn learn_state(&mut self, state: &State) {
        self.info.hostname = state.hostname.clone();
        self.learn_agent_id(&state.agent_id);
        self.info.started_at_ms = state.started_at_ms;
        self.version = state.version.clone();
        self.capacity = Some(state.resources);
        self.attributes = state.attributes.clone();
        self.frameworks.clear();
        for Framework { id, name, principal, role, checkpoints, .. } in &state.frameworks {
            let [id, name, principal, role] = [id, name, principal, role].map(String::clone);
            let summary =
                Framework { id, name, principal, role, checkpoints: *checkpoints, executors: Vec::new() };
            self.frameworks.insert(summary.id.clone(), summary);
        }
    }

    /// Reads the agent's id and host name from its work directory, for when it gives no state.
    pub(super) fn learn_from_checkpoint(&mut self, work_dir: &Path) {
        let Some(agent_id) = layout::current_agent_id(work_dir) else { return };
        if let Some(hostname) = checkpoint::agent_hostname(work_dir, &agent_id) {
            self.info.hostname = hostname;
        }
        if !self.awaits_hostname() {
            self.learn_agent_id(&agent_id);
        }
    }

    /// The agent's host name, or the machine's own until that is known.
    pub(super) fn hostname(&self) -> String {
        if self.info.hostname.is_empty() { machine_name() } else { self.info.hostname.clone() }
    }

    /// The name that this machine has reported under for want of the agent's, if any. A state directory that was
    /// copied with another machine's image must not claim that one's runs.
    pub(super) fn assumed_hostname(&self) -> String {
        Some(machine_name()).filter(|name| *name == self.info.assumed_hostname).unwrap_or_default()
    }

    pub(super) fn learn_agent_id(&mut self, agent_id: &str) {
        if agent_id.is_empty() || agent_id == self.info.agent_id {
            return;
        }
        if self.info.hostname.is_empty() {
            self.info.assumed_hostname = self.hostname();
        }
        let previous = std::mem::replace(&mut self.info.agent_id, agent_id.to_owned());
        let ids = &mut self.info.previous_agent_ids;
        ids.insert(0, previous);
        ids.retain(|id| !id.is_empty() && id != agent_id);
        ids.truncate(MAX_PREVIOUS_IDS);
    }

    /// The sidecar's settings override the agent's flags.
    pub(super) fn paths(&self, config: &Config) -> HostPaths {
        let stated = |path: &Option<String>| path.as_ref().map(PathBuf::from);
        let cgroup_root = config.cgroup_root.as_deref();
        let parent = cgroup_root.filter(|path| path.is_relative()).map(|name| name.display().to_string());
        let mount = cgroup_root.filter(|path| path.is_absolute()).map(Path::to_owned);
        let (mount, parent) =
            (mount.or(stated(&self.info.cgroup_mount)), parent.or(self.info.cgroup_parent.clone()));
        HostPaths {
            work_dir: config.work_dir.clone().or_else(|| stated(&self.info.work_dir)),
            runtime_dir: config.runtime_dir.clone().or_else(|| stated(&self.info.runtime_dir)),
            cgroup_mount: mount.unwrap_or(DEFAULT_CGROUP_MOUNT.into()),
            cgroup_parent: parent.unwrap_or(DEFAULT_CGROUP_PARENT.into()),
        }
    }
}

fn machine_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
