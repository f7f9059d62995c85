use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, SystemTime};

use sidelight_proto::ingest::v1::Sample;

use super::reader::MAX_FILE_BYTES;
use super::testing::{EMPTY_TIMEOUT, ticks_in_nanos, write_files, write_process};
use super::*;

const TIMEOUT: Duration = Duration::from_secs(60);

fn find(mount: &Path, path: &str) -> Cgroup {
    Cgroups::at(mount).find(Path::new(path)).unwrap()
}

#[test]
fn version_1_is_read_from_each_mount_with_cache_apart_from_rss() {
    let dir = tempfile::tempdir().unwrap();
    let io = "8:0 Read 10\n8:0 Write 20\n8:0 Total 30\n8:16 Read 1\nTotal 31\n";
    write_files(
        dir.path(),
        &[
            ("cpu,cpuacct/mesos/c/cpuacct.usage", "1500000000\n"),
            ("cpu,cpuacct/mesos/c/cpu.stat", "nr_periods 40\nnr_throttled 3\nthrottled_time 72761462\n"),
            (
                "memory/mesos/c/memory.stat",
                "rss 1\ncache 2\ntotal_cache 104857600\ntotal_rss 4096\ntotal_rss_huge 9\n",
            ),
            ("memory/mesos/c/memory.usage_in_bytes", "104900000\n"),
            ("memory/mesos/c/memory.max_usage_in_bytes", "134217728\n"),
            ("memory/mesos/c/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 1\n"),
            ("blkio/mesos/c/blkio.throttle.io_service_bytes", io),
        ],
    );
    let (cgroup, reader) = (find(dir.path(), "mesos/c"), &mut Reader::default());
    let expected = Sample {
        cpu_nanos: Some(1_500_000_000),
        cpu_periods: Some(40),
        cpu_throttled_periods: Some(3),
        rss_bytes: Some(4096),
        cache_bytes: Some(100 << 20),
        total_bytes: Some(104_900_000),
        io_read_bytes: Some(11),
        io_write_bytes: Some(20),
        ..Sample::default()
    };
    assert_eq!(cgroup.read(reader, &mut FdCache::default()), expected);
    assert_eq!(
        cgroup.memory_record(reader),
        MemoryRecord { peak_bytes: Some(128 << 20), oom_killed: Some(true) }
    );
}

#[test]
fn block_io_is_unknown_on_a_host_that_does_not_count_it() {
    for (of_host, expected) in [("Total 0\n", None), ("8:0 Read 0\n", None), ("8:0 Read 5\n", Some(0))] {
        let dir = tempfile::tempdir().unwrap();
        let files = [
            ("cpuacct/c/cpuacct.usage", "1"),
            ("blkio/blkio.throttle.io_service_bytes", of_host),
            ("blkio/c/blkio.throttle.io_service_bytes", "Total 0\n"),
        ];
        write_files(dir.path(), &files);
        let sample = find(dir.path(), "c").read(&mut Reader::default(), &mut FdCache::default());
        assert_eq!(sample.io_read_bytes, expected, "{of_host}");
    }
}

#[test]
fn version_2_is_read_above_the_leaf_and_in_microseconds() {
    let dir = tempfile::tempdir().unwrap();
    write_files(
        dir.path(),
        &[
            ("cgroup.controllers", "cpu memory io\n"),
            ("mesos/c/cpu.stat", "usage_usec 1500000\nuser_usec 1\nnr_periods 4\nnr_throttled 2\n"),
            ("mesos/c/leaf/cpu.stat", "usage_usec 7\n"),
            ("mesos/c/memory.current", "9000\n"),
            ("mesos/c/memory.stat", "anon 4096\nfile 2048\nanon_thp 0\nfile_mapped 1\n"),
            ("mesos/c/memory.events", "oom 1\noom_kill 0\n"),
            ("mesos/c/io.stat", "8:0 rbytes=10 wbytes=20 rios=1\n8:16 rbytes=1 wbytes=2\n"),
        ],
    );
    let (cgroup, reader) = (find(dir.path(), "mesos/c"), &mut Reader::default());
    let sample = cgroup.read(reader, &mut FdCache::default());
    assert_eq!((sample.cpu_nanos, sample.cpu_throttled_periods), (Some(1_500_000_000), Some(2)));
    assert_eq!(
        (sample.rss_bytes, sample.cache_bytes, sample.total_bytes),
        (Some(4096), Some(2048), Some(9000))
    );
    assert_eq!((sample.io_read_bytes, sample.io_write_bytes), (Some(11), Some(22)));
    // Before Linux 5.19 there is no peak.
    assert_eq!(cgroup.memory_record(reader), MemoryRecord { peak_bytes: None, oom_killed: Some(false) });
}

#[test]
fn a_malformed_or_removed_file_reads_as_unknown_and_never_zero() {
    let dir = tempfile::tempdir().unwrap();
    write_files(dir.path(), &[("cpuacct/c/cpuacct.usage", ""), ("memory/c/memory.stat", "total_rss -1\n")]);
    assert_eq!(
        find(dir.path(), "c").read(&mut Reader::default(), &mut FdCache::default()),
        Sample::default()
    );
}

#[test]
fn a_tree_counts_descendants_and_their_waited_for_children_but_no_stranger() {
    let dir = tempfile::tempdir().unwrap();
    for (pid, parent, ticks) in [(10, 1, 1), (11, 10, 10), (12, 11, 100), (13, 1, 1000)] {
        write_process(dir.path(), pid, parent, 'S', ticks);
    }
    write_files(dir.path(), &[("10/cgroup", "6:freezer:/mesos/c\n")]);
    let (proc, reader) = (Proc::old_kernel(dir.path()), &mut Reader::default());
    let probe = Probe {
        cgroup: None,
        process: proc.confirm(10, SystemTime::now() + TIMEOUT, "c", reader),
        network: None,
    };
    let sample = probe.read(&proc, reader, &mut FdCache::default());
    assert_eq!(sample.cpu_nanos, Some(ticks_in_nanos(444)));
    assert_eq!(sample.rss_bytes, Some(30 * rustix::param::page_size() as u64));
}

#[test]
fn a_pid_that_has_passed_to_another_process_is_not_confirmed() {
    let (proc, reader) = (Proc::of_this_host(), &mut Reader::default());
    let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let now = SystemTime::now();
    for written in [now - TIMEOUT * 60, now + TIMEOUT * 60] {
        assert_eq!(proc.confirm(child.id() as i32, written, "some-container", reader), None);
    }
    child.wait().unwrap();
}

#[test]
fn limits_are_read_from_either_version_and_no_ceiling_is_infinite() {
    let v1 = |quota, memory| {
        vec![
            ("cpu/c/cpu.cfs_quota_us", quota),
            ("cpu/c/cpu.cfs_period_us", "100000\n"),
            ("memory/c/memory.limit_in_bytes", memory),
        ]
    };
    let v2 = |cpu, memory| vec![("cgroup.controllers", ""), ("c/cpu.max", cpu), ("c/memory.max", memory)];
    let none = Some(f64::INFINITY);
    for (files, cpus, memory_bytes) in [
        (v1("150000\n", "4096\n"), Some(1.5), Some(4096.0)),
        (v1("-1\n", "9223372036854771712\n"), none, none),
        (v1("", "18446744073709551615\n"), None, none),
        (v2("25000 50000\n", "4096\n"), Some(0.5), Some(4096.0)),
        (v2("max 100000\n", "max\n"), none, none),
        (v2("1 0\n", ""), None, None),
    ] {
        let dir = tempfile::tempdir().unwrap();
        write_files(dir.path(), &files);
        assert_eq!(find(dir.path(), "c").limits(&mut Reader::default()), CgroupLimits { cpus, memory_bytes });
    }
}

#[test]
fn one_scan_serves_every_tree_and_none_is_made_where_the_kernel_lists_children() {
    let dir = tempfile::tempdir().unwrap();
    let (proc, reader) = (Proc::old_kernel(dir.path()), &mut Reader::default());
    write_process(dir.path(), 10, 1, 'S', 1);
    let first = proc.oldest_first(vec![10], reader)[0];
    let cpu_nanos = |reader: &mut Reader| proc.tree(&first, reader).unwrap().cpu_nanos;
    assert_eq!(cpu_nanos(reader), ticks_in_nanos(4));
    write_process(dir.path(), 11, 10, 'S', 1);
    assert_eq!(cpu_nanos(reader), ticks_in_nanos(4));
    reader.forget_processes();
    assert_eq!(cpu_nanos(reader), ticks_in_nanos(8));

    // Linux 3.10 has the lists, and no `thread-self`.
    write_files(dir.path(), &[(&format!("self/task/{}/children", std::process::id()), "")]);
    write_files(dir.path(), &[("10/task/10/children", "11 ")]);
    let reader = &mut Reader::default();
    assert_eq!(Proc::at(dir.path()).tree(&first, reader).unwrap().cpu_nanos, ticks_in_nanos(8));
    assert_eq!(reader.children, None);
}

fn watch(proc: &Proc, probe: Probe) -> (ExitWatch, Receiver<LastSample>) {
    let (sender, last) = mpsc::channel();
    let exits =
        ExitWatch::start(proc.clone(), EMPTY_TIMEOUT, move |sample| drop(sender.send(sample))).unwrap();
    exits.watch(ExitTarget { key: 7, probe, runtime_dir: Some("/nonexistent".into()), is_docker: false });
    (exits, last)
}

/// A shell that waits for its input to close, and runs in a directory named like its container.
fn helper(script: &str, dir: &Path, proc: &Proc) -> (Child, Process) {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("read line; {script}")]).current_dir(dir);
    let child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let id = dir.file_name().unwrap().to_str().unwrap();
    let process =
        proc.confirm(child.id() as i32, SystemTime::UNIX_EPOCH + TIMEOUT, id, &mut Reader::default());
    (child, process.unwrap())
}

#[test]
fn the_last_sample_of_a_tree_has_the_children_that_were_waited_for_with_or_without_pidfd() {
    for proc in [Proc::of_this_host(), Proc::old_kernel(Path::new("/proc"))] {
        let dir = tempfile::tempdir().unwrap();
        // The child spins until the kernel has charged it 3 ticks, and prints what it was charged.
        let child = "while read -r s < /proc/$$/stat; set -- $s; [ $((${14} + ${15})) -lt 3 ]; do :; done; echo $((${14} + ${15}))";
        let (mut shell, process) = helper(&format!("sh -c '{child}'; exit 3"), dir.path(), &proc);
        let (_exits, last) = watch(&proc, Probe { cgroup: None, process: Some(process), network: None });
        drop(shell.stdin.take());
        let last = last.recv_timeout(TIMEOUT).unwrap();

        let charged = BufReader::new(shell.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        assert!(last.counters.cpu_nanos.unwrap() >= ticks_in_nanos(charged.parse().unwrap()));
        assert_eq!(
            last.counters.cpu_nanos,
            proc.tree(&process, &mut Reader::default()).map(|tree| tree.cpu_nanos)
        );
        assert_eq!((last.key, last.exact, last.exit_code), (7, false, Some(3)));
        shell.wait().unwrap();
    }
}

#[test]
fn what_a_cgroup_uses_after_its_helper_has_exited_is_counted_and_exact() {
    let (dir, proc) = (tempfile::tempdir().unwrap(), Proc::of_this_host());
    let root = dir.path().join("cpuacct/c");
    write_files(
        &root,
        &[("cpuacct.usage", "100"), ("cgroup.procs", ""), ("mesos/nested/cgroup.procs", "5\n")],
    );
    write_files(&root, &[("mesos/cgroup.procs", "")]);
    let (mut shell, process) = helper("", dir.path(), &proc);
    let (_exits, last) =
        watch(&proc, Probe { cgroup: Some(find(dir.path(), "c")), process: Some(process), network: None });
    shell.wait().unwrap();
    assert!(last.recv_timeout(Duration::from_millis(100)).is_err(), "a nested cgroup still has a process");
    write_files(&root, &[("cpuacct.usage", "250"), ("mesos/nested/cgroup.procs", "")]);
    let last = last.recv_timeout(TIMEOUT).unwrap();
    assert_eq!((last.counters.cpu_nanos, last.exact), (Some(250), true));
}

#[test]
fn a_cgroup_that_goes_before_it_was_seen_empty_is_not_exact() {
    let dir = tempfile::tempdir().unwrap();
    let files =
        [("cgroup.controllers", ""), ("c/cpu.stat", "usage_usec 5"), ("c/cgroup.events", "populated 1")];
    write_files(dir.path(), &files);
    let (exits, last) = watch(
        &Proc::of_this_host(),
        Probe { cgroup: Some(find(dir.path(), "c")), process: None, network: None },
    );
    exits.exited(7);
    assert!(last.recv_timeout(Duration::from_millis(50)).is_err());
    fs::rename(dir.path().join("c"), dir.path().join("gone")).unwrap();
    assert!(!last.recv_timeout(TIMEOUT).unwrap().exact);
}

#[test]
fn emptiness_is_proof_on_version_2_but_not_on_version_1_from_another_pid_namespace() {
    let v1 = [("cpuacct/c/cpuacct.usage", "5000"), ("cpuacct/c/cgroup.procs", ""), ("unused", "")];
    let v2 = [("c/cpu.stat", "usage_usec 5"), ("c/cgroup.events", "populated 0"), ("cgroup.controllers", "")];
    for (files, exact) in [(v1, false), (v2, true)] {
        let dir = tempfile::tempdir().unwrap();
        write_files(dir.path(), &files);
        let probe = Probe { cgroup: Some(find(dir.path(), "c")), process: None, network: None };
        let (exits, last) = watch(&Proc::of_this_host(), probe);
        exits.exited(7);
        let last = last.recv_timeout(TIMEOUT).unwrap();
        assert_eq!((last.counters.cpu_nanos, last.exact), (Some(5000), exact));
    }
}

#[test]
fn a_tree_of_too_many_processes_has_unknown_memory_and_is_reported() {
    let dir = tempfile::tempdir().unwrap();
    let (mut proc, reader) = (Proc::old_kernel(dir.path()), &mut Reader::default());
    proc.max_tree = 16;
    write_process(dir.path(), 10, 1, 'S', 1);
    (0..16).for_each(|child| write_process(dir.path(), 11 + child, 10, 'S', 1));
    let first = proc.oldest_first(vec![10], reader)[0];
    assert_eq!(proc.tree(&first, reader).unwrap().rss_bytes, None);
    assert!(reader.limits.findings()[0].problem.contains("under pid 10"));
}

#[test]
fn a_file_that_is_too_long_is_not_read_in_part() {
    let (file, reader) = (tempfile::NamedTempFile::new().unwrap(), &mut Reader::default());
    file.as_file().set_len(MAX_FILE_BYTES as u64 + 1).unwrap();
    assert!(reader.bytes(file.path()).is_err());
    assert_eq!(reader.limits.findings()[0].code, "limit-reached");
}

#[test]
fn too_many_cgroups_below_a_run_are_reported() {
    let (dir, reader) = (tempfile::tempdir().unwrap(), &mut Reader::default());
    write_files(dir.path(), &[("cpuacct/c/cpuacct.usage", "1\n"), ("cpuacct/c/cgroup.procs", "")]);
    for child in 0..cgroup::MAX_DESCENDANTS {
        write_files(dir.path(), &[(&format!("cpuacct/c/{child}/cgroup.procs"), "")]);
    }
    assert_eq!(find(dir.path(), "c").is_populated(reader), None);
    assert_eq!(reader.limits.findings()[0].code, "limit-reached");
}
