//! Makes the findings that `sidelight doctor` prints.

use sidelight_proto::v1::{Finding, Severity};

pub(crate) const MAX_SKEW_MS: i64 = 2000;

pub(crate) fn finding(severity: Severity, code: &str, problem: String, remedy: &str) -> Finding {
    Finding {
        severity: severity.into(),
        code: code.into(),
        problem,
        remedy: remedy.into(),
        ..Finding::default()
    }
}

/// Something is left out because one of the aggregator's limits was reached.
pub(crate) fn limit_reached(problem: String, remedy: &str) -> Finding {
    finding(Severity::Warning, "limit-reached", problem, remedy)
}
