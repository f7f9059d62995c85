//! Answers for a period from the sums of accounts, however many runs it had.

use super::execution::Execution;
use super::from_runs::blocks_of;
use super::recent;
use super::request::QueryError;
use crate::codec::{BlockMeta, history_block};
use crate::model::costs::{VARYING_VALUE, is_unique};
use crate::model::{
    ByRun, Charges, Config, CostSums, Dimension, Family, Grouping, HashMap, Run, Selection, Span, Tier, hull,
    overlap, show,
};
use crate::state::block_costs::BlockCosts;
use crate::state::families;
use crate::store::Snapshot;

/// The accounts that one query may cover.
pub(crate) const MAX_ACCOUNTS: usize = 500_000;
/// The rows of blocks that it may read for each end that is not a whole hour, and for what is in no account yet.
const MAX_BLOCK_ROWS: u64 = 2_000_000;

/// Why accounts cannot give this answer, if they cannot.
pub(crate) fn fits_accounts(
    selection: &Selection,
    grouping: &Grouping,
    config: &Config,
) -> Result<(), String> {
    use Dimension::{Agent, Executor, Label, Run, Task};
    let (it, by) = (&selection.selector, &grouping.dimensions);
    if [&it.executor, &it.task, &it.run, &it.agent].iter().any(|values| !values.is_empty())
        || by.iter().any(|by| matches!(by, Agent | Executor | Run | Task))
    {
        return Err("costs go by framework, framework_name, role, app and label; for the rest, ask for usage over a period".into());
    }
    let mut values = it.label.iter().filter_map(|label| label.split_once('='));
    if let Some((key, _)) = values.find(|(_, value)| config.cost_labels.is_empty() && is_unique(value)) {
        return Err(format!(
            "costs are not kept by values that look like ids; to keep those of {key:?} from now on, add it to the aggregator's --cost-label"
        ));
    }
    let grouped = by.iter().filter_map(|by| if let Label(key) = by { Some(&key[..]) } else { None });
    let mut keys = grouped.chain(it.label.iter().filter_map(|label| label.split('=').next()));
    match keys
        .find(|key| !config.cost_labels.is_empty() && !config.cost_labels.iter().any(|kept| kept == key))
    {
        Some(key) => {
            Err(format!("costs are not kept by the label {key:?}; add it to the aggregator's --cost-label"))
        }
        None => Ok(()),
    }
}

pub(super) fn read(db: Snapshot, execution: &mut Execution) -> Result<(), QueryError> {
    let (mut charges, mut unsummed) = (HashMap::<i64, Charges>::default(), CostSums::default());
    for (tier, span) in execution.query.parts.clone() {
        if tier < Tier::Hours {
            if !add_blocks(db, execution, blocks_of(db, tier, &span)?, &span, &mut unsummed)? {
                return Err(QueryError::Rows);
            }
        } else if !db.add_charges(&span, MAX_ACCOUNTS, &mut charges)? {
            return Err(QueryError::Accounts);
        } else {
            add_uncosted(db, execution, &span, &mut unsummed)?;
        }
    }
    // A large cluster has too many batches for one call, so its periods end where they begin.
    if !execution.reader.service.live.is_large() {
        let span = execution.span.clone();
        recent::each_agent_with_batches(db, execution, &span, None, |execution, agent, intervals: ByRun| {
            let service = &execution.reader.service;
            let runs = families::runs_of(db, &service.live, agent, &intervals)?;
            for family in Family::gather(db, &service.live, runs, &span)? {
                unsummed.add_intervals(&family, &intervals, &span, &service.config.cost_labels);
            }
            Ok(())
        })?;
    } else if let Some(oldest_ms) = db.oldest_batch_ms()? {
        let unsealed =
            oldest_ms.max(execution.span.start)..execution.span.end.min(execution.reader.horizon_ms);
        if !unsealed.is_empty() {
            execution.warnings.insert(format!(
                "Some usage since {} is not sealed yet, and is left out. Ask again later.",
                show(unsealed.start)
            ));
            execution.agent_coverage.damaged.push(unsealed);
        }
    }
    unsummed.hours.iter().for_each(|((_, id), more)| *charges.entry(*id).or_default() += *more);
    let ids: Vec<i64> = charges.keys().copied().collect();
    db.accounts(&ids, |id, run| charges.remove(&id).into_iter().for_each(|it| add(execution, &run, it)))?;
    for (id, account) in unsummed.accounts {
        if let Some(charges) = charges.remove(&id) {
            let name = db.framework_name(&account.framework_id)?;
            add(execution, &account.placeholder(name), charges);
        }
    }
    for group in execution.groups.all.iter_mut().take(execution.query.max_groups) {
        group.cells[0].sums.amounts = group.charges.amounts();
    }
    if execution.groups.all.iter().any(|group| group.key.labels.values().any(|value| value == VARYING_VALUE))
    {
        execution.warnings.insert(format!(
            "Values that look like ids are grouped as {VARYING_VALUE}. To keep them from now on, name their label in the aggregator's --cost-label."
        ));
    }
    execution.groups.check_count(&execution.query)
}

fn add(execution: &mut Execution, account: &Run, charges: Charges) {
    execution.all_charges += charges;
    if let Some(placed) = execution.query.grouping.place(&execution.query.selection, &[account], 0).pop() {
        let position = execution.groups.position(&execution.query, &placed);
        execution.groups.all[position].charges += charges;
    }
}

/// Adds what an earlier release has sealed and compaction has yet to take, or else says that it is missing.
fn add_uncosted(
    db: Snapshot,
    execution: &mut Execution,
    span: &Span,
    sums: &mut CostSums,
) -> Result<(), QueryError> {
    let blocks = db.uncosted_blocks(span)?;
    let Some(lacking) = blocks.iter().map(|block| overlap(&block.span, span)).reduce(|a, b| hull(&a, &b))
    else {
        return Ok(());
    };
    let count = blocks.len();
    if !add_blocks(db, execution, blocks, span, sums)? {
        execution.warnings.insert(format!(
            "{count} blocks of history from {} to {} were stored by an earlier release, and are left out until they have been added up. Ask again later.",
            show(lacking.start),
            show(lacking.end)
        ));
        execution.agent_coverage.damaged.push(lacking);
    }
    Ok(())
}

/// False, with nothing added, if they have too many rows.
fn add_blocks(
    db: Snapshot,
    execution: &mut Execution,
    blocks: Vec<BlockMeta>,
    within: &Span,
    sums: &mut CostSums,
) -> Result<bool, QueryError> {
    let (mut reads, mut rows) = (Vec::new(), 0);
    for block in blocks {
        let chunks = history_block::chunks(&db.directory(&block)?).ok();
        rows += chunks.iter().flatten().map(|chunk| u64::from(chunk.rows)).sum::<u64>();
        if rows > MAX_BLOCK_ROWS {
            return Ok(false);
        }
        reads.push((block, chunks));
    }
    let service = execution.reader.service.clone();
    let costs =
        BlockCosts { store: &service.store, live: &service.live, kept_labels: &service.config.cost_labels };
    for (block, chunks) in reads {
        if !chunks.map_or(Ok(false), |chunks| costs.add(db, &block, &chunks, within, sums))? {
            execution.note_damage(&block.title(), &block.span);
        }
    }
    Ok(true)
}
