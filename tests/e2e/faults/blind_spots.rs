//! The faults that may cost CPU time. The audit allows a shortfall only in a run that one of them can have touched.

use std::ops::Range;
use std::time::{Duration, SystemTime};

/// The time that a new sidecar gets to find its runs, on a busy machine.
const START_UP: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(crate) struct BlindSpots {
    /// An agent, and when its sidecar was down or lost what it had not delivered.
    outages: Vec<(usize, Range<SystemTime>)>,
    /// The aggregator's blocks that were damaged.
    pub(crate) damaged_blocks: usize,
}

impl BlindSpots {
    /// Notes an outage that ends now.
    pub(crate) fn note(&mut self, agent: usize, since: SystemTime) {
        self.outages.push((agent, since..SystemTime::now() + START_UP));
    }

    /// Whether what a run did at the start of this time can have been missed, or lost before its end.
    pub(crate) fn cover(&self, agent: usize, undelivered: Range<SystemTime>) -> bool {
        let overlaps = |outage: &Range<_>| outage.start < undelivered.end && undelivered.start < outage.end;
        self.outages.iter().any(|(of, outage)| *of == agent && overlaps(outage))
    }
}
