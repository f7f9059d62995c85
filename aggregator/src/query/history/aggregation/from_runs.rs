//! Answers from the figures of single runs.

use std::collections::BTreeSet;

use super::execution::Execution;
use super::request::{MAX_SERIES, QueryError, Source};
use super::{from_details, recent};
use crate::codec::history_block::{self, Chunk, Row, run_id};
use crate::codec::{BlockMeta, RunId};
use crate::model::{
    ByRun, DetailRow, Dimension, Family, HashMap, Routes, Run, SLOT_MS, Span, StoreError, Tier,
};
use crate::store::{RunSearch, Snapshot};

/// The runs that one query may cover.
pub(crate) const MAX_RUNS: usize = 100_000;
/// Of more runs, this many are grouped first, so that too many series are refused without loading all.
const PREVIEW_RUNS: usize = 2 * MAX_SERIES;
/// The rows of blocks that one query may read.
pub(crate) const MAX_ROWS: u64 = 50_000_000;
/// Percentiles of runs come from a finer tier than the step needs, if it has no more rows than this.
const MAX_FINER_ROWS: u64 = 2_000_000;

/// The chunks of a block that are to be read for a span.
struct Read {
    block: BlockMeta,
    chunks: Vec<Chunk>,
    are_details: bool,
    span: Span,
}

/// A run of a family whose figures go to a group.
struct Target {
    measured_index: usize,
    group: usize,
}

/// A run whose rows are wanted.
struct Member {
    family: usize,
    index: usize,
    /// The groups that it has counted in, each with whether it gave that one any CPU use.
    counted: Vec<(usize, bool)>,
}

pub(super) struct Scan {
    families: Vec<(Family, Routes<Target>)>,
    members: HashMap<u64, Member>,
    /// The group of each host whose details are wanted, by its key.
    hosts: HashMap<u64, usize>,
    reads: Vec<Read>,
    /// Each group may be one run, which has percentiles.
    with_levels: bool,
}

impl Scan {
    /// Does all that needs the database.
    pub(super) fn begin(db: Snapshot, execution: &mut Execution) -> Result<Self, QueryError> {
        let query = &execution.query;
        let is_by_run =
            query.grouping.dimensions.contains(&Dimension::Run) || query.selection.selector.run.len() == 1;
        let with_levels = query.with_levels && is_by_run;
        let mut scan = Self {
            families: Vec::new(),
            members: HashMap::default(),
            hosts: HashMap::default(),
            reads: Vec::new(),
            with_levels,
        };
        let mut wanted = scan.find_members(db, execution)?;
        let hosts = scan.families.iter().map(|(family, _)| family.runs[0].hostname.clone()).collect();
        let mut scope = recent::RunFilter { hosts, run_keys: scan.members.keys().copied().collect() };
        if execution.query.source == Source::RunsInDetail {
            scan.hosts = from_details::find_hosts(execution, &mut wanted, &mut scope);
            let span = execution.span.clone();
            from_details::each_recent(db, execution, &scope, |execution, row| {
                scan.add_details(execution, row, &span)
            })?;
        }
        for (tier, span) in execution.query.parts.clone() {
            let finest = if with_levels { execution.reader.finest_at(span.start).min(tier) } else { tier };
            for choice in Tier::ALL.into_iter().filter(|choice| (finest..=tier).contains(choice)) {
                let reads = plan_reads(db, execution, &wanted, choice, &span)?;
                if choice == tier || row_count(&reads) <= MAX_FINER_ROWS {
                    scan.reads.extend(reads);
                    break;
                }
            }
        }
        if row_count(&scan.reads) > MAX_ROWS {
            return Err(QueryError::Rows);
        }
        let span = execution.span.clone();
        let mut take = |execution: &mut Execution, _, intervals: ByRun| {
            for interval in intervals.into_values().flatten() {
                scan.add(execution, interval.run_key, &Row::Sample(interval), &span);
            }
            Ok(())
        };
        recent::each_agent_with_batches(db, execution, &span, Some(&scope), &mut take)?;
        recent::each_silent_agent(db, execution, &mut take)?;
        Ok(scan)
    }

    /// Reads the blocks. It blocks the thread.
    pub(super) fn finish(mut self, execution: &mut Execution) -> Result<(), QueryError> {
        for Read { block, chunks, are_details, span } in std::mem::take(&mut self.reads) {
            for chunks in history_block::adjacent(&chunks) {
                let Some(packed) = block.fetch(chunks, &execution.reader.service.store)? else {
                    let name = block.name.clone();
                    let listed = execution.reader.service.store.snapshot(move |db| db.is_listed(&name));
                    if !tokio::runtime::Handle::current().block_on(listed)? {
                        return Err(QueryError::ExpiredMeanwhile);
                    }
                    execution.note_damage(&block.title(), &block.span);
                    continue;
                };
                for chunk in packed {
                    let added = if are_details {
                        let rows = history_block::unpack_details(&chunk);
                        rows.map(|rows| {
                            rows.iter().for_each(|(_, row)| self.add_details(execution, row, &span))
                        })
                    } else {
                        let rows = block.unpack(&chunk);
                        rows.map(|rows| {
                            rows.iter().for_each(|((_, key), row)| self.add(execution, *key, row, &span))
                        })
                    };
                    if added.is_err() {
                        execution.note_damage(&block.title(), &block.span);
                    }
                }
            }
        }
        execution.groups.check_count(&execution.query)?;
        for (group, is_measured) in self.members.values().flat_map(|member| &member.counted) {
            let (containers, measured) = execution.groups.all[*group].containers.get_or_insert_default();
            *containers += 1;
            *measured += u32::from(*is_measured);
        }
        for group in &mut execution.groups.all {
            let is_one_run = group.containers.is_some_and(|(containers, _)| containers == 1);
            for cell in &mut group.cells {
                cell.close(execution.query.steps.step_ms, is_one_run);
                cell.sums.levels_lost = !(is_one_run && self.with_levels);
            }
        }
        Ok(())
    }

    fn find_members(
        &mut self,
        db: Snapshot,
        execution: &mut Execution,
    ) -> Result<BTreeSet<RunId>, QueryError> {
        // A run's last reading can come a little after its end.
        let during = execution.span.start - SLOT_MS..execution.span.end;
        let (since_ms, until_ms) = (Some(during.start), Some(during.end));
        let search = RunSearch {
            selection: execution.query.selection.clone(),
            since_ms,
            until_ms,
            ..Default::default()
        };
        let count = db.count_runs(&search, MAX_RUNS + 1)?;
        if count > MAX_RUNS {
            return Err(QueryError::Runs);
        }
        if count > PREVIEW_RUNS && !execution.query.grouping.dimensions.is_empty() {
            preview(db, execution, &search, &during)?;
        }
        let runs = db.find_runs(&search, MAX_RUNS)?;
        let mut wanted = BTreeSet::new();
        for family in Family::gather(db, &execution.reader.service.live, runs, &during)? {
            let mut routes = Routes::default();
            let targets = family.route(&mut routes, &execution.span.clone(), |runs| place(execution, runs));
            for (index, run) in family.runs.iter().enumerate() {
                if !family.is_steady() || targets.iter().any(|target| target.measured_index == index) {
                    wanted.insert(run_id(run));
                    self.members.insert(
                        run.key(),
                        Member { family: self.families.len(), index, counted: Vec::new() },
                    );
                }
            }
            self.families.push((family, routes));
        }
        execution.groups.check_count(&execution.query)?;
        Ok(wanted)
    }

    fn add_details(&mut self, execution: &mut Execution, row: &DetailRow, within: &Span) {
        if !within.contains(&row.time_ms) {
            return;
        }
        let (step, mut groups) = (execution.query.steps.index(row.time_ms), Vec::new());
        groups.extend(self.hosts.get(&row.key).map(|group| (*group, 1)));
        if let Some(member) = self.members.get(&row.key) {
            let (family, routes) = &mut self.families[member.family];
            let targets =
                family.route(routes, &(row.time_ms..row.time_ms + 1), |runs| place(execution, runs));
            groups.extend(
                targets.iter().filter(|it| it.measured_index == member.index).map(|it| (it.group, 0)),
            );
        }
        for (group, side) in groups {
            if let Some(cell) = execution.groups.all[group].cells.get_mut(step) {
                cell.details.get_or_insert_default()[side] += row.details;
            }
        }
    }

    fn add(&mut self, execution: &mut Execution, key: u64, row: &Row, within: &Span) {
        let Some(member) = self.members.get_mut(&key) else { return };
        let (family, routes) = &mut self.families[member.family];
        let steps = execution.query.steps;
        row.split(steps, within, |step, piece, used| {
            let (amounts, index) = (used.amounts, member.index);
            let targets = family.route(routes, &piece, |runs| place(execution, runs));
            for &Target { group, .. } in targets.iter().filter(|target| target.measured_index == index) {
                match member.counted.iter_mut().find(|(counted, _)| *counted == group) {
                    Some((_, is_measured)) => *is_measured |= amounts.cpu_ms > 0,
                    None => member.counted.push((group, amounts.cpu_ms > 0)),
                }
                let Some(cell) = execution.groups.all[group].cells.get_mut(step) else { continue };
                cell.add_run(&steps.span(step), &piece, &used);
                if self.with_levels {
                    cell.add_level(&amounts, row.grain_ms());
                }
            }
        });
    }
}

/// Refuses a query whose newest runs alone are in more groups than any step allows.
fn preview(
    db: Snapshot,
    execution: &mut Execution,
    search: &RunSearch,
    during: &Span,
) -> Result<(), QueryError> {
    let runs = db.find_runs(search, PREVIEW_RUNS)?;
    for family in Family::gather(db, &execution.reader.service.live, runs, during)? {
        family.route(&mut Routes::default(), &execution.span.clone(), |runs| place(execution, runs));
    }
    if execution.groups.all.len() > MAX_SERIES {
        execution.groups.check_count(&execution.query)
    } else {
        Ok(())
    }
}

fn place(execution: &mut Execution, family: &[&Run]) -> Vec<Target> {
    let placements = execution.query.grouping.place(&execution.query.selection, family, 0);
    let target = |placed| Target {
        group: execution.groups.position(&execution.query, &placed),
        measured_index: placed.measured_index,
    };
    placements.into_iter().map(target).collect()
}

/// A tier's data is in its own blocks, and in those of finer tiers that are yet to be rolled up.
pub(super) fn blocks_of(db: Snapshot, tier: Tier, span: &Span) -> Result<Vec<BlockMeta>, StoreError> {
    let mut blocks = Vec::new();
    for finer in Tier::ALL.into_iter().filter(|finer| *finer <= tier) {
        blocks.extend(db.blocks(finer, span)?.into_iter().filter(|block| finer == tier || !block.rolled));
    }
    Ok(blocks)
}

fn plan_reads(
    db: Snapshot,
    execution: &mut Execution,
    wanted: &BTreeSet<RunId>,
    tier: Tier,
    span: &Span,
) -> Result<Vec<Read>, StoreError> {
    let (mut reads, has_details) = (Vec::new(), execution.query.source == Source::RunsInDetail);
    for block in blocks_of(db, tier, span)? {
        if wanted.range((*block.agents.start(), 0)..=(*block.agents.end(), u64::MAX)).next().is_none() {
            continue;
        }
        let directory = db.directory(&block)?;
        for are_details in [false, true].into_iter().filter(|are_details| has_details || !are_details) {
            let listed = if are_details { history_block::detail_chunks } else { history_block::chunks };
            let Ok(mut chunks) = listed(&directory) else {
                execution.note_damage(&block.title(), &block.span);
                continue;
            };
            chunks.retain(|chunk| chunk.may_hold(wanted));
            reads.push(Read { block: block.clone(), chunks, are_details, span: span.clone() });
        }
    }
    Ok(reads)
}

fn row_count(reads: &[Read]) -> u64 {
    reads.iter().flat_map(|read| &read.chunks).map(|chunk| u64::from(chunk.rows)).sum()
}
