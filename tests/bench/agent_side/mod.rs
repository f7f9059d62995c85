//! The parts that run real sidecars beside the stand-in Mesos.

mod cgroups;
pub(crate) mod output_flow;
pub(crate) mod output_lines;
mod rsyslog;
pub(crate) mod sidecar_cost;
mod site;
pub(crate) mod subscribers;
mod threads;
