//! A problem on this host with its remedy, for `sidelight doctor`.

use sidelight_proto::v1::{Finding, Severity};

pub(crate) fn finding(
    severity: Severity,
    code: &str,
    problem: impl Into<String>,
    remedy: impl Into<String>,
) -> Finding {
    Finding {
        severity: severity.into(),
        code: code.to_owned(),
        problem: problem.into(),
        remedy: remedy.into(),
        ..Finding::default()
    }
}

pub(crate) fn warning(code: &str, problem: impl Into<String>, remedy: impl Into<String>) -> Finding {
    finding(Severity::Warning, code, problem, remedy)
}
