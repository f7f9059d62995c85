//! The part of history that is not sealed: batches, and the runs of agents that have fallen silent.

use std::collections::HashSet;
use std::sync::atomic::Ordering;

use super::Work;
use crate::model::error::StoreError;
use crate::model::interval::{ByRun, Interval};
use crate::model::time::{SLOT_MS, Span, overlap};
use crate::store::run_search::RunSearch;
use crate::store::snapshot::Snapshot;

/// The silent agents whose runs are looked up. Any others only lower the count of agents reporting.
const MAX_SILENT_AGENTS: usize = 1000;
/// With more runs than this, it is no quicker to find their hosts first than to read all agents' batches.
const MAX_RUNS_FOR_HOSTS: usize = 5000;

/// The only runs whose intervals a query needs.
#[derive(Default)]
pub(super) struct Scope {
    pub(super) hosts: HashSet<String>,
    pub(super) run_keys: crate::model::hash::HashSet<u64>,
}

/// The selected runs that may have batches, with their parents, unless that could be most runs.
pub(super) fn scope(db: Snapshot, work: &Work) -> Result<Option<Scope>, StoreError> {
    let during = overlap(&work.span, &(db.oldest_batch_ms()?.unwrap_or(i64::MAX)..i64::MAX));
    if during.is_empty() {
        return Ok(Some(Scope::default()));
    }
    // A run's last reading can come a little after its end.
    let (since_ms, until_ms) = (Some(during.start - SLOT_MS), Some(during.end));
    let search =
        RunSearch { selection: work.query.selection.clone(), since_ms, until_ms, ..Default::default() };
    if db.count_runs(&search, MAX_RUNS_FOR_HOSTS + 1)? > MAX_RUNS_FOR_HOSTS {
        return Ok(None);
    }
    let runs = db.find_runs(&search, MAX_RUNS_FOR_HOSTS)?;
    let run_keys = runs.iter().flat_map(|run| run.parent_key().into_iter().chain([run.key()])).collect();
    Ok(Some(Scope { hosts: runs.into_iter().map(|run| run.hostname).collect(), run_keys }))
}

/// Gives `take` the row of one agent after another, and its intervals that touch a span.
pub(super) fn each_sender(
    db: Snapshot,
    work: &mut Work,
    during: &Span,
    scope: Option<&Scope>,
    mut take: impl FnMut(&mut Work, i64, ByRun) -> Result<(), StoreError>,
) -> Result<(), StoreError> {
    if during.is_empty() || scope.is_some_and(|scope| scope.hosts.is_empty()) {
        return Ok(());
    }
    for sender in db.senders()? {
        if !work.query.selection.matches_agent(&sender.agent_id, &sender.hostname)
            || scope.is_some_and(|scope| !scope.hosts.contains(&sender.hostname))
        {
            continue;
        }
        let mut intervals = ByRun::default();
        db.batches(sender.row, 0, during, |batch| {
            if batch.intervals.is_none() {
                work.note_damage(&batch.title(), &batch.span);
            }
            work.reader.service.history.batches_read.fetch_add(1, Ordering::Relaxed);
            let is_needed =
                |interval: &Interval| scope.is_none_or(|scope| scope.run_keys.contains(&interval.run_key));
            for interval in batch.intervals.into_iter().flatten().filter(is_needed) {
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
    let mut silences: Vec<(i64, Span)> = work.presence.silences().collect();
    if silences.len() > MAX_SILENT_AGENTS {
        let (count, listed) = (silences.len(), MAX_SILENT_AGENTS);
        work.warnings.insert(format!(
            "{count} agents are silent, and what is allocated is counted on only {listed} of them."
        ));
        silences.truncate(listed);
    }
    for (agent, Span { start, end }) in silences {
        let unmeasured =
            |run_key| Interval { run_key, end_ms: end, length_ms: end - start, ..Interval::default() };
        let runs = db.live_runs(agent)?;
        take(work, agent, runs.iter().map(|run| (run.key(), vec![unmeasured(run.key())])).collect())?;
    }
    Ok(())
}
