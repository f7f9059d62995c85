//! Keeps the whole data directory within its budget and its disk. A shared store has no directory.
//!
//! Output's compaction measures it before each step. While room is being made nothing is sealed, so a flood
//! of output waits in the sandboxes.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Compactor, history};
use crate::model::{DiskUsage, MIB, Result};
use crate::state::disk::State;

/// History's blocks are many and grow slowly, so they are added up only this often.
const COUNT_HISTORY_EVERY: Duration = Duration::from_secs(3);
const MARK_EVERY: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(5);

/// Takes a new reading, fits SQLite's log to it, and marks how far the database has come.
pub(crate) async fn measure(service: &Compactor) -> Result<()> {
    let Compactor { store, disk, config, .. } = service;
    let Some(space) = store.space().await? else { return Ok(()) };
    let before = *disk.0.lock();
    if before.marked_at.is_none_or(|at| at.elapsed() >= MARK_EVERY) {
        store.leave_mark().await;
        let mut state = disk.0.lock();
        (state.marked_at, state.is_rolled_back) = (Some(Instant::now()), store.is_rolled_back());
    }
    let (counted_at, history_bytes) = match before.history_bytes {
        Some(counted) if counted.0.elapsed() < COUNT_HISTORY_EVERY => counted,
        _ => (Instant::now(), store.history_block_bytes().await?),
    };
    let output = store.output_state().await?;
    let directory_bytes = space.database_bytes + history_bytes + output.sealed_bytes;
    let reading = DiskUsage {
        budget_bytes: config.history.disk_budget_bytes,
        disk_bytes: space.disk_bytes,
        free_bytes: space.free_bytes,
        directory_bytes,
        peak_directory_bytes: before
            .reading
            .map_or(0, |reading| reading.peak_directory_bytes)
            .max(directory_bytes),
        log_bytes: space.log_bytes,
        output_bytes: output.bytes(),
        peak_output_bytes: before.reading.map_or(0, |reading| reading.peak_output_bytes).max(output.bytes()),
    };
    if reading.buffer_bytes() != disk.unsealed_limit() {
        store.limit_log(reading.buffer_bytes()).await?;
    }
    let mut state = disk.0.lock();
    (state.reading, state.history_bytes) = (Some(reading), Some((counted_at, history_bytes)));
    Ok(())
}

/// If room is short, gives back what the database can spare, and then cuts history to the budget.
pub(crate) async fn make_room(service: &Arc<Compactor>) {
    let State { reading, failed_at, .. } = *service.disk.0.lock();
    let Some(reading) = reading.filter(DiskUsage::is_short_of_room) else { return };
    if failed_at.is_some_and(|at| at.elapsed() < RETRY_PAUSE) {
        return;
    }
    if let Some(Err(error)) = service.shutdown.run_until_cancelled(shrink(service, reading)).await {
        tracing::warn!(%error, "cannot make room in the data directory; trying again shortly");
    }
    let mut state = service.disk.0.lock();
    state.failed_at = state.reading.filter(DiskUsage::is_short_of_room).map(|_| Instant::now());
}

async fn shrink(service: &Arc<Compactor>, reading: DiskUsage) -> Result<()> {
    // A log of the usual size stays, since commits can reuse it on a disk that others have filled.
    if reading.log_bytes > reading.buffer_bytes() + MIB {
        service.store.empty_log().await?;
    }
    service.store.drop_free_pages().await?;
    measure(service).await?;
    if service.disk.reading().is_some_and(|reading| reading.is_near_budget()) {
        history::cut_to_budget(service).await?;
        service.disk.0.lock().history_bytes = None;
        measure(service).await?;
    }
    Ok(())
}
