//! The parts that run real sidecars beside the stand-in Mesos.

mod cgroups;
mod log_lines;
pub(crate) mod output_flow;
mod rsyslog;
pub(crate) mod sidecar_cost;
mod site;
pub(crate) mod subscribers;
mod threads;
