//! How much history is kept.

use std::time::Duration;

use crate::model::time::{HOUR_MS, Tier, length_ms};

/// How long each resolution of usage is kept, and in how much space.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HistoryConfig {
    /// Every sample. Default 6 hours.
    pub keep_samples: Duration,
    /// Minutes. Default 14 days.
    pub keep_minutes: Duration,
    /// Hours, and the records of ended runs. Default 400 days.
    pub keep_hours: Duration,
    /// For the whole data directory. Past it, the finest and oldest history goes. Default 50 GiB.
    pub disk_budget_bytes: u64,
}

impl Default for HistoryConfig {
    fn default() -> Self {
        Self {
            keep_samples: Duration::from_hours(6),
            keep_minutes: Duration::from_hours(14 * 24),
            keep_hours: Duration::from_hours(400 * 24),
            disk_budget_bytes: 50 << 30,
        }
    }
}

impl HistoryConfig {
    /// Task output cannot squeeze history and the database into less than this part of a budget.
    pub(crate) fn least_share_bytes(budget_bytes: u64) -> u64 {
        budget_bytes / 4
    }

    /// A tier is kept for at least as long as any finer one.
    pub(crate) fn keep_ms(&self, tier: Tier) -> i64 {
        let settings = [self.keep_samples, self.keep_minutes, self.keep_hours];
        settings.into_iter().take(tier as usize + 1).map(length_ms).max().unwrap_or(0)
    }

    /// Where a tier begins. It reaches a little further back than is promised, so that a query
    /// for exactly the promised time is still good when it arrives and is widened to whole steps.
    pub(crate) fn floor_ms(&self, tier: Tier, now_ms: i64) -> i64 {
        let keep_ms = self.keep_ms(tier);
        tier.whole_floor(now_ms - keep_ms - HOUR_MS.min(keep_ms / 20))
    }
}
