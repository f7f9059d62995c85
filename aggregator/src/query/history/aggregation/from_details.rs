//! Finds the details that a query of runs needs.

use std::collections::BTreeSet;

use sidelight_proto::ingest::v1::RunRecord;

use super::execution::Execution;
use super::from_series::kind_of;
use super::recent::RunFilter;
use crate::codec::history_block::agent_hash;
use crate::codec::series::Kind;
use crate::codec::{RunId, detail_rows};
use crate::model::details::host_key;
use crate::model::{DetailRow, Dimension, HashMap, Result, Run};
use crate::store::Snapshot;

/// The group of each host's key, if each group is all that runs on one agent. Its rows are added to what is wanted.
pub(super) fn find_hosts(
    execution: &mut Execution,
    wanted: &mut BTreeSet<RunId>,
    scope: &mut RunFilter,
) -> HashMap<u64, usize> {
    let (query, mut groups) = (&execution.query, HashMap::default());
    let is_one_each =
        query.grouping.dimensions == [Dimension::Agent] || query.selection.selector.agent.len() == 1;
    if kind_of(&query.selection, &query.grouping) != Some(Kind::Agent) || !is_one_each {
        return groups;
    }
    for (agent_id, hostname) in execution.agent_coverage.names() {
        let record = RunRecord { agent_id: agent_id.to_owned(), ..RunRecord::default() };
        let (run, key) =
            (Run { record, hostname: hostname.to_owned(), ..Run::default() }, host_key(agent_id));
        groups.insert(key, execution.groups.position(query, &query.grouping.place_alone(&run, None)));
        wanted.insert((agent_hash(agent_id), key));
        scope.hosts.insert(run.hostname);
        scope.run_keys.insert(key);
    }
    groups
}

/// Gives `take` the rows that are not sealed yet.
pub(super) fn each_recent(
    db: Snapshot,
    execution: &mut Execution,
    scope: &RunFilter,
    mut take: impl FnMut(&mut Execution, &DetailRow),
) -> Result<()> {
    for sender in
        db.agents_with_batches()?.into_iter().filter(|sender| scope.hosts.contains(&sender.hostname))
    {
        db.batches(sender.row, 0, &execution.span.clone(), |batch| {
            match detail_rows::read(&batch.details) {
                Ok(rows) => rows.iter().for_each(|row| take(execution, row)),
                Err(_) => execution.note_damage(&batch.title(), &batch.span),
            }
            true
        })?;
    }
    Ok(())
}
