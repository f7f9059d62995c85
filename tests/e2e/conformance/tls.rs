//! A Mesos that speaks its own TLS, and asks for HTTP credentials too.

use std::path::Path;

use super::authentication::write_login;
use super::harness::{Agent, Host, Isolation, Master, Scheduler, Sidelight, Task, eventually, tool};

/// Gives the files of an authority's certificate, and of a certificate for loopback with its key.
fn certificates(directory: &Path) -> [String; 3] {
    let [ca, ca_key, certificate, key] =
        ["ca.pem", "ca.key", "cert.pem", "key.pem"].map(|name| directory.join(name).display().to_string());
    let make = |key: &str, certificate: &str, subject: &str, more: &[&str]| {
        let common = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1", "-subj", subject];
        tool("openssl", &[&common[..], &["-keyout", key, "-out", certificate], more].concat());
    };
    make(&ca_key, &ca, "/CN=authority", &[]);
    let extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"];
    make(&key, &certificate, "/CN=mesos", &[&["-CA", &ca, "-CAkey", &ca_key], &extensions[..]].concat());
    [ca, certificate, key]
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn the_remedy_for_the_default_ciphers_works_and_then_a_task_group_is_measured_over_tls() {
    let mut host = Host::claim().await;
    let files = host.new_directory("credentials");
    let ([ca, certificate, key], login) = (certificates(&files), write_login(&files.join("login"), "secret"));
    // The harness's own scheduler and requests go without TLS, which the downgrade admits.
    host.mesos_environment = vec![
        ("LIBPROCESS_SSL_ENABLED", "true".into()),
        ("LIBPROCESS_SSL_SUPPORT_DOWNGRADE", "true".into()),
        ("LIBPROCESS_SSL_CERT_FILE", certificate),
        ("LIBPROCESS_SSL_KEY_FILE", key),
    ];
    let secure = |url: &str| url.replace("http:", "https:");
    let realms = ["--authenticate_http_readonly", "--authenticate_http_readwrite"];
    let (for_master, for_agent) = (format!("--credentials={login}"), format!("--http_credentials={login}"));
    // The default executor launches its tasks through the read-write realm, with a token that this signs.
    let signing_key = format!("--jwt_secret_key={login}");
    let start = async |host: &Host| {
        let master = Master::start(host, &["--registry=in_memory", realms[0], realms[1], &for_master]).await;
        let flags = [realms[0], realms[1], &for_agent, "--authenticate_http_executors", &signing_key];
        (Agent::start(host, &master.address, Isolation::Cgroups, &flags).await, master)
    };

    let (agent, master) = start(&host).await;
    let doctor = ["doctor", "--agent", &secure(&agent.url), "--agent-ca", &ca, "--agent-credentials", &login];
    let report = String::from_utf8(Sidelight::start(&host, &[]).await.run(&doctor).await.stdout).unwrap();
    let ciphers = report.split_whitespace().find_map(|word| word.strip_prefix("LIBPROCESS_SSL_CIPHERS="));
    host.mesos_environment
        .push(("LIBPROCESS_SSL_CIPHERS", ciphers.unwrap_or_else(|| panic!("{report}")).to_owned()));
    drop((agent, master));

    let (agent, master) = start(&host).await;
    let flags = ["--master", &secure(&master.url), "--master-ca", &ca, "--master-credentials", &login];
    let mut sidelight = Sidelight::start(&host, &flags).await;
    let flags = ["--agent", &secure(&agent.url), "--agent-ca", &ca, "--agent-credentials", &login];
    sidelight.add_sidecar(&host, &agent, &flags).await;
    let mut scheduler = Scheduler::register(&master, "secured", false).await;
    scheduler.launch_group(&agent, "pod", &[Task::shell("job", "echo done; exit 3").own_cgroups()]).await;
    assert_eq!(sidelight.stdout(&["logs", "-f", "job"]).await, b"done\n");
    eventually("the task's exit code", async || {
        let run = sidelight.ended_runs(2).await.runs.remove(0);
        (run.tasks[0].exit_code == Some(3) && run.cpu_seconds > Some(0.0))
            .then_some(())
            .ok_or(format!("{run:?}"))
    })
    .await;
    sidelight.wait_for_finding("No problems found").await;
    assert_eq!(sidelight.json("cluster", &[]).await["master"]["leader"], secure(&master.url));
}
