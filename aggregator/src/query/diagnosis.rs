//! `Diagnose`: the sidecars' findings, and what only the aggregator can see.

use std::sync::Arc;

use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{DiagnoseRequest, DiagnoseResponse, Finding, Selector, Severity};

use super::{Queries, runs, usage};
use crate::model::{
    CallError, Caller, Grouping, MAX_SKEW_MS, MAX_WINDOW_MS, Selection, finding, paging, time,
};
use crate::state::{Agent, Findings, LiveRun, cluster, findings};

const MAX_FINDINGS: usize = 1000;
/// The sidecar has a finding of this code too.
const UNMEASURED: &str = "containers-unmeasured";
/// Longer than a fenced sidecar waits before it tries again.
const CONTEST_TTL_MS: i64 = 600_000;

/// What `Diagnose` gathers its findings from.
pub(crate) struct Diagnosis {
    pub(crate) queries: Arc<Queries>,
    pub(crate) findings: Arc<Findings>,
    /// Says whether the metrics of a cluster of so many agents are past their limit.
    pub(crate) metrics_finding: Box<dyn Fn(usize) -> Option<Finding> + Send + Sync>,
}

pub(crate) async fn diagnose(
    diagnosis: &Diagnosis,
    request: DiagnoseRequest,
) -> Result<DiagnoseResponse, CallError> {
    let service = &diagnosis.queries;
    let selector = Selector { agent: request.agent, ..Selector::default() };
    let selection = Selection::new(Some(selector), &Caller::unlimited(), &service.store).await?;
    let coverage = usage::current(service, selection.clone(), Grouping::default(), time::DEFAULT_WINDOW_MS)
        .await?
        .coverage;

    let now = now_ms();
    let (general, mut findings): (Vec<_>, Vec<_>) =
        findings::all(&diagnosis.findings).await.into_iter().partition(|finding| finding.hostname.is_empty());
    findings.extend(cluster::findings(&service.cluster, &service.live));
    // Without the database nothing is known of the sidecars, and they are not at fault.
    let has_database = service.peers.database_error().is_none();
    let replaced = service.cluster.replaced_agents(&service.live);
    for agent in service.live.agents().iter().filter(|_| has_database) {
        let agent = agent.lock();
        if selection.matches_agent(&agent.agent_id, &agent.hostname) && !replaced.contains(&agent.agent_id) {
            findings.extend(about_agent(&agent, now));
        }
    }
    findings.retain(|finding| selection.matches_agent(&finding.agent_id, &finding.hostname));
    if coverage.agents_expected == 0 && findings.is_empty() && has_database {
        findings.push(no_agents(&selection.selector.agent));
    }
    findings.extend(general);
    findings.extend((diagnosis.metrics_finding)(coverage.agents_expected as usize));
    if has_database && let Ok(loops) = runs::crash_loops(service).await {
        findings.extend(runs::limit_finding(loops.len()));
    }

    findings.sort_by(|a, b| (b.severity, &a.hostname, &a.code).cmp(&(a.severity, &b.hostname, &b.code)));
    let left_out = findings.len() - paging::fitting(&findings, MAX_FINDINGS);
    findings.truncate(findings.len() - left_out);
    Ok(DiagnoseResponse { findings, coverage: Some(coverage), findings_left_out: left_out as u32 })
}

fn no_agents(asked_for: &[String]) -> Finding {
    if asked_for.is_empty() {
        let remedy = "Start `sidelight sidecar --aggregator URL` on every agent, with this aggregator's URL.";
        return finding::error("no-agents", "No sidecar has reported.", remedy);
    }
    let problem = format!("No sidecar has reported for {}.", asked_for.join(" or "));
    finding::error("no-agents", problem, "Check the agent's id or host name, and that its sidecar runs.")
}

fn about_agent(agent: &Agent, now_ms: i64) -> Vec<Finding> {
    let mut findings = agent.status.findings.clone();
    let sidecar_sees_unmeasured = findings.iter().any(|finding| finding.code == UNMEASURED);
    let mut add =
        |severity, code, problem, remedy| findings.push(finding::new(severity, code, problem, remedy));
    let age = match agent.progress.heard_ms {
        0 => "There is no data from this agent".to_owned(),
        heard_ms => format!("The newest data from this agent is {} s old", (now_ms - heard_ms).max(0) / 1000),
    };
    if agent.connection.is_none() {
        add(
            Severity::Error,
            "sidecar-away",
            format!("The sidecar is not connected. {age}."),
            "Check that it runs and can reach the aggregator; its log says why not. It catches up when it returns.",
        );
    } else if agent.is_silent(now_ms) {
        add(
            Severity::Warning,
            "stale-data",
            format!("The sidecar is connected but behind, or cannot see its agent. {age}."),
            "Wait for it to catch up, or check that the Mesos agent runs and answers.",
        );
    } else if let Some((running, measured)) =
        unmeasured(agent, now_ms - agent.stale_after_ms() - MAX_WINDOW_MS)
            .filter(|_| !sidecar_sees_unmeasured)
    {
        add(
            if measured == 0 { Severity::Error } else { Severity::Warning },
            UNMEASURED,
            format!("{running} running, {measured} measured: the rest have no CPU readings."),
            "If the Mesos agent or the sidecar runs in a container, give it the host's pid namespace and \
             cgroups (--pid=host). A container that is still fetching or pulling its image has none yet.",
        );
    } else if let Some((running, fresh)) = unmeasured(agent, agent.progress.heard_ms - agent.stale_after_ms())
        .filter(|_| !sidecar_sees_unmeasured)
    {
        add(
            Severity::Warning,
            "stale-readings",
            format!(
                "{} of {running} running containers have had no new CPU reading for a while. Their last figures stand for a minute.",
                running - fresh
            ),
            "Check that the Mesos agent answers requests for its containers' statistics.",
        );
    }
    if agent.skew_ms.abs() > MAX_SKEW_MS {
        let side = if agent.skew_ms > 0 { "behind" } else { "ahead of" };
        add(
            Severity::Warning,
            "clock-skew",
            format!(
                "The agent's clock is {:.1} s {side} the aggregator's, so its runs and history are shifted as much.",
                agent.skew_ms.abs() as f64 / 1e3
            ),
            "Keep both clocks in step with NTP.",
        );
    }
    if agent.contested_ms.is_some_and(|at_ms| now_ms - at_ms < CONTEST_TTL_MS) {
        add(
            Severity::Warning,
            "two-sidecars",
            "Two sidecars with different state directories have reported for this agent, and each shuts the other out."
                .into(),
            "Stop one of them. Nothing is counted twice meanwhile.",
        );
    }
    let (thinned, dropped) = (agent.status.thinned_samples, agent.status.dropped_runs);
    if thinned + dropped > 0 {
        add(
            if dropped > 0 { Severity::Warning } else { Severity::Info },
            "spool-overflowed",
            format!(
                "The sidecar's spool has been full: it thinned out {thinned} samples and dropped {dropped} runs."
            ),
            "Give the sidecar a larger spool, or keep the aggregator's outages shorter.",
        );
    }
    findings.extend(agent.limit_finding());
    findings.into_iter().map(|it| finding::on_agent(it, &agent.agent_id, &agent.hostname)).collect()
}

/// The containers that have run for long enough to be measured, and those with a reading since `fresh_ms`,
/// if they differ.
fn unmeasured(agent: &Agent, fresh_ms: i64) -> Option<(usize, usize)> {
    let settled_ms = agent.progress.time_ms - agent.stale_after_ms();
    let should_be_measured = |live: &&LiveRun| {
        let is_launching = live.newest_cpu_ms().is_none() && live.run.is_launching();
        let is_settled = live.run.record.started_at_ms < settled_ms;
        live.run.is_live() && !live.run.is_nested() && is_settled && !is_launching
    };
    let running: Vec<_> = agent.runs.values().map(Box::as_ref).filter(should_be_measured).collect();
    let is_fresh = |live: &LiveRun| live.newest_cpu_ms().is_some() && live.heard_ms >= Some(fresh_ms);
    let measured = running.iter().filter(|live| is_fresh(live)).count();
    (measured < running.len()).then_some((running.len(), measured))
}
