//! `sidelight backup`: a copy of a data directory, which may be in use.

use std::path::PathBuf;

use crate::error::{Error, Result};
use crate::terminal::{self, units};

/// Copy an aggregator's data directory, even while it runs
#[derive(clap::Args)]
#[command(after_help = "\
To restore, stop the aggregator and start it on a copy of the backup.
It is for a data directory only: with --store and --blocks, use PostgreSQL's and S3's own tools.

Examples:
  sidelight backup --data-dir /var/lib/sidelight /backups/sidelight-monday")]
pub(crate) struct Args {
    /// The aggregator's data directory
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// A new or empty directory for the backup
    to: PathBuf,
}

pub(crate) fn run(args: &Args) -> Result {
    let backup = sidelight_aggregator::backup(&args.data_dir, &args.to).map_err(Error::failure)?;
    for block in &backup.missing_blocks {
        terminal::warn(format!("the data directory has lost the block {block}, so the backup lacks it too"));
    }
    terminal::print(&format!(
        "Backed up {} to {}\n",
        units::bytes(Some(backup.bytes as f64)),
        args.to.display()
    ))
}
