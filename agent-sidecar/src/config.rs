//! The sidecar's settings.

use std::path::PathBuf;
use std::time::Duration;

use sidelight_proto::dial::Credentials;

use crate::{MesosCredentials, OutputConfig};

/// What a sidecar watches and where it reports.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The Mesos agent, as `host`, `host:port` or a URL.
    pub agent: String,
    /// What it proves itself to the agent with.
    pub agent_credentials: MesosCredentials,
    /// The aggregator, as `host`, `host:port` or a URL, or several between commas.
    pub aggregator: String,
    /// What it proves itself to the aggregator with.
    pub credentials: Credentials,
    /// This directory holds the sidecar's id and what it has not delivered yet. It is made if it is missing.
    pub state_dir: PathBuf,
    /// The time between samples, from 10 ms to 10 minutes. Default: 1 second.
    pub interval: Duration,
    /// The agent's work directory as this process sees it. Default: the agent's `--work_dir`.
    pub work_dir: Option<PathBuf>,
    /// The agent's runtime directory as this process sees it. Default: the agent's `--runtime_dir`.
    pub runtime_dir: Option<PathBuf>,
    /// Where cgroups are mounted, in place of the agent's `--cgroups_hierarchy`. A relative path
    /// names the containers' parent cgroup instead, in place of the agent's `--cgroups_root`.
    pub cgroup_root: Option<PathBuf>,
    /// The most that undelivered usage may take on disk, at least 64 KiB. Default: 64 MiB.
    pub spool_bytes: u64,
    /// Which sandbox files are archived and shown.
    pub output: OutputConfig,
}

impl Config {
    /// Settings with every default.
    pub fn new(agent: &str, aggregator: &str, state_dir: impl Into<PathBuf>) -> Self {
        Self {
            agent: agent.to_owned(),
            agent_credentials: MesosCredentials::default(),
            aggregator: aggregator.to_owned(),
            credentials: Credentials::default(),
            state_dir: state_dir.into(),
            interval: Duration::from_secs(1),
            work_dir: None,
            runtime_dir: None,
            cgroup_root: None,
            spool_bytes: 64 << 20,
            output: OutputConfig::default(),
        }
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let Self { interval, spool_bytes, .. } = self;
        if !(Duration::from_millis(10)..=Duration::from_secs(600)).contains(interval) {
            return Err(format!("an interval of {interval:?} is out of range; give one from 10ms to 10m"));
        }
        if *spool_bytes < 64 << 10 {
            return Err(format!("a spool of {spool_bytes} bytes is too small; give it at least 64 KiB"));
        }
        Ok(())
    }
}
