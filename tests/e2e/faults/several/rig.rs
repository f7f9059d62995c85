//! Three aggregators on one PostgreSQL and one bucket, and sidecars that know all three.

use std::net::SocketAddr;
use std::sync::Arc;

use rustix::process::Signal;
use sidelight_demo::Cluster;
use sidelight_tests::until;
use tokio::sync::watch;

use crate::faults::audit::Audited;
use crate::faults::client::Client;
use crate::faults::daemon::{Daemon, faketime};
use crate::faults::events::EventWitness;
use crate::faults::rig::start_cluster;
use crate::faults::servers::{self, Postgres, S3};
use crate::faults::workload::Workload;
use sidelight_test_support::relay::{Network, Relay};

pub(super) const AGGREGATORS: usize = 3;
pub(super) const AGENTS: usize = 2;
/// With the aggregators' clocks so far ahead, usage is old enough to be sealed and rolled up at once.
const AHEAD_SECONDS: i64 = 300;

pub(super) struct Node {
    pub(super) daemon: Daemon,
    target: watch::Sender<Option<SocketAddr>>,
    is_paused: bool,
    _front: Relay,
}

pub(super) struct Host {
    pub(super) sidecar: Daemon,
    /// One for each aggregator.
    pub(super) relays: Vec<Relay>,
}

pub(super) struct Rig {
    pub(super) hosts: Vec<Host>,
    pub(super) nodes: Vec<Node>,
    /// One for each node. Their addresses outlast restarts.
    pub(super) clients: Vec<Client>,
    pub(super) workload: Workload,
    pub(super) events: EventWitness,
    pub(super) postgres: Postgres,
    pub(super) s3: S3,
    _cluster: Arc<Cluster>,
}

impl Rig {
    /// Returns once every aggregator knows of every sidecar.
    pub(super) async fn start() -> Self {
        assert!(faketime().is_some(), "this test needs Debian's libfaketime");
        let (mut postgres, s3) = servers::start().await;
        postgres.add_standby().await;

        let (mut nodes, mut clients, mut events) =
            (Vec::new(), Vec::<Client>::new(), EventWitness::start().await);
        for _ in 0..AGGREGATORS {
            let flags = format!("--store {} --blocks {} --keep-samples 1m", postgres.url(), s3.url());
            let (mut daemon, target) =
                (Daemon::sharing_aggregator(&flags).flushing(), watch::Sender::new(None));
            daemon.command.extend(events.aggregator_flags());
            daemon.environment = S3::KEYS;
            daemon.set_clock(|_| AHEAD_SECONDS);
            let front = Relay::start(target.subscribe()).await;
            clients.push(Client::new(&front.url));
            nodes.push(Node { daemon, target, is_paused: false, _front: front });
        }
        events.subscribe(clients.iter().map(|client| client.url.clone()).collect());
        let (cluster, mut hosts) = (start_cluster(AGENTS).await, Vec::new());
        for agent in cluster.agents() {
            let mut relays = Vec::new();
            for node in &nodes {
                relays.push(Relay::start(node.target.subscribe()).await);
            }
            let urls: Vec<_> = relays.iter().map(|relay| relay.url.as_str()).collect();
            hosts.push(Host { sidecar: Daemon::sidecar(agent.url(), &urls.join(",")), relays });
        }
        let workload = Workload::new(&cluster);
        let mut rig = Self { hosts, nodes, clients, workload, events, postgres, s3, _cluster: cluster };
        rig.mend().await;
        for client in &rig.clients {
            client.until_reporting(AGENTS).await;
        }
        rig
    }

    pub(super) fn assert_alive(&mut self) {
        self.hosts.iter_mut().for_each(|host| host.sidecar.assert_alive());
        self.nodes.iter_mut().for_each(|node| node.daemon.assert_alive());
    }

    pub(super) async fn mend_stores(&mut self) {
        tokio::join!(self.postgres.ensure_running(), self.s3.ensure_running());
    }

    pub(super) fn mend_sidecars(&mut self) {
        for host in &mut self.hosts {
            host.relays.iter().for_each(|relay| relay.set(Network::Open));
            if !host.sidecar.is_running() {
                host.sidecar.start();
            }
        }
    }

    /// Starts or resumes whatever is not running. Aggregators start side by side.
    pub(super) async fn mend(&mut self) {
        self.assert_alive();
        self.mend_stores().await;
        futures_util::future::join_all(self.nodes.iter_mut().map(Node::mend)).await;
        self.mend_sidecars();
    }

    /// The clients of the aggregators that are neither killed nor paused.
    pub(super) fn survivors(&self) -> impl Iterator<Item = &Client> {
        let is_up = |node: &Node| node.daemon.is_running() && !node.is_paused;
        self.nodes.iter().zip(&self.clients).filter_map(move |(node, client)| is_up(node).then_some(client))
    }

    /// The aggregator that has both of an agent's streams.
    pub(super) async fn node_of(&self, agent: usize) -> usize {
        let find = async || self.hosts[agent].relays.iter().position(|relay| relay.connections() >= 2);
        until(find, Option::is_some).await.unwrap()
    }

    /// The aggregator that holds a duty.
    pub(super) async fn holder_of(&self, duty: &str) -> usize {
        let sql =
            format!("SELECT m.name FROM duties d JOIN members m ON m.id = d.member WHERE d.name = '{duty}'");
        let find = async || {
            let name = self.postgres.query(&sql).pop()?;
            let is_named = |address: SocketAddr| name.ends_with(&format!(":{}", address.port()));
            self.nodes.iter().position(|node| node.target.borrow().is_some_and(is_named))
        };
        until(find, Option::is_some).await.unwrap()
    }
}

impl Node {
    pub(super) fn kill(&mut self) {
        self.target.send_replace(None);
        self.daemon.kill();
    }

    pub(super) fn pause(&mut self) {
        self.daemon.signal(Signal::STOP);
        self.is_paused = true;
    }

    async fn mend(&mut self) {
        if std::mem::take(&mut self.is_paused) {
            self.daemon.signal(Signal::CONT);
        } else if !self.daemon.is_running() {
            self.target.send_replace(Some(self.daemon.serve().await));
        }
    }
}

impl Audited for Rig {
    fn workload(&self) -> &Workload {
        &self.workload
    }

    fn clients(&self) -> &[Client] {
        &self.clients
    }

    fn cut_off_sidecars(&self) {
        self.hosts.iter().flat_map(|host| &host.relays).for_each(|relay| relay.set(Network::Cut));
    }
}
