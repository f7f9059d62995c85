//! What the cluster and its agents offer, as `GetCluster` gives it.

use std::sync::Arc;

use sidelight_proto::v1::{Agent, Capacity};

use super::{Exporter, Family, MAX_SERIES};
use crate::model::error::CallError;
use crate::query::cluster;

pub(super) async fn families(service: &Arc<Exporter>) -> Result<Vec<Family>, CallError> {
    let cluster = cluster::capacities(&service.queries).await?;
    let of_resource = |name, help, total: Option<Capacity>, part: fn(&Agent) -> Option<Capacity>| {
        let series = cluster.agents.iter().take(MAX_SERIES).filter_map(|agent| {
            let labels = vec![("hostname", agent.hostname.clone()), ("agent_id", agent.agent_id.clone())];
            Some((Arc::new(labels), part(agent)?.capacity?))
        });
        [
            Family { scope: "cluster", ..Family::single(name, help, total.and_then(|total| total.capacity)) },
            Family { scope: "agent", name, help, series: series.collect() },
        ]
    };
    let cpu = of_resource("cpu_capacity_cores", "CPU that is offered.", cluster.cpu, |agent| agent.cpu);
    let memory =
        of_resource("memory_capacity_bytes", "Memory that is offered.", cluster.memory, |agent| agent.memory);
    Ok(cpu.into_iter().chain(memory).collect())
}
