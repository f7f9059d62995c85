//! The stored form of how far an agent's reports have come.

/// How far an agent's reports have come.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Progress {
    /// The time of the newest batch, on the agent's clock.
    #[prost(int64, tag = "1")]
    pub(crate) time_ms: i64,
    /// Runs and tasks that began before this time, on the agent's clock, are all stored.
    #[prost(int64, tag = "2")]
    pub(crate) described_until_ms: i64,
    /// When the sidecar last had a view of the agent, on our clock.
    #[prost(int64, tag = "3")]
    pub(crate) heard_ms: i64,
    #[prost(uint32, tag = "4")]
    pub(crate) interval_ms: u32,
    /// The state directory that the newest batch came from.
    #[prost(string, tag = "5")]
    pub(crate) state_id: String,
}
