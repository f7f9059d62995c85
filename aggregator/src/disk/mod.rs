//! Keeps the whole data directory within its budget and its disk. A shared store has no directory.
//!
//! Output's upkeep measures it before each step. While room is being made nothing is sealed, so a flood
//! of output waits in the sandboxes.

mod reading;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sidelight_proto::v1::{Finding, Severity};
use tokio::time::Instant;

pub(crate) use self::reading::working_bytes;
use self::reading::{MAX_BUFFER_BYTES, MIB, Reading};
use crate::diagnosis::finding;
use crate::store::Result;
use crate::{Shared, history};

/// History's blocks are many and grow slowly, so they are added up only this often.
const COUNT_HISTORY_EVERY: Duration = Duration::from_secs(3);
const MARK_EVERY: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Disk(Mutex<State>);

#[derive(Clone, Copy, Default)]
struct State {
    reading: Option<Reading>,
    history_bytes: Option<(Instant, u64)>,
    /// When an attempt to make room last fell short.
    failed_at: Option<Instant>,
    marked_at: Option<Instant>,
    has_gone_back: bool,
}

impl Disk {
    fn reading(&self) -> Option<Reading> {
        self.0.lock().reading
    }

    /// The most output that the disk has room for.
    pub(crate) fn output_limit(&self) -> u64 {
        self.reading().map_or(u64::MAX, |reading| reading.output_limit())
    }

    /// The most output that may wait to be sealed.
    pub(crate) fn unsealed_limit(&self) -> u64 {
        self.reading().map_or(MAX_BUFFER_BYTES, |reading| reading.buffer_bytes())
    }

    /// The budget as far as the disk can hold it.
    pub(crate) fn usable_bytes(&self) -> Option<u64> {
        self.reading().map(|reading| reading.usable_bytes())
    }

    pub(crate) fn findings(&self) -> Vec<Finding> {
        let State { reading, has_gone_back, .. } = *self.0.lock();
        reading.iter().flat_map(Reading::findings).chain(has_gone_back.then(gone_back)).collect()
    }
}

fn gone_back() -> Finding {
    let problem = "The database had lost its newest commits when the aggregator started: sidelight.db or its -wal \
                   file was damaged, deleted or replaced. Runs and usage from that time are missing, and so is \
                   output that the sandboxes no longer hold. Subscribers' cursors are void.";
    let remedy =
        "Check the data directory's disk, and never delete sidelight.db-wal. A restart clears this finding.";
    finding(Severity::Error, "store-rolled-back", problem.into(), remedy)
}

/// Takes a new reading, fits SQLite's log to it, and marks how far the database has come.
pub(crate) async fn measure(shared: &Shared) -> Result<()> {
    let Shared { store, disk, config, .. } = shared;
    let Some(space) = store.space().await? else { return Ok(()) };
    let before = *disk.0.lock();
    if before.marked_at.is_none_or(|at| at.elapsed() >= MARK_EVERY) {
        store.leave_mark().await;
        let mut state = disk.0.lock();
        (state.marked_at, state.has_gone_back) = (Some(Instant::now()), store.has_gone_back());
    }
    let (counted_at, history_bytes) = match before.history_bytes {
        Some(counted) if counted.0.elapsed() < COUNT_HISTORY_EVERY => counted,
        _ => (Instant::now(), store.history_block_bytes().await?),
    };
    let output = store.output_state().await?;
    let directory_bytes = space.database_bytes + history_bytes + output.sealed_bytes;
    let reading = Reading {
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
pub(crate) async fn make_room(shared: &Arc<Shared>) {
    let State { reading, failed_at, .. } = *shared.disk.0.lock();
    let Some(reading) = reading.filter(Reading::is_short_of_room) else { return };
    if failed_at.is_some_and(|at| at.elapsed() < RETRY_PAUSE) {
        return;
    }
    if let Some(Err(error)) = shared.shutdown.run_until_cancelled(shrink(shared, reading)).await {
        tracing::warn!(%error, "cannot make room in the data directory; trying again shortly");
    }
    let mut state = shared.disk.0.lock();
    state.failed_at = state.reading.filter(Reading::is_short_of_room).map(|_| Instant::now());
}

async fn shrink(shared: &Arc<Shared>, reading: Reading) -> Result<()> {
    // A log of the usual size stays, since commits can reuse it on a disk that others have filled.
    if reading.log_bytes > reading.buffer_bytes() + MIB {
        shared.store.empty_log().await?;
    }
    shared.store.drop_free_pages().await?;
    measure(shared).await?;
    if shared.disk.reading().is_some_and(|reading| reading.is_near_budget()) {
        history::cut_to_budget(shared).await?;
        shared.disk.0.lock().history_bytes = None;
        measure(shared).await?;
    }
    Ok(())
}
