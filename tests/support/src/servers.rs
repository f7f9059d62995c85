//! New stores in the PostgreSQL and S3 that `.ci/servers` starts. They are never cleaned up.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::UNIX_EPOCH;
use std::{env, process};

use crate::required;

/// `--store` and `--blocks` for a store that nothing has used.
pub fn fresh_store() -> (String, String) {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let (store, blocks) = (required("SIDELIGHT_TEST_STORE"), required("SIDELIGHT_TEST_BLOCKS"));
    let now = UNIX_EPOCH.elapsed().unwrap().as_millis();
    let name = format!("test_{now}_{}_{}", process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
    let (bucket, parameters) = blocks.split_once('?').unwrap_or((&blocks, ""));
    let joint = if store.contains('?') { '&' } else { '?' };
    (format!("{store}{joint}schema={name}"), format!("{bucket}/{name}?{parameters}"))
}

/// A [`fresh_store`] if `SIDELIGHT_TEST_ALL_SHARED` asks that it stand in for every data directory.
pub fn store_for_every_test() -> Option<(String, String)> {
    env::var_os("SIDELIGHT_TEST_ALL_SHARED").map(|_| fresh_store())
}
