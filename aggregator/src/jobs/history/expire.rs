//! Deletes history that is too old, and then whatever more the disk budget calls for.

use std::path::Path;

use sidelight_proto::v1::Finding;

use super::CompactionRound;
use crate::model::{
    HOUR_MS, HistoryConfig, MINUTE_MS, Result, StoreError, Tier, finding, length_ms, round_up, show,
};
use crate::store::{Snapshot, blocking};

/// The budget leaves each tier at least this long.
const LEAST_KEPT_MS: [i64; 3] = [10 * MINUTE_MS, 2 * HOUR_MS, 24 * HOUR_MS];
/// Each cut for the budget takes about this share of the time that a tier spans.
const CUT_DIVISOR: i64 = 20;

impl CompactionRound {
    /// Gives a finding if the budget has cost any history, or cannot be kept.
    pub(super) async fn expire(&self, sealed_bytes: i64) -> Result<Option<Finding>> {
        let config = &self.service.config.history;
        for tier in Tier::ALL {
            unless_full(self.expire_before(tier, config.floor_ms(tier, self.now_ms)).await)?;
        }
        let budget = i64::try_from(config.disk_budget_bytes).unwrap_or(i64::MAX);
        let other_bytes = self.other_bytes().await?;
        let usable = self.service.disk.usable_bytes().unwrap_or(budget as u64);
        let for_data = (usable - self.service.config.working_bytes(usable)) as i64;
        let allowed = (for_data - other_bytes).max(HistoryConfig::least_share_bytes(usable) as i64);
        let mut own_bytes = self.own_bytes().await?;
        for tier in Tier::ALL {
            let mut floor_ms = 0;
            while own_bytes > allowed
                && let Some(next_ms) = self.next_cut(tier, floor_ms).await?
            {
                floor_ms = next_ms;
                for finer in Tier::ALL.into_iter().filter(|finer| *finer <= tier) {
                    self.expire_before(finer, floor_ms).await?;
                }
                own_bytes = self.own_bytes().await?;
            }
        }
        // The next minute's batches will take the place of those just sealed, in pages that are part empty.
        while self.service.store.reclaim_space(3 * sealed_bytes).await? {}
        self.budget_finding(own_bytes + other_bytes > budget).await
    }

    async fn expire_before(&self, tier: Tier, floor_ms: i64) -> Result<()> {
        let store = &self.service.store;
        unless_full(self.roll(tier, floor_ms).await)?;
        let floor_ms = self.floor_below_unrolled(tier, floor_ms).await?;
        let mut needless = self.blocks(tier).await?;
        needless.retain(|block| block.rolled || tier == Tier::Hours);
        if tier == Tier::Hours {
            // Damaged blocks, which stand in for every coarser tier.
            needless.extend(self.blocks(Tier::Samples).await?);
            needless.extend(self.blocks(Tier::Minutes).await?);
        }
        needless.retain(|block| block.newest_ms() <= floor_ms);
        let has_old_rows = move |db: Snapshot| -> Result<bool> {
            Ok(floor_ms > db.floors()?[tier as usize] && db.oldest_ms(tier)?.is_some_and(|ms| ms < floor_ms))
        };
        if needless.is_empty() && (tier == Tier::Samples || !store.snapshot(has_old_rows).await?) {
            return Ok(());
        }
        let no_queries = self.service.history.expiry.write().await;
        let names: Vec<String> = needless.iter().map(|block| block.name.clone()).collect();
        match store.raise_floor(tier, floor_ms, names.clone()).await {
            Err(StoreError::Full) if names.is_empty() => return Ok(()),
            // The commit needs room itself, so the blocks go first. Until it is made, they count as missing.
            Err(StoreError::Full) => {
                for name in &names {
                    store.blocks().delete(name).await?;
                }
                store.raise_floor(tier, floor_ms, names).await?;
            }
            outcome => outcome?,
        }
        drop(no_queries);
        for block in &needless {
            store.blocks().delete(&block.name).await?;
            self.service.history.damage.lock().remove(&block.title());
        }
        // A run's output goes with its record.
        let runs_floor_ms = self.now_ms - length_ms(self.service.config.output.retention);
        while store.delete_rows_before(tier, floor_ms, runs_floor_ms).await? {}
        Ok(())
    }

    /// A full disk can leave blocks that are due and not rolled up. The floor then stays below all that
    /// are not, in this tier and the finer ones.
    async fn floor_below_unrolled(&self, tier: Tier, floor_ms: i64) -> Result<i64> {
        let mut unrolled = self.blocks(Tier::Samples).await?;
        if tier != Tier::Samples {
            unrolled.extend(self.blocks(Tier::Minutes).await?);
        }
        unrolled.retain(|block| !block.rolled && !self.service.history.is_damaged(&block.title()));
        if unrolled.iter().all(|block| block.newest_ms() > floor_ms) {
            return Ok(floor_ms);
        }
        let starts = unrolled.iter().map(|block| block.span.start.min(block.newest_ms() - 1));
        Ok(tier.whole_floor(starts.fold(floor_ms, i64::min)))
    }

    /// The next floor for a tier, after `floor_ms`, if anything is left to cut.
    async fn next_cut(&self, tier: Tier, floor_ms: i64) -> Result<Option<i64>> {
        let Some(oldest_ms) = self.service.store.snapshot(move |db| db.oldest_ms(tier)).await? else {
            return Ok(None);
        };
        let (from_ms, last_ms) =
            (oldest_ms.max(floor_ms), tier.whole_floor(self.now_ms - LEAST_KEPT_MS[tier as usize]));
        let unit_ms = if tier == Tier::Samples { MINUTE_MS } else { HOUR_MS };
        let cut_ms = round_up(from_ms + 1 + (last_ms - from_ms) / CUT_DIVISOR, unit_ms);
        Ok((from_ms < last_ms).then_some(cut_ms.min(last_ms)))
    }

    /// The database and history's blocks.
    async fn own_bytes(&self) -> Result<i64> {
        let mut bytes = self.service.store.snapshot(|db| db.database_bytes()).await?;
        for tier in Tier::ALL {
            bytes += self.blocks(tier).await?.iter().map(|block| block.bytes).sum::<i64>();
        }
        Ok(bytes)
    }

    /// Blocks of other kinds, such as task output.
    async fn other_bytes(&self) -> Result<i64> {
        if self.service.store.is_shared() {
            return Ok(self.service.store.output_state().await?.bytes() as i64);
        }
        let dir = self.service.config.data_dir.join("blocks");
        blocking(move || Ok(bytes_in(&dir, &dir.join(crate::store::history_blocks::KIND)) as i64)).await
    }

    async fn budget_finding(&self, is_over: bool) -> Result<Option<Finding>> {
        let remedy = "Raise --disk-budget, or keep less history or task output.";
        if is_over {
            let problem = "The data directory is over its disk budget, and no more history can be given up.";
            return Ok(Some(finding::error("over-disk-budget", problem, remedy)));
        }
        let floors = self.service.store.snapshot(|db| db.floors()).await?;
        let is_cut =
            |tier: &Tier| floors[*tier as usize] > self.now_ms - self.service.config.history.keep_ms(*tier);
        Ok(Tier::ALL.into_iter().rfind(is_cut).map(|tier| {
            let (name, floor) = (["samples", "minutes", "hours"][tier as usize], show(floors[tier as usize]));
            let problem = format!("History has {name} only since {floor}, which is less than is asked for.");
            finding::warning("history-cut-short", problem, remedy)
        }))
    }
}

/// A step that finds the disk full must not keep the later ones from making room.
fn unless_full(outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(StoreError::Full) => Ok(()),
        outcome => outcome,
    }
}

/// The size of the files under a folder. One that vanishes meanwhile counts for nothing.
fn bytes_in(dir: &Path, except: &Path) -> u64 {
    let size = |entry: std::fs::DirEntry| match entry.metadata() {
        Ok(_) if entry.path() == except => 0,
        Ok(found) if found.is_dir() => bytes_in(&entry.path(), except),
        found => found.map_or(0, |found| found.len()),
    };
    std::fs::read_dir(dir).into_iter().flatten().flatten().map(size).sum()
}
