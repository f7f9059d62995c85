//! A stand-in Mesos cluster that runs real processes, for `sidelight demo` and the tests.
//!
//! It behaves like Mesos 1.12 with the default posix isolation: the same replies on loopback ports, the
//! same directories made in the same order, and a launch helper above each executor. It needs Linux
//! and `sh`, and no privilege. It uses no other Sidelight crate, so it cannot share their mistakes.
//!
//! Where it differs from Mesos:
//! - It speaks only JSON, and has no reservations, images or `/files` endpoints.
//! - With cgroups it sets no limits, and its statistics are still those of processes.
//! - A command that exits with 129 to 159 is taken to have died of a signal, as shells cannot tell.
//! - As [`Clusterd`] it counts every container as Docker's, and is back at once after an abort.
//! - A container is a process group. A process that leaves both it and the process tree outlives it.

mod agent;
mod cluster;
mod config;
mod framework;
mod host;
mod http;
mod messages;
mod model;
mod offers;
mod state;
mod task;
mod workload;

pub use agent::{Agent, Restart};
pub use cluster::Cluster;
pub use config::{AgentConfig, Clusterd, Config, Rotation};
pub use framework::Framework;
pub use model::EndedRun;
pub use task::{Executor, FrameworkInfo, Status, Task};
pub use workload::Workload;
