//! How cautious advice is. A request can override each of these.

use crate::model::error::{CallError, bounded};

/// The defaults of `Advise`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AdviceConfig {
    /// What is added to the measured need. Default 15.
    pub headroom_percent: f64,
    /// No size is recommended below this. Default 0.01, the least that Mesos gives.
    pub min_cpus: f64,
    /// The same for memory. Default 32 MiB.
    pub min_memory_bytes: f64,
    /// Agents that are added to the count, to stand in for failed ones. Default none.
    pub spare_agents: u32,
}

impl Default for AdviceConfig {
    fn default() -> Self {
        Self {
            headroom_percent: 15.0,
            min_cpus: 0.01,
            min_memory_bytes: f64::from(32 << 20),
            spare_agents: 0,
        }
    }
}

impl AdviceConfig {
    pub(crate) fn check(&self) -> Result<(), CallError> {
        bounded("headroom_percent", self.headroom_percent, 0.0, 1000.0)?;
        bounded("min_cpus", self.min_cpus, 0.01, 1e4)?;
        bounded("min_memory_bytes", self.min_memory_bytes, f64::from(32 << 20), 1e14)?;
        bounded("spare_agents", self.spare_agents.into(), 0.0, 1e5).map(drop)
    }

    pub(crate) fn with_headroom(&self, amount: f64) -> f64 {
        amount * (1.0 + self.headroom_percent / 100.0)
    }
}
