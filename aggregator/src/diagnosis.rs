//! `Diagnose`: the sidecars' findings, and what only the aggregator can see.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use sidelight_proto::ingest::v1::TroubleReport;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{DiagnoseRequest, DiagnoseResponse, Finding, Selector, Severity};
use tonic::Status;

use crate::access::Caller;
use crate::grouping::Grouping;
use crate::live::{Agent, MAX_WINDOW_MS};
use crate::selection::Selection;
use crate::{Shared, paging, run_list, usage};

const MAX_FINDINGS: usize = 1000;
/// Sidecars that could not identify their agent, at any one time.
const MAX_TROUBLES: usize = 1000;
const TROUBLE_LIFE_MS: i64 = 60_000;
/// The sidecar has a finding of this code too.
const UNMEASURED: &str = "containers-unmeasured";
pub(crate) const MAX_SKEW_MS: i64 = 2000;
/// Longer than a fenced sidecar waits before it tries again.
const CONTEST_LIFE_MS: i64 = 600_000;

/// Reports of sidecars that cannot open a stream, by state id.
#[derive(Default)]
pub(crate) struct Troubles(Mutex<HashMap<String, (i64, Vec<Finding>)>>);

impl Troubles {
    pub(crate) fn note(&self, report: TroubleReport) {
        let (now, identity) = (now_ms(), report.identity.unwrap_or_default());
        let mut reports = self.0.lock();
        reports.retain(|_, (at_ms, _)| now - *at_ms < TROUBLE_LIFE_MS);
        if reports.len() < MAX_TROUBLES {
            let hostname: String = identity.hostname.chars().take(255).collect();
            let on_host =
                |finding| Finding { agent_id: String::new(), hostname: hostname.clone(), ..finding };
            let state_id = identity.state_id.chars().take(255).collect();
            reports.insert(state_id, (now, report.findings.into_iter().map(on_host).collect()));
        }
    }

    /// The sidecar has got through after all.
    pub(crate) fn clear(&self, state_id: &str) {
        self.0.lock().remove(state_id);
    }

    pub(crate) fn findings(&self, now_ms: i64) -> Vec<Finding> {
        let reports = self.0.lock();
        let recent = reports.values().filter(|(at_ms, _)| now_ms - at_ms < TROUBLE_LIFE_MS);
        let more = (recent.clone().count() >= MAX_TROUBLES).then(|| {
            let problem =
                format!("Only {MAX_TROUBLES} of the sidecars that cannot identify their agent are listed.");
            limit_reached(problem, "Put those right, and the others will show.")
        });
        more.into_iter().chain(recent.flat_map(|(_, findings)| findings.iter().cloned())).collect()
    }
}

pub(crate) async fn diagnose(
    shared: &Arc<Shared>,
    request: DiagnoseRequest,
) -> Result<DiagnoseResponse, Status> {
    let selector = Selector { agent: request.agent, ..Selector::default() };
    let selection = Selection::new(Some(selector), &Caller::unlimited(), &shared.store).await?;
    let coverage = usage::current(shared, selection.clone(), Grouping::default(), usage::DEFAULT_WINDOW_MS)
        .await?
        .coverage;

    let now = now_ms();
    let (general, mut findings): (Vec<_>, Vec<_>) =
        crate::fleet::findings(shared).await.into_iter().partition(|finding| finding.hostname.is_empty());
    findings.extend(crate::cluster::findings(shared));
    // Without the database nothing is known of the sidecars, and they are not at fault.
    let is_in_touch = shared.fleet.trouble().is_none();
    let replaced = shared.cluster.replaced_agents(&shared.live);
    for agent in shared.live.agents().iter().filter(|_| is_in_touch) {
        let agent = agent.lock();
        if !replaced.contains(&agent.agent_id) {
            findings.extend(about_agent(&agent, now));
        }
    }
    findings.retain(|finding| selection.matches_agent(&finding.agent_id, &finding.hostname));
    if coverage.agents_expected == 0 && findings.is_empty() && is_in_touch {
        findings.push(no_agents(&selection.selector.agent));
    }
    findings.extend(general);
    findings.extend(shared.counters.limit_finding(coverage.agents_expected as usize));
    if is_in_touch && let Ok(loops) = run_list::crash_loops(shared).await {
        findings.extend(run_list::limit_finding(loops.len()));
    }

    findings.sort_by(|a, b| (b.severity, &a.hostname, &a.code).cmp(&(a.severity, &b.hostname, &b.code)));
    let left_out = findings.len() - paging::fitting(&findings, MAX_FINDINGS);
    findings.truncate(findings.len() - left_out);
    Ok(DiagnoseResponse { findings, coverage: Some(coverage), findings_left_out: left_out as u32 })
}

pub(crate) fn finding(severity: Severity, code: &str, problem: String, remedy: &str) -> Finding {
    Finding {
        severity: severity.into(),
        code: code.into(),
        problem,
        remedy: remedy.into(),
        ..Finding::default()
    }
}

/// Something is left out because one of the aggregator's limits was reached.
pub(crate) fn limit_reached(problem: String, remedy: &str) -> Finding {
    finding(Severity::Warning, "limit-reached", problem, remedy)
}

fn no_agents(asked_for: &[String]) -> Finding {
    if asked_for.is_empty() {
        let remedy = "Start `sidelight sidecar --aggregator URL` on every agent, with this aggregator's URL.";
        return finding(Severity::Error, "no-agents", "No sidecar has reported.".into(), remedy);
    }
    let problem = format!("No sidecar has reported for {}.", asked_for.join(" or "));
    finding(
        Severity::Error,
        "no-agents",
        problem,
        "Check the agent's id or host name, and that its sidecar runs.",
    )
}

fn about_agent(agent: &Agent, now_ms: i64) -> Vec<Finding> {
    let mut findings = agent.status.findings.clone();
    let sidecar_sees_unmeasured = findings.iter().any(|finding| finding.code == UNMEASURED);
    let mut add = |severity, code, problem, remedy| findings.push(finding(severity, code, problem, remedy));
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
        unmeasured(agent, now_ms - agent.patience_ms() - MAX_WINDOW_MS).filter(|_| !sidecar_sees_unmeasured)
    {
        add(
            if measured == 0 { Severity::Error } else { Severity::Warning },
            UNMEASURED,
            format!("{running} running, {measured} measured: the rest have no CPU readings."),
            "If the Mesos agent or the sidecar runs in a container, give it the host's pid namespace and \
             cgroups (--pid=host). A container that is still fetching or pulling its image has none yet.",
        );
    } else if let Some((running, fresh)) =
        unmeasured(agent, agent.progress.heard_ms - agent.patience_ms()).filter(|_| !sidecar_sees_unmeasured)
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
    if agent.contested_ms.is_some_and(|at_ms| now_ms - at_ms < CONTEST_LIFE_MS) {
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
    let on_agent =
        |finding| Finding { agent_id: agent.agent_id.clone(), hostname: agent.hostname.clone(), ..finding };
    findings.into_iter().map(on_agent).collect()
}

/// The containers that have run for long enough to be measured, and those with a reading since `fresh_ms`,
/// if they differ.
fn unmeasured(agent: &Agent, fresh_ms: i64) -> Option<(usize, usize)> {
    let settled_ms = agent.progress.time_ms - agent.patience_ms();
    let running: Vec<_> = (agent.runs.values())
        .filter(|live| {
            let is_launching = live.newest_cpu_ms().is_none() && live.run.is_launching();
            live.run.is_live()
                && !live.run.is_nested()
                && live.run.record.started_at_ms < settled_ms
                && !is_launching
        })
        .collect();
    let measured = running
        .iter()
        .filter(|live| live.newest_cpu_ms().is_some() && live.heard_ms >= Some(fresh_ms))
        .count();
    (measured < running.len()).then_some((running.len(), measured))
}

#[cfg(test)]
mod tests {
    use sidelight_proto::ingest::v1::Identity;

    use super::*;

    #[test]
    fn a_full_list_of_troubled_sidecars_says_so() {
        let troubles = Troubles::default();
        for sidecar in 0..=MAX_TROUBLES {
            let identity = Identity { state_id: sidecar.to_string(), ..Identity::default() };
            troubles.note(TroubleReport { identity: Some(identity), findings: Vec::new() });
        }
        assert_eq!(troubles.findings(now_ms())[0].code, "limit-reached");
    }
}
