//! `sidelight move`: takes a data directory into PostgreSQL and S3.

use std::{
    io::{self, Write},
    path::PathBuf,
    sync::Mutex,
    time::{Duration, Instant},
};

use sidelight_aggregator::MoveProgress;

use crate::{
    daemon::store::StoreArgs,
    error::{Error, Result},
    terminal,
};

const PROGRESS_EVERY: Duration = Duration::from_secs(2);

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
    let last_told = Mutex::new(Instant::now());
    let tell = move |MoveProgress { step, done, total, .. }| {
        let Ok(mut last_told) = last_told.lock() else { return };
        if (done == total && step.starts_with("copying")) || last_told.elapsed() >= PROGRESS_EVERY {
            *last_told = Instant::now();
            let _ = writeln!(io::stderr(), "{step}: {done} of {total}");
        }
    };
    let moved = sidelight_aggregator::move_store(&args.data_dir, &to, tell).await.map_err(Error::failure)?;
    for block in &moved.missing_blocks {
        terminal::warn(format!("the data directory has lost the block {block}, so the bucket lacks it too"));
    }
    terminal::print(&format!(
        "Moved and checked {} rows and {} blocks. Start the aggregators with the same --store and --blocks.\n",
        moved.rows, moved.blocks
    ))
}
