//! The state that the tracker's jobs share.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::details::Round;
use super::docker::Docker;
use super::history::History;
use super::host::{Host, HostPaths};
use super::ledger::EndedRun;
use super::{Run, Watches, WorkDirLock};
use crate::Config;
use crate::kernel::{Cgroups, ExitWatch, Network, Proc, Reader};
use crate::limits::{LimitLog, descriptor_limit};

pub(super) struct Tracker {
    pub(super) config: Config,
    /// This names the agent when it will not say who it is.
    pub(super) state_id: String,
    pub(super) host: Host,
    pub(super) paths: HostPaths,
    /// Live runs, and ended ones until all about them has been reported.
    pub(super) runs: HashMap<u64, Run>,
    /// Runs that were reported to the end, and when we last had to do with each. It keeps those
    /// that the agent still lists from being taken for new ones.
    pub(super) finished: HashMap<u64, Instant>,
    /// The last runs to end, oldest first.
    pub(super) ended: VecDeque<EndedRun>,
    /// Runtime directories that we cannot put a sandbox to yet.
    pub(super) unmatched_dirs: HashSet<String>,
    pub(super) history: History,
    pub(super) watches: Watches,
    pub(super) work_dir_lock: WorkDirLock,
    /// The reader and the runs have logs of their own.
    pub(super) limits: LimitLog,

    pub(super) proc: Proc,
    pub(super) cgroups: Cgroups,
    pub(super) docker: Docker,
    /// A network namespace that several runs were found in.
    pub(super) shared_network: Option<Network>,
    pub(super) reader: Reader,
    pub(super) round: Round,
    /// This is `None` when only diagnosing.
    pub(super) exits: Option<Arc<ExitWatch>>,

    /// The first scan of the directories is over, so a run that is found now has just begun.
    pub(super) is_past_first_scan: bool,
    /// Something happened that the agent can explain.
    pub(super) wants_state: bool,
    /// The runs in `ended` that the next batches must describe again.
    pub(super) ends_to_resend: HashSet<u64>,
    /// The last hello had no room for some runs.
    pub(super) hello_was_cut: bool,
    /// The spool's oldest batch at the last hello.
    pub(super) spooled_from: u64,
    /// The ledger must be saved before the next batch.
    pub(super) must_save: bool,
    /// The rounds of sampling so far.
    pub(super) rounds: u64,
    /// The most files that this process may have open.
    pub(super) descriptor_limit: usize,
    /// Every file event from before this time has been taken in.
    pub(super) events_until_ms: i64,
    pub(super) described_until_ms: i64,
}

impl Tracker {
    pub(super) fn new(
        config: Config,
        state_id: &str,
        proc: Proc,
        watches: Watches,
        exits: Option<ExitWatch>,
    ) -> Self {
        let mut reader = Reader::default();
        let host = Host {
            cpu_count: proc.cpu_count(&mut reader),
            memory_bytes: proc.memory_bytes(&mut reader),
            ..Host::default()
        };
        let paths = host.paths(&config);
        Self {
            cgroups: Cgroups::at(&paths.cgroup_mount),
            config,
            state_id: state_id.to_owned(),
            host,
            paths,
            runs: HashMap::new(),
            finished: HashMap::new(),
            ended: VecDeque::new(),
            unmatched_dirs: HashSet::new(),
            history: History::default(),
            watches,
            work_dir_lock: WorkDirLock::new(),
            limits: LimitLog::default(),
            proc,
            docker: Docker::default(),
            shared_network: None,
            reader,
            round: Round::default(),
            exits: exits.map(Arc::new),
            is_past_first_scan: false,
            wants_state: false,
            ends_to_resend: HashSet::new(),
            hello_was_cut: false,
            spooled_from: 0,
            must_save: false,
            rounds: 0,
            descriptor_limit: descriptor_limit(),
            events_until_ms: 0,
            described_until_ms: 0,
        }
    }

    /// The keys of the runs that pass a test, for work that needs the whole tracker.
    pub(super) fn keys_where(&self, test: impl Fn(&Run) -> bool) -> Vec<u64> {
        self.runs.values().filter(|run| test(run)).map(|run| run.key).collect()
    }
}
