//! Cgroup and `/proc` files, damaged at random.

use std::fs;
use std::os::unix::fs::symlink;

use super::*;
use crate::fuzz::fuzz;

const NAMES: &str = "cpuacct.usage cpu.stat io.stat blkio.throttle.io_service_bytes cgroup.events stat cgroup \
                     memory.stat memory.current memory.peak memory.events memory.oom_control cpu.max memory.max \
                     cpu.cfs_quota_us cpu.cfs_period_us memory.limit_in_bytes";

#[test]
fn no_kernel_file_causes_a_panic() {
    let dir = tempfile::tempdir().unwrap();
    let (input, folder) = (dir.path().join("input"), dir.path().join("10"));
    testing::write_files(&folder, &[("cgroup.procs", "10\n")]);
    NAMES.split_whitespace().for_each(|name| symlink(&input, folder.join(name)).unwrap());
    let here = || Some(folder.clone());
    let cgroups = [
        Cgroup::V1 { cpuacct: here(), cpu: here(), memory: here(), blkio: here() },
        Cgroup::V2 { directory: folder.clone(), has_memory: true },
    ];
    let samples = [
        "10 (a) b) S 1 0 0 0 0 0 0 0 0 0 5 6 7 8 20 0 1 0 1 0 10\n",
        "usage_usec 5\nnr_periods 2\ntotal_rss 4096\nanon 1\noom_kill 1\npopulated 1\n",
        "8:0 Read 4096\n8:16 Read 1\n8:0 rbytes=4096 wbytes=0\n8:16 rbytes=7\n",
        "123456\n",
        "max 100000\n",
        "9 8 0:1 /a\\040b/runs/c /mnt rw\n9 8 0:1 /d/hostname /etc/hostname rw\n",
        "titles\ntitles\n eth0: 1 0 0 0 0 0 0 0 2 0\n",
    ];
    let (proc, mut reader, mut trees) = (Proc::old_kernel(dir.path()), Reader::default(), 0);
    fuzz(&samples, |bytes| {
        fs::write(&input, bytes).unwrap();
        for cgroup in &cgroups {
            let _ = (
                cgroup.read(&mut reader, &mut KeptFiles::default()),
                cgroup.memory_record(&mut reader),
                cgroup.is_populated(&mut reader),
                cgroup.limits(&mut reader),
            );
        }
        let _ = (
            mounts::identify(bytes, b"d", Path::new("/mnt")),
            network::parse_traffic(&String::from_utf8_lossy(bytes)),
        );
        let _ = proc.confirm(10, std::time::SystemTime::now(), "c", &mut reader);
        let process = proc.first_in(&cgroups[0], &mut reader);
        trees += usize::from(
            Probe { process, ..Probe::default() }
                .read(&proc, &mut reader, &mut KeptFiles::default())
                .cpu_nanos
                .is_some(),
        );
    });
    assert!(trees > 0);
}
