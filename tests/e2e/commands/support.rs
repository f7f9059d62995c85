//! Starts the binary and collects what it wrote.

use std::{process::Stdio, time::Duration};

use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt},
    process::{Child, Command},
};

const TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) struct Outcome {
    pub(crate) code: Option<i32>,
    pub(crate) bytes: Vec<u8>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Outcome {
    #[track_caller]
    pub(crate) fn exited(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    pub(crate) fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

/// The binary, with these space-separated arguments and none of the developer's own settings.
pub(crate) fn sidelight(server: &str, args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sidelight"));
    command
        .args(args.split_whitespace())
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.env("SIDELIGHT_SERVER", server).env("TZ", "UTC");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

pub(crate) async fn run(server: &str, args: &str) -> Outcome {
    finish(sidelight(server, args).spawn().unwrap()).await
}

pub(crate) async fn finish(child: Child) -> Outcome {
    let output = with_timeout(child.wait_with_output()).await.unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    Outcome { code: output.status.code(), bytes: output.stdout, stdout, stderr }
}

pub(crate) async fn with_timeout<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(TIMEOUT, work).await.expect("the deadline passed")
}

/// Reads up to the end of the first line that holds `expected`, and returns all that was read.
pub(crate) async fn read_until(output: &mut (impl AsyncBufRead + Unpin), expected: &str) -> String {
    let mut text = String::new();
    while !text.contains(expected) {
        assert_ne!(
            with_timeout(output.read_line(&mut text)).await.unwrap(),
            0,
            "no {expected:?} in:\n{text}"
        );
    }
    text
}

pub(crate) fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), signal).unwrap();
}
