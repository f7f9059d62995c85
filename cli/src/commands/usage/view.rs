//! A usage answer as a sorted table.

use clap::ValueEnum;
use sidelight_proto::time::Timestamp;
use sidelight_proto::v1::{Consumption, GetUsageResponse, ResourceUsage, UsageRow};

use crate::commands::describe;
use crate::commands::grouping::{self, Grouping, Names};
use crate::terminal::table::{Cell, Table};
use crate::terminal::units::{self, byte_rate, bytes, decimal, percent};
use crate::terminal::{BOLD, DIM, WARNING, paint_lines};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Sort {
    Cpu,
    #[value(alias = "mem")]
    Memory,
    #[value(alias = "cpu_waste")]
    CpuWaste,
    #[value(alias = "memory_waste")]
    MemoryWaste,
    #[value(alias = "key")]
    Name,
}

impl Sort {
    pub(crate) fn order_by(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::CpuWaste => "cpu_waste",
            Self::MemoryWaste => "memory_waste",
            Self::Name => "key",
        }
    }

    /// Puts the largest first and the unknown last, and equals in order of name.
    pub(crate) fn apply(self, rows: &mut [UsageRow]) {
        let figure = |row: &UsageRow| match self {
            Self::Cpu => row.cpu?.used,
            Self::Memory => row.memory?.used,
            Self::CpuWaste => waste(row, row.cpu?),
            Self::MemoryWaste => waste(row, row.memory?),
            Self::Name => None,
        };
        let size = |row: &UsageRow| figure(row).unwrap_or(f64::NEG_INFINITY);
        rows.sort_by(|a, b| size(b).total_cmp(&size(a)).then_with(|| a.name.cmp(&b.name)));
    }
}

/// A column's title, and how to fill it in.
pub(crate) type Column = (&'static str, fn(&UsageRow) -> String);

pub(crate) const LIVE_COLUMNS: [Column; 7] = [
    ("RUNS", |row| match row.containers {
        0 if is_partly_unmeasured(row) => units::UNKNOWN.to_owned(),
        containers => containers.to_string(),
    }),
    ("CPU", |row| decimal(cpu(row).used)),
    ("ALLOC", |row| blank_if_ended(row, decimal(cpu(row).allocated))),
    ("%ALLOC", |row| percent(cpu(row).percent_of_allocated)),
    ("MEMORY", |row| blank_if_ended(row, bytes(memory(row).used))),
    ("ALLOC", |row| blank_if_ended(row, bytes(memory(row).allocated))),
    ("%ALLOC", |row| blank_if_ended(row, percent(memory(row).percent_of_allocated))),
];

const PERIOD_COLUMNS: [Column; 7] = [
    ("RUNS", |row| row.containers.to_string()),
    ("CORE-HOURS", |row| decimal(consumption(row).core_hours_used)),
    ("ALLOC", |row| decimal(consumption(row).core_hours_allocated)),
    ("%ALLOC", |row| percent(cpu(row).percent_of_allocated)),
    ("GIB-HOURS", |row| decimal(consumption(row).gib_hours_used)),
    ("ALLOC", |row| decimal(consumption(row).gib_hours_allocated)),
    ("%ALLOC", |row| percent(memory(row).percent_of_allocated)),
];

const CPU_WASTE: Column = ("CPU-WASTE", |row| decimal(waste(row, cpu(row)).map(|cores| cores.max(0.0))));
const MEMORY_WASTE: Column = ("MEM-WASTE", |row| bytes(waste(row, memory(row)).map(|size| size.max(0.0))));

const WIDE_PERIOD_COLUMNS: [Column; 2] =
    [("MEAN-CPU", |row| decimal(cpu(row).used)), ("MEAN-MEMORY", |row| bytes(memory(row).used))];

const WIDE_LIVE_COLUMNS: [Column; 17] = [
    ("CPU-LIMIT", |row| limit(cpu(row), decimal)),
    ("%LIMIT", |row| percent(cpu(row).percent_of_limit)),
    ("THROTTLED", |row| percent(row.cpu_throttled_percent)),
    ("CPU-WAIT", |row| percent(row.details.and_then(|it| it.cpu_wait_percent))),
    ("IO-WAIT", |row| percent(row.details.and_then(|it| it.io_wait_percent))),
    ("MEM-LIMIT", |row| limit(memory(row), bytes)),
    ("%LIMIT", |row| percent(memory(row).percent_of_limit)),
    ("UNRECLAIMABLE", |row| bytes(row.details.and_then(|it| it.memory_unreclaimable_bytes))),
    ("WORKING-SET", |row| bytes(row.details.and_then(|it| it.memory_working_set_bytes))),
    ("SWAP", |row| bytes(row.details.and_then(|it| it.memory_swap_bytes))),
    ("CACHE", |row| bytes(row.memory_cache_bytes)),
    ("MEM-TOTAL", |row| bytes(row.memory_total_bytes)),
    ("DISK", |row| bytes(row.disk.and_then(|disk| disk.used))),
    ("READ", |row| byte_rate(row.io_read_bytes_per_second)),
    ("WRITE", |row| byte_rate(row.io_write_bytes_per_second)),
    ("NET-IN", |row| byte_rate(row.network_rx_bytes_per_second)),
    ("NET-OUT", |row| byte_rate(row.network_tx_bytes_per_second)),
];

fn cpu(row: &UsageRow) -> ResourceUsage {
    row.cpu.unwrap_or_default()
}

fn memory(row: &UsageRow) -> ResourceUsage {
    row.memory.unwrap_or_default()
}

fn consumption(row: &UsageRow) -> Consumption {
    row.consumption.unwrap_or_default()
}

/// An older aggregator gives neither waste nor what is unmeasured, but a wholly measured row implies it.
fn waste(row: &UsageRow, usage: ResourceUsage) -> Option<f64> {
    let is_implied = usage.unmeasured_allocated.is_none() && row.containers_measured == row.containers;
    if is_implied { usage.waste.or(Some(usage.allocated? - usage.used?)) } else { usage.waste }
}

/// Whether the use of some of the row's CPU allocation is unknown.
pub(crate) fn is_partly_unmeasured(row: &UsageRow) -> bool {
    cpu(row).unmeasured_allocated > Some(0.0)
}

/// A row whose runs have all ended holds nothing, and is there for the CPU that they used.
fn blank_if_ended(row: &UsageRow, figure: String) -> String {
    if row.containers == 0 && !is_partly_unmeasured(row) { String::new() } else { figure }
}

fn limit(usage: ResourceUsage, format: fn(Option<f64>) -> String) -> String {
    if usage.unlimited { "none".to_owned() } else { format(usage.limit) }
}

pub(crate) struct View<'a> {
    pub(crate) groupings: &'a [Grouping],
    pub(crate) wide: bool,
    pub(crate) sort: Sort,
    pub(crate) period: Option<(Timestamp, Timestamp)>,
}

impl View<'_> {
    pub(crate) fn render(&self, answer: &GetUsageResponse, width: Option<usize>) -> String {
        let coverage = describe::coverage_line(answer.coverage);
        if answer.rows.is_empty() {
            return match self.period {
                Some(_) if answer.coverage.is_none_or(|it| it.agents_expected == 0) => paint_lines(
                    WARNING,
                    ["Incomplete: no agent reported in that period, or its history has expired."],
                ),
                Some(_) => format!("Nothing that matches ran in that period.\n{coverage}"),
                None => format!(
                    "Nothing that matches is running. `sidelight runs` lists what has ended.\n{coverage}"
                ),
            };
        }
        let mut notes = vec![match self.period {
            Some((since, until)) => format!("From {}. Memory is RSS.", units::time_range(since, until)),
            None => format!(
                "CPU is in cores, over the last {}. Memory is RSS.",
                units::duration(answer.window_seconds)
            ),
        }];
        if answer.rows.len() < answer.row_count as usize {
            notes.push(format!(
                "{} of {} rows are shown. The total holds them all.",
                answer.rows.len(),
                answer.row_count
            ));
        }
        if self.waste_column().is_some() {
            notes
                .push("Waste is of what is measured. A row that uses more than it holds shows 0, and lowers the total.".to_owned());
        }
        if answer.rows.iter().any(|row| row.shared) {
            notes.push("A shared row shows its whole container, which the total counts once.".to_owned());
        }
        format!("{}\n{}{coverage}", self.table(answer).render(width), paint_lines(DIM, notes))
    }

    /// A line for each row, then the total.
    pub(crate) fn table(&self, answer: &GetUsageResponse) -> Table {
        let keys = grouping::columns(self.groupings);
        let (figures, extra): (_, &[Column]) = if self.period.is_some() {
            (PERIOD_COLUMNS, &WIDE_PERIOD_COLUMNS)
        } else {
            (LIVE_COLUMNS, &WIDE_LIVE_COLUMNS)
        };
        let figures: Vec<_> =
            figures.iter().chain(self.waste_column()).chain(extra.iter().filter(|_| self.wide)).collect();
        let titles = figures.iter().map(|(title, _)| (*title).to_owned());
        let mut table = Table::new(keys.iter().map(Grouping::title).chain(titles).chain([String::new()]));
        if !self.wide {
            // The two allocations, which the percents stand in for, and then the runs.
            table = table.optional([5, 2, 0].map(|figure| keys.len() + figure));
        }
        let cells = |row| figures.iter().map(move |(_, format)| Cell::number(format(row)));

        let names: Vec<_> = answer.rows.iter().map(|row| self.names(&keys, row)).collect();
        let duplicates = grouping::duplicates(&names);
        for (row, mut names) in answer.rows.iter().zip(names.iter().cloned()) {
            // Spark registers a framework of the same name for every job.
            if let (true, Some(key), Grouping::Framework | Grouping::Agent) =
                (duplicates.contains(&names), &row.key, &keys[0])
            {
                names[0] = format!("{} ({})", names[0], keys[0].id(key));
            }
            table.row(names.into_iter().map(Cell::from).chain(cells(row)).chain([self.status_cell(row)]));
        }
        if let Some(total) = answer.total.as_ref().filter(|_| keys != [Grouping::None]) {
            let label = (0..keys.len()).map(|index| Cell::from(if index == 0 { "TOTAL" } else { "" }));
            table.row(label.chain(cells(total)).map(|cell| cell.styled(BOLD)));
        }
        table
    }

    /// The figure that rows are ranked by is shown.
    fn waste_column(&self) -> Option<&'static Column> {
        match self.sort {
            Sort::CpuWaste => Some(&CPU_WASTE),
            Sort::MemoryWaste => Some(&MEMORY_WASTE),
            Sort::Cpu | Sort::Memory | Sort::Name => None,
        }
    }

    fn names(&self, keys: &[Grouping], row: &UsageRow) -> Vec<String> {
        // The row's name has a part for each grouping, and is the only place that gives the host name.
        let parts: Vec<_> = row.name.split(" / ").collect();
        let position = self.groupings.iter().position(|grouping| *grouping == Grouping::Agent);
        let agent = position.filter(|_| parts.len() == self.groupings.len()).map_or("", |index| parts[index]);
        let names = Names { framework: &row.framework_name, agent };
        let key = row.key.clone().unwrap_or_default();
        keys.iter().map(|grouping| grouping.format(&key, &names)).collect()
    }

    fn status_cell(&self, row: &UsageRow) -> Cell {
        let unmeasured = row.containers.saturating_sub(row.containers_measured);
        let shared = if row.shared { "shared" } else { "" };
        let ranked = if self.sort == Sort::MemoryWaste { memory(row) } else { cpu(row) };
        // Over a period nearly every row lacks a few seconds, which is not worth a mention.
        let threshold = if self.period.is_some() { ranked.allocated.unwrap_or(0.0) / 100.0 } else { 0.0 };
        match (self.period, unmeasured) {
            (None, 1..) => Cell::from(format!("{unmeasured} unmeasured {shared}").trim_end()).styled(WARNING),
            _ if ranked.unmeasured_allocated > Some(threshold) => {
                let extent = if ranked.used.is_some() { "partly " } else { "" };
                Cell::from(format!("{extent}unmeasured {shared}").trim_end()).styled(WARNING)
            }
            (None, 0) if row.containers == 0 && !row.shared => Cell::from("ended").styled(DIM),
            _ => Cell::from(shared).styled(DIM),
        }
    }
}
