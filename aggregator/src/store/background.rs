//! Runs blocking work away from the async threads.

use std::any::Any;

use tokio::runtime::Handle;

use crate::model::{Result, StoreError};

/// On a busy core, a thread with this niceness gets a third of the time that another does.
const NICENESS: i32 = 5;

/// A job's result with its type erased. Tokio's tasks and channels are then compiled once, and not for each job.
pub(super) type Erased = Box<dyn Any + Send>;

pub(super) fn restore<T: 'static>(result: Erased) -> T {
    *result.downcast().expect("a job's result has the job's type")
}

/// Runs file, database or CPU-bound work.
pub(crate) async fn offload<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    offload_erased(Box::new(|| Box::new(job()))).await.map(restore)
}

async fn offload_erased(job: Box<dyn FnOnce() -> Erased + Send>) -> Result<Erased> {
    let result = tokio::task::spawn_blocking(job).await;
    result.map_err(|error| StoreError::Failed(format!("a thread of the aggregator failed: {error}")))
}

/// Like [`offload`], for work that can fail.
pub(crate) async fn blocking<T: Send + 'static>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    offload(job).await?
}

/// Like [`blocking`], for long work that should give way to ingest and to calls.
pub(crate) async fn low_priority<T: Send + 'static>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let job = Box::new(|| Box::new(job()) as Erased);
    restore(blocking(|| on_nice_thread(job)).await?)
}

/// Each job gets a thread of its own, as a thread cannot take its priority back.
fn on_nice_thread(job: Box<dyn FnOnce() -> Erased + Send>) -> Result<Erased> {
    let runtime = Handle::current();
    let thread = std::thread::Builder::new().name("background".into()).spawn(move || {
        // On Linux this is for the calling thread alone.
        let _ = rustix::process::nice(NICENESS);
        let _inside = runtime.enter();
        job()
    });
    let thread = thread.map_err(|error| StoreError::Failed(format!("cannot start a thread: {error}")))?;
    Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}
