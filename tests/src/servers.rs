//! New stores in the PostgreSQL and S3 that `.ci/servers` starts. They are never cleaned up.

use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::UNIX_EPOCH;
use std::{env, process, thread};

/// `--store` and `--blocks` for a store that nothing has used. Without the servers, it says that the
/// test is skipped.
pub fn fresh_store() -> Option<(String, String)> {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let (store, blocks) = (setting("SIDELIGHT_TEST_STORE")?, setting("SIDELIGHT_TEST_BLOCKS")?);
    let now = UNIX_EPOCH.elapsed().unwrap().as_millis();
    let name = format!("test_{now}_{}_{}", process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
    let (bucket, parameters) = blocks.split_once('?').unwrap_or((&blocks, ""));
    let joint = if store.contains('?') { '&' } else { '?' };
    Some((format!("{store}{joint}schema={name}"), format!("{bucket}/{name}?{parameters}")))
}

/// A [`fresh_store`] if `SIDELIGHT_TEST_ALL_SHARED` asks that it stand in for every data directory.
pub fn store_for_every_test() -> Option<(String, String)> {
    env::var_os("SIDELIGHT_TEST_ALL_SHARED").map(|_| fresh_store().expect("the servers are not named"))
}

/// A variable that a test needs. Without it, it says that the test is skipped.
pub fn setting(name: &str) -> Option<String> {
    let value = env::var(name).ok().filter(|value| !value.is_empty());
    if value.is_none() {
        let test = thread::current().name().unwrap_or("a test").to_owned();
        // The test harness hides what `eprintln` writes.
        let line =
            format!("skipped: {test} needs PostgreSQL and S3, and {name} is not set; see .ci/servers\n");
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
    value
}
