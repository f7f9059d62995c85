//! The groups of an answer, and the sums of each step.

use std::collections::HashMap;

use sidelight_proto::v1::Key;

use super::request::{Query, QueryError};
use crate::codec::Summary;
use crate::model::{Amounts, Charges, Details, GroupId, HOUR_MS, Levels, Placement, RunUse, Span, grouping};

#[derive(Default)]
pub(crate) struct Group {
    pub(crate) key: Key,
    pub(crate) name: String,
    pub(crate) framework_name: String,
    pub(crate) hostname: String,
    pub(crate) shared: bool,
    /// The containers that ran, and those of them whose CPU use is known. Series do not know.
    pub(crate) containers: Option<(u32, u32)>,
    pub(crate) cells: Vec<Cell>,
    /// Only accounts give these.
    pub(crate) charges: Charges,
}

/// One step of one group.
#[derive(Clone, Default)]
pub(crate) struct Cell {
    pub(crate) sums: Summary,
    /// The highest CPU and RSS readings of any one run.
    pub(crate) run_peaks: (f64, u64),
    /// Those of the runs, and those of their host.
    pub(crate) details: Option<Box<[Details; 2]>>,
    /// A bit for each 64th of the step in which some run's CPU use is known, and the same for RSS.
    cpu_slices: u64,
    rss_slices: u64,
    /// Part of it is known only by the hour, which says too little about percentiles.
    has_whole_hours: bool,
}

impl Cell {
    pub(crate) fn details(&self) -> [Details; 2] {
        self.details.as_deref().copied().unwrap_or_default()
    }

    /// Adds what a run used in a `piece` of the `step`.
    pub(super) fn add_run(&mut self, step: &Span, piece: &Span, used: &RunUse) {
        let amounts = used.amounts;
        self.sums.amounts += amounts;
        self.run_peaks = (self.run_peaks.0.max(used.peak_cores), self.run_peaks.1.max(used.peak_rss_bytes));
        if !piece.is_empty() {
            let slice = |ms: i64| ((ms - step.start) * 64 / (step.end - step.start)).clamp(0, 63);
            let slices = (u64::MAX << slice(piece.start)) & (u64::MAX >> (63 - slice(piece.end - 1)));
            self.cpu_slices |= if amounts.cpu_ms > 0 { slices } else { 0 };
            self.rss_slices |= if amounts.rss_ms > 0 { slices } else { 0 };
        }
    }

    /// Adds a run's level in a sample, a minute or an hour of so many milliseconds.
    pub(super) fn add_level(&mut self, amounts: &Amounts, row_ms: i64) {
        let levels = &mut self.sums.levels;
        levels.cpu.add(amounts.cores(amounts.cpu_ms).unwrap_or(0.0), amounts.cpu_ms);
        levels.memory.add(amounts.rss_bytes(amounts.rss_ms).unwrap_or(0.0), amounts.rss_ms);
        self.has_whole_hours |= row_ms >= HOUR_MS;
    }

    /// Works out the hole in RSS, once all runs have been added.
    pub(super) fn close(&mut self, step_ms: i64, is_one_run: bool) {
        if self.has_whole_hours {
            self.sums.levels = Levels::default();
        }
        let amounts = self.sums.amounts;
        self.sums.rss_hole_ms = if is_one_run {
            amounts.cpu_ms.saturating_sub(amounts.rss_ms)
        } else {
            u64::from((self.cpu_slices & !self.rss_slices).count_ones()) * step_ms as u64 / 64
        };
    }
}

impl Group {
    pub(crate) fn empty(step_count: usize) -> Self {
        Self { cells: vec![Cell::default(); step_count], ..Self::default() }
    }

    fn has_data(&self) -> bool {
        self.cells
            .iter()
            .any(|cell| cell.sums.amounts.present_ms > 0 || cell.run_peaks.1 > 0 || cell.details.is_some())
    }
}

#[derive(Default)]
pub(crate) struct Groups {
    positions: HashMap<GroupId<'static>, usize>,
    pub(super) all: Vec<Group>,
}

impl Groups {
    /// The position of a placement's group, which is begun if it is new.
    pub(super) fn position(&mut self, query: &Query, placed: &Placement) -> usize {
        let position = *self.positions.entry(grouping::owned(&placed.group)).or_insert(self.all.len());
        if position == self.all.len() {
            // Groups past the limit are only counted.
            let step_count = if position < query.max_groups { query.step_count } else { 0 };
            let (key, name) = query.grouping.describe(placed);
            let framework_name =
                Some(&placed.run.record.framework_name).filter(|_| !key.framework_id.is_empty());
            let (framework_name, hostname) =
                (framework_name.cloned().unwrap_or_default(), placed.run.hostname.clone());
            self.all.push(Group { key, name, framework_name, hostname, ..Group::empty(step_count) });
        }
        self.all[position].shared |= placed.shared;
        position
    }

    pub(super) fn check_count(&self, query: &Query) -> Result<(), QueryError> {
        if self.all.len() > query.max_groups { Err(QueryError::Groups(self.all.len())) } else { Ok(()) }
    }

    pub(super) fn into_sorted(self) -> Vec<(GroupId<'static>, Group)> {
        let mut ids: Vec<_> = self.positions.into_iter().collect();
        ids.sort_unstable_by_key(|(_, position)| *position);
        let mut groups: Vec<_> = ids.into_iter().map(|(id, _)| id).zip(self.all).collect();
        groups.retain(|(_, group)| group.has_data());
        groups.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        groups
    }
}
