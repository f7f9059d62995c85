//! The `sidelight` binary: its daemons and its client commands.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};

use serde_json::Value;
use sidelight_proto::json::from_value;
use sidelight_proto::v1::{GetUsageResponse, ListRunsResponse};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::units::Unit;
use super::{Agent, Daemon, Host, PATIENCE, eventually, free_port, get};

/// The default would be a finding on a host with a small disk.
pub(super) const DISK_BUDGET: &str = "1GiB";

/// An aggregator and the sidecars that report to it.
pub(crate) struct Sidelight {
    pub(crate) url: String,
    sidecars: Vec<Daemon>,
    aggregator: Option<Daemon>,
    /// In place of those, the sidecar's unit and the aggregator's.
    units: Vec<Unit>,
}

impl Sidelight {
    pub(crate) async fn start(host: &Host, aggregator_flags: &[&str]) -> Self {
        let (directory, address) = (host.new_directory("aggregator"), format!("127.0.0.1:{}", free_port()));
        let mut command = Daemon::command(binary());
        command.args([
            "aggregator",
            "--listen",
            &address,
            "--data-dir",
            "data",
            "--disk-budget",
            DISK_BUDGET,
        ]);
        command.args(aggregator_flags);
        let (mut aggregator, url) = (Daemon::start(command, &directory), format!("http://{address}"));
        aggregator.wait_for(&format!("{url}/readyz")).await;
        Self { url, sidecars: Vec::new(), aggregator: Some(aggregator), units: Vec::new() }
    }

    /// An aggregator and one sidecar. They are run by the package's units if it is installed and chosen.
    pub(crate) async fn start_as_shipped(host: &Host, agent: &Agent) -> Self {
        if !is_packaged() {
            let mut sidelight = Self::start(host, &[]).await;
            sidelight.add_sidecar(host, agent, &[]).await;
            return sidelight;
        }
        let address = format!("127.0.0.1:{}", free_port());
        let units = ["sidecar", "aggregator"].map(|daemon| Unit::start(daemon, &address, &agent.url)).into();
        let url = format!("http://{address}");
        eventually("the aggregator's unit", async || get(&format!("{url}/readyz")).await).await;
        let sidelight = Self { url, sidecars: Vec::new(), aggregator: None, units };
        sidelight.wait_for_sidecar().await;
        sidelight
    }

    pub(crate) fn restart_sidecar(&mut self) {
        self.units.iter().take(1).for_each(Unit::restart);
        self.sidecars.iter_mut().for_each(Daemon::start_again);
    }

    pub(crate) fn kill_sidecars(&mut self) {
        self.sidecars.clear();
    }

    pub(crate) async fn wait_for_sidecar(&self) {
        eventually("a sidecar to report", async || {
            let coverage = self.usage(&[]).await.coverage.unwrap();
            (coverage.agents_reporting > 0).then_some(()).ok_or(format!("{coverage:?}"))
        })
        .await;
    }

    pub(crate) async fn wait_for_finding(&self, words: &str) -> String {
        eventually(&format!("the doctor to say {words:?}"), async || {
            let report = String::from_utf8(self.run(&["doctor"]).await.stdout).unwrap();
            if report.contains(words) { Ok(report) } else { Err(report) }
        })
        .await
    }

    /// Returns once the sidecar reports.
    pub(crate) async fn add_sidecar(&mut self, host: &Host, agent: &Agent, flags: &[&str]) {
        self.start_sidecar(Daemon::command(binary()), &host.new_directory("sidecar"), agent, flags).await;
    }

    /// Runs it as `nobody`, with these capabilities as `setpriv` takes them.
    pub(crate) async fn add_unprivileged_sidecar(&mut self, host: &Host, agent: &Agent, capabilities: &str) {
        let (mut command, directory) = (Daemon::command("setpriv"), host.new_directory("sidecar"));
        std::os::unix::fs::chown(&directory, Some(65534), None).unwrap();
        command.args(["--reuid=65534", "--regid=65534", "--clear-groups", "--no-new-privs"]);
        command
            .args(["inh-caps", "ambient-caps", "bounding-set"].map(|set| format!("--{set}={capabilities}")));
        command.arg(binary());
        self.start_sidecar(command, &directory, agent, &[]).await;
    }

    async fn start_sidecar(
        &mut self,
        mut command: std::process::Command,
        directory: &Path,
        agent: &Agent,
        flags: &[&str],
    ) {
        command.args(["sidecar", "--aggregator", &self.url, "--state-dir", "state"]).args(flags);
        if !flags.contains(&"--agent") {
            command.args(["--agent", &agent.url]);
        }
        let mut sidecar = Daemon::start(command, directory);
        eventually("the sidecar to report", async || {
            sidecar.assert_running();
            let coverage = self.usage(&[]).await.coverage.unwrap();
            (coverage.agents_reporting as usize > self.sidecars.len())
                .then_some(())
                .ok_or(format!("{coverage:?}"))
        })
        .await;
        self.sidecars.push(sidecar);
    }

    /// What all the daemons have logged.
    pub(crate) fn logs(&self) -> String {
        self.sidecars.iter().chain(&self.aggregator).map(Daemon::log).collect()
    }

    /// Starts a client command, with its output piped.
    pub(crate) fn spawn(&self, arguments: &[&str]) -> Child {
        let mut command = Command::from(Daemon::command(binary()));
        command.env("SIDELIGHT_SERVER", &self.url).args(arguments);
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap()
    }

    pub(crate) async fn run(&self, arguments: &[&str]) -> Output {
        let output = timeout(PATIENCE, self.spawn(arguments).wait_with_output()).await;
        output.unwrap_or_else(|_| panic!("sidelight {arguments:?} did not return")).unwrap()
    }

    /// What a command prints. It must succeed.
    pub(crate) async fn stdout(&self, arguments: &[&str]) -> Vec<u8> {
        let Output { status, stdout, stderr } = self.run(arguments).await;
        assert!(status.success(), "sidelight {arguments:?}: {status}: {}", String::from_utf8_lossy(&stderr));
        stdout
    }

    pub(crate) async fn json(&self, command: &str, flags: &[&str]) -> Value {
        serde_json::from_slice(&self.stdout(&[&[command, "--json"], flags].concat()).await).unwrap()
    }

    pub(crate) async fn usage(&self, flags: &[&str]) -> GetUsageResponse {
        from_value(self.json("usage", flags).await).unwrap()
    }

    /// All runs, once there are that many, all have ended, and the end of every task of theirs is known.
    pub(crate) async fn ended_runs(&self, count: usize) -> ListRunsResponse {
        eventually(&format!("{count} ended runs"), async || {
            let answer: ListRunsResponse = from_value(self.json("runs", &[]).await).unwrap();
            let unsettled = answer
                .runs
                .iter()
                .find(|run| run.ended_at.is_none() || run.tasks.iter().any(|task| task.ended_at.is_none()));
            if answer.runs.len() < count || unsettled.is_some() {
                return Err(format!("there are {}; not settled: {unsettled:#?}", answer.runs.len()));
            }
            assert_eq!(answer.runs.len(), count, "there are more runs than Mesos made");
            Ok(answer)
        })
        .await
    }
}

fn is_packaged() -> bool {
    env::var_os("SIDELIGHT_PACKAGED").is_some_and(|value| !value.is_empty())
}

/// The package's binary, or else the one that Cargo built with the same profile as this test.
fn binary() -> PathBuf {
    if is_packaged() {
        return "/usr/bin/sidelight".into();
    }
    let path = env::current_exe().unwrap().ancestors().nth(2).unwrap().join("sidelight");
    assert!(path.exists(), "there is no {}: run `cargo build` first", path.display());
    path
}
