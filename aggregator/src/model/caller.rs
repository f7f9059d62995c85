//! What a caller may do, and whose runs it may see.

use std::str::FromStr;
use std::sync::Arc;

use sidelight_proto::ingest::v1::RunRecord;

use super::error::CallError;

/// Something that a token can allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Right {
    /// Report as a sidecar.
    Push,
    /// Usage, runs, history, forecasts, advice, findings and metrics.
    Usage,
    /// `stdout` and `stderr`.
    Output,
    /// Listings of sandboxes, and their other files.
    Files,
}

impl Right {
    const ALL: [Self; 4] = [Self::Push, Self::Usage, Self::Output, Self::Files];

    /// Its name in the token file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Push => "push",
            Self::Usage => "usage",
            Self::Output => "output",
            Self::Files => "files",
        }
    }
}

impl FromStr for Right {
    type Err = super::error::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found = Self::ALL.into_iter().find(|right| right.name().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| super::error::Error("the rights are push, usage, output and files".into()))
    }
}

/// The runs that a limited caller may see: those that match any of the values.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct TokenScope {
    pub(crate) framework_ids: Vec<String>,
    pub(crate) principals: Vec<String>,
    pub(crate) roles: Vec<String>,
}

impl TokenScope {
    pub(crate) fn covers(&self, run: &RunRecord) -> bool {
        self.framework_ids.contains(&run.framework_id)
            || self.principals.contains(&run.principal)
            || self.roles.contains(&run.role)
    }
}

/// Whoever made a request, as the gate found it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Caller {
    pub(crate) rights: Vec<Right>,
    /// `None` sees every run.
    pub(crate) token_scope: Option<Arc<TokenScope>>,
    /// The only host that it may push for.
    pub(crate) host: Option<Arc<str>>,
    /// The hash of its token, by which its share of the limits is counted.
    pub(crate) token: Option<Arc<str>>,
}

impl Caller {
    /// The aggregator itself, and everyone where there are no tokens.
    pub(crate) fn unlimited() -> Self {
        Self { rights: Right::ALL.into(), token_scope: None, host: None, token: None }
    }

    pub(crate) fn token_scope(&self) -> Option<Arc<TokenScope>> {
        self.token_scope.clone()
    }

    pub(crate) fn token(&self) -> Option<Arc<str>> {
        self.token.clone()
    }

    pub(crate) fn is_for_one_host(&self) -> bool {
        self.host.is_some()
    }

    pub(crate) fn require(&self, right: Right) -> Result<(), CallError> {
        if self.rights.contains(&right) {
            return Ok(());
        }
        Err(CallError::permission_denied(format!(
            "this token lacks the right {:?}; use one that has it",
            right.name()
        )))
    }

    /// A sandbox's other files need a right of their own, even where they are archived.
    pub(crate) fn require_file(&self, file: &str) -> Result<(), CallError> {
        self.require(if matches!(file, "" | "stdout" | "stderr") { Right::Output } else { Right::Files })
    }

    pub(crate) fn require_whole_cluster(&self) -> Result<(), CallError> {
        match self.token_scope {
            None => Ok(()),
            Some(_) => Err(CallError::permission_denied(
                "this call is about the whole cluster, and this token is limited to some frameworks or roles; use one that is not",
            )),
        }
    }

    pub(crate) fn require_host(&self, hostname: &str) -> Result<(), CallError> {
        match &self.host {
            Some(host) if !host.eq_ignore_ascii_case(hostname) => Err(CallError::permission_denied(format!(
                "this token may push only for {host}, and the agent calls itself {hostname:?}; use that host's token"
            ))),
            _ => Ok(()),
        }
    }
}
