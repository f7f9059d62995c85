//! A state directory of each format, which every later version must carry on from.

use std::path::Path;

use super::*;
use crate::delivery::Spool;
use crate::state_dir::{FORMAT, StateDir};

fn fixture(format: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../tests/fixtures/state-{format}"))
}

fn open_spool(dir: &Path) -> Spool {
    Spool::open(&dir.join("spool"), 1 << 20, Losses::default()).unwrap()
}

#[test]
#[ignore = "it replaces the fixture of the present format"]
fn write_fixture() {
    let mut harness = Harness::new("");
    harness.flags = None;
    // The counter falls, so the total can be carried on only with the saved correction.
    for (seconds, cpu) in [(1.0, 1.2), (2.0, 0.2)] {
        let executors = [command("web", "live"), failed_command("job", "ended", 1.0)];
        harness.poll(&executors, &[container("web", "live", seconds, cpu)]);
    }
    let dir = fixture(FORMAT);
    let _ = fs::remove_dir_all(&dir);
    let _lock = StateDir::open(&dir).unwrap();
    harness.tracker.ledger(Losses { thinned_samples: 3, dropped_runs: 1 }).save(&dir.join("runs")).unwrap();
    let mut spool = open_spool(&dir);
    harness.sent.into_iter().for_each(|batch| spool.append(batch));
    fs::remove_file(dir.join("lock")).unwrap();
}

#[test]
fn the_fixture_of_every_format_is_carried_on_from() {
    for format in 1..=FORMAT {
        let mut harness = Harness::new("");
        let dir = harness.path("state");
        let copied = std::process::Command::new("cp").arg("-R").args([&fixture(format), &dir]).status();
        assert!(copied.unwrap().success());
        let state = StateDir::open(&dir).unwrap();
        assert!(fs::read_to_string(fixture(format).join("identity")).unwrap().contains(&state.id));

        (harness.flags, harness.sent) = (None, open_spool(&dir).after(0));
        assert!(harness.has_ended("ended") && state.first_sequence > harness.sent.last().unwrap().sequence);
        let ledger = Ledger::load(&dir.join("runs")).unwrap();
        assert_eq!(ledger.losses(), Losses { thinned_samples: 3, dropped_runs: 1 });
        harness.tracker.restore(ledger, 0);
        let known = harness.tracker.hello_runs(u64::MAX);
        assert_eq!(Vec::from_iter(known.iter().map(|run| &run.container_id)), ["live", "ended"]);
        harness.poll(&[command("web", "live")], &[container("web", "live", 3.0, 0.5)]);
        assert_eq!(harness.cpu_ms("live"), [1200, 1200, 1500]);
    }
}
