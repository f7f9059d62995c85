//! What the cluster and its agents offer, and the load of their hosts, as `GetCluster` gives it.

use std::sync::Arc;

use sidelight_proto::v1::{Agent, Capacity, HostLoad};

use super::families::ratio;
use super::family::{MAX_SERIES, MetricFamily};
use crate::model::CallError;
use crate::query::{Queries, cluster};

type HostGauge = (&'static str, &'static str, fn(HostLoad) -> Option<f64>);

const HOST_GAUGES: [HostGauge; 7] = [
    ("host_cpu_cores", "The host's CPUs.", |host| host.cores),
    ("host_cpu_busy_cores", "CPU in use on the whole host, by Mesos or not.", |host| host.busy_cores),
    ("host_memory_used_bytes", "The host's memory that is not available.", |host| host.memory_used_bytes),
    ("host_memory_swap_bytes", "The host's swap in use.", |host| host.memory_swap_bytes),
    ("host_cpu_wait_ratio", "The host's CPU pressure.", |host| ratio(host.cpu_wait_percent)),
    ("host_memory_wait_ratio", "The host's memory pressure.", |host| ratio(host.memory_wait_percent)),
    ("host_io_wait_ratio", "The host's I/O pressure.", |host| ratio(host.io_wait_percent)),
];

pub(super) async fn families(queries: &Arc<Queries>) -> Result<Vec<MetricFamily>, CallError> {
    let cluster = cluster::capacities(queries).await?;
    let label = |agent: &Agent| {
        Arc::new(vec![("hostname", agent.hostname.clone()), ("agent_id", agent.agent_id.clone())])
    };
    let labels: Vec<_> = cluster.agents.iter().take(MAX_SERIES).map(label).collect();
    let of_agents = |name, help, figure: &dyn Fn(&Agent) -> Option<f64>| {
        let series = cluster
            .agents
            .iter()
            .zip(&labels)
            .filter_map(|(agent, labels)| Some((labels.clone(), figure(agent)?)));
        MetricFamily { scope: "agent", name, help, series: series.collect() }
    };
    let of_resource = |name, help, total: Option<Capacity>, part: fn(&Agent) -> Option<Capacity>| {
        [
            MetricFamily::single("cluster", name, help, total.and_then(|total| total.capacity)),
            of_agents(name, help, &|agent| part(agent)?.capacity),
        ]
    };
    let cpu = of_resource("cpu_capacity_cores", "CPU that is offered.", cluster.cpu, |agent| agent.cpu);
    let memory =
        of_resource("memory_capacity_bytes", "Memory that is offered.", cluster.memory, |agent| agent.memory);
    let hosts = HOST_GAUGES.map(|(name, help, figure)| of_agents(name, help, &|agent| figure(agent.host?)));
    Ok(cpu.into_iter().chain(memory).chain(hosts).collect())
}
