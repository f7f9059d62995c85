//! The faults that may cost CPU time. The audit allows a shortfall only in a run that one of them can have touched.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use crate::faults::damage::Original;

/// The time that a new sidecar gets to find its runs, on a busy machine.
const START_UP: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(crate) struct BlindSpots {
    /// When a sidecar was down, or lost what it had not delivered.
    pub(crate) outages: Periods,
    /// When a sidecar's clock was off. The stand-in's files keep the true time, so it cannot tell that a run is new.
    pub(crate) skewed: Periods,
    /// The aggregator's blocks that were damaged.
    pub(crate) damaged_blocks: Vec<Original>,
}

/// Each with its agent.
#[derive(Default)]
pub(crate) struct Periods(Vec<(usize, Range<SystemTime>)>);

impl Periods {
    /// Notes one that ends now.
    pub(crate) fn note(&mut self, agent: usize, since: SystemTime) {
        self.0.push((agent, since..SystemTime::now() + START_UP));
    }

    pub(crate) fn touch(&self, agent: usize, time: Range<SystemTime>) -> bool {
        self.0.iter().any(|(of, period)| *of == agent && period.start <= time.end && time.start < period.end)
    }
}
