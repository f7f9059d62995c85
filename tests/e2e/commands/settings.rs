//! The daemons' configuration files.

use serde_json::Value;
use tempfile::NamedTempFile;

use crate::commands::support::{Outcome, finish, sidelight};

async fn start(daemon: &str, text: &str, variables: &[(&str, &str)]) -> (String, Outcome) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let mut command = sidelight("", daemon);
    command.env("SIDELIGHT_CONFIG", file.path()).envs(variables.iter().copied());
    (file.path().display().to_string(), finish(command.spawn().unwrap()).await)
}

#[tokio::test]
async fn a_flag_wins_over_a_variable_and_that_over_the_file() {
    // No such directory can be made, so the daemon says which it tried, and stops.
    let text = "\u{feff}# saved on Windows\r\ndata_dir = '/dev/null/file' \r\nlisten = 0\r\n\
                log-format = \"json\"\t\r\ninsecure = false\r\nallow-host = [\"a\", \"b\"]";
    let variable = [("SIDELIGHT_DATA_DIR", "/dev/null/variable")];
    for (daemon, variables, tried) in [
        ("aggregator", &[][..], "/dev/null/file"),
        ("aggregator", &variable, "/dev/null/variable"),
        ("aggregator --data-dir /dev/null/flag", &variable, "/dev/null/flag"),
    ] {
        let log: Value =
            serde_json::from_str(&start(daemon, text, variables).await.1.exited(1).stderr).unwrap();
        assert!(log["message"].as_str().unwrap().contains(tried), "{log}");
    }
}

#[tokio::test]
async fn a_mistake_names_the_file_the_line_and_the_key() {
    for (daemon, line, expected) in [
        ("sidecar", "intervall = \"1s\"", "intervall: no such key"),
        ("sidecar", "interval = 1s", "interval: "),
        ("sidecar", "interval = \"0s\"", "interval: it must be longer than zero"),
        ("sidecar", "sandbox-access = \"no\"", "sandbox-access: write true or false"),
        ("sidecar", "log-format = \"xml\"", "log-format: give one of text, json"),
        ("sidecar", "agent = [\"a\", \"b\"]", "agent: give one value"),
        ("aggregator", "master = zk://ops:hunter2@a/mesos", "master: "),
    ] {
        let (path, outcome) = start(daemon, &format!("# settings\r\n\r\n{line}\r\n"), &[]).await;
        let message = outcome.exited(2).stderr;
        assert!(message.contains(&format!("{path}, line 3: {expected}")), "{message}");
        assert!(!message.contains("hunter2"), "{message}");
    }
}
