//! Which paths can be archived, and the findings about those that cannot.

use std::collections::VecDeque;

use parking_lot::Mutex;
use sidelight_proto::ingest::v1::{Identity, OpenStream};
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::Finding;

use crate::model::{CallError, check_path, finding};

/// It must fit an entry of PostgreSQL's index.
const MAX_ARCHIVED_PATH_BYTES: usize = 2048;
/// The agents whose newest refusal is kept.
const MAX_AGENTS: usize = 100;
const FINDING_TTL_MS: i64 = 24 * 3_600_000;
/// A finding shows this much of the end of a path.
const SHOWN_BYTES: usize = 80;

pub(crate) fn check_archivable(path: &str) -> Result<(), CallError> {
    if path.len() > MAX_ARCHIVED_PATH_BYTES {
        return Err(CallError::invalid_argument(format!(
            "a path of {} bytes is not archived, as the limit is {MAX_ARCHIVED_PATH_BYTES}; read the file from its sandbox",
            path.len()
        )));
    }
    check_path(path)
}

/// For each agent, the newest file that was not archived because of its path, and when that was.
#[derive(Default)]
pub(crate) struct Refusals(Mutex<VecDeque<(i64, Finding)>>);

impl Refusals {
    /// Whether the file can be archived. If not, that becomes a finding.
    pub(crate) fn admit(&self, agent: &Identity, request: &OpenStream) -> bool {
        let Err(refusal) = check_archivable(&request.file) else { return true };
        let path = &request.file;
        let ending = &path[path.floor_char_boundary(path.len().saturating_sub(SHOWN_BYTES))..];
        let run: String = request.run.iter().flat_map(|run| run.container_id.chars()).take(255).collect();
        let problem =
            format!("The file of run {run:?} that ends in {ending:?} was refused: {}.", refusal.message());
        let remedy = "Have the task write to a shorter path. The file is lost with its sandbox.";
        let refused = finding::warning("output-path-refused", problem, remedy);
        let mut refusals = self.0.lock();
        refusals.retain(|(_, known)| known.agent_id != agent.agent_id);
        refusals.push_front((now_ms(), finding::on_agent(refused, &agent.agent_id, &agent.hostname)));
        refusals.truncate(MAX_AGENTS);
        false
    }

    pub(crate) fn findings(&self) -> Vec<Finding> {
        let refusals = self.0.lock();
        let recent = refusals.iter().filter(|(at_ms, _)| now_ms() - at_ms < FINDING_TTL_MS);
        recent.map(|(_, finding)| finding.clone()).collect()
    }
}
