//! `sidelight usage --csv`.

use sidelight_proto::v1::{GetUsageResponse, UsageRow};

use crate::commands::details;
use crate::commands::grouping::{self, Grouping};
use crate::error::Result;
use crate::terminal::csv;

pub(super) fn print(answer: &GetUsageResponse, groupings: &[Grouping]) -> Result {
    let mut header = grouping::csv_header(groupings);
    header.push("shared".to_owned());
    header.extend(fields(&UsageRow::default()).map(|(name, _)| name.to_owned()));
    let line = |row: &UsageRow| {
        let mut line = grouping::csv_fields(groupings, row.key.as_ref(), &row.name);
        line.push(row.shared.to_string());
        line.extend(fields(row).map(|(_, value)| csv::optional(value)));
        line
    };
    csv::print([header].into_iter().chain(answer.rows.iter().map(line)))
}

fn fields(row: &UsageRow) -> impl Iterator<Item = (&'static str, Option<f64>)> + use<> {
    let [cpu, memory, disk] = [row.cpu, row.memory, row.disk].map(Option::unwrap_or_default);
    let hours = row.consumption.unwrap_or_default();
    let own = [
        ("containers", Some(row.containers.into())),
        ("containers_measured", Some(row.containers_measured.into())),
        ("cpu_used", cpu.used),
        ("cpu_allocated", cpu.allocated),
        ("cpu_waste", cpu.waste),
        ("cpu_unmeasured", cpu.unmeasured_allocated),
        ("memory_used", memory.used),
        ("memory_allocated", memory.allocated),
        ("memory_waste", memory.waste),
        ("memory_unmeasured", memory.unmeasured_allocated),
        ("disk_used", disk.used),
        ("disk_allocated", disk.allocated),
        ("core_hours_used", hours.core_hours_used),
        ("core_hours_allocated", hours.core_hours_allocated),
        ("gib_hours_used", hours.gib_hours_used),
        ("gib_hours_allocated", hours.gib_hours_allocated),
    ];
    own.into_iter().chain(details::rate_fields!(row)).chain(details::fields(row.details))
}
