//! A sidecar that starts beside an older one leaves the ends of older runs to it.

use sidelight_proto::ingest::v1::UsageWelcome;

use super::*;

const OLDER_RUNS: [&str; 3] = ["tracked", "scanned", "orphan"];

/// The newer sidecar, once each of `OLDER_RUNS` is over, and the older one's lock.
fn beside_an_older_sidecar() -> (Harness, fs::File) {
    let mut harness = Harness::new(CGROUPS);
    let lock = fs::File::open(harness.path("work")).unwrap();
    lock.try_lock().unwrap();
    harness.make_old_sandbox("job", "tracked", 30);
    harness.make_old_sandbox("short", "scanned", 20);
    let live_container_ids = vec!["orphan".into()];
    harness.tracker.apply_welcome(UsageWelcome { live_container_ids, ..UsageWelcome::default() }, true);
    harness.poll(&[command("job", "tracked")], &[container("job", "tracked", 1.0, 1.0)]);
    harness.poll(&[failed_command("job", "tracked", 2.0)], &[]);
    harness.advance(100);
    assert_eq!(OLDER_RUNS.map(|id| harness.has_ended(id)), [false; 3]);
    (harness, lock)
}

fn all_have_ended(harness: &Harness) -> bool {
    OLDER_RUNS.iter().all(|id| harness.has_ended(id))
}

#[test]
fn older_runs_end_once_the_other_sidecar_has_gone_and_the_lock_passes_on() {
    let (mut harness, lock) = beside_an_older_sidecar();
    lock.unlock().unwrap();
    harness.until(all_have_ended);
    assert!(matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)));
}

#[test]
fn older_runs_end_at_the_deadline() {
    let (mut harness, _lock) = beside_an_older_sidecar();
    harness.tracker.work_dir_lock.deadline = Instant::now();
    harness.until(all_have_ended);
}

#[test]
fn older_runs_end_at_shutdown() {
    let (mut harness, _lock) = beside_an_older_sidecar();
    harness.tracker.report_ends_at_shutdown();
    harness.settle();
    assert!(all_have_ended(&harness));
}

#[test]
fn a_run_that_began_after_the_sidecar_ends_at_once() {
    let (mut harness, _lock) = beside_an_older_sidecar();
    let just_now = (now_ms() + 1) as f64 / 1000.0 - T0;
    harness.poll(&[failed_command("job", "tracked", 2.0), failed_command("late", "newer", just_now)], &[]);
    assert!(harness.has_ended("newer") && !harness.has_ended("tracked"));
}
