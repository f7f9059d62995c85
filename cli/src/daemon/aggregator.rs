//! `sidelight aggregator`: a flag for each of the aggregator's settings.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use sidelight_aggregator::{Aggregator, Config};
use sidelight_proto::time::parse_duration;

use super::{LogArgs, parse_listen_address};
use crate::error::{Error, Result};
use crate::parsers::{parse_headroom, parse_nonzero_duration, parse_size};

/// Store what the sidecars push, and answer queries
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sidelight aggregator --data-dir /var/lib/sidelight
  sidelight aggregator --data-dir data --master zk://zk1:2181,zk2:2181/mesos
  sidelight aggregator --data-dir data --listen 0.0.0.0:7450 --tokens tokens.toml
  sidelight aggregator --data-dir data --output-retention 30d --output-policy vault=off
  sidelight aggregator --store postgres://sidelight@db/sidelight --blocks s3://bucket/sidelight")]
pub(crate) struct Args {
    /// The one address for gRPC and HTTP
    #[arg(long, value_name = "ADDRESS", value_parser = parse_listen_address, default_value = "127.0.0.1:7450")]
    listen: SocketAddr,
    /// Where to keep the database and the blocks; it is made if it is missing
    #[arg(long, value_name = "DIR", required_unless_present_any = ["store", "blocks"], conflicts_with_all = ["store", "blocks"])]
    data_dir: Option<PathBuf>,
    /// The Mesos masters, as URL,URL or zk://HOST:PORT,HOST:PORT/PATH
    #[arg(long, value_name = "MASTERS", hide_env_values = true)]
    master: Vec<String>,
    /// How long to wait for a silent agent before answers stop counting it as missing
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration, default_value = "1h")]
    forget_agents_after: Duration,
    /// How often sidecars send samples and new lines of output, up to 5s [default: longer as the load grows]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    flush_interval: Option<Duration>,
    /// How long to keep every sample of usage
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration, default_value = "6h")]
    keep_samples: Duration,
    /// How long to keep usage by the minute
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration, default_value = "14d")]
    keep_minutes: Duration,
    /// How long to keep usage by the hour, and the records of ended runs
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration, default_value = "400d")]
    keep_hours: Duration,
    /// The size of the data directory, or of the blocks in S3, past which the finest and oldest history is deleted
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "50GiB")]
    disk_budget: u64,
    /// A TOML file of webhooks, which are told of failures and other events
    #[arg(long, value_name = "FILE")]
    webhooks: Option<PathBuf>,
    /// Add these to the metrics of failures, for routing alerts: role or label:KEY
    #[arg(long, value_name = "WORDS", value_delimiter = ',')]
    metrics_label: Vec<String>,

    /// A TOML file of rules that say which app a task belongs to
    #[arg(long, value_name = "FILE")]
    apps: Option<PathBuf>,
    /// A TOML file of the prices of an hour of CPU, memory, disk and GPUs
    #[arg(long, value_name = "FILE")]
    prices: Option<PathBuf>,
    /// The only labels that costs can be grouped by [default: all labels]
    #[arg(long, value_name = "KEYS", value_delimiter = ',')]
    cost_label: Vec<String>,
    /// The percent that advice adds to the measured need
    #[arg(long, value_name = "PERCENT", value_parser = parse_headroom, default_value = "15")]
    advice_headroom: f64,
    /// The fewest cpus that advice recommends
    #[arg(long, value_name = "CPUS", default_value = "0.01")]
    advice_min_cpus: f64,
    /// The least memory that advice recommends
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "32MiB")]
    advice_min_memory: u64,
    /// The agents that advice adds to the count, to stand in for failed ones
    #[arg(long, value_name = "COUNT", default_value = "0")]
    advice_spare_agents: u32,
    #[command(flatten)]
    _config: crate::config_file::ConfigArgs,
    #[command(flatten)]
    store: super::store::StoreArgs,
    #[command(flatten)]
    master_credentials: super::mesos::MasterArgs,
    #[command(flatten)]
    output: super::output::OutputArgs,
    #[command(flatten)]
    access: super::access::AccessArgs,
    #[command(flatten)]
    graphite: super::graphite::GraphiteArgs,
    #[command(flatten)]
    log: LogArgs,
}

impl Args {
    fn config(&self) -> Config {
        let mut config = Config::new(self.data_dir.clone().unwrap_or_default());
        config.shared_store = self.store.config();
        config.listen = self.listen;
        config.output = self.output.config();
        config.access = self.access.config();
        config.graphite = self.graphite.config();
        config.webhooks_file.clone_from(&self.webhooks);
        config.apps_file.clone_from(&self.apps);
        config.prices_file.clone_from(&self.prices);
        config.cost_labels.clone_from(&self.cost_label);
        config.advice.headroom_percent = self.advice_headroom;
        config.advice.min_cpus = self.advice_min_cpus;
        config.advice.min_memory_bytes = self.advice_min_memory as f64;
        config.advice.spare_agents = self.advice_spare_agents;
        config.metrics_labels.clone_from(&self.metrics_label);
        config.masters.clone_from(&self.master);
        config.master_credentials = self.master_credentials.credentials();
        config.forget_agents_after = self.forget_agents_after;
        config.flush_interval = self.flush_interval;
        config.history.keep_samples = self.keep_samples;
        config.history.keep_minutes = self.keep_minutes;
        config.history.keep_hours = self.keep_hours;
        config.history.disk_budget_bytes = self.disk_budget;
        config
    }
}

pub(crate) fn run(args: Args) -> Result {
    super::run(&args.log, crate::allocator::releasing_runtime(), async {
        let stop = super::stop_signal()?;
        let Some(started) = stop.run_until_cancelled(Aggregator::start(args.config())).await else {
            return Ok(());
        };
        let aggregator = started.map_err(Error::failure)?;
        stop.cancelled().await;
        aggregator.shutdown().await;
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_default_to_what_the_library_does() {
        let args: Args = crate::testing::parse_alone("--data-dir dir");
        assert_eq!(format!("{:#?}", args.config()), format!("{:#?}", Config::new("dir")));
    }
}
