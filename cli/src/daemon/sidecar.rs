//! `sidelight sidecar`: a flag for each of the sidecar's settings.

use std::path::PathBuf;
use std::time::Duration;

use sidelight_proto::time::parse_duration;
use sidelight_sidecar::{Config, FilePattern};
use tokio::runtime::Builder;

use super::LogArgs;
use crate::client::DEFAULT_SERVER;
use crate::credentials::CredentialArgs;
use crate::error::{Error, Result};
use crate::parsers::{parse_nonzero_duration, parse_size};

/// The sidecar is a guest on a host that may have hundreds of cores, and mostly waits.
const WORKER_THREADS: usize = 2;
/// These serve file reads and name lookups. They start when needed and end when idle.
const MAX_BLOCKING_THREADS: usize = 16;

/// Measure one Mesos agent's tasks, tail their output, and push both to the aggregator
#[derive(clap::Args)]
#[command(after_help = "\
Run one on each agent, as root and in the host's pid namespace for exact figures.
`sidelight doctor --agent URL` checks a host beforehand.

Examples:
  sidelight sidecar --aggregator monitor:7450 --state-dir /var/lib/sidelight-sidecar
  sidelight sidecar --agent 10.0.0.17:5051 --state-dir state --sandbox-access")]
pub(crate) struct Args {
    /// This host's Mesos agent, as a URL or HOST:PORT
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:5051")]
    agent: String,
    /// The aggregator, as a URL or HOST:PORT, or several that share a store, between commas
    #[arg(long, value_name = "URL", default_value = DEFAULT_SERVER, value_delimiter = ',')]
    aggregator: Vec<String>,
    /// Where to keep the sidecar's id and what it has not delivered; it is made if it is missing
    #[arg(long, value_name = "DIR")]
    state_dir: PathBuf,
    /// The time between samples, from 10ms to 10m
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration, default_value = "1s")]
    interval: Duration,
    /// The most that undelivered usage may take on disk
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "64MiB")]
    spool_bytes: u64,

    #[command(flatten)]
    _config: crate::config_file::ConfigArgs,
    #[command(flatten)]
    credentials: CredentialArgs,
    #[command(flatten)]
    agent_credentials: super::mesos::AgentArgs,
    #[command(flatten)]
    host: HostArgs,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    log: LogArgs,
}

/// Where the agent's files are. `doctor --agent` takes these too.
#[derive(clap::Args)]
#[command(next_help_heading = "The agent's directories, if they are not where its flags say")]
pub(crate) struct HostArgs {
    /// Its --work_dir, as this process sees it
    #[arg(long, value_name = "DIR")]
    work_dir: Option<PathBuf>,
    /// Its --runtime_dir, as this process sees it
    #[arg(long, value_name = "DIR")]
    runtime_dir: Option<PathBuf>,
    /// Where cgroups are mounted, or as a relative path the containers' parent cgroup
    #[arg(long, value_name = "DIR")]
    cgroup_root: Option<PathBuf>,
}

impl HostArgs {
    pub(crate) fn apply(&self, config: &mut Config) {
        config.work_dir.clone_from(&self.work_dir);
        config.runtime_dir.clone_from(&self.runtime_dir);
        config.cgroup_root.clone_from(&self.cgroup_root);
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
struct OutputArgs {
    /// Let users list sandboxes and read any file in them; sandboxes hold secrets
    #[arg(long)]
    sandbox_access: bool,
    /// Archive these files like stdout and stderr, as in logs/*.log; repeat it for more
    #[arg(long, value_name = "GLOB")]
    archive: Vec<FilePattern>,
    /// Output of runs that ended longer ago than this is not archived, only read on demand
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "1h")]
    backfill: Duration,
    /// How long an ended run's file must stay unchanged before its stream ends
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration, default_value = "1s")]
    quiet_period: Duration,
    /// The most followed files that are kept open
    #[arg(long, value_name = "FILES", default_value = "2048")]
    max_open_files: usize,
}

impl Args {
    fn config(&self) -> Config {
        let mut config = Config::new(&self.agent, &self.aggregator.join(","), &self.state_dir);
        config.credentials = self.credentials.credentials();
        config.agent_credentials = self.agent_credentials.credentials();
        config.interval = self.interval;
        config.spool_bytes = self.spool_bytes;
        self.host.apply(&mut config);
        config.output.sandbox_access = self.output.sandbox_access;
        config.output.archive.clone_from(&self.output.archive);
        config.output.backfill = self.output.backfill;
        config.output.quiet_period = self.output.quiet_period;
        config.output.max_open_files = self.output.max_open_files;
        config
    }
}

pub(crate) fn run(args: Args) -> Result {
    let mut runtime = Builder::new_multi_thread();
    runtime.worker_threads(WORKER_THREADS).max_blocking_threads(MAX_BLOCKING_THREADS);
    super::run(&args.log, runtime, async {
        sidelight_sidecar::run(args.config(), super::stop_signal()?).await.map_err(Error::failure)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_default_to_what_the_library_does() {
        let args: Args = crate::testing::parse_alone("--agent a --aggregator b --state-dir dir");
        assert_eq!(format!("{:#?}", args.config()), format!("{:#?}", Config::new("a", "b", "dir")));
    }
}
