//! The one task that seals, rolls up and expires history.
//!
//! Nothing else writes history's blocks or series, so each step can read, work and then write.
//! Each write is one transaction, which leaves every figure counted once wherever a crash falls.

mod costs;
mod expire;
mod fold;
mod roll;
mod seal;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use sidelight_proto::time::now_ms;
use tokio::time::MissedTickBehavior;

use super::Compactor;
use crate::codec::{BlockMeta, UnwrittenBlock};
use crate::model::{Result, Span, Tier, finding};
use crate::store::history_blocks;

const EVERY: Duration = Duration::from_secs(60);
/// Rounds come sooner if samples are kept for only a few minutes.
const ROUNDS_PER_RETENTION: u32 = 20;
const LEAST_PAUSE: Duration = Duration::from_secs(3);
const SUMS_EVERY: Duration = Duration::from_secs(3);
const MANY_SUMS: usize = 200;
const ALL_TIME: Span = i64::MIN..i64::MAX;

/// Queries read all of ingest's sums, and a large cluster makes too many of them in a round.
pub(crate) async fn take_sums_between_rounds(service: Arc<Compactor>) {
    while service.shutdown.run_until_cancelled(tokio::time::sleep(SUMS_EVERY)).await.is_some() {
        let round = CompactionRound { service: service.clone(), now_ms: now_ms() };
        // A failure that lasts is reported by the next round.
        let _ = service.shutdown.run_until_cancelled(round.take_sums(MANY_SUMS)).await;
    }
}

pub(crate) async fn run_compaction(service: Arc<Compactor>) {
    let every = (service.config.history.keep_samples / ROUNDS_PER_RETENTION).clamp(LEAST_PAUSE, EVERY);
    // An aggregator that takes the duty over later on begins with a round.
    let mut ticks = tokio::time::interval_at(service.history.started + every, every);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // A block that was written and never listed, or unlisted and never deleted, is left by a stop
    // or a failure.
    let mut may_have_strays = true;
    while service.shutdown.run_until_cancelled(ticks.tick()).await.is_some() {
        let round = CompactionRound { service: service.clone(), now_ms: now_ms() };
        let outcome = service.shutdown.run_until_cancelled(round.run(may_have_strays)).await;
        may_have_strays = !matches!(outcome, Some(Ok(())));
    }
}

/// Expires what the disk budget calls for, without waiting for the next round.
pub(crate) async fn cut_to_budget(service: &Arc<Compactor>) -> Result<()> {
    let _only_round = service.history.compaction.lock().await;
    CompactionRound { service: service.clone(), now_ms: now_ms() }.expire(0).await.map(drop)
}

/// One round of compaction.
#[derive(Clone)]
pub(crate) struct CompactionRound {
    pub(crate) service: Arc<Compactor>,
    pub(crate) now_ms: i64,
}

impl CompactionRound {
    pub(crate) async fn run(&self, may_have_strays: bool) -> Result<()> {
        let _only_round = self.service.history.compaction.lock().await;
        let swept = if may_have_strays { self.delete_strays().await } else { Ok(()) };
        let mut sealed_bytes = 0;
        let sealed = async {
            self.take_sums(1).await?;
            let sealing = self.seal().await;
            self.service.store.delete_sealed_batches().await?;
            sealed_bytes = sealing?;
            self.add_missing_costs().await?;
            self.fold().await?;
            self.roll(Tier::Samples, 0).await?;
            self.roll(Tier::Minutes, 0).await
        };
        let sealed = sealed.await;
        // Expiry goes on after a failure, as it may be what makes room for the rest.
        let expired = self.expire(sealed_bytes).await;
        let mut findings: Vec<_> = expired.clone().ok().flatten().into_iter().collect();
        let outcome = swept.and(sealed).and(expired.map(drop));
        if let Err(error) = &outcome {
            tracing::error!(%error, "cannot seal or expire history");
            let problem = format!("History cannot be sealed or expired, so the database grows: {error}.");
            let remedy = "Mend the data directory's disk. Nothing is lost meanwhile.";
            findings.push(finding::error("history-failing", problem, remedy));
        }
        *self.service.history.compaction_findings.lock() = findings;
        outcome
    }

    async fn delete_strays(&self) -> Result<()> {
        let stored = self.service.store.blocks_to_sweep(history_blocks::KIND).await?;
        let mut listed = HashSet::new();
        for tier in Tier::ALL {
            listed.extend(self.blocks(tier).await?.into_iter().map(|block| block.name));
        }
        let blocks = self.service.store.blocks();
        for stray in stored.iter().filter(|name| !listed.contains(*name)) {
            blocks.delete(stray).await?;
        }
        Ok(())
    }

    async fn blocks(&self, tier: Tier) -> Result<Vec<BlockMeta>> {
        self.service.store.snapshot(move |db| db.blocks(tier, &ALL_TIME)).await
    }

    async fn write(&self, draft: Option<UnwrittenBlock>) -> Result<Option<(BlockMeta, Vec<u8>)>> {
        match draft {
            Some(draft) => draft.write(&self.service.store, self.now_ms).await.map(Some),
            None => Ok(None),
        }
    }
}
