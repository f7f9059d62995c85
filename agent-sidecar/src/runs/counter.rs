//! Turns raw CPU readings from any source into one total that never falls or jumps.

/// Time added to every step when judging it, for coarse and stepped clocks.
const SLACK_MS: i64 = 2000;

/// After this many impossible readings in a row, it is the reading before them that was wrong.
const MAX_REJECTIONS: u32 = 3;

/// A process tree that is short of its total in this many readings in a row has lost a process for
/// good, such as an orphan or a child that nobody waited for.
const MAX_DIPS: u32 = 3;

/// In a run this young, a better source's whole total is still recent use, and so no spike.
const YOUNG_MS: i64 = 10_000;

/// What a raw reading counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, prost::Enumeration)]
#[repr(i32)]
pub(super) enum Scale {
    /// All that the run ever used, from its cgroup.
    Cgroup = 0,
    /// The cgroup's count as the agent reports it, in clock ticks.
    AgentCgroup = 1,
    /// Its processes and the children that they waited for. It dips while one is being waited for.
    Tree = 2,
    /// Only the processes alive now, as the agent counts under posix isolation.
    LiveProcesses = 3,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Reading {
    pub(super) nanos: u64,
    pub(super) scale: Scale,
    pub(super) time_ms: i64,
    /// More cores than the run can have used.
    pub(super) max_cores: f64,
}

/// It is saved with the run, so that a restarted sidecar carries on from it.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub(super) struct CpuCounter {
    /// The run's own total, without `nested`.
    #[prost(uint64, optional, tag = "1")]
    own: Option<u64>,
    /// This is added to a raw reading to give `own`.
    #[prost(sint64, tag = "2")]
    offset: i64,
    #[prost(enumeration = "Scale", tag = "3")]
    scale: i32,
    #[prost(uint64, tag = "4")]
    last_raw: u64,
    #[prost(int64, tag = "5")]
    last_ms: i64,
    #[prost(uint32, tag = "10")]
    dips: u32,
    /// The cores used over the last step.
    #[prost(double, tag = "6")]
    rate: f64,
    /// What nested runs used outside this run's process tree.
    #[prost(uint64, tag = "7")]
    nested: u64,
    #[prost(uint32, tag = "8")]
    rejections: u32,
    /// The part of `own` that was charged to this container under a synthetic id.
    #[prost(uint64, tag = "9")]
    charged_before: u64,
}

impl CpuCounter {
    /// The counter of a run that had used nothing at this time.
    pub(super) fn starting_at(time_ms: i64) -> Self {
        Self { last_ms: time_ms, ..Self::default() }
    }

    pub(super) fn total(&self) -> Option<u64> {
        self.own.map(|own| own.saturating_sub(self.charged_before).saturating_add(self.nested))
    }

    /// The counter for a run that carries on from this one, with a total of zero.
    pub(super) fn for_successor(&self) -> Self {
        Self { charged_before: self.own.unwrap_or(0), nested: 0, ..*self }
    }

    /// Whether a restart from an older copy of the counter would give another total.
    pub(super) fn has_shifted_since(&self, before: &Self) -> bool {
        (self.offset, self.scale) != (before.offset, before.scale) && before.own.is_some()
    }

    /// Whether a reading on the same scale shows that counting began again.
    pub(super) fn has_restarted(&self, nanos: u64, time_ms: i64) -> bool {
        self.own.is_some() && nanos < self.last_raw && time_ms != self.last_ms
    }

    /// Whether the cgroup has been read with a higher count than this.
    pub(super) fn has_passed(&self, nanos: u64) -> bool {
        self.scale == Scale::Cgroup as i32 && nanos < self.last_raw
    }

    pub(super) fn has_nested(&self) -> bool {
        self.nested > 0
    }

    pub(super) fn add_nested(&mut self, nanos: u64) {
        self.nested = self.nested.saturating_add(nanos);
    }

    /// Takes a reading, or returns false if it cannot be true.
    pub(super) fn advance(&mut self, reading: Reading, started_at_ms: i64) -> bool {
        let Ok(raw) = i64::try_from(reading.nanos) else { return false };
        let own = self.own.unwrap_or(0) as i64;
        let elapsed_ms = (reading.time_ms - self.last_ms).max(0);
        let ceiling = ((elapsed_ms + SLACK_MS) as f64 * 1e6 * reading.max_cores) as i64;
        let is_same_scale = self.own.is_some() && self.scale == reading.scale as i32;
        let step = raw - if is_same_scale { self.last_raw as i64 } else { 0 };

        let is_impossible = match reading.scale {
            _ if self.own.is_some() && !is_same_scale => false,
            Scale::Cgroup | Scale::AgentCgroup => step < 0 || step > ceiling,
            Scale::Tree | Scale::LiveProcesses => step > ceiling,
        };
        if is_impossible {
            self.rejections += 1;
            if self.rejections < MAX_REJECTIONS {
                return false;
            }
            self.offset = own - raw;
        } else if is_same_scale {
            if reading.scale == Scale::LiveProcesses && step < 0 {
                self.offset = self.offset.saturating_sub(step);
            }
        } else if self.own.is_some() {
            let is_young =
                reading.time_ms - started_at_ms < YOUNG_MS && reading.scale != Scale::LiveProcesses;
            let usual_step = (elapsed_ms as f64 * 1e6 * (self.rate * 2.0 + 0.05)) as i64;
            let fits = (0..=usual_step).contains(&(raw - own)) || (is_young && raw - own <= ceiling);
            self.offset = if fits { 0 } else { own - raw };
        }

        let is_dip = reading.scale == Scale::Tree && raw.saturating_add(self.offset) < own;
        self.dips = if is_dip { self.dips + 1 } else { 0 };
        if self.dips >= MAX_DIPS {
            (self.offset, self.dips) = (own - raw, 0);
        }

        let advanced = raw.saturating_add(self.offset).max(own);
        if elapsed_ms > 0 {
            self.rate = (advanced - own) as f64 / (elapsed_ms as f64 * 1e6);
        }
        self.own = Some(advanced as u64);
        (self.scale, self.last_raw, self.last_ms) = (reading.scale as i32, reading.nanos, reading.time_ms);
        self.rejections = 0;
        !is_impossible
    }

    /// Makes the cgroup's final reading the total, even if a change of source had lost some of it.
    /// Returns whether the total is now that reading.
    pub(super) fn finalize(&mut self, nanos: u64) -> bool {
        self.own = self.own.max(Some(nanos));
        self.total() == Some(nanos)
    }
}

#[cfg(test)]
mod tests {
    use super::Scale::*;
    use super::*;

    const HOUR_MS: i64 = 3_600_000;

    /// The totals in milliseconds after readings a second apart, an hour into a run on 4 cores.
    /// `None` is a rejection.
    fn totals(readings: &[(Scale, u64)]) -> Vec<Option<u64>> {
        let mut counter = CpuCounter::default();
        let mut time_ms = HOUR_MS;
        let advance = |&(scale, millis): &(Scale, u64)| {
            time_ms += 1000;
            let reading = Reading { nanos: millis * 1_000_000, scale, time_ms, max_cores: 4.0 };
            counter.advance(reading, 0).then(|| counter.total().unwrap() / 1_000_000)
        };
        readings.iter().map(advance).collect()
    }

    #[test]
    fn a_posix_counter_that_falls_neither_invents_nor_loses_use() {
        let readings = [500, 1270, 300, 800].map(|millis| (LiveProcesses, millis));
        assert_eq!(totals(&readings), [500, 1270, 1270, 1770].map(Some));
    }

    #[test]
    fn a_dip_in_a_process_tree_is_not_counted_twice() {
        assert_eq!(totals(&[1000, 200, 1100].map(|millis| (Tree, millis))), [1000, 1000, 1100].map(Some));
    }

    #[test]
    fn a_process_tree_that_loses_a_process_for_good_goes_on_counting() {
        let readings = [600_000, 1000, 2000, 3000, 4000].map(|millis| (Tree, millis));
        assert_eq!(totals(&readings), [600_000, 600_000, 600_000, 600_000, 601_000].map(Some));
    }

    #[test]
    fn a_cgroup_counter_that_falls_or_leaps_is_rejected() {
        let readings = [9000, 0, 9500, 900_000, 10_000].map(|millis| (AgentCgroup, millis));
        assert_eq!(totals(&readings), [Some(9000), None, Some(9500), None, Some(10_000)]);
    }

    #[test]
    fn counting_resumes_when_the_impossible_lasts() {
        let readings = [9000, 10, 20, 30, 130].map(|millis| (AgentCgroup, millis));
        assert_eq!(totals(&readings), [Some(9000), None, None, None, Some(9100)]);
    }

    #[test]
    fn a_change_of_source_makes_no_jump_in_either_direction() {
        let readings = [(LiveProcesses, 1000), (LiveProcesses, 1200), (Tree, 60_000), (Tree, 60_200)];
        assert_eq!(totals(&readings), [1000, 1200, 1200, 1400].map(Some));
        let readings = [(Tree, 60_000), (LiveProcesses, 1000), (LiveProcesses, 1200)];
        assert_eq!(totals(&readings), [60_000, 60_000, 60_200].map(Some));
    }

    #[test]
    fn two_views_of_one_cgroup_join_without_loss() {
        let readings = [(AgentCgroup, 1000), (AgentCgroup, 1500), (Cgroup, 2004), (Cgroup, 2504)];
        assert_eq!(totals(&readings), [1000, 1500, 2004, 2504].map(Some));
    }

    #[test]
    fn a_final_reading_below_what_was_reported_is_not_exact() {
        let mut counter = CpuCounter::default();
        counter.advance(Reading { nanos: 50, scale: AgentCgroup, time_ms: 1, max_cores: 1.0 }, 0);
        assert!(!counter.finalize(49));
        assert!(counter.finalize(60));
    }
}
