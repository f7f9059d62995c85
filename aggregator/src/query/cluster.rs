//! `GetCluster`: the master's capacities and allocations beside the sidecars' measurements.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use sidelight_mesos::resources::Resources;
use sidelight_proto::ingest::v1::Allocation;
use sidelight_proto::time::{from_ms, now_ms};
use sidelight_proto::v1::{
    Agent, Capacity, Coverage, Framework, GetClusterRequest, GetClusterResponse, Master, ResourceUsage,
    UsageRow,
};

use super::usage::page::Usage;
use super::{Queries, usage};
use crate::model::{
    CallError, Caller, DEFAULT_WINDOW_MS, Dimension, Grouping, Selection, paging, percent, thousandths,
};
use crate::state::cluster::State;
use crate::state::live;
use crate::store::offload;

const DEFAULT_PAGE: usize = 1000;
const MAX_PAGE: usize = 5000;
/// Frameworks are not paged. Past this many, those with the most tasks are listed.
const MAX_FRAMEWORKS: usize = 2000;

const NOTHING: Resources =
    Resources { cpus: Some(0.0), memory_bytes: Some(0.0), disk_bytes: Some(0.0), gpus: Some(0.0) };

/// Usage rows by the one id that they are grouped by.
type Rows = HashMap<String, UsageRow>;

pub(crate) async fn get(
    service: &Arc<Queries>,
    caller: &Caller,
    request: GetClusterRequest,
) -> Result<GetClusterResponse, CallError> {
    let after: Option<(String, String)> = paging::parse_token(&request.page_token)?;
    let (cluster, age) = match service.cluster_cache.ask() {
        Some((cluster, made_at)) => (cluster, made_at.elapsed().as_secs_f64()),
        None => {
            let _permit = service.limits.cluster.acquire(caller).await?;
            (Arc::new(whole(service).await?), 0.0)
        }
    };
    let is_before = |agent: &Agent| {
        after.as_ref().is_some_and(|(name, id)| (&agent.hostname, &agent.agent_id) <= (name, id))
    };
    let rest = &cluster.agents[cluster.agents.partition_point(is_before)..];
    let page = &rest[..paging::fitting(rest, paging::size(request.page_size, DEFAULT_PAGE, MAX_PAGE))];
    let last = page.last().filter(|_| page.len() < rest.len());
    let outage = service.peers.outage(&service.store).map(Into::into);
    Ok(GetClusterResponse {
        next_page_token: last
            .map(|last| paging::token(&(&last.hostname, &last.agent_id)))
            .unwrap_or_default(),
        agents: page.to_vec(),
        frameworks: if after.is_some() { Vec::new() } else { cluster.frameworks.clone() },
        master: cluster.master.clone(),
        coverage: cluster.coverage.map(|coverage| Coverage {
            outage,
            oldest_sample_age_seconds: coverage.oldest_sample_age_seconds.map(|then| then + age),
            ..coverage
        }),
        ..*cluster
    })
}

/// Makes the answer anew after each round of usage, while there are rounds and callers.
pub(crate) async fn refresh_regularly(service: Arc<Queries>) {
    let mut rounds = service.usage_cache.finished.subscribe();
    while rounds.changed().await.is_ok() {
        let is_due = rounds.borrow_and_update().is_some() && service.cluster_cache.is_wanted();
        let answer = if is_due { whole(&service).await.ok() } else { None };
        if let Some(before) = service.cluster_cache.replace(answer) {
            let _ = offload(move || drop(before)).await;
        }
    }
}

/// The answer with all agents, before it is paged.
pub(crate) async fn whole(service: &Arc<Queries>) -> Result<GetClusterResponse, CallError> {
    let usage_by = |dimension| {
        usage::current(
            service,
            Selection::default(),
            Grouping { dimensions: vec![dimension] },
            DEFAULT_WINDOW_MS,
        )
    };
    let (by_agent, by_framework) =
        tokio::try_join!(usage_by(Dimension::Agent), usage_by(Dimension::Framework))?;
    let service = service.clone();
    let assemble = move || assemble(&service, by_agent, by_framework);
    Ok(offload(assemble).await?)
}

/// The capacity of the cluster and of the agents that count towards it. It has no figures of use.
pub(crate) async fn capacities(service: &Arc<Queries>) -> Result<GetClusterResponse, CallError> {
    let service = service.clone();
    let assemble = move || {
        let mut cluster = assemble(&service, Usage::default(), Usage::default());
        cluster.agents.retain(|agent| is_counted(agent, cluster.master.as_ref()));
        cluster
    };
    Ok(offload(assemble).await?)
}

fn assemble(service: &Queries, by_agent: Usage, by_framework: Usage) -> GetClusterResponse {
    let rows =
        |usage: Usage| -> Rows { usage.rows.into_iter().map(|(group, row)| (group.concat(), row)).collect() };
    let (coverage, measured, now) = (by_agent.coverage, by_agent.total.clone(), now_ms());
    let (by_agent, mut agents, mut running) = (rows(by_agent), HashMap::new(), Running::default());
    let (state, by_framework) = (service.cluster.state.read(), rows(by_framework));
    // Runs are visited only for what the master does not tell.
    for agent in service.live.agents() {
        let agent = agent.lock();
        let is_listed = state.view.agents().get(&agent.agent_id).is_some_and(|listed| !listed.awaited);
        agents
            .insert(agent.agent_id.clone(), reported(&agent, by_agent.get(&agent.agent_id), is_listed, now));
        if !state.connected {
            count_tasks(&agent, &mut running);
        }
    }
    let successors = state.successors(&service.live);
    for listed in state.view.agents().values() {
        let agent = agents.entry(listed.id.clone()).or_default();
        (agent.agent_id, agent.hostname) = (listed.id.clone(), listed.hostname.clone());
        agent.attributes = listed.attributes.clone().into_iter().collect();
        agent.active = Some(listed.active);
        if !listed.version.is_empty() {
            agent.mesos_version.clone_from(&listed.version);
        }
        // A host's capacity counts once, under the id that it has now.
        let successor = successors.get(&*listed.id);
        agent.replaced_by = successor.copied().unwrap_or_default().to_owned();
        set_amounts(agent, if successor.is_some() { NOTHING } else { listed.capacity }, listed.allocated);
    }
    let mut agents: Vec<Agent> = agents.into_values().collect();
    agents.sort_unstable_by(|a, b| (&a.hostname, &a.agent_id).cmp(&(&b.hostname, &b.agent_id)));
    let master = (!service.config.masters.is_empty()).then(|| Master {
        leader: state.leader.clone(),
        connected: state.connected,
        last_heard_at: state.heard_ms.map(from_ms),
        cluster_name: state.view.cluster_name().to_owned(),
    });
    let counted: Vec<&Agent> = agents.iter().filter(|agent| is_counted(agent, master.as_ref())).collect();
    let total = |resource: fn(&Agent) -> Option<Capacity>, measured: Option<ResourceUsage>| {
        let sum = add_up(counted.iter().filter_map(|agent| resource(agent)).collect(), state.connected);
        Some(Capacity { percent_of_allocated: measured.and_then(|it| it.percent_of_allocated), ..sum })
    };
    let (frameworks, frameworks_left_out) = busiest(frameworks(&state, running, &by_framework));
    GetClusterResponse {
        cpu: total(|agent| agent.cpu, measured.cpu),
        memory: total(|agent| agent.memory, measured.memory),
        disk: total(|agent| agent.disk, measured.disk),
        gpus: total(|agent| agent.gpus, None),
        coverage: Some(coverage),
        frameworks,
        frameworks_left_out,
        master,
        next_page_token: String::new(),
        agents,
    }
}

/// An agent that the leader does not list can run nothing new, so it is no capacity.
fn is_counted(agent: &Agent, master: Option<&Master>) -> bool {
    agent.active.is_some()
        || master
            .is_none_or(|master| !master.connected && (agent.reporting || master.last_heard_at.is_none()))
}

/// An agent as its sidecar describes it.
fn reported(agent: &live::Agent, row: Option<&UsageRow>, is_listed: bool, now_ms: i64) -> Agent {
    let reporting = agent.is_reporting(now_ms);
    let used = |resource: fn(&UsageRow) -> Option<ResourceUsage>| {
        let used = row.map_or(reporting.then_some(0.0), |row| resource(row)?.used);
        let percent_of_allocated = row.and_then(|row| resource(row)?.percent_of_allocated);
        Some(Capacity { used, percent_of_allocated, ..Capacity::default() })
    };
    let mut described = Agent {
        agent_id: agent.agent_id.clone(),
        hostname: agent.hostname.clone(),
        cpu: used(|row| row.cpu),
        memory: used(|row| row.memory),
        // Most agents measure no disk, and an idle one's zero would pass for the cluster's total.
        disk: row.and_then(|_| used(|row| row.disk)),
        attributes: agent.status.attributes.clone(),
        reporting,
        containers: row.map_or(0, |row| row.containers),
        mesos_version: agent.status.mesos_version.clone(),
        host: agent.details.to_host_load(row.map_or(Some(0.0), |row| row.cpu?.used)).filter(|_| reporting),
        ..Agent::default()
    };
    let runs = agent.runs.values().map(|live| &live.run).filter(|run| run.is_live() && !run.is_nested());
    let allocated =
        if is_listed { NOTHING } else { runs.filter_map(|run| run.record.allocation).map(amounts).sum() };
    let capacity =
        agent.status.capacity.map_or_else(Resources::default, |capacity| NOTHING + amounts(capacity));
    set_amounts(&mut described, capacity, NOTHING + allocated);
    described
}

fn amounts(Allocation { cpus, memory_bytes, disk_bytes, gpus, .. }: Allocation) -> Resources {
    Resources { cpus, memory_bytes, disk_bytes, gpus }
}

/// An allocation that is unknown leaves the one before in place.
fn set_amounts(agent: &mut Agent, capacity: Resources, allocated: Resources) {
    for (resource, capacity, allocated) in [
        (&mut agent.cpu, capacity.cpus, allocated.cpus),
        (&mut agent.memory, capacity.memory_bytes, allocated.memory_bytes),
        (&mut agent.disk, capacity.disk_bytes, allocated.disk_bytes),
        (&mut agent.gpus, capacity.gpus, allocated.gpus),
    ] {
        let before = resource.unwrap_or_default();
        let allocated = allocated.or(before.allocated);
        let unallocated = capacity.zip(allocated).map(|(all, taken)| thousandths(all - taken).max(0.0));
        let percent_of_capacity = percent(before.used, capacity);
        *resource = Some(Capacity { capacity, allocated, unallocated, percent_of_capacity, ..before });
    }
}

/// Sums what is known. Only a master can vouch for there being no agent at all.
fn add_up(parts: Vec<Capacity>, has_master: bool) -> Capacity {
    let zero = (has_master && parts.is_empty()).then_some(0.0);
    let sum =
        |figure: fn(&Capacity) -> Option<f64>| parts.iter().filter_map(figure).reduce(|a, b| a + b).or(zero);
    Capacity {
        capacity: sum(|part| part.capacity).map(thousandths),
        allocated: sum(|part| part.allocated).map(thousandths),
        unallocated: sum(|part| part.unallocated).map(thousandths),
        used: sum(|part| part.used),
        percent_of_allocated: None,
        percent_of_capacity: percent(
            sum(|part| part.capacity.and(part.used)),
            sum(|part| part.used.and(part.capacity)),
        ),
    }
}

/// For each owner that has live runs: its framework's id, its role and the number of its unfinished tasks.
type Running = crate::model::HashMap<u64, (String, String, u32)>;

fn count_tasks(agent: &live::Agent, running: &mut Running) {
    for live in agent.runs.values().filter(|live| live.run.is_live()) {
        let record = &live.run.record;
        let owner = || (record.framework_id.clone(), record.role.clone(), 0);
        let (.., tasks) = running.entry(live.owner_hash).or_insert_with(owner);
        *tasks += record.tasks.iter().filter(|task| task.ended_at_ms == 0).count() as u32;
    }
}

fn frameworks(state: &State, owners: Running, rows: &Rows) -> Vec<Framework> {
    let mut running = BTreeMap::<String, (BTreeSet<String>, u32)>::new();
    for (framework_id, role, count) in owners.into_values() {
        let (roles, tasks) = running.entry(framework_id).or_default();
        roles.extend(Some(role).filter(|role| !role.is_empty()));
        *tasks += count;
    }
    let mut frameworks = Vec::new();
    for listed in state.view.frameworks().values() {
        let (row, tasks) = (rows.get(&listed.id), state.view.task_count(&listed.id) as u32);
        let usage = |measured: Option<ResourceUsage>, allocated: Option<f64>| {
            Some(ResourceUsage { allocated, ..measured.unwrap_or_default() })
        };
        let has_runs = running.remove(&listed.id).is_some() || row.is_some_and(|row| row.containers > 0);
        if has_runs || listed.active || tasks > 0 {
            frameworks.push(Framework {
                framework_id: listed.id.clone(),
                name: listed.name.clone(),
                roles: listed.roles.clone(),
                active: listed.active,
                tasks,
                cpu: usage(row.and_then(|row| row.cpu), listed.allocated.cpus),
                memory: usage(row.and_then(|row| row.memory), listed.allocated.memory_bytes),
            });
        }
    }
    for (framework_id, (roles, tasks)) in running.into_iter().filter(|_| !state.connected) {
        let row = rows.get(&framework_id).cloned().unwrap_or_default();
        let (name, roles) = (row.framework_name, roles.into_iter().collect());
        frameworks.push(Framework {
            framework_id,
            name,
            roles,
            active: true,
            tasks,
            cpu: row.cpu,
            memory: row.memory,
        });
    }
    frameworks
}

/// The frameworks with the most tasks, in order of name, and how many others there are.
fn busiest(mut frameworks: Vec<Framework>) -> (Vec<Framework>, u32) {
    let left_out = frameworks.len().saturating_sub(MAX_FRAMEWORKS) as u32;
    frameworks.sort_by_key(|framework| std::cmp::Reverse(framework.tasks));
    frameworks.truncate(MAX_FRAMEWORKS);
    frameworks.sort_by(|a, b| (&a.name, &a.framework_id).cmp(&(&b.name, &b.framework_id)));
    (frameworks, left_out)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frameworks_that_are_left_out_are_counted() {
        let (listed, left_out) = busiest(vec![Framework::default(); MAX_FRAMEWORKS + 3]);
        assert_eq!((listed.len(), left_out), (MAX_FRAMEWORKS, 3));
    }
}
