//! Starting, disturbing and stopping a cluster.

use std::io;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::agent::{Agent, collect_garbage};
use crate::config::{AgentConfig, Config};
use crate::framework::Framework;
use crate::host::janitor::Janitor;
use crate::host::layout;
use crate::http;
use crate::model::{AgentState, EndedRun, Phase, Stage};
use crate::offers;
use crate::state::{Context, State};
use crate::task::{FrameworkInfo, now};

/// The time between rounds of offers and of garbage collection.
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_millis(100);

/// Two masters and their agents. Its processes and files go when it is dropped, or when this process dies.
pub struct Cluster {
    context: Arc<Context>,
    master_urls: [String; 2],
    agents: Vec<Agent>,
    _root: TempDir,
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
            tokio::task::spawn_blocking(move || Self::create(config, master_ports, agent_ports)).await??;
        let context = &cluster.context;
        for (index, (listener, _)) in masters.into_iter().enumerate() {
            serve(listener, http::master::router(context.clone(), index), &context.stopping);
        }
        for (index, (listener, _)) in listeners.into_iter().enumerate() {
            serve(listener, http::agent::router(context.clone(), index), &context.stopping);
        }
        let housekeeper = context.clone();
        let housekeeping = std::thread::Builder::new().spawn(move || run_housekeeping(&housekeeper))?;
        context.threads.lock().push(housekeeping);
        Ok(cluster)
    }

    fn create(config: Config, master_ports: [u16; 2], agent_ports: Vec<u16>) -> io::Result<Self> {
        let private = std::fs::Permissions::from_mode(0o700);
        let root = tempfile::Builder::new().prefix("sidelight-mesos-").permissions(private).tempdir()?;
        let janitor = Janitor::start(root.path())?;
        let mut state = State {
            master_id: Uuid::new_v4().to_string(),
            started_at: now(),
            master_ports,
            ..State::default()
        };
        for (index, (agent, port)) in config.agents.iter().cloned().zip(agent_ports).enumerate() {
            let agent = new_agent(agent, state.next_agent_id(), port, &root.path().join(index.to_string()));
            layout::register_agent(&agent)?;
            state.agents.push(agent);
        }
        let context = Arc::new(Context {
            state: Mutex::new(state),
            disk: Mutex::new(()),
            janitor,
            stopping: CancellationToken::new(),
            threads: Mutex::default(),
            config,
        });
        let handle = |(index, agent)| Agent::new(context.clone(), index, agent);
        let agents = context.state.lock().agents.iter().enumerate().map(handle).collect();
        let master_urls = master_ports.map(|port| format!("http://127.0.0.1:{port}"));
        Ok(Self { context, master_urls, agents, _root: root })
    }

    /// The master that leads now.
    pub fn master_url(&self) -> &str {
        &self.master_urls[self.context.state.lock().leader]
    }

    /// The master that redirects to the leader.
    pub fn standby_url(&self) -> &str {
        &self.master_urls[1 - self.context.state.lock().leader]
    }

    pub fn agents(&self) -> &[Agent] {
        &self.agents
    }

    pub fn register(&self, info: FrameworkInfo) -> Framework {
        Framework { context: self.context.clone(), identity: self.context.state.lock().add_framework(info) }
    }

    /// The containers that have ended, oldest first.
    pub fn ended_runs(&self) -> Vec<EndedRun> {
        let state = self.context.state.lock();
        // A container is reaped a moment before the agent has cleared up after it.
        let is_clearing_up =
            |id| state.runs().any(|run| run.stage != Stage::Ended && run.info.container_id == id);
        let ended = state.ended_runs.iter().filter(|ended| !is_clearing_up(ended.container_id.as_str()));
        ended.cloned().collect()
    }

    /// Leaves the next event of this type, such as `TASK_UPDATED`, out of the master's event streams.
    pub fn drop_next_event(&self, kind: &str) {
        self.context.state.lock().event_to_drop = Some(kind.to_owned());
    }

    /// Makes the standby the leader, which closes the master's event streams.
    pub fn fail_over(&self) {
        let mut state = self.context.state.lock();
        state.leader = 1 - state.leader;
        state.subscribers.clear();
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.context.stopping.cancel();
        let threads = std::mem::take(&mut *self.context.threads.lock());
        for thread in threads {
            thread.thread().unpark();
            // The janitor clears up after a thread that panicked.
            let _ = thread.join();
        }
        self.context.janitor.finish();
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

fn run_housekeeping(context: &Context) {
    while !context.stopping.is_cancelled() {
        offers::allocate(&mut context.state.lock());
        for (index, agent) in context.config.agents.iter().enumerate() {
            collect_garbage(context, index, agent.gc_delay);
        }
        std::thread::sleep(HOUSEKEEPING_INTERVAL);
    }
}
