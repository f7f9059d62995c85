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

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use sidelight_proto::ingest::v1::{
    Identity, OutputDown, OutputUp, TroubleReceipt, TroubleReport, UsageDown, UsageUp,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::checks::check_record;
pub(crate) use self::committer::Committer;
use crate::model::caller::Caller;
use crate::model::config::Config;
use crate::model::error::CallError;
use crate::state::disk::Disk;
use crate::state::fleet::Fleet;
use crate::state::foreign_runs::ForeignRuns;
use crate::state::live::Live;
use crate::state::output::Output;
use crate::state::overview::Overview;
use crate::state::troubles::Troubles;
use crate::store::Store;

/// A stream that has not said hello by then is closed.
pub(crate) const HELLO_TIMEOUT: Duration = Duration::from_secs(30);
/// Replies that may wait for a sidecar to read them.
const REPLY_QUEUE: usize = 4;

/// A sidecar's messages.
pub(crate) type Inbound<T> = BoxStream<'static, Result<T, CallError>>;

/// What the streams of sidecars write to.
pub(crate) struct Ingest {
    pub(crate) config: Arc<Config>,
    pub(crate) store: Store,
    pub(crate) live: Arc<Live>,
    pub(crate) overview: Arc<Overview>,
    pub(crate) output: Arc<Output>,
    pub(crate) disk: Arc<Disk>,
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) committer: Committer,
    pub(crate) troubles: Arc<Troubles>,
    pub(crate) foreign_runs: Arc<ForeignRuns>,
    pub(crate) shutdown: CancellationToken,
    pub(crate) tasks: TaskTracker,
}

impl Ingest {
    pub(crate) fn push_usage(
        self: &Arc<Self>,
        caller: Caller,
        inbound: Inbound<UsageUp>,
    ) -> Result<BoxStream<'static, Result<UsageDown, CallError>>, CallError> {
        let (replies, outbound) = mpsc::channel(REPLY_QUEUE);
        let (service, tether) = (self.clone(), self.fleet.tether()?);
        // A task of its own, so that a dropped connection cannot cut a commit short.
        self.tasks.spawn(async move {
            if let Err(error) = usage::receive(&service, &caller, inbound, &replies).await {
                let _ = replies.try_send(Err(error));
            }
        });
        Ok(tether.hold(ReceiverStream::new(outbound).map_ok(|reply| *reply)))
    }

    pub(crate) fn push_output(
        self: &Arc<Self>,
        caller: Caller,
        inbound: Inbound<OutputUp>,
    ) -> Result<BoxStream<'static, Result<OutputDown, CallError>>, CallError> {
        let (replies, outbound) = mpsc::channel(REPLY_QUEUE);
        let (service, tether) = (self.clone(), self.fleet.tether()?);
        let session =
            self.tasks.spawn(async move { output::receive(&service, &caller, inbound, &replies).await });
        // The failure goes last, however many replies are waiting before it.
        let failure = stream::once(session).filter_map(|outcome| async { outcome.ok()?.err().map(Err) });
        Ok(tether.hold(ReceiverStream::new(outbound).chain(failure)))
    }

    pub(crate) fn report_trouble(
        &self,
        caller: &Caller,
        mut report: TroubleReport,
    ) -> Result<TroubleReceipt, CallError> {
        caller.require_host(report.identity.as_ref().map_or("", |identity| &identity.hostname))?;
        checks::trim_findings(&mut report.findings);
        self.troubles.note(report);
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
