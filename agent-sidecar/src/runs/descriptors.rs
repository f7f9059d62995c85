//! Shares out the process's descriptors. Output and the watches on exits come first, and cgroups'
//! files stay open with what is left.

use sidelight_proto::v1::{Finding, Severity};

use super::{Run, Tracker};
use crate::finding::finding;
use crate::kernel::FILES_PER_CGROUP;

/// These are set aside for connections, the spool, and files that are open for a moment.
const RESERVE: usize = 128;

impl Tracker {
    /// What the sidecar cannot do without. A run has a pidfd, and without a cgroup a second one.
    fn descriptors_needed(&self) -> usize {
        let pidfds = self.runs.values().filter(|run| run.watched).map(|run| 2 - usize::from(has_cgroup(run)));
        RESERVE + self.config.output.open_files_within(self.descriptor_limit) + pidfds.sum::<usize>()
    }

    /// How many runs may keep their cgroup's files open.
    fn cgroups_with_room(&self) -> usize {
        self.descriptor_limit.saturating_sub(self.descriptors_needed()) / FILES_PER_CGROUP
    }

    pub(super) fn share_descriptors(&mut self) {
        let room = self.cgroups_with_room();
        for (index, run) in self.runs.values_mut().filter(|run| has_cgroup(run)).enumerate() {
            run.fd_cache.allow(index < room);
        }
    }

    pub(super) fn descriptor_finding(&self) -> Option<Finding> {
        let (limit, cgroups) =
            (self.descriptor_limit, self.runs.values().filter(|run| has_cgroup(run)).count());
        let (severity, cost) = if self.descriptors_needed() > limit {
            (Severity::Warning, "samples may be missed and output held up")
        } else if self.cgroups_with_room() < cgroups {
            (Severity::Info, "some cgroups' files are opened anew for each sample, which costs more CPU")
        } else {
            return None;
        };
        let runs = self.runs.values().filter(|run| run.is_live()).count();
        let enough = 2 * (RESERVE + runs * (FILES_PER_CGROUP + 1));
        let problem =
            format!("the sidecar may open {limit} files, which is too few for {runs} containers, so {cost}");
        let remedy = format!(
            "raise its hard limit to {enough} or more: LimitNOFILE under systemd, --ulimit nofile under Docker"
        );
        Some(finding(severity, "few-descriptors", problem, remedy))
    }
}

fn has_cgroup(run: &Run) -> bool {
    run.probe.cgroup.is_some()
}
