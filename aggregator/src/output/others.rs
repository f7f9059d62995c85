//! Keeps up with the output that other aggregators commit and expire.

use std::sync::Arc;
use std::time::Duration;

use crate::Shared;
use crate::store::Result;

/// How often the store is asked, and so the most that another aggregator's output is late.
pub(super) const POLL: Duration = Duration::from_millis(50);
const DAMAGE_CHECK_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Others {
    /// `None` until the first look.
    last_stream: Option<i64>,
}

impl Others {
    /// Announces the runs of new streams, and gives the sequence number up to which that is done.
    pub(super) async fn look(&mut self, shared: &Shared) -> Result<i64> {
        let Shared { store, output, .. } = shared;
        let news = store.output_news(self.last_stream).await?;
        for run in store.runs_by_key(news.run_keys).await? {
            output.feed.run_changed(&run.record);
        }
        self.last_stream = Some(news.last_stream);
        Ok(news.last_sequence)
    }
}

/// A damaged block is no longer worth a finding once it has expired, whoever expired it.
pub(super) async fn forget_expired_damage(shared: Arc<Shared>) {
    let damage = &shared.output.damage;
    while shared.shutdown.run_until_cancelled(tokio::time::sleep(DAMAGE_CHECK_EVERY)).await.is_some() {
        if damage.count() > 0
            && let Ok(listed) = shared.store.output_block_names().await
        {
            damage.keep_only(&listed.into_iter().collect());
        }
    }
}
