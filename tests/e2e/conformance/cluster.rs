//! The cluster's figures beside the master's own, through a change of leader.

use std::fs;

use serde_json::{Value, json};

use super::harness::{
    Agent, Daemon, Host, Isolation, MIB, Master, Scheduler, Sidelight, Task, eventually, free_port,
};

#[tokio::test]
#[ignore = "needs Mesos"]
async fn the_cluster_matches_the_masters_summary_through_a_failover() {
    let host = Host::claim().await;
    let (_zookeeper, zk) = start_zookeeper(&host);
    // Two masters cannot keep a replicated log when one of them dies.
    let flags =
        [&format!("--zk={zk}"), "--zk_session_timeout=4secs", "--registry=in_memory", "--cluster=trial"];
    let mut first = Master::start(&host, &flags).await;
    let measured = Agent::start(&host, &zk, Isolation::Cgroups, &["--attributes=rack:7;zone:eu"]).await;
    let second = Master::start(&host, &flags).await;
    let bare = Agent::start(&host, &zk, Isolation::Posix, &[]).await;
    let mut by_zookeeper = Sidelight::start(&host, &["--master", &zk]).await;
    by_zookeeper.add_sidecar(&host, &measured, &[]).await;
    // The standby comes first, so that this one is redirected.
    let by_list = Sidelight::start(&host, &["--master", &format!("{},{}", second.url, first.url)]).await;

    let mut scheduler = Scheduler::register(&first, "busy", true).await;
    let _idle = Scheduler::register(&first, "idle", false).await;
    let sleeper = |id: &str| Task::shell(id, "sleep 600").resources(0.5, 64.0);
    scheduler.launch(&measured, &sleeper("kept")).await;
    scheduler.launch(&bare, &sleeper("killed")).await;
    scheduler.launch_group(&measured, "pod", &[sleeper("pod.a")]).await;
    for task in ["kept", "killed", "pod.a"] {
        scheduler.wait_until_running(task).await;
    }
    let cluster = agreement(&by_zookeeper, &first, 1.6).await;
    assert_eq!(
        (&cluster["cpu"]["capacity"], &cluster["frameworks"][1]["name"]),
        (&json!(16.0), &json!("idle"))
    );
    assert_eq!(cluster["agents"][0]["attributes"], json!({"rack": "7", "zone": "eu"}));
    assert_eq!(
        (&cluster["coverage"]["agents_reporting"], &cluster["coverage"]["agents_expected"]),
        (&json!(1), &json!(2))
    );
    scheduler.kill("killed").await;
    scheduler.wait_for_end("killed").await;
    agreement(&by_list, &first, 1.1).await;

    first.daemon.kill();
    assert_eq!(by_zookeeper.usage(&[]).await.total.unwrap().containers, 2);
    for sidelight in [&by_zookeeper, &by_list] {
        agreement(sidelight, &second, 1.1).await;
    }
    let mut late = Scheduler::register(&second, "late", false).await;
    late.launch(&bare, &sleeper("new")).await;
    late.wait_until_running("new").await;
    for sidelight in [&by_zookeeper, &by_list] {
        agreement(sidelight, &second, 1.6).await;
    }
    assert_eq!(by_zookeeper.json("runs", &[]).await["totals"]["live_runs"], 3);
}

/// Waits until Sidelight follows `leader` and agrees with it, with `cpus` allocated on two agents.
async fn agreement(sidelight: &Sidelight, leader: &Master, cpus: f64) -> Value {
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    eventually("the cluster to match the master's summary", async || {
        let summary =
            async { client.get(format!("{}/master/state-summary", leader.url)).send().await?.json().await };
        let theirs = master_figures(&summary.await.map_err(|error: reqwest::Error| error.to_string())?);
        let cluster = sidelight.json("cluster", &[]).await;
        let is_following =
            cluster["master"]["leader"] == leader.url && cluster["master"]["connected"] == true;
        let is_whole = cluster["cpu"]["allocated"] == cpus && cluster["cpu"]["capacity"] == 16.0;
        if is_following && is_whole && our_figures(&cluster) == theirs {
            return Ok(cluster);
        }
        Err(format!("the master has {theirs:?}, and Sidelight {cluster}"))
    })
    .await
}

/// The cluster's name, and a line for each agent and for each framework that is active or has tasks.
fn master_figures(summary: &Value) -> Vec<String> {
    let amounts = |resources: &Value| {
        let bytes = |name: &str| resources[name].as_f64().unwrap() * MIB;
        json!([resources["cpus"], bytes("mem"), bytes("disk"), resources["gpus"]])
    };
    let agents = entries(summary, "slaves").map(|agent| {
        json!([agent["id"], agent["active"], amounts(&agent["resources"]), amounts(&agent["used_resources"])])
    });
    let frameworks =
        entries(summary, "frameworks").filter(|entry| entry["active"] == true || entry["TASK_RUNNING"] != 0);
    let frameworks = frameworks.map(|entry| {
        let used = amounts(&entry["used_resources"]);
        json!([entry["id"], entry["name"], entry["active"], entry["TASK_RUNNING"], used[0], used[1]])
    });
    sorted(agents.chain(frameworks).chain([summary["cluster"].clone()]))
}

fn our_figures(cluster: &Value) -> Vec<String> {
    let agents = entries(cluster, "agents").map(|agent| {
        let amounts =
            |figure: &str| ["cpu", "memory", "disk", "gpus"].map(|resource| agent[resource][figure].clone());
        json!([agent["agent_id"], agent["active"], amounts("capacity"), amounts("allocated")])
    });
    let frameworks = entries(cluster, "frameworks").map(|entry| {
        let (cpus, bytes) = (&entry["cpu"]["allocated"], &entry["memory"]["allocated"]);
        json!([entry["framework_id"], entry["name"], entry["active"], entry["tasks"], cpus, bytes])
    });
    sorted(agents.chain(frameworks).chain([cluster["master"]["cluster_name"].clone()]))
}

fn entries<'a>(reply: &'a Value, list: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    reply[list].as_array().into_iter().flatten()
}

fn sorted(lines: impl Iterator<Item = Value>) -> Vec<String> {
    let mut lines: Vec<String> = lines.map(|line| line.to_string()).collect();
    lines.sort();
    lines
}

/// Gives the server and its `zk://` address.
fn start_zookeeper(host: &Host) -> (Daemon, String) {
    let jar = sidelight_tests::required("SIDELIGHT_ZOOKEEPER");
    let (directory, port) = (host.new_directory("zookeeper"), free_port());
    let config = format!("dataDir=data\ntickTime=1000\nclientPortAddress=127.0.0.1\nclientPort={port}\n");
    fs::write(directory.join("zoo.cfg"), config).unwrap();
    let mut java = Daemon::command("java");
    java.args(["-Xmx64m", "-Dzookeeper.admin.enableServer=false", "-cp"]).arg(jar);
    java.args(["org.apache.zookeeper.server.ZooKeeperServerMain", "./zoo.cfg"]);
    (Daemon::start(java, &directory), format!("zk://127.0.0.1:{port}/mesos"))
}
