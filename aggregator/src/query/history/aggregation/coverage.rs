//! Which agents were reporting when. It tells a time when nothing ran from one when nothing was seen.

use sidelight_proto::time::now_ms;

use super::Group;
use super::request::{Query, Source};
use crate::model::{Dimension, Selection, Span, Steps, StoreError, length_ms, overlap, union};
use crate::query::Queries;
use crate::state::live::SampleInterval;
use crate::state::{Live, SharedAgent};
use crate::store::Snapshot;
use crate::store::history::{AgentSpans, SpanKind};

/// The newest time that every selected agent with fresh samples has reached. Sums from after it
/// would dip for want of the slower agents' samples.
pub(super) fn horizon_ms(live: &Live, selection: &Selection, now_ms: i64) -> i64 {
    let reached = |agent: &SharedAgent| {
        let agent = agent.lock();
        let counts = agent.is_reporting(now_ms) && selection.matches_agent(&agent.agent_id, &agent.hostname);
        counts.then_some(agent.committed_until_ms).filter(|ms| now_ms - ms <= agent.stale_after_ms())
    };
    live.agents().iter().filter_map(reached).min().unwrap_or(i64::MAX)
}

/// What is known of some agents in one step.
#[derive(Clone, Copy, Default)]
pub(crate) struct StepCoverage {
    /// The time in which any of them reported.
    pub(crate) reported_ms: u64,
    /// That time, and any other for which they gave readings.
    pub(crate) measured_ms: u64,
    /// That time, and any other in which they are known to have had runs.
    pub(crate) listed_ms: u64,
    /// Finding nothing means that nothing ran: agents reported, and nothing stored is damaged.
    pub(crate) can_be_idle: bool,
    pub(crate) agents_expected: u32,
    pub(crate) agents_reporting: u32,
}

/// The selected agents in the time of a query.
pub(crate) struct AgentCoverage {
    agents: Vec<AgentSpans>,
    /// Times for which some stored figures could not be read.
    pub(super) damaged: Vec<Span>,
    span: Span,
    forget_ms: i64,
    now_ms: i64,
}

impl AgentCoverage {
    pub(super) fn load(
        db: Snapshot,
        service: &Queries,
        query: &Query,
        span: &Span,
    ) -> Result<Self, StoreError> {
        let Query { selection, grouping, .. } = query;
        let with_names = !selection.selector.agent.is_empty()
            || grouping.dimensions.contains(&Dimension::Agent)
            || query.source == Source::Accounts;
        let forget_ms = length_ms(service.config.forget_agents_after);
        // A bill also needs the gaps that reach over its period's ends.
        let during =
            if query.source == Source::Accounts { 0..i64::MAX } else { span.start - forget_ms..span.end };
        let mut agents = db.agent_spans(&during, with_names)?;
        agents.retain(|agent| selection.matches_agent(&agent.agent_id, &agent.hostname));
        Ok(Self { agents, damaged: Vec::new(), span: span.clone(), forget_ms, now_ms: now_ms() })
    }

    /// Each agent's id and host name, if the query has asked for them.
    pub(super) fn names(&self) -> impl Iterator<Item = (&str, &str)> {
        self.agents.iter().map(|agent| (&*agent.agent_id, &*agent.hostname))
    }

    /// For each agent that was there: its row, its host name, the milliseconds for which its runs are known, and the
    /// others in which it was expected or between which it was seen.
    pub(crate) fn presence(&self) -> impl Iterator<Item = (i64, &str, [i64; 2])> {
        let length_ms = |spans: Vec<Span>| {
            spans.iter().map(|it| overlap(it, &self.span)).map(|it| (it.end - it.start).max(0)).sum()
        };
        let present = self.agents.iter().map(move |agent| {
            let known = union(spans_of(agent, SpanKind::Listed), 0);
            let life = known.first().zip(known.last()).map(|(first, last)| first.start..last.end);
            let (known_ms, all_ms): (i64, i64) =
                (length_ms(known), length_ms(union(life.into_iter().chain(self.expected(agent)), 0)));
            (agent.row, &*agent.hostname, [known_ms, all_ms - known_ms])
        });
        present.filter(|(.., times)| *times != [0, 0])
    }

    /// Whether some stored figures are left out.
    pub(crate) fn has_holes(&self) -> bool {
        !self.damaged.is_empty()
    }

    /// The rows of agents that have fallen silent, each with the time since in which it is expected.
    pub(super) fn silences(&self) -> impl Iterator<Item = (i64, Span)> {
        self.agents.iter().filter_map(|agent| {
            let progress = agent.progress.as_ref()?;
            let stale_after_ms = SampleInterval { interval_ms: progress.interval_ms.into() }.stale_after_ms();
            let start = agent.spans.iter().map(|(_, span)| span.end).max()?;
            // If the agent has said more since, that covers its runs.
            let is_silent = self.now_ms - progress.heard_ms > stale_after_ms
                && progress.time_ms <= start + stale_after_ms;
            let silence = overlap(&(start..self.now_ms.min(start + self.forget_ms)), &self.span);
            (is_silent && !silence.is_empty()).then_some((agent.row, silence))
        })
    }

    /// What is known in each step of all the agents, or of a group's own one.
    pub(crate) fn by_step(&self, steps: Steps, count: usize, of: Option<&Group>) -> Vec<StepCoverage> {
        let mut agents: Vec<_> = self.agents.iter().collect();
        if let Some(group) = of {
            agents.retain(|agent| agent.agent_id == group.key.agent_id || agent.hostname == group.hostname);
            if agents.iter().any(|agent| agent.agent_id == group.key.agent_id) {
                agents.retain(|agent| agent.agent_id == group.key.agent_id);
            }
        }
        let sum = |spans: &mut dyn Iterator<Item = Span>| time_in_steps(spans, &self.span, steps, count);
        let [reported, measured, listed] =
            [SpanKind::Reported, SpanKind::Measured, SpanKind::Listed].map(|most| {
                sum(&mut union(agents.iter().flat_map(|agent| spans_of(agent, most)), 0).into_iter())
            });
        let expected: Vec<_> = agents.iter().map(|agent| self.expected(agent)).collect();
        let damaged_ms = sum(&mut self.damaged.iter().cloned());
        let expected_ms = sum(&mut expected.iter().flatten().cloned());
        let reporting_ms = sum(&mut agents.iter().flat_map(|agent| spans_of(agent, SpanKind::Reported)));
        let whole_steps = |span: &Span| {
            steps.span(steps.index(span.start)).start..steps.span(steps.index(span.end - 1)).end
        };
        let mut touched = expected.iter().flat_map(|spans| union(spans.iter().map(whole_steps), 0));
        let touched_ms =
            time_in_steps(&mut touched, &(steps.start_ms..steps.span(count).start), steps, count);
        let known = |index: usize| {
            let agents_expected = (touched_ms[index] / steps.step_ms as u64) as u32;
            let share = reporting_ms[index] as f64 / expected_ms[index].max(1) as f64;
            StepCoverage {
                reported_ms: reported[index],
                measured_ms: measured[index],
                listed_ms: listed[index],
                can_be_idle: reported[index] > 0 && damaged_ms[index] == 0,
                agents_expected,
                agents_reporting: (f64::from(agents_expected) * share.min(1.0)).round() as u32,
            }
        };
        (0..count).map(known).collect()
    }

    /// An agent is expected while it reports and for a while after, unless it has taken another id.
    fn expected(&self, agent: &AgentSpans) -> Vec<Span> {
        let newest_ms = spans_of(agent, SpanKind::Reported).map(|span| span.end).max().unwrap_or(0);
        let last_ms = if agent.progress.is_some() { self.now_ms.max(newest_ms) } else { newest_ms };
        let awaited = |span: Span| overlap(&(span.start..last_ms.min(span.end + self.forget_ms)), &self.span);
        union(spans_of(agent, SpanKind::Reported).map(awaited).filter(|span| !span.is_empty()), 0)
    }
}

fn spans_of(agent: &AgentSpans, most: SpanKind) -> impl Iterator<Item = Span> {
    agent.spans.iter().filter(move |(span_kind, _)| *span_kind <= most).map(|(_, span)| span.clone())
}

/// The time that the spans spend in each step, added up. Its cost does not grow with their length.
fn time_in_steps(
    spans: &mut dyn Iterator<Item = Span>,
    within: &Span,
    steps: Steps,
    count: usize,
) -> Vec<u64> {
    let mut changes = vec![0; count + 2];
    for span in spans.map(|span| overlap(&span, within)).filter(|span| !span.is_empty()) {
        for (ms, sign) in [(span.start, 1), (span.end, -1)] {
            let (index, step) = (steps.index(ms), steps.span(steps.index(ms)));
            changes[index] += sign * (step.end - ms);
            changes[index + 1] += sign * (ms - step.start);
        }
    }
    let running_sum = |sum: &mut i64, change: &i64| {
        *sum += change;
        Some(*sum as u64)
    };
    changes[..count].iter().scan(0, running_sum).collect()
}
