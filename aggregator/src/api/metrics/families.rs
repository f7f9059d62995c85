//! Current usage as gauges.

use std::sync::Arc;

use sidelight_proto::v1::{Key, UsageRow};

use super::family::{Labels, MAX_SERIES, MAX_TASK_SERIES, MetricFamily};
use crate::model::{CallError, DEFAULT_WINDOW_MS, Dimension, Grouping, Selection};
use crate::query::{Queries, usage};

/// What usage is exported by.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    Framework,
    App,
    Agent,
    Task,
}

type Gauge = (&'static str, &'static str, fn(&UsageRow) -> Option<f64>);

const GAUGES: [Gauge; 25] = [
    ("cpu_used_cores", "CPU used over the last 10 seconds.", |row| row.cpu?.used),
    ("cpu_allocated_cores", "CPU that the master charges.", |row| row.cpu?.allocated),
    ("cpu_waste_cores", "CPU that measured containers hold and do not use.", |row| row.cpu?.waste),
    ("cpu_unmeasured_cores", "Allocated CPU whose use is unknown.", |row| row.cpu?.unmeasured_allocated),
    ("memory_used_bytes", "Resident memory.", |row| row.memory?.used),
    ("memory_allocated_bytes", "Memory that the master charges.", |row| row.memory?.allocated),
    ("memory_waste_bytes", "Memory that measured containers hold and do not use.", |row| row.memory?.waste),
    ("memory_unmeasured_bytes", "Allocated memory whose use is unknown.", |row| {
        row.memory?.unmeasured_allocated
    }),
    ("memory_cache_bytes", "Page cache.", |row| row.memory_cache_bytes),
    ("memory_unreclaimable_bytes", "Memory that cannot be given back.", |row| {
        row.details?.memory_unreclaimable_bytes
    }),
    ("memory_working_set_bytes", "That memory, and page cache in active use.", |row| {
        row.details?.memory_working_set_bytes
    }),
    ("memory_swap_bytes", "Swap in use.", |row| row.details?.memory_swap_bytes),
    ("memory_refaults_per_second", "Evicted pages that were needed again.", |row| {
        row.details?.refaults_per_second
    }),
    ("memory_limit_hits_per_second", "Times that a memory limit was met.", |row| {
        row.details?.memory_limit_hits_per_second
    }),
    ("cpu_throttled_ratio", "The share of CPU quota periods with throttling.", |row| {
        ratio(row.cpu_throttled_percent)
    }),
    ("cpu_wait_ratio", "A container's share of time waiting for a CPU.", |row| {
        ratio(row.details?.cpu_wait_percent)
    }),
    ("memory_wait_ratio", "A container's share of time waiting for memory.", |row| {
        ratio(row.details?.memory_wait_percent)
    }),
    ("io_wait_ratio", "A container's share of time waiting for I/O.", |row| {
        ratio(row.details?.io_wait_percent)
    }),
    ("io_read_bytes_per_second", "Reads from block devices.", |row| row.io_read_bytes_per_second),
    ("io_write_bytes_per_second", "Writes to block devices.", |row| row.io_write_bytes_per_second),
    ("network_rx_bytes_per_second", "Received by containers with their own network.", |row| {
        row.network_rx_bytes_per_second
    }),
    ("network_tx_bytes_per_second", "Sent by containers with their own network.", |row| {
        row.network_tx_bytes_per_second
    }),
    ("disk_used_bytes", "Disk used in sandboxes.", |row| row.disk?.used),
    ("containers", "Running containers.", |row| {
        // An allocation with no container is one that only the master knows of.
        (row.containers > 0 || row.cpu?.allocated? == 0.0).then_some(row.containers.into())
    }),
    ("containers_measured", "Running containers whose CPU use is known.", |row| {
        Some(row.containers_measured.into())
    }),
];

pub(super) fn ratio(percent: Option<f64>) -> Option<f64> {
    percent.map(|percent| percent / 100.0)
}

impl Scope {
    pub(super) const ALWAYS: [Self; 3] = [Self::Framework, Self::App, Self::Agent];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Framework => "framework",
            Self::App => "app",
            Self::Agent => "agent",
            Self::Task => "task",
        }
    }

    pub(super) fn grouping(self) -> Grouping {
        let dimensions = match self {
            Self::Framework => vec![Dimension::Framework],
            Self::App => vec![Dimension::Framework, Dimension::App],
            Self::Agent => vec![Dimension::Agent],
            Self::Task => vec![Dimension::App, Dimension::Task],
        };
        Grouping { dimensions }
    }

    /// `name` is the group's display name.
    pub(super) fn labels(self, key: Key, name: &str, framework_name: &str) -> Labels {
        let framework = [("framework", framework_name.to_owned()), ("framework_id", key.framework_id)];
        match self {
            Self::Agent => vec![("hostname", name.to_owned()), ("agent_id", key.agent_id)],
            Self::Framework => framework.into(),
            Self::App => framework.into_iter().chain([("app", key.app)]).collect(),
            Self::Task => {
                let task = [("app", key.app), ("task_id", key.task_id), ("executor_id", key.executor_id)];
                framework.into_iter().chain(task).collect()
            }
        }
    }
}

pub(super) async fn usage(queries: &Arc<Queries>, with_tasks: bool) -> Result<Vec<MetricFamily>, CallError> {
    let mut families = Vec::new();
    let mut left_out = Vec::new();
    for scope in Scope::ALWAYS.into_iter().chain(with_tasks.then_some(Scope::Task)) {
        let usage =
            usage::current(queries, Selection::default(), scope.grouping(), DEFAULT_WINDOW_MS).await?;
        if scope == Scope::Framework {
            let coverage = usage.coverage;
            families.extend(GAUGES.map(|(name, help, figure)| {
                MetricFamily::single("cluster", name, help, figure(&usage.total))
            }));
            let counts = [
                ("agents_expected", "Agents that should report.", coverage.agents_expected),
                ("agents_reporting", "Agents with fresh data.", coverage.agents_reporting),
            ];
            families.extend(
                counts.map(|(name, help, count)| MetricFamily::single("", name, help, Some(count.into()))),
            );
        }
        let mut rows: Vec<UsageRow> = usage.rows.into_iter().map(|(_, row)| row).collect();
        let cores = |row: &UsageRow| row.cpu.and_then(|cpu| cpu.used).unwrap_or(0.0);
        rows.sort_by(|a, b| cores(b).total_cmp(&cores(a)));
        let limit = if scope == Scope::Task { MAX_TASK_SERIES } else { MAX_SERIES };
        let of_scope = Arc::new(vec![("scope", scope.name().to_owned())]);
        left_out.push((of_scope, rows.len().saturating_sub(limit) as f64));
        rows.truncate(limit);

        let label = |row: &UsageRow| {
            scope.labels(row.key.clone().unwrap_or_default(), &row.name, &row.framework_name)
        };
        let labels: Vec<_> = rows.iter().map(label).map(Arc::new).collect();
        families.extend(GAUGES.iter().map(|&(name, help, figure)| {
            let series =
                rows.iter().zip(&labels).filter_map(|(row, labels)| Some((labels.clone(), figure(row)?)));
            MetricFamily { scope: scope.name(), name, help, series: series.collect() }
        }));
    }
    let help = "Groups that have no series because there are too many.";
    families.push(MetricFamily { scope: "", name: "groups_left_out", help, series: left_out });
    Ok(families)
}
