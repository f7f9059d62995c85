//! Keeps mimalloc from holding memory that the process does not use.
//!
//! It is also built with `no_thp`. Otherwise its first page would be a huge one, and it would give back only
//! whole, free ranges of 2 MiB.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tokio::runtime::Builder;

/// How soon mimalloc gives free pages back. Its default of a second lets them pile up in a busy process.
const PURGE_DELAY_MS: std::ffi::c_long = 25;
const COLLECT_INTERVAL: Duration = Duration::from_secs(5);
/// Idle blocking threads take jobs in rotation. With a longer time, a few background jobs would keep all alive.
const BLOCKING_KEEP_ALIVE: Duration = Duration::from_millis(200);

/// This must run before much is allocated.
pub(crate) fn configure() {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, PURGE_DELAY_MS);
    // Huge pages would make the unused parts of heaps and of connections' buffers resident.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
}

/// A runtime whose threads give free memory back. Mimalloc does so only in the course of a thread's later
/// allocations or at its end, so an aggregator would keep its peak once its clients had left.
pub(crate) fn releasing_runtime() -> Builder {
    let mut runtime = Builder::new_multi_thread();
    runtime.on_thread_park(collect_when_due).thread_keep_alive(BLOCKING_KEEP_ALIVE);
    runtime
}

fn collect_when_due() {
    thread_local!(static COLLECTED: Cell<Instant> = Cell::new(Instant::now()));
    if COLLECTED.get().elapsed() >= COLLECT_INTERVAL {
        mimalloc::collect(true);
        COLLECTED.set(Instant::now());
    }
}
