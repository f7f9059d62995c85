//! Plain data and its rules: runs, intervals, selections, findings, settings and errors. It does no I/O.

pub(crate) mod allocation;
pub(crate) mod amounts;
pub(crate) mod caller;
pub(crate) mod config;
pub(crate) mod disk_space;
pub(crate) mod distribution;
pub(crate) mod error;
pub(crate) mod family;
pub(crate) mod finding;
pub(crate) mod grouping;
pub(crate) mod hash;
pub(crate) mod interval;
pub(crate) mod paging;
pub(crate) mod run;
pub(crate) mod sandbox_path;
pub(crate) mod selection;
pub(crate) mod tally;
pub(crate) mod time;
