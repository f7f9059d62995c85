//! The aggregator's flags for what is archived of tasks' output.

use std::time::Duration;

use sidelight_aggregator::{OutputConfig, OutputPolicy};

use crate::parsers::{parse_nonzero_duration, parse_size};

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub(super) struct OutputArgs {
    /// How long to keep archived output
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration, default_value = "7d")]
    output_retention: Duration,
    /// When output is compacted, which makes it smaller and quicker to search
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration, default_value = "15m")]
    output_compact_after: Duration,
    /// The most disk that all output may take; past it, the largest runs give way first
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "10GiB")]
    output_max_bytes: u64,
    /// What one run may archive before compression, or none for no cap
    #[arg(long, value_name = "SIZE", value_parser = parse_cap, default_value = "4GiB")]
    output_run_cap: Cap,
    /// archive (the default), on-demand or off; FRAMEWORK=POLICY sets it for one, by id or name
    #[arg(long, value_name = "POLICIES", value_parser = parse_rule, value_delimiter = ',')]
    output_policy: Vec<Rule>,
    /// Reads and subscriptions that may be open at once
    #[arg(long, value_name = "READERS", default_value = "20000")]
    output_max_readers: u32,
    /// How long a read waits for a silent agent before it fails
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration, default_value = "15s")]
    output_agent_patience: Duration,
}

/// Under this name, clap does not take the flag itself to be optional.
type Cap = Option<u64>;
/// A policy, and the framework that it is for unless it is for all.
type Rule = (Option<String>, OutputPolicy);

fn parse_cap(text: &str) -> Result<Cap, &'static str> {
    if text.trim() == "none" { Ok(None) } else { parse_size(text).map(Some) }
}

fn parse_rule(text: &str) -> Result<Rule, String> {
    match text.rsplit_once('=') {
        Some((framework, policy)) => Ok((Some(framework.trim().to_owned()), policy.trim().parse()?)),
        None => Ok((None, text.trim().parse()?)),
    }
}

impl OutputArgs {
    pub(super) fn config(&self) -> OutputConfig {
        let mut config = OutputConfig::default();
        config.retention = self.output_retention;
        config.compact_after = self.output_compact_after;
        config.max_bytes = self.output_max_bytes;
        config.run_cap_bytes = self.output_run_cap;
        config.max_readers = self.output_max_readers;
        config.agent_patience = self.output_agent_patience;
        for (framework, policy) in self.output_policy.iter().cloned() {
            match framework {
                Some(framework) => _ = config.framework_policies.insert(framework, policy),
                None => config.default_policy = policy,
            }
        }
        config
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_is_for_all_frameworks_or_for_one() {
        let args: OutputArgs =
            crate::testing::parse_alone("--output-policy on-demand,a=b=off --output-run-cap none");
        let config = args.config();
        assert_eq!((config.default_policy, config.run_cap_bytes), (OutputPolicy::OnDemand, None));
        assert_eq!(config.framework_policies, [("a=b".to_owned(), OutputPolicy::Off)].into());
    }
}
