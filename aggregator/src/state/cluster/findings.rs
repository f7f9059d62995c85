//! What `Diagnose` learns from the master, or from its absence.

use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{Finding, Severity};

use super::Cluster;
use crate::model::finding;
use crate::state::live::Live;

pub(crate) fn findings(cluster: &Cluster, live: &Live) -> Vec<Finding> {
    let (discrepancies, state) = (cluster.discrepancies(live), cluster.state.read());
    let about_master = state.trouble.iter().map(|trouble| {
        let (cause, remedy) = (&trouble.cause, sentence(&trouble.remedy));
        if state.connected {
            let problem = format!("{cause}, so the master's whole state is polled, which costs it more.");
            return finding::warning("master-polled", problem, &remedy);
        }
        let effect = match state.heard_ms {
            Some(heard_ms) => {
                format!("Capacities and allocations are {} s old", (now_ms() - heard_ms).max(0) / 1000)
            }
            None => "Only agents that report are known".to_owned(),
        };
        let problem = format!("No master can be followed: {cause}. {effect}; usage and output go on.");
        finding::error("master-away", problem, &remedy)
    });
    let about_agents = discrepancies.without_sidecar.iter().map(|(id, hostname)| {
        let problem =
            "The master lists this agent, but no sidecar reports for it, so its tasks are unmeasured.";
        let remedy = "Start `sidelight sidecar --aggregator URL` on it, with this aggregator's URL.";
        finding::on_agent(finding::error("no-sidecar", problem, remedy), id, hostname)
    });
    let about_replaced = state.successors(live).into_iter().map(|(old, new)| {
        let problem =
            format!("The agent id {old} was replaced by {new}, and the master still lists it as inactive.");
        let remedy =
            "None is needed. The master drops the old id when it times out, or when it is marked gone.";
        let replaced = finding::new(Severity::Info, "agent-replaced", problem, remedy);
        finding::on_agent(replaced, old, &state.view.agents()[old].hostname)
    });
    about_master.chain(about_agents).chain(about_replaced).collect()
}

fn sentence(clause: &str) -> String {
    let mut letters = clause.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
}
