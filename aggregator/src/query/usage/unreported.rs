//! What the master charges and no sidecar reports, so that `allocated` is the same in every answer.

use sidelight_proto::ingest::v1::Allocation;

use crate::model::{Dimension, Grouping, HashMap, Run, Selection, take_off};
use crate::query::Queries;

/// The master has sums for each agent and for each framework. Each sum is held as a stand-in run.
#[derive(Clone, Default)]
pub(super) struct Unreported {
    of_agents: Vec<Run>,
    /// By framework id. What sidecars report is taken off these.
    of_frameworks: HashMap<String, Run>,
    /// Without such an agent, the master and the sidecars differ only while a task starts or ends.
    some_agent_is_unreported: bool,
    /// The grouping asks for no more than the stand-ins can tell. Otherwise only the total has them.
    pub(super) has_rows: bool,
}

impl Unreported {
    pub(crate) fn new(service: &Queries, selection: &Selection, grouping: &Grouping) -> Self {
        use Dimension::{Agent, Framework, FrameworkName, Role};
        let (selector, by) = (&selection.selector, &grouping.dimensions);
        let may_be_by_agent =
            selection.token_scope.is_none() && selection.value_count() == selector.agent.len();
        let may_be_by_framework = selection.value_count() == selector.framework.len() + selector.role.len();
        let agents = service.cluster.unreported_agents(&service.live, selection);
        if may_be_by_agent && (by.contains(&Agent) || !may_be_by_framework) {
            return Self { of_agents: agents, has_rows: by.iter().all(|by| *by == Agent), ..Self::default() };
        }
        if !may_be_by_framework || (agents.is_empty() && *by != [Framework]) {
            return Self::default();
        }
        let frameworks = service.cluster.selected_frameworks(selection).into_iter();
        Self {
            of_agents: Vec::new(),
            of_frameworks: frameworks.map(|run| (run.record.framework_id.clone(), run)).collect(),
            some_agent_is_unreported: !agents.is_empty(),
            has_rows: by.iter().all(|by| matches!(by, Framework | FrameworkName | Role)),
        }
    }

    /// Takes off what sidecars report of a framework.
    pub(super) fn subtract(&mut self, framework_id: &str, reported: Allocation) {
        let Some(run) = self.of_frameworks.get_mut(framework_id) else { return };
        if !self.some_agent_is_unreported {
            self.of_frameworks.remove(framework_id);
            return;
        }
        take_off(run.record.allocation.get_or_insert_default(), reported);
    }

    pub(super) fn placeholders(&self) -> impl Iterator<Item = &Run> {
        self.of_agents.iter().chain(self.of_frameworks.values())
    }
}
