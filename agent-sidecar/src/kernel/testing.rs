//! Made-up cgroup and `/proc` directories.

use std::fs;
use std::path::Path;
use std::time::Duration;

/// Nothing removes a made-up cgroup, so the exit watch is told to give up on an empty one soon.
pub(crate) const EMPTY_TIMEOUT: Duration = Duration::from_millis(10);

/// Writes files, and the directories that they need.
pub(crate) fn write_files(root: &Path, files: &[(&str, &str)]) {
    for (path, text) in files {
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        // In one step, since the sidecar's threads may be reading.
        let temporary = path.with_file_name(".new");
        fs::write(&temporary, text).unwrap();
        fs::rename(temporary, path).unwrap();
    }
}

/// A process that started at boot, has `ticks` in each of its four CPU times, and holds 10 pages.
pub(crate) fn write_process(proc: &Path, pid: i32, parent: i32, state: char, ticks: u64) {
    let stat = format!(
        "{pid} (a) b) {state} {parent} 0 0 0 0 0 0 0 0 0 {ticks} {ticks} {ticks} {ticks} 20 0 1 0 1 0 10\n"
    );
    write_files(proc, &[(&format!("{pid}/stat"), &stat)]);
}

pub(crate) fn ticks_in_nanos(ticks: u64) -> u64 {
    ticks * 1_000_000_000 / rustix::param::clock_ticks_per_second()
}
