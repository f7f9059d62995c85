//! The part of history that is not sealed: batches, and the runs of agents that have fallen silent.

use std::collections::HashSet;
use std::sync::atomic::Ordering;

use super::execution::Execution;
use crate::model::{ByRun, Interval, Run, SLOT_MS, Span, StoreError, overlap};
use crate::store::{RunSearch, Snapshot};

/// The silent agents whose runs are looked up. Any others only lower the count of agents reporting.
const MAX_SILENT_AGENTS: usize = 1000;
/// With more runs than this, it is no quicker to find their hosts first than to read all agents' batches.
const MAX_RUNS_FOR_HOSTS: usize = 5000;

/// The only runs whose intervals a query needs.
#[derive(Default)]
pub(super) struct RunFilter {
    pub(super) hosts: HashSet<String>,
    pub(super) run_keys: crate::model::hash::HashSet<u64>,
}

/// The selected runs that may have batches, with their parents, unless that could be most runs.
pub(super) fn scope(db: Snapshot, execution: &Execution) -> Result<Option<RunFilter>, StoreError> {
    let during = overlap(&execution.span, &(db.oldest_batch_ms()?.unwrap_or(i64::MAX)..i64::MAX));
    if during.is_empty() {
        return Ok(Some(RunFilter::default()));
    }
    // A run's last reading can come a little after its end.
    let (since_ms, until_ms) = (Some(during.start - SLOT_MS), Some(during.end));
    let search =
        RunSearch { selection: execution.query.selection.clone(), since_ms, until_ms, ..Default::default() };
    if db.count_runs(&search, MAX_RUNS_FOR_HOSTS + 1)? > MAX_RUNS_FOR_HOSTS {
        return Ok(None);
    }
    let runs = db.find_runs(&search, MAX_RUNS_FOR_HOSTS)?;
    let run_keys = runs.iter().flat_map(|run| run.parent_key().into_iter().chain([run.key()])).collect();
    Ok(Some(RunFilter { hosts: runs.into_iter().map(|run| run.hostname).collect(), run_keys }))
}

/// Gives `take` the row of one agent after another, and its intervals that touch a span.
pub(super) fn each_agent_with_batches(
    db: Snapshot,
    execution: &mut Execution,
    during: &Span,
    scope: Option<&RunFilter>,
    mut take: impl FnMut(&mut Execution, i64, ByRun) -> Result<(), StoreError>,
) -> Result<(), StoreError> {
    if during.is_empty() || scope.is_some_and(|scope| scope.hosts.is_empty()) {
        return Ok(());
    }
    for sender in db.agents_with_batches()? {
        if !execution.query.selection.matches_agent(&sender.agent_id, &sender.hostname)
            || scope.is_some_and(|scope| !scope.hosts.contains(&sender.hostname))
        {
            continue;
        }
        let mut intervals = ByRun::default();
        db.batches(sender.row, 0, during, |batch| {
            if batch.intervals.is_none() {
                execution.note_damage(&batch.title(), &batch.span);
            }
            execution.reader.service.history.batches_read.fetch_add(1, Ordering::Relaxed);
            let is_needed =
                |interval: &Interval| scope.is_none_or(|scope| scope.run_keys.contains(&interval.run_key));
            for interval in batch.intervals.into_iter().flatten().filter(is_needed) {
                intervals.entry(interval.run_key).or_default().push(interval.clamp_length());
            }
            true
        })?;
        take(execution, sender.row, intervals)?;
    }
    Ok(())
}

/// What was running on a silent agent is unmeasured, which is not the same as gone.
pub(super) fn each_silent_agent(
    db: Snapshot,
    execution: &mut Execution,
    mut take: impl FnMut(&mut Execution, i64, ByRun) -> Result<(), StoreError>,
) -> Result<(), StoreError> {
    let mut silences: Vec<(i64, Span)> = execution.agent_coverage.silences().collect();
    if silences.len() > MAX_SILENT_AGENTS {
        let (count, listed) = (silences.len(), MAX_SILENT_AGENTS);
        execution.warnings.insert(format!(
            "{count} agents are silent, and what is allocated is counted on only {listed} of them."
        ));
        silences.truncate(listed);
    }
    for (agent, Span { start, end }) in silences {
        let unmeasured =
            |run_key| Interval { run_key, end_ms: end, length_ms: end - start, ..Interval::default() };
        let is_wanted = |run: &Run| run.is_live() && execution.query.selection.matches_owner(&run.record);
        let keys: Vec<u64> = match execution.reader.service.live.by_row(agent) {
            Some(known) => known
                .lock()
                .runs
                .iter()
                .filter(|(_, live)| is_wanted(&live.run))
                .map(|(key, _)| *key)
                .collect(),
            None => db.live_runs(agent)?.iter().map(Run::key).collect(),
        };
        take(execution, agent, keys.into_iter().map(|key| (key, vec![unmeasured(key)])).collect())?;
    }
    Ok(())
}
