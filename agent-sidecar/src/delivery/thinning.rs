//! What a full spool gives up. Batches keep their sequence numbers, so one that was delivered
//! meanwhile is still not counted twice.

use std::collections::{HashMap, HashSet};

use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::UsageBatch;

/// Keeps each run's first and last sample. Counters are totals, so this costs only resolution, and the details.
/// Returns the number of samples removed.
pub(super) fn thin(batches: &mut Vec<UsageBatch>) -> u64 {
    let mut counts: HashMap<u64, (u64, u64)> = HashMap::new();
    for sample in batches.iter().flat_map(|batch| &batch.samples) {
        counts.entry(sample.run_key).or_default().1 += 1;
    }
    for batch in batches.iter_mut() {
        batch.details.clear();
        batch.samples.retain(|sample| {
            let (seen, total) = counts.entry(sample.run_key).or_default();
            *seen += 1;
            *seen == 1 || seen == total
        });
    }
    remove_empty(batches);
    counts.values().map(|(_, total)| total.saturating_sub(2)).sum()
}

/// The keys of the runs that end in these batches.
pub(super) fn ended_runs(batches: &[UsageBatch]) -> HashSet<u64> {
    let records = batches.iter().flat_map(|batch| &batch.runs);
    records.filter(|run| run.end.is_some()).map(|run| run_key(&run.container_id)).collect()
}

/// Removes all trace of some runs, and returns whether there was any.
pub(super) fn drop_runs(batches: &mut Vec<UsageBatch>, keys: &HashSet<u64>) -> bool {
    let mut dropped = 0;
    for batch in batches.iter_mut() {
        dropped += batch.runs.extract_if(.., |run| keys.contains(&run_key(&run.container_id))).count();
        dropped += batch.samples.extract_if(.., |sample| keys.contains(&sample.run_key)).count();
    }
    remove_empty(batches);
    dropped > 0
}

fn remove_empty(batches: &mut Vec<UsageBatch>) {
    batches.retain(|batch| !batch.runs.is_empty() || !batch.samples.is_empty());
}
