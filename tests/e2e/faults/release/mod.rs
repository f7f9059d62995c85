//! What earlier releases stored and offered, which today's binary must still open and offer.

mod answers;
mod metrics;
mod moved;
mod record;
mod sidecar;
mod stores;
mod surface;
mod upgrade;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::faults::daemon::Daemon;
use crate::faults::servers::{Postgres, S3};

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures")
}

/// The folder of each release.
fn releases() -> Vec<PathBuf> {
    let mut found: Vec<_> = fs::read_dir(fixtures()).unwrap().map(|entry| entry.unwrap().path()).collect();
    found.retain(|path| path.file_name().unwrap().to_string_lossy().starts_with("release-"));
    assert!(!found.is_empty());
    found
}

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    assert!(Command::new("cp").arg("-R").args([&from.join("."), to]).status().unwrap().success());
}

fn aggregator_on(postgres: &Postgres, s3: &S3) -> Daemon {
    let mut daemon = Daemon::sharing_aggregator(&format!("--store {} --blocks {}", postgres.url(), s3.url()));
    daemon.environment = S3::KEYS;
    daemon
}

/// The objects of a shared store: its marker, and the blocks that its database lists.
fn objects(postgres: &Postgres) -> Vec<String> {
    postgres.query(
        "SELECT name FROM sidelight.history_blocks UNION SELECT name FROM sidelight.output_blocks
         UNION SELECT 'sidelight-store'",
    )
}
