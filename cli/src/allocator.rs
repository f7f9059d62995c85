//! The system's allocator, until an aggregator asks for mimalloc.
//!
//! A large cluster's aggregator spends a quarter of its time in glibc's allocator. A sidecar would
//! gain nothing from mimalloc, and would keep several more megabytes resident.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use mimalloc::MiMalloc;
use tokio::runtime::Builder;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;
static IS_SWITCHED: AtomicBool = AtomicBool::new(false);

/// How soon mimalloc gives free pages back. Its own second lets a busy aggregator's pile up.
const PURGE_DELAY_MS: std::ffi::c_long = 25;
const COLLECT_EVERY: Duration = Duration::from_secs(5);
/// Idle blocking threads take jobs in turn, so with a longer time the upkeep's few would keep them all alive.
const BLOCKING_KEEP_ALIVE: Duration = Duration::from_millis(200);

pub(crate) fn use_mimalloc() {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, PURGE_DELAY_MS);
    // Huge pages would make the unused parts of each connection's buffers resident.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    // Otherwise mimalloc gives back only whole, free ranges of 2 MiB, so as not to split huge pages.
    mimalloc::option_set(mimalloc::sys::mi_option_allow_thp, 0);
    IS_SWITCHED.store(true, Ordering::Relaxed);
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
    if COLLECTED.get().elapsed() >= COLLECT_EVERY {
        mimalloc::collect(true);
        COLLECTED.set(Instant::now());
    }
}

struct Allocator;

fn is_switched() -> bool {
    IS_SWITCHED.load(Ordering::Relaxed)
}

fn is_mimallocs(block: *mut u8) -> bool {
    // SAFETY: it only looks the address up, and takes any.
    is_switched() && unsafe { mimalloc::sys::mi_any_heap_contains(block.cast()) }
}

// SAFETY: each call goes on unchanged to a sound allocator, and a block always to the one that made it.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe { if is_switched() { MiMalloc.alloc(layout) } else { System.alloc(layout) } }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { if is_switched() { MiMalloc.alloc_zeroed(layout) } else { System.alloc_zeroed(layout) } }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe {
            if is_mimallocs(block) { MiMalloc.dealloc(block, layout) } else { System.dealloc(block, layout) }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        unsafe {
            if is_mimallocs(block) {
                MiMalloc.realloc(block, layout, size)
            } else {
                System.realloc(block, layout, size)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_stays_with_the_allocator_that_made_it() {
        let mut early = vec![1u8; 100];
        use_mimalloc();
        let mut late = vec![2u8; 100];
        early.resize(1 << 20, 1);
        late.resize(1 << 20, 2);
        assert_eq!([early.as_mut_ptr(), late.as_mut_ptr()].map(is_mimallocs), [false, true]);
        assert_eq!((early[99], late[99]), (1, 2));
    }
}
