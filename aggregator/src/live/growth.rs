//! What a run's commits have added since the exported counters last took from it.

use std::ops::AddAssign;

use sidelight_proto::ingest::v1::RunRecord;

use crate::interval::Interval;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Growth {
    pub(crate) cpu_nanos: u64,
    pub(crate) cpu_periods: u64,
    pub(crate) cpu_throttled_periods: u64,
    pub(crate) ends: u32,
    pub(crate) oom_kills: u32,
}

impl Growth {
    pub(super) fn of_end(record: &RunRecord) -> Self {
        Self { ends: 1, oom_kills: record.oom_killed.into(), ..Self::default() }
    }
}

impl From<&Interval> for Growth {
    fn from(interval: &Interval) -> Self {
        let Interval { cpu_nanos, cpu_periods, cpu_throttled_periods, .. } = *interval;
        Self { cpu_nanos: cpu_nanos.unwrap_or(0), cpu_periods, cpu_throttled_periods, ..Self::default() }
    }
}

impl AddAssign for Growth {
    fn add_assign(&mut self, more: Self) {
        self.cpu_nanos = self.cpu_nanos.saturating_add(more.cpu_nanos);
        self.cpu_periods = self.cpu_periods.saturating_add(more.cpu_periods);
        self.cpu_throttled_periods = self.cpu_throttled_periods.saturating_add(more.cpu_throttled_periods);
        self.ends = self.ends.saturating_add(more.ends);
        self.oom_kills = self.oom_kills.saturating_add(more.oom_kills);
    }
}
