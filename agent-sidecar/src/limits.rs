//! The limits that have cost something lately, for `sidelight doctor`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use sidelight_proto::v1::Finding;

use crate::finding::warning;

/// How long a limit is reported after it was last reached.
const REPORT_TTL: Duration = Duration::from_secs(86_400);

/// What a limit costs when it is reached, and what to do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Limit {
    pub(crate) problem: &'static str,
    pub(crate) remedy: &'static str,
}

impl Limit {
    pub(crate) fn finding(self, detail: &str) -> Finding {
        warning("limit-reached", format!("{} ({detail})", self.problem), self.remedy)
    }
}

/// When each limit was last reached, with the details.
#[derive(Clone, Debug, Default)]
pub(crate) struct LimitLog(BTreeMap<Limit, (Instant, String)>);

impl LimitLog {
    pub(crate) fn record(&mut self, limit: Limit, detail: String) {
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
        let recent = self.0.iter().filter(|(_, (at, _))| at.elapsed() < REPORT_TTL);
        recent.map(|(limit, (_, detail))| limit.finding(detail)).collect()
    }
}

/// The most files that this process may have open.
pub(crate) fn descriptor_limit() -> usize {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}
