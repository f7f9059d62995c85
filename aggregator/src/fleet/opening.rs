//! Opens the store at start-up, and waits out an outage of a shared one.

use std::time::Duration;

use crate::Config;
use crate::live::Live;
use crate::output::Output;
use crate::store::{Result, Store, StoreError};

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// The store, and what memory holds of it. Only an error that waiting cannot mend is returned.
pub(crate) async fn open(config: &Config) -> Result<(Store, Live, Output)> {
    let mut last_cause = String::new();
    loop {
        match try_open(config).await {
            Err(StoreError::Away(cause)) if cause != last_cause => {
                tracing::error!(%cause, "cannot start until the shared store answers; trying every second");
                last_cause = cause;
            }
            Err(StoreError::Away(_)) => {}
            outcome => return outcome,
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

async fn try_open(config: &Config) -> Result<(Store, Live, Output)> {
    let store = match &config.shared_store {
        Some(shared) => Store::open_shared(shared).await?,
        None => Store::open(config.data_dir.clone()).await?,
    };
    let live = Live::restore(&store, config.forget_agents_after).await?;
    let output = Output::new(&store, &config.output).await?;
    Ok((store, live, output))
}
