//! Checks against a real Mesos, whose installation prefix is in `SIDELIGHT_MESOS`. See README.md.

mod advice;
mod authentication;
mod bottlenecks;
mod cluster;
mod crash_loop;
mod docker;
mod harness;
mod network;
mod outcomes;
mod output;
mod privilege;
mod runs;
mod tls;
mod usage;
