//! What a commit adds to each framework, by slot.
//!
//! The sums are stored in the transaction that stores their intervals. So the history of a framework,
//! or of the cluster, is whole without reading any batch.

use super::amounts::StepSums;
use super::packing::{self, Damaged, Table};
use super::series::{Additions, Key, Kind, Slots};
use super::time::{MINUTE_MS, SLOT_MS, Span};
use crate::hash::HashMap;
use crate::interval::Interval;
use crate::interval_log::{self, IntervalLog};
use crate::store::StoreError;

/// A longer interval is kept as it is, and cut into slots only when it is read. After a sidecar's
/// absence, each run has one that can last for days.
const MAX_CUT_MS: i64 = 2 * MINUTE_MS;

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
pub(super) struct Share {
    #[prost(string, tag = "1")]
    framework_id: String,
    #[prost(message, required, tag = "2")]
    slots: Table,
    /// An interval log.
    #[prost(bytes, optional, tag = "3")]
    long: Option<Vec<u8>>,
}

impl Share {
    pub(super) fn framework_id(&self) -> &str {
        &self.framework_id
    }
}

pub(super) fn unpack(record: &[u8]) -> Result<Vec<Share>, Damaged> {
    packing::unpack::<Packed>(record).map(|packed| packed.shares)
}

impl FrameworkSums {
    /// Adds intervals of one top-level run.
    pub(crate) fn add_run<'a>(&mut self, framework_id: &str, intervals: impl Iterator<Item = &'a Interval>) {
        let Sum { slots, long } = self.of(framework_id);
        let short = intervals.map(|interval| interval.within_reach()).filter(|interval| {
            long.extend((interval.length_ms > MAX_CUT_MS).then_some(*interval));
            interval.length_ms <= MAX_CUT_MS
        });
        cut(short, &(0..i64::MAX), slots);
    }

    pub(crate) fn merge(&mut self, other: Self) {
        for (framework_id, Sum { slots, long }) in other.0 {
            let sum = self.0.entry(framework_id).or_default();
            sum.slots.merge(slots);
            sum.long.extend(long);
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
    pub(super) fn add_share(&mut self, share: &Share, within: &Span) -> Result<(), Damaged> {
        let mut stored = Slots::from_table(&share.slots)?;
        stored.slots.retain(|(start_ms, _)| within.contains(start_ms));
        let slots = &mut self.of(&share.framework_id).slots;
        slots.merge(stored);
        if let Some(long) = &share.long {
            cut(interval_log::read(long).ok_or(Damaged)?.into_iter(), within, slots);
        }
        Ok(())
    }

    pub(super) fn slot_count(&self) -> usize {
        self.0.values().map(|sum| sum.slots.slots.len()).sum()
    }

    /// What the shares that were added make of series of these kinds.
    pub(super) fn into_additions(self, kinds: &[Kind]) -> Additions {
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
        self.0.entry(framework_id.to_owned()).or_default()
    }
}

fn cut(intervals: impl Iterator<Item = Interval>, within: &Span, slots: &mut Slots) {
    let mut take = |start_ms, used: super::amounts::RunUse| {
        if used.amounts.present_ms > 0 {
            slots.add(start_ms, used.amounts);
        }
    };
    let mut sums = StepSums::new(SLOT_MS);
    intervals.for_each(|interval| sums.add(&interval, within, &mut take));
    sums.flush(take);
}
