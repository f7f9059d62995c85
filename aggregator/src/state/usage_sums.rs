//! Adds runs up into a row, keeping unknown apart from zero.

use sidelight_proto::ingest::v1::Allocation;
use sidelight_proto::v1::{ResourceUsage, UsageRow};

use super::live::{Agent, Counter, CpuUse, LiveRun, Size};
use crate::model::details::DetailSums;
use crate::model::{MAX_WINDOW_MS, percent, thousandths};

/// One run's part in an answer.
pub(crate) struct Figures<'a> {
    live: &'a LiveRun,
    cpu: Option<CpuUse>,
    /// Its readings are recent enough to be used.
    is_known: bool,
}

impl<'a> Figures<'a> {
    /// For the window that ends at `until_ms`. An ended run has a part only if it used CPU in it.
    pub(crate) fn of(
        live: &'a LiveRun,
        agent: &Agent,
        window_ms: i64,
        until_ms: i64,
        now_ms: i64,
    ) -> Option<Self> {
        // Stale figures stand for a while, as the coverage says how old they are. Then they are unknown.
        let is_known = live.heard_ms.is_some_and(|ms| now_ms - ms <= agent.stale_after_ms() + MAX_WINDOW_MS);
        let cpu = live.cpu_use(window_ms, until_ms).filter(|_| is_known);
        (live.run.is_live() || cpu.is_some()).then_some(Self { live, cpu, is_known })
    }

    /// What the run holds now.
    pub(crate) fn allocation(&self) -> Allocation {
        self.live.run.record.allocation.filter(|_| self.live.run.is_live()).unwrap_or_default()
    }
}

/// Sums, with what the coverage says of their runs.
#[derive(Default)]
pub(crate) struct Total {
    pub(crate) sums: Sums,
    pub(crate) starting: u32,
    pub(crate) oldest_heard_ms: Option<i64>,
}

impl Total {
    pub(crate) fn add(&mut self, figures: &Figures, agent: &Agent) {
        self.sums.add(figures);
        self.starting += u32::from(figures.cpu.is_none() && agent.is_starting(&figures.live.run));
        self.note_heard(figures.live.heard_ms.filter(|_| figures.live.run.is_live()));
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        self.sums.merge(&other.sums);
        self.starting += other.starting;
        self.note_heard(other.oldest_heard_ms);
    }

    fn note_heard(&mut self, heard_ms: Option<i64>) {
        self.oldest_heard_ms = self.oldest_heard_ms.into_iter().chain(heard_ms).min();
    }
}

#[derive(Default)]
pub(crate) struct Sums {
    containers: u32,
    measured: u32,
    /// The master charges something to it that no sidecar reports.
    has_unreported: bool,
    cpu: Resource,
    memory: Resource,
    disk: Resource,
    cache_bytes: Option<f64>,
    total_bytes: Option<f64>,
    periods: Option<f64>,
    throttled_periods: Option<f64>,
    io_read: Option<f64>,
    io_write: Option<f64>,
    network_rx: Option<f64>,
    network_tx: Option<f64>,
    details: DetailSums,
}

#[derive(Default)]
struct Resource {
    used: Option<f64>,
    allocated: Option<f64>,
    waste: Option<f64>,
    unmeasured_allocated: f64,
    limit: Option<f64>,
    some_without_limit: bool,
    unlimited: bool,
    of_allocated: Share,
    of_limit: Share,
}

/// A ratio over the members that have both of its figures.
#[derive(Default)]
struct Share {
    part: f64,
    whole: f64,
}

impl Sums {
    pub(crate) fn add(&mut self, figures: &Figures) {
        let Figures { live, cpu, is_known } = *figures;
        let allocation = live.run.record.allocation.unwrap_or_default();
        if let Some(CpuUse { cores, presence }) = cpu {
            // A run that was there for part of the window is set against that part of its allocation.
            let while_there = |amount: Option<f64>| amount.map(|amount| amount * presence);
            self.cpu.add_use(cores, while_there(allocation.cpus), while_there(allocation.cpu_limit));
        }
        if !live.run.is_live() {
            return;
        }
        self.containers += 1;
        self.measured += u32::from(cpu.is_some());
        self.cpu.add_allocation(allocation.cpus, allocation.cpu_limit, allocation.cpu_unlimited);
        self.memory.add_allocation(
            allocation.memory_bytes,
            allocation.memory_limit_bytes,
            allocation.memory_unlimited,
        );
        self.disk.add_allocation(allocation.disk_bytes, allocation.disk_limit_bytes, false);
        let size = |size| live.readings.size(size).filter(|_| is_known).map(|bytes| bytes as f64);
        // A run did not waste the part of the window before its start.
        self.cpu.add_waste(allocation.cpus, cpu.map(|cpu| cpu.cores / cpu.presence));
        self.memory.add_waste(allocation.memory_bytes, size(Size::Rss));
        self.disk.add_waste(allocation.disk_bytes, size(Size::Disk));
        if !is_known {
            return;
        }
        if let Some(bytes) = size(Size::Rss) {
            self.memory.add_use(bytes, allocation.memory_bytes, allocation.memory_limit_bytes);
        }
        if let Some(bytes) = size(Size::Disk) {
            self.disk.add_use(bytes, allocation.disk_bytes, allocation.disk_limit_bytes);
        }
        self.details.add(&live.details);
        let rate = |counter| live.readings.rate(counter);
        add(&mut self.cache_bytes, size(Size::Cache));
        add(&mut self.total_bytes, size(Size::Total));
        add(&mut self.periods, rate(Counter::Periods));
        add(&mut self.throttled_periods, rate(Counter::ThrottledPeriods));
        add(&mut self.io_read, rate(Counter::IoRead));
        add(&mut self.io_write, rate(Counter::IoWrite));
        add(&mut self.network_rx, rate(Counter::NetworkRx));
        add(&mut self.network_tx, rate(Counter::NetworkTx));
    }

    /// Adds an allocation that only the master knows of.
    pub(crate) fn add_unreported(&mut self, allocation: Allocation) {
        self.has_unreported = true;
        for (resource, allocated) in [
            (&mut self.cpu, allocation.cpus),
            (&mut self.memory, allocation.memory_bytes),
            (&mut self.disk, allocation.disk_bytes),
        ] {
            resource.add_allocation(allocated, None, false);
            resource.add_waste(allocated, None);
        }
    }

    pub(crate) fn allocation(&self) -> Allocation {
        Allocation {
            cpus: self.cpu.allocated,
            memory_bytes: self.memory.allocated,
            disk_bytes: self.disk.allocated,
            ..Allocation::default()
        }
    }

    /// Nothing runs, so zero is known to be every figure.
    pub(crate) fn is_idle(&self) -> bool {
        self.containers == 0 && !self.has_unreported
    }

    /// Of CPU and of memory.
    pub(crate) fn use_and_waste(&self) -> [ResourceUsage; 2] {
        [&self.cpu, &self.memory].map(|sum| ResourceUsage {
            used: sum.used,
            waste: sum.waste,
            ..Default::default()
        })
    }

    pub(crate) fn has_unreported(&self) -> bool {
        self.has_unreported
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        self.has_unreported |= other.has_unreported;
        self.containers += other.containers;
        self.measured += other.measured;
        self.cpu.merge(&other.cpu);
        self.memory.merge(&other.memory);
        self.disk.merge(&other.disk);
        add(&mut self.cache_bytes, other.cache_bytes);
        add(&mut self.total_bytes, other.total_bytes);
        add(&mut self.periods, other.periods);
        add(&mut self.throttled_periods, other.throttled_periods);
        add(&mut self.io_read, other.io_read);
        add(&mut self.io_write, other.io_write);
        add(&mut self.network_rx, other.network_rx);
        add(&mut self.network_tx, other.network_tx);
        self.details.merge(&other.details);
    }

    /// Fills in a row's figures.
    pub(crate) fn into_row(self, row: UsageRow) -> UsageRow {
        let is_idle = self.is_idle();
        UsageRow {
            key: Some(row.key.unwrap_or_default()),
            containers: self.containers,
            containers_measured: self.measured,
            cpu: Some(self.cpu.finish(is_idle)),
            memory: Some(self.memory.finish(is_idle)),
            disk: Some(self.disk.finish(is_idle)),
            cpu_throttled_percent: percent(self.throttled_periods, self.periods),
            memory_cache_bytes: self.cache_bytes,
            memory_total_bytes: self.total_bytes,
            io_read_bytes_per_second: self.io_read,
            io_write_bytes_per_second: self.io_write,
            network_rx_bytes_per_second: self.network_rx,
            network_tx_bytes_per_second: self.network_tx,
            details: self.details.to_api(),
            ..row
        }
    }

    pub(crate) fn unknown_row() -> UsageRow {
        let unknown = Some(ResourceUsage::default());
        UsageRow {
            key: Some(Default::default()),
            cpu: unknown,
            memory: unknown,
            disk: unknown,
            ..UsageRow::default()
        }
    }
}

impl Resource {
    fn merge(&mut self, other: &Self) {
        add(&mut self.used, other.used);
        add(&mut self.allocated, other.allocated);
        add(&mut self.waste, other.waste);
        self.unmeasured_allocated += other.unmeasured_allocated;
        add(&mut self.limit, other.limit);
        self.some_without_limit |= other.some_without_limit;
        self.unlimited |= other.unlimited;
        for (share, more) in
            [(&mut self.of_allocated, &other.of_allocated), (&mut self.of_limit, &other.of_limit)]
        {
            share.part += more.part;
            share.whole += more.whole;
        }
    }

    fn add_use(&mut self, used: f64, allocated: Option<f64>, limit: Option<f64>) {
        add(&mut self.used, Some(used));
        for (share, whole) in [(&mut self.of_allocated, allocated), (&mut self.of_limit, limit)] {
            if let Some(whole) = whole {
                share.part += used;
                share.whole += whole;
            }
        }
    }

    fn add_allocation(&mut self, allocated: Option<f64>, limit: Option<f64>, unlimited: bool) {
        add(&mut self.allocated, allocated);
        add(&mut self.limit, limit);
        self.some_without_limit |= limit.is_none();
        self.unlimited |= unlimited;
    }

    fn add_waste(&mut self, allocated: Option<f64>, used: Option<f64>) {
        match used {
            Some(used) => add(&mut self.waste, allocated.map(|allocated| allocated - used)),
            None => self.unmeasured_allocated += allocated.unwrap_or(0.0),
        }
    }

    fn finish(self, is_idle: bool) -> ResourceUsage {
        let zero = is_idle.then_some(0.0);
        let limit = self.limit.filter(|_| !self.some_without_limit);
        let share = |share: Share| percent(Some(share.part), Some(share.whole));
        ResourceUsage {
            used: self.used.or(zero),
            allocated: self.allocated.map(thousandths).or(zero),
            waste: self.waste.or(zero),
            unmeasured_allocated: self.allocated.or(zero).map(|_| thousandths(self.unmeasured_allocated)),
            limit: limit.map(thousandths),
            unlimited: self.unlimited,
            percent_of_allocated: share(self.of_allocated),
            percent_of_limit: share(self.of_limit).filter(|_| limit.is_some()),
        }
    }
}

fn add(sum: &mut Option<f64>, value: Option<f64>) {
    if let Some(value) = value {
        *sum.get_or_insert(0.0) += value;
    }
}
