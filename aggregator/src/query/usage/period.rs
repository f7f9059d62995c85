//! `GetUsage` over a past period: means, and totals for chargeback.

use std::sync::Arc;

use sidelight_proto::v1::{Consumption, ResourceUsage, UsageRow};

use super::page::Usage;
use crate::model::{CallError, Dimension, Grouping, Selection, percent};
use crate::query::Queries;
use crate::query::history::aggregation::execution::Reader;
use crate::query::history::aggregation::request::QueryError;
use crate::query::history::aggregation::{Group, StepCoverage, fits_accounts};
use crate::query::history::answer::describe_limit;
use crate::query::history::period::{Period, Reading, asked_span, total_of_accounts};
use crate::query::history::point::{self, coverage};

pub(super) const GIB: f64 = (1u64 << 30) as f64;

/// Gives the usage, the length of the period that was used, and what is missing from the answer.
/// Without `since_ms` the period is `window_ms` long.
pub(crate) async fn usage_between(
    service: &Arc<Queries>,
    selection: Selection,
    grouping: Grouping,
    since_ms: Option<i64>,
    until_ms: Option<i64>,
    window_ms: i64,
) -> Result<(Usage, i64, Vec<String>), CallError> {
    let reader = Reader::begin(service, &selection).await?;
    let asked = asked_span(&reader, since_ms, until_ms, window_ms)?;
    let mut period = Period::new(reader.clone(), selection.clone(), &asked, Reading::Runs);
    let mut outcome = period.read_with_total(&grouping).await;
    if matches!(outcome, Err(QueryError::Runs | QueryError::Rows)) {
        if period.has_series(&grouping) {
            period = Period::new(reader, selection, &asked, Reading::Series);
            outcome = period.read_with_total(&grouping).await;
        } else if fits_accounts(&selection, &grouping, &service.config).is_ok() {
            drop((period, reader));
            let answer;
            (period, answer) =
                Period::of_accounts(service, selection, &grouping, since_ms, until_ms, window_ms).await?;
            let total = Some(total_of_accounts(&answer));
            outcome = Ok((answer, total));
        }
    }
    let (answer, whole) = match outcome {
        Ok(answers) => answers,
        Err(refusal) => return Err(CallError::invalid_argument(describe_limit(refusal, true)?)),
    };

    let steps = period.steps();
    let known = answer.agent_coverage.by_step(steps, 1, None)[0];
    let row = |group: &Group, known: &StepCoverage| row(group, known, steps.step_ms as u64);
    let is_by_agent = grouping.dimensions.contains(&Dimension::Agent);
    let known_of =
        |group| if is_by_agent { answer.agent_coverage.by_step(steps, 1, Some(group))[0] } else { known };
    let rows: Vec<_> =
        answer.groups.iter().map(|(id, group)| (id.clone(), row(group, &known_of(group)))).collect();
    let nothing = Group::empty(1);
    let whole = whole.as_ref().or(answer.groups.first().map(|(_, group)| group)).unwrap_or(&nothing);
    let (total, (mut coverage, warnings)) =
        (row(whole, &known), period.judge(&answer, &whole.cells[0].sums.amounts));
    (coverage.containers_running, coverage.containers_measured) =
        (total.containers, total.containers_measured);
    Ok((Usage { row_count: rows.len(), next_page: None, rows, total, coverage }, steps.step_ms, warnings))
}

fn row(group: &Group, known: &StepCoverage, length_ms: u64) -> UsageRow {
    let amounts = group.cells[0].sums.amounts;
    let zero = (amounts.present_ms == 0 && known.can_be_idle).then_some(0.0);
    let known_if = |is_known: bool, amount: f64| is_known.then_some(amount).or(zero);
    let allocated = |amount: f64| known_if(amount > 0.0, amount);
    let cpu = (
        known_if(amounts.cpu_ms > 0, amounts.cpu_nanos as f64 / 1e9),
        allocated(amounts.allocated_core_seconds),
    );
    let memory =
        (known_if(amounts.rss_ms > 0, amounts.rss_byte_seconds), allocated(amounts.allocated_byte_seconds));
    // Time of which nothing is known was not idle, so it is in no mean.
    let mean = |total: Option<f64>, known_ms: u64| {
        total.map(|total| total * 1e3 / if known_ms > 0 { known_ms } else { length_ms } as f64)
    };
    let resource = |(used, allocated): (Option<f64>, Option<f64>), measured: f64, measured_ms: u64| {
        Some(ResourceUsage {
            used: mean(used, measured_ms),
            allocated: mean(allocated, known.listed_ms),
            waste: mean(allocated.and(used).map(|used| measured - used), measured_ms),
            unmeasured_allocated: mean(allocated.map(|all| (all - measured).max(0.0)), known.listed_ms),
            percent_of_allocated: percent(used, Some(measured)),
            ..Default::default()
        })
    };
    let hours = |total: Option<f64>, unit: f64| total.map(|total| total / unit / 3600.0);
    let mean_count = coverage(&amounts, known, length_ms);
    let (containers, containers_measured) =
        group.containers.unwrap_or((mean_count.containers_running, mean_count.containers_measured));
    let details = point::details(&group.cells[0], known, None);
    UsageRow {
        details: details.details,
        io_read_bytes_per_second: details.io_read_bytes_per_second,
        io_write_bytes_per_second: details.io_write_bytes_per_second,
        network_rx_bytes_per_second: details.network_rx_bytes_per_second,
        network_tx_bytes_per_second: details.network_tx_bytes_per_second,
        key: Some(group.key.clone()),
        name: group.name.clone(),
        framework_name: group.framework_name.clone(),
        shared: group.shared,
        containers,
        containers_measured,
        cpu: resource(cpu, amounts.measured_core_seconds, known.measured_ms),
        memory: resource(
            memory,
            amounts.measured_byte_seconds,
            known.measured_ms.saturating_sub(group.cells[0].sums.rss_hole_ms),
        ),
        disk: Some(ResourceUsage::default()),
        cpu_throttled_percent: amounts.throttled_percent(),
        consumption: Some(Consumption {
            core_hours_used: hours(cpu.0, 1.0),
            core_hours_allocated: hours(cpu.1, 1.0),
            gib_hours_used: hours(memory.0, GIB),
            gib_hours_allocated: hours(memory.1, GIB),
        }),
        ..UsageRow::default()
    }
}
