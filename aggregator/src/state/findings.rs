//! What `Diagnose` says of the aggregators, so that it is the same whichever one is asked.

use std::sync::Arc;

use sidelight_proto::ingest::run_key;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::Finding;

use super::cluster::Cluster;
use super::disk::Disk;
use super::foreign_runs::ForeignRuns;
use super::history::History;
use super::output::Output;
use super::peers::{Membership, Peers};
use super::trouble_reports::TroubleReports;
use crate::model::{Config, HistoryConfig, MAX_SKEW_MS, OutputConfig, finding, limit_reached, paging};
use crate::store::{Duty, Store};

/// Of one aggregator's findings, those that the others are told.
const MAX_PUBLISHED: usize = 200;
const DATABASE_AWAY: &str = "database-away";

/// The parts of an aggregator that can have something to report.
pub(crate) struct Findings {
    pub(crate) store: Store,
    pub(crate) peers: Arc<Peers>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) disk: Arc<Disk>,
    pub(crate) history: Arc<History>,
    pub(crate) output: Arc<Output>,
    pub(crate) trouble_reports: Arc<TroubleReports>,
    pub(crate) foreign_runs: Arc<ForeignRuns>,
    /// Those of the port, the tokens and the push to Graphite.
    pub(crate) api_findings: Box<dyn Fn() -> Vec<Finding> + Send + Sync>,
}

/// What any aggregator has found that is not about an agent that reports.
pub(crate) async fn all(service: &Findings) -> Vec<Finding> {
    let mut findings = own(service);
    if let Some(member) = service.peers.member() {
        for other in service.store.findings_of_others(member).await.unwrap_or_default() {
            if !findings.contains(&other) {
                findings.push(other);
            }
        }
    }
    findings.extend(service.peers.0.borrow().membership().and_then(differing_settings));
    findings
}

pub(crate) fn to_publish(service: &Findings) -> Vec<Finding> {
    let mut findings = own(service);
    // If this can be published, the database is back.
    findings.retain(|finding| finding.code != DATABASE_AWAY);
    within_limit(findings)
}

fn within_limit(mut findings: Vec<Finding>) -> Vec<Finding> {
    let more = findings.len() - paging::fitting(&findings, MAX_PUBLISHED);
    if more > 0 {
        findings.truncate(findings.len() - more);
        let problem = format!("Another aggregator has {more} more findings than it passes on.");
        findings.push(limit_reached(problem, "Run `sidelight doctor` against each aggregator."));
    }
    findings
}

fn own(service: &Findings) -> Vec<Finding> {
    let Findings { peers, store, .. } = service;
    let mut findings = Vec::from_iter(of_database(service));
    findings.extend((service.api_findings)());
    findings.extend(store.blocks().failure().map(|error| {
        let problem = format!("S3 is out of reach, so older history and output cannot be read: {error}.");
        let remedy = "Check the bucket and the way to it. New data waits in PostgreSQL until then.";
        finding::error("blocks-away", problem, remedy)
    }));
    findings.extend(service.history.compaction_findings().into_iter().filter(|_| peers.holds(Duty::History)));
    for of_disk in service.disk.findings() {
        if findings.iter().all(|known| known.code != of_disk.code) {
            findings.push(of_disk);
        }
    }
    findings.extend(service.cluster.limit_finding().filter(|_| peers.holds(Duty::Endings)));
    findings.extend(service.history.findings());
    findings.extend(service.output.damage.finding());
    findings.extend(service.output.refused_paths.findings());
    if let Some(membership) = peers.0.borrow().membership() {
        findings.extend(skewed_clock(membership));
        if let Some(own) = membership.roster.members.iter().find(|member| member.id == membership.id) {
            findings
                .iter_mut()
                .for_each(|finding| finding.problem += &format!(" (Aggregator {}.)", own.name));
        }
    }
    findings.extend(service.trouble_reports.findings(now_ms()));
    findings.extend(service.foreign_runs.findings(now_ms()));
    findings
}

fn of_database(service: &Findings) -> Option<Finding> {
    if let Some(cause) = service.peers.database_error() {
        let problem = format!(
            "This aggregator cannot reach PostgreSQL, so it stores nothing and its figures are not current: {cause}."
        );
        let remedy =
            "Check PostgreSQL and the way to it. Sidecars turn to another aggregator, or hold their data.";
        return Some(finding::error(DATABASE_AWAY, problem, remedy));
    }
    let problem = format!("Nothing can be stored: {}.", service.store.write_failure()?);
    let remedy = match service.store.is_shared() {
        true => "See PostgreSQL's log. Sidecars hold their data until it is mended.",
        false => "Mend the data directory's disk. Sidecars hold their data until then.",
    };
    Some(finding::error("store-failing", problem, remedy))
}

fn skewed_clock(membership: &Membership) -> Option<Finding> {
    let ahead_ms = Some(membership.roster.clock_ahead_ms).filter(|ms| ms.abs() > MAX_SKEW_MS)?;
    let problem = format!(
        "An aggregator's clock is {} s {} PostgreSQL's, so aggregators may misjudge how fresh each other's data is.",
        ahead_ms.abs() / 1000,
        if ahead_ms > 0 { "ahead of" } else { "behind" }
    );
    Some(finding::warning("aggregator-clock-skew", problem, "Keep all their clocks in step with NTP."))
}

fn differing_settings(membership: &Membership) -> Option<Finding> {
    let (first, rest) = membership.roster.members.split_first()?;
    let other = rest.iter().find(|member| member.settings != first.settings)?;
    let problem = format!(
        "The aggregators {} and {} differ in retention, disk budget or output policy, so what is kept and shown \
         depends on which one does the work.",
        first.name, other.name
    );
    Some(finding::warning("aggregators-differ", problem, "Give all aggregators the same settings."))
}

/// Hashes the settings that decide what is kept and shown, so that aggregators can compare them.
pub(crate) fn settings_hash(config: &Config) -> i64 {
    let OutputConfig { retention, max_bytes, run_cap_bytes, default_policy, framework_policies, .. } =
        &config.output;
    let HistoryConfig { keep_samples, keep_minutes, keep_hours, disk_budget_bytes, .. } = &config.history;
    let of_output = (retention, max_bytes, run_cap_bytes, default_policy, framework_policies);
    let of_history = format!("{:?}", (of_output, keep_samples, keep_minutes, keep_hours, disk_budget_bytes));
    // Settings that are not given add nothing, so the hash is that of a release which lacks them.
    let has_rules = if config.apps_file.is_some() { "apps" } else { "" };
    run_key(&format!("{of_history}{has_rules}{}", config.cost_labels.join(","))) as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn findings_that_are_not_passed_on_are_counted() {
        let published = within_limit(vec![Finding::default(); MAX_PUBLISHED + 3]);
        assert!(published[MAX_PUBLISHED].problem.contains("3 more"));
    }
}
