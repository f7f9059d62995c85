//! Long work that gives way to ingest and to calls.

use tokio::runtime::Handle;

use super::{Result, blocking};
use crate::model::error::StoreError;

/// On a busy core it gets a third of the time that another thread does.
const NICENESS: i32 = 5;

/// Each job gets a thread of its own, as a thread cannot take its priority back.
pub(crate) async fn run<T: Send + 'static>(job: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let runtime = Handle::current();
    let give_way = move || {
        // On Linux this is for the calling thread alone.
        let _ = rustix::process::nice(NICENESS);
        let _inside = runtime.enter();
        job()
    };
    blocking(|| {
        let thread = std::thread::Builder::new().name("background".into()).spawn(give_way);
        let thread = thread.map_err(|error| StoreError::Failed(format!("cannot start a thread: {error}")))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
    .await
}
