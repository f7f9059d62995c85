//! When to ask the agent. Every request costs it a walk over all of its containers or executors.

use std::time::{Duration, Instant};

use sidelight_mesos::agent::Listing;
use sidelight_proto::ingest::v1::RunKind;

use super::Tracker;

/// The rest after a poll is twice the time that it took, within these bounds. It gathers the runs
/// that start or end meanwhile into the next poll.
const MIN_REST: Duration = Duration::from_millis(50);
const MAX_REST: Duration = Duration::from_secs(1);

/// The rest after a failure doubles up to this.
const MAX_FAILURE_REST: Duration = Duration::from_secs(5);

/// The pause, in intervals, while the kernel covers every run, and its bounds.
const IDLE_INTERVALS: u32 = 10;
const MIN_IDLE_PAUSE: Duration = Duration::from_secs(1);
const MAX_IDLE_PAUSE: Duration = Duration::from_secs(30);

/// The pause, in intervals, while a custom executor runs: no file event tells of its tasks.
const CUSTOM_INTERVALS: u32 = 2;

/// All of an agent's clients share two requests a second for `/monitor/statistics`.
const MIN_STATISTICS_PAUSE: Duration = Duration::from_secs(1);

/// A new run has this long to appear in the kernel before the agent is asked for its figures.
const LAUNCH_TIME: Duration = Duration::from_secs(1);

/// How long the agent is pressed to name a run's tasks, or to say how they ended.
const PRESSING_TIME: Duration = Duration::from_secs(10);

/// What the runs need of the agent just now.
pub(super) struct Needs {
    state_pause: Duration,
    containers_pause: Option<Duration>,
    /// When the newest question that only the agent can answer arose.
    question_since: Option<Instant>,
}

impl Tracker {
    pub(super) fn needs(&self) -> Needs {
        let interval = self.config.interval;
        let idle = (interval * IDLE_INTERVALS).clamp(MIN_IDLE_PAUSE, MAX_IDLE_PAUSE);
        let live = || self.runs.values().filter(|run| run.is_live());
        let sees_launches = self.watches.sees_work_dir() && self.watches.failure.is_none();
        let finds_docker = self.docker.sight().is_some_and(|sight| sight.has_matched);
        let lacks_source = live().any(|run| {
            // For a container that has yet to start, the agent runs `docker inspect` at each request.
            let is_launching = if self.host.awaits_docker(run) {
                finds_docker
            } else {
                run.has_runtime_dir && !run.pid_unconfirmed && run.discovered.elapsed() < LAUNCH_TIME
            };
            run.parent_key().is_none() && !run.is_read_from_kernel() && !is_launching
        });

        let containers_pause = if lacks_source || !sees_launches {
            let is_limited = self.host.listing == Some(Listing::Statistics);
            Some(if is_limited { interval.max(MIN_STATISTICS_PAUSE) } else { interval })
        } else {
            let has_figures = self.host.flags.as_ref().is_none_or(|flags| flags.measures_disk_or_network());
            // Only another request can show that an error has passed.
            (has_figures || self.host.containers_error.is_some()).then_some(idle)
        };
        let has_custom = live().any(|run| run.record.kind() == RunKind::Custom);
        let questions = self.runs.values().filter_map(|run| match run.ending {
            Some(ending) => (!run.completed && !run.has_outcome()).then_some(ending.noticed),
            None => (!run.is_described() || !run.listed).then_some(run.discovered),
        });
        Needs {
            state_pause: if has_custom || !self.host.has_state() {
                idle.min(interval * CUSTOM_INTERVALS)
            } else {
                idle
            },
            containers_pause,
            question_since: questions.max().filter(|since| since.elapsed() < PRESSING_TIME),
        }
    }
}

/// One poll at a time, with a rest after each.
#[derive(Default)]
pub(super) struct Schedule {
    in_flight: bool,
    state_asked: Option<Instant>,
    containers_asked: Option<Instant>,
    rest_until: Option<Instant>,
    failures: u32,
}

impl Schedule {
    /// When the next poll is due, or `None` while one is on its way.
    pub(super) fn due(&self, needs: &Needs, is_urgent: bool, now: Instant) -> Option<Instant> {
        if self.in_flight {
            return None;
        }
        let Some(asked) = self.state_asked else { return Some(now) };
        // A question is asked at once, and again after pauses that double.
        let again = needs.question_since.map(|since| asked + asked.saturating_duration_since(since));
        let due = [
            Some(asked + needs.state_pause),
            self.containers_due(needs, now),
            again,
            is_urgent.then_some(now),
        ];
        due.into_iter().flatten().min().max(self.rest_until)
    }

    fn containers_due(&self, needs: &Needs, now: Instant) -> Option<Instant> {
        needs.containers_pause.map(|pause| self.containers_asked.map_or(now, |asked| asked + pause))
    }

    /// Notes that a poll begins, and returns whether it should ask for containers too.
    pub(super) fn begin(&mut self, needs: &Needs, now: Instant) -> bool {
        let with_containers =
            self.state_asked.is_none() || self.containers_due(needs, now).is_some_and(|due| due <= now);
        (self.in_flight, self.state_asked) = (true, Some(now));
        if with_containers {
            self.containers_asked = Some(now);
        }
        with_containers
    }

    pub(super) fn end(&mut self, was_answered: bool, now: Instant) {
        self.failures = if was_answered { 0 } else { self.failures.saturating_add(1) };
        let took = self.state_asked.map_or(Duration::ZERO, |asked| now - asked);
        let rest = match self.failures {
            0 => (took * 2).clamp(MIN_REST, MAX_REST),
            failures => MIN_REST.saturating_mul(2u32.saturating_pow(failures)).min(MAX_FAILURE_REST),
        };
        (self.in_flight, self.rest_until) = (false, Some(now + rest));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The times of the polls in the first minute, in milliseconds, if each takes 10 ms.
    fn polls(needs: impl Fn(Instant) -> Needs, is_urgent: bool, is_answered: bool) -> Vec<u128> {
        let (start, mut schedule) = (Instant::now(), Schedule::default());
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

    fn idle(question_since: Option<Instant>) -> Needs {
        Needs { state_pause: Duration::from_secs(20), containers_pause: None, question_since }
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
