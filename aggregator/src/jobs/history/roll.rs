//! Rolls blocks of samples up into minutes, and blocks of minutes into hours.

use std::ops::AddAssign;

use super::CompactionRound;
use crate::codec::history_block::{self, Chunk, DetailBlockBuilder, Row, StepBlockBuilder};
use crate::codec::packing::Damaged;
use crate::codec::{BlockMeta, RunId, UnwrittenBlock};
use crate::model::{DetailRow, Details, HOUR_MS, MINUTE_MS, Result, RunUse, StepSums, Tier, round_down};
use crate::store::background;

/// How long blocks of samples, and of minutes, gather before they are rolled up together.
const GATHER_MS: [i64; 2] = [30 * MINUTE_MS, 12 * HOUR_MS];
/// They gather no longer than it takes them to reach this size, so that no round takes long.
const GATHER_BYTES: [i64; 2] = [256 << 20, 1 << 30];
/// A new block takes no further source once it has this many rows.
const ROWS_AT_ONCE: usize = 300_000;

/// Runs' figures for the minute or hour that starts at some time.
type Rows<T> = Vec<((RunId, i64), T)>;

#[derive(Default)]
struct Rollup {
    usage: Rows<RunUse>,
    details: Rows<Details>,
}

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
        let (mut rows, mut names) = (Rollup::default(), Vec::new());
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
            if rows.usage.len() + rows.details.len() >= ROWS_AT_ONCE || position + 1 == count {
                let full = std::mem::take(&mut rows);
                let block =
                    self.write(background::low_priority(move || draft(coarser, &full)).await?).await?;
                self.service.store.roll(std::mem::take(&mut names), block).await?;
            }
        }
        Ok(())
    }

    /// Adds all of a block to the rows, or none of it if it is damaged. It leaves them in order.
    fn add_block(&self, source: &BlockMeta, directory: &[u8], tier: Tier, rows: &mut Rollup) -> Result<bool> {
        let counts_before = (rows.usage.len(), rows.details.len());
        let add_usage = |chunk: &[u8]| {
            source
                .unpack(chunk)?
                .chunk_by(|a, b| a.0 == b.0)
                .for_each(|of_run| add_run(of_run, tier, &mut rows.usage));
            Ok(())
        };
        let add_details = |chunk: &[u8]| {
            for (agent, row) in history_block::unpack_details(chunk)? {
                add(
                    &mut rows.details,
                    ((agent, row.key), round_down(row.time_ms, tier.grain_ms())),
                    row.details,
                );
            }
            Ok(())
        };
        let is_whole = self.read_chunks(source, history_block::chunks(directory), add_usage)?
            && self.read_chunks(source, history_block::detail_chunks(directory), add_details)?;
        if !is_whole {
            rows.usage.truncate(counts_before.0);
            rows.details.truncate(counts_before.1);
            self.service.history.note_damage(&source.title(), &source.span);
        }
        put_in_order(&mut rows.usage);
        put_in_order(&mut rows.details);
        Ok(is_whole)
    }

    /// False at the first damage.
    fn read_chunks(
        &self,
        source: &BlockMeta,
        chunks: Result<Vec<Chunk>, Damaged>,
        mut take: impl FnMut(&[u8]) -> Result<(), Damaged>,
    ) -> Result<bool> {
        let Ok(chunks) = chunks else { return Ok(false) };
        for chunks in history_block::adjacent(&chunks) {
            if source
                .fetch(chunks, &self.service.store)?
                .is_none_or(|packed| packed.iter().any(|it| take(it).is_err()))
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn add<T: AddAssign>(rows: &mut Rows<T>, key: (RunId, i64), more: T) {
    match rows.last_mut() {
        Some((last, sum)) if *last == key => *sum += more,
        _ => rows.push((key, more)),
    }
}

fn put_in_order<T: AddAssign + Copy>(rows: &mut Rows<T>) {
    rows.sort_by_cached_key(|(key, _)| *key);
    rows.dedup_by(|(key, more), (kept_key, kept)| {
        if key == kept_key {
            *kept += *more;
        }
        key == kept_key
    });
}

fn add_run(found: &[(RunId, Row)], tier: Tier, rows: &mut Rows<RunUse>) {
    let run = found[0].0;
    let mut take = |start_ms, used| add(rows, (run, start_ms), used);
    let mut sums = StepSums::new(tier.grain_ms());
    for (_, row) in found {
        match row {
            Row::Sample(interval) => sums.add(interval, &(0..i64::MAX), &mut take),
            Row::Step(span, used) => take(round_down(span.start, tier.grain_ms()), *used),
        }
    }
    sums.flush(take);
}

fn draft(tier: Tier, rows: &Rollup) -> Result<Option<UnwrittenBlock>> {
    let (mut usage, mut builder) = (StepBlockBuilder::new(tier), DetailBlockBuilder::new(tier));
    rows.usage.iter().try_for_each(|((run, start_ms), used)| usage.add(*run, *start_ms, used))?;
    for &(((agent, key), time_ms), details) in &rows.details {
        builder.add(agent, &DetailRow { key, time_ms, details })?;
    }
    usage.finish(builder)
}
