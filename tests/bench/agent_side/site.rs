//! A stand-in Mesos with running tasks, an aggregator, and the sidecars between them.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, getrlimit, kill_process_group};
use sidelight_demo::{Agent, AgentConfig, Cluster, Config, Framework, Task};
use sidelight_proto::v1::usage_service_client::UsageServiceClient;
use sidelight_proto::v1::{ListRunsRequest, RunTotals, Selector};
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

use crate::process::{self, Process};

pub(super) const GIVE_UP: Duration = Duration::from_secs(120);
/// Tasks that are starting at once.
const LAUNCH_GROUP: usize = 50;
/// The sidecar's for one container: five cgroup files, two of output and a pidfd, with room to spare.
const DESCRIPTORS_PER_TASK: u64 = 10;

pub(super) struct Site {
    pub(super) tasks: Vec<Running>,
    pub(super) aggregator: Option<Process>,
    pub(super) address: SocketAddr,
    pub(super) cluster: Cluster,
    binary: PathBuf,
    dir: TempDir,
}

pub(super) struct Running {
    pub(super) task_id: String,
    pub(super) container_id: String,
    pub(super) sandbox: PathBuf,
    pub(super) helper: Pid,
}

impl Site {
    pub(super) async fn start(binary: &Path, agents: usize) -> Result<Self> {
        let mut config = Config::default();
        config.leaves_runs_alone = true;
        config.agents = (0..agents).map(|number| AgentConfig::new(&format!("agent-{number}"))).collect();
        for agent in &mut config.agents {
            (agent.cpus, agent.memory_mb) = (256.0, 1_048_576.0);
        }
        let mut site = Self {
            tasks: Vec::new(),
            aggregator: None,
            address: process::free_address()?,
            cluster: Cluster::start(config).await?,
            binary: binary.into(),
            dir: tempfile::tempdir()?,
        };
        site.restart_aggregator().await?;
        Ok(site)
    }

    /// Kills the aggregator, if there is one, and starts another on its directory.
    pub(super) async fn restart_aggregator(&mut self) -> Result<()> {
        self.aggregator = None;
        self.aggregator = Some(Process::aggregator(&self.binary, self.address, &self.data_dir()).await?);
        Ok(())
    }

    pub(super) fn aggregator(&self) -> Result<&Process> {
        self.aggregator.as_ref().context("the aggregator is not running")
    }

    pub(super) fn data_dir(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    /// Launches each task, given with its id, on the agents in turn, and waits until all run.
    pub(super) async fn launch(&mut self, tasks: &[(&Framework, String, Task)]) -> Result<()> {
        let needed = DESCRIPTORS_PER_TASK * tasks.len() as u64;
        let limit = getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
        ensure!(
            limit >= needed,
            "{} tasks need {needed} descriptors and the hard limit is {limit}; raise it with `ulimit -Hn`",
            tasks.len()
        );
        let agents = self.cluster.agents();
        let placed: Vec<_> = tasks.iter().zip(agents.iter().cycle()).collect();
        for group in placed.chunks(LAUNCH_GROUP) {
            group.iter().for_each(|((framework, _, task), agent)| framework.launch(agent, task.clone()));
            for ((framework, task_id, _), agent) in group {
                let status = timeout(GIVE_UP, framework.wait_for_running(task_id)).await;
                let container_id = status.ok().and_then(|status| status.container_id);
                let container_id = container_id.with_context(|| format!("{task_id} did not start"))?;
                let runtime = agent.work_dir().with_file_name("runtime/containers").join(&container_id);
                let helper = Pid::from_raw(fs::read_to_string(runtime.join("pid"))?.parse()?);
                self.tasks.push(Running {
                    task_id: task_id.clone(),
                    sandbox: sandbox(agent, framework, task_id, &container_id),
                    container_id,
                    helper: helper.context("a helper has no pid")?,
                });
            }
        }
        Ok(())
    }

    /// A sidecar with default settings for each agent. They start in turn over a second, as sidecars
    /// that sample in step would hold each other up here, which those of a real cluster cannot.
    pub(super) async fn start_sidecars(&self, cgroup_mount: Option<&Path>) -> Result<Vec<Process>> {
        self.start_sidecars_with(cgroup_mount, &[]).await
    }

    pub(super) async fn start_sidecars_with(
        &self,
        cgroup_mount: Option<&Path>,
        flags: &[&str],
    ) -> Result<Vec<Process>> {
        let (agents, mut sidecars) = (self.cluster.agents(), Vec::new());
        for agent in agents.iter() {
            if !sidecars.is_empty() {
                sleep(Duration::from_secs(1) / agents.len() as u32).await;
            }
            let mut command = Command::new(&self.binary);
            command.args(["sidecar", "--log-level", "error", "--agent", agent.url()]);
            command.args(["--aggregator", &self.address.to_string()]).args(flags);
            command.arg("--state-dir").arg(self.dir.path().join(agent.hostname()));
            command.args(cgroup_mount.iter().flat_map(|mount| [Path::new("--cgroup-root"), mount]));
            sidecars.push(Process::start(&mut command)?);
        }
        Ok(sidecars)
    }

    pub(super) async fn until_runs_stored(&self, runs: usize) -> Result<()> {
        let began = Instant::now();
        let mut client = UsageServiceClient::new(process::channel(self.address).await?);
        loop {
            let listed = client.list_runs(ListRunsRequest { page_size: 1, ..Default::default() }).await?;
            let RunTotals { runs: stored, .. } = listed.into_inner().totals.unwrap_or_default();
            if stored as usize == runs {
                return Ok(());
            }
            ensure!(began.elapsed() < GIVE_UP, "{stored} runs are stored and there are {runs}");
            sleep(Duration::from_millis(500)).await;
        }
    }
}

impl Drop for Site {
    /// The stand-in would read all of `/proc` for each container that it had to kill.
    fn drop(&mut self) {
        for task in &self.tasks {
            let _ = kill_process_group(task.helper, Signal::KILL);
        }
    }
}

impl Running {
    /// Opens its `stdout` the way that the task has it open.
    pub(super) fn stdout(&self) -> Result<File> {
        Ok(File::options().append(true).open(self.sandbox.join("stdout"))?)
    }

    pub(super) fn selector(&self) -> Selector {
        Selector { task: vec![self.task_id.clone()], ..Default::default() }
    }
}

pub(super) fn sandbox(
    agent: &Agent,
    framework: &Framework,
    executor_id: &str,
    container_id: &str,
) -> PathBuf {
    let (agent_id, framework_id) = (agent.id(), framework.id());
    let path =
        format!("slaves/{agent_id}/frameworks/{framework_id}/executors/{executor_id}/runs/{container_id}");
    agent.work_dir().join(path)
}
