//! The intervals that await one commit of one agent. They are packed and added up as they come.

use super::CounterDelta;
use crate::codec::framework_sums::RunSums;
use crate::codec::interval_log::IntervalLog;
use crate::model::{Interval, Span};

#[derive(Default)]
pub(super) struct PendingIntervals {
    pub(crate) log: IntervalLog,
    /// By run key, in the order of the log's runs.
    pub(super) counter_delta: Vec<(u64, CounterDelta)>,
    pub(super) sums: RunSums,
    /// The spans of the intervals that have a reading of CPU or RSS. Those of the others are next.
    pub(super) measured: Vec<Span>,
    pub(super) unmeasured: Vec<Span>,
}

impl PendingIntervals {
    /// Makes room at once, as growing step by step costs more than the intervals do.
    pub(super) fn expect_runs(&mut self, runs: usize) {
        if self.counter_delta.is_empty() {
            (self.log, self.sums) = (IntervalLog::for_runs(runs), RunSums::for_runs(runs));
            self.counter_delta.reserve_exact(runs);
        }
    }

    pub(super) fn add(&mut self, interval: Option<Interval>) {
        let Some(interval) = &interval else { return };
        let position = self.log.push(interval);
        match self.counter_delta.get_mut(position) {
            Some((_, counter_delta)) => *counter_delta += interval.into(),
            None => self.counter_delta.push((interval.run_key, interval.into())),
        }
        let interval = interval.clamp_length();
        self.sums.add(position, &interval);
        let spans = if interval.has_readings() { &mut self.measured } else { &mut self.unmeasured };
        let span = interval.span();
        match spans.last_mut() {
            _ if span.is_empty() => {}
            Some(last) if (last.start..=last.end).contains(&span.start) => last.end = last.end.max(span.end),
            _ => spans.push(span),
        }
    }
}
