//! What is searched for.

use std::ops::Range;

use sidelight_proto::v1::Cause;

use crate::model::{Selection, outcome};
use crate::store::run_sums::class;

/// Where a page ends: a run's start time, or the figure that it is sorted by, and its row.
pub(crate) type RunPosition = (i64, i64);

#[derive(Clone, Debug, Default)]
pub(crate) struct RunSearch {
    pub(crate) selection: Selection,
    /// Selector values match as prefixes.
    pub(crate) prefixes: bool,
    /// Only runs that had not ended before this time.
    pub(crate) since_ms: Option<i64>,
    /// Only runs that started before this time.
    pub(crate) until_ms: Option<i64>,
    pub(crate) live: Option<bool>,
    pub(crate) failed: Option<bool>,
    /// An empty list allows all.
    pub(crate) causes: Vec<Cause>,
    /// The totals are to count the matches by cause.
    pub(crate) counts_causes: bool,
}

impl RunSearch {
    pub(super) fn is_for_failures(&self) -> bool {
        let are_failures =
            !self.causes.is_empty() && self.causes.iter().copied().all(outcome::is_always_failure);
        self.failed == Some(true) || are_failures
    }

    /// The sums of runs know no causes, and cannot leave out failures.
    pub(super) fn can_use_sums(&self) -> bool {
        self.failed.is_none() && self.causes.is_empty() && !self.counts_causes
    }
}

/// The runs of a class that started within a span.
pub(super) type ClassRange = (i64, Range<i64>);

/// For each class, the starts that a match can have.
pub(crate) fn class_ranges(search: &RunSearch) -> Vec<ClassRange> {
    let classes = (class::LIVE..class::ENDED.end)
        .filter(|class| search.live.is_none_or(|live| live == (*class == class::LIVE)));
    let from_ms = |class| search.since_ms.map_or(i64::MIN, |since_ms| class::earliest_start(class, since_ms));
    classes.map(|class| (class, from_ms(class)..search.until_ms.unwrap_or(i64::MAX))).collect()
}
