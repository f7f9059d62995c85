//! Adds to the accounts what was sealed without costs, by an earlier release.

use std::time::{Duration, Instant};

use super::{ALL_TIME, CompactionRound};
use crate::codec::history_block;
use crate::model::{CostSums, Result};
use crate::state::block_costs::BlockCosts;

/// A round takes no further block after this long, so that sealing goes on.
const LONGEST: Duration = Duration::from_secs(20);

impl CompactionRound {
    /// Those of finer tiers come first, as they expire first.
    pub(super) async fn add_missing_costs(&self) -> Result<()> {
        let (store, began) = (&self.service.store, Instant::now());
        let blocks = store.snapshot(|db| db.uncosted_blocks(&ALL_TIME)).await?;
        let sound = blocks.into_iter().filter(|block| !self.service.history.is_damaged(&block.title()));
        for block in sound.take_while(|_| began.elapsed() < LONGEST) {
            let (service, name) = (self.service.clone(), block.name.clone());
            let sums = store.background_snapshot(move |db| {
                let costs = BlockCosts {
                    store: &service.store,
                    live: &service.live,
                    kept_labels: &service.config.cost_labels,
                };
                let mut sums = CostSums::default();
                let is_whole = match history_block::chunks(&db.directory(&block)?) {
                    Ok(chunks) => costs.add(db, &block, &chunks, &(0..i64::MAX), &mut sums)?,
                    Err(_) => false,
                };
                if !is_whole {
                    service.history.note_damage(&block.title(), &block.span);
                }
                Ok(is_whole.then_some(sums))
            });
            // A damaged block stays as it is, so that questions read what is left of it and warn of the rest.
            if let Some(sums) = sums.await? {
                store.add_costs(name, sums).await?;
            }
        }
        Ok(())
    }
}
