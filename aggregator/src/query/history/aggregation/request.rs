//! What a query of history asks for, its limits, and why it may be refused.

use crate::codec::series::Kind;
use crate::model::{Grouping, Selection, Span, Steps, StoreError, Tier};

pub(crate) const MAX_SERIES: usize = 1000;

#[derive(Clone)]
pub(crate) struct Query {
    pub(crate) selection: Selection,
    pub(crate) grouping: Grouping,
    pub(crate) steps: Steps,
    pub(crate) step_count: usize,
    /// The time to read, in pieces, each with the coarsest tier that can tell its edges and steps.
    pub(crate) parts: Vec<(Tier, Span)>,
    pub(crate) source: Source,
    /// Whether peaks and percentiles are wanted.
    pub(crate) with_levels: bool,
    pub(crate) max_groups: usize,
}

/// What a query reads.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    Runs,
    /// Runs with their details, and with those of their hosts if each group is whole agents.
    RunsInDetail,
    Series(Kind),
    /// Only for a query of one step.
    Accounts,
}

impl Query {
    pub(crate) fn series(&self) -> Option<Kind> {
        if let Source::Series(kind) = self.source { Some(kind) } else { None }
    }
}

/// Why a query was not answered. Callers know what to suggest instead.
#[derive(Debug)]
pub(crate) enum QueryError {
    /// At least this many.
    Groups(usize),
    Runs,
    Rows,
    Accounts,
    /// Another aggregator has expired something that was to be read.
    ExpiredMeanwhile,
    Store(StoreError),
}

impl From<StoreError> for QueryError {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}
