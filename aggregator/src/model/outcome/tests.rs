use sidelight_mesos::task::Status;
use sidelight_proto::ingest::v1::{Allocation, RunEnd, RunRecord};

use super::*;

/// A task with a state, a reason and a message, as `STATE|REASON|message` without the prefixes.
fn task(status: &str) -> TaskRecord {
    let [state, reason, message] = status.splitn(3, '|').collect::<Vec<_>>()[..] else { panic!("{status}") };
    TaskRecord {
        state: format!("TASK_{state}"),
        reason: if reason.is_empty() { String::new() } else { format!("REASON_{reason}") },
        exit_code: Status { message: message.into(), ..Status::default() }.exit_code(),
        message: message.into(),
        ended_at_ms: (state != "UNREACHABLE").into(),
        ..TaskRecord::default()
    }
}

fn run(adjust: impl FnOnce(&mut RunRecord)) -> Run {
    let mut record = RunRecord {
        kind: RunKind::Command.into(),
        end: Some(RunEnd { exit_code: Some(0), ..RunEnd::default() }),
        allocation: Some(Allocation { memory_bytes: Some(64.0 * 1_048_576.0), ..Allocation::default() }),
        peak_total_bytes: Some(63 << 20),
        ..RunRecord::default()
    };
    adjust(&mut record);
    Run { record, hostname: "node1".into(), ..Run::default() }
}

fn exited(code: i32) -> Run {
    run(|record| record.end.as_mut().unwrap().exit_code = Some(code))
}

#[test]
fn each_ending_has_its_cause_and_its_evidence() {
    let (plain, at_limit) = (run(|_| {}), run(|record| record.oom_killed = true));
    let (uncounted, segfaulted) = (run(|record| record.oom_unknown = true), exited(139));
    let unstarted = run(|record| record.set_unmeasured_reason(UnmeasuredReason::NeverStarted));
    let memory = "FAILED|CONTAINER_LIMITATION_MEMORY|Memory limit exceeded: Requested: 96MB Maximum Used: 95MB\n\ncache 0";
    let disk = "FAILED|CONTAINER_LIMITATION_DISK|Disk usage (9MB) exceeds quota (2MB)";
    let fetch = "FAILED|CONTAINER_LAUNCH_FAILED|Failed to launch container: Failed to fetch all URIs for container 'c'";
    let segfault = "FAILED||Command terminated with signal Segmentation fault (core dumped)";
    for (status, run, cause, failed, evidence) in [
        ("FINISHED||Command exited with status 0", &plain, Cause::Succeeded, false, "finished"),
        ("FAILED||Command exited with status 3", &plain, Cause::ExitCode, true, "It exited with code 3."),
        (
            "FAILED||Command exited with status 139",
            &plain,
            Cause::ExitCode,
            true,
            "code 139, which is how a shell",
        ),
        (segfault, &plain, Cause::Signal, true, "It was ended by signal 11 (SIGSEGV)."),
        (memory, &plain, Cause::OutOfMemory, true, "limit of 96MB, with a peak of 95MB."),
        (
            "FAILED||Container exited with status 137",
            &at_limit,
            Cause::OutOfMemory,
            true,
            "64 MiB, with a peak of 63 MiB",
        ),
        ("FAILED||Container exited with status 137", &plain, Cause::ExitCode, true, "SIGKILL"),
        ("FAILED||Container exited with status 137", &uncounted, Cause::Unknown, true, "nothing tells"),
        ("FAILED||Container exited with status 125", &unstarted, Cause::LaunchFailed, true, "Docker"),
        ("FAILED||Container exited with status 125", &plain, Cause::ExitCode, true, "code 125"),
        (disk, &plain, Cause::DiskLimit, true, "(9MB) exceeds quota (2MB)"),
        ("KILLED|TASK_HEALTH_CHECK_STATUS_UPDATED|", &plain, Cause::HealthCheck, true, "health checks"),
        ("KILLED||Command terminated with signal Terminated", &plain, Cause::Killed, false, "on request"),
        ("FAILED|MAX_COMPLETION_TIME_REACHED|", &plain, Cause::Killed, true, "time limit"),
        (fetch, &plain, Cause::FetchFailed, true, "URIs"),
        (
            "FAILED|CONTAINER_LAUNCH_FAILED|No such\nimage",
            &plain,
            Cause::LaunchFailed,
            true,
            "started: No such image.",
        ),
        (
            "FAILED|EXECUTOR_TERMINATED|Executor terminated",
            &segfaulted,
            Cause::Signal,
            true,
            "Its executor was ended",
        ),
        (
            "FAILED|EXECUTOR_TERMINATED|Executor terminated",
            &plain,
            Cause::Unknown,
            true,
            "ended before it did",
        ),
        ("LOST|AGENT_REMOVED|Agent is unreachable", &plain, Cause::AgentLost, true, "its agent node1"),
        ("UNREACHABLE||", &plain, Cause::AgentLost, true, "may still run"),
        ("LOST|INVALID_OFFERS|Offer is no longer valid", &plain, Cause::Rejected, true, "no longer valid"),
        ("ERROR|TASK_INVALID|Task uses more resources", &plain, Cause::Rejected, true, "more resources"),
        ("FAILED||", &plain, Cause::Unknown, true, "did not say why"),
    ] {
        let outcome = of_task(&task(status), run).unwrap();
        assert_eq!((outcome.cause(), outcome.failed), (cause, failed), "{status}");
        assert!(outcome.summary.contains(evidence), "{status}: {}", outcome.summary);
        assert_eq!(outcome.signal, (cause == Cause::Signal).then_some(11), "{status}");
        assert!(failed || !is_always_failure(cause));
    }
    assert_eq!(of_task(&TaskRecord { state: "TASK_RUNNING".into(), ..TaskRecord::default() }, &plain), None);
}

#[test]
fn a_run_goes_by_its_newest_failed_task_and_then_by_its_executor() {
    let cause = |run: &Run, statuses: &[&str]| {
        let tasks: Vec<_> = statuses.iter().map(|status| task(status)).collect();
        of_run(run, &tasks).map(|(outcome, _)| (outcome.cause(), outcome.failed))
    };
    let shared = run(|record| (record.kind, record.end) = (RunKind::Custom.into(), None));
    assert_eq!(cause(&shared, &["FINISHED||"]), None);
    assert_eq!(cause(&shared, &["ERROR||", "FINISHED||"]), Some((Cause::Rejected, true)));
    assert_eq!(cause(&run(|record| record.end = None), &["FINISHED||"]), Some((Cause::Succeeded, false)));
    assert_eq!(
        cause(&run(|record| record.oom_killed = true), &["FINISHED||"]),
        Some((Cause::Succeeded, false))
    );
    let shared_exit = |code| Run {
        record: RunRecord { kind: RunKind::Custom.into(), ..exited(code).record },
        ..Run::default()
    };
    assert_eq!(cause(&shared_exit(2), &["FINISHED||"]), Some((Cause::ExitCode, true)));
    assert_eq!(cause(&shared_exit(137), &["KILLED||"]), Some((Cause::Killed, false)));
    assert_eq!(cause(&exited(0), &[]), Some((Cause::Succeeded, false)));
    assert_eq!(
        cause(&run(|record| record.end = Some(RunEnd::default())), &[]),
        Some((Cause::Unknown, false))
    );
}

#[test]
fn the_line_of_stderr_is_the_task_s_own() {
    let chatter = "I1230 10:00:01.000001  4321 executor.cpp:1041] Command exited with status 1 (pid: 9)\n\
                   I1230 10:00:02.000001  4322 process.cpp:935] Stopped the socket accept loop\n";
    let check = "I1230 10:00:00.000001    77 checker_process.cpp:986] Output of the COMMAND health check for task 't' (stderr):\n\
                 curl: refused\n\n\
                 W1230 10:00:00.000002    77 health_checker.cpp:283] COMMAND health check for task 't' failed: Command terminated with signal Hangup\n";
    let fetch = "E1230 10:00:00.000001    70 fetcher.cpp:613] EXIT with status 1: Failed to fetch \
                 'https://me:p/@w@repo/app.tgz?sig=abc': Error downloading resource, received HTTP return code 404\n";
    for (cause, own, expected) in [
        (Cause::ExitCode, "Marked '/' as rslave\n", ""),
        (Cause::ExitCode, "first\n\x1b[31mno such table\x1b[0m\n\n", "no such table"),
        (Cause::ExitCode, "10%\r55%\r\x07gave up\r\n", "gave up"),
        (
            Cause::Signal,
            "F1230 10:00:00.000001     9 index.cpp:12] Check failed\n",
            "F1230 10:00:00.000001 9 index.cpp:12] Check failed",
        ),
        (Cause::ExitCode, &format!("mine\n{check}"), "mine"),
        (Cause::HealthCheck, check, "COMMAND health check for task 't' failed"),
        (
            Cause::FetchFailed,
            fetch,
            "Failed to fetch 'https://repo/app.tgz': Error downloading resource, received HTTP return code 404",
        ),
    ] {
        assert_eq!(stderr::evidence(cause, &format!("{own}{chatter}")), expected, "{own:?}");
    }
}
