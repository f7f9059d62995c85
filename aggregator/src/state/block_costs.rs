//! Works out the costs of a block of history from its runs.

use super::live::Live;
use crate::codec::BlockMeta;
use crate::codec::history_block::{self, Chunk};
use crate::model::{CostSums, Family, HOUR_MS, HashMap, HashSet, Result, Routes, Span, Steps};
use crate::store::{Snapshot, Store};

/// So many chunks' runs are loaded together.
const CHUNKS_AT_ONCE: usize = 8;

pub(crate) struct BlockCosts<'a> {
    pub(crate) store: &'a Store,
    pub(crate) live: &'a Live,
    pub(crate) kept_labels: &'a [String],
}

impl BlockCosts<'_> {
    /// Adds the usage in some chunks of a block, as far as it lies `within` a span. False if some of it is damaged.
    /// It blocks the thread.
    pub(crate) fn add(
        &self,
        db: Snapshot,
        block: &BlockMeta,
        chunks: &[Chunk],
        within: &Span,
        sums: &mut CostSums,
    ) -> Result<bool> {
        let mut is_whole = true;
        for chunks in history_block::adjacent(chunks).flat_map(|chunks| chunks.chunks(CHUNKS_AT_ONCE)) {
            let (packed, mut rows) = (block.fetch(chunks, self.store)?, Vec::new());
            is_whole &= packed.is_some();
            for chunk in packed.into_iter().flatten() {
                is_whole &= block.unpack(&chunk).map(|found| rows.extend(found)).is_ok();
            }
            let keys: HashSet<u64> = rows.iter().map(|((_, key), _)| *key).collect();
            let families = Family::gather(db, self.live, db.runs(keys)?, &block.span)?;
            let mut families: HashMap<_, _> = families
                .into_iter()
                .map(|family| (family.runs[0].key(), (family, Routes::default())))
                .collect();
            for ((_, key), row) in rows {
                let Some((family, routes)) = families.get_mut(&key) else { continue };
                row.split(Steps::of(HOUR_MS), within, |_, piece, used| {
                    sums.add(family, routes, &piece, &used.amounts, self.kept_labels);
                });
            }
        }
        Ok(is_whole)
    }
}
