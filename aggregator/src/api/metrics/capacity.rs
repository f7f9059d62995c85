//! What the cluster and its agents offer, as `GetCluster` gives it.

use std::sync::Arc;

use sidelight_proto::v1::{Agent, Capacity};

use super::family::{MAX_SERIES, MetricFamily};
use crate::model::CallError;
use crate::query::{Queries, cluster};

pub(super) async fn families(queries: &Arc<Queries>) -> Result<Vec<MetricFamily>, CallError> {
    let cluster = cluster::capacities(queries).await?;
    let of_resource = |name, help, total: Option<Capacity>, part: fn(&Agent) -> Option<Capacity>| {
        let series = cluster.agents.iter().take(MAX_SERIES).filter_map(|agent| {
            let labels = vec![("hostname", agent.hostname.clone()), ("agent_id", agent.agent_id.clone())];
            Some((Arc::new(labels), part(agent)?.capacity?))
        });
        [
            MetricFamily::single("cluster", name, help, total.and_then(|total| total.capacity)),
            MetricFamily { scope: "agent", name, help, series: series.collect() },
        ]
    };
    let cpu = of_resource("cpu_capacity_cores", "CPU that is offered.", cluster.cpu, |agent| agent.cpu);
    let memory =
        of_resource("memory_capacity_bytes", "Memory that is offered.", cluster.memory, |agent| agent.memory);
    Ok(cpu.into_iter().chain(memory).collect())
}
