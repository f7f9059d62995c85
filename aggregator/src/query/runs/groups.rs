//! Counts runs by cause and by the words of a grouping.

use std::cmp::Reverse;

use sidelight_proto::time::from_ms;
use sidelight_proto::v1::{Cause, RunGroup};

use crate::model::grouping::owned;
use crate::model::{CallError, GroupId, Grouping, HashMap, Run, Selection, outcome, paging};

const MAX_GROUPS: usize = 1000;
const BY_CAUSE: &str = "cause";

pub(super) struct Groups {
    grouping: Grouping,
    by_cause: bool,
    selection: Selection,
    /// Each with its newest end.
    found: HashMap<(GroupId<'static>, Cause), (RunGroup, Option<i64>)>,
}

impl Groups {
    /// `None` for no words.
    pub(super) fn parse(words: &[String], selection: &Selection) -> Result<Option<Self>, CallError> {
        let others: Vec<_> = words.iter().filter(|word| *word != BY_CAUSE).cloned().collect();
        let grouping = Grouping::parse(&others).map_err(|error| {
            CallError::invalid_argument(error.message().replacen("choices are ", "choices are cause, ", 1))
        })?;
        let (by_cause, selection) = (others.len() < words.len(), selection.clone());
        Ok((!words.is_empty()).then(|| Self { grouping, by_cause, selection, found: HashMap::default() }))
    }

    /// A run counts once. One with many tasks goes by that of its outcome, or else by the newest selected one.
    pub(super) fn add(&mut self, run: &Run) {
        let (outcome, task) = outcome::of_run(run, &run.record.tasks).unwrap_or_default();
        let task =
            task.into_iter().chain(run.record.tasks.iter().rev()).find(|it| self.selection.matches_task(it));
        let placed = self.grouping.place_alone(run, task);
        let cause = if self.by_cause { outcome.cause() } else { Cause::Unspecified };
        let (group, last_ended_ms) = self.found.entry((owned(&placed.group), cause)).or_insert_with(|| {
            let (key, name) = self.grouping.describe(&placed);
            let name_of = |id: &str, name: &String| if id.is_empty() { String::new() } else { name.clone() };
            let (framework_name, hostname) = (
                name_of(&key.framework_id, &run.record.framework_name),
                name_of(&key.agent_id, &run.hostname),
            );
            (
                RunGroup {
                    key: Some(key),
                    cause: cause.into(),
                    name,
                    framework_name,
                    hostname,
                    ..RunGroup::default()
                },
                None,
            )
        });
        group.runs += 1;
        group.failed_runs += u32::from(outcome.failed);
        *last_ended_ms = run.ended_at_ms().max(*last_ended_ms);
    }

    /// The largest groups, and the number of the others.
    pub(super) fn finish(self) -> (Vec<RunGroup>, u32) {
        let mut found = Vec::from_iter(self.found);
        found.sort_by(|(a, (one, _)), (b, (other, _))| (Reverse(one.runs), a).cmp(&(Reverse(other.runs), b)));
        let with_end = |(_, (group, ended_ms)): (_, (RunGroup, Option<i64>))| RunGroup {
            last_ended_at: ended_ms.map(from_ms),
            ..group
        };
        let mut groups: Vec<_> = found.into_iter().map(with_end).collect();
        let left_out = groups.split_off(paging::fitting(&groups, MAX_GROUPS)).len();
        (groups, left_out as u32)
    }
}
