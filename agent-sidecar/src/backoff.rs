//! How long to wait before dialling again.

use std::time::{Duration, Instant};

const MIN_BACKOFF: Duration = Duration::from_millis(200);

/// This limit spreads a large cluster's reconnections, yet has every sidecar back soon after an outage.
const MAX_BACKOFF: Duration = Duration::from_secs(15);

/// This applies after another sidecar took over the agent, so that the two do not keep fencing each other.
const FENCED_BACKOFF: Duration = Duration::from_secs(60);

/// A rival takes the stream back within this time. A single fence may be a paused aggregator that
/// has woken to one of this sidecar's own old hellos.
const RIVAL_WINDOW: Duration = Duration::from_secs(10);

/// Waits that double with each round of all aggregators, each drawn from the upper half of its range.
#[derive(Debug, Default)]
pub(crate) struct Backoff {
    failures: u32,
    fenced_at: Option<Instant>,
}

impl Backoff {
    /// Returns the delay after one more failure, when there are `candidates` aggregators to try.
    pub(crate) fn next_delay(&mut self, fenced: bool, candidates: u32) -> Duration {
        let doubled =
            MIN_BACKOFF.saturating_mul(2u32.saturating_pow(self.failures / candidates)).min(MAX_BACKOFF);
        self.failures = self.failures.saturating_add(1);
        let has_rival =
            fenced && self.fenced_at.replace(Instant::now()).is_some_and(|at| at.elapsed() < RIVAL_WINDOW);
        let ceiling = if has_rival {
            FENCED_BACKOFF
        } else if self.failures.is_multiple_of(candidates) {
            doubled
        } else {
            MIN_BACKOFF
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
        let waits: Vec<_> = (0..100).map(|_| backoff.next_delay(false, 1)).collect();
        assert!(waits[0] <= MIN_BACKOFF && waits[3] >= MIN_BACKOFF * 4);
        assert!(waits[10..].iter().all(|wait| (MAX_BACKOFF / 2..=MAX_BACKOFF).contains(wait)));
        assert!(waits[10..].iter().any(|wait| *wait != waits[10]));
        backoff.reset();
        assert!(backoff.next_delay(false, 1) <= MIN_BACKOFF);
    }

    #[test]
    fn only_a_whole_round_of_failures_is_followed_by_a_long_wait() {
        let mut backoff = Backoff::default();
        let is_long: Vec<_> = (0..36).map(|_| backoff.next_delay(false, 3) > MIN_BACKOFF).collect();
        assert_eq!(is_long[30..], [false, false, true, false, false, true]);
    }

    #[test]
    fn only_a_second_fence_shows_a_rival() {
        let mut backoff = Backoff::default();
        assert!(backoff.next_delay(true, 1) <= MIN_BACKOFF);
        backoff.reset();
        assert!(backoff.next_delay(true, 1) > MAX_BACKOFF);
    }
}
