//! The peer for output: rsyslog, from `imfile` to a TCP socket that hashes and stores nothing.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::timeout;
use xxhash_rust::xxh3::Xxh3;

use super::site::GIVE_UP;
use crate::process::Process;

pub(super) struct Rsyslog {
    program: &'static str,
    pub(super) version: String,
}

pub(super) struct Shipped {
    pub(super) time: Duration,
    pub(super) hash: u128,
    pub(super) peak_mib: f64,
}

impl Rsyslog {
    pub(super) fn find() -> Option<Self> {
        ["rsyslogd", "/usr/sbin/rsyslogd"].into_iter().find_map(|program| {
            let banner = String::from_utf8(Command::new(program).arg("-v").output().ok()?.stdout).ok()?;
            Some(Self { program, version: format!("rsyslog {}", banner.split_whitespace().nth(1)?) })
        })
    }

    /// From the start of its process until all of the file has arrived.
    pub(super) async fn ship(&self, file: &Path, bytes: u64) -> Result<Shipped> {
        let began = Instant::now();
        let (process, mut socket, _dir) = self.start(&[file.to_owned()]).await?;
        let (mut hash, mut received, mut buffer) = (Xxh3::new(), 0, vec![0; 1 << 20]);
        while received < bytes {
            let length = timeout(GIVE_UP, socket.read(&mut buffer)).await.context("rsyslog stalled")??;
            ensure!(length > 0, "rsyslog hung up after {received} of {bytes} bytes");
            hash.update(&buffer[..length]);
            received += length as u64;
        }
        Ok(Shipped { time: began.elapsed(), hash: hash.digest128(), peak_mib: process.peak_resident_mib()? })
    }

    /// Follows files that have something in them already, and counts the bytes that arrive.
    pub(super) async fn follow(&self, files: &[PathBuf]) -> Result<(Process, watch::Receiver<usize>)> {
        let (process, mut socket, dir) = self.start(files).await?;
        let (count, received) = watch::channel(0);
        tokio::spawn(async move {
            let (_dir, mut buffer) = (dir, vec![0; 1 << 20]);
            while let Ok(length @ 1..) = socket.read(&mut buffer).await {
                count.send_modify(|bytes| *bytes += length);
            }
        });
        Ok((process, received))
    }

    async fn start(&self, files: &[PathBuf]) -> Result<(Process, TcpStream, TempDir)> {
        let (dir, listener) = (tempfile::tempdir()?, TcpListener::bind("127.0.0.1:0").await?);
        let config = dir.path().join("rsyslog.conf");
        fs::write(&config, configuration(dir.path(), files, listener.local_addr()?.port()))?;
        let process = Process::start(Command::new(self.program).args(["-n", "-iNONE", "-f"]).arg(config))?;
        let (socket, _) = timeout(GIVE_UP, listener.accept()).await.context("rsyslog did not connect")??;
        Ok((process, socket, dir))
    }
}

/// Bare lines with no header, in large batches from a queue in memory. One worker keeps them in order.
fn configuration(dir: &Path, files: &[PathBuf], port: u16) -> String {
    let input = |file: &PathBuf| {
        format!("input(type=\"imfile\" file=\"{}\" tag=\"task\" ruleset=\"ship\")\n", file.display())
    };
    format!(
        r#"global(workDirectory="{}")
module(load="imfile" mode="inotify")
template(name="bare" type="string" string="%rawmsg%\n")
ruleset(name="ship" queue.type="FixedArray" queue.size="100000" queue.dequeueBatchSize="4096") {{
    action(type="omfwd" target="127.0.0.1" port="{port}" protocol="tcp" template="bare")
}}
{}"#,
        dir.display(),
        files.iter().map(input).collect::<String>()
    )
}
