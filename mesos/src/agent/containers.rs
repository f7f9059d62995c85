//! Containers and their statistics, from any of the three listings.

use crate::http::Problem;
use crate::json::{Document, Json, Object};
use crate::resources::Resources;
use crate::task::ContainerId;

/// One entry of a listing. A nested or standalone container has no framework or executor.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Container {
    /// `/monitor/statistics` has none.
    pub id: Option<ContainerId>,
    pub framework_id: String,
    pub executor_id: String,
    pub executor_name: String,
    pub statistics: Statistics,
}

/// What Mesos measured. Any of it can be missing, above all at the ends of a run.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Statistics {
    pub time_ms: Option<i64>,
    /// User and system time. Under posix isolation it falls when a child exits.
    pub cpu_nanos: Option<u64>,
    pub cpu_periods: Option<u64>,
    pub cpu_throttled_periods: Option<u64>,
    pub rss_bytes: Option<u64>,
    pub cache_bytes: Option<u64>,
    pub total_bytes: Option<u64>,
    pub disk_bytes: Option<u64>,
    pub io_read_bytes: Option<u64>,
    pub io_write_bytes: Option<u64>,
    pub network_rx_bytes: Option<u64>,
    pub network_tx_bytes: Option<u64>,
    /// What the container holds, which for a command task mostly includes its executor's allowance.
    pub request: Resources,
    /// The limits as stated. Before Mesos 1.10 they are the request, enforced or not.
    pub limits: Resources,
    /// It has `cpus_soft_limit`, so it comes from Mesos 1.10 or later.
    pub has_soft_limit: bool,
    /// Figures that were there but cannot be true, such as negative ones. They read as missing.
    pub impossible_figures: u32,
}

/// Reads the reply of `GET_CONTAINERS`, `/containers` or `/monitor/statistics`.
pub fn parse_containers(reply: &Document) -> Result<Vec<Container>, Problem> {
    let mut list = reply.root();
    if !list.is_list() {
        let reply = list.object();
        if reply.text("type") != "GET_CONTAINERS" && !reply.get("get_containers").is_object() {
            return Err(Problem::NotMesos);
        }
        list = reply.object("get_containers").get("containers");
    }
    Ok(list.list().filter_map(|entry| container(&entry.object())).collect())
}

fn container(entry: &Object<'_>) -> Option<Container> {
    // Only the status has a nested container's parents.
    let status = entry.any(&["container_status", "status"]).object();
    let id = ContainerId::from_json(status.get("container_id"))
        .or_else(|| ContainerId::from_json(entry.get("container_id")));
    let executor_id = entry.id(&["executor_id"]);
    let fields = entry.any(&["resource_statistics", "statistics"]).object();
    (id.is_some() || !executor_id.is_empty()).then(|| Container {
        statistics: statistics(&fields, id.is_some()),
        id,
        framework_id: entry.id(&["framework_id"]),
        executor_id,
        executor_name: entry.text("executor_name"),
    })
}

fn statistics(fields: &Object<'_>, has_container_id: bool) -> Statistics {
    let mut impossible_figures = 0;
    let mut count = |keys: &[&str], scale: f64| {
        let figure = fields.any(keys);
        let count = to_count(figure, scale);
        impossible_figures += u32::from(figure.exists() && count.is_none());
        count
    };
    let amount =
        |keys: &[&str]| fields.any(keys).number().filter(|amount| amount.is_finite() && *amount >= 0.0);
    let (user, system) = (count(&["cpus_user_time_secs"], 1e9), count(&["cpus_system_time_secs"], 1e9));
    let blkio = fields.object("blkio_statistics");
    let (rss, anonymous) = (count(&["mem_rss_bytes"], 1.0), count(&["mem_anon_bytes"], 1.0));
    let total = count(&["mem_total_bytes"], 1.0);
    // Until Mesos 0.23 added `mem_total_bytes`, `mem_rss_bytes` was the cgroup's total. Container ids came in 1.0.
    let may_be_old = total.is_none() && !has_container_id;
    let old_total = rss.filter(|rss| may_be_old && anonymous.is_some_and(|anonymous| anonymous < *rss));
    // A kernel that keeps no such count shows zeros too.
    let io = Some([io_bytes(&blkio, "READ"), io_bytes(&blkio, "WRITE")])
        .filter(|io| io.iter().any(|bytes| *bytes > Some(0)));
    let [io_read_bytes, io_write_bytes] = io.unwrap_or_default();
    Statistics {
        time_ms: fields.time_ms("timestamp"),
        cpu_nanos: user.zip(system).map(|(user, system)| user + system),
        cpu_periods: count(&["cpus_nr_periods"], 1.0),
        cpu_throttled_periods: count(&["cpus_nr_throttled"], 1.0),
        rss_bytes: old_total.and(anonymous).or(rss),
        cache_bytes: count(&["mem_cache_bytes", "mem_file_bytes"], 1.0),
        total_bytes: total.or(old_total),
        disk_bytes: count(&["disk_used_bytes"], 1.0),
        io_read_bytes,
        io_write_bytes,
        network_rx_bytes: count(&["net_rx_bytes"], 1.0),
        network_tx_bytes: count(&["net_tx_bytes"], 1.0),
        request: Resources {
            cpus: amount(&["cpus_soft_limit", "cpus_limit"]),
            memory_bytes: amount(&["mem_soft_limit_bytes", "mem_limit_bytes"]),
            disk_bytes: amount(&["disk_limit_bytes"]),
            gpus: None,
        },
        limits: Resources {
            cpus: amount(&["cpus_limit"]),
            memory_bytes: amount(&["mem_limit_bytes"]),
            disk_bytes: amount(&["disk_limit_bytes"]),
            gpus: None,
        },
        has_soft_limit: fields.get("cpus_soft_limit").exists(),
        impossible_figures,
    }
}

/// A figure of 2^63 or more is a negative one that wrapped around.
fn to_count(figure: Json<'_>, scale: f64) -> Option<u64> {
    let scaled = (figure.number()? * scale).round();
    (0.0..i64::MAX as f64).contains(&scaled).then_some(scaled as u64)
}

/// The sum over devices. The entry without a device has only a total of all operations.
fn io_bytes(blkio: &Object<'_>, operation: &str) -> Option<u64> {
    blkio
        .objects("throttling")
        .filter(|entry| entry.get("device").exists())
        .flat_map(|entry| entry.objects("io_service_bytes"))
        .filter(|figure| figure.text("op") == operation)
        .filter_map(|figure| to_count(figure.get("value"), 1.0))
        .reduce(u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(statistics: Value) -> Statistics {
        let reply = json!([{ "executor_id": "e", "statistics": statistics }]);
        parse_containers(&Document::parse(reply.to_string()).unwrap()).unwrap()[0].statistics
    }

    #[test]
    fn an_old_agents_rss_is_its_anonymous_memory_and_not_its_total() {
        for (rss, expected) in [(100, [Some(40), Some(60), Some(100)]), (40, [Some(40), Some(60), None])] {
            let read = read(json!({ "mem_rss_bytes": rss, "mem_anon_bytes": 40, "mem_file_bytes": 60 }));
            assert_eq!([read.rss_bytes, read.cache_bytes, read.total_bytes], expected);
        }
    }

    #[test]
    fn an_agent_that_states_a_total_means_its_rss() {
        let read = read(json!({ "mem_rss_bytes": 50, "mem_anon_bytes": 40, "mem_total_bytes": 100 }));
        assert_eq!((read.rss_bytes, read.total_bytes), (Some(50), Some(100)));
    }

    #[test]
    fn block_io_that_has_never_been_counted_is_unknown() {
        for (written, expected) in [(0, (None, None)), (7, (Some(0), Some(7)))] {
            let bytes = json!([{ "op": "READ", "value": 0 }, { "op": "WRITE", "value": written }]);
            let read = read(
                json!({ "blkio_statistics": { "throttling": [{ "device": {}, "io_service_bytes": bytes }] } }),
            );
            assert_eq!((read.io_read_bytes, read.io_write_bytes), expected);
        }
    }
}
