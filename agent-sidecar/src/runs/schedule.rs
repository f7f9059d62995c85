//! When to ask the agent. Every request costs it a walk over all of its containers or executors.

use std::time::{Duration, Instant};

use sidelight_mesos::agent::Listing;
use sidelight_proto::ingest::v1::RunKind;

use super::Tracker;

/// The cooldown after a poll is twice the time that it took, within these bounds. It gathers the runs that
/// start or end meanwhile into the next poll.
const MIN_COOLDOWN: Duration = Duration::from_millis(50);
const MAX_COOLDOWN: Duration = Duration::from_secs(1);

/// The backoff after a failure doubles up to this.
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// While the kernel covers every run, polls are this many sampling intervals apart, within the bounds.
const IDLE_FACTOR: u32 = 10;
const MIN_IDLE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_IDLE_INTERVAL: Duration = Duration::from_secs(30);

/// While a custom executor runs they are this many apart, since its tasks cause no file events.
const CUSTOM_FACTOR: u32 = 2;

/// All of an agent's clients share two requests a second for `/monitor/statistics`.
const MIN_STATISTICS_INTERVAL: Duration = Duration::from_secs(1);

/// A new run has this long to appear in the kernel before the agent is asked for its figures.
const LAUNCH_GRACE: Duration = Duration::from_secs(1);

/// How long the agent is polled quickly for a run's tasks, or for how they ended.
const URGENT_PERIOD: Duration = Duration::from_secs(10);

/// What the runs need of the agent just now.
pub(super) struct PollNeeds {
    state_interval: Duration,
    containers_interval: Option<Duration>,
    /// When the newest run began to wait for something that only the agent knows.
    pending_since: Option<Instant>,
}

impl Tracker {
    pub(super) fn poll_needs(&self) -> PollNeeds {
        let interval = self.config.interval;
        let idle = (interval * IDLE_FACTOR).clamp(MIN_IDLE_INTERVAL, MAX_IDLE_INTERVAL);
        let live = || self.runs.values().filter(|run| run.is_live());

        let finds_docker = self.docker.status().is_some_and(|status| status.has_matched);
        let lacks_source = live().any(|run| {
            // For a container that has yet to start, the agent runs `docker inspect` at each request.
            let is_launching = if self.host.awaits_docker(run) {
                finds_docker
            } else {
                run.has_runtime_dir && !run.pid_unconfirmed && run.age() < LAUNCH_GRACE
            };
            !run.is_nested() && !run.is_read_from_kernel() && !is_launching
        });

        let containers_interval = if lacks_source || !self.watches.sees_new_sandboxes() {
            let is_limited = self.host.listing == Some(Listing::Statistics);
            Some(if is_limited { interval.max(MIN_STATISTICS_INTERVAL) } else { interval })
        } else {
            let has_figures = self.host.flags.as_ref().is_none_or(|flags| flags.measures_disk_or_network());
            // Only another request can show that an error has passed.
            (has_figures || self.host.containers_error.is_some()).then_some(idle)
        };
        let has_custom = live().any(|run| run.record.kind() == RunKind::Custom);
        let pending = self.runs.values().filter_map(|run| match run.ending {
            Some(ending) => (!run.completed && !run.has_outcome()).then_some(ending.detected_at),
            None => (!run.is_described() || !run.listed).then_some(run.discovered.0),
        });
        let state_interval =
            if has_custom || !self.host.has_state() { idle.min(interval * CUSTOM_FACTOR) } else { idle };
        let pending_since = pending.max().filter(|since| since.elapsed() < URGENT_PERIOD);
        PollNeeds { state_interval, containers_interval, pending_since }
    }
}

/// It allows one poll at a time, with a cooldown after each.
#[derive(Default)]
pub(super) struct PollSchedule {
    in_flight: bool,
    state_polled_at: Option<Instant>,
    containers_polled_at: Option<Instant>,
    not_before: Option<Instant>,
    failures: u32,
}

impl PollSchedule {
    /// When the next poll is due, or `None` while one is on its way.
    pub(super) fn due(&self, needs: &PollNeeds, is_urgent: bool, now: Instant) -> Option<Instant> {
        if self.in_flight {
            return None;
        }
        let Some(asked) = self.state_polled_at else { return Some(now) };
        // A waiting run causes a poll at once, and then retries with exponential backoff.
        let again = needs.pending_since.map(|since| asked + asked.saturating_duration_since(since));
        let sooner = [self.containers_due(needs, now), again, is_urgent.then_some(now)];
        let due = sooner.into_iter().flatten().fold(asked + needs.state_interval, Instant::min);
        Some(due).max(self.not_before)
    }

    fn containers_due(&self, needs: &PollNeeds, now: Instant) -> Option<Instant> {
        needs.containers_interval.map(|pause| self.containers_polled_at.map_or(now, |asked| asked + pause))
    }

    /// Notes that a poll begins, and returns whether it should ask for containers too.
    pub(super) fn begin(&mut self, needs: &PollNeeds, now: Instant) -> bool {
        let with_containers =
            self.state_polled_at.is_none() || self.containers_due(needs, now).is_some_and(|due| due <= now);
        (self.in_flight, self.state_polled_at) = (true, Some(now));
        if with_containers {
            self.containers_polled_at = Some(now);
        }
        with_containers
    }

    pub(super) fn end(&mut self, was_answered: bool, now: Instant) {
        self.failures = if was_answered { 0 } else { self.failures.saturating_add(1) };
        let took = self.state_polled_at.map_or(Duration::ZERO, |asked| now - asked);
        let cooldown = match self.failures {
            0 => (took * 2).clamp(MIN_COOLDOWN, MAX_COOLDOWN),
            failures => MIN_COOLDOWN.saturating_mul(2u32.saturating_pow(failures)).min(MAX_BACKOFF),
        };
        (self.in_flight, self.not_before) = (false, Some(now + cooldown));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The times of the polls in the first minute, in milliseconds, if each takes 10 ms.
    fn polls(needs: impl Fn(Instant) -> PollNeeds, is_urgent: bool, is_answered: bool) -> Vec<u128> {
        let (start, mut schedule) = (Instant::now(), PollSchedule::default());
        let (needs, mut now, mut times) = (needs(start), start, Vec::new());
        while now - start < Duration::from_secs(60) {
            schedule.begin(&needs, now);
            assert_eq!(schedule.due(&needs, true, now), None);
            times.push((now - start).as_millis());
            now += Duration::from_millis(10);
            schedule.end(is_answered, now);
            now = schedule.due(&needs, is_urgent, now).unwrap();
        }
        times
    }

    fn idle(pending_since: Option<Instant>) -> PollNeeds {
        PollNeeds { state_interval: Duration::from_secs(20), containers_interval: None, pending_since }
    }

    #[test]
    fn an_agent_whose_runs_the_kernel_covers_is_seldom_asked() {
        assert_eq!(polls(|_| idle(None), false, true), [0, 20_000, 40_000]);
    }

    #[test]
    fn an_open_question_is_asked_at_growing_pauses() {
        assert_eq!(polls(|start| idle(Some(start)), false, true)[..5], [0, 60, 120, 240, 480]);
    }

    #[test]
    fn however_much_happens_the_agent_gets_a_rest_and_more_when_it_fails() {
        assert_eq!(polls(|_| idle(None), true, true)[..3], [0, 60, 120]);
        assert!(polls(|_| idle(None), true, false).len() < 20);
    }
}
