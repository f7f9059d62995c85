//! `sidelight move`: takes a data directory into PostgreSQL and S3.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sidelight_aggregator::MoveProgress;

use crate::daemon::store::StoreArgs;
use crate::error::{Error, Result};
use crate::terminal;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// Move a stopped aggregator's data directory into PostgreSQL and S3
#[derive(clap::Args)]
#[command(after_help = "\
If it is stopped, run it again and it goes on. The data directory stays, as a backup.

Examples:
  sidelight move --data-dir /var/lib/sidelight --store postgres://me@db/sidelight --blocks s3://bucket/sidelight")]
pub(crate) struct Args {
    /// The aggregator's data directory
    #[arg(long, value_name = "DIR", requires = "store")]
    data_dir: PathBuf,
    #[command(flatten)]
    to: StoreArgs,
}

pub(crate) async fn run(args: Args) -> Result {
    let to = args.to.config().ok_or_else(|| Error::failure("give both --store and --blocks"))?;
    let last_report = Mutex::new(Instant::now());
    let report_progress = move |MoveProgress { step, done, total, .. }| {
        let mut last_report = last_report.lock();
        if (done == total && step.starts_with("copying")) || last_report.elapsed() >= PROGRESS_INTERVAL {
            *last_report = Instant::now();
            let _ = writeln!(io::stderr(), "{step}: {done} of {total}");
        }
    };
    let moved = sidelight_aggregator::move_store(&args.data_dir, &to, report_progress)
        .await
        .map_err(Error::failure)?;
    for block in &moved.missing_blocks {
        terminal::warn(format!("the data directory has lost the block {block}, so the bucket lacks it too"));
    }
    terminal::print(&format!(
        "Moved and checked {} rows and {} blocks. Start the aggregators with the same --store and --blocks.\n",
        moved.rows, moved.blocks
    ))
}
