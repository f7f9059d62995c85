//! Takes in the sidecars' streams, and commits what they bring.

mod admission;
mod committer;
#[cfg(test)]
mod large_tests;
mod output;
mod output_pace;
mod usage;
#[cfg(test)]
mod usage_tests;

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use sidelight_proto::ingest::v1::{Identity, TroubleReceipt, TroubleReport};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::admission::Admission;
use self::committer::Committer;
use self::output_pace::OutputPace;
use crate::model::{AppRules, CallError, Caller, Config, Span, checks};
use crate::state::{Disk, ForeignRuns, Live, Output, Peers, TroubleReports, UsageCache, flush};
use crate::store::agents::{UsageOpening, UsageStart};
use crate::store::output_streams::{Committed, Misplaced, OutputCommit};
use crate::store::{Store, UsageCommit};

/// A stream that has not said hello by then is closed.
pub(crate) const HELLO_TIMEOUT: Duration = Duration::from_secs(30);
/// Replies that may wait for a sidecar to read them.
const REPLY_QUEUE: usize = 4;

/// The messages from a sidecar, or to it.
pub(crate) type Messages<T> = BoxStream<'static, Result<T, CallError>>;

/// What the streams of sidecars write to.
pub(crate) struct Ingest {
    pub(crate) config: Arc<Config>,
    pub(crate) apps: Arc<AppRules>,
    pub(crate) store: Store,
    pub(crate) live: Arc<Live>,
    pub(crate) usage_cache: Arc<UsageCache>,
    pub(crate) output: Arc<Output>,
    pub(crate) disk: Arc<Disk>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) writers: Writers,
    pub(crate) trouble_reports: Arc<TroubleReports>,
    pub(crate) foreign_runs: Arc<ForeignRuns>,
    pub(crate) shutdown: CancellationToken,
    pub(crate) tasks: TaskTracker,
}

/// Groups of commits that a flush interval is spread over.
const GROUPS_PER_FLUSH: u32 = 20;

/// What all streams go through on their way to the store.
pub(crate) struct Writers {
    admission: Admission,
    openings: Committer<UsageOpening, UsageStart>,
    /// It gives the stored span of reports that a commit has extended, if it has.
    usage: Committer<UsageCommit, Option<Span>>,
    output: Committer<OutputCommit, Result<Committed, Misplaced>>,
    output_pace: Arc<OutputPace>,
}

impl Writers {
    pub(crate) fn start(config: &Config, store: &Store, live: Arc<Live>) -> Self {
        let (setting, run_cap_bytes) = (config.flush_interval, config.output.run_cap_bytes);
        let (for_usage, for_output, output_pace) =
            (store.clone(), store.clone(), Arc::new(OutputPace::new(setting)));
        let pace = output_pace.clone();
        let usage = Committer::start(
            move || flush::interval(setting, live.count()) / GROUPS_PER_FLUSH,
            move |commits| {
                let store = for_usage.clone();
                async move { store.commit_usage(commits).await }
            },
        );
        let output = Committer::start(
            move || pace.note(0) / GROUPS_PER_FLUSH,
            move |commits| {
                let store = for_output.clone();
                async move { store.commit_output(commits, run_cap_bytes).await }
            },
        );
        let for_openings = store.clone();
        let openings = Committer::start(
            || Duration::ZERO,
            move |openings| {
                let store = for_openings.clone();
                async move { Ok(store.start_usage(openings).await?.into_iter().map(Ok).collect()) }
            },
        );
        Self { admission: Admission::default(), openings, usage, output, output_pace }
    }
}

impl Ingest {
    /// Runs a stream's session as a task of its own, so that a dropped connection cannot cut a commit short.
    /// Its failure follows its replies, however many of them are waiting.
    fn replies_of<T: Send + 'static, F: Future<Output = Result<(), CallError>> + Send + 'static>(
        &self,
        session: F,
        replies: mpsc::Receiver<Result<T, CallError>>,
    ) -> impl Stream<Item = Result<T, CallError>> + use<T, F> {
        let ended = stream::once(self.tasks.spawn(session));
        ReceiverStream::new(replies).chain(ended.filter_map(|outcome| async { outcome.ok()?.err().map(Err) }))
    }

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
