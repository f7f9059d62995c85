//! Runs the `sidelight` binary as a user would.

mod daemons;
mod demo;
mod logs;
mod mock;
mod queries;
mod settings;
mod support;
mod tokens;
