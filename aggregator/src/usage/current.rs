//! Current usage, from memory.

use std::collections::HashMap;
use std::sync::Arc;

use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{Coverage, UsageRow};
use tonic::Status;

use super::Usage;
use super::sums::{Figures, Sums};
use crate::Shared;
use crate::grouping::{self, GroupId, Grouping};
use crate::live::{Agent, LiveRun, MAX_WINDOW_MS};
use crate::run::Run;
use crate::selection::Selection;

/// What the selected runs use in the window that ends at each agent's newest sample.
pub(crate) async fn current(
    shared: &Arc<Shared>,
    selection: Selection,
    grouping: Grouping,
    window_ms: i64,
) -> Result<Usage, Status> {
    let shared = shared.clone();
    let gather = move || {
        let mut table = Table { selection, grouping, window_ms, now_ms: now_ms(), ..Table::default() };
        for agent in shared.live.agents() {
            table.add_agent(&agent.lock());
        }
        table.coverage.agents_expected +=
            shared.cluster.agents_without_sidecar(&shared.live, &table.selection);
        table.coverage.outage = crate::fleet::readiness::outage(&shared).map(Into::into);
        let (selection, grouping) = (table.selection.clone(), table.grouping.clone());
        let mut usage = table.finish();
        shared.cluster.add_framework_rows(&selection, &grouping, &mut usage.rows);
        usage
    };
    tokio::task::spawn_blocking(gather).await.map_err(|error| Status::internal(error.to_string()))
}

#[derive(Default)]
struct Table {
    selection: Selection,
    grouping: Grouping,
    window_ms: i64,
    now_ms: i64,
    groups: HashMap<GroupId<'static>, (UsageRow, Sums)>,
    total: Sums,
    coverage: Coverage,
}

impl Table {
    fn add_agent(&mut self, agent: &Agent) {
        if self.selection.matches_agent(&agent.agent_id, &agent.hostname) {
            self.coverage.agents_expected += 1;
            self.coverage.agents_reporting += u32::from(agent.is_reporting(self.now_ms));
        }
        let until_ms = agent.window_end_ms();
        agent.for_each_family(|family, runs| self.add_family(family, runs, agent, until_ms));
    }

    fn add_family(&mut self, family: &[&LiveRun], runs: &[&Run], agent: &Agent, until_ms: i64) {
        let placements = self.grouping.place(&self.selection, runs, until_ms - self.window_ms);
        let has_parent = placements.iter().any(|placed| placed.carrier == 0);
        // With no task selected, the total has the executor's own share too, which no task's row has.
        let is_whole =
            has_parent || (!self.selection.needs_task() && self.selection.matches_run_fields(runs[0]));
        let mut counted =
            if is_whole { vec![0] } else { placements.iter().map(|placed| placed.carrier).collect() };
        counted.sort_unstable();
        counted.dedup();
        for live in counted.into_iter().map(|carrier| family[carrier]) {
            if let Some(figures) = self.figures(live, agent, until_ms) {
                self.total.add(&figures);
                self.coverage.containers_starting +=
                    u32::from(figures.cpu.is_none() && agent.is_starting(&live.run));
            }
            if let Some(heard_ms) = live.heard_ms.filter(|_| live.run.is_live()) {
                let age = (self.now_ms - heard_ms).max(0) as f64 / 1e3;
                let oldest = self.coverage.oldest_sample_age_seconds.get_or_insert(age);
                *oldest = oldest.max(age);
            }
        }

        for placed in &placements {
            let Some(figures) = self.figures(family[placed.carrier], agent, until_ms) else { continue };
            let (row, sums) = self.groups.entry(grouping::owned(&placed.group)).or_default();
            // An executor's first moments may be known from its directory alone, with no names.
            if row.key.is_none()
                || (row.framework_name.is_empty() && !placed.run.record.framework_name.is_empty())
            {
                let (key, name) = self.grouping.describe(placed);
                row.framework_name.clone_from(&placed.run.record.framework_name);
                (row.key, row.name) = (Some(key), name);
            }
            row.shared |= placed.shared;
            sums.add(&figures);
        }
    }

    /// A run's part in the answer. An ended run has one only if it used CPU within the window.
    fn figures<'a>(&self, live: &'a LiveRun, agent: &Agent, until_ms: i64) -> Option<Figures<'a>> {
        // Stale figures stand for a while, as the coverage says how old they are. Then they are unknown.
        let is_known =
            live.heard_ms.is_some_and(|ms| self.now_ms - ms <= agent.patience_ms() + MAX_WINDOW_MS);
        let cpu = live.cpu_use(self.window_ms, until_ms).filter(|_| is_known);
        (live.run.is_live() || cpu.is_some()).then_some(Figures { live, cpu, is_known })
    }

    fn finish(self) -> Usage {
        let Self { groups, total, mut coverage, grouping, .. } = self;
        let mut rows: Vec<_> =
            groups.into_iter().map(|(group, (row, sums))| (group, sums.into_row(row))).collect();
        for (_, row) in &mut rows {
            if row.key.as_ref().is_some_and(|key| key.framework_id.is_empty()) {
                row.framework_name.clear();
            }
        }
        // With no agent reporting, finding nothing does not mean that nothing runs.
        let is_blind = coverage.agents_reporting == 0 && rows.is_empty();
        let total = if is_blind { Sums::unknown_row() } else { total.into_row(UsageRow::default()) };
        if grouping.dimensions.is_empty() && !rows.is_empty() {
            let shared = rows[0].1.shared;
            rows = vec![(GroupId::new(), UsageRow { shared, ..total.clone() })];
        }
        (coverage.containers_running, coverage.containers_measured) =
            (total.containers, total.containers_measured);
        Usage { rows, total, coverage }
    }
}
