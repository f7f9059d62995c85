//! Reads a past period as one step, and says what is missing from it.

use std::sync::Arc;

use sidelight_proto::time::now_ms;
use sidelight_proto::v1::Coverage;

use super::aggregation::execution::Reader;
use super::aggregation::request::{Query, QueryError, Source};
use super::aggregation::{Answer, Group, kind_of};
use super::answer::{check_range, describe_limit, not_kept_at_all};
use super::planning::apps_summed_until_ms;
use super::point::coverage;
use crate::model::{
    Amounts, CallError, Grouping, HOUR_MS, MAX_WINDOW_MS, SLOT_MS, Selection, Span, Steps, Tier, display,
    percent, round_down, round_up, show,
};
use crate::query::Queries;

/// A period that is widened by no more than this share of it gets no warning.
const QUIET_WIDENING: f64 = 0.01;
/// An answer that rests on less than this much of its time gets a warning.
const WHOLE_PERCENT: f64 = 99.0;
/// The rows of all pages together.
const MAX_GROUPS: usize = 100_000;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reading {
    Runs,
    /// Series have no limit on runs, but they cannot count containers and their edges are slots.
    Series,
    /// Nor have accounts. They are by the hour, and what is left at the edges comes from runs.
    Accounts,
    AccountsByWholeHours,
}

pub(crate) struct Period {
    reader: Arc<Reader>,
    selection: Selection,
    asked: Span,
    pub(crate) span: Span,
    reading: Reading,
}

/// Without `since_ms` the period is `usual_ms` long.
pub(crate) fn asked_span(
    reader: &Reader,
    since_ms: Option<i64>,
    until_ms: Option<i64>,
    usual_ms: i64,
) -> Result<Span, CallError> {
    let now = now_ms();
    let newest_ms = Some(reader.horizon_ms.min(now)).filter(|ms| since_ms < Some(*ms)).unwrap_or(now);
    let until_ms = until_ms.unwrap_or(newest_ms);
    check_range(&reader.service, since_ms.unwrap_or((until_ms - usual_ms).max(0))..until_ms)
}

impl Period {
    /// Widens each end of what was asked to a time that can be told apart at its age.
    pub(crate) fn new(reader: Arc<Reader>, selection: Selection, asked: &Span, reading: Reading) -> Self {
        let least_ms = match reading {
            Reading::Runs | Reading::Accounts => 1,
            Reading::Series => SLOT_MS,
            Reading::AccountsByWholeHours => HOUR_MS,
        };
        let grain_ms = |ms: i64| reader.finest_at(ms).grain_ms().max(least_ms);
        let end_grain_ms = grain_ms(round_down(asked.end, Tier::Minutes.grain_ms()));
        let span = round_down(asked.start, grain_ms(asked.start))..round_up(asked.end, end_grain_ms);
        Self { reader, selection, asked: asked.clone(), span, reading }
    }

    /// Reads accounts, by whole hours if the edges have too many runs.
    pub(crate) async fn of_accounts(
        service: &Arc<Queries>,
        selection: Selection,
        grouping: &Grouping,
        since_ms: Option<i64>,
        until_ms: Option<i64>,
        usual_ms: i64,
    ) -> Result<(Self, Answer), CallError> {
        let reader = Reader::begin_until(service, &selection, apps_summed_until_ms(service).await?).await?;
        let asked = asked_span(&reader, since_ms, until_ms, usual_ms)?;
        let mut period = Self::new(reader, selection, &asked, Reading::Accounts);
        let mut outcome = period.read(grouping).await;
        if matches!(outcome, Err(QueryError::Rows)) {
            period = Self::new(period.reader, period.selection, &asked, Reading::AccountsByWholeHours);
            outcome = period.read(grouping).await;
        }
        match outcome {
            Ok(answer) => Ok((period, answer)),
            Err(refusal) => Err(CallError::invalid_argument(describe_limit(refusal, true)?)),
        }
    }

    pub(crate) fn steps(&self) -> Steps {
        Steps { start_ms: self.span.start, step_ms: self.span.end - self.span.start }
    }

    /// Where its figures end.
    pub(crate) fn known_until_ms(&self) -> i64 {
        self.span.end.min(self.reader.horizon_ms).min(now_ms()).max(self.span.start)
    }

    pub(crate) fn has_series(&self, grouping: &Grouping) -> bool {
        [grouping, &Grouping::default()].iter().all(|grouping| kind_of(&self.selection, grouping).is_some())
    }

    /// Reads the groups, and then their total unless there is no grouping.
    pub(crate) async fn read_with_total(
        &self,
        grouping: &Grouping,
    ) -> Result<(Answer, Option<Group>), QueryError> {
        let groups = self.read(grouping).await?;
        if grouping.dimensions.is_empty() {
            return Ok((groups, None));
        }
        let total = self.read(&Grouping::default()).await?.groups.pop();
        Ok((groups, Some(total.map_or_else(|| Group::empty(1), |(_, group)| group))))
    }

    async fn read(&self, grouping: &Grouping) -> Result<Answer, QueryError> {
        let source = match (self.reading, kind_of(&self.selection, grouping)) {
            (Reading::Series, Some(kind)) => Source::Series(kind),
            (Reading::Runs | Reading::Series, _) => Source::RunsInDetail,
            (Reading::Accounts | Reading::AccountsByWholeHours, _) => Source::Accounts,
        };
        let query = Query {
            selection: self.selection.clone(),
            grouping: grouping.clone(),
            steps: self.steps(),
            step_count: 1,
            parts: parts(self.span.clone(), Tier::Hours),
            source,
            with_levels: false,
            max_groups: MAX_GROUPS,
        };
        self.reader.run(query).await
    }

    /// The coverage of an answer with this total, and plain statements of what it lacks.
    pub(crate) fn judge(&self, answer: &Answer, total: &Amounts) -> (Coverage, Vec<String>) {
        let (service, steps, mut warnings) = (&self.reader.service, self.steps(), answer.warnings.clone());
        warnings.extend(not_kept_at_all(&self.reader, self.asked.start));
        if steps.step_ms as f64 > (self.asked.end - self.asked.start) as f64 * (1.0 + QUIET_WIDENING) {
            let (since, until) = (show(self.span.start), show(self.span.end));
            warnings.push(format!(
                "The period was widened to the nearest times that are kept: {since} to {until}."
            ));
        }
        warnings.extend(partly_measured(total));
        let known = answer.agent_coverage.by_step(steps, 1, None)[0];
        let due_ms = self.known_until_ms() - self.span.start;
        let share = percent(Some(known.measured_ms as f64), Some(due_ms as f64)).unwrap_or(0.0).min(100.0);
        if share < WHOLE_PERCENT {
            warnings.push(format!(
                "There is data for {} of the period ({}). Totals and means leave out the rest.",
                display::duration((known.measured_ms / 1000) as f64),
                show_percent(share)
            ));
        }
        // The master tells only of the present, which a period reaches if it has no end or a recent one.
        let unseen = service.cluster.agents_without_sidecar(&service.live, &self.selection);
        if unseen > 0 && now_ms() - self.asked.end < MAX_WINDOW_MS {
            warnings.push(format!(
                "No sidecar reports for {unseen} of the agents that the master lists, so what runs there is left out."
            ));
        }
        let (seconds_with_data, percent_with_data) = (Some(known.measured_ms as f64 / 1e3), Some(share));
        (
            Coverage {
                seconds_with_data,
                percent_with_data,
                ..coverage(total, &known, steps.step_ms as u64)
            },
            warnings,
        )
    }
}

/// Accounts share nothing, so their groups add up.
pub(crate) fn total_of_accounts(answer: &Answer) -> Group {
    let mut total = Group::empty(1);
    answer.groups.iter().for_each(|(_, group)| total.charges += group.charges);
    total.cells[0].sums.amounts = total.charges.amounts();
    total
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

pub(crate) fn show_percent(share: f64) -> String {
    if share > 0.0 && share < 1.0 { "under 1%".to_owned() } else { format!("{}%", share.floor()) }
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
