//! The flush interval: how often a sidecar sends its samples.
//!
//! A message and a commit cost far more than a sample, so the interval grows with the cluster. Agents whose rows
//! are next to each other flush together, which lets one write of a page of the database serve them all.

use std::time::Duration;

use crate::model::config::MAX_FLUSH_INTERVAL;

/// About 200 agents flush in each second, until the interval is at its longest.
const PER_AGENT: Duration = Duration::from_millis(5);
/// Agents that flush together, and the time from one such cohort to the next.
const COHORT: i64 = 40;
const COHORT_MS: i64 = 20;

/// The interval for so many agents, unless one is set.
pub(crate) fn interval(setting: Option<Duration>, agents: usize) -> Duration {
    setting.unwrap_or(PER_AGENT.saturating_mul(agents as u32)).min(MAX_FLUSH_INTERVAL)
}

/// The time from `now_ms` to the next flush of the agent with this row.
pub(crate) fn wait(interval: Duration, row: i64, now_ms: i64) -> Duration {
    let (interval_ms, phase_ms) = (interval.as_millis() as i64, row / COHORT * COHORT_MS);
    Duration::from_millis(
        (now_ms - phase_ms).checked_rem_euclid(interval_ms).map_or(0, |ms| interval_ms - ms) as u64,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_flush_together_and_a_large_cluster_evenly() {
        assert_eq!([2, 200, 10_000].map(|agents| interval(None, agents).as_millis()), [10, 1000, 5000]);
        assert_eq!(wait(interval(Some(Duration::ZERO), 10_000), 7, 123), Duration::ZERO);
        let next = |row, now_ms: i64| now_ms + wait(interval(None, 10_000), row, now_ms).as_millis() as i64;
        assert_eq!(next(4000, 1_000_123), next(4039, 1_001_900));
        let mut per_second = [0; 5];
        (0..10_000).for_each(|row| per_second[next(row, -1) as usize / 1000] += 1);
        assert_eq!(per_second, [2000; 5]);
    }
}
