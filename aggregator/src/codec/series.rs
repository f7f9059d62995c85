//! The usage of the cluster and of each framework, app and agent, added up in advance.
//!
//! An hour of a series is kept as its [`Slots`] for as long as minutes are kept, and as their
//! [`Summary`] for as long as hours are.

use std::collections::BTreeMap;

use sidelight_proto::ingest::v1::{RunRecord, TaskRecord};

use super::packing::{Damaged, Table, join, pack, time_ms, unpack};
use crate::model::{
    Amounts, ByRun, Dimension, Family, Grouping, HOUR_MS, HashMap, Levels, Routes, Run, RunUse, SLOT_MS,
    Selection, Span, StepSums, StoreError, hull, round_down,
};

const SLOT_COLUMNS: usize = 1 + Amounts::COLUMNS;
/// The newest slot counts towards peaks and percentiles once this much of it has passed.
const MIN_SLOT_MS: i64 = 2000;

/// The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Cluster = 0,
    Framework = 1,
    App = 2,
    Agent = 3,
}

impl Kind {
    /// A run's framework is known from its first moment, so these need not wait for sealing.
    pub(crate) const SUMMED_AT_INGEST: [Self; 2] = [Self::Cluster, Self::Framework];
    pub(crate) const SUMMED_AT_SEALING: [Self; 2] = [Self::App, Self::Agent];

    pub(crate) fn is_summed_at_ingest(self) -> bool {
        Self::SUMMED_AT_INGEST.contains(&self)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub(crate) kind: Kind,
    pub(crate) framework_id: String,
    /// An app's name or an agent's id.
    pub(crate) name: String,
}

#[derive(Clone, Debug)]
pub(crate) struct Series {
    pub(crate) key: Key,
    pub(crate) framework_name: String,
    pub(crate) hostname: String,
    /// Some container of this app also served another.
    pub(crate) shared: bool,
    pub(crate) span: Span,
}

impl Series {
    /// A run that selections and groupings treat as they do every run of this series.
    pub(crate) fn placeholder(&self) -> Run {
        let Key { kind, framework_id, name } = self.key.clone();
        let mut record =
            RunRecord { framework_id, framework_name: self.framework_name.clone(), ..Default::default() };
        match kind {
            Kind::App => record.tasks.push(TaskRecord { app: name, ..Default::default() }),
            _ => record.agent_id = name,
        }
        Run { record, hostname: self.hostname.clone(), ..Run::default() }
    }
}

/// An hour of a series, or an addition to one.
#[derive(Clone, Debug, Default)]
pub(crate) struct Slots {
    /// In order, by the start of the slot. Those in which nothing ran are left out.
    pub(crate) slots: Vec<(i64, Amounts)>,
    /// For an app, the levels of its single instances.
    instances: Levels,
}

#[derive(Clone, PartialEq, prost::Message)]
struct PackedSlots {
    #[prost(message, required, tag = "1")]
    table: Table,
    #[prost(message, required, tag = "2")]
    instances: Levels,
}

impl Slots {
    pub(crate) fn add(&mut self, start_ms: i64, amounts: Amounts) {
        match self.slots.binary_search_by_key(&start_ms, |(ms, _)| *ms) {
            Ok(position) => self.slots[position].1 += amounts,
            Err(position) => self.slots.insert(position, (start_ms, amounts)),
        }
    }

    pub(crate) fn merge(&mut self, other: Self) {
        if self.slots.is_empty() {
            self.slots = other.slots;
        } else {
            other.slots.into_iter().for_each(|(start_ms, amounts)| self.add(start_ms, amounts));
        }
        self.instances.merge(&other.instances);
    }

    pub(crate) fn pack(&self) -> Result<Vec<u8>, StoreError> {
        pack(&PackedSlots { table: self.to_table(), instances: self.instances.clone() })
    }

    pub(crate) fn to_table(&self) -> Table {
        let row = |(ms, amounts): &(i64, Amounts)| join(&[(ms / SLOT_MS) as u64], &amounts.to_columns());
        Table::new::<SLOT_COLUMNS>(&self.slots.iter().map(row).collect::<Vec<_>>())
    }

    fn unpack(record: &[u8]) -> Result<Self, Damaged> {
        let PackedSlots { table, instances } = unpack(record)?;
        Ok(Self { instances, ..Self::from_table(&table)? })
    }

    pub(crate) fn from_table(table: &Table) -> Result<Self, Damaged> {
        let slot = |[slot, amounts @ ..]: [u64; SLOT_COLUMNS]| {
            Ok((time_ms(slot, SLOT_MS)?, Amounts::from_columns(amounts)))
        };
        Ok(Self { slots: table.rows()?.into_iter().map(slot).collect::<Result<_, _>>()?, ..Self::default() })
    }
}

/// Any number of slots, taken together.
#[derive(Clone, Debug, Default)]
pub(crate) struct Summary {
    pub(crate) amounts: Amounts,
    /// The time in which anything ran.
    pub(crate) busy_ms: u64,
    /// The time for which CPU use is known but no RSS, as it is across a sidecar's absence.
    pub(crate) rss_hole_ms: u64,
    /// Of the whole series.
    pub(crate) levels: Levels,
    /// Sums were put together without their slots, so `levels` says nothing.
    pub(crate) levels_lost: bool,
    pub(crate) instances: Levels,
}

#[derive(Clone, PartialEq, prost::Message)]
struct PackedSummary {
    #[prost(uint64, repeated, tag = "1")]
    amounts: Vec<u64>,
    #[prost(uint64, tag = "2")]
    busy_ms: u64,
    #[prost(uint64, tag = "3")]
    rss_hole_ms: u64,
    #[prost(message, optional, tag = "4")]
    levels: Option<Levels>,
    #[prost(message, required, tag = "5")]
    instances: Levels,
}

impl Summary {
    /// Adds a slot that began `passed_ms` before the end of what is known.
    pub(crate) fn add_slot(&mut self, amounts: Amounts, passed_ms: i64, with_levels: bool) {
        let length_ms = passed_ms.clamp(0, SLOT_MS) as u64;
        self.amounts += amounts;
        self.busy_ms += length_ms;
        if amounts.cpu_ms > 0 && amounts.rss_ms == 0 {
            self.rss_hole_ms += length_ms;
        }
        if with_levels && passed_ms >= MIN_SLOT_MS {
            let Levels { cpu, memory } = &mut self.levels;
            amounts.cores(length_ms).into_iter().for_each(|cores| cpu.add(cores, length_ms));
            amounts.rss_bytes(length_ms).into_iter().for_each(|bytes| memory.add(bytes, length_ms));
        }
    }

    /// Adds the summary of some other time.
    pub(crate) fn append(&mut self, other: &Self) {
        self.amounts += other.amounts;
        self.busy_ms += other.busy_ms;
        self.rss_hole_ms += other.rss_hole_ms;
        self.levels.merge(&other.levels);
        self.levels_lost |= other.levels_lost;
        self.instances.merge(&other.instances);
    }

    /// Adds a summary of the same time. Peaks do not add, so they are lost.
    pub(super) fn overlay(&mut self, other: Self) {
        if self.amounts.present_ms == 0 {
            *self = other;
        } else if other.amounts.present_ms > 0 {
            self.amounts += other.amounts;
            self.busy_ms = self.busy_ms.max(other.busy_ms);
            self.rss_hole_ms = self.rss_hole_ms.min(other.rss_hole_ms);
            self.levels_lost = true;
            self.instances.merge(&other.instances);
        }
    }

    pub(crate) fn pack(self) -> Result<Vec<u8>, StoreError> {
        let Self { amounts, busy_ms, rss_hole_ms, levels, levels_lost, instances } = self;
        let (amounts, levels) = (amounts.to_columns().into(), (!levels_lost).then_some(levels));
        pack(&PackedSummary { amounts, busy_ms, rss_hole_ms, levels, instances })
    }

    fn unpack(record: &[u8]) -> Result<Self, Damaged> {
        let PackedSummary { amounts, busy_ms, rss_hole_ms, levels, instances } = unpack(record)?;
        let amounts = Amounts::from_columns(amounts.try_into().map_err(|_| Damaged)?);
        let (levels_lost, levels) = (levels.is_none(), levels.unwrap_or_default());
        Ok(Self { amounts, busy_ms, rss_hole_ms, levels, levels_lost, instances })
    }
}

/// All that is stored of an hour of a series.
#[derive(Default)]
pub(crate) struct Hour {
    pub(crate) slots: Slots,
    /// The summary of whatever `slots` lacks.
    pub(crate) rest: Option<Summary>,
    pub(crate) damaged: bool,
}

impl Hour {
    pub(crate) fn unpack(stored: &StoredHour) -> Self {
        let mut hour = Self::default();
        match stored.slots.as_deref().map(Slots::unpack) {
            Some(Ok(slots)) => hour.slots = slots,
            slots => {
                let summary = stored.summary.as_deref().map(Summary::unpack).transpose();
                hour.damaged = slots.is_some() || summary.is_err();
                hour.rest = summary.ok().flatten();
            }
        }
        for (_, addition) in &stored.additions {
            match Slots::unpack(addition) {
                Ok(slots) => hour.slots.merge(slots),
                Err(Damaged) => hour.damaged = true,
            }
        }
        hour
    }

    /// Its name in messages.
    pub(crate) fn title(series: i64, hour_ms: i64) -> String {
        format!("The database's record of series {series}, hour {}", hour_ms / HOUR_MS)
    }

    /// Adds the same hour of another series.
    pub(crate) fn merge(&mut self, other: Self) {
        self.slots.merge(other.slots);
        if let Some(rest) = other.rest {
            self.rest.get_or_insert_default().overlay(rest);
        }
    }

    /// Nothing is known yet of the time from `horizon_ms` on.
    pub(crate) fn summary(self, horizon_ms: i64, with_levels: bool) -> Summary {
        let mut of_slots = Summary { instances: self.slots.instances, ..Summary::default() };
        for (start_ms, amounts) in self.slots.slots {
            of_slots.add_slot(amounts, horizon_ms - start_ms, with_levels);
        }
        let mut summary = self.rest.unwrap_or_default();
        summary.overlay(of_slots);
        summary
    }
}

/// What some intervals add to each series, by hour.
#[derive(Default)]
pub(crate) struct Additions {
    positions: HashMap<Key, usize>,
    pub(crate) series: Vec<(Series, BTreeMap<i64, Slots>)>,
}

impl Additions {
    /// Adds a family's `intervals`, which are by run key, as far as they lie `within` a span.
    pub(crate) fn add(&mut self, family: &Family, intervals: &ByRun, kinds: &[Kind], within: &Span) {
        let mut routes = Routes::default();
        for (index, run) in family.runs.iter().enumerate() {
            let mut take = |start_ms: i64, used: RunUse| {
                if used.amounts.present_ms > 0 {
                    let span = start_ms..start_ms + SLOT_MS;
                    let targets = family.route(&mut routes, &span, |runs| self.place(runs, kinds, &span));
                    for target in targets.iter().filter(|target| target.measured_index == index) {
                        self.add_slot(target, &span, &used);
                    }
                }
            };
            let mut sums = StepSums::new(SLOT_MS);
            for interval in intervals.get(&run.key()).into_iter().flatten() {
                sums.add(interval, within, &mut take);
            }
            sums.flush(take);
        }
    }

    /// Adds slots, in order, to a series that has no levels of instances.
    pub(super) fn add_slots(&mut self, key: Key, slots: &[(i64, Amounts)]) {
        let Some((first_ms, _)) = slots.first() else { return };
        let position = self.position(key, "", "", &(*first_ms..first_ms + SLOT_MS));
        for &(start_ms, amounts) in slots {
            let target = Target { measured_index: 0, position, shared: false };
            self.add_slot(&target, &(start_ms..start_ms + SLOT_MS), &RunUse { amounts, ..RunUse::default() });
        }
    }

    pub(crate) fn pack(self) -> Result<Vec<NewAdditions>, StoreError> {
        let mut packed = Vec::new();
        for (series, hours) in self.series.into_iter().filter(|(_, hours)| !hours.is_empty()) {
            let hours = hours.iter().map(|(hour_ms, slots)| Ok((*hour_ms, slots.pack()?)));
            packed.push(NewAdditions { series, hours: hours.collect::<Result<_, StoreError>>()? });
        }
        Ok(packed)
    }

    fn position(&mut self, key: Key, framework_name: &str, hostname: &str, span: &Span) -> usize {
        *self.positions.entry(key).or_insert_with_key(|key| {
            let (key, framework_name, hostname) = (key.clone(), framework_name.into(), hostname.into());
            let series = Series { key, framework_name, hostname, shared: false, span: span.clone() };
            self.series.push((series, BTreeMap::new()));
            self.series.len() - 1
        })
    }

    fn add_slot(&mut self, target: &Target, span: &Span, used: &RunUse) {
        let (series, hours) = &mut self.series[target.position];
        series.span = hull(&series.span, span);
        series.shared |= target.shared;
        let hour = hours.entry(round_down(span.start, HOUR_MS)).or_default();
        let amounts = used.amounts;
        hour.add(span.start, amounts);
        if series.key.kind == Kind::App && !target.shared {
            hour.instances.cpu.add(amounts.cores(amounts.cpu_ms).unwrap_or(0.0), amounts.cpu_ms);
            hour.instances.memory.add(used.peak_rss_bytes as f64, amounts.rss_ms);
        }
    }

    fn place(&mut self, family: &[&Run], kinds: &[Kind], span: &Span) -> Vec<Target> {
        let mut targets = Vec::new();
        for &kind in kinds {
            let dimensions = if kind == Kind::App { vec![Dimension::App] } else { Vec::new() };
            for placed in (Grouping { dimensions }).place(&Selection::default(), family, 0) {
                let (record, none) = (&placed.run.record, String::new);
                let (framework_id, name, hostname) = match kind {
                    Kind::Cluster => (none(), none(), ""),
                    Kind::Framework => (record.framework_id.clone(), none(), ""),
                    Kind::App => (record.framework_id.clone(), placed.group.concat(), ""),
                    Kind::Agent => (none(), record.agent_id.clone(), placed.run.hostname.as_str()),
                };
                let position =
                    self.position(Key { kind, framework_id, name }, &record.framework_name, hostname, span);
                targets.push(Target {
                    measured_index: placed.measured_index,
                    position,
                    shared: placed.shared,
                });
            }
        }
        targets
    }
}

/// A run of a family whose figures go to a series.
struct Target {
    measured_index: usize,
    position: usize,
    shared: bool,
}

/// What one sealing adds to a series, by hour.
pub(crate) struct NewAdditions {
    pub(crate) series: Series,
    pub(crate) hours: Vec<(i64, Vec<u8>)>,
}

#[derive(Default)]
pub(crate) struct StoredHour {
    pub(crate) slots: Option<Vec<u8>>,
    pub(crate) summary: Option<Vec<u8>>,
    /// What the two above lack, each with its row.
    pub(crate) additions: Vec<(i64, Vec<u8>)>,
}
