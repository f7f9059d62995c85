//! Containers of the Mesos containerizer that have a network of their own.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use super::harness::{Agent, Host, Isolation, Master, Scheduler, Sidelight, Task, eventually};

/// A CNI plugin. Both ends of its link are in the container, so nothing leaves it.
const PLUGIN: &str = r#"#!/bin/sh
[ "$CNI_COMMAND" = ADD ] || exit 0
nsenter --net="$CNI_NETNS" sh -ec "
  ip link add $CNI_IFNAME type veth peer name far
  ip address add 192.0.2.1/24 dev $CNI_IFNAME
  ip link set far up
  ip link set $CNI_IFNAME up
  ip neighbour add 192.0.2.2 lladdr 02:00:00:00:00:02 dev $CNI_IFNAME" >&2 || exit 1
echo '{"ip4": {"ip": "192.0.2.1/24"}}'
"#;

#[tokio::test]
#[ignore = "needs Mesos"]
async fn a_container_on_a_cni_network_has_its_traffic_and_one_on_the_hosts_has_none() {
    let host = Host::claim().await;
    let (plugins, configs) = (host.new_directory("plugins"), host.new_directory("networks"));
    fs::write(plugins.join("link"), PLUGIN).unwrap();
    fs::set_permissions(plugins.join("link"), fs::Permissions::from_mode(0o755)).unwrap();
    fs::write(configs.join("own.conf"), json!({"name": "own", "type": "link"}).to_string()).unwrap();
    let flags = [("plugins", plugins), ("config", configs)]
        .map(|(name, directory)| format!("--network_cni_{name}_dir={}", directory.display()));
    let master = Master::start(&host, &["--registry=in_memory"]).await;
    let agent = Agent::start(&host, &master.address, Isolation::CgroupsAndCni, &[&flags[0], &flags[1]]).await;
    let mut sidelight = Sidelight::start(&host, &[]).await;
    sidelight.add_unprivileged_sidecar(&host, &agent, "-all,+dac_read_search").await;
    let mut scheduler = Scheduler::register(&master, "networks", false).await;

    // Each packet is 1,000 bytes with its headers.
    let script = "exec bash -c 'while printf %958s > /dev/udp/192.0.2.2/9; do sleep 0.2; done'";
    scheduler.launch(&agent, &Task::shell("own", script).in_cni_network("own")).await;
    scheduler.launch(&agent, &Task::shell("shared", "sleep 600")).await;
    let rows = eventually("both to be measured", async || {
        let answer = sidelight.usage(&["--group-by", "executor", "--window", "3s"]).await;
        let is_measured = answer.coverage.unwrap().containers_measured == 2
            && answer.rows[0].network_tx_bytes_per_second > Some(500.0);
        if is_measured { Ok(answer.rows) } else { Err(format!("{answer:#?}")) }
    })
    .await;
    assert!(rows[0].network_tx_bytes_per_second < Some(6500.0), "{rows:#?}");
    assert_eq!((rows[1].network_rx_bytes_per_second, rows[1].network_tx_bytes_per_second), (None, None));
}
