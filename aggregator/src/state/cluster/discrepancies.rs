//! What the master lists and sidecars do not account for.

use crate::model::Run;

#[derive(Default)]
pub(super) struct Discrepancies {
    /// The ids and host names of those that need a sidecar and have none.
    pub(super) without_sidecar: Vec<(String, String)>,
    /// The old ids of hosts that have taken another, each with its host name if its sidecar once reported.
    pub(super) replaced: Vec<(String, Option<String>)>,
    /// A stand-in run for what is allocated on each and no sidecar has reported: all of it if there is no sidecar,
    /// and what has come since if the sidecar is silent.
    pub(super) unreported: Vec<Run>,
}
