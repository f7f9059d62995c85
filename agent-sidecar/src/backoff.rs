//! How long to wait before dialling again.

use std::time::{Duration, Instant};

const FIRST_WAIT: Duration = Duration::from_millis(200);

/// Spreads a large cluster's reconnections, yet has every sidecar back soon after an outage.
const LONGEST_WAIT: Duration = Duration::from_secs(15);

/// After another sidecar took over the agent, so that the two do not take turns all the time.
const FENCED_WAIT: Duration = Duration::from_secs(60);

/// A rival takes the stream back within this time. A single fence may be a paused aggregator that
/// has woken to one of this sidecar's own old hellos.
const RIVAL_WITHIN: Duration = Duration::from_secs(10);

/// Waits that double with each round of all aggregators, each drawn from the upper half of its range.
#[derive(Debug, Default)]
pub(crate) struct Backoff {
    failures: u32,
    fenced_at: Option<Instant>,
}

impl Backoff {
    /// The wait after one more failure, with `choices` aggregators to take turns at.
    pub(crate) fn next_wait(&mut self, fenced: bool, choices: u32) -> Duration {
        let doubled =
            FIRST_WAIT.saturating_mul(2u32.saturating_pow(self.failures / choices)).min(LONGEST_WAIT);
        self.failures = self.failures.saturating_add(1);
        let has_rival =
            fenced && self.fenced_at.replace(Instant::now()).is_some_and(|at| at.elapsed() < RIVAL_WITHIN);
        let ceiling = if has_rival {
            FENCED_WAIT
        } else if self.failures.is_multiple_of(choices) {
            doubled
        } else {
            FIRST_WAIT
        };
        ceiling.mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    /// Call it once a connection has done useful work, not merely opened.
    pub(crate) fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_grow_to_a_ceiling_differ_and_start_over() {
        let mut backoff = Backoff::default();
        let waits: Vec<_> = (0..100).map(|_| backoff.next_wait(false, 1)).collect();
        assert!(waits[0] <= FIRST_WAIT && waits[3] >= FIRST_WAIT * 4);
        assert!(waits[10..].iter().all(|wait| (LONGEST_WAIT / 2..=LONGEST_WAIT).contains(wait)));
        assert!(waits[10..].iter().any(|wait| *wait != waits[10]));
        backoff.reset();
        assert!(backoff.next_wait(false, 1) <= FIRST_WAIT);
    }

    #[test]
    fn only_a_whole_round_of_failures_is_followed_by_a_long_wait() {
        let mut backoff = Backoff::default();
        let is_long: Vec<_> = (0..36).map(|_| backoff.next_wait(false, 3) > FIRST_WAIT).collect();
        assert_eq!(is_long[30..], [false, false, true, false, false, true]);
    }

    #[test]
    fn only_a_second_fence_shows_a_rival() {
        let mut backoff = Backoff::default();
        assert!(backoff.next_wait(true, 1) <= FIRST_WAIT);
        backoff.reset();
        assert!(backoff.next_wait(true, 1) > LONGEST_WAIT);
    }
}
