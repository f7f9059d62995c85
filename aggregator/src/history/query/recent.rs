//! The part of history that is not sealed: batches, and the runs of agents that have fallen silent.

use std::collections::HashSet;

use super::Work;
use crate::history::time::{SLOT_MS, Span, overlap};
use crate::interval::{ByRun, Interval};
use crate::store::StoreError;
use crate::store::history::Snapshot;
use crate::store::run_search::RunSearch;

/// The silent agents whose runs are looked up. Any others only lower the count of agents reporting.
const MAX_SILENT_AGENTS: usize = 100;
/// With more runs than this, it is no quicker to find their hosts first than to read all agents' batches.
const MAX_RUNS_FOR_HOSTS: usize = 5000;

/// The hosts on which selected runs may have batches, unless that could be most.
pub(super) fn hosts(db: Snapshot, work: &Work) -> Result<Option<HashSet<String>>, StoreError> {
    let during = overlap(&work.span, &(db.oldest_batch_ms()?.unwrap_or(i64::MAX)..i64::MAX));
    if during.is_empty() {
        return Ok(Some(HashSet::new()));
    }
    // A run's last reading can come a little after its end.
    let (since_ms, until_ms) = (Some(during.start - SLOT_MS), Some(during.end));
    let search =
        RunSearch { selection: work.query.selection.clone(), since_ms, until_ms, ..Default::default() };
    if db.count_runs(&search, MAX_RUNS_FOR_HOSTS + 1)? > MAX_RUNS_FOR_HOSTS {
        return Ok(None);
    }
    Ok(Some(db.find_runs(&search, MAX_RUNS_FOR_HOSTS)?.into_iter().map(|run| run.hostname).collect()))
}

/// Gives `take` the row of one agent after another, and its intervals that touch a span.
pub(super) fn each_sender(
    db: Snapshot,
    work: &mut Work,
    during: &Span,
    hosts: Option<&HashSet<String>>,
    mut take: impl FnMut(&mut Work, i64, ByRun) -> Result<(), StoreError>,
) -> Result<(), StoreError> {
    if during.is_empty() || hosts.is_some_and(HashSet::is_empty) {
        return Ok(());
    }
    for sender in db.senders()? {
        if !work.query.selection.matches_agent(&sender.agent_id, &sender.hostname)
            || hosts.is_some_and(|hosts| !hosts.contains(&sender.hostname))
        {
            continue;
        }
        let mut intervals = ByRun::default();
        db.batches(sender.row, 0, during, |batch| {
            if batch.intervals.is_none() {
                work.note_damage(&batch.title(), &batch.span);
            }
            for interval in batch.intervals.into_iter().flatten() {
                intervals.entry(interval.run_key).or_default().push(interval.within_reach());
            }
            true
        })?;
        take(work, sender.row, intervals)?;
    }
    Ok(())
}

/// What was running on a silent agent is unmeasured, which is not the same as gone.
pub(super) fn each_silent_agent(
    db: Snapshot,
    work: &mut Work,
    mut take: impl FnMut(&mut Work, i64, ByRun) -> Result<(), StoreError>,
) -> Result<(), StoreError> {
    let silences: Vec<(i64, Span)> = work.presence.silences().take(MAX_SILENT_AGENTS).collect();
    for (agent, Span { start, end }) in silences {
        let unmeasured =
            |run_key| Interval { run_key, end_ms: end, length_ms: end - start, ..Interval::default() };
        let runs = db.live_runs(agent)?;
        take(work, agent, runs.iter().map(|run| (run.key(), vec![unmeasured(run.key())])).collect())?;
    }
    Ok(())
}
