//! The commands that query an aggregator, one module each.

pub(crate) mod advise;
pub(crate) mod backup;
pub(crate) mod cluster;
pub(crate) mod cost;
pub(crate) mod doctor;
pub(crate) mod explain;
pub(crate) mod files;
pub(crate) mod forecast;
pub(crate) mod history;
pub(crate) mod logs;
pub(crate) mod move_store;
pub(crate) mod runs;
pub(crate) mod search;
pub(crate) mod token;
pub(crate) mod usage;

pub(crate) mod describe;
mod details;
pub(crate) mod grouping;
mod query;
