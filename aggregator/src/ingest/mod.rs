//! The service that sidecars push to.

mod checks;
mod committer;
mod foreign_runs;
#[cfg(test)]
mod large_tests;
mod output;
pub(crate) mod pace;
mod usage;
#[cfg(test)]
mod usage_tests;

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use sidelight_proto::ingest::v1::ingest_service_server::IngestService;
use sidelight_proto::ingest::v1::{
    Identity, OutputDown, OutputUp, TroubleReceipt, TroubleReport, UsageDown, UsageUp,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

pub(crate) use self::checks::check_record;
pub(crate) use self::committer::Committer;
pub(crate) use self::foreign_runs::ForeignRuns;
use crate::Shared;
use crate::access::Caller;

/// A stream that has not said hello by then is closed.
pub(crate) const HELLO_TIMEOUT: Duration = Duration::from_secs(30);
/// Replies that may wait for a sidecar to read them.
const REPLY_QUEUE: usize = 4;

pub(crate) struct Ingest(pub(crate) Arc<Shared>);

/// Checks that a hello names an agent, and one that the caller may speak for.
async fn admit(shared: &Shared, caller: &Caller, identity: Option<Identity>) -> Result<Identity, Status> {
    let identity = checks::check_identity(identity)?;
    caller.require_host(&identity.hostname)?;
    if caller.is_for_one_host()
        && let Some(hostname) = shared.store.hostname_of(identity.agent_id.clone()).await?
    {
        let taken = |_| {
            Status::permission_denied("that agent id has been reported by another host than this token's")
        };
        caller.require_host(&hostname).map_err(taken)?;
    }
    Ok(identity)
}

#[tonic::async_trait]
impl IngestService for Ingest {
    type PushUsageStream = BoxStream<'static, Result<UsageDown, Status>>;
    type PushOutputStream = BoxStream<'static, Result<OutputDown, Status>>;

    async fn push_usage(
        &self,
        request: Request<Streaming<UsageUp>>,
    ) -> Result<Response<Self::PushUsageStream>, Status> {
        let (replies, outbound) = mpsc::channel(REPLY_QUEUE);
        let (shared, caller) = (self.0.clone(), Caller::of(&request)?);
        let tether = shared.fleet.tether()?;
        // A task of its own, so that a dropped connection cannot cut a commit short.
        self.0.tasks.spawn(async move {
            if let Err(status) = usage::receive(&shared, &caller, request.into_inner(), &replies).await {
                let _ = replies.try_send(Err(status));
            }
        });
        Ok(Response::new(tether.hold(ReceiverStream::new(outbound).map_ok(|reply| *reply))))
    }

    async fn push_output(
        &self,
        request: Request<Streaming<OutputUp>>,
    ) -> Result<Response<Self::PushOutputStream>, Status> {
        let (replies, outbound) = mpsc::channel(REPLY_QUEUE);
        let (shared, caller) = (self.0.clone(), Caller::of(&request)?);
        let tether = shared.fleet.tether()?;
        let session = self
            .0
            .tasks
            .spawn(async move { output::receive(&shared, &caller, request.into_inner(), &replies).await });
        // The failure goes last, however many replies are waiting before it.
        let failure = stream::once(session).filter_map(|outcome| async { outcome.ok()?.err().map(Err) });
        Ok(Response::new(tether.hold(ReceiverStream::new(outbound).chain(failure))))
    }

    async fn report_trouble(
        &self,
        request: Request<TroubleReport>,
    ) -> Result<Response<TroubleReceipt>, Status> {
        let caller = Caller::of(&request)?;
        let mut report = request.into_inner();
        caller.require_host(report.identity.as_ref().map_or("", |identity| &identity.hostname))?;
        checks::trim_findings(&mut report.findings);
        self.0.troubles.note(report);
        Ok(Response::new(TroubleReceipt {}))
    }
}
