//! Rolls blocks of samples up into minutes, and blocks of minutes into hours.

use super::CompactionRound;
use crate::codec::history_block::{self, Row, StepBlockBuilder};
use crate::codec::{BlockMeta, RunId, UnwrittenBlock};
use crate::model::{HOUR_MS, MINUTE_MS, Result, RunUse, StepSums, Tier, round_down};
use crate::store::background;

/// How long blocks of samples, and of minutes, gather before they are rolled up together.
const GATHER_MS: [i64; 2] = [30 * MINUTE_MS, 12 * HOUR_MS];
/// They gather no longer than it takes them to reach this size, so that no round takes long.
const GATHER_BYTES: [i64; 2] = [256 << 20, 1 << 30];
/// A new block takes no further source once it has this many rows.
const ROWS_AT_ONCE: usize = 300_000;

/// A run's figures for the minute or hour that starts at some time.
type Rows = Vec<((RunId, i64), RunUse)>;

impl CompactionRound {
    /// Rolls up a tier's blocks if enough have gathered, or if any would be gone by `floor_ms`.
    pub(super) async fn roll(&self, tier: Tier, floor_ms: i64) -> Result<()> {
        let Some(coarser) = tier.coarser() else { return Ok(()) };
        let mut sources = self.blocks(tier).await?;
        // A damaged block stays as it is, so that queries read what is left of it and warn of the rest.
        sources.retain(|block| !block.rolled && !self.service.history.is_damaged(&block.title()));
        let gathered_ms = self.now_ms - GATHER_MS[tier as usize];
        let is_due = |block: &BlockMeta| block.written_ms <= gathered_ms || block.newest_ms() <= floor_ms;
        let bytes: i64 = sources.iter().map(|block| block.bytes).sum();
        if bytes < GATHER_BYTES[tier as usize] && !sources.iter().any(is_due) {
            return Ok(());
        }
        // Blocks of the same agents go together, so that a run's rows end up in few blocks.
        sources.sort_by_key(|block| *block.agents.start());
        let (mut rows, mut names) = (Rows::new(), Vec::new());
        let count = sources.len();
        for (position, source) in sources.into_iter().enumerate() {
            let (round, name) = (self.clone(), source.name.clone());
            let listed = source.clone();
            let directory = self.service.store.snapshot(move |db| db.directory(&listed)).await?;
            let add =
                move || round.add_block(&source, &directory, coarser, &mut rows).map(|whole| (rows, whole));
            let is_whole;
            (rows, is_whole) = background::low_priority(add).await?;
            names.extend(is_whole.then_some(name));
            if rows.len() >= ROWS_AT_ONCE || position + 1 == count {
                let full = std::mem::take(&mut rows);
                let block =
                    self.write(background::low_priority(move || draft(coarser, &full)).await?).await?;
                self.service.store.roll(std::mem::take(&mut names), block).await?;
            }
        }
        Ok(())
    }

    /// Adds all of a block to the rows, or none of it if it is damaged. It leaves them in order.
    fn add_block(&self, source: &BlockMeta, directory: &[u8], tier: Tier, rows: &mut Rows) -> Result<bool> {
        let count_before = rows.len();
        let damaged = |rows: &mut Rows| {
            rows.truncate(count_before);
            self.service.history.note_damage(&source.title(), &source.span);
            Ok(false)
        };
        let Ok(chunks) = history_block::chunks(directory) else { return damaged(rows) };
        for chunks in history_block::adjacent(&chunks) {
            let Some(packed) = source.fetch(chunks, &self.service.store)? else { return damaged(rows) };
            for chunk in packed {
                let Ok(found) = source.unpack(&chunk) else { return damaged(rows) };
                found.chunk_by(|a, b| a.0 == b.0).for_each(|of_run| add_run(of_run, tier, rows));
            }
        }
        rows.sort_unstable_by_key(|(key, _)| *key);
        rows.dedup_by(|(key, used), (kept_key, kept)| {
            if key == kept_key {
                *kept += *used;
            }
            key == kept_key
        });
        Ok(true)
    }
}

fn add_run(found: &[(RunId, Row)], tier: Tier, rows: &mut Rows) {
    let run = found[0].0;
    let mut take = |start_ms, used| match rows.last_mut() {
        Some((key, sum)) if *key == (run, start_ms) => *sum += used,
        _ => rows.push(((run, start_ms), used)),
    };
    let mut sums = StepSums::new(tier.grain_ms());
    for (_, row) in found {
        match row {
            Row::Sample(interval) => sums.add(interval, &(0..i64::MAX), &mut take),
            Row::Step(span, used) => take(round_down(span.start, tier.grain_ms()), *used),
        }
    }
    sums.flush(take);
}

fn draft(tier: Tier, rows: &Rows) -> Result<Option<UnwrittenBlock>> {
    let mut builder = StepBlockBuilder::new(tier);
    rows.iter().try_for_each(|((run, start_ms), used)| builder.add(*run, *start_ms, used))?;
    builder.finish()
}
