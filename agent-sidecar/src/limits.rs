//! The limits that have cost something lately, for `sidelight doctor`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use sidelight_proto::v1::{Finding, Severity};

use crate::finding::finding;

/// How long a limit is reported after it was last reached.
const REPORTED_FOR: Duration = Duration::from_secs(86_400);

/// What a limit costs when it is reached, and what to do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Limit {
    pub(crate) problem: &'static str,
    pub(crate) remedy: &'static str,
}

impl Limit {
    pub(crate) fn finding(self, detail: &str) -> Finding {
        finding(Severity::Warning, "limit-reached", format!("{} ({detail})", self.problem), self.remedy)
    }
}

/// When each limit was last reached, and the figure and the place.
#[derive(Clone, Debug, Default)]
pub(crate) struct Reached(BTreeMap<Limit, (Instant, String)>);

impl Reached {
    pub(crate) fn note(&mut self, limit: Limit, detail: String) {
        self.0.insert(limit, (Instant::now(), detail));
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        for (limit, last) in &other.0 {
            if self.0.get(limit).is_none_or(|known| known.0 < last.0) {
                self.0.insert(*limit, last.clone());
            }
        }
    }

    pub(crate) fn findings(&self) -> Vec<Finding> {
        let recent = self.0.iter().filter(|(_, (at, _))| at.elapsed() < REPORTED_FOR);
        recent.map(|(limit, (_, detail))| limit.finding(detail)).collect()
    }
}
