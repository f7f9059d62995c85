//! Task output: its archive, and the calls that read it.

mod archive;
mod attempt;
pub(crate) mod block;
mod choose;
mod config;
mod cursor;
pub(crate) mod entry;
mod evict;
mod feed;
mod file;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz_checks;
pub(crate) mod intake;
mod lines;
pub(crate) mod links;
mod listing;
mod news;
mod older_tasks;
mod others;
mod paths;
mod presence;
pub(crate) mod read;
mod refill;
mod relay;
mod scan;
mod state;
mod subscribe;
mod tail;
#[cfg(test)]
pub(crate) mod tests;
mod topics;
pub(crate) mod upkeep;

use std::pin::pin;
use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::Status;

pub use self::config::{OutputConfig, OutputPolicy};
pub(crate) use self::listing::list_files;
pub(crate) use self::subscribe::subscribe;
use crate::Shared;
use crate::access::{Caller, Permit, Permits};
use crate::fleet::{self, Duty};
use crate::run::Run;
use crate::store::{Store, StoreError};

pub(crate) const STANDARD_FILES: [&str; 2] = ["stdout", "stderr"];
/// Linux's `PATH_MAX`.
const MAX_PATH_BYTES: usize = 4096;

/// One reader's share of [`OutputConfig::max_readers`].
type Place = Permit;

/// What ingest, upkeep and readers share.
pub(crate) struct Output {
    pub(crate) feed: feed::Feed,
    pub(crate) links: links::Links,
    pub(crate) relay: relay::Relay,
    pub(crate) damage: archive::Damage,
    pub(crate) refused_paths: paths::Refusals,
    pub(crate) intake: parking_lot::Mutex<intake::Intake>,
    places: Permits,
    /// Held while blocks are added or deleted, so that a new one is never taken for a stray.
    upkeep: Mutex<()>,
}

impl Output {
    pub(crate) async fn new(store: &Store, config: &OutputConfig) -> Result<Self, StoreError> {
        Ok(Self {
            feed: feed::Feed::new(store.output_state().await?.last_sequence),
            links: Default::default(),
            relay: Default::default(),
            damage: Default::default(),
            refused_paths: Default::default(),
            intake: Default::default(),
            places: Permits::new(
                config.max_readers as usize,
                "reads of output",
                "close some, or raise --output-max-readers",
            ),
            upkeep: Mutex::default(),
        })
    }

    pub(crate) fn readers(&self, config: &OutputConfig) -> u64 {
        u64::from(config.max_readers) - self.places.free() as u64
    }

    fn admit(&self, caller: &Caller) -> Result<Place, Status> {
        self.places.try_acquire(caller)
    }
}

/// Starts the work that goes on in the background.
pub(crate) fn start(shared: &Arc<Shared>) {
    shared.tasks.spawn(feed::run(shared.clone(), shared.live.subscribe()));
    fleet::spawn_duty(shared, Duty::Output, upkeep::run);
    if shared.store.is_shared() {
        shared.tasks.spawn(relay::run(shared.clone()));
        shared.tasks.spawn(others::forget_expired_damage(shared.clone()));
    }
}

/// Refuses a path that cannot be within a sandbox. The sidecar guards against the rest.
pub(crate) fn check_path(path: &str) -> Result<(), Status> {
    if path.len() > MAX_PATH_BYTES {
        return Err(Status::invalid_argument(format!(
            "a path may be {MAX_PATH_BYTES} bytes long; shorten it"
        )));
    }
    if path.is_empty()
        || path.starts_with('/')
        || path.contains('\0')
        || path.split('/').any(|name| name == "..")
    {
        return Err(Status::invalid_argument(format!(
            "{path:?} is not a path within a sandbox; give it from the sandbox's top and without `..`, as in logs/app.log"
        )));
    }
    Ok(())
}

/// The run's policy, unless that hides its output.
fn readable(shared: &Shared, run: &Run) -> Result<OutputPolicy, Status> {
    match shared.config.output.policy(&run.record) {
        OutputPolicy::Off => Err(Status::permission_denied(format!(
            "output is switched off for the framework {:?}; the aggregator's --output-policy can switch it on",
            run.record.framework_id
        ))),
        policy => Ok(policy),
    }
}

pub(crate) fn no_run() -> Status {
    Status::not_found("no run that matches has been seen; `sidelight runs` lists those that are known")
}

fn run_deleted() -> Status {
    Status::not_found("the run has just passed retention, and its output with it")
}

async fn unless_stopping<T>(
    shutdown: &CancellationToken,
    work: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    shutdown.run_until_cancelled(work).await.ok_or(StoreError::Closed)?
}

/// Holds a reader's place for as long as its stream lasts, and fails the stream at shutdown
/// or when the shared database is lost.
fn until_stopping<T: Send + 'static>(
    shared: &Shared,
    place: Place,
    items: impl Stream<Item = Result<T, Status>> + Send + 'static,
) -> BoxStream<'static, Result<T, Status>> {
    let shutdown = shared.shutdown.clone();
    let guarded = async_stream::try_stream! {
        let (_place, mut items) = (place, pin!(items));
        while let Some(item) = unless_stopping(&shutdown, async { items.next().await.transpose() }).await? {
            yield item;
        }
    };
    match shared.fleet.tether() {
        Ok(tether) => tether.hold(guarded),
        Err(away) => futures_util::stream::iter([Err(away)]).boxed(),
    }
}
