//! The stored formats.

pub(crate) mod framework_sums;
pub(crate) mod history_block;
pub(crate) mod interval_log;
pub(crate) mod output_block;
pub(crate) mod output_entry;
pub(crate) mod packing;
pub(crate) mod progress;
pub(crate) mod series;
pub(crate) mod usage_change;
mod varint;
