//! Makes the findings that `sidelight doctor` prints.

use sidelight_proto::v1::{Finding, Severity};

pub(crate) const MAX_SKEW_MS: i64 = 2000;

pub(crate) fn new(severity: Severity, code: &str, problem: impl Into<String>, remedy: &str) -> Finding {
    let (severity, problem) = (severity.into(), problem.into());
    Finding { severity, code: code.into(), problem, remedy: remedy.into(), ..Finding::default() }
}

pub(crate) fn error(code: &str, problem: impl Into<String>, remedy: &str) -> Finding {
    new(Severity::Error, code, problem, remedy)
}

pub(crate) fn warning(code: &str, problem: impl Into<String>, remedy: &str) -> Finding {
    new(Severity::Warning, code, problem, remedy)
}

/// Something is left out because one of the aggregator's limits was reached.
pub(crate) fn limit_reached(problem: String, remedy: &str) -> Finding {
    warning("limit-reached", problem, remedy)
}

pub(crate) fn on_agent(finding: Finding, agent_id: &str, hostname: &str) -> Finding {
    Finding { agent_id: agent_id.into(), hostname: hostname.into(), ..finding }
}
