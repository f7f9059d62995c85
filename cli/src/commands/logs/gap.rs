//! Bytes that are missing from a task's output.

use sidelight_proto::v1::{Gap, GapReason};

use crate::error::{Error, Exit, Result};
use crate::terminal::text::count;

/// What is missing, and why.
pub(crate) fn describe_gap(gap: &Gap) -> String {
    let why = match gap.reason() {
        GapReason::Rotated => "log rotation removed them before they were read",
        GapReason::Truncated => "the file was cut short before they were read",
        GapReason::Deleted => "the file was deleted before they were read",
        GapReason::Expired => "they have passed retention",
        GapReason::Evicted => "they gave way when the archive ran out of space",
        GapReason::Capped => "the run passed its cap on archived output",
        GapReason::NotArchived => "they were not archived, and the sandbox cannot be read",
        GapReason::Damaged => "the block that held them is damaged",
        GapReason::Unreadable => "the sidecar could not read the file, or refused to",
        GapReason::ContainerLogger => {
            "the agent's --container_logger put nothing in the sandbox; `sidelight doctor` names it"
        }
        GapReason::Unspecified => "the reason is not known",
    };
    let amount =
        gap.length.map_or_else(|| "an unknown number of bytes".to_owned(), |length| count(length, "byte"));
    format!("{amount} missing at offset {}: {why}", gap.offset)
}

/// Succeeds only if no gap was met.
pub(super) fn fail_on_gaps(gaps: u64) -> Result {
    match gaps {
        0 => Ok(()),
        _ => Err(Error::new(Exit::Gap, format!("the output is incomplete: it has {}", count(gaps, "gap")))),
    }
}
