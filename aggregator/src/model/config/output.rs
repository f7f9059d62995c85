//! What is archived, and for how long.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use sidelight_proto::ingest::v1::RunRecord;

/// How an aggregator treats task output.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OutputConfig {
    /// Output expires this long after it was archived. Default 7 days.
    pub retention: Duration,
    /// The most disk that all output may take. Past it, the largest runs give way first. Default 10 GiB.
    pub max_bytes: u64,
    /// What one run may archive over all its files, before compression. Default 4 GiB.
    pub run_cap_bytes: Option<u64>,
    /// For frameworks that `framework_policies` does not name. Default: archive.
    pub default_policy: OutputPolicy,
    /// By framework id, or else by framework name.
    pub framework_policies: BTreeMap<String, OutputPolicy>,
    /// Reads and subscriptions that may be open at once. Default 20,000.
    pub max_readers: u32,
    /// How long a read waits for a silent agent before it fails. Default 15 seconds.
    pub agent_patience: Duration,
    /// Sealed output is compacted, and gets its filters, once it is this old. Default 15 minutes.
    pub compact_after: Duration,
    /// Recent output is sealed into a block once there is this much of it.
    pub(crate) block_bytes: u64,
    /// Past this much recent output, floods wait for it to be sealed.
    pub(crate) max_unsealed_bytes: u64,
}

impl Default for OutputConfig {
    fn default() -> Self {
        Self {
            retention: Duration::from_secs(7 * 24 * 3600),
            max_bytes: 10 << 30,
            run_cap_bytes: Some(4 << 30),
            default_policy: OutputPolicy::Archive,
            framework_policies: BTreeMap::new(),
            max_readers: 20_000,
            agent_patience: Duration::from_secs(15),
            compact_after: Duration::from_secs(900),
            block_bytes: 8 << 20,
            max_unsealed_bytes: 64 << 20,
        }
    }
}

impl OutputConfig {
    pub(crate) fn policy(&self, run: &RunRecord) -> OutputPolicy {
        let named = |name| self.framework_policies.get(name).copied();
        named(&run.framework_id).or_else(|| named(&run.framework_name)).unwrap_or(self.default_policy)
    }
}

/// What becomes of a framework's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OutputPolicy {
    /// It is stored, and outlives its sandbox.
    Archive,
    /// It is read from the sandbox when someone asks.
    OnDemand,
    /// It is neither stored nor shown.
    Off,
}

impl FromStr for OutputPolicy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "archive" => Ok(Self::Archive),
            "on-demand" => Ok(Self::OnDemand),
            "off" => Ok(Self::Off),
            _ => Err(format!("{text:?} is not a policy; the choices are archive, on-demand and off")),
        }
    }
}
