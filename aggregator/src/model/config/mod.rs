//! The aggregator's settings.

pub(crate) mod access;
pub(crate) mod advice;
pub(crate) mod graphite;
pub(crate) mod history;
pub(crate) mod output;
pub(crate) mod shared_store;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use sidelight_mesos::credentials::Credentials;
use sidelight_proto::address::DEFAULT_PORT;

use self::history::HistoryConfig;
use self::output::OutputConfig;

/// Half the time after which an agent's data is stale.
pub(crate) const MAX_FLUSH_INTERVAL: Duration = Duration::from_secs(5);

/// How an aggregator runs. [`Config::new`] fills in the defaults.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The one address for gRPC and HTTP. Default `127.0.0.1:7450`.
    pub listen: SocketAddr,
    /// Holds the database and the blocks. It is made if it is missing.
    pub data_dir: PathBuf,
    /// With it, `data_dir` is not used, and any number of aggregators can serve one cluster.
    pub shared_store: Option<shared_store::SharedStore>,
    /// The Mesos masters' addresses, or one `zk://` address. With none, only agents that report are known.
    pub masters: Vec<String>,
    /// What it proves itself to the masters with.
    pub master_credentials: Credentials,
    /// How long a silent agent goes on lowering the coverage. Default one hour.
    pub forget_agents_after: Duration,
    /// How often sidecars send samples and new lines of output, at most 5 s. By default it follows the load.
    pub flush_interval: Option<Duration>,
    /// What is archived of tasks' output, and for how long.
    pub output: OutputConfig,
    pub history: HistoryConfig,
    /// Who may reach it.
    pub access: access::AccessConfig,
    /// Where to push metrics. Default nowhere.
    pub graphite: Option<graphite::GraphiteConfig>,
    /// Further labels of the metrics of failures: `role`, or `label:KEY` for a task's label.
    pub metrics_labels: Vec<String>,
    /// A TOML file of the webhooks that events are posted to.
    pub webhooks_file: Option<PathBuf>,
    /// A TOML file of rules that say which app a task belongs to.
    pub apps_file: Option<PathBuf>,
    /// A TOML file of the prices of CPU, memory, disk and GPUs. With none, costs are in hours alone.
    pub prices_file: Option<PathBuf>,
    /// The labels that costs can be selected and grouped by. Default all.
    pub cost_labels: Vec<String>,
    pub advice: advice::AdviceConfig,
    /// For the demo: the page labels history before this time, in epoch milliseconds, as made up.
    #[doc(hidden)]
    pub made_up_until_ms: Option<i64>,
}

impl Config {
    pub fn new(data_dir: impl Into<PathBuf>) -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, DEFAULT_PORT).into(),
            data_dir: data_dir.into(),
            shared_store: None,
            masters: Vec::new(),
            master_credentials: Default::default(),
            forget_agents_after: Duration::from_secs(3600),
            flush_interval: None,
            output: Default::default(),
            history: HistoryConfig::default(),
            access: Default::default(),
            graphite: None,
            metrics_labels: Vec::new(),
            webhooks_file: None,
            apps_file: None,
            prices_file: None,
            cost_labels: Vec::new(),
            advice: Default::default(),
            made_up_until_ms: None,
        }
    }

    /// A limit of zero reads as "no limit" to many, and would delete what is stored.
    pub(crate) fn check_limits(&self) -> Result<(), String> {
        if self.flush_interval > Some(MAX_FLUSH_INTERVAL) {
            return Err(
                "--flush-interval would make agents look silent between flushes; give at most 5s".into()
            );
        }
        self.advice
            .check()
            .map_err(|error| format!("an --advice setting is out of range: {}", error.message()))?;
        let OutputConfig { max_bytes, max_readers, run_cap_bytes, .. } = self.output;
        let limits = [
            ("--disk-budget", self.history.disk_budget_bytes, ""),
            ("--output-max-bytes", max_bytes, ", or archive nothing with --output-policy on-demand"),
            ("--output-max-readers", max_readers.into(), ", or show nothing with --output-policy off"),
            ("--output-run-cap", run_cap_bytes.unwrap_or(1), ", or `none` for no cap"),
        ];
        let Some((flag, _, instead)) = limits.into_iter().find(|(_, limit, _)| *limit == 0) else {
            return Ok(());
        };
        Err(format!("{flag} is 0, which allows nothing; give a larger value{instead}"))
    }

    /// The disk that output may take. It leaves history its share of the disk budget, and room to work.
    pub(crate) fn output_bytes_allowed(&self) -> u64 {
        let budget = self.history.disk_budget_bytes;
        self.output
            .max_bytes
            .min(budget - HistoryConfig::least_share_bytes(budget) - self.working_bytes(budget))
    }

    /// The part of a budget that a data directory needs beside its stored data.
    pub(crate) fn working_bytes(&self, budget_bytes: u64) -> u64 {
        if self.shared_store.is_some() { 0 } else { super::disk_space::working_bytes(budget_bytes) }
    }
}
