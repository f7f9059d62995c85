//! Turns the sums of a step into a point, keeping unknown apart from zero.

use sidelight_proto::time::from_ms;
use sidelight_proto::v1::{Coverage, Point, PointValue};

use super::aggregation::request::{Query, Source};
use super::aggregation::{AgentCoverage, Cell, Group, StepCoverage, is_one_series};
use crate::codec::Summary;
use crate::model::{Amounts, Detail, Dimension, Distribution, LatestDetails, SLOT_MS};

/// Makes the points of an answer's groups.
pub(super) struct Points<'a> {
    query: &'a Query,
    agent_coverage: &'a AgentCoverage,
    of_all_agents: Vec<StepCoverage>,
}

impl<'a> Points<'a> {
    pub(crate) fn new(query: &'a Query, agent_coverage: &'a AgentCoverage) -> Self {
        Self {
            query,
            agent_coverage,
            of_all_agents: agent_coverage.by_step(query.steps, query.step_count, None),
        }
    }

    pub(crate) fn of(&self, group: &Group) -> Vec<Point> {
        let Query { steps, step_count, grouping, selection, with_levels, source, .. } = self.query;
        let series = self.query.series();
        let is_by_agent = grouping.dimensions.contains(&Dimension::Agent);
        let of_own_agent = is_by_agent.then(|| self.agent_coverage.by_step(*steps, *step_count, Some(group)));
        let is_series = *with_levels && is_one_series(selection, grouping);
        let known = of_own_agent.as_ref().unwrap_or(&self.of_all_agents);
        let point = |(index, (cell, known)): (usize, (&Cell, &StepCoverage))| {
            let sums = &cell.sums;
            let (mut cpu, mut memory) = means(sums, known, steps.step_ms as u64);
            let is_short = known.measured_ms <= SLOT_MS as u64 && steps.step_ms <= SLOT_MS;
            for (value, levels, run_peak) in [
                (&mut cpu, &sums.levels.cpu, cell.run_peaks.0),
                (&mut memory, &sums.levels.memory, cell.run_peaks.1 as f64),
            ] {
                if is_series && (is_short || series.is_some() && !sums.levels_lost) {
                    let idle_ms = known.reported_ms.saturating_sub(sums.busy_ms);
                    set_series_levels(value, Some(levels).filter(|_| !is_short), idle_ms);
                } else if *with_levels && series.is_none() && !sums.levels_lost && group.containers.is_some()
                {
                    set_run_levels(value, levels, run_peak);
                }
            }
            let in_detail = if *source == Source::RunsInDetail {
                details(cell, known, cpu.used)
            } else {
                Point::default()
            };
            Point {
                time: Some(from_ms(steps.span(index).start)),
                cpu: Some(cpu),
                memory: Some(memory),
                coverage: Some(coverage(&sums.amounts, known, steps.step_ms as u64)),
                cpu_seconds: cpu.used.map(|_| sums.amounts.cpu_nanos as f64 / 1e9),
                ..in_detail
            }
        };
        group.cells.iter().zip(known).enumerate().map(point).collect()
    }
}

/// A point with only its details. Its runs used so many cores.
pub(crate) fn details(cell: &Cell, known: &StepCoverage, used_cores: Option<f64>) -> Point {
    let ([of_runs, of_host], amounts) = (cell.details(), &cell.sums.amounts);
    let over_ms = if known.measured_ms > 0 { known.measured_ms } else { amounts.present_ms };
    let rate = |detail| of_runs.sum(detail, amounts.present_ms, over_ms);
    Point {
        cpu_throttled_percent: amounts.throttled_percent(),
        io_read_bytes_per_second: rate(Detail::IoRead),
        io_write_bytes_per_second: rate(Detail::IoWrite),
        network_rx_bytes_per_second: rate(Detail::NetworkRx),
        network_tx_bytes_per_second: rate(Detail::NetworkTx),
        details: of_runs.to_api(amounts.present_ms, over_ms),
        host: LatestDetails::from(&of_host).to_host_load(used_cores),
        ..Point::default()
    }
}

/// The means of CPU and memory over the part of a step of which anything is known.
fn means(sums: &Summary, known: &StepCoverage, step_ms: u64) -> (PointValue, PointValue) {
    let amounts = &sums.amounts;
    if amounts.present_ms == 0 {
        let zero = known.can_be_idle.then_some(0.0);
        let idle = PointValue { used: zero, allocated: zero, ..PointValue::default() };
        return (idle, idle);
    }
    let or_own = |known_ms: u64, own_ms: u64| if known_ms > 0 { known_ms } else { own_ms.min(step_ms) };
    let listed_seconds = or_own(known.listed_ms, amounts.present_ms) as f64 / 1e3;
    let value = |used: Option<f64>, allocated: f64| PointValue {
        used,
        // Sums of shares are not exact, and Mesos keeps only three decimals.
        allocated: (allocated > 0.0).then(|| (allocated / listed_seconds * 1e6).round() / 1e6),
        ..PointValue::default()
    };
    let rss_ms = or_own(known.measured_ms.saturating_sub(sums.rss_hole_ms), amounts.rss_ms);
    (
        value(amounts.cores(or_own(known.measured_ms, amounts.cpu_ms)), amounts.allocated_core_seconds),
        value(amounts.rss_bytes(rss_ms), amounts.allocated_byte_seconds),
    )
}

/// The counts of containers are means over the step, rounded up.
pub(crate) fn coverage(amounts: &Amounts, known: &StepCoverage, step_ms: u64) -> Coverage {
    let over_ms = if known.listed_ms > 0 { known.listed_ms } else { step_ms };
    // Runs are sampled at slightly different moments, which must not make one more of them.
    let mean = |container_ms: u64| (container_ms as f64 / over_ms as f64 - 0.05).ceil().max(1.0);
    let running = if amounts.present_ms > 0 { mean(amounts.present_ms) } else { 0.0 };
    let measured = (running * amounts.cpu_ms as f64 / amounts.present_ms.max(1) as f64).round();
    Coverage {
        agents_expected: known.agents_expected,

        agents_reporting: known.agents_reporting,
        containers_running: running as u32,
        containers_measured: measured as u32,
        ..Coverage::default()
    }
}

/// A step with no whole slots to tell apart is its own peak.
fn set_series_levels(value: &mut PointValue, slots: Option<&Distribution>, idle_ms: u64) {
    let Some(used) = value.used else { return };
    let mut levels = Distribution::default();
    match slots.filter(|slots| slots.max().is_some()) {
        Some(slots) => {
            levels.merge(slots);
            levels.add(0.0, idle_ms);
        }
        None => levels.add(used, 1),
    }
    set_run_levels(value, &levels, 0.0);
}

fn set_run_levels(value: &mut PointValue, levels: &Distribution, peak: f64) {
    let peak = (peak > 0.0).then_some(peak);
    value.peak = [peak, levels.max(), value.used].into_iter().flatten().reduce(f64::max);
    [value.p50, value.p95, value.p99] = [0.5, 0.95, 0.99].map(|share| levels.quantile(share));
}
