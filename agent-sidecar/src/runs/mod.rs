//! Keeps track of the agent's runs.
//!
//! One thread owns a [`Tracker`], which joins what the files, the kernel and the agent's API say.
//! The modules here each add one of its jobs. [`Service`] feeds it and passes on what it learns.

mod agent_view;
mod allocation;
mod counter;
mod descriptors;
mod details;
mod discovery;
mod docker;
mod endings;
mod findings;
mod history;
mod host;
mod inbox;
mod ledger;
mod memory_peak;
mod report;
mod restore;
mod run;
mod sampling;
mod scan;
mod schedule;
mod service;
#[cfg(test)]
mod tests;
mod tracker;
mod watches;
mod work_dir_lock;

pub(crate) use inbox::{Event, Inbox, inbox};
use run::Run;
pub(crate) use service::{Service, ServiceChannels};
use sidelight_proto::v1::Finding;
use tracker::Tracker;
pub(crate) use watches::Watches;
use work_dir_lock::WorkDirLock;

use crate::Config;
use crate::agent_poll::Poll;
use crate::file_events::FileEvents;
use crate::kernel::Proc;

/// Returns what is wrong on this host, from one poll and one sample. It blocks.
pub(crate) fn examine(config: Config, poll: Poll) -> Vec<Finding> {
    let (inbox, _events) = inbox();
    let watches = Watches::new(FileEvents::start(), inbox);
    let mut tracker = Tracker::new(config, "", Proc::of_this_host(), watches, None);
    tracker.apply_poll(poll);
    tracker.sample();
    tracker.findings(std::time::Duration::ZERO)
}
