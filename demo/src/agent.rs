//! Inspecting and disturbing one agent.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use crate::host::layout;
use crate::messages::v1;
use crate::model::{AgentState, Phase};
use crate::state::Context;
use crate::task::Status;

/// One agent of a cluster.
pub struct Agent {
    context: Arc<Context>,
    pub(crate) index: usize,
    url: String,
    hostname: String,
    work_dir: PathBuf,
}

impl Agent {
    pub(crate) fn new(context: Arc<Context>, index: usize, state: &AgentState) -> Self {
        let (hostname, work_dir) = (state.config.hostname.clone(), state.work_dir.clone());
        Self { context, index, url: format!("http://127.0.0.1:{}", state.port), hostname, work_dir }
    }

    pub fn id(&self) -> String {
        self.context.state.lock().agents[self.index].id.clone()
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
        collect_garbage(&self.context, self.index, Duration::ZERO);
    }

    /// Makes a route such as `/containers`, or a call such as `GET_STATE`, abort the agent from now on.
    pub fn abort_on(&self, request: &str) {
        self.context.state.lock().agents[self.index].fatal_requests.push(request.to_owned());
    }

    /// How often a request has aborted it.
    pub fn aborts(&self) -> usize {
        self.context.state.lock().agents[self.index].aborts
    }

    /// Begins a restart, in which every route answers 404 at first. Only the executors of frameworks that
    /// checkpoint survive it.
    pub fn restart(&self) -> Restart<'_> {
        self.context.state.lock().restart_agent(self.index);
        Restart { agent: self }
    }

    /// Begins a restart of the whole host, which no container survives and which leaves no sign of their ends.
    pub fn lose_power(&self) -> Restart<'_> {
        let mut state = self.context.state.lock();
        let message = "Agent is unreachable: health check timed out";
        let lost = Status::from_master("TASK_LOST", "REASON_AGENT_REMOVED", message);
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
        self.agent.context.state.lock().agents[self.agent.index].phase = Phase::Recovering;
    }

    /// The agent comes back under the id that it had.
    pub fn finish(self) {
        let agent = &mut self.agent.context.state.lock().agents[self.agent.index];
        (agent.phase, agent.has_power) = (Phase::Up, true);
    }

    /// The agent comes back as a new one. Its tasks are lost, and its old sandboxes stay.
    pub fn finish_with_new_id(self) -> io::Result<()> {
        let index = self.agent.index;
        let mut state = self.agent.context.state.lock();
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
        let added = v1::agent(&state.agents[index], state.offers_on(index));
        state.publish("AGENT_REMOVED", json!({ "agent_id": v1::id(&old_id) }));
        state.publish("AGENT_ADDED", json!({ "agent": added }));
        Ok(())
    }
}

/// Deletes the directories of the runs that ended at least `age` ago.
pub(crate) fn collect_garbage(context: &Context, index: usize, age: Duration) {
    let _disk = context.disk.lock();
    let due: Vec<_> = {
        let garbage = &mut context.state.lock().agents[index].garbage;
        garbage.extract_if(.., |(ended, _)| ended.elapsed() >= age).collect()
    };
    for (_, run) in due {
        run.paths.remove();
    }
}
