//! A stand-in cluster with a sidecar process for each agent, and an aggregator process behind relays.

use std::net::SocketAddr;
use std::sync::Arc;

use sidelight_demo::{AgentConfig, Cluster, Config, Rotation};
use tokio::sync::watch;

use crate::faults::audit::Audited;
use crate::faults::blind_spots::BlindSpots;
use crate::faults::client::Client;
use crate::faults::daemon::{Daemon, faketime};
use crate::faults::workload::Workload;
use sidelight_test_support::relay::{Network, Relay};

/// The agent whose output is not rotated, so that it may never have a gap.
pub(crate) const PLAIN: usize = 0;
/// The agent that keeps so little output that an outage loses some.
pub(crate) const ROTATING: usize = 1;

pub(crate) struct Host {
    pub(crate) sidecar: Daemon,
    pub(crate) relay: Relay,
}

pub(crate) struct Rig {
    pub(crate) hosts: Vec<Host>,
    pub(crate) aggregator: Daemon,
    pub(crate) target: watch::Sender<Option<SocketAddr>>,
    /// For the test's own calls. Its address outlasts the aggregator's restarts.
    pub(crate) front: Relay,
    pub(crate) client: Client,
    pub(crate) workload: Workload,
    pub(crate) cluster: Arc<Cluster>,
    /// Present if every fault that may cost CPU time is noted in it.
    pub(crate) blind_spots: Option<BlindSpots>,
    pub(crate) began_on_first_release: bool,
}

impl Rig {
    /// Returns once every sidecar is connected.
    pub(crate) async fn start(agents: usize) -> Self {
        Self::start_with(agents, Daemon::aggregator()).await
    }

    pub(crate) async fn start_with(agents: usize, aggregator: Daemon) -> Self {
        Self::beside(start_cluster(agents).await, aggregator).await.connect().await
    }

    /// No daemon runs yet.
    pub(crate) async fn beside(cluster: Arc<Cluster>, aggregator: Daemon) -> Self {
        let (target, mut hosts) = (watch::Sender::new(None), Vec::new());
        for agent in cluster.agents() {
            let relay = Relay::start(target.subscribe()).await;
            hosts.push(Host { sidecar: Daemon::sidecar(agent.url(), &relay.url), relay });
        }
        let (front, workload) = (Relay::start(target.subscribe()).await, Workload::new(&cluster));
        let client = Client::new(&front.url);
        Self {
            hosts,
            aggregator,
            target,
            front,
            client,
            workload,
            cluster,
            blind_spots: None,
            began_on_first_release: false,
        }
    }

    pub(crate) async fn connect(mut self) -> Self {
        if faketime().is_some() {
            self.daemons().for_each(|daemon| daemon.set_clock(|_| 0));
        }
        self.mend().await;
        self.client.until_reporting(self.hosts.len()).await;
        self
    }

    pub(crate) fn daemons(&mut self) -> impl Iterator<Item = &mut Daemon> {
        self.hosts.iter_mut().map(|host| &mut host.sidecar).chain([&mut self.aggregator])
    }

    pub(crate) fn kill_aggregator(&mut self) {
        self.target.send_replace(None);
        self.aggregator.kill();
    }

    pub(crate) async fn start_aggregator(&mut self) {
        self.target.send_replace(Some(self.aggregator.serve().await));
    }

    pub(crate) fn set_network(&self, network: Network) {
        self.hosts.iter().for_each(|host| host.relay.set(network));
    }

    /// Frees the disks, opens the network, and starts whatever is not running.
    pub(crate) async fn mend(&mut self) {
        for daemon in self.daemons() {
            daemon.assert_alive();
            daemon.free_disk();
        }
        if !self.aggregator.is_running() {
            self.start_aggregator().await;
        }
        self.set_network(Network::Open);
        self.daemons().filter(|daemon| !daemon.is_running()).for_each(Daemon::start);
    }
}

impl Audited for Rig {
    fn workload(&self) -> &Workload {
        &self.workload
    }

    fn clients(&self) -> &[Client] {
        std::slice::from_ref(&self.client)
    }

    fn cut_off_sidecars(&self) {
        self.set_network(Network::Cut);
    }

    fn blind_spots(&self) -> Option<&BlindSpots> {
        self.blind_spots.as_ref()
    }

    fn began_on_first_release(&self) -> bool {
        self.began_on_first_release
    }
}

/// A stand-in cluster with [`PLAIN`] and, if there are two agents, [`ROTATING`].
pub(crate) async fn start_cluster(agents: usize) -> Arc<Cluster> {
    Arc::new(Cluster::start(cluster_config(agents)).await.unwrap())
}

pub(crate) fn cluster_config(agents: usize) -> Config {
    let mut config = Config::default();
    config.agents = (0..agents).map(agent_config).collect();
    config
}

fn agent_config(index: usize) -> AgentConfig {
    let mut config = AgentConfig::new(&format!("agent-{index}"));
    (config.cpus, config.memory_mb) = (1e3, 1e6);
    // So few that an outage leaves runs which only their sandboxes tell of.
    config.max_completed_executors = 2;
    config.rotation = (index == ROTATING).then_some(Rotation { max_bytes: 8 << 10, old_files: 1 });
    config
}
