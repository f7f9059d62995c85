//! Keeps the rows of one page while runs are added up, and only a few bytes for every other group.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;

use sidelight_proto::v1::{Coverage, ResourceUsage, UsageRow};

use crate::model::{CallError, GroupId, Grouping, HashMap, Placement, grouping};
use crate::state::Sums;

/// What rows are ranked by, before their ids.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Order {
    #[default]
    Key,
    Cpu,
    Memory,
    CpuWaste,
    MemoryWaste,
}

impl Order {
    pub(super) fn parse(order: &str) -> Result<Self, CallError> {
        match order {
            "" | "key" => Ok(Self::Key),
            "cpu" => Ok(Self::Cpu),
            "memory" => Ok(Self::Memory),
            "cpu_waste" => Ok(Self::CpuWaste),
            "memory_waste" => Ok(Self::MemoryWaste),
            other => Err(CallError::invalid_argument(format!(
                "cannot order by {other:?}; the choices are key, cpu, memory, cpu_waste and memory_waste"
            ))),
        }
    }

    /// Smaller comes first.
    pub(super) fn rank(self, row: &UsageRow) -> f64 {
        self.rank_of(self.figure([row.cpu, row.memory].map(Option::unwrap_or_default)))
    }

    fn figure(self, [cpu, memory]: [ResourceUsage; 2]) -> Option<f64> {
        match self {
            Self::Key => None,
            Self::Cpu => cpu.used,
            Self::Memory => memory.used,
            Self::CpuWaste => cpu.waste,
            Self::MemoryWaste => memory.waste,
        }
    }

    fn rank_of(self, figure: Option<f64>) -> f64 {
        if self == Self::Key { 0.0 } else { figure.map_or(f64::MAX, |figure| -figure) }
    }
}

/// The rank and the ids of a page's last row.
pub(super) type SortKey = (f64, GroupId<'static>);

/// The rows that a call wants. The default is all of them.
#[derive(Clone, Default)]
pub(super) struct Page {
    pub(super) order: Order,
    pub(super) after: Option<SortKey>,
    pub(crate) size: Option<usize>,
}

impl Page {
    pub(super) fn is_after_start(&self, rank: f64, group: &GroupId) -> bool {
        self.after.as_ref().is_none_or(|(before, ids)| compare((rank, group), (*before, ids)).is_gt())
    }
}

pub(super) fn compare(a: (f64, &GroupId), b: (f64, &GroupId)) -> Ordering {
    a.0.total_cmp(&b.0).then_with(|| a.1.cmp(b.1))
}

#[derive(Default)]
struct Group {
    /// What the order goes by, as of the first pass.
    figure: Option<f64>,
    is_busy: bool,
    row: Option<Box<(UsageRow, Sums)>>,
}

/// A group that has a row.
struct Kept {
    rank: f64,
    ids: GroupId<'static>,
    hash: u64,
}

impl Ord for Kept {
    fn cmp(&self, other: &Self) -> Ordering {
        compare((self.rank, &self.ids), (other.rank, &other.ids))
    }
}

impl PartialOrd for Kept {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Kept {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Kept {}

/// A group's rank is known only when all runs have been added. So if an order by a figure has more groups
/// than fit the page, the runs are added a second time.
#[derive(Default)]
pub(super) struct Groups {
    page: Page,
    hasher: std::hash::RandomState,
    /// By the hash of their ids.
    all: HashMap<u64, Group>,
    /// The last of the page is on top.
    kept: BinaryHeap<Kept>,
    is_second_pass: bool,
    /// Some group lies beyond those that are kept.
    has_more: bool,
}

impl Groups {
    pub(crate) fn new(page: Page) -> Self {
        Self { page, ..Self::default() }
    }

    pub(crate) fn count(&self) -> usize {
        self.all.len()
    }

    pub(crate) fn add(&mut self, grouping: &Grouping, placed: &Placement, part: &Sums) {
        let (hash, order) = (self.hasher.hash_one(&placed.group), self.page.order);
        let is_new = !self.is_second_pass && !self.all.contains_key(&hash);
        if !self.is_second_pass {
            let group = self.all.entry(hash).or_default();
            group.is_busy |= !part.is_idle();
            if let Some(figure) = order.figure(part.use_and_waste()) {
                *group.figure.get_or_insert(0.0) += figure;
            }
        }
        let Some(group) = self.all.get(&hash) else { return };
        // The last of a full page only ever moves forward, so a group that was turned away stays away.
        if is_new || (self.is_second_pass && group.row.is_none()) {
            let rank = order.rank_of(group.figure.or((!group.is_busy).then_some(0.0)));
            self.offer((self.is_second_pass || order == Order::Key).then_some(rank), &placed.group, hash);
        }
        let Some(kept) = self.all.get_mut(&hash).and_then(|group| group.row.as_mut()) else { return };
        let (row, sums) = &mut **kept;
        // An executor's first moments may be known from its directory alone, with no names.
        let lacks_name =
            row.key.as_ref().is_none_or(|key| !key.framework_id.is_empty() && row.framework_name.is_empty());
        if row.key.is_none() || (lacks_name && !placed.run.record.framework_name.is_empty()) {
            let (key, name) = grouping.describe(placed);
            if !key.framework_id.is_empty() {
                row.framework_name.clone_from(&placed.run.record.framework_name);
            }
            (row.key, row.name) = (Some(key), name);
        }
        row.shared |= placed.shared;
        sums.merge(part);
    }

    /// Gives the group a row if it may be on the page, in place of the page's last.
    fn offer(&mut self, rank: Option<f64>, ids: &GroupId, hash: u64) {
        if rank.is_some_and(|rank| !self.page.is_after_start(rank, ids)) {
            return;
        }
        let rank = rank.unwrap_or(0.0);
        if Some(self.kept.len()) == self.page.size {
            self.has_more = true;
            if self.kept.peek().is_none_or(|last| compare((rank, ids), (last.rank, &last.ids)).is_gt()) {
                return;
            }
            if let Some(last) = self.kept.pop() {
                self.all.entry(last.hash).or_default().row = None;
            }
        }
        self.kept.push(Kept { rank, ids: grouping::owned(ids), hash });
        self.all.entry(hash).or_default().row = Some(Box::default());
    }

    /// Says whether the runs must be added again, and if so gets ready for that.
    pub(super) fn begin_second_pass(&mut self) -> bool {
        let is_needed = self.has_more && self.page.order != Order::Key && !self.is_second_pass;
        if is_needed {
            self.kept.drain().for_each(|kept| self.all.entry(kept.hash).or_default().row = None);
            (self.is_second_pass, self.has_more) = (true, false);
        }
        is_needed
    }

    /// Where the next page begins, if there is one. A row's figures may have changed since it was ranked.
    pub(super) fn next_page(&self) -> Option<SortKey> {
        self.kept.peek().filter(|_| self.has_more).map(|last| (last.rank, last.ids.clone()))
    }

    /// They are in no order.
    pub(super) fn into_rows(mut self) -> Vec<(GroupId<'static>, UsageRow)> {
        let finish = |kept: Kept| {
            let (row, sums) = *self.all.get_mut(&kept.hash)?.row.take()?;
            Some((kept.ids, sums.into_row(row)))
        };
        self.kept.into_iter().filter_map(finish).collect()
    }
}

/// An answer, before it is ordered and cut to its page.
#[derive(Default)]
pub(crate) struct Usage {
    pub(crate) rows: Vec<(GroupId<'static>, UsageRow)>,
    /// Of all pages.
    pub(crate) row_count: usize,
    /// Set if these rows are one page already, and more follow.
    pub(crate) next_page: Option<(f64, GroupId<'static>)>,
    pub(crate) total: UsageRow,
    pub(crate) coverage: Coverage,
}
