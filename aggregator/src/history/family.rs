//! A top-level run with the runs nested in it, and which of its tasks ran when.

use std::collections::{HashMap, HashSet};

use sidelight_proto::ingest::v1::{RunKind, TaskRecord};

use super::time::Span;
use crate::interval::ByRun;
use crate::live::Live;
use crate::run::Run;
use crate::store::StoreError;
use crate::store::history::Snapshot;

/// A task that starts or ends within this time of its container stands for that end of it too.
const MARGIN_MS: i64 = 10_000;

pub(super) struct Family {
    /// The top-level run comes first.
    pub(super) runs: Vec<Run>,
    /// When each task of each run ran. Empty if they all stand for the container's whole life.
    task_spans: Vec<Span>,
}

/// Where a family's figures go, for as long as the same tasks run.
pub(super) struct Routes<T> {
    running: Option<Vec<bool>>,
    targets: Vec<T>,
}

impl<T> Default for Routes<T> {
    fn default() -> Self {
        Self { running: None, targets: Vec::new() }
    }
}

/// The runs that an agent's intervals are of. Memory has most, which spares the database.
pub(super) fn runs_of(
    db: Snapshot,
    live: &Live,
    agent: i64,
    intervals: &ByRun,
) -> Result<Vec<Run>, StoreError> {
    let (mut runs, mut missing) = (Vec::with_capacity(intervals.len()), Vec::new());
    let agent = live.by_row(agent);
    let agent = agent.as_ref().map(|agent| agent.lock());
    for key in intervals.keys() {
        match agent.as_ref().and_then(|agent| agent.runs.get(key)) {
            Some(live) => runs.push(live.run.clone()),
            None => missing.push(*key),
        }
    }
    drop(agent);
    runs.extend(db.runs(missing)?);
    Ok(runs)
}

impl Family {
    /// The families of some runs, with those of their relatives that ran `during` a span.
    pub(super) fn gather(
        db: Snapshot,
        live: &Live,
        runs: Vec<Run>,
        during: &Span,
    ) -> Result<Vec<Self>, StoreError> {
        let mut by_head: HashMap<u64, Vec<Run>> = HashMap::new();
        for run in runs {
            by_head.entry(run.parent_key().unwrap_or_else(|| run.key())).or_default().push(run);
        }
        let mut families = Vec::with_capacity(by_head.len());
        for (head, mut runs) in by_head {
            if runs.iter().all(Run::is_nested) {
                runs.extend(db.runs([head])?);
            }
            runs.sort_by_key(Run::is_nested);
            if runs[0].is_nested() {
                families.extend(runs.into_iter().map(|orphan| Self::new(vec![orphan], live)));
                continue;
            }
            if runs[0].record.kind() != RunKind::Command {
                let known: HashSet<u64> = runs.iter().map(Run::key).collect();
                runs.extend(
                    db.nested_runs(head, during)?.into_iter().filter(|run| !known.contains(&run.key())),
                );
            }
            families.push(Self::new(runs, live));
        }
        Ok(families)
    }

    fn new(mut runs: Vec<Run>, live: &Live) -> Self {
        // The store learns only now and then that a new nested run has counters of its own.
        for run in runs.iter_mut().skip(1).filter(|run| run.is_live() && run.tally.cpu_nanos.is_none()) {
            let agent = live.by_id(&run.record.agent_id);
            run.tally.cpu_nanos =
                agent.and_then(|agent| agent.lock().runs.get(&run.key())?.run.tally.cpu_nanos);
        }
        let mut task_spans = Vec::new();
        for (index, run) in runs.iter().enumerate() {
            let carrier = if run.tally.cpu_nanos.is_some() { index } else { 0 };
            task_spans.extend(run.record.tasks.iter().map(|task| task_span(task, &runs[carrier])));
        }
        if task_spans.iter().all(|span| *span == (0..i64::MAX)) {
            task_spans.clear();
        }
        Self { runs, task_spans }
    }

    /// Whether its figures go to the same groups at all times.
    pub(super) fn is_steady(&self) -> bool {
        self.task_spans.is_empty()
    }

    /// What `place` makes of the family with only the tasks that ran `during` a span.
    pub(super) fn route<'r, T>(
        &self,
        routes: &'r mut Routes<T>,
        during: &Span,
        place: impl FnOnce(&[&Run]) -> Vec<T>,
    ) -> &'r [T] {
        let running =
            || self.task_spans.iter().map(|task| task.start < during.end && during.start < task.end);
        if !routes.running.as_ref().is_some_and(|before| running().eq(before.iter().copied())) {
            routes.running = Some(running().collect());
            routes.targets = if running().all(|ran| ran) {
                place(&self.runs.iter().collect::<Vec<_>>())
            } else {
                let (mut runs, mut running) = (self.runs.clone(), running());
                runs.iter_mut().for_each(|run| run.record.tasks.retain(|_| running.next() == Some(true)));
                place(&runs.iter().collect::<Vec<_>>())
            };
        }
        &routes.targets
    }
}

fn task_span(task: &TaskRecord, carrier: &Run) -> Span {
    if matches!(carrier.record.kind(), RunKind::Command | RunKind::Nested) {
        return 0..i64::MAX;
    }
    let is_first = task.started_at_ms <= carrier.record.started_at_ms + MARGIN_MS;
    let is_last =
        task.ended_at_ms == 0 || carrier.ended_at_ms().is_some_and(|ms| ms <= task.ended_at_ms + MARGIN_MS);
    (if is_first { 0 } else { task.started_at_ms })..(if is_last { i64::MAX } else { task.ended_at_ms })
}
