//! The agents and frameworks that the master lists, set against those that sidecars report.

use std::collections::HashMap;

use sidelight_mesos::master;
use sidelight_mesos::resources::Resources;
use sidelight_proto::ingest::v1::{Allocation, RunRecord};
use sidelight_proto::time::now_ms;

use super::{Cluster, State};
use crate::model::{Run, Selection, take_off};
use crate::state::live::{Agent, Live};

/// The id that each replaced agent's host has now, by the old id.
pub(super) type Successors<'a> = HashMap<&'a str, &'a str>;

impl State {
    fn agents_in_doubt(&self) -> Box<dyn Iterator<Item = &master::Agent> + '_> {
        match &self.in_doubt {
            Some(ids) => Box::new(ids.keys().filter_map(|id| self.view.agents().get(id))),
            None => Box::new(self.view.agents().values()),
        }
    }

    /// A host that registers anew stays listed under its old id too, as inactive, until that times out.
    /// A host can also run several agents, so one whose sidecar reports is never taken for replaced.
    pub(crate) fn successors(&self, live: &Live) -> Successors<'_> {
        let (agents, now) = (self.view.agents(), now_ms());
        let is_reporting = |id: &str| live.by_id(id).is_some_and(|agent| agent.lock().is_reporting(now));
        let away: Vec<_> =
            self.agents_in_doubt().filter(|agent| !agent.active && !is_reporting(&agent.id)).collect();
        if away.is_empty() {
            return Successors::new();
        }
        let active = agents.values().filter(|agent| agent.active && !agent.hostname.is_empty());
        let by_host: HashMap<&str, &str> = active.map(|agent| (&*agent.hostname, &*agent.id)).collect();
        away.into_iter().filter_map(|old| Some((&*old.id, *by_host.get(&*old.hostname)?))).collect()
    }

    /// The agents that need a sidecar and have none.
    pub(super) fn without_sidecar<'a>(&'a self, live: &'a Live) -> impl Iterator<Item = &'a master::Agent> {
        let successors = self.successors(live);
        let lacks_one = move |id: &str| live.by_id(id).is_none() && !successors.contains_key(id);
        self.agents_in_doubt().filter(move |agent| lacks_one(&agent.id))
    }
}

impl Cluster {
    /// To be called with each round of usage. It blocks.
    pub(crate) fn note_agents_in_doubt(&self, live: &Live) {
        let now = now_ms();
        let in_doubt = |agent: &master::Agent| {
            let known = live.by_id(&agent.id);
            let known = known.as_ref().map(|known| known.lock());
            let is_silent = known.as_ref().is_none_or(|known| known.is_silent(now));
            let last_held = known.filter(|_| is_silent).map(|known| held_by(&known));
            (is_silent || !agent.active).then(|| (agent.id.clone(), last_held))
        };
        let find = || self.state.read().view.agents().values().filter_map(in_doubt).collect();
        let in_doubt = live.is_large().then(find);
        self.state.write().in_doubt = in_doubt;
    }

    /// The selected agents that the master lists and no sidecar has lately reported for.
    pub(crate) fn agents_without_sidecar(&self, live: &Live, selection: &Selection) -> u32 {
        let state = self.state.read();
        let selected = |agent: &&master::Agent| selection.matches_agent(&agent.id, &agent.hostname);
        state.without_sidecar(live).filter(selected).count() as u32
    }

    /// The ids that the master still lists for hosts that have taken another.
    pub(crate) fn replaced_agents(&self, live: &Live) -> Vec<String> {
        self.state.read().successors(live).into_keys().map(str::to_owned).collect()
    }

    /// The selected agents that once reported, and will not again as their host has another id.
    pub(crate) fn replaced_agents_in_memory(&self, live: &Live, selection: &Selection) -> u32 {
        let is_selected = |id: &String| {
            live.by_id(id).is_some_and(|agent| selection.matches_agent(id, &agent.lock().hostname))
        };
        self.replaced_agents(live).into_iter().filter(is_selected).count() as u32
    }

    /// A stand-in run for what is allocated on each selected agent and no sidecar has reported: all of it
    /// if there is no sidecar, and what has come since if the sidecar is silent.
    pub(crate) fn unreported_agents(&self, live: &Live, selection: &Selection) -> Vec<Run> {
        let (now, state) = (now_ms(), self.state.read());
        let placeholder = |agent: &master::Agent| {
            let known = live.by_id(&agent.id);
            let known = known.as_ref().map(|known| known.lock());
            if known.as_ref().is_some_and(|known| !known.is_silent(now)) {
                return None;
            }
            let mut record = RunRecord { agent_id: agent.id.clone(), ..holding(agent.allocated) };
            if let Some(known) = known {
                let noted = state.in_doubt.as_ref().and_then(|in_doubt| *in_doubt.get(&agent.id)?);
                take_off(record.allocation.get_or_insert_default(), noted.unwrap_or_else(|| held_by(&known)));
            }
            Some(Run { record, hostname: agent.hostname.clone(), ..Run::default() })
        };
        let selected = |agent: &&master::Agent| selection.matches_agent(&agent.id, &agent.hostname);
        state.agents_in_doubt().filter(selected).filter_map(placeholder).collect()
    }

    /// A stand-in run for all that is allocated to each framework that is selected as a whole.
    pub(crate) fn selected_frameworks(&self, selection: &Selection) -> Vec<Run> {
        let roles = &selection.selector.role;
        let is_selected = |framework: &&master::Framework| {
            let Resources { cpus, memory_bytes, .. } = framework.allocated;
            let is_idle = cpus == Some(0.0) && memory_bytes == Some(0.0);
            let has_role = framework.roles.iter().any(|own| roles.contains(own));
            // What a framework holds may be charged to roles other than the selected ones.
            let is_whole = is_idle || framework.roles.iter().all(|own| roles.contains(own));
            (roles.is_empty() || has_role && is_whole)
                && (framework.active || !is_idle)
                && selection.may_see_framework(&framework.id)
                && selection.matches_framework(&framework.id, &framework.name)
        };
        let placeholder = |framework: &master::Framework| {
            let record = RunRecord {
                framework_id: framework.id.clone(),
                framework_name: framework.name.clone(),
                role: if let [only] = &framework.roles[..] { only.clone() } else { String::new() },
                ..holding(framework.allocated)
            };
            Run { record, ..Run::default() }
        };
        self.state.read().view.frameworks().values().filter(is_selected).map(placeholder).collect()
    }
}

/// What an agent's live runs are allocated, as its sidecar last said.
fn held_by(agent: &Agent) -> Allocation {
    let runs =
        agent.runs.values().map(|live| &live.run).filter(|run| run.is_live() && agent.is_top_level(run));
    runs.filter_map(|run| run.record.allocation).fold(Allocation::default(), |sum, more| Allocation {
        cpus: Some(sum.cpus() + more.cpus()),
        memory_bytes: Some(sum.memory_bytes() + more.memory_bytes()),
        disk_bytes: Some(sum.disk_bytes() + more.disk_bytes()),
        ..sum
    })
}

fn holding(Resources { cpus, memory_bytes, disk_bytes, .. }: Resources) -> RunRecord {
    let allocation = Allocation { cpus, memory_bytes, disk_bytes, ..Allocation::default() };
    RunRecord { allocation: Some(allocation), ..RunRecord::default() }
}
