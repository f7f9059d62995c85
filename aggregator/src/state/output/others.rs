//! Keeps up with the output that other aggregators commit and expire.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::Output;
use crate::store::{Result, Store};

/// How often the store is asked, and so the most that another aggregator's output is late.
pub(crate) const POLL: Duration = Duration::from_millis(50);
const DAMAGE_CHECK_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Others {
    /// `None` until the first look.
    last_stream: Option<i64>,
}

impl Others {
    /// Announces the runs of new streams, and gives the sequence number up to which that is done.
    pub(crate) async fn look(&mut self, store: &Store, output: &Output) -> Result<i64> {
        let news = store.output_news(self.last_stream).await?;
        for run in store.runs_by_key(news.run_keys).await? {
            output.feed.run_changed(&run.record);
        }
        self.last_stream = Some(news.last_stream);
        Ok(news.last_sequence)
    }
}

/// A damaged block is no longer worth a finding once it has expired, whoever expired it.
pub(crate) async fn forget_expired_damage(output: Arc<Output>, store: Store, shutdown: CancellationToken) {
    let damage = &output.damage;
    while shutdown.run_until_cancelled(tokio::time::sleep(DAMAGE_CHECK_EVERY)).await.is_some() {
        if damage.count() > 0
            && let Ok(listed) = store.output_block_names().await
        {
            damage.keep_only(&listed.into_iter().collect());
        }
    }
}
