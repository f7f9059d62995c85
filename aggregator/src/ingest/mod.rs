//! Takes in the sidecars' streams, and commits what they bring.

mod checks;
mod committer;
#[cfg(test)]
mod large_tests;
mod output;
mod usage;
#[cfg(test)]
mod usage_tests;

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::BoxStream;
use sidelight_proto::ingest::v1::{Identity, TroubleReceipt, TroubleReport};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::checks::check_record;
pub(crate) use self::committer::Committer;
use crate::model::{CallError, Caller, Config};
use crate::state::{Disk, ForeignRuns, Live, Output, Peers, TroubleReports, UsageCache};
use crate::store::Store;

/// A stream that has not said hello by then is closed.
pub(crate) const HELLO_TIMEOUT: Duration = Duration::from_secs(30);
/// Replies that may wait for a sidecar to read them.
const REPLY_QUEUE: usize = 4;

/// The messages from a sidecar, or to it.
pub(crate) type Messages<T> = BoxStream<'static, Result<T, CallError>>;

/// What the streams of sidecars write to.
pub(crate) struct Ingest {
    pub(crate) config: Arc<Config>,
    pub(crate) store: Store,
    pub(crate) live: Arc<Live>,
    pub(crate) usage_cache: Arc<UsageCache>,
    pub(crate) output: Arc<Output>,
    pub(crate) disk: Arc<Disk>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) committer: Committer,
    pub(crate) trouble_reports: Arc<TroubleReports>,
    pub(crate) foreign_runs: Arc<ForeignRuns>,
    pub(crate) shutdown: CancellationToken,
    pub(crate) tasks: TaskTracker,
}

impl Ingest {
    pub(crate) fn report_trouble(
        &self,
        caller: &Caller,
        mut report: TroubleReport,
    ) -> Result<TroubleReceipt, CallError> {
        caller.require_host(report.identity.as_ref().map_or("", |identity| &identity.hostname))?;
        checks::trim_findings(&mut report.findings);
        self.trouble_reports.note(report);
        Ok(TroubleReceipt {})
    }
}

/// Checks that a hello names an agent, and one that the caller may speak for.
async fn admit(service: &Ingest, caller: &Caller, identity: Option<Identity>) -> Result<Identity, CallError> {
    let identity = checks::check_identity(identity)?;
    caller.require_host(&identity.hostname)?;
    if caller.is_for_one_host()
        && let Some(hostname) = service.store.hostname_of(identity.agent_id.clone()).await?
    {
        let taken = |_| {
            CallError::permission_denied("that agent id has been reported by another host than this token's")
        };
        caller.require_host(&hostname).map_err(taken)?;
    }
    Ok(identity)
}
