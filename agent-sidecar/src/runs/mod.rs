//! Keeps track of the agent's runs.
//!
//! One thread owns a [`Tracker`], which joins what the files, the kernel and the agent's API say.
//! The modules here each add one of its jobs. [`Service`] feeds it and passes on what it learns.

mod agent_view;
mod allocation;
mod counter;
mod descriptors;
mod discovery;
mod docker;
mod endings;
mod findings;
mod history;
mod host;
mod inbox;
mod ledger;
mod report;
mod run;
mod sampling;
mod schedule;
mod service;
#[cfg(test)]
mod tests;
mod watches;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use docker::Docker;
use history::History;
use host::{Host, Places};
pub(crate) use inbox::{Event, Inbox, inbox};
use ledger::EndedRun;
use run::Run;
pub(crate) use service::{Outlets, Service};
use sidelight_proto::v1::Finding;
use watches::Watches;

use crate::Config;
use crate::agent_poll::Poll;
use crate::file_events::FileEvents;
use crate::kernel::{Cgroups, ExitWatch, Network, Proc, Reader};
use crate::limits::Reached;

struct Tracker {
    config: Config,
    /// Names the agent when it will not say who it is.
    state_id: String,
    host: Host,
    places: Places,
    /// Live runs, and ended ones until all about them has been reported.
    runs: HashMap<u64, Run>,
    /// Runs that were reported to the end, and when we last had to do with each. It keeps those
    /// that the agent still lists from being taken for new ones.
    finished: HashMap<u64, Instant>,
    /// The last runs to end, oldest first.
    ended: VecDeque<EndedRun>,
    /// Runtime directories that we cannot put a sandbox to yet.
    strays: HashSet<String>,
    history: History,
    watches: Watches,
    /// Besides those that the reader and the runs hold.
    limits: Reached,

    proc: Proc,
    cgroups: Cgroups,
    docker: Docker,
    /// A network namespace that several runs were found in.
    shared_network: Option<Network>,
    reader: Reader,
    /// `None` when only diagnosing.
    exits: Option<Arc<ExitWatch>>,

    /// The first look at the directories is over, so a run that is found now has just begun.
    has_looked: bool,
    /// Something happened that the agent can explain.
    wants_state: bool,
    /// The runs in `ended` that the next batches must describe again.
    ends_to_repeat: HashSet<u64>,
    /// The last hello had no room for some runs.
    hello_was_cut: bool,
    /// The spool's oldest batch at the last hello.
    spooled_from: u64,
    /// The ledger must be saved before the next batch.
    must_save: bool,
    /// The rounds of sampling so far.
    rounds: u64,
    /// The most files that this process may have open.
    descriptor_limit: usize,
    /// Every file event from before this time has been taken in.
    heard_until_ms: i64,
    described_until_ms: i64,
}

impl Tracker {
    fn new(config: Config, state_id: &str, proc: Proc, watches: Watches, exits: Option<ExitWatch>) -> Self {
        let mut reader = Reader::default();
        let host = Host {
            cpu_count: proc.cpu_count(&mut reader),
            memory_bytes: proc.memory_bytes(&mut reader),
            ..Host::default()
        };
        let places = host.places(&config);
        Self {
            cgroups: Cgroups::at(&places.cgroup_mount),
            config,
            state_id: state_id.to_owned(),
            host,
            places,
            runs: HashMap::new(),
            finished: HashMap::new(),
            ended: VecDeque::new(),
            strays: HashSet::new(),
            history: History::default(),
            watches,
            limits: Reached::default(),
            proc,
            docker: Docker::default(),
            shared_network: None,
            reader,
            exits: exits.map(Arc::new),
            has_looked: false,
            wants_state: false,
            ends_to_repeat: HashSet::new(),
            hello_was_cut: false,
            spooled_from: 0,
            must_save: false,
            rounds: 0,
            descriptor_limit: crate::descriptor_limit(),
            heard_until_ms: 0,
            described_until_ms: 0,
        }
    }

    /// The keys of the runs that pass a test, for work that needs the whole tracker.
    fn keys_where(&self, test: impl Fn(&Run) -> bool) -> Vec<u64> {
        self.runs.values().filter(|run| test(run)).map(|run| run.key).collect()
    }
}

/// What is wrong on this host, from one poll and one look at it. It blocks.
pub(crate) fn examine(config: Config, poll: Poll) -> Vec<Finding> {
    let (inbox, _events) = inbox();
    let watches = Watches::new(FileEvents::start(), inbox);
    let mut tracker = Tracker::new(config, "", Proc::of_this_host(), watches, None);
    tracker.apply_poll(poll);
    tracker.sample();
    tracker.findings(std::time::Duration::ZERO)
}

fn epoch_ms(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}
