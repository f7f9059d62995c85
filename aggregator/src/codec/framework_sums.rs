//! What a commit adds to each framework, by slot.
//!
//! The sums are stored in the transaction that stores their intervals. So the history of a framework,
//! or of the cluster, is whole without reading any batch.

use std::ops::Range;

use super::interval_log::{self, IntervalLog};
use super::packing::{self, Damaged, Table};
use super::series::{Additions, Key, Kind, Slots};
use crate::model::{Amounts, HashMap, Interval, MINUTE_MS, RunUse, SLOT_MS, Span, StepSums, StoreError};

/// A longer interval is kept as it is, and cut into slots only when it is read. After a sidecar's
/// absence, each run has one that can last for days.
const MAX_CUT_MS: i64 = 2 * MINUTE_MS;

const USUAL_ID_BYTES: usize = 41;

/// What the intervals of one agent's next commit add to each run.
#[derive(Default)]
pub(crate) struct RunSums {
    /// Each run's newest slot.
    open: Vec<StepSums>,
    slots: Vec<(usize, i64, Amounts)>,
    long: Vec<(usize, Interval)>,
}

/// Those sums with each run's framework. It has few allocations, as another thread frees them.
#[derive(Default)]
pub(crate) struct CommitSums {
    /// Frameworks' ids, end to end.
    ids: String,
    id_of_run: Vec<Option<Range<usize>>>,
    slots: Vec<(usize, i64, Amounts)>,
    long: Vec<(usize, Interval)>,
}

#[derive(Default)]
pub(crate) struct FrameworkSums(HashMap<String, Sum>);

#[derive(Default)]
struct Sum {
    slots: Slots,
    long: Vec<Interval>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Packed {
    #[prost(message, repeated, tag = "1")]
    shares: Vec<Share>,
}

/// One framework's part of a stored record.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Share {
    #[prost(string, tag = "1")]
    framework_id: String,
    #[prost(message, required, tag = "2")]
    slots: Table,
    /// An interval log.
    #[prost(bytes, optional, tag = "3")]
    long: Option<Vec<u8>>,
}

impl Share {
    pub(crate) fn framework_id(&self) -> &str {
        &self.framework_id
    }
}

pub(crate) fn unpack(record: &[u8]) -> Result<Vec<Share>, Damaged> {
    packing::unpack::<Packed>(record).map(|packed| packed.shares)
}

impl RunSums {
    pub(crate) fn for_runs(runs: usize) -> Self {
        Self { open: Vec::with_capacity(runs), ..Self::default() }
    }

    /// Runs are numbered from 0, in the order that they first come in.
    pub(crate) fn add(&mut self, run: usize, interval: &Interval) {
        if run == self.open.len() {
            self.open.push(StepSums::new(SLOT_MS));
        }
        if interval.length_ms > MAX_CUT_MS {
            self.long.push((run, *interval));
        } else {
            self.open[run].add(interval, &(0..i64::MAX), |ms, used| self.slots.push((run, ms, used.amounts)));
        }
    }

    /// Takes each run's framework, unless its figures are to be left out.
    pub(crate) fn finish<'a>(self, frameworks: impl Iterator<Item = Option<&'a str>>) -> CommitSums {
        let Self { open, mut slots, long } = self;
        let mut ids = String::with_capacity(USUAL_ID_BYTES * open.len());
        let add_id = |id: &str, ids: &mut String| {
            ids.push_str(id);
            ids.len() - id.len()..ids.len()
        };
        let id_of_run = frameworks.map(|id| Some(add_id(id?, &mut ids))).collect();
        slots.reserve_exact(open.len());
        for (run, mut sums) in open.into_iter().enumerate() {
            sums.flush(|ms, used| slots.push((run, ms, used.amounts)));
        }
        CommitSums { ids, id_of_run, slots, long }
    }
}

impl FrameworkSums {
    pub(crate) fn add_commit(&mut self, commit: &CommitSums) {
        let id_of = |run: &usize| commit.id_of_run[*run].clone().map(|range| &commit.ids[range]);
        for (run, start_ms, amounts) in &commit.slots {
            if let Some(id) = id_of(run).filter(|_| amounts.present_ms > 0) {
                self.of(id).slots.add(*start_ms, *amounts);
            }
        }
        for (run, interval) in &commit.long {
            if let Some(id) = id_of(run) {
                self.of(id).long.push(*interval);
            }
        }
    }

    pub(crate) fn pack(self) -> Result<Vec<u8>, StoreError> {
        let share = |(framework_id, sum): (String, Sum)| {
            let mut log = IntervalLog::default();
            log.extend(sum.long);
            Share { framework_id, slots: sum.slots.to_table(), long: log.finish().map(|(_, bytes)| bytes) }
        };
        packing::pack(&Packed { shares: self.0.into_iter().map(share).collect() })
    }

    /// Adds a stored share's slots that start `within` a span.
    pub(crate) fn add_share(&mut self, share: &Share, within: &Span) -> Result<(), Damaged> {
        let mut stored = Slots::from_table(&share.slots)?;
        stored.slots.retain(|(start_ms, _)| within.contains(start_ms));
        let slots = &mut self.of(&share.framework_id).slots;
        slots.merge(stored);
        if let Some(long) = &share.long {
            cut(interval_log::read(long).ok_or(Damaged)?.into_iter(), within, slots);
        }
        Ok(())
    }

    pub(crate) fn slot_count(&self) -> usize {
        self.0.values().map(|sum| sum.slots.slots.len()).sum()
    }

    /// What the shares that were added make of series of these kinds.
    pub(crate) fn into_additions(self, kinds: &[Kind]) -> Additions {
        let mut additions = Additions::default();
        for (id, sum) in self.0 {
            for &kind in kinds {
                let framework_id = if kind == Kind::Cluster { String::new() } else { id.clone() };
                additions.add_slots(Key { kind, framework_id, name: String::new() }, &sum.slots.slots);
            }
        }
        additions
    }

    fn of(&mut self, framework_id: &str) -> &mut Sum {
        if !self.0.contains_key(framework_id) {
            self.0.insert(framework_id.to_owned(), Sum::default());
        }
        self.0.get_mut(framework_id).expect("it has just been added")
    }
}

fn cut(intervals: impl Iterator<Item = Interval>, within: &Span, slots: &mut Slots) {
    let mut take = |start_ms, used: RunUse| {
        if used.amounts.present_ms > 0 {
            slots.add(start_ms, used.amounts);
        }
    };
    let mut sums = StepSums::new(SLOT_MS);
    intervals.for_each(|interval| sums.add(&interval, within, &mut take));
    sums.flush(take);
}
