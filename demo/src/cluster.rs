//! Starting, disturbing and stopping a cluster.

use std::io;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::config::{AgentConfig, Config};
use crate::framework::{Framework, FrameworkInfo};
use crate::host::janitor::Janitor;
use crate::host::layout;
use crate::http::{self, v1};
use crate::model::{AgentState, Phase, Stage};
use crate::offers;
use crate::state::{Shared, State};
use crate::task::{Status, now};

/// The time between rounds of offers and of garbage collection.
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_millis(100);

/// Two masters and their agents. Its processes and files go when it is dropped, or when this process dies.
pub struct Cluster {
    shared: Arc<Shared>,
    master_urls: [String; 2],
    agents: Vec<Agent>,
    _root: TempDir,
}

/// A container that has ended, with the kernel's account of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndedRun {
    pub container_id: String,
    pub executor_id: String,
    /// What its cgroup counted. Without one, what the launch helper and all below it used, in whole clock ticks.
    pub cpu_seconds: f64,
}

impl Cluster {
    /// Starts on free loopback ports, in a new temporary directory.
    pub async fn start(config: Config) -> io::Result<Self> {
        let masters = [listen().await?, listen().await?];
        let mut listeners = Vec::new();
        for _ in &config.agents {
            listeners.push(listen().await?);
        }
        let master_ports = [masters[0].1, masters[1].1];
        let agent_ports = listeners.iter().map(|(_, port)| *port).collect();
        let cluster =
            tokio::task::spawn_blocking(move || Self::lay_out(config, master_ports, agent_ports)).await??;
        let shared = &cluster.shared;
        for (index, (listener, _)) in masters.into_iter().enumerate() {
            serve(listener, http::master::router(shared.clone(), index), &shared.stopping);
        }
        for (index, (listener, _)) in listeners.into_iter().enumerate() {
            serve(listener, http::agent::router(shared.clone(), index), &shared.stopping);
        }
        let housekeeper = shared.clone();
        let housekeeping = std::thread::Builder::new().spawn(move || keep_house(&housekeeper))?;
        shared.threads.lock().push(housekeeping);
        Ok(cluster)
    }

    fn lay_out(config: Config, master_ports: [u16; 2], agent_ports: Vec<u16>) -> io::Result<Self> {
        let private = std::fs::Permissions::from_mode(0o700);
        let root = tempfile::Builder::new().prefix("sidelight-mesos-").permissions(private).tempdir()?;
        let janitor = Janitor::start(root.path())?;
        let mut state = State {
            master_id: Uuid::new_v4().to_string(),
            started_at: now(),
            master_ports,
            ..State::default()
        };
        for (index, (agent, port)) in config.agents.into_iter().zip(agent_ports).enumerate() {
            let agent = new_agent(agent, state.next_agent_id(), port, &root.path().join(index.to_string()));
            layout::register_agent(&agent)?;
            state.agents.push(agent);
        }
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            disk: Mutex::new(()),
            janitor,
            stopping: CancellationToken::new(),
            threads: Mutex::default(),
            old_masters: config.old_masters,
            leaves_runs_alone: config.leaves_runs_alone,
            heartbeat: config.heartbeat,
        });
        let handle = |(index, agent): (usize, &AgentState)| Agent {
            shared: shared.clone(),
            index,
            url: url(agent.port),
            hostname: agent.config.hostname.clone(),
            work_dir: agent.work_dir.clone(),
        };
        let agents = shared.state.lock().agents.iter().enumerate().map(handle).collect();
        Ok(Self { shared, master_urls: master_ports.map(url), agents, _root: root })
    }

    /// The master that leads now.
    pub fn master_url(&self) -> &str {
        &self.master_urls[self.shared.state.lock().leader]
    }

    /// The master that redirects to the leader.
    pub fn standby_url(&self) -> &str {
        &self.master_urls[1 - self.shared.state.lock().leader]
    }

    pub fn agents(&self) -> &[Agent] {
        &self.agents
    }

    pub fn register(&self, info: FrameworkInfo) -> Framework {
        Framework { shared: self.shared.clone(), identity: self.shared.state.lock().add_framework(info) }
    }

    /// The containers that have ended, oldest first.
    pub fn ended_runs(&self) -> Vec<EndedRun> {
        let state = self.shared.state.lock();
        // A container is reaped a moment before the agent has cleared up after it.
        let is_clearing_up =
            |id| state.runs().any(|run| run.stage != Stage::Ended && run.info.container_id == id);
        state
            .ended_runs
            .iter()
            .filter(|ended| !is_clearing_up(ended.container_id.as_str()))
            .cloned()
            .collect()
    }

    /// Leaves the next event of this type, such as `TASK_UPDATED`, out of the master's event streams.
    pub fn drop_next_event(&self, kind: &str) {
        self.shared.state.lock().event_to_drop = Some(kind.to_owned());
    }

    /// Makes the standby the leader, which closes the master's event streams.
    pub fn fail_over(&self) {
        let mut state = self.shared.state.lock();
        state.leader = 1 - state.leader;
        state.subscribers.clear();
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.shared.stopping.cancel();
        let threads = std::mem::take(&mut *self.shared.threads.lock());
        for thread in threads {
            thread.thread().unpark();
            // The janitor clears up after a thread that panicked.
            let _ = thread.join();
        }
        self.shared.janitor.finish();
    }
}

/// One agent of a cluster.
pub struct Agent {
    shared: Arc<Shared>,
    pub(crate) index: usize,
    url: String,
    hostname: String,
    work_dir: PathBuf,
}

impl Agent {
    pub fn id(&self) -> String {
        self.shared.state.lock().agents[self.index].id.clone()
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn hostname(&self) -> &str {
        &self.hostname
    }

    pub fn work_dir(&self) -> &Path {
        &self.work_dir
    }

    /// Deletes the sandboxes of all ended runs now, as an agent with a full disk does.
    pub fn collect_sandboxes(&self) {
        collect(&self.shared, self.index, Duration::ZERO);
    }

    /// Makes a route such as `/containers`, or a call such as `GET_STATE`, abort the agent from now on.
    pub fn abort_on(&self, request: &str) {
        self.shared.state.lock().agents[self.index].fatal_requests.push(request.to_owned());
    }

    /// How often a request has aborted it.
    pub fn aborts(&self) -> usize {
        self.shared.state.lock().agents[self.index].aborts
    }

    /// Begins a restart, in which every route answers 404 at first. Only the executors of frameworks that
    /// checkpoint survive it.
    pub fn restart(&self) -> Restart<'_> {
        self.shared.state.lock().restart_agent(self.index);
        Restart { agent: self }
    }

    /// Begins a restart of the whole host, which no container survives and which leaves no sign of their ends.
    pub fn lose_power(&self) -> Restart<'_> {
        let mut state = self.shared.state.lock();
        let lost = Status::from_master(
            "TASK_LOST",
            "REASON_AGENT_REMOVED",
            "Agent is unreachable: health check timed out",
        );
        state.abandon_runs(|run| run.agent == self.index, &lost);
        state.restart_agent(self.index);
        state.agents[self.index].runs.clear();
        state.agents[self.index].has_power = false;
        Restart { agent: self }
    }
}

/// A restart that is under way. Tasks go on running and writing, and their updates wait.
#[must_use = "the agent stays down until the restart is finished"]
pub struct Restart<'a> {
    agent: &'a Agent,
}

impl Restart<'_> {
    /// From now on `/state` and `/api/v1` answer 503, and `/containers` a partial 200.
    pub fn begin_recovery(&self) {
        self.agent.shared.state.lock().agents[self.agent.index].phase = Phase::Recovering;
    }

    /// The agent comes back under the id that it had.
    pub fn finish(self) {
        let agent = &mut self.agent.shared.state.lock().agents[self.agent.index];
        (agent.phase, agent.has_power) = (Phase::Up, true);
    }

    /// The agent comes back as a new one. Its tasks are lost, and its old sandboxes stay.
    pub fn finish_with_new_id(self) -> io::Result<()> {
        let index = self.agent.index;
        let mut state = self.agent.shared.state.lock();
        let message =
            format!("Agent {} removed: a new agent registered at the same address", self.agent.hostname);
        let lost = Status::from_master("TASK_LOST", "REASON_AGENT_REMOVED", &message);
        state.abandon_runs(|run| run.agent == index, &lost);
        state.offers.retain(|offer| offer.agent != index);
        let new_id = state.next_agent_id();
        let agent = &mut state.agents[index];
        let old_id = std::mem::replace(&mut agent.id, new_id);
        agent.runs.clear();
        (agent.phase, agent.has_power) = (Phase::Up, true);
        layout::register_agent(agent)?;
        let added = v1::agent(&state, index);
        state.publish("AGENT_REMOVED", json!({ "agent_id": v1::id(&old_id) }));
        state.publish("AGENT_ADDED", json!({ "agent": added }));
        Ok(())
    }
}

fn new_agent(config: AgentConfig, id: String, port: u16, directory: &Path) -> AgentState {
    AgentState {
        config,
        id,
        port,
        work_dir: directory.join("work"),
        runtime_dir: directory.join("runtime"),
        started_at: now(),
        phase: Phase::Up,
        has_power: true,
        fatal_requests: Vec::new(),
        aborts: 0,
        runs: Vec::new(),
        garbage: Vec::new(),
    }
}

fn url(port: u16) -> String {
    format!("http://127.0.0.1:{port}")
}

async fn listen() -> io::Result<(TcpListener, u16)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let port = listener.local_addr()?.port();
    Ok((listener, port))
}

fn serve(listener: TcpListener, router: Router, stopping: &CancellationToken) {
    let service = router.into_make_service_with_connect_info::<std::net::SocketAddr>();
    let stopped = stopping.clone().cancelled_owned();
    tokio::spawn(axum::serve(listener, service).with_graceful_shutdown(stopped).into_future());
}

fn keep_house(shared: &Shared) {
    let delays: Vec<_> = shared.state.lock().agents.iter().map(|agent| agent.config.gc_delay).collect();
    while !shared.stopping.is_cancelled() {
        offers::allocate(&mut shared.state.lock());
        for (index, delay) in delays.iter().enumerate() {
            collect(shared, index, *delay);
        }
        std::thread::sleep(HOUSEKEEPING_INTERVAL);
    }
}

fn collect(shared: &Shared, index: usize, age: Duration) {
    let _disk = shared.disk.lock();
    let due: Vec<_> = {
        let garbage = &mut shared.state.lock().agents[index].garbage;
        garbage.extract_if(.., |(ended, _)| ended.elapsed() >= age).collect()
    };
    for (_, run) in due {
        run.paths.collect();
    }
}
