//! Starting and stopping the daemons.

use rustix::process::Signal;
use serde_json::Value;
use tokio::io::BufReader;

use crate::commands::support::{finish, read_until, run, sidelight, signal};

const AGGREGATOR: &str = "aggregator --listen 127.0.0.1:0 --log-format json";

#[tokio::test]
async fn the_aggregator_serves_logs_json_and_stops_on_either_signal() {
    let dir = tempfile::tempdir().unwrap();
    for stop in [Signal::TERM, Signal::INT] {
        let mut child = sidelight("", AGGREGATOR).env("SIDELIGHT_DATA_DIR", dir.path()).spawn().unwrap();
        let mut stderr = BufReader::new(child.stderr.take().unwrap());
        let logs = read_until(&mut stderr, "is serving").await;
        let serving: Value = serde_json::from_str(logs.lines().last().unwrap()).unwrap();
        let usage = run(serving["address"].as_str().unwrap(), "usage").await.exited(0);
        assert!(usage.stdout.contains("no agent is reporting"), "{}", usage.stdout);
        let past = run(serving["address"].as_str().unwrap(), "usage --since 1h").await.exited(0);
        assert!(past.stdout.contains("no agent reported in that period"), "{}", past.stdout);
        signal(&child, stop);
        finish(child).await.exited(0);
    }
}

#[tokio::test]
async fn a_failure_to_start_is_among_the_json_logs() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let child = sidelight("", AGGREGATOR).arg("--data-dir").arg(file.path()).spawn().unwrap();
    let line: Value = serde_json::from_str(&finish(child).await.exited(1).stderr).unwrap();
    assert!(line["message"].as_str().unwrap().contains(file.path().to_str().unwrap()), "{line}");
}

#[tokio::test]
async fn a_sidecar_reports_its_agent_and_stops_on_a_signal() {
    let cluster = sidelight_demo::Cluster::start(Default::default()).await.unwrap();
    let dir = tempfile::tempdir().unwrap();
    let mut config = sidelight_aggregator::Config::new(dir.path().join("data"));
    config.listen.set_port(0);
    let aggregator = sidelight_aggregator::Aggregator::start(config).await.unwrap();
    let server = aggregator.address().to_string();

    let args =
        format!("sidecar --agent {} --aggregator {server} --interval 100ms", cluster.agents()[0].url());
    let sidecar = sidelight("", &args).arg("--state-dir").arg(dir.path().join("state")).spawn().unwrap();
    let mut watch = sidelight(&server, "usage --watch --refresh 100ms").spawn().unwrap();
    read_until(&mut BufReader::new(watch.stdout.take().unwrap()), "1/1 agents reporting").await;
    signal(&sidecar, Signal::TERM);
    finish(sidecar).await.exited(0);
}

#[tokio::test]
async fn doctor_checks_a_host_with_no_aggregator() {
    let cluster = sidelight_demo::Cluster::start(Default::default()).await.unwrap();
    // The server is not an address, so the command would fail if it were used.
    let check = async |url: &str| run("not an address", &format!("doctor --agent {url}")).await;
    assert!(check(cluster.agents()[0].url()).await.exited(0).stdout.contains("--isolation"));
    assert!(check(cluster.master_url()).await.exited(7).stdout.contains("master"));
}
