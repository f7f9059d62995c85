//! When an agent's samples are committed.
//!
//! A commit costs far more than a sample. So in a large cluster each agent commits every few seconds,
//! together with the agents whose rows are next to its own in the database. Each acknowledgement tells
//! the sidecar when its next slot is, so that it can send that time's samples in one piece.

use std::time::Duration;

use super::live::LARGE_CLUSTER;

/// About this many agents commit in each second, until they do so only every [`MAX_PERIOD_SECONDS`].
const AGENTS_PER_SECOND: usize = 1000;
/// Half the time after which an agent's data is stale.
const MAX_PERIOD_SECONDS: usize = 5;
/// Agents that commit together, and the time from one such cohort to the next.
const COHORT: i64 = 40;
const COHORT_MS: i64 = 20;

/// The time from an agent's slot to its next.
pub(crate) fn period(agents: usize) -> Duration {
    Duration::from_secs((agents / AGENTS_PER_SECOND).clamp(1, MAX_PERIOD_SECONDS) as u64)
}

/// How long the agent of this row waits from `now_ms` for its slot. In a small cluster, not at all.
pub(crate) fn wait(agents: usize, row: i64, now_ms: i64) -> Option<Duration> {
    let period_ms = period(agents).as_millis() as i64;
    let slot_ms = row / COHORT * COHORT_MS;
    let wait_ms = period_ms - (now_ms - slot_ms).rem_euclid(period_ms);
    (agents >= LARGE_CLUSTER).then(|| Duration::from_millis(wait_ms as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_commit_together_and_the_turns_are_spread_evenly() {
        assert_eq!(wait(LARGE_CLUSTER - 1, 7, 123), None);
        let turn = |row, now_ms: i64| now_ms + wait(10_000, row, now_ms).unwrap().as_millis() as i64;
        assert_eq!(turn(4000, 1_000_123), turn(4039, 1_001_900));
        let mut per_second = [0; 5];
        (0..10_000).for_each(|row| per_second[turn(row, -1) as usize / 1000] += 1);
        assert_eq!(per_second, [2000; 5]);
    }
}
