//! The peer for output: rsyslog, from `imfile` to a TCP socket that hashes and stores nothing.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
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
        let (dir, listener) = (tempfile::tempdir()?, TcpListener::bind("127.0.0.1:0").await?);
        let config = dir.path().join("rsyslog.conf");
        fs::write(&config, configuration(dir.path(), file, listener.local_addr()?.port()))?;
        let began = Instant::now();
        let process = Process::start(Command::new(self.program).args(["-n", "-iNONE", "-f"]).arg(config))?;
        let (mut socket, _) =
            timeout(GIVE_UP, listener.accept()).await.context("rsyslog did not connect")??;
        let (mut hash, mut received, mut buffer) = (Xxh3::new(), 0, vec![0; 1 << 20]);
        while received < bytes {
            let length = timeout(GIVE_UP, socket.read(&mut buffer)).await.context("rsyslog stalled")??;
            ensure!(length > 0, "rsyslog hung up after {received} of {bytes} bytes");
            hash.update(&buffer[..length]);
            received += length as u64;
        }
        Ok(Shipped { time: began.elapsed(), hash: hash.digest128(), peak_mib: process.peak_resident_mib()? })
    }
}

/// Bare lines with no header, in large batches from a queue in memory. One worker keeps them in order.
fn configuration(dir: &Path, file: &Path, port: u16) -> String {
    format!(
        r#"global(workDirectory="{}")
module(load="imfile" mode="inotify")
template(name="bare" type="string" string="%rawmsg%\n")
ruleset(name="ship" queue.type="FixedArray" queue.size="100000" queue.dequeueBatchSize="4096") {{
    action(type="omfwd" target="127.0.0.1" port="{port}" protocol="tcp" template="bare")
}}
input(type="imfile" file="{}" tag="task" ruleset="ship")
"#,
        dir.display(),
        file.display()
    )
}
