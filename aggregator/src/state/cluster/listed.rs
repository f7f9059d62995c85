//! The agents and frameworks that the master lists, set against those that sidecars report.

use std::collections::HashMap;
use std::sync::Arc;

use sidelight_mesos::master;
use sidelight_mesos::resources::Resources;
use sidelight_proto::ingest::v1::{Allocation, RunRecord};
use sidelight_proto::time::now_ms;

use super::discrepancies::Discrepancies;
use super::{Cluster, State};
use crate::model::{Run, Selection, take_off};
use crate::state::live::{Agent, Live};

/// The id that each replaced agent's host has now, by the old id.
pub(super) type Successors<'a> = HashMap<&'a str, &'a str>;

impl State {
    /// A host that registers anew stays listed under its old id too, as inactive, until that times out.
    /// A host can also run several agents, so one whose sidecar reports is never taken for replaced.
    pub(crate) fn successors(&self, live: &Live) -> Successors<'_> {
        let (agents, now) = (self.view.agents(), now_ms());
        let is_reporting = |id: &str| live.by_id(id).is_some_and(|agent| agent.lock().is_reporting(now));
        let away: Vec<_> =
            agents.values().filter(|agent| !agent.active && !is_reporting(&agent.id)).collect();
        if away.is_empty() {
            return Successors::new();
        }
        let active = agents.values().filter(|agent| agent.active && !agent.hostname.is_empty());
        let by_host: HashMap<&str, &str> = active.map(|agent| (&*agent.hostname, &*agent.id)).collect();
        away.into_iter().filter_map(|old| Some((&*old.id, *by_host.get(&*old.hostname)?))).collect()
    }

    fn find_discrepancies(&self, live: &Live) -> Discrepancies {
        let (successors, now, mut found) = (self.successors(live), now_ms(), Discrepancies::default());
        for agent in self.view.agents().values() {
            let known = live.by_id(&agent.id);
            let known = known.as_ref().map(|known| known.lock());
            if successors.contains_key(&*agent.id) {
                found.replaced.push((agent.id.clone(), known.as_ref().map(|known| known.hostname.clone())));
            } else if known.is_none() {
                found.without_sidecar.push((agent.id.clone(), agent.hostname.clone()));
            }
            if known.as_ref().is_none_or(|known| known.is_silent(now)) {
                let mut record = RunRecord { agent_id: agent.id.clone(), ..holding(agent.allocated) };
                known
                    .iter()
                    .for_each(|known| take_off(record.allocation.get_or_insert_default(), held_by(known)));
                found.unreported.push(Run { record, hostname: agent.hostname.clone(), ..Run::default() });
            }
        }
        found
    }
}

impl Cluster {
    /// To be called with each round of usage. It blocks.
    pub(crate) fn note_discrepancies(&self, live: &Live) {
        let found = live.is_large().then(|| Arc::new(self.state.read().find_discrepancies(live)));
        let _before = std::mem::replace(&mut *self.discrepancies.lock(), found);
    }

    pub(super) fn discrepancies(&self, live: &Live) -> Arc<Discrepancies> {
        let noted = self.discrepancies.lock().clone();
        noted.unwrap_or_else(|| Arc::new(self.state.read().find_discrepancies(live)))
    }

    /// The selected agents that the master lists and no sidecar has lately reported for.
    pub(crate) fn agents_without_sidecar(&self, live: &Live, selection: &Selection) -> u32 {
        let found = self.discrepancies(live);
        found.without_sidecar.iter().filter(|(id, hostname)| selection.matches_agent(id, hostname)).count()
            as u32
    }

    /// The ids that the master still lists for hosts that have taken another.
    pub(crate) fn replaced_agents(&self, live: &Live) -> Vec<String> {
        self.discrepancies(live).replaced.iter().map(|(id, _)| id.clone()).collect()
    }

    /// The selected agents that once reported, and will not again as their host has another id.
    pub(crate) fn replaced_agents_in_memory(&self, live: &Live, selection: &Selection) -> u32 {
        let is_selected = |(id, name): &&(String, Option<String>)| {
            name.as_ref().is_some_and(|name| selection.matches_agent(id, name))
        };
        self.discrepancies(live).replaced.iter().filter(is_selected).count() as u32
    }

    /// A stand-in run for each selected agent that holds something which no sidecar has reported.
    pub(crate) fn unreported_agents(&self, live: &Live, selection: &Selection) -> Vec<Run> {
        let is_wanted =
            |run: &&Run| !holds_nothing(run) && selection.matches_agent(&run.record.agent_id, &run.hostname);
        self.discrepancies(live).unreported.iter().filter(is_wanted).cloned().collect()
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

/// Whether a stand-in run is known to hold nothing.
pub(crate) fn holds_nothing(placeholder: &Run) -> bool {
    placeholder.record.allocation.is_some_and(|held| held.cpus == Some(0.0) && held.memory_bytes == Some(0.0))
}
