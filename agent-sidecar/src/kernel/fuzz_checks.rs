//! No cgroup or `/proc` file may cause a panic.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use super::{Cgroup, FdCache, Probe, Proc, Reader, mounts, network};

const NAMES: &str = "cpuacct.usage cpu.stat io.stat blkio.throttle.io_service_bytes cgroup.events stat cgroup \
                     memory.stat memory.current memory.peak memory.events memory.oom_control cpu.max memory.max \
                     cpu.cfs_quota_us cpu.cfs_period_us memory.limit_in_bytes";

/// Reads it as every such file, and says whether it gave a process's CPU time.
pub fn kernel_file(scratch: &Path, input: &[u8]) -> bool {
    let (file, folder) = (scratch.join("input"), scratch.join("10"));
    if fs::create_dir(&folder).is_ok() {
        fs::write(folder.join("cgroup.procs"), "10\n").unwrap();
        NAMES.split_whitespace().for_each(|name| symlink(&file, folder.join(name)).unwrap());
    }
    // Ext4 flushes a file that is truncated and written again, which a new one is spared.
    let _ = fs::remove_file(&file);
    fs::write(&file, input).unwrap();
    let here = || Some(folder.clone());
    let cgroups = [
        Cgroup::V1 { cpuacct: here(), cpu: here(), memory: here(), blkio: here() },
        Cgroup::V2 { directory: folder.clone(), has_memory: true },
    ];
    let (proc, mut reader) = (Proc::old_kernel(scratch), Reader::default());
    for cgroup in &cgroups {
        let _ = (
            cgroup.read(&mut reader, &mut FdCache::default()),
            cgroup.memory_record(&mut reader),
            cgroup.is_populated(&mut reader),
            cgroup.limits(&mut reader),
        );
    }
    let _ = mounts::identify(input, b"d", Path::new("/mnt"));
    let _ = network::parse_traffic(&String::from_utf8_lossy(input));
    let _ = proc.confirm(10, std::time::SystemTime::now(), "c", &mut reader);
    let probe = Probe { process: proc.first_in(&cgroups[0], &mut reader), ..Probe::default() };
    probe.read(&proc, &mut reader, &mut FdCache::default()).cpu_nanos.is_some()
}

#[test]
fn no_damaged_kernel_file_causes_a_panic() {
    let samples = [
        "10 (a) b) S 1 0 0 0 0 0 0 0 0 0 5 6 7 8 20 0 1 0 1 0 10\n",
        "usage_usec 5\nnr_periods 2\ntotal_rss 4096\nanon 1\noom_kill 1\npopulated 1\n",
        "8:0 Read 4096\n8:16 Read 1\n8:0 rbytes=4096 wbytes=0\n8:16 rbytes=7\n",
        "123456\n",
        "max 100000\n",
        "9 8 0:1 /a\\040b/runs/c /mnt rw\n9 8 0:1 /d/hostname /etc/hostname rw\n",
        "titles\ntitles\n eth0: 1 0 0 0 0 0 0 0 2 0\n",
    ];
    let (dir, mut trees) = (tempfile::tempdir().unwrap(), 0);
    sidelight_test_support::fuzz("kernel_files", &samples, |input| {
        trees += usize::from(kernel_file(dir.path(), input))
    });
    assert!(trees > 0);
}
