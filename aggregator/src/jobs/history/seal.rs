//! Turns batches into blocks of samples, additions to series, and costs.

use super::{ALL_TIME, CompactionRound};
use crate::codec::history_block::{DetailBlockBuilder, SampleBlockBuilder, agent_hash, run_id};
use crate::codec::series::Kind;
use crate::codec::{Additions, detail_rows};
use crate::model::{
    ByRun, CostSums, Family, HashMap, Interval, MAX_WINDOW_MS, MINUTE_MS, Result, SLOT_MS, Span, Tier, hull,
};
use crate::state::families;
use crate::store::history::{AgentWithBatches, SealedBatches};
use crate::store::{Snapshot, background};

/// Batches stay this long, as a restart refills the live window from them. By then the tasks of
/// nearly all runs are known, so their usage goes to the right app.
const UNSEALED_MS: i64 = MAX_WINDOW_MS + 10_000;
/// A batch from further ahead than this is not waited for.
const MAX_AHEAD_MS: i64 = 10 * MINUTE_MS;
/// One sealing stops after about this many samples, and unpacks about this many at a time. That
/// bounds its memory.
const SAMPLES_AT_ONCE: i64 = 4_000_000;
const UNPACKED_AT_ONCE: i64 = 100_000;
/// A long snapshot would keep the database from emptying its log.
const SAMPLES_PER_SNAPSHOT: i64 = 250_000;
/// A slot of a long interval takes as much memory as this many samples.
const SAMPLES_PER_SLOT: i64 = 10;

/// What one transaction seals.
struct Sealing {
    batches: Vec<SealedBatches>,
    samples: SampleBlockBuilder,
    details: DetailBlockBuilder,
    additions: Additions,
    costs: CostSums,
    weight: i64,
    bytes: i64,
}

impl CompactionRound {
    /// Gives the size of the batches that it has sealed.
    pub(crate) async fn seal(&self) -> Result<i64> {
        self.service.store.flush_silent_agents(self.now_ms - UNSEALED_MS).await?;
        let mut agents_with_batches = self.service.store.snapshot(|db| db.agents_with_batches()).await?;
        // In the order of a block's rows, so that each block holds a narrow range of agents.
        agents_with_batches.sort_by_cached_key(|sender| std::cmp::Reverse(agent_hash(&sender.agent_id)));
        let mut sealed_bytes = 0;
        while !agents_with_batches.is_empty() {
            let (samples, additions) = (SampleBlockBuilder::new(Tier::Samples), Additions::default());
            let (details, costs) = (DetailBlockBuilder::new(Tier::Samples), CostSums::default());
            let mut sealing =
                Sealing { batches: Vec::new(), samples, details, additions, costs, weight: 0, bytes: 0 };
            while !agents_with_batches.is_empty() && sealing.weight < SAMPLES_AT_ONCE {
                let (round, most) = (self.clone(), sealing.weight + SAMPLES_PER_SNAPSHOT);
                let take = self.service.store.background_snapshot(move |db| {
                    while let Some(sender) = agents_with_batches.last().filter(|_| sealing.weight < most) {
                        if round.take_batches(db, sender, &mut sealing)? {
                            agents_with_batches.pop();
                        }
                    }
                    Ok((agents_with_batches, sealing))
                });
                (agents_with_batches, sealing) = take.await?;
            }
            let Sealing { batches, samples, details, additions, costs, bytes, .. } = sealing;
            sealed_bytes += bytes;
            if !batches.is_empty() {
                let (draft, additions) =
                    background::low_priority(|| Ok((samples.finish(details)?, additions.pack()?))).await?;
                self.service.store.seal(batches, self.write(draft).await?, additions, costs).await?;
            }
        }
        Ok(sealed_bytes)
    }

    /// Adds an agent's next batches that are ready. False if there may be more.
    fn take_batches(&self, db: Snapshot, sender: &AgentWithBatches, sealing: &mut Sealing) -> Result<bool> {
        let recent = self.now_ms - UNSEALED_MS..self.now_ms + MAX_AHEAD_MS;
        let after_id = sealing.batches.last().filter(|it| it.agent == sender.row).map_or(0, |it| it.last_id);
        let mut taken = SealedBatches { agent: sender.row, last_id: after_id, count: 0 };
        let (mut by_run, mut details, mut weight) = (ByRun::default(), Vec::new(), 0);
        let mut during: Option<Span> = None;
        db.batches(sender.row, after_id, &ALL_TIME, |batch| {
            if batch.id > sender.summed_batch || recent.contains(&batch.span.end) {
                return false;
            }
            if detail_rows::read(&batch.details).map(|rows| details.extend(rows)).is_err()
                || batch.intervals.is_none()
            {
                self.service.history.note_damage(&batch.title(), &batch.span);
            }
            (taken.last_id, taken.count) = (batch.id, taken.count + 1);
            sealing.bytes += batch.bytes as i64;
            during = Some(hull(during.as_ref().unwrap_or(&batch.span), &batch.span));
            for interval in batch.intervals.into_iter().flatten().map(Interval::clamp_length) {
                weight += 1 + interval.length_ms / SLOT_MS * SAMPLES_PER_SLOT;
                by_run.entry(interval.run_key).or_insert_with(|| Vec::with_capacity(16)).push(interval);
            }
            weight < UNPACKED_AT_ONCE
        })?;
        let Some(during) = during else { return Ok(true) };
        let mut runs = families::runs_of(db, &self.service.live, sender.row, &by_run)?;
        runs.sort_by_cached_key(run_id);
        for id in runs.iter().map(run_id) {
            by_run[&id.1].iter().try_for_each(|interval| sealing.samples.add(id, interval))?;
        }
        details.sort_by_key(|row| row.key);
        let agents: HashMap<u64, u32> = runs.iter().map(run_id).map(|(agent, key)| (key, agent)).collect();
        for row in &details {
            sealing
                .details
                .add(agents.get(&row.key).copied().unwrap_or_else(|| agent_hash(&sender.agent_id)), row)?;
        }
        for family in Family::gather(db, &self.service.live, runs, &during)? {
            sealing.additions.add(&family, &by_run, &Kind::SUMMED_AT_SEALING, &(0..i64::MAX));
            sealing.costs.add_intervals(&family, &by_run, &(0..i64::MAX), &self.service.config.cost_labels);
        }
        sealing.batches.push(taken);
        sealing.weight += weight;
        Ok(weight < UNPACKED_AT_ONCE)
    }
}
