//! `GetUsage` over a past period: means, and totals for chargeback.

use std::sync::Arc;

use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{Consumption, ResourceUsage, UsageRow};

use super::page::Usage;
use crate::model::{
    Amounts, CallError, Dimension, Grouping, MAX_WINDOW_MS, SLOT_MS, Selection, Span, Steps, Tier, percent,
    round_down, round_up, show,
};
use crate::query::Queries;
use crate::query::history::aggregation::execution::Reader;
use crate::query::history::aggregation::request::{Query, QueryError};
use crate::query::history::aggregation::{Answer, Group, StepCoverage, kind_of};
use crate::query::history::answer::{check_range, describe_limit, not_kept_at_all};
use crate::query::history::point::coverage;

const GIB: f64 = (1u64 << 30) as f64;
/// A period that is widened by no more than this share of it gets no warning.
const QUIET_WIDENING: f64 = 0.01;
/// An answer that rests on less than this much of its time gets a warning.
const WHOLE_PERCENT: f64 = 99.0;
/// The rows of all pages together.
const MAX_GROUPS: usize = 100_000;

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
    let now = now_ms();
    let newest_ms = Some(reader.horizon_ms.min(now)).filter(|ms| since_ms < Some(*ms)).unwrap_or(now);
    let until_ms = until_ms.unwrap_or(newest_ms);
    let asked = check_range(service, since_ms.unwrap_or((until_ms - window_ms).max(0))..until_ms)?;

    let mut period = Period::new(&reader, selection, &asked, false);
    let mut outcome = period.read(&grouping).await;
    if matches!(outcome, Err(QueryError::Runs | QueryError::Rows)) && period.has_series(&grouping) {
        period = Period::new(&reader, period.selection, &asked, true);
        outcome = period.read(&grouping).await;
    }
    let (answer, total) = match outcome {
        Ok(answers) => answers,
        Err(refusal) => return Err(CallError::invalid_argument(describe_limit(refusal, true)?)),
    };

    let (steps, mut warnings) = (period.steps(), answer.warnings);
    warnings.extend(not_kept_at_all(&reader, asked.start));
    if steps.step_ms as f64 > (asked.end - asked.start) as f64 * (1.0 + QUIET_WIDENING) {
        let (since, until) = (show(period.span.start), show(period.span.end));
        warnings
            .push(format!("The period was widened to the nearest times that are kept: {since} to {until}."));
    }
    let known = answer.agent_coverage.by_step(steps, 1, None)[0];
    let row = |group: &Group, known: &StepCoverage| row(group, known, steps.step_ms as u64);
    let is_by_agent = grouping.dimensions.contains(&Dimension::Agent);
    let known_of =
        |group| if is_by_agent { answer.agent_coverage.by_step(steps, 1, Some(group))[0] } else { known };
    let rows: Vec<_> =
        answer.groups.iter().map(|(id, group)| (id.clone(), row(group, &known_of(group)))).collect();
    let whole = total.as_ref().map_or(&answer.groups, |total| &total.groups).first();
    warnings.extend(whole.and_then(|(_, group)| partly_measured(&group.cells[0].sums.amounts)));
    let total = whole.map_or_else(|| row(&Group::empty(1), &known), |(_, group)| row(group, &known));
    let mut coverage = coverage(&Default::default(), &known, steps.step_ms as u64);
    (coverage.containers_running, coverage.containers_measured) =
        (total.containers, total.containers_measured);
    let due_ms = period.span.end.min(reader.horizon_ms).min(now) - period.span.start;
    let share = percent(Some(known.measured_ms as f64), Some(due_ms as f64)).unwrap_or(0.0).min(100.0);
    (coverage.seconds_with_data, coverage.percent_with_data) =
        (Some(known.measured_ms as f64 / 1e3), Some(share));
    if share < WHOLE_PERCENT {
        warnings.push(format!(
            "There is data for {} of the period ({}). Totals and means leave out the rest.",
            crate::model::display::duration((known.measured_ms / 1000) as f64),
            show_percent(share)
        ));
    }
    // The master tells only of the present, which a period reaches if it has no end or a recent one.
    let unseen = service.cluster.agents_without_sidecar(&service.live, &period.selection);
    if unseen > 0 && now - asked.end < MAX_WINDOW_MS {
        warnings.push(format!(
            "No sidecar reports for {unseen} of the agents that the master lists, so what runs there is left out."
        ));
    }
    Ok((Usage { row_count: rows.len(), next_page: None, rows, total, coverage }, steps.step_ms, warnings))
}

/// The warning for containers whose use is unknown for some of the time that they ran.
fn partly_measured(amounts: &Amounts) -> Option<String> {
    let share = |known_ms: u64| percent(Some(known_ms as f64), Some(amounts.present_ms as f64));
    let (cpu, memory) = (share(amounts.cpu_ms)?, share(amounts.rss_ms)?);
    (cpu.min(memory) < WHOLE_PERCENT).then(|| {
        format!(
            "CPU use is known for {} of the time that containers ran, and memory use for {}. Use, waste and \
             percentages are of that time.",
            show_percent(cpu),
            show_percent(memory)
        )
    })
}

fn show_percent(share: f64) -> String {
    if share > 0.0 && share < 1.0 { "under 1%".to_owned() } else { format!("{}%", share.floor()) }
}

struct Period<'a> {
    reader: &'a Arc<Reader>,
    selection: Selection,
    span: Span,
    /// Series have no limit on runs, but they cannot count containers and their edges are slots.
    from_series: bool,
}

impl<'a> Period<'a> {
    /// Widens each end of what was asked to a time that can be told apart at its age.
    fn new(reader: &'a Arc<Reader>, selection: Selection, asked: &Span, from_series: bool) -> Self {
        let grain_ms = |ms: i64| reader.finest_at(ms).grain_ms().max(if from_series { SLOT_MS } else { 1 });
        let end_grain_ms = grain_ms(round_down(asked.end, Tier::Minutes.grain_ms()));
        let span = round_down(asked.start, grain_ms(asked.start))..round_up(asked.end, end_grain_ms);
        Self { reader, selection, span, from_series }
    }

    fn steps(&self) -> Steps {
        Steps { start_ms: self.span.start, step_ms: self.span.end - self.span.start }
    }

    fn has_series(&self, grouping: &Grouping) -> bool {
        [grouping, &Grouping::default()].iter().all(|grouping| kind_of(&self.selection, grouping).is_some())
    }

    /// Reads the groups, and then their total unless there is no grouping.
    async fn read(&self, grouping: &Grouping) -> Result<(Answer, Option<Answer>), QueryError> {
        let query = |grouping: &Grouping| Query {
            selection: self.selection.clone(),
            grouping: grouping.clone(),
            steps: self.steps(),
            step_count: 1,
            parts: parts(self.span.clone(), Tier::Hours),
            series: kind_of(&self.selection, grouping).filter(|_| self.from_series),
            with_levels: false,
            max_groups: MAX_GROUPS,
        };
        let groups = self.reader.run(query(grouping)).await?;
        if grouping.dimensions.is_empty() {
            return Ok((groups, None));
        }
        Ok((groups, Some(self.reader.run(query(&Grouping::default())).await?)))
    }
}

/// Covers a span with whole units of a tier, and what is left at each end with finer ones.
fn parts(span: Span, tier: Tier) -> Vec<(Tier, Span)> {
    let Some(finer) = Tier::ALL.into_iter().rfind(|finer| *finer < tier) else { return vec![(tier, span)] };
    let whole = round_up(span.start, tier.grain_ms())..round_down(span.end, tier.grain_ms());
    if whole.is_empty() {
        return parts(span, finer);
    }
    [parts(span.start..whole.start, finer), parts(whole.end..span.end, finer), vec![(tier, whole)]].concat()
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
    UsageRow {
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
