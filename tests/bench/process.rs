//! Child processes, and what the kernel says that they use.

use std::ffi::OsStr;
use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use tonic::transport::Channel;

const START_TIMEOUT: Duration = Duration::from_secs(300);

/// Killed when dropped.
pub(crate) struct Process(Child);

impl Process {
    pub(crate) fn start(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::null()).spawn();
        Ok(Self(child.with_context(|| format!("cannot start {:?}", command.get_program()))?))
    }

    /// Starts an aggregator, and waits until it answers.
    pub(crate) async fn aggregator(binary: &Path, address: SocketAddr, dir: &Path) -> Result<Self> {
        Self::aggregator_with(binary, address, dir, &[]).await
    }

    pub(crate) async fn aggregator_with(
        binary: &Path,
        address: SocketAddr,
        dir: &Path,
        flags: &[&str],
    ) -> Result<Self> {
        let flags = flags.iter().map(OsStr::new).chain(["--data-dir".as_ref(), dir.as_os_str()]);
        Self::any_aggregator(binary, address, flags).await
    }

    /// The flags must name its store.
    pub(crate) async fn any_aggregator(
        binary: &Path,
        address: SocketAddr,
        flags: impl IntoIterator<Item: AsRef<OsStr>>,
    ) -> Result<Self> {
        let mut command = Command::new(binary);
        command.args(["aggregator", "--log-level", "warn", "--listen", &address.to_string()]);
        let mut process = Self::start(command.args(flags))?;
        let began = Instant::now();
        let (client, url) = (http_client()?, format!("http://{address}/healthz"));
        while client.get(&url).send().await.is_err() {
            if let Some(status) = process.0.try_wait()? {
                bail!("the aggregator stopped with {status}");
            }
            ensure!(began.elapsed() < START_TIMEOUT, "the aggregator did not start");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(process)
    }

    pub(crate) fn id(&self) -> u32 {
        self.0.id()
    }

    /// Asks it to stop, and waits until it has.
    pub(crate) async fn stop(mut self) -> Result<()> {
        kill_process(Pid::from_child(&self.0), Signal::TERM)?;
        while self.0.try_wait()?.is_none() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }

    /// User and system time of all its threads.
    pub(crate) fn cpu_seconds(&self) -> Result<f64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0.id()))?;
        let fields = stat.rsplit_once(") ").context("an odd /proc stat file")?.1.split(' ');
        let ticks: u64 = fields.skip(11).take(2).map(str::parse::<u64>).sum::<Result<_, _>>()?;
        Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
    }

    /// The most that has ever been resident.
    pub(crate) fn peak_resident_mib(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
        Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub(crate) fn build_sidelight() -> Result<PathBuf> {
    let output = Command::new(env!("CARGO"))
        .args(["build", "--release", "--package", "sidelight", "--message-format", "json-render-diagnostics"])
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "the build failed");
    let executable =
        |line| Some(serde_json::from_str::<serde_json::Value>(line).ok()?["executable"].as_str()?.into());
    String::from_utf8(output.stdout)?.lines().rev().find_map(executable).context("cargo named no binary")
}

pub(crate) fn raise_descriptor_limit() -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    Ok(setrlimit(Resource::Nofile, Rlimit { current: limit.maximum.or(Some(1 << 20)), ..limit })?)
}

pub(crate) fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

pub(crate) async fn channel(address: SocketAddr) -> Result<Channel> {
    Ok(Channel::from_shared(format!("http://{address}"))?.connect().await?)
}

pub(crate) fn http_client() -> Result<reqwest::Client> {
    let _ = sidelight_common::secret_file::crypto().install_default();
    Ok(reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?)
}

/// The bytes of all files beneath a folder.
pub(crate) fn folder_bytes(dir: &Path) -> u64 {
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => folder_bytes(&entry.path()),
        found => found.map_or(0, |found| found.len()),
    };
    fs::read_dir(dir).into_iter().flatten().flatten().map(size).sum()
}
