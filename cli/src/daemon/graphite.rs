//! The flags for pushing metrics to Graphite.

use std::time::Duration;

use sidelight_aggregator::GraphiteConfig;

use crate::parsers::parse_nonzero_duration;

#[derive(clap::Args)]
#[command(next_help_heading = "Graphite")]
pub(crate) struct GraphiteArgs {
    /// Push metrics to carbon's plaintext listener
    #[arg(long, value_name = "HOST:PORT")]
    graphite: Option<String>,
    /// What every path begins with
    #[arg(long, value_name = "PATH", default_value = "sidelight")]
    graphite_prefix: String,
    /// How often to push
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration, default_value = "1m")]
    graphite_interval: Duration,
}

impl GraphiteArgs {
    pub(crate) fn config(&self) -> Option<GraphiteConfig> {
        let mut config = GraphiteConfig::new(self.graphite.as_ref()?);
        config.prefix.clone_from(&self.graphite_prefix);
        config.interval = self.graphite_interval;
        Some(config)
    }
}
