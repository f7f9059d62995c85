//! What a run's commits have added since the exported counters last took from it.

use std::ops::AddAssign;

use sidelight_proto::ingest::v1::RunRecord;

use crate::model::Interval;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct CounterDelta {
    pub(crate) cpu_nanos: u64,
    pub(crate) cpu_periods: u64,
    pub(crate) cpu_throttled_periods: u64,
    pub(crate) ends: u32,
    pub(crate) oom_kills: u32,
}

impl CounterDelta {
    pub(super) fn of_end(record: &RunRecord) -> Self {
        Self { ends: 1, oom_kills: record.oom_killed.into(), ..Self::default() }
    }

    /// The kill that `update` tells of, if the run's end was counted without it.
    pub(super) fn of_late_oom_kill(known: &RunRecord, update: &RunRecord) -> Option<Self> {
        let is_late = known.end.is_some() && !known.oom_killed && update.oom_killed;
        is_late.then(|| Self { oom_kills: 1, ..Self::default() })
    }
}

impl From<&Interval> for CounterDelta {
    fn from(interval: &Interval) -> Self {
        let Interval { cpu_nanos, cpu_periods, cpu_throttled_periods, .. } = *interval;
        Self { cpu_nanos: cpu_nanos.unwrap_or(0), cpu_periods, cpu_throttled_periods, ..Self::default() }
    }
}

impl AddAssign for CounterDelta {
    fn add_assign(&mut self, more: Self) {
        self.cpu_nanos = self.cpu_nanos.saturating_add(more.cpu_nanos);
        self.cpu_periods = self.cpu_periods.saturating_add(more.cpu_periods);
        self.cpu_throttled_periods = self.cpu_throttled_periods.saturating_add(more.cpu_throttled_periods);
        self.ends = self.ends.saturating_add(more.ends);
        self.oom_kills = self.oom_kills.saturating_add(more.oom_kills);
    }
}
