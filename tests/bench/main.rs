//! The benchmark. `README.md` says what each row measures.

mod agent_side;
mod audit;
mod cluster_load;
mod delay;
mod fleet;
mod inspect;
mod log_lines;
mod master;
mod postgres;
mod process;
mod readers;
mod report;
mod samples;
mod search;
mod shared_load;
mod stored_runs;
mod stream;
mod victoria;
mod workload;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use sidelight_proto::time::parse_duration;

use crate::report::Report;

/// The less that the generator takes, the less it disturbs what it measures.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// One aggregator under a large cluster's whole load
    Cluster,
    /// What storing a sample costs, beside VictoriaMetrics
    Samples,
    /// What three aggregators ask of PostgreSQL and S3
    Shared,
    /// What a sidecar that returns with 5,000 runs costs the others, on PostgreSQL
    Return,
    /// Listing runs from a store of 10 million
    Runs,
    /// A month's costs of 10 million runs
    Costs,
    /// What a sidecar costs its host
    Sidecar,
    /// A large file on its way to the store, beside rsyslog
    Output,
    /// Many tasks that print line by line, beside rsyslog
    Lines,
    /// The time from a task's write to its subscribers
    Subscribers,
    /// Searching 2 GiB of output, beside ripgrep
    Search,
}

#[derive(Parser)]
struct Settings {
    /// The parts to run. Default: all
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// Run each part at a small size, which meets no goal
    #[arg(long)]
    quick: bool,
    /// Agents in the cluster load
    #[arg(long, default_value = "10000", default_value_if("quick", "true", "500"))]
    agents: usize,
    /// Agents in the load on PostgreSQL and S3
    #[arg(long, default_value_t = 1000)]
    shared_agents: usize,
    /// How long the cluster load is held
    #[arg(long, value_parser = parse_duration, default_value = "10m", default_value_if("quick", "true", "30s"))]
    hold: Duration,
    /// The binary to measure. Default: a release build of this checkout
    #[arg(long)]
    binary: Option<PathBuf>,
    /// Cargo passes this to every benchmark
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let settings = Settings::parse();
    let binary = settings.binary.clone().map_or_else(process::build_sidelight, Ok)?;
    process::raise_descriptor_limit()?;
    let mut report = Report::default();
    let is_wanted = |part: &&Part| settings.only.is_empty() || settings.only.contains(part);
    for part in Part::value_variants().iter().filter(is_wanted) {
        match part {
            Part::Cluster => cluster_load::run(&binary, &settings, &mut report).await?,
            Part::Samples => samples::run(&binary, &settings, &mut report).await?,
            Part::Shared => shared_load::run(&binary, &settings, &mut report).await?,
            Part::Return => shared_load::run_return(&binary, &settings, &mut report).await?,
            Part::Runs => stored_runs::run(&binary, &settings, &mut report).await?,
            Part::Costs => stored_runs::costs::run(&binary, &settings, &mut report).await?,
            Part::Search => search::run(&binary, &settings, &mut report).await?,
            Part::Sidecar => agent_side::sidecar_cost::run(&binary, &settings, &mut report).await?,
            Part::Output => agent_side::output_flow::run(&binary, &settings, &mut report).await?,
            Part::Lines => agent_side::output_lines::run(&binary, &settings, &mut report).await?,
            Part::Subscribers => agent_side::subscribers::run(&binary, &settings, &mut report).await?,
        }
    }
    println!("{report}");
    Ok(())
}
