//! Streams through nginx, as curl and the Python example see them.

use std::process::Stdio;

use sidelight_demo::{Framework, FrameworkInfo, Task};
use sidelight_tests::{Gate, soon, until};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};

use crate::faults::client::Client;
use crate::faults::daemon::{BINARY, Daemon};
use crate::faults::nginx::Nginx;
use crate::faults::rig::{PLAIN, Rig};

const FOLLOW: &str = "/v1/output?task=t&follow=true";
/// Curl's exit code for a body that stops before its end.
const PARTIAL_FILE: i32 = 18;

/// The task `t` has printed `before`, and waits at the gate.
struct Proxied {
    nginx: Nginx,
    gate: Gate,
    _framework: Framework,
    rig: Rig,
}

impl Proxied {
    async fn start(after_gate: &str) -> Self {
        let (rig, gate) = (Rig::start(1).await, Gate::closed());
        let aggregator = rig.target.borrow().unwrap();
        let framework = rig.cluster.register(FrameworkInfo::new("jobs"));
        let task = Task::new("t", &format!("echo before; {}; {after_gate}", gate.wait()));
        framework.launch(&rig.cluster.agents()[PLAIN], task);
        Self { nginx: Nginx::before(aggregator).await, gate, _framework: framework, rig }
    }

    /// Calls a route through each configuration, and waits for a line that holds `first`.
    async fn curl(&self, route: &str, first: &str) -> Vec<(Child, BufReader<ChildStdout>)> {
        let mut calls = Vec::new();
        for url in &self.nginx.http {
            let mut curl = client("curl", &["-sfN", &format!("{url}{route}")]);
            let (mut body, mut text) = (BufReader::new(curl.stdout.take().unwrap()), String::new());
            while !text.contains(first) {
                assert_ne!(soon(body.read_line(&mut text)).await.unwrap(), 0, "{url}{route}: {text}");
            }
            calls.push((curl, body));
        }
        calls
    }

    /// Starts a reader of raw output in Python through each configuration, as the only readers so far.
    async fn python(&self) -> Vec<Child> {
        let script = "import sys, urllib.request
urllib.request.urlopen(sys.argv[1] + '/v1/output?task=t&follow=true').read()";
        let readers = self.nginx.http.iter().map(|url| client("python3", &["-Bc", script, url]));
        let (readers, url) = (readers.collect(), format!("{}/metrics", self.rig.front.url));
        let metrics = async || client("curl", &["-s", &url]).wait_with_output().await.unwrap().stdout;
        until(metrics, |text| String::from_utf8_lossy(text).contains("sidelight_output_readers 3\n")).await;
        readers
    }
}

fn client(program: &str, arguments: &[&str]) -> Child {
    let mut command = Command::new(program);
    command.args(arguments).env("no_proxy", "*").stdout(Stdio::piped()).stderr(Stdio::piped());
    command.kill_on_drop(true).spawn().unwrap()
}

/// For each call, how many more bytes came, and curl's exit code.
async fn finish(calls: Vec<(Child, BufReader<ChildStdout>)>) -> (Vec<usize>, Vec<i32>) {
    let (mut lengths, mut codes) = (Vec::new(), Vec::new());
    for (mut curl, mut body) in calls {
        lengths.push(soon(body.read_to_end(&mut Vec::new())).await.unwrap());
        codes.push(curl.wait().await.unwrap().code().unwrap());
    }
    (lengths, codes)
}

async fn assert_incomplete(readers: Vec<Child>) {
    for reader in readers {
        let outcome = soon(reader.wait_with_output()).await.unwrap();
        assert!(String::from_utf8_lossy(&outcome.stderr).contains("IncompleteRead"), "{outcome:?}");
    }
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn events_and_bytes_pass_nginx_while_their_stream_is_open() {
    let proxied = Proxied::start("true").await;
    // Each sends far less than fills a buffer of nginx's, and none can end while the gate is closed.
    for (route, first) in [
        (FOLLOW, "before"),
        ("/v1/output/read?task=t&follow=true", "YmVmb3JlCg=="),
        ("/v1/output/events?task=t&since=1h&lines=true", "YmVmb3Jl"),
        ("/v1/usage/events?task=none&interval_seconds=3600", "coverage"),
    ] {
        proxied.curl(route, first).await;
    }
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_whole_body_passes_nginx_to_its_last_byte_for_a_slow_reader() {
    let proxied = Proxied::start("head -c 20000000 /dev/zero").await;
    let mut calls = proxied.curl(FOLLOW, "before").await;
    proxied.gate.open();
    // The call with HTTP/1.0 is read last, so the aggregator has to wait for it.
    calls.reverse();
    assert_eq!(finish(calls).await, (vec![20_000_000; 3], vec![0; 3]));
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_body_cut_at_a_gap_is_an_error_behind_nginx() {
    let proxied = Proxied::start(": > stdout").await;
    let readers = proxied.python().await;
    let calls = proxied.curl(FOLLOW, "before").await;
    proxied.gate.open();
    assert_eq!(finish(calls).await.1, [PARTIAL_FILE; 3]);
    assert_incomplete(readers).await;
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_body_cut_by_the_aggregators_stop_or_death_is_an_error_behind_nginx() {
    for is_killed in [false, true] {
        let mut proxied = Proxied::start("true").await;
        let readers = proxied.python().await;
        let calls = proxied.curl(FOLLOW, "before").await;
        if is_killed {
            let events = proxied.curl("/v1/output/events?task=t", "cursor").await;
            proxied.rig.kill_aggregator();
            assert_eq!(finish(events).await.1, [PARTIAL_FILE; 3]);
        } else {
            proxied.rig.aggregator.terminate().await;
        }
        assert_eq!(finish(calls).await.1, [PARTIAL_FILE; 3], "killed: {is_killed}");
        assert_incomplete(readers).await;
    }
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_sidecar_and_a_reader_speak_grpc_through_nginx() {
    // By default nginx takes no request of over 1 MiB, and a sidecar's stream is one request.
    let mut proxied = Proxied::start("head -c 3000000 /dev/urandom").await;
    let (Proxied { nginx, gate, rig, .. }, size) = (&mut proxied, "before\n".len() + 3_000_000);
    rig.hosts[PLAIN].sidecar.kill();
    let mut sidecar = Daemon::sidecar(rig.cluster.agents()[PLAIN].url(), &nginx.grpc);
    sidecar.start();
    Client::new(&nginx.grpc).until_reporting(1).await;
    gate.open();
    let logs = client(BINARY, &["logs", "-f", "t", "--server", &nginx.grpc]);
    let logs = soon(logs.wait_with_output()).await.unwrap();
    assert_eq!((logs.stdout.len(), logs.status.code()), (size, Some(0)));
}
