//! The stored form of what a commit did to an agent, which other aggregators read.

use sidelight_proto::ingest::v1::{AgentStatus, RunRecord, Sample, SidecarHealth};

use super::progress::Progress;
use crate::model::LifetimeUsage;

/// All that one write has to tell. It is a row of `usage_changes`.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Changes {
    #[prost(message, repeated, tag = "1")]
    pub(crate) commits: Vec<Change>,
    /// An update from the master.
    #[prost(message, repeated, tag = "2")]
    pub(crate) amendments: Vec<RunRecord>,
    /// The rows of agents that must be loaded anew if they report again.
    #[prost(int64, repeated, tag = "3")]
    pub(crate) dropped_agents: Vec<i64>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Change {
    #[prost(int64, tag = "1")]
    pub(crate) agent: i64,
    #[prost(int64, tag = "2")]
    pub(crate) epoch: i64,
    #[prost(bool, tag = "3")]
    pub(crate) is_connected: bool,
    #[prost(string, tag = "4")]
    pub(crate) hostname: String,
    #[prost(message, required, tag = "5")]
    pub(crate) progress: Progress,
    #[prost(message, optional, tag = "6")]
    pub(crate) status: Option<AgentStatus>,
    #[prost(message, optional, tag = "7")]
    pub(crate) health: Option<SidecarHealth>,
    #[prost(sint64, tag = "8")]
    pub(crate) skew_ms: i64,
    #[prost(int64, optional, tag = "9")]
    pub(crate) contested_ms: Option<i64>,
    /// The records as they came.
    #[prost(message, repeated, tag = "10")]
    pub(crate) updates: Vec<RunRecord>,
    /// The runs that they were about, as they are after the commit.
    #[prost(message, repeated, tag = "11")]
    pub(crate) runs: Vec<WholeRun>,
    /// An interval log.
    #[prost(bytes, optional, tag = "12")]
    pub(crate) log: Option<Vec<u8>>,
    /// For each run in the log, the newest of the readings that intervals lack.
    #[prost(message, repeated, tag = "13")]
    pub(crate) readings: Vec<Sample>,
    /// As `codec/detail_rows.rs` writes them.
    #[prost(bytes, tag = "14")]
    pub(crate) details: Vec<u8>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct WholeRun {
    #[prost(message, required, tag = "1")]
    pub(crate) record: RunRecord,
    #[prost(message, required, tag = "2")]
    pub(crate) lifetime: LifetimeUsage,
    #[prost(bool, tag = "3")]
    pub(crate) end_is_new: bool,
}
