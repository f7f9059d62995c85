//! Answers from the figures of single runs.

use std::collections::BTreeSet;

use super::{Refusal, Work, recent};
use crate::codec::history_block::{self, Chunk, Listing, Row, RunId, run_id};
use crate::model::error::StoreError;
use crate::model::family::{Family, Routes};
use crate::model::grouping::Dimension;
use crate::model::hash::HashMap;
use crate::model::interval::ByRun;
use crate::model::run::Run;
use crate::model::time::{SLOT_MS, Span, Tier};
use crate::query::history::answer::MAX_SERIES;
use crate::store::run_search::RunSearch;
use crate::store::snapshot::Snapshot;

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
    block: Listing,
    chunks: Vec<Chunk>,
    span: Span,
}

/// A run of a family whose figures go to a group.
struct Target {
    carrier: usize,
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
    reads: Vec<Read>,
    /// Each group may be one run, which has percentiles.
    with_levels: bool,
}

impl Scan {
    /// Does all that needs the database.
    pub(super) fn begin(db: Snapshot, work: &mut Work) -> Result<Self, Refusal> {
        let query = &work.query;
        let is_by_run =
            query.grouping.dimensions.contains(&Dimension::Run) || query.selection.selector.run.len() == 1;
        let with_levels = query.with_levels && is_by_run;
        let mut scan =
            Self { families: Vec::new(), members: HashMap::default(), reads: Vec::new(), with_levels };
        let wanted = scan.find_members(db, work)?;
        for (tier, span) in work.query.parts.clone() {
            let finest = if with_levels { work.reader.finest_at(span.start).min(tier) } else { tier };
            for choice in Tier::ALL.into_iter().filter(|choice| (finest..=tier).contains(choice)) {
                let reads = plan_reads(db, work, &wanted, choice, &span)?;
                if choice == tier || row_count(&reads) <= MAX_FINER_ROWS {
                    scan.reads.extend(reads);
                    break;
                }
            }
        }
        if row_count(&scan.reads) > MAX_ROWS {
            return Err(Refusal::Rows);
        }
        let hosts = scan.families.iter().map(|(family, _)| family.runs[0].hostname.clone()).collect();
        let scope = recent::Scope { hosts, run_keys: scan.members.keys().copied().collect() };
        let span = work.span.clone();
        let mut take = |work: &mut Work, _, intervals: ByRun| {
            for interval in intervals.into_values().flatten() {
                scan.add(work, interval.run_key, &Row::Sample(interval), &span);
            }
            Ok(())
        };
        recent::each_sender(db, work, &span, Some(&scope), &mut take)?;
        recent::each_silent_agent(db, work, &mut take)?;
        Ok(scan)
    }

    /// Reads the blocks. It blocks the thread.
    pub(super) fn finish(mut self, work: &mut Work) -> Result<(), Refusal> {
        for Read { block, chunks, span } in std::mem::take(&mut self.reads) {
            for chunks in history_block::side_by_side(&chunks) {
                let Some(packed) = block.fetch(chunks, &work.reader.service.store)? else {
                    let name = block.name.clone();
                    let listed = work.reader.service.store.snapshot(move |db| db.is_listed(&name));
                    if !tokio::runtime::Handle::current().block_on(listed)? {
                        return Err(Refusal::Overtaken);
                    }
                    work.note_damage(&block.title(), &block.span);
                    continue;
                };
                for chunk in packed {
                    match block.unpack(&chunk) {
                        Ok(rows) => rows.iter().for_each(|((_, key), row)| self.add(work, *key, row, &span)),
                        Err(_) => work.note_damage(&block.title(), &block.span),
                    }
                }
            }
        }
        work.groups.check_count(&work.query)?;
        for (group, is_measured) in self.members.values().flat_map(|member| &member.counted) {
            let (containers, measured) = work.groups.all[*group].containers.get_or_insert_default();
            *containers += 1;
            *measured += u32::from(*is_measured);
        }
        for group in &mut work.groups.all {
            let is_one_run = group.containers.is_some_and(|(containers, _)| containers == 1);
            for cell in &mut group.cells {
                cell.close(work.query.steps.step_ms, is_one_run);
                cell.sums.levels_lost = !(is_one_run && self.with_levels);
            }
        }
        Ok(())
    }

    fn find_members(&mut self, db: Snapshot, work: &mut Work) -> Result<BTreeSet<RunId>, Refusal> {
        // A run's last reading can come a little after its end.
        let during = work.span.start - SLOT_MS..work.span.end;
        let (since_ms, until_ms) = (Some(during.start), Some(during.end));
        let search =
            RunSearch { selection: work.query.selection.clone(), since_ms, until_ms, ..Default::default() };
        let count = db.count_runs(&search, MAX_RUNS + 1)?;
        if count > MAX_RUNS {
            return Err(Refusal::Runs);
        }
        if count > PREVIEW_RUNS && !work.query.grouping.dimensions.is_empty() {
            preview(db, work, &search, &during)?;
        }
        let runs = db.find_runs(&search, MAX_RUNS)?;
        let mut wanted = BTreeSet::new();
        for family in Family::gather(db, &work.reader.service.live, runs, &during)? {
            let mut routes = Routes::default();
            let targets = family.route(&mut routes, &work.span.clone(), |runs| place(work, runs));
            for (index, run) in family.runs.iter().enumerate() {
                if !family.is_steady() || targets.iter().any(|target| target.carrier == index) {
                    wanted.insert(run_id(run));
                    self.members.insert(
                        run.key(),
                        Member { family: self.families.len(), index, counted: Vec::new() },
                    );
                }
            }
            self.families.push((family, routes));
        }
        work.groups.check_count(&work.query)?;
        Ok(wanted)
    }

    fn add(&mut self, work: &mut Work, key: u64, row: &Row, within: &Span) {
        let Some(member) = self.members.get_mut(&key) else { return };
        let (family, routes) = &mut self.families[member.family];
        let steps = work.query.steps;
        row.split(steps, within, |step, piece, used| {
            let (amounts, index) = (used.amounts, member.index);
            let targets = family.route(routes, &piece, |runs| place(work, runs));
            for &Target { group, .. } in targets.iter().filter(|target| target.carrier == index) {
                match member.counted.iter_mut().find(|(counted, _)| *counted == group) {
                    Some((_, is_measured)) => *is_measured |= amounts.cpu_ms > 0,
                    None => member.counted.push((group, amounts.cpu_ms > 0)),
                }
                let Some(cell) = work.groups.all[group].cells.get_mut(step) else { continue };
                cell.add_run(&steps.span(step), &piece, &used);
                if self.with_levels {
                    cell.add_level(&amounts, row.grain_ms());
                }
            }
        });
    }
}

/// Refuses a query whose newest runs alone are in more groups than any step allows.
fn preview(db: Snapshot, work: &mut Work, search: &RunSearch, during: &Span) -> Result<(), Refusal> {
    let runs = db.find_runs(search, PREVIEW_RUNS)?;
    for family in Family::gather(db, &work.reader.service.live, runs, during)? {
        family.route(&mut Routes::default(), &work.span.clone(), |runs| place(work, runs));
    }
    if work.groups.all.len() > MAX_SERIES { work.groups.check_count(&work.query) } else { Ok(()) }
}

fn place(work: &mut Work, family: &[&Run]) -> Vec<Target> {
    let placements = work.query.grouping.place(&work.query.selection, family, 0);
    let target =
        |placed| Target { group: work.groups.position(&work.query, &placed), carrier: placed.carrier };
    placements.into_iter().map(target).collect()
}

/// A tier's data is in its own blocks, and in those of finer tiers that are yet to be rolled up.
fn plan_reads(
    db: Snapshot,
    work: &mut Work,
    wanted: &BTreeSet<RunId>,
    tier: Tier,
    span: &Span,
) -> Result<Vec<Read>, StoreError> {
    let mut reads = Vec::new();
    for finer in Tier::ALL.into_iter().filter(|finer| *finer <= tier) {
        for block in db.blocks(finer, span)?.into_iter().filter(|block| finer == tier || !block.rolled) {
            if wanted.range((*block.agents.start(), 0)..=(*block.agents.end(), u64::MAX)).next().is_none() {
                continue;
            }
            let Ok(mut chunks) = history_block::chunks(&db.directory(&block)?) else {
                work.note_damage(&block.title(), &block.span);
                continue;
            };
            chunks.retain(|chunk| chunk.may_hold(wanted));
            reads.push(Read { block, chunks, span: span.clone() });
        }
    }
    Ok(reads)
}

fn row_count(reads: &[Read]) -> u64 {
    reads.iter().flat_map(|read| &read.chunks).map(|chunk| u64::from(chunk.rows)).sum()
}
