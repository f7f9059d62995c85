//! Seals recent output into blocks, expires old blocks and deletes stray ones.

pub(crate) mod compact;
mod evict;

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use sidelight_proto::time::now_ms;
use tokio::time::Instant;

use self::compact::BLOCKS_PER_LIMIT;
use super::{Compactor, disk};
use crate::codec::{BLOCK_KIND, output_block};
use crate::model::{Result, StoreError};
use crate::state::Output;
use crate::store::{Store, blocking};

const CHECK_EVERY: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);
const COMPACTION_CHECK_EVERY: Duration = Duration::from_secs(2);
const PAUSE_AFTER_FAILED_COMPACTION: Duration = Duration::from_secs(60);
const SWEEP_EVERY: Duration = Duration::from_secs(3600);
/// Output waits this long for a block to fill.
const SEAL_AFTER: Duration = Duration::from_secs(300);

pub(crate) async fn run(service: Arc<Compactor>) {
    tokio::join!(seal_and_expire(&service), keep_compacting(&service));
}

async fn keep_compacting(service: &Compactor) {
    loop {
        let pause = match compact::compact(service, now_ms()).await {
            Ok(true) => Duration::ZERO,
            Ok(false) => COMPACTION_CHECK_EVERY,
            Err(error) => {
                tracing::warn!(%error, "cannot compact output; trying again in a minute");
                // It may have left a large block unlisted.
                let _ = sweep(service).await;
                PAUSE_AFTER_FAILED_COMPACTION
            }
        };
        if service.shutdown.run_until_cancelled(tokio::time::sleep(pause)).await.is_none() {
            return;
        }
    }
}

async fn seal_and_expire(service: &Arc<Compactor>) {
    let mut next_sweep = Instant::now();
    loop {
        let mut outcome = run_due_work(service, now_ms()).await;
        if outcome.is_err() || Instant::now() >= next_sweep {
            next_sweep = Instant::now() + SWEEP_EVERY;
            outcome = outcome.and(sweep(service).await);
        }
        let pause = match outcome {
            Ok(()) => CHECK_EVERY,
            Err(error) => {
                tracing::warn!(%error, "cannot seal or expire output; trying again shortly");
                PAUSE_AFTER_FAILURE
            }
        };
        if service.shutdown.run_until_cancelled(tokio::time::sleep(pause)).await.is_none() {
            return;
        }
    }
}

/// Does all that is due at `now_ms`. Expiry goes first, as it makes room on a full disk.
pub(crate) async fn run_due_work(service: &Arc<Compactor>, now_ms: i64) -> Result<()> {
    let config = &service.config.output;
    let is_older = |time_ms: Option<i64>, age: Duration| {
        time_ms.is_some_and(|time_ms| i128::from(now_ms - time_ms) >= age.as_millis() as i128)
    };
    let seal_after = SEAL_AFTER.min(config.retention / BLOCKS_PER_LIMIT).min(config.compact_after);
    while !service.shutdown.is_cancelled() {
        disk::measure(service).await?;
        let max_bytes = service.config.output_bytes_allowed().min(service.disk.output_limit());
        let state = service.store.output_state().await?;
        let excess_bytes = state.bytes().saturating_sub(max_bytes);
        let block_bytes = (config.block_bytes.min(max_bytes / u64::from(BLOCKS_PER_LIMIT)))
            .clamp(1, service.disk.unsealed_limit() / 2);
        let dropped = if is_older(state.oldest_block_ms, config.retention) {
            expire_oldest(service).await
        } else if excess_bytes > 0 && state.oldest_block_ms.is_some() {
            match evict::larger_runs(service, excess_bytes, max_bytes).await {
                // Where the excess is only in what waits to be sealed, it can give way once that is done.
                Ok(false) if state.sealed_bytes + block_bytes > max_bytes => {
                    evict::oldest_block(service).await
                }
                outcome => outcome,
            }
        } else {
            Ok(false)
        };
        let went_on = match dropped {
            Ok(false) => {
                disk::make_room(service).await;
                let is_due =
                    state.recent_bytes >= block_bytes || is_older(state.oldest_recent_ms, seal_after);
                if is_due { seal(service, block_bytes).await } else { Ok(false) }
            }
            outcome => outcome,
        };
        let went_on = match went_on {
            Err(StoreError::Full) => {
                expire_on_full_disk(service, excess_bytes, |ms| is_older(Some(ms), config.retention)).await?
            }
            outcome => outcome?,
        };
        if !went_on {
            break;
        }
    }
    Ok(())
}

/// The commit that drops a block needs room itself. So blocks that are due are deleted first, one
/// by one, until there is enough. A crash in between leaves them as missing blocks, which are gaps too.
async fn expire_on_full_disk(
    service: &Compactor,
    mut excess_bytes: u64,
    is_old: impl Fn(i64) -> bool,
) -> Result<bool> {
    // For each block that is deleted and still listed, whether it had passed retention.
    let mut still_listed = VecDeque::new();
    for (name, bytes, newest_ms) in service.store.output_blocks_by_age().await? {
        if excess_bytes == 0 && !is_old(newest_ms) {
            break;
        }
        service.store.blocks().delete(&name).await?;
        excess_bytes = excess_bytes.saturating_sub(bytes as u64);
        still_listed.push_back(is_old(newest_ms));
        while let Some(was_old) = still_listed.front().copied() {
            let outcome =
                if was_old { expire_oldest(service).await } else { evict::oldest_block(service).await };
            match outcome {
                Err(StoreError::Full) => break,
                outcome => _ = outcome?,
            }
            still_listed.pop_front();
        }
        if still_listed.is_empty() {
            return Ok(true);
        }
    }
    Err(StoreError::Full)
}

/// Seals about `bytes` of the oldest recent output, and says whether there was any.
pub(crate) async fn seal(service: &Compactor, bytes: u64) -> Result<bool> {
    let _guard = service.output.compaction.lock().await;
    let Some(unsealed) = service.store.unsealed_output(bytes).await? else { return Ok(false) };
    let (content, segments) = blocking(|| Ok(output_block::encode(unsealed.entries))).await?;
    let length = content.len() as u64;
    let name = service.store.blocks().put(BLOCK_KIND, content).await?;
    // If this fails the block stays for the sweep, as only the database can say whether it is listed.
    service.store.seal_output(unsealed.range, name, length, segments).await?;
    Ok(true)
}

/// Expires the oldest block, and says whether there was one.
pub(crate) async fn expire_oldest(service: &Compactor) -> Result<bool> {
    let _guard = service.output.compaction.lock().await;
    let Some(name) = service.store.expire_output_block().await? else { return Ok(false) };
    service.output.damage.forget(&name);
    service.store.blocks().delete(&name).await?;
    Ok(true)
}

/// Deletes the blocks that a crash left unlisted, and notes listed ones that are missing.
pub(super) async fn sweep(service: &Compactor) -> Result<()> {
    let _guard = service.output.compaction.lock().await;
    let stored = service.store.blocks_to_sweep(BLOCK_KIND).await?;
    let mut listed: HashSet<_> = service.store.output_block_names().await?.into_iter().collect();
    for name in stored {
        if !listed.remove(&name) {
            service.store.blocks().delete(&name).await?;
        }
    }
    // After a takeover, these would only be the new holder's newest.
    service.store.confirm_term().await?;
    listed.iter().for_each(|name| service.output.damage.note(name));
    Ok(())
}

const DAMAGE_CHECK_EVERY: Duration = Duration::from_secs(60);

/// A damaged block is no longer worth a finding once it has expired, whoever expired it.
pub(crate) async fn forget_expired_damage(output: Arc<Output>, store: Store) {
    let damage = &output.damage;
    loop {
        tokio::time::sleep(DAMAGE_CHECK_EVERY).await;
        if damage.count() > 0
            && let Ok(listed) = store.output_block_names().await
        {
            damage.keep_only(&listed.into_iter().collect());
        }
    }
}
