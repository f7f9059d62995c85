//! Current usage, from memory.

use std::sync::Arc;

use sidelight_proto::ingest::run_key;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{Coverage, UsageRow};

use super::page::{Groups, Page, Usage};
use super::unreported::Unreported;
use crate::model::{
    CallError, Caller, Dimension, GroupId, Grouping, HashMap, HashSet, Placement, Run, Selection,
};
use crate::query::Queries;
use crate::state::cluster::holds_nothing;
use crate::state::live::Wanted;
use crate::state::usage_cache::{Part, Round};
use crate::state::usage_sums::{Figures, Total};
use crate::state::{Agent, LiveRun, Sums};
use crate::store::offload;

/// Merging more parts than this would hold up the other calls on its thread.
const MAX_INLINE_PARTS: usize = 500;

/// What the selected runs use in the window that ends at each agent's newest sample, with every row.
pub(crate) async fn current(
    service: &Arc<Queries>,
    selection: Selection,
    grouping: Grouping,
    window_ms: i64,
) -> Result<Usage, CallError> {
    current_page(service, &Caller::unlimited(), selection, grouping, window_ms, Page::default()).await
}

/// Like [`current`], for one page. The caller must drop any rows from before its cursor.
pub(super) async fn current_page(
    service: &Arc<Queries>,
    caller: &Caller,
    selection: Selection,
    grouping: Grouping,
    window_ms: i64,
    page: Page,
) -> Result<Usage, CallError> {
    let round = service.usage_cache.answering(&selection, &grouping, window_ms);
    let agent_keys = selection.selector.agent.iter().map(|agent| run_key(agent)).collect();
    let (wanted, groups) = ([false, true].map(|it| Wanted::of(&selection, it)), Groups::new(page));
    let mut table = Table { selection, grouping, window_ms, agent_keys, wanted, groups, ..Table::default() };
    if let Some(round) = round {
        let (is_quick, service) = (round.parts(&table.grouping).len() <= MAX_INLINE_PARTS, service.clone());
        let merge = move || {
            table.fill(&service, |table| table.add_round(&round));
            table.into_usage(&service)
        };
        return Ok(if is_quick { merge() } else { offload(merge).await? });
    }
    let (permit, service) = (service.limits.scans.acquire(caller).await?, service.clone());
    let gather = move || {
        let _permit = permit;
        table.fill(&service, |table| {
            service.live.agents().iter().for_each(|agent| table.add_agent(&agent.lock()))
        });
        table.into_usage(&service)
    };
    Ok(offload(gather).await?)
}

#[derive(Default)]
struct Table {
    selection: Selection,
    grouping: Grouping,
    window_ms: i64,
    now_ms: i64,
    groups: Groups,
    /// With no agent reporting, finding nothing does not mean that nothing runs.
    is_blind: bool,
    total: Total,
    unreported: Unreported,
    coverage: Coverage,
    /// The hashes of the selector's agents.
    agent_keys: HashSet<u64>,
    /// What the runs of an agent must have, if it is not selected and if it is.
    wanted: [Wanted; 2],
    /// Whether each owner that has been met is selected, by its hash.
    owners: HashMap<u64, bool>,
}

impl Table {
    fn fill(&mut self, service: &Queries, add_runs: impl Fn(&mut Self)) {
        let unreported = Unreported::new(service, &self.selection, &self.grouping);
        loop {
            (self.total, self.coverage, self.now_ms) = (Total::default(), Coverage::default(), now_ms());
            self.unreported = unreported.clone();
            add_runs(self);
            self.is_blind = self.coverage.agents_reporting == 0 && self.groups.count() == 0;
            self.add_unreported();
            if !self.groups.begin_second_pass() {
                return;
            }
        }
    }

    fn add_round(&mut self, round: &Round) {
        self.coverage.agents_expected = round.agents.len() as u32;
        self.coverage.agents_reporting = round.agents_reporting;
        for Part { run, total, .. } in
            round.by_owner.all.iter().filter(|part| self.selection.matches_owner(&part.run.record))
        {
            self.total.merge(total);
            self.unreported.subtract(&run.record.framework_id, total.sums.allocation());
        }
        for Part { run, total, is_shared } in round.parts(&self.grouping) {
            if let Some(placed) = self.grouping.place(&self.selection, &[run], 0).pop() {
                self.groups.add(&self.grouping, &Placement { shared: *is_shared, ..placed }, &total.sums);
            }
        }
    }

    fn add_agent(&mut self, agent: &Agent) {
        let is_selected = self.selection.matches_agent(&agent.agent_id, &agent.hostname);
        if is_selected {
            self.coverage.agents_expected += 1;
            self.coverage.agents_reporting += u32::from(agent.is_reporting(self.now_ms));
        }
        if agent.may_have(&self.wanted[usize::from(is_selected)])
            && agent.runs.values().any(|live| self.may_select(live, is_selected))
        {
            let until_ms = agent.window_end_ms();
            agent.for_each_family(|family, runs| {
                if family.iter().any(|live| self.may_select(live, is_selected)) {
                    self.add_family(family, runs, agent, until_ms);
                }
            });
        }
    }

    /// Rules most runs out by their hashes. Reading their names costs several times as much.
    fn may_select(&mut self, live: &LiveRun, is_on_selected_agent: bool) -> bool {
        (is_on_selected_agent || self.agent_keys.contains(&live.agent_key))
            && *self
                .owners
                .entry(live.owner_hash)
                .or_insert_with(|| self.selection.matches_owner(&live.run.record))
    }

    fn add_family(&mut self, family: &[&LiveRun], runs: &[&Run], agent: &Agent, until_ms: i64) {
        let placements = self.grouping.place(&self.selection, runs, until_ms - self.window_ms);
        let has_parent = placements.iter().any(|placed| placed.measured_index == 0);
        // With no task selected, the total has the executor's own share too, which no task's row has.
        let is_whole =
            has_parent || (!self.selection.needs_task() && self.selection.matches_run_fields(runs[0]));
        let mut counted =
            if is_whole { vec![0] } else { placements.iter().map(|placed| placed.measured_index).collect() };
        counted.sort_unstable();
        counted.dedup();
        let (window_ms, now_ms) = (self.window_ms, self.now_ms);
        let figures =
            |measured_index: usize| Figures::of(family[measured_index], agent, window_ms, until_ms, now_ms);
        for figures in counted.into_iter().filter_map(figures) {
            self.total.add(&figures, agent);
            self.unreported.subtract(&runs[0].record.framework_id, figures.allocation());
        }
        for placed in &placements {
            if let Some(figures) = figures(placed.measured_index) {
                let mut part = Sums::default();
                part.add(&figures);
                self.groups.add(&self.grouping, placed, &part);
            }
        }
    }

    /// In an answer by framework alone, a framework that holds nothing gets a row of zeros.
    fn add_unreported(&mut self) {
        let (unreported, everything) = (std::mem::take(&mut self.unreported), Selection::default());
        for run in unreported.placeholders() {
            let held = run.record.allocation.filter(|_| !holds_nothing(run));
            held.into_iter().for_each(|held| self.total.sums.add_unreported(held));
            if unreported.has_rows
                && (held.is_some() || self.grouping.dimensions == [Dimension::Framework])
                && let Some(placed) = self.grouping.place(&everything, &[run], 0).pop()
            {
                let mut part = Sums::default();
                held.into_iter().for_each(|held| part.add_unreported(held));
                self.groups.add(&self.grouping, &placed, &part);
            }
        }
    }

    fn into_usage(self, service: &Queries) -> Usage {
        let Self { groups, is_blind, total, mut coverage, grouping, selection, now_ms, .. } = self;
        coverage.agents_expected = (coverage.agents_expected
            + service.cluster.agents_without_sidecar(&service.live, &selection))
        .saturating_sub(service.cluster.replaced_agents_in_memory(&service.live, &selection));
        coverage.outage = service.peers.outage(&service.store).map(Into::into);
        coverage.containers_starting = total.starting;
        coverage.oldest_sample_age_seconds =
            total.oldest_heard_ms.map(|ms| (now_ms - ms).max(0) as f64 / 1e3);
        let (row_count, next_page, mut rows) = (groups.count(), groups.next_page(), groups.into_rows());
        let total = if is_blind && !total.sums.has_unreported() {
            Sums::unknown_row()
        } else {
            total.sums.into_row(UsageRow::default())
        };
        if grouping.dimensions.is_empty() && !rows.is_empty() {
            let shared = rows[0].1.shared;
            rows = vec![(GroupId::new(), UsageRow { shared, ..total.clone() })];
        }
        (coverage.containers_running, coverage.containers_measured) =
            (total.containers, total.containers_measured);
        Usage { rows, row_count, next_page, total, coverage }
    }
}
