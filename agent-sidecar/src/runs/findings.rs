//! Explains every figure that is missing or doubtful on this host.

use std::time::Duration;
use std::{fs, io};

use sidelight_mesos::agent::Listing;
use sidelight_mesos::http::{Error, Problem};
use sidelight_mesos::layout::{CONTAINERS, LEVELS};
use sidelight_proto::v1::Severity::{self, Info, Warning};
use sidelight_proto::v1::{Finding, SampleSource, UnmeasuredReason};

use super::host::Containerizer;
use super::run::MAX_TASKS;
use super::{Run, Tracker};
use crate::agent_poll::is_refusal;
use crate::file_events::InotifyFailure;
use crate::finding::{finding, warning};

/// The agent's clock may differ from ours by this much before it is reported.
const MAX_SKEW_MS: i64 = 5000;

const PRIVILEGE: &str = "run the sidecar as root, or with CAP_DAC_READ_SEARCH";

const PID_NAMESPACE: &str = "run the sidecar in the agent's pid namespace (Docker's --pid=host, Kubernetes's hostPID), with /proc mounted without hidepid";

impl Tracker {
    /// Returns the most severe first. Runs and 404s that are younger than `grace` are not checked.
    pub(super) fn findings(&self, grace: Duration) -> Vec<Finding> {
        let is_checked = |run: &&Run| run.is_live() && !run.is_nested() && run.age() >= grace;
        let runs: Vec<_> = self.runs.values().filter(is_checked).collect();
        let mut findings = self.agent_findings(grace);
        // With no agent found, all else would only follow from that.
        if self.host.has_state() || self.host.has_containers || self.paths.work_dir.is_some() {
            findings.extend(self.directory_findings(&runs));
            findings.extend(self.kernel_findings(&runs));
            findings.extend(self.docker_findings(&runs));
            findings.extend(self.descriptor_finding());
            findings.extend(self.figure_findings(&runs));
        }
        let mut limits = self.limits.clone();
        limits.merge(&self.reader.limits);
        self.runs.values().for_each(|run| limits.merge(&run.limits));
        findings.extend(limits.findings());
        findings.sort_by_key(|finding| -finding.severity);
        for finding in &mut findings {
            (finding.agent_id, finding.hostname) =
                (self.host.info.agent_id.clone(), self.host.info.hostname.clone());
        }
        findings
    }

    fn agent_findings(&self, grace: Duration) -> Vec<Finding> {
        let host = &self.host;
        let mut findings = Vec::from_iter(host.withheld.clone());
        let is_new = host.state_failing_since.is_some_and(|since| since.elapsed() < grace);
        match (&host.state_error, &host.containers_error) {
            (Some(error), _) | (None, Some(error)) if *error.problem() == Problem::Withheld => {}
            // An agent answers 404 to everything just after it has started.
            (Some(error), _) if is_new && *error.problem() == Problem::Status(404) => {}
            (Some(error), _) if !host.has_listing() => findings.push(request_finding(error)),
            (Some(error), _) => {
                let cost = "framework names and task states are unknown, and allocations are estimated";
                let problem = format!("{}, so {cost}", error.cause());
                findings.push(if is_refusal(error) {
                    warning("refused-credentials", problem, error.remedy())
                } else {
                    warning("no-agent-state", problem, "let the sidecar reach the agent's /state")
                });
            }
            (None, Some(error)) => {
                findings.push(Finding { severity: Warning.into(), ..request_finding(error) })
            }
            (None, None) => findings.extend(host.v1_refusal.as_ref().map(|error| {
                let problem = format!("{}, so why tasks ended and their exit codes are unknown, and nested containers have only the kernel's figures", error.cause());
                warning("refused-credentials", problem, error.remedy())
            })),
        }
        if host.has_containers && host.listing == Some(Listing::Statistics) {
            findings.push(finding(
                Info,
                "statistics-only",
                "the agent lists containers only at /monitor/statistics, which has no container ids and no nested containers",
                "upgrade Mesos to 1.0 or later, or let the sidecar reach the agent's /containers",
            ));
        }
        if let Some(logger) = &host.foreign_logger {
            findings.push(warning(
                "container-logger",
                format!("the agent gives tasks' output to the container logger {logger:?}, and only what that writes to the sandbox can be read"),
                "have the logger write stdout and stderr to the sandbox too, or read the output where it sends it",
            ));
        }
        let uses_our_clock = |run: &Run| run.is_live() && run.record.source() == SampleSource::AgentApi;
        if host.lacks_timestamps && self.runs.values().any(uses_our_clock) {
            findings.push(finding(
                Info,
                "no-timestamps",
                "the agent's statistics have no timestamp, so they are timed by the sidecar's clock",
                "upgrade the agent; until then CPU rates are a little less steady",
            ));
        }
        if host.clock_skew_ms.abs() > MAX_SKEW_MS {
            let way = if host.clock_skew_ms > 0 { "ahead of" } else { "behind" };
            findings.push(warning(
                "clock-skew",
                format!(
                    "the timestamps of the agent's statistics are {} {way} the sidecar's clock",
                    roughly(host.clock_skew_ms.abs())
                ),
                "run the sidecar on the agent's own machine, and keep its clock in step with NTP",
            ));
        }
        findings
    }

    fn directory_findings(&self, runs: &[&Run]) -> Vec<Finding> {
        let mut findings = Vec::new();
        let lost = "so there is no output, and short runs can be missed";
        let work_dir = self.paths.work_dir.as_deref();
        let sandbox =
            runs.iter().filter(|run| run.listed).find_map(|run| self.sandbox_path(run.sandbox.as_deref()));
        let slaves = work_dir.map(|work_dir| work_dir.join(LEVELS[0])).filter(|slaves| slaves.exists());
        if work_dir.is_none() {
            let problem = format!("the agent's work directory is unknown, {lost}");
            findings.push(finding(
                Severity::Error,
                "unreadable-work-dir",
                problem,
                "give it with --work-dir",
            ));
        }
        if let Some(work_dir) = work_dir
            && let Err(error) = fs::read_dir(sandbox.or(slaves).as_deref().unwrap_or(work_dir))
        {
            let problem =
                format!("the work directory {} cannot be read ({error}), {lost}", work_dir.display());
            findings.push(unreadable(Severity::Error, "unreadable-work-dir", "--work-dir", &error, problem));
        }

        let lacks_runtime_dir =
            runs.iter().any(|run| self.is_of(Containerizer::Mesos, run) && !run.is_read_from_kernel());
        if let Some(runtime_dir) =
            self.paths.runtime_dir.as_deref().filter(|_| lacks_runtime_dir && !self.host.runtime_dir_proven)
            && let Err(error) = fs::read_dir(runtime_dir.join(CONTAINERS))
        {
            let problem = format!(
                "the runtime directory {} cannot be read ({error}), so runs lack their last sample",
                runtime_dir.display()
            );
            findings.push(unreadable(Warning, "unreadable-runtime-dir", "--runtime-dir", &error, problem));
        }
        if let Some(failure) = &self.watches.failure {
            findings.push(no_file_events(failure, "runs are found late and short ones lack figures"));
        }
        findings
    }

    fn kernel_findings(&self, runs: &[&Run]) -> Vec<Finding> {
        let mut findings = Vec::new();
        let count = |test: &dyn Fn(&Run) -> bool| runs.iter().filter(|run| test(run)).count();
        let uses_mesos = !self.host.may_have_docker()
            || self.host.runtime_dir_proven
            || count(&|run| self.is_of(Containerizer::Mesos, run)) > 0;
        let flags = self.host.flags.as_ref().filter(|_| uses_mesos);
        if let Some(flags) =
            flags.filter(|flags| !["cpu", "mem"].iter().all(|name| flags.has_cgroup_isolator(name)))
        {
            findings.push(warning(
                "no-cgroup-isolators",
                format!("the agent runs with --isolation={}, so totals are lower bounds that miss orphaned processes, and peak memory is only sampled", flags.isolation.join(",")),
                "start the agent with --isolation=cgroups/cpu,cgroups/mem",
            ));
        }
        let has_isolator = flags.is_some_and(|flags| flags.has_cgroup_isolator("cpu"));
        let without_cgroup =
            count(&|run| has_isolator && self.is_of(Containerizer::Mesos, run) && lacks_cgroup(run));
        findings.extend((without_cgroup > 0).then(|| self.cgroups_not_found(without_cgroup)));
        let unseen = count(&|run| run.pid_unconfirmed);
        if unseen > 0 {
            findings.push(warning(
                "wrong-pid-namespace",
                format!("the processes of running containers ({unseen} in all) cannot be seen, so their totals are lower bounds"),
                PID_NAMESPACE,
            ));
        }
        if !self.proc.has_pidfd {
            findings.push(warning(
                "no-pidfd",
                "pidfd_open is not available, so exits are noticed later and more totals are lower bounds",
                "use Linux 5.3 or later, and allow pidfd_open in the sidecar's seccomp profile",
            ));
        }
        findings
    }

    fn is_of(&self, containerizer: Containerizer, run: &Run) -> bool {
        self.host.containerizer(run) == Some(containerizer)
    }

    fn cgroups_not_found(&self, containers: usize) -> Finding {
        warning(
            "cgroups-not-found",
            format!(
                "running containers ({containers} in all) have no readable cgroup under {}, so their totals are lower bounds",
                self.paths.cgroup_mount.display()
            ),
            "mount the host's cgroups where the sidecar can read them and give --cgroup-root",
        )
    }

    fn docker_findings(&self, runs: &[&Run]) -> Vec<Finding> {
        let Some(status) = self.docker.status() else { return Vec::new() };
        let unmatched =
            runs.iter().filter(|run| !self.is_of(Containerizer::Mesos, run) && lacks_cgroup(run)).count();
        let cost = format!(
            "Docker containers ({unmatched} in all) have only the agent's figures, which are lower bounds"
        );
        let mut findings = Vec::from_iter((unmatched > 0).then(|| match (self.docker.unmeasured_reason(), status.cut_at) {
            (_, Some(limit)) => warning(
                "too-many-cgroups",
                format!("only {limit} of the host's cgroups are searched, so {cost}"),
                "remove the cgroups that are no longer used",
            ),
            (UnmeasuredReason::CgroupsHidden, _) => self.cgroups_not_found(unmatched),
            (UnmeasuredReason::ProcessesHidden, _) => {
                warning("wrong-pid-namespace", format!("no container's processes can be seen, so {cost}"), PID_NAMESPACE)
            }
            _ => warning(
                "docker-unmatched",
                format!("no container's processes show the run's sandbox among their mounts, so {cost}"),
                "a container that called chroot before the sidecar started is matched at its next launch; one in a virtual machine (Kata, gVisor) cannot be",
            ),
        }));
        if let Some(failure) =
            status.watch_failure.filter(|_| status.has_matched && self.watches.failure.is_none())
        {
            findings.push(no_file_events(&failure, "short Docker runs can lack figures"));
        }
        if status.has_matched && self.exits.as_ref().is_some_and(|exits| exits.lacks_priority()) {
            findings.push(finding(
                Info,
                "no-priority",
                "the sidecar may not raise its priority, so on a busy host more Docker totals are lower bounds",
                "allow it nice -10: LimitNICE=30 under systemd, --ulimit nice=30 under Docker",
            ));
        }
        findings
    }

    fn figure_findings(&self, runs: &[&Run]) -> Vec<Finding> {
        let mut findings = Vec::new();
        let is_measured = |run: &&&Run| run.counter.total().is_some();
        let running = runs.iter().filter(|run| is_measured(run) || !self.host.awaits_docker(run)).count();
        let measured = runs.iter().filter(is_measured).count();
        if measured < running {
            findings.push(finding(
                if measured == 0 { Severity::Error } else { Warning },
                "containers-unmeasured",
                format!("{running} running, {measured} measured: neither the kernel nor the agent has figures for the rest"),
                "if they are not still fetching or pulling an image, check that an agent in a container has the host's pid namespace and cgroups, and that its ACLs show containers to the sidecar",
            ));
        }
        if let Some(run) = runs.iter().find(|run| run.has_too_many_tasks) {
            findings.push(finding(
                Severity::Error,
                "too-many-tasks",
                format!("the executor {:?} has had over {MAX_TASKS} live tasks, and the rest cannot be selected by their ids", run.record.executor_id),
                "select by executor for their usage and output, and spread the tasks over more executors",
            ));
        }
        let hidden = runs.iter().filter(|run| run.absent_since.is_some()).count();
        if hidden > 0 && self.host.has_acls && self.host.has_state() {
            findings.push(warning(
                "hidden-containers",
                format!("containers ({hidden} in all) are missing from the agent's replies and are not known to have ended"),
                "let the sidecar's principal view every framework, executor, task and container in the agent's --acls",
            ));
        }
        let live = self.runs.values().filter(|run| run.is_live());
        let rejected: u64 = live.map(|run| u64::from(run.record.rejected_readings)).sum();
        if rejected > 0 {
            findings.push(finding(
                Info,
                "rejected-readings",
                format!("{rejected} readings of running containers could not be true and were left out"),
                "`sidelight runs --json` shows the runs; if the count keeps rising, check the agent's log and its clock",
            ));
        }
        findings
    }
}

/// Whether a run has figures, so that it has been launched, but none from a cgroup.
fn lacks_cgroup(run: &Run) -> bool {
    run.record.source() != SampleSource::Unspecified && (run.probe.cgroup.is_none() || run.unreadable)
}

fn request_finding(error: &Error) -> Finding {
    let (severity, code) = match error.problem() {
        Problem::Unreachable(_) | Problem::TimedOut(_) => (Severity::Error, "agent-unreachable"),
        Problem::Tls(..) => (Severity::Error, "agent-tls"),
        Problem::Unavailable => (Warning, "agent-recovering"),
        Problem::Unauthenticated | Problem::Forbidden => (Severity::Error, "refused-credentials"),
        Problem::TooLarge(_) | Problem::Status(500..) => (Severity::Error, "agent-failing"),
        _ => (Severity::Error, "wrong-agent-address"),
    };
    finding(severity, code, error.cause(), error.remedy())
}

/// The finding for a directory whose path is set by `flag`.
fn unreadable(severity: Severity, code: &str, flag: &str, error: &io::Error, problem: String) -> Finding {
    if error.kind() == io::ErrorKind::PermissionDenied {
        return finding(severity, "no-privilege", problem, PRIVILEGE);
    }
    let remedy = format!(
        "run the sidecar on the agent's machine with that directory mounted, and give {flag} if its path differs there"
    );
    finding(severity, code, problem, remedy)
}

fn no_file_events(InotifyFailure { problem, remedy }: &InotifyFailure, cost: &str) -> Finding {
    warning("no-file-events", format!("{problem}, so {cost}"), *remedy)
}

/// The text is coarse, so that the finding does not change with every poll.
fn roughly(ms: i64) -> String {
    let units = [(86_400_000, "days"), (3_600_000, "hours"), (60_000, "minutes")];
    match units.into_iter().find(|(unit, _)| ms >= 2 * unit) {
        Some((unit, name)) => format!("about {} {name}", ms / unit),
        None => format!("about {} seconds", ms / 5000 * 5),
    }
}
