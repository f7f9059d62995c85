//! Indexes of runs lead with a class, so that the runs of a period are found from their starts alone:
//! one that is at most an hour long started at most an hour before the period.

use std::ops::Range;

use crate::model::{DAY_MS, HOUR_MS, Run};

pub(in crate::store) const LIVE: i64 = 0;
/// Ended, but not in the sums: a nested run that can match without its parent.
pub(in crate::store) const LOOSE: i64 = 1;
/// Ended and in the sums, by length.
pub(in crate::store) const SUMMED: Range<i64> = 2..2 + LONGEST_MS.len() as i64;
pub(in crate::store) const ENDED: Range<i64> = LOOSE..SUMMED.end;

/// Stored classes depend on these.
const LONGEST_MS: [i64; 7] = [60_000, 480_000, HOUR_MS, 8 * HOUR_MS, 3 * DAY_MS, 24 * DAY_MS, i64::MAX];

/// Right for any run but a nested one whose parent has ended, which settling its shares moves.
pub(in crate::store) fn likely(run: &Run) -> i64 {
    match run.ended_at_ms() {
        None => LIVE,
        Some(_) if run.is_nested() => LOOSE,
        Some(ended_ms) => of_length(run.record.started_at_ms, ended_ms),
    }
}

pub(super) fn of_length(started_ms: i64, ended_ms: i64) -> i64 {
    SUMMED.start + LONGEST_MS.partition_point(|longest| *longest < ended_ms.saturating_sub(started_ms)) as i64
}

/// No run of the class that started before this lasted until `since_ms`.
pub(in crate::store) fn earliest_start(class: i64, since_ms: i64) -> i64 {
    match usize::try_from(class - SUMMED.start).map(|index| LONGEST_MS[index]) {
        Ok(longest_ms) if longest_ms < i64::MAX => since_ms.saturating_sub(longest_ms),
        _ => i64::MIN,
    }
}

/// For `IN (…)`.
pub(in crate::store) fn list(classes: Range<i64>) -> String {
    classes.map(|class| class.to_string()).collect::<Vec<_>>().join(", ")
}
