//! A `sidelight` process that can be killed, started again, and given a full disk or another clock.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, kill_process_group, prlimit};
use sidelight_tests::until;
use tempfile::TempDir;

use crate::faults::small_disk::SmallDisk;

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_sidelight");

/// A write beyond the limit on file sizes must fail as on a full disk, and not end the process.
const IGNORING_SIGXFSZ: &str = r#"trap '' XFSZ; exec "$@""#;

/// Debian's `libfaketime`, if it is installed.
pub(crate) fn faketime() -> Option<PathBuf> {
    let folders = fs::read_dir("/usr/lib").ok()?.flatten();
    folders.map(|folder| folder.path().join("faketime/libfaketimeMT.so.1")).find(|path| path.exists())
}

pub(crate) struct Daemon {
    /// The program and its arguments.
    pub(crate) command: Vec<String>,
    pub(crate) environment: &'static [(&'static str, &'static str)],
    /// Its data or state directory.
    pub(crate) dir: PathBuf,
    disk: Option<SmallDisk>,
    home: TempDir,
    child: Option<Child>,
    clock_ahead_seconds: Option<i64>,
}

impl Daemon {
    pub(crate) fn aggregator() -> Self {
        Self::new("aggregator --listen 127.0.0.1:0 --data-dir")
    }

    /// With several samples in each flush and with lines that gather, as in a large cluster.
    pub(crate) fn flushing(mut self) -> Self {
        self.command.extend(["--flush-interval", "600ms"].map(str::to_owned));
        self
    }

    /// One of several, whose store these flags name. It has no directory.
    pub(crate) fn sharing_aggregator(flags: &str) -> Self {
        let mut daemon = Self::aggregator();
        let at = daemon.command.iter().position(|word| word == "--data-dir").unwrap();
        daemon.command.splice(at..at + 2, flags.split(' ').map(str::to_owned));
        daemon
    }

    pub(crate) fn sidecar(agent: &str, aggregator: &str) -> Self {
        // The stand-in's files keep the true time while the sidecar's clock steps, and must not look old.
        let settings = "--interval 200ms --quiet-period 1s --backfill 30d";
        Self::new(&format!("sidecar --agent {agent} --aggregator {aggregator} {settings} --state-dir"))
    }

    fn new(arguments: &str) -> Self {
        let home = tempfile::tempdir().unwrap();
        let dir = home.path().join("dir");
        let words = arguments.split(' ').chain([dir.to_str().unwrap(), "--log-format", "json"]);
        let command = [BINARY].into_iter().chain(words).map(str::to_owned).collect();
        Self { command, environment: &[], dir, disk: None, home, child: None, clock_ahead_seconds: None }
    }

    /// Runs another build of Sidelight from its next start on.
    pub(crate) fn use_binary(&mut self, path: &str) {
        self.command[0] = path.to_owned();
    }

    /// Another process with the same arguments, and so the same directory.
    pub(crate) fn twin(&self) -> Self {
        let mut twin = Self::new("");
        twin.command.clone_from(&self.command);
        twin
    }

    /// Runs it under another program from now on.
    pub(crate) fn wrap(&mut self, words: &[&str]) {
        self.command.splice(..0, words.iter().map(ToString::to_string));
    }

    /// Gives its directory a file system of its own from its next start on.
    pub(crate) async fn use_small_disk(&mut self, mib: u64) {
        let disk = SmallDisk::mount(&self.dir, mib).await;
        match self.command.iter().position(|word| word == "--state-dir") {
            // From inside the disk's user namespace, a sidecar could not read its tasks' environments.
            Some(place) => self.command[place + 1] = disk.path.display().to_string(),
            // SQLite resolves the links in its path, so it must be inside.
            None => self.wrap(&disk.entrance().split(' ').collect::<Vec<_>>()),
        }
        self.disk = Some(disk);
    }

    pub(crate) fn fill_disk(&self) {
        self.disk.as_ref().unwrap().fill();
    }

    /// Undoes both kinds of full disk.
    pub(crate) fn free_disk(&self) {
        self.disk.iter().for_each(SmallDisk::free);
        self.limit_files(None);
    }

    /// Its directory as this process sees it.
    pub(crate) fn files(&self) -> &Path {
        self.disk.as_ref().map_or(&self.dir, |disk| &disk.path)
    }

    pub(crate) fn is_running(&self) -> bool {
        self.child.is_some()
    }

    pub(crate) fn start(&mut self) {
        assert!(!self.is_running());
        let mut command = Command::new("sh");
        command.args(["-c", IGNORING_SIGXFSZ, "sh"]).args(&self.command).process_group(0);
        let is_setting =
            |name: &str| ["SIDELIGHT_", "AWS_", "PG"].iter().any(|start| name.starts_with(start));
        for (name, _) in std::env::vars_os().filter(|(name, _)| is_setting(&name.to_string_lossy())) {
            command.env_remove(name);
        }
        command.envs(self.environment.iter().copied());
        if self.clock_ahead_seconds.is_some() {
            command.env("LD_PRELOAD", faketime().unwrap()).env("FAKETIME_TIMESTAMP_FILE", self.path("clock"));
            for name in [
                "FAKETIME_CACHE_DURATION",
                "FAKETIME_DONT_FAKE_MONOTONIC",
                "FAKETIME_DISABLE_SHM",
                "NO_FAKE_STAT",
            ] {
                command.env(name, "1");
            }
        }
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(self.path("log")).unwrap());
        self.child = Some(command.spawn().unwrap());
    }

    /// Starts an aggregator, and waits until it says where it listens.
    pub(crate) async fn serve(&mut self) -> SocketAddr {
        self.start();
        let address = |line: &str| {
            serde_json::from_str::<serde_json::Value>(line).ok()?["address"].as_str()?.parse().ok()
        };
        let ask = async || {
            self.assert_alive();
            self.log().lines().find_map(address)
        };
        until(ask, Option::is_some).await.unwrap()
    }

    #[track_caller]
    pub(crate) fn assert_alive(&mut self) {
        let exit = self.child.as_mut().and_then(|child| child.try_wait().unwrap());
        self.child.take_if(|_| exit.is_some());
        assert!(exit.is_none() && !self.log().contains("panicked"), "{exit:?}: {}", self.log());
    }

    /// `kill -9`, if it is running.
    pub(crate) fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            child.wait().unwrap();
        }
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// SIGTERM, after which it must exit with 0.
    pub(crate) async fn terminate(&mut self) {
        self.signal(Signal::TERM);
        assert!(self.exit().await.success(), "{}", self.log());
    }

    pub(crate) async fn exit(&mut self) -> ExitStatus {
        let status = until(async || self.child.as_mut().unwrap().try_wait().unwrap(), Option::is_some).await;
        self.child = None;
        status.unwrap()
    }

    /// Makes every write beyond this offset of any file fail, if it is running.
    pub(crate) fn limit_files(&self, bytes: Option<u64>) {
        if self.is_running() {
            prlimit(Some(self.pid()), Resource::Fsize, Rlimit { current: bytes, maximum: None }).unwrap();
        }
    }

    /// Moves its wall clock, which it notices within a second. The first call must precede its start.
    pub(crate) fn set_clock(&mut self, ahead_seconds: impl FnOnce(i64) -> i64) {
        let seconds = ahead_seconds(self.clock_ahead_seconds.unwrap_or(0));
        self.clock_ahead_seconds = Some(seconds);
        fs::write(self.path("new clock"), format!("{seconds:+}\n")).unwrap();
        fs::rename(self.path("new clock"), self.path("clock")).unwrap();
    }

    pub(crate) fn is_clock_off(&self) -> bool {
        self.clock_ahead_seconds.is_some_and(|seconds| seconds != 0)
    }

    /// Kills it and deletes its directory.
    pub(crate) fn lose_directory(&mut self) {
        self.kill();
        // Removing a mount point from outside its namespace would unmount it.
        let target = match &self.disk {
            Some(disk) => vec![disk.path.to_str().unwrap(), "-mindepth", "1"],
            None => vec![self.dir.to_str().unwrap()],
        };
        assert!(
            !self.dir.exists()
                || Command::new("find").args(target).arg("-delete").status().unwrap().success()
        );
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(self.child.as_ref().unwrap())
    }

    /// What it has logged since its last start.
    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("log")).unwrap_or_default()).into_owned()
    }

    /// For a file that goes when this is dropped.
    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.home.path().join(name)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("{}:\n{}", self.command.join(" "), self.log());
        }
    }
}
