//! What a cluster is made of.

use std::path::PathBuf;
use std::time::Duration;

/// The cluster to start. The default has one agent.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    pub agents: Vec<AgentConfig>,
    /// The masters are from before Mesos 1.0, so they have no `/api/v1`.
    pub old_masters: bool,
    /// The time between heartbeats on event streams.
    pub heartbeat: Duration,
    /// Once a run's command has started, no exit or kill of it is noticed. It is for measurements, as
    /// each run otherwise has a thread that wakes ten times a second.
    pub leaves_runs_alone: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            agents: vec![AgentConfig::new("agent-1")],
            old_masters: false,
            heartbeat: Duration::from_secs(15),
            leaves_runs_alone: false,
        }
    }
}

impl Config {
    /// Three agents whose disk use is bounded however long they run.
    pub fn demo() -> Self {
        let agent = |number| AgentConfig {
            rotation: Some(Rotation { max_bytes: 1 << 20, old_files: 2 }),
            gc_delay: Duration::from_secs(600),
            ..AgentConfig::new(&format!("agent-{number}"))
        };
        Self { agents: (1..=3).map(agent).collect(), ..Self::default() }
    }
}

/// One agent's flags.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AgentConfig {
    pub hostname: String,
    pub cpus: f64,
    pub memory_mb: f64,
    /// Sends output through a logger like Mesos's logrotate module.
    pub rotation: Option<Rotation>,
    /// How long the sandbox of an ended run stays.
    pub gc_delay: Duration,
    /// The ended executors that the agent remembers for each framework.
    pub max_completed_executors: usize,
    /// The `user:password` that Basic authentication demands.
    pub credentials: Option<String>,
    /// The agent is from before Mesos 1.0. It has no runtime directory, and serves only `/state` and
    /// `/monitor/statistics`.
    pub old: bool,
    /// The agent is Clusterd's, with the Docker containerizer.
    pub clusterd: Option<Clusterd>,
    /// Runs the cgroups v1 isolators on this hierarchy. Its `cpu`, `cpuacct`, `freezer` and `memory` must be
    /// real cgroups that this user can write to.
    pub cgroups_hierarchy: Option<PathBuf>,
}

/// The versions of Clusterd that a request can abort while a Docker container runs. All call
/// themselves Mesos 1.11.0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Clusterd {
    /// 0.7.0 and 0.7.1 on cgroups v2. Statistics lack their timestamp, which `GET_CONTAINERS` checks fatally.
    WithoutTimestamps,
    /// After 0.9.0, while someone has an exec session open. That is a nested container, and
    /// `GET_CONTAINERS` with `show_nested` reaches a fatal check that Docker has none.
    WithExecSession,
}

impl AgentConfig {
    /// An agent of 4 cpus and 4 GB with Mesos's default flags.
    pub fn new(hostname: &str) -> Self {
        Self {
            hostname: hostname.to_owned(),
            cpus: 4.0,
            memory_mb: 4096.0,
            rotation: None,
            gc_delay: Duration::from_secs(7 * 24 * 3600),
            max_completed_executors: 150,
            credentials: None,
            old: false,
            clusterd: None,
            cgroups_hierarchy: None,
        }
    }
}

/// When `stdout` is renamed to `stdout.1`, and how many such files stay.
#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    pub max_bytes: u64,
    pub old_files: u32,
}
