//! What the data directory and its disk hold, and the limits that follow from that.

use sidelight_proto::v1::Finding;

use super::finding;

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const MAX_BUFFER_BYTES: u64 = 64 * MIB;
/// SQLite's log, its free pages, and the data that is being committed or sealed get one buffer each.
const BUFFERS: u64 = 3;
/// Less output than this, or than an eighth of the disk, is not what fills the disk.
const HARMLESS_OUTPUT_BYTES: u64 = 256 * MIB;

/// One buffer's part of so much space. It is in whole MiB, so a space of a few MiB sets none aside.
fn buffer_bytes(space_bytes: u64) -> u64 {
    (space_bytes / 16 / MIB * MIB).min(MAX_BUFFER_BYTES)
}

/// The part of a budget that stored data must leave free for the work on it.
pub(crate) fn working_bytes(budget_bytes: u64) -> u64 {
    BUFFERS * buffer_bytes(budget_bytes)
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct DiskUsage {
    pub(crate) budget_bytes: u64,
    pub(crate) disk_bytes: u64,
    pub(crate) free_bytes: u64,
    pub(crate) directory_bytes: u64,
    /// The most that the directory has taken since the start.
    pub(crate) peak_directory_bytes: u64,
    pub(crate) log_bytes: u64,
    pub(crate) output_bytes: u64,
    /// The most that output has taken since the start.
    pub(crate) peak_output_bytes: u64,
}

impl DiskUsage {
    /// How large the directory could be, beside the disk's other files.
    fn room_bytes(&self) -> u64 {
        self.directory_bytes + self.free_bytes
    }

    /// The limit for SQLite's log, and for the output that waits to be sealed.
    pub(crate) fn buffer_bytes(&self) -> u64 {
        buffer_bytes(self.budget_bytes.min(self.room_bytes())).max(MIB)
    }

    /// The budget, or less if the disk holds less. Other files that go on filling the disk cannot push
    /// out more than half of the directory, nor anything of one that takes under an eighth of the disk.
    pub(crate) fn usable_bytes(&self) -> u64 {
        self.budget_bytes.min(self.room_bytes().max(self.peak_directory_bytes / 2).max(self.disk_bytes / 8))
    }

    /// The output that leaves the disk room to work. Other files that go on filling the disk cannot
    /// push out more than half of it.
    pub(crate) fn output_limit(&self) -> u64 {
        let fitting = (self.output_bytes + self.free_bytes).saturating_sub(BUFFERS * self.buffer_bytes());
        fitting.max(self.peak_output_bytes / 2).max(HARMLESS_OUTPUT_BYTES.min(self.disk_bytes / 8))
    }

    pub(crate) fn is_near_budget(&self) -> bool {
        self.directory_bytes + buffer_bytes(self.usable_bytes()) > self.usable_bytes()
    }

    pub(crate) fn is_short_of_room(&self) -> bool {
        self.is_near_budget() || self.free_bytes < self.buffer_bytes()
    }

    pub(crate) fn findings(&self) -> Vec<Finding> {
        let [budget, disk, directory, room] =
            [self.budget_bytes, self.disk_bytes, self.directory_bytes, self.room_bytes()]
                .map(|bytes| bytes / MIB);
        let mut findings = Vec::new();
        if self.free_bytes < MIB {
            let problem = format!(
                "The data directory's disk is full. Of its {disk} MiB, the directory takes {directory} MiB and \
                 other files take the rest."
            );
            let remedy = "Delete other files, or enlarge the disk. The aggregator then goes on by itself.";
            findings.push(finding::error("disk-full", problem, remedy));
        }
        let is_filling = self.free_bytes < 2 * BUFFERS * self.buffer_bytes();
        if self.disk_bytes < self.budget_bytes || (is_filling && self.room_bytes() < self.budget_bytes) {
            let problem = format!(
                "The disk of {disk} MiB has room for {room} MiB of data, and the disk budget is {budget} MiB. \
                 Output and history expire early when the disk fills."
            );
            let remedy = "Lower --disk-budget, or give the data directory more disk.";
            findings.push(finding::warning("disk-below-budget", problem, remedy));
        }
        if self.directory_bytes > self.budget_bytes {
            let problem =
                format!("The data directory takes {directory} MiB, over its disk budget of {budget} MiB.");
            let remedy = "If this lasts, raise --disk-budget, or keep less history or task output.";
            findings.push(finding::error("over-disk-budget", problem, remedy));
        }
        findings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A full disk of 1,600 MiB, on which the directory holds only output.
    fn full(output_mib: u64, peak_mib: u64) -> DiskUsage {
        DiskUsage {
            budget_bytes: 50 << 30,
            disk_bytes: 1600 * MIB,
            free_bytes: 0,
            directory_bytes: output_mib * MIB,
            peak_directory_bytes: peak_mib * MIB,
            log_bytes: 0,
            output_bytes: output_mib * MIB,
            peak_output_bytes: peak_mib * MIB,
        }
    }

    #[test]
    fn output_gives_way_to_a_full_disk_only_as_far_as_it_is_the_cause() {
        assert_eq!(full(1600, 1600).output_limit(), (1600 - 192) * MIB);
        assert_eq!(full(800, 1600).output_limit(), 800 * MIB);
        assert_eq!(full(100, 100).output_limit(), 200 * MIB);
    }

    #[test]
    fn history_gives_way_to_a_full_disk_only_down_to_half_of_the_peak() {
        assert!(full(1200, 1200).is_near_budget());
        assert!(!full(500, 1200).is_near_budget());
    }

    #[test]
    fn history_gives_way_when_it_fills_what_other_files_have_left() {
        let nearly_full = DiskUsage { free_bytes: 20 * MIB, ..full(700, 700) };
        assert_eq!(nearly_full.usable_bytes(), 720 * MIB);
        assert!(nearly_full.is_near_budget());
        assert!(!DiskUsage { free_bytes: 320 * MIB, ..full(400, 400) }.is_near_budget());
    }
}
