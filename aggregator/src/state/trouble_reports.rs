//! Reports of sidecars that cannot identify their agent.

use std::collections::HashMap;

use parking_lot::Mutex;
use sidelight_proto::ingest::v1::TroubleReport;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::Finding;

use crate::model::{finding, limit_reached};

/// Sidecars that could not identify their agent, at any one time.
const MAX_TROUBLES: usize = 1000;
const REPORT_TTL_MS: i64 = 60_000;

/// Reports of sidecars that cannot open a stream, by state id.
#[derive(Default)]
pub(crate) struct TroubleReports(Mutex<HashMap<String, (i64, Vec<Finding>)>>);

impl TroubleReports {
    pub(crate) fn note(&self, report: TroubleReport) {
        let (now, identity) = (now_ms(), report.identity.unwrap_or_default());
        let mut reports = self.0.lock();
        reports.retain(|_, (at_ms, _)| now - *at_ms < REPORT_TTL_MS);
        if reports.len() < MAX_TROUBLES {
            let hostname: String = identity.hostname.chars().take(255).collect();
            let on_host = |it| finding::on_agent(it, "", &hostname);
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
        let recent = reports.values().filter(|(at_ms, _)| now_ms - at_ms < REPORT_TTL_MS);
        let more = (recent.clone().count() >= MAX_TROUBLES).then(|| {
            let problem =
                format!("Only {MAX_TROUBLES} of the sidecars that cannot identify their agent are listed.");
            limit_reached(problem, "Put those right, and the others will show.")
        });
        more.into_iter().chain(recent.flat_map(|(_, findings)| findings.iter().cloned())).collect()
    }
}

#[cfg(test)]
mod tests {
    use sidelight_proto::ingest::v1::Identity;

    use super::*;

    #[test]
    fn a_full_list_of_troubled_sidecars_says_so() {
        let trouble_reports = TroubleReports::default();
        for sidecar in 0..=MAX_TROUBLES {
            let identity = Identity { state_id: sidecar.to_string(), ..Identity::default() };
            trouble_reports.note(TroubleReport { identity: Some(identity), findings: Vec::new() });
        }
        assert_eq!(trouble_reports.findings(now_ms())[0].code, "limit-reached");
    }
}
