//! Lets sidecars in at the rate at which their runs and backlogs are stored, however many connect at once.

use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::model::CallError;

/// Sidecars that may be catching up at a time.
pub(super) const AT_ONCE: usize = 128;
/// A sidecar gives up on its welcome after 30 s, and should hear the reason before that.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(25);

pub(crate) struct Admission(Semaphore);

impl Default for Admission {
    fn default() -> Self {
        Self(Semaphore::new(AT_ONCE))
    }
}

impl Admission {
    /// Waits in order of arrival. The permit is to be held until the sidecar has caught up.
    pub(super) async fn enter(&self) -> Result<SemaphorePermit<'_>, CallError> {
        timeout(LONGEST_WAIT, self.0.acquire()).await.ok().and_then(Result::ok).ok_or_else(|| {
            CallError::unavailable(
                "the aggregator is still taking in the sidecars that connected before this one",
            )
        })
    }
}
