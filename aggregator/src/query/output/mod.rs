//! The calls that read task output.

mod agent_watch;
mod attempt;
mod choose;
pub(crate) mod cursor;
mod file;
mod lines;
mod listing;
mod piece;
pub(crate) mod read;
pub(crate) mod result;
mod sandbox_fallback;
mod scan;
pub(crate) mod search;
mod subscribe;
mod tail;
mod task_phase;
#[cfg(test)]
pub(crate) mod tests;

use std::pin::pin;
use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use tokio_util::sync::CancellationToken;

pub(crate) use self::listing::list_files;
pub(crate) use self::subscribe::subscribe;
use crate::model::{CallError, Caller, Config, OutputPolicy, Run, STANDARD_FILES, StoreError};
use crate::state::output::archive::Archive;
use crate::state::output::paths;
use crate::state::permits::Permit;
use crate::state::{Cluster, Live, Output, Peers};
use crate::store::Store;

const MAX_FILES: usize = 100;

/// What reads and subscriptions are served from.
pub(crate) struct OutputQueries {
    pub(crate) config: Arc<Config>,
    pub(crate) store: Store,
    pub(crate) live: Arc<Live>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) output: Arc<Output>,
    pub(crate) shutdown: CancellationToken,
}

impl OutputQueries {
    fn archive(&self) -> Archive<'_> {
        self.output.archive(&self.store)
    }
}

/// The archived files that a request names, or else the standard ones.
fn files_to_read(mut files: Vec<String>, caller: &Caller) -> Result<Vec<String>, CallError> {
    if files.len() > MAX_FILES {
        return Err(CallError::invalid_argument(format!("a request may name {MAX_FILES} files; split it")));
    }
    files.iter().try_for_each(|file| paths::check_archivable(file))?;
    if files.is_empty() {
        files = STANDARD_FILES.map(String::from).into();
    }
    files.iter().try_for_each(|file| caller.require_file(file)).map(|()| files)
}

/// The run's policy, unless that hides its output.
fn readable(service: &OutputQueries, run: &Run) -> Result<OutputPolicy, CallError> {
    match service.config.output.policy(&run.record) {
        OutputPolicy::Off => Err(CallError::permission_denied(format!(
            "output is switched off for the framework {:?}; the aggregator's --output-policy can switch it on",
            run.record.framework_id
        ))),
        policy => Ok(policy),
    }
}

pub(crate) fn no_run() -> CallError {
    CallError::not_found("no run that matches has been seen; `sidelight runs` lists those that are known")
}

fn run_deleted() -> CallError {
    CallError::not_found("the run has just passed retention, and its output with it")
}

async fn unless_stopping<T>(
    shutdown: &CancellationToken,
    work: impl Future<Output = Result<T, CallError>>,
) -> Result<T, CallError> {
    shutdown.run_until_cancelled(work).await.ok_or(StoreError::Closed)?
}

/// Holds a reader's permit for as long as its stream lasts, and fails the stream at shutdown
/// or when the shared database is lost.
fn until_stopping<T: Send + 'static>(
    service: &OutputQueries,
    permit: Permit,
    items: impl Stream<Item = Result<T, CallError>> + Send + 'static,
) -> BoxStream<'static, Result<T, CallError>> {
    let shutdown = service.shutdown.clone();
    let guarded = async_stream::try_stream! {
        let (_permit, mut items) = (permit, pin!(items));
        while let Some(item) = unless_stopping(&shutdown, async { items.next().await.transpose() }).await? {
            yield item;
        }
    };
    match service.peers.stream_guard() {
        Ok(stream_guard) => stream_guard.hold(guarded),
        Err(away) => futures_util::stream::iter([Err(away)]).boxed(),
    }
}
