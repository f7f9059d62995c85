//! Finds runs' relatives, in memory and in the store.

use std::collections::{HashMap, HashSet};

use sidelight_proto::ingest::v1::RunKind;

use super::live::Live;
use crate::model::{ByRun, Family, Run, Span, StoreError};
use crate::store::Snapshot;

/// The runs that an agent's intervals are of. Memory has most, which spares the database.
pub(crate) fn runs_of(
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
    pub(crate) fn gather(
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
                families.extend(runs.into_iter().map(|orphan| Self::with_live_counters(vec![orphan], live)));
                continue;
            }
            if runs[0].record.kind() != RunKind::Command {
                let known: HashSet<u64> = runs.iter().map(Run::key).collect();
                runs.extend(
                    db.nested_runs(head, during)?.into_iter().filter(|run| !known.contains(&run.key())),
                );
            }
            families.push(Self::with_live_counters(runs, live));
        }
        Ok(families)
    }

    fn with_live_counters(mut runs: Vec<Run>, live: &Live) -> Self {
        // The store learns only now and then that a new nested run has counters of its own.
        for run in runs.iter_mut().skip(1).filter(|run| run.is_live() && run.lifetime.cpu_nanos.is_none()) {
            let agent = live.by_id(&run.record.agent_id);
            run.lifetime.cpu_nanos =
                agent.and_then(|agent| agent.lock().runs.get(&run.key())?.run.lifetime.cpu_nanos);
        }
        Self::new(runs)
    }
}
