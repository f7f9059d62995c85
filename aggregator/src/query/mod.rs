//! Answers users' calls, from memory and from the store.

pub(crate) mod cluster;
pub(crate) mod concurrency;
pub(crate) mod diagnosis;
pub(crate) mod history;
pub(crate) mod output;
pub(crate) mod planning;
pub(crate) mod queries;
pub(crate) mod runs;
mod selector;
pub(crate) mod usage;
mod words;
